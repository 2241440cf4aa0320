"""Least squares, plain or with a given penalty."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from dgd.estimators.base import LinearModel
from dgd.estimators.docstrings import documented
from dgd.estimators.sklearn_types import MultiOutputMixin, RegressorMixin
from dgd.families.gaussian import Gaussian
from dgd.fitting.model import Specification


class LeastSquares(MultiOutputMixin, RegressorMixin, LinearModel):
    """The models whose moments determine the fit, so that it can take in further rows."""

    @documented
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        batch_id: object = None,
    ) -> Self:
        """Become the exact fit on these rows and all that were seen before, which are not read.

        Columns and levels are matched by name. A formula keeps the knots, means and pooled levels
        of the first rows. It may have no absorbed effects and no instruments.

        Parameters
        ----------
        batch_id : str, number or date
            A name for these rows. One that was seen before is refused. It counts by its value: 5,
            5.0 and "5" are one batch.

        Returns
        -------
        self
            The fitted estimator.
        """
        from dgd.fitting import update

        if "_fitted" not in vars(self):
            specification, data = self.validate(self.training_data(X, y, sample_weight, offset))
            return self.adopt(update.partial_fit(specification, None, data, batch_id))
        earlier = self.fitted_model()
        specification, data = self._as_fitted(), earlier.prepare(X, y, sample_weight, offset=offset)
        return self.adopt(update.partial_fit(specification, earlier, data, batch_id))

    @documented
    def merge(self, other: Self) -> Self:
        """Return a new model: the exact fit on the rows of both, matched by name.

        Parameters
        ----------
        other : estimator
            A fitted model of the same class, penalty and formula.

        Returns
        -------
        estimator
            The fit on all rows. The two models stay as they are.
        """
        if type(other) is not type(self):
            raise ValueError(
                f"A {type(self).__name__} cannot be merged with a {type(other).__name__}."
            )
        from sklearn.base import clone

        from dgd.fitting import update

        own, theirs = self._as_fitted(), other._as_fitted()
        if (own.fit_intercept, own.penalty) != (theirs.fit_intercept, theirs.penalty):
            raise ValueError(f"{self!r} and {other!r} minimise different things. Fit both alike.")
        return clone(self).adopt(update.merge(own, self.fitted_model(), other.fitted_model()))

    def _as_fitted(self) -> Specification:
        """Return the specification of the parameters as they are now, with the fit's formula."""
        specification, formula = self.specification(), self.fitted_model().design.formula
        if (formula and formula.text) != self.formula:
            raise ValueError("The formula has changed since the fit, so its moments are of no use.")
        if formula is None:
            return specification
        if not formula.is_plain and formula.every_level != specification.keeps_every_level:
            raise ValueError("A formula has other terms with a penalty than without. Fit anew.")
        return replace(specification, formula=formula, fit_intercept=formula.intercept)

    def _least_squares(
        self, alpha: Any, l1_ratio: Any, on_mean: bool, **others: Any
    ) -> Specification:
        return self._specify(Gaussian(), alpha, l1_ratio, on_mean, several_targets=True, **others)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class LinearRegression(LeastSquares):
    """Minimise ½·mean((Xθ − y)²). Dependent columns give the shortest solution.

    The formula "y ~ x + [d ~ z]" fits two-stage least squares, with z as the instrument for d.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0, 1], [1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [1, 2, 5, 6, 9, 10]
    >>> model = dgd.LinearRegression().fit(X, y)
    >>> model.coef_.round(2).tolist()
    [2.0, 1.0]
    """

    positive: bool = False

    def specification(self) -> Specification:
        return self._least_squares(0.0, 0.0, on_mean=False, keeps_y_shape=True)


@dataclass(eq=False, repr=False)
class _Penalised(LeastSquares):
    """Least squares with a given penalty.

    Parameters
    ----------
    alpha : float
        The strength of the penalty, from 0.
    """

    alpha: float = 1.0
    _: KW_ONLY
    standardize: bool = False
    positive: bool = False


@documented
class Ridge(_Penalised):
    """Minimise Σ(Xθ − y)² + alpha·‖coef‖².

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0, 1], [1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [1, 2, 5, 6, 9, 10]
    >>> model = dgd.Ridge(alpha=1.0).fit(X, y)
    >>> model.coef_.round(2).tolist()
    [1.85, 0.51]
    """

    def specification(self) -> Specification:
        return self._least_squares(self.alpha, 0.0, on_mean=False)


@documented
class Lasso(_Penalised):
    """Minimise ½·mean((Xθ − y)²) + alpha·‖coef‖₁, which sets weak coefficients to zero.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0, 1], [1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [1, 2, 5, 6, 9, 10]
    >>> model = dgd.Lasso(alpha=0.5).fit(X, y)
    >>> model.coef_.round(2).tolist()
    [1.74, 0.0]
    """

    def specification(self) -> Specification:
        return self._least_squares(self.alpha, 1.0, on_mean=True)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class ElasticNet(_Penalised):
    """Minimise ½·mean((Xθ − y)²) + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²).

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0, 1], [1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [1, 2, 5, 6, 9, 10]
    >>> model = dgd.ElasticNet(alpha=0.5, l1_ratio=0.5).fit(X, y)
    >>> model.coef_.round(2).tolist()
    [1.68, 0.0]
    """

    l1_ratio: float = 0.5

    def specification(self) -> Specification:
        return self._least_squares(self.alpha, self.l1_ratio, on_mean=True)
