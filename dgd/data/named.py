"""Find a dataset's column by name, whatever its role, and read it with its own type."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgd.data.census import in_sequence
from dgd.errors import DataError
from dgd.formats.side_by_side import SideBySide
from dgd.formats.tables.rows import TableRows
from dgd.formats.tables.uses import date_format_of
from dgd.rows import Array, Levels, Schema, Source, Step, Tile, View
from dgd.rows.randomness import draw
from dgd.rows.schema import plain_name, positions, weight_name
from dgd.rows.views import parts_of
from dgd.values import times
from dgd.values.column import Column
from dgd.values.fields import (
    EXACT_FLOATS,
    NUMBERS,
    TIMES,
    BadCell,
    Field,
    Form,
    Kind,
    Need,
    Spelling,
)
from dgd.values.keys import keys_of
from dgd.values.labels import kind_of_times, read_values

_EXACT_AS_FEATURES = "float64", "float32", Kind.BOOLEAN
_TYPES_OF_LABELS = {"bool": Kind.BOOLEAN, "int64": Kind.INTEGER, "uint64": Kind.INTEGER}


@dataclass(frozen=True)
class Named:
    """A column that tiles carry, or else a feature, a target or the weight."""

    name: str  # as the data spells it
    kind: Kind  # of text from a file, what its first cells look like
    carried: bool
    spelling: Spelling | None = None
    categorical: bool = False
    as_codes: bool = False  # it is a category of the tiles, and is read as their codes

    @property
    def is_text(self) -> bool:
        return self.kind is Kind.TEXT or self.spelling is not None

    def needs(self, form: Form = Form.AS_IS, date_format: str | None = None) -> list[Need]:
        return [Need(self.name, form, date_format)] if self.carried else []

    def column(self, tile: Tile, form: Form = Form.AS_IS, date_format: str | None = None) -> Column:
        """Return the column for the tile's active rows.

        Raises:
            BadCell: If a cell cannot take the form.
        """
        need = Need(self.name, form, date_format)
        if not self.carried:
            return _restored(tile, self.name, self.as_codes).in_form(need)
        column = tile.carried[need if need in tile.carried else Need(self.name)]
        return tile.active(column).in_form(need)

    def missing(self, tile: Tile, infinity: bool = False) -> Array:
        """Return which active rows lack a value. With `infinity`, that counts as lacking."""
        column = self.column(tile)
        gaps = column.missing(as_number=self.kind in NUMBERS and not self.categorical)
        if infinity and self.kind in (Kind.FLOAT, Kind.INTEGER) and not self.categorical:
            with suppress(BadCell):
                return gaps | np.isinf(column.floats().to_numpy(zero_copy_only=False))
        return gaps

    def keys(
        self, tile: Tile, by_value: bool, date_format: str | None = None
    ) -> tuple[Array, pa.Array]:
        """Return a hash of each active row's value, and its label."""
        try:
            labels = self.column(tile, Form.LABEL if by_value else Form.TEXT, date_format).values
        except BadCell as bad:
            raise self.error(bad, tile, "Use another column") from None
        return keys_of(labels), labels

    def error(self, bad: BadCell, tile: Tile, advice: str) -> DataError:
        place = tile.schema.place(tile.row_numbers()[bad.row])
        return DataError(bad.message(self.name, place, advice))

    def date_format(self, source: Source) -> str:
        """Return the format of the dates in a column of text, or raise if it leaves that open."""
        return date_format_of(self.name, self.spelling, self.pieces(source))

    def pieces(self, source: Source) -> Iterator[Column]:
        """Yield the column piece by piece, reading as little else as possible."""
        if self.carried and (pieces := parts_of(source)[0].pieces_of(self.name)) is not None:
            return pieces
        return in_sequence(View.of(source, Carry([self])), self.column)


