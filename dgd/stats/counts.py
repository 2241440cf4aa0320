"""Counts over rows: of levels and labels, of shifted sparse columns, and of missing values."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.families.softmax import MOST_CLASSES
from dgd.jit import kernel
from dgd.rows import Array, Floats, Positions, Tile
from dgd.rows.schema import weight_name
from dgd.storage.records import record

_MOST_LABELS = MOST_CLASSES + 1  # enough to refuse them


@record("Tally", "counts labels n_rows shifted_columns")
@dataclass
class Tally:
    """Counts of whatever one of the `add_` methods looks for."""

    counts: dict[int, NDArray[np.int64]] = field(default_factory=dict)  # of each column's levels
    labels: dict[float, float] = field(default_factory=dict)  # the weight of each
    n_rows: int = 0
    shifted_columns: list[int] = field(default_factory=list)

    def add_rows(self, tile: Tile) -> None:
        self.n_rows += len(tile)

    def add_levels(self, tile: Tile) -> None:
        for j, levels in tile.schema.levels.items():
            if j not in self.counts:
                self.counts[j] = np.zeros(len(levels), np.int64)
            _count(tile.X[:, j], tile.rows, self.counts[j])
        self.n_rows += len(tile)

    def add_signs(self, tile: Tile, signs_of: Callable[[Floats], Floats]) -> None:
        """Count each level's rows in three columns: where `signs_of` y is −1, 0 and 1."""
        y = tile.active(tile.target(0))
        if not np.isfinite(y).all():
            tile.require_finite()
        columns = (signs_of(y) + 1).astype(np.uint8)
        for j, levels in tile.schema.levels.items():
            if j not in self.counts:
                self.counts[j] = np.zeros((len(levels), 3), np.int64)
            _count_by(tile.X[:, j], tile.rows, columns, self.counts[j])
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
        found = np.unique(y)
        weights = np.bincount(found.searchsorted(y), w)[:_MOST_LABELS]
        labels = dict(zip(found.astype(np.float64).tolist(), weights.tolist(), strict=False))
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


@kernel
def _count_by(
    codes: NDArray[np.floating],
    rows: Positions,
    columns: NDArray[np.uint8],
    counts: NDArray[np.int64],
) -> None:
    for t, i in enumerate(rows):
        if 0 <= codes[i] < len(counts):
            counts[int(codes[i]), columns[t]] += 1


@dataclass
class Gaps:
    """Counts of missing values. NaN and infinity count as missing."""

    n_rows: int = 0  # that were looked at
    n_incomplete: int = 0
    by_column: Counter[str] = field(default_factory=Counter)

    def add(self, tile: Tile) -> None:
        self.n_rows += len(tile)
        if (whole := complete(tile)).all():
            return
        broken = tile.select(~whole)
        self.n_incomplete += len(broken)
        schema = tile.schema
        columns = np.nonzero(~np.isfinite(broken.active(tile.X)))[1]
        if tile.S is not None:
            S = tile.S.take(broken.rows).compressed()
            columns = np.append(columns, S.columns[~np.isfinite(S.values)])
        counts = zip(*np.unique(columns, return_counts=True), strict=True)
        self.by_column.update({schema.name(j): int(count) for j, count in counts})
        names = [
            *(schema.target_names or ["y"] * schema.n_targets),
            weight_name(schema),
        ]
        offsets = [] if tile.offset is None else [tile.offset]
        names += [schema.offset or ""] * len(offsets)
        others = broken.active(np.column_stack([tile.y, tile.weights, *offsets]))
        for name, count in zip(names, (~np.isfinite(others)).sum(axis=0).tolist(), strict=True):
            self.by_column += Counter({name: count})

    def add_masks(self, tile: Tile, masks: Callable[[Tile], Mapping[str, Array]]) -> None:
        """Count in the columns whose gaps `masks` finds."""
        found = masks(tile)
        counts = Counter({name: int(mask.sum()) for name, mask in found.items()})
        self.merge(type(self)(len(tile), int(np.any(list(found.values()), axis=0).sum()), counts))

    def merge(self, other: Self) -> None:
        self.n_rows += other.n_rows
        self.n_incomplete += other.n_incomplete
        self.by_column += other.by_column

    def __str__(self) -> str:
        columns = ", ".join(f"{name!r} in {n:,}" for name, n in self.by_column.most_common(20))
        rows = f"{self.n_incomplete:,} of {self.n_rows:,} rows have missing values"
        return f"{rows}: {columns}" if columns else rows


def complete(tile: Tile) -> NDArray[np.bool_]:
    """Return, for each active row, whether all its values are finite."""
    whole = np.ones(len(tile), bool)
    for values in (
        tile.X,
        tile.y,
        *(v[:, None] for v in (tile.weight, tile.offset) if v is not None),
    ):
        _clear_incomplete(values, tile.rows, whole)
    if (S := tile.csr) is not None and not np.isfinite(S.values).all():
        whole &= ~np.isin(tile.rows, S.row_of(np.flatnonzero(~np.isfinite(S.values))))
    return whole


@kernel
def _clear_incomplete(values: Array, rows: Positions, whole: NDArray[np.bool_]) -> None:
    """Clear `whole` for rows that are not finite: zero times a value is zero only if it is."""
    flat, total = values.ravel(), 0.0
    for at in range(len(flat)):
        total += 0.0 * flat[at]
    if total != 0:
        for t, i in enumerate(rows):
            total = 0.0
            for j in range(values.shape[1]):
                total += 0.0 * values[i, j]
            whole[t] &= total == 0
