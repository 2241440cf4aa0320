"""A Parquet file, read a few megabytes at a time, as its writer's metadata describes it."""

import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.files.file import File
from dgd.formats.tables.table import SAMPLED_ROWS, Batch, Place, Request, Work, typed_field
from dgd.values.column import Column
from dgd.values.fields import Field

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_PANDAS_TYPES = b"pandas.period", b"pandas.interval"
_MOST_SAMPLES = 100  # that are read to find a vector that is not null


class ParquetFile:
    def __init__(self, file: File) -> None:
        self._file = file
        with self._opened() as parquet:
            self._footer, schema = parquet.metadata, parquet.schema_arrow
        if any(
            (each.metadata or {}).get(b"ARROW:extension:name") in _PANDAS_TYPES for each in schema
        ):
            _register_pandas_types()
            with self._opened() as parquet:
                schema = parquet.schema_arrow
        self._schema = schema
        self.names = ["" if _UNNAMED_INDEX.fullmatch(name) else name for name in schema.names]

    def field(self, position: int) -> Field:
        stored, pandas = self._schema.field(position), self._schema.pandas_metadata or {}
        empty = Column.of(pa.nulls(0, stored.type))
        field = typed_field(self.names[position], empty, partial(self._sample, stored.name, empty))
        # Arrow gives back only the categories that are text.
        described = (
            each for each in pandas.get("columns", ()) if each.get("field_name") == stored.name
        )
        category = any(each.get("pandas_type") == "categorical" for each in described)
        is_index = stored.name in pandas.get("index_columns", ())
        return replace(field, categorical=field.categorical or category, is_index=is_index)

    def pieces(self, columns: Mapping[str, int], request: Request) -> Iterator[Work]:
        stored = {name: self._schema.field(j).name for name, j in columns.items()}
        names = list(dict.fromkeys(stored.values()))
        size = thresholds.PARQUET_PIECE_BYTES // 8 // max(self._row_values(names), 1)
        encoded = [stored[name] for name in request.labels if name in stored]
        first = 0
        with self._opened(read_dictionary=encoded) as parquet:
            for batch in parquet.iter_batches(max(size, 256), columns=names):
                yield partial(_batch, batch, stored, partial(_place, self._file, first))
                first += len(batch)

    def _row_values(self, names: Sequence[str]) -> int:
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
        with self._opened() as parquet:
            batches = parquet.iter_batches(SAMPLED_ROWS, columns=[name])
            for _, batch in zip(range(_MOST_SAMPLES), batches, strict=False):
                if batch[name].null_count < len(batch):
                    return Column.of(batch[name])
        return empty

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        location = self._file.location
        direct = location.is_local and self._file.is_plain
        try:
            with pa.OSFile(location.path) if direct else self._file.open() as stream:
                yield pq.ParquetFile(
                    stream,
                    pre_buffer=False,
                    buffer_size=2**18,
                    page_checksum_verification=True,
                    **options,
                )
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(
                f"{self._file} is not a Parquet file, or is damaged ({error}). Export it again."
            ) from None


def _register_pandas_types() -> None:
    """Tell Arrow of pandas' periods and intervals, which it would read as bare numbers."""
    if importlib.util.find_spec("pandas"):
        importlib.import_module("pandas.io.parquet").get_engine("pyarrow")


def _batch(batch: Any, stored: Mapping[str, str], place: Place) -> Batch:
    columns = {name: Column.of(batch[own]) for name, own in stored.items()}
    return Batch(columns, len(batch), place, place)


def _place(file: File, first: int, row: int) -> str:
    return f"row {first + row} of {file}"
