"""What a job is doing."""

import builtins
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from dgd.errors import DataError, DivergenceError

State = Literal["pending", "running", "done", "failed", "cancelled", "lost"]


@dataclass(frozen=True)
class Status:
    state: State
    iteration: int = 0
    loss: float | None = None
    rows_per_second: float | None = None
    seconds_left: float | None = None
    worker: str | None = None  # the one that drives the fit
    error: str | None = None  # of a failed job, or the one that a running job is retrying after
    error_type: str | None = None
    learning_rate: float | None = None  # one that works, after a divergence

    @property
    def active(self) -> bool:
        return self.state in ("pending", "running")

    def exception(self) -> Exception:
        """The failure, as its own type if that is dgd's or Python's."""
        if self.error_type == "DivergenceError":
            return DivergenceError(self.error or "", self.learning_rate)
        kind = (
            DataError
            if self.error_type == "DataError"
            else vars(builtins).get(self.error_type or "")
        )
        if isinstance(kind, type) and issubclass(kind, Exception):
            return kind(self.error)
        return RuntimeError(f"{self.error_type}: {self.error}")

    def __str__(self) -> str:
        parts: list[str] = [self.state]
        if self.loss is not None:
            parts += [f"iteration {self.iteration:,}", f"loss {self.loss:.6g}"]
        if self.rows_per_second:
            parts.append(f"{self.rows_per_second:,.0f} rows/s")
        if self.active and self.seconds_left is not None:
            parts.append(f"{timedelta(seconds=round(min(self.seconds_left, 1e9)))} left")
        if self.error is not None:
            parts.append(f"{'retrying after ' * self.active}{self.error_type}: {self.error}")
        return ", ".join(parts)
