"""Steps on the codes of categories: make them from numbers, renumber them, and fill their gaps."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.engine.runner import Runner
from dgd.errors import DataError, unknown_name
from dgd.jit import kernel
from dgd.rows import Floats, Levels, Reduction, Schema, Source, Step, Tile
from dgd.rows.schema import plain_name
from dgd.values.fields import EXACT_FLOATS, TIMES, Kind, Spelling
from dgd.values.labels import MAX_LEVELS, in_order, label_of, read_values, too_many_levels
from dgd.values.vocabulary import Known


@dataclass(frozen=True)
class Categorise(Step):
    """Replace the numbers in some columns by their indices among the distinct values."""

    positions: Sequence[int]
    values: Sequence[Floats]  # of each, in order

    @classmethod
    def of(cls, source: Source, positions: Sequence[int]) -> Self:
        """Find the distinct values of the columns at `positions`, in one pass."""
        if source.schema.n_sparse:
            raise DataError("A sparse matrix cannot have categorical columns. Encode them first.")
        start = partial(_Distinct, [np.empty(0)] * len(positions))
        add = partial(_Distinct.add, positions=positions)
        with Runner(source) as runner:
            found = runner.reduce(Reduction("levels", start, add, 2**20)).values
        for j, values in zip(positions, found, strict=True):
            if (
                source.schema.type_of(j) == Kind.INTEGER
                and np.abs(values).max(initial=0) >= EXACT_FLOATS
            ):
                raise DataError(
                    f"Column {source.schema.name(j)!r} is held as float64, which rounds its long "
                    "integers, so its levels would merge. Name it in categorical when you open its "
                    "source, as a file, a frame or an array of its own."
                )
        return cls(positions, found)

    def __call__(self, tile: Tile) -> Tile:
        tile, X = tile.compact(), np.array(tile.active(tile.X))
        for j, values, table in zip(self.positions, self.values, self._tables, strict=True):
            column = X[:, j].astype(np.float64)
            if table is None:
                codes = np.searchsorted(values, column).clip(0, len(values) - 1)
            else:
                offsets = np.nan_to_num(column - values[0], posinf=0, neginf=0)
                codes = table.take(offsets.astype(np.intp), mode="clip")
            found = values[codes] == column if len(values) else np.zeros(len(X), bool)
            if not found.all() and np.isfinite(column[~found]).any():
                raise DataError(
                    f"Column {tile.schema.name(j)!r} has levels that it had not when the data was "
                    "opened. Open it again."
                )
            X[:, j] = np.where(found, codes, np.nan)
        return replace(tile, schema=self.schema_after(tile.schema), X=X)

    def schema_after(self, schema: Schema) -> Schema:
        if not self._levels:
            labels = map(_labels, self.values, map(schema.type_of, self.positions))
            self._levels.update(zip(self.positions, labels, strict=True))
        return schema.changed(levels={**schema.levels, **self._levels})

    @cached_property
    def _levels(self) -> dict[int, Levels]:
        return {}

    @cached_property
    def _tables(self) -> list[np.ndarray | None]:
        """A lookup table for each column of whole numbers in a narrow range. It beats a search."""
        return [
            np.searchsorted(v, np.arange(v[0], v[-1] + 1))
            if len(v) and not (v % 1).any() and v[-1] - v[0] < 8 * len(v) and abs(v[0]) < 2**50
            else None
            for v in self.values
        ]

    def identity(self) -> object:
        return list(self.positions)


def _labels(values: Floats, type: str) -> Levels:
    """Return the labels of a feature's values, by the type that they had."""
    if type in TIMES:
        import pyarrow as pa

        from dgd.values import times

        kind = pa.timestamp if type == Kind.TIMESTAMP else pa.duration
        return tuple(times.time_labels(times.from_days(values, kind)).to_pylist())
    own = {"float32": np.float32, Kind.BOOLEAN: bool}.get(type, np.float64)
    return tuple(map(label_of, values.tolist() if own is np.float64 else values.astype(own)))


