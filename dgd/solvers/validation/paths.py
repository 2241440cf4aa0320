"""The fits of one training set for a sequence of penalties, judged together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dgd.rows import Floats
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import Equations, as_active_set
from dgd.solvers.direct.factors import FAIR_CONDITION, MILD_CONDITION
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty, Strengths
from dgd.stats.moments import Triangle

_ENOUGH = 1e-9  # a tolerance for errors that only choose a penalty
_BRISK_CONDITION = 1e4  # beyond which small moves do not show that the optimum is near


def path(objective: Objective, equations: Equations, penalties: Sequence[Penalty]) -> Floats | None:
    """Return the coefficients for each penalty and target, or None if that takes a triangle."""
    coefs = np.zeros((len(penalties), *equations.cross.shape))
    if not (left := _by_coordinates(equations, penalties, coefs)):
        return coefs
    weakest = min(penalties[at].l2 for at in left)  # it leaves the worst condition, so is judged
    left.sort(key=lambda at: penalties[at].l2 > weakest)
    found, factored = None, None
    for at in left:
        penalty, strengths = penalties[at], equations.strengths(penalties[at])
        if found is None and not isinstance(equations.moments, Triangle):
            if not (
                found := normal.from_moments(objective, equations, strengths.l2, FAIR_CONDITION)
            ):
                return None
        elif found is None or factored != (penalty.l2, penalty.smooth):
            found = (equations.fit if penalty.smooth else equations.factorise)(strengths.l2)
        factored, (factor, coef) = (penalty.l2, penalty.smooth), found
        if penalty.smooth:  # held-out rows may tell apart what the training rows cannot
            coefs[at] = factor.shortest(coef)
        else:
            active_set, start = as_active_set(factor, strengths), coefs[max(at - 1, 0)]
            coefs[at] = equations.by_active_set(active_set, strengths.l2, start)
    return coefs


def _by_coordinates(equations: Equations, penalties: Sequence[Penalty], coefs: Floats) -> list[int]:
    """Fill in `coefs` by coordinate descent, and return the places where that will not do."""
    left, found = set(range(len(penalties))), dict[int, Strengths]()
    if all(penalty.smooth for penalty in penalties):
        return sorted(left)
    lasso = equations.lasso()
    for at, penalty in enumerate(penalties):
        if not penalty.smooth:
            strengths, coefs[at] = equations.strengths(penalty), _next_on_path(coefs, penalties, at)
            if not equations.descend(lasso, strengths, coefs[at], _ENOUGH):
                break  # nor will weaker penalties settle, after as long a time
            found[at] = strengths
    if not (places := list(found)):
        return sorted(left)
    stacked = replace(found[places[0]], l1=np.array([[each.l1] for each in found.values()]))
    supports = equations.support(lasso, stacked, coefs[places], _ENOUGH)
    precise = isinstance(equations.moments, Triangle)
    conditions = _conditions(equations, list(found.values()), supports)
    for (at, strengths), condition in zip(found.items(), conditions, strict=True):
        if precise or condition > _BRISK_CONDITION:
            settled = equations.descend(lasso, strengths, coefs[at])
            if condition > MILD_CONDITION:  # fewer columns are on the brink now, as wide data needs
                support = equations.support(lasso, strengths, coefs[at])
                condition = equations.condition(strengths.l2, support)
            if not settled or condition > (MILD_CONDITION if precise else FAIR_CONDITION):
                break
        left.remove(at)
    return sorted(left)


def _conditions(
    equations: Equations, strengths: Sequence[Strengths], supports: NDArray[np.bool_]
) -> Iterator[float]:
    """Yield a bound on the condition of each support. Mostly their union gives all."""
    weakest = min(strengths, key=lambda each: each.l2.sum()).l2
    condition = equations.condition(weakest, np.logical_or.reduce(supports))
    if condition <= MILD_CONDITION or len(supports) == 1:
        yield from [condition] * len(supports)
        return
    for half in slice(len(supports) // 2), slice(len(supports) // 2, None):
        yield from _conditions(equations, strengths[half], supports[half])


def _next_on_path(coefs: Floats, penalties: Sequence[Penalty], at: int) -> Floats:
    """Extrapolate a start: a lasso's path is linear until a coefficient reaches or leaves zero."""
    last = coefs[max(at - 1, 0)]
    a, b, c = penalties[max(at - 2, 0)].l1, penalties[max(at - 1, 0)].l1, penalties[at].l1
    if not a > b > c:
        return last
    guess = last + min((b - c) / (a - b), 2.0) * (last - coefs[at - 2])
    return guess * (guess * last > 0)
