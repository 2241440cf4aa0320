"""Descent at the user's learning rate: θ ← θ − rate·(Xᵀ(Xθ − y)/m + l2·θ), and nothing else."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigvalsh

from dgd.errors import DivergenceError
from dgd.families.base import Family, Loss, value_and_slope
from dgd.jit import kernel
from dgd.rows import Array, Floats, Positions, Reduction, SparseRows, Tile
from dgd.rows.randomness import scramble, shuffled
from dgd.rows.reduction import require_rows
from dgd.rows.sparse import add_row, dot
from dgd.solvers.descent.quadratic import allowance, distance
from dgd.solvers.descent.separation import require_optimum
from dgd.solvers.descent.survey import column_statistics, survey
from dgd.solvers.monitor import Descent, Monitor, Steps
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.solvers.settings import NO_SHUFFLE, Iterate, Schedule, Settings, Solver, rates
from dgd.stats.gradient import Gradient, add_gradient, loss_and_y
from dgd.stats.means import Centring
from dgd.storage.records import record

_VALUES_PER_CALL = 2**26  # of X, in one compiled call: short enough for Ctrl-C and progress
_RECORDS_PER_CALL = 2**18
_MOST_FEATURES_FOR_EIGENVALUE = 1000
BY_ROW, FULL_BATCH = 0, -1


@record("TextbookState", "theta latest iteration n_updates lowest_loss first_loss")
@dataclass
class TextbookState:
    theta: Floats
    latest: Gradient | None = None  # at θ
    iteration: int = 0
    n_updates: int = 0
    lowest_loss: float = math.inf
    first_loss: float = 0.0  # at the start or at θ = 0, whichever is higher


class Rule(NamedTuple):
    """What an update looks like, apart from its rate."""

    batch_size: int  # or BY_ROW, or FULL_BATCH
    fit_intercept: bool
    seed: int  # or NO_SHUFFLE
    l2: Floats  # against the mean loss: for each coefficient, one for all, or empty

    def updates(self, n_rows: int) -> int:
        """Return how many updates one epoch makes."""
        if self.batch_size == FULL_BATCH:
            return 1
        return -(-n_rows // max(self.batch_size, 1))


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    descent = TextbookDescent(objective, plan)
    converged = monitor.descend(descent, plan.settings)
    theta = descent.state.theta
    latest = descent.state.latest or objective.gradient(theta)
    if descent.gauge:
        require_optimum(objective, theta)
    return Solution(plan.settings.solver, theta, latest.count, converged)


class TextbookDescent(Descent):
    """Takes exactly the steps that the user's rate and batches define."""

    state: TextbookState

    def __init__(self, objective: Objective, plan: Plan) -> None:
        settings, schema = plan.settings, objective.schema
        assert settings.rate is not None
        self._objective, self._settings, self._rate = objective, settings, settings.rate
        self._batches = plan.batches
        self.gauge = None  # only to measure `tol` by
        if settings.tol:
            self.gauge = gauge = survey(objective, statistics := column_statistics(objective, plan))
            self._first_size = gauge.size(gauge.first_gradient(objective, statistics.diagonal))
        self._ridge = self._find_ridge()
        sizes = {Solver.GD: FULL_BATCH, Solver.SGD: BY_ROW}
        size = sizes.get(settings.solver, settings.batch_size or 1)
        uneven = objective.penalty.standardize or objective.penalty.factors is not None
        l2 = self._ridge if uneven else self._ridge[:1]
        self._rule = Rule(size, objective.fit_intercept, settings.epoch_seed(0), l2)
        start = settings.start or Iterate(np.zeros((schema.n_targets, schema.n_features + 1)))
        self.state = TextbookState(start.theta.copy(), None, start.n_iter, start.n_updates)

    def iterate(self) -> Iterate:
        return Iterate(self.state.theta.copy(), n_updates=self.state.n_updates)

    def step(self, most: int) -> Steps:
        state = self.state
        tile = self._objective.data.resident() if self._batches is None else None
        needs_start = tile or not self._settings.stochastic or self._settings.start is not None
        if state.latest is None and needs_start:
            state.lowest_loss = float(self._measure()[0].sum())
            state.first_loss = max(state.first_loss, state.lowest_loss)
        with np.errstate(over="ignore", invalid="ignore"):  # `check` reports it
            return self._many_iterations(tile, most) if tile else self._one_iteration()

    def check(self, steps: Steps, last: bool) -> None:
        state = self.state
        if callable(self._rate):  # a schedule may start too high and recover
            ceiling: Floats | float = math.inf
        elif self._settings.stochastic:
            ceiling = 1e6 * state.first_loss
        else:  # below the limit, every full-batch step lowers the loss
            lowest = np.minimum(np.fmin.accumulate(steps.loss), state.lowest_loss)
            ceiling, state.lowest_loss = lowest * 1.000001 + 1e-12 * state.first_loss, lowest[-1]
        sound = np.isfinite(steps.loss) & (steps.loss <= ceiling)
        if not sound.all() or (last and steps.loss[-1] > 10 * state.first_loss):
            raise _divergence(self._objective, self._settings, self._ridge.max(initial=0.0))

    def _find_ridge(self) -> Floats:
        """Return the penalty on each coefficient, against the mean loss. Empty if there is none."""
        objective, layout = self._objective, self._objective.data.layout
        penalty = objective.penalty
        if not penalty:
            return np.empty(0)
        rows_are_weight = layout.unfiltered and not objective.schema.weighted
        if penalty.standardize or not (penalty.on_mean or rows_are_weight):
            return np.array((self.gauge or survey(objective, objective.statistics())).ridge)
        weight = max(layout.n_rows, 1)
        return penalty.strengths(weight, np.ones(objective.n_features)).l2 / weight

    def _one_iteration(self) -> Steps:
        state, objective = self.state, self._objective
        if not self._settings.stochastic:
            assert state.latest is not None
            self._update(state.latest)
        elif self._batches is not None:
            for index in self._settings.epoch_order(state.iteration, len(self._batches)):
                self._update(objective.gradient(state.theta, self._batches[index]))
        else:
            order = self._settings.epoch_order(state.iteration, len(objective.data.layout.blocks))
            walk = Walk.begin(state.theta, state.n_updates)
            step = partial(Walk.step, family=objective.family, rule=self._rule, rate=self._rate)
            walk = objective.data.walk("epoch", step, walk, order)
            walk = walk.closed(objective.schema.n_dense, self._rule, self._rate)
            state.theta, state.n_updates = walk.theta, walk.n_updates
        state.iteration += 1
        loss, slope = self._measure()
        return self._report(loss[None], slope[None])

    def _update(self, batch: Gradient) -> None:
        if batch.count:
            (rate,) = rates(self._rate, self.state.n_updates, 1)
            for theta, slope in zip(self.state.theta, batch.slope.copy(), strict=True):
                update(theta, slope, batch.weight, rate, self._rule)
            self.state.n_updates += 1

    def _measure(self) -> tuple[Floats, Floats]:
        state = self.state
        total = self._objective.gradient(state.theta, with_loss_at_zero=state.latest is None)
        require_rows(total.count)
        state.latest = total
        state.first_loss = max(state.first_loss, total.loss_at_zero / total.weight)
        return self._penalised(total.loss / total.weight, total.slope / total.weight, state.theta)

    def _penalised(self, loss: Floats, slope: Floats, theta: Floats) -> tuple[Floats, Floats]:
        if len(self._ridge):
            loss += 0.5 * theta[..., :-1] ** 2 @ self._ridge
            slope[..., :-1] += self._ridge * theta[..., :-1]
        return loss, slope

    def _many_iterations(self, tile: Tile, most: int) -> Steps:
        """Make up to `most` iterations on a resident tile, in one compiled call."""
        state, objective = self.state, self._objective
        assert state.latest is not None
        updates = self._rule.updates(len(tile))
        count = min(
            most,
            _VALUES_PER_CALL // (len(tile) * state.theta.size) + 1,
            _RECORDS_PER_CALL // max(updates, state.theta.size) + 1,
            max(16, state.iteration) if self.gauge else most,  # do not run far past `tol`
        )
        steps = rates(self._rate, state.n_updates, count * updates).reshape(count, -1)
        thetas, slopes = np.empty((2, len(state.theta), count, state.theta.shape[1]))
        losses = np.empty((len(state.theta), count))
        for k, theta in enumerate(state.theta):
            loss, y = loss_and_y(objective.family, tile, k)
            rows = loss, tile.X, tile.csr, y, tile.weights, tile.rows
            records = thetas[k], slopes[k], losses[k]
            run_epochs(*rows, self._rule, steps, state.n_updates, theta, *records)
        weight = state.latest.weight
        losses, slopes = self._penalised(losses / weight, slopes / weight, thetas)
        report = self._report(losses.T, slopes.transpose(1, 0, 2))
        made = len(report.loss)
        state.theta = thetas[:, made - 1].copy()
        state.iteration += made
        state.n_updates += made * updates
        objective.data.count_passes(2 * made if self._settings.stochastic else made)
        return report

    def _report(self, losses: Floats, slopes: Floats) -> Steps:
        """Summarise iterations (the first axis), up to the first that is within `tol`."""
        if not self._objective.fit_intercept:
            slopes[..., -1] = 0.0
        norms = np.sqrt(np.einsum("ikj,ikj->i", slopes, slopes))
        if (gauge := self.gauge) is None:
            return Steps(losses.sum(axis=1), norms, math.inf)
        sizes = np.hypot(gauge.size(Centring(gauge.x_mean).coef_gradient(slopes)), slopes[..., -1])
        first_loss = gauge.first_loss + 1e-8 * gauge.y_mean**2  # a constant y has a size too
        first_size = np.maximum(self._first_size, 1e-4 * np.abs(gauge.y_mean))
        distances = distance(sizes, allowance(self._settings, losses, first_size, first_loss))
        made = int(np.argmax(distances <= 1)) + 1 if (distances <= 1).any() else len(distances)
        return Steps(losses[:made].sum(axis=1), norms[:made], float(distances[made - 1]))