@dataclass
class _Distinct:
    values: list[Floats]

    def add(self, tile: Tile, positions: Sequence[int]) -> None:
        columns = (np.sort(tile.active(tile.X[:, j])) for j in positions)
        self.merge(type(self)([column[np.isfinite(column)] for column in columns]))
        for j, values in zip(positions, self.values, strict=True):
            if len(values) > MAX_LEVELS:
                raise too_many_levels(tile.schema.name(j))

    def merge(self, other: Self) -> None:
        joined = (np.sort(v, kind="stable") for v in map(np.append, self.values, other.values))
        self.values = [values[np.diff(values, prepend=-np.inf) > 0] for values in joined]


TARGET = -1  # in place of a feature's position
Renumbering = tuple[Levels, Floats]  # new levels; and the new code of each old one, then of a gap


def all_levels(schema: Schema) -> dict[int, Levels]:
    """Return the levels of each categorical feature, and of a `TARGET` that holds labels."""
    labels = schema.target_levels
    return {**schema.levels, **({} if labels is None else {TARGET: labels})}


def renumbered(tile: Tile, plan: Mapping[int, Renumbering]) -> Tile:
    """Return the tile with other levels and codes."""
    tile = tile.compact()
    X, y = tile.X.copy(), tile.y.copy()
    for j, (_, table) in plan.items():
        column = y[:, 0] if j == TARGET else X[:, j]
        _renumber(column, table)
    return replace(tile, schema=_with_levels(tile.schema, plan), X=X, y=y)


@kernel
def _renumber(codes: Floats, table: Floats) -> None:
    for i in range(len(codes)):
        codes[i] = table[int(codes[i]) if 0 <= codes[i] < len(table) else -1]


def _with_levels(schema: Schema, plan: Mapping[int, Renumbering]) -> Schema:
    levels = all_levels(schema) | {j: own for j, (own, _) in plan.items()}
    return schema.changed(target_levels=levels.pop(TARGET, None), levels=levels)


class _Recoding(Step):
    """Changes codes by a plan, which is made once for each set of levels that tiles have."""

    _latest: tuple[Any, Any, dict[int, Renumbering]] = None, None, {}

    @abstractmethod
    def plan(self, schema: Schema) -> dict[int, Renumbering]: ...

    def __call__(self, tile: Tile) -> Tile:
        plan = self._plan(tile.schema)
        return replace(
            renumbered(tile, plan) if plan else tile, schema=self.schema_after(tile.schema)
        )

    def schema_after(self, schema: Schema) -> Schema:
        return _with_levels(schema, self._plan(schema))

    def _plan(self, schema: Schema) -> dict[int, Renumbering]:
        levels, labels, plan = self._latest
        if (levels, labels) != (schema.levels, schema.target_levels):
            plan = self.plan(schema)
            vars(self)["_latest"] = schema.levels, schema.target_levels, plan
        return plan


@dataclass(frozen=True)
class Recode(_Recoding):
    """Give the levels `first` the first codes, and put the others after them in level order."""

    first: Mapping[int, Levels] = field(default_factory=dict)
    needs_all_levels = True

    def plan(self, schema: Schema) -> dict[int, Renumbering]:
        plan = {}
        for j, own in all_levels(schema).items():
            known = Known(self.first.get(j, ()))
            labels = known.spell(own)
            new = in_order(set(labels) - known.position.keys(), schema.leading.get(j, ()))
            if (levels := (*known.levels, *new)) != own:
                plan[j] = levels, np.array([*map(Known(levels).position.get, labels), np.nan])
        return plan

    def schema_after(self, schema: Schema) -> Schema:
        after = super().schema_after(schema)
        return after.changed(every_level_occurs=False) if self.first else after

    def identity(self) -> object:
        return None


