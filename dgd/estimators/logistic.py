"""Logistic regression on two classes, and softmax on more."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax

from dgd.design.target import ClassWeight
from dgd.errors import is_number, require
from dgd.estimators.base import LinearModel
from dgd.estimators.docstrings import documented
from dgd.estimators.sklearn_types import ClassifierMixin
from dgd.families.binomial import Binomial
from dgd.fitting.model import Specification
from dgd.fitting.predict import Missing, Output, Unknown
from dgd.rows import Array, Floats

_RATIOS = {"l1": 1.0, "l2": 0.0}


class _Classified:
    classes_: Array
    class_weight_: Floats


class Classifier(_Classified, ClassifierMixin, LinearModel):
    """The models of classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in order. For two, the margin is the log-odds of the second.
    class_weight_ : ndarray of shape (n_classes,)
        The factor on the weights of each class's rows.
    """

    @documented
    def decision_function(
        self,
        X: Any,
        *,
        unknown: Unknown | None = None,
        missing: Missing | None = None,
        offset: Any = None,
    ) -> Any:
        """Return the log-odds of `classes_[1]`, or for more than two each class's margin.

        Parameters
        ----------
        X : Dataset, array-like, table, path, dict or list of dict
            New rows. Named columns are matched by name. A dict is one row, and a list of dicts
            several.

        Returns
        -------
        ndarray or dask array
            Of shape (n_rows,), or (n_rows, n_classes) for more than two. It is a dask array for a
            `Dataset` or other lazy input.
        """
        k = self.fitted_model().family.n_margins
        output = Output(np.asarray, (k,) if k > 1 else ())
        return self._per_row(X, output, unknown, missing, offset)

    @documented
    def predict_proba(
        self,
        X: Any,
        *,
        unknown: Unknown | None = None,
        missing: Missing | None = None,
        offset: Any = None,
    ) -> Any:
        """Return each row's probabilities, with a column for each of `classes_`.

        Parameters
        ----------
        X : Dataset, array-like, table, path, dict or list of dict
            New rows. Named columns are matched by name. A dict is one row, and a list of dicts
            several.

        Returns
        -------
        ndarray or dask array
            Of shape (n_rows, n_classes). It is a dask array for a `Dataset` or other lazy input.
        """
        return self._per_row(X, self._by_class(expit, softmax), unknown, missing, offset)

    @documented
    def predict_log_proba(
        self,
        X: Any,
        *,
        unknown: Unknown | None = None,
        missing: Missing | None = None,
        offset: Any = None,
    ) -> Any:
        """Return the logarithm of `predict_proba`, accurate also where that rounds to 0.

        Parameters
        ----------
        X : Dataset, array-like, table, path, dict or list of dict
            New rows. Named columns are matched by name. A dict is one row, and a list of dicts
            several.

        Returns
        -------
        ndarray or dask array
            Of shape (n_rows, n_classes). It is a dask array for a `Dataset` or other lazy input.
        """
        return self._per_row(X, self._by_class(log_expit, log_softmax), unknown, missing, offset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        stochastic = self.solver in ("sgd", "minibatch") or self.batch_size is not None
        tags.classifier_tags.multi_class = self.learning_rate == "auto" and not stochastic
        return tags

    def _by_class(self, of_two: Callable[..., Floats], of_more: Callable[..., Floats]) -> Output:
        if (k := self.fitted_model().family.n_margins) > 1:
            return Output(partial(of_more, axis=1), (k,))
        return Output(partial(_for_both, of_two), (2,))


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class LogisticRegression(Classifier):
    """Minimise Σ log loss + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²).

    More than two classes, up to 1,000, get scikit-learn's softmax: a row of `coef_` for each.

    Parameters
    ----------
    alpha : float
        The strength of the penalty. 0 is none, which `summary` needs.
    C : float
        If given, alpha is 1/C.
    penalty : {"elasticnet", "l1", "l2", None}
        As in scikit-learn before 1.8. None turns the penalty off, and "l1" and "l2" take the place
        of `l1_ratio`.

    Examples
    --------
    >>> import dgd
    >>> model = dgd.LogisticRegression().fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0], [3]]).tolist(), model.predict_proba([[1.5]]).round(2).tolist()
    (['no', 'yes'], [[0.5, 0.5]])
    """

    alpha: float = 1.0
    C: float | None = None
    l1_ratio: float = 0.0
    penalty: str | None = "elasticnet"
    class_weight: ClassWeight = None
    standardize: bool = False

    def specification(self) -> Specification:
        known = None, "l1", "l2", "elasticnet"
        require(self.penalty in known, "penalty", f"one of {known}", self.penalty)
        require(self.C is None or (is_number(self.C) and self.C > 0), "C", "above 0", self.C)
        alpha = 0.0 if self.penalty is None else self.alpha if self.C is None else 1 / self.C
        ratio = _RATIOS.get(self.penalty or "", self.l1_ratio)
        return self._specify(
            Binomial(), alpha, ratio, on_mean=False, class_weight=self.class_weight
        )


def _for_both(function: Callable[[Floats], Floats], margins: Floats) -> Floats:
    return function(np.hstack([-margins, margins]))
