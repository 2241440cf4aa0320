"""The contract between the mathematics and whatever runs it over the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self

from typing_extensions import TypeVar

from dgd.errors import DataError
from dgd.rows.journal import Journal
from dgd.rows.scaling import Scaling
from dgd.rows.schema import Schema
from dgd.rows.source import Layout
from dgd.rows.tile import Tile
from dgd.rows.views import Step


class Mergeable(Protocol):
    def merge(self, other: Self) -> None:
        """Add the total of the rows that follow. `other` stays as it is."""


Total = TypeVar("Total", bound=Mergeable)
Result = TypeVar("Result", default=Total)
State = TypeVar("State")


def _unchanged(total: Any) -> Any:
    return total


@dataclass(frozen=True)
class Reduction(Generic[Total, Result]):
    """A sum over tiles: `add` each to a total from `start`, merge the totals, and `finalize`.

    `finalize` leaves the total as it is, because a checkpoint may hold it.
    """

    name: str
    start: Callable[[], Total]
    add: Callable[[Total, Tile], None]
    nbytes: int = 0  # of one total
    finalize: Callable[[Total], Result] = _unchanged
    is_bulky: bool = False  # `add` holds large arrays, which a worker should get only once
    unscaled: bool = False  # it takes the rows without the `scaling` of `Passes`


@dataclass
class Collected:
    """A total that collects one item for each tile, in order."""

    items: list[Any] = field(default_factory=list)

    def add(self, tile: Tile, function: Callable[[Tile], Any]) -> None:
        self.items.append(function(tile))

    def merge(self, other: Self) -> None:
        self.items += other.items


class Passes(Protocol):
    """Rows that can be read any number of times."""

    @property
    def schema(self) -> Schema: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def n_rows(self) -> float:
        """The rows of the source, before any filter. Infinite for files that are not parsed yet."""

    @property
    def n_passes(self) -> float: ...

    @property
    def memory(self) -> int:
        """The bytes that a solver may use."""

    @property
    def scaling(self) -> Scaling | None:
        """The scaling that is left to each pass."""

    def defer_scaling(self) -> None:
        """Leave a view's scaling to each pass, if no rows are kept yet. Gradients then skip it."""

    def through(self, steps: Sequence[Step]) -> None:
        """Apply `steps` to the rows from now on. Call it before `keep_rows`."""

    def observe(self, on_progress: Callable[[float], None], journal: Journal | None) -> None:
        """Report `n_passes` as it grows, and record or replay each pass in `journal`."""

    def keep_rows(self, resident: bool) -> None:
        """Keep decoded rows between passes, if that helps and is allowed.

        With `resident` they become one tile in this process.
        """

    def resident(self) -> Tile | None:
        """Return all rows as one tile, if they were made resident."""

    def count_passes(self, count: float) -> None:
        """Add to `n_passes`, for passes that were made without `reduce` or `walk`."""

    def reduce(self, reduction: Reduction[Total, Result], rows: range | None = None) -> Result:
        """Reduce all rows, or those with numbers in `rows`, in parallel."""

    def walk(
        self, name: str, step: Callable[[State, Tile], None], state: State, order: Sequence[int]
    ) -> State:
        """Carry `state` through the blocks in `order`, one tile after another."""


def require_rows(count: int) -> None:
    """Raise if `count`, a number of rows, is zero."""
    if not count:
        raise DataError(
            "There are no rows to use: the data is empty, a filter or split left none, "
            "or every sample_weight is zero."
        )
