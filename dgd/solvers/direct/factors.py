"""Triangular factors of XᵀX on its independent columns, and the shortest of many solutions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, qr, qr_multiply, solve_triangular

from dgd.rows import Floats, Indices
from dgd.stats.gram import add_gram
from dgd.stats.means import EPSILON, Means
from dgd.stats.moments import Moments

MILD_CONDITION = 1e6  # up to which XᵀX alone gives enough digits
FAIR_CONDITION = 1e8  # the same, for errors that only choose a penalty
WORST_CONDITION = 1e10  # for a Cholesky factor that is refined
ROUNDING = 32 * EPSILON  # what is left of a dependent column, as a share of its stored values
_LONGEST_MOVE = 1e9  # along a dependence, in units of the fit, which then keeps about 7 digits
_NEGLIGIBLE = 1e-11  # a share of a column's sum of squares that rounding error can make up


@dataclass(frozen=True)
class Factor:
    """RᵀR = XᵀX for the columns `basis`, each divided by its `scale`.

    X is centred if there is an intercept. Every other column in `dependent` equals
    X[:, basis] @ combinations.
    """

    R: Floats
    basis: Indices
    scale: Floats
    condition: float  # of XᵀX
    error: float  # the share of an error that a solve with R leaves
    dependent: Indices
    combinations: Floats
    stored: Floats  # every column's norm before centring, which its rounding follows

    def solve(self, right_sides: Floats) -> Floats:
        """Return (XᵀX)⁻¹·b for each row b, with zero for the columns outside the basis."""
        result = np.zeros(right_sides.shape)
        if len(self.basis):
            scaled = (right_sides.take(self.basis, axis=1) / self.scale).T
            result[:, self.basis] = lapack.dpotrs(self.R, scaled)[0].T / self.scale
        return result

    def coefficients(self, projected: Floats, n_features: int) -> Floats:
        """Return a least-squares solution for each column of Qᵀy, as a row."""
        result = np.zeros((projected.shape[1], n_features))
        result[:, self.basis] = solve_triangular(self.R, projected).T / self.scale
        return result

    @property
    def rank(self) -> int:
        return len(self.basis)

    def root(self, n_features: int) -> Floats:
        """Return a matrix V, with a row for each column, such that `solve` applies V·Vᵀ."""
        result = np.zeros((n_features, self.rank))
        if self.rank:
            result[self.basis] = np.triu(lapack.dtrtri(self.R)[0]) / self.scale[:, None]
        return result

    def rows(self, n_features: int) -> Floats:
        """Return as few rows as have the same XᵀX."""
        result = np.zeros((self.rank, n_features), order="F")
        result[:, self.basis] = independent = np.triu(self.R) * self.scale
        result[:, self.dependent] = independent @ self.combinations
        return result

    def null_vectors(self, n_features: int) -> Floats:
        """Return one row v with X·v = 0 for each dependent column."""
        result = np.zeros((len(self.dependent), n_features))
        result[:, self.basis] = -self.combinations.T
        result[np.arange(len(result)), self.dependent] = 1.0
        return result

    def aliased(self, n_features: int) -> NDArray[np.bool_]:
        """Mark the columns that the data cannot tell from others, or from the intercept."""
        result = np.ones(n_features, bool)
        result[self.basis] = self.combinations.any(axis=1)
        return result

    def shortest(self, coef: Floats) -> Floats:
        """Return the coefficients of least norm, in the user's units, that predict the same.

        A dependence holds only up to rounding, so a move along it must not be far longer than the
        fit. Until it is not, the coefficients of large columns count for more in the norm.
        """
        if not self.combinations.any():
            return coef
        if coef[:, self.dependent].any():
            coef = coef - coef[:, self.dependent] @ self.null_vectors(coef.shape[1])
        involved, columns, system = self.dependences()
        scaled, sizes = coef[:, self.basis] * self.scale, self.stored[columns]
        allowed = _LONGEST_MOVE * np.linalg.norm(scaled @ np.triu(self.R).T, axis=1)
        result, largest = coef.copy(), sizes.max()
        while largest >= sizes.min() / 100:
            weights = np.maximum(sizes / largest, 1.0)
            found = shortest_solution(system / weights[:, None], scaled[:, involved].T).T / weights
            if (np.abs(found - coef[:, columns]) @ sizes <= allowed).all():
                result[:, columns] = found
                break
            largest /= 100
        return result

    def dependences(self) -> tuple[Indices, Indices, Floats]:
        """Return the places in the basis that dependent columns involve, and both kinds of column.

        The matrix has a row for each of those columns: its effects on the scaled basis there.
        """
        involved = np.flatnonzero(self.combinations.any(axis=1))
        effects = np.vstack([np.eye(len(involved)), self.combinations[involved].T])
        columns = np.concatenate([self.basis[involved], self.dependent])
        return involved, columns, effects * self.scale[involved]

    def step(self, coef: Floats, downhill: Floats) -> Floats:
        """Return Newton's step from `coef`, where the gradient is minus `downhill`."""
        return self.shortest(self.solve(downhill))


def graded_qr(matrix: Floats, mode: str = "economic") -> tuple[Floats, Floats, Indices]:
    """Return Q, R and the order of the columns that Q·R has, for rows of any sizes.

    Each row keeps its own digits if the largest come first and columns are pivoted.
    """
    order = np.argsort(-np.abs(matrix).max(axis=1, initial=0.0), kind="stable")
    columns = matrix.T.take(order, axis=1).T
    Q, R, pivots = qr(columns, overwrite_a=True, mode=mode, pivoting=True, check_finite=False)
    return Q[np.argsort(order)], R, pivots


def shortest_solution(system: Floats, right_sides: Floats) -> Floats:
    """Return the shortest x with systemᵀ·x = b, for each column b."""
    Q, R, pivots = graded_qr(system)
    return Q @ solve_triangular(R, right_sides[pivots], trans="T", check_finite=False)


def column_sizes(
    means: Means, squares: Floats, p: int, fit_intercept: bool
) -> tuple[Floats, Floats]:
    """Return each feature's norm as it is fitted (zero if it cannot be), and as it is stored."""
    varies = means.spread(squares)[:p] > 0
    stored = np.sqrt(squares[:p] + means.weight * means.values[:p] ** 2)
    return np.sqrt(squares[:p]) * varies if fit_intercept else stored, stored


def by_cholesky(
    moments: Moments,
    fit_intercept: bool,
    ridge: Floats,
    pivoting: bool = False,
    explained: Floats | None = None,
    among: NDArray[np.bool_] | bool = True,
) -> Factor | None:
    """Factor XᵀX + ridge − explained, `among` some columns. Return None if it is near singular.

    With `pivoting` there is always a factor: a column counts as dependent if XᵀX cannot tell it
    from one that is.
    """
    means, p = moments.means, len(ridge)
    size, stored = column_sizes(means, moments.squares, p, fit_intercept)
    (basis,) = (size * among).nonzero()
    scale = np.hypot(size, np.sqrt(ridge))[basis]
    nothing = np.empty(0, np.intp), np.empty((len(basis), 0)), stored
    if not len(basis):
        return Factor(np.empty((0, 0)), basis, scale, 1.0, 0.0, *nothing)
    if len(basis) == p:
        matrix = moments.scatter[:p, :p].copy(order="F")
    else:
        matrix = moments.scatter.T[np.ix_(basis, basis)].T
    if not fit_intercept:
        add_gram(matrix, np.sqrt(means.weight) * means.values[None, basis])
    if explained is not None:
        matrix -= np.triu(explained[np.ix_(basis, basis)])
    matrix.flat[:: len(basis) + 1] += ridge[basis]
    matrix /= scale
    matrix /= scale[:, None]
    norm = max(2 * lapack.dlange("1", matrix) - 1, 1)  # about right for the half that is stored
    if pivoting:
        return _pivoted(matrix, basis, scale, stored, norm)
    R, failed = lapack.dpotrf(matrix, overwrite_a=True)
    if failed or (condition := _condition(R, norm)) > WORST_CONDITION:
        return None
    return Factor(R, basis, scale, condition, 10 * EPSILON * condition, *nothing)


def _pivoted(
    matrix: Floats, columns: Indices, scale: Floats, stored: Floats, norm: float
) -> Factor:
    negligible = matrix.diagonal().max() <= _NEGLIGIBLE  # LAPACK always takes the first pivot
    R, pivots, rank, _ = lapack.dpstrf(matrix, tol=_NEGLIGIBLE, overwrite_a=True)
    rank, columns, scale = 0 if negligible else rank, columns[pivots - 1], scale[pivots - 1]
    head = np.asfortranarray(R[:rank, :rank])
    condition = _condition(head, norm) if rank else 1.0
    error = 10 * EPSILON * condition
    doubt, rounding = min(100 * error + 1e-12, 1e-6), ROUNDING * np.sqrt(condition)
    combinations = _combinations(np.triu(head), R[:rank, rank:], np.full(rank, doubt), rounding)
    combinations *= scale[rank:] / scale[:rank, None]
    return Factor(
        head, columns[:rank], scale[:rank], condition, error, columns[rank:], combinations, stored
    )


