"""Coordinates in which the columns are close to uncorrelated and of unit size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from scipy.linalg import lapack

from dgd.rows import Floats
from dgd.solvers.objective import Objective
from dgd.stats.columns import ColumnStatistics
from dgd.stats.moments import DiagonalMoments, Moments, reciprocal
from dgd.storage.records import record

_RIDGE = 1e-6  # keeps dependent columns, and luck in the sample, from giving endless steps


@record("Preconditioner", "centre scale rotation exact deflation corrections")
@dataclass(frozen=True)
class Preconditioner:
    """A matrix W such that (X − centre)·W has about the identity as its second moments.

    A ridge penalty counts as part of those moments.

    W = diag(scale) · rotation · (I − d·dᵀ). The rotation removes the correlation of all columns,
    or of the dense ones. The deflation d shrinks the direction of the mean, in a model that has no
    intercept to take it. For sparse columns without a rotation, a rank-one correction I + v·vᵀ
    does its work where their sum hardly varies: the levels of a category, or rows that all have
    about as many words.
    """

    centre: Floats
    scale: Floats
    rotation: Floats | None = None
    exact: bool = False  # the rotation comes from all rows, and leaves out dependent columns
    deflation: Floats | None = None
    corrections: Sequence[tuple[int, Floats]] = ()  # each v, after the column where it starts

    @classmethod
    def of(
        cls,
        objective: Objective,
        statistics: ColumnStatistics,
        own: Floats,
        ridge: Floats,
        root: Floats | None,
    ) -> Self:
        """Make W for columns with the deviations `own`, and a `ridge` against the mean loss.

        `root`, if it is given, whitens the dense columns or all of them.
        """
        diagonal, schema, p, varies = statistics.diagonal, objective.schema, len(own), own > 0
        mean = diagonal.means.values[:p]
        if diagonal.means.count <= p and own.max() < 100 * own[varies].min(initial=np.inf):
            # Wide data has many optima. One scale for all columns leads to the shortest.
            own = np.where(varies, own.max(), 0.0)
        # Without an intercept, a column of ones takes its place.
        spread = own if objective.fit_intercept else np.where(varies, own, 1e-6 * np.abs(mean))
        spread = np.where(spread > 0, np.hypot(spread, np.sqrt(ridge)), 0.0)
        rotation, scale = None, reciprocal(spread)
        if root is not None:
            rotation = np.pad(root, ((0, 0), (0, len(root) - root.shape[1])))
            rotation *= spread[: len(root), None]
        elif statistics.sample is not None:
            rotation = _decorrelate(statistics.sample, own, spread)
        if not objective.fit_intercept:
            uncentred = cls(np.zeros(p), scale, rotation, root is not None)
            offset = uncentred.whiten(mean)
            offset[: 0 if root is None else len(root)] = 0.0  # `root` has allowed for the mean
            length = np.sqrt(1 + offset @ offset)
            return replace(uncentred, deflation=offset / np.sqrt(length * (length + 1)))
        plain = cls(mean, scale, rotation, root is not None)
        if plain.n_rotated > schema.n_dense or not (schema.n_sparse and objective.penalty.smooth):
            return plain
        if schema.category_sizes:
            return plain._corrected_for_levels(ridge, schema.category_sizes)
        return plain._corrected_for_sum(ridge, schema.n_dense, diagonal)

    @property
    def n_rotated(self) -> int:
        return 0 if self.rotation is None else len(self.rotation)

    @property
    def is_complete(self) -> bool:
        """Whether the rotation covers all columns, and met no direction too weak for it."""
        if self.rotation is None or len(self.rotation) < len(self.scale):
            return False
        return bool(_RIDGE * np.vdot(self.rotation, self.rotation) < 0.5)

    def leading(self, count: int) -> Floats:
        """Return the part of W that whitens the first columns."""
        rotation = np.eye(count) if self.rotation is None else self.rotation[:count, :count]
        return self.scale[:count, None] * rotation

    def whiten(self, rows: Floats) -> Floats:
        """Return centred rows, or gradients, in the new coordinates."""
        return self.rotate(rows * self.scale)

    def rotate(self, scaled: Floats) -> Floats:
        """Whiten rows that are scaled already, which it may overwrite."""
        return self._corrected(_times_leading(scaled, self.rotation))

    def restore(self, steps: Floats) -> Floats:
        """Return steps in the new coordinates, which it may overwrite, as ones in the columns'."""
        back = None if self.rotation is None else self.rotation.T
        steps = _times_leading(self._corrected(steps), back)
        steps *= self.scale
        return steps

    def inverse(self, gradient: Floats) -> Floats:
        """Return W·Wᵀ·gradient, which approximates H⁻¹·gradient."""
        return self.restore(self.whiten(gradient))

    def without_needless_rotation(self) -> Self:
        """Drop the rotation if columns hardly correlate, because it costs p² for each row."""
        if self.rotation is None or self.exact or self.deflation is not None:
            return self
        largest_inflation = np.einsum("ij,ij->i", self.rotation, self.rotation).max()
        probe = np.ones(len(self.scale))
        for _ in range(8):  # power iteration on the inverse correlation matrix
            probe = self.rotation @ (probe / np.linalg.norm(probe) @ self.rotation)
        mild = max(largest_inflation, np.linalg.norm(probe)) < 2
        return replace(self, rotation=None) if mild else self

    def keeping_sparse(self, mean: Floats, n_dense: int) -> Self:
        """Return W's scaling, and an exact rotation of dense columns. Means then count as size."""
        offset, exact = (mean - self.centre) * self.scale, self.exact and self.n_rotated <= n_dense
        offset[: self.n_rotated * exact] = 0.0
        scale = self.scale / np.hypot(1.0, offset)
        return type(self)(self.centre, scale, self.rotation if exact else None, exact)

    def _corrected(self, rows: Floats) -> Floats:
        for start, v in self.corrections:
            part = rows[..., start : start + len(v)]
            part += (part @ v)[..., None] * v
        if self.deflation is not None:
            rows -= (rows @ self.deflation)[..., None] * self.deflation
        return rows

    def _corrected_for_levels(self, ridge: Floats, category_sizes: tuple[int, ...]) -> Self:
        """Correct each category. Shares f give diag(f + ridge) − f·fᵀ, which scales to I − u·uᵀ."""
        scale, corrections = self.scale.copy(), []
        for ends in pairwise(accumulate(category_sizes, initial=len(scale) - sum(category_sizes))):
            share, own = self.centre[slice(*ends)], scale[slice(*ends)]
            own[own > 0] = (share + ridge[slice(*ends)])[own > 0] ** -0.5
            root = np.sqrt(max(1 - float(np.sum((share * own) ** 2)), 1e-10))
            corrections.append((ends[0], share * own / np.sqrt(root * (1 + root))))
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
        return replace(self, corrections=((n_dense, correction),))


