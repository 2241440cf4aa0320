"""Poisson regression with a log link."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, xlogy
from sklearn.base import RegressorMixin

from dgd.errors import DataError
from dgd.estimators.generalised import GeneralisedModel, explained
from dgd.estimators.parameters import elastic
from dgd.families.base import Loss
from dgd.families.poisson import Poisson
from dgd.rows.schema import Schema
from dgd.rows.tile import Floats, Tile
from dgd.rows.views import Step
from dgd.solvers.penalty import Penalty
from dgd.stats.metrics import Averages


@dataclass(kw_only=True, eq=False, repr=False)
class PoissonRegressor(RegressorMixin, GeneralisedModel):
    """Minimise ½·mean deviance + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²).

    For counts with an exposure, fit y = count / exposure with the exposure as the weight.

    Args:
        alpha: The strength of the penalty. 0 is none, which `summary` needs.
        l1_ratio: The share of the penalty that is L1.
        standardize: Whether the penalty is on the coefficients of standardised columns.

    `LinearModel` has the other parameters.
    """

    alpha: float = 1.0
    l1_ratio: float = 0.0
    standardize: bool = False

    score = GeneralisedModel.score

    def __sklearn_tags__(self) -> object:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _loss(self) -> Loss:
        return Poisson()

    def _penalty(self) -> Penalty:
        return elastic(self, self.alpha, self.l1_ratio, on_mean=True)

    def _target_steps(self, schema: Schema, training: bool = False) -> Sequence[Step]:
        return [_Counts()]

    def _explain_no_optimum(self, terms: str) -> str:
        return (
            f"Some rows whose counts are all zero are separable from the others by {terms}. "
            "Without a penalty the likelihood has no maximum. Use alpha > 0, or leave them out."
        )

    @staticmethod
    def _mean(margins: Floats) -> Floats:
        return np.exp(margins)

    @staticmethod
    def _measures(slope: Floats, y: Floats) -> list[Floats]:
        own = xlogy(y, y)
        return [own - y - gammaln(y + 1), y, own]

    def _scores(self, total: Averages) -> dict[str, float]:
        loss, _, mean, own = total.means
        return {"d2": explained(loss, own - float(xlogy(mean, mean))), "deviance": 2 * loss}


class _Counts(Step):
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        if (negative := tile.active(tile.y)[:, 0] < 0).any():
            row = tile.select(negative)
            place = tile.schema.place(row.row_numbers()[0])
            raise DataError(
                f"y is {row.active(row.y)[0, 0]:g} at {place}, but counts cannot be negative. "
                "Correct it, leave the row out, or use another model."
            )
        return tile
