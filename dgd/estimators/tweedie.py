"""Regression for outcomes whose spread grows with their mean: costs, durations and claims."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from dgd.errors import is_number, require
from dgd.estimators.base import LinearModel
from dgd.estimators.docstrings import documented
from dgd.estimators.sklearn_types import RegressorMixin
from dgd.families.tweedie import Tweedie
from dgd.fitting.model import Specification

_LINKS = "auto", "identity", "log"


class OfPower(RegressorMixin, LinearModel):
    """The models of a Tweedie distribution.

    Parameters
    ----------
    power : float
        The variance of y is in proportion to its mean to this power: 0 is the normal distribution,
        1 Poisson's, 2 Gamma and 3 the inverse Gaussian. Between 1 and 2, y has exact zeros beside
        positive amounts, as insurance claims have.
    link : {"auto", "identity", "log"}
        "auto" is the identity for a power up to 0, and else the log.
    """

    def __sklearn_tags__(self) -> Any:
        tags, power = super().__sklearn_tags__(), getattr(self, "power", 2)
        tags.target_tags.positive_only = not is_number(power) or power >= 1
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class _OfDeviance(OfPower):
    alpha: float = 0.0
    l1_ratio: float = 0.0
    standardize: bool = False


@documented
class GammaRegressor(_OfDeviance):
    """Minimise ½·mean Gamma deviance + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²).

    It has the log link, and suits a y above 0 whose standard deviation follows its mean.

    Examples
    --------
    >>> import dgd
    >>> model = dgd.GammaRegressor().fit([[0], [1], [2]], [1, 2, 4])
    >>> model.predict([[3]]).round(6).tolist()
    [8.0]
    """

    def specification(self) -> Specification:
        return self._specify(Tweedie(2.0), self.alpha, self.l1_ratio, on_mean=True)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class TweedieRegressor(_OfDeviance):
    """Minimise ½·mean Tweedie deviance + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²).

    Examples
    --------
    >>> import dgd
    >>> model = dgd.TweedieRegressor(power=1.5).fit([[0], [0], [1], [1]], [0, 2, 0, 6])
    >>> model.predict([[2]]).round(6).tolist()
    [9.0]
    """

    power: float = 0.0
    link: Literal["auto", "identity", "log"] = "auto"

    def specification(self) -> Specification:
        return self._specify(tweedie(self.power, self.link), self.alpha, self.l1_ratio, True)


def tweedie(power: Any, link: Any) -> Tweedie:
    """Check the two parameters, and return their family."""
    valid = is_number(power) and math.isfinite(power) and not 0 < power < 1
    require(valid, "power", "a number up to 0, or from 1", power)
    require(link in _LINKS, "link", f"one of {_LINKS}", link)
    return Tweedie(float(power), power <= 0 if link == "auto" else link == "identity")
