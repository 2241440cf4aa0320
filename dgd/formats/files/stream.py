"""Files that are read from front to back, and the spill file that keeps their parsed rows."""

import io
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import dask
import numpy as np

from dgd import thresholds
from dgd.formats.files.csv_options import ReadOptions
from dgd.formats.files.listing import File
from dgd.formats.roles import Roles
from dgd.rows import Array, Grid, Layout, Read, Reading, Schema, Source, SparseRows, Tile
from dgd.stats.counts import Gaps

Stored = Array | tuple[int, tuple[int, ...], np.dtype[Any]] | None  # or where it is


class SpillFile:
    """Holds arrays: the first in memory, the rest in a temporary file.

    The file has no name, so the system frees it even if the process is killed.
    """

    def __init__(self) -> None:
        self._file: Any = None
        self._lock, self._size = threading.Lock(), 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # another process cannot open the file

    def put(self, values: Array | None) -> Stored:
        """Keep an array, and return what `get` needs to give it back."""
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
class Spilled(Source):
    """Rows that were parsed once, for the passes that follow."""

    schema: Schema
    spill: SpillFile
    tiles: Grid
    parts: Mapping[int, list[Stored]]  # of each tile: y, the weights, the kept columns, then X
    digests: Any

    @classmethod
    def of(cls, tiles: Iterable[Tile], empty: Schema, digests: Any) -> Self:
        """Spill `tiles`. The schema is that of the last, or `empty` if there are none."""
        spill, parts, sizes, schema = SpillFile(), [], [], empty
        for tile in filter(len, tiles):
            kept = None
            if tile.kept is not None:
                packed = tile.kept.write_ipc_stream(None, compression="lz4")
                kept = np.frombuffer(packed.getbuffer(), np.uint8)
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
        """Pickle the rows themselves, for a lazy array's task in another process."""
        parts = {index: list(map(self.spill.get, part)) for index, part in self.parts.items()}
        return type(self), (self.schema, self.spill, self.tiles, parts, self.digests)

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


class Stream(Source):
    """A source of files. `tiles` parses them once, and `refreshed` spills them for passes.

    Its own schema has no levels yet. Each tile's has those that have been seen so far.
    """

    def __init__(self, files: list[File], options: ReadOptions) -> None:
        self.files, self._options = files, options
        self._spilled: Spilled | None = None
        self._stamps: list[Any] = []

    @abstractmethod
    def tiles(self) -> Iterator[Tile]:
        """Parse the files, and yield their rows."""

    def unparsed_tiles(self) -> Iterator[Tile] | None:
        """Return `tiles`, or None if the files have been parsed already."""
        return None if self.parsed else self.tiles()

    @property
    def size(self) -> int:
        """The bytes of all files, as stored."""
        return sum(file.location.fs.size(file.location.path) for file in self.files)

    @property
    def parsed(self) -> bool:
        """Whether the rows are spilled, and no file has changed since."""
        return self._spilled is not None and self._stamps == self._current_stamps()

    def refreshed(self) -> Spilled:
        if self._spilled is None or not self.parsed:
            self._spilled, self._stamps = None, self._current_stamps()
            self._spilled = self._parse()
        return self._spilled

    def layout(self) -> Layout:
        return self.refreshed().layout()

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return self.refreshed().reader(reading)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spilled": None}

    def _parse(self) -> Spilled:
        return Spilled.of(self.tiles(), self.schema, [self._stamps, repr(self._options)])

    def _current_stamps(self) -> list[Any]:
        return [file.location.stamp() for file in self.files]


class NamedColumns(Stream):
    """Files whose columns have names, so that they can be read again for other ones."""

    roles: Roles
    text_columns: list[str]  # features that look like text, but were not declared categorical
    gaps: Gaps | None = None  # once the files have been read to their end

    @abstractmethod
    def with_roles(self, roles: Roles) -> Self:
        """Return the same files, to be read for other columns."""

    def without_text(self, keep: Sequence[str]) -> Self | None:
        """Return the files without their undeclared text. None if there is none, or only text."""
        numbers = [name for name in self.schema.feature_names if name not in self.text_columns]
        if not (numbers and self.text_columns):
            return None
        return self.with_roles(replace(self.roles, features=numbers, keep=keep))
