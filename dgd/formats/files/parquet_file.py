"""A Parquet file, read a few megabytes at a time, as its writer's metadata describes it."""

import importlib.util
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.files.file import File
from dgd.formats.tables.table import (
    SAMPLED_ROWS,
    Batch,
    Part,
    Place,
    Request,
    Work,
    place_in,
    typed_field,
)
from dgd.rows.grid import even_size
from dgd.rows.source import Bounds
from dgd.storage.ranges import RangeFile, read_range
from dgd.values.column import Column
from dgd.values.fields import EXACT_FLOATS, Field, Kind

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_PANDAS_TYPES = b"pandas.period", b"pandas.interval"
_MOST_SAMPLES = 100  # that are read to find a vector that is not null
_TAIL_BYTES = 2**12  # hold most footers. Arrow would read 16 times as much.
_MOST_FETCHED_BYTES, _REMOTE_BUFFER, _LOCAL_BUFFER = 2**26, 2**22, 2**18
_OF_THE_SCHEMA = "_schema", "_stored", "_leaves", "_flat", "names"
_EXTENSIONS = {"arrow_extensions_enabled": True} if int(pa.__version__.split(".")[0]) > 20 else {}
_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


class ParquetFile:
    """One Parquet file, whose footer is read once."""

    def __init__(self, file: File, size: int | None, like: Any = None) -> None:
        """`like` is another file of the table, which probably has the same columns."""
        self._file, self._size = file, size if file.has_ranges else None
        parquet = self._read_footer()
        self._footer, self.nbytes = parquet.metadata, parquet.metadata.serialized_size
        if isinstance(like, ParquetFile) and like._has_columns_of(self._footer):  # noqa: SLF001
            vars(self).update({name: vars(like)[name] for name in _OF_THE_SCHEMA})
            return
        schema = parquet.schema_arrow
        if any(
            (each.metadata or {}).get(b"ARROW:extension:name") in _PANDAS_TYPES for each in schema
        ):
            _register_pandas_types()
            schema = self._read_footer().schema_arrow
        self._schema, self._stored = schema, schema.names
        self.names = ["" if _UNNAMED_INDEX.fullmatch(name) else name for name in self._stored]
        self._leaves: dict[str, list[int]] = {name: [] for name in self._stored}
        self._flat: dict[str, int] = {}  # the leaf of each column that is not nested
        for leaf, (name, *inner) in enumerate(parquet.column_paths):
            self._leaves[name].append(leaf)
            self._flat |= {} if inner else {name: leaf}

    def field(self, position: int) -> Field:
        stored, pandas = self._schema.field(position), self._schema.pandas_metadata or {}
        empty = Column.of(pa.nulls(0, stored.type))
        field = typed_field(self.names[position], empty, partial(self._sample, stored.name, empty))
        # Arrow gives back only the categories that are text.
        described = (
            each for each in pandas.get("columns", ()) if each.get("field_name") == stored.name
        )
        category = any(each.get("pandas_type") == "categorical" for each in described)
        return replace(
            field,
            categorical=field.categorical or category,
            is_index=stored.name in pandas.get("index_columns", ()),
            long=field.kind is Kind.INTEGER and self._has_long_integers(position),
        )

    def row_groups(self) -> list[tuple[int, int]]:
        """Return the rows of each row group, and its bytes before compression."""
        groups = map(self._footer.row_group, range(self._footer.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]

    def bounds(self, group: int, position: int) -> Bounds | None:
        """Return what a row group's statistics say of a column, if they can be relied on."""
        if (leaf := self._flat.get(self._stored[position])) is None:
            return None
        found = self._footer.row_group(group).column(leaf).statistics
        if found is None or not found.has_min_max:
            return None
        type = self._schema.field(position).type
        type = type.value_type if pa.types.is_dictionary(type) else type
        complete = found.has_null_count and not found.null_count and not pa.types.is_floating(type)
        with suppress(pa.ArrowException, ValueError, OverflowError, TypeError, KeyError):
            if pa.types.is_timestamp(type):  # Python's would lose the nanoseconds
                unit = _UNITS[json.loads(found.logical_type.to_json())["timeUnit"]]
                ends = pa.array([found.min_raw, found.max_raw], pa.timestamp(unit, type.tz))
            else:
                ends = pa.array([found.min, found.max], type)
            return Bounds(Column.of(ends[:1] if ends[0] == ends[1] else ends), complete)
        return None

    def batches(self, columns: Mapping[str, int], request: Request, part: Part) -> Iterator[Work]:
        stored = {name: self._stored[j] for name, j in columns.items()}
        names = {name: at for at, name in enumerate(dict.fromkeys(stored.values()))}
        most = request.batch_rows or max(
            thresholds.PARQUET_PIECE_BYTES // 8 // max(self._row_values(names), 1), 256
        )
        groups = range(self._footer.num_row_groups)[part.start : part.stop]
        labels = (stored.get(name) for name in request.labels)
        encoded = [self._flat[name] for name in labels if name in self._flat]
        first, leaves = part.first_row, self._leaves_of(names)
        positions = {name: names[own] for name, own in stored.items()}
        with self._opened(groups, leaves, read_dictionary=encoded) as parquet:
            for group in groups:
                size = even_size(self._footer.row_group(group).num_rows, most)
                for batch in parquet.iter_batches(size, [group], leaves, request.threads):
                    yield partial(_batch, batch, positions, partial(place_in, self._file, first))
                    first += len(batch)

    def _leaves_of(self, names: Iterable[str]) -> list[int]:
        return [leaf for name in names for leaf in self._leaves[name]]

    def _has_long_integers(self, position: int) -> bool:
        if self._schema.field(position).type not in (pa.int64(), pa.uint64()):
            return False
        found = (self.bounds(group, position) for group in range(self._footer.num_row_groups))
        ends = (end for each in found if each for end in each.ends.values.to_pylist())
        return any(abs(end) >= EXACT_FLOATS for end in ends)

    def _row_values(self, names: Collection[str]) -> int:
        """Return about how many values these columns have in a row, with those in lists."""
        footer = self._footer
        nested = {name for name in names if pa.types.is_nested(self._schema.field(name).type)}
        if not (nested and footer.num_rows):
            return len(names)
        group = next(g for g in map(footer.row_group, range(footer.num_row_groups)) if g.num_rows)
        chunks = map(group.column, range(group.num_columns))
        inside = (c.num_values for c in chunks if c.path_in_schema.startswith(tuple(nested)))
        return len(names) + sum(inside) // group.num_rows

    def _sample(self, name: str, empty: Column) -> Column:
        groups = range(self._footer.num_row_groups)
        with self._opened() as parquet:
            batches = parquet.iter_batches(SAMPLED_ROWS, groups, self._leaves[name])
            for _, batch in zip(range(_MOST_SAMPLES), batches, strict=False):
                if batch[name].null_count < len(batch):
                    return Column.of(batch[name])
        return empty

    def _has_columns_of(self, footer: Any) -> bool:
        return (
            footer.schema.equals(self._footer.schema) and footer.metadata == self._footer.metadata
        )

    def _read_footer(self) -> Any:
        location, size = self._file.location, self._size
        with self._explaining_errors():
            if size is not None:
                tail = read_range(location, max(size - _TAIL_BYTES, 0), size)
                length = int.from_bytes(tail[-8:-4], "little") + 8
                if len(tail) < length <= size and tail.endswith(b"PAR1"):
                    tail = read_range(location, size - length, size - len(tail)) + tail
            with self._file.open() if size is None else pa.BufferReader(tail) as stream:
                return _reader(stream)

    @contextmanager
    def _opened(
        self, groups: Sequence[int] = (), leaves: Sequence[int] = (), **options: Any
    ) -> Iterator[Any]:
        """Open the file, in order to read these columns of these row groups."""
        location, buffer_size = self._file.location, _LOCAL_BUFFER
        with self._explaining_errors():
            stream: Any
            if self._size is None:
                stream = self._file.open()
            elif location.is_local:
                stream = pa.OSFile(location.path)
            else:
                wanted = self._ranges(groups, leaves)
                if not wanted or sum(map(len, wanted)) > _MOST_FETCHED_BYTES:
                    wanted = []  # so each column is streamed, through a buffer of its own
                    buffer_size = max(_REMOTE_BUFFER * 16 // max(len(leaves), 16), 2**18)
                stream = nullcontext(RangeFile(location, self._size, wanted))
            with stream as opened:
                yield _reader(
                    opened,
                    metadata=None if self._size is None else self._footer,
                    pre_buffer=False,
                    buffer_size=buffer_size,
                    page_checksum_verification=True,
                    **options,
                )

    def _ranges(self, groups: Sequence[int], leaves: Sequence[int]) -> list[range]:
        """Return the bytes that hold some columns of some row groups."""
        ranges = []
        for group in map(self._footer.row_group, groups):
            for chunk in map(group.column, leaves if group.num_rows else ()):
                start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]))
                ranges.append(range(start, start + chunk.total_compressed_size))
        return ranges

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            # A fault of the storage, which may pass, has a number or a class of its own.
            is_arrows = isinstance(error, pa.ArrowException) or type(error) is OSError
            if getattr(error, "errno", None) or not is_arrows:
                raise
            raise DataError(
                f"{self._file} is not a Parquet file, or is damaged ({error}). Export it again."
            ) from None


def _register_pandas_types() -> None:
    """Tell Arrow of pandas' periods and intervals, which it would read as bare numbers."""
    if importlib.util.find_spec("pandas"):
        importlib.import_module("pandas.io.parquet").get_engine("pyarrow")


def _reader(stream: Any, **options: Any) -> Any:
    """Open what a `pq.ParquetFile` wraps, which spares it indexing each small file's columns."""
    reader = pq.ParquetReader()
    reader.open(stream, **_EXTENSIONS, **options)
    return reader


def _batch(batch: Any, positions: Mapping[str, int], place: Place) -> Batch:
    arrays = batch.columns
    columns = {name: Column.of(arrays[at]) for name, at in positions.items()}
    return Batch(columns, len(batch), place)
