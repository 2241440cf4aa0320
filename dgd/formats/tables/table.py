"""What a format has to provide: its columns' names and types, and their values piece by piece."""

import operator
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.process import reuse_freed_tiles
from dgd.read_ahead import ReadAhead
from dgd.rows.schema import positions
from dgd.rows.source import Condition
from dgd.storage.location import Location
from dgd.storage.versions import Version
from dgd.values.column import Column
from dgd.values.fields import Field, Kind, LazyFields
from dgd.values.vectors import vector_shape

Place = Callable[[int], str]  # says where a row is
Work = Callable[[], "Batch"]

SAMPLED_ROWS = 1000
_MOST_THREADS = 8


class Memo(dict[Any, Any]):
    """What has been worked out about some rows. It stays behind when they are pickled."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@dataclass(frozen=True)
class Request:
    """The columns to read. `numbers` and `labels` say how they are used, which may save work."""

    names: Sequence[str]
    numbers: Collection[str] = ()  # used as nothing else
    labels: Collection[str] = ()
    all_columns: bool = False  # so a file that has more than the first is an error
    empty_rows: bool = False  # whether a text file's rows of empty cells count
    batch_rows: int = 0  # where the format leaves that open. By default a few megabytes.
    threads: bool = True  # whether there are cores to spare


class Part(NamedTuple):
    """Some of one file: its row groups, or the rows that begin in its bytes, from `start` on."""

    file: int  # its position in the table
    version: Version | None
    start: int = 0
    stop: int | None = None  # None for all of the file
    first_row: int = 0
    n_rows: int | None = None


@dataclass(frozen=True)
class Piece:
    """Rows that can be read without those around them."""

    parts: tuple[Part, ...] = ()
    size: int = 0  # as stored
    n_rows: int | None = None  # None if only reading them can tell
    pruned: bool = False


WHOLE = Piece()


@dataclass(frozen=True)
class Division:
    """How to divide a table into pieces."""

    n_rows: int  # that a piece should have, where rows can be counted without reading them
    conditions: Sequence[Condition] = ()  # to prune by
    numbered: bool = False  # whether pruned rows must be counted
    cuts_text: bool = True


@dataclass(frozen=True)
class Batch:
    """A few megabytes of a table's rows."""

    columns: Mapping[str, Column]  # under the names that they were asked by
    n_rows: int
    place: Place  # it may hold on to the batch's bytes
    empty: NDArray[np.bool_] | None = None  # marks the rows of empty cells, even if left out


class Table(ABC):
    """Named columns. `str` of it says which table it is, in a message."""

    names: list[str]  # empty for a column without a name
    files: Sequence[Any] = ()
    in_process = True  # only this process can read it

    @abstractmethod
    def field(self, position: int) -> Field: ...

    @abstractmethod
    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        """Yield calls that each give some rows, in order. They may run side by side."""

    def pieces(self, stamps: Any, division: Division) -> list[Piece]:
        """Divide the rows as they are at `stamps`."""
        return [WHOLE]

    def place(self, piece: Piece, row: int, empty_rows: bool) -> str:
        """Say where a row of a piece is. That may take reading the piece again."""
        for work in self.batches(Request([], empty_rows=empty_rows), piece):
            if row < (batch := work()).n_rows:
                return batch.place(row)
            row -= batch.n_rows
        return f"the end of {self}"

    def require_unchanged(self, piece: Piece) -> None:
        """Raise if the piece is no longer as it was when the rows were divided."""

    def stamps(self, names: Sequence[str] = ()) -> Any:
        """Return a value that changes when the rows do, as reading `names` would find them."""
        return None

    def identity(self, stamps: Any) -> Any:
        """Return JSON that differs if the rows do."""
        return stamps

    def locations(self) -> list[Location]:
        return []

    def pin_order(self) -> None:
        """Note that the order of the rows must not change from one reading to the next."""

    @property
    def size(self) -> int:
        """The bytes of its files."""
        return 0

    @cached_property
    def memo(self) -> Memo:
        return Memo()

    def find(self, names: Sequence[str]) -> list[int]:
        return find_columns(names, self.names, self)

    def fields(self) -> Mapping[str, Field]:
        places, counts = dict(zip(self.names, count())), Counter(self.names)

        def field(name: str) -> Field:
            return self.field(places[name] if counts[name] == 1 else self.find([name])[0])

        return LazyFields(filter(None, self.names), field)

    def read(self, request: Request, then: Callable[[Batch], Any] | None = None) -> Iterator[Any]:
        """Yield each batch in order, or `then` of it, while threads work on the next few."""
        return results_of(self.batches(request), then, CPU_COUNT)

    def column(self, name: str) -> Iterator[Column]:
        """Yield one column batch by batch, reading no further than is asked."""
        return (work().columns[name] for work in self.batches(Request([name])))


