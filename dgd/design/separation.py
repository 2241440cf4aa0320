"""Separated levels: those whose rows alone would send a coefficient to infinity.

Their rows are set aside, and such a level has no term. It predicts its limit, a margin of ±∞.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows import Indices, Positions, Schema, Step, Tile
from dgd.storage.records import record
from dgd.values.vocabulary import Known

Signs = NDArray[np.int8]
LIMIT = "limit"  # a tile's extra: the sign of each row's infinite margin, or 0


@record("Separation", "n_rows positions levels signs counts")
@dataclass(frozen=True, eq=False)
class Separation:
    """The separated levels, in the order in which they were set aside.

    A row in several of them has the limit of the first, which for a training row is its own.
    """

    n_rows: int = 0  # of all training rows, set aside or not
    positions: Indices = field(default_factory=lambda: np.empty(0, np.intp))  # of their columns
    levels: Sequence[str] = ()
    signs: Signs = field(default_factory=lambda: np.empty(0, np.int8))
    counts: Indices = field(default_factory=lambda: np.empty(0, np.intp))  # of their rows

    def __len__(self) -> int:
        return len(self.levels)

    def extended(self, position: int, levels: list[str], signs: Signs, counts: Indices) -> Self:
        """Return the separation with further levels of one column."""
        return type(self)(
            self.n_rows,
            np.append(self.positions, np.full(len(levels), position)),
            [*self.levels, *levels],
            np.append(self.signs, signs),
            np.append(self.counts, counts),
        )

    def names(self, name_of: Callable[[int, str], str]) -> list[str]:
        """Return the names that the levels would have as terms, from their columns and labels."""
        return list(map(name_of, self.positions.tolist(), self.levels))

    def is_sound(self, categorical: Sequence[int]) -> bool:
        """Check a separation that was read from a file."""
        arrays = self.positions, self.signs, self.counts
        return (
            all(each.shape == (len(self),) and each.dtype.kind == "i" for each in arrays)
            and bool(np.isin(self.positions, categorical).all())
            and bool((np.abs(self.signs) == 1).all())
        )


class Limits:
    """Finds the rows of one schema that are in a separated level."""

    def __init__(
        self, separation: Separation, given: Schema, known: Mapping[int, Sequence[str]]
    ) -> None:
        """`known` are the other levels of each column."""
        self._signs, self._ranks = np.append(separation.signs, np.int8(0)), {}
        for j in np.unique(separation.positions).tolist():
            own = np.flatnonzero(separation.positions == j).tolist()
            rank_of = {separation.levels[rank]: rank for rank in own}
            labels = Known([*known.get(j, ()), *rank_of]).spell(given.levels[j])
            ranks = [rank_of.get(label, len(separation)) for label in labels]
            self._ranks[j] = np.array(ranks, np.int32)

    def __call__(self, tile: Tile) -> Signs:
        """Return the sign of each active row's limit, or 0 if it has none."""
        first = np.full(len(tile), len(self._signs) - 1, np.int32)
        for j, ranks in self._ranks.items():
            _lower_ranks(tile.X[:, j], tile.rows, ranks, first)
        return self._signs[first]


@kernel
def _lower_ranks(
    codes: NDArray[np.floating], rows: Positions, ranks: NDArray[np.int32], first: NDArray[np.int32]
) -> None:
    for t in range(len(rows)):
        code = codes[rows[t]]
        if 0 <= code < len(ranks) and code == np.uint32(code):
            first[t] = min(first[t], ranks[np.uint32(code)])


@dataclass(frozen=True)
class SetAside(Step):
    """Leave out the rows of separated levels."""

    limits: Limits
    drops_rows = True

    def __call__(self, tile: Tile) -> Tile:
        if not (aside := self.limits(tile) != 0).any():
            return tile
        tile.select(aside).require_finite()  # a gap is an error wherever it is
        return tile.select(~aside)


def limits_of(tile: Tile) -> Signs | None:
    """Return the sign of each active row's limit. None if the model has no separated level."""
    return tile.active(tile.extras[LIMIT]) if LIMIT in tile.extras else None


class SeparatedLevels(dict[str, int]):
    """The levels that a fit set aside, in that order, and the rows that each then had.

    Attributes
    ----------
    n_rows : int
        The rows that were set aside. One that is in several levels counts once.
    limits : dict of str to float
        The mean that each level predicts: a count of 0, or a probability of 0 or 1.
    """

    n_rows: int
    limits: dict[str, float]
