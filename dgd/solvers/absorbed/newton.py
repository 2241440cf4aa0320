"""Newton's method with absorbed effects: one pass for each iteration, and a solve in memory.

Margins are X̃·θ plus the effects, where X̃ is what the effects left of X under the last weights.
So each solve only corrects the one before, and may be rough until the last.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import eigh

from dgd.families.base import Family
from dgd.families.gaussian import Gaussian
from dgd.jit import kernel
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.tile import OFFSET, zeros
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
_SHORTEST = 2**-30  # share of a step
_RESTLESS = 0.1  # a move of the margins that a last step has no other reason for than separation


@record("AbsorbedState", "coef effects loss move shift length size slow")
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
    slow: bool = False  # as `Schur` found


class AbsorbedNewton(Descent):
    state: AbsorbedState

    def __init__(
        self, objective: Objective, panel: Panel, settings: Settings, orders: Sequence[Indices]
    ) -> None:
        """Start as R's glm does, with a step from margins that are near each row's own y."""
        self._objective, self._panel, self._settings = objective, panel, settings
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
        self.state = AbsorbedState(coef, start.step.effects, slow=start.schur.slow)

    def iterate(self) -> Iterate:
        return Iterate(np.append(self.state.coef, 0.0)[None])

    def step(self, most: int) -> Steps:
        state, objective, theta = self.state, self._objective, self.iterate().theta
        view = objective.through(Partialled(state.effects, self.dropped, in_margin=True))
        parts = [
            LevelSums.reduction(len(state.effects), len(state.coef)),
            self._moments,
            Reduction("", Loss, Loss.add),
        ]
        working = view.through(partial(_working, objective.family, theta))
        table, (by_level, moments, total) = self._panel.gather(working, parts)
        loss, distance, norm = total.value + self._strengths.value(theta[:, :-1]), math.e, math.nan
        if loss <= state.loss * (1 + 1e-12) + 1e-15 * self._weight:
            state.loss = loss
            distance, norm = self._advance(table(), by_level.sums, moments)
        else:
            state.length /= 2
            self._move(-state.move / 2, -state.shift / 2)
            state.move, state.shift = -state.move, -state.shift
        if distance <= 1 or most == 1 or state.length < _SHORTEST:
            loss = self._last_loss()
        return Steps(
            np.array([loss if distance <= 1 or most == 1 else state.loss]) / self._weight,
            np.array([norm]),
            distance,
            stalled=state.length < _SHORTEST,
        )

    def _advance(self, table: Table, sums: Floats, moments: Any) -> tuple[float, float]:
        """Take Newton's step. Return the distance that it leaves, and the gradient's norm."""
        state, strengths, tol, p = (
            self.state,
            self._strengths,
            self._settings.tol,
            len(self.dropped),
        )
        del self.schur  # which frees the last table
        self.schur = Schur(self._panel, table, sums[:, p + 1].copy(), state.slow)
        equations, weight = Equations(moments, p, False), moments.means.weight
        # White columns have their errors in proportion, however nearly dependent they are.
        factor: Any = equations.factorise(np.zeros(p))[0]
        rows, rank = factor.rows(p), factor.rank
        whitening, ones = np.zeros((sums.shape[1], padded(rank + 1))), np.ones(rank)
        whitening[:p, :rank], whitening[p, rank] = factor.root(p), 1.0
        floor = np.append(FLOOR * ones, weight * max(FLOOR, (tol / 10) ** 2))
        solved, error = sums @ whitening, min(state.size**2, _ROUGHEST)
        explained = self.schur.solve(solved, np.append(ones, 0.0), floor, error, _MOST_ITERATIONS)
        sizes, vectors = eigh(np.eye(rank) - explained[:rank, :rank])
        root = np.sqrt(np.maximum(sizes, 1e-10))[:, None] * vectors.T @ rows
        downhill = equations.cross[0] - explained[:rank, rank] @ rows - strengths.l2 * state.coef
        means = replace(Means.zero(p + 1), weight=weight, count=moments.means.count)
        hessian = Triangle.of_rows(
            means, np.pad(root, ((0, 1), (0, 0))), zeros(rank + 1)[:, None], 0.0
        )
        factor = Equations(hessian, p, False).factorise(strengths.l2)[0]
        newton = factor if self._objective.penalty.smooth else as_active_set(factor, strengths)
        move = newton.step(state.coef[None], downhill[None])[0]

        back = np.zeros(whitening.shape[::-1])
        back[:rank, :p], back[:rank, p] = rows, rows @ state.coef  # which leaves the margins alone
        state.effects += solved @ back
        self._move(move, solved[:, rank].copy())
        size = math.sqrt((abs(explained[rank, rank]) + np.sum((root @ move) ** 2)) / self._scale)
        shrinking = size / state.size if state.size < math.inf else 1.0
        state.size, state.length, state.slow = size, 1.0, self.schur.slow
        left = size * min(shrinking, 1.0)
        if self._objective.family.separation_message:  # rows on their way to a limit count squared
            left = min(left, 1e4 * size**2)
        distance = left / tol if tol and self.schur.converged else math.e
        running = np.abs(self._objective.penalty.free_part(np.append(move, 0.0)[None])[0, :-1])
        if distance <= 1 and left <= 1e-9 and (running := running * self._spread > _RESTLESS).any():
            raise NoOptimum(running)
        gradient = strengths.subgradient(state.coef - move, -downhill)
        return distance, float(np.linalg.norm(gradient)) / self._weight

    def _move(self, move: Floats, shift: Floats) -> None:
        state = self.state
        state.coef, state.move, state.shift = (
            self._strengths.box.clipped(state.coef + move),
            move,
            shift,
        )
        state.effects[:, len(move)] += shift

    def _last_loss(self) -> float:
        step, theta = Partialled(self.state.effects, self.dropped, True), self.iterate().theta
        working = self._objective.through(step).through(
            partial(_working, self._objective.family, theta)
        )
        total = working.reduce(Reduction("loss", Loss, Loss.add))
        return total.value + self._strengths.value(theta[:, :-1])


@dataclass
class Loss:
    value: float = 0.0

    def add(self, tile: Tile) -> None:
        self.value += tile.extras[_LOSS].sum()

    def merge(self, other: Self) -> None:
        self.value += other.value


def _working(family: Family, theta: Floats, tile: Tile) -> Tile:
    """Return compact rows as the weighted least squares of Newton's step, each with its loss."""
    loss, residual, weight = found = derivatives(tile, family, theta)
    _as_least_squares(found, tile.weights)
    return replace(tile, y=residual[:, None], weight=weight, extras={**tile.extras, _LOSS: loss})


def _first_step(family: Family, centre: float, tile: Tile) -> Tile:
    tile = tile.compact()
    margins, offset = family.link(0.75 * tile.target(0) + 0.25 * centre), tile.offset
    theta = np.zeros((1, tile.X.shape[1] + 1))
    working = _working(family, theta, tile.with_extra(OFFSET, margins))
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
