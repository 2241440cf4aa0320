"""Count a table's rows and find its levels, piece by piece. Then any task can read any rows."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

from dgd import thresholds, unique
from dgd.errors import DataError
from dgd.formats.tables.decoding import Decoded, tiles_of
from dgd.formats.tables.levels import Cells, CodeTable, RowCodes, tables_of
from dgd.formats.tables.reading import Cursor, PieceReader
from dgd.formats.tables.table import Memo, Piece, Table
from dgd.rows import Grid, Layout, Read, Reading, Schema, Source, Tile
from dgd.rows.grid import even_size
from dgd.values.fields import Need

_MOST_BATCHES, _FEWEST_PIECES = 16, 8


@dataclass
class Census:
    """The rows of each piece, and the cells of each labelled column."""

    cells: list[Cells]
    n_rows: Counter[int] = field(default_factory=Counter)
    has_empty_rows: bool = False

    @classmethod
    def zero(cls, labelled: Sequence[str]) -> Self:
        return cls(list(map(Cells, labelled)))

    def add(self, counted: Any) -> None:
        piece, decoded = counted
        self.n_rows[piece] += decoded.n_rows
        self.has_empty_rows |= decoded.has_empty_rows
        for cells, distinct in zip(self.cells, decoded.distinct, strict=False):
            cells.add(distinct)

    def merge(self, other: Self) -> None:
        self.n_rows.update(other.n_rows)
        self.has_empty_rows |= other.has_empty_rows
        for cells, theirs in zip(self.cells, other.cells, strict=True):
            cells.merge(theirs)


def is_large(n_rows: int, total_rows: int, batch_rows: int) -> bool:
    """Tell whether a piece is too much for one block: for memory, or to keep all threads busy."""
    share = max(total_rows // _FEWEST_PIECES, 2 * batch_rows)
    return n_rows > min(share, _MOST_BATCHES * batch_rows)


def working_bytes(reader: PieceReader, pieces: Sequence[Piece]) -> int:
    """Return what one task holds while it reads: a few forms of a batch, and what it fetched."""
    largest = max((piece.size for piece in pieces), default=0)
    remote = reader.table.files and not reader.table.files[0].location.is_local
    batch = min(thresholds.PARQUET_PIECE_BYTES, 4 * largest or thresholds.PARQUET_PIECE_BYTES)
    return 3 * batch * reader.threads + (min(largest, 2**26) if remote else 0)


class Index(unique.Unique):
    """Where each piece's rows are, and the code of each labelled cell."""

    def __init__(
        self,
        table: Table,
        pieces: Sequence[Piece],
        rows: Grid,
        tables: Mapping[str, CodeTable],
        empty_rows: bool,
    ) -> None:
        super().__init__()
        self.table, self.pieces, self.rows, self.tables = table, pieces, rows, tables
        self.empty_rows = empty_rows

    def arguments(self) -> tuple[Any, ...]:
        return self.table, self.pieces, self.rows, self.tables, self.empty_rows

    def place(self, row: int) -> str:
        at = bisect_right(self.rows.starts, row) - 1
        return self.table.place(self.pieces[at], int(row) - self.rows.starts[at], self.empty_rows)

    def blocks(self, row_bytes: int, batch_rows: int) -> tuple[Grid, set[int]]:
        """Return the blocks, and which pieces they cut. Pruned rows have blocks of their own."""
        spans = list(zip(self.pieces, self.rows, strict=True))
        total = sum(len(rows) for piece, rows in spans if not piece.pruned)
        starts, large, room = list[int](), set[int](), 0
        for at, (piece, rows) in enumerate(spans):
            if not piece.pruned and is_large(len(rows), total, batch_rows):
                starts += rows[:: even_size(len(rows), batch_rows)]
                large.add(at)
                room = 0
            elif piece.pruned or len(rows) > room:
                starts.append(rows.start)
                room = 0 if piece.pruned else thresholds.BLOCK_BYTES // row_bytes - len(rows)
            else:
                room -= len(rows)
        return Grid(starts, self.rows.stop), large


def files_of(table: Table, piece: Piece, first: int) -> Iterator[tuple[Any, int]]:
    """Yield the files that begin in a piece, each with the number of its first row."""
    for part in piece.parts:
        yield table.files[part.file], first - part.first_row
        first += part.n_rows or 0


