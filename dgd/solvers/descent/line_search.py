"""What Newton's method and L-BFGS share: each iteration searches along a proposed step.

θ is held for centred columns, so that a timestamp costs no digits. Where that is not enough, the
last iterations are on the stored columns, with gradients in twice the precision.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.rows import Floats, Reduction
from dgd.rows.reduction import require_rows
from dgd.solvers.descent.quadratic import SLACK, needs_precision
from dgd.solvers.descent.separation import can_separate, require_optimum
from dgd.solvers.monitor import Descent, Monitor, Steps
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Strengths
from dgd.solvers.plan import Plan
from dgd.solvers.settings import Iterate, Settings
from dgd.stats.gradient import LargestMove
from dgd.stats.means import EPSILON, Centring
from dgd.stats.moments import DiagonalMoments, Scatter, reciprocal
from dgd.storage.records import record

_MOST_TRIALS = 60
_ROUNDING = 1e-13  # of a loss
_STEADY = 0.3  # a move of a margin that leaves its curvature about as it is


@record("Point", "theta loss gradient weight count")
@dataclass(frozen=True)
class Point:
    """A centred θ, with the objective there."""

    theta: Floats
    loss: float  # the mean, with the penalty
    gradient: Floats  # of all but the L1 penalty
    weight: float
    count: int


@dataclass(frozen=True)
class Problem:
    """An objective with its dense columns centred."""

    objective: Objective
    centring: Centring
    spread: Floats
    null_intercept: Floats  # the best with zero coefficients
    unit: float  # of a margin

    @classmethod
    def of(cls, objective: Objective, moments: DiagonalMoments | Scatter) -> Self:
        means, p = moments.means, objective.n_features
        require_rows(means.count)
        spread = means.spread(moments.squares)
        y_mean = means.shift[p:] + means.remainder[p:]
        intercept, y_size = np.zeros(len(y_mean)), np.hypot(spread[p:], y_mean)
        if objective.fit_intercept:
            intercept[:], y_size = list(map(objective.family.link, y_mean)), spread[p:]
        unit = float(np.linalg.norm(y_size)) if objective.family.identity_link else 1.0
        centring = Centring.of(means, objective.schema.n_dense, objective.fit_intercept)
        return cls(objective, centring, spread[:p], intercept, unit or 1.0)

    @cached_property
    def precise(self) -> "Problem":
        """The same problem on the stored columns, in twice the precision."""
        objective = replace(self.objective, precise=True)
        return replace(self, objective=objective, centring=Centring(0 * self.centring.centre))

    def strengths(self, weight: float, per: float = 1.0) -> Strengths:
        return self.objective.penalty.strengths(weight, self.spread, per)

    def near(self, theta: Floats) -> Objective:
        """Return a least-squares problem with the Hessian at this centred θ."""
        return self.objective.near(self.centring.uncentred(theta))

    def centring_on(self, shift: Floats, remainder: Floats) -> Centring:
        """Return the further centring on a Hessian's means, which makes it block diagonal."""
        intercept = self.objective.fit_intercept
        return self.centring.further(shift, remainder) if intercept else Centring(np.empty(0))

    def require_null_model(self) -> None:
        if not np.isfinite(self.null_intercept).all():
            raise DataError("y has one value in all rows, so there is no finite fit. Check y.")

    def start(self, given: Iterate | None) -> Point:
        """Evaluate the given θ, or the null model if there is none or its loss is not finite."""
        self.require_null_model()
        if given:
            theta = self.centring.centred(given.theta)
            if self.objective.fit_intercept:
                theta[:, np.flatnonzero(self.spread == 0)] = 0.0
            if math.isfinite((point := self.at(self.bounded(theta))).loss):
                return point
        theta = np.zeros((len(self.null_intercept), len(self.spread) + 1))
        theta[:, -1] = self.null_intercept
        if math.isinf((point := self.at(self.bounded(theta))).loss):
            raise DataError(
                "The loss is infinite where the fit would start, as it is for a mean of 0 or less "
                "under the identity link. Use the log link, an intercept, or coef_init."
            )
        return point

    def at(self, theta: Floats) -> Point:
        """Evaluate θ, in one pass."""
        total, coef = self.objective.gradient(theta, centre=self.centring.centre), theta[:, :-1]
        weight, count, strengths = (
            total.weight,
            total.count,
            self.strengths(total.weight, total.weight),
        )
        with np.errstate(over="ignore", invalid="ignore"):  # the line search steps back
            loss, gradient = total.loss.sum() / weight + strengths.value(coef), total.slope / weight
            del total
            gradient[:, :-1] += strengths.l2 * coef
        if not self.objective.fit_intercept:
            gradient[:, -1] = 0.0
        return Point(theta, float(loss), gradient, weight, count)

    def subgradient(self, point: Point) -> Floats:
        """Return the shortest subgradient."""
        penalty = self.objective.penalty
        if penalty.smooth:
            return point.gradient
        result, strengths = point.gradient.copy(), self.strengths(point.weight, point.weight)
        strengths.subgradient(point.theta[:, :-1], point.gradient[:, :-1], out=result[:, :-1])
        return result

    def held(self, theta: Floats) -> NDArray[np.bool_]:
        """Mark the entries of θ that are at a kink of the penalty."""
        return np.pad(self.strengths(1.0).at_kink(theta[:, :-1]), ((0, 0), (0, 1)))

    def bounded(self, theta: Floats) -> Floats:
        """Overwrite θ by the nearest within the bounds."""
        self.objective.penalty.box.clipped(theta[:, :-1])
        return theta

    def within_orthant(self, theta: Floats, step: Floats) -> Floats:
        """Return θ + step, with each coefficient stopped at the first kink on its way."""
        result = theta + step
        if not self.objective.penalty.smooth:
            self.strengths(1.0).stopped(theta[:, :-1], result[:, :-1])
        return result

    def slope(self, point: Point, other: Floats) -> float:
        """Return the objective's slope at `point`, on the way to the θ `other`."""
        move = other - point.theta
        slope = float(np.vdot(point.gradient, move))
        if self.objective.penalty.l1:
            np.negative(move, out=move, where=np.where(point.theta == 0, move < 0, point.theta < 0))
            l1 = self.strengths(point.weight, point.weight).l1
            slope += float(np.einsum("kj,j->", move[:, :-1], l1))
        return slope


