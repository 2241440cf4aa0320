"""The groups by which a model is judged: the values of a column, or an entry for each row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dgd.data.dataset import Dataset
from dgd.data.holding import holding, taken_out
from dgd.data.named import Named
from dgd.errors import DataError
from dgd.fitting.id_columns import IdColumns, column_of, require_labels
from dgd.rows import Reduction, Source, Step, Tile
from dgd.rows.views import parts_of
from dgd.stats.grouped import CODE, KEY, groups_in
from dgd.storage.records import record
from dgd.values.column import Column
from dgd.values.fields import BadCell, Field, Kind, Need, Spelling
from dgd.values.keys import keys_of
from dgd.values.labels import in_order, read_values

MOST_GROUPS = 1_000_000
_GIVEN = "by="  # the column that tiles carry for an array
_LABEL = "group label"  # an extra
_N_KEYS = 2**53  # so that float64, in which ranks are sorted, holds each exactly


class _Clash(Exception):
    """Two labels have the same key."""


class Grouping:
    """Finds `by` in a dataset with `view`, marks the rows, and names the groups of the results."""

    def __init__(self, by: Any, X: Any, y: Any) -> None:
        self.name: Any = by if isinstance(by, str) else getattr(by, "name", None)
        by = taken_out(by, X, y)
        self._given, self._seed = None if isinstance(by, str) else column_of(by), 0
        if self._given is None and not isinstance(by, str):
            raise DataError("by must be the name of one column, or have an entry for each row.")

    def holding(self, X: Any) -> Any:
        """Return X, so that it keeps the column when it is narrowed to a formula's features."""
        return holding(X, self.name) if self._given is None else X

    def view(self, data: Dataset) -> Dataset:
        if self._given is None:
            data = (columns := IdColumns([self.name])).view(data)
            require_labels(data, self.name)
            self.named = columns.named[self.name]
            self.field = _field_of(data.unread, self.named)
            return data
        if len(self._given) != (n_rows := data.source.layout().n_rows):
            raise DataError(
                f"by has {len(self._given):,} entries, but the data has {n_rows:,} rows before any "
                "filter. Give the name of one column, or an entry for each row."
            )
        values, kind = self._given.values, self._given.kind
        ordered = getattr(values.type, "ordered", False)
        order = tuple(Column(values.dictionary).labels().to_pylist()) if ordered else ()
        self.named = Named(_GIVEN, kind, carried=True)
        self.field = Field(_GIVEN, kind, values.type, order=order)
        return data.through(CarryGiven(self._given))

    def reduce(
        self,
        data: Dataset,
        reduction: Reduction[Any, Any],
        run: Callable[[Dataset, "Reduction[Labelled]"], "Labelled"],
    ) -> "Labelled":
        """Have `run` make a pass over what `view` gave, with each row's group marked.

        Keys are hashes. If two clash, which the first pass shows, it starts again with others.
        """
        while True:
            marked = data.through(_MarkGroups(self.named, self._seed))
            try:
                return run(marked, Labelled.reduction(reduction))
            except _Clash:
                self._seed += 1

    def frame(self, found: "Labelled", keys: list[float], columns: Any) -> Any:
        """Return a frame of rows that have these keys, in the order of levels. Gaps come last."""
        import pandas as pd

        place = {found.labels[key]: at for at, key in enumerate(keys)}
        labels = in_order(filter(None, place), self.field.order)
        gaps = [None] * (None in place)
        frame = pd.DataFrame(columns).iloc[[place[label] for label in (*labels, *gaps)]]
        values = [*Labelling.of(self.field).values(labels), *gaps]
        # As objects, integers are not rounded beside a gap.
        return frame.set_axis(pd.Index(values, object if gaps else None, name=self.name))


