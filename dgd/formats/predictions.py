"""Write predictions as CSV, Parquet or zarr. The file appears whole, or not at all."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.compression import compr
from zstandard import ZstdCompressor

from dgd.errors import DataError
from dgd.formats.files.file import File
from dgd.read_ahead import ReadAhead
from dgd.storage.location import Location
from dgd.storage.staging import Staging
from dgd.values.column import Column
from dgd.values.fields import EXACT_FLOATS, BadCell, Kind
from dgd.values.texts import as_text, as_type

Columns = Mapping[str, Column]
Types = Mapping[str, pa.DataType]

PART_MARK = {b"dgd": b"predictions"}
_MARK, _ROWS_AT_ONCE = {"dgd predictions": {"format_version": 1}}, 2**17
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"^\s*[-+]([\d.,]+([eE][-+]?\d+)?)?\s*$"


def write_columns(location: Location, pieces: Iterable[Columns]) -> None:
    """Write one or more pieces as one table, in the format that the path's ending names."""
    file = File(location)
    writers = {"csv": _csv, "tsv": _csv, "parquet": _parquet, "pq": _parquet, "zarr": _zarr}
    write = writers.get(file.suffix)
    if write is None or (file.compression and (write is not _csv or file.compression not in compr)):
        raise ValueError(f"{location} must end in .csv (or .csv.gz), .tsv, .parquet, .zarr or /.")
    write(file, _joined(pieces))


def write_part(location: Location, pieces: Iterable[Columns], types: Types | None) -> Types | None:
    """Write one Parquet file of a folder, and return its types. Without rows, write none."""
    tables = _joined(pieces, types)
    if (first := next(tables, None)) is None:
        return None
    _parquet(File(location), chain([first.replace_schema_metadata(PART_MARK)], tables))
    return dict(zip(first.column_names, first.schema.types, strict=True))


def _joined(pieces: Iterable[Columns], types: Types | None = None) -> Iterator[pa.Table]:
    """Join pieces into larger ones, by default with the types that the first has."""
    waiting: list[pa.Table] = []
    for piece in pieces:
        types = types or {name: column.values.type for name, column in piece.items()}
        waiting.append(
            pa.table({name: _cast(name, column, types[name]) for name, column in piece.items()})
        )
        if sum(map(len, waiting)) >= _ROWS_AT_ONCE:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting = []
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()


def _cast(name: str, column: Column, type: pa.DataType) -> pa.Array:
    try:
        values = as_type(column, type)
    except BadCell as bad:
        raise DataError(
            f"The kept column {name!r} has {bad.value!r:.80} in a later file, which {bad.fault}. "
            "Give it one type in all files."
        ) from None
    empty = column.spelling and pa.types.is_string(type) and pc.equal(pc.binary_length(values), 0)
    return pc.if_else(empty, None, values) if empty and empty.true_count else values


def _csv(file: File, tables: Iterator[pa.Table]) -> None:
    separator = "\t" if file.suffix == "tsv" else ","
    first = next(tables)
    header = pa.table({name: [name] for name in first.column_names})
    with (
        ReadAhead(partial(_lines, separator), chain([header, first], tables), depth=2) as pieces,
        file.location.replacing() as raw,
        _compressing(raw, file.compression) as out,
    ):
        for lines in pieces:
            out.write(lines)


def _compressing(raw: Any, compression: str | None) -> Any:
    """Return a stream that writes to `raw`, and leaves that open at its end."""
    if compression == "zstd":  # fsspec's would close it
        return ZstdCompressor().stream_writer(raw, closefd=False)
    return compr[compression](raw, mode="wb") if compression else nullcontext(raw)


def _lines(separator: str, table: pa.Table) -> Any:
    """Return rows as CSV. Unlike Arrow's writer, it quotes only the text that needs it."""
    cells = []
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        text = _text(name, column := Column.of(chunks))
        if column.kind is Kind.TIMESTAMP:
            text = pc.replace_substring(text, " ", "T")
        elif column.kind is Kind.TEXT:
            text = _quoted(_inert(text), separator)
        # A line with nothing on it would be read as no row.
        cells.append(text.fill_null('""' if table.num_columns == 1 else ""))
    lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*cells, separator), "", "\n")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def _inert(text: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not (active := pc.match_substring_regex(text, _FORMULA)).true_count:
        return text
    active = pc.and_not(active, pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(active, pc.binary_join_element_wise("'", text, ""), text)


def _quoted(text: pa.Array, separator: str) -> pa.Array:
    if not (special := pc.match_substring_regex(text, f'["\r\n{separator}]')).true_count:
        return text
    inner = pc.replace_substring(text, '"', '""')
    return pc.if_else(special, pc.binary_join_element_wise('"', inner, '"', ""), text)


def _text(name: str, column: Column) -> pa.Array:
    if getattr(column.values.type, "tz", None):  # in its own zone, where a store has UTC
        return column.values.cast(pa.string())
    try:
        return as_text(column)
    except BadCell:
        raise DataError(f"The kept column {name!r} holds lists. Write a .parquet file.") from None


def _parquet(file: File, tables: Iterator[pa.Table]) -> None:
    import pyarrow.parquet as pq

    first = next(tables)
    with (
        file.location.replacing() as out,
        pq.ParquetWriter(out, first.schema, use_dictionary=False) as writer,
    ):
        for table in chain([first], tables):
            writer.write_table(table)


def _zarr(file: File, tables: Iterator[pa.Table]) -> None:
    from dgd.formats.zarr.writer import ArrayWriter, write_group

    first, n_rows = next(tables), 0
    with _new_group(file.location) as location:
        arrays, chunk_rows = [], min(max(len(first), 1), _ROWS_AT_ONCE)
        for name in first.column_names:
            key = quote(name, safe=" ").replace(".", "%2E")  # it must not act as a path
            dtype = _values(name, first[:1]).dtype
            arrays.append(
                ArrayWriter(location / key, dtype, chunk_rows, compress=False, durable=True)
            )
        with ExitStack() as stack:
            appenders = [stack.enter_context(array.writing(0)) for array in arrays]
            for table in chain([first], tables):
                for appender, name in zip(appenders, table.column_names, strict=True):
                    appender.write(_values(name, table))
                n_rows += len(table)
        for array in arrays:
            array.write_metadata(n_rows)
        write_group(location, _MARK)


def _values(name: str, table: pa.Table) -> Any:
    """Convert a column for zarr: to floats with NaN for gaps, or to text, which keeps digits."""
    from dgd.formats.zarr.writer import TEXT

    column = Column.of(table[name])
    if pa.types.is_floating(column.values.type) or (
        name == "prediction" and column.kind is not Kind.TEXT
    ):
        values = column.floats().to_numpy(zero_copy_only=False)
        if column.kind is Kind.FLOAT or not (np.abs(values) >= EXACT_FLOATS).any():
            return values
    return np.asarray(_text(name, column).fill_null("").to_numpy(zero_copy_only=False), TEXT)


@contextmanager
def _new_group(location: Location) -> Iterator[Location]:
    """Yield where to write a group. A failure leaves `location` as it was."""
    from dgd.formats.zarr.writer import read_group

    replaceable = location.is_local and read_group(location).keys() == _MARK.keys()
    if location.exists() and not replaceable:
        raise FileExistsError(f"{location} exists. Use another path, or delete it first.")
    if location.is_local:
        with Staging(location).locked() as staging:
            yield staging.new
            staging.commit()
        return
    try:
        yield location
    except BaseException:
        if location.exists():
            location.fs.rm(location.path, recursive=True)
        raise
