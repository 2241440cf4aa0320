"""Adjacent columns of a table that come from one array, read by rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.rows import Array, Grid, Reading, SparseRows
from dgd.rows.schema import tile_dtype
from dgd.rows.source import Inputs, digest_of_array

ReadRows = Callable[[range], Any]  # an array, or `SparseRows`


@dataclass(frozen=True)
class Storage:
    """How an array is stored, and what reading it costs."""

    chunks: Grid | None = None
    seekable: bool = True  # part of a chunk costs only that part
    working_bytes: int = 0
    in_process: bool = False
    costly: bool = False


@dataclass(frozen=True)
class Columns(ABC):
    """Reads the rows of one 2-D array. Its methods mean what those of a `Source` do."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    row_entries: int = field(default=0, kw_only=True)  # about so many in a sparse row; 0 if dense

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
    """A numpy array or a scipy CSR matrix. `values` holds its rows from number `first`."""

    values: Any
    first: int = 0

    @classmethod
    def of(cls, values: Any) -> Self:
        values = values if values.ndim == 2 else values[:, None]
        entries = _row_entries(values.nnz, values.shape[0]) if hasattr(values, "nnz") else 0
        return cls(values.shape, values.dtype, values, row_entries=entries)

    def storage(self) -> Storage:
        strided = not (self.row_entries or self.values.flags.c_contiguous)
        return Storage(in_process=True, costly=strided)

    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]:
        return nullcontext(self._read)

    def identity(self) -> Any:
        if not self.row_entries:
            return digest_of_array(self.values)
        matrix = self.values
        return list(map(digest_of_array, (matrix.indptr, matrix.indices, matrix.data)))

    def part(self, spans: Sequence[range] | Grid) -> Self:
        start = min((span.start for span in spans), default=self.first)
        stop = max((span.stop for span in spans), default=self.first)
        values = self.values[start - self.first : stop - self.first]
        return replace(self, shape=values.shape, values=values, first=start)

    def _read(self, span: range) -> Array | SparseRows:
        matrix = self.values
        if not self.row_entries:
            return matrix[span.start - self.first :][: len(span)]
        starts = matrix.indptr[span.start - self.first :][: len(span) + 1]
        stored = slice(starts[0], starts[-1])
        values = np.ascontiguousarray(matrix.data[stored], tile_dtype(self.dtype))
        return SparseRows.checked(starts, matrix.indices[stored], values, self.shape[1])


