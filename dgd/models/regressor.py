"""What the models with the squared loss share."""

from sklearn.base import RegressorMixin

from dgd.core.losses.base import Loss
from dgd.core.losses.squared import Squared
from dgd.core.metrics import Errors
from dgd.core.passes import Reduction
from dgd.core.tile import Floats
from dgd.models.base import LinearModel


class SquaredLossModel(RegressorMixin, LinearModel):
    score = LinearModel.score

    def _scoring(self, theta: Floats) -> Reduction[Errors]:
        return Errors.reduction(theta)

    def _scores(self, total: Errors) -> dict[str, float]:
        return total.scores()

    def _loss(self) -> Loss:
        return Squared()
