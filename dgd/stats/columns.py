"""Column statistics: what one pass finds out before a descent starts."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows import Array, Floats, Positions, Reduction, Schema, Tile
from dgd.rows.randomness import drawn
from dgd.rows.sparse import Codes
from dgd.stats.gram import add_to_triangle
from dgd.stats.moments import DiagonalMoments, Moments
from dgd.stats.sparse_moments import diagonal_reduction, moments_reduction
from dgd.stats.together import Totals
from dgd.storage.records import record

_SEED = 0x5A3B1E
_SLOTS = 4096  # levels whose latest row is remembered while pairs are looked for


@record("WithinLevels", "factors weights counts")
@dataclass
class WithinLevels:
    """How the dense columns vary within the levels of each category, from pairs of rows."""

    factors: list[Floats]  # R, where RᵀR / weight estimates their covariance
    weights: Floats
    counts: Floats

    @classmethod
    def zero(cls, n_dense: int, n_categories: int) -> Self:
        factors = [np.zeros((n_dense, n_dense), order="F") for _ in range(n_categories)]
        return cls(factors, np.zeros(n_categories), np.zeros(n_categories))

    def add(self, tile: Tile, most: int) -> None:
        assert isinstance(tile.S, Codes)
        for k, levels in enumerate(tile.S.columns):
            differences, weight = _pairs(tile.X, levels, tile.weights, tile.rows, most)
            if len(differences):
                add_to_triangle(self.factors[k], differences)
            self.weights[k] += weight
            self.counts[k] += len(differences)

    def merge(self, other: Self) -> None:
        for own, theirs in zip(self.factors, other.factors, strict=True):
            add_to_triangle(own, theirs.copy(order="F"))
        self.weights += other.weights
        self.counts += other.counts


@dataclass(frozen=True)
class ColumnStatistics:
    """The diagonal moments of all rows, and more of a sample of them."""

    diagonal: DiagonalMoments
    sample: Moments | None = None  # of all features or of the dense ones, then of one target
    within: WithinLevels | None = None

    @classmethod
    def reduction(
        cls, schema: Schema, fraction: float, dense_only: bool
    ) -> "Reduction[Any, ColumnStatistics]":
        """Return the pass, with this `fraction` of the rows in the sample. 0 is no sample."""
        parts: list[Reduction[Any, Any]] = [diagonal_reduction(schema)]
        if fraction:
            sampled = (dense_part(schema) if dense_only else schema).changed(n_targets=1)
            moments = moments_reduction(sampled)
            add = partial(_add_sample, moments, fraction, dense_only)
            parts.append(replace(moments, add=add))
        if fraction and schema.n_dense and any(schema.category_sizes):
            start = partial(WithinLevels.zero, schema.n_dense, len(schema.category_sizes))
            nbytes = 8 * len(schema.category_sizes) * schema.n_dense**2
            parts.append(Reduction("within", start, partial(_add_pairs, fraction), nbytes))
        return replace(Totals.reduction("statistics", parts), finalize=partial(cls._of, parts))

    @classmethod
    def _of(cls, parts: list[Reduction[Any, Any]], found: Totals) -> Self:
        return cls(*(part.finalize(total) for part, total in zip(parts, found.totals, strict=True)))


def dense_part(schema: Schema) -> Schema:
    """Return the schema of the dense columns alone."""
    return Schema(schema.n_dense, dtype=schema.dtype, n_targets=schema.n_targets)


def _add_sample(
    moments: Reduction[Any, Any], fraction: float, dense_only: bool, total: Any, tile: Tile
) -> None:
    rows = drawn(tile, _SEED, 0.0, fraction).rows if fraction < 1 else tile.rows
    if len(rows):
        S = None if dense_only else tile.S
        moments.add(total, replace(tile, rows=rows, S=S, y=tile.target(0)[:, None]))


def _add_pairs(fraction: float, total: WithinLevels, tile: Tile) -> None:
    total.add(tile, 1 + int(fraction * len(tile)))


@kernel
def _pairs(
    X: Array, levels: NDArray[np.int32], w: Floats, rows: Positions, most: int
) -> tuple[Floats, float]:
    """Return the weighted differences of up to `most` pairs of rows that share a level."""
    latest, differences = np.full(_SLOTS, -1, np.int32), np.empty((most, X.shape[1]))
    count, weight = 0, 0.0
    for i in rows:
        slot = levels[i] % _SLOTS
        other, latest[slot] = latest[slot], i
        if other >= 0 and levels[other] == levels[i]:
            root = np.sqrt(w[i] / (w[i] + w[other]) * w[other])
            for j in range(X.shape[1]):
                differences[count, j] = root * (np.float64(X[i, j]) - X[other, j])
            count, weight = count + 1, weight + (w[i] + w[other]) / 2
            if count == most:
                break
    return differences[:count], weight
