"""A ridge on top of a QR factor, for columns that may depend on each other.

Dependent columns share an effect at the least penalty. So their coefficients are shares·u, with a
coordinate u for each effect and the penalty ‖u‖². Factoring all columns anew with the ridge would
let their rounding decide, wherever it rivals the ridge.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from dgd.rows import Floats, Indices
from dgd.solvers.direct.factors import Factor, accuracy_of_qr, graded_qr
from dgd.stats.gram import add_to_triangle


@dataclass(frozen=True)
class Shared:
    """A factor with the methods of `Factor`, for right sides that are combinations of the rows."""

    plain: Factor  # without the ridge
    inner: Factor  # with it, and with u in the places of the first of `sharing`
    sharing: Indices  # the columns that take part in a dependence, with those of the basis first
    shares: Floats
    effects: Floats  # the triangle Rᵀ that takes u to its effects on the scaled basis at `places`
    places: Indices
    condition: float = 1.0
    error: float = 0.0

    @classmethod
    def fit(cls, plain: Factor, projected: Floats, ridge: Floats) -> tuple[Self, Floats]:
        """Return the factor and the solution, from the factor and Qᵀy without a ridge."""
        (involved, sharing, system), r, p = plain.dependences(), plain.rank, len(ridge)
        roots = np.sqrt(ridge[sharing])[:, None]
        Q, R, pivots = graded_qr(system / roots)
        del system
        triangle = np.zeros((r + 1, r + projected.shape[1]), order="F")
        triangle[range(r), range(r)] = np.sqrt(ridge[plain.basis])
        triangle[involved, involved] = 1.0
        if r:
            rows = np.asfortranarray(np.hstack([np.triu(plain.R) * plain.scale, projected]))
            rows[:, involved] = np.triu(plain.R)[:, involved[pivots]] @ R.T
            add_to_triangle(triangle, rows)
            del rows
        scale, projected = np.linalg.norm(triangle[:r, :r], axis=0), triangle[:r, r:].copy()
        inner = replace(plain, R=np.asfortranarray(triangle[:r, :r] / scale), scale=scale)
        del triangle
        factor = cls(plain, inner, sharing, Q / roots, R.T, involved[pivots])
        sizes = np.linalg.norm(plain.rows(p), axis=0)
        condition, error = accuracy_of_qr(sizes * np.linalg.norm(factor.root(p), axis=1))
        coef = factor._shared(inner.coefficients(projected, p))
        return replace(factor, condition=max(condition, 1.0), error=error), coef

    @property
    def rank(self) -> int:
        return self.plain.rank

    def solve(self, right_sides: Floats) -> Floats:
        right_sides = right_sides.copy()
        right_sides[:, self._of_u] = right_sides[:, self.sharing] @ self.shares
        return self._shared(self.inner.solve(right_sides))

    def root(self, n_features: int) -> Floats:
        return self._shared(self.inner.root(n_features).T).T

    def null_vectors(self, n_features: int) -> Floats:
        return np.empty((0, n_features))

    def aliased(self, n_features: int) -> NDArray[np.bool_]:
        return ~np.isin(np.arange(n_features), np.append(self.plain.basis, self.sharing))

    def shortest(self, coef: Floats) -> Floats:
        return coef

    def step(self, coef: Floats, downhill: Floats) -> Floats:
        """Return Newton's step, which also drops the part of `coef` that has no effect."""
        plain, useful = self.plain, coef.copy()
        effects = (coef[:, plain.basis] + coef[:, plain.dependent] @ plain.combinations.T).T
        scaled = (effects * plain.scale[:, None])[self.places]
        useful[:, self._of_u] = solve_triangular(self.effects, scaled, lower=True).T
        return self.solve(downhill) + (self._shared(useful) - coef)

    @property
    def _of_u(self) -> Indices:
        return self.sharing[: len(self.places)]

    def _shared(self, rows: Floats) -> Floats:
        """Replace u by its coefficients in each of `rows`, and return them."""
        rows[:, self.sharing] = rows[:, self._of_u] @ self.shares.T
        return rows
