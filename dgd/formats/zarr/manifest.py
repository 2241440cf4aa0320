"""What dgd records about a store that it wrote, in the group's attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from dgd.errors import DataError
from dgd.formats.zarr.writer import read_group, write_group
from dgd.rows import Levels, Schema
from dgd.rows.transforms import RAW, Transforms
from dgd.storage.location import Location
from dgd.storage.records import require_version
from dgd.values.fields import TIMES, Spelling

if TYPE_CHECKING:
    from dgd.formats.zarr.kept import Kept

FORMAT_VERSION = 2
# These stand beside "dgd", where a reader of version 1 would take no further field.
_TRANSFORMS, _COLUMNS, _SOURCES = "dgd_transforms", "dgd_columns", "dgd_sources"
_AS_IN_SCHEMA = "weight_name every_level_occurs label_type first_index transforms"


@dataclass(frozen=True)
class Manifest:
    feature_names: Sequence[str] | None
    target_names: Sequence[str] | None
    weight_name: str | None = None
    levels: Mapping[str, Levels] = field(default_factory=dict)  # by the column's position
    every_level_occurs: bool = False
    target_levels: Sequence[str] | None = None
    label_type: str | None = None
    first_index: int | None = None
    kept: Mapping[str, str] = field(default_factory=dict)
    date_format: str | None = None
    decimal: str = "."
    files: list[str] = field(default_factory=list)  # sampled digests, which an earlier dgd wrote
    complete: bool = True
    rows_before_append: int | None = None  # set while an append changes the arrays' shapes
    transforms: Transforms = RAW
    columns: Mapping[str, Any] | None = None  # "types" and "leading" by position, "kept" by name
    sources: Mapping[str, Any] | None = None  # as `Ledger` writes it

    @classmethod
    def describing(cls, schema: Schema, kept: Mapping[str, "Kept"]) -> Self:
        spelling = next((each.spelling for each in kept.values() if each.spelling), Spelling())
        undated = (each.spelling for each in kept.values() if not each.holds_times)
        columns: dict[str, Any] = {
            "types": schema.types and {str(j): type for j, type in schema.types.items()},
            "decoded_times": schema.decoded_times,
            "zones": dict(schema.zones),
            "offset": schema.offset,
            "leading": {str(j): levels for j, levels in schema.leading.items()},
            "kept": {name: each.as_json() for name, each in kept.items()},
        }
        return cls(
            schema.names,
            schema.target_names,
            levels={str(j): levels for j, levels in schema.levels.items()},
            target_levels=schema.target_levels,
            kept={name: each.kind for name, each in kept.items()},
            date_format=next((each.date_format for each in undated if each), None),
            decimal=spelling.decimal or ".",
            columns=columns,
            **{name: getattr(schema, name) for name in _AS_IN_SCHEMA.split()},
        )

    def facts(self) -> dict[str, Any]:
        """Return the fields of a `Schema` that do not depend on which columns are chosen."""
        facts = {name: getattr(self, name) for name in _AS_IN_SCHEMA.split()}
        defaults: dict[str, Any] = {"decoded_times": False, "zones": {}, "offset": None}
        return facts | {name: (self.columns or {}).get(name, own) for name, own in defaults.items()}

    @classmethod
    def of(cls, attributes: Mapping[str, Any], location: Location) -> Self | None:
        if "dgd" not in attributes:
            return None
        fields = dict(attributes["dgd"])
        require_version(location, fields.pop("format_version"), FORMAT_VERSION)
        if not fields["complete"]:
            raise DataError(
                f"{location} is incomplete: it is being written, or its writer stopped. "
                "Wait, or delete it and write it again."
            )
        transforms = Transforms.from_json(attributes.get(_TRANSFORMS))
        columns, sources = attributes.get(_COLUMNS), attributes.get(_SOURCES)
        return cls(**fields, transforms=transforms, columns=columns, sources=sources)

    @classmethod
    def read(cls, location: Location) -> Self | None:
        return cls.of(read_group(location), location)

    def write(self, location: Location, durable: bool = True) -> None:
        """Write the lowest version whose readers would make no wrong use of the rows."""
        fields = dict(vars(self))
        beside = {
            _TRANSFORMS: fields.pop("transforms").as_json(),
            _COLUMNS: fields.pop("columns"),
            _SOURCES: fields.pop("sources"),
        }
        timed = not set(TIMES).isdisjoint((self.by_position("types") or {}).values())
        ticked = any(each.ticks for each in self.kept_columns().values())
        offset = (self.columns or {}).get("offset")
        later = self.transforms.steps or self.by_position("leading") or timed or ticked or offset
        fields["format_version"] = FORMAT_VERSION if later else 1
        write_group(location, {"dgd": fields, **beside}, durable)

    def by_position(self, fact: str) -> dict[int, Any] | None:
        """Return the features' "levels", "leading" levels or "types". None without a record."""
        stored = self.levels if fact == "levels" else (self.columns or {}).get(fact)
        if stored is None:
            return None
        return {int(j): own if isinstance(own, str) else tuple(own) for j, own in stored.items()}

    def kept_columns(self) -> dict[str, "Kept"]:
        if not self.kept:
            return {}

        from dgd.formats.zarr.kept import Kept

        # Of the columns without a record of their own. In those, NA may be text.
        spelling = Spelling(self.decimal, na_values=(), date_format=self.date_format)
        records = (self.columns or {}).get("kept", {})
        return {
            name: Kept.from_json(kind, records.get(name), spelling)
            for name, kind in self.kept.items()
        }

    def fits(self, schema: Schema) -> bool:
        """Whether the names and levels could be those of the columns that `schema` found."""
        named = (self.feature_names, schema.n_features), (self.target_names, schema.n_targets)
        return (
            all(not names or len(names) == width for names, width in named)
            and all(0 <= int(j) < schema.n_features for j in self.levels)
            and (self.target_levels is None or schema.n_targets == 1)
        )

    def committed(self, array: Any) -> Any:
        """Return the array without the rows of an append that did not finish."""
        if self.rows_before_append is None:
            return array
        metadata = array.metadata.update_shape((self.rows_before_append, *array.shape[1:]))
        return type(array).from_dict(array.store_path, metadata.to_dict())
