"""Passes over a table that has no index: the one that makes it, and one that needs none."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from dgd.formats.tables.decoding import Decoded, tiles_of
from dgd.formats.tables.index import working_bytes
from dgd.formats.tables.reading import PieceReader
from dgd.formats.tables.table import Batch, Memo, Piece, Place
from dgd.rows import Grid, Layout, Read, Reading, Schema, Source, Tile
from dgd.stats.counts import Gaps


@dataclass(frozen=True)
class Unindexed(Source):
    """A block for each piece, with as many rows as it is likely to have."""

    schema: Schema
    reads: PieceReader
    pieces: Sequence[Piece]
    in_process: bool
    gaps: Memo  # by piece, as far as this process has read them

    @property
    def files(self) -> Sequence[Any]:  # type: ignore[override]
        return self.reads.table.files

    def layout(self) -> Layout:
        working = working_bytes(self.reads, self.pieces)
        return Layout(self._blocks, self._blocks, working, self.in_process, True, unfiltered=False)

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    @cached_property
    def _blocks(self) -> Grid:
        row_bytes = self.reads.decoder.selection.schema.row_bytes
        return Grid.of_sizes(each.n_rows or each.size // row_bytes + 1 for each in self.pieces)

    def _read(self, span: range) -> Iterator[Any]:
        for at in self._blocks.overlapping(span):
            yield from self._of_piece(at)

    def _of_piece(self, at: int) -> Iterator[Tile]:
        reads, gaps = self.reads, Gaps()
        request = reads.decoder.request(reads.needs)
        for decoded, place in reads.batches(self.pieces[at], request, partial(placed, reads)):
            schema = self.schema.changed(place_of_row=place)
            for tile in tiles_of(schema, decoded, (), range(decoded.n_rows), 0):
                gaps.add(tile)
                yield tile
        self.gaps[at] = gaps


@dataclass(frozen=True)
class Counting(Unindexed):
    """Yields what a `Census` adds, in place of tiles. With `keeps`, parsed text is kept."""

    keeps: bool

    def _of_piece(self, at: int) -> Iterator[Any]:
        reads, piece = self.reads, self.pieces[at]
        batches: Iterator[Decoded]
        if (stored := reads.blocks(piece)) is not None:
            batches = (d._replace(distinct=reads.kept.spill.get(d.distinct)) for d in stored)
        elif self.keeps and piece.n_rows is None and not reads.kept.is_full:
            batches = reads.keeping(piece)
        else:
            batches = reads.distinct(piece)
        return ((at, decoded) for decoded in batches)


def placed(reads: PieceReader, batch: Batch) -> tuple[Decoded, Place]:
    """Decode a batch, and return it with the function that says where its rows are."""
    return reads.decoder.decode(reads.needs, True, batch), batch.place
