"""Match what a caller gives to the columns that a model wants."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dgd.data import census, steps
from dgd.data.categories import Recode
from dgd.data.dataset import Dataset
from dgd.data.opening import is_path, open_dataset
from dgd.engine.lazy import lazy_array
from dgd.engine.runner import Runner
from dgd.errors import DataError, listing
from dgd.formats.arrays import side_by_side
from dgd.formats.libraries import is_a, is_frame, is_lazy, is_query
from dgd.formats.side_by_side import SideBySide
from dgd.rows import Array, Collected, Reading, Reduction, Schema, Source, Tile, View
from dgd.rows.roles import Roles
from dgd.rows.schema import plain_name, positions, whole_columns
from dgd.rows.transforms import GIVEN
from dgd.rows.views import parts_of
from dgd.storage.location import Location
from dgd.values.fields import TIMES, Kind

_EXACT_FLOATS = 2**53


def as_dataset(
    X: Any, y: Any = None, sample_weight: Any = None, like: Schema | None = None
) -> Dataset:
    """Return X and y as a `Dataset`. `like` says which columns to take, and which hold labels."""
    if isinstance(X, Dataset):
        if y is not None or sample_weight is not None:
            raise ValueError(
                "A Dataset carries its own target and weights, so y and sample_weight must be "
                "None. Give them to dgd.Dataset or dgd.open_dataset."
            )
        return X
    if isinstance(X, np.ndarray) or not _is_table(X, y, sample_weight, like):
        return _as_given(_of_arrays(X, y, sample_weight, like))
    if not all(isinstance(name, str | None) for name in (y, sample_weight)):
        raise ValueError("With a path, y and sample_weight must be the names of columns, or None.")
    data = open_dataset(X, target=y, weight=sample_weight, like=like)
    return data if is_path(X) else data.as_given()


def as_table(X: Any, like: Schema) -> Dataset:
    """Do what `as_dataset` does, but leave a frame all of its columns."""
    names = X.column_names if is_a(X, "pyarrow", "Table") else X.columns if is_frame(X) else [None]
    if like.names and all(isinstance(name, str) for name in names):
        return open_dataset(X, like=like).as_given()
    return as_dataset(X, like=like)


def _is_table(X: Any, y: Any, weight: Any, like: Schema | None) -> bool:
    """Tell whether X is to be opened as a table, with the target among its columns."""
    if is_path(X):
        return X not in ([], ())
    if not (is_frame(X) or is_query(X)) or not isinstance(weight, str | None):
        return False
    if isinstance(y, str) or y is not None:
        return isinstance(y, str)
    if like is None or like.names is None:
        return is_query(X)
    names = X.column_names if is_a(X, "pyarrow", "Table") else () if is_query(X) else X.columns
    plain = all(isinstance(name, str) for name in names)
    return plain and (bool(like.n_targets) or is_query(X) or not set(like.names) <= set(names))


def _of_arrays(X: Any, y: Any, weight: Any, like: Schema | None) -> Dataset:
    if is_query(X):
        from dgd.formats.tables.queries import collected

        X = collected(X)
    own = X.column_names if is_a(X, "pyarrow", "Table") else X.columns if is_frame(X) else ()
    own = list(getattr(X, "data_vars", own) if is_a(X, "xarray", "Dataset") else own)
    if (
        like
        and like.names
        and own
        and tuple(own) != like.names
        and all(isinstance(n, str) for n in own)
    ):
        wanted = like.names if is_a(X, "xarray", "Dataset") else whole_columns(like.names, own)
        names = [own[j] for j in positions(wanted, own, "X")]
        X = X.select(names) if is_a(X, "pyarrow", "Table") else X[names]
    if like is None or not (like.levels or like.types):
        return Dataset(X, y, weight)
    fits = like.levels and _width(X) == like.n_features and not hasattr(X, "nnz")
    coded = list(like.levels) if fits else []
    names = [like.name(j) for j in like.levels] if own and like.names and not coded else []
    source = side_by_side(X, y, weight, None, False, [*coded, *names], like)
    return Dataset.from_source(source).categorised(coded)


def _as_given(arrays: Dataset) -> Dataset:
    """Do what `as_given` does, without the cost of a view."""
    table: Any
    table, views = parts_of(arrays.unread)
    table = replace(table, schema=table.schema.changed(transforms=GIVEN))
    return arrays.on(View.of(table, *views))


def _width(X: Any) -> int | None:
    if hasattr(X, "data_vars"):
        return len(X.data_vars)
    shape = X.shape if hasattr(X, "shape") else np.shape(X)
    return shape[1] if len(shape) == 2 else None


def passes_over(data: Dataset) -> Runner:
    """Return passes over the rows of positive weight, as a fit or a score sees them."""
    return Runner(census.weighed(data.source))


def unindexed_bytes(data: Dataset) -> int:
    """Return the size of the files that await an index, unless a view leaves rows for later use."""
    base, views = parts_of(data.unread)
    whole = all(isinstance(view, steps.DropMissing | steps.AsGiven) for view in views)
    return base.unindexed_bytes() if whole else 0


def with_exact_classes(data: Dataset) -> Dataset:
    """Return `data` with its target as labels, if it holds integers that float64 would round."""
    schema = data.schema
    if schema.target_levels is not None or schema.label_type not in ("int64", "uint64"):
        return data
    (base, views), rows = parts_of(data.unread), parts_of(data.source)[0]
    layout, head = rows.layout(), range(1)
    (name,) = schema.target_names or ["y"]
    if not (
        layout.n_rows
        and (layout.in_process or (base.roles and not rows.graph() and name in base.fields()))
    ):
        return data
    with rows.reader(Reading([head])) as read:
        if not abs(next(read(head)).y[0, 0]) >= _EXACT_FLOATS:
            return data
    if roles := base.roles:
        declared = [*roles.categorical, name]
        exact = base.with_roles(replace(roles, categorical=declared))
    else:
        exact = (
            isinstance(base, SideBySide) and base.catalogue and base.catalogue.with_classes()
        ) or base
        exact = replace(exact, schema=exact.schema.changed(transforms=base.schema.transforms))  # type: ignore[type-var]
    return data.on(View.of(exact, *views))


def feature_attributes(schema: Schema) -> dict[str, Any]:
    """Return scikit-learn's `n_features_in_`, and `feature_names_in_` if there are names."""
    names = {"feature_names_in_": np.array(schema.names, object)} if schema.names else {}
    return {"n_features_in_": schema.n_features, **names}


