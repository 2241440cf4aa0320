"""Sources whose tiles are in memory already: here, or on a cluster's workers."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from dgd.rows.grid import Grid
from dgd.rows.schema import Schema
from dgd.rows.source import Inputs, Layout, Read, Reading, Source, digest_of_tile
from dgd.rows.tile import Tile


@dataclass(frozen=True)
class Persisted(Source):
    """A source that holds each block's tiles, or the key of a future that has them."""

    schema: Schema
    arrangement: Layout
    pieces: Mapping[int, Any]
    futures: Mapping[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, schema: Schema, layout: Layout, held: list[Any]) -> Self:
        futures = {item.key: item for item in held if not isinstance(item, list)}
        layout = replace(layout, working_bytes=0, in_process=not futures, worth_caching=False)
        return cls(schema, layout, dict(enumerate(futures or held)), futures)

    def layout(self) -> Layout:
        return self.arrangement

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return nullcontext(partial(self._read, reading.inputs))

    def part(self, spans: Sequence[range] | Grid) -> Self:
        blocks = self.arrangement.blocks
        pieces = {i: self.pieces[i] for span in spans for i in blocks.overlapping(span)}
        return replace(self, pieces=pieces, futures={})

    def identity(self) -> Any:
        if not self.arrangement.in_process:
            return list(map(str, self.futures))
        tiles = (tile for piece in self.pieces.values() for tile in piece)
        return list(map(digest_of_tile, tiles))

    def graph(self) -> Mapping[Hashable, Any]:
        return self.futures

    def input_keys(self) -> list[Hashable]:
        return [] if self.arrangement.in_process else list(self.pieces.values())

    def _read(self, inputs: Inputs, span: range) -> Iterator[Tile]:
        for index in self.arrangement.blocks.overlapping(span):
            piece = self.pieces[index]
            for tile in piece if isinstance(piece, list) else inputs[piece]:
                yield tile.within(span)


def collect(span: range, read: Read) -> list[Tile]:
    """Return the tiles of `span`, compacted."""
    return [tile.compact() for tile in read(span)]
