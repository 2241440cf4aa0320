"""The steps that `fillna` asks for."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from dgd.data import census
from dgd.data.categories import TARGET, FillLabels
from dgd.data.steps import FillMissing, FillOutcomes
from dgd.errors import require
from dgd.rows import Source, Step
from dgd.rows.schema import positions, weight_name
from dgd.values.fields import TIMES, Kind, Spelling
from dgd.values.labels import label_of, read_values

_MEAN = "mean"


def filling(source: Source, value: Any) -> list[Step]:
    """Return the steps that fill gaps with "mean", a number, or a dict of those and of labels."""
    schema, p = source.schema, source.schema.n_features
    numbers, labels = np.full(p + schema.n_targets + 1, np.nan), dict[int, str]()
    means = np.zeros(p, bool)
    if isinstance(value, Mapping):
        targets = schema.target_names or ["y"] * schema.n_targets
        weight = [weight_name(schema)] if schema.weighted else []
        names = [*schema.feature_names, *targets, *weight]
        found = positions(value, names, "the features, the target or the weight")
        for j, own in zip(found, value.values(), strict=True):
            if j in schema.levels or (j == p and schema.target_levels is not None):
                require(
                    own is not None and own == own, f"The level for {names[j]!r}", "a label", own
                )
                labels[j if j < p else TARGET] = label_of(own)
            elif j < p and isinstance(own, str) and own == _MEAN:
                means[j] = True
            else:
                numbers[j] = _number(own, names[j], schema.type_of(j) if j < p else "")
    elif isinstance(value, str) and value == _MEAN:
        means[:] = True
    else:
        valid = isinstance(value, Real) and math.isfinite(value)
        require(valid, "fillna's value", "'mean', a finite number or a dict by column", value)
        numbers[:p] = value
    means[list(schema.levels)], numbers[list(schema.levels)] = False, np.nan
    if means.any():
        numbers[:p][means] = census.means_of_present(source.indexed(), means)[means]
    steps: list[Step] = [FillLabels(list(labels), list(labels.values()))] if labels else []
    if not isinstance(value, Mapping) or not np.isnan(numbers[:p]).all():
        steps.append(FillMissing(numbers[:p]))
    return steps if np.isnan(numbers[p:]).all() else [*steps, FillOutcomes(numbers[p:])]


def _number(value: Any, name: str, type: str) -> float:
    if type in TIMES and not isinstance(value, Real):
        import pyarrow as pa

        from dgd.values.column import Column
        from dgd.values.times import ISO

        kind, labels = read_values([label_of(value)], Spelling())
        require(kind == type, f"The value for {name!r}", f"a {type}", value)
        times = Column(pa.array(labels)).times(ISO if kind is Kind.TIMESTAMP else None)
        return Column(times).floats()[0].as_py()
    wanted = "a finite number, or 'mean' for a feature (a label needs its column in categorical)"
    require(
        isinstance(value, Real) and math.isfinite(value), f"The value for {name!r}", wanted, value
    )
    return float(value)
