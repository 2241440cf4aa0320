"""The contract between the mathematics and whatever runs it over the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

from dgd.core.journal import Journal
from dgd.core.schema import Schema
from dgd.core.source import Layout
from dgd.core.tile import Tile


class Mergeable(Protocol):
    def merge(self, other: Self) -> None:
        """Take in the result of the rows that follow. `other` may be destroyed."""


Total = TypeVar("Total", bound=Mergeable)
State = TypeVar("State")


@dataclass(frozen=True)
class Reduction(Generic[Total]):
    """Sum something over tiles: `add` each to a total from `start`, then merge the totals."""

    name: str
    start: Callable[[], Total]
    add: Callable[[Total, Tile], None]
    nbytes: int = 0  # of one total


@dataclass
class Collected:
    """One item per tile, in order."""

    items: list[Any] = field(default_factory=list)

    def add(self, tile: Tile, function: Callable[[Tile], Any]) -> None:
        self.items.append(function(tile))

    def merge(self, other: Self) -> None:
        self.items += other.items


class Passes(Protocol):
    """Rows that can be gone through any number of times."""

    schema: Schema
    layout: Layout
    n_passes: float
    on_progress: Callable[[float], None]  # hears `n_passes`, also within a pass
    journal: Journal | None

    @property
    def memory(self) -> int:
        """The bytes that a solver may use."""

    def expect_many_passes(self) -> None:
        """Keep decoded rows from one pass to the next, where that helps and is allowed."""

    def count_passes(self, count: float) -> None:
        """Note passes that a solver made over the resident tile."""

    def reduce(self, reduction: Reduction[Total], rows: range | None = None) -> Total:
        """Reduce all rows, or those with numbers in `rows`, in parallel."""

    def walk(
        self, name: str, step: Callable[[State, Tile], None], state: State, order: Sequence[int]
    ) -> State:
        """Carry `state` through the blocks in `order`, one tile after another."""

    def resident(self) -> Tile | None:
        """All rows as one tile, if they are that few and may be kept."""
