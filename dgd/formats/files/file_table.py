"""CSV and Parquet files as one table, with their columns matched by name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

import pyarrow as pa

from dgd.errors import DataError, listing
from dgd.formats.files.csv_file import CsvFile
from dgd.formats.files.csv_options import ReadOptions, plain_names
from dgd.formats.files.division import byte_ranges, joined, may_match, row_groups, text_piece_bytes
from dgd.formats.files.file import File
from dgd.formats.tables.table import (
    WHOLE,
    Batch,
    Division,
    Part,
    Piece,
    Request,
    Table,
    Work,
    find_columns,
    in_full_batches,
    place_in,
    typed_field,
)
from dgd.read_ahead import ReadAhead
from dgd.rows.schema import plain_name
from dgd.rows.source import Bounds
from dgd.storage.location import Location
from dgd.storage.versions import Version, versions_of
from dgd.values.column import Column
from dgd.values.fields import Field, Kind, Spelling
from dgd.values.labels import read_values
from dgd.values.times import ISO

_IN_A_PATH = Spelling(decimal=".", na_values=(), match_case=True)
_FOOTERS_AT_ONCE, _LATEST_FILES = 32, 16
_REMEMBERED_BYTES = 2**22  # as stored: they take ten times as much in memory


class ColumnFile(Protocol):
    """One file of named columns. A new format implements this."""

    names: list[str]  # empty for a column without a name
    nbytes: int  # of what it has read of the file, and holds

    def field(self, position: int) -> Field: ...

    def batches(self, columns: Mapping[str, int], request: Request, part: Part) -> Iterator[Work]:
        """Yield calls that each give some rows of the columns at these positions."""


class FileTable(Table):
    """The first file says which columns there are, unless the files have a schema in common.

    Args:
        files: In the order of their rows.
        options: For text files.
        named: The columns that the user has named, which help to find a header.
        fixed: The portable version of each file, if any other is an error.
    """

    _away = False  # in another process than the one that listed the files

    def __init__(
        self,
        files: list[File],
        options: ReadOptions,
        named: Sequence[str],
        fixed: Sequence[Any] | None = None,
    ) -> None:
        self.files, self.options, self.named, self.fixed = files, options, named, fixed
        self.in_process = any(file.location.in_process for file in files)
        require_fixed(files, [version := files[0].stamp()], fixed)
        self._first = self._open(Part(0, version))
        self.names = column_names(files[0], self._first)
        self._stored_names = plain_names(self._first.names)
        self._fields: dict[int, Field] = {}

    def __str__(self) -> str:
        return str(self.files[0])

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def locations(self) -> list[Location]:
        return [file.location for file in self.files]

    def stamps(self, names: Sequence[str] = ()) -> Any:
        return stamps_of(self.files, self.fixed)

    def identity(self, stamps: Any) -> Any:
        return identity_of(stamps, self.options)

    def field(self, position: int) -> Field:
        if position not in self._fields:
            self._fields[position] = self._field(self.names[position], position)
        return self._fields[position]

    def pieces(self, stamps: Any, division: Division) -> list[Piece]:
        total = sum(version.size or 0 for version in stamps if version)
        most = text_piece_bytes(total, getattr(self._first, "line_bytes", 0))
        divide = partial(self._divide, division, most if division.cuts_text else total, {})
        parts = map(Part, range(len(stamps)), stamps)
        remote = not (self.files[0].location.is_local or self.in_process or len(stamps) == 1)
        with ReadAhead(divide, parts, _FOOTERS_AT_ONCE) if remote else nullcontext() as coming:
            return list(joined(chain.from_iterable(coming or map(divide, parts)), division.n_rows))

    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        whole = (Part(at, file.stamp()) for at, file in enumerate(self.files))
        read = partial(self._works, request, {})
        works = (work for part in piece.parts or whole for work in read(part))
        return works if piece.n_rows is None else in_full_batches(works, request.batch_rows)

    def column(self, name: str) -> Iterator[Column]:
        # As a generator, it costs nothing for the many columns that are never asked for a batch.
        known = {tuple(file.partition.items()): file for file in self.files}
        values = [self._in_path(file, name) for file in known.values()]
        if None in values:
            yield from super().column(name)
        else:
            yield Column.joined([each.ends for each in values if each])  # each value once

    def place(self, piece: Piece, row: int, empty_rows: bool) -> str:
        for part in piece.parts:
            if part.n_rows is None:
                with suppress(DataError, OSError):
                    return super().place(piece, row, empty_rows)
                return f"a row of {self.files[part.file]}"
            if row < part.n_rows:
                break
            row -= part.n_rows
        return place_in(self.files[part.file], part.first_row, row)

    def require_unchanged(self, piece: Piece) -> None:
        for part in piece.parts:
            require_same_file(
                self.files[part.file], part.version, self._away, self.fixed is not None
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_away": True}

    def _works(self, request: Request, matches: dict[Any, Any], part: Part) -> Iterator[Work]:
        """Yield the batches of a part. `matches` remembers where files have the columns."""
        file = self.files[part.file]
        try:
            opened = self._open(part)
            if (key := (*opened.names, None, *column_names(file, opened))) not in matches:
                matches[key] = self._matched(request, file, opened)
            own, stored = matches[key]
            for work in opened.batches(stored, request, part):
                yield partial(_completed, work, file, own)
        except (DataError, OSError):
            self.require_unchanged(Piece((part,)))  # a change may have caused the error
            raise
        self.require_unchanged(Piece((part,)))

    def _matched(
        self, request: Request, file: File, opened: ColumnFile
    ) -> tuple[dict[str, str], dict[str, int]]:
        """Return how a file spells each wanted column, and where those are that it stores."""
        names = column_names(file, opened)
        differs = request.all_columns and names != self.names
        if differs and (extra := plain_names(names) - plain_names(self.names) - {""}):
            raise DataError(
                f"{file} has {listing(sorted(extra))}, which {self} has not. Name the columns to "
                "use with features."
            )
        found = find_columns(request.names, names, file)
        own = {name: names[j] for name, j in zip(request.names, found, strict=True)}
        at = {name: j for j, name in enumerate(opened.names)}
        return own, {name: at[spelt] for name, spelt in own.items() if spelt in at}

    def _divide(
        self, division: Division, most: int, by_partition: dict[Any, Any], whole: Part
    ) -> list[Piece]:
        """Return the pieces of one file. `by_partition` remembers which partitions may match."""
        file, conditions = self.files[whole.file], division.conditions
        if whole.version is None:
            raise changed(file, None, in_a_job=False)
        if (key := tuple(file.partition.items())) not in by_partition:
            by_partition[key] = may_match(conditions, partial(self._in_path, file))
        matches = by_partition[key]
        if not (matches or division.numbered):
            return []
        size = whole.version.size or 0
        if not file.has_ranges:
            return [Piece((whole,), size)]
        if self._format(file) != "parquet":
            return byte_ranges(whole, size, most)
        parquet: Any = self._open(whole)

        def bounds(group: int, name: str) -> Bounds | None:
            if parquet.names.count(name) == 1:
                return parquet.bounds(group, parquet.names.index(name))
            return self._in_path(file, name)

        def wanted(group: int) -> bool:
            return matches and may_match(conditions, partial(bounds, group))

        return list(row_groups(whole, parquet, wanted))

    def _in_path(self, file: File, name: str) -> Bounds | None:
        """Return the value that a file's partition gives a column, unless the files store it."""
        if name not in file.partition or plain_name(name) in self._stored_names:
            return None
        return Bounds(_constant(file, name))

    def _format(self, file: File) -> str:
        return self.options.format or file.format()

    def _open(self, part: Part) -> ColumnFile:
        """Read a file's footer or header, unless that is remembered."""
        file, remembered = self.files[part.file], self.memo.setdefault("opened", _Remembered())
        if (opened := remembered.get(key := (part.file, part.version))) is not None:
            return opened
        if self._format(file) == "parquet":
            from dgd.formats.files.parquet_file import ParquetFile

            size, first = part.version and part.version.size, getattr(self, "_first", None)
            return remembered.add(key, ParquetFile(file, size, first))
        return remembered.add(key, CsvFile(file, self.options, self.named))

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


