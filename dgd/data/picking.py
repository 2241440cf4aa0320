"""Give a formula the columns that it names, whatever roles they had."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgd.data import matching
from dgd.data.categories import FillLabels
from dgd.data.clocks import reading_clocks
from dgd.data.dataset import Dataset
from dgd.data.filling import filling
from dgd.data.named import (
    ByName,
    Carry,
    DropMissingIn,
    Named,
    locate,
    names_in,
    target_names,
)
from dgd.data.steps import DropMissing, FillMissing, FillOutcomes, Map
from dgd.design.frame import Inputs
from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.formats.side_by_side import SideBySide
from dgd.rows import Array, Floats, Levels, Reduction, Schema, Source, Step, Tile, View
from dgd.rows.roles import Roles
from dgd.rows.schema import DOUBLE, plain_name, positions, weight_name
from dgd.rows.views import parts_of
from dgd.stats.counts import complete
from dgd.values.fields import LABEL_TYPES, BadCell, Form, Kind, Need
from dgd.values.labels import MAX_LEVELS, too_many_levels

_BY_NAME = ByName, FillMissing, FillLabels, FillOutcomes  # views that other roles can have too


def reopened(data: Dataset, wanted: Schema, inputs: Inputs) -> Dataset:
    """Open a table again for the wanted columns alone, and have `dropna` look at just those."""
    base, views = parts_of(data.unread)
    known = set(map(plain_name, names_in(data.unread)))
    drops = any(type(view) is DropMissing for view in views)
    # Rows that are predicted are those that would be scored.
    targets = list(inputs.targets if drops or wanted.n_targets else ())
    targets = targets if known.issuperset(map(plain_name, targets)) else []
    if base.roles and all(view.any_columns or isinstance(view, _BY_NAME) for view in views):
        source = _with_roles(
            base, views, wanted, targets, drops or wanted.n_targets > 0, inputs.ids
        )
        for view in views:
            source = View.of(source, *_refilling(view, base, source))
        data = _with_fills_of(data, data.on(source))
    elif _last_map(views):
        data = matching.reopened(data, wanted)
    if not drops:
        return data
    (base, views), optional = parts_of(data.unread), set(inputs.optional)
    required = [name for name in (*inputs.features, *targets) if name not in optional]
    required += inputs.ids
    source = View.of(base, *views[: (start := _last_map(views))])
    for view in views[start:]:
        source = View.of(
            source, *(_dropping(source, required, targets) if type(view) is DropMissing else [view])
        )
    return data.on(source)


def _last_map(views: Sequence[Step]) -> int:
    """Return how many views there are up to the last map, before which columns are others."""
    return max((at + 1 for at, view in enumerate(views) if isinstance(view, Map)), default=0)


def _with_roles(
    base: Source,
    views: Sequence[Step],
    wanted: Schema,
    targets: list[str],
    with_y: bool,
    ids: Sequence[str],
) -> Source:
    schema, features, weight = base.schema, wanted.feature_names, base.schema.weight_name
    if isinstance(base, SideBySide):  # a store, whose kept columns cannot take another role
        weight = (base.roles or Roles()).weight  # its array need not have the column's name
        kept = set(map(plain_name, schema.kept))
        features = [name for name in features if plain_name(name) not in kept]
        # Nor can tiles carry a column of its X.
        taken = set(map(plain_name, (*features, *base.fields())))
        features += [name for name in ids if plain_name(name) not in taken]
        targets = targets if kept.isdisjoint(map(plain_name, targets)) else []
        same = features == schema.feature_names and targets == target_names(schema)
        if same or not (features and schema.names):
            return base
    labelled = [name for name in map(wanted.name, wanted.levels) if name in features]
    for view in views:  # a condition that reads a feature still needs that
        for each in view.named.values() if isinstance(view, ByName) else ():
            if not (each.carried or each.name in (*features, *targets, weight_name(schema))):
                features.append(each.name)
                labelled += [each.name] if each.categorical else []
    declared = set(map(plain_name, (base.roles or Roles()).categorical))
    labelled += (t for t in targets if wanted.target_levels or plain_name(t) in declared)
    target, kept_columns = targets or (schema.target_names if with_y else None), list(schema.kept)
    return base.with_roles(Roles(target, features, weight, labelled, kept_columns, other=wanted))


def _refilling(view: Step, before: Source, source: Source) -> list[Step]:
    """Return the steps that fill by name what a view of other columns filled. Any other stays."""
    schema, fills = before.schema, dict[str, Any]()
    match view:
        case FillMissing(values):
            fills = dict(zip(schema.feature_names, values.tolist(), strict=True))
            fills |= dict.fromkeys(before.undeclared_text(), np.nan)
        case FillOutcomes(values):
            names = *target_names(schema), weight_name(schema)
            fills = dict(zip(names, values.tolist(), strict=False))
        case FillLabels(places, labels):
            every = [*schema.feature_names, *target_names(schema)]  # the target's place is −1
            fills = {every[j]: label for j, label in zip(places, labels, strict=True)}
        case _:
            return [view]
    own = source.schema
    used = {*own.feature_names, *target_names(own), weight_name(own)}
    return filling(source, {k: v for k, v in fills.items() if k in used and v == v})


def _with_fills_of(before: Dataset, data: Dataset) -> Dataset:
    """Return `data` with what `before` has put into the gaps of the features of the same names."""
    if before.lineage.fill_values is None:
        return data
    filled = dict(zip(before.feature_names, before.lineage.fill_values.tolist(), strict=True))
    values = np.array([filled.get(name, np.nan) for name in data.feature_names])
    values[list(data.schema.levels)] = np.nan
    return Dataset.from_source(data.unread, data.lineage.filled(values))


def _places(schema: Schema, names: Iterable[str]) -> list[int | None]:
    """Return each column's position among the features and then the targets, if it has one."""
    own = [*schema.feature_names, *target_names(schema)]
    known = set(map(plain_name, own))
    found = iter(positions([name for name in names if plain_name(name) in known], own, "the data"))
    return [next(found) if plain_name(name) in known else None for name in names]


