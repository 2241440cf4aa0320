"""A zarr group as a table: lay the arrays and columns that the user named side by side."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from dgd.errors import DataError, listing
from dgd.formats.columns import Columns, Combined, Converted, pick
from dgd.formats.side_by_side import Catalogue, SideBySide, pieces_of, require_equal_rows
from dgd.formats.zarr.array import (
    coded,
    dimensions_of,
    is_text,
    reading_metadata,
    stamps_of,
    with_gaps,
    zarr_columns,
)
from dgd.formats.zarr.conventions import type_of, with_missing
from dgd.formats.zarr.extent import Extent
from dgd.formats.zarr.members import Members, Reference
from dgd.formats.zarr.sparse import CompressedRows
from dgd.formats.zarr.stores import group_folder
from dgd.formats.zarr.times import UndecodableTime
from dgd.formats.zarr.writer import TICKS
from dgd.rows import Array, Levels, Reading, Schema
from dgd.rows.roles import Roles
from dgd.rows.schema import MAX_COLUMNS, tile_dtype
from dgd.storage.location import Location
from dgd.storage.staging import recover
from dgd.values.fields import EXACT_FLOATS, LABEL_TYPES, TIMES, Field, Kind, LazyFields, Need

_FEW_ARRAYS = 4  # each thread may hold a file of each open


def open_group(
    location: Location, roles: Roles, fill_missing: bool, extent: Extent | None = None
) -> SideBySide:
    """Open a zarr group as a table whose columns have `roles`: all of its rows, or an `extent`."""
    recover(location)
    with reading_metadata(location):
        table = _Group(location, fill_missing, extent).table(roles)
    return replace(table, reopen=partial(open_group, location, roles, fill_missing, extent))


class _Group(Catalogue):
    def __init__(
        self, location: Location, fill_missing: bool, extent: Extent | None = None
    ) -> None:
        self._location, self._fill_missing, self._extent = location, fill_missing, extent
        self.folder = group_folder(location)
        self._members = Members(self.folder, extent)
        self._manifest, self._array = self._members.manifest, self._members.array
        self._targets: set[str] = set()  # these three go by the names of arrays
        self._declared: set[str] = set()  # as categorical
        self._coded: dict[str, Levels] = {}  # the levels that were found by reading
        self._kept = self._manifest.kept_columns() if self._manifest else {}
        self._rows: list[tuple[str, Columns]] = []
        self._keep: list[str] = []
        # `table` settles these. Until then, an array's rows are along its first axis.
        self._many, self._stored_times, self._frame = True, False, {"": 0}

    def table(self, roles: Roles) -> SideBySide:
        self.roles = roles
        roles = self._with_own_names(roles) if roles.target_is_optional else roles
        targets = self._members.resolve(roles.target, default="y")
        weights = self._members.resolve(roles.weight, default="sample_weight")
        self._require_dense(targets + weights)
        features = self._members.features(roles.features)
        if roles.features is None:
            features = self._without(features, targets + weights) or self._others(
                roles, targets + weights
            )
        if not features:
            names = listing(self._members.array_names)
            raise DataError(
                f"{self._location} has no array named 'X'. Say which arrays to use with features= "
                f"and target=.{names and f' It has {names}.'}"
            )
        watched = sorted({reference.array_name for reference in features + targets + weights})
        matrix = features[0].array_name
        if sparse := self._sparse(features):
            features = []
        self._stored_times = roles.untyped
        self._declared = {
            self._reference(name).array_name
            for name in roles.categorical
            if self._members.has(name)
        }
        self._targets = {target.array_name for target in targets}
        self._many = len({each.array_name for each in features + targets}) > _FEW_ARRAYS
        if sparse:
            self._frame = {"": sparse.shape[0]}
        else:
            self._frame = self._find_frame(features, targets)
        self._name_rows([*targets, *features, *weights, *map(self._reference, roles.keep)])
        groups = [self._columns(group) for group in (features, targets, weights)]
        groups[0] += [(matrix, sparse)] if sparse else []
        self._rows = [named for group in groups for named in group]
        require_equal_rows(self._rows)
        # Features need no keeping.
        self._keep = [n for n in roles.keep or self._kept if self._reference(n).column is None]
        X, y, weight = (tuple(columns for _, columns in group) for group in groups)
        if weight and weight[0].shape[1] != 1:
            raise DataError(f"The weight {weights[0].name!r} must have one value per row.")
        n_targets = sum(columns.shape[1] for columns in y)
        flat = [r.column is not None or not self._across(r.array_name) for r in targets]
        levels, types = self._levels_of(features), self._types_of(features)
        schema = Schema(
            n_features=sum(columns.shape[1] for columns in X),
            names=self._members.labels(matrix, 1) if sparse else self._names(features),
            dtype=tile_dtype(*(columns.dtype for columns in X)),
            n_targets=n_targets,
            target_names=self._names(targets),
            flat_target=n_targets == 0 or flat == [True],
            weighted=bool(weight),
            levels=levels,
            leading=self._leading(features),
            types=types and {j: kind for j, kind in types.items() if j not in levels},
            target_levels=self._levels_of(targets).get(0),
            n_sparse=sparse.shape[1] if sparse else 0,
            row_entries=sparse.row_entries if sparse else 0,
            kept={name: self.field(name) for name in self._keep},
            **(self._manifest.facts() if self._manifest else {}),
        )
        if not (self._manifest and targets and targets[0].array_name == "y"):
            type = (self._types_of(targets) or {}).get(0) if schema.flat_target else None
            schema = schema.changed(label_type=LABEL_TYPES.get(type or ""))
        if any(self._counts_time(name) for name in watched):
            schema = schema.changed(
                **({"types": None} if roles.untyped else {"decoded_times": True})
            )
        parts = (part for name in watched for part in self._members.parts(name))
        stamps = tuple(stamp for part in parts for stamp in stamps_of(part))
        return SideBySide(schema, X, y, weight, stamps, catalogue=self)

    def _with_own_names(self, roles: Roles) -> Roles:
        """Return a model's roles, with the group's defaults for the names that it does not use."""
        has_x = self._members.node("X") is not None
        if has_x and not self._members.lie_outside_x(roles.features):
            roles = replace(roles, features=None)
        if not all(map(self._members.has, roles.target or ())):
            roles = replace(roles, target=None)
        return roles if self._array("sample_weight") is None else replace(roles, weight=None)

    def with_roles(self, roles: Roles) -> SideBySide:
        return open_group(self._location, roles, self._fill_missing, self._extent)

    def fields(self) -> Mapping[str, Field]:
        others = () if self._manifest else self._members.column_names
        return LazyFields([*self._keep, *self._kept, *others], self.field)

    def field(self, name: str) -> Field:
        column = self._kept[name] if name in self._kept else self.open(Need(name))
        return column.field(name)

    def open(self, need: Need) -> Any:
        from dgd.formats.typed_rows import TypedRows
        from dgd.formats.zarr.kept import KeptRows

        values = self.values(need.name)
        require_equal_rows([*self._rows[:1], (need.name, values)])
        if (kept := self._kept.get(need.name)) is None:
            return TypedRows(values.shape, values.dtype, values)
        ticks = None
        if kept.ticks_serve(need.form):
            ticks = self._read(self._reference(need.name).array_name + TICKS, any_type=True)
        return KeptRows(values.shape, values.dtype, kept, values, ticks)

    def values(self, name: str) -> Columns:
        """Return one column's exact values, in their own type. Codes become their labels.

        A gap is NaN, NaT or the empty text, and in integers and booleans it is masked.
        """
        reference = self._reference(name)
        self._require_dense([reference])
        array_name = reference.array_name
        columns = self._picked(self._read(array_name, any_type=True), [reference])
        if columns.shape[1] != 1:
            raise DataError(f"{name!r} in {self._location} must have one value per row.")
        if (categories := self._members.categories.get(array_name)) is not None:
            stored = zarr_columns(categories, self._fill_missing, any_type=True)
            with stored.reader(Reading()) as read:
                labels = read(range(stored.shape[0]))[:, 0]
        elif self._manifest and (levels := self._levels_of([reference])):
            labels = np.array(levels[0], object)
        else:
            return columns
        labels = labels.astype(object) if labels.dtype.kind in "UT" else labels
        padded = np.concatenate([labels, np.zeros(1, labels.dtype)])
        return Converted.of(columns, partial(_labels_at, padded), 1, labels.dtype)

    def _reference(self, name: str) -> Reference:
        """Find a name among the columns that dgd kept, and then among all others."""
        if name in self._kept:
            array_name = f"kept/{list(self._kept).index(name)}"
            if self._array(array_name) is None:
                raise DataError(
                    f"{self._location} lacks its kept column {name!r}, as a copy by another tool "
                    "may. Use the original."
                )
            return Reference(name, array_name)
        return self._members.find(name)

    def _sparse(self, features: list[Reference]) -> CompressedRows | None:
        """Return the sparse matrix that holds the features, if one does."""
        name, *others = dict.fromkeys(reference.array_name for reference in features)
        if others or not self._members.is_sparse(name):
            self._require_dense(features)
            return None
        return CompressedRows.of(self._members, name, self._location, self._fill_missing)

    def _require_dense(self, references: list[Reference]) -> None:
        for reference in references:
            if self._members.is_sparse(reference.array_name):
                raise DataError(
                    f"{reference.name!r} in {self._location} is sparse, so it can serve only as "
                    f"features, and only beside other columns of {reference.array_name!r}. Store "
                    "the columns that you need in one sparse matrix, or as dense arrays."
                )

    def _read(self, name: str, any_type: bool) -> Columns:
        """Return an array's exact values if `any_type`, and otherwise its numbers."""
        array, axes, frame = self._array(name), self._axes(name), self._frame
        if self._manifest:
            array = self._manifest.committed(array)
        sizes = tuple(frame.values()) if len(frame) > 1 else (array.shape[axes[0]],)
        options = self._fill_missing, sizes, axes, any_type, self._many, self._stored_times
        columns = zarr_columns(array, *options)
        if (mask := self._members.masks.get(name)) is None:
            return columns
        gaps = zarr_columns(mask, *options)
        require_equal_rows([(name, columns), ("its mask", gaps)])
        if not any_type:
            dtype = tile_dtype(columns.dtype)
            columns = Converted.of(columns, partial(np.asarray, dtype=dtype), 1, dtype)
        return Combined(columns.shape, columns.dtype, columns, gaps, with_missing)

    def _numbers(self, name: str) -> Columns:
        """Return an array's numbers, or the codes of its labels."""
        if self._needs_own_codes(name):
            exact = not (self._stored_times and self._counts_time(name))
            columns, self._coded[name] = coded(name, self._read(name, any_type=exact))
            return columns
        columns, has_codes = self._read(name, any_type=False), name in self._members.levels
        return Converted.of(columns, with_gaps, 1, np.float32) if has_codes else columns

    def _counts_time(self, name: str) -> bool:
        """Tell whether an array's numbers stand for times, by its attribute `units`."""
        if (array := self._array(name)) is None or array.dtype.kind not in "iuf":
            return False
        try:
            return type_of(array, stored_times=False) in TIMES
        except UndecodableTime:
            return True

    def _needs_own_codes(self, name: str) -> bool:
        """Tell whether an array holds labels that float64 could not stand for."""
        if is_text(array := self._array(name)):
            return name in self._declared or name in self._targets
        if name not in self._declared or name in self._members.levels or self._across(name):
            return False
        type = type_of(array, self._stored_times)
        if type != Kind.INTEGER or self._counts_time(name):
            return type in TIMES or self._counts_time(name)
        first = next(pieces_of(self._read(name, any_type=False)), np.zeros(1))
        return name in self._targets or bool((np.abs(first) >= EXACT_FLOATS).any())

    def _placed(self, references: list[Reference]) -> Iterator[tuple[int, Reference]]:
        """Yield each reference with the position of its first column."""
        first = 0
        for reference in references:
            yield first, reference
            name = reference.array_name
            across = self._across(name) if reference.column is None else []
            first += math.prod(self._array(name).shape[axis] for axis in across)

    def _levels_of(self, references: list[Reference]) -> dict[int, Levels]:
        """Return the levels of each categorical column, by its position among `references`."""
        stored = {name: {0: own} for name, own in (self._members.levels | self._coded).items()}
        if manifest := self._manifest:
            stored["X"] = manifest.by_position("levels") or {}
            stored["y"] = {} if (labels := manifest.target_levels) is None else {0: tuple(labels)}
        return self._by_position(references, stored)

    def _leading(self, features: list[Reference]) -> dict[int, Levels]:
        stored = {name: {0: self._members.levels[name]} for name in self._members.ordered}
        if self._manifest:
            stored["X"] = self._manifest.by_position("leading") or {}
        return self._by_position(features, stored)

    def _types_of(self, references: list[Reference]) -> dict[int, str] | None:
        """Return the entries of `Schema.types` for the references that are single columns."""
        if self._manifest:
            stored = self._manifest.by_position("types")
            return stored and self._by_position(references, {"X": stored})
        names = {reference.array_name for reference in references}
        kinds = {name: type_of(self._array(name), self._stored_times) for name in names}
        return {
            first: kind
            for first, reference in self._placed(references)
            if (kind := kinds[reference.array_name])
            and (reference.column is not None or not self._across(reference.array_name))
        }

    def _by_position(
        self, references: list[Reference], stored: Mapping[str, Any]
    ) -> dict[int, Any]:
        """Move what is `stored` for each array's columns to their positions among `references`."""
        found: dict[int, Any] = {}
        for first, reference in self._placed(references):
            own = stored.get(reference.array_name, {})
            if reference.column is None:
                found |= {first + j: value for j, value in own.items()}
            elif reference.column in own:
                found[first] = own[reference.column]
        return found

    def _others(self, roles: Roles, used: list[Reference]) -> list[Reference]:
        """Return the columns that have no other use, in a group that is a table of 1-D arrays."""
        arrays = {name: self._array(name) for name in self._members.array_names}
        shapes = {(array.shape, dimensions_of(array)) for array in arrays.values()}
        if len(shapes) != 1 or len(next(iter(shapes))[0]) != 1:
            return []
        taken = {each.array_name for each in (*used, *map(self._reference, roles.keep))}
        taken |= {*(next(iter(shapes))[1] or ())} - {*roles.categorical}  # xarray's index
        return [Reference(name, name) for name in arrays if name not in taken]

    def _without(self, features: list[Reference], used: list[Reference]) -> list[Reference]:
        """Remove from the features the columns of X that serve as the target or the weight."""
        taken = {reference.column for reference in used if reference.array_name == "X"}
        if not taken:
            return features
        labels = self._members.labels("X", axis=-1) or ()
        return [Reference(label, "X", j) for j, label in enumerate(labels) if j not in taken]

    def _find_frame(self, features: list[Reference], targets: list[Reference]) -> dict[str, int]:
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

    def _name_rows(self, references: list[Reference]) -> None:
        """Give rows that have no dimension's name that of the first array with one."""
        if "" in self._frame and not self._manifest:
            arrays = (self._array(reference.array_name) for reference in references)
            named = (dimensions_of(array) for array in arrays if array is not None)
            self._frame = {next(filter(None, named), ("",))[0]: self._frame[""]}

    def _axes(self, name: str) -> tuple[int | None, ...]:
        """Return an array's axis for each dimension of the frame: None where it has none."""
        array, frame = self._array(name), self._frame
        own = dimensions_of(array) or ()
        axes = tuple(own.index(dimension) if dimension in own else None for dimension in frame)
        if own and set(axes) == {None} and "" not in frame and not self._manifest:
            raise DataError(
                f"{name!r} in {self._location} lies along {listing(own)}, but the rows lie along "
                f"{listing(frame)}, so nothing says which values belong together. If they match "
                "by position, give the dimensions one name, as with xarray's swap_dims."
            )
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

    def _columns(self, references: list[Reference]) -> list[tuple[str, Columns]]:
        result = []
        for (name, whole), run in groupby(references, lambda r: (r.array_name, r.column is None)):
            columns, chosen = self._numbers(name), list(run)
            result += [(name, self._picked(columns, chosen))] * (len(chosen) if whole else 1)
        return result

    def _picked(self, columns: Columns, chosen: list[Reference]) -> Columns:
        """Return the part of one array's columns that `chosen` stands for."""
        name = chosen[0].array_name
        if chosen[0].column is None:
            return columns
        axes = self._axes(name)
        if rows := [reference.name for reference in chosen if reference.axis in axes]:
            raise DataError(f"{listing(rows)} labels a row of {name!r}, not a column.")
        return pick(columns, [each.column or 0 for each in chosen])

    def _names(self, references: list[Reference]) -> tuple[str, ...] | None:
        names: list[str] = []
        for reference in references:
            if reference.column is not None:
                names.append(reference.name)
                continue
            array, across = self._array(reference.array_name), self._across(reference.array_name)
            labels = self._members.labels(reference.array_name, across[0] if across else -1)
            if labels and (across or self._manifest):
                names += labels
            elif len(references) == 1 and (across or reference.name in ("X", "y")):
                return None
            elif across:
                width = min(array.shape[across[0]], MAX_COLUMNS)
                names += (f"{reference.name}{j}" for j in range(width))
            else:
                names.append(reference.name)
        return tuple(names) or None


def _labels_at(labels: Array, codes: Array) -> Array:
    """Look up codes, of which NaN and the negative are gaps. The last label is a spare."""
    missing = ~(codes >= 0)
    return with_missing(labels[np.where(missing, -1, codes).astype(np.intp)], missing)
