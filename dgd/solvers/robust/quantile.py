"""Exact quantile regression in a few passes, each followed by a linear program in memory.

A pass finds the gradient and a sample of the rows. With each row standing for those that were
left out, the sample gives the loss's shape around that gradient, and its optimum is the next θ.

Once the move crosses only rows that were all kept, the program is solved with each row standing
for itself, as in Portnoy and Koenker's preprocessing. Its multipliers then solve the dual of the
whole problem, which bounds the loss from below. The last pass shows that θ attains that bound.

More rows may lie on the plane than memory holds. So the loss is rounded off within a narrow band
on the way, which gives those rows multipliers too. The bound is of the loss as it is.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dgd.families.quantile import Quantile
from dgd.rows import Floats
from dgd.solvers.monitor import Descent, Monitor, Steps
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import N_STRATA, Plan
from dgd.solvers.robust.reduced import Problem, Reduced, Step
from dgd.solvers.robust.start import LeastSquaresStart
from dgd.solvers.robust.strata import Leverage, Probe, Sample
from dgd.solvers.settings import Iterate
from dgd.storage.records import record

_BAND = 1e-6  # as a share of a typical residual
_LEAST_BAND = 1e4  # in rounding errors of a residual
_FAR = 100  # times a typical residual or the band, as the radius of a move
_PROGRAM_GAP = 1e-13  # as a share of the loss
_HEAD_ITERATIONS = 2
_GAP = 0.01  # the share of `tol` that the duality gap may be


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    descent = QuantileDescent(objective, plan)
    if plan.head:
        descent.start_from(QuantileDescent(replace(objective, rows=plan.head), plan))
    converged = monitor.descend(descent, plan.settings)
    start, theta = descent.start, descent.iterate().theta
    aliased = None if objective.penalty else start.factor.aliased(objective.n_features)
    return Solution(plan.settings.solver, theta, start.n_rows, converged, aliased=aliased)


@record("QuantileState", "probe radius theta loss smoothed bound")
@dataclass
class QuantileState:
    """Losses are sums over the rows, with the penalty."""

    probe: Probe  # the next pass
    radius: float  # of the next move
    theta: Floats  # the best so far
    loss: float = math.inf
    smoothed: float = math.inf
    bound: float = -math.inf  # which the probe's θ is expected to attain


class QuantileDescent(Descent):
    state: QuantileState

    def __init__(self, objective: Objective, plan: Plan) -> None:
        assert isinstance(objective.family, Quantile)
        self._objective, self._plan = objective, plan
        self.start = start = LeastSquaresStart.of(objective, plan.settings.start)
        equations, shape = start.equations, objective.shape
        free = np.append(equations.sizes > 0, objective.fit_intercept)
        theta = start.theta[0]
        if not objective.penalty:
            free[start.dependent] = False
        self._problem = Problem(
            objective.family.quantile,
            np.append(equations.strengths(objective.penalty).l1, 0.0),
            free,
            Leverage.of(objective.schema, equations.moments, start.centring.centre),
            shape.n_eliminated(smooth=True),
        )
        band = max(_BAND * start.rmse, _LEAST_BAND * start.rounding(theta))
        everything = np.full(N_STRATA, np.inf), np.empty(0, np.int64)
        probe = Probe(theta, band, 0, plan.sample_size, *everything)
        self.state = QuantileState(probe, 0.0, theta)

    def start_from(self, head: "QuantileDescent") -> None:
        """Start where a few steps on the first rows end, if those turn out to be like the rest."""
        for _ in range(_HEAD_ITERATIONS):
            head.step(1)
        probe, tau = head.state.probe, self._problem.quantile
        # No quantile is further than this from the mean (Cantelli).
        found = self.start.adopted(head.start, probe.theta[None], min(tau, 1 - tau) ** -0.5)
        if found is not None and self.state.probe.band <= _FAR * probe.band:  # it never widens
            # A row's leverage falls as the rows grow in number, so the limits hold as they are.
            self.state = QuantileState(replace(probe, theta=found[0]), 0.0, found[0])

    def iterate(self) -> Iterate:
        theta, start = self.state.theta[None], self.start
        penalised = self._objective.penalty
        return Iterate(start.centring.uncentred(theta) if penalised else start.shortest(theta))

    def step(self, most: int) -> Steps:
        state, problem, weight = self.state, self._problem, self.start.weight
        probe, nbytes = state.probe, self._objective.shape.sample_bytes(state.probe.size)
        sample = self._objective.reduce(
            Sample.reduction(probe, problem.quantile, problem.leverage, nbytes)
        )
        penalty = float(problem.l1 @ np.abs(probe.theta))
        loss, linear, squares = sample.sums.tolist()
        loss, smoothed = loss + penalty, linear - probe.band * squares / 2 + penalty
        rounding = weight * self.start.rounding(probe.theta) + 1e-14 * loss
        allowed = max(_GAP * self._plan.settings.tol * loss, rounding)
        distance = abs(loss - max(state.bound, 0.0)) / allowed
        better = loss <= state.loss + rounding or smoothed <= state.smoothed + rounding
        if better or distance <= 1:
            state.theta, state.loss, state.smoothed = probe.theta, loss, smoothed
        if distance > 1 and (shift := self._first_shift(sample)):
            theta = np.append(probe.theta[:-1], probe.theta[-1] + shift)
            band = self._band(sample.parts[0].y, theta)
            state.probe = replace(probe, theta=theta, band=band, seed=1)
            state.loss = state.smoothed = math.inf  # the sample may have misjudged it
        elif distance > 1 and better:
            self._advance(sample)
        elif distance > 1:
            self._retreat()
        norm = 0.0 if distance <= 1 else np.linalg.norm(sample.slope * problem.free) / weight
        return Steps(np.array([state.loss / weight]), np.array([norm]), distance)

    def _first_shift(self, sample: Sample) -> float:
        """Return the move of the intercept from the mean to the quantile, unless it is short.

        A sample tells little of the loss beyond a move that crosses most of the rows on one side.
        """
        (rows,), tau = sample.parts, self._problem.quantile
        off = abs(sample.slope[-1]) / self.start.weight
        if self.state.probe.seed or not self._problem.free[-1] or off < min(tau, 1 - tau) / 4:
            return 0.0
        weights = rows.weight / sample.chances
        return float(np.quantile(rows.residual, tau, weights=weights, method="inverted_cdf"))

    def _advance(self, sample: Sample) -> None:
        """Aim the next pass at the optimum of the sample's problem."""
        state, tau, probe = self.state, self._problem.quantile, self.state.probe
        (rows,), step = sample.parts, self._step(sample)
        # The rows that hold the plane in place could be lost in a crowd of ties.
        inside = np.abs(step.multipliers - tau + 0.5) < 0.5 - 1e-6 * tau * (1 - tau)
        holding = np.flatnonzero(inside & (sample.chances == 1))
        holding = holding[np.argsort(-rows.leverage[holding], kind="stable")[: probe.size // 2]]
        band = self._band(rows.y, step.theta)
        limits = sample.next_limits(probe.size, step.spread / probe.band)
        state.bound = step.bound
        if band < probe.band:  # the step is no more accurate than its band allows
            state.bound, state.smoothed, limits = -math.inf, state.loss, limits + np.inf
        pinned = np.sort(rows.number[holding])
        state.probe = Probe(step.theta, band, probe.seed + 1, probe.size, limits, pinned)

    def _step(self, sample: Sample) -> Step:
        """Return the exact step if the sample is likely to hold all that it needs, or a guess."""
        state, probe, (rows,), chances = self.state, self.state.probe, sample.parts, sample.chances
        gap = _PROGRAM_GAP * state.loss
        reduced, weights = Reduced(self._problem, probe, sample, gap), rows.weight / chances
        far = _FAR * max(state.loss / self.start.weight, probe.band)
        far /= min(self._problem.quantile, 1 - self._problem.quantile)
        if len(chances) == self.start.n_rows and not state.radius:
            state.radius = far
            return reduced.solve(rows.weight, 0.0, far)
        # The sample's own error is larger than a rough step's, but ties need a step to be exact.
        tied = 2 * len(np.unique(rows.y)) < len(rows.y)
        rough = math.inf if tied else _FAR * probe.band
        guess = reduced.solve(weights, probe.band, state.radius or far, rough)
        guess = replace(guess, bound=-math.inf)
        state.radius = max(4 * guess.size, state.radius / 4, _FAR * probe.band)
        if (np.abs(guess.multipliers - reduced.multipliers) > chances / 2)[chances < 1].any():
            return guess
        exact = reduced.solve(rows.weight, 0.0, max(far, state.radius))
        return exact if exact.bound > -math.inf else guess

    def _retreat(self) -> None:
        """Go back most of the way, and take a larger sample there."""
        state, probe = self.state, self.state.probe
        size = max(min(2 * probe.size, self._objective.shape.largest_stratum), probe.size)
        theta = state.theta + (probe.theta - state.theta) / 4
        state.radius, state.bound = max(state.radius / 8, _FAR * probe.band), -math.inf
        limits = probe.limits + np.inf
        state.probe = replace(probe, theta=theta, seed=probe.seed + 1, size=size, limits=limits)

    def _band(self, y: Floats, theta: Floats) -> float:
        """Return the next band. It seldom changes, as that upsets the multipliers of ties."""
        values, band = np.unique(y), self.state.probe.band
        spread = float(np.median(np.abs(values - np.median(values)))) or math.inf
        wanted = _BAND * min(spread, self.state.loss / self.start.weight)
        wanted = max(wanted, _LEAST_BAND * self.start.rounding(theta))
        return wanted if wanted < band / 16 else band