def locate(
    source: Source, names: Iterable[str], keep: Sequence[Kind] = ()
) -> tuple[Source, dict[str, Named]]:
    """Find columns. One of the kinds `keep`, if it is a feature only by default, becomes kept."""
    names = list(names)
    source = _keeping(source, names, keep)
    (base, steps), schema = parts_of(source), source.schema
    fields, roles = base.fields(), _roles(schema)
    changed = any(step.changes_values for step in steps)
    known = names_in(source)
    found = []
    for name in map(known.__getitem__, positions(names, known, "the data, or its kept columns")):
        own = name if name in fields else _spelt(name, fields)
        type, levels = roles.get(name, (None, None))
        exact = isinstance(base, SideBySide) and type in _EXACT_AS_FEATURES and levels is None
        if own is None or (type and name not in schema.kept and (changed or exact)):
            kind = (
                Kind.TEXT if levels is not None else Kind(type) if type in set(Kind) else Kind.FLOAT
            )
            found.append(Named(name, kind, False, categorical=levels is not None))
        else:
            field = fields[own]
            named = Named(
                own, field.kind, True, field.spelling, levels is not None or field.categorical
            )
            found.append(
                replace(named, kind=kind_of_text(source, named)) if _is_unknown(field) else named
            )
    return source, dict(zip(names, found, strict=True))


def names_in(source: Source) -> list[str]:
    """Return the names that `locate` can find."""
    schema = source.schema
    return list(dict.fromkeys([*schema.kept, *_roles(schema), *parts_of(source)[0].fields()]))


def target_names(schema: Schema) -> list[str]:
    """Return the names by which the targets are found. One that has none goes by y."""
    return list(schema.target_names or ["y"] * (schema.n_targets == 1))


def kind_of_text(source: Source, named: Named) -> Kind:
    """Tell what the first cells of a column of text look like."""
    spelling = named.spelling or Spelling()
    for piece in named.pieces(source):
        if texts := piece.without_gaps().unique().to_pylist():
            kind = read_values(texts, spelling, codes=True)[0]
            return kind_of_times(texts, spelling) if kind is Kind.TEXT else kind
    return Kind.TEXT


def _is_unknown(field: Field) -> bool:
    return field.kind is Kind.OTHER and field.spelling is not None


def _spelt(name: str, fields: Mapping[str, Field]) -> str | None:
    """Return the column that a feature was made from, which may be spelt in another case."""
    return next((own for own in fields if plain_name(own) == plain_name(name)), None)


def _roles(schema: Schema) -> dict[str, tuple[str, Levels | None]]:
    """Return the type and the levels of each feature, target and weight."""
    weights = [weight_name(schema)] if schema.weighted else []
    features = enumerate(schema.feature_names)
    return {
        **dict.fromkeys(weights, ("float64", None)),
        **dict.fromkeys(target_names(schema), (_target_type(schema), schema.target_levels)),
        **{name: (schema.type_of(j), schema.levels.get(j)) for j, name in features},
    }


def _target_type(schema: Schema) -> str:
    own = schema.label_type or ""
    return _TYPES_OF_LABELS.get(own, own if own == "float32" else "float64")


def _keeping(source: Source, names: list[str], kinds: Sequence[Kind]) -> Source:
    """Return the source with these columns kept, if they are of `kinds` and features by default."""
    (base, steps), wanted = parts_of(source), set(map(plain_name, names))
    if not isinstance(base, TableRows) or base.roles.features is not None:
        return source
    uses = (use for use in base.selection.features if plain_name(use.name) in wanted)
    free = (
        use for use in uses if use.is_undeclared_text or (use.kind in TIMES and not use.labelled)
    )
    kept = [use.name for use in free if use.kind in kinds]
    if not (0 < len(kept) < len(base.selection.features) and all(s.any_columns for s in steps)):
        return source
    return View.of(base.with_roles(replace(base.roles, keep=[*base.schema.kept, *kept])), *steps)


def _restored(tile: Tile, name: str, as_codes: bool) -> Column:
    """Return a feature, a target or the weight of the active rows, with the type that it had."""
    schema, levels, type = tile.schema, None, "float64"
    if name in (features := schema.feature_names):
        j, S = features.index(name), tile.csr
        values = tile.X[:, j] if S is None else S.matrix(len(features))[:, [j]].toarray()[:, 0]
        levels, type = schema.levels.get(j), schema.type_of(j)
    elif name in (targets := schema.target_names or ("y",)):
        values = tile.y[:, targets.index(name)]
        levels, type = schema.target_levels, _target_type(schema)
    else:
        values = tile.weights
    values = np.ascontiguousarray(
        tile.active(values), np.float32 if type == "float32" else np.float64
    )
    if type in TIMES and levels is None:
        return Column(
            times.from_days(values, pa.timestamp if type == Kind.TIMESTAMP else pa.duration)
        )
    numbers = pa.array(values, from_pandas=True)
    if levels is not None:
        codes = numbers.cast(pa.int32())
        return Column(
            codes if as_codes else pa.DictionaryArray.from_arrays(codes, _as_array(levels))
        )
    if type == Kind.INTEGER and (wide := np.abs(values) >= EXACT_FLOATS).any():
        raise DataError(
            f"Column {name!r} is held as float64 for fitting, which has rounded its long integers, "
            f"as at {schema.place(tile.row_numbers()[wide.argmax()])}. Open their source with "
            "it in keep or in categorical."
        )
    if type in (Kind.INTEGER, Kind.BOOLEAN):
        with suppress(pa.ArrowInvalid):  # unless a mean was filled in
            numbers = numbers.cast(pa.int64())
            return Column(numbers.cast(pa.bool_()) if type == Kind.BOOLEAN else numbers)
    return Column(numbers)


