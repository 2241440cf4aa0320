"""Least squares, plain or with a given penalty."""

from dataclasses import KW_ONLY, dataclass

from sklearn.base import MultiOutputMixin

from dgd.estimators.parameters import elastic
from dgd.estimators.updating import UpdatableModel
from dgd.rows.schema import Schema
from dgd.solvers.penalty import Penalty


@dataclass(kw_only=True, eq=False, repr=False)
class LinearRegression(MultiOutputMixin, UpdatableModel):
    """Minimise ½·mean((Xθ − y)²). Dependent columns give the shortest solution.

    Args:
        positive: Whether to keep the coefficients from being negative.

    `LinearModel` has the other parameters.
    """

    positive: bool = False

    def _penalty(self) -> Penalty:
        return elastic(self, 0.0, 0.0, on_mean=False)

    def _is_flat(self, schema: Schema) -> bool:
        return schema.flat_target


@dataclass(eq=False, repr=False)
class Ridge(MultiOutputMixin, UpdatableModel):
    """Minimise Σ(Xθ − y)² + alpha·‖coef‖².

    Args:
        alpha: The strength of the penalty.
        standardize: Whether the penalty is on the coefficients of standardised columns. `coef_`
            is in the data's units either way.
        positive: Whether to keep the coefficients from being negative.

    `LinearModel` has the other parameters.
    """

    alpha: float = 1.0
    _: KW_ONLY
    standardize: bool = False
    positive: bool = False

    def _penalty(self) -> Penalty:
        return elastic(self, self.alpha, 0.0, on_mean=False)


@dataclass(eq=False, repr=False)
class Lasso(MultiOutputMixin, UpdatableModel):
    """Minimise ½·mean((Xθ − y)²) + alpha·‖coef‖₁. The parameters are those of `Ridge`."""

    alpha: float = 1.0
    _: KW_ONLY
    standardize: bool = False
    positive: bool = False

    def _penalty(self) -> Penalty:
        return elastic(self, self.alpha, 1.0, on_mean=True)


@dataclass(eq=False, repr=False)
class ElasticNet(Lasso):
    """Minimise ½·mean((Xθ − y)²) + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²)."""

    _: KW_ONLY
    l1_ratio: float = 0.5

    def _penalty(self) -> Penalty:
        return elastic(self, self.alpha, self.l1_ratio, on_mean=True)
