"""Coordinates in which the columns are close to uncorrelated and of unit size."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from scipy.linalg import lapack

from dgd.rows import Floats, Schema
from dgd.stats.columns import ColumnStatistics
from dgd.stats.moments import DiagonalMoments, Moments, reciprocal

_RIDGE = 1e-6  # keeps dependent columns, and luck in the sample, from giving endless steps


@dataclass(frozen=True)
class Preconditioner:
    """A matrix W such that (X − centre)·W has about the identity as its second moments.

    A ridge penalty counts as part of those moments.

    W = diag(scale) · rotation · (I − d·dᵀ). The rotation removes correlation. The deflation d
    shrinks the direction of the mean, in a model that has no intercept to take it. Without a
    rotation, a rank-one correction I + v·vᵀ does its work on sparse columns whose sum hardly
    varies: the levels of a category, or rows that all have about as many words.
    """

    centre: Floats
    scale: Floats
    rotation: Floats | None = None
    deflation: Floats | None = None
    corrections: tuple[tuple[slice, Floats], ...] = ()

    @classmethod
    def of(
        cls, statistics: ColumnStatistics, fit_intercept: bool, ridge: Floats, schema: Schema | None
    ) -> Self:
        """Make W for a `ridge` against the mean loss. Without `schema` it has no corrections."""
        diagonal, p = statistics.diagonal, len(ridge)
        mean, own = diagonal.means.values[:p], diagonal.means.spread(diagonal.squares)[:p]
        varies = own > 0
        if diagonal.means.count <= p and own.max() < 100 * own[varies].min(initial=np.inf):
            # Wide data has many optima. One scale for all columns leads to the shortest.
            own = np.where(varies, own.max(), 0.0)
        # Without an intercept, a column of ones takes its place.
        spread = own if fit_intercept else np.where(varies, own, 1e-6 * np.abs(mean))
        spread = np.where(spread > 0, np.hypot(spread, np.sqrt(ridge)), 0.0)
        rotation = (
            None if statistics.sample is None else _decorrelate(statistics.sample, own, spread)
        )
        scale = reciprocal(spread)
        if fit_intercept:
            plain = cls(mean, scale, rotation)
            if rotation is not None or schema is None or not schema.n_sparse:
                return plain
            if schema.category_sizes:
                return plain._corrected_for_levels(ridge, schema.category_sizes)
            return plain._corrected_for_sum(ridge, schema.n_dense, diagonal)
        uncentred = cls(np.zeros(p), scale, rotation)
        offset = uncentred.whiten(mean)
        root = np.sqrt(1 + offset @ offset)
        return replace(uncentred, deflation=offset / np.sqrt(root * (root + 1)))

    def whiten(self, rows: Floats) -> Floats:
        """Return centred rows, or gradients, in the new coordinates."""
        return self.rotate(rows * self.scale)

    def rotate(self, scaled: Floats) -> Floats:
        """Whiten rows that are scaled already."""
        return self._corrected(scaled if self.rotation is None else scaled @ self.rotation)

    def restore(self, steps: Floats) -> Floats:
        """Return steps in the new coordinates as changes to the coefficients."""
        steps = self._corrected(steps)
        return self.scale * (steps if self.rotation is None else steps @ self.rotation.T)

    def inverse(self, gradient: Floats) -> Floats:
        """Return W·Wᵀ·gradient, which approximates H⁻¹·gradient."""
        return self.restore(self.whiten(gradient))

    def without_needless_rotation(self) -> Self:
        """Drop the rotation if columns hardly correlate, because it costs p² for each row."""
        if self.rotation is None or self.deflation is not None:
            return self
        largest_inflation = np.einsum("ij,ij->i", self.rotation, self.rotation).max()
        probe = np.ones(len(self.scale))
        for _ in range(8):  # power iteration on the inverse correlation matrix
            probe = self.rotation @ (probe / np.linalg.norm(probe) @ self.rotation)
        mild = max(largest_inflation, np.linalg.norm(probe)) < 2
        return replace(self, rotation=None) if mild else self

    def scaling(self, mean: Floats) -> Self:
        """Return W's scaling alone. Without the deflation, a column's mean is part of its size."""
        offset = (mean - self.centre) * self.scale
        return type(self)(self.centre, self.scale / np.hypot(1.0, offset))

    def _corrected(self, rows: Floats) -> Floats:
        rows = rows.copy() if self.corrections else rows
        for levels, correction in self.corrections:
            rows[..., levels] += (rows[..., levels] @ correction)[..., None] * correction
        return (
            rows
            if self.deflation is None
            else rows - (rows @ self.deflation)[..., None] * self.deflation
        )

    def _corrected_for_levels(self, ridge: Floats, category_sizes: tuple[int, ...]) -> Self:
        """Correct each category. Shares f give diag(f + ridge) − f·fᵀ, which scales to I − u·uᵀ."""
        scale, corrections = self.scale.copy(), []
        for ends in pairwise(accumulate(category_sizes, initial=len(scale) - sum(category_sizes))):
            share, own = self.centre[slice(*ends)], scale[slice(*ends)]
            own[own > 0] = (share + ridge[slice(*ends)])[own > 0] ** -0.5
            root = np.sqrt(max(1 - float(np.sum((share * own) ** 2)), 1e-10))
            corrections.append((slice(*ends), share * own / np.sqrt(root * (1 + root))))
        return replace(self, scale=scale, corrections=tuple(corrections))

    def _corrected_for_sum(self, ridge: Floats, n_dense: int, diagonal: DiagonalMoments) -> Self:
        """Correct the direction of the sparse columns' sum, if that varies little."""
        scale, ridge = self.scale[n_dense:], ridge[n_dense:]
        ones = reciprocal(scale)
        actual = max(diagonal.row_sums, 0) / diagonal.means.weight + ridge[scale > 0].sum()
        # Without a ridge there may be many optima, and a correction would miss the shortest.
        if not (ridge.all() and 1e-10 * (expected := ones @ ones) < actual < 0.25 * expected):
            return self
        correction = ones * np.sqrt((np.sqrt(expected / actual) - 1) / expected)
        return replace(self, corrections=((slice(n_dense, None), correction),))


def _decorrelate(sample: Moments, spread: Floats, with_ridge: Floats) -> Floats | None:
    """Return the inverse Cholesky factor of the sample's correlation matrix."""
    p = len(spread)
    if sample.means.count <= p:
        return None
    seen = np.sqrt(sample.scatter.diagonal()[:p])
    ratio = np.divide(seen**2 / sample.means.weight, spread**2, out=np.zeros(p), where=spread > 0)
    # A sample that misjudges a column's variance cannot be trusted on its correlations.
    inverse = np.divide(1.0, seen, out=np.zeros(p), where=(ratio > 0.25) & (ratio < 4))
    inverse *= np.divide(spread, with_ridge, out=np.zeros(p), where=spread > 0)
    correlation = sample.scatter[:p, :p] * inverse
    correlation *= inverse[:, None]
    np.fill_diagonal(correlation, 1 + _RIDGE)
    factor, failed = lapack.dpotrf(correlation, overwrite_a=True)
    return None if failed else lapack.dtrtri(factor, overwrite_c=True)[0]
