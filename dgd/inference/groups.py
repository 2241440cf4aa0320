"""Steps that give each row the key of its cluster, as the extra "group"."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.data.census import in_sequence
from dgd.data.dataset import Dataset
from dgd.data.named import Named
from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.formats.dask_plans import in_memory
from dgd.rows import Collected, Reduction, Step, Tile
from dgd.values.column import Column
from dgd.values.fields import Kind
from dgd.values.keys import keys_of


@dataclass(frozen=True)
class KeyFromColumn(Step):
    """Hashes each row's value. `by_value` is for text that spells numbers or dates."""

    named: Named
    by_value: bool
    costly = False

    @classmethod
    def of(cls, data: Dataset, named: Named) -> Self:
        """Text from a file stands for values only if all of it does, which takes a pass to see."""
        if named.spelling is None or named.kind is Kind.TEXT:
            return cls(named, False)
        add = partial(Collected.add, function=partial(_spells_values, named))
        with Runner(data.source) as runner:
            return cls(named, all(runner.reduce(Reduction("groups", Collected, add)).items))

    def __call__(self, tile: Tile) -> Tile:
        keys, labels = self.named.keys(tile, self.by_value)
        if labels.null_count:
            row = tile.row_numbers()[np.argmax(labels.is_null())]
            advice = (
                " If NA is one, use the read option na_values=''." if self.named.spelling else ""
            )
            raise DataError(
                f"The groups column {self.named.name!r} is empty at {tile.schema.place(row)}. "
                f"Every row needs a group.{advice}"
            )
        return replace(tile, carried={}).with_active_extra("group", keys)


def _spells_values(named: Named, tile: Tile) -> bool:
    return named.column(tile).spells_values()


@dataclass(frozen=True)
class KeyByNumber(Step):
    """Looks up each row's key by its number."""

    keys: NDArray[np.uint32]
    costly = False

    @classmethod
    def of(cls, data: Dataset, groups: Any) -> Self:
        groups = in_memory(groups)
        values = groups if hasattr(groups, "iloc") else np.asarray(groups)
        if values.ndim != 1:
            raise DataError("groups must be a column's name, or have one entry for each row.")
        distinct, indices = Column.of(values).distinct()
        if (gaps := np.append(distinct.missing(), True)[indices]).any():
            raise DataError(f"groups is empty at row {gaps.argmax()}. Every row needs a group.")
        keys = np.unique(keys_of(distinct.labels()), return_inverse=True)[1].astype(np.uint32)[
            indices
        ]
        layout = data.source.layout()
        if len(keys) == layout.n_rows:
            return cls(keys)
        if len(keys) != data.n_samples:
            raise DataError(
                f"groups has {len(keys):,} entries, but the data has {data.n_samples:,} rows."
            )
        spread = np.zeros(layout.n_rows, np.uint32)
        spread[np.concatenate(list(in_sequence(data.source, Tile.row_numbers)))] = keys
        return cls(spread)

    def __call__(self, tile: Tile) -> Tile:
        numbers = tile.numbers
        rows = slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        return tile.with_extra("group", self.keys[rows].astype(np.uint64))
