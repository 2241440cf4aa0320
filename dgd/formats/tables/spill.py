"""Keeps the pieces that have been parsed: the first in memory, the rest in a temporary file."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import dask
import numpy as np
import pyarrow as pa

from dgd import thresholds
from dgd.rows import Array, Grid
from dgd.values.column import Column

_EVERY_ROW = slice(None)


class _OnDisk(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _ColumnOnDisk(NamedTuple):
    stream: _OnDisk
    spelling: Any


class SpillFile:
    """Holds arrays and `Column`s. One thread puts them in, and then any may get them.

    The file has no name, so the system frees it even if the process is killed. It is read through
    a map, because forked processes share the position in a file.
    """

    def __init__(self) -> None:
        self._file: Any = None
        self._in_memory = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # another process cannot open the file

    def put(self, value: Any) -> Any:
        """Keep an array, a column or a list of them, and return what `get` needs."""
        if isinstance(value, list):
            return list(map(self.put, value))
        size = 0 if value is None else getattr(value, "values", value).nbytes
        if not size or self._in_memory + size <= thresholds.SPILL_BYTES:
            self._in_memory += size
            return value
        if isinstance(value, np.ndarray):
            return self._write(value)
        batch, sink = pa.record_batch([value.values], [""]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return _ColumnOnDisk(self._write(np.frombuffer(sink.getvalue(), np.uint8)), value.spelling)

    def get(self, stored: Any, rows: slice = _EVERY_ROW) -> Any:
        """Return some rows of what was put in. They must not be written to."""
        if isinstance(stored, list):
            return [self.get(each, rows) for each in stored]
        if isinstance(stored, _ColumnOnDisk):
            stream = pa.ipc.open_stream(pa.py_buffer(self.get(stored.stream)))
            return Column(stream.read_next_batch().column(0), stored.spelling)[rows]
        if not isinstance(stored, _OnDisk):
            return None if stored is None else stored[rows]
        span = range(stored.shape[0])[rows]
        values = np.empty((len(span), *stored.shape[1:]), stored.dtype)
        if values.size:
            start = stored.offset + span.start * values[:1].nbytes
            skip, number = start % mmap.ALLOCATIONGRANULARITY, self._file.fileno()
            with mmap.mmap(
                number, skip + values.nbytes, access=mmap.ACCESS_READ, offset=start - skip
            ) as mapped:
                values.ravel()[:] = np.frombuffer(mapped, stored.dtype, values.size, skip)
        return values

    def _write(self, values: Array) -> _OnDisk:
        try:
            if self._file is None:
                if folder := dask.config.get("temporary-directory", None):
                    Path(folder).mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(prefix="dgd-", dir=folder or None)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(bytes(-self._file.tell() % 8))
            offset = self._file.tell()
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"The parsed rows cannot be kept in a temporary file: {error.strerror}. Set dask's "
                "temporary-directory to a larger disk, or ingest the files first",
            ) from None
        return _OnDisk(offset, values.shape, values.dtype)


@dataclass(frozen=True, eq=False)
class Spilled:
    """Something for each piece of the rows, in a spill file."""

    spill: SpillFile
    grid: Grid
    items: Mapping[int, Any]

    @classmethod
    def of(cls, spill: SpillFile, sizes: Sequence[int], items: Sequence[Any]) -> Self:
        return cls(spill, Grid.of_sizes(sizes), dict(enumerate(items)))

    def within(self, span: range) -> Iterator[tuple[Any, slice]]:
        """Yield what is stored for each piece that `span` reaches into, and the rows it takes."""
        for index in self.grid.overlapping(span):
            piece = self.grid[index]
            stop = min(span.stop, piece.stop) - piece.start
            yield self.items[index], slice(max(span.start - piece.start, 0), stop)

    def part(self, spans: Sequence[range] | Grid) -> Self:
        wanted = (index for span in spans for index in self.grid.overlapping(span))
        return replace(self, items={index: self.items[index] for index in wanted})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the rows themselves, for a lazy array's task in another process."""
        items = {index: self.spill.get(item) for index, item in self.items.items()}
        return type(self), (self.spill, self.grid, items)
