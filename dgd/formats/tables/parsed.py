"""Rows that were parsed once, for the passes that follow."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dgd import thresholds
from dgd.formats.tables.spill import Spilled
from dgd.formats.tables.table import Place
from dgd.formats.tables.uses import recode
from dgd.rows import Array, Floats, Grid, Layout, Read, Reading, Schema, Source, SparseRows, Tile
from dgd.rows.grid import cut
from dgd.rows.tile import EMPTY, every_row, tile_rows
from dgd.values.column import Column
from dgd.values.fields import Need


@dataclass
class Places:
    """Says where in the files a row is, from each piece's first row and its own places."""

    starts: list[int] = field(default_factory=list)
    within: list[Place] = field(default_factory=list)
    files: list[tuple[Any, int]] = field(default_factory=list)  # each with its first row

    def add(self, first: int, place: Place, file: Any) -> None:
        self.starts.append(first)
        self.within.append(place)
        if not self.files or self.files[-1][0] is not file:
            self.files.append((file, first))

    def __call__(self, row: int) -> str:
        index = bisect_right(self.starts, row) - 1
        return self.within[index](row - self.starts[index])


class Block(NamedTuple):
    """The numbers of one piece. A labelled column holds indices into that piece's own values."""

    X: Any  # an array, or a list of the three arrays of `SparseRows`
    y: Floats
    weight: Floats | None
    empty: Array | None = None


def tiles_of(
    schema: Schema,
    block: Block,
    tables: Sequence[Floats],
    carried: Mapping[Need, Column],
    rows: range,
    first: int,
    get: Callable[[Any, slice], Any] = lambda values, rows: (
        None if values is None else values[rows]
    ),
) -> Iterator[Tile]:
    """Yield some rows of a block, numbered from `first`.

    `tables` give the codes of the labelled features, then of the target. `carried` has just
    these rows.
    """
    S = None
    if schema.n_sparse:
        starts, columns, values = (get(each, slice(None)) for each in block.X)
        S = SparseRows(starts, columns - np.uint32(schema.first_index or 0), values)
    n_tiles = -(-len(rows) // tile_rows(schema.row_bytes))
    for span in cut(rows, -(-len(rows) // max(n_tiles, 1)) or 1):
        part, done = slice(span.start, span.stop), span.start - rows.start
        y, weight = get(block.y, part), get(block.weight, part)
        X: Any = get(block.X, part) if S is None else S.take(every_row(span.stop)[part])
        if schema.levels:
            X = X if X.flags.owndata else X.copy()
            for position, table in zip(schema.levels, tables, strict=False):
                recode(X, position, table)
        if schema.target_levels is not None:
            recode(y := y.copy(), 0, tables[-1])
        others = {need: column[done : done + len(span)] for need, column in carried.items()}
        tile = Tile.whole(schema, X, y, weight, first + done, others)
        yield tile if block.empty is None else tile.with_extra(EMPTY, get(block.empty, part))


@dataclass(frozen=True)
class Parsed(Source):
    schema: Schema
    blocks: Spilled  # each a `Block` as a list
    digests: Callable[[], Any] | None
    tables: Spilled | None = None  # for each block
    columns: Mapping[Need, Spilled] = field(default_factory=dict)
    origin: Source | None = None  # the same rows, which can be read again for other columns

    def layout(self) -> Layout:
        blocks = self.blocks.grid.coarsen(thresholds.BLOCK_BYTES // self.schema.row_bytes)
        return Layout(blocks, blocks, in_process=True)

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def identity(self) -> Any:
        return self.digests and self.digests()

    def carrying(self, needs: Sequence[Need]) -> Source:
        same = self.origin is None or tuple(needs) == self.schema.carried
        return self if same else self.origin.carrying(needs).indexed()  # type: ignore[union-attr]

    def part(self, spans: Sequence[range] | Grid) -> Self:
        return replace(
            self,
            blocks=self.blocks.part(spans),
            tables=self.tables and self.tables.part(spans),
            columns={need: each.part(spans) for need, each in self.columns.items()},
            digests=None,
            origin=None,
        )

    def _read(self, span: range) -> Iterator[Tile]:
        blocks, first = self.blocks, span.start
        for stored, part in blocks.within(span):
            rows = range(first, first + part.stop - part.start)
            tables = _gathered(self.tables, rows, whole=True)[0] if self.tables else ()
            carried = {
                need: Column.joined(_gathered(each, rows)) for need, each in self.columns.items()
            }
            within = range(part.start, part.stop)
            yield from tiles_of(
                self.schema, Block(*stored), tables, carried, within, first, blocks.spill.get
            )
            first = rows.stop


def _gathered(spilled: Spilled, span: range, whole: bool = False) -> list[Any]:
    get = spilled.spill.get
    return [get(stored) if whole else get(stored, rows) for stored, rows in spilled.within(span)]
