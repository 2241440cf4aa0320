"""The lasso from a triangular factor, for columns that XᵀX can hardly tell apart.

It is Lawson and Hanson's active-set method, with signs and bounds. It solves for a step from a
gradient, so a more precise gradient gives a more precise answer.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import cho_solve, qr, qr_delete, solve_triangular

from dgd.rows import Floats
from dgd.solvers.direct.factors import Factor
from dgd.solvers.penalty import Strengths
from dgd.stats.means import EPSILON
from dgd.stats.moments import reciprocal

_ROUNDING = 8 * EPSILON  # of a column of length 1
_TIE = 1e-9  # the share by which a dependent column has to be cheaper than those it stands for
_CHANGES_PER_COLUMN = 20


class ActiveSet:
    """Minimises ½·δᵀHδ − downhill·δ + l1·|coef + δ|, where `factor` is that of H."""

    def __init__(self, factor: Factor, strengths: Strengths) -> None:
        columns = factor.rows(len(strengths.l1))
        self._size = np.linalg.norm(columns, axis=0)
        self._unit = reciprocal(self._size)
        columns *= self._unit
        self._columns, self._box = columns, strengths.box
        l1, box = strengths.l1 * self._unit, strengths.box.scaled(self._size)
        self._scaled = replace(strengths, l1=l1, box=box)
        self.settled = True  # whether the latest steps met the conditions of an optimum

    def step(self, coef: Floats, downhill: Floats) -> Floats:
        """Return δ, for each row of `coef` and `downhill`."""
        steps, self.settled = np.empty(coef.shape), True
        for step, start, pull in zip(steps, coef, downhill, strict=True):
            walk = _Walk(self._columns, self._scaled, start * self._size)
            self.settled &= walk.run(pull * self._unit)
            kinks = self._box.unscaled(walk.kinks, self._scaled.box, self._unit)
            step[:] = np.where(walk.signs == 0, kinks - start, walk.moved * self._unit)
        return steps


class _Walk:
    """The way from `start` to the optimum. Q·R is the active columns, which are independent.

    The others have a sign of 0, and rest at their `kinks`: zero or a bound.
    """

    def __init__(self, columns: Floats, strengths: Strengths, start: Floats) -> None:
        self._columns, self._l1, self._box, self._start = (
            columns,
            strengths.l1,
            strengths.box,
            start,
        )
        self._lenient = replace(strengths, l1=strengths.l1 * (1 + _ROUNDING))
        bounded = (start <= self._box.low) | (start >= self._box.high)
        self.kinks = self._box.clipped(np.where(bounded, start, 0.0))
        given = np.flatnonzero((start != 0) & ~bounded)
        Q, R, pivots = qr(columns[:, given], mode="economic", pivoting=True)
        rank = int(np.argmin(np.append(np.abs(R.diagonal()) > _ROUNDING * len(given), False)))
        self._Q, self._R, self._active = Q[:, :rank], R[:rank, :rank], given[pivots[:rank]]
        self.signs = np.zeros(len(start))
        self.signs[self._active] = np.sign(start[self._active])
        self.moved = np.where(self.signs == 0, self.kinks - start, 0.0)

    def run(self, downhill: Floats) -> bool:
        """Go to the optimum, and return whether that ended by itself."""
        columns, l1 = self._columns, self._l1
        tried = np.zeros(len(l1), bool)  # since the loss last fell

        def pull() -> Floats:
            return downhill - columns @ self.moved @ columns

        self._descend(pull())
        for _ in range(_CHANGES_PER_COLUMN * len(l1) + 1):
            excess = -self._lenient.subgradient(self.kinks, -pull())
            excess[tried | (self.signs != 0)] = 0.0
            if not excess[j := int(np.abs(excess).argmax())]:
                return True
            before = self.kinks[j]
            if self._take_in(j, np.sign(excess[j])):
                self._descend(pull())
            tried[j] = True
            if self.signs[j] or self.kinks[j] != before:
                tried[:] = False
        return False

    def _descend(self, pull: Floats) -> None:
        """Go to the optimum for the present signs, dropping each coefficient that meets a kink."""
        slope = (pull - self._l1 * self.signs)[self._active]
        while len(slope):
            share, at = self._move(cho_solve((self._R, False), slope, check_finite=False), 1.0)
            if at is None:
                return
            slope = np.delete((1 - share) * slope, at)

    def _move(self, direction: Floats, most: float) -> tuple[float, int | None]:
        """Go at most so far. Return how far it was, and the place of a column that dropped out."""
        active = self._active
        ends = self._ends(active, self.signs[active], direction)
        room = np.maximum(
            (ends - (self._start + self.moved)[active]) * np.where(direction > 0, 1, -1), 0.0
        )
        shares = np.divide(
            room, abs(direction), out=np.full(len(room), np.inf), where=direction != 0
        )
        share = float(shares.min(initial=most))
        self.moved[active] += share * direction
        if share == most:
            return share, None
        at = int(shares.argmin())
        self._rest(active[at], ends[at])
        Q, R = qr_delete(self._Q, self._R, at, which="col", check_finite=False)
        self._active, rank = np.delete(active, at), len(active) - 1
        self._Q, self._R = Q[:, :rank], R[:rank]
        return share, at

    def _ends(self, columns: Any, signs: Any, direction: Any) -> Floats:
        """Return the kinks that coefficients of these signs meet first, in these directions."""
        ends = np.where(direction > 0, self._box.high[columns], self._box.low[columns])
        return np.where((signs * direction < 0) & (signs * ends < 0), 0.0, ends)

    def _rest(self, j: int, kink: float) -> None:
        self.signs[j], self.kinks[j], self.moved[j] = 0.0, kink, kink - self._start[j]

    def _take_in(self, j: int, way: float) -> bool:
        """Make column j active. A dependent one can only replace another, if that costs less."""
        sign = np.sign(self.kinks[j]) or way
        if (combination := self._append(j)) is not None:
            l1, direction = self._l1[self._active], -way * combination
            saved = -(l1 * self.signs[self._active]) @ direction - self._l1[j] * sign * way
            if saved <= _TIE * (l1 @ np.abs(direction)):
                return False
            end = float(self._ends(j, sign, way))
            share, dropped = self._move(direction, abs(end - self.kinks[j]))
            if dropped is None:
                self._rest(j, end)
                return True
            if self._append(j) is not None:  # the one that left had no real part in it
                return True
            self.moved[j] += way * share
        self.signs[j] = sign
        return True

    def _append(self, j: int) -> Floats | None:
        """Add column j to Q·R, or return it as a combination of the active columns."""
        Q, rest, inside = self._Q, self._columns[:, j], np.zeros(len(self._active))
        for _ in range(2):  # Gram and Schmidt's second round wins back the first one's digits
            inside, rest = inside + rest @ Q, rest - Q @ (rest @ Q)
        combination = solve_triangular(self._R, inside, check_finite=False)
        if (length := np.linalg.norm(rest)) <= _ROUNDING * (1 + np.abs(combination).sum()):
            return combination
        self._Q, self._active = np.column_stack([Q, rest / length]), np.append(self._active, j)
        self._R = np.column_stack([np.pad(self._R, ((0, 1), (0, 0))), np.append(inside, length)])
        return None
