"""The least-squares fit from which the robust solvers start, and what it tells of the columns."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dgd.families.gaussian import Gaussian
from dgd.rows import Floats, Indices
from dgd.solvers.direct import normal
from dgd.solvers.direct.elimination import Eliminated
from dgd.solvers.direct.equations import AnyFactor, Equations
from dgd.solvers.direct.factors import Factor
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Iterate
from dgd.stats.means import EPSILON, Centring


@dataclass(frozen=True)
class LeastSquaresStart:
    equations: Equations
    factor: AnyFactor
    centring: Centring  # of the dense columns
    theta: Floats  # for centred columns
    rmse: float  # of least squares. It is above 0

    @classmethod
    def of(cls, objective: Objective, given: Iterate | None) -> Self:
        """Make one pass, or more if columns are dependent. A `given` θ replaces the fit's."""
        plain = replace(objective, family=Gaussian(), penalty=Penalty())
        no_ridge = np.zeros(objective.n_features)
        equations, factor, coef = normal.trusted_factor(plain, normal.gather(plain), no_ridge)
        (theta, squares), means = equations.completed(coef), equations.moments.means
        centring = Centring.of(means, objective.schema.n_dense, objective.fit_intercept)
        squares = max(squares[0], EPSILON * equations.total_squares[0])
        rmse = float(np.sqrt(squares / means.weight)) or EPSILON * (abs(means.values[-1]) or 1.0)
        theta = centring.centred(given.theta if given else theta)
        theta[:, :-1] *= equations.sizes > 0
        return cls(equations, factor, centring, theta, rmse)

    @property
    def weight(self) -> float:
        return self.equations.moments.means.weight

    @property
    def n_rows(self) -> int:
        return self.equations.moments.means.count

    @property
    def dependent(self) -> Indices:
        """Columns that are combinations of the others, and can be left as they are."""
        factor = self.factor.head if isinstance(self.factor, Eliminated) else self.factor
        assert isinstance(factor, Factor)  # there was no ridge
        return factor.dependent

    def adopted(self, other: "LeastSquaresStart", theta: Floats, most: float) -> Floats | None:
        """Return the θ of a fit to other rows for this centring, if it suits these rows.

        Its margins may be `most` times the rmse from those of least squares.
        """
        theta = self.centring.centred(other.centring.uncentred(theta))
        theta[:, :-1] *= self.equations.sizes > 0
        move = theta - self.theta
        squares = np.vdot(move[:, :-1], self.equations.times(move[:, :-1])) / self.weight
        return theta if squares + move[0, -1] ** 2 < (most * self.rmse) ** 2 else None

    def rounding(self, theta: Floats) -> float:
        """Return the typical rounding error of a residual at a centred θ. It is above 0."""
        sizes = np.append(self.equations.sizes / np.sqrt(self.weight), 1.0)
        return EPSILON * float(np.abs(theta).ravel() @ sizes + 1e-6 * self.rmse)

    def shortest(self, theta: Floats) -> Floats:
        """Return the uncentred θ of least norm that predicts as this centred one does."""
        return self.equations.shortest(self.factor, self.centring.uncentred(theta))
