"""What the engine needs to know about a place that rows come from."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import NDArray

from dgd.rows.grid import Grid, cut
from dgd.rows.schema import Schema
from dgd.rows.tile import Tile

Read = Callable[[range], Iterator[Tile]]
Inputs = Mapping[Hashable, Any]


@dataclass(frozen=True)
class Layout:
    """How a source's rows are arranged, and what reading them costs."""

    chunks: Grid  # as stored
    blocks: Grid  # as scheduled: the units of work, of caching and of merging
    working_bytes: int = 0  # what one reader holds besides its tile
    in_process: bool = False  # the rows exist in this process only
    worth_caching: bool = False  # reading costs much more than a copy
    unfiltered: bool = True  # every row number is a row

    @property
    def n_rows(self) -> int:
        return self.chunks.stop


@dataclass(frozen=True)
class Reading:
    """What a reader is about to be asked for."""

    spans: Iterable[range] = ()  # in order, so that it can fetch ahead
    inputs: Inputs = field(default_factory=dict)  # the values of `input_keys()`
    verify: bool = True  # if not, checksums may be skipped


class Source(ABC):
    """A small, picklable description of rows. Whoever holds it can read them."""

    schema: Schema

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        """Open the source for one thread."""

    def identity(self) -> Any:
        """Return JSON that differs if the rows do, without reading a store."""
        return None

    def part(self, spans: Sequence[range] | Grid) -> Self:
        """Return as much of this source as a task needs in order to read `spans`."""
        return self

    def graph(self) -> Mapping[Hashable, Any]:
        """Return the dask graph that computes the rows. It is empty if they are read."""
        return {}

    def input_keys(self) -> list[Hashable]:
        """Return the keys of `graph()` that reading needs."""
        return []

    def unparsed_tiles(self) -> Iterator[Tile] | None:
        """Return the tiles as they are parsed, front to back. None unless files await parsing."""
        return None

    def keeping(self, names: Collection[str]) -> "Source":
        """Return the same rows without the other kept columns, which are then not read."""
        return self

    def changed(self) -> bool:
        """Return whether the store was rewritten since it was opened."""
        return False

    def refreshed(self) -> "Source":
        """Return this source, ready to be read: opened again if its store was rewritten."""
        return self


def digest_of_tile(tile: Tile) -> list[int]:
    parts = tile.X, tile.y, tile.weights, tile.row_numbers(), *(tile.S or ())
    return list(map(digest_of_array, parts))


def digest_of_array(values: NDArray[Any]) -> int:
    checksum = 0
    for rows in cut(range(len(values)), 2**20 // max(values[:1].nbytes, 1) + 1):
        checksum = zlib.crc32(values[rows.start : rows.stop].tobytes(), checksum)
    return checksum
