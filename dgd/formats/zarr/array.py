"""Choose the reader for one zarr array, and decode its packing, times and labels."""

import base64
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ZipStore

from dgd.errors import DataError
from dgd.formats.columns import Columns, Converted
from dgd.formats.side_by_side import Stamps, require_numbers
from dgd.formats.zarr.general import DecodedChunks
from dgd.formats.zarr.plain import ChunkPolicy, PlainChunks
from dgd.rows import Array, Levels, Reading
from dgd.rows.grid import cut
from dgd.rows.schema import label_of
from dgd.storage.location import Location

_MOST_CHUNKS_ACROSS = 256
_CALENDARS = "standard", "gregorian", "proleptic_gregorian"
_MICROSECONDS = {"days": 864e8, "hours": 36e8, "minutes": 6e7, "seconds": 1e6}
_MICROSECONDS |= {"milliseconds": 1e3, "microseconds": 1.0, "nanoseconds": 1e-3}
_CODE = np.dtype(np.float32)


@contextmanager
def reading_metadata(place: object) -> Iterator[None]:
    """Turn a fault in zarr metadata into a `DataError` that names `place`."""
    try:
        with zarr.config.set({"array.rectilinear_chunks": True}):
            yield
    except DataError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataError(f"The zarr metadata of {place} cannot be read: {error}") from error


def open_store(location: Location) -> Any:
    if location.is_local:
        return LocalStore(location.path, read_only=True)
    return FsspecStore.from_mapper(location.fs.get_mapper(location.path), read_only=True)


def locate(array: Any) -> Location | None:
    """Return where the array's files are, or None if fsspec cannot reach them."""
    store = array.store
    if type(store) is LocalStore:
        return Location.of(store.root) / array.path
    if type(store) is FsspecStore:
        fs = getattr(store.fs, "sync_fs", None) or type(store.fs)(
            *store.fs.storage_args, **{**store.fs.storage_options, "asynchronous": False}
        )
        return Location(fs, store.path.rstrip("/")) / array.path
    return None


def reopened(array: Any) -> Any:
    """Open the array again, as it is stored now and at an absolute path."""
    location = locate(array)
    return array if location is None else open_array(location)


def open_array(location: Location) -> Any:
    with reading_metadata(location):
        return zarr.open_array(open_store(location), mode="r")


def stamps_of(array: Any) -> Stamps:
    """Return the array's metadata file with its stamp, by which a rewrite is noticed."""
    if (location := locate(array)) is None:
        return ()
    metadata = location / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")
    return ((metadata, metadata.stamp()),)


def dimensions_of(array: Any) -> tuple[str, ...] | None:
    """Return the names of the array's dimensions, if all have one."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) else None


def require_no_pickle(array: Any) -> None:
    """Raise if reading the array would unpickle it."""
    metadata = array.metadata.to_dict()
    if "pickle" in str([metadata.get(key) for key in ("codecs", "filters", "compressor")]).lower():
        raise DataError(
            f"The zarr array {array.name} is stored with pickle, which runs code when it is "
            "read. Write it again with another codec."
        )


def zarr_columns(
    array: Any,
    fill_missing: bool,
    frame: tuple[int, ...] | None = None,
    axes: tuple[int | None, ...] = (0,),
    any_type: bool = False,
    one_of_many: bool = True,
) -> Columns:
    """Return the fastest reader for an array. `frame` and `axes` are as in `DecodedChunks`."""
    location = locate(array)
    name = str(location or f"the zarr array {array.name}")
    require_no_pickle(array)
    if not any_type:
        require_numbers(name, array.dtype)
    fill_value = 0 if array.fill_value is None else array.fill_value
    policy = ChunkPolicy(name, fill_missing, fill_value, "dgd_id" in array.attrs)
    numbers = array.dtype.kind in "biuf"
    columns: Columns | None = None
    if location and axes == (0,) and numbers:
        columns = _plain(array, location, policy, one_of_many)
    if columns is None:
        private = isinstance(array.store, MemoryStore | ZipStore)
        in_process = location.in_process if location else private
        frame = frame or array.shape[:1]
        width = math.prod(size for axis, size in enumerate(array.shape) if axis not in axes)
        shape = math.prod(frame), width
        columns = DecodedChunks(shape, array.dtype, array, frame, axes, policy, in_process)
    return _unpacked(columns, array) if numbers else columns


def _plain(
    array: Any, location: Location, policy: ChunkPolicy, one_of_many: bool
) -> PlainChunks | None:
    """Return the streaming reader, or None if the array's layout or codecs do not allow it."""
    metadata = array.metadata.to_dict()
    if metadata["zarr_format"] == 3:
        if metadata["chunk_grid"]["name"] != "regular" or metadata.get("storage_transformers"):
            return None
        serializer, *others = metadata["codecs"]
        if serializer["name"] != "bytes":
            return None
        big = serializer.get("configuration", {}).get("endian") == "big"
        dtype = array.dtype.newbyteorder(">" if big else "<")
        codecs = [codec["name"] for codec in others]
    else:
        if metadata["filters"] or (metadata["order"] != "C" and array.ndim > 1):
            return None
        dtype = array.dtype
        codecs = [metadata["compressor"]["id"]] if metadata["compressor"] else []
    # numcodecs' crc32c, used in version 2, may put its checksum first.
    checksummed = metadata["zarr_format"] == 3 and codecs[-1:] == ["crc32c"]
    compression = codecs[:-1] if checksummed else codecs
    shape, chunk_shape = ((size[0], math.prod(size[1:])) for size in (array.shape, array.chunks))
    if compression not in ([], ["zstd"]) or shape[1] > _MOST_CHUNKS_ACROSS * chunk_shape[1]:
        return None
    key = array.metadata.encode_chunk_key((7, 8)[: array.ndim])
    key_format = key.replace("7", "{0}").replace("8", "{1}")
    chunks = chunk_shape, key_format, bool(compression), checksummed
    return PlainChunks(shape, dtype, location, *chunks, policy, one_of_many)