def _dropping(source: Source, names: Sequence[str], response: Sequence[str]) -> list[Step]:
    """Return the steps that leave out rows with a gap in these columns or in the weight."""
    schema, places = source.schema, _places(source.schema, names)
    others = [name for name, j in zip(names, places, strict=True) if j is None]
    features = sorted({j for j in places if j is not None and j < schema.n_features})
    steps: list[Step] = [DropMissingIn(locate(source, others)[1], others)] if others else []
    with_y = not response or any(j is not None and j >= schema.n_features for j in places)
    whole = len(features) == schema.n_features and with_y
    return [DropMissing() if whole else DropMissingAmong(features, with_y), *steps]


@dataclass(frozen=True)
class DropMissingAmong(Step):
    """Keep the rows that have a finite weight, and a finite value in some columns."""

    features: Sequence[int]
    targets: bool
    drops_rows = leaves_no_rest = True

    def __call__(self, tile: Tile) -> Tile:
        whole = complete(self._narrowed(tile))
        return tile if whole.all() else tile.select(whole)

    def gaps(self, tile: Tile) -> dict[str, Array]:
        own, schema = self._narrowed(tile), tile.schema
        names = [*map(schema.name, self.features), *(target_names(schema) if self.targets else ())]
        pairs = zip(names, (*own.X.T, *own.y.T), strict=False)
        columns = {**dict(pairs), weight_name(schema): tile.weights}
        columns |= {} if tile.offset is None else {schema.offset or "": tile.offset}
        return {name: ~np.isfinite(tile.active(values)) for name, values in columns.items()}

    def _narrowed(self, tile: Tile) -> Tile:
        y = tile.y if self.targets else tile.y[:, :0]
        return replace(tile, X=tile.X.take(self.features, axis=1), y=y)


def picked(data: Dataset, wanted: Schema) -> Dataset:
    """Return `data` with the wanted columns among its features, and with the wanted targets."""
    source, schema = data.unread, data.schema
    if schema.n_sparse:
        raise DataError("A formula needs dense columns. Fit sparse rows without one.")
    p, known = schema.n_features, set(map(plain_name, names_in(source)))
    targets = list(wanted.target_names or ())
    if not known.issuperset(map(plain_name, targets)) or _is_target(schema, targets):
        targets = []
    if not (schema.names or known.issuperset(map(plain_name, wanted.feature_names))):
        return data  # an array, which has them in order
    places = _places(schema, names := [*wanted.feature_names, *targets])
    if schema.names and not targets and all(j is not None and j < p for j in places):
        return data
    source, named = locate(source, [n for n, j in zip(names, places, strict=True) if j is None])
    labelled = {
        *map(wanted.name, wanted.levels),
        *(t for t in targets if t in named and named[t].kind is Kind.TEXT),
    }
    columns = [
        j if j is not None else _Other.of(source, named[name], name in labelled)
        for name, j in zip(names, places, strict=True)
    ]
    step = Pick(
        wanted.feature_names, columns[: wanted.n_features], targets, columns[wanted.n_features :]
    )
    return _with_fills_of(data, data.on(View.of(source, step)))


