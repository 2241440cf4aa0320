"""The exact leave-one-out error of ridge regression, for any number of penalties in one pass.

A row's error is its residual over 1 − its leverage. For few rows it is also (G·y)ᵢ / Gᵢᵢ, with
G = (XXᵀ + α)⁻¹. That subtracts nothing, so it serves the rows whose leverage is all but 1 too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
from scipy.linalg import lapack, solve_triangular

from dgd.errors import DataError
from dgd.jit import kernel
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.grid import cut
from dgd.rows.products import project
from dgd.rows.reduction import require_rows
from dgd.solvers.direct import factors, normal, wide
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON
from dgd.stats.moments import Scatter, Triangle
from dgd.stats.sparse_moments import triangle_reduction
from dgd.storage.records import record

_WIDEST_BAND = 1e7  # the most by which a penalty may shrink a coordinate of a weaker one
_DIGITS = 1e8  # how far 1 − leverage has to stay above its rounding
_FITS_AT_ONCE = 256


@dataclass(frozen=True)
class Band:
    """Penalties whose matrices have the inverses root·diag(shrinkage)·rootᵀ."""

    places: Indices  # among all penalties, with the weakest first
    root: Floats
    shrinkage: Floats  # (coordinates, penalties)


def _bands(root_at: Callable[[float], Floats], unit: Floats, alphas: Floats) -> Iterator[Band]:
    """Diagonalise A + α·diag(unit) for all `alphas`. `root_at` gives a root of its inverse.

    Coordinates that whiten the weakest ridge can be rotated so that they make all others diagonal.
    A far stronger one would magnify their rounding, so it starts a band of its own.
    """
    left = np.argsort(alphas, kind="stable")
    while len(left):
        root, extra = root_at(alphas[left[0]]), alphas[left] - alphas[left[0]]
        eigenvalues, rotation = np.linalg.eigh(root.T * unit @ root)
        root, near = root @ rotation, extra * eigenvalues.max(initial=0.0) <= _WIDEST_BAND
        del rotation
        yield Band(left[near], root, 1 / (1 + np.outer(np.maximum(eigenvalues, 0), extra[near])))
        left = left[~near]


def from_moments(objective: Objective, alphas: Floats) -> tuple[Floats, Scatter]:
    """Return Σ w·error² for each alpha and target, and the moments."""
    shape, p = objective.shape, objective.n_features
    equations = Equations(objective.moments(), p, objective.fit_intercept)
    _require_two_rows(equations.moments.means.count)
    unit = equations.strengths(replace(objective.penalty, l2=1.0)).l2
    weakest = alphas.min() * unit
    equations = normal.trusted_factor(objective, equations, weakest, factors.FAIR_CONDITION)[0]

    def root_at(alpha: float) -> Floats:
        factor = equations.fit(alpha * unit)[0]
        return factor.shortest(factor.root(p).T).T

    squared, bands = np.zeros((len(alphas), len(equations.cross))), _bands(root_at, unit, alphas)
    room = 1 + (shape.memory - shape.direct_bytes(True, extra_copies=3)) // shape.scatter_bytes
    while some := [Ridges.of(band, equations, unit, alphas) for band in islice(bands, room)]:
        start, add = partial(LeftOut.zero, squared.shape), partial(LeftOut.add, bands=some)
        total = objective.reduce(Reduction("leave-one-out", start, add, squared.nbytes))
        squared += total.squared
        if total.isolated:
            places = np.concatenate([ridges.places for ridges in some])
            squared[places] += _of_isolated(
                objective, equations, total.isolated, unit, alphas[places]
            )
    return squared, equations.moments


def from_rows(objective: Objective, rows: wide.Rows, alphas: Floats) -> Floats:
    """Return Σ w·error² for each alpha and target, for wide data."""
    _require_two_rows(rows.means.count)
    unit = replace(objective.penalty, l2=1.0).strengths(rows.means.weight, rows.spread).l2
    X, null = rows.X / np.sqrt(unit), rows.null
    products = X @ X.T
    if not wide.cholesky(products, null, alphas.min())[1]:
        return _by_qr(X, rows.y, null, alphas, slice(None))

    def root_at(alpha: float) -> Floats:
        root = lapack.dtrtri(wide.cholesky(products, null, alpha)[0])[0]
        return root - np.outer(null, null @ root)  # the intercept fits that direction

    return _by_inverses(root_at, np.empty((len(X), 0)), rows.y, alphas, slice(None))


def _by_qr(X: Floats, y: Floats, null: Floats, alphas: Floats, wanted: slice) -> Floats:
    """Return the sums over the rows `wanted`, without forming XXᵀ."""
    basis, vanishing = wide.row_space(X, null)
    _, R, pivots = factors.graded_qr(X.T @ basis)

    def root_at(alpha: float) -> Floats:
        _, T, order = factors.graded_qr(np.vstack([R, np.sqrt(alpha) * np.eye(R.shape[1])]))
        return solve_triangular(T, basis.T[pivots[order]], trans="T").T

    return _by_inverses(root_at, vanishing, y, alphas, wanted)


def _by_inverses(
    root_at: Callable[[float], Floats], vanishing: Floats, y: Floats, alphas: Floats, wanted: slice
) -> Floats:
    """Return the sums from α·G, which leaves the directions `vanishing` as they are."""
    squared, own = np.empty((len(alphas), y.shape[1])), vanishing[wanted]
    unfitted, unleveraged = own @ (vanishing.T @ y), np.einsum("ij,ij->i", own, own)
    for band in _bands(root_at, np.ones(len(y)), alphas):
        root, projected = band.root[wanted], band.root.T @ y
        squares = root**2
        for at, shrinkage in zip(band.places, band.shrinkage.T, strict=True):
            residuals = unfitted + root @ (projected * (alphas[at] * shrinkage)[:, None])
            room = unleveraged + squares @ (alphas[at] * shrinkage)
            squared[at] = ((residuals / room[:, None]) ** 2).sum(axis=0)
    return squared


def _of_isolated(
    objective: Objective, equations: Equations, numbers: list[int], unit: Floats, alphas: Floats
) -> Floats:
    """Return the sums over the rows with these numbers. A triangle stands for all the others."""
    p, k, fit_intercept = objective.n_features, objective.schema.n_targets, objective.fit_intercept
    tile = wide.collect(objective.through(partial(_among, np.array(numbers), False)))
    others = objective.through(partial(_among, np.array(numbers), True))
    rest = others.reduce(triangle_reduction(objective.schema))
    means = rest.means if rest.means.count else equations.moments.means
    centre = means.shift if fit_intercept else 0.0
    rows, ones = wide.stacked(tile, centre), np.sqrt(tile.active(tile.weights)) * fit_intercept
    if rest.means.count:
        factor, y = factors.by_pivoted_qr(rest.factor, means, fit_intercept, np.zeros(p))
        X, root = factor.rows(p), np.sqrt(means.weight) * fit_intercept
        rows = np.vstack([rows, root * means.remainder, np.hstack([X, y])])
        ones = np.concatenate([ones, [root], np.zeros(len(X))])
    # A column without a penalty gets one that is lost in rounding.
    unit = np.where(
        unit > 0, unit, EPSILON * (equations.sizes**2 + (equations.sizes == 0)) / alphas.max()
    )
    X, y = rows[:, :p] * (equations.sizes > 0) / np.sqrt(unit), rows[:, -k:]
    return _by_qr(X, y, ones, alphas, slice(len(tile)))


def _among(numbers: Indices, invert: bool, tile: Tile) -> Tile:
    return tile.select(np.isin(tile.row_numbers(), numbers, invert=invert))


def _require_two_rows(count: int) -> None:
    require_rows(count)
    if count < 2:
        raise DataError("Leave-one-out needs two rows, but n_samples=1. Use Ridge.")


@dataclass(frozen=True)
class Ridges:
    """The fits of a band, in coordinates z = [x − centre, 1]·directions that all share.

    Each is the weakest ridge's θ, less what its `extra` penalty takes from that.
    """

    places: Indices
    centre: Floats  # of [x, y]
    directions: Floats  # and then θ, a column for each target
    shrinkage: Floats  # (coordinates, penalties): a leverage is w·z²·shrinkage
    rounding: Floats  # the same for a leverage's rounding error
    extra: Floats
    pulls: Floats  # (coordinates, targets): a fit falls by extra·z·(shrinkage·pulls)

    @classmethod
    def of(cls, band: Band, equations: Equations, unit: Floats, alphas: Floats) -> Self:
        p, means = equations.n_features, equations.moments.means
        fit_intercept, alphas = equations.fit_intercept, alphas[band.places]
        centre = means.values * fit_intercept  # what that rounds away is left in `mean`
        mean = ((means.shift - centre) + means.remainder) * fit_intercept
        factor, coef = equations.fit(alphas[0] * unit)
        coef = factor.shortest(coef)
        del factor
        # The last coordinate is the intercept's, which no penalty shrinks.
        directions = np.pad(band.root, (0, 1))
        directions[-1] = np.append(-mean[:p] @ band.root, fit_intercept / np.sqrt(means.weight))
        theta = np.vstack([coef.T, mean[p:] - coef @ mean[:p]])
        pulls = (coef * unit @ directions[:-1]).T
        shrinkage = np.pad(band.shrinkage, ((0, 1), (0, 0)), constant_values=1.0)
        condition = np.einsum("j,jr,jr->r", equations.sizes**2, directions[:-1], directions[:-1])
        lost = np.sqrt(condition) if isinstance(equations.moments, Triangle) else condition
        rounding = EPSILON * shrinkage * (lost[:, None] + 1 / shrinkage.min(axis=0))
        directions, extra = np.hstack([directions, theta]), alphas - alphas[0]
        return cls(band.places, centre, directions, shrinkage, rounding, extra, pulls)


@record("LeftOutErrors", "squared isolated")
@dataclass
class LeftOut:
    squared: Floats  # Σ w·error² for each penalty and target
    # The numbers of the rows that it omits, because 1 − leverage has too few digits. Leverages
    # add up to the rank at most, so there are fewer than two for each column.
    isolated: list[int] = field(default_factory=list)

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape))

    def add(self, tile: Tile, bands: Sequence[Ridges]) -> None:
        (n_penalties, k), p = self.squared.shape, tile.schema.n_features
        at_once = min(max(_FITS_AT_ONCE // k, 1), n_penalties)
        for piece in tile.pieces(8 * (len(bands) * (p + 1 + k) + n_penalties + at_once * k)):
            w, isolated, found = piece.active(piece.weights), np.zeros(len(piece), bool), []
            y = piece.active(piece.y) - bands[0].centre[p:]
            for band in bands:
                Z, fitted = np.hsplit(project(piece, band.centre[:p], band.directions), [-k])
                leverage = (squares := Z * Z) @ band.shrinkage  # for a weight of 1
                high = np.flatnonzero(w * leverage[:, 0] > 0.5)
                doubt = leverage[high] + _DIGITS * squares[high] @ band.rounding
                isolated[high] |= (w[high, None] * doubt > 1).any(axis=1)
                found.append((band, Z, y - fitted, leverage))
            self.isolated += piece.row_numbers()[isolated].tolist() if isolated.any() else []
            w = np.where(isolated, 0.0, w)
            for band, Z, residuals, leverage in found:
                for some in cut(range(len(band.places)), at_once):
                    pulls = (band.extra * band.shrinkage)[:, some, None] * band.pulls[:, None]
                    falls = (Z @ pulls.reshape(len(pulls), -1)).reshape(len(Z), -1, k)
                    errors = _errors(residuals, falls, w, leverage, some.start)
                    self.squared[band.places[some]] += errors

    def merge(self, other: Self) -> None:
        self.squared += other.squared
        self.isolated += other.isolated


@kernel
def _errors(residuals: Floats, falls: Floats, w: Floats, leverage: Floats, first: int) -> Floats:
    """Return Σ w·error² for each penalty and target. `leverage` has them from column `first`."""
    n, n_penalties, n_targets = falls.shape
    squared = np.empty((n_penalties, n_targets))
    for a in range(n_penalties):
        for k in range(n_targets):
            total = 0.0
            for i in range(n):
                room = 1 - w[i] * leverage[i, first + a]
                total += w[i] * ((residuals[i, k] + falls[i, a, k]) / room) ** 2
            squared[a, k] = total
    return squared
