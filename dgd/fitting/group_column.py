"""Set the column of a model for each group apart from the features, and read its ids."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgd.data.arguments import as_frame
from dgd.data.dataset import Dataset
from dgd.data.named import Named
from dgd.data.steps import Reorder
from dgd.errors import DataError
from dgd.fitting.arguments import are_names, selected
from dgd.fitting.grouping import Grouping
from dgd.formats.libraries import column_names, is_frame, is_query
from dgd.formats.tables.queries import collected
from dgd.rows import Array, Tile, View
from dgd.rows.schema import plain_name, positions
from dgd.rows.views import parts_of
from dgd.values.fields import Kind


@dataclass(frozen=True)
class Ids:
    """Reads each row's id from a column that tiles carry."""

    by: str
    named: Named
    by_value: bool  # text that spells a number or a time stands for that

    def __call__(self, tile: Tile, may_lack: Array | bool = False) -> tuple[Array, pa.Array]:
        """Return each active row's key and label. A gap raises, except where it `may_lack`."""
        keys, labels = self.named.keys(tile, self.by_value)
        if (
            labels.null_count
            and (gaps := np.asarray(labels.is_null()) & ~np.asarray(may_lack)).any()
        ):
            raise DataError(
                f"The group column {self.by!r} is empty at "
                f"{tile.schema.place(tile.row_numbers()[gaps.argmax()])}. Leave such rows out with "
                f"dropna(subset={self.by!r}), which is --dropna-in on the command line."
            )
        return keys, labels


class GroupColumn:
    """The column `by` of the rows `X`. It is a feature too only if it `is_term` of a formula."""

    def __init__(self, by: str, is_term: bool, X: Any, *beside: Any) -> None:
        """`beside` are the target, the weights and the offset: names, arrays or None."""
        self.by, self._is_term, self.X = by, is_term, as_frame(X)
        self.grouping = Grouping(by, None, None)
        self.by_name = are_names(*beside)
        if not self.by_name and is_query(self.X):
            self.X = collected(self.X)
        if not self.by_name and is_frame(self.X) and (names := column_names(self.X)):
            # Beside arrays, a frame can have no column that is not a feature.
            own = names[positions([by], names, "X")[0]]
            self.grouping = Grouping(self.X[own], None, None)
            self.X = selected(self.X, [name for name in names if is_term or name != own])

    def ids(self, by_value: bool | None = None) -> Ids:
        """Return the reader of the column that `view` has found."""
        named = self.grouping.named
        return Ids(self.by, named, named.kind is not Kind.TEXT if by_value is None else by_value)

    def is_feature(self, data: Dataset) -> bool:
        return len(self._others(data.schema.feature_names)) < data.schema.n_features

    def kept(self, data: Dataset) -> Dataset:
        """Open a table again with the column as a kept one, which has no levels and no rounding."""
        base, views = parts_of(data.unread)
        has_field = plain_name(self.by) in map(plain_name, base.fields())
        free = all(view.any_columns for view in views)
        if not ((roles := base.roles) and has_field and free and self.is_feature(data)):
            return data
        features = self._require_others(base.schema.feature_names)
        roles = replace(
            roles,
            features=roles.features and features,
            categorical=self._others(roles.categorical),
            keep=[*self._others(base.schema.kept), self.by],
        )
        return data.on(View.of(base.with_roles(roles), *views))

    def view(self, data: Dataset) -> Dataset:
        """Return the rows with the column carried, and no longer among the features."""
        data = self.grouping.view(data)
        if self._is_term or not self.is_feature(data):
            return data
        names = self._require_others(data.schema.feature_names)
        return data.through(Reorder(data.schema.positions(names), tuple(names)))

    def _others(self, names: Any) -> list[str]:
        return [name for name in names if plain_name(name) != plain_name(self.by)]

    def _require_others(self, names: list[str]) -> list[str]:
        if not (others := self._others(names)):
            raise DataError(f"{self.by!r} names the groups, so the data needs another feature.")
        return others
