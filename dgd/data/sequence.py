"""A source's tiles one after another, for work that cannot be done out of order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from dgd.engine.runner import Runner
from dgd.formats.files.stream import Stream
from dgd.rows.source import Read, Source
from dgd.rows.tile import Tile
from dgd.rows.views import parts_of, through


def is_stream(source: Source) -> bool:
    return isinstance(parts_of(source)[0], Stream)


def in_sequence(source: Source, function: Callable[[Tile], Any] = Tile.compact) -> Iterator[Any]:
    """`function` of each tile that has rows. Files are parsed on the way, and nothing is kept."""
    base, steps = parts_of(source)
    if isinstance(base, Stream) and not base.parsed:
        yield from map(function, filter(len, (through(steps, tile) for tile in base.tiles())))
        return
    with Runner(source.refreshed()) as runner:
        blocks = runner.layout.blocks
        for first in range(0, len(blocks), runner.threads):
            group = blocks.part(first, first + runner.threads)
            for results in runner.run("read", [(partial(_each, function, b), [b]) for b in group]):
                yield from results


def _each(function: Callable[[Tile], Any], block: range, read: Read) -> list[Any]:
    return list(map(function, read(block)))
