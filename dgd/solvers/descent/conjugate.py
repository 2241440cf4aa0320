"""Descent on the squared loss with nothing to tune.

Each iteration takes a proposed direction, makes it conjugate to the earlier ones, measures the
curvature along it in one pass, and steps exactly to the lowest point. With the whitened gradient
as the proposal, this is the preconditioned conjugate gradient method.
"""

import copy
from dataclasses import dataclass, field, replace

import numpy as np

from dgd.rows import Floats
from dgd.solvers.descent.quadratic import Quadratic, distance
from dgd.solvers.descent.svrg import epoch_step
from dgd.solvers.monitor import Descent, Monitor, Steps
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.solvers.settings import Iterate
from dgd.stats.columns import ColumnStatistics
from dgd.stats.moments import reciprocal
from dgd.storage.records import record

_MOST_DIRECTIONS = 200
# Where each of the first iterations leaves only this share, columns hardly correlate.
_TRIAL, _BRISK = 8, 0.6
# For standardised columns, a slope or curvature below these is rounding error. Following it would
# carry the coefficients far along a direction that the data does not determine.
_GRADIENT_NOISE, _FLAT = 1e-14, 1e-20


@record("ConjugateState", "coef gradient loss iteration directions products statistics")
@dataclass
class ConjugateState:
    """Arrays have one row per target. Directions are scaled to a curvature of 1."""

    coef: Floats
    gradient: Floats
    loss: Floats
    iteration: int = 0
    directions: list[Floats] = field(default_factory=list)
    products: list[Floats] = field(default_factory=list)  # H·direction
    statistics: ColumnStatistics | None = None  # with the correlations, if they were deferred


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    statistics = objective.statistics(0 if plan.defers_correlations else plan.sample_size)
    quadratic = Quadratic(objective, statistics)
    descent = ConjugateDescent(quadratic, plan)
    converged = monitor.descend(descent, plan.settings)
    return Solution(plan.settings.solver, descent.iterate().theta, quadratic.n_rows, converged)


def solve_linear(quadratic: Quadratic, plan: Plan, right_sides: Floats) -> Floats:
    """Return (XᵀX)⁻¹·b for each row b, or NaN where there is no solution."""
    system = copy.copy(quadratic)
    system.first_gradient = -right_sides / quadratic.weight
    system.first_size = quadratic.size(system.first_gradient)
    system.first_loss = system.first_size**2
    descent = ConjugateDescent(system, replace(plan, defers_correlations=False))
    for _ in range(plan.settings.max_iter):
        before = descent.state.coef.copy()
        if descent.step(1).distance <= 1 or np.array_equal(before, descent.state.coef):
            break
    solved = quadratic.size(descent.state.gradient) <= 1e-6 * system.first_size
    solved &= (system.first_size > 0) | ~right_sides.any(axis=1)
    return np.where(solved[:, None], descent.state.coef, np.nan)


class ConjugateDescent(Descent):
    """Conjugate directions, from the preconditioned gradient or from an epoch of SVRG."""

    state: ConjugateState

    def __init__(self, quadratic: Quadratic, plan: Plan) -> None:
        self._quadratic, self._plan, self._deferring = quadratic, plan, plan.defers_correlations
        gradient, loss = quadratic.first_gradient.copy(), quadratic.first_loss.copy()
        coef = np.zeros_like(gradient)
        if start := plan.settings.start:
            coef = np.where(quadratic.preconditioner.scale > 0, start.theta[:, :-1], 0.0)
            gradient += quadratic.times(coef)
            loss += 0.5 * _dot(coef, gradient + quadratic.first_gradient)
        self.state = ConjugateState(coef, gradient, loss)
        room = quadratic.objective.shape.room_for_pairs(coef.nbytes)
        self._most_directions = max(1, min(room, _MOST_DIRECTIONS))

    def step(self, most: int) -> Steps:
        if self._deferring and (self.state.statistics or self._is_slow()):
            self._take_in_correlations()
        quadratic, state = self._quadratic, self.state
        if self._plan.settings.stochastic:
            direction = epoch_step(quadratic, self._plan, state.gradient, state.iteration)
        else:
            direction = -quadratic.preconditioner.inverse(state.gradient)
        for earlier, product in zip(state.directions, state.products, strict=True):
            direction -= _dot(direction, product)[:, None] * earlier
        product = quadratic.times(direction)
        unit = self._to_unit_curvature(direction, product)[:, None]
        direction, product = unit * direction, unit * product

        length = -_dot(state.gradient, direction)
        state.coef += length[:, None] * direction
        state.gradient += length[:, None] * product
        state.loss = np.maximum(state.loss - 0.5 * length**2, 0.0)
        state.iteration += 1
        self._remember(direction, product)

        size = quadratic.size(state.gradient)
        left = distance(
            self._plan.settings, size, state.loss, quadratic.first_size, quadratic.first_loss
        )
        norm = np.linalg.norm(state.gradient)
        return Steps(np.array([state.loss.sum()]), np.array([norm]), float(left))

    def iterate(self) -> Iterate:
        means, fit_intercept = self._quadratic.means, self._quadratic.objective.fit_intercept
        return Iterate(means.with_intercept(self.state.coef, fit_intercept))

    def _is_slow(self) -> bool:
        quadratic, state = self._quadratic, self.state
        brisk = quadratic.first_size * max(_BRISK**state.iteration, _GRADIENT_NOISE)
        return state.iteration >= _TRIAL and bool((quadratic.size(state.gradient) > brisk).any())

    def _take_in_correlations(self) -> None:
        objective, state = self._quadratic.objective, self.state
        state.statistics = state.statistics or objective.statistics(self._plan.sample_size)
        self._quadratic, self._deferring = Quadratic(objective, state.statistics), False

    def _to_unit_curvature(self, direction: Floats, product: Floats) -> Floats:
        """Return the factor per target; zero where there is only rounding error to follow."""
        quadratic, scale = self._quadratic, self._quadratic.preconditioner.scale
        curvature = _dot(direction, product)
        standardised = np.divide(direction, scale, out=np.zeros_like(direction), where=scale > 0)
        length = np.linalg.norm(standardised, axis=1)
        noise = _GRADIENT_NOISE * np.sqrt(2 * quadratic.first_loss)
        usable = curvature > _FLAT * length**2
        usable &= np.abs(_dot(self.state.gradient, direction)) > noise * length
        return np.sqrt(reciprocal(np.where(usable, curvature, 0.0)))

    def _remember(self, direction: Floats, product: Floats) -> None:
        state = self.state
        state.directions.append(direction)
        state.products.append(product)
        # Once the directions span the space, what is left is rounding error: start afresh.
        spent = len(state.directions) >= direction.shape[1] or not direction.any()
        kept = 0 if spent else self._most_directions
        del state.directions[: -kept or None], state.products[: -kept or None]


def _dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("kj,kj->k", a, b)
