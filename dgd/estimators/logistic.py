"""Logistic regression on two classes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, expit, log_expit
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from dgd.design import learning as design
from dgd.errors import DataError, listing
from dgd.estimators.base import Missing, Target, Unknown
from dgd.estimators.generalised import GeneralisedModel, explained
from dgd.estimators.parameters import elastic
from dgd.families.base import Loss
from dgd.families.binomial import Logistic
from dgd.fitting import predict as predicting
from dgd.fitting.predict import Output
from dgd.rows.schema import Schema, label_of
from dgd.rows.tile import Floats, Tile
from dgd.rows.views import Step
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import require
from dgd.stats.counts import Tally
from dgd.stats.metrics import Averages

_RATIOS = {"l1": 1.0, "l2": 0.0}


@dataclass(kw_only=True, eq=False, repr=False)
class LogisticRegression(ClassifierMixin, GeneralisedModel):
    """Minimise Σ log loss + alpha·(l1_ratio·‖coef‖₁ + ½·(1 − l1_ratio)·‖coef‖²).

    Args:
        alpha: The strength of the penalty. 0 is none, which `summary` needs.
        C: If given, alpha is 1/C.
        l1_ratio: The share of the penalty that is L1.
        penalty: As in scikit-learn before 1.8: None, "l1" or "l2" overrides the three above.
        class_weight: A weight for each label, or "balanced".
        standardize: Whether the penalty is on the coefficients of standardised columns.

    `LinearModel` has the other parameters.

    Attributes:
        classes_: The two labels, in order. The margin is the log-odds of the second.
    """

    alpha: float = 1.0
    C: float | None = None
    l1_ratio: float = 0.0
    penalty: str | None = "elasticnet"
    class_weight: Mapping[Any, float] | str | None = None
    standardize: bool = False

    score = GeneralisedModel.score

    def decision_function(
        self, X: Any, *, unknown: Unknown = "error", missing: Missing = "error"
    ) -> Any:
        """The log-odds of `classes_[1]`. The arguments are those of `predict`."""
        return predicting.per_row(self, X, Output(predicting.unchanged), unknown, missing)

    def predict_proba(
        self, X: Any, *, unknown: Unknown = "error", missing: Missing = "error"
    ) -> Any:
        """A column for each of `classes_`."""
        return predicting.per_row(
            self, X, Output(partial(_for_both, expit), (2,)), unknown, missing
        )

    def predict_log_proba(
        self, X: Any, *, unknown: Unknown = "error", missing: Missing = "error"
    ) -> Any:
        return predicting.per_row(
            self, X, Output(partial(_for_both, log_expit), (2,)), unknown, missing
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _loss(self) -> Loss:
        return Logistic()

    def _penalty(self) -> Penalty:
        known = None, "l1", "l2", "elasticnet"
        require(self.penalty in known, "penalty", f"one of {known}", self.penalty)
        require(self.C is None or (isinstance(self.C, Real) and self.C > 0), "C", "above 0", self.C)
        alpha = 0.0 if self.penalty is None else self.alpha if self.C is None else 1 / self.C
        return elastic(self, alpha, _RATIOS.get(self.penalty or "", self.l1_ratio), on_mean=False)

    def _find_target(self, passes: Any) -> Target:
        schema, balanced = passes.schema, self.class_weight == "balanced"
        found = design.tally(passes, Tally.add_labels, lambda t: len(t.labels) > 1 and not balanced)
        weight_of = {_label(schema, value): weight for value, weight in found.labels.items()}
        labels = sorted(weight_of)
        if len(labels) == 1:
            raise DataError(
                f"y has only one class, {labels[0]!r}, in the rows to fit. It needs two."
            )
        if len(labels) > 2:
            raise _too_many(labels)
        classes = np.array(labels, object if schema.target_levels else schema.label_type)
        if schema.label_type is None and not schema.target_levels and not (classes % 1).any():
            classes = classes.astype(np.int64)
        weights = self._class_weights(classes, np.array([weight_of[label] for label in labels]))
        return Target(
            [_Binary.of(schema, classes, weights)], {"classes_": classes, "class_weight_": weights}
        )

    def _class_weights(self, classes: NDArray[Any], totals: Floats) -> Floats:
        if self.class_weight == "balanced":
            return totals.sum() / (2 * totals)
        require(
            isinstance(self.class_weight, Mapping | None),
            "class_weight",
            "a dict or 'balanced'",
            self.class_weight,
        )
        given = {label_of(label): weight for label, weight in dict(self.class_weight or {}).items()}  # type: ignore[arg-type]
        if classes.dtype == bool:
            given = {{"0": "False", "1": "True"}.get(label, label): w for label, w in given.items()}
        weights = np.array(
            [given.pop(label_of(label), 1.0) for label in classes.tolist()], np.float64
        )
        require(
            not given,
            "class_weight",
            f"for the classes {listing(classes.tolist())}",
            self.class_weight,
        )
        require(
            (weights > 0).all() and weights.sum() < math.inf,
            "class_weight",
            "above 0",
            self.class_weight,
        )
        return weights

    def _target_steps(self, schema: Schema, training: bool = False) -> Sequence[Step]:
        return [_Binary.of(schema, self.classes_, self.class_weight_ if training else np.ones(2))]

    def _explain_no_optimum(self, terms: str) -> str:
        return (
            f"The classes are separable, wholly or in some rows, by {terms}. Without a penalty the "
            "likelihood has no maximum. Use alpha > 0, or leave out those columns or rows."
        )

    def _adopt(self, *arguments: Any) -> None:
        super()._adopt(*arguments)
        self.intercept_ = np.atleast_1d(self.intercept_)

    def _is_flat(self, schema: Schema) -> bool:
        return False

    def _prediction(self) -> Output:
        check_is_fitted(self)
        classes = self.classes_
        return Output(
            partial(_likelier, classes),
            (),
            classes.dtype,
            object if classes.dtype == object else np.float64,
        )

    def _outputs(self) -> dict[str, Output]:
        return {"prediction": self._prediction(), "probability": Output(expit)}

    _mean = staticmethod(expit)

    @staticmethod
    def _measures(slope: Floats, y: Floats) -> list[Floats]:
        return [0 * y, y, np.where(y == 1, slope > -0.5, slope <= 0.5)]

    def _scores(self, total: Averages) -> dict[str, float]:
        loss, _, share, right = total.means
        entropy = float(entr(share) + entr(max(1 - share, 0)))
        return {"accuracy": right, "log_loss": loss, "d2": explained(loss, entropy)}


@dataclass(frozen=True)
class _Binary(Step):
    """y as 0 and 1, and rows weighted by their class."""

    classes: list[Any]
    values: tuple[float, float]  # that stand for them in the data
    weights: tuple[float, float]
    costly = False

    @classmethod
    def of(cls, schema: Schema, classes: NDArray[Any], weights: Floats) -> "_Binary":
        labels, levels = classes.tolist(), schema.target_levels
        if levels is None:
            values = [_as_number(label) for label in labels]
        else:
            values = [
                levels.index(label_of(c)) if label_of(c) in levels else math.nan for c in labels
            ]
        return cls(labels, (values[0], values[1]), tuple(weights.tolist()))

    def __call__(self, tile: Tile) -> Tile:
        first, second = (tile.y[:, 0] == value for value in self.values)
        if not (known := tile.active(first | second)).all():
            row = tile.select(~known).select(slice(1))
            row.require_finite()
            label = _label(tile.schema, row.active(row.y).item())
            raise _too_many(
                [*self.classes, label], f" (at {tile.schema.place(row.row_numbers()[0])})"
            )
        weight = tile.weight
        if self.weights != (1, 1):
            weight = tile.weights * np.where(second, self.weights[1], self.weights[0])
        return replace(
            tile, schema=self.schema_after(tile.schema), y=second[:, None] * 1.0, weight=weight
        )

    def schema_after(self, schema: Schema) -> Schema:
        return schema if self.weights == (1, 1) else schema.changed(weighted=True)


def _label(schema: Schema, value: float) -> Any:
    return value if schema.target_levels is None else schema.target_levels[int(value)]


def _as_number(label: Any) -> float:
    try:
        return float(label)
    except ValueError:
        return math.nan


def _too_many(labels: list[Any], place: str = "") -> DataError:
    if any(isinstance(label, float) and label % 1 for label in labels):
        return DataError(
            f"Unknown label type: y is continuous, with values like {listing(labels, 3)}{place}. "
            "Make two classes of it, or use a regression model."
        )
    return DataError(
        f"Only binary classification is supported. y has more than two classes: "
        f"{listing(map(label_of, labels))}{place}. Make two of them, or fit one model for each."
    )


def _for_both(function: Any, margins: Floats) -> Floats:
    return function(np.hstack([-margins, margins]))


def _likelier(classes: NDArray[Any], margins: Floats) -> NDArray[Any]:
    labels = classes[(margins > 0).astype(np.intp)]
    return np.where(np.isnan(margins), np.nan, labels) if np.isnan(margins).any() else labels
