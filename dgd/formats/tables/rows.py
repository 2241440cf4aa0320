"""A table with a role for each column, as a source of rows."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from typing import Any, Self

from dgd.formats.tables.selection import Selection
from dgd.formats.tables.table import Memo, Table
from dgd.rows import Layout, Read, Reading, Source
from dgd.rows.roles import Roles
from dgd.storage.location import Location
from dgd.values.column import Column
from dgd.values.fields import Field, Kind, Need


class TableRows(Source):
    """Knows its columns, but not yet its rows or levels. Nothing is read until they are needed."""

    def __init__(self, table: Table, roles: Roles) -> None:
        self.table, self.files, self._roles = table, table.files, roles
        self.selection = Selection.of(table, roles)
        self.schema = self.selection.schema
        self._memo = Memo()  # shared with the copies that carry other columns

    @abstractmethod
    def indexed(self) -> Source: ...

    @property
    def roles(self) -> Roles:
        return self._roles

    def with_roles(self, roles: Roles) -> Self:
        return type(self)(self.table, roles)

    def fields(self) -> Mapping[str, Field]:
        return self.table.fields()

    def pieces_of(self, name: str) -> Iterator[Column]:
        return self.table.column(name)

    def carrying(self, needs: Sequence[Need]) -> Self:
        if tuple(needs) == self.schema.carried:
            return self
        other = copy(self)
        other.schema = self.schema.changed(carried=tuple(needs))
        return other

    def undeclared_text(self) -> list[str]:
        uses = (use for use in self.selection.features if not use.labelled)
        return [use.name for use in uses if use.kind in (Kind.TEXT, Kind.OTHER)]

    def pin_order(self) -> None:
        self.table.pin_order()

    def locations(self) -> list[Location]:
        return self.table.locations()

    def versions(self) -> Any:
        return self.table.stamps()

    def layout(self) -> Layout:
        return self.indexed().layout()

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return self.indexed().reader(reading)
