"""Read a table's pieces wherever a task runs, and keep there those that will be read again."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from typing import Any

from dgd.errors import DataError
from dgd.formats.tables.decoding import Block, Decoded, Decoder
from dgd.formats.tables.spill import NoRoom, SpillFile, disk_is_nearly_full
from dgd.formats.tables.table import Batch, Piece, Request, Table, results_of
from dgd.formats.tables.uses import Coder
from dgd.unique import Unique
from dgd.values.fields import Need


class KeptPieces(Unique):
    """The decoded pieces of one version of a table. Each process has its own."""

    def __init__(self) -> None:
        super().__init__()
        self.spill, self.is_full = SpillFile(), False
        self.found: dict[Any, list[Any]] = {}  # for each batch of a piece
        self.locks: defaultdict[Piece, Lock] = defaultdict(Lock)

    def has_room(self) -> bool:
        """Tell whether to keep more. Once the disk was full, the answer stays no."""
        if disk_is_nearly_full():
            self.is_full = True
        return not self.is_full

    def put(self, value: Any) -> Any:
        """Store a value, unless the disk is full."""
        try:
            return self.spill.put(value) if self.has_room() else None
        except NoRoom:
            self.is_full = True
            return None


@dataclass(frozen=True)
class PieceReader:
    """Decodes the pieces of a table, with some other columns beside those that have a role."""

    table: Table
    decoder: Decoder
    needs: Sequence[Need]
    kept: KeptPieces
    batch_rows: int
    threads: int = 1  # for one piece

    def request(self, request: Request) -> Request:
        return replace(request, batch_rows=self.batch_rows, threads=self.threads > 1)

    def batches(
        self, piece: Piece, request: Request, then: Callable[[Batch], Any]
    ) -> Iterator[Any]:
        """Yield `then` of each batch."""
        return results_of(self.table.batches(self.request(request), piece), then, self.threads)

    def distinct(self, piece: Piece) -> Iterator[Decoded]:
        """Yield the batches' sizes and labelled values, and read no other column."""
        names = self.decoder.labelled
        request = Request(names, labels=names, empty_rows=self.decoder.empty_rows)
        larger = replace(self, batch_rows=4 * self.batch_rows)  # codes take little room
        return larger.batches(piece, request, self.decoder.distinct)

    def stored(self, piece: Piece) -> list[Decoded] | None:
        """Return the batches as the spill file has them, if it has all that is needed."""
        found = [self.kept.found.get(self._key(piece, each)) for each in (None, *self.needs)]
        if None in found:
            return None
        return [
            decoded._replace(carried=dict(zip(self.needs, columns, strict=True)))
            for decoded, *columns in zip(*found, strict=True)
        ]

    def blocks(self, piece: Piece) -> list[Decoded] | None:
        """Return the stored batches, without any other column."""
        return self.kept.found.get(self._key(piece, None))

    def keep(self, piece: Piece) -> None:
        """Store what is not stored yet, if there is room."""
        with self.kept.locks[piece]:
            if self.stored(piece) is None and self.kept.has_room():
                for _ in self.keeping(piece):
                    if self.kept.is_full:
                        break

    def keeping(self, piece: Piece) -> Iterator[Decoded]:
        """Yield the batches with whatever is not stored yet, and store that."""
        kept, with_block = self.kept, self.blocks(piece) is None
        needs = list(self.needs)
        if with_block and piece.n_rows is None:  # so that text is parsed once
            needs += map(Need, self.decoder.selection.kept)
        needs = [need for need in dict.fromkeys(needs) if self._key(piece, need) not in kept.found]
        blocks, columns = list[Decoded](), {need: list[Any]() for need in needs}
        request = self.decoder.request(needs, with_block)
        for decoded in self.batches(
            piece, request, partial(self.decoder.decode, needs, with_block)
        ):
            if decoded.block and (stored := kept.put([list(decoded.block), decoded.distinct])):
                block, distinct = Block(*stored[0]), stored[1]
                blocks.append(decoded._replace(block=block, distinct=distinct, carried={}))
            for need, column in decoded.carried.items():
                columns[need].append(kept.put(column))
            yield decoded
        if not kept.is_full:  # so none of the batches is missing
            kept.found |= {self._key(piece, need): each for need, each in columns.items()}
            kept.found |= {self._key(piece, None): blocks} if with_block else {}

    def _key(self, piece: Piece, need: Need | None) -> Any:
        """Return the name of a piece's blocks, or of another of its columns."""
        if piece.n_rows is None:
            return piece, self.decoder.empty_rows, need or self.decoder.key
        # Which row groups make a batch depends on the columns, so those go together.
        return piece, self.decoder.key, tuple(self.needs), need


class Cursor:
    """Reads rows that are not kept. It goes on in a piece, rather than begin it again."""

    def __init__(self, reader: PieceReader, codes: Coder) -> None:
        self._reader, self._codes = reader, codes
        self._piece: Piece | None = None
        self._batches: Any = None
        self._first = 0  # of the latest batch
        self._latest: Any = None

    def read(self, piece: Piece, rows: range) -> Iterator[tuple[int, Decoded]]:
        """Yield the batches that hold `rows`, each with its first row in the piece."""
        reader = self._reader
        if self._piece is not piece or rows.start < self._first:
            self.close()
            # With threads, a batch is decoded before it is known to be wanted.
            then = self._decode if reader.threads > 1 else _same
            self._piece = piece
            self._batches = reader.batches(piece, reader.decoder.request(reader.needs), then)
        while self._first < rows.stop:
            if (latest := self._latest or next(self._batches, None)) is None:
                raise DataError(f"{reader.table} has fewer rows than before. Run the call again.")
            if (stop := self._first + latest.n_rows) > max(rows.start, self._first):
                self._latest = latest if isinstance(latest, Decoded) else self._decode(latest)
                yield self._first, self._latest
            if stop > rows.stop:
                return
            self._first, self._latest = stop, None

    def close(self) -> None:
        """End the piece, and raise if its files have changed."""
        piece, at_end = self._piece, self._piece and self._piece.n_rows == self._first
        self._piece, self._first, self._latest = None, 0, None
        if at_end:  # each file is checked after its last batch
            next(self._batches, None)
        elif piece is not None:
            self._batches.close()
            self._reader.table.require_unchanged(piece)

    def _decode(self, batch: Batch) -> Decoded:
        reader = self._reader
        return reader.decoder.decode(reader.needs, True, batch, self._codes)


def _same(batch: Batch) -> Batch:
    return batch
