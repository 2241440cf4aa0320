"""Descent on the squared loss with nothing to tune.

Each iteration takes a proposed direction, makes it conjugate to the earlier ones, measures the
curvature along it in one pass, and steps exactly to the lowest point. With the whitened gradient
as the proposal, this is the preconditioned conjugate gradient method.

The gradient is updated, never measured. On hard columns that loses digits, so the descent starts
further rounds from a precise gradient, until one of them changes nothing.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from dgd.rows import Floats
from dgd.solvers.descent.quadratic import (
    HIDDEN,
    SLACK,
    Quadratic,
    allowance,
    distance,
    needs_precision,
    norms,
)
from dgd.solvers.descent.survey import column_statistics, survey
from dgd.solvers.descent.svrg import epoch_step, takes_epoch
from dgd.solvers.direct.factors import ROUNDING
from dgd.solvers.monitor import Descent, Monitor, Steps
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.solvers.settings import Iterate
from dgd.stats.means import EPSILON
from dgd.stats.moments import reciprocal
from dgd.storage.records import record

# Where each of the first iterations leaves only this share, columns hardly correlate.
_TRIAL, _BRISK = 8, 0.6
_SWIFT = 0.15  # at which they take less time than a shortcut
# For standardised columns, a slope below this share of the margins is rounding error. Following it
# would carry the coefficients far along a direction that the data does not determine.
_GRADIENT_NOISE = 1e-14


@record(
    "ConjugateState",
    "quadratic first_size deferring coef gradient loss moved iteration round flattest "
    "cut_short directions products",
)
@dataclass
class ConjugateState:
    """Arrays have one row per target. Directions are scaled to a curvature of 1."""

    quadratic: Quadratic
    first_size: Floats  # of the whitened gradient at zero coefficients
    deferring: bool  # it is still without the correlations
    coef: Floats
    gradient: Floats
    loss: Floats
    moved: Floats  # the root mean square of what this round has done to the margins
    iteration: int = 0
    round: int = 0
    flattest: float = 1.0  # the least curvature that it has met, for standardised columns
    cut_short: bool = False  # it has taken the shortcut
    directions: list[Floats] = field(default_factory=list)
    products: list[Floats] = field(default_factory=list)  # H·direction


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    descent = ConjugateDescent.on_rows(objective, plan)
    converged = monitor.descend(descent, plan.settings)
    n_rows = descent.state.quadratic.n_rows
    return Solution(plan.settings.solver, descent.iterate().theta, n_rows, converged)


def solve_linear(
    objective: Objective, quadratic: Quadratic, plan: Plan, right_sides: Floats
) -> Floats:
    """Return (XᵀX)⁻¹·b for each row b, or NaN where there is no solution."""
    gradient = -right_sides / quadratic.weight
    size = quadratic.size(gradient)
    system = replace(quadratic, first_loss=size**2)
    descent = ConjugateDescent(objective, plan, system, gradient, refines=False)
    descent.finish()
    solved = (
        quadratic.size(descent.state.gradient)
        <= max(1e-6, 10 * _GRADIENT_NOISE * quadratic.condition**0.5) * size
    )
    solved &= (size > 0) | ~right_sides.any(axis=1)
    return np.where(solved[:, None], descent.state.coef, np.nan)


class ConjugateDescent(Descent):
    """Conjugate directions, from the preconditioned gradient or from an epoch of SVRG."""

    state: ConjugateState

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        quadratic: Quadratic,
        gradient: Floats,
        refines: bool = True,
    ) -> None:
        """Start from the `gradient` at zero. It `refines` only if that comes from the rows' y."""
        self._objective, self._plan, self._settings = objective, plan, plan.settings
        self._refines = refines
        first_size = quadratic.size(gradient)
        coef, loss = np.zeros_like(gradient), quadratic.first_loss.copy()
        if start := plan.settings.start:
            coef = np.where(quadratic.preconditioner.scale > 0, start.theta[:, :-1], 0.0)
            product = quadratic.times(objective, coef)
            loss += _dot(coef, gradient + 0.5 * product)
            gradient += product
        moved = np.sqrt(2 * np.maximum(loss, quadratic.first_loss))
        deferring = refines and plan.defers_correlations
        self.state = ConjugateState(quadratic, first_size, deferring, coef, gradient, loss, moved)
        schema = objective.schema.changed(n_targets=len(coef))
        self._most_directions = replace(objective.shape, schema=schema).n_pairs

    @classmethod
    def on_rows(cls, objective: Objective, plan: Plan) -> "ConjugateDescent":
        statistics = column_statistics(objective, plan, plan.defers_correlations)
        quadratic = survey(objective, statistics)
        return cls(
            objective, plan, quadratic, quadratic.first_gradient(objective, statistics.diagonal)
        )

    def finish(self) -> None:
        """Iterate to the end without a monitor, for a solve on the way to another."""
        for _ in range(self._settings.max_iter):
            if (steps := self.step(1)).distance <= 1 or steps.stalled:
                break

    def step(self, most: int) -> Steps:
        objective, state = self._objective, self.state
        if state.deferring and self._is_slow():
            self._take_in_correlations()
        if stochastic := takes_epoch(self._settings, state.iteration):
            epoch = state.quadratic, self._plan, state.gradient, state.iteration
            direction = epoch_step(objective, *epoch)
        elif (shortcut := self._settings.shortcut) and self._wants_shortcut():
            varies = state.quadratic.preconditioner.scale > 0
            direction, state.cut_short = varies * shortcut().theta[:, :-1] - state.coef, True
        else:
            direction = state.quadratic.preconditioner.inverse(-state.gradient)
        fresh = not (state.directions or stochastic)
        self._make_conjugate(direction)
        product = state.quadratic.times(replace(objective, precise=state.round > 0), direction)
        unit = self._to_unit_curvature(direction, product)[:, None]
        direction *= unit
        product *= unit

        length = -_dot(state.gradient, direction)
        state.coef += length[:, None] * direction
        state.gradient += length[:, None] * product
        state.loss = np.maximum(state.loss - 0.5 * length**2, 0.0)
        state.moved = np.hypot(state.moved, length) if state.round else state.moved
        state.iteration += 1
        self._remember(direction, product)
        left = self._distance(stalled := fresh and not unit.any())
        if (left <= 1 or stalled) and self._needs_another_round():
            left, stalled = self._begin_round(), False
        norm = np.linalg.norm(state.gradient)
        return Steps(np.array([state.loss.sum()]), np.array([norm]), left, stalled)

    def iterate(self) -> Iterate:
        return Iterate(self.state.quadratic.with_intercept(self._objective, self.state.coef))

    @property
    def _allowed(self) -> Floats:
        quadratic, loss = self.state.quadratic, self.state.loss
        return allowance(self._settings, loss, self.state.first_size, quadratic.first_loss)

    @property
    def _weakest(self) -> float:
        """The least curvature in whitened coordinates: the survey's, or else a cautious guess."""
        guess = self.state.flattest if self._settings.stochastic else HIDDEN
        return self.state.quadratic.weakest or min(guess, self.state.flattest)

    def _distance(self, stalled: bool) -> float:
        """Return the gradient, or the error that it may hide, in units of what is allowed."""
        state, quadratic, allowed = self.state, self.state.quadratic, self._allowed
        size = quadratic.size(state.gradient)
        if stalled:  # no slope is left but rounding error, which whitening may have magnified
            return float(distance(size, np.maximum(allowed, 1e-7 * state.moved)))
        if (left := float(distance(size, allowed))) > 1:
            return left
        if not self._settings.stochastic:
            allowed = np.maximum(allowed, self._settings.tol * np.sqrt(2 * quadratic.first_loss))
        return float(distance(quadratic.error(state.gradient, self._weakest), SLACK * allowed))

    def _needs_another_round(self) -> bool:
        state, quadratic = self.state, self.state.quadratic
        condition = max(quadratic.condition, 1 / (quadratic.weakest or 1), 1 / state.flattest)
        if not (self._refines and needs_precision(condition, self._settings)):
            return False
        rounding = 4 * EPSILON * norms(self._standardised(state.coef))
        return not state.round or bool((state.moved > SLACK * self._allowed + rounding).any())

    def _begin_round(self) -> float:
        state = self.state
        state.loss, state.gradient = state.quadratic.measure(self._objective, state.coef)
        state.moved = state.quadratic.size(state.gradient) / SLACK
        state.round, state.directions, state.products = state.round + 1, [], []
        return math.e  # at least one more iteration

    def _is_slow(self) -> bool:
        state, quadratic = self.state, self.state.quadratic
        brisk = state.first_size * max(_BRISK**state.iteration, _GRADIENT_NOISE)
        slow = state.iteration >= _TRIAL and (quadratic.size(state.gradient) > brisk).any()
        return bool(slow) or state.flattest < 1e-6

    def _wants_shortcut(self) -> bool:
        state = self.state
        size, swift = state.quadratic.size(state.gradient), _SWIFT**state.iteration
        slow = state.iteration >= _TRIAL or (size > swift * state.first_size).any()
        return bool(slow and state.iteration > 1 and not state.cut_short)

    def _take_in_correlations(self) -> None:
        objective, state = self._objective, self.state
        statistics = column_statistics(objective, self._plan)
        state.quadratic = quadratic = survey(objective, statistics)
        state.first_size = quadratic.size(quadratic.first_gradient(objective, statistics.diagonal))
        state.deferring = False

    def _standardised(self, coef: Floats) -> Floats:
        scale = self.state.quadratic.preconditioner.scale
        return np.divide(coef, scale, out=np.zeros_like(coef), where=scale > 0)

    def _to_unit_curvature(self, direction: Floats, product: Floats) -> Floats:
        """Return the factor per target; zero where there is only rounding error to follow."""
        state, curvature = self.state, _dot(direction, product)
        length = norms(self._standardised(direction))
        offset = np.minimum(norms(direction * state.quadratic.x_mean), 1e8 * length)
        usable = curvature > (ROUNDING / 8 * np.hypot(length, offset)) ** 2
        usable &= np.abs(_dot(state.gradient, direction)) > _GRADIENT_NOISE * state.moved * length
        state.flattest = float(
            (curvature[usable] / length[usable] ** 2).min(initial=state.flattest)
        )
        return np.sqrt(reciprocal(np.where(usable, curvature, 0.0)))

    def _make_conjugate(self, direction: Floats) -> None:
        """Take the earlier directions out of this one, and drop any that leave no room for it."""
        state, dropped = self.state, slice(1 - self._most_directions or None)
        for earlier, product in zip(state.directions, state.products, strict=True):
            direction -= _dot(direction, product)[:, None] * earlier
        del state.directions[dropped], state.products[dropped]

    def _remember(self, direction: Floats, product: Floats) -> None:
        state = self.state
        state.directions.append(direction)
        state.products.append(product)
        # Once the directions span the space, what is left is rounding error: start afresh.
        if len(state.directions) >= direction.shape[1] or not direction.any():
            state.directions, state.products = [], []


def _dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("kj,kj->k", a, b)
