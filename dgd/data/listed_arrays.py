"""The arrays of a zarr group that another tool wrote, and roles that they could have."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from dgd.display import Panel
from dgd.formats.zarr.array import dimensions_of, is_text, reading_metadata
from dgd.formats.zarr.members import Members
from dgd.formats.zarr.stores import group_folder
from dgd.rows.roles import Roles
from dgd.storage.location import Location


@dataclass(frozen=True)
class _Listed:
    name: str
    type: str
    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    is_variable: bool  # it holds numbers, and is no coordinate


class ListedArrays:
    """What a group's metadata shows. One of dgd's own stores needs no listing, and has none."""

    def __init__(self, location: Location) -> None:
        self._location = location
        with reading_metadata(location):
            members = Members(group_folder(location))
            names = ["X", *members.column_names, *members.further_matrices()]
            found = (_listed(members, name) for name in dict.fromkeys(names))
            self._arrays = [] if members.manifest else list(filter(None, found))

    def panel(self) -> Panel | None:
        rows = [
            [a.name, a.type, " × ".join(f"{n:,}" for n in a.shape), ", ".join(a.dimensions)]
            for a in self._arrays
        ]
        title = f"Zarr group: {len(rows):,} arrays in {self._location.shown}"
        headings = "array", "type", "shape", "dimensions"
        return Panel(title, {}, headings, rows, (), range(4)) if rows else None

    def completed(self, given: Roles) -> Roles:
        """Return the roles with a guess at the target and the features, if they need one."""
        names, taken = {each.name for each in self._arrays}, set(given.named)
        free = [a for a in self._arrays if a.is_variable and a.name not in taken]
        free = [a for a in free if a.name not in ("X", "sample_weight") and "/" not in a.name]
        X = next((each for each in self._arrays if each.name == "X"), None)
        target = next((a for a in self._arrays if a.name in (given.target or ["y"])), None)
        if given.target is None and target is None:
            if X is not None:
                alike = [each for each in free if each.shape == X.shape[:1]]
            else:
                frames = Counter((each.shape, each.dimensions) for each in free)
                best = max(frames, key=lambda f: (frames[f], -len(f[0])), default=None)
                alike = [each for each in free if (each.shape, each.dimensions) == best]
            target = alike[-1] if alike else None
            given = replace(given, target=[target.name] if target else None)
        if target is None or "X" in names or given.features is not None:
            return given
        features = [a.name for a in free if a is not target and _can_explain(a, target)]
        return replace(given, features=features or None)


def _can_explain(array: _Listed, target: _Listed) -> bool:
    """Tell whether an array has a value, or a row of values, for each value of the target."""
    if len(target.shape) == 1 and len(array.shape) == 2:
        return (array.shape[:1], array.dimensions[:1]) == (target.shape, target.dimensions)
    return (array.shape, array.dimensions) == (target.shape, target.dimensions)


def _listed(members: Members, name: str) -> _Listed | None:
    if members.is_sparse(name):
        shape = tuple(members.node(name).attrs.get("shape", ()))
        return _Listed(name, "sparse", shape, (), False)
    array: Any = members.array(name)
    if array is None or array.attrs.get("encoding-type") == "null":  # anndata's None
        return None
    dimensions = dimensions_of(array) or ()
    type = "category" if name in members.levels else "text" if is_text(array) else str(array.dtype)
    has_numbers = name not in members.levels and array.dtype.kind in "biuf"
    is_variable = has_numbers and bool(array.ndim) and name not in dimensions
    return _Listed(name, type, array.shape, dimensions, is_variable)
