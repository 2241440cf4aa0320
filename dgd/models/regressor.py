"""What the models with the squared loss share."""

from functools import partial
from typing import Any

from sklearn.base import RegressorMixin

from dgd.core.losses.base import Loss
from dgd.core.losses.squared import Squared
from dgd.core.metrics import Errors
from dgd.core.objective import require_rows
from dgd.core.passes import Reduction
from dgd.models import predicting
from dgd.models.base import LinearModel, Unknown


class SquaredLossModel(RegressorMixin, LinearModel):
    score = LinearModel.score

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, unknown: Unknown = "error"
    ) -> dict[str, float]:
        """`r2`, `rmse` and `mae`, in one pass."""
        with predicting.scoring(self, self._prepared(X, y, sample_weight), unknown) as (
            passes,
            theta,
        ):
            start, add = partial(Errors.zero, len(theta)), partial(Errors.add, theta=theta)
            errors = passes.reduce(Reduction("score", start, add))
        require_rows(errors.means.count)
        return errors.scores()

    def _loss(self) -> Loss:
        return Squared()
