"""Folds that one pass can serve together, and that pass."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from dgd.rows import Array, Reduction, Tile, Total
from dgd.solvers.objective import Objective
from dgd.storage.records import record

Result = TypeVar("Result")
Pieces = Iterator[tuple[int, Tile]]

REST = -1  # the part that is always trained on


class Partition(ABC):
    """Rows in parts. Each fold is a part, and is held out from a fit on all the other parts."""

    covers: ClassVar[bool] = True  # the parts together are the data

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of folds."""

    @abstractmethod
    def pieces(self, tile: Tile, folds: range) -> Pieces:
        """Yield a tile's rows by part, with the folds outside `folds` in the `REST`."""

    def parts_at_once(self, folds: range) -> int:
        """Return how many parts a stretch of rows is expected to have."""
        return len(folds) + 1

    def held_out(self, objective: Objective, fold: int) -> Objective:
        return objective.through(partial(self._piece, fold, fold))

    def training(self, objective: Objective, fold: int) -> Objective:
        return objective.through(partial(self._piece, fold, REST))

    def reduce(
        self, objective: Objective, reduction: Reduction[Any, Result], folds: range
    ) -> dict[int, Result]:
        """Return the result of each part that has rows, in one pass."""
        add = partial(PartTotals.add, pieces=partial(self.pieces, folds=folds), each=reduction)
        nbytes = reduction.nbytes * self.parts_at_once(folds)
        totals = objective.reduce(Reduction(reduction.name, PartTotals, add, nbytes)).totals
        totals = dict(totals)  # a checkpoint may hold the first; else each is freed in its turn
        return {part: reduction.finalize(totals.pop(part)) for part in sorted(totals)}

    def _piece(self, fold: int, part: int, tile: Tile) -> Tile:
        return dict(self.pieces(tile, range(fold, fold + 1))).get(part, tile.select(slice(0)))


@dataclass(frozen=True)
class Consecutive(Partition):
    """Folds that are ranges of row numbers."""

    borders: Sequence[int]  # where each starts, and where the last stops

    def __len__(self) -> int:
        return len(self.borders) - 1

    def pieces(self, tile: Tile, folds: range) -> Pieces:
        first, last = (bisect_right(self.borders, tile.numbers[at]) - 1 for at in (0, -1))
        for fold in range(max(first, folds.start), min(last + 1, folds.stop)):
            yield fold, tile.within(self._span(fold))
        if first < folds.start or last >= folds.stop:
            start, stop = self.borders[folds.start], self.borders[folds.stop]
            numbers = tile.row_numbers()
            yield REST, tile.select((numbers < start) | (numbers >= stop))

    def parts_at_once(self, folds: range) -> int:
        return 1

    def held_out(self, objective: Objective, fold: int) -> Objective:
        return replace(objective, rows=self._span(fold))

    def _span(self, fold: int) -> range:
        return range(self.borders[fold], self.borders[fold + 1])


@dataclass(frozen=True)
class Labelled(Partition):
    """Folds of any rows."""

    labels: Array  # each row's part, by its number
    n_folds: int

    def __len__(self) -> int:
        return self.n_folds

    def parts_of(self, tile: Tile) -> Array:
        return self.labels[tile.row_numbers()]

    def pieces(self, tile: Tile, folds: range) -> Pieces:
        labels = self.parts_of(tile)
        labels[(labels < folds.start) | (labels >= folds.stop)] = REST
        order = np.argsort(labels, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            yield int(labels[positions[0]]), replace(tile, rows=tile.rows[positions])


@dataclass(frozen=True)
class Resampled(Partition):
    """One split that may leave rows out, repeat them, or have them on both sides."""

    covers: ClassVar[bool] = False
    test: Array  # how often it has each row, by its number
    train: Array

    def __len__(self) -> int:
        return 1

    def pieces(self, tile: Tile, folds: range) -> Pieces:
        for part, counts in (0, self.test), (REST, self.train):
            piece = tile.select(counts[tile.row_numbers()] > 0)
            yield part, replace(piece, weight=tile.weights * counts[np.asarray(tile.numbers)])


@record("PartTotals", "totals")
@dataclass
class PartTotals:
    """A total for each part."""

    totals: dict[int, Any] = field(default_factory=dict)

    def add(self, tile: Tile, pieces: Callable[[Tile], Pieces], each: Reduction[Any, Any]) -> None:
        for part, piece in pieces(tile):
            if len(piece):
                if part not in self.totals:
                    self.totals[part] = each.start()
                each.add(self.totals[part], piece)

    def merge(self, other: Self) -> None:
        """Take over the parts that are new. They stay the other's too, so none is changed."""
        for part, total in other.totals.items():
            self.totals[part] = merged([self.totals[part], total]) if part in self.totals else total


def merged(totals: Sequence[Total]) -> Total:
    """Return the merger of `totals`, which stay as they are."""
    result = copy.deepcopy(totals[0])
    for total in totals[1:]:
        result.merge(total)
    return result


def all_but_each(totals: Sequence[Total], rest: Sequence[Total]) -> Iterator[Total]:
    """Yield for each of `totals` the merger of the other ones and of `rest`, which has 0 or 1.

    Subtracting from the whole would lose digits. Halving takes log k merges for each of k totals,
    and holds as many.
    """
    if len(totals) == 1:
        yield from rest
        return
    first, second = totals[: len(totals) // 2], totals[len(totals) // 2 :]
    for inside, outside in (first, second), (second, first):
        yield from all_but_each(inside, [merged([*rest, *outside])])
