"""Rows of a table that is read from front to back: used as they come, or kept for passes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dgd.errors import DataError
from dgd.formats.tables.parsed import Block, Parsed, Places, tiles_of
from dgd.formats.tables.rows import TableRows
from dgd.formats.tables.selection import Selection, explain
from dgd.formats.tables.spill import Spilled, SpillFile
from dgd.formats.tables.table import Batch, Place, Request
from dgd.formats.tables.uses import BadColumn, Codes, as_matrix, by_position
from dgd.rows import Floats, Schema, SparseRows, Tile
from dgd.stats.counts import Gaps
from dgd.values.column import Column
from dgd.values.fields import NUMBERS, BadCell, Need
from dgd.values.vocabulary import Vocabulary


class _Piece(NamedTuple):
    n_rows: int
    block: Block | None
    distinct: list[Column]  # the values of each labelled column
    carried: dict[Need, Column]
    place: Place
    file: Any
    has_empty_rows: bool


@dataclass
class _Kept:
    """One reading's blocks, or one of its other columns."""

    stamps: Any
    values: Spilled
    distinct: Spilled | None = None
    places: Places | None = None
    has_empty_rows: bool = False


class Scanned(TableRows):
    """The rows of files or of a query. Their index is one reading, kept in a spill file."""

    _empty_rows = False

    @property
    def gaps(self) -> Gaps | None:
        """The missing values, if a scan has counted them."""
        return self._memo.get("gaps")

    def unindexed_bytes(self) -> int:
        return 0 if self._cached_blocks() else self.table.size

    def with_empty_rows(self) -> Self:
        if (blocks := self._cached_blocks()) and not blocks.has_empty_rows:
            return self
        other = copy(self)
        other._empty_rows = True  # noqa: SLF001
        return other

    def scan(self, all_levels: bool = False) -> Iterator[Tile] | None:
        return None if self._cached_blocks() else self._scan(all_levels and bool(self._labelled))

    def indexed(self) -> Parsed:
        needs, key = self.schema.carried, self._blocks_key
        names = [*(use.name for use in self.selection.uses), *(need.name for need in needs)]
        stamps = self.table.stamps([*names, *self.schema.kept])
        kept = {each: self._cached(each, stamps) for each in (key, *needs)}
        if missing := [each for each, found in kept.items() if found is None]:
            if key in missing:  # so that the text is parsed once
                missing += [need for need in map(Need, self.schema.kept) if need not in missing]
            kept |= self._keep(missing, stamps)
        self._memo.update(((each, self._empty_rows), found) for each, found in kept.items())
        blocks: Any = kept[key]
        coded = self._memo.get(("coded", self._empty_rows))
        if coded is None or coded[0] is not blocks:
            coded = self._memo["coded", self._empty_rows] = blocks, *self._coded(blocks)
        _, schema, tables = coded
        columns = {need: kept[need].values for need in needs}  # type: ignore[union-attr]
        identity = self.table.identity
        return Parsed(schema.changed(carried=needs), blocks.values, identity, tables, columns, self)

    @property
    def _blocks_key(self) -> Any:
        groups = self.selection.features, self.selection.targets, self.selection.weights
        return tuple(
            tuple((use.field.name, use.labelled, use.kind) for use in uses) for uses in groups
        )

    @property
    def _labelled(self) -> list[str]:
        return [use.name for use in self.selection.uses if use.labelled]

    def _cached(self, key: Any, stamps: Any) -> _Kept | None:
        found = self.table.cache.get((key, self._empty_rows))
        return found if found and found.stamps == stamps else None

    def _cached_blocks(self) -> _Kept | None:
        if (self._blocks_key, self._empty_rows) not in self.table.cache:
            return None
        return self._cached(self._blocks_key, self.table.stamps())

    def _scan(self, all_levels: bool) -> Iterator[Tile]:
        places, gaps, first = Places(), Gaps(), 0
        schema, vocabularies = self.schema.changed(place_of_row=places), self._vocabularies()
        if all_levels:
            codes = self._find_levels(vocabularies)
            schema = self._with_levels(schema, codes)
        for piece in self._pieces(self.schema.carried, with_blocks=True):
            places.add(first, piece.place, piece.file)
            codes = codes if all_levels else [Codes() for _ in vocabularies]
            tables = _tables(codes, vocabularies, piece.distinct)
            own, rows = (
                schema if all_levels else self._with_levels(schema, codes),
                range(piece.n_rows),
            )
            assert piece.block
            for tile in tiles_of(own, piece.block, tables, piece.carried, rows, first):
                gaps.add(tile)
                yield tile
            first += piece.n_rows
        if not self._empty_rows:
            self._memo["gaps"] = gaps
        if not all_levels:
            list(map(Vocabulary.settle, vocabularies))  # it raises for what only all cells show
        elif self._with_levels(schema, codes) != schema:
            raise DataError(f"{self.table} changed while it was being read. Run the call again.")

    def _find_levels(self, vocabularies: Sequence[Vocabulary]) -> list[Codes]:
        """Read the labelled columns alone, and number their levels."""
        request = Request(self._labelled, labels=self._labelled, empty_rows=self._empty_rows)
        for distinct in self.table.read(request, self._distinct):
            list(map(Vocabulary.labels, vocabularies, distinct))
        list(map(Vocabulary.settle, vocabularies))
        return [Codes(vocabulary.levels) for vocabulary in vocabularies]

    def _distinct(self, batch: Batch) -> list[Column]:
        uses = [use for use in self.selection.uses if use.labelled]
        with self._explaining(batch):
            return list(as_matrix(uses, batch.columns, batch.n_rows)[1].values())

    def _keep(self, keys: Sequence[Any], stamps: Any) -> dict[Any, _Kept]:
        """Read the blocks and the other columns that `keys` name into a spill file."""
        needs = [key for key in keys if isinstance(key, Need)]
        spill, places, sizes, first, empty = SpillFile(), Places(), [], 0, False
        stored: dict[Any, list[Any]] = {key: [] for key in ("blocks", "distinct", *needs)}
        for piece in self._pieces(needs, with_blocks=len(needs) < len(keys)):
            empty |= piece.has_empty_rows
            places.add(first, piece.place, piece.file)
            if piece.n_rows:
                values: dict[Any, Any] = {
                    "blocks": list(piece.block or ()),
                    "distinct": piece.distinct,
                    **piece.carried,
                }
                for key, value in values.items():
                    stored[key].append(spill.put(value))
                sizes.append(piece.n_rows)
                first += piece.n_rows
        spilled = {key: Spilled.of(spill, sizes, items) for key, items in stored.items()}
        blocks = _Kept(stamps, spilled["blocks"], spilled["distinct"], places, empty)
        kept = {key: _Kept(stamps, spilled[key]) if key in needs else blocks for key in keys}
        self.table.cache.update({(key, self._empty_rows): each for key, each in kept.items()})
        return kept

    def _coded(self, blocks: _Kept) -> tuple[Schema, Spilled | None]:
        """Find the levels. Return the schema with them, and the tables of each piece's codes."""
        schema, distinct = self.schema.changed(place_of_row=blocks.places), blocks.distinct
        if not (vocabularies := self._vocabularies()):
            return schema, None
        assert distinct
        while True:  # twice, if later cells give earlier ones other labels
            codes, spill = [Codes() for _ in vocabularies], SpillFile()
            pieces = map(distinct.spill.get, distinct.items.values())
            tables = [spill.put(_tables(codes, vocabularies, piece)) for piece in pieces]
            if all(list(map(Vocabulary.settle, vocabularies))):
                spilled = Spilled(spill, distinct.grid, dict(enumerate(tables)))
                return self._with_levels(schema, codes), spilled

    def _vocabularies(self) -> list[Vocabulary]:
        return [
            Vocabulary(name, self.roles.known(name), self.roles.untyped) for name in self._labelled
        ]

    def _with_levels(self, schema: Schema, codes: Sequence[Codes]) -> Schema:
        if not (levels := [each.levels for each in codes]):
            return schema
        by_name = dict(zip(self._labelled, levels, strict=True))
        labels = None if schema.target_levels is None else levels[-1]
        return schema.changed(
            levels=by_position(self.selection.features, by_name), target_levels=labels
        )

    def _pieces(self, needs: Sequence[Need], with_blocks: bool) -> Iterator[_Piece]:
        selection = self.selection.settled(self.table) if with_blocks else None
        uses = selection.uses if selection else []
        as_text = {*self._labelled, *(need.name for need in needs)}
        request = Request(
            list(dict.fromkeys([*(use.name for use in uses), *(need.name for need in needs)])),
            numbers={use.name for use in uses if use.kind in NUMBERS} - as_text,
            labels=self._labelled,
            all_columns=self.roles.features is None,
            empty_rows=self._empty_rows,
        )
        return self.table.read(request, partial(self._decode, selection, needs))

    def _decode(self, selection: Selection | None, needs: Sequence[Need], batch: Batch) -> _Piece:
        block, distinct, carried = None, list[Column](), {}
        if selection:
            block, distinct = self._block(selection, batch)
        for need in needs:
            carried[need] = batch.columns[need.name].in_form(Need(need.name))
            with suppress(BadCell):  # it is an error only in a row that is used
                carried[need] = carried[need].in_form(need)
        facts = batch.lasting_place, batch.file, batch.empty is not None
        return _Piece(batch.n_rows, block, distinct, carried, *facts)

    def _block(self, selection: Selection, batch: Batch) -> tuple[Block, list[Column]]:
        columns, n_rows, features = batch.columns, batch.n_rows, selection.features
        with self._explaining(batch):
            X, distinct = as_matrix(features, columns, n_rows, bool(self.schema.n_sparse))
            y, classes = as_matrix(selection.targets, columns, n_rows)
            weights, _ = as_matrix(selection.weights, columns, n_rows)
        X = list(SparseRows.of(X, np.float64)) if self.schema.n_sparse else X
        weight = weights[:, 0] if selection.weights else None
        block = Block(X, y, weight, batch.empty if self._empty_rows else None)
        return block, [*distinct.values(), *classes.values()]

    @contextmanager
    def _explaining(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except BadColumn as bad:
            features, columns = self.selection.features, batch.columns
            numbers = (use.name for use in features if use.kind in NUMBERS and not use.labelled)
            gaps = [n for n in numbers if n in columns and columns[n].missing(as_number=True).any()]
            raise explain(bad, batch.place(bad.cell.row), features, gaps) from None


def _tables(
    codes: Sequence[Codes], vocabularies: Sequence[Vocabulary], distinct: Sequence[Column]
) -> list[Floats]:
    """Return the codes of a piece's values, for each labelled column."""
    return list(map(Codes.table, codes, map(Vocabulary.labels, vocabularies, distinct)))
