"""How often a job's folder is read and written. On object storage each request is paid for."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

_SHARE_OF_AGE = 0.1


@dataclass(frozen=True)
class Pace:
    """Pauses of a tenth of the time so far, between two bounds in seconds."""

    shortest: float
    longest: float

    def pause(self, age: float) -> float:
        """Return how long to wait, `age` seconds after the beginning."""
        return min(max(self.shortest, _SHARE_OF_AGE * age), self.longest)

    def turns(self, seconds: float) -> Iterator[None]:
        """Yield at once, and then after each pause until `seconds` have passed."""
        began = time.monotonic()
        yield
        while (age := time.monotonic() - began) < seconds:
            time.sleep(min(self.pause(age), seconds - age))
            yield


HEARTBEAT = Pace(1.0, 3.0)  # a driver notices a cancel at its next beat
CHECKPOINT = Pace(0.0, 10.0)
WATCH = Pace(0.2, 3.0)
START = Pace(0.05, 3.0)
