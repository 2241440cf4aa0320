"""From the user's settings to a solver."""

from dataclasses import replace

from dgd.core.losses.squared import Squared
from dgd.core.objective import Objective
from dgd.solvers import conjugate, newton, normal, quasi_newton, textbook
from dgd.solvers.monitor import Monitor
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution


def solve(objective: Objective, settings: Settings, monitor: Monitor) -> Solution:
    squared = isinstance(objective.loss, Squared)
    if squared and settings.solver in ("auto", "normal"):
        try:
            if settings.solver == "normal" or not normal.slower_than_descent(objective):
                monitor.begin("normal", direct=True)
                return normal.recorded(normal.solve(objective), monitor)
        except normal.DoesNotFit:
            if settings.solver == "normal":
                raise
    if settings.solver == "auto":
        settings = replace(settings, solver=_best_descent(objective))
    monitor.begin(settings.solver, direct=False)
    objective.data.expect_many_passes()
    if settings.rate is not None:
        return textbook.solve(objective, settings, monitor)
    if settings.solver == "newton":
        return newton.solve(objective, settings, monitor)
    if squared and objective.penalty.smooth:
        return conjugate.solve(objective, settings, monitor)
    return quasi_newton.solve(objective, settings, monitor)


def _best_descent(objective: Objective) -> str:
    if isinstance(objective.loss, Squared):
        return "gd" if objective.penalty.smooth else "lbfgs"
    return "newton" if newton.worthwhile(objective) else "lbfgs"