class Places:
    """Says where in the files a row is. It is pickled without the index, which tasks have."""

    def __init__(self, index: Index) -> None:
        self._token, self._memo = index.token, Memo(index=index)

    def __call__(self, row: int) -> str:
        index = unique.find(self._token)
        return index.place(row) if index else f"row {row}"

    @property
    def files(self) -> list[tuple[Any, int]]:
        """Each file, with the number of its first row."""
        if "files" not in self._memo:
            index, found = unique.find(self._token), dict[int, tuple[Any, int]]()
            for piece, first in zip(index.pieces, index.rows.starts, strict=True):
                for each in files_of(index.table, piece, first):
                    found.setdefault(id(each[0]), each)
            self._memo["files"] = list(found.values())
        return self._memo["files"]


@dataclass(frozen=True)
class Indexed(Source):
    """The rows of a table that has an index."""

    schema: Schema
    pieces: PieceReader
    index: Index
    arrangement: Layout
    large: set[int]  # the pieces that have several blocks
    digests: Any
    origin: Source  # the same rows, which can be asked for other columns

    @property
    def files(self) -> Sequence[Any]:  # type: ignore[override]
        return self.index.table.files

    @cached_property
    def is_local(self) -> bool:
        return all(file.location.is_local for file in self.files)

    def layout(self) -> Layout:
        return self.arrangement

    def identity(self) -> Any:
        return self.digests()

    def carrying(self, needs: Sequence[Need]) -> Source:
        same = tuple(needs) == self.schema.carried
        return self if same else self.origin.carrying(needs).indexed()

    def part(self, spans: Sequence[range] | Grid) -> Any:
        return _Excerpt(self.schema, self, spans) if self.arrangement.in_process else self

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[Read]:
        spans, cursor = list(reading.spans), Cursor(self.pieces, RowCodes(self.index.tables))
        whole = range(spans[0].start, spans[-1].stop) if spans else range(0)
        whole = whole if len(whole) == sum(map(len, spans)) else range(0)
        try:
            yield partial(self._read, cursor, reading, whole)
        except DataError:
            cursor.close()  # which names a file whose change may be the cause
            raise
        cursor.close()

    def _read(self, cursor: Cursor, reading: Reading, whole: range, span: range) -> Iterator[Tile]:
        """Yield the tiles of `span`, which is among the rows `whole` that the task reads."""
        index, reader = self.index, self.pieces
        for at in index.rows.overlapping(span) if span else ():
            piece, own = index.pieces[at], index.rows[at]
            if piece.pruned:
                continue
            rows = range(max(span.start - own.start, 0), min(span.stop, own.stop) - own.start)
            others_too = at in self.large and not whole.start <= own.start < own.stop <= whole.stop
            # Of a local file, a glance at the first rows reads no more than those.
            glance = self.is_local and at not in self.large and 4 * rows.stop < len(own)
            if piece.n_rows is None or others_too or (reading.again() and not glance):
                reader.keep(piece)
            if (stored := reader.stored(piece)) is None:
                for first, decoded in cursor.read(piece, rows):
                    part = _part(rows, first, decoded)
                    yield from tiles_of(self.schema, decoded, (), part, own.start + first)
                continue
            get, first = reader.kept.spill.get, 0
            for decoded in stored:
                if part := _part(rows, first, decoded):
                    tables = tables_of(index.tables.values(), get(decoded.distinct))
                    yield from tiles_of(self.schema, decoded, tables, part, own.start + first, get)
                first += decoded.n_rows


def _part(rows: range, first: int, decoded: Decoded) -> range:
    """Return which of a batch's rows are among `rows`, if it begins at `first`."""
    return range(max(rows.start - first, 0), min(rows.stop - first, decoded.n_rows))


@dataclass(frozen=True)
class _Excerpt(Source):
    """Rows that only this process can read. They are pickled themselves, for a task elsewhere."""

    schema: Schema
    source: Any  # or, once pickled, the tiles
    spans: Sequence[range] | Grid

    def layout(self) -> Layout:
        return self.source.layout()

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        if isinstance(self.source, Source):
            return self.source.reader(reading)
        return nullcontext(lambda span: (tile.within(span) for tile in self.source))

    def __getstate__(self) -> dict[str, Any]:
        with self.reader(Reading(self.spans)) as read:
            return vars(self) | {"source": [tile for span in self.spans for tile in read(span)]}
