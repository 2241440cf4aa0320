"""Write any source to a zarr store, in parallel, with each chunk written by one task."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from numbers import Integral

import numpy as np

from dgd.core.errors import DataError, listing
from dgd.core.grid import Grid
from dgd.core.schema import Schema
from dgd.core.source import Read, Reading, Source
from dgd.core.tile import Tile
from dgd.data.census import count_rows
from dgd.data.steps import Reorder
from dgd.data.views import View
from dgd.engine.lazy import require_same_count
from dgd.engine.runner import Runner, Work
from dgd.formats import zarr_transaction
from dgd.formats.location import Location
from dgd.formats.zarr_writer import Destination


def write_zarr(
    source: Source, location: Location, mode: str, chunk_rows: int | None, compress: bool
) -> None:
    if chunk_rows is not None and not (isinstance(chunk_rows, Integral) and chunk_rows > 0):
        raise ValueError(f"chunk_rows must be a positive integer, not {chunk_rows!r}.")
    with zarr_transaction.begin(location, mode) as transaction:
        if transaction.existing:
            source = _aligned(source, transaction.existing.schema)
        counts = count_rows(source)
        n_rows, old_rows = int(counts.sum()), transaction.old_rows
        destination = transaction.destination(
            source.schema, n_rows, chunk_rows and int(chunk_rows), compress
        )
        if n_rows:
            total = Grid.even(old_rows + n_rows, destination.chunk_rows)
            chunks = total.part(old_rows // destination.chunk_rows, len(total))
            with Runner(source, in_process=location.in_process) as runner:
                plan = _Plan(runner, counts, destination, transaction.existing, old_rows)
                runner.run("write", [plan.work(part) for part in runner.divide("write", chunks)])
        transaction.commit(destination, n_rows)


class _Plan:
    """Finds the source rows that fill given chunks of the store."""

    def __init__(
        self,
        runner: Runner,
        counts: np.ndarray,
        destination: Destination,
        existing: Source | None,
        old_rows: int,
    ) -> None:
        self._layout, self._counts, self._ends = runner.layout, counts, counts.cumsum()
        self._destination, self._existing, self._old_rows = destination, existing, old_rows

    def work(self, chunks: Grid) -> Work:
        first = chunks.starts[0]
        carried = range(first, self._old_rows)  # the old rows of a chunk that is being completed
        wanted = range(max(first - self._old_rows, 0), chunks.stop - self._old_rows)
        if self._layout.dense_numbers:
            spans, skip, expected = self._layout.blocks.clip(wanted), 0, len(wanted)
        else:
            low, high = np.searchsorted(self._ends, (wanted.start, wanted.stop - 1), side="right")
            spans = self._layout.blocks.part(int(low), int(high) + 1)
            skip = wanted.start - int(self._ends[low] - self._counts[low])
            expected = int(self._counts[low : high + 1].sum())
        old = partial(_old_rows, self._existing if carried else None, carried)
        new = partial(_new_rows, spans, range(skip, skip + len(wanted)), expected)
        return partial(_write, self._destination, first, old, new), spans


def _write(
    destination: Destination, first_row: int, old: partial, new: partial, read: Read
) -> None:
    destination.write_chunks(first_row // destination.chunk_rows, chain(old(), new(read)))


def _old_rows(existing: Source | None, rows: range) -> Iterator[Tile]:
    if existing is not None:
        with existing.reader(Reading([rows])) as read:
            yield from read(rows)


def _new_rows(spans: Grid, wanted: range, expected: int, read: Read) -> Iterator[Tile]:
    """The rows at the positions `wanted` among those that `spans` hold."""
    seen = 0
    for tile in chain.from_iterable(map(read, spans)):
        yield tile.select(slice(max(wanted.start - seen, 0), max(wanted.stop - seen, 0)))
        seen += len(tile)
    require_same_count(seen, expected)


def _aligned(source: Source, stored: Schema) -> Source:
    """`source` with its columns in the store's order."""
    given = source.schema
    if given.names and stored.names and given.names != stored.names:
        if extra := sorted(set(given.names) - set(stored.names)):
            raise DataError(f"The store has no column {listing(extra)}. Leave it out to append.")
        source = View.of(source, Reorder(given.positions(stored.names), stored.names))
    if _outline(source.schema) != _outline(stored):
        raise DataError(
            f"The store has {_outline(stored)}, but the new rows have {_outline(source.schema)}."
        )
    if given.target_names and stored.target_names and given.target_names != stored.target_names:
        raise DataError(
            f"The store's target is {listing(stored.target_names)}, but that of the new rows is "
            f"{listing(given.target_names)}."
        )
    return source


def _outline(schema: Schema) -> str:
    weights = "weights" if schema.weighted else "no weights"
    return f"{schema.n_features} features, {schema.n_targets} targets and {weights}"
