"""Match what a caller gives to the columns that a model wants."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dgd.data import census, named, steps
from dgd.data.dataset import Dataset
from dgd.engine.lazy import lazy_array
from dgd.engine.runner import Runner
from dgd.errors import DataError, listing
from dgd.formats.arrays import is_frame, is_lazy
from dgd.formats.files.stream import NamedColumns
from dgd.formats.roles import Roles
from dgd.rows import Array, Collected, Reduction, Schema, Tile, View
from dgd.rows.schema import plain_name, positions
from dgd.rows.transforms import GIVEN
from dgd.rows.views import parts_of
from dgd.storage.location import Location


def as_dataset(
    X: Any, y: Any = None, sample_weight: Any = None, like: Schema | None = None
) -> Dataset:
    """Return X and y as a `Dataset`. `like` says which columns to take, and which hold labels."""
    if not isinstance(X, Dataset):
        own = list(X.columns) if is_frame(X) else list(getattr(X, "data_vars", ()))
        if like and like.names and own and all(isinstance(name, str) for name in own):
            X = (
                X
                if tuple(own) == like.names
                else X[[own[j] for j in positions(like.names, own, "X")]]
            )
        fits = like and like.levels and _width(X) == like.n_features and not hasattr(X, "nnz")
        categorical = list(like.levels) if like and fits else None
        return _as_given(Dataset(X, y, sample_weight, categorical=categorical))
    if y is not None or sample_weight is not None:
        raise ValueError(
            "A Dataset carries its own target and weights, so y and sample_weight must be None. "
            "Give them to dgd.Dataset or dgd.open_dataset."
        )
    return X


def _as_given(arrays: Dataset) -> Dataset:
    """Do what `as_given` does, without the cost of a view."""
    table: Any
    table, views = parts_of(arrays.unread)
    table = replace(table, schema=table.schema.changed(transforms=GIVEN))
    return Dataset.from_source(View.of(table, *views), arrays.lineage)


def _width(X: Any) -> int | None:
    if hasattr(X, "data_vars"):
        return len(X.data_vars)
    shape = X.shape if hasattr(X, "shape") else np.shape(X)
    return shape[1] if len(shape) == 2 else None


def passes_over(data: Dataset) -> Runner:
    """Return passes over the rows of positive weight, as a fit or a score sees them."""
    return Runner(census.weighed(data.source))


def unparsed_bytes(data: Dataset) -> int:
    """Return the size of the files that await parsing, unless a view leaves rows for later use."""
    files, views = parts_of(data.unread)
    whole = all(isinstance(view, steps.DropMissing | steps.AsGiven) for view in views)
    return files.size if isinstance(files, NamedColumns) and whole and not files.parsed else 0


def feature_attributes(schema: Schema) -> dict[str, Any]:
    """Return scikit-learn's `n_features_in_`, and `feature_names_in_` if there are names."""
    names = {"feature_names_in_": np.array(schema.names, object)} if schema.names else {}
    return {"n_features_in_": schema.n_features, **names}


def with_features(data: Dataset, wanted: Schema, user: str, keep: Sequence[str] = ()) -> Dataset:
    """Return `data` with the features that `user` was fitted on: by name if both have names.

    Its kept columns are then `keep`, which may be any of the columns that it has now.
    """
    data = _reopened(data, wanted, keep)
    if keep:
        source, names = named.offering(data.unread, keep)
        data = Dataset.from_source(source, data.lineage).through(named.Carry(names))
    schema = data.schema
    if wanted.names and schema.names:
        if wanted.names != schema.names:
            data = data.through(steps.Reorder(schema.positions(wanted.names), wanted.names))
    elif wanted.first_index is not None and schema.first_index is not None:
        if (wanted.first_index, wanted.n_features) != (schema.first_index, schema.n_features):
            data = data.through(steps.Renumber(wanted.first_index, wanted.n_features))
    elif schema.n_features != wanted.n_features:
        raise DataError(
            f"X has {schema.n_features} features, but {user} is expecting "
            f"{wanted.n_features} features as input."
        )
    if coded := [wanted.name(j) for j in data.schema.levels if j not in wanted.levels]:
        raise DataError(
            f"{listing(coded)} is categorical here, but {user} was fitted on its numbers. "
            "Give it as numbers."
        )
    return data.categorised(list(wanted.levels))


def _reopened(data: Dataset, wanted: Schema, keep: Sequence[str]) -> Dataset:
    """Open files again for just the columns that are wanted, and in the wanted way."""
    (files, views), schema = parts_of(data.unread), data.schema
    if not (isinstance(files, NamedColumns) and wanted.names and all(v.any_columns for v in views)):
        return data
    declared = {plain_name(schema.name(j)) for j in schema.levels}
    usable = not files.text_columns and all(
        plain_name(wanted.name(j)) in declared for j in wanted.levels
    )
    usable = usable and bool(schema.n_targets or not wanted.target_names)
    # Other columns would change which rows dropna leaves, and would mean parsing again.
    if usable and (views or wanted.names == schema.names):
        return data
    needed = list(dict.fromkeys([*keep, *(name for view in views for name in view.kept_needed())]))
    target, weight = (schema.target_names, schema.weight_name) if wanted.n_targets else (None, None)
    source = files.with_roles(Roles(target, weight=weight, keep=needed).like(wanted))
    return Dataset.from_source(View.of(source, *views), data.lineage)


def per_row(
    name: str,
    given: Any,
    data: Dataset,
    function: Callable[[Tile], Array],
    row_shape: tuple[int, ...],
    dtype: DTypeLike = np.float64,
) -> Any:
    """Return `function` of every row: a dask array if `given` is lazy, else a numpy array."""
    source = data.source.keeping(())
    if isinstance(given, Dataset) or is_lazy(given):
        return lazy_array(name, source, census.count_rows(source), function, row_shape, dtype)
    result = np.empty((source.layout().n_rows, *row_shape), dtype)

    def fill(_: Collected, tile: Tile) -> None:
        result[tile.numbers[0] : tile.numbers[-1] + 1] = function(tile).reshape(-1, *row_shape)

    with Runner(source, in_process=True) as runner:
        runner.reduce(Reduction(name, Collected, fill))
    return result


def write_frames(data: Dataset, frames: Any, location: Location) -> None:
    """Write what was made from `data`, but never over it."""
    from dgd.formats import predictions

    base: Any = parts_of(data.unread)[0]
    inputs = [file.location for file in getattr(base, "files", ())]
    inputs += [metadata.parent for metadata, _ in getattr(base, "stamps", ())]
    if any(map(location.overlaps, [*inputs, *filter(None, [data.lineage.location])])):
        raise DataError(f"{location} is the input, or part of it. Write to another path.")
    predictions.write_frames(location, frames)
