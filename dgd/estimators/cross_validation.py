"""Least squares with a penalty that cross-validation chooses."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin

from dgd.data import census
from dgd.data.dataset import Dataset
from dgd.errors import DataError, DoesNotFit
from dgd.estimators.parameters import elastic
from dgd.estimators.regressor import SquaredLossModel
from dgd.rows.reduction import require_rows
from dgd.rows.tile import Floats
from dgd.solvers.direct import normal, wide
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Settings, require
from dgd.solvers.solution import Solution
from dgd.solvers.solve import solve
from dgd.solvers.validation import leave_one_out
from dgd.solvers.validation.folds import ByDescents, Fold, FromMoments

Validation = FromMoments | ByDescents


@dataclass(kw_only=True, eq=False, repr=False)
class CrossValidatedModel(SquaredLossModel):
    cv: Any = None
    standardize: bool = False
    positive: bool = False

    @abstractmethod
    def _choose(self, validation: Validation) -> tuple[Penalty, dict[str, Any]]:
        """The best penalty, and the attributes that show why."""

    def _solve(
        self, objective: Objective, settings: Settings, monitor: Monitor, data: Dataset
    ) -> Solution:
        folds = self._folds(data)
        validation: Validation
        try:
            monitor.begin("cross-validation", direct=True)
            if normal.slower_than_descent(replace(objective, penalty=Penalty(l1=1.0))):
                raise DoesNotFit
            validation = FromMoments(objective, folds)
        except DoesNotFit:
            if settings.solver == "normal":
                raise
            validation = ByDescents(objective, folds, settings, monitor)
        penalty, chosen = self._choose(validation)
        return _refit(
            replace(objective, penalty=penalty), settings, monitor, validation.moments, chosen
        )

    def _folds(self, data: Dataset) -> list[Fold]:
        """As scikit-learn's KFold: consecutive rows, with the longer folds first."""
        cv: Any = 5 if self.cv is None else self.cv
        if type(cv).__name__ == "KFold" and not cv.shuffle:
            cv = cv.n_splits
        source = data.source.keeping(())
        counts = census.count_rows(source)
        n, stop = int(counts.sum()), source.layout().n_rows
        require_rows(n)
        if isinstance(cv, Integral):
            require(int(cv) >= 2, "cv", "at least 2", cv)
            if n < int(cv):
                raise DataError(
                    f"{cv} folds need as many rows, but n_samples={n}. Use fewer folds."
                )
            size, longer = divmod(n, int(cv))
            starts = (
                census.number_of_row(source, k * size + min(k, longer), counts)
                for k in range(1, int(cv))
            )
            return [Fold(range(*ends)) for ends in pairwise([0, *starts, stop])]
        splits = hasattr(cv, "get_n_splits") or (np.iterable(cv) and not isinstance(cv, str))
        require(splits, "cv", "a number of folds, a splitter or a list of splits", cv)
        if n != stop:
            raise DataError("A splitter numbers rows, which a view does not. Give cv as a number.")
        folds = []
        for train, test in cv.split(np.empty((n, 0))) if hasattr(cv, "split") else cv:
            folds.append(Fold(np.zeros(n, bool), np.zeros(n, bool)))
            folds[-1].test[test] = folds[-1].train[train] = True  # type: ignore[index]
        return folds


def _refit(
    objective: Objective, settings: Settings, monitor: Monitor, moments: Any, chosen: dict[str, Any]
) -> Solution:
    if moments is None or settings.solver not in ("auto", "normal"):
        return replace(solve(objective, settings, monitor), chosen=chosen)
    solution = normal.recorded(normal.from_moments(objective, moments), monitor)
    return replace(solution, chosen=chosen, moments=None)


def _given_alphas(alphas: Any) -> Floats:
    values = np.atleast_1d(np.asarray(alphas))
    valid = values.ndim == 1 and values.size and values.dtype.kind in "iuf"
    valid = valid and all(0 <= value < np.inf for value in values.tolist())
    require(valid, "alphas", "finite numbers from 0", alphas)
    return values.astype(np.float64)


