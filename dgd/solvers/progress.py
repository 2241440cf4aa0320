"""A progress bar that appears only once a fit has run for a while."""

import time
from typing import Any

_QUIET_SECONDS = 1.0
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}"


class ProgressBar:
    def __init__(self) -> None:
        self._started = time.time()
        self._next_draw = self._started + _QUIET_SECONDS
        self._bar: Any = None

    def show(self, label: str, fraction: float, note: str) -> None:
        if (now := time.time()) < self._next_draw:
            return
        self._next_draw = now + 0.1
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=1, desc=label, bar_format=_FORMAT, leave=False)
            self._bar.start_t = self._started
        self._bar.n = min(fraction, 1.0)
        self._bar.set_postfix_str(note)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
