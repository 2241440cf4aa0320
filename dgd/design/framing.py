"""Compute a model frame for any rows, and say what is wrong with a row that has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from dgd.design.bases import Spline
from dgd.design.encoding import MISSING, UNSEEN
from dgd.design.factors import NO_TERM, Cells, Factor, cell_numbers
from dgd.design.factors import UNSEEN as UNSEEN_LABEL
from dgd.design.frame import Key, ModelFrame
from dgd.design.variables import Number, Variable
from dgd.errors import DataError, UnseenLevel
from dgd.expressions.evaluation import Rows, evaluate, looked_up
from dgd.expressions.tree import (
    Column,
    Node,
    Test,
    children,
    columns_in,
    inside,
    spelt,
)
from dgd.jit import kernel
from dgd.rows import Array, Floats, Positions, Schema, Step, Tile
from dgd.rows.schema import DOUBLE, positions
from dgd.rows.tile import OFFSET, clock_of

Memo = dict[Any, Any]
_SLAB = 64  # rows that stay in the cache while their columns are copied
_TRUTHS = {"True": 1.0, "False": 0.0}


class TileRows(Rows):
    """The active rows of a tile whose features and targets are a formula's inputs."""

    def __init__(self, frame: ModelFrame, memo: Memo, tile: Tile) -> None:
        """`memo` keeps what serves further tiles."""
        self._frame, self._memo, self._tile = frame, memo, tile
        self._numbers: dict[str, Floats] = {}

    def numbers(self, name: str) -> Floats:
        if name not in self._numbers:
            values, levels = self._column(name)
            if levels is not None:
                values = looked_up(values, self.remembered(name, levels, partial(_numbers, name)))
            self._numbers[name] = values
        return self._numbers[name]

    def clock(self, name: str) -> Floats:
        name = self._frame.inputs.features[self.position(name)]
        return self._tile.active(self._tile.extras[clock_of(name)])

    def labels(self, name: str) -> tuple[Floats, Sequence[str]] | None:
        j, schema = self.position(name), self._tile.schema
        labelled = j in schema.levels if j < schema.n_features else schema.target_levels is not None
        return self._column(name) if labelled else None

    def mean(self, node: Node) -> float:
        if node not in self._memo:
            self._memo[node] = self._frame.means[spelt(node)]
        return self._memo[node]

    def remembered(self, key: Any, labels: Any, make: Callable[[Any], Floats]) -> Floats:
        """Return what `make` gives for some labels, which are mostly those of the last tile."""
        known = self._memo.get(("table", key))
        if known is None or known[0] is not labels:
            known = self._memo["table", key] = labels, make(labels)
        return known[1]

    def position(self, name: str) -> int:
        """Return a column's place among the features, and after those the targets."""
        if name not in self._memo:
            inputs = self._frame.inputs
            names = [*inputs.features, *inputs.targets]
            self._memo.update(zip(names, range(len(names)), strict=True))
            self._memo[name] = positions([name], names, "the model")[0]
        return self._memo[name]

    def _column(self, name: str) -> tuple[Floats, Any]:
        tile, j = self._tile, self.position(name)
        schema, target = tile.schema, j - tile.schema.n_features
        values = tile.X[:, j] if target < 0 else tile.y[:, target]
        levels = schema.levels.get(j) if target < 0 else schema.target_levels
        return np.ascontiguousarray(tile.active(values), np.float64), levels


def _numbers(name: str, labels: Sequence[str]) -> Floats:
    try:
        return np.array([*(float(_TRUTHS.get(each, each)) for each in labels), np.nan])
    except ValueError as error:
        raise DataError(
            f"The formula computes with {name!r}, whose levels are not all numbers: {error}. Use "
            "it as it is, or compare it, as in I(column == 'label')."
        ) from None


class Sources(NamedTuple):
    """The factors of each column, as in CSR. They count the `features`, then the computed parts."""

    features: Positions
    starts: Positions
    factors: Positions