@record("Walk", "theta n_updates open_slope scale open_weight open_rows")
@dataclass
class Walk:
    """θ on its way through an epoch, with the batch that is still open."""

    theta: Floats
    n_updates: int
    open_slope: Floats
    # A penalty shrinks all coefficients at every step. Those of sparse columns are left as they
    # are, and stand for this many times as much.
    scale: float = 1.0
    open_weight: float = 0.0
    open_rows: int = 0

    @classmethod
    def begin(cls, theta: Floats, n_updates: int) -> Self:
        return cls(theta.copy(), n_updates, np.zeros_like(theta))

    def step(self, tile: Tile, family: Family, rule: Rule, rate: float | Schedule) -> None:
        rows = tile.rows
        if rule.seed != NO_SHUFFLE:
            rows = shuffled(rows, scramble(rule.seed, self.n_updates))
        count, still_open = divmod(self.open_rows + len(rows), max(rule.batch_size, 1))
        steps = rates(rate, self.n_updates, count)
        S = tile.csr
        for k, theta in enumerate(self.theta):
            loss, y = loss_and_y(family, tile, k)
            data = loss, tile.X, S, y, tile.weights, rows, rule, steps
            if rule.batch_size == BY_ROW:
                value, scale, weight = *_step_rows(*data, theta, self.scale), 0.0
            else:
                opened = self.open_slope[k], self.open_weight, self.open_rows
                value, scale, weight = _step_batches(*data, theta, self.scale, *opened)
            if not np.isfinite(value):
                tile.require_finite()
        self.n_updates += count
        self.scale, self.open_weight, self.open_rows = scale, weight, still_open

    def closed(self, n_dense: int, rule: Rule, rate: float | Schedule) -> Self:
        """Return the walk after its short last batch, if it has one."""
        after = self.begin(self.theta, self.n_updates)
        after.theta[:, n_dense:-1] *= self.scale
        if self.open_rows:
            (step,) = rates(rate, self.n_updates, 1)
            for theta, slope in zip(after.theta, self.open_slope.copy(), strict=True):
                update(theta, slope, self.open_weight, step, rule)
            after.n_updates += 1
        return after


