"""Quantile regression on rows in memory, by Mehrotra's primal-dual interior-point method.

It solves the dual program, which has a multiplier b for each row:

    maximise Σ b·r − ½·softness·b²   such that   Aᵀb = balance   and   low ≤ b ≤ high.

The multipliers of the equations are the coefficients Δ of the fit of r on A.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from dgd.rows import Floats
from dgd.stats.means import EPSILON

_MOST_ITERATIONS = 500
_INERTIA = 1e-3
_TO_BOUNDARY = 0.995
_ROUGH = 0.02  # the error of a rough Δ, as a share of it


@dataclass(frozen=True)
class Matrix:
    """Dense columns beside sparse ones. No row has more than one of the last `n_levels`."""

    dense: Floats
    sparse: Any  # a scipy CSR array
    n_levels: int

    def times(self, coef: Floats) -> Floats:
        d = self.dense.shape[1]
        result = self.dense @ coef[:d]
        return result + self.sparse @ coef[d:] if self.sparse.nnz else result

    def sums(self, factors: Floats) -> Floats:
        """Return Aᵀ·factors."""
        return np.concatenate([factors @ self.dense, self._transposed @ factors])

    def inverse(self, weights: Floats, ridge: float) -> Callable[[Floats], Floats]:
        """Return a function that solves (AᵀWA + ridge)·x = b. It eliminates the levels first."""
        weighted = self.dense * (roots := np.sqrt(weights)[:, None])
        gram = weighted.T @ weighted  # half a product's work
        if not self.sparse.shape[1]:
            return _cholesky(gram + ridge * np.eye(len(gram)), gram.diagonal())
        h, columns = self.sparse.shape[1] - self.n_levels, self._transposed.copy()
        columns.data *= weights[columns.indices]
        mixed, pairs = self._transposed @ (weighted * roots), columns @ self.sparse
        head = np.block([[gram, mixed[:h].T], [mixed[:h], pairs[:h, :h].toarray()]])
        head[np.diag_indices_from(head)] += ridge
        border, levels = np.hstack([mixed[h:], pairs[h:, :h].toarray()]), pairs.diagonal()[h:]
        levels += ridge
        coupling = border / levels[:, None]
        solve_head = _cholesky(head - border.T @ coupling, head.diagonal())

        def solve(right: Floats) -> Floats:
            first, last = np.split(right, [len(head)])
            first = solve_head(first - last @ coupling)
            return np.concatenate([first, last / levels - coupling @ first])

        return solve

    @cached_property
    def _transposed(self) -> Any:
        return self.sparse.T.tocsr()


def _cholesky(matrix: Floats, sizes: Floats) -> Callable[[Floats], Floats]:
    """Return a solver. A ridge of the size of rounding stills the directions that lack rows."""
    if not len(matrix):
        return lambda right: right
    for ridge in EPSILON * 10.0 ** np.arange(1, 17):
        R, failed = lapack.dpotrf(matrix + np.diag(ridge * sizes))
        if not failed:
            break
    return lambda right: lapack.dpotrs(R, right)[0]


@dataclass(frozen=True)
class Program:
    A: Matrix
    r: Floats
    low: Floats
    high: Floats
    softness: Floats
    balance: Floats
    resolution: float  # a residual so small that its row need not be held any more firmly

    def solve(
        self, tolerance: float, imbalance: Floats, far: float = np.inf
    ) -> tuple[Floats, Floats | None]:
        """Return Δ and b, with a duality gap of `tolerance` a row, and Aᵀb within `imbalance`.

        A Δ that moves the rows by more than `far` is found only roughly, and without b.
        """
        width = self.high - self.low
        # b is `room[0]` above its lower bound and `room[1]` below its upper one. At the optimum
        # `parts` has the negative and the positive part of each residual.
        # Heavy rows get more of the barrier, or they would block every step.
        shares = np.sqrt(np.where(self.low * self.high < 0, width, np.median(width)))
        shares /= shares.mean()
        room, parts = np.array([-self.low, self.high]), np.maximum([-self.r, self.r], 0)
        gap = max(np.vdot(room, parts) / room.size, tolerance)
        # Start at Δ = 0, with the b for which each product of room and part is its share.
        t = np.abs(self.r) * width / (2 * gap * shares)
        near = width / (1 + t + np.hypot(1, t))
        room = np.where(self.r < 0, [near, width - near], [width - near, near])
        parts = gap * shares / room
        coef = np.zeros(len(self.balance))
        for _ in range(_MOST_ITERATIONS):
            gap = np.vdot(room, parts) / room.size
            excess = self.A.sums(self.low + room[0]) - self.balance
            if gap <= tolerance * (1 if (np.abs(excess) <= imbalance).all() else 1e-6):
                break
            newton = self._newton(coef, room, parts, excess)
            d_coef, d_room, d_parts = newton(-parts)
            if far < np.inf:
                moved, left = (_size(self.A.times(each), shares) for each in (coef, d_coef))
                if moved > max(far, left / _ROUGH):
                    return coef + d_coef, None
            primal, dual = _length(room, d_room), _length(parts, d_parts)
            ahead = np.vdot(room + primal * d_room, parts + dual * d_parts) / room.size
            target = shares * gap * (ahead / gap) ** 3 - d_room * d_parts
            d_coef, d_room, d_parts = newton(target / room - parts)
            room += _length(room, d_room, _TO_BOUNDARY) * d_room
            parts += (length := _length(parts, d_parts, _TO_BOUNDARY)) * d_parts
            coef += length * d_coef
        return coef, self.low + room[0]

    @cached_property
    def _yielding(self) -> Floats:
        """The least inverse weight of a row. Without it heavy rows drown the others in AᵀWA."""
        return self.softness + self.resolution / (self.high - self.low)

    @cached_property
    def _inertia(self) -> float:
        """A curvature far below a row's. Without it rounding moves Δ where the loss is flat."""
        return _INERTIA * float((self.high - self.low).min() / np.abs(self.r).max())

    def _newton(
        self, coef: Floats, room: Floats, parts: Floats, excess: Floats
    ) -> Callable[[Floats], tuple[Floats, Floats, Floats]]:
        """Return Newton's step as a function of the change in room·parts, divided by `room`."""
        A, b, ratios = self.A, self.low + room[0], parts / room
        weights = 1 / (self._yielding + ratios[0] + ratios[1])
        unexplained = self.r - A.times(coef) - self.softness * b + parts[0] - parts[1]
        solve = A.inverse(weights, self._inertia)

        def step(change: Floats) -> tuple[Floats, Floats, Floats]:
            pull = weights * (unexplained + change[0] - change[1])
            d_coef = solve(A.sums(pull) + excess)
            d_b = pull - weights * A.times(d_coef)
            d_room = np.array([d_b, -d_b])
            return d_coef, d_room, change - ratios * d_room

        return step


def _size(values: Floats, roots: Floats) -> float:
    """Return the root mean square, for weights of which `roots` are the square roots."""
    return float(np.linalg.norm(values * roots) / np.linalg.norm(roots))


def _length(values: Floats, step: Floats, most: float = 1.0) -> float:
    """Return the largest share of `step`, up to 1, that takes at `most` so much of each value."""
    return most / max(-float((step / values).min()), most)
