"""Newton's method: a pass for the Hessian and a pass for the gradient, each iteration.

With an L1 penalty the step is the lasso's solution on the quadratic model.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dgd.errors import DoesNotFit
from dgd.rows.tile import Floats
from dgd.solvers.descent.line_search import LineSearchDescent, Problem
from dgd.solvers.direct import normal
from dgd.solvers.direct.coordinate_descent import Lasso
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution

_CHEAP = 2e8  # operations in a Hessian that nobody will wait for


def worthwhile(objective: Objective) -> bool:
    """Whether exact Hessians cost less than the passes that they save."""
    try:
        normal.require_room(objective, extra_copies=not objective.penalty.smooth)
    except DoesNotFit:
        return False
    schema, n, p = objective.schema, objective.data.layout.n_rows, objective.n_features
    if schema.n_sparse:
        head = p - objective.n_levels * objective.penalty.smooth
        return n * schema.row_entries**2 + head**2 * p / 10 <= max(
            _CHEAP, 20 * n * schema.row_entries
        )
    return n * (p**2 + 2000) + p**3 <= _CHEAP or (not objective.penalty.smooth and p <= 500)


def solve(objective: Objective, settings: Settings, monitor: Monitor) -> Solution:
    normal.require_room(objective)
    problem = Problem.of(objective, objective.survey(correlations=False))
    return Newton(problem, settings, problem.start(settings.start)).run(monitor)


class Newton(LineSearchDescent):
    _hessian: Equations
    _coef_step: Callable[[Floats], Floats]  # from the gradient of the sum of the losses

    def propose(self) -> Floats:
        problem, point = self.problem, self.state.point
        objective, p = problem.objective, problem.objective.n_features
        local = objective.near(problem.uncentred(point.theta))
        self._hessian = hessian = Equations(normal.gather(local), p, objective.fit_intercept)
        if objective.penalty.smooth:
            ridge = problem.strengths(point.weight).l2
            _, factor, _ = normal.trusted_factor(local, hessian, ridge)
            self._coef_step = lambda gradient: factor.shortest(-factor.solve(gradient))
        else:
            self._coef_step = partial(self._lasso_step, hessian.lasso())
        return self.estimate()[0]

    def estimate(self) -> tuple[Floats, float]:
        problem, point, means = self.problem, self.state.point, self._hessian.moments.means
        p = problem.objective.n_features
        offset = (means.shift[:p] - problem.centre) + means.remainder[:p]
        gradient = point.weight * point.gradient
        level = gradient[:, -1]
        coef = self._coef_step(gradient[:, :-1] - level[:, None] * offset)
        intercept = (-level / means.weight - coef @ offset) * problem.objective.fit_intercept
        step = np.column_stack([coef, intercept])
        gain = abs(np.vdot(problem.steepest(point), step)) * point.weight
        return step, float(np.sqrt(gain / means.weight))

    def _lasso_step(self, lasso: Lasso, gradient: Floats) -> Floats:
        coef, strengths = (
            self.state.point.theta[:, :-1],
            self.problem.strengths(self.state.point.weight),
        )
        cross = self._hessian.times(coef) + strengths.l2 * coef - gradient
        norm = np.sqrt(self._hessian.moments.means.weight)
        return lasso.solve(cross[0], norm, strengths, coef[0])[0] - coef
