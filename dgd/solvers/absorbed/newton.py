"""Newton's method with absorbed effects: one pass for each iteration, and a solve in memory.

Margins are X̃·θ plus the effects, where X̃ is what the effects left of X under the last weights.
So each solve only corrects the one before, and may be rough until the last.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import eigh

from dgd.families.base import Family
from dgd.families.gaussian import Gaussian
from dgd.jit import kernel
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.tile import OFFSET
from dgd.solvers.absorbed.lanes import padded
from dgd.solvers.absorbed.projection import FLOOR, LevelSums, Partialled, Projection
from dgd.solvers.absorbed.schur import Schur
from dgd.solvers.absorbed.table import Panel, Table
from dgd.solvers.descent.separation import NoOptimum
from dgd.solvers.direct.equations import Equations, as_active_set
from dgd.solvers.monitor import Descent, Steps
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Iterate, Settings
from dgd.stats.gradient import derivatives
from dgd.stats.means import Means
from dgd.stats.moments import Triangle
from dgd.storage.records import record

_LOSS = "loss"  # an extra
_FIRST_ERROR, _ROUGHEST = 1e-4, 1e-2  # of a solve
_MOST_ITERATIONS = 1000  # likewise
_ROUNDING = 1e-13  # of a loss, as a share of it and of the rows' curvature
_LEAST_LEFT = 1e-10  # of a white column's squares, by a correction of the effects
_SHORTEST = 2**-30  # share of a step
_RESTLESS = 0.1  # a move of the margins that a last step has no other reason for than separation


@record("AbsorbedState", "coef effects loss move shift length size expected")
@dataclass
class AbsorbedState:
    """The point at which the next pass is made, and the step that led there."""

    coef: Floats
    effects: Floats  # as `Partialled` takes them
    loss: float = math.inf  # before that step: a sum, with the penalty
    move: Any = 0.0  # of the coefficients
    shift: Any = 0.0  # of the effects in the margin
    length: float = 1.0  # the share of the whole step that those are
    size: float = math.inf  # of the whole step, in margins
    expected: bool = False  # a last pass finds the effects under the curvature that errors assume


class AbsorbedNewton(Descent):
    state: AbsorbedState

    def __init__(
        self, objective: Objective, panel: Panel, settings: Settings, orders: Sequence[Indices]
    ) -> None:
        """Start as R's glm does, with a step from margins that are near each row's own y."""
        self._objective, self._panel, self._tol = objective, panel, settings.tol
        columns, family, p = objective.statistics().diagonal, objective.family, objective.n_features
        self._weight, self._spread = columns.means.weight, columns.means.spread(columns.squares)[:p]
        self._strengths = objective.penalty.strengths(self._weight, self._spread)
        first = objective.through(partial(_first_step, family, min(columns.means.values[p], 0.5)))
        first = replace(first, family=Gaussian(), penalty=Penalty())
        start = Projection.of(first, panel, _FIRST_ERROR, _MOST_ITERATIONS, orders)
        coef = self._strengths.box.clipped(start.equations.factorise(np.zeros(p))[1])[0]
        # Steps are measured against the first curvature, as all rows may lose theirs.
        self._scale = start.raw.means.weight
        self.dropped, self.schur = start.step.dropped, start.schur
        kind: Any = type(start.equations.moments)
        self._moments = Reduction("", partial(kind.zero, p + 1), kind.add, 8 * (p + 1) ** 2)
        self.state = AbsorbedState(coef, start.step.effects)

    def iterate(self) -> Iterate:
        return Iterate(np.append(self.state.coef, 0.0)[None])

    def step(self, most: int) -> Steps:
        state = self.state
        by_level = LevelSums.reduction(len(state.effects), len(state.coef))
        parts = [by_level, self._moments, Reduction("", Loss, Loss.add)]
        table, (found, moments, total) = self._panel.gather(self._working(), parts)
        loss, distance, norm = self._with_penalty(total), math.e, math.nan
        if loss <= state.loss + _ROUNDING * (state.loss + self._scale):
            state.loss = loss
            distance, norm = self._advance(table, found.sums, moments)
        else:
            state.length, state.move, state.shift = (
                state.length / 2,
                state.move / 2,
                state.shift / 2,
            )
            self._move(-1)
        loss, stalled = state.loss, state.length < _SHORTEST
        if distance <= 1 or most == 1 or stalled:  # the last point has had no pass yet
            loss = self._with_penalty(self._working().reduce(Reduction("loss", Loss, Loss.add)))
        return Steps(np.array([loss / self._weight]), np.array([norm]), distance, stalled)

    def _working(self) -> Objective:
        """Return the rows as the least squares of Newton's step from here."""
        view = self._objective.through(Partialled(self.state.effects, self.dropped, in_margin=True))
        observed = not self.state.expected
        return view.through(partial(_working, view.family, self.iterate().theta, observed))

    def _with_penalty(self, total: "Loss") -> float:
        return total.value + self._strengths.value(self.state.coef[None])

    def _advance(
        self, table: Callable[[], Table], sums: Floats, moments: Any
    ) -> tuple[float, float]:
        """Take Newton's step. Return the distance that it leaves, and the gradient's norm."""
        state, strengths, p = self.state, self._strengths, len(self.dropped)
        blocks = self.schur.blocks
        del self.schur  # so that there is one table at a time
        self.schur = Schur(self._panel, table(), sums[:, p + 1].copy(), blocks)
        equations = Equations(moments, p, False)
        # White columns have their errors in proportion, however nearly dependent they are.
        factor: Any = equations.factorise(np.zeros(p))[0]
        rows, rank = factor.rows(p), factor.rank
        whitening, ones = np.zeros((sums.shape[1], padded(rank + 1))), np.ones(rank)
        whitening[:p, :rank], whitening[p, rank] = factor.root(p), 1.0
        floor = np.append(FLOOR * ones, self._scale * max(FLOOR, (self._tol / 10) ** 2))
        solved, error = sums @ whitening, min(state.size**2, _ROUGHEST)
        explained = self.schur.solve(solved, np.append(ones, 0.0), floor, error, _MOST_ITERATIONS)

        sizes, vectors = eigh(np.eye(rank) - explained[:rank, :rank])
        root = np.sqrt(np.maximum(sizes, _LEAST_LEFT))[:, None] * vectors.T @ rows
        downhill = equations.cross[0] - explained[:rank, rank] @ rows - strengths.l2 * state.coef
        norm = np.linalg.norm(strengths.subgradient(state.coef, -downhill)) / self._weight
        state.move, state.shift = self._newton(root, downhill), solved[:, rank].copy()
        back = np.zeros(whitening.shape[::-1])
        back[:rank, :p], back[:rank, p] = rows, rows @ state.coef  # which leaves the margins alone
        state.effects += solved @ back
        if state.expected:
            return 0.0, float(norm)
        self._move(1)

        squares = abs(explained[rank, rank]) + np.sum((root @ state.move) ** 2)
        before, state.size, state.length = state.size, math.sqrt(squares / self._scale), 1.0
        return self._distance(before), float(norm)

    def _newton(self, root: Floats, downhill: Floats) -> Floats:
        """Return the step of the coefficients, whose Hessian is rootᵀ·root."""
        p, rows = len(downhill), np.pad(root, ((0, 1), (0, 0)))
        means = replace(Means.zero(p + 1), weight=self._scale)
        hessian = Triangle.of_rows(means, rows, np.zeros((len(rows), 1)), 0.0)
        factor = Equations(hessian, p, False).factorise(self._strengths.l2)[0]
        newton = (
            factor if self._objective.penalty.smooth else as_active_set(factor, self._strengths)
        )
        return newton.step(self.state.coef[None], downhill[None])[0]

    def _move(self, sign: int) -> None:
        state = self.state
        state.coef = self._strengths.box.clipped(state.coef + sign * state.move)
        state.effects[:, len(state.coef)] += sign * state.shift

    def _distance(self, before: float) -> float:
        """Return what the last step leaves, in units of `tol`, if steps shrink as they have."""
        size, objective = self.state.size, self._objective
        left = size * size / before if size < before < math.inf else size
        if objective.family.separation_message:  # rows on their way to a limit count squared
            left = min(left, 1e4 * size**2)
        if not (self._tol and self.schur.converged):
            return math.e
        move = objective.penalty.free_part(np.append(self.state.move, 0.0)[None])[0, :-1]
        running = np.abs(move) * self._spread > _RESTLESS
        if left <= min(self._tol, Settings.tol) and running.any():
            raise NoOptimum(running)
        if left <= self._tol and not objective.family.curves_as_expected:
            self.state.expected = True
            return math.e
        return left / self._tol


@dataclass
class Loss:
    value: float = 0.0

    def add(self, tile: Tile) -> None:
        self.value += tile.extras[_LOSS].sum()

    def merge(self, other: Self) -> None:
        self.value += other.value


def _working(family: Family, theta: Floats, observed: bool, tile: Tile) -> Tile:
    """Return compact rows as the weighted least squares of Newton's step, each with its loss."""
    loss, residual, weight = found = derivatives(tile, family, theta)
    if observed:
        weight[:] = family.observed_curvature(residual, weight)
    _as_least_squares(found, tile.weights)
    return replace(tile, y=residual[:, None], weight=weight, extras={**tile.extras, _LOSS: loss})


def _first_step(family: Family, centre: float, tile: Tile) -> Tile:
    tile = tile.compact()
    margins, offset = family.link(0.75 * tile.target(0) + 0.25 * centre), tile.offset
    theta = np.zeros((1, tile.X.shape[1] + 1))
    working = _working(family, theta, False, tile.with_extra(OFFSET, margins))
    return replace(
        working, y=working.y + (margins if offset is None else margins - offset)[:, None]
    )


@kernel
def _as_least_squares(derived: Floats, w: Floats) -> None:
    """Replace the loss, slope and curvature by w·loss, a finite residual and its weight."""
    for i in range(len(w)):
        sound = derived[0, i] < 1e100  # else the step is taken back
        curvature = max(derived[2, i], 1e-60) if sound else 1.0
        derived[0, i] = w[i] * derived[0, i] if sound else np.inf
        derived[1, i], derived[2, i] = (
            -derived[1, i] / curvature if sound else 0.0,
            w[i] * curvature,
        )
