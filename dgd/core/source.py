"""What the engine needs to know about a place that rows come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

from dgd.core.grid import Grid
from dgd.core.schema import Schema
from dgd.core.tile import Tile

BLOCK_BYTES = 2**23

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
    dense_numbers: bool = True  # every row number is a row

    @property
    def n_rows(self) -> int:
        return self.chunks.stop


class Source(ABC):
    """A small, picklable description of rows. Whoever holds it can read them."""

    schema: Schema

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def reader(self, inputs: Inputs, verify: bool) -> AbstractContextManager[Read]:
        """Open the source for one thread.

        `inputs` has the values of `input_keys()`. Without `verify`, checksums may be skipped.
        """

    def part(self, spans: Sequence[range] | Grid) -> Self:
        """As much of this source as a task needs in order to read `spans`."""
        return self

    def graph(self) -> Mapping[Hashable, Any]:
        """The dask graph that computes the rows, if they are not read."""
        return {}

    def input_keys(self) -> list[Hashable]:
        """The keys of `graph()` that reading needs."""
        return []

    def changed(self) -> bool:
        """Whether the store was rewritten since it was opened."""
        return False

    def refreshed(self) -> "Source":
        """This source, opened again if its store was rewritten."""
        return self
