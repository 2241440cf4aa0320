"""Steps that turn numbers into category codes, and codes into a store's codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.rows import Floats, Levels, Reduction, Schema, Source, Step, Tile
from dgd.rows.schema import MAX_LEVELS, label_of, too_many_levels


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
        with Runner(source.keeping(())) as runner:
            return cls(positions, runner.reduce(Reduction("levels", start, add, 2**20)).values)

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
        return schema.changed(levels={**schema.levels, **self._levels})

    @cached_property
    def _levels(self) -> dict[int, Levels]:
        labels = (tuple(map(label_of, values.tolist())) for values in self.values)
        return dict(zip(self.positions, labels, strict=True))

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


@dataclass(frozen=True)
class Recode(Step):
    """Replace codes by those of a store. New levels go after the store's."""

    levels: Mapping[int, Levels]
    target_levels: Levels | None
    tables: Mapping[int | None, Floats] = field(repr=False)  # by position; None is the target

    @classmethod
    def of(cls, given: Schema, stored: Schema) -> Self:
        pairs: dict[int | None, tuple[Levels, Levels]]
        pairs = {j: (levels, given.levels[j]) for j, levels in stored.levels.items()}
        if stored.target_levels is not None and given.target_levels is not None:
            pairs[None] = stored.target_levels, given.target_levels
        joined, tables = {}, {}
        for j, (old, new) in pairs.items():
            code_of = {label: code for code, label in enumerate(dict.fromkeys(old + new))}
            joined[j] = tuple(code_of)
            tables[j] = np.array([*map(code_of.__getitem__, new), np.nan])
        return cls({j: joined[j] for j in stored.levels}, joined.get(None), tables)

    def __call__(self, tile: Tile) -> Tile:
        tile = tile.compact()
        X, y = tile.X.copy(), tile.y.copy()
        for j, table in self.tables.items():
            column = y[:, 0] if j is None else X[:, j]
            column[:] = table[np.nan_to_num(column, nan=len(table) - 1).astype(np.intp)]
        return replace(tile, schema=self.schema_after(tile.schema), X=X, y=y)

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(levels=self.levels, target_levels=self.target_levels)
