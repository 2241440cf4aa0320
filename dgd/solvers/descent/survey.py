"""Find out how a least-squares problem is curved, before a descent relies on it.

A small gradient proves little along a direction in which the loss hardly curves. So the dense
columns go before the judge of the direct solver, and any that it finds hard are whitened exactly.
For other directions the survey estimates the least curvature, which stopping allows for.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import svd

from dgd.families.gaussian import Gaussian
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.reduction import require_rows
from dgd.solvers.descent.preconditioner import Preconditioner, sampled_share
from dgd.solvers.descent.quadratic import SLACK, Quadratic
from dgd.solvers.direct import factors
from dgd.solvers.direct.factors import ROUNDING
from dgd.solvers.objective import Objective
from dgd.solvers.plan import Plan
from dgd.stats.columns import ColumnStatistics, WithinLevels
from dgd.stats.means import Centring
from dgd.stats.moments import Moments, Triangle

_HARD_CONDITION = 1e8  # beyond it, a sample's rotation leaves weak directions weak
_HARD_FOR_L1 = 1e3  # which has no rotation but the exact one
_CAUTION = 10  # a sample of pairs may overrate a variance by so much


def column_statistics(
    objective: Objective, plan: Plan, deferring: bool = False
) -> ColumnStatistics:
    """Make the first pass of a survey. While `deferring`, it leaves out the correlations."""
    return objective.statistics(0 if deferring else plan.sample_size, plan.samples_dense)


def survey(
    objective: Objective, statistics: ColumnStatistics, ridge: Floats | None = None
) -> Quadratic:
    """Return the objective as a quadratic. Only hard or heavy-tailed columns take passes.

    `ridge`, against the mean loss, takes the place of the objective's penalty.
    """
    schema, means = objective.schema, statistics.diagonal.means
    require_rows(means.count)
    spread = means.spread(statistics.diagonal.squares)[: schema.n_features]
    if ridge is None:
        ridge = objective.penalty.strengths(means.weight, spread, per=means.weight).l2

    def whitened(count: int) -> tuple[Preconditioner, float]:
        """Return the preconditioner that is exact for the first columns, and their condition."""
        exact = (_exact_factor(objective, ridge[:count]), count) if count else None
        condition = exact[0].condition if exact else 1.0
        return Preconditioner.of(objective, statistics, spread, ridge, exact), condition

    hard, weakest, typical = _judge_dense(objective, statistics, spread, ridge)
    preconditioner, condition = whitened(schema.n_dense if hard else 0)
    if schema.n_sparse and weakest:
        weakest = min(
            weakest, _least_if_sparse(objective, statistics, preconditioner, spread, ridge)
        )
    doubtful = weakest < SLACK**-2 or (hard and schema.n_sparse)
    if doubtful and objective.penalty.smooth and objective.shape.qr_is_cheap:
        (preconditioner, condition), weakest = whitened(schema.n_features), 1.0
    findings = weakest, condition, typical
    return Quadratic.of(objective, statistics.diagonal, preconditioner, ridge, findings)


def _judge_dense(
    objective: Objective, statistics: ColumnStatistics, spread: Floats, ridge: Floats
) -> tuple[bool, float, bool]:
    """Tell whether the dense columns are hard, their least curvature, and whether they are typical.

    The curvature is that after whitening, and 0 if it is unknown.
    """
    d, sample = objective.schema.n_dense, statistics.sample
    if not d or sample is None or sample.means.count <= d:
        return False, float(not d or objective.n_features == 1), False
    share = sampled_share(sample, spread[:d])
    missed, drawn = np.flatnonzero(share < 0), sample.means.count / statistics.diagonal.means.count
    # A few rows that dominate a column are either missed, or put most of it into the sample.
    typical = not len(missed) and bool(share.max() * drawn < 0.75)
    weakest = _least_among(objective, missed, ridge)
    limit = _HARD_CONDITION if objective.penalty.smooth else _HARD_FOR_L1
    hard = weakest * limit < 1 or not _is_mild(objective, sample, ridge[:d], limit)
    return hard, 1.0 if hard else weakest, typical


def _least_if_sparse(
    objective: Objective,
    statistics: ColumnStatistics,
    preconditioner: Preconditioner,
    spread: Floats,
    ridge: Floats,
) -> float:
    """Return the least curvature in which sparse columns take part, or 0 if it is unknown."""
    schema, penalty, d = objective.schema, objective.penalty, objective.schema.n_dense
    # Where levels add up to each other or to the intercept, only a penalty decides among them.
    if penalty and len(schema.category_sizes) > penalty.smooth:
        return 0.0
    if not (sum(schema.category_sizes) == schema.n_sparse or preconditioner.is_complete):
        return 0.0
    W, mean, least = preconditioner.leading(d), statistics.diagonal.means.shift[:d], 1.0
    if statistics.within is not None:
        least = _least_within(statistics.within, W, np.hypot(spread[:d], mean), ridge[:d])
    if not objective.fit_intercept:  # the sparse columns' sum may all but cancel a large mean
        least = min(least, 1 / (1 + float(np.sum((mean @ W) ** 2))))
    return least


def _exact_factor(objective: Objective, ridge: Floats) -> factors.Factor:
    """Return the factor of the first columns, by a QR pass."""
    triangle = _reduce_columns(objective, Triangle, np.arange(len(ridge)))
    means, intercept = triangle.means, objective.fit_intercept
    return factors.by_pivoted_qr(triangle.factor, means, intercept, means.weight * ridge)[0]


def _least_among(objective: Objective, columns: Indices, ridge: Floats) -> float:
    """Return the least curvature among dense columns whose variance comes from a few rows."""
    if len(columns) < 2:
        return 1.0
    moments = _reduce_columns(objective, Moments, columns)
    ridge = moments.means.weight * ridge[columns]
    factor = factors.by_cholesky(moments, objective.fit_intercept, ridge)
    return 1 / factor.condition if factor else 0.0


def _is_mild(objective: Objective, sample: Moments, ridge: Floats, limit: float) -> bool:
    """Tell whether the sample's dense columns are mild, but for a dependence that is exact."""
    d, means = len(ridge), sample.means
    # Sparse columns may stand in for an intercept, and then a mean is no part of a column's size.
    centred = objective.fit_intercept or objective.schema.n_sparse > 0
    if factor := factors.by_cholesky(sample, centred, means.weight * ridge):
        return factor.condition <= limit
    if ridge.any() or centred != objective.fit_intercept:
        return False
    factor = factors.by_cholesky(sample, centred, ridge, pivoting=True)
    assert factor is not None
    if factor.condition > limit:
        return False
    if not len(null := factor.null_vectors(d)):
        return True
    sizes, _ = factors.column_sizes(means, sample.squares, d, objective.fit_intercept)
    mixture, centre = np.zeros((1, objective.n_features)), np.zeros(objective.n_features)
    mixture[0, :d] = np.random.default_rng(0).normal(size=len(null)) / (abs(null) @ sizes) @ null
    centre[:d] = Centring.of(means, d, objective.fit_intercept).centre
    total = replace(objective, family=Gaussian()).gram_product(mixture, centre)
    return bool(2 * total.loss[0] * means.weight / total.weight < len(null) * ROUNDING**2)


