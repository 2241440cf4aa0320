"""Size tasks and segments by how fast the same pass has been. Neither affects the result."""

import math
import time

_TASK_BYTES = 2**29  # before anything has been timed
_MOST_TASKS_PER_THREAD = 2048
_SHORTEST_SEGMENT, _LONGEST_SEGMENT = 2.0, 40.0  # seconds between chances to save a checkpoint


class Pace:
    def __init__(self) -> None:
        self._seconds_per_row: dict[str, float] = {}
        self._started = time.monotonic()

    def note(self, name: str, n_rows: int, busy_seconds: float) -> None:
        self._seconds_per_row[name] = busy_seconds / max(n_rows, 1)

    def count_tasks(self, name: str, n_rows: int, n_bytes: int, threads: int, local: bool) -> int:
        """Return as few as keep all threads busy; more in a long pass, for balance and progress."""
        if name in self._seconds_per_row:
            seconds = self._seconds_per_row[name] * n_rows
            if seconds < 0.002 and local:
                return 1
            wanted = max(min(seconds / 0.2, 8 * threads), seconds / 5)
        else:
            wanted = max(4 * threads, n_bytes / _TASK_BYTES)
        fewest = threads if threads.bit_count() == 1 else 3 * threads  # halving must come out even
        return max(fewest, min(math.ceil(wanted), _MOST_TASKS_PER_THREAD * threads))

    def segment_rows(self, name: str, threads: int) -> int:
        """Return how many rows to read before the next chance to save a checkpoint.

        The interval grows from 2 s to 40 s with the elapsed time.
        """
        if name not in self._seconds_per_row:
            return 0
        elapsed = time.monotonic() - self._started
        seconds = min(max(elapsed / 4, _SHORTEST_SEGMENT), _LONGEST_SEGMENT)
        return int(seconds * threads / self._seconds_per_row[name])