class _Remembered:
    """The first few megabytes of footers and headers, and the latest few. Passes go in cycles."""

    def __init__(self) -> None:
        self._first, self._latest = dict[Any, ColumnFile](), dict[Any, ColumnFile]()
        self._nbytes = 0

    def get(self, key: Any) -> ColumnFile | None:
        return self._first.get(key) or self._latest.get(key)

    def add(self, key: Any, opened: ColumnFile) -> ColumnFile:
        self._nbytes += opened.nbytes
        if len(self._latest) >= _LATEST_FILES:
            self._latest = {}
        (self._first if self._nbytes <= _REMEMBERED_BYTES else self._latest)[key] = opened
        return opened


def identity_of(versions: Sequence[Version | None], options: ReadOptions) -> Any:
    """Return what a checkpoint knows files by."""
    return [[version and version.portable for version in versions], repr(options)]


def stamps_of(files: Sequence[File], fixed: Sequence[Any] | None) -> tuple[Version | None, ...]:
    require_fixed(files, versions := versions_of([file.location for file in files]), fixed)
    return tuple(versions)


def require_fixed(
    files: Sequence[File], versions: Sequence[Version | None], fixed: Sequence[Any] | None
) -> None:
    """Raise unless the files have the portable versions that a job has `fixed`, if one has."""
    for file, now, then in zip(files, versions, fixed or (), strict=False):
        if now is None or now.portable != tuple(then):
            raise changed(file, now, in_a_job=True)


