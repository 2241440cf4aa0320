"""Write rows as zarr version 3 arrays in the plain form that `zarr_plain` streams."""

import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import zstandard
from crc32c import crc32c
from numpy.typing import NDArray

from dgd.core.errors import DataError
from dgd.core.grid import cut
from dgd.core.schema import Schema
from dgd.core.tile import Tile, tile_rows
from dgd.formats.location import Location
from dgd.formats.zarr_plain import CHECKSUM_BYTES

ARRAY_NAMES = "X", "y", "sample_weight"
_ZSTD_LEVEL = 1


@dataclass(frozen=True)
class Destination:
    """A group that rows are written to."""

    location: Location
    schema: Schema
    chunk_rows: int
    compress: bool
    durable: bool  # worth waiting for the disk, because old data is at stake

    def write_metadata(self, n_rows: int) -> None:
        codecs: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if self.compress:
            codecs += [{"name": "zstd", "configuration": {"level": _ZSTD_LEVEL, "checksum": False}}]
        for name, (dtype, columns) in self._arrays().items():
            metadata = {
                "zarr_format": 3,
                "node_type": "array",
                "shape": [n_rows, *columns.values()],
                "data_type": dtype.name,
                "chunk_grid": {
                    "name": "regular",
                    "configuration": {"chunk_shape": [self.chunk_rows, *columns.values()]},
                },
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "fill_value": "NaN",  # so that other readers notice a lost chunk too
                "codecs": [*codecs, {"name": "crc32c"}],
                "dimension_names": ["sample", *columns],
                "attributes": {"dgd_id": secrets.token_hex(8)},
            }
            content = json.dumps(metadata, indent=1).encode()
            (self.location / name / "zarr.json").write_bytes(content, self.durable)

    def write_chunks(self, first_chunk: int, tiles: Iterable[Tile]) -> int:
        """Write `tiles` from the start of a chunk on. Returns the number of rows."""
        pieces = _Pieces(tiles)
        chunk = first_chunk
        while pieces.remain():
            with ExitStack() as stack:
                files = {
                    name: self._open_chunk(stack, name, chunk, dtype, columns)
                    for name, (dtype, columns) in self._arrays().items()
                }
                filled = 0
                for tile in pieces.take(self.chunk_rows):
                    for name, values in zip(
                        ARRAY_NAMES, (tile.X, tile.y, tile.weight), strict=True
                    ):
                        if name in files and values is not None:
                            files[name].write(tile.counted(values))
                    filled += len(tile)
                for file in files.values():
                    file.finish(self.chunk_rows - filled)
            chunk += 1
        return pieces.n_rows

    def _arrays(self) -> dict[str, tuple[np.dtype[Any], dict[str, int]]]:
        """Each array's type, and the name and size of its second dimension if it has one."""
        schema, double = self.schema, np.dtype(np.float64)
        arrays = {"X": (schema.dtype, {"feature": schema.n_features})}
        if schema.n_targets:
            arrays["y"] = double, {} if schema.flat_target else {"target": schema.n_targets}
        if schema.weighted:
            arrays["sample_weight"] = double, {}
        return arrays

    def _open_chunk(
        self, stack: ExitStack, name: str, chunk: int, dtype: np.dtype[Any], columns: dict[str, int]
    ) -> "_ChunkFile":
        key = f"c.{chunk}.0" if columns else f"c.{chunk}"
        file = stack.enter_context((self.location / name / key).replacing(self.durable))
        width = next(iter(columns.values()), 1)
        return _ChunkFile(file, dtype, width, self.chunk_rows, self.compress)


class _Pieces:
    """Tiles, handed out in runs of a given number of rows."""

    def __init__(self, tiles: Iterable[Tile]) -> None:
        self._tiles = filter(len, tiles)
        self._next: Tile | None = None
        self.n_rows = 0

    def remain(self) -> bool:
        self._next = self._next or next(self._tiles, None)
        return self._next is not None

    def take(self, count: int) -> Iterator[Tile]:
        while count and self.remain():
            assert self._next is not None
            piece, self._next = (
                self._next.select(slice(count)),
                self._next.select(slice(count, None)),
            )
            count -= len(piece)
            self.n_rows += len(piece)
            yield piece


class _ChunkFile:
    """Rows in; bytes out, compressed if asked, with a crc32c checksum after them."""

    def __init__(
        self, file: BinaryIO, dtype: np.dtype[Any], width: int, n_rows: int, compress: bool
    ) -> None:
        self._file, self._dtype, self._width = file, dtype.newbyteorder("<"), width
        self._checksum = 0
        self._encoder = None
        if compress:
            size = n_rows * width * dtype.itemsize
            self._encoder = zstandard.ZstdCompressor(_ZSTD_LEVEL).compressobj(size)

    def write(self, values: NDArray[Any]) -> None:
        with np.errstate(over="ignore"):
            stored = np.ascontiguousarray(values, self._dtype)
        if stored.itemsize < values.itemsize and not np.array_equal(stored, values, equal_nan=True):
            raise DataError(
                "The store holds float32, which would round these rows. Convert them to float32 "
                "first, or write a new store."
            )
        content = stored.reshape(-1).view(np.uint8).data
        self._store(self._encoder.compress(content) if self._encoder else content)

    def finish(self, missing_rows: int) -> None:
        for rows in cut(range(missing_rows), tile_rows(self._width * 8)):
            self.write(np.full((len(rows), self._width), np.nan, self._dtype))
        if self._encoder:
            self._store(self._encoder.flush())
        self._file.write(self._checksum.to_bytes(CHECKSUM_BYTES, "little"))

    def _store(self, content: bytes | memoryview) -> None:
        self._checksum = crc32c(content, self._checksum)
        self._file.write(content)
