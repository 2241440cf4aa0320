"""Divide files into pieces, by their sizes and footers, and prune what a condition cannot match."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dgd import thresholds
from dgd.formats.files.csv_cuts import MOST_LINES_IN_A_CELL
from dgd.formats.tables.table import Part, Piece
from dgd.rows.source import Bounds, Condition

_FEWEST_CUTS, _MOST_BATCHES = 32, 16  # of all text; and in one piece of it
_MOST_JOINED_BYTES = 2**27


def may_match(conditions: Sequence[Condition], bounds: Callable[[str], Bounds | None]) -> bool:
    return all(condition.may_keep(bounds) for condition in conditions)


def text_piece_bytes(total_bytes: int, line_bytes: int) -> int:
    """Return how much text makes a piece: enough to dwarf the lines that finding a cut may read."""
    batch = thresholds.CSV_PIECE_BYTES
    n_batches = min(total_bytes // batch // _FEWEST_CUTS, _MOST_BATCHES)
    return batch * max(n_batches, 4 * MOST_LINES_IN_A_CELL * line_bytes // 2**22, 1)


def byte_ranges(whole: Part, size: int, most: int) -> list[Piece]:
    """Cut a text file into even ranges of bytes."""
    if size <= most + most // 2:
        return [Piece((whole,), size)]
    step = -(-size // -(-size // most))
    starts = range(0, size, step)
    return [Piece((whole._replace(start=at, stop=at + step),), step) for at in starts]


def row_groups(whole: Part, parquet: Any, wanted: Callable[[int], bool]) -> Iterator[Piece]:
    """Yield a piece for each row group that has rows."""
    first = 0
    for group, (n_rows, size) in enumerate(parquet.row_groups()):
        if n_rows:
            part = Part(whole.file, whole.version, group, group + 1, first, n_rows)
            yield Piece((part,), size, n_rows, not wanted(group))
        first += n_rows


def joined(pieces: Iterable[Piece], n_rows: int) -> Iterator[Piece]:
    """Join row groups into pieces of about `n_rows`, and all pruned neighbours into one."""
    run: list[Piece] = []
    total = size = 0
    for piece in pieces:
        if run and not (
            total
            and piece.n_rows
            and piece.pruned == run[0].pruned
            and (piece.pruned or (total + piece.n_rows <= n_rows and size < _MOST_JOINED_BYTES))
        ):
            yield _one(run, size, total)
            run, total, size = [], 0, 0
        run.append(piece)
        total, size = total + (piece.n_rows or 0), size + piece.size
    if run:
        yield _one(run, size, total)


def _one(run: Sequence[Piece], size: int, total: int) -> Piece:
    parts = list(run[0].parts)
    for (part,) in (piece.parts for piece in run[1:]):
        if (last := parts[-1]).file == part.file:
            n_rows = (last.n_rows or 0) + (part.n_rows or 0)
            parts[-1] = last._replace(stop=part.stop, n_rows=n_rows)
        else:
            parts.append(part)
    return replace(run[0], parts=tuple(parts), size=size, n_rows=total or None)
