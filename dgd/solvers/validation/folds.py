"""Cross-validation of penalties on the squared loss. Each fold's moments give all of it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.rows import Floats, Tile
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Iterate, Settings
from dgd.solvers.solve import solve
from dgd.stats.metrics import Errors, r_squared, scoring
from dgd.stats.moments import Moments

_ENOUGH = 1e-9  # a tolerance for errors that only choose a penalty

RowSet = range | NDArray[np.bool_]  # by their numbers


@dataclass(frozen=True)
class Fold:
    """Rows that are held out, and the rows to fit on meanwhile."""

    test: RowSet
    train: NDArray[np.bool_] | None = None  # by default, the other folds

    def held_out(self, objective: Objective) -> Objective:
        if isinstance(self.test, range):
            return replace(objective, rows=self.test)
        return objective.through(partial(_marked, self.test))

    def training(self, objective: Objective) -> Objective:
        if self.train is not None:
            return objective.through(partial(_marked, self.train))
        assert isinstance(self.test, range)
        return objective.through(partial(_outside, self.test))


@dataclass(frozen=True)
class FoldErrors:
    """The errors on the held-out rows, for each penalty and fold, as means over the targets."""

    mse: Floats
    r2: Floats


class FromMoments:
    """Validates from each fold's moments: one pass, if the folds are ranges of rows."""

    def __init__(self, objective: Objective, folds: Sequence[Fold]) -> None:
        self._objective, self._folds = objective, folds
        self._tests = [fold.held_out(objective).moments() for fold in folds]
        for moments in self._tests:
            _require_fold_rows(moments.means.count)
        self.moments = _merged(self._tests) if folds[0].train is None else objective.moments()
        whole = Equations(self.moments, objective.n_features, objective.fit_intercept)
        self.cross, self.spread, self.weight = whole.cross, whole.spread, self.moments.means.weight

    def errors(self, penalties: Sequence[Penalty]) -> FoldErrors:
        objective, p, k = self._objective, self._objective.n_features, len(self.cross)
        results = []
        for train, test in zip(self._trainings(), self._tests, strict=True):
            equations = Equations(train, p, objective.fit_intercept)
            coefs = _path(equations, penalties)
            residuals = np.concatenate([coefs, np.broadcast_to(-np.eye(k), (len(coefs), k, k))], -1)
            gap = test.means.beyond(train.means) if objective.fit_intercept else test.means.values
            squared = np.einsum("akj,akj->ak", residuals @ test.symmetric(), residuals)
            squared = np.maximum(squared, 0) + test.means.weight * (residuals @ gap) ** 2
            results.append(_scores(squared, test.squares[p:], test.means.weight))
        return FoldErrors(*np.transpose(results, (1, 2, 0)))

    def _trainings(self) -> Iterator[Moments]:
        for index, fold in enumerate(self._folds):
            if fold.train is None:
                yield _merged(self._tests[:index] + self._tests[index + 1 :])
            else:
                moments = fold.training(self._objective).moments()
                _require_fold_rows(moments.means.count)
                yield moments


def _path(equations: Equations, penalties: Sequence[Penalty]) -> Floats:
    """Return the coefficients for each penalty and target."""
    coefs, lasso = np.zeros((len(penalties), *equations.cross.shape)), None
    norms = np.sqrt(equations.total_squares)
    for at, penalty in enumerate(penalties):
        strengths = equations.strengths(penalty)
        if penalty.smooth:
            coefs[at] = equations.factorise(strengths.l2)[1]
            continue
        lasso = lasso or equations.lasso()
        for k, start in enumerate(_next_on_path(coefs, penalties, at)):
            coefs[at, k] = lasso.solve(equations.cross[k], norms[k], strengths, start, _ENOUGH)[0]
    return coefs


def _next_on_path(coefs: Floats, penalties: Sequence[Penalty], at: int) -> Floats:
    """Extrapolate a start: a lasso's path is linear until a coefficient reaches or leaves zero."""
    last = coefs[max(at - 1, 0)]
    if at < 2 or not penalties[at - 2].l1 > penalties[at - 1].l1 > penalties[at].l1:
        return last
    a, b, c = (penalty.l1 for penalty in penalties[at - 2 : at + 1])
    guess = last + min((b - c) / (a - b), 2.0) * (last - coefs[at - 2])
    return guess * (guess * last > 0)


class ByDescents:
    """Validates without XᵀX: for each fold and penalty, a descent from the last."""

    moments = None

    def __init__(self, objective: Objective, folds: Sequence[Fold], monitor: Monitor) -> None:
        self._objective, self._folds, self._monitor = objective, folds, monitor
        diagonal, p = objective.statistics().diagonal, objective.n_features
        mean, self.weight = diagonal.means.values, diagonal.means.weight
        self.spread = diagonal.means.spread(diagonal.squares)[:p]
        self.cross = diagonal.cross
        if not objective.fit_intercept:
            self.cross = self.cross + self.weight * np.outer(mean[p:], mean[:p])

    def errors(self, penalties: Sequence[Penalty]) -> FoldErrors:
        results = [list(self._path(fold, penalties)) for fold in self._folds]
        return FoldErrors(*np.transpose(results, (2, 1, 0)))

    def _path(self, fold: Fold, penalties: Sequence[Penalty]) -> Iterator[Floats]:
        start = None
        for penalty in penalties:
            objective = replace(fold.training(self._objective), penalty=penalty)
            settings = Settings(tol=1e-6, start=start)
            with self._monitor.aside() as monitor:
                start = Iterate(solve(objective, settings, monitor, direct=False).theta)
                errors = fold.held_out(self._objective).reduce(
                    scoring(objective.family, start.theta)
                )
            assert isinstance(errors, Errors)
            _require_fold_rows(errors.count)
            yield _scores(errors.squared, errors.variation, errors.means.weight)


def _scores(squared: Floats, variation: Floats, weight: float) -> Floats:
    return np.array([squared.mean(axis=-1) / weight, r_squared(squared, variation)])


def _merged(parts: Sequence[Moments]) -> Moments:
    total = copy.deepcopy(parts[0])
    for part in parts[1:]:
        total.merge(part)
    return total


def _require_fold_rows(count: int) -> None:
    if not count:
        raise DataError("A fold has no rows of positive weight (all are zero). Use fewer folds.")


def _marked(marks: NDArray[np.bool_], tile: Tile) -> Tile:
    return tile.select(marks[tile.row_numbers()])


def _outside(span: range, tile: Tile) -> Tile:
    numbers = tile.row_numbers()
    return tile.select((numbers < span.start) | (numbers >= span.stop))
