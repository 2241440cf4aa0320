"""What the names in a zarr group stand for, as dgd, xarray and anndata use them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import zarr

from dgd.errors import DataError
from dgd.formats.zarr.array import dimensions_of, open_store
from dgd.formats.zarr.labels import is_text, labels_in
from dgd.formats.zarr.manifest import Manifest
from dgd.rows.schema import Levels, positions
from dgd.storage.location import Location


@dataclass(frozen=True)
class Reference:
    """An array, or one labelled column of it."""

    name: str
    array_name: str
    column: int | None = None
    axis: int = 1  # along which the label was found


class Members:
    def __init__(self, location: Location) -> None:
        self._location = location
        try:
            self.group = zarr.open(open_store(location), mode="r", use_consolidated=False)
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(
                f"{location} is not a zarr group, or it was left incomplete. Check the path."
            ) from None
        if isinstance(self.group, zarr.Array):
            raise DataError(
                f"{location} is a single zarr array. Open the group that holds X and y, or pass "
                "the arrays to dgd.Dataset(X, y)."
            )
        self.manifest = Manifest.of(self.group.attrs, location)
        self.is_anndata = self.group.attrs.get("encoding-type") == "anndata"
        self._arrays: dict[str, Any] = {}
        self.levels: dict[str, Levels] = {}  # of the arrays that hold labels

    def array(self, name: str) -> Any:
        """anndata keeps the columns that describe rows under obs, and categories as groups."""
        if name not in self._arrays:
            found = None
            if not {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
                found = self.group.get(name)
                if found is None and self.is_anndata:
                    found = self.group.get(f"obs/{name}")
            if isinstance(found, zarr.Group):
                if found.attrs.get("encoding-type") == "categorical":
                    self.levels[name] = labels_in(found["categories"])
                    found = found["codes"]
                elif found.attrs.get("encoding-type") == "nullable-string-array":
                    found = found["values"]
            self._arrays[name] = found if isinstance(found, zarr.Array) else None
        return self._arrays[name]

    def has(self, name: str) -> bool:
        return self.array(name) is not None or name in self._labelled

    def names_of_x(self) -> tuple[str, ...] | None:
        if self.manifest:
            return self.labels("X", axis=1)
        columns = self.group.get("var")
        if columns is None or "_index" not in columns.attrs:
            return None
        names = labels_in(columns[columns.attrs["_index"]])
        return names if len(set(names)) == len(names) else None

    def resolve(self, names: str | Sequence[str] | None, default: str) -> list[Reference]:
        if names is None:
            return [] if self.array(default) is None else [Reference(default, default)]
        return [self.find(name) for name in ([names] if isinstance(names, str) else names)]

    def find(self, name: str) -> Reference:
        # In dgd's own stores the user's names come first: a feature may be called "y".
        if self.manifest and name in self._labelled:
            return self._labelled[name]
        if self.array(name) is not None:
            return Reference(name, name)
        if name in self._labelled:
            return self._labelled[name]
        known = list(dict.fromkeys([*self.group.array_keys(), *self._labelled]))
        return self.find(known[positions([name], known, str(self._location))[0]])

    @cached_property
    def _labelled(self) -> dict[str, Reference]:
        return {
            label: Reference(label, name, column, axis)
            for name in (("X", "y") if self.manifest else sorted(self.group.array_keys()))
            for axis in (0, 1)
            for column, label in enumerate(self.labels(name, axis) or ())
        }

    def labels(self, name: str, axis: int) -> tuple[str, ...] | None:
        """The names of an array's columns: dgd's own, or an xarray coordinate of text."""
        if self.manifest:
            names = {"X": self.manifest.feature_names, "y": self.manifest.target_names}.get(name)
            return tuple(names) if names else None
        dimensions = dimensions_of(self.array(name))
        if not dimensions or len(dimensions) != 2:
            return None
        coordinate = self.array(dimensions[axis])
        if coordinate is None or not is_text(coordinate):
            return None
        return labels_in(coordinate)
