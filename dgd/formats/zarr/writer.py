"""Write rows as zarr version 3 arrays in the form that `PlainChunks` streams."""

import json
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import zstandard
from crc32c import crc32c

from dgd.errors import DataError
from dgd.formats.zarr.array import open_array, zarr_columns
from dgd.formats.zarr.plain import CHECKSUM_BYTES
from dgd.rows import Array, Reading, Schema, Tile
from dgd.rows.grid import cut
from dgd.rows.tile import tile_rows
from dgd.storage.location import Location

if TYPE_CHECKING:
    from dgd.formats.zarr.kept import Kept

TICKS = "-ticks"  # ends the name of a kept column's times
MEMBERS = "X", "y", "sample_weight", "kept"
CONSOLIDATED = "consolidated_metadata"
TEXT = np.dtype(object)
_ZSTD_LEVEL = 1
_ENTRIES_PER_CHUNK = 2**18


def read_metadata(location: Location) -> dict[str, Any]:
    """Return the metadata of a group or an array: none if there is neither."""
    try:
        return json.loads((location / "zarr.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}


def read_group(location: Location) -> dict[str, Any]:
    """Return a group's attributes: none if there is no group."""
    return read_metadata(location).get("attributes", {})


def members_of(location: Location) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path and the metadata of every array and group below a group."""
    for name in location.names():
        if name != "zarr.json" and (metadata := read_metadata(location / name)):
            yield name, metadata
            if metadata["node_type"] == "group":
                yield from ((f"{name}/{k}", v) for k, v in members_of(location / name))


def write_group(location: Location, attributes: Mapping[str, Any], durable: bool = True) -> None:
    """Write a group with `attributes`. It keeps its others, and stays consolidated if it was."""
    group = {"zarr_format": 3, "node_type": "group", **read_metadata(location)}
    group["attributes"] = {**group.get("attributes", {}), **attributes}
    if consolidated := group.get(CONSOLIDATED):
        # zarr lists all levels at the top, and marks each inner group with an empty list.
        inner = {CONSOLIDATED: {**consolidated, "metadata": {}}}
        consolidated["metadata"] = {
            name: metadata | inner if metadata["node_type"] == "group" else metadata
            for name, metadata in members_of(location)
        }
    (location / "zarr.json").write_bytes(json.dumps(group).encode(), durable)


@dataclass(frozen=True)
class ArrayWriter:
    location: Location
    dtype: np.dtype[Any]
    chunk_rows: int
    compress: bool
    durable: bool  # worth waiting for the disk, because old data is at stake
    columns: Mapping[str, int] = field(default_factory=dict)  # a second dimension's name and size
    rows: str = "sample"  # the first one's name

    @property
    def fill_value(self) -> Any:
        """The value of padding: NaN if possible, so that other readers notice a lost chunk too."""
        return {"f": np.nan, "O": "", "b": False}.get(self.dtype.kind, -1)

    def chunk(self, index: int) -> Location:
        return self.location / (f"c.{index}.0" if self.columns else f"c.{index}")

    def metadata(self, n_rows: int) -> dict[str, Any]:
        """Return the array's zarr metadata, without attributes."""
        text = self.dtype == TEXT
        name, options = ("vlen-utf8", {}) if text else ("bytes", {"endian": "little"})
        codecs: list[dict[str, Any]] = [{"name": name, "configuration": options}]
        chunk_shape = [self.chunk_rows, *self.columns.values()]
        if self.compress:
            codecs += [{"name": "zstd", "configuration": {"level": _ZSTD_LEVEL, "checksum": False}}]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [n_rows, *self.columns.values()],
            "data_type": "string" if text else self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "NaN" if self.dtype.kind == "f" else self.fill_value,
            "codecs": [*codecs, {"name": "crc32c"}],
            "dimension_names": [self.rows, *self.columns],
        }

    def write_metadata(self, n_rows: int) -> None:
        """Give the array `n_rows` rows. It keeps the attributes that it has."""
        attributes = read_metadata(self.location).get("attributes", {})
        attributes["dgd_id"] = secrets.token_hex(8)
        content = json.dumps({**self.metadata(n_rows), "attributes": attributes}, indent=1).encode()
        (self.location / "zarr.json").write_bytes(content, self.durable)

    def stored(self, rows: range) -> Iterator[Array]:
        array = open_array(self.location)
        with zarr_columns(array, False, any_type=True).reader(Reading()) as read:
            yield from map(read, cut(rows, tile_rows(8 * next(iter(self.columns.values()), 1))))

    @contextmanager
    def writing(self, first_row: int) -> Iterator["Appender"]:
        """Yield an appender at `first_row`. Stored rows of the same chunk are written again."""
        chunk, carried = divmod(first_row, self.chunk_rows)
        with ExitStack() as stack:
            appender = Appender(self, chunk, stack)
            for values in self.stored(range(first_row - carried, first_row)) if carried else ():
                appender.write(values)
            yield appender
            appender.finish()


class Appender:
    """Writes rows to chunk files, compressed if asked, each with a crc32c checksum at its end."""

    def __init__(self, array: ArrayWriter, chunk: int, stack: ExitStack) -> None:
        self._array, self._chunk, self._stack = array, chunk, stack
        self._width = next(iter(array.columns.values()), 1)
        self._file: BinaryIO
        self._room = self._checksum = 0
        self._encoder: Any = None

    def write(self, values: Array) -> None:
        while len(values):
            if not self._room:
                self._open()
            part, values = values[: self._room], values[self._room :]
            self._encode(self._bytes(part))
            self._room -= len(part)
            if not self._room:
                self._close()

    def finish(self) -> None:
        array = self._array
        for rows in cut(range(self._room), tile_rows(8 * self._width)):
            self.write(np.full((len(rows), self._width), array.fill_value, array.dtype))

    def _open(self) -> None:
        array = self._array
        self._file = self._stack.enter_context(array.chunk(self._chunk).replacing(array.durable))
        self._room, self._checksum, text = array.chunk_rows, 0, array.dtype == TEXT
        if array.compress:
            size = -1 if text else array.chunk_rows * self._width * array.dtype.itemsize
            self._encoder = zstandard.ZstdCompressor(_ZSTD_LEVEL).compressobj(size)
        if text:
            self._encode(array.chunk_rows.to_bytes(4, "little"))

    def _close(self) -> None:
        if self._encoder:
            self._store(self._encoder.flush())
        self._file.write(self._checksum.to_bytes(CHECKSUM_BYTES, "little"))
        self._stack.close()
        self._chunk += 1

    def _bytes(self, values: Array) -> Any:
        if self._array.dtype == TEXT:
            from numcodecs import VLenUTF8

            encoded = VLenUTF8().encode(values.astype(object).ravel())
            return memoryview(encoded)[4:]  # without the count of values
        with np.errstate(over="ignore"):
            stored = np.ascontiguousarray(values, self._array.dtype.newbyteorder("<"))
        if stored.itemsize < values.itemsize and not np.array_equal(stored, values, equal_nan=True):
            raise DataError(
                "The store holds float32, which would round these rows. Convert them to float32 "
                "first, or write a new store."
            )
        return stored.reshape(-1).view(np.uint8).data

    def _encode(self, content: Any) -> None:
        self._store(self._encoder.compress(content) if self._encoder else content)

    def _store(self, content: Any) -> None:
        self._checksum = crc32c(content, self._checksum)
        self._file.write(content)


@dataclass(frozen=True)
class Destination:
    """A group that a dataset's rows are written to."""

    location: Location
    schema: Schema
    chunk_rows: int
    compress: bool
    durable: bool
    kept: Mapping[str, "Kept"]
    date_formats: Mapping[str, str] = field(default_factory=dict)  # of the new rows' kept text

    def write_rows(self, first_row: int, tiles: Iterable[Tile]) -> tuple[int, int]:
        """Write `tiles` from `first_row` on. Return where the rows and the sparse entries end."""
        arrays, n_rows, n_entries = self.arrays(), first_row, self.entries_before(first_row)
        starts = self.lengths(first_row, n_entries)
        if not first_row:
            starts["X/indptr"] = 0
        with ExitStack() as stack:
            out = {
                name: stack.enter_context(array.writing(starts[name]))
                for name, array in arrays.items()
            }
            if self.schema.n_sparse and not first_row:
                out["X/indptr"].write(np.zeros(1, np.int64))
            for tile in map(Tile.compact, filter(len, tiles)):
                for name, values in self._values(tile, n_entries).items():
                    if name in out:
                        out[name].write(values)
                n_rows += len(tile)
                n_entries += 0 if tile.csr is None else len(tile.csr.values)
        return n_rows, n_entries

    def entries_before(self, row: int) -> int:
        """Return the number of sparse entries that are stored before `row`."""
        if not (self.schema.n_sparse and row):
            return 0
        return next(self.arrays()["X/indptr"].stored(range(row, row + 1))).item()

    def lengths(self, n_rows: int, n_entries: int) -> dict[str, int]:
        """Return each array's length in a group of so many rows and sparse entries."""
        lengths = {"sample": n_rows, "bound": n_rows + 1, "entry": n_entries}
        return {name: lengths[array.rows] for name, array in self.arrays().items()}

    def write_metadata(self, n_rows: int, n_entries: int) -> None:
        lengths = self.lengths(n_rows, n_entries)
        for name, array in self.arrays().items():
            array.write_metadata(lengths[name])
        if self.schema.n_sparse:
            kind = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
            shape = [n_rows, self.schema.n_features]
            write_group(self.location / "X", {**kind, "shape": shape}, self.durable)
        if self.schema.kept:
            write_group(self.location / "kept", {}, self.durable)

    def arrays(self) -> dict[str, ArrayWriter]:
        schema, arrays = self.schema, {}

        def add(name: str, dtype: Any, rows: str = "sample", **columns: int) -> None:
            size = _ENTRIES_PER_CHUNK if rows == "entry" else self.chunk_rows
            options = np.dtype(dtype), size, self.compress, self.durable, columns, rows
            arrays[name] = ArrayWriter(self.location / name, *options)

        if schema.n_sparse:
            add("X/indptr", np.int64, "bound")
            add("X/indices", np.int32, "entry")
            add("X/data", schema.dtype, "entry")
        else:
            add("X", schema.dtype, feature=schema.n_features)
        if schema.n_targets:
            add("y", np.float64, **({} if schema.flat_target else {"target": schema.n_targets}))  # type: ignore[arg-type]
        if schema.weighted:
            add("sample_weight", np.float64)
        for j, kept in enumerate(self.kept.values()):
            add(f"kept/{j}", TEXT)
            if kept.ticks:
                add(f"kept/{j}{TICKS}", np.int64)
        return arrays

    def _values(self, tile: Tile, n_entries: int) -> dict[str, Any]:
        values = {"X": tile.X, "y": tile.y, "sample_weight": tile.weight}
        if tile.csr is not None:
            values["X/indptr"] = tile.csr.starts[1:] + np.int64(n_entries)
            values["X/indices"], values["X/data"] = tile.csr.columns, tile.csr.values
        for j, (name, kept) in enumerate(self.kept.items()):
            stored = kept.stored(tile, name, self.date_formats.get(name))
            values[f"kept/{j}"], values[f"kept/{j}{TICKS}"] = stored
        return values
