"""Choose the reader for one zarr array, and read its labels."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from numpy.typing import NDArray
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ZipStore

from dgd.errors import DataError
from dgd.formats.columns import Columns, Converted
from dgd.formats.side_by_side import FixedRows, Stamps, pieces_of, require_numbers
from dgd.formats.zarr.conventions import exact_values, numbers
from dgd.formats.zarr.general import DecodedChunks
from dgd.formats.zarr.plain import ChunkPolicy, PlainChunks
from dgd.formats.zarr.stores import can_be_listed
from dgd.rows import Array, Levels
from dgd.storage.location import Location
from dgd.values.labels import label_of

_MOST_CHUNKS_ACROSS = 256
_CODE = np.dtype(np.float32)


class FixedArray(zarr.Array):  # type: ignore[type-arg]
    """An array that keeps its number of rows, however many are stored."""

    @abstractmethod
    def stamp(self, location: Location) -> FixedRows:
        """Return what tells whether those rows have changed."""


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
    # zarr's own sessions on HTTP and Azure would complain, unclosed, at exit.
    if not can_be_listed(location) or "az" in location.fs.protocol:
        files = AsyncFileSystemWrapper(location.fs, asynchronous=True)
        return FsspecStore(files, read_only=True, path=location.path)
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
    return array if location is None or isinstance(array, FixedArray) else open_array(location)


def open_array(location: Location) -> Any:
    with reading_metadata(location):
        return zarr.open_array(open_store(location), mode="r")


def stamps_of(array: Any) -> Stamps:
    """Return the array's metadata file with its stamp, by which a rewrite is noticed."""
    if (location := locate(array)) is None:
        return ()
    metadata = location / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")
    return (
        (metadata, array.stamp(location) if isinstance(array, FixedArray) else metadata.stamp()),
    )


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
    stored_times: bool = True,
) -> Columns:
    """Return the fastest reader for an array. `frame` and `axes` are as in `DecodedChunks`.

    It yields the array's `exact_values` if `any_type`, and otherwise its `numbers`.
    """
    location = locate(array)
    name = str(location or f"the zarr array {array.name}")
    require_no_pickle(array)
    if not any_type and array.dtype.kind not in "Mm":
        require_numbers(name, array.dtype)
    fill_value = 0 if array.fill_value is None else array.fill_value
    policy = ChunkPolicy(name, fill_missing, fill_value, "dgd_id" in array.attrs)
    columns: Columns | None = None
    if location and axes == (0,) and array.dtype.kind in "biuf":
        columns = _plain(array, location, policy, one_of_many)
    if columns is None:
        private = isinstance(array.store, MemoryStore | ZipStore)
        in_process = location.in_process if location else private
        frame = frame or array.shape[:1]
        width = math.prod(size for axis, size in enumerate(array.shape) if axis not in axes)
        shape = math.prod(frame), width
        columns = DecodedChunks(shape, array.dtype, array, frame, axes, policy, in_process)
    if any_type:
        return exact_values(columns, array, name)
    return numbers(columns, array, name, stored_times)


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


def is_text(array: Any) -> bool:
    return array.dtype.kind in "UTOS"


def labels_in(array: Any) -> Levels:
    """Read all of a short array as labels. anndata wraps one that may have gaps in a group."""
    array = array if hasattr(array, "dtype") else array["values"]
    require_no_pickle(array)
    return tuple(map(label_of, array[:] if array.dtype.kind in "fmM" else array[:].tolist()))


def coded(name: str, values: Columns) -> tuple[Columns, Levels]:
    """Return an array's exact values as codes, and its levels, found in one read."""
    from dgd.formats.tables.uses import Codes

    found = Codes()
    for piece in pieces_of(values):
        _codes(name, found.table, piece)
    codes = Codes(tuple(sorted(found.levels)))
    return Converted.of(values, partial(_codes, name, codes.known), 1, _CODE), codes.levels


def _codes(name: str, table_of: Any, values: Array) -> NDArray[np.float32]:
    from dgd.values.column import Column
    from dgd.values.vocabulary import Vocabulary

    distinct, indices = Column.of(values[:, 0]).distinct()
    return table_of(Vocabulary(name).labels(distinct))[indices][:, None]


def with_gaps(codes: Array) -> NDArray[np.float32]:
    """Return stored codes as floats, with NaN for the negative ones."""
    return np.where(codes < 0, np.nan, codes).astype(_CODE)
