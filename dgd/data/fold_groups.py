"""The view that marks the rows which cross-validation must keep in one fold."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgd.data.dataset import Dataset
from dgd.data.named import ByName, locate_key
from dgd.errors import DataError
from dgd.rows import Array, Step, Tile
from dgd.rows.tile import GROUP
from dgd.rows.views import parts_of
from dgd.values.fields import Form, Need


@dataclass(frozen=True)
class FoldGroups(ByName):
    """Give tiles the hash of a column's values as their extra `GROUP`."""

    name: str
    date_format: str | None  # if it is text that holds dates
    drops_rows, leaves_no_rest = False, True

    def __call__(self, tile: Tile) -> Tile:
        keys, labels = self.named[self.name].keys(tile, True, self.date_format)
        if labels.null_count:
            place = tile.schema.place(tile.row_numbers()[np.argmax(labels.is_null())])
            raise DataError(
                f"The groups column {self.name!r} is empty at {place}. Leave such rows out with "
                f"dropna({self.name!r}), which is --dropna-in on the command line."
            )
        return tile.with_active_extra(GROUP, keys)

    def needs(self) -> Iterable[Need]:
        return self.named[self.name].needs(Form.LABEL, self.date_format)

    def identity(self) -> Any:
        return self.name


@dataclass(frozen=True)
class _ByNumber(Step):
    keys: Array  # by the row's number
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        return tile.with_active_extra(GROUP, self.keys[tile.row_numbers()])

    def identity(self) -> Any:
        return hashlib.sha256(self.keys.tobytes()).hexdigest()


def with_fold_groups(data: Dataset, groups: Any) -> Dataset:
    """Return the view for a column's name, or for an array with an entry for each row."""
    if isinstance(groups, str):
        source, named, date_format = locate_key(data.unread, groups)
        return data.on(source).through(FoldGroups(named, groups, date_format))
    import pandas as pd

    values = np.asarray(groups)
    if values.shape != (n := data.source.layout().n_rows,):
        raise DataError(f"groups must be a column's name, or have an entry for each of {n:,} rows.")
    if ((keys := pd.factorize(values, sort=True)[0]) < 0).any():
        raise DataError(f"groups is empty at row {keys.argmin()}. Every row needs a group.")
    return data.through(_ByNumber(keys.astype(np.uint32)))


def has_fold_groups(data: Dataset) -> bool:
    return any(isinstance(view, FoldGroups | _ByNumber) for view in parts_of(data.unread)[1])