def _reduce_columns(objective: Objective, kind: Any, columns: Indices) -> Any:
    """Return the `Moments` or the `Triangle` of all columns or some dense ones, and one target."""
    size = len(columns) + 1
    add = partial(_add_columns, kind.add, columns)
    return objective.reduce(Reduction("dense", partial(kind.zero, size), add, 8 * size**2))


def _add_columns(
    add: Callable[[Any, Tile], None], columns: Indices, total: Any, tile: Tile
) -> None:
    tile = replace(tile, y=tile.target(0)[:, None], schema=tile.schema.changed(n_targets=1))
    if len(columns) < tile.schema.n_features:
        tile = replace(tile, X=tile.X.take(columns, axis=1), S=None)
    add(total, tile)


def _least_within(within: WithinLevels, W: Floats, stored: Floats, ridge: Floats) -> float:
    """Return the least variance within levels of any whitened mixture of the dense columns.

    A mixture that levels determine exactly does not count: no step along it changes the loss.
    """
    d, least = len(stored), 1.0
    if (within.counts < 2 * d).any():
        return 0.0
    for factor, weight in zip(within.factors, within.weights, strict=True):
        rows = np.vstack([factor / np.sqrt(weight), np.diag(np.sqrt(ridge))])
        _, sizes, mixtures = svd(rows @ W, full_matrices=False, check_finite=False)
        rounding = ROUNDING * np.maximum(np.linalg.norm(mixtures @ W.T * stored, axis=1), sizes[0])
        least = sizes[sizes > rounding].min(initial=least)
    return float(least**2) / _CAUTION
