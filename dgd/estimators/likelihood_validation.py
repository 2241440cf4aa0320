"""Logistic and Tweedie models with a penalty that cross-validation chooses."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dgd.design.target import ClassWeight
from dgd.errors import require
from dgd.estimators.cross_validation import CrossValidated, checked_path
from dgd.estimators.docstrings import documented
from dgd.estimators.logistic import Classifier
from dgd.estimators.tweedie import OfPower, tweedie
from dgd.families.base import Family
from dgd.families.binomial import Binomial
from dgd.fitting.model import Specification
from dgd.fitting.scorers import Scorer
from dgd.rows import Floats
from dgd.solvers.validation.likelihood import LikelihoodSearch


class _Scored:
    score_path_: Floats


@dataclass(kw_only=True, eq=False, repr=False)
class _ByScore(_Scored, CrossValidated):
    """The models that choose a penalty by a score of their predictions.

    Parameters
    ----------
    alphas : int or array-like
        The strengths to try, or how many. With an L1 part they then go down from the weakest that
        leaves all coefficients zero. Without one they span all that matter.
    l1_ratio : float or list of float
        The share of the penalty that is L1, or a list to choose from.
    eps : float
        With an L1 part, the last strength as a share of the first.

    Attributes
    ----------
    l1_ratio_ : float
        The ratio that was chosen.
    alphas_ : ndarray
        The strengths that were tried.
    best_score_ : float
        The mean score of the choice.
    score_path_ : ndarray
        The score for each alpha and fold, and first for each of several ratios.
    """

    alphas: ArrayLike | int = 20
    l1_ratio: ArrayLike = 0.0
    eps: float = 1e-4
    scoring: str | None = None

    def _searching(
        self, family: Family, scorer: Scorer, on_mean: bool, **others: Any
    ) -> Specification:
        require(np.size(self.l1_ratio), "l1_ratio", "a number or a list of them", self.l1_ratio)
        ratios = np.ravel(self.l1_ratio).tolist()
        search = LikelihoodSearch(
            checked_path(self.alphas, self.eps, ratios), self.eps, ratios, scorer
        )
        cv = 5 if self.cv is None else self.cv
        return self._specify(family, 1.0, max(ratios), on_mean, search=search, cv=cv, **others)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class LogisticRegressionCV(Classifier, _ByScore):
    """Fit `LogisticRegression` with the alpha of the best score. An alpha is 1/C.

    Parameters
    ----------
    cv : int, splitter or list of splits
        The number of folds (default 5), which each get their share of every class, as in
        `StratifiedKFold`. Or a scikit-learn splitter.
    scoring : str
        "neg_log_loss" (the default), "accuracy", "d2_log_loss_score", and for two classes "roc_auc"
        or "average_precision".
    class_weight : dict or "balanced"
        A weight for each label, or "balanced". The scores are weighted by it too.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [0, 0, 0, 1, 1, 1]
    >>> dgd.LogisticRegressionCV(alphas=[1, 100], cv=3).fit(X, y).alpha_
    1.0
    """

    class_weight: ClassWeight = None

    def specification(self) -> Specification:
        scorer = Scorer.of_classes(self.scoring)
        return self._searching(Binomial(), scorer, False, class_weight=self.class_weight)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class TweedieRegressorCV(OfPower, _ByScore):
    """Fit `TweedieRegressor` with the alpha of the best score. Power 1 is Poisson, and 2 Gamma.

    Parameters
    ----------
    scoring : str
        By default minus the family's mean deviance. Or "neg_mean_squared_error",
        "neg_root_mean_squared_error", "neg_mean_absolute_error" or "r2".

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [1, 2, 4, 8, 16, 32]
    >>> dgd.TweedieRegressorCV(power=1, alphas=[0.01, 10], cv=3).fit(X, y).alpha_
    0.01
    """

    power: float = 0.0
    link: Literal["auto", "identity", "log"] = "auto"

    def specification(self) -> Specification:
        family = tweedie(self.power, self.link)
        return self._searching(family, Scorer.of_tweedie(self.scoring, family.power), True)
