"""What the models with other losses than the squared one share."""

from abc import abstractmethod
from functools import partial
from typing import Any

from dgd.core.metrics import Averages
from dgd.core.objective import require_rows
from dgd.core.passes import Reduction
from dgd.core.tile import Floats
from dgd.models import predicting
from dgd.models.base import LinearModel, Unknown


class GeneralisedModel(LinearModel):
    @staticmethod
    @abstractmethod
    def _mean(margins: Floats) -> Floats: ...

    @staticmethod
    @abstractmethod
    def _measures(slope: Floats, y: Floats) -> list[Floats]:
        """For each row: its log-likelihood if the loss were 0, then what `_scores` needs."""

    @abstractmethod
    def _scores(self, loss: float, *measures: float) -> dict[str, float]:
        """From the means of the loss and of `_measures`. The first is `score`; "d2" is needed."""

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, unknown: Unknown = "error"
    ) -> dict[str, float]:
        """The model's usual metrics, in one pass."""
        with predicting.scoring(self, self._prepared(X, y, sample_weight), unknown) as (
            passes,
            theta,
        ):
            add = partial(Averages.add, loss=self._loss(), theta=theta, measures=self._measures)
            total = passes.reduce(Reduction("score", Averages, add))
        require_rows(total.count)
        return self._scores(*total.means)

    def _prediction(self) -> predicting.Output:
        return predicting.Output(self._mean)


def explained(loss: float, featureless: float) -> float:
    """D²: the share of the deviance that the features explain."""
    return 1 - loss / featureless if featureless > 1e-14 else float(loss <= 1e-14)
