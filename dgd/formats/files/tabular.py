"""CSV and Parquet files as one table, with their columns matched by name."""

import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from dask.system import CPU_COUNT

from dgd.errors import DataError, listing
from dgd.formats.files import cells
from dgd.formats.files.cells import Batch, ColumnFile, Vocabulary
from dgd.formats.files.csv_file import CsvFile
from dgd.formats.files.csv_options import ReadOptions, plain_names
from dgd.formats.files.listing import File
from dgd.formats.files.stream import NamedColumns
from dgd.formats.roles import Roles
from dgd.process import reuse_freed_tiles
from dgd.read_ahead import ReadAhead
from dgd.rows import Floats, Schema, Tile
from dgd.rows.grid import cut
from dgd.rows.schema import positions
from dgd.rows.tile import tile_rows
from dgd.stats.counts import Gaps

_MOST_THREADS = 8


class _Parsed(NamedTuple):
    batch: Batch
    X: Floats
    others: Floats  # the targets, then the weight
    labels: dict[str, tuple[list[str], Floats]]


class Tabular(NamedColumns):
    def __init__(self, files: list[File], roles: Roles, options: ReadOptions) -> None:
        super().__init__(files, options)
        self.roles = roles
        first, self.names = self._open(files[0])
        self._settle_columns(first)

    def with_roles(self, roles: Roles) -> Self:
        return type(self)(self.files, roles, self._options)

    def keeping(self, names: Collection[str]) -> Self:
        """Return the files with `names` among the kept columns. Any column can be added."""
        if set(names) <= set(self.schema.kept):
            return self
        keep = list(dict.fromkeys([*self.schema.kept, *names]))
        return self.with_roles(replace(self.roles, features=self.schema.names, keep=keep))

    def tiles(self) -> Iterator[Tile]:
        starts, within, gaps, first = list[int](), list[Callable[[int], str]](), Gaps(), 0
        schema = self.schema.changed(place_of_row=partial(_place, starts, within))
        vocabularies = {name: Vocabulary(name) for name in self._labelled}
        for batch, X, others, labels in self._parsed():
            for name, (distinct, indices) in labels.items():
                codes = vocabularies[name].codes(distinct, indices, batch.options)
                if name in self._features:
                    X[:, self._features.index(name)] = codes
                else:
                    others[:, 0] = codes  # of the only target
            starts.append(first)
            within.append(batch.lasting_place)
            schema = self._with_levels(schema, vocabularies, batch)
            kept = pl.DataFrame([batch.frame[name] for name in schema.kept])
            n_tiles = -(-len(X) // tile_rows(schema.row_bytes))
            for rows in cut(range(len(X)), -(-len(X) // max(n_tiles, 1)) or 1):
                part = slice(rows.start, rows.stop)
                y = np.ascontiguousarray(others[part, : schema.n_targets])
                weight = np.ascontiguousarray(others[part, -1]) if schema.weighted else None
                frame = kept[part] if schema.kept else None
                tile = Tile.whole(schema, X[part], y, weight, first + rows.start, frame)
                gaps.add(tile)
                yield tile
            first += len(X)
        for vocabulary in vocabularies.values():
            vocabulary.require_unambiguous()
        self.gaps = gaps

    def _parsed(self) -> Iterator[_Parsed]:
        """Yield the files' batches in order, while threads parse the next few."""
        reuse_freed_tiles()
        with ReadAhead(operator.call, self._works(), min(CPU_COUNT, _MOST_THREADS)) as batches:
            yield from batches

    def _open(self, file: File) -> tuple[ColumnFile, list[str]]:
        """Open a file. Return it with its columns' names, followed by those of its partition."""
        table: ColumnFile
        if (self._options.format or file.format()) == "parquet":
            from dgd.formats.files.parquet_file import ParquetFile

            table = ParquetFile(file)
        else:
            table = CsvFile(file, self._options, self.roles.named)
        return table, [*table.names, *(name for name in file.partition if name not in table.names)]

    def _settle_columns(self, first: ColumnFile) -> None:
        """Give each column its role, and set the schema, from the first file."""
        roles, names, stored = self.roles, self.names, len(first.names)

        def find(wanted: Sequence[str]) -> dict[int, str]:
            return dict(zip(self._positions(wanted, names, self.files[0]), wanted, strict=True))

        target = roles.target or ()
        if roles.target_is_optional and plain_names(target) - plain_names(names):
            roles = replace(roles, categorical=[c for c in roles.categorical if c not in target])
            target = ()
        targets, weight = find(target), find([roles.weight] if roles.weight else [])
        kept, declared = find(roles.keep), find(roles.categorical)
        if roles.features is None:
            used = {*targets, *({*weight, *kept} - declared.keys())}
            features = {j: declared.get(j, n) for j, n in enumerate(names) if n and j not in used}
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
        self._features = list(features.values())
        self._others = [*targets.values(), *weight.values()]
        self._labelled = [name for j, name in (features | targets).items() if j in labelled]
        numbers = (j for j in features if j < stored and j not in labelled)
        self.text_columns = [features[j] for j in numbers if first.holds_labels(j)]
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
        """Yield a call that parses each batch of each file."""
        text = [*self._labelled, *self.schema.kept]
        numbers = [name for name in self._features + self._others if name not in self._labelled]
        wanted = list(dict.fromkeys(numbers + text))
        for file in self.files:
            table, names = self._open(file)
            found = dict(zip(wanted, self._positions(wanted, names, file), strict=True))
            extra = plain_names(names) - plain_names(self.names) - {""}
            if extra and self.roles.features is None:
                raise DataError(
                    f"{file} has {listing(sorted(extra))}, which {self.files[0]} has not. Name "
                    "the columns to use with features."
                )
            stored = {name: j for name, j in found.items() if j < len(table.names)}
            constant = {k: file.partition[names[j]] for k, j in found.items() if k not in stored}
            inside = [[name for name in group if name in stored] for group in (numbers, text)]
            for work in table.batches(stored or {"": 0}, *inside):
                yield partial(self._convert, work, constant)

    def _convert(self, work: Callable[[], Batch], constant: dict[str, str | None]) -> _Parsed:
        batch = work()
        repeated = partial(pl.repeat, n=len(batch.frame), dtype=pl.String, eager=True)
        frame = batch.frame.hstack([repeated(v).alias(name) for name, v in constant.items()])
        try:
            X = self._numbers(frame, self._features, batch)
            others = self._numbers(frame, self._others, batch)
        except cells.BadCell as bad:
            raise self._explain(bad, batch) from None
        labels = {name: cells.as_labels(frame[name]) for name in self._labelled}
        return _Parsed(replace(batch, frame=frame, place=batch.lasting_place), X, others, labels)

    def _numbers(self, frame: pl.DataFrame, names: list[str], batch: Batch) -> Floats:
        """Convert columns to a row-major array, with zeros where codes will go."""
        columns = [
            pl.Series(name, np.zeros(len(frame))) if name in self._labelled else frame[name]
            for name in names
        ]
        numbers = cells.as_numbers(pl.DataFrame(columns), batch.options)
        return numbers.to_numpy(order="c", writable=True).reshape(len(frame), len(names))

    def _explain(self, bad: cells.BadCell, batch: Batch) -> DataError:
        """Return the error for a cell that is not a number, with the likeliest remedy."""
        found = f"Column {bad.column!r} has {bad.value!r:.80} at {batch.place(bad.row)}"
        if bad.column in self.text_columns:
            advice = "Name a column of text in categorical, or in keep, or leave it out of features"
            if others := [name for name in self.text_columns if name != bad.column]:
                advice += f". The same goes for {listing(others)}"
            numbers = (name for name in self._features if name not in self.text_columns)
            if gaps := [name for name in numbers if batch.frame[name].null_count()]:
                advice += f". Also, {listing(gaps)} has empty cells, which dropna leaves out"
        elif set(str(bad.value)) <= set("0123456789+-.,' \xa0\u202f"):
            advice = "If it is one, give the read options decimal and thousands"
        else:
            advice = (
                "Correct it, or make it a missing value with the read option na_values. If the "
                "column holds labels, name it in categorical"
            )
        return DataError(f"{found}, which is not a number. {advice}.")

    def _with_levels(
        self, schema: Schema, vocabularies: dict[str, Vocabulary], batch: Batch
    ) -> Schema:
        """Return `schema` with the levels seen so far."""

        def levels(name: str, before: tuple[str, ...]) -> tuple[str, ...]:
            now = vocabularies[name].levels
            return before if len(now) == len(before) else tuple(now)

        labels = schema.target_levels
        return schema.changed(
            levels={j: levels(schema.name(j), before) for j, before in schema.levels.items()},
            target_levels=None if labels is None else levels(self._others[0], labels),
            decimal=batch.options.decimal if batch.options else ".",
        )


def _place(starts: list[int], within: list[Callable[[int], str]], row: int) -> str:
    """Say where in the files a row is, from each batch's first row and its own places."""
    index = bisect_right(starts, row) - 1
    return within[index](row - starts[index])