@kernel
def update(theta: Floats, slope: Floats, weight: float, rate: float, rule: Rule) -> None:
    """Set θ ← θ − rate·(slope/weight + l2·θ), and `slope` to zero."""
    if len(rule.l2):
        _shrink(theta, len(theta) - 1, 1.0, rate, rule.l2)
    step = rate / weight
    for j in range(len(theta) if rule.fit_intercept else len(theta) - 1):
        theta[j] -= step * slope[j]
    for j in range(len(slope)):
        slope[j] = 0.0


@kernel
def _shrink(theta: Floats, n_dense: int, scale: float, rate: float, l2: Floats) -> float:
    """Set θ ← θ − rate·l2·θ, and return the sparse coefficients' new scale factor."""
    if len(l2) > 1:
        for j in range(len(l2)):
            theta[j] -= rate * l2[j] * theta[j]
        return scale
    factor = 1.0 - rate * l2[0]
    for j in range(n_dense):
        theta[j] *= factor
    scale *= factor
    return scale if 1e-50 < scale < 1e50 else _settle(theta, n_dense, scale)


@kernel
def _settle(theta: Floats, n_dense: int, scale: float) -> float:
    """Multiply the scale factor into the sparse coefficients."""
    if scale != 1.0:
        for j in range(n_dense, len(theta) - 1):
            theta[j] *= scale
    return 1.0