def _condition(R: Floats, norm: float) -> float:
    return 1 / max(lapack.dpocon(R, norm)[0], 1e-300)


def by_pivoted_qr(
    rows: Floats, means: Means, fit_intercept: bool, ridge: Floats, noise: Floats | float = 0.0
) -> tuple[Factor, Floats]:
    """Return the factor and Qᵀy, from any `rows` whose Gram matrix is the scatter of [X, y].

    A column counts as dependent if what the others leave of it is as small as the rounding of
    its stored values. So a timestamp is judged by its full size, not by its spread alone. So it
    does if that is less than its `noise`.
    """
    p = len(ridge)
    size, stored = column_sizes(means, np.einsum("ij,ij->j", rows, rows), p, fit_intercept)
    usable = np.flatnonzero(size)
    if ridge.any():
        rows = np.vstack([rows, np.sqrt(ridge)[:, None] * np.eye(p, rows.shape[1])])
        size, stored = np.hypot(size, np.sqrt(ridge)), np.hypot(stored, np.sqrt(ridge))
    if not fit_intercept:
        rows = np.vstack([rows, np.sqrt(means.weight) * means.values])
    if not len(usable):
        empty = np.empty((0, 0))
        factor = Factor(empty, usable, size[usable], 1.0, 0.0, usable, empty, stored)
        return factor, np.empty((0, rows.shape[1] - p))
    scale = np.clip(stored, noise / ROUNDING, 1e8 * size)[usable]
    matrix = rows.T[usable].T
    matrix /= scale
    projected, R, pivots = qr_multiply(matrix, rows[:, p:].T, pivoting=True, overwrite_a=True)
    del matrix
    factor = _of_pivoted_qr(R, usable[pivots], scale[pivots], size, stored)
    return factor, projected[:, : factor.rank].T


def null_vectors(matrix: Floats) -> Floats:
    """Return rows v with matrix·v = 0 up to rounding, and with exact zeros. Destroys `matrix`."""
    size = np.linalg.norm(matrix, axis=0)
    size[size == 0] = 1.0
    matrix /= size
    _, R, pivots = qr(matrix, overwrite_a=True, mode="raw", pivoting=True, check_finite=False)
    return _of_pivoted_qr(R, pivots, size[pivots], size, size).null_vectors(len(size))


def _of_pivoted_qr(
    R: Floats, columns: Indices, scale: Floats, size: Floats, stored: Floats
) -> Factor:
    """Find the rank. R is of `columns`, divided by `scale`, and `size` has every column's norm."""
    rounding = ROUNDING * np.sqrt(len(columns))
    rank = int(np.argmin(np.append(np.abs(R.diagonal()) > rounding, False)))
    basis, head = columns[:rank], np.asfortranarray(R[:rank, :rank])
    sensitivity = np.linalg.norm(lapack.dtrtri(head)[0], axis=1) if rank else np.empty(0)
    combinations = _combinations(head, R[:rank, rank:], rounding * sensitivity, rounding)
    combinations *= scale[rank:] / scale[:rank, None]
    accuracy = accuracy_of_qr(sensitivity * size[basis] / scale[:rank])
    return Factor(head, basis, scale[:rank], *accuracy, columns[rank:], combinations, stored)


def _combinations(R: Floats, columns: Floats, doubt: Floats, rounding: float) -> Floats:
    """Solve R·x = b for each of `columns`, with zeros where they leave no more than `rounding`.

    Without them, a tiny column would take the blame for rounding error among large ones. `doubt`
    is the error of each entry of x.
    """
    result = solve_triangular(R, columns, check_finite=False)
    dropped = np.where(np.abs(result) < doubt[:, None], result, 0.0)
    matters = np.linalg.norm(R @ dropped, axis=0) > rounding
    result[:, ~matters] -= dropped[:, ~matters]
    for j in np.flatnonzero(matters):  # errors that cancelled each other have to go together
        kept = np.abs(result[:, j]) >= doubt
        Q, T = qr(R[:, kept], mode="economic", check_finite=False)
        inside = columns[:, j] @ Q
        if np.linalg.norm(columns[:, j] - Q @ inside) <= rounding:
            result[:, j], result[kept, j] = 0.0, solve_triangular(T, inside)
    return result


def accuracy_of_qr(sensitivity: Floats) -> tuple[float, float]:
    """Return a factor's condition and error, from the rows' norms of R⁻¹ for unit columns."""
    condition = float(sensitivity @ sensitivity) * len(sensitivity)
    return condition, 10 * EPSILON * np.sqrt(condition)
