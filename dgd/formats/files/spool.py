"""Rows that were parsed once, kept in a temporary file for the passes that follow.

The file has no name, so the system frees it even if the process is killed.
"""

import io
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import dask
import numpy as np
from numpy.typing import NDArray

from dgd import thresholds
from dgd.rows.grid import Grid
from dgd.rows.schema import Schema
from dgd.rows.source import Layout, Read, Reading, Source
from dgd.rows.sparse import SparseRows
from dgd.rows.tile import Tile

Stored = NDArray[Any] | tuple[int, tuple[int, ...], np.dtype[Any]] | None  # or where it is


class SpillFile:
    def __init__(self) -> None:
        self._file: Any = None
        self._lock, self._size = threading.Lock(), 0

    def put(self, values: NDArray[Any] | None) -> Stored:
        if values is None or not values.size:
            return values
        self._size += values.nbytes
        if self._size <= thresholds.SPILL_BYTES:
            return values.copy()
        if self._file is None:
            folder = dask.config.get("temporary-directory", None)
            self._file = tempfile.TemporaryFile(prefix="dgd-", dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.tell()
        try:
            self._file.write(np.ascontiguousarray(values).data)
        except OSError as error:
            raise OSError(
                error.errno,
                f"The parsed rows cannot be kept in a temporary file: {error.strerror}. Set dask's "
                "temporary-directory to a larger disk, or ingest the files first",
            ) from None
        return offset, values.shape, values.dtype

    def get(self, stored: Stored) -> Any:
        if not isinstance(stored, tuple):
            return stored
        values = np.empty(stored[1], stored[2])
        with self._lock:
            self._file.seek(stored[0])
            self._file.readinto(values.data)
        return values


@dataclass(frozen=True)
class Spool(Source):
    schema: Schema
    spill: SpillFile
    tiles: Grid
    parts: Mapping[int, list[Stored]]  # of each tile: y, the weights, the kept columns, then X
    digests: Any

    @classmethod
    def of(cls, tiles: Iterable[Tile], empty: Schema, digests: Any) -> Self:
        """The schema is that of the last tile."""
        spill, parts, sizes, schema = SpillFile(), [], [], empty
        for tile in filter(len, tiles):
            kept = None
            if tile.kept is not None:
                kept = np.frombuffer(
                    tile.kept.write_ipc_stream(None, compression="lz4").getbuffer(), np.uint8
                )
            parts.append(list(map(spill.put, (tile.y, tile.weight, kept, *(tile.S or [tile.X])))))
            sizes.append(len(tile))
            schema = tile.schema
        return cls(schema, spill, Grid.of_sizes(sizes), dict(enumerate(parts)), digests)

    def layout(self) -> Layout:
        blocks = self.tiles.coarsen(thresholds.BLOCK_BYTES // self.schema.row_bytes)
        return Layout(blocks, blocks, in_process=True)

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return nullcontext(self.read)

    def identity(self) -> Any:
        return self.digests

    def part(self, spans: Sequence[range] | Grid) -> Self:
        wanted = (index for span in spans for index in self.tiles.overlapping(span))
        return replace(self, parts={index: self.parts[index] for index in wanted})

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot open the file, so a lazy array's task takes its rows along."""
        parts = {index: list(map(self.spill.get, part)) for index, part in self.parts.items()}
        return _in_memory, (self.schema, self.tiles, parts, self.digests)

    def keeping(self, names: Collection[str]) -> Self:
        return replace(self, schema=self.schema.keeping(names))

    def read(self, span: range) -> Iterator[Tile]:
        get, schema = self.spill.get, self.schema
        for index in self.tiles.overlapping(span):
            y, weight, kept, *features = self.parts[index]
            X, frame = get(features[0]), None
            if schema.n_sparse:
                columns = get(features[1]) - np.uint32(schema.first_index or 0)
                X = SparseRows(X, columns, get(features[2]))
            if schema.kept:
                import polars as pl

                frame = pl.read_ipc_stream(io.BytesIO(get(kept)))
            first = self.tiles[index].start
            yield Tile.whole(schema, X, get(y), get(weight), first, frame).within(span)


def _in_memory(schema: Schema, *rest: Any) -> Spool:
    return Spool(schema, SpillFile(), *rest)
