"""Which levels and labels occur among the rows, and which sparse columns are far from zero."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows.positions import Positions
from dgd.rows.tile import Tile
from dgd.storage.records import record

_MOST_LABELS = 10  # enough for a message


@record("Tally", "counts labels n_rows shifted_columns")
@dataclass
class Tally:
    """Counts of whatever one of the three `add_` methods looks for."""

    counts: dict[int, NDArray[np.int64]] = field(default_factory=dict)  # of each column's levels
    labels: dict[float, float] = field(default_factory=dict)  # the weight of each
    n_rows: int = 0
    shifted_columns: list[int] = field(default_factory=list)

    def add_levels(self, tile: Tile) -> None:
        for j, levels in tile.schema.levels.items():
            if j not in self.counts:
                self.counts[j] = np.zeros(len(levels), np.int64)
            _count(tile.X[:, j], tile.rows, self.counts[j])
        self.n_rows += len(tile)

    def add_shifted(self, tile: Tile) -> None:
        """Note the sparse columns whose mean is over 10 deviations from zero in the first tile."""
        assert tile.S is not None
        if not self.n_rows:
            S = tile.S.take(tile.rows).compressed()
            columns, which = np.unique(S.columns, return_inverse=True)
            with np.errstate(all="ignore"):
                total, square = (np.bincount(which, S.values.astype(float) ** k) for k in (1, 2))
                self.shifted_columns = columns[total**2 > 0.99 * len(tile) * square].tolist()
        self.n_rows += len(tile)

    def add_labels(self, tile: Tile) -> None:
        y, w = tile.active(tile.target(0)), tile.active(tile.weights)
        if not np.isfinite(y).all():
            tile.require_finite()
        labels: dict[float, float] = {}
        label = y.min()
        while label < np.inf and len(labels) < _MOST_LABELS:  # mostly two: faster than sorting
            labels[float(label)] = float(w @ (y == label))
            label = np.where(y > label, y, np.inf).min()
        self.merge(type(self)({}, labels, len(tile)))

    def merge(self, other: Self) -> None:
        for j, counts in other.counts.items():
            self.counts[j] = self.counts[j] + counts if j in self.counts else counts
        for label, weight in other.labels.items():
            if label in self.labels or len(self.labels) < _MOST_LABELS:
                self.labels[label] = self.labels.get(label, 0.0) + weight
        self.shifted_columns = self.shifted_columns if self.n_rows else other.shifted_columns
        self.n_rows += other.n_rows


@kernel
def _count(codes: NDArray[np.floating], rows: Positions, counts: NDArray[np.int64]) -> None:
    for i in rows:
        if 0 <= codes[i] < len(counts):
            counts[int(codes[i])] += 1
