"""Keeps the pieces that have been parsed: the first in memory, the rest in a temporary file."""

import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Self

import dask
import numpy as np
import pyarrow as pa

from dgd import thresholds
from dgd.rows import Array, Grid
from dgd.values.column import Column

_EVERY_ROW = slice(None)
_SPARED_BYTES = 2**30


class NoRoom(OSError):
    """The temporary file cannot be written."""


class _OnDisk(NamedTuple):
    file: Any
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _ColumnOnDisk(NamedTuple):
    stream: _OnDisk
    spelling: Any


class SpillFile:
    """Holds arrays and `Column`s, for any thread.

    The file has no name, so the system frees it even if the process is killed. Forked processes
    share the position in a file, so each writes to its own, and all read through a map.
    """

    def __init__(self) -> None:
        self._files: dict[int, tuple[Any, Lock]] = {}  # by process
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
            skip, number = start % mmap.ALLOCATIONGRANULARITY, stored.file.fileno()
            with mmap.mmap(
                number, skip + values.nbytes, access=mmap.ACCESS_READ, offset=start - skip
            ) as mapped:
                values.ravel()[:] = np.frombuffer(mapped, stored.dtype, values.size, skip)
        return values

    def _write(self, values: Array) -> _OnDisk:
        try:
            file, lock = self._files.get(os.getpid()) or self._create()
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
            with lock:
                offset = file.seek(-file.tell() % 8, os.SEEK_CUR)
                while data:
                    data = data[file.write(data) :]
        except OSError as error:
            raise NoRoom(
                error.errno,
                f"The parsed rows cannot be kept in a temporary file: {error.strerror}. Set dask's "
                "temporary-directory to a larger disk, or ingest the files first",
            ) from None
        return _OnDisk(file, offset, values.shape, values.dtype)

    def _create(self) -> tuple[Any, Lock]:
        Path(folder := _folder()).mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(prefix="dgd-", dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return self._files.setdefault(os.getpid(), (file, Lock()))


def disk_is_nearly_full() -> bool:
    """Tell whether what is left of the temporary disk should go to others."""
    try:
        total, _, free = shutil.disk_usage(_folder())
    except OSError:  # the folder is not there yet
        return False
    return free < min(total // 20, _SPARED_BYTES)


def _folder() -> str:
    """Return dask's folder for temporary files: on a worker, its own."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError, AttributeError):  # not inside a worker's task
            return distributed.get_worker().local_directory
    return dask.config.get("temporary-directory", None) or tempfile.gettempdir()


@dataclass(frozen=True, eq=False)
class Spilled:
    """Something for each piece of the rows, in a spill file."""

    spill: SpillFile
    grid: Grid
    items: Mapping[int, Any]

    @classmethod
    def of(cls, spill: SpillFile, sizes: Sequence[int], items: Sequence[Any]) -> Self:
        return cls(spill, Grid.of_sizes(sizes), dict(enumerate(items)))

    def part(self, spans: Sequence[range] | Grid) -> Self:
        wanted = (index for span in spans for index in self.grid.overlapping(span))
        return replace(self, items={index: self.items[index] for index in wanted})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the rows themselves, for a lazy array's task in another process."""
        items = {index: self.spill.get(item) for index, item in self.items.items()}
        return type(self), (self.spill, self.grid, items)
