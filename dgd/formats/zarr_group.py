"""A zarr group as a table: find the arrays and columns that the user named."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import zarr

from dgd.core.errors import DataError, listing, unknown_name
from dgd.core.schema import MAX_COLUMNS, Schema, tile_dtype
from dgd.formats import zarr_array
from dgd.formats.columns import Columns, pick
from dgd.formats.location import Location
from dgd.formats.staging import recover
from dgd.formats.table import Table, require_equal_rows
from dgd.formats.zarr_manifest import Manifest


@dataclass(frozen=True)
class Choice:
    """The names that the user gave. None is the default."""

    target: Sequence[str] | None = None
    features: Sequence[str] | None = None
    weight: str | None = None


@dataclass(frozen=True)
class _Reference:
    """An array, or one labelled column of it."""

    name: str
    array_name: str
    column: int | None = None
    axis: int = 1  # along which the label was found


def open_group(location: Location, choice: Choice, fill_missing: bool) -> Table:
    recover(location)
    if not location.exists() and not (location / "zarr.json").exists():
        raise FileNotFoundError(f"There is no dataset at {location}. Check the path.")
    with zarr_array.reading_metadata(location):
        table = _Group(location, fill_missing).table(choice)
    return replace(table, reopen=partial(open_group, location, choice, fill_missing))


class _Group:
    def __init__(self, location: Location, fill_missing: bool) -> None:
        self._location, self._fill_missing = location, fill_missing
        try:
            self._group = zarr.open(
                zarr_array.open_store(location), mode="r", use_consolidated=False
            )
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(
                f"{location} is not a zarr group, or it was left incomplete. Check the path."
            ) from None
        if isinstance(self._group, zarr.Array):
            raise DataError(
                f"{location} is a single zarr array. Open the group that holds X and y, or pass "
                "the arrays to dgd.Dataset(X, y)."
            )
        self._manifest = Manifest.of(self._group.attrs, location)
        self._arrays: dict[str, Any] = {}

    def table(self, choice: Choice) -> Table:
        targets = self._resolve(choice.target, default="y")
        weights = self._resolve(choice.weight, default="sample_weight")
        features = self._resolve(choice.features, default="X")
        if choice.features is None:
            features = self._without(features, targets + weights)
        if not features:
            raise DataError(
                f"{self._location} has no array named 'X'. Say which arrays to use with features= "
                f"and target=. It has {listing(self._group.array_keys())}."
            )
        frame = self._frame(features, targets)
        groups = [self._columns(group, frame) for group in (features, targets, weights)]
        require_equal_rows([named for group in groups for named in group])
        X, y, weight = (tuple(columns for _, columns in group) for group in groups)
        if weight and weight[0].shape[1] != 1:
            raise DataError(f"The weight {weights[0].name!r} must have one value per row.")
        n_targets = sum(columns.shape[1] for columns in y)
        one_dimensional = len(targets) == 1 and (
            targets[0].column is not None or self._array(targets[0].array_name).ndim <= len(frame)
        )
        schema = Schema(
            n_features=sum(columns.shape[1] for columns in X),
            names=self._names(features, frame),
            dtype=tile_dtype(*(columns.dtype for columns in X)),
            n_targets=n_targets,
            target_names=self._names(targets, frame),
            flat_target=n_targets == 0 or one_dimensional,
            weighted=bool(weight),
        )
        watched = {reference.array_name for reference in features + targets + weights}
        stamps = sum((zarr_array.stamps(self._array(name)) for name in sorted(watched)), ())
        return Table(schema, X, y, weight, stamps)

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            is_path = not {"", ".", ".."} & set(name.replace("\\", "/").split("/"))
            found = self._group.get(name) if is_path else None
            self._arrays[name] = found if isinstance(found, zarr.Array) else None
        return self._arrays[name]

    def _resolve(self, names: str | Sequence[str] | None, default: str) -> list[_Reference]:
        if names is None:
            return [] if self._array(default) is None else [_Reference(default, default)]
        return [self._find(name) for name in ([names] if isinstance(names, str) else names)]

    def _find(self, name: str) -> _Reference:
        # In dgd's own stores the user's names come first: a feature may be called "y".
        if self._manifest and name in self._labelled:
            return self._labelled[name]
        if self._array(name) is not None:
            return _Reference(name, name)
        if name in self._labelled:
            return self._labelled[name]
        raise unknown_name(name, [*self._group.array_keys(), *self._labelled], str(self._location))

    @cached_property
    def _labelled(self) -> dict[str, _Reference]:
        return {
            label: _Reference(label, name, column, axis)
            for name in (("X", "y") if self._manifest else sorted(self._group.array_keys()))
            for axis in (0, 1)
            for column, label in enumerate(self._labels(name, axis) or ())
        }

    def _labels(self, name: str, axis: int) -> tuple[str, ...] | None:
        """The names of an array's columns: dgd's own, or an xarray coordinate of text."""
        if self._manifest:
            names = {"X": self._manifest.feature_names, "y": self._manifest.target_names}.get(name)
            return tuple(names) if names else None
        dimensions = zarr_array.dimensions(self._array(name))
        if not dimensions or len(dimensions) != 2:
            return None
        coordinate = self._array(dimensions[axis])
        if coordinate is None or coordinate.dtype.kind not in "UTOS":
            return None
        zarr_array.require_no_pickle(coordinate)
        return tuple(x.decode() if isinstance(x, bytes) else str(x) for x in coordinate[:].tolist())

    def _without(self, features: list[_Reference], used: list[_Reference]) -> list[_Reference]:
        """A column of X that serves as the target or the weight is not also a feature."""
        taken = {reference.column for reference in used if reference.array_name == "X"}
        if not taken:
            return features
        labels = self._labels("X", axis=-1) or ()
        return [_Reference(label, "X", j) for j, label in enumerate(labels) if j not in taken]

    def _frame(self, features: list[_Reference], targets: list[_Reference]) -> dict[str, int]:
        """The dimensions whose cells are the rows: one, or all of a gridded target's."""
        leader = self._array((targets or features)[0].array_name)
        dimensions = zarr_array.dimensions(leader)
        if not dimensions:
            return {"": leader.shape[0] if leader.ndim else 0}
        spanned = [zarr_array.dimensions(self._array(f.array_name)) or ("",) for f in features]
        used = {dimension for each in spanned for dimension in each}
        whole_arrays = all(reference.column is None for reference in features + targets)
        gridded = len(dimensions) > 2 or (
            bool(targets) and whole_arrays and used == set(dimensions) and not self._manifest
        )
        return dict(list(zip(dimensions, leader.shape, strict=True))[: None if gridded else 1])

    def _axes(self, name: str, frame: dict[str, int]) -> tuple[int | None, ...]:
        array = self._array(name)
        own = zarr_array.dimensions(array) or ()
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
        self, references: list[_Reference], frame: dict[str, int]
    ) -> list[tuple[str, Columns]]:
        result = []
        for (name, whole), run in groupby(references, lambda r: (r.array_name, r.column is None)):
            array, axes = self._array(name), self._axes(name, frame)
            if self._manifest:
                array = self._manifest.committed(array)
            sizes = tuple(frame.values()) if len(frame) > 1 else (array.shape[axes[0]],)
            columns = zarr_array.zarr_columns(array, self._fill_missing, sizes, axes)
            chosen = list(run)
            if whole:
                result += [(name, columns)] * len(chosen)
            elif rows := [reference.name for reference in chosen if reference.axis in axes]:
                raise DataError(f"{listing(rows)} labels a row of {name!r}, not a column.")
            else:
                result.append((name, pick(columns, [each.column or 0 for each in chosen])))
        return result

    def _names(self, references: list[_Reference], frame: dict[str, int]) -> tuple[str, ...] | None:
        names: list[str] = []
        for reference in references:
            array, axes = self._array(reference.array_name), self._axes(reference.array_name, frame)
            across = [axis for axis in range(array.ndim) if axis not in axes]
            labels = self._labels(reference.array_name, across[0] if across else -1)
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
