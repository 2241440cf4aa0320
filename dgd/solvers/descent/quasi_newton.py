"""L-BFGS that starts from whitened coordinates, which are renewed when the curvature has changed.

The descents differ in how they apply those coordinates: to the gradient, or through an epoch of
stochastic updates. An L1 penalty keeps each step within one orthant, as in Andrew and Gao's OWL-QN.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dgd.families.gaussian import Gaussian
from dgd.rows import Floats
from dgd.solvers.descent.line_search import (
    Columns,
    Estimate,
    LineSearchDescent,
    Point,
    Problem,
    SearchState,
)
from dgd.solvers.descent.quadratic import HIDDEN, SLACK, Quadratic
from dgd.solvers.descent.survey import column_statistics, survey
from dgd.solvers.descent.svrg import epoch_step, takes_epoch
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.stats.columns import ColumnStatistics
from dgd.stats.means import Centring
from dgd.stats.moments import reciprocal
from dgd.storage.records import record

_MOST_PAIRS = 30
_PATIENCE = 30  # iterations in which columns that hardly correlate converge without correlations
# A change in margins, as a root mean square, after which the metric is renewed. One that only
# scales the columns is worth less than the steps remembered since the last.
_FAR, _FAR_IF_SCALED = 0.3, 2.0
_HEAD_ITERATIONS = 6
_GRADIENT_NOISE = 1e-13  # for standardised columns


@record("Metric", "quadratic curvature anchor drift")
@dataclass(frozen=True)
class Metric:
    """The Hessian at an earlier θ, as a least-squares problem times the rows' mean curvature."""

    quadratic: Quadratic
    curvature: float
    anchor: Floats | None  # that θ, uncentred, if epochs need it and the rows' curvatures differ
    drift: float = 0.0  # how far margins have moved since

    @classmethod
    def of_null_model(cls, problem: Problem, statistics: ColumnStatistics) -> "Metric":
        """Use the plain statistics, because every row has the same curvature there."""
        objective, weight = problem.objective, statistics.diagonal.means.weight
        curvature = objective.family.expected_curvature(problem.null_theta[0, -1])
        ridge = problem.strengths(weight).l2 / (weight * curvature)
        return cls(survey(objective, statistics, ridge), curvature, None)


@record(
    "QuasiNewtonState", "point iteration last_move n_failures precise mark metric moves changes"
)
@dataclass(kw_only=True)
class QuasiNewtonState(SearchState):
    metric: Metric
    moves: list[Floats] = field(default_factory=list)
    changes: list[Floats] = field(default_factory=list)  # of the gradient, in each move


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    return (_from_the_head(objective, plan) or _cold(objective, plan)).run(monitor)


def _cold(objective: Objective, plan: Plan) -> "QuasiNewton":
    statistics = column_statistics(objective, plan, plan.defers_correlations)
    problem = Problem.of(objective, statistics)
    problem.require_null_model()
    metric = Metric.of_null_model(problem, statistics)
    del statistics
    start = problem.start(plan.settings.start)
    drift = 0.0 if np.array_equal(start.theta, problem.null_theta) else np.inf
    return QuasiNewton(problem, plan, start, replace(metric, drift=drift))


def _from_the_head(objective: Objective, plan: Plan) -> "QuasiNewton | None":
    """Make the first iterations on the first rows, if those turn out to be like the rest."""
    head = replace(objective, rows=plan.head)
    if not (plan.head and (statistics := column_statistics(head, plan)).diagonal.means.count):
        return None
    problem = Problem.of(head, statistics)
    if not (problem.spread.all() and np.isfinite(problem.null_theta).all()):
        return None
    start, rough = problem.start(None), replace(plan, settings=replace(plan.settings, tol=1e-2))
    trial = QuasiNewton(problem, rough, start, Metric.of_null_model(problem, statistics))
    trial.watch_separation = False
    for _ in range(_HEAD_ITERATIONS):
        if trial.step(1).distance <= 1:
            break
    # Columns that are dependent on the first rows need not be so on the rest.
    if trial.state.precise or (metric := trial.renewed_metric()).quadratic.preconditioner.exact:
        return None
    whole = replace(problem, objective=objective)
    point = whole.at(trial.state.point.theta)
    if not point.loss <= min(1.01 * start.loss, 1.25 * trial.state.point.loss):
        return None
    return QuasiNewton(whole, plan, point, metric)


