"""Write any source to a zarr store: in parallel where each row's place is known beforehand."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd import thresholds
from dgd.data.appending import aligned, extended, kept_columns
from dgd.data.categories import DropLevels, Recode, all_levels
from dgd.data.census import in_sequence
from dgd.data.intake import Intake, begin_intake
from dgd.engine.assignment import Work
from dgd.engine.lazy import require_same_count
from dgd.engine.leases import one_call
from dgd.engine.reach import must_write_here
from dgd.engine.runner import Runner
from dgd.formats.zarr.transaction import Transaction, begin_transaction
from dgd.formats.zarr.writer import Destination
from dgd.rows import Grid, Layout, Read, Schema, Source, Tile, View
from dgd.rows.views import parts_of
from dgd.storage.location import Location
from dgd.values.fields import Form, Need

Written = tuple[Destination, tuple[int, int], Schema]  # with its rows and entries, and last levels
Begin = Callable[[Schema, int], Destination]  # takes about how many rows there are


@one_call()
def write_zarr(
    source: Source, location: Location, mode: str, chunk_rows: int | None, compress: bool
) -> None:
    """Write the rows of `source` as one transaction. The options are those of `to_zarr`."""
    if chunk_rows is not None and not (isinstance(chunk_rows, Integral) and chunk_rows > 0):
        raise ValueError(f"chunk_rows must be a positive integer, not {chunk_rows!r}.")
    with (
        begin_transaction(location, mode) as transaction,
        begin_intake(source, transaction) as intake,
    ):
        stored = transaction.existing.schema if transaction.existing else None
        source = aligned(source, stored) if stored else source
        kept, formats = kept_columns(source, transaction)
        dates = (Need(name, Form.TIME, date_format) for name, date_format in formats.items())
        source = source.carrying([*map(Need, kept), *dates])

        def begin(schema: Schema, n_rows: int) -> Destination:
            options = chunk_rows and int(chunk_rows), compress, kept
            return replace(transaction.destination(schema, n_rows, *options), date_formats=formats)

        occurs = source.schema.every_level_occurs
        if all_levels(source.schema):
            if any(step.prunes for step in parts_of(source)[1]):  # so that pruning does not show
                source = source.indexed()
                source = View.of(source, DropLevels.absent_from(source))
            source = View.of(source, Recode(all_levels(stored) if stored else {}))
        write = _in_sequence if source.scan() or source.schema.n_sparse else _in_parallel
        destination, ends, schema = write(source, transaction, intake, begin)
        schema = schema.changed(every_level_occurs=occurs)
        transaction.commit(
            destination, ends, extended(stored, schema) if stored else schema, intake.ledger()
        )


def _in_sequence(source: Source, transaction: Transaction, intake: Intake, begin: Begin) -> Written:
    """Write the tiles one after another, as a scan and sparse rows require."""
    tiles, first = intake.watching(in_sequence(source, title="writing")), list[Tile]()
    for tile in tiles:  # enough to tell whether all is less than a chunk
        first.append(tile)
        if sum(each.nbytes for each in first) > 2 * thresholds.CHUNK_BYTES:
            break
    schema = first[0].schema if first else source.schema
    destination = begin(schema, sum(map(len, first)))
    return destination, destination.write_rows(transaction.old_rows, chain(first, tiles)), schema


def _in_parallel(source: Source, transaction: Transaction, intake: Intake, begin: Begin) -> Written:
    """Write the chunks side by side, each by one task."""
    source = source.indexed()
    counts = intake.count_rows(source)
    n_rows, old_rows = int(counts.sum()), transaction.old_rows
    destination = begin(source.schema, n_rows)
    if n_rows:
        total = Grid.even(old_rows + n_rows, destination.chunk_rows)
        chunks = total.part(old_rows // destination.chunk_rows, len(total))
        here = source.layout().in_process or must_write_here(
            transaction.location, transaction.staging
        )
        with Runner(source, in_process=here, title="writing") as runner:
            work = partial(
                _work, runner.send(destination.write_rows), old_rows, runner.layout, counts
            )
            shares = runner.divide("write", chunks)
            runner.run("write", list(map(work, _at_blocks(chunks, shares, old_rows, counts))))
    return destination, (old_rows + n_rows, 0), source.schema


def _at_blocks(
    chunks: Grid, shares: list[Grid], old_rows: int, counts: NDArray[np.int64]
) -> list[Grid]:
    """Move each share to just after a block's start, if one is near.

    A task that begins inside a row group or a compressed chunk decodes it from the top.
    """
    starts = old_rows + counts.cumsum() - counts
    cuts = {0, len(chunks)}
    for share in shares[1:]:
        row = share.starts[0]
        at = int(starts.searchsorted(row))
        nearest = min(starts[at - 1 : at + 1].tolist(), key=lambda start: abs(start - row))
        row = nearest if abs(nearest - row) < share.n_rows // 3 else row
        cuts.add(bisect_left(chunks.starts, row))
    return [chunks.part(*ends) for ends in pairwise(sorted(cuts))]


def _work(
    write: Callable[..., Any],
    old_rows: int,
    layout: Layout,
    counts: NDArray[np.int64],
    chunks: Grid,
) -> Work:
    """Return the work that fills `chunks` of the store, with the source's spans that it reads."""
    first = max(chunks.starts[0], old_rows)
    wanted = range(first - old_rows, chunks.stop - old_rows)
    if layout.unfiltered:
        spans, skip, expected = layout.blocks.clip(wanted), 0, len(wanted)
    else:
        ends = counts.cumsum()
        low, high = map(int, np.searchsorted(ends, (wanted.start, wanted.stop - 1), side="right"))
        spans = layout.blocks.part(low, high + 1)
        skip = wanted.start - int(ends[low] - counts[low])
        expected = int(counts[low : high + 1].sum())
    rows = partial(_rows, spans, range(skip, skip + len(wanted)), expected)
    return partial(_write, write, first, rows), spans


def _write(write: Callable[..., Any], first_row: int, rows: partial, read: Read) -> None:
    write(first_row, rows(read))


def _rows(spans: Grid, wanted: range, expected: int, read: Read) -> Iterator[Tile]:
    """Yield the rows at the positions `wanted` among those that `spans` hold."""
    seen = 0
    for tile in chain.from_iterable(map(read, spans)):
        yield tile.select(slice(max(wanted.start - seen, 0), max(wanted.stop - seen, 0)))
        seen += len(tile)
    require_same_count(seen, expected)