@dataclass(frozen=True)
class Framing(Step):
    """Replaces a formula's inputs by its model frame.

    New rows may have levels that the training rows had not, and any faults that are `allowed`.
    """

    frame: ModelFrame
    new: bool = False
    allowed: int = 0
    with_y: bool = True
    _memo: Memo = field(default_factory=dict)

    def __call__(self, tile: Tile) -> Tile:
        frame, rows = self.frame, TileRows(self.frame, self._memo, tile)
        if Sources not in self._memo:
            self._memo[Sources] = self._plan(tile.schema, rows)
        sources, keys, needed = self._memo[Sources]
        with np.errstate(all="ignore"):
            parts = {at: frame.variables[at].apply(rows) for at in needed}
            for at, (cells, table, sizes) in enumerate(self._cells, len(frame.variables)):
                numbers = cell_numbers([parts[each][0] for each in cells.factors], sizes)
                parts[at] = [looked_up(numbers, table)]
        computed = np.array([parts[at][j] for at, j in keys]).reshape(len(keys), len(tile))
        X, is_sound = _assembled(tile.X, tile.rows, computed, sources, self._limits)
        if not is_sound:
            self._refuse(tile, X)
        framed = tile.with_features(self.schema_after(tile.schema), X)
        for variable in frame.offsets:
            values = self._values(tile, rows, variable, self.allowed & MISSING)
            earlier = framed.offset
            framed = framed.with_extra(OFFSET, values if earlier is None else earlier + values)
        if not (self.with_y and (frame.response or frame.inputs.clocks)):
            return framed
        extras = {role: v for role, v in framed.extras.items() if role not in self._clocks}
        y = [self._values(tile, rows, variable) for variable in frame.response]
        return replace(framed, y=np.column_stack(y) if y else framed.y, extras=extras)

    def _plan(self, schema: Schema, rows: TileRows) -> tuple[Sources, Key, list[int]]:
        """Return what each column multiplies, the parts to compute, and their variables."""
        frame, features = self.frame, dict[tuple[int, int], int]()
        for at, each in enumerate(frame.variables):
            if isinstance(each, Number | Spline) and isinstance(each.argument, Column):
                j = rows.position(each.argument.name)
                features |= {} if j in schema.levels else {(at, 0): j}
        parts = dict.fromkeys(part for key in frame.columns for part in key if part not in features)
        number = dict(zip([*features, *parts], count()))
        factors = [number[part] for key in frame.columns for part in key]
        starts = np.cumsum([0, *map(len, frame.columns)])
        needed = {at for at, _ in parts if at < len(frame.variables)}.union(*frame.crossed)
        arrays = (np.array(each, np.uint32) for each in (list(features.values()), starts, factors))
        return Sources(*arrays), tuple(parts), sorted(needed)

    def _values(self, tile: Tile, rows: Rows, variable: Variable, may_lack: int = 0) -> Floats:
        (values,) = variable.apply(rows)
        if not may_lack and (gaps := np.isnan(values)).any():
            raise self._no_value(tile.select(gaps).select(slice(1)), variable)
        return values

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(**self._facts)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        frame, more = self.frame, (NO_TERM, UNSEEN_LABEL) if self.new else ()
        facts: dict[str, Any] = {
            "n_features": len(frame.columns),
            "names": frame.column_names,
            "dtype": DOUBLE,
            "levels": {j: own + more for j, own in frame.levels.items()},
            "every_level_occurs": not self.new,
            **{name: {} for name in ("leading", "fills", "types")},
        }
        if frame.offsets:
            facts["offset"] = " + ".join(each.name for each in frame.offsets)
        if self.with_y and (response := frame.response):
            facts |= {
                "n_targets": len(response),
                "target_names": tuple(each.name for each in response),
                "flat_target": len(response) == 1,
                "target_levels": None,
                "label_type": "bool" if isinstance(inside(response[0].node, "I"), Test) else None,
            }
        return facts

    @cached_property
    def _cells(self) -> list[tuple[Cells, Floats, list[int]]]:
        crossed = [(cells, self.frame.factors_of(cells)) for cells in self.frame.cells]
        return [(c, c.table(own), [len(f.levels) + 2 for f in own]) for c, own in crossed]

    @cached_property
    def _limits(self) -> Floats:
        """What each column must lie below. An unseen level does not, and NaN never does."""
        limits = np.full(len(self.frame.columns), np.inf)
        for j, levels in self.frame.levels.items():
            limits[j] = len(levels) + self.new + bool(self.allowed & UNSEEN)
        return limits

    @cached_property
    def _clocks(self) -> set[str]:
        return set(map(clock_of, self.frame.inputs.clocks))

    def _refuse(self, tile: Tile, X: Floats) -> None:
        """Raise the error of the first row whose fault is not allowed, if there is one."""
        X[np.isinf(X)] = np.nan
        faults = (self._limits <= X) | (np.isnan(X) & (not self.allowed & MISSING))
        if not faults.any():
            return
        i, j = np.argwhere(faults)[0].tolist()
        frame, row = self.frame, tile.select(slice(i, i + 1))
        rows, place = TileRows(frame, self._memo, row), tile.schema.place(row.row_numbers()[0])
        for variable in frame.variables:
            (value,) = variable.apply(rows)[0]
            if np.isnan(value) and np.isnan(X[i, j]):
                raise self._no_value(row, variable)
            if isinstance(variable, Factor) and value >= len(variable.levels) + self.new:
                raise UnseenLevel(
                    f"Column {variable.name!r} has the level {variable.label_in(rows)!r} at "
                    f"{place}, which the model was not fitted on."
                )
        if np.isnan(X[i, j]):
            raise DataError(f"{frame.column_names[j]} overflows float64 at {place}. Rescale it.")
        raise UnseenLevel(f"The model was not fitted on the {frame.column_names[j]} of {place}.")

    def _no_value(self, row: Tile, variable: Variable) -> DataError:
        """Return the error for a row in which a variable is missing: where that starts, and why."""
        rows, node = TileRows(self.frame, self._memo, row), variable.argument

        def is_missing(node: Node) -> bool:
            coded = isinstance(node, Column) and rows.labels(node.name)
            return bool(columns_in(node) and np.isnan(coded[0] if coded else evaluate(node, rows)))

        while inner := next(filter(is_missing, children(node)), None):
            node = inner
        place, advice = row.schema.place(row.row_numbers()[0]), "leave such rows out with "
        if self.new and not self.with_y:
            advice = f"predict NaN there with missing='nan', or {advice}"
        if isinstance(node, Column):
            filled = "C(x, missing='level')" if rows.labels(node.name) else "fill(x, 'mean')"
            return DataError(
                f"Column {node.name!r} has a missing value (NaN) or infinity at {place}, so "
                f"{variable.name} has no value. Use {filled} in the formula, or {advice}dropna(), "
                "which is --dropna on the command line."
            )
        numbers = (name for name in columns_in(node) if not rows.labels(name))
        values = " and ".join(f"{name!r} is {rows.numbers(name)[0]:g}" for name in numbers)
        term = "" if spelt(node) == variable.name else f", in {variable.name},"
        return DataError(
            f"{spelt(node)}{term} is not a finite number at {place}{values and ', where '}{values}"
            f". Change the formula, or {advice}where()."
        )


@kernel
def _assembled(
    X: Array, rows: Positions, computed: Floats, sources: Sources, limits: Floats
) -> tuple[Floats, bool]:
    """Multiply the columns out, and tell whether all values lie within their limits."""
    (features, starts, factors), n_sound = sources, 0
    frame, d = np.empty((len(rows), len(limits))), len(features)
    parts, values = np.empty((d + len(computed), _SLAB)), np.empty(_SLAB)
    for first in range(0, len(rows), _SLAB):
        slab, out = rows[first : first + _SLAB], frame[first:]
        for k in range(len(parts)):
            for t in range(len(slab)):
                parts[k, t] = (
                    X[slab[t], features[k]] if k < d else computed[k - d, np.uint64(first + t)]
                )
        for j, limit in enumerate(limits):
            for at in range(starts[j], starts[j + 1]):
                own, is_first = factors[at], at == starts[j]
                for t in range(len(slab)):
                    values[t] = parts[own, t] * (1.0 if is_first else values[t])
            for t in range(len(slab)):
                n_sound += abs(values[t]) < limit
            for t in range(len(slab)):
                out[t, j] = values[t]
    return frame, n_sound == frame.size
