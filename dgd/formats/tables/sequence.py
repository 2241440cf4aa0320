"""Read a table from front to back in this process, without an index, and keep nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from dask.system import CPU_COUNT

from dgd.formats.tables.decoding import tiles_of
from dgd.formats.tables.index import files_of
from dgd.formats.tables.reading import PieceReader
from dgd.formats.tables.table import Piece, Place, Work, results_of
from dgd.formats.tables.unindexed import placed
from dgd.rows import Floats, Schema, Tile
from dgd.values.column import Column

Coding = Callable[[Sequence[Column]], tuple[Schema, Sequence[Floats]]]  # for a batch's values


@dataclass(frozen=True)
class _Places:
    """Says where the rows of one batch are."""

    first: int
    within: Place
    files: list[tuple[Any, int]]  # each with the number of its first row

    def __call__(self, row: int) -> str:
        return self.within(int(row) - self.first)


def tiles_in_order(reads: PieceReader, pieces: Sequence[Piece], coding: Coding) -> Iterator[Tile]:
    """Yield the tiles, while threads decode the next few batches."""
    request = reads.request(reads.decoder.request(reads.needs))
    n_pruned = list(accumulate((piece.n_rows or 0) * piece.pruned for piece in pieces))

    def decode(at: int, work: Work) -> Any:
        return at, *placed(reads, work())

    works = (
        partial(decode, at, work)
        for at, piece in enumerate(pieces)
        if not piece.pruned
        for work in reads.table.batches(request, piece)
    )
    n_read, latest = 0, None
    for at, decoded, place in results_of(works, None, CPU_COUNT):
        first, n_read = n_read + n_pruned[at], n_read + decoded.n_rows
        if at != latest:
            latest, files = at, list(files_of(reads.table, pieces[at], first))
        if decoded.n_rows:
            schema, tables = coding(decoded.distinct)
            schema = schema.changed(place_of_row=_Places(first, place, files))
            yield from tiles_of(schema, decoded, tables, range(decoded.n_rows), first)
