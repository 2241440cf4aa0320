"""How far a fit has come, and a bar that shows it once the fit has run for a while."""

import time
from dataclasses import dataclass
from typing import Any

_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class Progress:
    solver: str
    iteration: int
    loss: float | None
    fraction: float  # of the whole fit: an estimate
    rows_per_second: float
    seconds_left: float | None


class ProgressBar:
    """Draws a fit's `Progress` on the terminal or in a notebook."""

    def __init__(self) -> None:
        self._next_draw = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def __call__(self, progress: Progress) -> None:
        if time.monotonic() < self._next_draw:
            return
        from tqdm import tqdm

        if self._bar is None:
            layout = "{desc}: {percentage:3.0f}%|{bar}|{postfix}"
            self._bar = tqdm(total=1, desc=progress.solver, bar_format=layout, leave=False)
        left = "?" if progress.seconds_left is None else tqdm.format_interval(progress.seconds_left)
        note = f"{left} left"
        if progress.loss is not None:
            note += f", iteration {progress.iteration:,}, loss {progress.loss:.6g}"
        self._bar.n = progress.fraction
        self._bar.set_postfix_str(note)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
