"""A zarr group as a table: lay the arrays and columns that the user named side by side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import zarr

from dgd.errors import DataError, listing
from dgd.formats.columns import Columns, Converted, pick
from dgd.formats.roles import Roles
from dgd.formats.side_by_side import SideBySide, require_equal_rows
from dgd.formats.zarr.array import (
    as_times,
    coded_text,
    dimensions_of,
    is_text,
    labels_in,
    open_store,
    reading_metadata,
    stamps_of,
    with_gaps,
    zarr_columns,
)
from dgd.formats.zarr.manifest import Manifest
from dgd.formats.zarr.sparse import PARTS, CompressedRows
from dgd.rows import Levels, Schema
from dgd.rows.schema import MAX_COLUMNS, positions, tile_dtype
from dgd.storage.location import Location
from dgd.storage.staging import recover

_FEW_ARRAYS = 4  # each thread may hold a file of each open


@dataclass(frozen=True)
class _Reference:
    """An array, or one labelled column of it."""

    name: str
    array_name: str
    column: int | None = None
    axis: int = 1  # along which the label was found


class _Members:
    """Finds what the names in a group stand for, as dgd, xarray and anndata use them."""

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
        """Return the named array, or None. For anndata, look under obs and into categories too."""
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

    def resolve(self, names: str | Sequence[str] | None, default: str) -> list[_Reference]:
        if names is None:
            return [] if self.array(default) is None else [_Reference(default, default)]
        return [self.find(name) for name in ([names] if isinstance(names, str) else names)]

    def find(self, name: str) -> _Reference:
        # In dgd's own stores the user's names come first: a feature may be called "y".
        if self.manifest and name in self._labelled:
            return self._labelled[name]
        if self.array(name) is not None:
            return _Reference(name, name)
        if name in self._labelled:
            return self._labelled[name]
        known = list(dict.fromkeys([*self.group.array_keys(), *self._labelled]))
        return self.find(known[positions([name], known, str(self._location))[0]])

    @cached_property
    def _labelled(self) -> dict[str, _Reference]:
        return {
            label: _Reference(label, name, column, axis)
            for name in (("X", "y") if self.manifest else sorted(self.group.array_keys()))
            for axis in (0, 1)
            for column, label in enumerate(self.labels(name, axis) or ())
        }

    def labels(self, name: str, axis: int) -> tuple[str, ...] | None:
        """Return the names of an array's columns: dgd's own, or an xarray coordinate of text."""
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


def open_group(location: Location, roles: Roles, fill_missing: bool) -> SideBySide:
    """Open a zarr group as a table whose columns have `roles`."""
    recover(location)
    if not location.exists() and not (location / "zarr.json").exists():
        raise FileNotFoundError(f"There is no dataset at {location}. Check the path.")
    with reading_metadata(location):
        table = _Group(location, fill_missing).table(roles)
    return replace(table, reopen=partial(open_group, location, roles, fill_missing))


class _Group:
    def __init__(self, location: Location, fill_missing: bool) -> None:
        self._location, self._fill_missing = location, fill_missing
        self._members = _Members(location)
        self._manifest, self._array = self._members.manifest, self._members.array
        self._labels_allowed: set[str] = set()
        self._kept_kinds = self._manifest.kept if self._manifest else {}
        self._many, self._frame = True, dict[str, int]()  # `table` settles these

    def table(self, roles: Roles) -> SideBySide:
        matrix = self._members.group.get("X")
        sparse = None
        if isinstance(matrix, zarr.Group):
            n_rows = self._manifest.rows_before_append if self._manifest else None
            sparse = CompressedRows.of(matrix, self._location, n_rows, self._fill_missing)
        if roles.target_is_optional:  # the names are a model's, which the group may not use
            if matrix is not None:
                roles = replace(roles, features=None)
            if not all(map(self._members.has, roles.target or ())):
                roles = replace(roles, target=None)
            if self._array("sample_weight") is not None:
                roles = replace(roles, weight=None)
        targets = self._members.resolve(roles.target, default="y")
        weights = self._members.resolve(roles.weight, default="sample_weight")
        features = [] if sparse else self._members.resolve(roles.features, default="X")
        if roles.features is None:
            features = self._without(features, targets + weights)
        if not features and not sparse:
            raise DataError(
                f"{self._location} has no array named 'X'. Say which arrays to use with features= "
                f"and target=. It has {listing(self._members.group.array_keys())}."
            )
        self._labels_allowed = {*roles.categorical, *(target.array_name for target in targets)}
        self._many = len({each.array_name for each in features + targets}) > _FEW_ARRAYS
        self._frame = {"": sparse.shape[0]} if sparse else self._find_frame(features, targets)
        groups = [self._columns(group) for group in (features, targets, weights)]
        groups[0] += [("X", sparse)] if sparse else []
        kept = self._kept(roles.keep)
        require_equal_rows([*(named for group in groups for named in group), *kept.items()])
        X, y, weight = (tuple(columns for _, columns in group) for group in groups)
        if weight and weight[0].shape[1] != 1:
            raise DataError(f"The weight {weights[0].name!r} must have one value per row.")
        n_targets = sum(columns.shape[1] for columns in y)
        flat = [r.column is not None or not self._across(r.array_name) for r in targets]
        chosen = features and (roles.features or not self._members.is_anndata)
        schema = Schema(
            n_features=sum(columns.shape[1] for columns in X),
            names=self._names(features) if chosen else self._members.names_of_x(),
            dtype=tile_dtype(*(columns.dtype for columns in X)),
            n_targets=n_targets,
            target_names=self._names(targets),
            flat_target=n_targets == 0 or flat == [True],
            weighted=bool(weight),
            levels=self._levels_of(features),
            target_levels=self._levels_of(targets).get(0),
            n_sparse=sparse.shape[1] if sparse else 0,
            row_entries=sparse.row_entries if sparse else 0,
            kept={name: self._kept_kinds.get(name) or _kind(each) for name, each in kept.items()},
            **(self._manifest.facts() if self._manifest else {}),
        )
        if not targets or targets[0].array_name != "y":
            schema = schema.changed(label_type=None)
        watched = {reference.array_name for reference in features + targets + weights}
        watched |= {f"X/{name}" for name in PARTS if sparse}
        stamps = sum((stamps_of(self._array(name)) for name in sorted(watched)), ())
        return SideBySide(schema, X, y, weight, stamps, kept=tuple(kept.values()))

    def _kept(self, names: Sequence[str]) -> dict[str, Columns]:
        """Return the named kept columns, or else all that dgd stored. Features need no keeping."""
        stored = {name: f"kept/{j}" for j, name in enumerate(self._kept_kinds)}
        kept = {}
        for name in names or stored:
            if name in stored or self._members.find(name).column is None:
                array_name = stored.get(name) or self._members.find(name).array_name
                kept[name] = self._read(array_name, any_type=True)
                kept[name] = as_times(kept[name], self._array(array_name))
                if name in self._members.levels and name not in stored:
                    labels = np.array([*self._members.levels[name], ""], object)
                    kept[name] = Converted.of(kept[name], labels.__getitem__, 1, object)
        return kept

    def _read(self, name: str, any_type: bool) -> Columns:
        array, axes, frame = self._array(name), self._axes(name), self._frame
        if self._manifest:
            array = self._manifest.committed(array)
        sizes = tuple(frame.values()) if len(frame) > 1 else (array.shape[axes[0]],)
        return zarr_columns(array, self._fill_missing, sizes, axes, any_type, self._many)

    def _values(self, name: str) -> Columns:
        """Return an array's numbers, or the codes of its labels."""
        text = is_text(self._array(name)) and name in self._labels_allowed
        columns = self._read(name, any_type=text)
        if text:
            columns, self._members.levels[name] = coded_text(columns)
            return columns
        coded = name in self._members.levels
        return Converted.of(columns, with_gaps, 1, np.float32) if coded else columns

    def _levels_of(self, references: list[_Reference]) -> dict[int, Levels]:
        """Return the levels of each categorical column, by its position among `references`."""
        stored = {name: {0: levels} for name, levels in self._members.levels.items()}
        if manifest := self._manifest:
            stored["X"] = {int(j): tuple(levels) for j, levels in manifest.levels.items()}
            stored["y"] = {} if (labels := manifest.target_levels) is None else {0: tuple(labels)}
        found, first = dict[int, Levels](), 0
        for reference in references:
            own = stored.get(name := reference.array_name, {})
            if reference.column is None:
                found |= {first + j: levels for j, levels in own.items()}
                first += math.prod(self._array(name).shape[axis] for axis in self._across(name))
            else:
                found |= {first: own[reference.column]} if reference.column in own else {}
                first += 1
        return found

    def _without(self, features: list[_Reference], used: list[_Reference]) -> list[_Reference]:
        """Remove from the features the columns of X that serve as the target or the weight."""
        taken = {reference.column for reference in used if reference.array_name == "X"}
        if not taken:
            return features
        labels = self._members.labels("X", axis=-1) or ()
        return [_Reference(label, "X", j) for j, label in enumerate(labels) if j not in taken]

    def _find_frame(self, features: list[_Reference], targets: list[_Reference]) -> dict[str, int]:
        """Return the dimensions whose cells are the rows: one, or all of a gridded target's."""
        leader = self._array((targets or features)[0].array_name)
        dimensions = dimensions_of(leader)
        if not dimensions:
            return {"": leader.shape[0] if leader.ndim else 0}
        spanned = [dimensions_of(self._array(f.array_name)) or ("",) for f in features]
        used = {dimension for each in spanned for dimension in each}
        whole_arrays = all(reference.column is None for reference in features + targets)
        gridded = len(dimensions) > 2 or (
            bool(targets) and whole_arrays and used == set(dimensions) and not self._manifest
        )
        return dict(list(zip(dimensions, leader.shape, strict=True))[: None if gridded else 1])

    def _axes(self, name: str) -> tuple[int | None, ...]:
        """Return an array's axis for each dimension of the frame: None where it has none."""
        array, frame = self._array(name), self._frame
        own = dimensions_of(array) or ()
        axes = tuple(own.index(dimension) if dimension in own else None for dimension in frame)
        if axes == (None,):
            axes = (0,)
        placed = [(a, size) for a, size in zip(axes, frame.values(), strict=True) if a is not None]
        misfit = len(frame) > 1 and any(array.shape[a] != size for a, size in placed)
        if misfit or array.ndim - len(placed) not in (0, 1):
            raise DataError(
                f"{name!r} in {self._location} has the shape {array.shape}, which is not one "
                "value or one row of values for each row of the target."
            )
        return axes

    def _across(self, name: str) -> list[int]:
        """Return the axis of an array that holds its columns, if there is one."""
        return sorted(set(range(self._array(name).ndim)) - set(self._axes(name)))

    def _columns(self, references: list[_Reference]) -> list[tuple[str, Columns]]:
        result = []
        for (name, whole), run in groupby(references, lambda r: (r.array_name, r.column is None)):
            columns, axes = self._values(name), self._axes(name)
            chosen = list(run)
            if whole:
                result += [(name, columns)] * len(chosen)
            elif rows := [reference.name for reference in chosen if reference.axis in axes]:
                raise DataError(f"{listing(rows)} labels a row of {name!r}, not a column.")
            else:
                result.append((name, pick(columns, [each.column or 0 for each in chosen])))
        return result

    def _names(self, references: list[_Reference]) -> tuple[str, ...] | None:
        names: list[str] = []
        for reference in references:
            array, across = self._array(reference.array_name), self._across(reference.array_name)
            labels = self._members.labels(reference.array_name, across[0] if across else -1)
            if reference.column is not None:
                names.append(reference.name)
            elif labels and (across or self._manifest):
                names += labels
            elif len(references) == 1 and (across or reference.name in ("X", "y")):
                return None
            elif across:
                width = min(array.shape[across[0]], MAX_COLUMNS)
                names += (f"{reference.name}{j}" for j in range(width))
            else:
                names.append(reference.name)
        return tuple(names) or None


def _kind(columns: Columns) -> str:
    """Return the kind of a kept column that dgd did not write."""
    from dgd.formats.kept_columns import from_stored, kind_of

    return kind_of(from_stored(np.empty(0, columns.dtype), "text").dtype)
