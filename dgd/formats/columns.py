"""One array's share of a table: some adjacent columns, read by rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.rows.grid import Grid
from dgd.rows.schema import tile_dtype
from dgd.rows.source import Inputs, Reading, digest_of_array
from dgd.rows.sparse import SparseRows

ReadRows = Callable[[range], Any]  # an array, or `SparseRows`


@dataclass(frozen=True)
class Storage:
    """How an array is kept."""

    chunks: Grid | None = None
    seekable: bool = True  # part of a chunk costs only that part
    working_bytes: int = 0
    in_process: bool = False
    costly: bool = False


class Columns(ABC):
    """Like a `Source`, for a single 2-D array."""

    @property
    def row_entries(self) -> int:
        """About how many values a row stores, if the array is sparse. Else 0."""
        return 0

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

    @abstractmethod
    def storage(self) -> Storage: ...

    @abstractmethod
    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]: ...

    def identity(self) -> Any:
        return None

    def part(self, spans: Sequence[range] | Grid) -> Self:
        return self

    def graph(self) -> Mapping[Hashable, Any]:
        return {}

    def input_keys(self) -> list[Hashable]:
        return []


@dataclass(frozen=True)
class InMemory(Columns):
    """A numpy array, or the rows of one from number `first`."""

    values: NDArray[Any]
    first: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def storage(self) -> Storage:
        return Storage(in_process=True, costly=not self.values.flags.c_contiguous)

    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]:
        return nullcontext(lambda span: self.values[span.start - self.first :][: len(span)])

    def identity(self) -> Any:
        return digest_of_array(self.values)

    def part(self, spans: Sequence[range] | Grid) -> Self:
        start = min((span.start for span in spans), default=self.first)
        stop = max((span.stop for span in spans), default=self.first)
        return type(self)(self.values[start - self.first : stop - self.first], start)


@dataclass(frozen=True)
class SparseInMemory(InMemory):
    """A scipy CSR matrix."""

    values: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def row_entries(self) -> int:
        return self.values.nnz // max(self.shape[0], 1) + 1

    def storage(self) -> Storage:
        return Storage(in_process=True)

    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]:
        return nullcontext(self._read)

    def identity(self) -> Any:
        matrix = self.values
        return list(map(digest_of_array, (matrix.indptr, matrix.indices, matrix.data)))

    def _read(self, span: range) -> SparseRows:
        matrix = self.values
        starts = matrix.indptr[span.start - self.first :][: len(span) + 1]
        stored = slice(starts[0], starts[-1])
        values = np.ascontiguousarray(matrix.data[stored], tile_dtype(self.dtype))
        return SparseRows.checked(starts, matrix.indices[stored], values, self.shape[1])


@dataclass(frozen=True)
class Computed(Columns):
    """A dask array. Its chunks reach a task as inputs, so dask shares and places the work."""

    name: str
    rows: Grid
    row_chunks: Sequence[int]  # dask's index of each span in `rows`, which has no empty ones
    column_chunks: tuple[tuple[int, ...], ...]
    width: int
    value_type: np.dtype[Any]
    tasks: Mapping[Hashable, Any] = field(repr=False)
    entries: int
    wanted: Sequence[int] = ()

    @classmethod
    def of(cls, array: Any) -> Self:
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        sizes, *widths = array.chunks
        columns = tuple((j,) for j in range(len(widths[0]))) if widths else ((),)
        filled = [i for i, size in enumerate(sizes) if size]
        width = array.shape[1] if widths else 1
        tasks = dict(array.__dask_graph__())
        entries = 0
        if widths and hasattr(array._meta, "tocsr"):
            first = array.blocks[filled[0]].to_delayed().ravel() if filled else ()
            entries = (
                sum(block.nnz.compute() for block in first)
                // max(sizes[filled[0]] if filled else 1, 1)
                + 1
            )
        rows = Grid.of_sizes(sizes)
        return cls(array.name, rows, filled, columns, width, array.dtype, tasks, entries)

    @property
    def row_entries(self) -> int:
        return self.entries

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop, self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value_type

    def storage(self) -> Storage:
        return Storage(self.rows, seekable=False, costly=True)

    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]:
        return nullcontext(partial(self._read, reading.inputs))

    def identity(self) -> Any:
        return self.name

    def part(self, spans: Sequence[range] | Grid) -> Self:
        needed = sorted({index for span in spans for index in self.rows.overlapping(span)})
        first, stop = (needed[0], needed[-1] + 1) if needed else (0, 0)
        return replace(
            self,
            rows=self.rows.part(first, stop),
            row_chunks=self.row_chunks[first:stop],
            tasks={},
            wanted=[index - first for index in needed],
        )

    def graph(self) -> Mapping[Hashable, Any]:
        return self.tasks

    def input_keys(self) -> list[Hashable]:
        return [key for index in self.wanted for key in self._keys(index)]

    def _keys(self, index: int) -> list[Hashable]:
        return [(self.name, self.row_chunks[index], *column) for column in self.column_chunks]

    def _read(self, inputs: Inputs, span: range) -> Any:
        bands = []
        for index in self.rows.overlapping(span):
            first = self.rows[index].start
            rows = slice(max(span.start - first, 0), span.stop - first)
            chunks = (inputs[key] for key in self._keys(index))
            bands.append([(c.tocsr() if hasattr(c, "tocsr") else c)[rows] for c in chunks])
        if self.entries:
            from scipy.sparse import block_array

            return SparseRows.of(block_array(bands, format="csr"), tile_dtype(self.dtype))
        plain = [list(map(plain_array, band)) for band in bands]
        joined = [np.hstack(band) if len(band) > 1 else band[0] for band in plain]
        values = np.concatenate(joined) if len(joined) > 1 else joined[0]
        return values.reshape(len(span), self.width)


@dataclass(frozen=True)
class Converted(Columns):
    """Another array's rows, passed through `convert`."""

    inner: Columns
    convert: Callable[[NDArray[Any]], NDArray[Any]]
    width: int
    value_type: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value_type

    def storage(self) -> Storage:
        return replace(self.inner.storage(), costly=True)

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[ReadRows]:
        # A few columns of a wide array make a tall tile, which is too much to read at once.
        step = max(1, 2**22 // (self.inner.shape[1] * self.inner.dtype.itemsize))
        with self.inner.reader(reading) as read:
            yield lambda span: np.concatenate(
                [self.convert(read(span[at : at + step])) for at in range(0, len(span), step)]
            )

    def identity(self) -> Any:
        return self.inner.identity()

    def part(self, spans: Sequence[range] | Grid) -> Self:
        return replace(self, inner=self.inner.part(spans))

    def graph(self) -> Mapping[Hashable, Any]:
        return self.inner.graph()

    def input_keys(self) -> list[Hashable]:
        return self.inner.input_keys()


def pick(columns: Columns, positions: Sequence[int]) -> Columns:
    if list(positions) == list(range(columns.shape[1])):
        return columns
    take = partial(np.take, indices=np.asarray(positions), axis=1)
    return Converted(columns, take, len(positions), columns.dtype)


def plain_array(values: Any) -> NDArray[Any]:
    """A numpy array, with NaN wherever a masked array hides a value."""
    if np.ma.is_masked(values):
        return values.astype(np.float64).filled(np.nan)
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)
