"""What the engine needs to know about a place that rows come from."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from dgd.rows.arrays import Array
from dgd.rows.grid import Grid, cut
from dgd.rows.roles import Roles
from dgd.rows.schema import Schema
from dgd.rows.tile import Tile
from dgd.values.fields import Field, Need

if TYPE_CHECKING:
    from dgd.storage.location import Location
    from dgd.values.column import Column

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
    again: Callable[[], bool] = bool  # whether the rows now being read are likely to be read again


class Bounds(NamedTuple):
    """What a file's name or footer says of a column in some of its rows."""

    ends: "Column"  # the lowest and the highest value; or one, which every row has
    complete: bool = True  # no value is missing


class Condition(Protocol):
    def may_keep(self, bounds: Callable[[str], Bounds | None]) -> bool:
        """Tell whether it may keep any of the rows whose columns lie within `bounds`."""

    def identity(self) -> Any: ...


class Source(ABC):
    """A small, picklable description of rows. Whoever holds it can read them."""

    schema: Schema
    files: Sequence[Any] = ()  # each a `File`, if the rows are parsed from files

    @property
    def roles(self) -> Roles | None:
        """The columns that were chosen by name, if others can be."""
        return None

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

    def indexed(self) -> "Source":
        """Return the source ready for passes: with its rows counted, and its levels known."""
        return self

    def scan(self, all_levels: bool = False) -> Iterator[Tile] | None:
        """Return the tiles in order, read by this process, if that saves keeping the rows.

        Each has levels of its own, unless `all_levels` asks for those to be found first.
        """
        return None

    def unindexed(self) -> "Source | None":
        """Return a source for one pass, if that saves keeping the rows.

        Its layout is an estimate, and its tiles do not know their rows' numbers.
        """
        return None

    def pruned(self, conditions: Sequence[Condition], numbered: bool) -> "Source":
        """Return the source without the parts in which a condition keeps no row, if it can tell.

        With `numbered`, the other rows keep their numbers.
        """
        return self

    def fields(self) -> Mapping[str, Field]:
        """Return the named columns that tiles can be asked to carry."""
        return {
            name: self.schema.kept[name]
            for name, *_ in self.schema.carried
            if name in self.schema.kept
        }

    def carrying(self, needs: Sequence[Need]) -> "Source":
        """Return the same rows, with these of its `fields` in their tiles."""
        return self

    def pieces_of(self, name: str) -> Iterator["Column"] | None:
        """Return one of its `fields` piece by piece, if that can be read without the others."""
        return None

    def with_roles(self, roles: Roles) -> "Source":
        """Return the same rows with other columns in each role, if it has `roles`."""
        return self

    def undeclared_text(self) -> list[str]:
        """Return the features that hold text and are not categorical, so cannot be read."""
        return []

    def with_empty_rows(self) -> "Source":
        """Return the source with a text file's rows of empty cells, which fits leave out."""
        return self

    def pin_order(self) -> None:
        """Note that a view chooses rows by their numbers, so their order must not change."""

    def locations(self) -> list["Location"]:
        """Return the files and folders that the rows are read from."""
        return []

    def versions(self) -> Any:
        """Return the version of each of its `files`."""
        return ()

    def changed(self) -> bool:
        """Return whether the store was rewritten since it was opened."""
        return False

    def refreshed(self) -> "Source":
        """Return this source, opened again if its store was rewritten."""
        return self


def digest_of_tile(tile: Tile) -> list[int]:
    parts = tile.X, tile.y, tile.weights, tile.row_numbers(), *(tile.S or ())
    return list(map(digest_of_array, parts))


def digest_of_array(values: Array) -> int:
    checksum = 0
    for rows in cut(range(len(values)), 2**20 // max(values[:1].nbytes, 1) + 1):
        checksum = zlib.crc32(values[rows.start : rows.stop].tobytes(), checksum)
    return checksum
