"""What a format has to provide: its columns' names and types, and their values piece by piece."""

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.process import reuse_freed_tiles
from dgd.read_ahead import ReadAhead
from dgd.rows.schema import positions
from dgd.storage.location import Location
from dgd.values.column import Column
from dgd.values.fields import Field, Kind, LazyFields
from dgd.values.vectors import vector_shape

Place = Callable[[int], str]  # says where a row is
Work = Callable[[], "Batch"]

SAMPLED_ROWS = 1000
_MOST_THREADS = 8


@dataclass(frozen=True)
class Request:
    """The columns to read. `numbers` and `labels` say how they are used, which may save work."""

    names: Sequence[str]
    numbers: Collection[str] = ()  # used as nothing else
    labels: Collection[str] = ()
    all_columns: bool = False  # so a file that has more than the first is an error
    empty_rows: bool = False  # whether a text file's rows of empty cells count


@dataclass(frozen=True)
class Batch:
    """One piece of a table."""

    columns: Mapping[str, Column]  # under the names that they were asked by
    n_rows: int
    place: Place  # it may use the piece's bytes
    lasting_place: Place  # the same, as well as it can be said without them
    file: Any = None
    empty: NDArray[np.bool_] | None = (
        None  # which rows have only empty cells, if any, counted or not
    )


class Table(ABC):
    """Named columns. `str` of it says which table it is, in a message."""

    names: list[str]  # empty for a column without a name
    files: Sequence[Any] = ()

    @abstractmethod
    def field(self, position: int) -> Field: ...

    @abstractmethod
    def pieces(self, request: Request) -> Iterator[Work]:
        """Yield calls that each give some rows, in order. They may run side by side."""

    def stamps(self, names: Sequence[str] = ()) -> Any:
        """Return a value that changes when the rows do, as reading `names` would find them."""
        return None

    def identity(self) -> Any:
        """Return JSON that differs if the rows do."""
        return self.stamps()

    def locations(self) -> list[Location]:
        return []

    def pin_order(self) -> None:
        """Note that the order of the rows must not change from one reading to the next."""

    @property
    def size(self) -> int:
        """The bytes of its files."""
        return 0

    @cached_property
    def cache(self) -> WeakValueDictionary[Any, Any]:
        """What has been read, for as long as a dataset uses it."""
        return WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cache"}

    def find(self, names: Sequence[str]) -> list[int]:
        return find_columns(names, self.names, self)

    def fields(self) -> Mapping[str, Field]:
        return LazyFields(filter(None, self.names), lambda name: self.field(self.find([name])[0]))

    def read(self, request: Request, then: Callable[[Batch], Any] | None = None) -> Iterator[Any]:
        """Yield each batch in order, or `then` of it, while threads work on the next few."""
        reuse_freed_tiles()
        call = operator.call if then is None else lambda work: then(work())
        with ReadAhead(call, self.pieces(request), min(CPU_COUNT, _MOST_THREADS)) as results:
            yield from results

    def column(self, name: str) -> Iterator[Column]:
        """Yield one column piece by piece, reading no further than is asked."""
        return (work().columns[name] for work in self.pieces(Request([name])))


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