@dataclass(frozen=True)
class Estimate:
    """What is left to do, as far as a descent can tell without a pass."""

    step: Floats
    size: float  # the root mean square of what it does to the margins, weighted by curvature
    error: float  # a bound on the same for the step to the optimum


@dataclass(frozen=True)
class Columns:
    """The columns as the Hessian weighs them, which decides how much rounding matters."""

    mean: Floats
    scale: Floats  # 1 over the spread, or 0
    condition: float


@record("SearchState", "point iteration last_move n_failures precise mark")
@dataclass
class SearchState:
    point: Point
    iteration: int = 0
    last_move: float = math.inf
    n_failures: int = 0  # of the line search, in a row
    precise: bool = False
    mark: Floats | None = None  # an uncentred θ, since which only separation moves it far


class LineSearchDescent(Descent):
    """Backtracks along the steps that a subclass proposes."""

    state: SearchState

    def __init__(self, problem: Problem, plan: Plan, start: Point) -> None:
        self._problem, self.plan, self.settings = problem, plan, plan.settings
        self.state = SearchState(start, plan.settings.start.n_iter if plan.settings.start else 0)
        family, penalty = problem.objective.family, problem.objective.penalty
        self.watch_separation = can_separate(family, penalty) and self.settings.tol > 0
        self.tolerance = max(self.settings.tol, 1e-14) * problem.unit

    @property
    def problem(self) -> Problem:
        return self._problem.precise if self.state.precise else self._problem

    @abstractmethod
    def propose(self) -> Floats:
        """Return the next step, at any cost in passes."""

    @abstractmethod
    def estimate(self) -> Estimate: ...

    @abstractmethod
    def columns(self) -> Columns: ...

    def newton_step(self, left: Estimate) -> Floats:
        """Return the step that the latest Hessian alone gives."""
        return left.step

    def learn(self, before: Point, length: float) -> None:
        """Take note of a move to `state.point`, by this share of the proposal."""

    def follow(self, before: Point, length: float) -> Point:
        """Take any further steps of this iteration, and return the point before the last."""
        return before

    def forget(self) -> None:
        """Drop what was learned from earlier moves."""

    def trial(self, step: Floats) -> Floats:
        """Return the θ that `step` leads to."""
        return self.problem.bounded(self.state.point.theta + step)

    def run(self, monitor: Monitor) -> Solution:
        converged = monitor.descend(self, self.settings)
        theta, n_rows = self.iterate().theta, self.state.point.count
        return Solution(self.settings.solver, theta, n_rows, converged)

    def step(self, most: int) -> Steps:
        state, before = self.state, self.state.point
        state.point, length = self._search(self.propose())
        state.iteration += 1
        state.n_failures = 0 if length else state.n_failures + 1
        self.learn(before, length)
        before = self.follow(before, length)
        move = self.watch_separation and self._uncentred(state.point.theta - before.theta)
        del before
        left = self.estimate()
        if not state.precise and self._needs_precision(left):
            theta, state.precise, state.n_failures = self.iterate().theta, True, 0
            state.point = self.problem.at(theta)
            self.forget()
            left = self.estimate()
        distance, stalled = self._distance(left), state.n_failures > 1
        if distance <= 1 and self._is_overshadowed(left):
            distance = math.e
        done = distance <= 1 and self.settings.tol > 0
        if self.watch_separation:
            last = done or stalled or state.iteration >= self.settings.max_iter
            self._look_for_separation(np.asarray(move), left, done, last)
        norm = np.linalg.norm(self.problem.subgradient(state.point))
        if done and not self.settings.stochastic:  # a step this small needs no pass to check it
            state.point = replace(state.point, theta=self.trial(left.step))
        return Steps(np.array([state.point.loss]), np.array([norm]), distance, stalled)

    def iterate(self) -> Iterate:
        return Iterate(self._uncentred(self.state.point.theta))

    def rounding(self) -> float:
        """Return how far the rounding of θ itself moves the margins, once that matters."""
        if not self.state.precise:
            return 0.0
        columns = self.columns()
        sizes = np.append(np.hypot(columns.mean, reciprocal(columns.scale)), 1.0)
        return 2 * EPSILON * float(np.linalg.norm(self.state.point.theta * sizes))

    def _uncentred(self, theta: Floats) -> Floats:
        return self.problem.centring.uncentred(theta)

    def _distance(self, left: Estimate) -> float:
        """Return what is left in units of the tolerance, or of θ's own rounding if that is more."""
        state, allowed = self.state, max(self.tolerance, self.rounding())
        if state.n_failures:  # rounding hides the way on, so only the bound has to hold
            return left.error / max(SLACK * Settings.tol * self.problem.unit, allowed)
        return max(left.size / allowed, left.error / max(SLACK * self.tolerance, allowed))

    def _needs_precision(self, left: Estimate) -> bool:
        """Tell whether the rounding of the gradient has begun to matter."""
        state, problem, d = self.state, self.problem, self.problem.objective.schema.n_dense
        if state.n_failures:
            return self.settings.tol > 0 and self._distance(left) > 1
        if left.size > 1e-2 * problem.unit:
            return False
        columns = self.columns()
        # An outlier draws the centre far from the rows that count.
        offsets = (columns.mean[:d] - problem.centring.centre) * columns.scale[:d]
        condition = columns.condition * (1 + (offsets**2).max(initial=0.0))
        near = max(1000 * EPSILON * math.sqrt(condition) * problem.unit, self.tolerance)
        return left.size <= near and needs_precision(condition, self.settings)

    def _is_overshadowed(self, left: Estimate) -> bool:
        """Tell whether Newton's step would still change the curvature of some row.

        An outlier on its way to a perfect fit keeps steps short, however far the optimum is.
        """
        problem, family = self.problem, self.problem.objective.family
        if family.constant_hessian or not self.settings.tol:
            return False
        step = self.newton_step(left)
        # No margin moves by much more than √n times the root mean square.
        spread = np.linalg.norm(step[:, :-1] * problem.spread)
        if spread * math.sqrt(self.state.point.count) < _STEADY / 10:
            return False
        thetas = self.iterate().theta, self._uncentred(step)
        add = partial(LargestMove.add, family=family, theta=thetas[0], step=thetas[1])
        return problem.objective.reduce(Reduction("moves", LargestMove, add)).value > _STEADY

    def _search(self, step: Floats) -> tuple[Point, float]:
        """Return the first point along `step` that is low enough, and its share of the step."""
        here, problem, length = self.state.point, self.problem, 1.0
        for _ in range(_MOST_TRIALS):
            if np.array_equal(theta := self.trial(length * step), here.theta):
                break
            there = None  # which frees the last one
            falls, there = problem.slope(here, theta), problem.at(theta)
            if not (math.isfinite(there.loss) and np.isfinite(there.gradient).all()):
                length *= 0.1
                continue
            rises = -problem.slope(there, here.theta)
            gain = there.loss - here.loss
            # Near the optimum losses differ by less than their rounding, but slopes still tell.
            if abs(gain) <= _ROUNDING * here.loss:
                gain = (falls + rises) / 2
            if rises <= 0 or gain <= 0.1 * min(falls, 0):
                return there, length
            if falls >= 0 and problem.objective.penalty.smooth:
                break
            length *= np.clip(falls / (falls - rises), 0.1, 0.5) if falls < 0 else 0.25
        return here, 0.0

    def _look_for_separation(self, move: Floats, left: Estimate, done: bool, last: bool) -> None:
        """Test the latest directions if the steps keep their length, as they do without optimum."""
        state, problem, theta = self.state, self.problem, self.iterate().theta
        if left.size > 1e5 * self.tolerance:
            state.mark = None
        elif state.mark is None and left.size <= 1e3 * self.tolerance:
            state.mark = theta
        moves = [move, self._uncentred(left.step)]
        moves += [] if state.mark is None else [theta - state.mark]
        size, *others = (np.linalg.norm(each[:, :-1] * problem.spread) for each in moves)
        steady, state.last_move = size > 0.3 * state.last_move, float(size)
        due = state.iteration >= 8 and state.iteration.bit_count() == 1
        # No margin moves by more than √n times the root mean square.
        at_rest = done and size < 1e-4 and max(others) * math.sqrt(state.point.count) < 0.05
        if (due and steady) or (last and (self.settings.stochastic or not at_rest)):
            final = last and not self.settings.stochastic
            require_optimum(problem.objective, np.vstack([*moves, theta]), final)


def two_loops(
    step: Floats,
    pairs: Sequence[tuple[Floats, Floats]],
    inverse: Callable[[Floats], Floats],
    scale: float = 1.0,
    free: NDArray[np.bool_] | bool = True,
) -> Floats:
    """Return H⁻¹·step, which it overwrites, by Nocedal's recursion on the `free` entries.

    H⁻¹ is `scale` times `inverse`, after BFGS's update for each move and change of the gradient.
    """
    used = []
    for s, y in reversed(pairs):
        if (sy := np.vdot(s, y if free is True else y * free)) > 0:
            used.append((s, y, sy, alpha := np.vdot(s, step) / sy))
            np.subtract(step, alpha * y, out=step, where=free)
    np.multiply(inverse(step), scale, out=step, where=free)
    for s, y, sy, alpha in reversed(used):
        np.add(step, (alpha - np.vdot(y, step) / sy) * s, out=step, where=free)
    return step