@dataclass(frozen=True)
class Computed(Columns):
    """A dask collection. Its chunks reach a task as inputs, so dask shares and places the work."""

    token: str  # dask's name for the collection
    name: str  # of the chunks' keys in `tasks`
    rows: Grid
    row_chunks: Sequence[int]  # dask's index of each span in `rows`, which has no empty ones
    tasks: Mapping[Hashable, Any] = field(repr=False)
    column_chunks: tuple[tuple[int, ...], ...] = ((),)
    wanted: Sequence[int] = ()

    @classmethod
    def of(cls, array: Any) -> Self:
        """Adopt a dask array. Unknown chunk sizes take a pass to find."""
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        sizes, *widths = array.chunks
        columns = tuple((j,) for j in range(len(widths[0]))) if widths else ((),)
        filled = [i for i, size in enumerate(sizes) if size]
        entries = int(bool(widths) and hasattr(array._meta, "tocsr"))
        if entries and filled:
            first = array.blocks[filled[0]].to_delayed().ravel()
            entries = _row_entries(sum(block.nnz.compute() for block in first), sizes[filled[0]])
        shape, name = (int(sum(sizes)), array.shape[1] if widths else 1), array.name
        chunks = Grid.of_sizes(sizes), filled, dict(array.__dask_graph__()), columns
        return cls(shape, array.dtype, name, name, *chunks, row_entries=entries)

    def storage(self) -> Storage:
        return Storage(self.rows, seekable=False, costly=True)

    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]:
        return nullcontext(partial(self._read, reading.inputs))

    def identity(self) -> Any:
        return self.token

    def part(self, spans: Sequence[range] | Grid) -> Self:
        needed = sorted({index for span in spans for index in self.rows.overlapping(span)})
        first, stop = (needed[0], needed[-1] + 1) if needed else (0, 0)
        rows, row_chunks = self.rows.part(first, stop), self.row_chunks[first:stop]
        wanted = [index - first for index in needed]
        return replace(self, rows=rows, row_chunks=row_chunks, tasks={}, wanted=wanted)

    def graph(self) -> Mapping[Hashable, Any]:
        return self.tasks

    def input_keys(self) -> list[Hashable]:
        return [key for index in self.wanted for key in self._keys(index)]

    def _keys(self, index: int) -> list[Hashable]:
        return [(self.name, self.row_chunks[index], *column) for column in self.column_chunks]

    def _read(self, inputs: Inputs, span: range) -> Array | SparseRows:
        bands = []
        for index in self.rows.overlapping(span):
            first = self.rows[index].start
            rows = slice(max(span.start - first, 0), span.stop - first)
            chunks = (inputs[key] for key in self._keys(index))
            bands.append([(c.tocsr() if hasattr(c, "tocsr") else c)[rows] for c in chunks])
        if self.row_entries:
            from scipy.sparse import block_array

            return SparseRows.of(block_array(bands, format="csr"), tile_dtype(self.dtype))
        plain = [list(map(plain_array, band)) for band in bands]
        joined = [np.hstack(band) if len(band) > 1 else band[0] for band in plain]
        values = np.concatenate(joined) if len(joined) > 1 else joined[0]
        return values.reshape(len(span), self.shape[1])


@dataclass(frozen=True)
class Converted(Columns):
    """The rows of a zarr array, passed through `convert`. Masks are kept."""

    inner: Columns
    convert: Callable[[Array], Array]

    @classmethod
    def of(cls, inner: Columns, convert: Callable[..., Any], width: int, dtype: Any) -> Self:
        return cls((inner.shape[0], width), np.dtype(dtype), inner, convert)

    def storage(self) -> Storage:
        return replace(self.inner.storage(), costly=True)

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[ReadRows]:
        # A few columns of a wide array make a tall tile, which is too much to read at once.
        step = max(1, 2**22 // (self.inner.shape[1] * self.inner.dtype.itemsize))
        with self.inner.reader(reading) as read:

            def converted(span: range) -> Array:
                starts = range(0, max(len(span), 1), step)
                parts = [self.convert(read(span[at : at + step])) for at in starts]
                if len(parts) == 1:
                    return parts[0]
                masked = any(map(np.ma.isMaskedArray, parts))
                return np.ma.concatenate(parts) if masked else np.concatenate(parts)

            yield converted


@dataclass(frozen=True)
class Combined(Columns):
    """The rows of two zarr arrays of one shape, passed together through `combine`."""

    first: Columns
    second: Columns
    combine: Callable[[Array, Array], Array]

    def storage(self) -> Storage:
        first, second = self.first.storage(), self.second.storage()
        return replace(first, working_bytes=first.working_bytes + second.working_bytes, costly=True)

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[ReadRows]:
        with self.first.reader(reading) as first, self.second.reader(reading) as second:
            yield lambda span: self.combine(first(span), second(span))


def pick(columns: Columns, positions: Sequence[int]) -> Columns:
    """Return the columns at `positions`."""
    if list(positions) == list(range(columns.shape[1])):
        return columns
    take = partial(np.take, indices=np.asarray(positions), axis=1)
    return Converted.of(columns, take, len(positions), columns.dtype)


def plain_array(values: Any) -> Array:
    """Return a numpy array, with NaN wherever a masked array hides a value."""
    if np.ma.is_masked(values):
        return values.astype(np.float64).filled(np.nan)
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def _row_entries(n_entries: int, n_rows: int) -> int:
    return n_entries // max(n_rows, 1) + 1
