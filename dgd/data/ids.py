"""The view that gives tiles the columns of ids that a formula absorbs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dgd.data.dataset import Dataset
from dgd.data.named import ByName, locate
from dgd.errors import DataError
from dgd.rows import Tile
from dgd.rows.tile import id_of
from dgd.values.fields import Kind, Need
from dgd.values.ids import Ids


@dataclass(frozen=True)
class Identify(ByName):
    """Gives tiles each column as the extra `id_of` its name."""

    date_formats: dict[str, str]  # of those that are dates as text
    costly = drops_rows = False

    def __call__(self, tile: Tile) -> Tile:
        tile, extras = tile.compact(), dict[str, Any]()
        for name, named in self.named.items():
            column = named.column(tile)
            if spelling := column.spelling:
                spelling = replace(spelling, date_format=self.date_formats.get(name))
                column = replace(column, spelling=spelling)
            by_value = spelling is not None and named.kind is not Kind.TEXT
            if by_value or named.kind not in (Kind.TEXT, Kind.INTEGER):  # their labels are slow
                column = replace(column, values=column.plain.dictionary_encode())
            extras[id_of(name)] = Ids(column, by_value)
        return replace(tile, extras={**tile.extras, **extras})

    def needs(self) -> Iterable[Need]:
        return [need for each in self.named.values() for need in each.needs()]

    def identity(self) -> Any:
        return list(self.named)


def with_ids(data: Dataset, names: Sequence[str]) -> Dataset:
    """Return the view for these columns, whatever their roles."""
    if not names:
        return data
    source, named = locate(data.unread, names)
    for name, each in named.items():
        if each.kind is Kind.VECTOR:
            raise DataError(f"Column {name!r} holds lists, so it cannot be absorbed.")
    dated = (n for n, each in named.items() if each.spelling and each.kind is Kind.TIMESTAMP)
    return data.on(source).through(
        Identify(named, {n: named[n].date_format(source) for n in dated})
    )
