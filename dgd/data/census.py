"""Small passes over a source: its tiles in order, row counts, samples, means and fingerprint."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.data.present import Present
from dgd.data.steps import PositiveWeights, Uncarry
from dgd.engine.progress import progress
from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.formats.side_by_side import SideBySide
from dgd.formats.synthetic import Synthetic
from dgd.read_ahead import ReadAhead
from dgd.rows import Floats, Grid, Read, Reduction, Source, Tile, View
from dgd.rows.reduction import require_rows
from dgd.rows.source import digest_of_tile
from dgd.rows.views import parts_of
from dgd.stats.counts import Gaps
from dgd.values.fields import Need

PerTile = Callable[[Tile], Any]


def in_sequence(
    source: Source, function: PerTile = Tile.compact, title: str | None = None
) -> Iterator[Any]:
    """Yield `function` of each tile that has rows, in order. `title` names a bar."""
    if tiles := source.scan():
        with progress(title, of_rows=True) as show:
            for tile in filter(len, tiles):
                show(tile.numbers[-1] + 1)
                yield function(tile)
        return
    with Runner(source.indexed(), title=title) as runner:
        blocks, size = runner.layout.blocks, runner.threads
        read = partial(_map_tiles, runner, "read", runner.send(function))
        turns = (blocks.part(first, first + size) for first in range(0, len(blocks), size))
        with ReadAhead(read, turns, depth=1) as results:
            yield from chain.from_iterable(results)


def with_kept(source: Source) -> Source:
    """Return the source with its kept columns in its tiles."""
    return source.carrying(list(map(Need, source.schema.kept))) if source.schema.kept else source


def weighed(source: Source) -> Source:
    """Return the rows that a fit or score uses: those of positive weight, and no other column."""
    source = View.of(source, Uncarry()) if source.schema.carried else source
    return View.of(source, PositiveWeights()) if source.schema.weighted else source


def count_rows(source: Source) -> NDArray[np.int64]:
    """Count the rows in each block. A filtered view takes a pass."""
    layout = source.layout()
    if layout.unfiltered:
        return np.fromiter(map(len, layout.blocks), np.int64)
    with Runner(source.for_counting() if isinstance(source, View) else source) as runner:
        parts = runner.divide("count", layout.blocks)
        counts = runner.run("count", [(partial(_count, part), part) for part in parts])
    return np.fromiter(chain.from_iterable(counts), np.int64)


def number_of_row(source: Source, position: int, counts: NDArray[np.int64]) -> int:
    """Return the source's number for the row at `position` among those that a view keeps."""
    if source.layout().unfiltered:
        return position
    index = int(np.searchsorted(counts.cumsum(), position, side="right"))
    with Runner(source) as runner:
        numbers = _map_tiles(runner, "locate", Tile.row_numbers, [runner.layout.blocks[index]])
    return int(np.concatenate(numbers)[position - counts[:index].sum()])


def first_rows(source: Source) -> Tile:
    """Return the first few rows, or raise if there are none."""
    if tiles := source.scan():
        found = list(islice(map(_head, filter(len, tiles)), 1))
    else:
        with Runner(source.indexed()) as runner:
            heads = (_map_tiles(runner, "head", _head, [b], most=1) for b in runner.layout.blocks)
            found = next(filter(None, heads), [])
    require_rows(len(found))
    return found[0]


def gaps(source: Source, masks: Callable[[Tile], Mapping[str, Any]] | None = None) -> Gaps:
    """Count the rows that have missing values, in all and by column: those of a fit, or `masks`."""
    if masks is None and (counted := getattr(source, "gaps", None)):  # during a scan
        return counted
    with Runner(source.indexed()) as runner:
        return runner.reduce(
            Reduction("gaps", Gaps, partial(Gaps.add_masks, masks=masks) if masks else Gaps.add)
        )


def fingerprint(source: Source) -> str:
    """Return a digest that tells whether a checkpoint was made from these rows."""
    source = with_kept(source)
    schema, layout = source.schema, source.layout()
    facts = [
        [schema.n_features, schema.names, schema.n_targets, schema.weighted, schema.dtype.name],
        [schema.target_names, list(schema.levels)],
        [layout.n_rows, len(layout.chunks), len(layout.blocks)],
        source.identity(),
    ]
    if isinstance(source, View) or source.graph():
        # A function's code does not say what its variables held, but its results do.
        facts.append(list(map(digest_of_tile, _sample_rows(source))))
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def is_typed(source: Source) -> bool:
    """Tell whether the rows come from a table or a dask frame, or hold codes or times."""
    base = parts_of(source)[0]
    schema = base.schema
    coded = bool(schema.levels or source.schema.levels) or schema.target_levels is not None
    return (
        coded
        or not isinstance(base, SideBySide | Synthetic)
        or bool(schema.decoded_times or base.graph())
    )


def _sample_rows(source: Source) -> list[Tile]:
    """Return a few rows from the first, middle and last block."""
    with Runner(source) as runner:
        blocks = runner.layout.blocks
        chosen = sorted({0, len(blocks) // 2, len(blocks) - 1}) if len(blocks) else []
        return _map_tiles(runner, "head", _head, [blocks[index] for index in chosen], most=1)


def means_of_present(source: Source, wanted: NDArray[np.bool_]) -> Floats:
    """Return each wanted feature's weighted mean over the rows that have it. NaN for the others."""
    p = source.schema.n_features
    with Runner(weighed(source)) as runner:
        total = runner.reduce(Reduction("means", partial(Present.zero, p), Present.add, 32 * p))
    total.weight[~wanted], total.mean[~wanted] = 1.0, np.nan
    if not total.weight.all():
        name = source.schema.feature_names[int(np.argmin(total.weight))]
        raise DataError(f"Column {name!r} has no values to take a mean of. Leave it out.")
    return total.mean


def _count(blocks: Grid, read: Read) -> list[int]:
    return [sum(map(len, read(block))) for block in blocks]


def _head(tile: Tile) -> Tile:
    return tile.select(slice(256)).compact()


def _map_tiles(
    runner: Runner, name: str, function: PerTile, blocks: Iterable[range], most: int | None = None
) -> list[Any]:
    """Return `function` of the tiles of `blocks`: all, or the first `most` of each block."""
    works = [(partial(_map_block, function, block, most), [block]) for block in blocks]
    return list(chain.from_iterable(runner.run(name, works))) if works else []


def _map_block(function: PerTile, block: range, most: int | None, read: Read) -> list[Any]:
    return list(map(function, islice(read(block), most)))
