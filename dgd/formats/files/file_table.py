"""CSV and Parquet files as one table, with their columns matched by name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from dgd.errors import DataError, listing
from dgd.formats.files.csv_file import CsvFile
from dgd.formats.files.csv_options import ReadOptions, plain_names
from dgd.formats.files.file import File
from dgd.formats.tables.table import Batch, Request, Table, Work, find_columns, typed_field
from dgd.storage.location import Location
from dgd.values.column import Column
from dgd.values.fields import Field, Kind, Spelling
from dgd.values.labels import read_values

_IN_A_PATH = Spelling(decimal=".", na_values=(), match_case=True)


class ColumnFile(Protocol):
    """One file of named columns. A new format implements this."""

    names: list[str]  # empty for a column without a name

    def field(self, position: int) -> Field: ...

    def pieces(self, columns: Mapping[str, int], request: Request) -> Iterator[Work]:
        """Yield calls that each give some rows of the columns at these positions."""


class FileTable(Table):
    """The first file says which columns there are, unless the files have a schema in common."""

    def __init__(self, files: list[File], options: ReadOptions, named: Sequence[str]) -> None:
        self.files, self.options, self.named = files, options, named
        self._first = self._open(files[0])
        self.names = column_names(files[0], self._first)
        self._fields: dict[int, Field] = {}

    def __str__(self) -> str:
        return str(self.files[0])

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def locations(self) -> list[Location]:
        return [file.location for file in self.files]

    def stamps(self, names: Sequence[str] = ()) -> Any:
        return [file.stamp() for file in self.files]

    def identity(self) -> Any:
        return identity_of(self.files, self.options)

    def field(self, position: int) -> Field:
        if position not in self._fields:
            self._fields[position] = self._field(self.names[position], position)
        return self._fields[position]

    def pieces(self, request: Request) -> Iterator[Work]:
        for file in self.files:
            stamp, opened = file.stamp(), self._open(file)
            names = column_names(file, opened)
            extra = plain_names(names) - plain_names(self.names) - {""}
            if extra and request.all_columns:
                raise DataError(
                    f"{file} has {listing(sorted(extra))}, which {self} has not. Name the columns "
                    "to use with features."
                )
            found = find_columns(request.names, names, file)
            own = {name: names[j] for name, j in zip(request.names, found, strict=True)}
            at = {name: j for j, name in enumerate(opened.names)}
            stored = {name: at[spelt] for name, spelt in own.items() if spelt in at}
            for work in opened.pieces(stored, request):
                yield partial(_completed, work, file, own)
            require_same_file(file, stamp)

    def _open(self, file: File) -> ColumnFile:
        if (self.options.format or file.format()) == "parquet":
            from dgd.formats.files.parquet_file import ParquetFile

            return ParquetFile(file)
        return CsvFile(file, self.options, self.named)

    def _field(self, name: str, position: int) -> Field:
        first = self.files[0]
        if first.schema is not None:
            empty = Column.of(pa.nulls(0, first.schema.field(position).type))
            field = typed_field(name, empty, lambda: next(self.column(name), empty))
        elif position < len(self._first.names):
            return self._first.field(position)
        else:
            texts = sorted(filter(None, {file.partition.get(name) for file in self.files}))
            kind = read_values(texts, _IN_A_PATH, codes=True)[0]
            field = Field(name, kind, pa.string(), _IN_A_PATH, kind is Kind.TEXT)
        return replace(
            field,
            is_index=all(name in file.inherited for file in self.files) and self._is_constant(name),
        )

    def _is_constant(self, name: str) -> bool:
        return len({file.partition.get(name) for file in self.files}) == 1


def identity_of(files: Sequence[File], options: ReadOptions) -> Any:
    """Return what a checkpoint knows files by."""
    return [[file.location.stamp() for file in files], repr(options)]


def require_same_file(file: File, stamp: object) -> None:
    if file.stamp() != stamp:
        raise DataError(f"{file} was rewritten while it was being read. Run the call again.")


def column_names(file: File, opened: ColumnFile) -> list[str]:
    """Return the names of a file's columns, followed by those of its partition."""
    if file.schema is not None:
        return file.schema.names
    return [*opened.names, *(name for name in file.partition if name not in opened.names)]


def _completed(work: Work, file: File, own: Mapping[str, str]) -> Batch:
    """Add the columns that are the same in all of a file's rows: its partition's, or nulls."""
    batch, columns = work(), {}
    for name, spelt in own.items():
        if name in batch.columns:
            columns[name] = batch.columns[name]
            continue
        value = Column(pa.array([file.partition.get(spelt)], pa.string()), _IN_A_PATH)
        if file.schema is not None:
            value = _typed(value, file.schema.field(spelt).type)
        columns[name] = replace(value, values=pa.repeat(value.values[0], batch.n_rows))
    return replace(batch, columns=columns, file=file)


def _typed(text: Column, type: pa.DataType) -> Column:
    if text.values.null_count:
        return Column.of(pa.nulls(1, type))
    values = text.times("%Y-%m-%d") if pa.types.is_timestamp(type) else text.values
    return Column.of(values.cast(type))