@dataclass(frozen=True)
class DropLevels(_Recoding):
    """Forget the levels that no row has."""

    occurs: Mapping[int, NDArray[np.bool_]]

    @classmethod
    def absent_from(cls, source: Source) -> Self:
        """Find them in one pass."""
        sizes = {j: len(levels) for j, levels in all_levels(source.schema).items()}
        start = partial(_Occurring.none, sizes)
        with Runner(source, title="reading") as runner:
            # As a sample of all rows, so that a source keeps them for the passes that follow.
            rows = range(runner.layout.n_rows) or None
            found = runner.reduce(
                Reduction("levels", start, _Occurring.add, sum(sizes.values())), rows
            )
        return cls(found.marks)

    def plan(self, schema: Schema) -> dict[int, Renumbering]:
        plan, before = {}, all_levels(schema)
        for j, marks in self.occurs.items():
            if not marks.all():
                codes = np.append(np.where(marks, marks.cumsum() - 1, np.nan), np.nan)
                plan[j] = tuple(compress(before[j], marks)), codes
        return plan


@dataclass
class _Occurring:
    marks: dict[int, NDArray[np.bool_]]

    @classmethod
    def none(cls, sizes: Mapping[int, int]) -> Self:
        return cls({j: np.zeros(size, bool) for j, size in sizes.items()})

    def add(self, tile: Tile) -> None:
        for j, marks in self.marks.items():
            codes = tile.active(tile.y[:, 0] if j == TARGET else tile.X[:, j])
            marks[codes[~np.isnan(codes)].astype(np.intp)] = True

    def merge(self, other: Self) -> None:
        for j, marks in self.marks.items():
            marks |= other.marks[j]


@dataclass(frozen=True)
class FillLabels(_Recoding):
    """Give the gaps in categorical columns a level, which may be a new one."""

    positions: Sequence[int]
    labels: Sequence[str]
    changes_values = True

    def plan(self, schema: Schema) -> dict[int, Renumbering]:
        plan, before = {}, all_levels(schema)
        for j, label in zip(self.positions, self.labels, strict=True):
            (label,) = Known(own := before[j]).spell([label])
            levels = own if label in own else (*own, label)
            plan[j] = levels, np.append(np.arange(float(len(own))), levels.index(label))
        return plan

    def schema_after(self, schema: Schema) -> Schema:
        fills = {
            j: label for j, label in zip(self.positions, self.labels, strict=True) if j != TARGET
        }
        after = super().schema_after(schema)
        return after.changed(fills={**fills, **schema.fills}, every_level_occurs=False)

    def identity(self) -> object:
        return [list(self.positions), list(self.labels)]


@dataclass(frozen=True)
class Lead(Step):
    """Put some levels before the others: a reference, or the order that another dataset has."""

    names: Sequence[str]
    levels: Sequence[Levels]  # for each column. Those that it lacks do not count.
    reads_values, costly, any_columns = False, False, True

    def __call__(self, tile: Tile) -> Tile:
        return replace(tile, schema=self.schema_after(tile.schema))

    def schema_after(self, schema: Schema) -> Schema:
        leading = dict(schema.leading)
        given = dict(zip(map(plain_name, self.names), self.levels, strict=True))
        for j in schema.levels:
            if first := given.get(plain_name(schema.name(j))):
                leading[j] = tuple(dict.fromkeys([*first, *leading.get(j, ())]))
        return schema.changed(leading=leading)

    @classmethod
    def of_references(cls, schema: Schema, references: Mapping[int, Any]) -> Self:
        """Make each feature's reference lead, be it spelt as text or as a value."""
        spellings = []
        for j, reference in references.items():
            label = label_of(reference)
            own = tuple(dict.fromkeys([label, *read_values([label], Spelling())[1]]))
            if (order := schema.leading.get(j)) and not set(own) & set(order):
                raise unknown_name(label, order, f"the levels of {schema.name(j)!r}")
            spellings.append(own)
        return cls(list(map(schema.name, references)), spellings)