def with_features(data: Dataset, wanted: Schema, user: str) -> Dataset:
    """Return `data` with the features that `user` was fitted on: by name if both have names."""
    return reordered(reopened(data, wanted), wanted, user)


def reordered(data: Dataset, wanted: Schema, user: str) -> Dataset:
    """Pick the wanted features from those that `data` has."""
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


def reopened(data: Dataset, wanted: Schema) -> Dataset:
    """Open a table again for the columns that are wanted, and read its cells in the wanted way."""
    (base, views), schema = parts_of(data.unread), data.schema
    if wanted.mapped_levels:
        views = _coded_as_before(base, views, wanted)
    roles, times = base.roles, any(type in TIMES for type in (base.schema.types or {}).values())
    if wanted.types is None and times and roles is None:
        raise DataError(
            "The model was fitted on the numbers that a store holds for its times, not on days "
            "since 1970. Open the new rows' store with open_dataset, or fit it again."
        )
    if roles is None or not wanted.names or any(isinstance(view, steps.Map) for view in views):
        return data if not wanted.mapped_levels else data.on(View.of(base, *views))
    have = (
        {plain_name(schema.name(j)): j for j in range(schema.n_features)}
        if wanted.names != schema.names
        else None
    )
    at = (
        range(schema.n_features)
        if have is None
        else [have.get(plain_name(n)) for n in wanted.names]
    )
    usable = None not in at and not base.undeclared_text()
    usable = usable and bool(schema.n_targets or not wanted.target_names)
    if isinstance(base, SideBySide):  # its features can be picked and categorised as they are
        types = {schema.type_of(at[j] or 0) for j in wanted.levels} if usable else ()
        rounded = not {Kind.INTEGER, *TIMES}.isdisjoint(types)
        if (usable := usable and not rounded) and not (wanted.types is None and times):
            return data
    else:
        usable = usable and all(at[j] in schema.levels for j in wanted.levels)
    # Other columns would change which rows dropna leaves, and would mean parsing again.
    if (usable and (views or have is None)) or not all(view.any_columns for view in views):
        roles = replace(roles, other=wanted, stored_times=wanted.types is None)
    else:
        target, weight = (
            (schema.target_names, schema.weight_name) if wanted.n_targets else (None, None)
        )
        roles = Roles(target, weight=weight, keep=list(schema.kept)).like(wanted)
    return data.on(View.of(base.with_roles(roles), *views))


def _coded_as_before(base: Source, views: Sequence[Any], wanted: Schema) -> Any:
    """Return the views with the codes that a model's map saw, whichever levels these rows have."""
    at = next((at for at, view in enumerate(views) if isinstance(view, steps.Map)), 0)
    if not (at and isinstance(recode := views[at - 1], Recode)):
        return views
    schema = View.of(base, *views[: at - 1]).schema
    theirs = {plain_name(name): levels for name, levels in wanted.mapped_levels.items()}
    first = {
        j: theirs[name] for j in schema.levels if (name := plain_name(schema.name(j))) in theirs
    }
    # These rows may have too few levels to show which columns a map without names leaves alone.
    same = [
        j if j in wanted.levels and j in schema.levels else None for j in range(wanted.n_features)
    ]
    later = (
        replace(v, origins=same) if isinstance(v, steps.Map) and not v.result.names else v
        for v in views[at:]
    )
    return (*views[: at - 1], Recode({**recode.first, **first}), *later)


def per_row(
    name: str,
    given: Any,
    source: Source,
    function: Callable[[Tile], Array],
    row_shape: tuple[int, ...],
    dtype: DTypeLike = np.float64,
) -> Any:
    """Return `function` of every row: a dask array if `given` is lazy, else a numpy array."""
    if isinstance(given, Dataset) or is_lazy(given) or is_query(given) or is_path(given):
        return lazy_array(name, source, census.count_rows(source), function, row_shape, dtype)
    result = np.empty((source.layout().n_rows, *row_shape), dtype)

    def fill(_: Collected, tile: Tile) -> None:
        result[tile.numbers[0] : tile.numbers[-1] + 1] = function(tile).reshape(-1, *row_shape)

    with Runner(source, in_process=True) as runner:
        runner.reduce(Reduction(name, Collected, fill))
    return result


def require_other_place(data: Dataset, location: Location) -> None:
    """Raise if writing to `location` would damage what `data` is read from."""
    inputs = [*parts_of(data.unread)[0].locations(), *filter(None, [data.lineage.location])]
    if any(map(location.overlaps, inputs)):
        raise DataError(f"{location} is the input, or part of it. Write to another path.")
