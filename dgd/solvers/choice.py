"""From the user's settings to a solver."""

from dataclasses import replace

from dgd.core.objective import Objective
from dgd.solvers import conjugate, normal, textbook
from dgd.solvers.monitor import Monitor
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution


def solve(objective: Objective, settings: Settings, monitor: Monitor) -> Solution:
    if settings.solver in ("auto", "normal"):
        try:
            monitor.begin("normal", direct=True)
            return normal.solve(objective, monitor)
        except normal.DoesNotFit:
            if settings.solver == "normal":
                raise
        settings = replace(settings, solver="gd")
    monitor.begin(settings.solver, direct=False)
    objective.data.expect_many_passes()
    descend = conjugate.solve if settings.rate is None else textbook.solve
    return descend(objective, settings, monitor)
