"""Folds that share out each class evenly, and folds that keep each group whole."""

import heapq
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import numpy as np

from dgd.errors import DataError
from dgd.rows import Array, Collected, Reduction, Tile
from dgd.rows.tile import GROUP
from dgd.solvers.objective import Objective
from dgd.solvers.validation.partitions import Labelled
from dgd.storage.records import record

_BUCKETS = 2**16  # among which groups are spread by their keys, so that memory is bounded


@dataclass(frozen=True)
class Stratified(Labelled):
    """scikit-learn's `StratifiedKFold`: each class's rows are cut into consecutive folds.

    `labels` has class·`n_rows` + row number, for the row before each class starts a later fold.
    """

    n_rows: int

    @classmethod
    def of(cls, objective: Objective, n_folds: int) -> Self:
        """It takes a pass, and a look at the tiles where folds meet."""
        n_classes, n_rows = max(objective.family.n_margins, 2), objective.data.layout.n_rows
        tiles = _collected(objective, partial(_census, n_classes, n_rows))
        spans, counts, firsts = zip(*tiles, strict=True)
        before = np.cumsum([np.zeros(n_classes, np.int64), *counts], axis=0)
        rows_in = cache(lambda at: np.hstack(_collected(objective, _classes, spans[at])))
        borders, start = np.full((n_classes, n_folds - 1), n_rows - 1), 0
        for own in np.argsort(np.min(firsts, axis=0)):  # the rows are dealt out class by class
            stop, folds = start + before[-1, own], np.arange(n_folds - 1)
            sizes = (stop - folds - 1) // n_folds - (start - folds - 1) // n_folds
            for fold, rank in enumerate(sizes.cumsum()):
                if (at := before[:, own].searchsorted(rank, "right") - 1) < len(spans):
                    numbers, classes = rows_in(at)
                    borders[own, fold] = numbers[classes == own][rank - before[at, own]] - 1
            start = stop
        borders += n_rows * np.arange(n_classes)[:, None]
        return cls(borders.ravel(), n_folds, n_rows)

    def parts_of(self, tile: Tile) -> Array:
        numbers, classes = _classes(tile)
        passed = self.labels.searchsorted(classes * self.n_rows + numbers)
        return (passed - classes * (self.n_folds - 1)).astype(np.min_scalar_type(-self.n_folds))


def _collected(objective: Objective, function: Any, rows: range | None = None) -> list[Any]:
    add = partial(Collected.add, function=function)
    return objective.reduce(Reduction("strata", Collected, add), rows).items


def _classes(tile: Tile) -> Array:
    """Return the rows' numbers, and their classes."""
    return np.array([tile.row_numbers(), tile.active(tile.target(0))], np.int64)


def _census(n_classes: int, n_rows: int, tile: Tile) -> tuple[range, Array, Array]:
    """Return a tile's span, and each class's count and first row."""
    (numbers, classes), firsts = _classes(tile), np.full(n_classes, n_rows)
    np.minimum.at(firsts, classes, numbers)
    return range(numbers[0], numbers[-1] + 1), np.bincount(classes, minlength=n_classes), firsts


@dataclass(frozen=True)
class Grouped(Labelled):
    """Folds by the key of each row's group. `labels` has the fold of each bucket."""

    @classmethod
    def of(cls, objective: Objective, n_folds: int) -> Self:
        """Give each group, the largest first, to the smallest fold. It takes a pass."""
        counts = objective.reduce(Reduction("groups", _Sizes, _Sizes.add, 8 * _BUCKETS)).counts
        if (n_groups := np.count_nonzero(counts)) < n_folds:
            raise DataError(
                f"{n_folds} folds need as many groups, but there are {n_groups}. Use fewer folds."
            )
        labels = np.zeros(_BUCKETS, np.min_scalar_type(-n_folds))
        folds = [(0, fold) for fold in range(n_folds)]
        for bucket in np.argsort(-counts, kind="stable")[:n_groups].tolist():
            size, labels[bucket] = folds[0]
            heapq.heapreplace(folds, (size + int(counts[bucket]), folds[0][1]))
        return cls(labels, n_folds)

    def parts_of(self, tile: Tile) -> Array:
        return self.labels[_buckets(tile)]


@record("GroupSizes", "counts")
@dataclass
class _Sizes:
    counts: Array = field(default_factory=partial(np.zeros, _BUCKETS, np.int64))

    def add(self, tile: Tile) -> None:
        np.add.at(self.counts, _buckets(tile), 1)

    def merge(self, other: Self) -> None:
        self.counts += other.counts


def _buckets(tile: Tile) -> Array:
    return (tile.active(tile.extras[GROUP]) % _BUCKETS).astype(np.intp)
