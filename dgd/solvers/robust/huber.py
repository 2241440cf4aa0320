"""Huber regression: Newton's method on the coefficients and the scale σ together.

The objective is convex in both. One pass gives its gradient and its Hessian, which is the Gram
matrix of the inliers' [x, r]. Once the inliers stay the same, the next step ends at the optimum.

Outliers have no curvature. They get a share of what reweighted least squares would give them, for
the sake of levels that have no inlier, and that share shrinks while the steps succeed.

On many rows an iteration goes on with chord steps, which need only the gradient. After a start on
the first rows, the first Hessian is the inliers' share of XᵀX.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.families.base import value_and_slope
from dgd.families.huber import Huber, HuberLoss
from dgd.jit import kernel
from dgd.rows import Floats, Positions, Reduction, Tile
from dgd.rows.arrays import of_rows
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
_LEAST_DAMPING, _FEWEST_INLIERS = 1e-9, 0.01
_PATIENCE = 30  # the least σ, in units of what the mean loss has to gain from θ
_ARMIJO = 0.1  # the share of its first slope's promise that a step has to keep
_REMEMBERED = 4  # losses, of which a step has to beat the highest
_LEAST_SCALE = 1e2  # in rounding errors of a residual
_LEAST_RATIO, _MOST_RATIO = 0.1, 4.0  # of one σ to the last
_NEAR, _SLOWEST = 0.3, 0.25  # the largest chord step: in units of σ, and of the step before
_MOST_STILL = 4  # steps, within which a light row that is to leave the inliers shows it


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


@record("HuberState", "trial taken losses falls damping n_still")
@dataclass
class HuberState:
    trial: Point
    taken: Point
    losses: list[float]  # of the latest points that were taken: sums, with the penalty
    falls: float = 0.0  # by how much the loss would, on the way to the trial at its first slope
    damping: float = 0.1
    n_still: int = 0  # steps in a row that gained nothing, with σ as good as 0


@record("HuberSums", "moments downhill sums reach")
@dataclass
class Derivatives:
    """Sums over the rows, in which z is r/σ, clipped to ±ε."""

    moments: Any  # of [x, σ·z], weighted by σ times the curvature. None if they are not wanted
    downhill: Floats  # Σ w·z·[x − centre, 1]
    sums: Floats  # Σ w·loss and Σ w·z², and over the inliers Σ w and Σ w·z
    reach: Floats  # how far a sparse term can fall, or rise, until one of its rows is an inlier

    @classmethod
    def zero(cls, moments: Reduction[Any, Any] | None, p: int) -> Self:
        total = moments and moments.start()
        return cls(total, np.zeros(p + 1), np.zeros(4), np.full((2, p), np.inf))

    def add(
        self,
        tile: Tile,
        moments: Reduction[Any, Any] | None,
        loss: HuberLoss,
        theta: Floats,
        centre: Floats,
        damping: float,
    ) -> None:
        margins, y = times(tile.X, tile.S, tile.rows, centre, theta, 1.0), tile.target(0)
        edge = loss.epsilon * loss.scale
        if moments:
            if S := tile.csr:
                _lower_reach(S, tile.rows, tile.active(y) - margins, edge, self.reach)
            clipped, weight = _reweighted(edge, damping, margins, y, tile.weights, tile.rows)
            moments.add(self.moments, replace(tile, y=clipped[:, None], weight=weight))
        sums, of_intercept = _to_slopes(
            loss, margins, of_rows(y, tile.rows), of_rows(tile.weights, tile.rows)
        )
        add_rows(tile.X, tile.S, tile.rows, centre, margins, self.downhill)
        self.downhill[-1] += of_intercept
        self.sums += sums

    def merge(self, other: Self) -> None:
        if self.moments:
            self.moments.merge(other.moments)
        self.downhill += other.downhill
        self.sums += other.sums
        np.minimum(self.reach, other.reach, out=self.reach)


@dataclass(frozen=True)
class _Hessian:
    """σ times the Hessian, as the regression of σ·z on x among the inliers."""

    solve: Callable[[Floats], Floats]  # applies the inverse of θ's block
    following: Floats  # the θ of that regression
    squares: float  # of its residuals
    braked: bool = False  # some term has no inlier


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
        self._takes_chords, self._from_head = not plan.resident and self._tol > 0, False

    def start_from(self, head: "HuberDescent") -> None:
        """Start where a few steps on the first rows end, if those turn out to be like the rest."""
        if not any(head.step(1).distance * self._tol <= _ROUGH for _ in range(_HEAD_ITERATIONS)):
            return
        point = head.state.trial
        theta = self.start.adopted(head.start, point.theta, 0.5)
        if theta is not None and self.state.trial.scale < 100 * point.scale:
            self.state = HuberState(first := Point(theta, point.scale), first, [], damping=_ROUGH)
            self._from_head = True

    def iterate(self) -> Iterate:
        theta, start, penalty = self.state.taken.theta, self.start, self._objective.penalty
        uneven = penalty and penalty.standardize  # else the optimum is the shortest of its kind
        return Iterate(start.centring.uncentred(theta) if uneven else start.shortest(theta))

    def step(self, most: int) -> Steps:
        state, guessing = self.state, self._from_head and not self.state.losses
        self._hessian: _Hessian | None = None
        size, norm = self._try(self._derivatives(None if guessing else self._moments))
        left, last = size, _NEAR / _SLOWEST * state.taken.scale
        while self._takes_chords and self._allowed < left <= size < _SLOWEST * last:
            if self._hessian is None or self._hessian.braked:
                break
            last, (size, norm) = size, self._try(self._derivatives(None))
            left = size * min(max(2 * size / last, 0.01), 1.0)
        distance = left / self._allowed if left < math.inf else math.e
        if distance <= 1 and self._tol:  # a step this small needs no pass to check it
            state.taken = state.trial
        return Steps(np.array([state.losses[-1] / self.start.weight]), np.array([norm]), distance)

    @property
    def _allowed(self) -> float:
        """The size of a step that is within the tolerance, or within rounding."""
        taken = self.state.taken
        return max(self._tol * taken.scale, 16 * self.start.rounding(taken.theta))

    def _try(self, found: Derivatives) -> tuple[float, float]:
        """Take the trial point or go back, and return the next step's size and the gradient's."""
        state, weight = self.state, self.start.weight
        trial, taken, coef = state.trial, state.taken, state.trial.theta[:, :-1]
        loss = float(found.sums[0]) + self._strengths.value(coef)
        downhill = found.downhill - np.append(self._strengths.l2 * coef, 0.0)
        downhill[-1] *= self._objective.fit_intercept
        of_scale = float(found.sums[1] - weight) / 2  # minus the slope in σ

        def fall(start: Point, end: Point) -> float:
            move = np.vdot(downhill, end.theta - start.theta)
            return float(move + of_scale * (end.scale - start.scale))

        # The loss may rise for a while (Grippo), as some level or other overshoots its kink.
        gain, rises = max(state.losses, default=math.inf) - loss, -fall(taken, trial)
        rounding, size = self.start.rounding(trial.theta), math.inf
        if rises <= 0 or gain >= _ARMIJO * state.falls - 1e-14 * loss - weight * rounding:
            make = self._of_inliers if found.moments else self._of_all_rows
            self._hessian = self._hessian or make(trial.scale, found, downhill)
            state.trial, size = self._newton(trial, self._hessian, downhill, of_scale)
            state.taken, state.falls = trial, fall(trial, state.trial)
            state.losses = [*state.losses, loss][-_REMEMBERED:]
            state.damping = max(state.damping / 10, _LEAST_DAMPING)
        else:
            length = float(np.clip(state.falls / (state.falls + rises), 0.1, 0.5))
            theta = taken.theta + length * (trial.theta - taken.theta)
            state.trial = Point(theta, taken.scale + length * (trial.scale - taken.scale))
            state.falls *= length
            state.damping = min(state.damping * 10, 1.0)
        return size, float(np.hypot(np.linalg.norm(downhill), of_scale) / weight)

    def _derivatives(self, moments: Reduction[Any, Any] | None) -> Derivatives:
        """Make the pass at the trial point."""
        point, p = self.state.trial, self._objective.n_features
        add = partial(
            Derivatives.add,
            moments=moments,
            loss=HuberLoss(self._epsilon, point.scale),
            theta=point.theta[0],
            centre=self.start.centring.centre,
            damping=self.state.damping,
        )
        zero, nbytes = partial(Derivatives.zero, moments, p), moments.nbytes if moments else 0
        name = "huber" if moments else "huber gradient"
        return self._objective.reduce(Reduction(name, zero, add, nbytes + 24 * p))

    def _of_inliers(self, scale: float, found: Derivatives, downhill: Floats) -> _Hessian:
        start, p = self.start, self._objective.n_features
        # A term without inliers gets the curvature that takes it just as far as its first.
        reach = np.where(downhill[:p] < 0, found.reach[0], found.reach[1])
        slope = scale * np.abs(downhill[:p])
        brakes = slope * reciprocal(reach + slope * start.n_rows / start.weight) * (reach > 0)
        hessian = replace(start.equations, moments=self._moments.finalize(found.moments))
        factor, coef = hessian.factorise(scale * self._strengths.l2 + brakes)
        means, centring, intercept = hessian.moments.means, start.centring, hessian.fit_intercept
        if intercept:
            centring = centring.further(means.shift[:p], means.remainder[:p])
        return _Hessian(
            partial(centring.solve, inverse=factor.solve, weight=means.weight),
            centring.uncentred(np.append(coef, intercept * means.values[p])[None]),
            hessian.completed(coef)[1][0],
            bool(brakes.any()),
        )

    def _of_all_rows(self, scale: float, found: Derivatives, downhill: Floats) -> _Hessian:
        """Return the Hessian as it would be if the size of a residual did not depend on x."""
        start, (_, squares, inliers, total) = self.start, found.sums
        share = max(inliers / start.weight, _FEWEST_INLIERS)
        factor = start.equations.factorise(scale * self._strengths.l2 / share)[0]
        following = np.zeros((1, len(downhill)))
        following[0, -1] = mean = total / (share * start.weight) * self._objective.fit_intercept
        squares -= self._epsilon**2 * (start.weight - inliers) + mean * total

        def solve(slope: Floats) -> Floats:
            coef, intercept = factor.solve(slope[:, :-1]), slope[:, -1] / start.weight
            return np.column_stack([coef, intercept]) / share

        return _Hessian(solve, scale * following, scale**2 * max(squares, 0.0))

    def _newton(
        self, point: Point, hessian: _Hessian, downhill: Floats, of_scale: float
    ) -> tuple[Point, float]:
        """Return the next point, and how far it moves the margins or σ."""
        scale, start, squares = point.scale, self.start, hessian.squares
        # The best move is linear in the next σ: `fixed` if σ stays, and `following` if it is 0.
        fixed, following = hessian.solve(scale * downhill[None]), hessian.following
        pull = scale * (scale * of_scale - np.vdot(following, downhill))
        # With these inliers the loss is a·σ + b/σ, whose minimum is nearer than Newton's step.
        room = squares - 2 * pull
        ratio = math.sqrt(squares / room) if room > 0 else _MOST_RATIO if pull > 0 else 1.0
        # θ can move only about as far as σ, so σ must not collapse while θ has much to gain.
        waiting = _PATIENCE * np.vdot(fixed, downhill) / start.weight
        floor = _LEAST_SCALE * start.rounding(point.theta)
        state, collapsed = self.state, scale <= 2 * floor and ratio < 1
        state.n_still = state.n_still + 1 if collapsed and waiting <= scale / 100 else 0
        if state.n_still >= _MOST_STILL:  # the rest of the way to σ = 0 is straight
            ratio = min(floor / _LEAST_SCALE / scale, 1.0)
            return Point(point.theta + (1 - ratio) * following, ratio * scale), 0.0
        if collapsed:
            return Point(point.theta + fixed, scale), math.inf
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
def _reweighted(
    edge: float, damping: float, margins: Floats, y: Floats, w: Floats, rows: Positions
) -> tuple[Floats, Floats]:
    """Return each stored row's clipped residual, and its weight in the Hessian."""
    clipped, weight = np.zeros(len(y)), np.zeros(len(y))
    for t in range(len(rows)):
        i = rows[t]
        r = y[i] - margins[t]
        weight[i] = w[i] * (1.0 if abs(r) <= edge else damping * edge / abs(r))
        clipped[i] = min(max(r, -edge), edge)
    return clipped, weight


@kernel
def _to_slopes(loss: HuberLoss, margins: Floats, y: Floats, w: Floats) -> tuple[Floats, float]:
    """Replace each margin by w·z. Return what `Derivatives.sums` gains, and Σ w·z."""
    total = squares = inliers = of_inliers = of_all = 0.0
    for t in range(len(margins)):
        value, slope = value_and_slope(loss, margins[t], y[t])
        inside = w[t] if abs(slope) < loss.epsilon else 0.0
        margins[t] = -slope * w[t]
        total, squares = total + w[t] * value, squares + w[t] * slope * slope
        inliers, of_inliers = inliers + inside, of_inliers - inside * slope
        of_all += margins[t]
    return np.array([total, squares, inliers, of_inliers]), of_all
