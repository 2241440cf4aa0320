"""The results of passes, kept so that a resumed fit can replay them instead of reading again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dgd.storage.records import record


@record("Pass", "name result")
@dataclass(frozen=True)
class Entry:
    """The total of a finished pass."""

    name: str
    result: Any


@record("Part", "start stop result")
@dataclass
class Part:
    """The total for a range of an unfinished pass."""

    start: int
    stop: int
    result: Any


@dataclass
class Journal:
    """The passes of a fit, in order. A solver is deterministic, so it asks for the same again."""

    finished: list[Entry] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    position: int = 0  # in `finished`: before its end, passes are replayed
    on_change: Callable[[], None] = lambda: None

    def replay(self, name: str) -> Entry | None:
        """Return the next recorded pass. If it is not `name`, forget it and all that follow."""
        if self.position == len(self.finished):
            return None
        if self.finished[self.position].name != name:
            self.finished, self.parts = self.finished[: self.position], []
            return None
        self.position += 1
        return self.finished[self.position - 1]

    def note_part(self, start: int, stop: int, result: Any) -> None:
        """Record a range, in place of the ranges within it."""
        self.forget_parts(start)
        self.parts.append(Part(start, stop, result))
        self.on_change()

    def forget_parts(self, start: int) -> None:
        self.parts = [part for part in self.parts if part.start < start]

    def note_pass(self, name: str, result: Any) -> None:
        """Record a finished pass, in place of its parts."""
        self.finished, self.parts = [*self.finished, Entry(name, result)], []
        self.position += 1
        self.on_change()
