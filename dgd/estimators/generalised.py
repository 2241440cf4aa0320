"""What the models with other losses than the squared one share."""

from abc import abstractmethod
from functools import partial

from dgd.estimators.base import LinearModel
from dgd.fitting import predict as predicting
from dgd.rows.reduction import Reduction
from dgd.rows.tile import Floats
from dgd.stats.metrics import Averages


class GeneralisedModel(LinearModel):
    @staticmethod
    @abstractmethod
    def _mean(margins: Floats) -> Floats: ...

    @staticmethod
    @abstractmethod
    def _measures(slope: Floats, y: Floats) -> list[Floats]:
        """For each row: its log-likelihood if the loss were 0, then what `_scores` needs."""

    def _scoring(self, theta: Floats) -> Reduction[Averages]:
        add = partial(Averages.add, loss=self._loss(), theta=theta, measures=self._measures)
        return Reduction("score", Averages, add)

    def _prediction(self) -> predicting.Output:
        return predicting.Output(self._mean)


def explained(loss: float, featureless: float) -> float:
    """D²: the share of the deviance that the features explain."""
    return 1 - loss / featureless if featureless > 1e-14 else float(loss <= 1e-14)
