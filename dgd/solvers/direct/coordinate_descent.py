"""Minimise ½·cᵀ(XᵀX)c − bᵀc + penalty(c), where the penalty has an L1 part or bounds.

Coordinate descent finds which are zero or at a bound. Where correlated columns slow it down, the
others are solved for directly.
"""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows import Floats
from dgd.solvers.direct.updating import UpdatedCholesky
from dgd.solvers.penalty import Box, Strengths
from dgd.stats.moments import reciprocal

TOLERANCE = 1e-13  # of a move, as a share of y's norm
_SWEEPS, _ROUNDS = 60, 200
_BRIEF_SWEEPS, _BRIEF_ROUNDS = 1, 10  # once a direct solve costs only a few sweeps
_NEAR = 1e4  # tolerances, within which a zero coefficient may be wrongly so


class Lasso:
    """Solves with one XᵀX, which it overwrites. `size` is each column's norm, or 0 to omit it."""

    def __init__(self, gram: Floats, size: Floats) -> None:
        self._size = size
        self._unit = reciprocal(size)
        self._unit_squared = self._unit**2
        gram *= self._unit
        gram *= self._unit[:, None]
        self._H = np.ascontiguousarray(gram)
        self._factor = UpdatedCholesky(self._H)
        self._scaled = cache(partial(Box.scaled, sizes=size))

    def solve(
        self,
        cross: Floats,
        norm: float,
        strengths: Strengths,
        start: Floats,
        tolerance: float = TOLERANCE,
    ) -> tuple[Floats, bool]:
        """Return the coefficients, and whether they settled to `tolerance` times y's `norm`."""
        unit, box = self._unit, self._scaled(strengths.box)
        b, l1, l2 = cross * unit, strengths.l1 * unit, strengths.l2 * self._unit_squared
        c = start * self._size
        for done in range(_ROUNDS):
            most = _BRIEF_SWEEPS if done < _BRIEF_ROUNDS and self._factor.has(l2) else _SWEEPS
            if settled := _sweep(self._H, b, l1, l2, box.low, box.high, c, tolerance, norm, most):
                break
            self._solve_active(b, Strengths(l1, l2, box), c)
        return strengths.box.unscaled(c, box, unit), settled

    def support(
        self,
        cross: Floats,
        norm: Floats | float,
        strengths: Strengths,
        coef: Floats,
        tolerance: float = TOLERANCE,
    ) -> NDArray[np.bool_]:
        """Mark the coefficients that are not held at a kink, or are on the brink of leaving it."""
        pull = cross * self._unit - np.tensordot(coef * self._size, self._H, 1)
        pull -= coef * strengths.l2 * self._unit
        own, brink = replace(strengths, l1=strengths.l1 * self._unit), _NEAR * tolerance * norm
        rises, falls = own.subgradient(coef, -pull - brink), own.subgradient(coef, brink - pull)
        return ~strengths.at_kink(coef) | (rises < 0) | (falls > 0)

    def _solve_active(self, b: Floats, strengths: Strengths, c: Floats) -> None:
        """Go to the optimum for the present signs, dropping each coefficient that meets a kink."""
        l1, l2 = strengths.l1, strengths.l2
        while len(active := np.flatnonzero(~strengths.at_kink(c))):
            moved = c + self._factor.solve(active, l2, b - self._H @ c - l2 * c - l1 * np.sign(c))
            c[:] = strengths.until_a_kink(c, moved)
            if np.array_equal(c, moved):
                return


@kernel
def _sweep(
    H: Floats,
    b: Floats,
    l1: Floats,
    l2: Floats,
    low: Floats,
    high: Floats,
    c: Floats,
    tolerance: float,
    norm: float,
    most: int,
) -> bool:
    """Sweep over `c` in place, at `most` so often. Return whether all moves became small."""
    residual, tol = b.copy(), tolerance * norm  # b − H·c
    for j in range(len(c)):
        if c[j]:
            tol = max(tol, tolerance * (norm + abs(c[j])))
            for k in range(len(c)):
                residual[k] -= c[j] * H[j, k]
    for _ in range(most):
        largest = 0.0
        for j in range(len(c)):
            curvature = H[j, j] + l2[j]
            free = residual[j] + H[j, j] * c[j]
            size = abs(free) - l1[j]
            new = np.copysign(size, free) / curvature if size > 0 and H[j, j] > 0 else 0.0
            new = min(max(new, low[j]), high[j])
            move = new - c[j]
            if move:
                c[j] = new
                largest = max(largest, abs(move) * np.sqrt(curvature))
                for k in range(len(c)):
                    residual[k] -= move * H[j, k]
        if largest <= tol:
            return True
    return False
