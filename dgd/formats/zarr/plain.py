"""The fast path for zarr: row-major chunks that are raw or zstd, with or without a checksum.

Such a chunk is a stream of rows, so it is read one tile at a time, straight into the tile.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
import zstandard
from crc32c import crc32c
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.formats.columns import Columns, ReadRows, Storage
from dgd.formats.zarr.chunks import ChunkPolicy
from dgd.read_ahead import ReadAhead
from dgd.rows.grid import Grid
from dgd.rows.source import Reading
from dgd.storage.location import Location

CHECKSUM_BYTES = 4
_PIECE = 2**20
_SMALL_CHUNK = 2**18  # below it, opening files is most of the cost
_WHOLE_LOCAL, _WHOLE_REMOTE = 2**23, 2**25  # the largest chunks that are fetched in one go
_ZSTD_WINDOW = 2**22
_MOST_AHEAD = 16

OpenChunk = Callable[[str], tuple[BinaryIO, int]]


@dataclass(frozen=True)
class PlainChunks(Columns):
    location: Location
    chunk_shape: tuple[int, int]
    key_format: str  # takes the chunk's row and column index
    compressed: bool
    checksummed: bool
    policy: ChunkPolicy
    one_of_many: bool  # a 1-D array may be read beside thousands of others

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_shape[0] * self.chunk_shape[1] * self.dtype.itemsize

    @property
    def across(self) -> int:
        return -(-self.shape[1] // self.chunk_shape[1])

    @property
    def fetched_whole(self) -> bool:
        if not self.location.is_local:
            return self.chunk_bytes <= _WHOLE_REMOTE
        # Many narrow arrays or chunks side by side would use up the open files.
        narrow = self.across > 1 or (self.shape[1] == 1 and self.one_of_many)
        return narrow and self.chunk_bytes <= _WHOLE_LOCAL

    def storage(self) -> Storage:
        remote = not self.location.is_local
        held = min(self.chunk_bytes, _WHOLE_REMOTE) if remote or self.fetched_whole else 0
        window = min(self.chunk_bytes, _ZSTD_WINDOW) + _PIECE // 2 if self.compressed else 0
        return Storage(
            Grid.even(self.shape[0], self.chunk_shape[0]),
            seekable=not (self.compressed or self.checksummed or remote),
            working_bytes=self.across * (held + window) + self._fetched_ahead * held,
            in_process=self.location.in_process,
            costly=self.compressed or remote or self.across > 1 or self.chunk_bytes < _SMALL_CHUNK,
        )

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[ReadRows]:
        remote = not self.location.is_local
        ahead = ReadAhead(self.open_chunk, self._keys(reading.spans), self._fetched_ahead)
        cursor = _Cursor(self, ahead.get, reading.verify or self.compressed or remote)
        try:
            yield cursor.read
            cursor.finish()
        except DataError:
            cursor.finish()  # a bad checksum explains a NaN better than the NaN does
            raise
        finally:
            cursor.close()
            ahead.close(wait=False)

    @property
    def _fetched_ahead(self) -> int:
        """How many chunks are on their way over the network while others are worked on."""
        if self.location.is_local or not self.fetched_whole:
            return 0
        return max(self.across, min(_MOST_AHEAD, _WHOLE_REMOTE // max(self.chunk_bytes, 1)))

    def _keys(self, spans: Iterable[range]) -> Iterator[str]:
        grid = Grid.even(self.shape[0], self.chunk_shape[0])
        for band, _ in groupby(band for span in spans for band in grid.overlapping(span)):
            yield from (self.key_format.format(band, column) for column in range(self.across))

    def open_chunk(self, key: str) -> tuple[BinaryIO, int]:
        """The stored bytes, and how many they are."""
        fs, path = self.location.fs, f"{self.location.path}/{key}"
        if self.location.is_local:
            file = io.FileIO(path)
            if not self.fetched_whole:
                return file, os.fstat(file.fileno()).st_size  # type: ignore[return-value]
            with file:
                content = file.readall()
        elif self.fetched_whole:
            content = fs.cat_file(path)
        else:
            stream = fs.open(path, "rb", block_size=_WHOLE_REMOTE // 2)
            return stream, stream.size
        return io.BytesIO(content), len(content)


class _Cursor:
    """Reads rows, keeping its place in the chunks that hold the last row read."""

    def __init__(self, array: PlainChunks, open_chunk: OpenChunk, verify: bool) -> None:
        self._array, self._open_chunk, self._verify = array, open_chunk, verify
        self._decoders = [
            zstandard.ZstdDecompressor() if array.compressed else None for _ in range(array.across)
        ]
        self._chunks: list[_Chunk] = []
        self._band, self._row = -1, 0

    def read(self, span: range) -> NDArray[Any]:
        array = self._array
        height, width = array.chunk_shape
        result = np.empty((len(span), array.shape[1]), array.dtype)
        row = span.start
        while row < span.stop:
            band, offset = divmod(row, height)
            self._move(band, offset)
            rows = result[row - span.start :][: height - offset]
            if width == array.shape[1]:
                self._chunks[0].fill(rows)
            else:
                piece = np.empty((len(rows), width), array.dtype)
                for first, chunk in zip(range(0, rows.shape[1], width), self._chunks, strict=True):
                    chunk.fill(piece)
                    rows[:, first : first + width] = piece[:, : rows.shape[1] - first]
            row += len(rows)
            self._row += len(rows)
            if self._row == height:
                self.finish()
        return result

    def finish(self) -> None:
        try:
            for chunk in self._chunks:
                chunk.finish()
        finally:
            self.close()

    def close(self) -> None:
        for chunk in self._chunks:
            chunk.close()
        self._chunks, self._band = [], -1

    def _move(self, band: int, row: int) -> None:
        array = self._array
        if band != self._band or row < self._row:
            self.finish()
            for column, decoder in enumerate(self._decoders):
                key = array.key_format.format(band, column)
                self._chunks.append(_Chunk(array, self._open_chunk, key, decoder, self._verify))
            self._band, self._row = band, 0
        if row > self._row:
            for chunk in self._chunks:
                chunk.skip((row - self._row) * array.chunk_shape[1] * array.dtype.itemsize)
            self._row = row


class _Chunk:
    """One chunk's decoded bytes, front to back."""

    def __init__(
        self, array: PlainChunks, open_chunk: OpenChunk, key: str, decoder: Any, verify: bool
    ) -> None:
        self._array, self._key, self._left = array, key, array.chunk_bytes
        self._stored: _Stored | None = None
        try:
            file, size = open_chunk(key)
        except FileNotFoundError:
            if array.policy.fill_missing:
                return
            raise array.policy.missing(key) from None
        trailer = CHECKSUM_BYTES * array.checksummed
        self._stored = _Stored(file, size - trailer, verify and array.checksummed)
        if not array.compressed and size != self._left + trailer:
            raise self._damaged(f"has {size:,} bytes, not {self._left + trailer:,}")
        self._stream = decoder.stream_reader(self._stored, _PIECE // 4) if decoder else self._stored

    def fill(self, rows: NDArray[Any]) -> None:
        if self._stored is None:
            rows[...] = self._array.policy.fill_value
            return
        buffer = rows.reshape(-1).view(np.uint8).data
        self._left -= len(buffer)
        while len(buffer):
            if not (count := self._decode(buffer)):
                raise self._damaged("is cut short")
            buffer = buffer[count:]

    def skip(self, size: int) -> None:
        if self._stored is None or not size:
            return
        if not (self._array.compressed or self._stored.checking):
            self._stored.file.seek(size, os.SEEK_CUR)
            self._left -= size
            return
        scratch = np.empty(min(size, _PIECE), np.uint8)
        for done in range(0, size, _PIECE):
            self.fill(scratch[: size - done])

    def finish(self) -> None:
        """Read what is left, because only a whole chunk can be checked."""
        if self._stored is None or not (self._array.compressed or self._stored.checking):
            return
        self.skip(self._left)
        if self._array.compressed and self._decode(memoryview(bytearray(1))):
            raise self._damaged("holds more than its shape allows")
        if not self._stored.intact():
            raise self._damaged("is damaged: its checksum does not match")

    def close(self) -> None:
        if self._stored is not None:
            self._stored.file.close()
        self._stored = None

    def _decode(self, buffer: memoryview) -> int:
        try:
            return self._stream.readinto(buffer)
        except zstandard.ZstdError as error:
            raise self._damaged(f"is damaged: {error}") from None

    def _damaged(self, fault: str) -> DataError:
        self.close()
        return self._array.policy.damaged(self._key, fault)


class _Stored:
    """A chunk's bytes up to its checksum, which is computed as they go by."""

    def __init__(self, file: BinaryIO, size: int, checking: bool) -> None:
        self.file, self.checking = file, checking
        self._left, self._checksum = max(size, 0), 0

    def read(self, size: int) -> bytes:
        content = self.file.read(min(size, self._left))
        self._passed(content)
        return content

    def readinto(self, buffer: memoryview) -> int:
        count = self.file.readinto(buffer)  # type: ignore[attr-defined]
        self._passed(buffer[:count])
        return count

    def intact(self) -> bool:
        if not self.checking:
            return True
        self.read(self._left)
        return self.file.read(CHECKSUM_BYTES) == self._checksum.to_bytes(CHECKSUM_BYTES, "little")

    def _passed(self, content: bytes | memoryview) -> None:
        self._left -= len(content)
        if self.checking:
            self._checksum = crc32c(content, self._checksum)
