"""Descent at the user's learning rate: θ ← θ − rate·(Xᵀ(Xθ − y)/m + l2·θ), and nothing else."""

import math
from dataclasses import dataclass

import numpy as np

from dgd.rows.grid import Grid
from dgd.rows.reduction import require_rows
from dgd.rows.tile import Floats, Tile
from dgd.solvers.descent import quadratic as stopping
from dgd.solvers.descent import textbook_kernels as textbook
from dgd.solvers.descent.batches import epoch_order, epoch_seed, large_batches
from dgd.solvers.descent.divergence import divergence
from dgd.solvers.descent.quadratic import Quadratic
from dgd.solvers.descent.separation import require_optimum
from dgd.solvers.descent.textbook_kernels import BY_ROW, FULL_BATCH, Rule, Walk
from dgd.solvers.monitor import Monitor, Steps
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution
from dgd.stats.gradient import Gradient
from dgd.storage.records import record

_VALUES_PER_CALL = 2**26  # of X, in one compiled call: short enough for Ctrl-C and progress
_RECORDS_PER_CALL = 2**18


@record("TextbookState", "theta latest iteration n_updates lowest_loss first_loss")
@dataclass
class TextbookState:
    theta: Floats
    latest: Gradient | None = None  # at θ
    iteration: int = 0
    n_updates: int = 0
    lowest_loss: float = math.inf
    first_loss: float = 0.0  # at the start or at θ = 0, whichever is higher


def solve(objective: Objective, settings: Settings, monitor: Monitor) -> Solution:
    descent = TextbookDescent(objective, settings)
    converged = monitor.descend(descent, settings)
    assert descent.state.latest is not None
    if descent.gauge:
        require_optimum(objective, descent.state.theta, descent.gauge.spread)
    return Solution(settings.solver, descent.state.theta, descent.state.latest.count, converged)