def changed(file: File, now: Version | None, in_a_job: bool) -> Exception:
    """Return the error for a file that is not as it was."""
    if in_a_job:
        what = "has vanished" if now is None else "has changed"
        return DataError(
            f"{file} {what} since the job was submitted. Restore it, or submit a new job."
        )
    if now is None:
        return FileNotFoundError(f"{file} is gone, or access to it has ended.")
    return DataError(f"{file} was rewritten while it was being read. Run the call again.")


def require_same_file(
    file: File, then: Version | None, elsewhere: bool = False, in_a_job: bool = False
) -> None:
    """Raise unless a file has the version that this process, or one `elsewhere`, saw."""
    now = file.stamp()
    if now != then and not (elsewhere and now and then and now.portable == then.portable):
        raise changed(file, now, in_a_job)


def column_names(file: File, opened: ColumnFile) -> list[str]:
    """Return the names of a file's columns, followed by those of its partition."""
    if file.schema is not None:
        return file.schema.names
    return [*opened.names, *(name for name in file.partition if name not in opened.names)]


def _completed(work: Work, file: File, own: Mapping[str, str]) -> Batch:
    """Add the columns that are the same in all of a file's rows: its partition's, or nulls."""
    batch = work()
    if len(batch.columns) == len(own):
        return batch
    columns, first = dict(batch.columns), pa.repeat(pa.scalar(0, pa.int32()), batch.n_rows)
    for name in (name for name in own if name not in batch.columns):
        value = _constant(file, own[name])
        if value.values.null_count:
            columns[name] = replace(value, values=pa.nulls(batch.n_rows, value.values.type))
        else:
            columns[name] = replace(
                value, values=pa.DictionaryArray.from_arrays(first, value.values)
            )
    return replace(batch, columns=columns)


def _constant(file: File, name: str) -> Column:
    value = Column(pa.array([file.partition.get(name)], pa.string()), _IN_A_PATH)
    return value if file.schema is None else _typed(value, file.schema.field(name).type)


def _typed(text: Column, type: pa.DataType) -> Column:
    if text.values.null_count:
        return Column.of(pa.nulls(1, type))
    values = text.times(ISO) if pa.types.is_timestamp(type) else text.values
    return Column.of(values.cast(type))
