"""Coordinates in which the columns are close to uncorrelated and of unit size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, qr, solve_triangular

from dgd.rows import Floats, Indices
from dgd.solvers.direct.factors import WORST_CONDITION, Factor
from dgd.solvers.objective import Objective
from dgd.stats.columns import ColumnStatistics
from dgd.stats.moments import DiagonalMoments, Moments, reciprocal
from dgd.storage.records import record

_RIDGE = 1e-6  # keeps dependent columns, and luck in the sample, from giving endless steps
_DEPENDENT = 1e-14  # what rounding leaves of a scaled column


@record("Preconditioner", "centre scale rotation exact deflation corrections factor")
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
    factor: Floats | None = None  # R of the scaled dense columns, for a rotation `among` some

    @classmethod
    def of(
        cls,
        objective: Objective,
        statistics: ColumnStatistics,
        spread: Floats,
        ridge: Floats,
        exact: tuple[Factor, int] | None,
    ) -> "Preconditioner":
        """Make W for columns with this `spread`, and a `ridge` against the mean loss.

        `exact` is the factor of the dense columns or of all, if they need it, and their number.
        """
        diagonal, schema, p = statistics.diagonal, objective.schema, len(spread)
        mean = diagonal.means.values[:p]
        scale = _scale(
            spread, ridge, diagonal.means.count, None if objective.fit_intercept else mean
        )
        plain: Preconditioner = cls(
            mean if objective.fit_intercept else np.broadcast_to(0.0, p), scale
        )
        if exact is not None:
            plain = _exactly(plain, *exact, diagonal.means.weight, objective.penalty.smooth)
        elif statistics.sample is not None and objective.penalty.smooth:
            plain = replace(plain, rotation=_decorrelate(statistics.sample, spread, scale))
        if not objective.fit_intercept:
            offset = plain.rotate(np.multiply(mean, scale, out=mean))
            offset[: plain.n_rotated * plain.exact] = 0.0  # the factor has allowed for the mean
            length = np.sqrt(1 + offset @ offset)
            offset /= np.sqrt(length * (length + 1))
            return replace(plain, deflation=offset)
        if plain.n_rotated > schema.n_dense or not (schema.n_sparse and objective.penalty.smooth):
            return plain
        if schema.category_sizes:
            return _corrected_for_levels(plain, ridge, schema.category_terms)
        return _corrected_for_sum(plain, ridge, schema.n_dense, diagonal)

    @property
    def n_rotated(self) -> int:
        return 0 if self.rotation is None else len(self.rotation)

    @property
    def is_complete(self) -> bool:
        """Whether the rotation covers all columns, and met no direction too weak for it."""
        if self.rotation is None or len(self.rotation) < len(self.scale):
            return False
        return bool(_RIDGE * np.vdot(self.rotation, self.rotation) < 0.5)

    def nearly_dependent(self) -> Indices:
        """Return the columns that only an exact rotation of full rank tells from the others."""
        if self.rotation is None or not self.exact:
            return np.empty(0, np.intp)
        full = self.rotation.any(axis=0).sum() == np.count_nonzero(self.scale[: self.n_rotated])
        inflation = np.einsum("ij,ij->i", self.rotation, self.rotation)
        return np.flatnonzero(full & (inflation > WORST_CONDITION))

    def among(self, free: NDArray[np.bool_]) -> Self:
        """Return W with a rotation that mixes only the columns of `free` coefficients."""
        if self.factor is None:
            return self
        rotation = np.eye(self.n_rotated)
        if len(columns := np.flatnonzero(free[:, : self.n_rotated].any(axis=0))):
            R, pivots = qr(self.factor[:, columns], mode="r", pivoting=True, check_finite=False)
            rank = int((np.abs(R.diagonal()) > _DEPENDENT).sum())
            basis = columns[pivots[:rank]]
            rotation[np.ix_(basis, basis)] = solve_triangular(R[:rank, :rank], np.eye(rank))
        return replace(self, rotation=rotation)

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
        scale = np.divide(self.scale, np.hypot(1.0, offset, out=offset), out=offset)
        return type(self)(self.centre, scale, self.rotation if exact else None, exact)

    def _corrected(self, rows: Floats) -> Floats:
        for start, v in self.corrections:
            part = rows[..., start : start + len(v)]
            part += (part @ v)[..., None] * v
        if self.deflation is not None:
            rows -= (rows @ self.deflation)[..., None] * self.deflation
        return rows


def _exactly(
    plain: Preconditioner, factor: Factor, count: int, weight: float, smooth: bool
) -> Preconditioner:
    scale = plain.scale[:count] / np.sqrt(weight)
    if not smooth:
        kept = replace(plain, rotation=np.eye(count), exact=True, factor=factor.rows(count) * scale)
        return kept.among(np.ones((1, count), bool))
    root = factor.shortest(factor.root(count).T).T * reciprocal(scale)[:, None]
    return replace(plain, rotation=np.pad(root, ((0, 0), (0, count - factor.rank))), exact=True)


def _corrected_for_levels(
    plain: Preconditioner, ridge: Floats, categories: list[slice]
) -> Preconditioner:
    """Correct each category. Shares f give diag(f + ridge) − f·fᵀ, which scales to I − u·uᵀ."""
    scale, corrections = plain.scale, []
    for terms in categories:
        share, own = plain.centre[terms], scale[terms]
        own[own > 0] = (share + ridge[terms])[own > 0] ** -0.5
        root = np.sqrt(max(1 - float(np.sum((share * own) ** 2)), 1e-10))
        corrections.append((terms.start, share * own / np.sqrt(root * (1 + root))))
    return replace(plain, corrections=tuple(corrections))


def _corrected_for_sum(
    plain: Preconditioner, ridge: Floats, n_dense: int, diagonal: DiagonalMoments
) -> Preconditioner:
    """Correct the direction of the sparse columns' sum, if that varies little."""
    scale, ridge = plain.scale[n_dense:], ridge[n_dense:]
    ones = reciprocal(scale)
    actual = max(diagonal.row_sums, 0) / diagonal.means.weight + ridge.sum(where=scale > 0)
    # Without a ridge there may be many optima, and a correction would miss the shortest.
    if not (ridge.all() and 1e-10 * (expected := ones @ ones) < actual < 0.25 * expected):
        return plain
    ones *= np.sqrt((np.sqrt(expected / actual) - 1) / expected)
    return replace(plain, corrections=((n_dense, ones),))


