"""The results of passes, kept so that a resumed fit can replay them instead of reading again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dgd.core.records import record


@record("Part", "start stop result")
@dataclass
class Part:
    """The result for a range of an unfinished pass."""

    start: int
    stop: int
    result: Any


@dataclass
class Journal:
    """A solver is deterministic, so it asks for the same passes in the same order every time."""

    finished: list[Any] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    position: int = 0  # in `finished`: before its end, passes are replayed
    on_change: Callable[[], None] = lambda: None

    @property
    def replaying(self) -> bool:
        return self.position < len(self.finished)

    def replay(self) -> Any:
        self.position += 1
        return self.finished[self.position - 1]

    def note_part(self, start: int, stop: int, result: Any) -> None:
        """Record a range, in place of the ranges within it."""
        self.forget_parts(start)
        self.parts.append(Part(start, stop, result))
        self.on_change()

    def forget_parts(self, start: int) -> None:
        self.parts = [part for part in self.parts if part.start < start]

    def note_pass(self, result: Any) -> None:
        self.finished, self.parts = [*self.finished, result], []
        self.position += 1
        self.on_change()
