"""The distinct cells of a column as a total that merges, and the table that gives them codes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.formats.tables.uses import Codes
from dgd.jit import kernel
from dgd.rows import Floats, Levels
from dgd.values.column import Column
from dgd.values.fields import Spelling
from dgd.values.keys import keys_of
from dgd.values.labels import MAX_LEVELS, in_order, too_many_levels
from dgd.values.vocabulary import Vocabulary

_FEWEST_UNITED = 2**16


class Changed(DataError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message or "The table changed while it was being read. Run the call again."
        )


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
        columns = cells.united()
        labels = list(map(vocabulary.labels, columns))
        if not vocabulary.settle():  # later cells gave earlier ones other labels
            labels = list(map(vocabulary.labels, columns))
        codes = Codes(in_order(vocabulary.levels))  # which spares most stores a renumbering
        self._known: dict[Any, Any] = {
            column.spelling: _by_key(column.values, codes.known(own)[:-1])
            for column, own in zip(columns, labels, strict=True)
        }
        self.levels: Levels = codes.levels

    def codes(self, dictionary: Column) -> Floats:
        """Return each cell's code, then NaN for the index −1. An unknown cell has infinity."""
        cells = _as_text(dictionary)
        codes = np.full(len(cells) + 1, np.inf)
        seed, keys, known = self._known.get(dictionary.spelling, (0, (), ()))
        if len(keys):
            wanted = keys_of(cells, seed)
            at = keys.searchsorted(wanted).clip(max=len(keys) - 1)
            codes[:-1] = np.where(keys[at] == wanted, known[at], np.inf)
        codes[np.flatnonzero(cells.is_null()) if cells.null_count else []] = codes[-1] = np.nan
        return codes


class RowCodes:
    """Gives rows their codes, for one task. The batches of a row group share a dictionary."""

    def __init__(self, tables: Mapping[str, CodeTable]) -> None:
        self._tables, self._latest = tables, dict[str, tuple[Column, Floats]]()

    def __call__(self, name: str, column: Column) -> Floats:
        """Raises `Changed` if a cell is not known."""
        dictionary, indices = column.encoded()
        latest = self._latest.get(name)
        if latest is None or latest[0] != dictionary:
            latest = self._latest[name] = dictionary, self._tables[name].codes(dictionary)
        codes, any_unknown = _looked_up(latest[1], indices)
        if any_unknown:
            raise Changed
        return codes


def tables_of(tables: Iterable[CodeTable], distinct: Sequence[Column]) -> list[Floats]:
    """Return the codes of values that occur, for each labelled column, or raise `Changed`."""
    found = list(map(CodeTable.codes, tables, distinct))
    if any(np.isinf(codes).any() for codes in found):
        raise Changed
    return found


@kernel
def _looked_up(table: Floats, indices: NDArray[np.int32]) -> tuple[Floats, bool]:
    codes, size, n_unknown = np.empty(len(indices)), np.uint32(len(table) - 1), 0
    for i in range(len(indices)):
        codes[i] = table[min(np.uint32(indices[i]), size)]
        n_unknown += codes[i] == np.inf
    return codes, n_unknown > 0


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
