"""Give each column of a table its role, and say what is wrong with a cell that does not fit it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from dgd.errors import DataError, listing
from dgd.formats.tables.table import Table
from dgd.formats.tables.uses import BadColumn, Use, by_position, is_sparse
from dgd.rows import Schema
from dgd.rows.roles import Roles
from dgd.rows.schema import plain_name, whole_columns
from dgd.values.fields import LABEL_TYPES, TIMES, BadCell, Field, Kind, Spelling
from dgd.values.labels import kind_of_times

_ROW_ENTRIES = 64  # in a sparse row, as a guess until the rows are read


@dataclass(frozen=True)
class Selection:
    features: Sequence[Use]
    targets: Sequence[Use]
    weights: Sequence[Use]  # none or one
    kept: dict[str, Field]

    @classmethod
    def of(cls, table: Table, roles: Roles) -> Self:
        def find(names: Sequence[str]) -> dict[int, str]:
            return dict(zip(table.find(names), names, strict=True))

        own, target = set(map(plain_name, table.names)), roles.target
        categorical = roles.categorical
        if roles.target_is_optional and not own.issuperset(map(plain_name, target or ())):
            categorical, target = [name for name in categorical if name not in (target or ())], ()
        targets, weight = find(target or ()), find([roles.weight] if roles.weight else [])
        kept, declared = find(roles.keep), find(categorical)
        if roles.features is None:
            used = {*targets, *({*weight, *kept} - declared.keys())}
            free = ((j, name) for j, name in enumerate(table.names) if name and j not in used)
            features = {
                j: declared.get(j, n)
                for j, n in free
                if j in declared or not table.field(j).is_index
            }
        else:
            features = find(whole_columns(roles.features, table.names))
            # A categorical is a feature, whether or not it is listed as one too.
            features |= {j: name for j, name in declared.items() if j not in {*features, *targets}}
        if both := [name for j, name in features.items() if j in targets]:
            raise DataError(f"{listing(both)} is both a feature and the target. Choose one.")
        if not features:
            raise DataError(
                f"{table} has no column left to be a feature. It has {listing(table.names)}; if "
                "those should be more columns, give the read option delimiter."
            )
        expected = types_of(roles.other)

        def feature(j: int, name: str) -> Use:
            field, type = table.field(j), expected.get(plain_name(name))
            return Use.of(name, field, j in declared or (field.categorical and not type), type)

        def outcome(j: int, name: str) -> Use:
            return Use.of(name, table.field(j), j in declared or table.field(j).holds_labels)

        selection = cls(
            [feature(j, name) for j, name in features.items()],
            [outcome(j, name) for j, name in targets.items()],
            [Use.of(name, table.field(j), False) for j, name in weight.items()],
            {name: table.field(j) for j, name in kept.items()},
        )
        if len(targets) > 1 and any(use.labelled for use in selection.targets):
            raise DataError("With several targets, all must be numbers.")
        return selection

    @property
    def uses(self) -> list[Use]:
        return [*self.features, *self.targets, *self.weights]

    @cached_property
    def schema(self) -> Schema:
        """The columns. Their levels are not known yet."""
        features, first = self.features, self.targets[0] if self.targets else None
        names = tuple(name for use in features for name in use.names)
        targets = tuple(name for use in self.targets for name in use.names)
        sparse, labelled = is_sparse(features), [use for use in features if use.labelled]
        return Schema(
            n_features=len(names),
            names=names,
            n_targets=len(targets),
            target_names=targets or None,
            flat_target=len(targets) <= 1,
            weighted=bool(self.weights),
            weight_name=self.weights[0].name if self.weights else None,
            levels=by_position(features, {use.name: () for use in labelled}),
            leading=by_position(features, {use.name: use.field.order or None for use in labelled}),
            every_level_occurs=True,
            types=by_position(features, {use.name: use.type for use in features}),
            zones=zones_of(features),
            target_levels=() if first and first.labelled else None,
            label_type=LABEL_TYPES.get(first.kind) if first else None,
            n_sparse=len(names) if sparse else 0,
            row_entries=_ROW_ENTRIES if sparse else 0,
            kept=self.kept,
        )

    def settled(self, table: Table) -> Self:
        """Return the selection with the formats of its dates, which may take some reading."""
        features, targets = (
            [use.settled(table.column(use.name)) for use in uses]
            for uses in (self.features, self.targets)
        )
        return replace(self, features=features, targets=targets)


def explain(
    bad: BadColumn, place: str, features: Sequence[Use], gaps: Sequence[str] = ()
) -> DataError:
    """Return the error for a cell that does not fit its role, with the likeliest remedy."""
    use, cell = bad.use, bad.cell
    text = [each.name for each in features if each.is_undeclared_text]
    if use.field.kind in (Kind.OTHER, Kind.VECTOR):
        advice = "Leave the column out. Lists are features only if all have one length"
    elif use.name in text:
        advice = "Name a column of text in categorical, or in keep, or leave it out of features"
        if others := [name for name in text if name != use.name]:
            advice += f". The same goes for {listing(others)}"
        if gaps:
            advice += f". Also, {listing(gaps)} has empty cells, which dropna leaves out"
    elif use.kind in TIMES:
        advice = "Correct it, or name the column in keep"
    elif not use.field.spelling:
        advice = "If the column holds labels, name it in categorical"
    elif _is_time(cell, use.field.spelling):
        advice = (
            "A column holds times only if its first rows do: move such a row to the top, convert "
            "the file to Parquet, or name the column in keep"
        )
    elif set(str(cell.value)) <= set("0123456789+-.,' \xa0\u202f"):
        advice = "If it is one, give the read options decimal and thousands"
    else:
        advice = (
            "Correct it, or make it a missing value with the read option na_values. If the "
            "column holds labels, name it in categorical"
        )
    return DataError(cell.message(use.name, place, advice))


def _is_time(cell: BadCell, spelling: Spelling) -> bool:
    return kind_of_times([str(cell.value).strip()], spelling) in TIMES


def zones_of(uses: Sequence[Use]) -> dict[str, str]:
    typed = (use for use in uses if use.field.kind is Kind.TIMESTAMP and not use.field.spelling)
    return {use.name: getattr(use.field.type, "tz", None) or "" for use in typed}


def types_of(other: Schema | None) -> dict[str, str]:
    """Return the type of each column that another schema has as numbers."""
    if other is None or other.names is None:
        return {}
    numbers = (j for j in range(other.n_features) if j not in other.levels)
    return {plain_name(other.name(j)): other.type_of(j) for j in numbers}
