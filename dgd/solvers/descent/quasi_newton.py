"""L-BFGS that starts from whitened coordinates, which are renewed when the curvature has changed.

The descents differ in how they apply those coordinates: to the gradient, or through an epoch of
stochastic updates. An L1 penalty keeps each step within one orthant, as in Andrew and Gao's OWL-QN.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dgd.families.gaussian import Gaussian
from dgd.rows import Floats
from dgd.solvers.descent.line_search import (
    Columns,
    Estimate,
    LineSearchDescent,
    Point,
    Problem,
    SearchState,
    two_loops,
)
from dgd.solvers.descent.quadratic import HIDDEN, SLACK, Quadratic
from dgd.solvers.descent.survey import column_statistics, survey
from dgd.solvers.descent.svrg import epoch_step, takes_epoch
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.stats.columns import ColumnStatistics
from dgd.stats.means import Centring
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
        curvature = objective.family.expected_curvature(problem.null_intercept[0])
        ridge = problem.strengths(weight, per=weight * curvature).l2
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
    problem = Problem.of(objective, statistics.diagonal)
    problem.require_null_model()
    metric = Metric.of_null_model(problem, statistics)
    del statistics
    start = problem.start(plan.settings.start)
    drift = np.inf if plan.settings.start else 0.0
    return QuasiNewton(problem, plan, start, replace(metric, drift=drift))


def _from_the_head(objective: Objective, plan: Plan) -> "QuasiNewton | None":
    """Make the first iterations on the first rows, if those turn out to be like the rest."""
    head = replace(objective, rows=plan.head)
    # A sample of half of the rows can tell an outlier among them.
    halved = replace(plan, sample_size=min(plan.sample_size, len(plan.head or ()) // 2))
    if not (plan.head and (statistics := column_statistics(head, halved)).diagonal.means.count):
        return None
    problem = Problem.of(head, statistics.diagonal)
    if not (problem.spread.all() and np.isfinite(problem.null_intercept).all()):
        return None
    start, rough = problem.start(None), replace(halved, settings=replace(plan.settings, tol=1e-2))
    first = Metric.of_null_model(problem, statistics)
    trial = QuasiNewton(problem, rough, start, first)
    trial.watch_separation = False
    for _ in range(_HEAD_ITERATIONS):
        if trial.step(1).distance <= 1:
            break
    trial.plan = plan
    # Columns that are dependent on the first rows need not be so on the rest.
    if trial.state.precise or (metric := trial.renew_metric()).quadratic.preconditioner.exact:
        return None
    whole = replace(problem, objective=objective)
    point = whole.at(trial.state.point.theta)
    if not point.loss <= min(1.01 * start.loss, 1.25 * trial.state.point.loss):
        return None
    quadratic = replace(metric.quadratic, typical=first.quadratic.typical)
    return QuasiNewton(whole, plan, point, replace(metric, quadratic=quadratic))


class QuasiNewton(LineSearchDescent):
    state: QuasiNewtonState

    def __init__(self, problem: Problem, plan: Plan, start: Point, metric: Metric) -> None:
        super().__init__(problem, plan, start)
        self.state = QuasiNewtonState(**vars(self.state), metric=metric)
        self._most_pairs = min(problem.objective.shape.n_pairs, _MOST_PAIRS)
        only_scaled = metric.quadratic.preconditioner.n_rotated < len(problem.spread)
        only_scaled &= problem.objective.schema.n_sparse > 0
        self._far = _FAR_IF_SCALED if only_scaled or plan.defers_correlations else _FAR

    def renew_metric(self) -> Metric:
        """Take the metric at the present point: one pass, unless the Hessian is constant."""
        problem, state, plan = self.problem, self.state, self.plan
        if problem.objective.family.constant_hessian:
            state.metric = replace(state.metric, drift=0.0)
            return state.metric
        del state.metric  # which frees its vectors for the pass
        local, whole = problem.near(state.point.theta), state.point.weight
        deferring = plan.defers_correlations and state.iteration < _PATIENCE
        statistics = column_statistics(local, plan, deferring)
        diagonal = replace(statistics.diagonal, cross=np.empty((0, 0)))  # which frees a vector
        statistics, weight = replace(statistics, diagonal=diagonal), diagonal.means.weight
        quadratic = survey(local, statistics, problem.strengths(whole, per=weight).l2)
        anchor = self.iterate().theta if plan.settings.stochastic else None
        state.metric = Metric(quadratic, weight / whole, anchor)
        return state.metric

    def propose(self) -> Floats:
        state, objective = self.state, self.problem.objective
        due = state.iteration == _PATIENCE and self.plan.defers_correlations
        if due or state.metric.drift > self._far:
            self.renew_metric()
        if takes_epoch(self.settings, state.iteration):
            local, anchor = replace(objective, family=Gaussian()), state.metric.anchor
            local = local if anchor is None else objective.near(anchor)
            epoch = partial(
                epoch_step, local, state.metric.quadratic, self.plan, epoch=state.iteration
            )
            step = self._two_loops(-state.point.gradient, lambda g: epoch(np.negative(g, out=g)))
            if np.vdot(step, state.point.gradient) < 0:
                return step
        step, theta = self._step()[0], state.point.theta
        if (rotated := state.metric.quadratic.preconditioner.factor) is None:
            return step
        # Columns that move together cannot be stopped one by one, so all stop at the first kink.
        d, moved = rotated.shape[1], theta + step
        ends = self.trial(step)[:, :d]
        stopped = ends != moved[:, :d]
        shares = np.divide(ends - theta[:, :d], step[:, :d], out=np.ones(ends.shape), where=stopped)
        step *= shares.min()
        np.copyto(step[:, :d], ends - theta[:, :d], where=stopped & (shares == shares.min()))
        return step

    def estimate(self) -> Estimate:
        (step, size), state = self._step(), self.state
        if size > self.tolerance and not (state.n_failures or state.precise):
            return Estimate(step, size, size)
        error, whatever_the_curvature = self._errors()
        # A row that dominates a column may have lost its curvature, without a trace in the mean.
        stale = not state.metric.quadratic.typical and state.metric.drift > 0
        if stale and error <= max(SLACK * self.tolerance, self.rounding()) < whatever_the_curvature:
            del step
            self.renew_metric()
            (step, size), (error, _) = self._step(), self._errors()
        return Estimate(step, size, max(size, error))

    def columns(self) -> Columns:
        quadratic = self.state.metric.quadratic
        condition = max(quadratic.condition, 1 / (quadratic.weakest or 1))
        return Columns(quadratic.x_mean, quadratic.preconditioner.scale, condition)

    def newton_step(self, left: Estimate) -> Floats:
        gradient = self.problem.subgradient(self.state.point)
        preconditioner = self.state.metric.quadratic.preconditioner.among(self._free(gradient))
        return -self._apply(preconditioner.inverse, gradient)

    def forget(self) -> None:
        self.state.moves, self.state.changes = [], []

    def _step(self) -> tuple[Floats, float]:
        """Return the step of L-BFGS, and the root mean square of what it does to the margins."""
        state, scale, theta = self.state, 1.0, self.state.point.theta
        preconditioner, gradient = (
            state.metric.quadratic.preconditioner,
            self.problem.subgradient(state.point),
        )
        if state.moves:  # match the curvature that the last move met
            move, change = state.moves[-1], state.changes[-1]
            met = np.vdot(change, self._apply(preconditioner.inverse, change))
            scale = float(np.vdot(move, change) / met)
        if self.problem.objective.penalty.smooth:
            step = self._two_loops(-gradient, preconditioner.inverse, scale)
        else:
            free = self._free(gradient)
            for _ in range(preconditioner.n_rotated + 1):
                inverse = preconditioner.among(free).inverse
                step = self._two_loops(-gradient * free, inverse, scale, free)
                uphill = self.problem.held(theta) & (step * gradient >= 0)  # it may only go down
                step[uphill] = 0.0
                if not (uphill & free)[:, : preconditioner.n_rotated].any():
                    break
                free &= ~uphill
        gain = abs(np.vdot(gradient, step)) / min(scale, 1.0)
        return step, float(np.sqrt(gain / state.metric.curvature))

    def _free(self, subgradient: Floats) -> NDArray[np.bool_]:
        """Mark the entries of θ that a penalty does not hold at a kink."""
        return ~self.problem.held(self.state.point.theta) | (subgradient != 0)

    def _errors(self) -> tuple[float, float]:
        """Bound the error in the margins: by all that is known, and by the penalty alone."""
        problem, point, metric = self.problem, self.state.point, self.state.metric
        quadratic, subgradient = metric.quadratic, problem.subgradient(point)
        by_penalty, free = np.inf, self._free(subgradient)
        if problem.objective.penalty.l1 and not problem.objective.penalty.spares_some:
            # θ is the optimum for penalties that are off by this share: a bound on the duality gap.
            shares = subgradient[:, :-1] / problem.strengths(point.weight, point.weight).l1
            by_penalty = max(shares.max(), -shares.min()) * problem.unit
            del shares
        gradient = self._centring().coef_gradient(subgradient)
        gradient *= free[:, :-1]
        gradient /= metric.curvature
        by_penalty = min(by_penalty, float(np.linalg.norm(quadratic.error(gradient, 0.0))))
        if not (weakest := quadratic.weakest):
            noise = (
                _GRADIENT_NOISE * problem.unit + self.rounding() * quadratic.preconditioner.exact
            )
            lost = np.linalg.norm(gradient * quadratic.preconditioner.scale) < noise
            weakest = 1.0 if lost or self.settings.stochastic else HIDDEN
        quadratic = replace(quadratic, preconditioner=quadratic.preconditioner.among(free))
        return min(
            float(np.linalg.norm(quadratic.error(gradient, weakest))), by_penalty
        ), by_penalty

    def learn(self, before: Point, length: float) -> None:
        state, constant = self.state, self.problem.objective.family.constant_hessian
        del (
            state.moves[: 1 - self._most_pairs or None],
            state.changes[: 1 - self._most_pairs or None],
        )
        move, change = state.point.theta - before.theta, state.point.gradient - before.gradient
        curvature = float(np.vdot(move, change))
        drift = state.metric.drift + np.sqrt(max(curvature, 0) / state.metric.curvature)
        if not length or (drift > self._far and not constant):
            self.forget()
        elif curvature > 0:
            state.moves.append(move)
            state.changes.append(change)
        # The curvature of a rare column changes without a trace in the mean.
        period = _PATIENCE if self.plan.defers_correlations and state.iteration >= _PATIENCE else 8
        if length < 0.3 or (state.iteration % period == 0 and drift > 1e-3):
            drift = np.inf
        state.metric = replace(state.metric, drift=float(drift))

    def trial(self, step: Floats) -> Floats:
        return self.problem.within_orthant(self.state.point.theta, step)

    def _two_loops(
        self,
        step: Floats,
        inverse: Callable[[Floats], Floats],
        scale: float = 1.0,
        free: NDArray[np.bool_] | bool = True,
    ) -> Floats:
        """Return H⁻¹·step, which it overwrites, on the `free` entries."""
        pairs = list(zip(self.state.moves, self.state.changes, strict=True))
        return two_loops(step, pairs, partial(self._apply, inverse), scale, free)

    def _apply(self, inverse: Callable[[Floats], Floats], gradient: Floats) -> Floats:
        """Return the metric's H⁻¹·gradient. `inverse` is for columns centred on its means."""
        result = self._centring().solve(gradient, inverse, 1.0)
        result /= self.state.metric.curvature
        return result

    def _centring(self) -> Centring:
        quadratic = self.state.metric.quadratic
        return self.problem.centring_on(quadratic.x_mean, quadratic.mean_rounding)
