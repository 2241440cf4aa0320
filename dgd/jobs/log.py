"""A job's events, as they are stored and as they are shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from dgd.display import printable


@dataclass(frozen=True)
class Event:
    """Something that happened in an attempt, at a Unix time."""

    time: float
    message: str
    traceback: str = ""


def lines_of(attempt: int, events: Iterable[Event]) -> list[str]:
    """Return an attempt's events as printable lines. Only an event's first line is not indented."""
    lines = []
    for event in events:
        when = datetime.fromtimestamp(event.time, UTC)
        lines.append(f"{when:%Y-%m-%dT%H:%M:%SZ}  attempt {attempt}  {event.message}")
        if event.traceback:
            lines += (f"    {line}" for line in event.traceback.rstrip().split("\n"))
    return list(map(printable, lines))
