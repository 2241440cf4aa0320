"""The distinct cells of a column as a total that merges, and the table that gives them codes."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dgd.formats.tables.uses import Codes
from dgd.rows import Floats, Levels
from dgd.values.column import Column
from dgd.values.fields import Spelling
from dgd.values.keys import keys_of
from dgd.values.labels import MAX_LEVELS, too_many_levels
from dgd.values.vocabulary import Vocabulary

_FEWEST_UNITED = 2**16


@dataclass
class Cells:
    """The cells of one column, in the order in which they first come, by how they are spelt."""

    column: str
    found: dict[Spelling | None, list[pa.Array]] = field(default_factory=dict)
    n_waiting: int = 0  # that may repeat others

    def add(self, distinct: Column) -> None:
        self._extend(distinct.spelling, _as_text(distinct).drop_null())

    def merge(self, other: Self) -> None:
        for spelling, arrays in other.found.items():
            for cells in arrays:
                self._extend(spelling, cells)

    def united(self) -> list[Column]:
        """Return each cell once."""
        self.n_waiting = 0
        for arrays in self.found.values():
            arrays[:] = [pa.chunked_array(arrays).unique()]
            if len(arrays[0]) > MAX_LEVELS:
                raise too_many_levels(self.column)
        return [Column(arrays[0], spelling) for spelling, arrays in self.found.items()]

    def _extend(self, spelling: Spelling | None, cells: pa.Array) -> None:
        arrays = self.found.setdefault(spelling, [])
        if not (arrays and arrays[-1].equals(cells)):
            arrays.append(cells)
            self.n_waiting += len(cells)
            # Waiting for more than it has makes the time linear in the cells that are added.
            if self.n_waiting > max(min(4 * len(arrays[0]), MAX_LEVELS), _FEWEST_UNITED):
                self.united()


class CodeTable:
    """Gives each cell of a column the code of its level, in a time that does not grow with them.

    It finds a cell by a hash, which is exact because no two of the known cells share one.
    """

    def __init__(self, cells: Cells, vocabulary: Vocabulary) -> None:
        columns, codes = cells.united(), Codes()
        labels = list(map(vocabulary.labels, columns))
        if not vocabulary.settle():  # later cells gave earlier ones other labels
            labels = list(map(vocabulary.labels, columns))
        self._known = {
            column.spelling: _by_key(column.values, codes.table(own)[:-1])
            for column, own in zip(columns, labels, strict=True)
        }
        self.levels: Levels = codes.levels

    def codes(self, distinct: Column) -> Floats | None:
        """Return each cell's code, then NaN for the index −1. None if a cell is not known."""
        cells = _as_text(distinct)
        codes: Any = np.full(len(cells) + 1, np.nan, np.float32)
        present = cells.is_valid().to_numpy(False) if cells.null_count else slice(None)
        if cells.null_count == len(cells):
            return codes
        if distinct.spelling not in self._known:
            return None
        seed, keys, known = self._known[distinct.spelling]
        wanted = keys_of(cells, seed)[present]
        at = keys.searchsorted(wanted)
        if at.max() == len(keys) or not np.array_equal(keys[at], wanted):
            return None
        codes[:-1][present] = known[at]
        return codes


def _as_text(distinct: Column) -> pa.Array:
    """Return the cells of a text file as they are, and typed values as their labels."""
    return (distinct.values if distinct.spelling else distinct.labels()).cast(pa.large_string())


def _by_key(cells: pa.Array, codes: Floats) -> tuple[int, NDArray[np.uint64], Floats]:
    """Return a seed that gives all cells different keys, and the sorted keys with their codes."""
    for seed in count():
        order = (keys := keys_of(cells, seed)).argsort()
        if np.diff(keys[order]).all():
            break
    return seed, keys[order], codes[order]
