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
from dgd.solvers.descent.line_search import LineSearchDescent, Point, Problem, SearchState
from dgd.solvers.descent.quadratic import Quadratic
from dgd.solvers.descent.svrg import epoch_step
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.stats.columns import ColumnStatistics
from dgd.storage.records import record

_MOST_PAIRS = 30
_PATIENCE = 30  # iterations in which columns that hardly correlate converge without correlations
# A change in margins, as a root mean square, after which the metric is renewed. One that only
# scales the columns is worth less than the steps remembered since the last.
_FAR, _FAR_IF_SCALED = 0.3, 2.0
_HEAD_ITERATIONS = 6


@record("Metric", "anchor statistics weight drift")
@dataclass(frozen=True)
class Metric:
    """The column statistics of the Hessian at `anchor`."""

    anchor: Floats
    statistics: ColumnStatistics
    weight: float | None  # of its rows, without their curvature; None if it has the same for all
    drift: float = 0.0  # how far margins have moved since


@record("QuasiNewtonState", "point iteration last_move metric moves changes")
@dataclass(kw_only=True)
class QuasiNewtonState(SearchState):
    metric: Metric
    moves: list[Floats] = field(default_factory=list)
    changes: list[Floats] = field(default_factory=list)  # of the gradient, in each move


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    return (_from_the_head(objective, plan) or _cold(objective, plan)).run(monitor)


def _cold(objective: Objective, plan: Plan) -> "QuasiNewton":
    statistics = _statistics(objective, plan, iteration=0)
    problem = Problem.of(objective, statistics)
    start = problem.start(plan.settings.start)
    # In the null model every row has the same curvature, so the plain statistics will do.
    drift = 0.0 if np.array_equal(start.theta, problem.null_theta) else np.inf
    return QuasiNewton(problem, plan, start, Metric(problem.null_theta, statistics, None, drift))


def _statistics(objective: Objective, plan: Plan, iteration: int) -> ColumnStatistics:
    deferred = plan.defers_correlations and iteration < _PATIENCE
    return objective.statistics(0 if deferred else plan.sample_size)


def _from_the_head(objective: Objective, plan: Plan) -> "QuasiNewton | None":
    """Make the first iterations on the first rows, if those turn out to be like the rest."""
    head = replace(objective, rows=plan.head)
    if not (plan.head and (statistics := head.statistics(plan.sample_size)).diagonal.means.count):
        return None
    problem = Problem.of(head, statistics)
    if not (problem.spread.all() and np.isfinite(problem.null_theta).all()):
        return None
    start, rough = problem.start(None), replace(plan, settings=replace(plan.settings, tol=1e-2))
    trial = QuasiNewton(problem, rough, start, Metric(problem.null_theta, statistics, None))
    trial.watch_separation = False
    for _ in range(_HEAD_ITERATIONS):
        if trial.step(1).distance <= 1:
            break
    whole = replace(problem, objective=objective)
    point = whole.at(trial.state.point.theta)
    if not point.loss <= min(1.01 * start.loss, 1.25 * trial.state.point.loss):
        return None
    return QuasiNewton(whole, plan, point, trial.renewed_metric())


class QuasiNewton(LineSearchDescent):
    state: QuasiNewtonState

    def __init__(self, problem: Problem, plan: Plan, start: Point, metric: Metric) -> None:
        super().__init__(problem, plan, start)
        self.state = QuasiNewtonState(**vars(self.state), metric=metric)
        room = problem.objective.shape.room_for_pairs(start.theta.nbytes)
        self._most_pairs = max(3, min(room, _MOST_PAIRS))
        only_scaled = metric.statistics.sample is None and problem.objective.schema.n_sparse
        self._far = _FAR_IF_SCALED if only_scaled or plan.defers_correlations else _FAR
        self._known: tuple[ColumnStatistics, Quadratic, float] | None = None

    def renewed_metric(self) -> Metric:
        """Return the metric at the present point: one pass, unless the Hessian is constant."""
        problem, point = self.problem, self.state.point
        if problem.objective.family.constant_hessian:
            return replace(self.state.metric, drift=0.0)
        statistics = _statistics(problem.near(point.theta), self.plan, self.state.iteration)
        return Metric(point.theta, statistics, point.weight)

    def propose(self) -> Floats:
        state = self.state
        due = state.iteration == _PATIENCE and self.plan.defers_correlations
        if due or state.metric.drift > self._far:
            state.metric = self.renewed_metric()
        if self.settings.stochastic:
            epoch = partial(epoch_step, self._quadratic()[0], self.plan, epoch=state.iteration)
            step = self._two_loops(lambda gradient: -epoch(gradient))
            if np.vdot(step, state.point.gradient) < 0:
                return step
        return self.estimate()[0]

    def estimate(self) -> tuple[Floats, float]:
        state, (quadratic, curvature) = self.state, self._quadratic()
        inverse, scale = quadratic.preconditioner.inverse, 1.0
        if state.moves:  # match the curvature that the last move met
            move, change = state.moves[-1], state.changes[-1]
            scale = float(np.vdot(move, change) / np.vdot(change, self._apply(inverse, change)))
        step = self._two_loops(inverse, scale)
        gain = abs(np.vdot(self.problem.subgradient(state.point), step)) / min(scale, 1.0)
        return step, float(np.sqrt(gain / curvature))

    def learn(self, before: Point, length: float) -> None:
        state, constant = self.state, self.problem.objective.family.constant_hessian
        move, change = state.point.theta - before.theta, state.point.gradient - before.gradient
        curvature = float(np.vdot(move, change))
        drift = state.metric.drift + np.sqrt(max(curvature, 0) / self._quadratic()[1])
        if not length or (drift > self._far and not constant):
            state.moves, state.changes = [], []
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
        quadratic, curvature = self._quadratic()
        return self.problem.centring_on(quadratic.means).solve(gradient, inverse, 1.0) / curvature

    def _quadratic(self) -> tuple[Quadratic, float]:
        """Return the metric as a least-squares problem, and the mean curvature of its rows."""
        metric, problem, weight = self.state.metric, self.problem, self.state.point.weight
        if self._known is None or self._known[0] is not metric.statistics:
            own_weight = metric.statistics.diagonal.means.weight
            if metric.weight is None:
                local = replace(problem.objective, family=Gaussian())
                curvature = problem.objective.family.expected_curvature(metric.anchor[0, -1])
            else:
                local, curvature = problem.near(metric.anchor), own_weight / metric.weight
            ridge = problem.strengths(weight).l2 * own_weight / (weight * curvature)
            self._known = metric.statistics, Quadratic(local, metric.statistics, ridge), curvature
        return self._known[1:]
