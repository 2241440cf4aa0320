"""Cross-validation of penalties on the squared loss. Each fold's moments give all of it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self

import numpy as np

from dgd.errors import DataError
from dgd.rows import Floats, Reduction
from dgd.rows.grid import cut
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Iterate, Settings
from dgd.solvers.solve import solve
from dgd.solvers.validation.partitions import REST, Partition, all_but_each, merged
from dgd.solvers.validation.paths import path
from dgd.stats.means import Means
from dgd.stats.metrics import Errors, r_squared, scoring
from dgd.stats.moments import Moments, Triangle
from dgd.stats.sparse_moments import moments_reduction, triangle_reduction

_CANCELLED = 1e-7  # an error that is this share of the squares behind it has about 8 digits left
_MOST_SAVED = 256  # folds whose totals go into a checkpoint


@dataclass(frozen=True)
class FoldErrors:
    """The errors on the held-out rows, for each penalty and fold, as means over the targets."""

    mse: Floats
    r2: Floats  # NaN for a fold of one row

    @classmethod
    def of(cls, folds: Sequence[Floats]) -> Self:
        """Put together each fold's `_scores`."""
        return cls(*np.stack(folds, axis=-1))


class FromMoments:
    """Validates from each fold's moments: one pass for a partition, if they all fit in memory.

    Where moments have too few digits, a further pass gives each fold's triangle.
    """

    def __init__(
        self, objective: Objective, partitions: Iterator[Partition], monitor: Monitor
    ) -> None:
        self._objective, self._monitor = objective, monitor
        room = objective.shape.folds_at_once
        batches = ((each, folds) for each in partitions for folds in cut(range(len(each)), room))
        partition, folds = first = next(batches)
        self._batches = chain([first], batches)
        with self._saving(0, folds):
            totals = partition.reduce(objective, moments_reduction(objective.schema), folds)
        require_fold_rows(totals, folds)
        self.moments = merged(list(totals.values())) if partition.covers else objective.moments()
        self._first: dict[int, Moments] | None = totals
        whole = Equations(self.moments, objective.n_features, objective.fit_intercept)
        self.cross, self.spread, self.weight = whole.cross, whole.spread, self.moments.means.weight

    def errors(self, penalties: Sequence[Penalty]) -> FoldErrors:
        """Return the errors. It goes through the splits, which can be done only once."""
        scores = []
        for index, (partition, folds) in enumerate(self._batches):
            with self._saving(index, folds):
                scores += self._batch(partition, folds, penalties)
        return FoldErrors.of(scores)

    def _saving(self, index: int, folds: range) -> AbstractContextManager[object]:
        """Keep all but the first few folds out of checkpoints, which hold every total at once."""
        return nullcontext() if not index and len(folds) <= _MOST_SAVED else self._monitor.aside()

    def _batch(
        self, partition: Partition, folds: range, penalties: Sequence[Penalty]
    ) -> list[Floats]:
        objective, scores = self._objective, list[Floats]()
        for reduction_for in moments_reduction, triangle_reduction:
            reduction: Reduction[Any, Any] = reduction_for(objective.schema)
            totals = self._first or partition.reduce(objective, reduction, folds)
            self._first = None
            require_fold_rows(totals, folds)
            tests, rest = [totals[fold] for fold in folds], [totals[REST]] if REST in totals else []
            each = zip(folds, all_but_each(tests, rest), tests, strict=True)
            for fold, train, test in islice(each, len(scores), None):
                found = _held_out(partition.training(objective, fold), train, test, penalties)
                if found is None:
                    break
                scores.append(found)
            else:
                break
            del totals, tests, each
        return scores


def _held_out(
    training: Objective,
    train: Moments | Triangle,
    test: Moments | Triangle,
    penalties: Sequence[Penalty],
) -> Floats | None:
    """Return one fold's scores, or None if they take triangles."""
    p, fit_intercept, scores = training.n_features, training.fit_intercept, []
    equations = Equations(train, p, fit_intercept, training.schema.category_sizes)
    gap = test.means.beyond(train.means) if fit_intercept else test.means.values
    squares = test.squares
    summed = squares + test.means.weight * gap**2
    for some in cut(range(len(penalties)), training.shape.penalties_at_once):
        if (coefs := path(training, equations, penalties[some.start : some.stop])) is None:
            return None
        squared = (
            test.residual_squares(coefs) + test.means.weight * (coefs @ gap[:p] - gap[p:]) ** 2
        )
        behind = coefs**2 @ summed[:p] + summed[p:]
        if isinstance(test, Moments) and (squared < _CANCELLED * behind).any():
            return None
        scores.append(_scores(squared, squares[p:], test.means))
    return np.hstack(scores)


class ByDescents:
    """Validates without XᵀX: for each fold and penalty, a descent from the last."""

    moments = None

    def __init__(
        self, objective: Objective, partitions: Iterator[Partition], monitor: Monitor
    ) -> None:
        self._objective, self._partitions, self._monitor = objective, partitions, monitor
        diagonal, p = objective.statistics().diagonal, objective.n_features
        mean, self.weight = diagonal.means.values, diagonal.means.weight
        self.spread = diagonal.means.spread(diagonal.squares)[:p]
        self.cross = diagonal.cross
        if not objective.fit_intercept:
            self.cross = self.cross + self.weight * np.outer(mean[p:], mean[:p])

    def errors(self, penalties: Sequence[Penalty]) -> FoldErrors:
        folds = ((each, fold) for each in self._partitions for fold in range(len(each)))
        return FoldErrors.of([np.hstack(list(self._path(*fold, penalties))) for fold in folds])

    def _path(
        self, partition: Partition, fold: int, penalties: Sequence[Penalty]
    ) -> Iterator[Floats]:
        objective, held_out = self._objective, partition.held_out(self._objective, fold)
        for theta in descents(partition.training(objective, fold), penalties, self._monitor):
            with self._monitor.aside():
                errors = held_out.reduce(scoring(objective.family, theta))
            assert isinstance(errors, Errors)
            if not errors.count:
                raise _no_rows()
            yield _scores(errors.squared[None], errors.variation, errors.means)


def descents(
    objective: Objective,
    penalties: Sequence[Penalty],
    monitor: Monitor,
    start: Iterate | None = None,
) -> Iterator[Floats]:
    """Yield θ for each penalty, by a descent from the last."""
    for penalty in penalties:
        with monitor.aside() as own:
            settings = Settings(tol=1e-6, start=start)
            start = Iterate(solve(replace(objective, penalty=penalty), settings, own, False).theta)
        yield start.theta


def _scores(squared: Floats, variation: Floats, means: Means) -> Floats:
    """Return a row of mean squared errors and a row of R², from sums by penalty and target."""
    r2 = r_squared(squared, variation) if means.count > 1 else np.full(len(squared), np.nan)
    return np.array([squared.mean(axis=1) / means.weight, r2])


def require_fold_rows(totals: dict[int, Any], folds: range) -> None:
    if len(totals) < 2 or any(fold not in totals for fold in folds):
        raise _no_rows()


def _no_rows() -> DataError:
    return DataError(
        "A fold has no rows of positive weight to test or to train on (all are zero). "
        "Use fewer folds, or shuffled ones."
    )
