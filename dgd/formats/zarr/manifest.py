"""What dgd records about a store that it wrote, in the group's attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dgd.errors import DataError
from dgd.formats.zarr.writer import read_group, write_group
from dgd.rows import Levels, Schema
from dgd.rows.transforms import RAW, Transforms
from dgd.storage.location import Location
from dgd.storage.records import require_version

FORMAT_VERSION = 2
# It stands beside "dgd", where a reader of version 1 would take no further field.
_TRANSFORMS = "dgd_transforms"
_AS_IN_SCHEMA = (
    "weight_name every_level_occurs label_type first_index date_format decimal transforms"
)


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
    files: list[str] = field(default_factory=list)  # digests of what was ingested
    complete: bool = True
    rows_before_append: int | None = None  # set while an append changes the arrays' shapes
    transforms: Transforms = RAW

    @classmethod
    def describing(cls, schema: Schema, files: list[str]) -> Self:
        return cls(
            schema.names,
            schema.target_names,
            levels={str(j): levels for j, levels in schema.levels.items()},
            target_levels=schema.target_levels,
            kept=schema.kept,
            files=files,
            **{name: getattr(schema, name) for name in _AS_IN_SCHEMA.split()},
        )

    def facts(self) -> dict[str, Any]:
        """Return the fields of a `Schema` that do not depend on which columns are chosen."""
        return {name: getattr(self, name) for name in _AS_IN_SCHEMA.split()}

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
        return cls(**fields, transforms=Transforms.from_json(attributes.get(_TRANSFORMS)))

    @classmethod
    def read(cls, location: Location) -> Self | None:
        return cls.of(read_group(location), location)

    def write(self, location: Location, durable: bool = True) -> None:
        """Write the lowest version whose readers would make no wrong use of the rows."""
        fields = {name: value for name, value in vars(self).items() if name != "transforms"}
        fields["format_version"] = FORMAT_VERSION if self.transforms.steps else 1
        write_group(location, {"dgd": fields, _TRANSFORMS: self.transforms.as_json()}, durable)

    def committed(self, array: Any) -> Any:
        """Return the array without the rows of an append that did not finish."""
        if self.rows_before_append is None:
            return array
        metadata = array.metadata.update_shape((self.rows_before_append, *array.shape[1:]))
        return type(array).from_dict(array.store_path, metadata.to_dict())
