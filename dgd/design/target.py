"""From y as it is stored to y as a family's loss takes it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.errors import DataError, UnseenClass, listing, require
from dgd.families.base import Family
from dgd.families.softmax import MOST_CLASSES
from dgd.jit import strict_kernel
from dgd.rows import Array, Floats, Schema, Step, Tile
from dgd.rows.tile import OFFSET
from dgd.values.fields import EXACT_FLOATS, Kind, Spelling
from dgd.values.labels import label_of, read_values
from dgd.values.vocabulary import Known

ClassWeight = Mapping[Any, float] | str | None


@dataclass(frozen=True)
class Classes:
    """The labels in order, and the factor on the weights of each one's rows."""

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
            _require_classes(found)
        labels = _typed(found, schema)
        found, labels = [found[at] for at in labels.argsort()], np.sort(labels)
        if class_weight == "balanced":
            sums = np.array([weight_of[label] for label in found])
            return cls(labels, sums.sum() / (len(sums) * sums))
        return cls(labels, _given_weights(labels, class_weight))

    def step(self, schema: Schema, weighted: bool) -> Step:
        """Return the step that numbers the classes, and, if `weighted`, weights rows by them."""
        labels, levels = self.labels.tolist(), schema.target_levels
        if levels is None:
            _require_exact(labels if self.labels.dtype.kind in "iu" else [])
            values = list(map(_as_number, labels))
        else:
            names = [label if isinstance(label, str) else label_of(label) for label in labels]
            code_of = Known(Known(names).spell(levels)).position
            values = [code_of.get(name, math.nan) for name in names]
        weights = self.weights if weighted and (self.weights != 1).any() else None
        return _Numbered(labels, np.array(values), weights)

    def likelier(self, margins: Floats) -> Array:
        """Return the likeliest label for each row of margins, or NaN where they are NaN."""
        several = len(self.labels) > 2
        at = margins.argmax(axis=1)[:, None] if several else (margins > 0).astype(np.intp)
        labels, gaps = self.labels[at], np.isnan(margins[:, :1])
        return np.where(gaps, np.nan, labels) if gaps.any() else labels


@dataclass(frozen=True)
class InRange(Step):
    """Refuses a y that the family cannot have."""

    family: Family
    costly = reads_features = False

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

    costly = reads_features = False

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
class _Numbered(Step):
    labels: list[Any]
    values: Floats  # that stand for them in the data
    weights: Floats | None
    costly = reads_features = False

    def __call__(self, tile: Tile) -> Tile:
        y = _positions(tile.target(0), self.values, self.values.argsort())
        if (unknown := tile.active(y) < 0).any():
            row = tile.select(unknown).select(slice(1))
            row.require_finite()
            label = _label(tile.schema, row.active(row.y).item())
            raise UnseenClass(
                f"y is {label_of(label)} at {tile.schema.place(row.row_numbers()[0])}, which is "
                f"none of the model's classes: {listing(map(label_of, self.labels))}. Leave such "
                "rows out with where(), or fit on rows that have this class."
            )
        weight = tile.weight
        if self.weights is not None:
            weight = tile.weights * self.weights[y.astype(np.intp)]
        return replace(tile, schema=self.schema_after(tile.schema), y=y[:, None], weight=weight)

    def schema_after(self, schema: Schema) -> Schema:
        return schema if self.weights is None else schema.changed(weighted=True)


@strict_kernel
def _positions(y: Floats, values: Floats, order: Array) -> Floats:
    """Return the position of each y among the values, or −1. `order` sorts those, NaN last."""
    result, ordered = np.empty(len(y)), values[order]
    for i in range(len(y)):
        at, size = 0, len(values)
        while size > 1:  # a binary search without branches
            half = size // 2
            at, size = at + half * (ordered[at + half] <= y[i]), size - half
        result[i] = order[at] if ordered[at] == y[i] else -1
    return result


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


def _require_classes(labels: list[Any]) -> None:
    if any(isinstance(label, float) and label % 1 for label in labels):
        raise DataError(
            f"Unknown label type: y is continuous, with values like {listing(labels, 3)}. "
            "Make classes of it, or use a regression model."
        )
    if len(labels) > MOST_CLASSES:
        raise DataError(
            f"y has over {MOST_CLASSES:,} classes, such as {listing(map(label_of, labels), 3)}. "
            "If it is an amount or a count, use a regression model. Else join the rare classes."
        )
