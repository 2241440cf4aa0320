"""Which rows have missing values, and in which columns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows.positions import Positions
from dgd.rows.tile import Tile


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
            schema.weight_name or "sample_weight",
        ]
        others = np.column_stack([broken.active(tile.y), broken.active(tile.weights)])
        for name, count in zip(names, (~np.isfinite(others)).sum(axis=0).tolist(), strict=True):
            self.by_column += Counter({name: count})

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
    for values in tile.X, tile.y, *([] if tile.weight is None else [tile.weight[:, None]]):
        _clear_incomplete(values, tile.rows, whole)
    if (S := tile.csr) is not None and not np.isfinite(S.values).all():
        whole &= ~np.isin(tile.rows, S.row_of(np.flatnonzero(~np.isfinite(S.values))))
    return whole


@kernel
def _clear_incomplete(values: NDArray[Any], rows: Positions, whole: NDArray[np.bool_]) -> None:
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
