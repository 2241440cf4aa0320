"""Cross-validation of penalties on other losses than the squared one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from dgd.errors import DataError
from dgd.rows import Floats, Reduction
from dgd.rows.tile import fits_one_tile
from dgd.solvers.descent import softmax
from dgd.solvers.descent.line_search import Problem
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Iterate, Settings
from dgd.solvers.solve import solve
from dgd.solvers.validation.folds import descents, require_fold_rows
from dgd.solvers.validation.lockstep import Lockstep
from dgd.solvers.validation.partitions import REST, Partition
from dgd.stats.counts import Tally

_STRONGEST_RIDGE = 10  # times the largest curvature; the weakest is its inverse in rows


class Scorer(Protocol):
    """A score of which more is better."""

    @property
    def name(self) -> str: ...

    @property
    def loss_factor(self) -> float | None:
        """By how much the mean loss gives this score, if it does."""

    def scores(self, rows: Objective, thetas: Sequence[Floats]) -> Floats: ...


class ClassOnlyInFold(DataError):
    """A fold holds out every row of the class with this number."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@dataclass(frozen=True)
class LikelihoodSearch:
    """The best score along a path of strengths, for each L1 ratio."""

    alphas: Floats | int  # or how many
    eps: float  # with an L1 part, the last of those as a share of the first
    ratios: list[float]
    scorer: Scorer

    def solve(
        self, objective: Objective, folds: Iterator[Partition], settings: Settings, monitor: Monitor
    ) -> Solution:
        """Choose the penalty on `folds`, and fit all rows with it."""
        monitor.begin("cross-validation", direct=False)
        objective.data.keep_rows(fits_one_tile(objective.shape.layout.n_rows, objective.schema))
        with monitor.aside():
            null = _Null.of(objective, settings.start)
        grids = np.array([self._grid(objective.penalty, r, null) for r in self.ratios])
        pairs = zip(self.ratios, grids, strict=True)
        penalties = [objective.penalty.with_strength(a, r) for r, grid in pairs for a in grid]
        room = objective.shape.paths_at_once(len(penalties)) * (objective.family.n_margins == 1)
        with monitor.aside():
            together = Lockstep(null.problem, null.theta, penalties, room) if room else None
        each = self._scores(objective, null, folds, penalties, together, monitor)
        scores = np.column_stack(list(each))
        if np.isnan(means := scores.mean(axis=1)).all():
            raise DataError(
                f"scoring={self.scorer.name!r} is not defined on a fold that has only one class. "
                "Use fewer folds, or the default scoring."
            )
        best, several = int(np.nanargmax(means)), len(self.ratios) > 1
        chosen = {
            "alpha_": float(grids.flat[best]),
            "l1_ratio_": self.ratios[best // grids.shape[1]],
            "alphas_": grids if several and isinstance(self.alphas, int) else grids[0],
            "best_score_": float(means[best]),
            "score_path_": scores.reshape(*grids.shape, -1) if several else scores,
        }
        if together and not monitor.origin:
            settings = replace(settings, start=Iterate(together.theta(best)))
        solution = solve(replace(objective, penalty=penalties[best]), settings, monitor)
        return replace(solution, chosen=chosen)

    def _grid(self, kind: Penalty, ratio: float, null: "_Null") -> Floats:
        if not isinstance(self.alphas, int):
            return np.sort(self.alphas)[::-1]
        spread, unit = null.problem.spread, kind.with_strength(1.0, ratio)
        strengths = unit.strengths(null.weight, spread, per=null.weight)
        if ratio:  # from the weakest that leaves all coefficients zero
            first = strengths.enough_for(null.gradient)
            return np.geomspace(first, first * self.eps, self.alphas)
        # From one that dwarfs each column's curvature, to one that a single row's dwarfs.
        own = (spread > 0) & (strengths.l2 > 0)
        sizes = null.curvature * spread[own] ** 2 / strengths.l2[own] if own.any() else [1.0]
        ends = (
            _STRONGEST_RIDGE * max(sizes),
            min(sizes) / (_STRONGEST_RIDGE * max(null.weight, 1000)),
        )
        return np.geomspace(*ends, self.alphas)

    def _scores(
        self,
        objective: Objective,
        null: "_Null",
        partitions: Iterator[Partition],
        penalties: Sequence[Penalty],
        together: Lockstep | None,
        monitor: Monitor,
    ) -> Iterator[Floats]:
        """Yield each fold's score for every penalty."""
        for partition in partitions:
            with monitor.aside():
                _require_rows_and_classes(objective, partition)
                found = list(together.folds(partition)) if together else []
            for fold in range(len(partition)):
                score = partial(self._held_out, partition.held_out(objective, fold), monitor)
                if not together:
                    start = Iterate(null.theta[None]) if objective.schema.offset else None
                    path = descents(partition.training(objective, fold), penalties, monitor, start)
                    yield np.concatenate([score([theta]) for theta in path])
                elif (factor := self.scorer.loss_factor) is None:
                    yield score(found[fold][0][:, None])
                else:
                    yield factor * found[fold][1]
        if together and not together.converged:
            monitor.warnings.append(
                "Some folds' fits did not converge. Leave out the least alphas."
            )

    def _held_out(self, rows: Objective, monitor: Monitor, thetas: Any) -> Floats:
        with monitor.aside():
            return self.scorer.scores(rows, thetas)


@dataclass(frozen=True)
class _Null:
    """The model without coefficients."""

    problem: Problem
    theta: Floats
    gradient: Floats  # of the mean loss, for centred columns, without the intercept's
    curvature: float
    weight: float

    @classmethod
    def of(cls, objective: Objective, start: Iterate | None) -> "_Null":
        """`start` has the intercept that makes up for any offsets."""
        diagonal, family = objective.statistics().diagonal, objective.family
        problem = Problem.of(objective, diagonal)
        theta = np.zeros((family.n_margins, objective.n_features + 1))
        if family.n_margins > 1:  # whose gradient below is the same for any intercepts
            objective = softmax.SoftmaxObjective(**vars(objective))
        else:
            problem.require_null_model()
            offset = objective.schema.offset
            theta[:, -1] = start.theta[:, -1] if start and offset else problem.null_intercept
        total = objective.gradient(theta, centre=problem.centring.centre)
        means = diagonal.means
        centring = problem.centring_on(means.shift[:-1], means.remainder[:-1])
        gradient = centring.coef_gradient(total.slope / total.weight)
        curvature = family.expected_curvature(theta[0, -1])
        return cls(problem, theta[0], gradient, curvature, total.weight)


def _require_rows_and_classes(objective: Objective, partition: Partition) -> None:
    folds, classes = range(len(partition)), objective.family.has_classes
    add = Tally.add_labels if classes else Tally.add_rows
    parts: dict[int, Tally] = partition.reduce(objective, Reduction("folds", Tally, add), folds)
    require_fold_rows(parts, folds)
    for number in range(max(objective.family.n_margins, 2) * classes):
        holders = [part for part, found in parts.items() if number in found.labels]
        if len(holders) < 2 and holders != [REST]:
            raise ClassOnlyInFold(number)