def sampled_share(sample: Moments, spread: Floats) -> Floats:
    """Return each column's variance in the sample as a share of its own, or −1 if that is far off.

    A sample that misjudges a column's variance cannot be trusted on its correlations.
    """
    seen = sample.squares[: len(spread)] / sample.means.weight
    share = np.divide(seen, spread**2, out=np.ones(len(spread)), where=spread > 0)
    return np.where((share > 0.25) & (share < 4), share, -1.0)


def _times_leading(rows: Floats, matrix: Floats | None) -> Floats:
    if matrix is not None and len(matrix) == rows.shape[-1]:
        return rows @ matrix
    if matrix is not None:
        rows[..., : len(matrix)] = rows[..., : len(matrix)] @ matrix
    return rows


def _decorrelate(sample: Moments, spread: Floats, with_ridge: Floats) -> Floats | None:
    """Return the inverse Cholesky factor of the sample's correlation matrix."""
    p = len(sample.squares) - 1
    if sample.means.count <= p:
        return None
    spread, trusted = spread[:p], sampled_share(sample, spread[:p]) > 0
    inverse = reciprocal(np.sqrt(sample.squares[:p]) * trusted)
    inverse *= spread * reciprocal(with_ridge[:p])
    correlation = sample.scatter[:p, :p] * inverse
    correlation *= inverse[:, None]
    np.fill_diagonal(correlation, 1 + _RIDGE)
    factor, failed = lapack.dpotrf(correlation, overwrite_a=True)
    return None if failed else lapack.dtrtri(factor, overwrite_c=True)[0]
