"""Poisson regression with a log link."""

from dataclasses import dataclass
from typing import Any

from dgd.estimators.base import LinearModel
from dgd.estimators.docstrings import documented
from dgd.estimators.sklearn_types import RegressorMixin
from dgd.families.poisson import Poisson
from dgd.fitting.model import Specification


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class PoissonRegressor(RegressorMixin, LinearModel):
    """Minimise ½·mean deviance + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²).

    For counts with an exposure, give its logarithm as the offset.

    Examples
    --------
    >>> import dgd
    >>> model = dgd.PoissonRegressor().fit([[0], [1], [2]], [1, 2, 4])
    >>> model.predict([[3]]).round(6).tolist()
    [8.0]
    """

    alpha: float = 0.0
    l1_ratio: float = 0.0
    standardize: bool = False

    def specification(self) -> Specification:
        return self._specify(Poisson(), self.alpha, self.l1_ratio, on_mean=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags
