"""L-BFGS that starts from whitened coordinates, which are renewed when the curvature has changed.

The descents differ in how they apply those coordinates: to the gradient, or through an epoch of
stochastic updates. An L1 penalty keeps each step within one orthant, as in Andrew and Gao's OWL-QN.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dgd.families.gaussian import Squared
from dgd.rows.tile import Floats
from dgd.solvers.descent.directions import proposer
from dgd.solvers.descent.line_search import LineSearchDescent, Point, Problem
from dgd.solvers.descent.quadratic import Quadratic, puts_off_correlations
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution
from dgd.stats.columns import ColumnStatistics
from dgd.storage.records import record

_MOST_PAIRS = 30
_PATIENCE = 30  # iterations in which columns that hardly correlate converge without a dear survey
# A change in margins, as a root mean square, after which the curvature is surveyed again. A survey
# that only scales the columns is worth less than the steps remembered since the last.
_FAR, _FAR_IF_SCALED = 0.3, 2.0
_HEAD_SHARE, _HEAD_ROWS_PER_FEATURE, _HEAD_ITERATIONS = 16, 200, 6


@record("Metric", "anchor survey weight drift")
@dataclass(frozen=True)
class Metric:
    """A survey of the Hessian at `anchor`."""

    anchor: Floats
    survey: ColumnStatistics
    weight: float | None  # of its rows, without their curvature; None if it has the same for all
    drift: float = 0.0  # how far margins have moved since


def solve(objective: Objective, settings: Settings, monitor: Monitor) -> Solution:
    return (_from_the_head(objective, settings) or cold(objective, settings)).run(monitor)


def cold(objective: Objective, settings: Settings) -> "QuasiNewton":
    survey = _survey(objective, settings, iteration=0)
    problem = Problem.of(objective, survey)
    return QuasiNewton(problem, settings, problem.start(settings.start), _first(problem, survey))


def _survey(objective: Objective, settings: Settings, iteration: int) -> ColumnStatistics:
    put_off = iteration < _PATIENCE and puts_off_correlations(objective, settings)
    return objective.survey(correlations=objective.penalty.smooth and not put_off)


def _first(problem: Problem, survey: ColumnStatistics) -> Metric:
    """Without features every row has the same curvature, so the plain survey will do."""
    return Metric(problem.featureless, survey, None)


def _from_the_head(objective: Objective, settings: Settings) -> "QuasiNewton | None":
    """Make the first iterations on the first rows, if those turn out to be like the rest."""
    n, blocks = objective.data.layout.n_rows, objective.data.layout.blocks
    few = n // _HEAD_SHARE < _HEAD_ROWS_PER_FEATURE * objective.n_features
    if few or objective.data.resident() or settings.stochastic or settings.start is not None:
        return None
    if objective.penalty.standardize or not objective.penalty.smooth or objective.schema.n_sparse:
        return None
    whole_blocks = blocks[len(blocks) // _HEAD_SHARE].start
    head = replace(objective, rows=range(whole_blocks or n // _HEAD_SHARE))
    if not (survey := head.survey()).outline.means.count:
        return None
    problem = Problem.of(head, survey)
    if not (problem.spread.all() and np.isfinite(problem.featureless).all()):
        return None
    start = problem.start(None)
    trial = QuasiNewton(problem, replace(settings, tol=1e-2), start, _first(problem, survey))
    trial.watch_separation = False
    for _ in range(_HEAD_ITERATIONS):
        if trial.step(1).distance <= 1:
            break
    whole = replace(problem, objective=objective)
    point = whole.at(trial.state.point.theta)
    if not point.loss <= min(1.01 * start.loss, 1.25 * trial.state.point.loss):
        return None
    return QuasiNewton(whole, settings, point, trial.surveyed())


class QuasiNewton(LineSearchDescent):
    def __init__(self, problem: Problem, settings: Settings, start: Point, metric: Metric) -> None:
        super().__init__(problem, settings, start)
        moved = not np.array_equal(metric.anchor, start.theta)
        self.state.memory = (
            replace(metric, drift=np.inf) if moved and settings.start is not None else metric
        )
        room = problem.objective.data.memory // 16 // (2 * start.theta.nbytes)
        self._most_pairs = max(3, min(room, _MOST_PAIRS))
        only_scaled = metric.survey.sample is None and problem.objective.schema.n_sparse
        self._dear = puts_off_correlations(problem.objective, settings)
        self._far = _FAR_IF_SCALED if only_scaled or self._dear else _FAR
        self._known: tuple[ColumnStatistics, Quadratic, float] | None = None

    def surveyed(self) -> Metric:
        """The metric at the present point: one pass, unless the loss is quadratic."""
        problem, point = self.problem, self.state.point
        if isinstance(problem.objective.loss, Squared):
            return replace(self.state.memory, drift=0.0)
        local = problem.objective.near(problem.uncentred(point.theta))
        survey = _survey(local, self.settings, self.state.iteration)
        return Metric(point.theta, survey, point.weight)

    def propose(self) -> Floats:
        state = self.state
        due = state.iteration == _PATIENCE and self._dear
        if due or state.memory.drift > self._far:
            state.memory = self.surveyed()
        if not self.settings.stochastic:
            return self.estimate()[0]
        propose = proposer(self._quadratic()[0], self.settings)
        step = self._two_loops(lambda gradient: -propose(gradient, state.iteration))
        falls = np.vdot(step, state.point.gradient) < 0
        return step if falls else self.estimate()[0]

    def estimate(self) -> tuple[Floats, float]:
        state, (quadratic, bend) = self.state, self._quadratic()
        whitening, stretch = quadratic.whitening, 1.0

        def inverse(gradient: Floats) -> Floats:
            return whitening.restore(whitening.whiten(gradient))

        if state.moves:  # match the curvature that the last move met
            move, change = state.moves[-1], state.changes[-1]
            stretch = float(np.vdot(move, change) / np.vdot(change, self._apply(inverse, change)))
        step = self._two_loops(inverse, stretch)
        gain = abs(np.vdot(self.problem.steepest(state.point), step)) / min(stretch, 1.0)
        return step, float(np.sqrt(gain / bend))

    def learn(self, before: Point, length: float) -> None:
        state = self.state
        move, change = state.point.theta - before.theta, state.point.gradient - before.gradient
        bent = np.vdot(move, change)
        drift = state.memory.drift + np.sqrt(max(float(bent), 0) / self._quadratic()[1])
        quadratic = isinstance(self.problem.objective.loss, Squared)
        if not length or (drift > self._far and not quadratic):
            state.moves, state.changes = [], []
        elif bent > 0:
            state.moves = [*state.moves, move][-self._most_pairs :]
            state.changes = [*state.changes, change][-self._most_pairs :]
        # The curvature of a rare column changes without a trace in the mean.
        period = _PATIENCE if self._dear and state.iteration >= _PATIENCE else 8
        if length < 0.3 or (state.iteration % period == 0 and drift > 1e-3):
            drift = np.inf
        state.memory = replace(state.memory, drift=float(drift))

    def trial(self, step: Floats) -> Floats:
        theta = self.state.point.theta
        result = theta + step
        if not self.problem.objective.penalty.smooth:
            result[:, :-1] *= result[:, :-1] * theta[:, :-1] >= 0
        return result

    def _two_loops(self, inverse: Callable[[Floats], Floats], stretch: float = 1.0) -> Floats:
        """Nocedal's recursion for −H⁻¹·gradient, on the coefficients that are free to move."""
        state, smooth = self.state, self.problem.objective.penalty.smooth
        theta, steepest = state.point.theta, self.problem.steepest(state.point)
        pairs = list(zip(state.moves, state.changes, strict=True))
        if not smooth:
            free = (theta != 0) | (steepest != 0)
            pairs = [(move * free, change * free) for move, change in pairs]
        bent = [(move, change, np.vdot(move, change)) for move, change in pairs]
        bent = [pair for pair in bent if pair[2] > 0]
        step, shares = -steepest, []
        for move, change, bend in reversed(bent):
            shares.append(np.vdot(move, step) / bend)
            step -= shares[-1] * change
        step = stretch * self._apply(inverse, step)
        for (move, change, bend), share in zip(bent, reversed(shares), strict=True):
            step += (share - np.vdot(change, step) / bend) * move
        if not smooth:  # a zero may only move downhill
            step[:, :-1] *= ((theta != 0) | (step * steepest < 0))[:, :-1]
        return step

    def _apply(self, inverse: Callable[[Floats], Floats], gradient: Floats) -> Floats:
        """The metric's H⁻¹·gradient. `inverse` is for columns centred on the metric's means."""
        (quadratic, bend), fit_intercept = self._quadratic(), self.problem.objective.fit_intercept
        offset, level = quadratic.x_mean - self.problem.centre, gradient[:, -1] * fit_intercept
        coef = inverse(gradient[:, :-1] - level[:, None] * offset)
        return np.column_stack([coef, (level - coef @ offset) * fit_intercept]) / bend

    def _quadratic(self) -> tuple[Quadratic, float]:
        """The metric as a least-squares problem, and the mean curvature that it is divided by."""
        metric, problem, weight = self.state.memory, self.problem, self.state.point.weight
        if self._known is None or self._known[0] is not metric.survey:
            objective, surveyed = problem.objective, metric.survey.outline.means.weight
            if metric.weight is not None:
                local, bend = (
                    objective.near(problem.uncentred(metric.anchor)),
                    surveyed / metric.weight,
                )
            else:
                local = replace(objective, loss=Squared())
                bend = objective.loss.curvature(metric.anchor[0, -1], 0.0)
            ridge = problem.strengths(weight).l2 * surveyed / (weight * bend)
            self._known = metric.survey, Quadratic(local, metric.survey, ridge), bend
        return self._known[1:]
