"""The view that makes a kept column the rows' offset."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from dgd.data.named import ByName, locate, names_in
from dgd.errors import DataError
from dgd.rows import Schema, Source, Tile, View
from dgd.rows.schema import plain_name
from dgd.rows.tile import OFFSET
from dgd.values.fields import BadCell, Form, Need


@dataclass(frozen=True)
class Offset(ByName):
    """Give tiles a column's numbers as their extra `OFFSET`."""

    name: str
    drops_rows, costly, leaves_no_rest = False, False, True

    def __call__(self, tile: Tile) -> Tile:
        named = self.named[self.name]
        try:
            values = named.column(tile, Form.NUMBER).floats().to_numpy(zero_copy_only=False)
        except BadCell as bad:
            raise named.error(bad, tile, "An offset must be a number, so correct it") from None
        tile = replace(tile, schema=self.schema_after(tile.schema))
        return tile.with_active_extra(OFFSET, values)

    def renamed(self, name: str) -> "Offset":
        return Offset({name: self.named[self.name]}, name)

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(offset=self.name)

    def needs(self) -> Iterable[Need]:
        return self.named[self.name].needs(Form.NUMBER)

    def identity(self) -> Any:
        return self.name


def with_offset(source: Source, name: str) -> Source:
    return View.of(source, Offset(locate(source, [name])[1], name))


def with_offset_like(source: Source, wanted: Schema) -> Source:
    """Return the rows with an offset if a model needs one: their own, or the model's column."""
    if not (name := wanted.offset) or source.schema.offset:
        return source
    if plain_name(name) not in map(plain_name, names_in(source)):
        raise no_offset(name)
    return with_offset(source, name)


def no_offset(name: str) -> DataError:
    return DataError(
        f"The model was fitted with an offset, and these rows have none. Give them the column "
        f"{name!r}, or pass offset= (--offset). An offset of 0 predicts for one unit of exposure."
    )
