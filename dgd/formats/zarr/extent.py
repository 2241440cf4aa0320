"""The rows that a store had at one moment, to be read again after more were appended."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import zarr

from dgd.errors import DataError
from dgd.formats.side_by_side import FixedRows
from dgd.formats.zarr.array import FixedArray, open_array, zarr_columns
from dgd.formats.zarr.general import grids_of
from dgd.formats.zarr.manifest import Manifest
from dgd.rows import Reading
from dgd.rows.grid import cut
from dgd.rows.tile import tile_rows
from dgd.storage.location import Location

_MOST_BYTES_READ = 2**28  # of each array, for a digest
_CHUNK_KEY = re.compile(r"/(?:c[./])?(\d+)(?:[./]\d+)*")


@dataclass(frozen=True)
class Extent:
    """How far a store reached. It notes each fact when it first sees it, and then holds it fixed.

    Attributes:
        lengths: The size of each array's first dimension, by its name.
        manifest: What an append changes in the manifest of one of dgd's own stores.
    """

    lengths: dict[str, int] = field(default_factory=dict)
    manifest: dict[str, Any] = field(default_factory=dict)

    def length(self, name: str, present: int) -> int:
        """Return the length that an array had, which is now `present` long."""
        length = self.lengths.setdefault(name, present)
        if present < length:
            raise DataError(
                f"The data has changed since the job was submitted: {name!r} had the length "
                f"{length:,}, and now has {present:,}. Restore the data, or submit a new job."
            )
        return length

    def array(self, name: str, array: Any, committed: int | None = None) -> Any:
        """Return `array` at the length that it had. Only `committed` rows count, if given."""
        if not array.ndim:
            return array
        present = array.shape[0] if committed is None else min(committed, array.shape[0])
        return _Head.of(array, self.length(name, present))

    def earlier(self, manifest: Manifest) -> Manifest:
        """Return `manifest` as it was. An append adds its levels after the others."""
        labels, columns = manifest.target_levels, manifest.columns or {}
        if not self.manifest:
            self.manifest.update(
                n_levels={j: len(levels) for j, levels in manifest.levels.items()},
                n_target_levels=None if labels is None else len(labels),
                every_level_occurs=manifest.every_level_occurs,
                label_type=manifest.label_type,
                types=columns.get("types"),
            )
        then = self.manifest
        return replace(
            manifest,
            levels={j: own[: then["n_levels"].get(j)] for j, own in manifest.levels.items()},
            target_levels=labels and labels[: then["n_target_levels"]],
            every_level_occurs=then["every_level_occurs"],
            label_type=then["label_type"],
            columns={**columns, "types": then["types"]},
            rows_before_append=None,
        )


class _Head(FixedArray):
    @classmethod
    def of(cls, array: Any, length: int) -> Any:
        metadata = array.metadata
        if length != array.shape[0]:
            metadata = metadata.update_shape((length, *array.shape[1:]))
        return cls(zarr.AsyncArray(metadata, array.store_path))

    def stamp(self, location: Location) -> FixedRows:
        return _FirstRows(location, self.shape[0])


@dataclass(frozen=True)
class _FirstRows(FixedRows):
    location: Location
    length: int

    def digest(self) -> str:
        """Digest the last chunks by their values, since an append rewrites those files."""
        array = _Head.of(open_array(self.location), self.length)
        bands, metadata = grids_of(array, files=True)[0], array.metadata.to_dict()
        last = bands[len(bands) - 1] if self.length else range(0)
        if len(last) * math.prod(array.shape[1:]) * array.dtype.itemsize > _MOST_BYTES_READ:
            last = range(0)  # so it counts by its files, as the others do
        earlier = _EarlierChunks(self.location.fs, self.location.path, len(bands) - bool(last))
        # dgd gives an array a new id whenever it writes to it.
        metadata["attributes"] = {k: v for k, v in array.attrs.items() if k != "dgd_id"}
        facts = json.dumps([metadata, earlier.digest()], sort_keys=True, default=str)
        digest = hashlib.sha256(facts.encode())
        for piece in _bytes_of(array, last):
            digest.update(piece)
        return digest.hexdigest()


@dataclass(frozen=True)
class _EarlierChunks(Location):
    """An array's folder, with only the files of its first rows of chunks."""

    n_bands: int

    def _files(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, info in super()._files():
            key = _CHUNK_KEY.fullmatch(name.removeprefix(self.path))
            if key and int(key[1]) < self.n_bands:
                yield name, info


def _bytes_of(array: Any, band: range) -> Iterator[bytes]:
    """Yield the values in a range of an array's first dimension, a tile at a time."""
    if not band:
        return
    frame = array.shape[: max(array.ndim - 1, 1)]
    columns = zarr_columns(array, True, frame, tuple(range(len(frame))), any_type=True)
    cells = math.prod(frame[1:])
    with columns.reader(Reading()) as read:
        for rows in cut(
            range(band.start * cells, band.stop * cells), tile_rows(8 * columns.shape[1])
        ):
            values = np.ma.getdata(read(rows))
            yield (
                "".join(map(ascii, values.flat)).encode()
                if values.dtype.kind in "OT"
                else values.tobytes()
            )
