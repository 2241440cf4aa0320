"""Choose a penalty by cross-validation, and fit all rows with it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dgd.errors import DataError, DoesNotFit
from dgd.rows import Floats
from dgd.solvers.direct import normal, wide
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Penalty
from dgd.solvers.plan import VALIDATION_COPIES
from dgd.solvers.settings import Settings, Solver
from dgd.solvers.solve import solve
from dgd.solvers.validation import leave_one_out
from dgd.solvers.validation.folds import ByDescents, FromMoments
from dgd.solvers.validation.likelihood import LikelihoodSearch
from dgd.solvers.validation.partitions import Partition
from dgd.stats.metrics import r_squared
from dgd.stats.moments import Scatter

Validation = FromMoments | ByDescents
Choice = tuple[Penalty, dict[str, Any]]  # the best penalty, and the attributes that show why


@dataclass(frozen=True)
class RidgeSearch:
    """The best of some strengths for a ridge."""

    alphas: Floats
    scoring: str | None
    per_target: bool = False

    def choose(self, penalty: Penalty, validation: Validation) -> Choice:
        if self.per_target:
            raise ValueError("alpha_per_target needs leave-one-out, so cv=None and no groups.")
        order = np.argsort(-self.alphas, kind="stable")  # each descent starts from the last
        errors = validation.errors([replace(penalty, l2=alpha) for alpha in self.alphas[order]])
        mse, r2 = errors.mse[np.argsort(order)], errors.r2[np.argsort(order)]
        defined = not np.isnan(r2).any()
        if self.scoring == "r2" and not defined:
            raise DataError(
                "R² is not defined on a fold of one row. Use fewer folds, or "
                "scoring='neg_mean_squared_error'."
            )
        scores = r2 if self.scoring in (None, "r2") and defined else -mse
        return self._best(penalty, scores.mean(axis=1), mse)

    def leave_one_out(self, objective: Objective) -> tuple[Choice, Scatter | None]:
        """Choose by the exact leave-one-out error. Also return the moments, if it took them."""
        shape, p, moments = objective.shape, objective.n_features, None
        if shape.is_wide(smooth=True) and not objective.penalty.spares_some:
            rows = wide.Rows.of(objective)
            means, variation = rows.means, (rows.centred[:, p:] ** 2).sum(axis=0)
            squared = leave_one_out.from_rows(objective, rows, self.alphas)
        else:
            try:
                shape.require(shape.direct_bytes(smooth=True, extra_copies=3))
            except DoesNotFit as error:
                raise DataError(f"Leave-one-out needs XᵀX, so use cv=5. {error}") from None
            squared, moments = leave_one_out.from_moments(objective, self.alphas)
            means, variation = moments.means, moments.squares[p:]
        # As in scikit-learn, only a scoring that is named divides by the weights.
        if self.per_target and len(variation) > 1:
            squared, variation = squared[..., None], variation[:, None]
        mse = squared.mean(axis=-1) / (means.weight if self.scoring else means.count)
        scores = r_squared(squared, variation) if self.scoring == "r2" else -mse
        return self._best(objective.penalty, scores, mse), moments

    def _best(self, penalty: Penalty, scores: Floats, mse: Floats) -> Choice:
        """Choose from a score for each alpha, and for each target if each gets its own."""
        alpha, best = self.alphas[np.argmax(scores, axis=0)], scores.max(axis=0)
        alpha, best = (alpha, best) if scores.ndim > 1 else (float(alpha), float(best))
        chosen = {"alpha_": alpha, "best_score_": best, "mse_path_": mse}
        return replace(penalty, l2=float(np.max(alpha))), chosen


@dataclass(frozen=True)
class ElasticNetSearch:
    """The lowest error along a path of strengths, for each L1 ratio."""

    alphas: Floats | int  # or how many, from the weakest that leaves all coefficients zero
    eps: float  # the last of those as a share of the first
    ratios: list[float] | None  # None is the lasso, which reports no ratio

    def choose(self, penalty: Penalty, validation: Validation) -> Choice:
        ratios = self.ratios or [1.0]
        grids = np.array([self._grid(penalty.with_strength(1.0, r), validation) for r in ratios])
        pairs = zip(ratios, grids, strict=True)
        penalties = [penalty.with_strength(alpha, r) for r, grid in pairs for alpha in grid]
        mse = validation.errors(penalties).mse
        best = int(np.argmin(mse.mean(axis=1)))
        chosen: dict[str, Any] = {
            "alpha_": float(grids.flat[best]),
            "alphas_": grids if len(ratios) > 1 and isinstance(self.alphas, int) else grids[0],
            "mse_path_": np.squeeze(mse.reshape(*grids.shape, -1)),
        }
        if self.ratios:
            chosen["l1_ratio_"] = ratios[best // grids.shape[1]]
        return penalties[best], chosen

    def _grid(self, unit: Penalty, validation: Validation) -> Floats:
        if not isinstance(self.alphas, int):
            return np.sort(self.alphas)[::-1]
        first = unit.strengths(validation.weight, validation.spread).enough_for(-validation.cross)
        return np.geomspace(first, first * self.eps, self.alphas)


Search = RidgeSearch | ElasticNetSearch | LikelihoodSearch


def search_and_solve(
    objective: Objective,
    search: Search,
    folds: Iterator[Partition] | None,
    settings: Settings,
    monitor: Monitor,
) -> Solution:
    """Choose the penalty on `folds`, or by leave-one-out if there are none, and fit with it."""
    if isinstance(search, LikelihoodSearch):
        assert folds is not None
        return search.solve(objective, folds, settings, monitor)
    shape, smooth = objective.shape, objective.penalty.smooth
    monitor.begin("cross-validation" if folds else "leave-one-out", direct=True)
    if folds is None:
        assert isinstance(search, RidgeSearch)
        (penalty, chosen), moments = search.leave_one_out(objective)
    else:
        validation: Validation
        if settings.solver is Solver.NORMAL or shape.direct_pays(smooth, VALIDATION_COPIES):
            shape.require(shape.direct_bytes(smooth, VALIDATION_COPIES))
            validation = FromMoments(objective, folds, monitor)
        else:
            validation = ByDescents(objective, folds, monitor)
        penalty, chosen = search.choose(objective.penalty, validation)
        moments = validation.moments
    solution = _solved(replace(objective, penalty=penalty), moments, settings, monitor)
    theta = solution.theta.copy()
    for alpha in np.unique(chosen["alpha_"])[:-1]:  # which other targets have chosen
        own = replace(objective, penalty=replace(penalty, l2=float(alpha)))
        with monitor.aside() as aside:
            found = _solved(own, moments, settings, aside).theta
        theta[chosen["alpha_"] == alpha] = found[chosen["alpha_"] == alpha]
    return replace(solution, theta=theta, chosen=chosen)


def _solved(
    objective: Objective, moments: Scatter | None, settings: Settings, monitor: Monitor
) -> Solution:
    if moments is None or settings.solver not in (Solver.AUTO, Solver.NORMAL):
        return solve(objective, settings, monitor)
    sizes = objective.schema.category_sizes
    equations = Equations(moments, objective.n_features, objective.fit_intercept, sizes)
    return replace(monitor.record_direct(normal.from_equations(objective, equations)), moments=None)