class TextbookDescent:
    def __init__(self, objective: Objective, settings: Settings) -> None:
        assert settings.rate is not None
        self._objective, self._settings, self._rate = objective, settings, settings.rate
        self.gauge = Quadratic(objective) if settings.tol else None  # only to measure `tol` by
        self._ridge = self._find_ridge()
        self._batches: Grid | None = None
        layout = objective.data.layout
        # A `batch_size` counts the rows that a view keeps, which row numbers do not.
        if settings.solver == "minibatch" and (layout.unfiltered or not settings.batch_size):
            self._batches = large_batches(layout, settings.batch_size)
        size = {"gd": FULL_BATCH, "sgd": BY_ROW}.get(settings.solver, settings.batch_size or 1)
        l2 = self._ridge if objective.penalty.standardize else self._ridge[:1]
        self._rule = Rule(size, objective.fit_intercept, epoch_seed(settings, 0), l2)
        zero = np.zeros((objective.n_targets, objective.n_features + 1))
        self.state = TextbookState(zero if settings.start is None else settings.start.copy())

    def step(self, most: int) -> Steps:
        state = self.state
        tile = self._objective.data.resident() if self._batches is None else None
        needs_start = tile or not self._settings.stochastic or self._settings.start is not None
        if state.latest is None and needs_start:
            state.lowest_loss = float(self._measure()[0].sum())
            state.first_loss = max(state.first_loss, state.lowest_loss)
        with np.errstate(over="ignore", invalid="ignore"):  # `check` reports it
            return self._many_iterations(tile, most) if tile else self._one_iteration()

    def check(self, steps: Steps, last: bool) -> None:
        state = self.state
        if callable(self._rate):  # a schedule may start too high and recover
            ceiling: Floats | float = math.inf
        elif self._settings.stochastic:
            ceiling = 1e6 * state.first_loss
        else:  # below the limit, every full-batch step lowers the loss
            lowest = np.minimum(np.fmin.accumulate(steps.loss), state.lowest_loss)
            ceiling, state.lowest_loss = lowest * 1.000001 + 1e-12 * state.first_loss, lowest[-1]
        sound = np.isfinite(steps.loss) & (steps.loss <= ceiling)
        if not sound.all() or (last and steps.loss[-1] > 10 * state.first_loss):
            raise divergence(self._objective, self._settings, self._ridge.max(initial=0.0))

    def _find_ridge(self) -> Floats:
        """The penalty on each coefficient, against the mean loss. Empty if there is none."""
        objective, layout = self._objective, self._objective.data.layout
        penalty = objective.penalty
        if not penalty:
            return np.empty(0)
        rows_are_weight = layout.unfiltered and not objective.schema.weighted
        if penalty.standardize or not (penalty.on_mean or rows_are_weight):
            return (self.gauge or Quadratic(objective, objective.survey(False))).ridge
        weight = max(layout.n_rows, 1)
        return penalty.strengths(weight, np.ones(objective.n_features)).l2 / weight

    def _one_iteration(self) -> Steps:
        state, objective = self.state, self._objective
        if not self._settings.stochastic:
            assert state.latest is not None
            self._update(state.latest)
        elif self._batches is not None:
            for index in epoch_order(self._settings, state.iteration, len(self._batches)):
                self._update(objective.gradient(state.theta, self._batches[index]))
        else:
            order = epoch_order(self._settings, state.iteration, len(objective.data.layout.blocks))
            walk = Walk.begin(state.theta, state.n_updates)
            walk = objective.epoch(walk, self._rule, self._rate, order)
            state.theta, state.n_updates = walk.theta, walk.n_updates
        state.iteration += 1
        loss, slope = self._measure()
        return self._report(loss[None], slope[None])

    def _update(self, batch: Gradient) -> None:
        if batch.count:
            (rate,) = textbook.rates(self._rate, self.state.n_updates, 1)
            for theta, slope in zip(self.state.theta, batch.slope.copy(), strict=True):
                textbook.update(theta, slope, batch.weight, rate, self._rule)
            self.state.n_updates += 1

    def _measure(self) -> tuple[Floats, Floats]:
        state = self.state
        total = self._objective.gradient(state.theta, with_loss_at_zero=state.latest is None)
        require_rows(total.count)
        state.latest = total
        state.first_loss = max(state.first_loss, total.loss_at_zero / total.weight)
        return self._penalised(total.loss / total.weight, total.slope / total.weight, state.theta)

    def _penalised(self, loss: Floats, slope: Floats, theta: Floats) -> tuple[Floats, Floats]:
        if len(self._ridge):
            loss += 0.5 * theta[..., :-1] ** 2 @ self._ridge
            slope[..., :-1] += self._ridge * theta[..., :-1]
        return loss, slope

    def _many_iterations(self, tile: Tile, most: int) -> Steps:
        state, objective = self.state, self._objective
        assert state.latest is not None
        updates = self._rule.updates(len(tile))
        count = min(
            most,
            _VALUES_PER_CALL // (len(tile) * state.theta.size) + 1,
            _RECORDS_PER_CALL // max(updates, state.theta.size) + 1,
            max(16, state.iteration) if self.gauge else most,  # do not run far past `tol`
        )
        rates = textbook.rates(self._rate, state.n_updates, count * updates).reshape(count, -1)
        thetas, slopes = np.empty((2, len(state.theta), count, state.theta.shape[1]))
        losses = np.empty((len(state.theta), count))
        for k, theta in enumerate(state.theta):
            rows = objective.loss, tile.X, tile.csr, tile.target(k), tile.weights, tile.rows
            records = thetas[k], slopes[k], losses[k]
            textbook.run_epochs(*rows, self._rule, rates, state.n_updates, theta, *records)
        weight = state.latest.weight
        losses, slopes = self._penalised(losses / weight, slopes / weight, thetas)
        steps = self._report(losses.T, slopes.transpose(1, 0, 2))
        made = len(steps.loss)
        state.theta = thetas[:, made - 1].copy()
        state.iteration += made
        state.n_updates += made * updates
        objective.data.count_passes(made * (1 + self._settings.stochastic))
        return steps

    def _report(self, losses: Floats, slopes: Floats) -> Steps:
        """Summarise iterations (the first axis), up to the first that is within `tol`."""
        if not self._objective.fit_intercept:
            slopes[..., -1] = 0.0
        norms = np.sqrt(np.einsum("ikj,ikj->i", slopes, slopes))
        if (gauge := self.gauge) is None:
            return Steps(losses.sum(axis=1), norms, math.inf)
        level = slopes[..., -1]
        sizes = np.hypot(gauge.size(slopes[..., :-1] - level[..., None] * gauge.x_mean), level)
        first_loss = gauge.first_loss + 1e-8 * gauge.y_mean**2  # a constant y has a size too
        first_size = np.maximum(gauge.first_size, 1e-4 * np.abs(gauge.y_mean))
        distances = stopping.distance(self._settings, sizes, losses, first_size, first_loss)
        made = int(np.argmax(distances <= 1)) + 1 if (distances <= 1).any() else len(distances)
        return Steps(losses[:made].sum(axis=1), norms[:made], float(distances[made - 1]))
