"""Two-stage least squares. Both stages are linear maps of the columns, so one QR pass gives all.

The second stage has the first's predictions for X, and a y that leaves the true residuals. So it is
a problem of least squares whose fit and whose errors are those of the instrumented model.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.rows import Floats, Schema, Step, Tile
from dgd.rows.schema import DOUBLE
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Solution
from dgd.solvers.penalty import Penalty
from dgd.stats.means import Means
from dgd.stats.moments import Triangle

Marks = NDArray[np.bool_]


class TooFewInstruments(DataError):
    """The instruments cannot tell the endogenous terms from each other and from the rest."""


@dataclass(frozen=True)
class Stage(Step):
    """Replaces dense rows z = [x, y] by (z − centre)·matrix + constant."""

    centre: Floats
    matrix: Floats
    constant: Floats

    def __call__(self, tile: Tile) -> Tile:
        rows = np.hstack([tile.active(tile.X), tile.active(tile.y)]) - self.centre
        rows = rows @ self.matrix + self.constant
        tile = tile.with_features(
            self.schema_after(tile.schema), np.ascontiguousarray(rows[:, :-1])
        )
        return replace(tile, y=np.ascontiguousarray(rows[:, -1:]))

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(dtype=DOUBLE)


@dataclass(frozen=True)
class TwoStages:
    """A `triangle` of all terms. Those that a stage does not use are zero in it."""

    triangle: Triangle
    endogenous: Marks
    instruments: Marks
    fit_intercept: bool

    def first(self, j: int) -> tuple[Stage, Solution]:
        """Return the regression of an endogenous term on the instruments and the other terms."""
        matrix = _without(self.endogenous)
        matrix[:, -1] = np.arange(len(matrix)) == j
        stage, equations = self._mapped(matrix)
        return stage, equations.solve(Penalty())

    def second(self) -> tuple[Stage, Solution]:
        own, predicted = _without(self.instruments), _without(self.instruments)
        for j in np.flatnonzero(self.endogenous).tolist():
            predicted[:-1, j] = self.first(j)[1].theta[0, :-1] * ~self.endogenous
        alike = own if self.fit_intercept else None  # a prediction has the mean of its term
        equations = self._mapped(predicted, alike)[1]
        ranks = (_rank(each) for each in (self._mapped(_without(self.endogenous))[1], equations))
        if min(ranks) < _rank(self._mapped(own)[1]):
            raise TooFewInstruments
        predicted[:, -1] += (predicted - own)[:, :-1] @ equations.solve(Penalty()).theta[0, :-1]
        stage, equations = self._mapped(predicted, alike)
        return stage, equations.solve(Penalty())

    def _mapped(self, matrix: Floats, of_means: Floats | None = None) -> tuple[Stage, Equations]:
        """Map the columns by a matrix, and their means by the same or by another."""
        triangle, p = self.triangle, len(matrix) - 1
        old, of_means = triangle.means, matrix if of_means is None else of_means
        means = Means(old.shift @ of_means, old.remainder @ of_means, old.weight, old.count)
        X, y = np.hsplit(triangle.factor @ matrix, [p])
        mapped = Triangle.of_rows(means, X, y, triangle.log_weight)
        return Stage(old.values, matrix, means.values), Equations(mapped, p, self.fit_intercept)


def _without(terms: Marks) -> Floats:
    return np.diag(np.append(~terms, 1.0))


def _rank(equations: Equations) -> int:
    return equations.factorise(np.zeros(equations.n_features))[0].rank
