"""Any zarr array, decoded by zarr itself: every codec, order, shard and number of dimensions."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from zarr.abc.store import RangeByteRequest
from zarr.core.sync import sync

from dgd.errors import DataError, format_bytes
from dgd.formats.columns import Columns, ReadRows, Storage
from dgd.formats.zarr.plain import MAX_CHUNK_BYTES, ChunkPolicy
from dgd.rows import Array, Grid, Reading

_BAND_BYTES = 2**22  # a call to zarr costs 0.4 ms, so it reads at least this much...
_BAND_CHUNKS = 256  # ...unless that is so many chunks that their bookkeeping outweighs them
_COPIES = 4  # of a band, at the peak of decoding


@dataclass(frozen=True)
class DecodedChunks(Columns):
    """An array whose rows are the cells of a `frame`, in row-major order.

    `axes` has the array's axis for each of the frame's, or None where the array repeats along
    it. An axis left over holds the columns. For an ordinary X, frame is (n,) and axes is (0,).
    """

    array: Any
    frame: tuple[int, ...]
    axes: tuple[int | None, ...]
    policy: ChunkPolicy
    in_process: bool

    def __post_init__(self) -> None:
        size = self._slabs().longest * self._slab_bytes
        if size > MAX_CHUNK_BYTES:
            raise DataError(
                f"Reading a row of {self.policy.array} means decoding {format_bytes(size)} at "
                f"once; the limit is {format_bytes(MAX_CHUNK_BYTES)}. Rewrite it in smaller chunks."
            )

    def storage(self) -> Storage:
        slabs, cells = self._slabs(), max(math.prod(self.frame[1:]), 1)
        if isinstance(slabs.starts, range):
            chunks = Grid.even(self.shape[0], slabs.starts.step * cells)
        else:
            chunks = Grid.of_sizes(len(slab) * cells for slab in slabs)
        working = _COPIES * self._bands().longest * self._slab_bytes
        return Storage(chunks, False, working, self.in_process, costly=True)

    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]:
        bands, cells = self._bands(), math.prod(self.frame[1:])
        held: dict[int, Array] = {}

        def read(span: range) -> Array:
            result = np.empty((len(span), self.shape[1]), self.dtype)
            for index in bands.overlapping(range(span.start // cells, -(-span.stop // cells))):
                if index not in held:
                    held.clear()
                    held[index] = self._decode(bands[index])
                first = bands[index].start * cells
                start, stop = max(span.start, first), min(span.stop, first + len(held[index]))
                rows = held[index][start - first : stop - first]
                result[start - span.start : stop - span.start] = rows
            return result

        return nullcontext(read)

    @property
    def _slab_bytes(self) -> int:
        """The size of one step along the frame's first axis."""
        return max(math.prod(self.frame[1:]) * self.shape[1] * self.dtype.itemsize, 1)

    def _slabs(self) -> Grid:
        lead = self.axes[0]
        return Grid.even(self.frame[0], 1) if lead is None else grids_of(self.array, False)[lead]

    def _bands(self) -> Grid:
        slabs = self._slabs()
        return slabs.coarsen(min(_BAND_BYTES // self._slab_bytes, _BAND_CHUNKS * slabs.longest))

    def _decode(self, band: range) -> Array:
        """Read the rows of `band`, a range along the frame's first axis."""
        region = [range(size) for size in self.array.shape]
        if self.axes[0] is not None:
            region[self.axes[0]] = band
        self._require_present(region)
        try:
            values = np.asarray(self.array[_slices(region)])
        except Exception:  # each codec has its own errors, and none names the chunk
            self._blame_a_chunk(region)
            raise
        order = [axis for axis in self.axes if axis is not None]
        order += [axis for axis in range(self.array.ndim) if axis not in order]
        repeated = tuple(at for at, axis in enumerate(self.axes) if axis is None)
        values = np.expand_dims(values.transpose(order), repeated)
        values = values.reshape(*values.shape[: len(self.frame)], self.shape[1])
        shape = (len(band), *self.frame[1:], self.shape[1])
        return np.broadcast_to(values, shape).reshape(-1, self.shape[1])

    def _stored(self, region: list[range]) -> Iterator[tuple[str, list[range]]]:
        """Yield the key of each file under `region`, and the part of the region that it holds."""
        grids = grids_of(self.array, True)
        for at in product(*(grid.overlapping(r) for grid, r in zip(grids, region, strict=True))):
            pairs = zip(map(Grid.__getitem__, grids, at), region, strict=True)
            shared = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
            yield self.array.metadata.encode_chunk_key(at), shared

    def _require_present(self, region: list[range]) -> None:
        """Raise for an absent or empty chunk, which zarr would read as the fill value."""
        keys = [key for key, _ in self._stored(region)]
        for key, size in zip(keys, sync(_sizes(self.array.store_path, keys)), strict=True):
            if isinstance(size, FileNotFoundError):
                if not self.policy.fill_missing:
                    raise self.policy.missing(key)
            elif isinstance(size, BaseException):
                raise size
            elif size == 0:
                raise self.policy.damaged(key, "is empty")
            elif self._ends_in_blosc and sync(_blosc_size(self.array.store_path / key)) > size:
                raise self.policy.damaged(key, "is cut short")

    @cached_property
    def _ends_in_blosc(self) -> bool:
        """Whether blosc is the last codec. Older numcodecs read past the end of its cut chunks."""
        metadata = self.array.metadata.to_dict()
        last = metadata.get("compressor") or metadata.get("codecs", [{}])[-1]
        return str(last.get("id") or last.get("name")).endswith("blosc")

    def _blame_a_chunk(self, region: list[range]) -> None:
        for key, part in self._stored(region):
            try:
                self.array[_slices(part)]
            except Exception as error:
                if getattr(error, "errno", None) or isinstance(error, MemoryError):
                    raise  # the storage or the machine failed, not the chunk
                raise self.policy.damaged(key, f"cannot be decoded ({error})") from error


async def _sizes(store_path: Any, keys: list[str]) -> list[Any]:
    sizes = (store_path.store.getsize((store_path / key).path) for key in keys)
    return await asyncio.gather(*sizes, return_exceptions=True)


async def _blosc_size(chunk: Any) -> int:
    field = await chunk.get(byte_range=RangeByteRequest(12, 16))
    return int.from_bytes(field.to_bytes(), "little") if len(field) == 4 else MAX_CHUNK_BYTES


def grids_of(array: Any, files: bool) -> list[Grid]:
    """Divide each axis by files (shards, if there are any) or by chunks."""
    try:
        sizes = (files and array.shards) or array.chunks
    except NotImplementedError:  # a rectilinear grid
        sizes = array.write_chunk_sizes if files else array.read_chunk_sizes
        return list(map(Grid.of_sizes, sizes))
    return list(map(Grid.even, array.shape, sizes))


def _slices(region: list[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in region)
