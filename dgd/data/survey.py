"""Any source as a table whose every column can be read, so that it can be profiled."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dgd.data.census import in_sequence
from dgd.data.named import Carry, Named, locate, target_names, weight_name
from dgd.data.profile import ColumnProfile, Profile, profile_of
from dgd.display import MOST_ROWS
from dgd.errors import DataError
from dgd.formats.files.csv_file import CsvFile
from dgd.formats.files.csv_options import ReadOptions, Unsettled, plain_names
from dgd.formats.files.file import File
from dgd.formats.files.file_table import ColumnFile, FileTable, column_names
from dgd.formats.files.svmlight import Svmlight
from dgd.formats.tables.table import WHOLE, Batch, Part, Piece, Request, Table, Work
from dgd.rows import Schema, Source, Tile, View
from dgd.rows.schema import plain_name, whole_columns
from dgd.rows.views import parts_of
from dgd.stats.counts import Gaps
from dgd.values.column import Column
from dgd.values.fields import NUMBERS, Field, Kind, Need

_GROUPED = re.compile(r"\s*[-+]?\d{1,3}([.,' \xa0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?\s*")


class EveryFile(FileTable):
    """Files of which any may lack a column, and whose columns of text all get a name."""

    def __init__(self, files: list[File], options: ReadOptions, named: Sequence[str]) -> None:
        self.own_names: list[str] | None = None  # of the first file, as it spells them
        self.uneven: dict[str, File] = {}  # a file that differs from the first in each column
        super().__init__(files, options, named)

    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        first = plain_names(self.names)
        for part in (Part(at, file.stamp()) for at, file in enumerate(self.files)):
            names = column_names(file := self.files[part.file], self._open(part))
            own = plain_names(names)
            for name in filter(None, chain(self.names, names)):
                if (plain_name(name) in own) != (plain_name(name) in first):
                    self.uneven.setdefault(name, file)
            wanted = [name for name in request.names if plain_name(name) in own]
            yield from super().batches(replace(request, names=wanted), Piece((part,)))

    def column(self, name: str) -> Iterator[Column]:
        batches = (work() for work in self.batches(Request([name])))
        return (batch.columns[name] for batch in batches if name in batch.columns)

    def _open(self, part: Part) -> ColumnFile:
        opened = super()._open(part)
        self.own_names = self.own_names or column_names(self.files[part.file], opened)
        if isinstance(opened, CsvFile):
            opened.names[:] = _distinct(opened.names)
        return opened


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the names that are empty or repeated."""
    counts = Counter(names)
    return [n if n and counts[n] == 1 else f"{n} (column {j})".strip() for j, n in enumerate(names)]


@dataclass
class Survey:
    """A table's profile, and what it took to read it."""

    table: Table
    profile: Profile
    doubts: list[Unsettled] = field(default_factory=list)  # each was settled by its options

    @property
    def own_names(self) -> list[str]:
        """The names as a fit finds them: some may be empty or repeated."""
        return getattr(self.table, "own_names", None) or self.table.names

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for doubt in self.doubts for name, value in doubt.options.items()}


def survey_files(
    files: list[File],
    options: ReadOptions,
    named: Sequence[str],
    labelled: Collection[str],
    is_category: Callable[[ColumnProfile], bool],
) -> Survey:
    """Profile files. Where they can be read in two ways, take the likelier, and say so."""
    doubts: list[Unsettled] = []

    def attempt(*more: Unsettled) -> Survey:
        while True:
            chosen = {k: v for doubt in (*doubts, *more) for k, v in doubt.options.items()}
            try:
                table = EveryFile(files, replace(options, **chosen), named)
                return Survey(table, profile_of(table, labelled), [*doubts, *more])
            except Unsettled as doubt:
                doubts.append(doubt)

    survey = attempt()
    if not options.thousands and (mark := _doubtful_mark(survey.profile, options)):
        other = attempt(mark)
        if _n_numeric(other.profile) > _n_numeric(survey.profile):
            survey = other
            doubts.append(mark)
    found = [d for c in survey.profile.columns if is_category(c) for d in c.naming.doubts]
    first = list({tuple(doubt.options): doubt for doubt in reversed(found)}.values())
    if any("na_values" in doubt.options for doubt in first):  # it bears on every column
        return attempt(*first)
    return replace(survey, doubts=[*survey.doubts, *first])


