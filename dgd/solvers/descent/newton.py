"""Newton's method: a pass for the Hessian and a pass for the gradient, each iteration.

While they pay, an iteration goes on with chord steps: the same Hessian, with BFGS's updates.

On many rows it starts from a fit to the first of them.

With an L1 penalty the step is the lasso's solution on the quadratic model.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dgd.errors import DataError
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
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import Equations, as_active_set
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Penalty, Strengths
from dgd.solvers.plan import Plan
from dgd.stats.means import Means
from dgd.stats.moments import reciprocal
from dgd.stats.sparse_moments import scatter_bytes
from dgd.storage.records import record

_LEAST_DAMPING = 1e-12  # of the mean curvature
_MOST_KEPT_BYTES = 2**24  # of a pass before the first iteration, which each checkpoint holds
_FAR = 0.02  # from the optimum, in margins: a Hessian that is taken there is soon out of date
_HEAD_ITERATIONS, _HEAD_RIDGE = 4, 2.0
_ALIKE = 1.25  # the most by which the first rows' mean loss may differ from that of all
_LEAST_REST = 0.05  # of a step, that is expected to be left after it
_MOST_CHORD_STEPS = 8  # a Hessian costs about four gradients, and may take another after it


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    return Newton(objective, plan).run(monitor)


def _fit_of_head(objective: Objective, plan: Plan) -> "Newton | None":
    """Return a rough fit to the first rows, in which a ridge holds any level that is rare there."""
    is_sparse = np.arange(objective.n_features) >= objective.schema.n_dense
    penalty = objective.penalty or Penalty(l2=_HEAD_RIDGE, factors=is_sparse.astype(np.float64))
    rough = replace(plan, head=None, settings=replace(plan.settings, tol=_FAR))
    with suppress(DataError):  # the first rows may be few, or of one class
        head = Newton(replace(objective, rows=plan.head, penalty=penalty), rough)
        head.watch_separation = False
        if any(head.step(1).distance <= 1 for _ in range(_HEAD_ITERATIONS)):
            return head if head.state.point.loss > 0 else None
    return None


@record("NewtonState", "point iteration last_move n_failures precise mark damping")
@dataclass
class NewtonState(SearchState):
    damping: float = 0.0  # the least curvature that a row counts with


@dataclass(frozen=True)
class _Model:
    """The latest Hessian."""

    means: Means
    curvature: float  # by which the rows' weights are yet to be multiplied
    damped: bool
    columns: Columns
    step: Callable[[Floats, Floats], Floats]  # from the coefficients, for minus a summed gradient

    @property
    def weight(self) -> float:
        return self.curvature * self.means.weight


class Newton(LineSearchDescent):
    state: NewtonState
    _model: _Model
    _rest: float  # the share of the estimated step that is expected to be left after it
    _first_size: float  # of the step that a smooth model was made for

    def __init__(self, objective: Objective, plan: Plan) -> None:
        shape, start = objective.shape, plan.settings.start
        n_levels = shape.n_eliminated(objective.penalty.smooth)
        can_keep = scatter_bytes(shape.schema, n_levels) <= _MOST_KEPT_BYTES
        # All rows have one curvature at the null model, so XᵀX is its Hessian but for a factor.
        self._plain = normal.gather(objective) if can_keep and not (start or plan.head) else None
        moments = self._plain.moments if self._plain else objective.statistics().diagonal
        problem = Problem.of(objective, moments)
        head = _fit_of_head(objective, plan) if plan.head and can_keep else None
        point = problem.start(head.iterate() if head else start)
        if head and not 1 / _ALIKE < point.loss / head.state.point.loss < _ALIKE:
            head, point = None, problem.start(start)
        super().__init__(problem, plan, point)
        self.state = NewtonState(**vars(self.state))
        if head:  # its Hessian takes θ so near that one of all rows will do to the end
            self._model = head.model_for(point.weight)
            self.state.point = self._search(self._solve(-point.gradient))[0]

    def model_for(self, weight: float) -> _Model:
        """Return the latest Hessian, as it would be for like rows of this total weight."""
        factor = weight / self.state.point.weight
        return replace(self._model, curvature=factor * self._model.curvature)

    def propose(self) -> Floats:
        vars(self).pop("_model", None)  # which frees XᵀX
        self._rest = 1.0
        local, hessian, curvature = self._hessian()
        strengths = self.problem.strengths(self.state.point.weight, per=curvature)
        means, p = hessian.moments.means, local.n_features
        columns = Columns(means.values[:p], reciprocal(hessian.spread), 1.0)
        if not local.penalty.smooth:
            descent = _ByCoordinates(hessian, strengths)
            self._model = _Model(means, curvature, self.state.damping > 0, columns, descent.step)
            step = self.estimate().step
            if descent.settled and hessian.is_mild(strengths.l2, descent.support):
                return step
            del descent, self._model
        _, factor, _ = normal.trusted_factor(local, hessian, strengths.l2)
        if self.plan.head and not self.state.iteration:  # its rows had other dependences
            theta = self.problem.centring.centred(hessian.shortest(factor, self.iterate().theta))
            self.state.point = replace(self.state.point, theta=theta)
        self._model = _Model(
            means,
            curvature,
            self.state.damping > 0,
            replace(columns, condition=factor.condition),
            factor.step if local.penalty.smooth else as_active_set(factor, strengths).step,
        )
        self._first_size = (first := self.estimate()).size
        return first.step

    def estimate(self) -> Estimate:
        problem, point = self.problem, self.state.point
        step = self._solve(-point.gradient)
        gain = abs(np.vdot(problem.subgradient(point), step)) * point.weight
        size = float(np.sqrt(gain / self._model.weight))
        return Estimate(step, size, max(size, problem.unit) if self._model.damped else size)

    def learn(self, before: Point, length: float) -> None:
        """Damp the next step if this one overshot, as it does on rows that have no curvature."""
        state, mean = self.state, self._model.weight / before.weight
        if 0 < length < 0.1:
            state.damping = min(max(100 * state.damping, _LEAST_DAMPING * mean), mean)
        elif length == 1 or not length:
            state.damping *= 0.1 if length and state.damping > _LEAST_DAMPING * mean else 0.0

    def follow(self, before: Point, length: float) -> Point:
        """Go on with the same Hessian, while that will end sooner than with a new one."""
        if not (self.problem.objective.penalty.smooth and self.settings.tol) or self._model.damped:
            return before
        state, last, far = self.state, self._first_size, _FAR * self.problem.unit
        pairs = deque[tuple[Floats, Floats]](maxlen=_MOST_CHORD_STEPS)
        while length == 1 and self.tolerance < (left := self.estimate()).size < last / 2:
            rate = left.size / last * (1 if pairs else 2)  # chord steps shrink half as fast
            rest = max(2 * rate, _LEAST_REST)
            is_hard = state.precise or self._needs_precision(replace(left, size=0.0))
            if left.size * rest <= self.tolerance and not is_hard:
                self._rest = rest  # the last step is taken without a pass
                break
            slow = math.log(self.tolerance / left.size) < _MOST_CHORD_STEPS * math.log(rate)
            if (slow and left.size < far) or self._needs_precision(left):
                break
            pairs.append((state.point.theta - before.theta, state.point.gradient - before.gradient))
            step = two_loops(-state.point.gradient, pairs, self._solve)
            before, last = state.point, left.size
            state.point, length = self._search(step)
        return before

    def _distance(self, left: Estimate) -> float:
        return self._rest * super()._distance(left)

    def _hessian(self) -> tuple[Objective, Equations, float]:
        """Return least squares with the Hessian here, its equations, and the factor they lack."""
        objective, plain, self._plain = self.problem.objective, self._plain, None
        if plain and not self.state.iteration:
            curvature = objective.family.expected_curvature(self.problem.null_intercept[0])
            return replace(objective, family=Gaussian()), plain, curvature
        del plain
        # Where there may be several optima, the steps are Fisher scoring's, as in R.
        observed = objective.family.is_convex
        local = objective.near(self.iterate().theta, self.state.damping, observed)
        return local, normal.gather(local), 1.0

    def _solve(self, downhill: Floats) -> Floats:
        """Return the latest Hessian's step for minus a mean gradient."""
        point, means, p = self.state.point, self._model.means, len(self.problem.spread)
        centring = self.problem.centring_on(means.shift[:p], means.remainder[:p])
        coef_step = partial(self._model.step, point.theta[:, :-1])
        return centring.solve(
            point.weight / self._model.curvature * downhill, coef_step, means.weight
        )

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
