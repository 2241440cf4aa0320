"""Huber regression: Newton's method on the coefficients and the scale σ together.

The objective is convex in both. One pass gives its gradient and its Hessian, which is the Gram
matrix of the inliers' [x, r]. Once the inliers stay the same, the next step ends at the optimum.

Outliers have no curvature. They get a share of what reweighted least squares would give them, for
the sake of levels that have no inlier, and that share shrinks while the steps succeed.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.families.base import value_and_slope
from dgd.families.huber import Huber, HuberLoss
from dgd.jit import kernel
from dgd.rows import Floats, Positions, Reduction, Tile
from dgd.rows.products import add_rows, times
from dgd.rows.sparse import SparseRows
from dgd.solvers.direct.factors import FAIR_CONDITION
from dgd.solvers.monitor import Descent, Monitor, Steps
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.solvers.robust.start import LeastSquaresStart
from dgd.solvers.settings import Iterate
from dgd.stats.moments import Triangle, reciprocal
from dgd.stats.sparse_moments import moments_reduction, triangle_reduction
from dgd.storage.records import record

_ROUGH, _HEAD_ITERATIONS = 0.01, 8  # a step that is small enough on the first rows, in units of σ
_LEAST_DAMPING = 1e-9
_PATIENCE = 30  # the least σ, in units of what the mean loss has to gain from θ
_ARMIJO = 0.1  # the share of its first slope's promise that a step has to keep
_REMEMBERED = 4  # losses, of which a step has to beat the highest
_LEAST_SCALE = 1e2  # in rounding errors of a residual
_LEAST_RATIO, _MOST_RATIO = 0.1, 4.0  # of one σ to the last


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    descent = HuberDescent(objective, plan)
    if plan.head:
        descent.start_from(HuberDescent(replace(objective, rows=plan.head), plan))
    converged = monitor.descend(descent, plan.settings)
    theta, chosen = descent.iterate().theta, {"scale_": descent.state.taken.scale}
    return Solution(plan.settings.solver, theta, descent.start.n_rows, converged, chosen)


@record("HuberPoint", "theta scale")
@dataclass(frozen=True)
class Point:
    theta: Floats  # for centred columns
    scale: float


@record("HuberState", "trial taken losses falls damping")
@dataclass
class HuberState:
    trial: Point
    taken: Point
    losses: list[float]  # of the latest points that were taken: sums, with the penalty
    falls: float = 0.0  # by how much the loss would, on the way to the trial at its first slope
    damping: float = 0.1


@record("HuberSums", "moments downhill sums reach")
@dataclass
class Derivatives:
    """Sums over the rows, in which z is r/σ, clipped to ±ε."""

    moments: Any  # of [x, σ·z], weighted by σ times the curvature
    downhill: Floats  # Σ w·z·[x − centre, 1]
    sums: Floats  # Σ w·loss and Σ w·z²
    reach: Floats  # how far a sparse term can fall, or rise, until one of its rows is an inlier

    @classmethod
    def zero(cls, moments: Reduction[Any, Any], p: int) -> Self:
        return cls(moments.start(), np.zeros(p + 1), np.zeros(2), np.full((2, p), np.inf))

    def add(
        self,
        tile: Tile,
        moments: Reduction[Any, Any],
        loss: HuberLoss,
        theta: Floats,
        centre: Floats,
        damping: float,
    ) -> None:
        margins, y = times(tile.X, tile.S, tile.rows, centre, theta, 1.0), tile.target(0)
        if S := tile.csr:
            _lower_reach(
                S, tile.rows, tile.active(y) - margins, loss.epsilon * loss.scale, self.reach
            )
        clipped, weight = np.zeros(len(y)), np.zeros(len(y))
        self.sums += _reweight(loss, damping, margins, y, tile.weights, tile.rows, clipped, weight)
        add_rows(tile.X, tile.S, tile.rows, centre, margins, self.downhill)
        self.downhill[-1] += margins.sum()
        moments.add(self.moments, replace(tile, y=clipped[:, None], weight=weight))

    def merge(self, other: Self) -> None:
        self.moments.merge(other.moments)
        self.downhill += other.downhill
        self.sums += other.sums
        np.minimum(self.reach, other.reach, out=self.reach)


class HuberDescent(Descent):
    state: HuberState

    def __init__(self, objective: Objective, plan: Plan) -> None:
        assert isinstance(objective.family, Huber)
        self._objective, self._epsilon = objective, objective.family.epsilon
        self._tol = plan.settings.tol
        self.start = start = LeastSquaresStart.of(objective, plan.settings.start)
        self._strengths = start.equations.strengths(objective.penalty)
        self._moments: Reduction[Any, Any] = (
            triangle_reduction(objective.schema)
            if isinstance(start.equations.moments, Triangle)
            and start.factor.condition > FAIR_CONDITION
            else moments_reduction(objective.schema, objective.shape.n_eliminated(smooth=True))
        )
        point = Point(start.theta, max(start.rmse / 2, _LEAST_SCALE * start.rounding(start.theta)))
        self.state = HuberState(point, point, [])

    def start_from(self, head: "HuberDescent") -> None:
        """Start where a few steps on the first rows end, if those turn out to be like the rest."""
        if not any(head.step(1).distance * self._tol <= _ROUGH for _ in range(_HEAD_ITERATIONS)):
            return
        start, point = self.start, head.state.trial
        theta = start.centring.centred(head.start.centring.uncentred(point.theta))
        theta[:, :-1] *= start.equations.sizes > 0
        move = theta - start.theta
        squares = np.vdot(move[:, :-1], start.equations.times(move[:, :-1])) / start.weight
        if (
            squares + move[0, -1] ** 2 < start.rmse**2 / 4
            and self.state.trial.scale < 100 * point.scale
        ):
            self.state = HuberState(first := Point(theta, point.scale), first, [], damping=_ROUGH)

    def iterate(self) -> Iterate:
        theta, start, penalty = self.state.taken.theta, self.start, self._objective.penalty
        uneven = penalty and penalty.standardize  # else the optimum is the shortest of its kind
        return Iterate(start.centring.uncentred(theta) if uneven else start.shortest(theta))

    def step(self, most: int) -> Steps:
        state, weight = self.state, self.start.weight
        trial, taken, found = state.trial, state.taken, self._derivatives()
        coef = trial.theta[:, :-1]
        loss = float(found.sums[0]) + self._strengths.value(coef)
        downhill = found.downhill - np.append(self._strengths.l2 * coef, 0.0)
        downhill[-1] *= self._objective.fit_intercept
        of_scale = float(found.sums[1] - weight) / 2  # minus the slope in σ

        def fall(start: Point, end: Point) -> float:
            move = np.vdot(downhill, end.theta - start.theta)
            return float(move + of_scale * (end.scale - start.scale))

        # The loss may rise for a while (Grippo), as some level or other overshoots its kink.
        gain, rises = max(state.losses, default=math.inf) - loss, -fall(taken, trial)
        rounding, distance = self.start.rounding(trial.theta), math.e
        if rises <= 0 or gain >= _ARMIJO * state.falls - 1e-14 * loss - weight * rounding:
            state.trial, size = self._newton(trial, found, downhill, of_scale)
            state.taken, state.falls = trial, fall(trial, state.trial)
            state.losses = [*state.losses, loss][-_REMEMBERED:]
            state.damping = max(state.damping / 10, _LEAST_DAMPING)
            distance = size / max(self._tol * trial.scale, 16 * rounding)
        else:
            length = float(np.clip(state.falls / (state.falls + rises), 0.1, 0.5))
            theta = taken.theta + length * (trial.theta - taken.theta)
            state.trial = Point(theta, taken.scale + length * (trial.scale - taken.scale))
            state.falls *= length
            state.damping = min(state.damping * 10, 1.0)
        norm = np.hypot(np.linalg.norm(downhill), of_scale) / weight
        return Steps(np.array([state.losses[-1] / weight]), np.array([norm]), distance)

    def _derivatives(self) -> Derivatives:
        """Make the pass at the trial point."""
        point, moments, p = self.state.trial, self._moments, self._objective.n_features
        add = partial(
            Derivatives.add,
            moments=moments,
            loss=HuberLoss(self._epsilon, point.scale),
            theta=point.theta[0],
            centre=self.start.centring.centre,
            damping=self.state.damping,
        )
        zero = partial(Derivatives.zero, moments, p)
        return self._objective.reduce(Reduction("huber", zero, add, moments.nbytes + 24 * p))

    def _newton(
        self, point: Point, found: Derivatives, downhill: Floats, of_scale: float
    ) -> tuple[Point, float]:
        """Return the next point, and how far it moves the margins or σ."""
        scale, start, p = point.scale, self.start, self._objective.n_features
        # A term without inliers gets the curvature that takes it just as far as its first.
        reach = np.where(downhill[:p] < 0, found.reach[0], found.reach[1])
        slope = scale * np.abs(downhill[:p])
        brakes = slope * reciprocal(reach + slope * start.n_rows / start.weight) * (reach > 0)
        hessian = replace(start.equations, moments=self._moments.finalize(found.moments))
        factor, coef = hessian.factorise(scale * self._strengths.l2 + brakes)
        means, centring, intercept = hessian.moments.means, start.centring, hessian.fit_intercept
        if intercept:
            centring = centring.further(means.shift[:p], means.remainder[:p])
        # The best move is linear in the next σ: `fixed` if σ stays, and `following` if it is 0.
        fixed = centring.solve(scale * downhill[None], factor.solve, means.weight)
        following = centring.uncentred(np.append(coef, intercept * means.values[p])[None])
        squares = hessian.completed(coef)[1][0]
        pull = scale * (scale * of_scale - np.vdot(following, downhill))
        # With these inliers the loss is a·σ + b/σ, whose minimum is nearer than Newton's step.
        room = squares - 2 * pull
        ratio = math.sqrt(squares / room) if room > 0 else _MOST_RATIO if pull > 0 else 1.0
        # θ can move only about as far as σ, so σ must not collapse while θ has much to gain.
        waiting = _PATIENCE * np.vdot(fixed, downhill) / start.weight
        floor = _LEAST_SCALE * start.rounding(point.theta)
        if waiting <= scale / 100 <= floor / 50 and ratio < 1:  # σ is as good as 0
            return point, 0.0
        least = min(max(waiting, floor) / scale, 1.0)
        ratio = min(max(ratio, _LEAST_RATIO, least), _MOST_RATIO)
        move = ratio * fixed + (1 - ratio) * following
        size = math.sqrt(abs(scale * np.vdot(move, downhill)) / start.weight)
        return Point(point.theta + move, ratio * scale), max(size, abs(ratio - 1) * scale)


@kernel
def _lower_reach(S: SparseRows, rows: Positions, r: Floats, edge: float, reach: Floats) -> None:
    for t in range(len(rows)):
        beyond = abs(r[t]) - edge
        for at in range(S.starts[rows[t]], S.starts[rows[t] + 1]):
            j, x = S.columns[at], S.values[at]
            if x and beyond <= 0:
                reach[0, j] = reach[1, j] = 0.0
            elif x:
                side = int(x * r[t] > 0)
                reach[side, j] = min(reach[side, j], beyond / abs(x))


@kernel
def _reweight(
    loss: HuberLoss,
    damping: float,
    margins: Floats,
    y: Floats,
    w: Floats,
    rows: Positions,
    clipped: Floats,
    weight: Floats,
) -> Floats:
    """Fill in the clipped residuals and their weights, and replace each margin by w·z."""
    total, squares, edge = 0.0, 0.0, loss.epsilon * loss.scale
    for t in range(len(rows)):
        i = rows[t]
        value, slope = value_and_slope(loss, margins[t], y[i])
        size = abs(y[i] - margins[t])
        weight[i] = w[i] * (1.0 if size <= edge else damping * edge / size)
        clipped[i], margins[t] = -slope * loss.scale, -slope * w[i]
        total += w[i] * value
        squares += w[i] * slope * slope
    return np.array([total, squares])
