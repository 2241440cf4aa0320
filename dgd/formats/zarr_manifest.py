"""What dgd records about a store that it wrote, in the group's attribute "dgd"."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from dgd.core.errors import DataError
from dgd.formats.location import Location

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    feature_names: list[str] | None
    target_names: list[str] | None
    complete: bool = True
    rows_before_append: int | None = None  # set while an append changes the arrays' shapes
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, attributes: Mapping[str, Any], location: Location) -> Self | None:
        if "dgd" not in attributes:
            return None
        fields = attributes["dgd"]
        if fields["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"{location} has format version {fields['format_version']}, and this dgd reads "
                f"up to {FORMAT_VERSION}. Upgrade dgd."
            )
        if not fields["complete"]:
            raise DataError(
                f"{location} is incomplete: it is being written, or its writer stopped. "
                "Wait, or delete it and write it again."
            )
        return cls(**fields)

    @classmethod
    def read(cls, location: Location) -> Self | None:
        try:
            group = json.loads((location / "zarr.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls.of(group.get("attributes", {}), location)

    def write(self, location: Location, durable: bool = True) -> None:
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"dgd": asdict(self)}}
        (location / "zarr.json").write_bytes(json.dumps(group, indent=1).encode(), durable)

    def committed(self, array: Any) -> Any:
        """The array without the rows of an append that did not finish."""
        if self.rows_before_append is None:
            return array
        metadata = array.metadata.update_shape((self.rows_before_append, *array.shape[1:]))
        return type(array).from_dict(array.store_path, metadata.to_dict())
