"""Keep a column within reach while data is narrowed to the columns of a model."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from dgd.data.dataset import Dataset
from dgd.data.named import ByName, locate, names_in
from dgd.errors import DataError
from dgd.formats.libraries import column_names, is_frame
from dgd.rows import Tile, View
from dgd.rows.schema import plain_name
from dgd.rows.views import parts_of


def taken_out(column: Any, X: Any, y: Any) -> Any:
    """Return a name's values if X is a frame beside y, which will lose its other columns."""
    beside_y = is_frame(X) and not isinstance(y, str | None)
    if isinstance(column, str) and beside_y and column in (column_names(X) or ()):
        return X[column]
    return column


def holding(X: Any, name: str) -> Any:
    """Return X, so that it keeps the column when it is narrowed to a formula's features."""
    if isinstance(X, Dataset) and name in X.schema.feature_names:
        named = locate(X.unread, [name])[1]
        return X if named[name].carried else X.through(_Hold(named))
    return X


def having(data: Dataset, name: str) -> Dataset:
    """Open a store again for one more feature, because it offers only those that it reads."""
    base, views = parts_of(data.unread)
    by_name = all(view.any_columns or isinstance(view, ByName) for view in views)
    absent = plain_name(name) not in map(plain_name, names_in(data.unread))
    if not (absent and by_name and base.roles and base.schema.names):
        return data
    with suppress(DataError):  # finding the column then says which there are
        roles = replace(base.roles, features=[*base.schema.names, name])
        return data.on(View.of(base.with_roles(roles), *views))
    return data


class _Hold(ByName):
    """A condition that every row meets. The features that it names stay in the data."""

    costly = drops_rows = False

    def __call__(self, tile: Tile) -> Tile:
        return tile
