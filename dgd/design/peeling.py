"""Drop the levels whose rows an absorbed effect fits perfectly, until none is left.

A singleton is a level with one row. A level is separated if its rows send it to infinity. Their
rows say nothing of the other coefficients, and each that goes may leave more such levels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.families.base import Family
from dgd.jit import kernel, prefetch
from dgd.rows import Array, Collected, Floats, Indices, Passes, Positions, Reduction, Step, Tile
from dgd.rows.products import predictors
from dgd.rows.tile import LEVELS

Counts = NDArray[np.uint32]
Signs = NDArray[np.int8]

_N_SIGNS, _NEITHER = 3, 1  # a level's first entries count its rows by their separation signs
_KEPT = 2**32 - 1  # the turn of a level that is not dropped
_AHEAD = 16


@dataclass(frozen=True)
class Peeling:
    """Which levels were dropped, and in what order."""

    starts: Indices  # of each effect's levels
    counts: Array  # the rows that each has left
    turns: Counts  # when it was dropped. The separated ones of a round share theirs
    signs: Signs  # of its limit, if it is separated
    n_rows: int  # that are left
    n_singletons: int
    n_separated: int  # rows

    @classmethod
    def of_nothing(cls, starts: Indices, counts: Array) -> Self:
        """Return the peeling that leaves all of these rows."""
        turns = np.broadcast_to(np.uint32(_KEPT), len(counts))
        signs = np.zeros(len(counts), np.int8)
        return cls(starts, counts, turns, signs, int(counts[: starts[1]].sum()), 0, 0)

    @classmethod
    def of(cls, passes: Passes, family: Family, starts: Indices) -> Self:
        """Make a pass, and another for each round of separated levels."""
        n_levels, n_singletons, turn, n_rows = int(starts[-1]), 0, 0, None
        turns, signs = np.full(n_levels, _KEPT, np.uint32), np.zeros(n_levels, np.int8)
        shape = n_levels, _N_SIGNS + len(starts) - 2
        while True:
            add = partial(Tally.add, family=family, keep=KeepLevels.of(turns == _KEPT))
            reduction = Reduction(
                "levels",
                partial(Tally.zero, shape),
                add,
                4 * shape[0] * shape[1],
                is_bulky=bool(turn),
            )
            tally = passes.reduce(reduction)
            n_rows, found = tally.n_rows if n_rows is None else n_rows, tally.levels
            peeled = _drop_singletons(found, starts, turns, turn)
            n_singletons, turn = n_singletons + peeled, turn + peeled
            down, neither, up = (found[:, sign] > 0 for sign in range(_N_SIGNS))
            if not (separated := (down != up) & ~neither).any():
                break
            turns[separated], signs[separated] = turn, np.where(up[separated], 1, -1)
            turn += 1
        counts, left = found[:, 0] + found[:, 1] + found[:, 2], tally.n_rows - peeled
        return cls(starts, counts, turns, signs, left, n_singletons, n_rows - left - n_singletons)

    def completed(
        self, passes: Passes, family: Family, theta: Floats, values: Floats
    ) -> Floats | None:
        """Fill in the `values` of the dropped levels, and return all limits if any is separated.

        A singleton gets what fits its row. That takes a pass.
        """
        values[self.counts == 0], limits = np.nan, np.zeros(len(values))
        if not (self.n_singletons or self.n_separated):
            return None
        numbers, rest = np.empty((0, len(self.starts) - 1), np.uint32), np.empty(0)
        if self.n_singletons:
            own = partial(_singletons, self.turns, self.signs, family.link, theta)
            add = partial(Collected.add, function=own)
            found = passes.reduce(Reduction("singletons", Collected, add, is_bulky=True)).items
            numbers, rest = map(np.concatenate, zip(*found, strict=True))
        (dropped,) = (self.turns != _KEPT).nonzero()
        backwards = dropped[np.argsort(self.turns[dropped], kind="stable")[::-1]]
        rows = np.argsort(self.turns[numbers].min(axis=1))[::-1]
        _fill(backwards, self.turns, self.signs, numbers[rows], rest[rows], values, limits)
        return limits if self.signs.any() else None


@dataclass(frozen=True)
class KeepLevels(Step):
    """Leaves out the rows that have a level which is not `kept`."""

    kept: NDArray[np.bool_] | None  # None for all
    drops_rows = is_bulky = True
    costly = False

    @classmethod
    def of(cls, kept: NDArray[np.bool_]) -> Self:
        return cls(None if kept.all() else kept)

    def __call__(self, tile: Tile) -> Tile:
        if self.kept is None:
            return tile
        return tile.select(_all_kept(tile.extras[LEVELS], tile.rows, self.kept))


@dataclass
class Tally:
    """For each level, its rows by their signs, and the XOR of their levels in each other effect.

    So the other levels of a singleton's row are known without reading it again.
    """

    levels: Counts
    n_rows: int = 0

    @classmethod
    def zero(cls, shape: tuple[int, int]) -> Self:
        return cls(np.zeros(shape, np.uint32))

    def add(self, tile: Tile, family: Family, keep: KeepLevels) -> None:
        if keep.kept is None and not np.isfinite(tile.y.sum() + tile.X.sum()):
            tile.require_finite()  # a gap is an error also in a row that is dropped
        tile = keep(tile)
        signs = family.separation_signs(tile.active(tile.target(0)))
        _count(tile.extras[LEVELS], tile.rows, signs, self.levels)
        self.n_rows += len(tile)

    def merge(self, other: Self) -> None:
        _merge(self.levels, other.levels)
        self.n_rows += other.n_rows


def _singletons(
    turns: Counts, signs: Signs, link: Callable[[Floats], Floats], theta: Floats, tile: Tile
) -> tuple[Counts, Floats]:
    """Return the levels of the rows that went as singletons, and what those have to add up to."""
    tile = tile.select(_went_as_singletons(tile.extras[LEVELS], tile.rows, turns, signs))
    rest = link(tile.active(tile.target(0))) - predictors(tile, theta)[:, 0]
    return tile.active(tile.extras[LEVELS]), rest


@kernel
def _all_kept(numbers: Counts, rows: Positions, kept: NDArray[np.bool_]) -> NDArray[np.bool_]:
    result = np.ones(len(rows), np.bool_)
    for k in range(numbers.shape[1]):
        for t in range(len(rows)):
            result[t] &= kept[numbers[rows[t], k]]
    return result


@kernel
def _went_as_singletons(
    numbers: Counts, rows: Positions, turns: Counts, signs: Signs
) -> NDArray[np.bool_]:
    result = np.empty(len(rows), np.bool_)
    for t in range(len(rows)):
        first = numbers[rows[t], 0]
        for k in range(1, numbers.shape[1]):
            first = numbers[rows[t], k] if turns[numbers[rows[t], k]] < turns[first] else first
        result[t] = turns[first] != _KEPT and not signs[first]
    return result


@kernel
def _count(numbers: Counts, rows: Positions, signs: Floats, levels: Counts) -> None:
    n, n_effects, address = len(rows), numbers.shape[1], np.int64(levels.ctypes.data)
    for k in range(n_effects):
        for t in range(n):
            prefetch(
                address + levels.strides[0] * np.int64(numbers[rows[min(t + _AHEAD, n - 1)], k])
            )
            levels[numbers[rows[t], k], np.uint64(_NEITHER + np.int64(signs[t]))] += 1
        for other in range(n_effects - 1):
            j, at = np.uint64(other + (other >= k)), np.uint64(_N_SIGNS + other)
            for t in range(n):
                levels[numbers[rows[t], k], at] ^= numbers[rows[t], j]


@kernel
def _merge(levels: Counts, others: Counts) -> None:
    for level in range(len(levels)):
        for j in range(_N_SIGNS):
            levels[level, j] += others[level, j]
        for j in range(_N_SIGNS, levels.shape[1]):
            levels[level, j] ^= others[level, j]


@kernel
def _drop_singletons(levels: Counts, starts: Indices, turns: Counts, turn: int) -> int:
    """Take the rows of singletons from `levels`, and return how many they were."""
    n_effects, count = len(starts) - 1, 0
    row, waiting = np.empty(n_effects, np.int64), [0]
    for first in range(len(levels)):
        if levels[first, _NEITHER] == 1:
            waiting.append(first)
        while waiting:
            level = waiting.pop()
            if levels[level, _NEITHER] != 1 or levels[level, 0] or levels[level, 2]:
                continue
            own = np.searchsorted(starts, level, "right") - 1
            for k in range(n_effects):
                row[k] = level if k == own else levels[level, _N_SIGNS + k - (k > own)]
            for k in range(n_effects):
                levels[row[k], _NEITHER] -= 1
                for other in range(n_effects - 1):
                    levels[row[k], _N_SIGNS + other] ^= row[other + (other >= k)]
                waiting.append(row[k])
            turns[level] = turn + count
            count += 1
    return count


@kernel
def _fill(
    dropped: Array,
    turns: Counts,
    signs: Signs,
    numbers: Counts,
    rest: Floats,
    values: Floats,
    limits: Floats,
) -> None:
    """Go through the levels from the last that was dropped. So do the singletons' rows.

    A separated level outweighs all that went after it, and a singleton makes up for them.
    """
    i, size, largest, turn = 0, 1.0, 1.0, _KEPT
    for level in dropped:
        values[level] = 0.0
        if signs[level]:
            size = size if turns[level] == turn else min(numbers.shape[1] * largest, 1e300)
            limits[level], turn = signs[level] * size, turns[level]
        else:
            value, limit = rest[i], 0.0
            for other in numbers[i]:
                values[other] = 0.0 if np.isnan(values[other]) else values[other]
                value, limit = value - values[other], limit - limits[other]
            values[level], limits[level], i = value, limit, i + 1
        largest = max(largest, abs(limits[level]))
