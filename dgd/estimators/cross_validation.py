"""Least squares with a penalty that cross-validation chooses."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dgd.errors import is_number, require, switch
from dgd.estimators.base import LinearModel
from dgd.estimators.docstrings import documented
from dgd.estimators.sklearn_types import MultiOutputMixin, RegressorMixin
from dgd.families.gaussian import Gaussian
from dgd.fitting.arguments import are_names
from dgd.fitting.id_columns import fold_ids_apart, with_fold_ids
from dgd.fitting.model import Specification
from dgd.formats.libraries import is_frame
from dgd.rows import Floats
from dgd.solvers.validation.search import ElasticNetSearch, RidgeSearch
from dgd.storage.location import PathLike, StorageOptions


class _Chosen:
    alpha_: float
    alphas_: Floats
    l1_ratio_: float
    best_score_: float
    mse_path_: Floats


@dataclass(kw_only=True, eq=False, repr=False)
class CrossValidated(_Chosen, LinearModel):
    """The models that choose their own penalty.

    Parameters
    ----------
    cv : int, splitter or list of splits
        The number of consecutive folds (by default 5), or a scikit-learn splitter.

    Attributes
    ----------
    alpha_ : float
        The strength that was chosen.
    """

    cv: Any = None
    standardize: bool = False

    @documented
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        coef_init: ArrayLike | LinearModel | None = None,
        intercept_init: ArrayLike | None = None,
        checkpoint: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Choose the penalty, and fit all rows with it.

        Parameters
        ----------
        groups : str or array-like
            A column's name, or an array. Rows with the same value stay in one fold.

        Returns
        -------
        self
            The fitted estimator.
        """
        if groups is not None:
            if isinstance(groups, str) and is_frame(X) and not are_names(y, sample_weight, offset):
                X, groups = fold_ids_apart(X, groups, self.formula is not None)
            X = with_fold_ids(self.training_data(X, y, sample_weight, offset), groups)
            y = sample_weight = offset = None
        return super().fit(
            X,
            y,
            sample_weight,
            offset=offset,
            coef_init=coef_init,
            intercept_init=intercept_init,
            checkpoint=checkpoint,
            storage_options=storage_options,
        )


@dataclass(kw_only=True, eq=False, repr=False)
class _OfSquares(RegressorMixin, CrossValidated):
    positive: bool = False


@documented
@dataclass(eq=False, repr=False)
class RidgeCV(MultiOutputMixin, _OfSquares):
    """Fit `Ridge` with the best of `alphas`.

    Parameters
    ----------
    alphas : array-like
        The strengths to try.
    cv : int, splitter or list of splits
        None is exact leave-one-out, in two passes. A number is that many consecutive folds, in one
        pass. So is a splitter whose folds partition the rows; any other takes a pass for each
        split. A row that a split repeats counts as often.
    scoring : {"r2", "neg_mean_squared_error"}
        What to choose by. By default the second for leave-one-out, and the first for folds.
    alpha_per_target : bool
        Whether leave-one-out chooses for each target on its own.

    Attributes
    ----------
    alpha_ : float or ndarray
        The strength that was chosen, or with `alpha_per_target` one for each target.
    best_score_ : float
        Its score.
    mse_path_ : ndarray
        The mean squared error for each alpha, and each fold if there are folds.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0, 1], [1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [1, 2, 5, 6, 9, 10]
    >>> model = dgd.RidgeCV(alphas=[0.1, 1, 10]).fit(X, y)
    >>> model.alpha_
    0.1
    """

    alphas: ArrayLike = (0.1, 1.0, 10.0)
    _: KW_ONLY
    scoring: str | None = None
    alpha_per_target: bool = False

    def specification(self) -> Specification:
        known = None, "r2", "neg_mean_squared_error"
        require(self.scoring in known, "scoring", f"one of {known}", self.scoring)
        alphas = _given_alphas(self.alphas)
        if self.cv is None and (self.positive or 0 in alphas):
            raise ValueError("Leave-one-out needs alphas above 0, and positive=False. Use cv=5.")
        others = {
            "search": RidgeSearch(alphas, self.scoring, switch(vars(self), "alpha_per_target")),
            "cv": self.cv,
            "several_targets": True,
        }
        return self._specify(Gaussian(), alphas.max(), 0.0, on_mean=False, **others)


