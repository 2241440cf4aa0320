"""Newton's method: a pass for the Hessian and a pass for the gradient, each iteration.

With an L1 penalty the step is the lasso's solution on the quadratic model.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dgd.rows import Floats
from dgd.solvers.descent.line_search import LineSearchDescent, Problem
from dgd.solvers.direct import normal
from dgd.solvers.direct.coordinate_descent import Lasso
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.stats.means import Means


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    problem = Problem.of(objective, objective.statistics())
    return Newton(problem, plan, problem.start(plan.settings.start)).run(monitor)


class Newton(LineSearchDescent):
    # The latest Hessian's means, and its step in the coefficients for minus a summed gradient.
    _model: tuple[Means, Callable[[Floats], Floats]] | None = None

    def propose(self) -> Floats:
        problem, point, self._model = self.problem, self.state.point, None  # which frees XᵀX
        local = problem.near(point.theta)
        hessian = normal.gather(local)
        if local.penalty.smooth:
            _, factor, _ = normal.trusted_factor(local, hessian, problem.strengths(point.weight).l2)
            self._model = hessian.moments.means, lambda b: factor.shortest(factor.solve(b))
        else:
            self._model = hessian.moments.means, partial(self._lasso_step, hessian, hessian.lasso())
        return self.estimate()[0]

    def estimate(self) -> tuple[Floats, float]:
        assert self._model is not None
        problem, point, (means, coef_step) = self.problem, self.state.point, self._model
        downhill = -point.weight * point.gradient
        step = problem.centring_on(means).solve(downhill, coef_step, means.weight)
        gain = abs(np.vdot(problem.subgradient(point), step)) * point.weight
        return step, float(np.sqrt(gain / means.weight))

    def _lasso_step(self, hessian: Equations, lasso: Lasso, downhill: Floats) -> Floats:
        point = self.state.point
        coef, strengths = point.theta[:, :-1], self.problem.strengths(point.weight)
        cross = hessian.times(coef) + strengths.l2 * coef + downhill
        norm = np.sqrt(hessian.moments.means.weight)
        return lasso.solve(cross[0], norm, strengths, coef[0])[0] - coef