def _scale(spread: Floats, ridge: Floats, n_rows: int, mean: Floats | None) -> Floats:
    """Return 1 over each column's size with its ridge, or 0. `mean` is for want of an intercept."""
    size, varies = spread.copy(), spread > 0
    if n_rows <= len(size) and size.max() < 100 * size.min(where=varies, initial=np.inf):
        size[varies] = size.max()  # wide data has many optima, and one scale leads to the shortest
    if mean is not None:  # a column of ones takes the intercept's place
        np.abs(np.multiply(mean, 1e-6, out=size, where=~varies), out=size)
    usable = size > 0
    np.add(np.square(size, out=size), ridge, out=size, where=usable)
    return np.power(size, -0.5, out=size, where=usable)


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


def _decorrelate(sample: Moments, spread: Floats, scale: Floats) -> Floats | None:
    """Return the inverse Cholesky factor of the sample's correlation matrix."""
    p = len(sample.squares) - 1
    if sample.means.count <= p:
        return None
    spread, trusted = spread[:p], sampled_share(sample, spread[:p]) > 0
    inverse = reciprocal(np.sqrt(sample.squares[:p]) * trusted)
    inverse *= spread * scale[:p]
    correlation = sample.scatter[:p, :p] * inverse
    correlation *= inverse[:, None]
    np.fill_diagonal(correlation, 1 + _RIDGE)
    factor, failed = lapack.dpotrf(correlation, overwrite_a=True)
    return None if failed else lapack.dtrtri(factor, overwrite_c=True)[0]
