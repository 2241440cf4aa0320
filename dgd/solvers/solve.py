"""Plan a fit, and run the solver that the plan names."""

from dgd.errors import DoesNotFit
from dgd.solvers.descent import conjugate, newton, quasi_newton, softmax, textbook
from dgd.solvers.direct import normal, wide
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Method, plan
from dgd.solvers.robust import huber, quantile
from dgd.solvers.settings import Settings, Solver

_SOLVERS = {
    Method.NORMAL: normal.solve,
    Method.WIDE: wide.solve,
    Method.CONJUGATE: conjugate.solve,
    Method.NEWTON: newton.solve,
    Method.QUASI_NEWTON: quasi_newton.solve,
    Method.SOFTMAX: softmax.solve,
    Method.TEXTBOOK: textbook.solve,
    Method.QUANTILE: quantile.solve,
    Method.HUBER: huber.solve,
}
_BY_GRADIENTS = Method.CONJUGATE, Method.NEWTON, Method.QUASI_NEWTON, Method.TEXTBOOK


def solve(
    objective: Objective, settings: Settings, monitor: Monitor, direct: bool = True
) -> Solution:
    """Minimise `objective`. Without `direct`, "auto" picks a descent."""
    chosen = plan(objective.shape, objective.family, objective.penalty, settings, direct)
    monitor.begin(chosen.settings.solver, direct=chosen.settings.solver is Solver.NORMAL)
    if chosen.method in _BY_GRADIENTS and not (chosen.resident or chosen.settings.stochastic):
        objective.data.defer_scaling()
    if chosen.keeps_rows:
        objective.data.keep_rows(chosen.resident)
    try:
        return _SOLVERS[chosen.method](objective, chosen, monitor)
    except DoesNotFit:  # only the rows can tell that they need QR, which takes more memory
        if settings.solver is not Solver.AUTO or chosen.method is not Method.NORMAL:
            raise
    return solve(objective, settings, monitor, direct=False)
