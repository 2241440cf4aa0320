"""From the user's settings to a solver."""

from dataclasses import replace

from dgd.errors import DoesNotFit
from dgd.families.gaussian import Squared
from dgd.rows.tile import fits_one_tile
from dgd.solvers.descent import conjugate, newton, quasi_newton, textbook
from dgd.solvers.direct import normal
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution


def solve(objective: Objective, settings: Settings, monitor: Monitor) -> Solution:
    squared = isinstance(objective.loss, Squared)
    if squared and settings.solver in ("auto", "normal"):
        try:
            if settings.solver == "normal" or not normal.slower_than_descent(objective):
                monitor.begin("normal", direct=True)
                return normal.recorded(normal.solve(objective), monitor)
        except DoesNotFit:
            if settings.solver == "normal":
                raise
    if settings.solver == "auto":
        settings = replace(settings, solver=_best_descent(objective))
    monitor.begin(settings.solver, direct=False)
    objective.data.keep_rows(fits_one_tile(objective.data.n_rows, objective.schema))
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
