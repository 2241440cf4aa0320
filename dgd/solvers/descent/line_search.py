"""What Newton's method and L-BFGS share: each iteration searches along a proposed step.

θ is held for centred columns, so that a timestamp costs no digits.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dgd.errors import DataError
from dgd.families.gaussian import Squared
from dgd.rows.reduction import require_rows
from dgd.rows.tile import Floats
from dgd.solvers.descent.separation import can_recede, require_optimum
from dgd.solvers.monitor import Monitor, Steps
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Strengths
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution
from dgd.stats.columns import ColumnStatistics
from dgd.storage.records import record

_MOST_TRIALS = 60
_ROUNDING = 1e-13  # of a loss


@record("Point", "theta loss gradient weight count")
@dataclass(frozen=True)
class Point:
    theta: Floats
    loss: float  # the mean, with the penalty
    gradient: Floats  # of all but the L1 penalty
    weight: float
    count: int


@dataclass(frozen=True)
class Problem:
    objective: Objective
    centre: Floats
    spread: Floats
    featureless: Floats  # the best θ with zero coefficients
    unit: float  # of a margin

    @classmethod
    def of(cls, objective: Objective, survey: ColumnStatistics) -> Self:
        means, p = survey.outline.means, objective.n_features
        require_rows(means.count)
        spread, y_mean = means.spread(survey.outline.squares), means.values[p:]
        theta, unit = np.zeros((objective.n_targets, p + 1)), 1.0
        if objective.fit_intercept:
            theta[:, -1] = list(map(objective.loss.best_margin, y_mean))
        if isinstance(objective.loss, Squared):
            unit = (
                float(np.linalg.norm([spread[p:], y_mean * (not objective.fit_intercept)])) or 1.0
            )
        return cls(objective, means.values[:p] * objective.fit_intercept, spread[:p], theta, unit)

    def strengths(self, weight: float) -> Strengths:
        return self.objective.penalty.strengths(weight, self.spread)

    def uncentred(self, theta: Floats) -> Floats:
        return np.column_stack([theta[:, :-1], theta[:, -1] - theta[:, :-1] @ self.centre])

    def start(self, given: Floats | None) -> Point:
        if not np.isfinite(self.featureless).all():
            raise DataError("y has one value in all rows, so there is no finite fit. Check y.")
        if given is not None:
            coef = (
                np.maximum(given[:, :-1], 0) if self.objective.penalty.positive else given[:, :-1]
            )
            coef = coef * ((self.spread > 0) | (not self.objective.fit_intercept))
            point = self.at(np.column_stack([coef, given[:, -1] + given[:, :-1] @ self.centre]))
            if math.isfinite(point.loss):
                return point
        return self.at(self.featureless)

    def at(self, theta: Floats) -> Point:
        """One pass."""
        total, coef = self.objective.gradient(theta, centre=self.centre), theta[:, :-1]
        strengths, gradient = self.strengths(total.weight), total.slope / total.weight
        with np.errstate(over="ignore", invalid="ignore"):  # the line search steps back
            gradient[:, :-1] += strengths.l2 / total.weight * coef
            loss = (total.loss.sum() + strengths.value(coef)) / total.weight
        if not self.objective.fit_intercept:
            gradient[:, -1] = 0.0
        return Point(theta, float(loss), gradient, total.weight, total.count)

    def steepest(self, point: Point, signs: Floats | None = None) -> Floats:
        """The shortest subgradient. With `signs`, the gradient on that side of each zero."""
        if self.objective.penalty.smooth:
            return point.gradient
        strengths, coef, slope = (
            self.strengths(point.weight),
            point.theta[:, :-1],
            point.gradient[:, :-1],
        )
        l1 = strengths.l1 / point.weight
        if signs is None:
            at_zero = np.minimum(slope + l1, 0) + (not strengths.positive) * np.maximum(
                slope - l1, 0
            )
            slope = np.where(coef == 0, at_zero, slope + l1 * np.sign(coef))
        else:
            slope = slope + l1 * signs[:, :-1]
        return np.column_stack([slope, point.gradient[:, -1]])


@record("SearchState", "point iteration last_move memory moves changes")
@dataclass
class SearchState:
    point: Point
    iteration: int = 0
    last_move: float = math.inf
    memory: Any = None  # what the method carries from step to step
    moves: list[Floats] = field(default_factory=list)
    changes: list[Floats] = field(default_factory=list)  # of the gradient, in each move


class LineSearchDescent(ABC):
    def __init__(self, problem: Problem, settings: Settings, start: Point) -> None:
        self.problem, self.settings = problem, settings
        self.state = SearchState(start)
        self.watch_separation = can_recede(problem.objective)

    @abstractmethod
    def propose(self) -> Floats:
        """The next step, at any cost in passes."""

    @abstractmethod
    def estimate(self) -> tuple[Floats, float]:
        """The step that is left, and the root mean square of what it does to margins. No passes."""

    def learn(self, before: Point, length: float) -> None:
        """Hear of a move to `state.point`, by this share of the proposal."""

    def trial(self, step: Floats) -> Floats:
        return self.state.point.theta + step

    def run(self, monitor: Monitor) -> Solution:
        converged = monitor.descend(self, self.settings)
        point = self.state.point
        theta = self.problem.uncentred(point.theta)
        return Solution(self.settings.solver, theta, point.count, converged)

    def step(self, most: int) -> Steps:
        state, problem, before = self.state, self.problem, self.state.point
        state.point, length = self._search(self.propose())
        state.iteration += 1
        self.learn(before, length)
        left, size = self.estimate()
        distance = size / (max(self.settings.tol, 1e-14) * problem.unit)
        if state.point is before and size < 1e-6 * problem.unit:  # rounding hides the way on
            distance = min(distance, 1.0)
        done = distance <= 1 and self.settings.tol > 0
        if self.watch_separation and self.settings.tol:
            last = done or state.iteration >= self.settings.max_iter
            self._look_for_separation(state.point.theta - before.theta, left, last)
        norm = np.linalg.norm(problem.steepest(state.point))
        if done and not self.settings.stochastic:  # a step this small needs no pass to check it
            state.point = replace(state.point, theta=self.trial(left))
        return Steps(np.array([state.point.loss]), np.array([norm]), distance)

    def check(self, steps: Steps, last: bool) -> None:
        """A line search cannot raise the loss."""

    def _search(self, step: Floats) -> tuple[Point, float]:
        here, problem, length = self.state.point, self.problem, 1.0
        for _ in range(_MOST_TRIALS):
            theta = self.trial(length * step)
            move = theta - here.theta
            signs = np.where(here.theta == 0, np.sign(move), np.sign(here.theta))
            if not move.any():
                break
            falls = np.vdot(problem.steepest(here, signs), move)
            there = problem.at(theta)
            if not (math.isfinite(there.loss) and np.isfinite(there.gradient).all()):
                length *= 0.1
                continue
            signs = np.where(theta == 0, -np.sign(move), np.sign(theta))
            rises = np.vdot(problem.steepest(there, signs), move)
            gain = there.loss - here.loss
            # Near the optimum losses differ by less than their rounding, but slopes still tell.
            if abs(gain) <= _ROUNDING * here.loss:
                gain = (falls + rises) / 2
            if rises <= 0 or gain <= 0.1 * min(float(falls), 0):
                return there, length
            if falls >= 0 and problem.objective.penalty.smooth:
                break
            length *= np.clip(falls / (falls - rises), 0.1, 0.5) if falls < 0 else 0.25
        return here, 0.0

    def _look_for_separation(self, move: Floats, left: Floats, last: bool) -> None:
        """Towards an optimum steps shrink. Without one, they keep their length."""
        state, problem = self.state, self.problem
        size = float(np.linalg.norm(move[:, :-1] * problem.spread))
        steady, state.last_move = size > 0.3 * state.last_move, size
        due = state.iteration >= 8 and state.iteration.bit_count() == 1
        if (due and steady) or (last and (size > 1e-4 or self.settings.stochastic)):
            candidates = np.vstack([move, left, state.point.theta])
            require_optimum(problem.objective, problem.uncentred(candidates), problem.spread)
