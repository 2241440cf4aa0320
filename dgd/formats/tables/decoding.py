"""Turn a table's batches into numbers, and those into tiles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dgd import thresholds
from dgd.formats.tables.selection import Selection, explain
from dgd.formats.tables.table import Batch, Request
from dgd.formats.tables.uses import BadColumn, Coder, as_matrix, recode
from dgd.rows import Array, Floats, Schema, SparseRows, Tile
from dgd.rows.grid import cut, even_size
from dgd.rows.tile import EMPTY, every_row, tile_rows
from dgd.values.column import Column
from dgd.values.fields import NUMBERS, BadCell, Need

Get = Callable[[Any, slice], Any]  # takes what is stored, and returns some of its rows

_EVERY_ROW = slice(None)


class Block(NamedTuple):
    """The numbers of one batch. A labelled column holds indices into that batch's own values."""

    X: Any  # an array, or a list of the three arrays of `SparseRows`
    y: Floats
    weight: Floats | None
    empty: Array | None = None


class Decoded(NamedTuple):
    """What has been made of one batch: as it is, or as a spill file stores it."""

    n_rows: int
    block: Block | None
    distinct: Sequence[Column]  # the values of each labelled column
    carried: Mapping[Need, Column]
    has_empty_rows: bool = False


@dataclass(frozen=True)
class Decoder:
    """Makes blocks of the columns that have a role, and converts the others that are needed."""

    selection: Selection
    all_columns: bool
    empty_rows: bool

    @property
    def key(self) -> Any:
        """Equal for decoders that make the same blocks."""
        groups = self.selection.features, self.selection.targets, self.selection.weights
        return tuple(tuple((u.field.name, u.labelled, u.kind) for u in uses) for uses in groups)

    @property
    def batch_rows(self) -> int:
        return max(thresholds.PARQUET_PIECE_BYTES // max(self.selection.schema.row_bytes, 32), 1)

    @property
    def labelled(self) -> list[str]:
        return [use.name for use in self.selection.uses if use.labelled]

    def request(self, needs: Sequence[Need], with_block: bool = True) -> Request:
        uses, carried = self.selection.uses if with_block else [], [need.name for need in needs]
        return Request(
            list(dict.fromkeys([*(use.name for use in uses), *carried])),
            numbers={use.name for use in uses if use.kind in NUMBERS} - {*self.labelled, *carried},
            labels=self.labelled,
            all_columns=self.all_columns,
            empty_rows=self.empty_rows,
        )

    def decode(
        self, needs: Sequence[Need], with_block: bool, batch: Batch, codes: Coder | None = None
    ) -> Decoded:
        """With `codes`, labelled columns get their final codes at once."""
        block, distinct = self._block(batch, codes) if with_block else (None, [])
        carried = {need: _in_form(batch.columns[need.name], need) for need in needs}
        return Decoded(batch.n_rows, block, distinct, carried, batch.empty is not None)

    def distinct(self, batch: Batch) -> Decoded:
        """Find only the values of the labelled columns."""
        distinct = list[Column]()
        with self._explaining(batch):
            for use in self.selection.uses if batch.n_rows else ():
                try:
                    distinct += batch.columns[use.name].distinct()[:1] if use.labelled else ()
                except BadCell as bad:
                    raise BadColumn(use, bad) from None
        return Decoded(batch.n_rows, None, distinct, {}, batch.empty is not None)

    def _block(self, batch: Batch, codes: Coder | None) -> tuple[Block, list[Column]]:
        selection, columns, n_rows = self.selection, batch.columns, batch.n_rows
        sparse = bool(selection.schema.n_sparse)
        with self._explaining(batch):
            X, distinct = as_matrix(selection.features, columns, n_rows, sparse, codes)
            y, classes = as_matrix(selection.targets, columns, n_rows, codes=codes)
            weights, _ = as_matrix(selection.weights, columns, n_rows)
        X = list(SparseRows.of(X, np.float64)) if sparse else X
        weight = weights[:, 0] if selection.weights else None
        block = Block(X, y, weight, batch.empty if self.empty_rows else None)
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


def _in_form(column: Column, need: Need) -> Column:
    with suppress(BadCell):  # it is an error only in a row that is used
        return column.in_form(need)
    return column.in_form(Need(need.name))


def _rows_of(values: Any, rows: slice) -> Any:
    return None if values is None else values[rows]


def tiles_of(
    schema: Schema,
    decoded: Decoded,
    tables: Sequence[Floats],
    rows: range,
    first: int,
    get: Get = _rows_of,
) -> Iterator[Tile]:
    """Yield some rows of a batch, whose first row has the number `first`.

    `tables` give the codes of the labelled features, then of the target, unless it has them.
    """
    block, S = decoded.block, None
    assert block is not None
    if schema.n_sparse:
        starts, columns, values = (get(each, _EVERY_ROW) for each in block.X)
        S = SparseRows(starts, columns - np.uint32(schema.first_index or 0), values)
    carried = {need: get(decoded.carried[need], _EVERY_ROW) for need in schema.carried}
    for span in cut(rows, even_size(len(rows), tile_rows(schema.row_bytes))):
        part = slice(span.start, span.stop)
        y, weight = get(block.y, part), get(block.weight, part)
        X: Any = get(block.X, part) if S is None else S.take(every_row(span.stop)[part])
        if schema.levels and tables:
            X = X if X.flags.owndata else X.copy()
            recode(X, dict(zip(schema.levels, tables, strict=False)))
        if schema.target_levels is not None and tables:
            recode(y := y.copy(), {0: tables[-1]})
        others = {need: column[part] for need, column in carried.items()}
        tile = Tile.whole(schema, X, y, weight, first + span.start, others)
        yield tile if block.empty is None else tile.with_extra(EMPTY, get(block.empty, part))
