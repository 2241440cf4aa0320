"""scikit-learn's names for scores, and the totals that give them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.errors import require
from dgd.families.base import Family
from dgd.rows import Floats, Reduction, Tile
from dgd.rows.products import predictors
from dgd.stats.metrics import Errors, scoring
from dgd.stats.softmax import ClassScores

# Each has its entry among a total's scores, and that entry's sign and power.
_OF_CLASSES = {
    "neg_log_loss": ("log_loss", -1, 1),
    "accuracy": ("accuracy", 1, 1),
    "d2_log_loss_score": ("d2", 1, 1),
}
_OF_MEANS = {
    "neg_mean_squared_error": ("rmse", -1, 2),
    "neg_root_mean_squared_error": ("rmse", -1, 1),
    "neg_mean_absolute_error": ("mae", -1, 1),
    "r2": ("r2", 1, 1),
}
_DEVIANCES = {1.0: "neg_mean_poisson_deviance", 2.0: "neg_mean_gamma_deviance"}


@dataclass(frozen=True)
class Scorer:
    """A score of which more is better."""

    name: str
    entry: str
    sign: int
    power: int

    @classmethod
    def of_classes(cls, name: str | None) -> Self:
        return cls._among(_OF_CLASSES, name or "neg_log_loss")

    @classmethod
    def of_tweedie(cls, name: str | None, power: float) -> Self:
        deviance = _DEVIANCES.get(power, "neg_mean_tweedie_deviance")
        return cls._among({deviance: ("deviance", -1, 1), **_OF_MEANS}, name or deviance)

    @classmethod
    def _among(cls, known: dict[str, tuple[str, int, int]], name: str) -> Self:
        require(isinstance(name, str) and name in known, "scoring", f"one of {tuple(known)}", name)
        return cls(name, *known[name])

    @property
    def loss_factor(self) -> float | None:
        """By how much the mean loss gives this score, if it does."""
        return {"log_loss": -1.0, "deviance": -2.0}.get(self.entry)

    def reduction(self, family: Family, theta: Floats) -> Reduction[Any, Any]:
        if family.n_margins > 1:
            return ClassScores.reduction(theta)
        if self.name not in _OF_MEANS:
            return scoring(family, theta)
        return Reduction("score", partial(Errors.zero, 1), partial(_add_means, family, theta))

    def value(self, total: Any) -> float:
        return self.sign * total.scores()[self.entry] ** self.power


def _add_means(family: Family, theta: Floats, total: Errors, tile: Tile) -> None:
    """Add the errors of the expected y, as those of a model whose one feature that is."""
    means = tile.with_features(tile.schema, family.mean(predictors(tile, theta)))
    total.add(replace(means, extras={}), np.array([[1.0, 0.0]]))