_latest: list[Any] = [None, None]


def _as_array(levels: Levels) -> pa.Array:
    """Convert levels, and remember the last, since each tile has the same."""
    known, array = _latest
    if known is not levels:
        _latest[:] = levels, (array := pa.array(levels, pa.string()))
    return array


@dataclass(frozen=True)
class Carry(Step):
    """Have tiles carry these columns, so that they outlast a change of features."""

    columns: Sequence[Named]
    form: Form = Form.AS_IS
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        if not (others := [each for each in self.columns if not each.carried]):
            return tile
        tile = tile.compact()
        return replace(
            tile, carried={**tile.carried, **{Need(n.name): n.column(tile) for n in others}}
        )

    def needs(self) -> Iterable[Need]:
        return [need for each in self.columns for need in each.needs(self.form)]


class Carried:
    """Columns that are to be carried. `view` finds them in a dataset, and `named` then has them.

    With `as_codes`, a categorical feature is carried as its codes, so it is not read again.
    """

    def __init__(
        self, names: Sequence[str], form: Form = Form.AS_IS, as_codes: bool = False
    ) -> None:
        self._names, self._form, self._as_codes = names, form, as_codes
        self.named = dict[str, Named]()

    def view(self, data: Any) -> Any:
        if not self._names:
            return data
        source, named = locate(data.unread, self._names)
        if self._as_codes:
            coded = set(map(source.schema.name, source.schema.levels))
            named |= {
                name: replace(each, carried=False, as_codes=True)
                for name, each in named.items()
                if each.name in coded
            }
        self.named.update({name: replace(each, carried=True) for name, each in named.items()})
        return data.on(source).through(Carry(list(named.values()), self._form))


@dataclass(frozen=True)
class ByName(Step):
    """A step that chooses rows by columns that the user named."""

    named: Mapping[str, Named]
    drops_rows = True

    @property
    def any_columns(self) -> bool:  # type: ignore[override]
        return all(each.carried for each in self.named.values())


@dataclass(frozen=True)
class DropMissingIn(ByName):
    """Keep the rows that have a finite value in each of the columns."""

    subset: Sequence[str]

    def __call__(self, tile: Tile) -> Tile:
        return tile.select(~np.any([np.zeros(len(tile), bool), *self.gaps(tile).values()], axis=0))

    def gaps(self, tile: Tile) -> dict[str, Array]:
        return {each.name: each.missing(tile, infinity=True) for each in self.named.values()}

    def needs(self) -> Iterable[Need]:
        return [need for each in self.named.values() for need in each.needs()]

    def identity(self) -> Any:
        return list(self.subset)


@dataclass(frozen=True)
class ShareBy(ByName):
    """Keep the rows whose uniform number, drawn from the seed and a value, is in [low, high)."""

    by: str
    date_format: str | None  # if it is text that holds dates
    seed: int
    low: float
    high: float

    def __call__(self, tile: Tile) -> Tile:
        keys = self.named[self.by].keys(tile, True, self.date_format)[0].view(np.int64)
        return replace(tile, rows=draw(tile.rows, keys, 0, self.seed, self.low, self.high))

    def needs(self) -> Iterable[Need]:
        return self.named[self.by].needs(Form.LABEL, self.date_format)

    def identity(self) -> Any:
        return [self.by, self.seed, self.low, self.high]


def locate_key(source: Source, name: str) -> tuple[Source, Mapping[str, Named], str | None]:
    """Find a column whose values group the rows. Also return its format, if it is dates as text."""
    source, named = locate(source, [name], keep=[Kind.TEXT, *TIMES])
    dated = named[name].spelling and named[name].kind is Kind.TIMESTAMP
    return source, named, named[name].date_format(source) if dated else None
