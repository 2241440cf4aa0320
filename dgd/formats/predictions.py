"""Write frames of predictions as CSV, Parquet or zarr. The file appears whole, or not at all."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote

import numpy as np
import polars as pl
from fsspec.compression import compr

from dgd.errors import DataError
from dgd.formats.files.listing import File
from dgd.formats.kept_columns import to_text
from dgd.formats.zarr.writer import TEXT, ArrayWriter, read_group, write_group
from dgd.storage.location import Location
from dgd.storage.staging import Staging

_MARK, _ROWS_AT_ONCE = {"dgd predictions": {"format_version": 1}}, 2**17
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"^\s*[-+]([\d.,]+([eE][-+]?\d+)?)?\s*$"


def write_frames(location: Location, frames: Iterable[pl.DataFrame]) -> None:
    """Write one or more frames as one table, in the format that the path's ending names."""
    file = File(location)
    writers = {"csv": _csv, "tsv": _csv, "parquet": _parquet, "pq": _parquet, "zarr": _zarr}
    write = writers.get(file.suffix)
    if write is None or (file.compression and write is not _csv):
        raise ValueError(f"{location} must end in .csv (or .csv.gz), .tsv, .parquet or .zarr.")
    write(file, _joined(frames))


def _joined(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Join frames into larger ones, with the types that the first has."""
    waiting: list[pl.DataFrame] = []
    schema = None
    for frame in frames:
        schema = schema or frame.schema
        try:
            waiting.append(frame if frame.schema == schema else frame.cast(schema))
        except pl.exceptions.PolarsError as error:
            raise DataError(f"A kept column has different types in two files: {error}") from None
        if sum(map(len, waiting)) >= _ROWS_AT_ONCE:
            yield pl.concat(waiting)
            waiting = []
    if waiting:
        yield pl.concat(waiting)


def _csv(file: File, frames: Iterator[pl.DataFrame]) -> None:
    separator = "\t" if file.suffix == "tsv" else ","
    compressing = partial(compr[file.compression], mode="wb") if file.compression else nullcontext
    with file.location.replacing() as raw, compressing(raw) as out:
        for index, frame in enumerate(frames):
            names = _inert(pl.Series(frame.columns))
            frame = pl.DataFrame(list(map(pl.Series.alias, map(_inert, frame), names)))
            # A line with nothing on it would be read as no row.
            gap = '""' if frame.width == 1 else ""
            text = frame.write_csv(include_header=not index, separator=separator, null_value=gap)
            out.write(text.encode())


def _inert(column: pl.Series) -> pl.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    active = (text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)).fill_null(False)
    return ("'" + text).zip_with(active, text) if active.any() else text


def _parquet(file: File, frames: Iterator[pl.DataFrame]) -> None:
    import pyarrow.parquet as pq

    tables = (frame.to_arrow() for frame in frames)
    first = next(tables)
    with (
        file.location.replacing() as out,
        pq.ParquetWriter(out, first.schema, use_dictionary=False) as writer,
    ):
        for table in chain([first], tables):
            writer.write_table(table)


def _zarr(file: File, frames: Iterator[pl.DataFrame]) -> None:
    first, n_rows = next(frames), 0
    with _new_group(file.location) as location:
        arrays, chunk_rows = [], min(max(len(first), 1), _ROWS_AT_ONCE)
        for column in first:
            name = quote(column.name, safe=" ").replace(".", "%2E")  # it must not act as a path
            dtype = _values(column).dtype
            arrays.append(
                ArrayWriter(location / name, dtype, chunk_rows, compress=False, durable=True)
            )
        with ExitStack() as stack:
            appenders = [stack.enter_context(array.writing(0)) for array in arrays]
            for frame in chain([first], frames):
                for appender, column in zip(appenders, frame, strict=True):
                    appender.write(_values(column))
                n_rows += len(frame)
        for array in arrays:
            array.write_metadata(n_rows)
        write_group(location, _MARK)


def _values(column: pl.Series) -> Any:
    """Convert a column for zarr: to floats with NaN for gaps, or to text, which keeps digits."""
    if column.dtype.is_float() or (column.name == "prediction" and column.dtype != pl.String):
        return column.cast(pl.Float64).to_numpy()
    return np.asarray(to_text(column), TEXT)


@contextmanager
def _new_group(location: Location) -> Iterator[Location]:
    """Yield where to write a group. A failure leaves `location` as it was."""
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
