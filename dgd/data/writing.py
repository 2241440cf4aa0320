"""Write any source to a zarr store: in parallel where each row's place is known beforehand."""

import hashlib
import json
from collections.abc import Iterator
from functools import partial
from itertools import chain
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from dgd import thresholds
from dgd.data.categories import Recode
from dgd.data.census import count_rows, in_sequence, is_stream
from dgd.data.steps import Renumber, Reorder
from dgd.engine.assignment import Work
from dgd.engine.lazy import require_same_count
from dgd.engine.runner import Runner
from dgd.errors import DataError, listing
from dgd.formats.files.stream import Stream
from dgd.formats.zarr.transaction import Transaction, begin_transaction
from dgd.formats.zarr.writer import Destination
from dgd.rows import Grid, Layout, Read, Schema, Source, Step, Tile, View
from dgd.rows.schema import plain_name
from dgd.rows.views import parts_of, through
from dgd.storage.location import Location

Written = tuple[Destination, tuple[int, int], Schema]  # with its rows and entries, and last levels


def write_zarr(
    source: Source, location: Location, mode: str, chunk_rows: int | None, compress: bool
) -> None:
    """Write the rows of `source` as one transaction. The options are those of `to_zarr`."""
    if chunk_rows is not None and not (isinstance(chunk_rows, Integral) and chunk_rows > 0):
        raise ValueError(f"chunk_rows must be a positive integer, not {chunk_rows!r}.")
    files = _digests(source)
    with begin_transaction(location, mode) as transaction:
        transaction.require_new(files)
        write = _in_sequence if is_stream(source) or source.schema.n_sparse else _in_parallel
        chunk_rows = chunk_rows and int(chunk_rows)
        destination, ends, schema = write(source, transaction, chunk_rows, compress)
        occurs = source.schema.every_level_occurs
        if existing := transaction.existing:
            same_type = schema.label_type == existing.schema.label_type
            occurs &= existing.schema.every_level_occurs
            schema = existing.schema.changed(
                levels=schema.levels,
                target_levels=schema.target_levels,
                label_type=schema.label_type if same_type else None,
            )
        transaction.commit(destination, ends, schema.changed(every_level_occurs=occurs), files)


def _digests(source: Source) -> dict[str, str]:
    """Return each file's name by a digest of it and its filters, to detect a repeated append."""
    base, steps = parts_of(source)
    if not isinstance(base, Stream):
        return {}
    views = [step.identity() for step in steps if step.drops_rows and step.identity()]
    texts = ((json.dumps([file.digest(), views]), str(file)) for file in base.files)
    return {hashlib.sha256(text.encode()).hexdigest()[:32]: name for text, name in texts}


def _in_sequence(
    source: Source, transaction: Transaction, chunk_rows: int | None, compress: bool
) -> Written:
    """Write the tiles one after another, as files and sparse rows require."""
    existing = transaction.existing
    steps = _alignment(source.schema, existing.schema) if existing else []
    last = View.of(source, *steps).schema

    def aligned() -> Iterator[Tile]:
        nonlocal last, steps
        levels = None
        for tile in in_sequence(source):
            if existing and levels != (levels := (tile.schema.levels, tile.schema.target_levels)):
                steps = _alignment(tile.schema, existing.schema)
            tile = through(steps, tile)
            last = tile.schema
            yield tile

    tiles, first = aligned(), list[Tile]()
    for tile in tiles:  # enough to tell whether all is less than a chunk
        first.append(tile)
        if sum(each.nbytes for each in first) > 2 * thresholds.CHUNK_BYTES:
            break
    destination = transaction.destination(source.schema, sum(map(len, first)), chunk_rows, compress)
    return destination, destination.write_rows(transaction.old_rows, chain(first, tiles)), last


def _in_parallel(
    source: Source, transaction: Transaction, chunk_rows: int | None, compress: bool
) -> Written:
    """Write the chunks side by side, each by one task."""
    if transaction.existing:
        source = View.of(source, *_alignment(source.schema, transaction.existing.schema))
    counts = count_rows(source)
    n_rows, old_rows = int(counts.sum()), transaction.old_rows
    destination = transaction.destination(source.schema, n_rows, chunk_rows, compress)
    if n_rows:
        total = Grid.even(old_rows + n_rows, destination.chunk_rows)
        chunks = total.part(old_rows // destination.chunk_rows, len(total))
        with Runner(source, in_process=transaction.location.in_process) as runner:
            work = partial(_work, destination, old_rows, runner.layout, counts)
            runner.run("write", list(map(work, runner.divide("write", chunks))))
    return destination, (old_rows + n_rows, 0), source.schema


def _work(
    destination: Destination, old_rows: int, layout: Layout, counts: NDArray[np.int64], chunks: Grid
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
    return partial(_write, destination, first, rows), spans


def _write(destination: Destination, first_row: int, rows: partial, read: Read) -> None:
    destination.write_rows(first_row, rows(read))


def _rows(spans: Grid, wanted: range, expected: int, read: Read) -> Iterator[Tile]:
    """Yield the rows at the positions `wanted` among those that `spans` hold."""
    seen = 0
    for tile in chain.from_iterable(map(read, spans)):
        yield tile.select(slice(max(wanted.start - seen, 0), max(wanted.stop - seen, 0)))
        seen += len(tile)
    require_same_count(seen, expected)


def _alignment(given: Schema, stored: Schema) -> list[Step]:
    """Return the steps that give rows the store's order of columns and its codes, or raise."""
    stored.transforms.require_in(given.transforms, "The store holds")
    steps: list[Step] = []
    if given.names and stored.names and given.names != stored.names:
        known = set(map(plain_name, stored.names))
        if extra := [name for name in given.names if plain_name(name) not in known]:
            raise DataError(f"The store has no column {listing(extra)}. Leave it out to append.")
        steps.append(Reorder(given.positions(stored.names), stored.names))
    elif given.first_index is not None and stored.first_index is not None:
        start, stop = stored.first_index, stored.first_index + stored.n_features
        first, last = given.first_index, given.first_index + given.n_features - 1
        if first < start or last >= stop:
            raise DataError(
                f"The store has the columns {start} to {stop - 1}, but the new rows have {first} "
                f"to {last}. Write the store again, with the read options zero_based and "
                "n_features set to hold both."
            )
        steps.append(Renumber(start, stored.n_features))
    given = steps[0].schema_after(given) if steps else given
    for (what, old), new in zip(
        _must_match(stored).items(), _must_match(given).values(), strict=True
    ):
        if old != new:
            raise DataError(
                f"The store has {old} as its {what}, but the new rows have {new}. Open them "
                "with like= the store, or with the options that made it."
            )
    theirs, ours = given.target_names, stored.target_names
    if theirs and ours and list(map(plain_name, theirs)) != list(map(plain_name, ours)):
        raise DataError(
            f"The store's target is {listing(ours)}, but that of the new rows is {listing(theirs)}."
        )
    coded = stored.levels or stored.target_levels is not None
    return [*steps, Recode.of(given, stored)] if coded else steps


def _must_match(schema: Schema) -> dict[str, str]:
    """Describe what appended rows must have in common with the store."""
    weights = "weights" if schema.weighted else "no weights"
    features = f"{schema.n_features} {'sparse ' if schema.n_sparse else ''}features"
    return {
        "shape": f"{features}, {schema.n_targets} targets and {weights}",
        "categorical columns": listing(map(schema.name, sorted(schema.levels)), 100) or "none",
        "kept columns": listing(sorted(schema.kept), 100) or "none",
        "target": "numbers" if schema.target_levels is None else "labels",
    }
