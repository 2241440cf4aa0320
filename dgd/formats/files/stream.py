"""Files that can be read only from front to back, as a source."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from dgd.formats.files.listing import File
from dgd.formats.files.spool import Spool
from dgd.formats.roles import Roles
from dgd.rows.source import Layout, Read, Reading, Source
from dgd.rows.tile import Tile
from dgd.stats.gaps import Gaps


class Stream(Source):
    """`tiles` goes through the files once. For passes, `refreshed` parses them into a spool.

    Its own schema has no levels yet. Each tile's has those that have been seen so far.
    """

    def __init__(self, files: list[File]) -> None:
        self.files = files
        self._spool: Spool | None = None
        self._stamps: list[Any] = []

    @abstractmethod
    def tiles(self) -> Iterator[Tile]: ...

    def unparsed_tiles(self) -> Iterator[Tile] | None:
        """Return `tiles`, or None if the files have been parsed already."""
        return None if self.parsed else self.tiles()

    @abstractmethod
    def _parse(self) -> Spool: ...

    @property
    def size(self) -> int:
        """In bytes, as stored."""
        return sum(file.location.fs.size(file.location.path) for file in self.files)

    @property
    def parsed(self) -> bool:
        return self._spool is not None and self._stamps == self._current_stamps()

    def refreshed(self) -> Spool:
        if not self.parsed:
            self._spool, self._stamps = None, self._current_stamps()
            self._spool = self._parse()
        assert self._spool is not None
        return self._spool

    def layout(self) -> Layout:
        return self.refreshed().layout()

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return self.refreshed().reader(reading)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spool": None}

    def _current_stamps(self) -> list[Any]:
        return [file.location.stamp() for file in self.files]


class NamedColumns(Stream):
    """Files whose columns have names, so that they can be read again for other ones."""

    roles: Roles
    text_columns: list[str]  # features that look like text, but were not declared categorical
    gaps: Gaps | None = None  # once the files have been read to their end

    @abstractmethod
    def with_roles(self, roles: Roles) -> "NamedColumns": ...
