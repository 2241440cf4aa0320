"""Rows that were parsed once by this process, for the passes that follow."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from dgd import thresholds
from dgd.formats.tables.decoding import Block, Decoded, tiles_of
from dgd.formats.tables.spill import Spilled
from dgd.rows import Grid, Layout, Read, Reading, Schema, Source, Tile


@dataclass
class RowsOfFiles:
    """Says in which file a row is."""

    files: list[tuple[Any, int]] = field(default_factory=list)  # each with its first row

    def __call__(self, row: int) -> str:
        file, first = self.files[bisect_right(self.files, row, key=lambda each: each[1]) - 1]
        return f"row {row - first} of {file}"


@dataclass(frozen=True)
class Parsed(Source):
    schema: Schema
    blocks: Spilled  # each a `Block` as a list
    digests: Any

    def layout(self) -> Layout:
        blocks = self.blocks.grid.coarsen(thresholds.BLOCK_BYTES // self.schema.row_bytes)
        return Layout(blocks, blocks, in_process=True)

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def identity(self) -> Any:
        return self.digests

    def part(self, spans: Sequence[range] | Grid) -> Self:
        return replace(self, blocks=self.blocks.part(spans))

    def _read(self, span: range) -> Iterator[Tile]:
        blocks = self.blocks
        for at in blocks.grid.overlapping(span):
            own = blocks.grid[at]
            rows = range(max(span.start - own.start, 0), min(span.stop, own.stop) - own.start)
            decoded = Decoded(len(own), Block(*blocks.items[at]), (), {})
            yield from tiles_of(self.schema, decoded, (), rows, own.start, blocks.spill.get)