def results_of(
    works: Iterable[Work], then: Callable[[Batch], Any] | None, threads: int
) -> Iterator[Any]:
    """Yield each batch in order, or `then` of it. Several threads work on the next few."""
    reuse_freed_tiles()
    call = operator.call if then is None else lambda work: then(work())
    if threads < 2:
        yield from map(call, works)
        return
    with ReadAhead(call, works, min(threads, _MOST_THREADS)) as results:
        yield from results


def in_full_batches(works: Iterable[Work], n_rows: int) -> Iterator[Work]:
    """Join small batches, up to `n_rows`, because each takes a fixed time to convert."""
    run: list[Batch] = []
    total, latest = 0, None
    for batch in map(operator.call, works):
        types = [(name, each.values.type, each.spelling) for name, each in batch.columns.items()]
        if run and (total + batch.n_rows > n_rows or types != latest):
            yield partial(_joined, run)
            run, total = [], 0
        run.append(batch)
        total, latest = total + batch.n_rows, types
    if run:
        yield partial(_joined, run)


def _joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    starts = list(accumulate((batch.n_rows for batch in batches), initial=0))
    places = [batch.place for batch in batches]

    def place(row: int) -> str:
        at = bisect_right(starts, row) - 1
        return places[at](row - starts[at])

    names = batches[0].columns
    columns = {name: Column.joined([batch.columns[name] for batch in batches]) for name in names}
    return Batch(columns, starts[-1], place)


def place_in(table: object, first: int, row: int) -> str:
    """Say where a row is in a table or a file, counting from its row `first`."""
    return f"row {first + row} of {table}"


def find_columns(wanted: Iterable[str], names: Sequence[str], table: object) -> list[int]:
    """Return the positions of columns, or raise if one is absent or is there twice."""
    found, counts = positions(wanted, names, str(table)), Counter(names)
    if repeated := [names[j] for j in found if counts[names[j]] > 1]:
        raise DataError(f"{table} has more than one column named {repeated[0]!r}. Rename one.")
    return found


def typed_field(name: str, empty: Column, sample: Callable[[], Column]) -> Field:
    """Describe a typed column. Its first rows are read only for a length or an order."""
    type, is_text = empty.values.type, empty.kind is Kind.TEXT
    if pa.types.is_dictionary(type):
        levels = Column(sample().values.dictionary).labels() if type.ordered else None
        order = () if levels is None else tuple(levels.drop_null().to_pylist())
        return Field(
            name, empty.kind, type.value_type, None, is_text, categorical=True, order=order
        )
    field = Field(name, empty.kind, type, None, is_text)
    if field.kind is not Kind.VECTOR:
        return field
    fixed = pa.types.is_fixed_size_list(type)
    shape = (type.list_size, False) if fixed else vector_shape(sample().values)
    if shape is None:
        return replace(field, kind=Kind.OTHER)
    return replace(field, width=shape[0], sparse=shape[1])