@dataclass(kw_only=True, eq=False, repr=False)
class _AlongPath(_OfSquares):
    """Least squares along a path of L1 penalties.

    Parameters
    ----------
    alphas : int or array-like
        The strengths to try, or how many: they then go down, in even ratios, from the weakest that
        leaves all coefficients zero.
    eps : float
        The last of those strengths as a share of the first.

    Attributes
    ----------
    alphas_ : ndarray
        The strengths that were tried.
    mse_path_ : ndarray
        The mean squared error for each alpha and fold, and first for each of several ratios.
    """

    eps: float = 1e-3
    alphas: ArrayLike | int = 100

    def _along_path(self, ratios: list[float] | None) -> Specification:
        alphas = checked_path(self.alphas, self.eps, ratios or ())
        valid = not isinstance(alphas, int) or 0 not in (ratios or ())
        require(valid, "alphas", "a list if l1_ratio is 0", alphas)
        search, cv = ElasticNetSearch(alphas, self.eps, ratios), 5 if self.cv is None else self.cv
        return self._specify(
            Gaussian(), 1.0, max(ratios or [1.0]), on_mean=True, search=search, cv=cv
        )


@documented
class LassoCV(_AlongPath):
    """Fit `Lasso` with the alpha of the lowest error. One pass gives the whole path and all folds.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0, 1], [1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [1, 2, 5, 6, 9, 10]
    >>> model = dgd.LassoCV(cv=3).fit(X, y)
    >>> model.mse_path_.shape
    (100, 3)
    """

    def specification(self) -> Specification:
        return self._along_path(None)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class ElasticNetCV(_AlongPath):
    """Fit `ElasticNet` with the alpha and the L1 ratio of the lowest error, in one pass.

    Parameters
    ----------
    l1_ratio : float or list of float
        The share of the penalty that is L1, or a list to choose from.

    Attributes
    ----------
    l1_ratio_ : float
        The ratio that was chosen.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0, 1], [1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [1, 2, 5, 6, 9, 10]
    >>> model = dgd.ElasticNetCV(l1_ratio=[0.5, 1.0], cv=3).fit(X, y)
    >>> model.l1_ratio_
    1.0
    """

    l1_ratio: ArrayLike = 0.5

    def specification(self) -> Specification:
        require(np.size(self.l1_ratio), "l1_ratio", "a number or a list of them", self.l1_ratio)
        return self._along_path(np.ravel(self.l1_ratio).tolist())


def checked_path(alphas: Any, eps: Any, ratios: Sequence[Any]) -> Floats | int:
    """Check the parameters of a path, and return its strengths, or how many it is to have."""
    for ratio in ratios:
        require(is_number(ratio) and 0 <= ratio <= 1, "l1_ratio", "from 0 to 1", ratio)
    if not isinstance(alphas, Integral):
        return _given_alphas(alphas)
    require(int(alphas) > 0, "alphas", "a count from 1, or a list", alphas)
    require(is_number(eps) and 0 < eps <= 1, "eps", "above 0 and at most 1", eps)
    return int(alphas)


def _given_alphas(alphas: Any) -> Floats:
    values = np.atleast_1d(np.asarray(alphas))
    valid = values.ndim == 1 and values.size and values.dtype.kind in "iuf"
    valid = valid and all(0 <= value < np.inf for value in values.tolist())
    require(valid, "alphas", "finite numbers from 0", alphas)
    return values.astype(np.float64)
