"""Coordinates in which the columns are close to uncorrelated and of unit size."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from scipy.linalg import lapack

from dgd.rows.schema import Schema
from dgd.rows.tile import Floats
from dgd.stats.columns import ColumnStatistics
from dgd.stats.moments import DiagonalMoments, Moments

_RIDGE = 1e-6  # keeps dependent columns, and luck in the sample, from giving endless steps


@dataclass(frozen=True)
class Preconditioner:
    """A matrix W such that (X − centre)·W has about the identity as its second moments.

    A ridge penalty counts as part of those moments.

    W = diag(scale) · rotation · (I − tilt·tiltᵀ). The rotation removes correlation. The tilt
    shrinks the direction of the mean, in a model that has no intercept to take it. Without a
    rotation, a lift I + v·vᵀ does its work on sparse columns whose sum hardly varies: the levels
    of a category, or rows that all have about as many words.
    """

    centre: Floats
    scale: Floats
    rotation: Floats | None = None
    tilt: Floats | None = None
    lifts: tuple[tuple[slice, Floats], ...] = ()

    @classmethod
    def of(
        cls, survey: ColumnStatistics, fit_intercept: bool, ridge: Floats, schema: Schema | None
    ) -> Self:
        """`ridge` is each coefficient's penalty, against the mean loss. Lifts need the `schema`."""
        outline, p = survey.outline, len(ridge)
        mean, own = outline.means.values[:p], outline.means.spread(outline.squares)[:p]
        varies = own > 0
        if outline.means.count <= p and own.max() < 100 * own[varies].min(initial=np.inf):
            # Wide data has many optima. One scale for all columns leads to the shortest.
            own = np.where(varies, own.max(), 0.0)
        # Without an intercept, a column of ones takes its place.
        spread = own if fit_intercept else np.where(varies, own, 1e-6 * np.abs(mean))
        spread = np.hypot(spread, np.sqrt(ridge)) * (spread > 0)
        rotation = None if survey.sample is None else _decorrelate(survey.sample, own, spread)
        scale = np.divide(1.0, spread, out=np.zeros(p), where=spread > 0)
        if fit_intercept:
            plain = cls(mean, scale, rotation)
            if rotation is not None or schema is None or not schema.n_sparse:
                return plain
            if schema.category_sizes:
                return plain._with_levels_lifted(ridge, schema.category_sizes)
            return plain._with_sum_lifted(ridge, schema.n_dense, outline)
        uncentred = cls(np.zeros(p), scale, rotation)
        offset = uncentred.whiten(mean)
        root = np.sqrt(1 + offset @ offset)
        return replace(uncentred, tilt=offset / np.sqrt(root * (root + 1)))

    def whiten(self, rows: Floats) -> Floats:
        """Centred rows or gradients, in the new coordinates."""
        return self.turn(rows * self.scale)

    def turn(self, scaled: Floats) -> Floats:
        """`whiten`, for rows that are scaled already."""
        return self._tilted(scaled if self.rotation is None else scaled @ self.rotation)

    def restore(self, steps: Floats) -> Floats:
        """Steps in the new coordinates, as changes to the coefficients."""
        steps = self._tilted(steps)
        return self.scale * (steps if self.rotation is None else steps @ self.rotation.T)

    def without_needless_rotation(self) -> Self:
        """Rotating a row costs p², which nearly uncorrelated columns do not repay."""
        if self.rotation is None or self.tilt is not None:
            return self
        largest_inflation = np.einsum("ij,ij->i", self.rotation, self.rotation).max()
        probe = np.ones(len(self.scale))
        for _ in range(8):  # power iteration on the inverse correlation matrix
            probe = self.rotation @ (probe / np.linalg.norm(probe) @ self.rotation)
        mild = max(largest_inflation, np.linalg.norm(probe)) < 2
        return replace(self, rotation=None) if mild else self

    def diagonal(self, mean: Floats) -> Self:
        """Scaling alone. Without the tilt, a column's mean is part of its size."""
        offset = (mean - self.centre) * self.scale
        return type(self)(self.centre, self.scale / np.hypot(1.0, offset))

    def _tilted(self, rows: Floats) -> Floats:
        rows = rows.copy() if self.lifts else rows
        for levels, lift in self.lifts:
            rows[..., levels] += (rows[..., levels] @ lift)[..., None] * lift
        return rows if self.tilt is None else rows - (rows @ self.tilt)[..., None] * self.tilt

    def _with_levels_lifted(self, ridge: Floats, category_sizes: tuple[int, ...]) -> Self:
        """Levels with shares f have moments diag(f + ridge) − f·fᵀ, which scale to I − u·uᵀ."""
        scale, lifts = self.scale.copy(), []
        for ends in pairwise(accumulate(category_sizes, initial=len(scale) - sum(category_sizes))):
            share, own = self.centre[slice(*ends)], scale[slice(*ends)]
            own[own > 0] = (share + ridge[slice(*ends)])[own > 0] ** -0.5
            root = np.sqrt(max(1 - float(np.sum((share * own) ** 2)), 1e-10))
            lifts.append((slice(*ends), share * own / np.sqrt(root * (1 + root))))
        return replace(self, scale=scale, lifts=tuple(lifts))

    def _with_sum_lifted(self, ridge: Floats, n_dense: int, outline: DiagonalMoments) -> Self:
        """Without a ridge there may be many optima, and a lift would miss the shortest."""
        scale, ridge = self.scale[n_dense:], ridge[n_dense:]
        ones = np.divide(1.0, scale, out=np.zeros(len(scale)), where=scale > 0)
        actual = max(outline.row_sums, 0) / outline.means.weight + ridge @ (scale > 0)
        if not (ridge.all() and 1e-10 * (expected := ones @ ones) < actual < 0.25 * expected):
            return self
        lift = ones * np.sqrt((np.sqrt(expected / actual) - 1) / expected)
        return replace(self, lifts=((slice(n_dense, None), lift),))


def _decorrelate(sample: Moments, spread: Floats, with_ridge: Floats) -> Floats | None:
    """The inverse Cholesky factor of the sample's correlation matrix."""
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
