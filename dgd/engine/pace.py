"""How many tasks a pass gets, from how fast the same pass has been. No choice here alters a bit."""

import math
import time

_TASK_BYTES = 2**29  # before anything has been timed
_MOST_TASKS_PER_THREAD = 2048
_SHORTEST_LEG, _LONGEST_LEG = 2.0, 40.0  # seconds between chances to save a checkpoint


class Pace:
    def __init__(self, row_bytes: int) -> None:
        self._row_bytes = row_bytes
        self._seconds_per_row: dict[str, float] = {}
        self._started = time.monotonic()

    def note(self, name: str, n_rows: int, busy_seconds: float) -> None:
        self._seconds_per_row[name] = busy_seconds / max(n_rows, 1)

    def count_tasks(self, name: str, n_rows: int, threads: int, local: bool) -> int:
        """As few as keep all threads busy; more in a long pass, for balance and for progress."""
        if name in self._seconds_per_row:
            seconds = self._seconds_per_row[name] * n_rows
            if seconds < 0.002 and local:
                return 1
            wanted = max(min(seconds / 0.2, 8 * threads), seconds / 5)
        else:
            wanted = max(4 * threads, n_rows * self._row_bytes / _TASK_BYTES)
        fewest = threads if threads.bit_count() == 1 else 3 * threads  # halving must come out even
        return max(fewest, min(math.ceil(wanted), _MOST_TASKS_PER_THREAD * threads))

    def leg_rows(self, name: str, threads: int) -> int:
        """How many rows to go through before the next checkpoint. Legs lengthen as a fit ages."""
        if name not in self._seconds_per_row:
            return 0
        seconds = min(max((time.monotonic() - self._started) / 4, _SHORTEST_LEG), _LONGEST_LEG)
        return int(seconds * threads / self._seconds_per_row[name])