@dataclass(eq=False, repr=False)
class RidgeCV(MultiOutputMixin, CrossValidatedModel):
    """`Ridge` with the best of `alphas`.

    Args:
        alphas: The strengths to try.
        cv: None is exact leave-one-out, in two passes. A number is that many consecutive folds,
            in one pass. A scikit-learn splitter takes two passes for each split.
        scoring: "r2" or "neg_mean_squared_error". By default the second for leave-one-out, and
            the first for folds.

    Attributes:
        alpha_, best_score_: The choice and its score.
        mse_path_: The mean squared error for each alpha, and each fold if there are folds.
    """

    alphas: Any = (0.1, 1.0, 10.0)
    _: KW_ONLY
    scoring: str | None = None

    def _penalty(self) -> Penalty:
        known = None, "r2", "neg_mean_squared_error"
        require(self.scoring in known, "scoring", f"one of {known}", self.scoring)
        alphas = _given_alphas(self.alphas).tolist()
        if self.cv is None and (self.positive or 0 in alphas):
            raise ValueError("Leave-one-out needs alphas above 0, and positive=False. Use cv=5.")
        return elastic(self, max(alphas), 0.0, on_mean=False)

    def _choose(self, validation: Validation) -> tuple[Penalty, dict[str, Any]]:
        alphas = _given_alphas(self.alphas)
        order = np.argsort(-alphas, kind="stable")  # each descent starts from the last
        scores = validation.scores([replace(self._penalty(), l2=alpha) for alpha in alphas[order]])
        mse, r2 = scores.mse[np.argsort(order)], scores.r2[np.argsort(order)]
        return self._best((r2 if self.scoring in (None, "r2") else -mse).mean(axis=1), mse)

    def _best(self, scores: Floats, mse: Floats) -> tuple[Penalty, dict[str, Any]]:
        alpha = float(_given_alphas(self.alphas)[np.argmax(scores)])
        chosen = {"alpha_": alpha, "best_score_": float(scores.max()), "mse_path_": mse}
        return replace(self._penalty(), l2=alpha), chosen

    def _solve(
        self, objective: Objective, settings: Settings, monitor: Monitor, data: Dataset
    ) -> Solution:
        if self.cv is not None:
            return super()._solve(objective, settings, monitor, data)
        alphas, p, moments = _given_alphas(self.alphas), objective.n_features, None
        monitor.begin("leave-one-out", direct=True)
        if wide.applies(objective):
            rows = wide.Rows.of(objective)
            means, squared = rows.means, leave_one_out.from_rows(objective, rows, alphas)
            variation = (rows.centred[:, p:] ** 2).sum(axis=0)
        else:
            try:
                normal.require_room(objective, extra_copies=3)
            except DoesNotFit as error:
                raise DataError(f"Leave-one-out needs XᵀX, so use cv=5. {error}") from None
            moments = objective.moments()
            require_rows(moments.means.count)
            means, variation = moments.means, moments.squares[p:]
            squared = leave_one_out.from_moments(objective, moments, alphas)
        mse = squared / means.count
        scores = 1 - squared / max(variation.mean(), 1e-300) if self.scoring == "r2" else -mse
        penalty, chosen = self._best(scores, mse)
        return _refit(replace(objective, penalty=penalty), settings, monitor, moments, chosen)


@dataclass(kw_only=True, eq=False, repr=False)
class LassoCV(CrossValidatedModel):
    """`Lasso` with the alpha of the lowest error. One pass gives the whole path and all folds.

    Args:
        alphas: The strengths to try, or how many: they then go down, in even ratios, from the
            weakest that leaves all coefficients zero.
        eps: The last of those as a share of the first.
        cv: The number of consecutive folds (default 5), or a scikit-learn splitter.

    Attributes:
        alpha_, alphas_: The choice, and what it was chosen from.
        mse_path_: The mean squared error for each alpha and fold.
    """

    eps: float = 1e-3
    alphas: Any = 100

    def _ratios(self) -> list[Any]:
        return [1.0]

    def _penalty(self) -> Penalty:
        if isinstance(self.alphas, Integral):
            require(int(self.alphas) > 0, "alphas", "a count from 1, or a list", self.alphas)
            require(
                isinstance(self.eps, Real) and 0 < self.eps <= 1,
                "eps",
                "above 0 and at most 1",
                self.eps,
            )
            require(0 not in self._ratios(), "alphas", "a list if l1_ratio is 0", self.alphas)
        else:
            _given_alphas(self.alphas)
        return max(
            (elastic(self, 1.0, r, on_mean=True) for r in self._ratios()), key=lambda p: p.l1
        )

    def _grid(self, validation: Validation, ratio: float) -> Floats:
        if not isinstance(self.alphas, Integral):
            return np.sort(_given_alphas(self.alphas))[::-1]
        unit = (
            elastic(self, 1.0, ratio, on_mean=True)
            .strengths(validation.weight, validation.spread)
            .l1
        )
        pull = validation.cross[0] if self.positive else np.abs(validation.cross[0])
        first = max((pull / unit).max(), 1e-300)
        return np.geomspace(first, first * self.eps, int(self.alphas))

    def _choose(self, validation: Validation) -> tuple[Penalty, dict[str, Any]]:
        ratios = self._ratios()
        grids = np.array([self._grid(validation, ratio) for ratio in ratios])
        penalties = [
            elastic(self, a, r, on_mean=True)
            for r, grid in zip(ratios, grids, strict=True)
            for a in grid
        ]
        mse = validation.scores(penalties).mse
        best = int(np.argmin(mse.mean(axis=1)))
        several = len(ratios) > 1 and isinstance(self.alphas, Integral)
        chosen = {
            "alpha_": float(grids.flat[best]),
            "alphas_": grids if several else grids[0],
            "mse_path_": np.squeeze(mse.reshape(*grids.shape, -1)),
        }
        if hasattr(self, "l1_ratio"):
            chosen["l1_ratio_"] = ratios[best // grids.shape[1]]
        return penalties[best], chosen


@dataclass(kw_only=True, eq=False, repr=False)
class ElasticNetCV(LassoCV):
    """`ElasticNet`, chosen as in `LassoCV`. Of a list of `l1_ratio`, `l1_ratio_` is the best."""

    l1_ratio: Any = 0.5

    def _ratios(self) -> list[Any]:
        require(np.size(self.l1_ratio), "l1_ratio", "a number or a list of them", self.l1_ratio)
        return np.ravel(self.l1_ratio).tolist()
