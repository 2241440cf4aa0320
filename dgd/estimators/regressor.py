"""What the models with the squared loss share."""

from sklearn.base import RegressorMixin

from dgd.estimators.base import LinearModel
from dgd.families.base import Loss
from dgd.families.gaussian import Squared
from dgd.rows.reduction import Reduction
from dgd.rows.tile import Floats
from dgd.stats.metrics import Errors


class SquaredLossModel(RegressorMixin, LinearModel):
    score = LinearModel.score

    def _scoring(self, theta: Floats) -> Reduction[Errors]:
        return Errors.reduction(theta)

    def _scores(self, total: Errors) -> dict[str, float]:
        return total.scores()

    def _loss(self) -> Loss:
        return Squared()
