"""Regression that outliers in y do not sway: of a quantile, and with Huber's loss."""

import math
from dataclasses import dataclass

from dgd.errors import is_number, require
from dgd.estimators.base import LinearModel
from dgd.estimators.docstrings import documented
from dgd.estimators.sklearn_types import RegressorMixin
from dgd.families.huber import Huber
from dgd.families.quantile import Quantile
from dgd.fitting.model import Specification


@dataclass(kw_only=True, eq=False, repr=False)
class _Robust(RegressorMixin, LinearModel):
    """The models that have a solver of their own.

    Parameters
    ----------
    bounds : None
        This model takes no bounds.
    solver : {"auto"}
        This model has a solver of its own.
    learning_rate : {"auto"}
        Its solver takes no rate.
    batch_size : None
        Its solver takes no batches.
    """

    standardize: bool = False

    def _require_own_solver(self) -> None:
        fixed = {"solver": "auto", "learning_rate": "auto", "batch_size": None, "bounds": None}
        for name, default in fixed.items():
            value, rule = getattr(self, name), f"{default!r}, as this model has a solver of its own"
            require(isinstance(value, str | None) and value == default, name, rule, value)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class QuantileRegressor(_Robust):
    """Minimise mean pinball loss + alpha·‖coef‖₁, to predict a quantile of y.

    The fit is exact: `converged_` means that a solution of the dual program proves the loss to be
    within `tol` of its minimum. Where several fits share that loss, it is one of them.

    Parameters
    ----------
    quantile : float
        The share of the rows that lie below the prediction, between 0 and 1.

    Examples
    --------
    >>> import dgd
    >>> model = dgd.QuantileRegressor().fit([[0], [1], [2], [3], [4]], [1, 3, 50, 7, 9])
    >>> model.predict([[5]]).round(6).tolist()
    [11.0]
    """

    quantile: float = 0.5
    alpha: float = 0.0

    def specification(self) -> Specification:
        valid = is_number(self.quantile) and 0 < self.quantile < 1
        require(valid, "quantile", "one number between 0 and 1, such as 0.9", self.quantile)
        self._require_own_solver()
        return self._specify(Quantile(float(self.quantile)), self.alpha, 1.0, on_mean=True)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class HuberRegressor(_Robust):
    """Minimise Σ σ·(1 + H(r/σ)) + alpha·‖coef‖² over the coefficients and the scale σ.

    r is a residual, and H(z) is z² up to |z| = epsilon and 2·epsilon·|z| − epsilon² beyond.

    Parameters
    ----------
    epsilon : float
        From 1. Residuals beyond epsilon·σ count as outliers, so less is more robust.
    alpha : float
        The strength of the penalty. `summary` needs 0.

    Attributes
    ----------
    scale_ : float
        The fitted σ.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [0.1, 0.9, 50, 3.1, 3.9, 5.1]
    >>> dgd.HuberRegressor().fit(X, y).coef_.round(1).tolist()
    [1.0]
    """

    epsilon: float = 1.35
    alpha: float = 0.0001

    def specification(self) -> Specification:
        valid = is_number(self.epsilon) and 1 <= self.epsilon < math.inf
        require(valid, "epsilon", "one finite number from 1", self.epsilon)
        self._require_own_solver()
        return self._specify(Huber(float(self.epsilon)), self.alpha, 0.0, on_mean=False)