@record("Labelling", "is_text zone")
@dataclass(frozen=True)
class Labelling:
    """What it takes to turn a column's labels into its values again."""

    is_text: bool
    zone: str | None

    @classmethod
    def of(cls, own: Field) -> Self:
        is_text = own.kind is Kind.TEXT and own.type is not None and not own.spelling
        return cls(is_text, getattr(own.type, "tz", None))

    def values(self, labels: Any) -> Any:
        """Return the values that have these labels. Text stays text."""
        import pandas as pd

        if self.is_text:
            return labels
        kind, spelt = read_values(labels, Spelling())
        if kind is Kind.TIMESTAMP and self.zone:
            return (pd.Timestamp(label, tz="UTC").tz_convert(self.zone) for label in labels)
        readers: dict[Kind, Any] = {
            Kind.INTEGER: int,
            Kind.FLOAT: float,
            Kind.BOOLEAN: "True".__eq__,
            Kind.TIMESTAMP: pd.Timestamp,
            Kind.DURATION: pd.Timedelta,
        }
        return map(readers.get(kind, str), labels) if tuple(spelt) == labels else labels


@dataclass
class Labelled:
    """A total, and the label of each group that its rows are in."""

    total: Any
    labels: dict[float, str | None] = field(default_factory=dict)

    @classmethod
    def reduction(cls, inner: Reduction[Any, Any]) -> "Reduction[Labelled]":
        start, add = partial(cls.zero, inner), partial(cls.add, inner=inner)
        return Reduction(inner.name, start, add, inner.nbytes)

    @classmethod
    def zero(cls, inner: Reduction[Any, Any]) -> Self:
        return cls(inner.start())

    def add(self, tile: Tile, inner: Reduction[Any, Any]) -> None:
        keys, rows, _ = groups_in(tile)
        self._note(zip(keys.tolist(), tile.extras[_LABEL][tile.rows[rows]], strict=True))
        inner.add(self.total, tile)

    def merge(self, other: Self) -> None:
        self.total.merge(other.total)
        self._note(other.labels.items())

    def _note(self, labels: Iterable[tuple[float, str | None]]) -> None:
        if any(self.labels.setdefault(key, label) != label for key, label in labels):
            raise _Clash
        if len(self.labels) > MOST_GROUPS:
            raise DataError(
                f"by has over {MOST_GROUPS:,} distinct values, which is the limit. Use a column "
                "with fewer, or choose some rows with where()."
            )


@dataclass(frozen=True)
class _MarkGroups(Step):
    """Gives each row its group's key, code and label, from a column that tiles carry."""

    named: Named
    seed: int
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        named = self.named
        try:
            distinct, codes = named.column(tile).distinct()
        except BadCell as bad:
            raise named.error(bad, tile, "Use another column for by") from None
        labels = distinct.labels(by_value=bool(named.spelling) and named.kind is not Kind.TEXT)
        labels = pa.concat_arrays([labels, pa.nulls(1, labels.type)])  # for the code −1
        keys = (keys_of(labels, self.seed) % np.uint64(_N_KEYS)).astype(np.float64)
        keys[np.asarray(labels.is_null())] = _N_KEYS  # which no label has
        _, first, ranks = np.unique(keys, return_index=True, return_inverse=True)
        names = labels.to_numpy(zero_copy_only=False)
        if len(first) < len(keys) and (names[first][ranks] != names).any():
            raise _Clash
        for role, values in (KEY, keys), (CODE, ranks), (_LABEL, names):
            tile = tile.with_active_extra(role, values[codes])
        return tile


@dataclass(frozen=True)
class CarryGiven(Step):
    """Has tiles carry a column that was given whole."""

    column: Column
    name: str = _GIVEN
    costly, needs_numbers = False, True

    def __call__(self, tile: Tile) -> Tile:
        tile = tile.compact()
        own = self.column[tile.row_numbers()]
        return replace(tile, carried={**tile.carried, Need(self.name): own})


def _field_of(source: Source, named: Named) -> Field:
    """Return what is known of a column. A feature of a store has no type but its labels."""
    if named.name in (fields := parts_of(source)[0].fields()):
        return fields[named.name]
    leading = {source.schema.name(j): levels for j, levels in source.schema.leading.items()}
    return Field(named.name, named.kind, None, order=leading.get(named.name, ()))