@kernel
def _step_rows(
    loss: Loss,
    X: Array,
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    theta: Floats,
    scale: float,
) -> tuple[float, float]:
    """Update after each row. Return a sum that is finite if the rows are, and the scale factor."""
    p, l2, check = X.shape[1], rule.l2, 0.0
    for t in range(len(rows)):
        i = rows[t]
        margin = 0.0
        for j in range(p):
            margin += X[i, j] * theta[j]
        if S is not None:
            margin += scale * dot(S, i, theta)
        step = steps[t] * w[i] * value_and_slope(loss, margin + theta[-1], y[i])[1]
        check += step + margin
        if len(l2):
            scale = _shrink(theta, p, scale, steps[t], l2)
        for j in range(p):
            theta[j] -= step * X[i, j]
        if S is not None:
            add_row(S, i, -step / scale, theta)
        if rule.fit_intercept:
            theta[-1] -= step
    return check, scale


@kernel
def _step_batches(
    loss: Loss,
    X: Array,
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    theta: Floats,
    scale: float,
    slope: Floats,
    weight: float,
    open_rows: int,
) -> tuple[float, float, float]:
    """Do as `_step_rows` for batches. Also return the weight of the rows left over in `slope`."""
    p, check = X.shape[1], 0.0
    origin = np.zeros(p)
    for t, start in enumerate(range(-open_rows, len(rows), rule.batch_size)):
        batch = rows[max(start, 0) : start + rule.batch_size]
        check += add_gradient(loss, X, S, y, w, batch, origin, theta, slope, scale)
        for i in batch:
            weight += w[i]
        if start + rule.batch_size > len(rows):
            break
        if S is not None:
            if start >= 0:
                scale = _update_stored(S, batch, p, theta, scale, slope, weight, steps[t], rule)
                weight = 0.0
                continue
            scale = _settle(theta, p, scale)
        update(theta, slope, weight, steps[t], rule)
        weight = 0.0
    return check, scale, weight


@kernel
def _update_stored(
    S: SparseRows,
    batch: Positions,
    n_dense: int,
    theta: Floats,
    scale: float,
    slope: Floats,
    weight: float,
    rate: float,
    rule: Rule,
) -> float:
    """Do `update` for the columns that `batch` has values in."""
    if len(rule.l2):
        scale = _shrink(theta, n_dense, scale, rate, rule.l2)
    step = rate / weight
    for j in range(n_dense):
        theta[j], slope[j] = theta[j] - step * slope[j], 0.0
    for i in batch:
        for c in S.columns[S.starts[i] : S.starts[i + 1]]:
            theta[c], slope[c] = theta[c] - step / scale * slope[c], 0.0
    if rule.fit_intercept:
        theta[-1] -= step * slope[-1]
    slope[-1] = 0.0
    return scale


