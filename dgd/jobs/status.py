"""What a job is doing."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal, Self

from dgd.errors import DivergenceError

State = Literal["pending", "running", "done", "failed", "cancelled", "lost"]


@dataclass(frozen=True)
class Status:
    """A job's state and progress at one moment, as `Job.status` returns it. It prints as one line.

    Attributes
    ----------
    state : str
        "pending", "running", "done", "failed", "cancelled" or "lost".
    iteration : int
        The number of iterations so far.
    loss : float
        The loss at that iteration.
    rows_per_second : float
        The speed of the passes.
    seconds_left : float
        An estimate of the remaining time.
    worker : str
        The address of the worker that drives the fit.
    error : str
        The message of a failed job, or of the error that a running one is retrying after.
    error_type : str
        The name of that error's class.
    learning_rate : float
        After a divergence, a learning rate that works.
    error_args : list of str
        The arguments that the error was made from, if they were all text.
    started : float
        When the job was submitted, in seconds since 1970, as `time.time()` counts.
    elapsed : float
        The seconds from then until now, or until its last report once it has stopped.
    converged : bool
        The model's `converged_` once the job is done, and None until then.
    active : bool
        Whether the job is pending or running.
    """

    state: State
    iteration: int = 0
    loss: float | None = None
    rows_per_second: float | None = None
    seconds_left: float | None = None
    worker: str | None = None
    error: str | None = None
    error_type: str | None = None
    learning_rate: float | None = None
    error_args: list[str] | None = None
    started: float | None = None
    elapsed: float | None = None
    converged: bool | None = None

    @property
    def active(self) -> bool:
        """Whether the job is pending or running."""
        return self.state in ("pending", "running")

    def with_error(self, error: Exception, redact: Callable[[str], str]) -> Self:
        """Return this status with `error` recorded, and all of its text passed through `redact`."""
        all_text = all(isinstance(argument, str) for argument in error.args)
        return replace(
            self,
            error=redact(str(error)),
            error_type=type(error).__name__,
            error_args=list(map(redact, error.args)) if all_text else None,
            learning_rate=getattr(error, "learning_rate", None),
        )

    def without_error(self) -> Self:
        """Return this status with no error recorded."""
        return replace(self, error=None, error_type=None, error_args=None)

    def exception(self) -> Exception:
        """Return the failure: as its own type if that is dgd's or Python's, else a RuntimeError."""
        for kind in _own_errors(Exception):
            if kind.__name__ == self.error_type:
                with suppress(TypeError):  # it takes more than text
                    error = kind(*(self.error_args or [self.error or ""]))
                    if isinstance(error, DivergenceError):
                        error.learning_rate = self.learning_rate
                    return error
        return RuntimeError(f"{self.error_type}: {self.error}")

    def __str__(self) -> str:
        parts: list[str] = [self.state]
        if self.loss is not None:
            parts += [f"iteration {self.iteration:,}", f"loss {self.loss:.6g}"]
        if self.converged is False:
            parts.append("not converged")
        if self.rows_per_second:
            parts.append(f"{self.rows_per_second:,.0f} rows/s")
        if self.elapsed is not None:
            parts.append(f"{_duration(self.elapsed)} elapsed")
        if self.active and self.seconds_left is not None:
            parts.append(f"{_duration(self.seconds_left)} left")
        if self.error is not None:
            prefix = "retrying after " if self.active else ""
            parts.append(f"{prefix}{self.error_type}: {self.error}")
        return ", ".join(parts)


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(min(seconds, 1e9)))


def _own_errors(base: type[Exception]) -> Iterator[type[Exception]]:
    """Yield `base` and its loaded subclasses that belong to Python or dgd."""
    if base.__module__.partition(".")[0] in ("builtins", "dgd"):
        yield base
    for kind in base.__subclasses__():
        yield from _own_errors(kind)