def _unpacked(columns: Columns, array: Any) -> Columns:
    """Apply the CF conventions' attributes, which xarray writes and zarr ignores."""
    attrs = array.attrs
    gaps = [attrs.get("_FillValue"), *np.atleast_1d(attrs.get("missing_value", [])).tolist()]
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attrs:
        gaps.append(array.fill_value)
    numbers = [_as_number(gap) for gap in gaps if gap is not None]
    numbers = [number for number in numbers if not np.isnan(number)]
    if array.dtype.kind == "f":
        numbers = [array.dtype.type(number) for number in numbers]
    unsigned = str(attrs.get("_Unsigned")).lower() == "true" and array.dtype.kind == "i"
    scale, offset = attrs.get("scale_factor", 1), attrs.get("add_offset", 0)
    if not numbers and not unsigned and (scale, offset) == (1, 0):
        return columns
    unpack = partial(_unpack, gaps=numbers, unsigned=unsigned, scale=scale, offset=offset)
    return Converted.of(columns, unpack, columns.shape[1], np.dtype(np.float64))


def as_times(columns: Columns, array: Any) -> Columns:
    """Decode the numbers of an array with units such as "days since 2024-01-01" as times."""
    unit, since, origin = str(array.attrs.get("units")).partition(" since ")
    usual = array.attrs.get("calendar", "standard") in _CALENDARS
    if not (since and usual and unit in _MICROSECONDS):
        return columns
    start = np.datetime64(origin.removesuffix("+00:00"), "us")
    return Converted.of(columns, partial(_times, start, _MICROSECONDS[unit]), 1, start.dtype)


def _times(start: np.datetime64, unit: float, stored: Array) -> Array:
    offsets = np.where(stored == np.iinfo(np.int64).min, np.nan, stored * unit).round()
    return start + offsets.astype("m8[us]")


def _as_number(value: Any) -> float:
    if not isinstance(value, str):
        return value
    # In version 3, xarray writes a floating-point fill value as base64.
    return struct.unpack("<d", base64.b64decode(value))[0] if value.endswith("=") else float(value)


def _unpack(
    stored: Array, gaps: list[float], unsigned: bool, scale: float, offset: float
) -> NDArray[np.float64]:
    values = stored.astype(f"u{stored.itemsize}") if unsigned else stored
    values = values.astype(np.float64) * scale + offset
    for gap in gaps:
        values[stored == gap] = np.nan
    return values


def is_text(array: Any) -> bool:
    return array.dtype.kind in "UTOS"


def labels_in(array: Any) -> Levels:
    """Read all of a short array as labels. anndata wraps one that may have gaps in a group."""
    array = array if hasattr(array, "dtype") else array["values"]
    require_no_pickle(array)
    return tuple(map(label_of, array[:].tolist()))


def coded_text(text: Columns) -> tuple[Columns, Levels]:
    """Return an array of text as codes, and its levels, found in one read. Empty text is a gap."""
    found: set[str] = set()
    with text.reader(Reading()) as read:
        for rows in cut(range(text.shape[0]), 2**16):
            found.update(map(label_of, set(read(rows).ravel().tolist())))
    levels = tuple(sorted(found - {""}))
    convert = partial(_look_up, {label: code for code, label in enumerate(levels)})
    return Converted.of(text, convert, 1, _CODE), levels


def _look_up(code_of: dict[str, int], cells: Array) -> NDArray[np.float32]:
    codes = (code_of.get(label_of(cell), np.nan) for cell in cells.ravel().tolist())
    return np.fromiter(codes, _CODE, len(cells))[:, None]


def with_gaps(codes: Array) -> NDArray[np.float32]:
    """Return stored codes as floats, with NaN for the negative ones."""
    return np.where(codes < 0, np.nan, codes).astype(_CODE)
