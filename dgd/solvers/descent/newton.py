"""Newton's method: a pass for the Hessian and a pass for the gradient, each iteration.

Near the optimum an iteration goes on with chord steps: the same Hessian, and a BFGS update.

With an L1 penalty the step is the lasso's solution on the quadratic model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dgd.rows import Floats
from dgd.solvers.descent.line_search import (
    Columns,
    Estimate,
    LineSearchDescent,
    Point,
    Problem,
    SearchState,
)
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import Equations, as_active_set
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Strengths
from dgd.solvers.plan import Plan
from dgd.stats.means import Means
from dgd.stats.moments import reciprocal
from dgd.storage.records import record

_LEAST_DAMPING = 1e-12  # of the mean curvature
_MOST_CHORD_STEPS = 8  # a Hessian costs about four gradients, and may take another after it


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    problem = Problem.of(objective, objective.statistics())
    return Newton(problem, plan, problem.start(plan.settings.start)).run(monitor)


@record("NewtonState", "point iteration last_move n_failures precise mark damping")
@dataclass
class NewtonState(SearchState):
    damping: float = 0.0  # the least curvature that a row counts with


@dataclass(frozen=True)
class _Model:
    """The latest Hessian."""

    means: Means
    damped: bool
    columns: Columns
    step: Callable[[Floats, Floats], Floats]  # from the coefficients, for minus a summed gradient


class Newton(LineSearchDescent):
    state: NewtonState
    _model: _Model
    _first_size: float  # of the step that a smooth model was made for

    def __init__(self, problem: Problem, plan: Plan, start: Point) -> None:
        super().__init__(problem, plan, start)
        self.state = NewtonState(**vars(self.state))

    def propose(self) -> Floats:
        vars(self).pop("_model", None)  # which frees XᵀX
        problem, point = self.problem, self.state.point
        local = problem.objective.near(self.iterate().theta, self.state.damping)
        strengths = problem.strengths(point.weight)
        hessian = normal.gather(local)
        means, p = hessian.moments.means, local.n_features
        columns = Columns(means.values[:p], reciprocal(hessian.spread), 1.0)
        if not local.penalty.smooth:
            descent = _ByCoordinates(hessian, strengths)
            self._model = _Model(means, self.state.damping > 0, columns, descent.step)
            step = self.estimate().step
            if descent.settled and hessian.is_mild(strengths.l2, descent.support):
                return step
            del descent, self._model
        _, factor, _ = normal.trusted_factor(local, hessian, strengths.l2)
        self._model = _Model(
            means,
            self.state.damping > 0,
            replace(columns, condition=factor.condition),
            factor.step if local.penalty.smooth else as_active_set(factor, strengths).step,
        )
        self._first_size = (first := self.estimate()).size
        return first.step

    def estimate(self) -> Estimate:
        problem, point, means = self.problem, self.state.point, self._model.means
        step = self._solve(-point.gradient)
        gain = abs(np.vdot(problem.subgradient(point), step)) * point.weight
        size = float(np.sqrt(gain / means.weight))
        return Estimate(step, size, max(size, problem.unit) if self._model.damped else size)

    def learn(self, before: Point, length: float) -> None:
        """Damp the next step if this one overshot, as it does on rows that have no curvature."""
        state, mean = self.state, self._model.means.weight / before.weight
        if 0 < length < 0.1:
            state.damping = min(max(100 * state.damping, _LEAST_DAMPING * mean), mean)
        elif length == 1 or not length:
            state.damping *= 0.1 if length and state.damping > _LEAST_DAMPING * mean else 0.0

    def follow(self, before: Point, length: float) -> Point:
        """Go on with the same Hessian, while that will end sooner than with a new one."""
        if not (self.problem.objective.penalty.smooth and self.settings.tol) or self._model.damped:
            return before
        state, last = self.state, self._first_size / 2  # chord steps shrink half as fast
        while length == 1 and self.tolerance < (left := self.estimate()).size < last:
            n_steps = math.log(self.tolerance / left.size) / math.log(left.size / last)
            if n_steps > _MOST_CHORD_STEPS or self._needs_precision(left):
                break
            step, before, last = self._secant_step(before), state.point, left.size
            state.point, length = self._search(step)
        return before

    def _solve(self, downhill: Floats) -> Floats:
        """Return the latest Hessian's step for minus a mean gradient."""
        point, means, p = self.state.point, self._model.means, len(self.problem.spread)
        centring = self.problem.centring_on(means.shift[:p], means.remainder[:p])
        coef_step = partial(self._model.step, point.theta[:, :-1])
        return centring.solve(point.weight * downhill, coef_step, means.weight)

    def _secant_step(self, before: Point) -> Floats:
        """Return the step of the Hessian after BFGS's update for the last move."""
        point = self.state.point
        move, change = point.theta - before.theta, point.gradient - before.gradient
        if not (curvature := np.vdot(move, change)) > 0:
            return self._solve(-point.gradient)
        alpha = -np.vdot(move, point.gradient) / curvature
        step = self._solve(-point.gradient - alpha * change)
        return step + (alpha - np.vdot(change, step) / curvature) * move

    def columns(self) -> Columns:
        return self._model.columns


class _ByCoordinates:
    """Finds the lasso's step by coordinate descent, and notes what the judge has to know of it."""

    def __init__(self, hessian: Equations, strengths: Strengths) -> None:
        self._hessian, self._lasso, self._strengths = hessian, hessian.lasso(), strengths

    def step(self, coef: Floats, downhill: Floats) -> Floats:
        hessian, strengths = self._hessian, self._strengths
        cross = (hessian.times(coef) + strengths.l2 * coef + downhill)[0]
        norm = np.sqrt(hessian.moments.means.weight)
        found, self.settled = self._lasso.solve(cross, norm, strengths, coef[0])
        self.support = self._lasso.support(cross, norm, strengths, found)
        return found - coef
