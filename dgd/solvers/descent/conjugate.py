"""Descent on the squared loss with nothing to tune.

Each iteration takes a proposed direction, makes it conjugate to the earlier ones, measures the
curvature along it in one pass, and steps exactly to the lowest point. With the whitened gradient
as the proposal, this is the preconditioned conjugate gradient method.
"""

from dataclasses import dataclass, field

import numpy as np

from dgd.rows.tile import Floats
from dgd.solvers.descent import quadratic as stopping
from dgd.solvers.descent.directions import proposer
from dgd.solvers.descent.quadratic import Quadratic, puts_off_correlations
from dgd.solvers.monitor import Monitor, Steps
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution
from dgd.stats.columns import ColumnStatistics
from dgd.storage.records import record

_MOST_DIRECTIONS = 200
# Where each of the first iterations leaves only this share, columns hardly correlate.
_TRIAL, _BRISK = 8, 0.6
# For standardised columns, a slope or curvature below these is rounding error. Following it would
# carry the coefficients far along a direction that the data does not determine.
_GRADIENT_NOISE, _FLAT = 1e-14, 1e-20


@record("ConjugateState", "coef gradient loss iteration directions products survey")
@dataclass
class ConjugateState:
    """Arrays have one row per target. Directions are scaled to a curvature of 1."""

    coef: Floats
    gradient: Floats
    loss: Floats
    iteration: int = 0
    directions: list[Floats] = field(default_factory=list)
    products: list[Floats] = field(default_factory=list)  # H·direction
    survey: ColumnStatistics | None = None  # with the correlations, if they were put off


def solve(objective: Objective, settings: Settings, monitor: Monitor) -> Solution:
    put_off = puts_off_correlations(objective, settings)
    quadratic = Quadratic(objective, objective.survey(correlations=not put_off))
    descent = ConjugateDescent(quadratic, settings, put_off)
    converged = monitor.descend(descent, settings)
    theta = quadratic.means.with_intercept(descent.state.coef, objective.fit_intercept)
    return Solution(settings.solver, theta, quadratic.n_rows, converged)


class ConjugateDescent:
    def __init__(self, quadratic: Quadratic, settings: Settings, put_off: bool = False) -> None:
        self._quadratic, self._settings, self._put_off = quadratic, settings, put_off
        self._propose = proposer(quadratic, settings)
        gradient, loss = quadratic.first_gradient.copy(), quadratic.first_loss.copy()
        coef = np.zeros_like(gradient)
        if settings.start is not None:
            coef = settings.start[:, :-1] * (quadratic.whitening.scale > 0)
            gradient += quadratic.times(coef)
            loss += 0.5 * _dot(coef, gradient + quadratic.first_gradient)
        self.state = ConjugateState(coef, gradient, loss)
        room = quadratic.objective.data.memory // 16 // (2 * coef.nbytes)
        self._most_directions = max(1, min(room, _MOST_DIRECTIONS))

    def step(self, most: int) -> Steps:
        if self._put_off and (self.state.survey or self._is_slow()):
            self._take_in_correlations()
        quadratic, state = self._quadratic, self.state
        direction = self._propose(state.gradient, state.iteration)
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
        distance = stopping.distance(
            self._settings, size, state.loss, quadratic.first_size, quadratic.first_loss
        )
        norm = np.linalg.norm(state.gradient)
        return Steps(np.array([state.loss.sum()]), np.array([norm]), float(distance))

    def check(self, steps: Steps, last: bool) -> None:
        """An exact line search cannot raise the loss."""

    def _is_slow(self) -> bool:
        quadratic, state = self._quadratic, self.state
        brisk = quadratic.first_size * max(_BRISK**state.iteration, _GRADIENT_NOISE)
        return state.iteration >= _TRIAL and bool((quadratic.size(state.gradient) > brisk).any())

    def _take_in_correlations(self) -> None:
        objective = self._quadratic.objective
        self.state.survey = self.state.survey or objective.survey()
        self._quadratic, self._put_off = Quadratic(objective, self.state.survey), False
        self._propose = proposer(self._quadratic, self._settings)

    def _to_unit_curvature(self, direction: Floats, product: Floats) -> Floats:
        """The factor per target; zero where there is nothing but rounding error to follow."""
        quadratic, scale = self._quadratic, self._quadratic.whitening.scale
        curvature = _dot(direction, product)
        standardised = np.divide(direction, scale, out=np.zeros_like(direction), where=scale > 0)
        length = np.linalg.norm(standardised, axis=1)
        noise = _GRADIENT_NOISE * np.sqrt(2 * quadratic.first_loss)
        usable = curvature > _FLAT * length**2
        usable &= np.abs(_dot(self.state.gradient, direction)) > noise * length
        return usable / np.sqrt(np.where(usable, curvature, 1.0))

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
