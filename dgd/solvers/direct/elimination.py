"""A factor of XᵀX that eliminates a large category first, because its block is diagonal.

With G that block and C its border, what is left to factor is the head's XᵀX − CᵀG⁻¹C.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import qr

from dgd.rows import Floats
from dgd.solvers.direct import factors
from dgd.stats.moments import Arrowhead, reciprocal


@dataclass(frozen=True)
class LevelsInverse:
    """G⁻¹ = diag(inverse) + update·updateᵀ. The update comes from centring."""

    inverse: Floats
    update: Floats

    @classmethod
    def of(cls, moments: Arrowhead, fit_intercept: bool, ridge: Floats) -> Self:
        weights, total = moments.weights, moments.means.weight
        inverse = reciprocal(np.where(weights > 0, weights + ridge, 0.0))
        if not fit_intercept:
            return cls(inverse, np.zeros(len(ridge)))
        # total − Σ w²/(w + ridge), as Sherman and Morrison have it, without the cancellation
        rest = max(total - weights.sum(), 0.0) + (weights * inverse) @ ridge
        return cls(inverse, weights * inverse / np.sqrt(max(float(rest), 1e-15 * total)))

    def __call__(self, rows: Floats) -> Floats:
        return rows * self.inverse + (rows @ self.update)[:, None] * self.update


@dataclass(frozen=True)
class Eliminated:
    """A factor with the methods of `Factor`, for the head's features followed by the levels."""

    head: factors.Factor
    levels: LevelsInverse
    coupling: Floats  # CᵀG⁻¹

    @classmethod
    def of(
        cls,
        moments: Arrowhead,
        fit_intercept: bool,
        ridge: Floats,
        among: NDArray[np.bool_] | None = None,
    ) -> Self:
        """Factor it. Of the head's features, only those `among` count."""
        h = moments.levels.start
        levels = LevelsInverse.of(moments, fit_intercept, ridge[h:])
        border = moments.border[:, :h].T
        if not fit_intercept:
            border = border + np.outer(moments.means.values[:h], moments.weights)
        coupling = levels(border)
        head = factors.by_cholesky(
            moments.head,
            fit_intercept,
            ridge[:h],
            True,
            coupling @ border.T,
            among is None or among[:h],
        )
        assert head is not None
        return cls(head, levels, coupling)

    @property
    def condition(self) -> float:
        return self.head.condition

    @property
    def error(self) -> float:
        return self.head.error

    @property
    def rank(self) -> int:
        return self.head.rank + int(np.count_nonzero(self.levels.inverse))

    def solve(self, right_sides: Floats) -> Floats:
        for_head, for_levels = np.hsplit(right_sides, [len(self.coupling)])
        head = self.head.solve(for_head - for_levels @ self.coupling.T)
        return np.hstack([head, self.levels(for_levels) - head @ self.coupling])

    def root(self, n_features: int) -> Floats:
        head, h = self.head.root(len(self.coupling)), len(self.coupling)
        levels = np.column_stack([np.diag(np.sqrt(self.levels.inverse)), self.levels.update])
        return np.block([[head, np.zeros((h, levels.shape[1]))], [-self.coupling.T @ head, levels]])

    def null_vectors(self, n_features: int) -> Floats:
        head = self.head.null_vectors(len(self.coupling))
        levels = -head @ self.coupling
        levels[np.abs(levels) < 1e-8 * np.abs(levels).max(axis=1, keepdims=True)] = 0.0
        levels[np.abs(levels) < 1e-10 * (np.abs(head) @ np.abs(self.coupling))] = 0.0
        return np.hstack([head, levels])

    def aliased(self, n_features: int) -> NDArray[np.bool_]:
        levels = self.null_vectors(n_features)[:, len(self.coupling) :].any(axis=0)
        return np.append(self.head.aliased(len(self.coupling)), levels)

    def shortest(self, coef: Floats) -> Floats:
        null = self.null_vectors(coef.shape[1])
        if not len(null):
            return coef
        Q = qr(null.T, mode="economic", check_finite=False)[0]
        return coef - coef @ Q @ Q.T

    def step(self, coef: Floats, downhill: Floats) -> Floats:
        return self.shortest(self.solve(downhill))