def _doubtful_mark(profile: Profile, options: ReadOptions) -> Unsettled | None:
    """Return the doubt about the first cell that may be a number with a thousands separator."""
    for column in profile.columns:
        found, misfit = _GROUPED.fullmatch(column.stray or ""), column.misfit
        if not found or (mark := found[1]) == options.decimal:
            continue
        if not (misfit and misfit.cell.advice):
            message = f"Column {column.name!r} has {found[0]!r}, a number only with the read option"
            return Unsettled(f"{message} thousands.", thousands=mark)
        is_decimal = mark == "," and getattr(column.field.spelling, "semicolons", False)
        message = misfit.cell.message(column.name, misfit.place, "")
        return Unsettled(message, **{"decimal" if is_decimal else "thousands": mark})
    return None


def _n_numeric(profile: Profile) -> int:
    return sum(column.kind in NUMBERS for column in profile.columns)


class Tiles(Table):
    """The rows of a store, of arrays or of a view, with the columns that they have by name.

    Of a wide matrix, only the first columns are among them. `gaps` counts in all.
    """

    def __init__(self, source: Source, others: Sequence[str] = ()) -> None:
        schema = source.schema
        features = list(map(schema.name, range(min(schema.n_dense, MOST_ROWS))))
        names = [*features, *outcomes(schema), *schema.kept, *others]
        source, self._named = locate(source, dict.fromkeys(names))
        self._fields = parts_of(source)[0].fields()
        self.names, self.gaps = list(self._named), Gaps()
        self._source = View.of(source, _Want(list(self._named.values())))

    def field(self, position: int) -> Field:
        name, named = self.names[position], self._named[self.names[position]]
        own = self._fields[named.name] if named.carried else Field(name, named.kind, None)
        return replace(own, name=name, kind=named.kind, categorical=named.categorical)

    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        return (partial(_same, batch) for batch in self.read(request))

    def read(self, request: Request, then: Callable[[Batch], Any] | None = None) -> Iterator[Any]:
        named, total = {name: self._named[name] for name in request.names}, Gaps()
        for result, gaps in in_sequence(self._source, partial(_of_tile, named, then or _same)):
            total.merge(gaps)
            yield result
        self.gaps = total


class _Want(Carry):
    """Have tiles carry the columns that are not features, and leave those where they are."""

    def __call__(self, tile: Tile) -> Tile:
        return tile


def outcomes(schema: Schema) -> list[str]:
    """Return the names of the targets and the weight."""
    return target_names(schema) + [weight_name(schema)] * schema.weighted


def _same(batch: Batch) -> Batch:
    return batch


def _of_tile(named: dict[str, Named], then: Callable[[Batch], Any], tile: Tile) -> tuple[Any, Gaps]:
    schema, gaps = tile.schema, Gaps()
    gaps.add(tile)
    # Long integers would be refused for being rounded, which does their counts no harm.
    types = {j: type for j, type in (schema.types or {}).items() if type != Kind.INTEGER}
    label_type = schema.label_type if schema.label_type in ("bool", "float32") else None
    tile = replace(tile, schema=schema.changed(types=types, label_type=label_type))
    columns = {name: each.column(tile) for name, each in named.items()}

    def place(row: int) -> str:
        return schema.place(tile.row_numbers()[row])

    return then(Batch(columns, len(tile), place)), gaps


class SvmlightLabels(Table):
    """The labels of svmlight files. Reading them finds the `schema` and the `gaps` too."""

    schema: Schema

    def __init__(self, source: Svmlight) -> None:
        self._source, self.names, self.gaps = source, ["y"], Gaps()

    def field(self, position: int) -> Field:
        return Field("y", Kind.FLOAT, pa.float64())

    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        source, extents, gaps = self._source, [], Gaps()
        for X, y in chain.from_iterable(map(source.pieces, source.files)):
            extents.append(source.extent(X))
            holes = np.searchsorted(X.indptr, np.flatnonzero(~np.isfinite(X.data)), "right") - 1
            gaps.merge(Gaps(len(y), len(np.union1d(holes, np.flatnonzero(~np.isfinite(y))))))
            yield partial(Batch, {"y": Column.of(y)}, len(y), str)
        self.schema, self.gaps = source.schema_of(extents, gaps.n_rows), gaps


def other_columns(source: Source) -> list[str]:
    """Return the columns that a store has for these rows, besides those with a role."""
    schema = source.schema
    used = plain_names([*whole_columns(schema.names or (), ()), *outcomes(schema), *schema.kept])
    found = []
    for name in source.fields():
        if plain_name(name) not in used and name != "X":
            with suppress(DataError):  # it is a matrix, or lies along another dimension
                source.carrying([Need(name)])
                found.append(name)
    return found
