"""From y as it is stored to y as a family's loss takes it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.errors import DataError, listing, require
from dgd.families.base import Family
from dgd.rows import Array, Floats, Schema, Step, Tile
from dgd.rows.tile import OFFSET
from dgd.values.fields import EXACT_FLOATS, Kind, Spelling
from dgd.values.labels import label_of, read_values
from dgd.values.vocabulary import Known

ClassWeight = Mapping[Any, float] | str | None


@dataclass(frozen=True)
class Classes:
    """The two labels in order, and the factor on the weights of each one's rows."""

    labels: Array
    weights: Floats

    @classmethod
    def of(cls, schema: Schema, totals: Mapping[float, float], class_weight: ClassWeight) -> Self:
        """Make the classes from the total weight of each value of y."""
        weight_of = {_label(schema, value): weight for value, weight in totals.items()}
        found = sorted(weight_of)
        if schema.label_type in ("int64", "uint64") and not schema.target_levels:
            _require_exact(found)
        if len(found) == 1:
            raise DataError(
                f"y has only one class, {found[0]!r}, in the rows to fit. It needs two."
            )
        if len(found) > 2:
            raise _too_many(found)
        labels = _typed(found, schema)
        found, labels = [found[at] for at in labels.argsort()], np.sort(labels)
        if class_weight == "balanced":
            sums = np.array([weight_of[label] for label in found])
            return cls(labels, sums.sum() / (2 * sums))
        return cls(labels, _given_weights(labels, class_weight))

    def step(self, schema: Schema, weighted: bool) -> Step:
        """Return the step that makes y 0 and 1, and, if `weighted`, weights rows by their class."""
        labels, levels = self.labels.tolist(), schema.target_levels
        if levels is None:
            _require_exact(labels if self.labels.dtype.kind in "iu" else [])
            values = list(map(_as_number, labels))
        else:
            names = [label if isinstance(label, str) else label_of(label) for label in labels]
            code_of = Known(Known(names).spell(levels)).position
            values = [code_of.get(name, math.nan) for name in names]
        return _Binary(labels, values, self.weights.tolist() if weighted else [1, 1])

    def likelier(self, margins: Floats) -> Array:
        """Return the likelier label for each margin, or NaN where that is NaN."""
        labels, gaps = self.labels[(margins > 0).astype(np.intp)], np.isnan(margins)
        return np.where(gaps, np.nan, labels) if gaps.any() else labels


@dataclass(frozen=True)
class InRange(Step):
    """Refuses a y that the family cannot have."""

    family: Family
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        if (outside := tile.active(tile.y)[:, 0] < self.family.lowest_y).any():
            row = tile.select(outside)
            raise DataError(
                f"y is {row.active(row.y)[0, 0]:g} at {tile.schema.place(row.row_numbers()[0])}, "
                f"but {self.family.range_rule}. Correct it, leave the row out, or use another "
                "model."
            )
        return tile


@dataclass(frozen=True)
class LessOffset(Step):
    """Takes the offset from y, which is all that it does to a loss of the residuals."""

    costly = False

    def __call__(self, tile: Tile) -> Tile:
        extras = dict(tile.extras)
        if not np.isfinite(tile.active(offset := extras.pop(OFFSET))).all():
            tile.require_finite()
        with np.errstate(invalid="ignore"):  # in a row that is left out
            y = tile.y - offset[:, None]
        return replace(tile, schema=self.schema_after(tile.schema), y=y, extras=extras)

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(offset=None)


@dataclass(frozen=True)
class _Binary(Step):
    labels: list[Any]
    values: list[float]  # that stand for them in the data
    weights: list[float]
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        first, second = (tile.y[:, 0] == value for value in self.values)
        if not (known := tile.active(first | second)).all():
            row = tile.select(~known).select(slice(1))
            row.require_finite()
            labels = [*self.labels, _label(tile.schema, row.active(row.y).item())]
            raise _too_many(labels, f" (at {tile.schema.place(row.row_numbers()[0])})")
        weight, y = tile.weight, second[:, None].astype(np.float64)
        if self.weights != [1, 1]:
            weight = tile.weights * np.where(second, self.weights[1], self.weights[0])
        return replace(tile, schema=self.schema_after(tile.schema), y=y, weight=weight)

    def schema_after(self, schema: Schema) -> Schema:
        return schema if self.weights == [1, 1] else schema.changed(weighted=True)


def _given_weights(labels: Array, class_weight: Any) -> Floats:
    check = partial(require, name="class_weight", value=class_weight)
    check(isinstance(class_weight, Mapping | None), wanted="a dict or 'balanced'")
    given = {label_of(label): weight for label, weight in (class_weight or {}).items()}
    if labels.dtype == bool:
        given = {{"0": "False", "1": "True"}.get(label, label): w for label, w in given.items()}
    weights = np.array([given.pop(label_of(label), 1.0) for label in labels.tolist()], np.float64)
    check(not given, wanted=f"for the classes {listing(labels.tolist())}")
    check((weights > 0).all() and weights.sum() < math.inf, wanted="above 0")
    return weights


def _typed(found: list[Any], schema: Schema) -> Array:
    """Return labels in the type that y had, if that holds them."""
    if schema.target_levels:
        kind, values = read_values(found, Spelling())
        if (
            schema.label_type is None
            or list(values) != found
            or kind not in (Kind.INTEGER, Kind.BOOLEAN)
        ):
            return np.array(found, object)
        return np.array(
            [label == "True" if kind is Kind.BOOLEAN else int(label) for label in found]
        )
    numbers = np.array(found)
    with np.errstate(invalid="ignore"):
        typed = numbers.astype(schema.label_type or np.int64)
    return typed if (typed == numbers).all() else numbers


def _require_exact(integers: list[Any]) -> None:
    if any(abs(label) >= EXACT_FLOATS for label in integers):
        raise DataError(
            "The classes are integers too long for float64, in which y is held here. Name the "
            "target in categorical when you open its source, or give it as text."
        )


def _label(schema: Schema, value: float) -> Any:
    return value if schema.target_levels is None else schema.target_levels[int(value)]


def _as_number(label: Any) -> float:
    try:
        return float({"True": 1, "False": 0}.get(label, label))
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