def with_clocks(data: Dataset, inputs: Inputs) -> Dataset:
    """Return `data`, whose features are the inputs, with its times read as the formula has them."""
    return reduce(Dataset.through, reading_clocks(data.unread, inputs.clocks, inputs.zones), data)


def _is_target(schema: Schema, names: Sequence[str]) -> bool:
    return list(map(plain_name, target_names(schema))) == list(map(plain_name, names))


@dataclass(frozen=True)
class _Other:
    """A column that is neither a feature nor a target."""

    named: Named
    date_format: str | None = None
    levels: Levels | None = None

    @classmethod
    def of(cls, source: Source, named: Named, labelled: bool) -> Self:
        """Levels take a pass."""
        dated = named.kind is Kind.TIMESTAMP and named.spelling
        other = cls(named, named.date_format(source) if dated else None)
        if not labelled:
            return other
        with Runner(View.of(source, Carry([named])).indexed()) as runner:
            found = runner.reduce(Reduction("levels", Labels, partial(Labels.add, column=other)))
        return replace(other, levels=tuple(sorted(found.labels)))

    def labels(self, tile: Tile) -> pa.Array:
        form = Form.TEXT if self.named.kind is Kind.TEXT else Form.LABEL
        return self.named.column(tile, form, self.date_format).values.cast(pa.string())

    def values(self, tile: Tile) -> Floats:
        """Return the numbers of the active rows, or their codes."""
        try:
            if self.levels is not None:
                values = pc.index_in(self.labels(tile), self._levels)
            else:
                form = Form.TIME if self.date_format else Form.AS_IS
                values = self.named.column(tile, form, self.date_format).floats()
        except BadCell as bad:
            raise self.named.error(bad, tile, "Correct it, or use another column") from None
        return values.cast(pa.float64()).to_numpy(zero_copy_only=False)

    @cached_property
    def _levels(self) -> pa.Array:
        return pa.array(self.levels, pa.string())


@dataclass
class Labels:
    """The labels that a column has."""

    labels: set[str] = field(default_factory=set)

    def add(self, tile: Tile, column: _Other) -> None:
        self.labels.update(column.labels(tile).unique().drop_null().to_pylist())
        if len(self.labels) > MAX_LEVELS:
            raise too_many_levels(column.named.name)

    def merge(self, other: Self) -> None:
        self.labels |= other.labels


@dataclass(frozen=True)
class Pick(Step):
    """Make new features, and targets if any are named. A number is a column's place in [X, y]."""

    names: Sequence[str]
    features: Sequence[int | _Other]
    target_names: Sequence[str]
    targets: Sequence[int | _Other]

    def __call__(self, tile: Tile) -> Tile:
        tile = tile.compact()
        own = [*tile.X.astype(DOUBLE, copy=False).T, *tile.y.T]
        X, targets = (
            [own[each] if isinstance(each, int) else each.values(tile) for each in columns]
            for columns in (self.features, self.targets)
        )
        y = np.column_stack(targets) if targets else tile.y
        return replace(tile, schema=self.schema_after(tile.schema), X=np.column_stack(X), y=y)

    def needs(self) -> Iterable[Need]:
        others = (each for each in (*self.features, *self.targets) if isinstance(each, _Other))
        return [need for each in others for need in each.named.needs()]

    def identity(self) -> Any:
        return [list(self.names), list(self.target_names)]

    def schema_after(self, schema: Schema) -> Schema:
        p = schema.n_features
        after = schema.rearranged([j if isinstance(j, int) else None for j in self.features])
        levels, types = dict(after.levels), dict(after.types or {})
        for at, each in enumerate(self.features):
            if (own := _levels_of(schema, each)) is not None:
                levels[at] = own
            elif isinstance(each, _Other):
                types[at] = each.named.kind.value
        facts: dict[str, Any] = {"levels": dict(sorted(levels.items())), "types": types}
        if targets := self.targets:
            first = targets[0]
            kind = first.named.kind if isinstance(first, _Other) else schema.type_of(first)
            facts |= {
                "n_targets": len(targets),
                "target_names": tuple(self.target_names),
                "flat_target": len(targets) == 1,
                "target_levels": _levels_of(schema, first),
                "label_type": schema.label_type if first == p else LABEL_TYPES.get(kind),
            }
        names = tuple(self.names)
        return after.changed(
            n_features=len(names), names=names, dtype=DOUBLE, every_level_occurs=False, **facts
        )


def _levels_of(schema: Schema, column: int | _Other) -> Levels | None:
    if isinstance(column, _Other):
        return column.levels
    return schema.levels.get(column) if column < schema.n_features else schema.target_levels
