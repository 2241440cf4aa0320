"""CSV and Parquet files as one table, with their columns matched by name."""

import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl
from dask.system import CPU_COUNT

from dgd.errors import DataError, listing
from dgd.formats.files import cells
from dgd.formats.files.cells import Batch, Vocabulary
from dgd.formats.files.csv_file import CsvFile
from dgd.formats.files.csv_options import ReadOptions
from dgd.formats.files.listing import File
from dgd.formats.files.spool import Spool
from dgd.formats.files.stream import NamedColumns
from dgd.formats.roles import Roles
from dgd.process import reuse_freed_tiles
from dgd.read_ahead import ReadAhead
from dgd.rows.grid import cut
from dgd.rows.schema import Schema, plain_name, positions
from dgd.rows.tile import Floats, Tile, tile_rows
from dgd.stats.gaps import Gaps

_MOST_THREADS = 8


@dataclass(frozen=True)
class _Parsed:
    batch: Batch
    X: Floats
    others: Floats  # the targets, then the weight
    labels: dict[str, tuple[list[str], Floats]]


@dataclass
class _Places:
    """Where in the files each row is."""

    starts: list[int] = field(default_factory=list)
    within: list[Callable[[int], str]] = field(default_factory=list)

    def __call__(self, row: int) -> str:
        index = bisect_right(self.starts, row) - 1
        return self.within[index](row - self.starts[index])