@kernel
def run_epochs(
    loss: Loss,
    X: Array,
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    n_updates: int,
    theta: Floats,
    thetas: Floats,
    slopes: Floats,
    losses: Floats,
) -> None:
    """Run many epochs over one tile. Record θ, the gradient and the loss (as sums) after each."""
    origin, slope = np.zeros(X.shape[1]), np.zeros(len(theta))
    weight = 0.0
    for i in rows:
        weight += w[i]
    if rule.batch_size == FULL_BATCH:
        add_gradient(loss, X, S, y, w, rows, origin, theta, slope, 1.0)
    for epoch in range(len(steps)):
        if rule.batch_size == FULL_BATCH:
            update(theta, slope, weight, steps[epoch, 0], rule)
        else:
            order = rows
            if rule.seed != NO_SHUFFLE:
                order = shuffled(rows, scramble(rule.seed, n_updates + epoch * steps.shape[1]))
            if rule.batch_size == BY_ROW:
                _, scale = _step_rows(loss, X, S, y, w, order, rule, steps[epoch], theta, 1.0)
                left = 0.0
            else:
                slope[:] = 0.0
                _, scale, left = _step_batches(
                    loss, X, S, y, w, order, rule, steps[epoch], theta, 1.0, slope, 0.0, 0
                )
            _settle(theta, X.shape[1], scale)
            if left:
                update(theta, slope, left, steps[epoch, -1], rule)
        losses[epoch] = add_gradient(loss, X, S, y, w, rows, origin, theta, slope, 1.0)
        for j in range(len(theta)):
            thetas[epoch, j], slopes[epoch, j] = theta[j], slope[j]


@record("LongestRow", "square largest_y")
@dataclass
class LongestRow:
    """The largest w·‖[x, 1]‖², which bounds the curvature of any row's or batch's update."""

    square: float = 0.0
    largest_y: float = 0.0

    def add(self, tile: Tile, by_row: bool) -> None:
        X = tile.active(tile.X)
        squares = np.einsum("ij,ij->i", X, X, dtype=np.float64) + 1
        if (S := tile.csr) is not None:
            squares += S.take(tile.rows).matrix(tile.schema.n_features).power(2).sum(axis=1)
        if by_row:
            squares *= tile.active(tile.weights)
        self.merge(type(self)(float(squares.max()), float(tile.active(tile.y).max())))

    def merge(self, other: Self) -> None:
        self.square = max(self.square, other.square)
        self.largest_y = max(self.largest_y, other.largest_y)


def _divergence(objective: Objective, settings: Settings, ridge: float) -> DivergenceError:
    """Explain a divergence, with a learning rate that works."""
    add = partial(LongestRow.add, by_row=settings.solver is Solver.SGD)
    longest, limit = objective.reduce(Reduction("longest-row", LongestRow, add)), ""
    p = objective.n_features
    if settings.stochastic:
        curvature = longest.square
    elif p <= _MOST_FEATURES_FOR_EIGENVALUE:  # the largest of XᵀX/m, with the intercept's column
        moments = objective.moments()
        means = np.append(moments.means.values[:p], float(objective.fit_intercept))
        hessian = np.outer(means, means)
        hessian[:p, :p] += moments.scatter[:p, :p] / moments.means.weight
        curvature = float(eigvalsh(hessian, lower=False, subset_by_index=(p, p))[0])
        if objective.family.constant_hessian and not ridge:
            limit = f" Gradient descent is stable only below {2 / curvature:.5g}."
    else:  # the trace
        diagonal = objective.statistics().diagonal
        means = diagonal.means.values[:p]
        curvature = float(1 + means @ means + diagonal.squares[:p].sum() / diagonal.means.weight)
    safe = 1 / (curvature * objective.family.largest_curvature(longest.largest_y) + ridge)
    unit = 10.0 ** (math.floor(math.log10(safe)) - 1)
    works = float(f"{math.floor(safe / unit) * unit:.2g}")
    given = "This schedule" if callable(settings.rate) else "This learning rate"
    return DivergenceError(
        f"{given} is too large for the data: the loss grows. Use learning_rate={works:g}, which "
        f"works, or learning_rate='auto', which needs no tuning or scaling.{limit}",
        works,
    )
