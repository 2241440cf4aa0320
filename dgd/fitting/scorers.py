"""scikit-learn's names for scores, and the totals that give them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.errors import require
from dgd.families.base import Family
from dgd.fitting.judging import areas
from dgd.fitting.predict import scoring
from dgd.rows import Floats, Reduction, Tile
from dgd.rows.products import predictors
from dgd.solvers.objective import Objective
from dgd.stats.metrics import Errors
from dgd.stats.together import Totals

# Each has its entry among a total's scores, and that entry's sign and power.
_OF_CLASSES = {
    "neg_log_loss": ("log_loss", -1, 1),
    "accuracy": ("accuracy", 1, 1),
    "d2_log_loss_score": ("d2", 1, 1),
}
_OF_RANKS = {name: (name, 1, 1) for name in ("roc_auc", "average_precision")}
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
        return cls._among(_OF_CLASSES | _OF_RANKS, name or "neg_log_loss")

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

    def scores(self, rows: Objective, thetas: Sequence[Floats]) -> Floats:
        """Return the score of each θ: in one pass, or in one each if rows have to be ranked."""
        if self.name not in _OF_RANKS:
            parts = [self._reduction(rows.family, theta) for theta in thetas]
            found = [
                each.scores() for each in rows.reduce(Totals.reduction("scores", parts)).totals
            ]
        elif rows.family.n_margins > 1:
            raise ValueError(f"scoring={self.name!r} is for two classes. Use 'neg_log_loss'.")
        else:
            found = [areas(rows.reduce, theta) for theta in thetas]
        return self.sign * np.array([each[self.entry] for each in found]) ** self.power

    def _reduction(self, family: Family, theta: Floats) -> Reduction[Any, Any]:
        if self.name not in _OF_MEANS:
            return scoring(family, theta)
        return Reduction("score", partial(Errors.zero, 1), partial(_add_means, family, theta))


def _add_means(family: Family, theta: Floats, total: Errors, tile: Tile) -> None:
    """Add the errors of the expected y, as those of a model whose one feature that is."""
    means = tile.with_features(tile.schema, family.mean(predictors(tile, theta)))
    total.add(replace(means, extras={}), np.array([[1.0, 0.0]]))