class Tabular(NamedColumns):
    def __init__(self, files: list[File], roles: Roles, options: ReadOptions) -> None:
        super().__init__(files)
        self.roles, self._options = roles, options
        first, self.names = self._open(files[0])
        self._settle_columns(first)

    def with_roles(self, roles: Roles) -> Self:
        return type(self)(self.files, roles, self._options)

    def keeping(self, names: Collection[str]) -> Self:
        """Any of the files' columns can be kept."""
        if set(names) <= set(self.schema.kept):
            return self
        keep = list(dict.fromkeys([*self.schema.kept, *names]))
        return self.with_roles(replace(self.roles, features=self.schema.names, keep=keep))

    def tiles(self) -> Iterator[Tile]:
        schema, places, gaps, first = self.schema, _Places(), Gaps(), 0
        vocabularies = {name: Vocabulary(name) for name in self._labelled}
        for parsed in self._parsed():
            batch, X, others = parsed.batch, parsed.X, parsed.others
            for name, (labels, indices) in parsed.labels.items():
                values, j = (
                    (X, self._features) if name in self._features else (others, self._others)
                )
                values[:, j.index(name)] = vocabularies[name].codes(labels, indices, batch.options)
            places.starts.append(first)
            places.within.append(batch.lasting_place)
            schema = self._grown(schema, vocabularies, batch).changed(place_of_row=places)
            kept = (
                pl.DataFrame([batch.frame[name] for name in schema.kept]) if schema.kept else None
            )
            n_tiles = -(-len(X) // tile_rows(schema.row_bytes))
            for rows in cut(range(len(X)), -(-len(X) // max(n_tiles, 1)) or 1):
                part = slice(rows.start, rows.stop)
                y = np.ascontiguousarray(others[part, : schema.n_targets])
                weight = np.ascontiguousarray(others[part, -1]) if schema.weighted else None
                frame = None if kept is None else kept[part]
                tile = Tile.whole(schema, X[part], y, weight, first + rows.start, frame)
                gaps.add(tile)
                yield tile
            first += len(X)
        for vocabulary in vocabularies.values():
            vocabulary.require_unambiguous()
        self.gaps = gaps

    def _parse(self) -> Spool:
        return Spool.of(self.tiles(), self.schema, [self._stamps, repr(self._options)])

    def _parsed(self) -> Iterator[_Parsed]:
        """Yield the files' batches in order, while threads parse the next few."""
        reuse_freed_tiles()
        with ReadAhead(operator.call, self._works(), min(CPU_COUNT, _MOST_THREADS)) as batches:
            yield from batches

    def _open(self, file: File) -> tuple[Any, list[str]]:
        """The file, and its columns with those of its partition after them."""
        roles, opened = self.roles, None
        if (self._options.format or file.format()) == "parquet":
            from dgd.formats.files.parquet_file import ParquetFile

            opened = ParquetFile(file)
        named = roles.target, roles.features, roles.categorical, roles.keep, [roles.weight]
        wanted = [name for names in named for name in names or () if name]
        table = opened or CsvFile(file, self._options, wanted)
        return table, [*table.names, *(name for name in file.partition if name not in table.names)]

    def _settle_columns(self, first: Any) -> None:
        roles, names, stored = self.roles, self.names, len(first.names)

        def find(wanted: Sequence[str]) -> dict[int, str]:
            return dict(zip(self._positions(wanted, names, self.files[0]), wanted, strict=True))

        target = roles.target or ()
        if roles.target_is_optional and not set(map(plain_name, target)) <= set(
            map(plain_name, names)
        ):
            roles = replace(roles, categorical=[c for c in roles.categorical if c not in target])
            target = ()
        targets, weight = find(target), find([roles.weight] if roles.weight else [])
        kept, declared = find(roles.keep), find(roles.categorical)
        if roles.features is None:
            unused = sorted(
                set(range(len(names))) - {*targets, *weight, *kept}
                | declared.keys() - targets.keys()
            )
            features = {j: declared.get(j, names[j]) for j in unused if names[j]}
        else:
            features = find(roles.features)
            # A categorical is a feature, whether or not it is listed as one too.
            features |= {j: name for j, name in declared.items() if j not in {*features, *targets}}
        if both := [name for j, name in features.items() if j in targets]:
            raise DataError(f"{listing(both)} is both a feature and the target. Choose one.")
        if not features:
            raise DataError(
                f"{self.files[0]} has no column left to be a feature. It has {listing(names)}; if "
                "those should be more columns, give the read option delimiter."
            )
        labelled = {*declared, *(j for j in features if names[j] in first.categories)}
        labelled |= {j for j in targets if j < stored and first.holds_classes(j)}
        if labelled & targets.keys() and len(targets) > 1:
            raise DataError("With several targets, all must be numbers.")
        self._features, self._others = (
            list(features.values()),
            [*targets.values(), *weight.values()],
        )
        self._labelled = [name for j, name in (features | targets).items() if j in labelled]
        self.text_columns = [
            name
            for j, name in features.items()
            if j < stored and j not in labelled and first.holds_labels(j)
        ]
        self.schema = Schema(
            n_features=len(features),
            names=tuple(self._features),
            n_targets=len(targets),
            target_names=tuple(targets.values()) or None,
            flat_target=len(targets) <= 1,
            weighted=bool(weight),
            weight_name=roles.weight,
            levels={at: () for at, j in enumerate(features) if j in labelled},
            every_level_occurs=True,
            target_levels=() if labelled & targets.keys() else None,
            kept={name: first.kind(j) if j < stored else "text" for j, name in kept.items()},
            date_format=self._options.date_format,
        )

    @staticmethod
    def _positions(wanted: Sequence[str], names: list[str], file: File) -> list[int]:
        found, counts = positions(wanted, names, str(file)), Counter(names)
        if repeated := [names[j] for j in found if counts[names[j]] > 1]:
            raise DataError(f"{file} has more than one column named {repeated[0]!r}. Rename one.")
        return found

    def _works(self) -> Iterator[Callable[[], _Parsed]]:
        text = [*self._labelled, *self.schema.kept]
        numbers = [name for name in self._features + self._others if name not in self._labelled]
        wanted = list(dict.fromkeys(numbers + text))
        for file in self.files:
            table, names = self._open(file)
            found = dict(zip(wanted, self._positions(wanted, names, file), strict=True))
            extra = set(map(plain_name, names)) - set(map(plain_name, self.names)) - {""}
            if extra and self.roles.features is None:
                raise DataError(
                    f"{file} has {listing(sorted(extra))}, which {self.files[0]} has not. Name "
                    "the columns to use with features."
                )
            stored = {name: j for name, j in found.items() if j < len(table.names)}
            constant = {
                name: file.partition[names[j]] for name, j in found.items() if name not in stored
            }
            inside = [[name for name in group if name in stored] for group in (numbers, text)]
            for work in table.batches(stored or {"": 0}, *inside):
                yield partial(self._convert, work, constant)

    def _convert(self, work: Callable[[], Batch], constant: dict[str, str | None]) -> _Parsed:
        batch = work()
        n_rows = len(batch.frame)
        added = [
            pl.repeat(v, n_rows, dtype=pl.String, eager=True).alias(k) for k, v in constant.items()
        ]
        frame = batch.frame.hstack(added)
        try:
            X, others = (
                self._numbers(frame, names, batch.options)
                for names in (self._features, self._others)
            )
        except cells.BadCell as bad:
            raise self._explain(bad, batch) from None
        labels = {name: cells.as_labels(frame[name]) for name in self._labelled}
        return _Parsed(replace(batch, frame=frame, place=batch.lasting_place), X, others, labels)

    def _numbers(
        self, frame: pl.DataFrame, names: list[str], options: ReadOptions | None
    ) -> Floats:
        """Row-major, with room for the codes of labels."""
        columns = [
            pl.Series(name, np.zeros(len(frame))) if name in self._labelled else frame[name]
            for name in names
        ]
        numbers = cells.as_numbers(pl.DataFrame(columns), options)
        return numbers.to_numpy(order="c", writable=True).reshape(len(frame), len(names))

    def _explain(self, bad: cells.BadCell, batch: Batch) -> DataError:
        found = f"Column {bad.column!r} has {bad.value!r:.80} at {batch.place(bad.row)}"
        if bad.column in self.text_columns:
            others = [name for name in self.text_columns if name != bad.column]
            advice = (
                "Name a column of text in categorical, or in keep, or leave it out of features."
            )
            advice += f" The same goes for {listing(others)}." * bool(others)
            numbers = (
                batch.frame[name] for name in self._features if name not in self.text_columns
            )
            gaps = [column.name for column in numbers if column.null_count()]
            advice += f" Also, {listing(gaps)} has empty cells, which dropna leaves out." * bool(
                gaps
            )
        elif set(str(bad.value)) <= set("0123456789+-.,' \xa0\u202f"):
            advice = "If it is one, give the read options decimal and thousands."
        else:
            advice = (
                "Correct it, or make it a missing value with the read option na_values. If the "
                "column holds labels, name it in categorical."
            )
        return DataError(f"{found}, which is not a number. {advice}")

    def _grown(self, schema: Schema, vocabularies: dict[str, Vocabulary], batch: Batch) -> Schema:
        """`schema` with the levels seen so far."""

        def levels(name: str, before: tuple[str, ...]) -> tuple[str, ...]:
            now = vocabularies[name].levels
            return before if len(now) == len(before) else tuple(now)

        labels = schema.target_levels
        return schema.changed(
            levels={j: levels(schema.name(j), before) for j, before in schema.levels.items()},
            target_levels=None if labels is None else levels(self._others[0], labels),
            decimal=batch.options.decimal if batch.options else ".",
        )
