"""DᵀWD for the effects' dummy columns D: the weight that each two levels have in common.

Its upper triangle is held as compressed rows, in parts. A level's row has those of later effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel, prefetch
from dgd.rows import Array, Floats, Indices, Tile
from dgd.rows.tile import LEVELS

Numbers = NDArray[np.uint32]
Starts = NDArray[np.uint64]

ENTRY_BYTES = 12
_AHEAD, _ROWS_PER_CELL = 16, 4


class Part(NamedTuple):
    """The rows of some levels of one effect. No row has a column twice."""

    first: int  # level
    starts: Starts
    columns: Numbers  # levels
    weights: Array  # counts of rows, if those have no weights

    @property
    def stop(self) -> int:
        return self.first + len(self.starts) - 1


Entries = tuple[Numbers, Floats | None]  # rows of levels, and their weights unless all are 1
Piece = tuple[range, int]  # some levels, and the effect that they are of


def compressed(
    levels: range, column: int, entries: Sequence[Entries], parts: Sequence[Part], n_levels: int
) -> Part:
    """Sum the entries whose level in `column` is among `levels`, and the same rows of `parts`.

    Each entry counts for every later column.
    """
    first, starts = levels.start, np.zeros(len(levels) + 2, np.uint64)
    parts = [part for part in parts if part.first < levels.stop and first < part.stop]
    shape = len(levels), n_levels - levels.stop
    if 0 < _ROWS_PER_CELL * shape[0] * shape[1] <= sum(len(numbers) for numbers, _ in entries):
        entries, parts = [], [*parts, _crossed(levels, column, entries, shape)]
    entries = [each for each in entries if _count(each[0], column, first, starts[2:])]
    for part in parts:
        low, high = max(first, part.first), min(levels.stop, part.stop)
        sizes = np.diff(part.starts[low - part.first : high - part.first + 1])
        starts[2 + low - first : 2 + high - first] += sizes
    np.cumsum(starts, out=starts)
    kinds = [
        *(part.weights.dtype for part in parts),
        *(w.dtype for _, w in entries if w is not None),
    ]
    kind = np.result_type(np.uint32, *kinds)
    columns, weights = np.empty(starts[-1], np.uint32), np.empty(starts[-1], kind)
    for part in parts:
        _copy(part, first, starts[1:-1], columns, weights)
    for numbers, w in entries:
        _place(numbers, w, column, first, starts[1:-1], columns, weights)
    count = _sum_repeats(starts[:-1], columns, weights, n_levels)
    for values in columns, weights:
        values.resize(count, refcheck=False)
    return Part(first, starts[:-1], columns, weights)


def _crossed(
    levels: range, column: int, entries: Sequence[Entries], shape: tuple[int, int]
) -> Part:
    """Sum entries in a full table, of `levels` by all that follow. It is small beside them."""
    table = np.zeros(shape, np.uint32 if entries[0][1] is None else np.float64)
    for numbers, w in entries:
        _add_cells(numbers, w, column, levels.start, table)
    rows, columns = table.nonzero()
    starts = rows.searchsorted(np.arange(len(table) + 1)).astype(np.uint64)
    return Part(
        levels.start, starts, (columns + levels.stop).astype(np.uint32), table[rows, columns]
    )


@dataclass
class Pairs:
    """A total of the rows of the effects from `first` on. Tiles wait as they are, up to a point."""

    starts: Indices  # of the effects
    first: int
    most_waiting: float  # rows
    countable: bool  # 32 bits hold any count of rows
    waiting: list[Entries] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    n_waiting: int = 0

    def add(self, tile: Tile) -> None:
        weights = None if tile.weight is None and self.countable else tile.active(tile.weights)
        self._take([(tile.active(tile.extras[LEVELS]), weights)], [])

    def merge(self, other: Self) -> None:
        self._take(other.waiting, other.parts)

    def part(self, piece: Piece) -> Part:
        return compressed(*piece, self.waiting, self.parts, self.starts[-1])

    def _take(self, waiting: list[Entries], parts: list[Part]) -> None:
        twice = bool(parts and self.parts)
        self.waiting, self.parts = self.waiting + waiting, self.parts + parts
        self.n_waiting += sum(len(numbers) for numbers, _ in waiting)
        if twice or self.n_waiting > self.most_waiting:
            effects = range(self.first, len(self.starts) - 2)
            self.parts = [self.part((range(*self.starts[k : k + 2]), k)) for k in effects]
            self.waiting, self.n_waiting = [], 0


@kernel
def _count(numbers: Numbers, column: int, first: int, counts: Starts) -> bool:
    """Add to the length of each row, and tell whether any has grown."""
    n, own, each = np.uint64(len(counts)), np.uint64(column), numbers.shape[1] - 1 - column
    found = False
    for i in range(len(numbers)):
        row = np.uint64(np.int64(numbers[i, own]) - first)
        if row < n:
            counts[row] += np.uint64(each)
            found = True
    return found


@kernel
def _add_cells(numbers: Numbers, w: Any, column: int, first: int, table: Array) -> None:
    n, own, stop = np.uint64(len(table)), np.uint64(column), first + len(table)
    for k in range(own + np.uint64(1), np.uint64(numbers.shape[1])):
        for i in range(len(numbers)):
            row = np.uint64(np.int64(numbers[i, own]) - first)
            if row < n:
                table[row, np.uint64(numbers[i, k] - stop)] += 1 if w is None else w[i]


@kernel
def _place(
    numbers: Numbers,
    w: Any,
    column: int,
    first: int,
    ends: Starts,
    columns: Numbers,
    weights: Floats,
) -> None:
    """Put each entry at the end of its row."""
    n, own, one = np.uint64(len(ends)), np.uint64(column), np.uint64(1)
    at_ends, at_columns = np.int64(ends.ctypes.data), np.int64(columns.ctypes.data)
    at_weights, chosen, count = np.int64(weights.ctypes.data), np.empty(len(numbers), np.uint32), 0
    rows = np.empty(len(numbers) + 2 * _AHEAD, np.uint32)
    for i in range(len(numbers)):  # without a branch, as rows come in any order
        row = np.uint64(np.int64(numbers[i, own]) - first)
        chosen[count], rows[count] = i, row
        count += int(row < n)
    for t in range(2 * _AHEAD):
        rows[count + t] = 0
    for t in range(count):
        prefetch(at_ends + 8 * np.int64(rows[t + 2 * _AHEAD]))
        ahead = np.int64(ends[rows[t + _AHEAD]])
        prefetch(at_columns + 4 * ahead)
        prefetch(at_weights + weights.itemsize * ahead)
        i, at = chosen[t], ends[rows[t]]
        for k in range(own + one, np.uint64(numbers.shape[1])):
            columns[at], weights[at] = numbers[i, k], 1 if w is None else w[i]
            at += one
        ends[rows[t]] = at


@kernel
def _copy(part: Part, first: int, ends: Starts, columns: Numbers, weights: Floats) -> None:
    for level in range(
        max(first, part.first), min(first + len(ends), part.first + len(part.starts) - 1)
    ):
        at = ends[level - first]
        for own in range(part.starts[level - part.first], part.starts[level - part.first + 1]):
            columns[at], weights[at] = part.columns[own], part.weights[own]
            at += np.uint64(1)
        ends[level - first] = at


@kernel
def _sum_repeats(starts: Starts, columns: Numbers, weights: Floats, n_levels: int) -> int:
    """Leave one entry for each column of a row, and return how many are left in all."""
    after, count, start = np.zeros(n_levels, np.uint64), np.uint64(0), np.uint64(0)
    for row in range(len(starts) - 1):
        first, stop = count, starts[row + 1]
        for at in range(start, stop):
            column, weight = columns[at], weights[at]
            if after[column] > first:
                weights[after[column] - np.uint64(1)] += weight
            else:
                columns[count], weights[count] = column, weight
                count += np.uint64(1)
                after[column] = count
        start, starts[row + 1] = stop, count
    return int(count)