class QuasiNewton(LineSearchDescent):
    state: QuasiNewtonState

    def __init__(self, problem: Problem, plan: Plan, start: Point, metric: Metric) -> None:
        super().__init__(problem, plan, start)
        self.state = QuasiNewtonState(**vars(self.state), metric=metric)
        room = problem.objective.shape.room_for_pairs(start.theta.nbytes)
        self._most_pairs = max(3, min(room, _MOST_PAIRS))
        only_scaled = metric.quadratic.preconditioner.n_rotated < len(problem.spread)
        only_scaled &= problem.objective.schema.n_sparse > 0
        self._far = _FAR_IF_SCALED if only_scaled or plan.defers_correlations else _FAR

    def renewed_metric(self) -> Metric:
        """Return the metric at the present point: one pass, unless the Hessian is constant."""
        problem, point, plan = self.problem, self.state.point, self.plan
        if problem.objective.family.constant_hessian:
            return replace(self.state.metric, drift=0.0)
        anchor = self.iterate().theta
        local = problem.objective.near(anchor)
        deferring = plan.defers_correlations and self.state.iteration < _PATIENCE
        statistics = column_statistics(local, plan, deferring)
        weight = statistics.diagonal.means.weight
        quadratic = survey(local, statistics, problem.strengths(point.weight).l2 / weight)
        return Metric(
            quadratic, weight / point.weight, anchor if plan.settings.stochastic else None
        )

    def propose(self) -> Floats:
        state, objective = self.state, self.problem.objective
        due = state.iteration == _PATIENCE and self.plan.defers_correlations
        if due or state.metric.drift > self._far:
            state.metric = self.renewed_metric()
        if takes_epoch(self.settings, state.iteration):
            local, anchor = replace(objective, family=Gaussian()), state.metric.anchor
            local = local if anchor is None else objective.near(anchor)
            epoch = partial(
                epoch_step, local, state.metric.quadratic, self.plan, epoch=state.iteration
            )
            step = self._two_loops(lambda gradient: -epoch(gradient))
            if np.vdot(step, state.point.gradient) < 0:
                return step
        return self._step()[0]

    def estimate(self) -> Estimate:
        (step, size), state = self._step(), self.state
        if size > self.tolerance and not (state.n_failures or state.precise):
            return Estimate(step, size, size)
        error, whatever_the_curvature = self._errors()
        # A row that dominates a column may have lost its curvature, without a trace in the mean.
        stale = not state.metric.quadratic.typical and state.metric.drift**2 * state.point.count > 1
        if stale and error <= SLACK * self.tolerance < whatever_the_curvature:
            state.metric = self.renewed_metric()
            (step, size), (error, _) = self._step(), self._errors()
        return Estimate(step, size, max(size, error))

    def columns(self) -> Columns:
        quadratic = self.state.metric.quadratic
        condition = max(quadratic.condition, 1 / (quadratic.weakest or 1))
        return Columns(quadratic.x_mean, reciprocal(quadratic.preconditioner.scale), condition)

    def forget(self) -> None:
        self.state.moves, self.state.changes = [], []

    def _step(self) -> tuple[Floats, float]:
        """Return the step of L-BFGS, and the root mean square of what it does to the margins."""
        state, scale = self.state, 1.0
        inverse = state.metric.quadratic.preconditioner.inverse
        if state.moves:  # match the curvature that the last move met
            move, change = state.moves[-1], state.changes[-1]
            scale = float(np.vdot(move, change) / np.vdot(change, self._apply(inverse, change)))
        step = self._two_loops(inverse, scale)
        gain = abs(np.vdot(self.problem.subgradient(state.point), step)) / min(scale, 1.0)
        return step, float(np.sqrt(gain / state.metric.curvature))

    def _errors(self) -> tuple[float, float]:
        """Bound the error in the margins: by all that is known, and by the penalty alone."""
        problem, point, metric = self.problem, self.state.point, self.state.metric
        quadratic, subgradient = metric.quadratic, problem.subgradient(point)
        gradient = self._centring().coef_gradient(subgradient) / metric.curvature
        by_penalty = float(np.linalg.norm(quadratic.error(gradient, 0.0)))
        if (l1 := problem.strengths(point.weight).l1 / point.weight).all():
            # θ is the optimum for penalties that are off by this share: a bound on the duality gap.
            by_penalty = min(by_penalty, np.abs(subgradient[:, :-1] / l1).max() * problem.unit)
        weakest = quadratic.weakest
        if not weakest:
            noise = np.linalg.norm(gradient * quadratic.preconditioner.scale) / problem.unit
            weakest = 1.0 if noise < _GRADIENT_NOISE or self.settings.stochastic else HIDDEN
        by_curvature = float(np.linalg.norm(quadratic.error(gradient, weakest)))
        return min(by_curvature, by_penalty), by_penalty

    def learn(self, before: Point, length: float) -> None:
        state, constant = self.state, self.problem.objective.family.constant_hessian
        move, change = state.point.theta - before.theta, state.point.gradient - before.gradient
        curvature = float(np.vdot(move, change))
        drift = state.metric.drift + np.sqrt(max(curvature, 0) / state.metric.curvature)
        if not length or (drift > self._far and not constant):
            self.forget()
        elif curvature > 0:
            state.moves = [*state.moves, move][-self._most_pairs :]
            state.changes = [*state.changes, change][-self._most_pairs :]
        # The curvature of a rare column changes without a trace in the mean.
        period = _PATIENCE if self.plan.defers_correlations and state.iteration >= _PATIENCE else 8
        if length < 0.3 or (state.iteration % period == 0 and drift > 1e-3):
            drift = np.inf
        state.metric = replace(state.metric, drift=float(drift))

    def trial(self, step: Floats) -> Floats:
        theta = self.state.point.theta
        result = theta + step
        if not self.problem.objective.penalty.smooth:
            result[:, :-1][(result * theta)[:, :-1] < 0] = 0.0
        return result

    def _two_loops(self, inverse: Callable[[Floats], Floats], scale: float = 1.0) -> Floats:
        """Return −H⁻¹·gradient by Nocedal's recursion, on the coefficients that may move."""
        state, smooth = self.state, self.problem.objective.penalty.smooth
        theta, gradient = state.point.theta, self.problem.subgradient(state.point)
        moves, changes = state.moves, state.changes
        if not smooth:
            free = (theta != 0) | (gradient != 0)
            moves, changes = ([np.where(free, v, 0.0) for v in vs] for vs in (moves, changes))
        pairs = [
            (s, y, sy) for s, y in zip(moves, changes, strict=True) if (sy := np.vdot(s, y)) > 0
        ]
        step, alphas = -gradient, []
        for s, y, sy in reversed(pairs):
            alphas.append(np.vdot(s, step) / sy)
            step -= alphas[-1] * y
        step = scale * self._apply(inverse, step)
        for (s, y, sy), alpha in zip(pairs, reversed(alphas), strict=True):
            step += (alpha - np.vdot(y, step) / sy) * s
        if not smooth:  # a zero may only move downhill
            step[:, :-1][((theta == 0) & (step * gradient >= 0))[:, :-1]] = 0.0
        return step

    def _apply(self, inverse: Callable[[Floats], Floats], gradient: Floats) -> Floats:
        """Return the metric's H⁻¹·gradient. `inverse` is for columns centred on its means."""
        return self._centring().solve(gradient, inverse, 1.0) / self.state.metric.curvature

    def _centring(self) -> Centring:
        """Return the further centring on the metric's means."""
        quadratic = self.state.metric.quadratic
        centre = quadratic.preconditioner.centre - self.problem.centring.centre
        if self.problem.objective.fit_intercept:
            centre[: len(quadratic.mean_rounding)] += quadratic.mean_rounding
        return Centring(centre)
