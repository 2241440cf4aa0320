"""A zarr group as a table: lay the arrays and columns that the user named side by side."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import zarr

from dgd.errors import DataError, listing
from dgd.formats.columns import Columns, pick
from dgd.formats.roles import Roles
from dgd.formats.table import Table, require_equal_rows
from dgd.formats.zarr.array import (
    as_times,
    dimensions_of,
    reading_metadata,
    stamps_of,
    zarr_columns,
)
from dgd.formats.zarr.labels import coded_numbers, coded_text, decoded, is_text
from dgd.formats.zarr.members import Members, Reference
from dgd.formats.zarr.sparse import PARTS, CompressedRows
from dgd.rows.schema import MAX_COLUMNS, Levels, Schema, tile_dtype
from dgd.storage.location import Location
from dgd.storage.staging import recover

_FEW_ARRAYS = 4  # each thread may hold a file of each open


def open_group(location: Location, roles: Roles, fill_missing: bool) -> Table:
    recover(location)
    if not location.exists() and not (location / "zarr.json").exists():
        raise FileNotFoundError(f"There is no dataset at {location}. Check the path.")
    with reading_metadata(location):
        table = _Group(location, fill_missing).table(roles)
    return replace(table, reopen=partial(open_group, location, roles, fill_missing))


class _Group:
    def __init__(self, location: Location, fill_missing: bool) -> None:
        self._location, self._fill_missing = location, fill_missing
        self._members = Members(location)
        self._manifest, self._array = self._members.manifest, self._members.array
        self._labels_allowed: set[str] = set()
        self._many = True

    def table(self, roles: Roles) -> Table:
        matrix = self._members.group.get("X")
        sparse = self._sparse(matrix) if isinstance(matrix, zarr.Group) else None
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
        frame = {"": sparse.shape[0]} if sparse else self._frame(features, targets)
        groups = [self._columns(group, frame) for group in (features, targets, weights)]
        groups[0] += [("X", sparse)] if sparse else []
        kept = self._kept(roles.keep, frame)
        require_equal_rows([*(named for group in groups for named in group), *kept.items()])
        X, y, weight = (tuple(columns for _, columns in group) for group in groups)
        if weight and weight[0].shape[1] != 1:
            raise DataError(f"The weight {weights[0].name!r} must have one value per row.")
        n_targets = sum(columns.shape[1] for columns in y)
        one_dimensional = len(targets) == 1 and (
            targets[0].column is not None or self._array(targets[0].array_name).ndim <= len(frame)
        )
        schema = Schema(
            n_features=sum(columns.shape[1] for columns in X),
            names=self._names(features, frame)
            if features and (roles.features or not self._members.is_anndata)
            else self._members.names_of_x(),
            dtype=tile_dtype(*(columns.dtype for columns in X)),
            n_targets=n_targets,
            target_names=self._names(targets, frame),
            flat_target=n_targets == 0 or one_dimensional,
            weighted=bool(weight),
            levels=self._levels_of(features, frame),
            target_levels=self._levels_of(targets, frame).get(0),
            n_sparse=sparse.shape[1] if sparse else 0,
            row_entries=sparse.row_entries if sparse else 0,
            kept={name: self._kind(name, columns) for name, columns in kept.items()},
            **(self._manifest.facts() if self._manifest else {}),
        )
        if not targets or targets[0].array_name != "y":
            schema = schema.changed(label_type=None)
        watched = {reference.array_name for reference in features + targets + weights}
        watched |= {f"X/{name}" for name in PARTS if sparse}
        stamps = sum((stamps_of(self._array(name)) for name in sorted(watched)), ())
        return Table(schema, X, y, weight, stamps, kept=tuple(kept.values()))

    def _sparse(self, group: Any) -> CompressedRows:
        n_rows = self._manifest.rows_before_append if self._manifest else None
        return CompressedRows.of(group, self._location, n_rows, self._fill_missing)

    def _kept(self, names: Sequence[str], frame: dict[str, int]) -> dict[str, Columns]:
        """All that dgd stored, unless some are named. A feature is there to be read anyway."""
        stored = {
            name: f"kept/{j}"
            for j, name in enumerate(self._manifest.kept if self._manifest else ())
        }
        kept = {}
        for name in names or stored:
            if name in stored or self._members.find(name).column is None:
                array_name = stored.get(name) or self._members.find(name).array_name
                kept[name] = self._read(array_name, frame, any_type=True)
                kept[name] = as_times(kept[name], self._array(array_name))
                if name in self._members.levels and name not in stored:
                    kept[name] = decoded(kept[name], self._members.levels[name])
        return kept

    def _kind(self, name: str, columns: Columns) -> str:
        from dgd.formats.kept_columns import kind_of_array

        stored = self._manifest.kept.get(name) if self._manifest else None
        return stored or kind_of_array(columns.dtype)

    def _read(self, name: str, frame: dict[str, int], any_type: bool) -> Columns:
        array, axes = self._array(name), self._axes(name, frame)
        if self._manifest:
            array = self._manifest.committed(array)
        sizes = tuple(frame.values()) if len(frame) > 1 else (array.shape[axes[0]],)
        return zarr_columns(array, self._fill_missing, sizes, axes, any_type, self._many)

    def _values(self, name: str, frame: dict[str, int]) -> Columns:
        """An array's numbers, or the codes of its labels."""
        text = is_text(self._array(name)) and name in self._labels_allowed
        columns = self._read(name, frame, any_type=text)
        if text:
            columns, self._members.levels[name] = coded_text(columns)
            return columns
        return coded_numbers(columns) if name in self._members.levels else columns

    def _levels_of(self, references: list[Reference], frame: dict[str, int]) -> dict[int, Levels]:
        stored: dict[str, Any] = {
            name: {"0": levels} for name, levels in self._members.levels.items()
        }
        if manifest := self._manifest:
            stored["X"] = manifest.levels
            stored["y"] = {} if manifest.target_levels is None else {"0": manifest.target_levels}
        found, first = dict[int, Levels](), 0
        for reference in references:
            own = {
                int(j): tuple(levels) for j, levels in stored.get(reference.array_name, {}).items()
            }
            if reference.column is None:
                found |= {first + j: levels for j, levels in own.items()}
                array, axes = (
                    self._array(reference.array_name),
                    self._axes(reference.array_name, frame),
                )
                first += math.prod(size for a, size in enumerate(array.shape) if a not in axes)
            else:
                found |= {first: own[reference.column]} if reference.column in own else {}
                first += 1
        return found

    def _without(self, features: list[Reference], used: list[Reference]) -> list[Reference]:
        """A column of X that serves as the target or the weight is not also a feature."""
        taken = {reference.column for reference in used if reference.array_name == "X"}
        if not taken:
            return features
        labels = self._members.labels("X", axis=-1) or ()
        return [Reference(label, "X", j) for j, label in enumerate(labels) if j not in taken]

    def _frame(self, features: list[Reference], targets: list[Reference]) -> dict[str, int]:
        """The dimensions whose cells are the rows: one, or all of a gridded target's."""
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

    def _axes(self, name: str, frame: dict[str, int]) -> tuple[int | None, ...]:
        array = self._array(name)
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

    def _columns(
        self, references: list[Reference], frame: dict[str, int]
    ) -> list[tuple[str, Columns]]:
        result = []
        for (name, whole), run in groupby(references, lambda r: (r.array_name, r.column is None)):
            columns, axes = self._values(name, frame), self._axes(name, frame)
            chosen = list(run)
            if whole:
                result += [(name, columns)] * len(chosen)
            elif rows := [reference.name for reference in chosen if reference.axis in axes]:
                raise DataError(f"{listing(rows)} labels a row of {name!r}, not a column.")
            else:
                result.append((name, pick(columns, [each.column or 0 for each in chosen])))
        return result

    def _names(self, references: list[Reference], frame: dict[str, int]) -> tuple[str, ...] | None:
        names: list[str] = []
        for reference in references:
            array, axes = self._array(reference.array_name), self._axes(reference.array_name, frame)
            across = [axis for axis in range(array.ndim) if axis not in axes]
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
