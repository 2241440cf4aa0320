"""Match a dataset to the columns that a model wants."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from dgd.data import census, steps
from dgd.data.categories import Recode
from dgd.data.dataset import Dataset
from dgd.data.opening import is_path
from dgd.engine.lazy import lazy_array
from dgd.engine.leases import one_call
from dgd.engine.runner import Runner
from dgd.errors import DataError, listing
from dgd.formats.libraries import is_lazy, is_query
from dgd.formats.side_by_side import SideBySide, pieces_of
from dgd.formats.tables.rows import TableRows
from dgd.rows import Array, Collected, Reduction, Schema, Source, Step, Tile, View
from dgd.rows.roles import Roles
from dgd.rows.schema import plain_name
from dgd.rows.views import parts_of
from dgd.storage.location import Location
from dgd.values.fields import EXACT_FLOATS, TIMES, Kind


@contextmanager
def passes_over(data: Dataset) -> Iterator[Runner]:
    """Yield passes over the rows of positive weight, as a fit or a score sees them."""
    with one_call(), Runner(census.weighed(data.source)) as runner:
        yield runner


def unindexed_bytes(data: Dataset) -> int:
    """Return the size of the files, if one pass can spare keeping rows that nothing else wants."""
    source = data.unread
    base, views = parts_of(source)
    if not (base.files and all(view.leaves_no_rest for view in views) and source.unindexed()):
        return 0
    return sum(file.size for file in base.files)


def with_exact_classes(data: Dataset) -> Dataset:
    """Return `data` with its target as labels, if it holds integers that float64 would round."""
    schema, (base, views) = data.schema, parts_of(data.unread)
    if schema.target_levels is not None or schema.label_type not in ("int64", "uint64"):
        return data
    (name,) = schema.target_names or ["y"]
    if not _has_long_target(base, name):
        return data  # should there be any further on, the classes refuse them
    if roles := base.roles:
        base = base.with_roles(replace(roles, categorical=[*roles.categorical, name]))
    elif isinstance(base, SideBySide):
        base = base.with_classes()
    return data.on(View.of(base, *views))


def _has_long_target(base: Source, name: str) -> bool:
    """Look at all of a target that this process holds, and at the start of one that is stored."""
    if isinstance(base, TableRows) and base.files:  # whose start or footer tells
        return base.selection.targets[0].field.long
    rows = base.indexed()
    layout, in_zarr = rows.layout(), base.roles and not rows.graph()
    if not (layout.n_rows and (layout.in_process or (in_zarr and name in base.fields()))):
        return False
    pieces: Iterable[Array]
    if isinstance(rows, SideBySide):
        target = rows.targets[0]
        pieces = islice(pieces_of(target), None if target.storage().in_process else 1)
    else:
        columns = base.pieces_of(name) or ()
        pieces = (column.floats().to_numpy(zero_copy_only=False) for column in columns)
    return any((np.abs(piece) >= EXACT_FLOATS).any() for piece in pieces)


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
    wanted.require_same_units(data.schema)
    return data.categorised(list(wanted.levels))


def reopened(data: Dataset, wanted: Schema) -> Dataset:
    """Open a table again for the columns that are wanted, and read its cells in the wanted way."""
    if untyped := wanted.types is None:
        data = _as_in_version_1(data, wanted)
    (base, views), schema = parts_of(data.unread), data.schema
    if any(isinstance(view, steps.Map) for view in views):
        return data.on(View.of(base, *_coded_as_before(base, views, wanted)))
    if (roles := base.roles) is None or not wanted.names:
        return data
    if (serves := _serves(base, schema, wanted)) and isinstance(base, SideBySide):
        return data
    # Other columns would change which rows dropna leaves, and would mean parsing again.
    stays = serves and (views or wanted.names == schema.names)
    if stays or not all(view.any_columns for view in views):
        roles = replace(roles, other=wanted, untyped=untyped)
    else:
        outcome = Roles(schema.target_names, weight=schema.weight_name)
        roles = replace(outcome if wanted.n_targets else Roles(), keep=list(schema.kept))
        roles = roles.like(wanted)
    return data.on(View.of(base.with_roles(roles), *views))


def _as_in_version_1(data: Dataset, wanted: Schema) -> Dataset:
    """Return the rows as a model of version 1 saw them: with a store's own times and codes."""
    base, views = parts_of(data.unread)
    if data.schema.decoded_times and base.roles:
        base = base.with_roles(replace(base.roles, untyped=True))
        data = data.on(View.of(base, *views))
    at = _recode_before_map(views)
    if at is None or wanted.mapped_levels or base.schema.types is not None:
        return data
    as_stored = Recode(View.of(base, *views[:at]).schema.levels)
    return data.on(View.of(base, *views[:at], as_stored, *views[at + 1 :]))


def _recode_before_map(views: Sequence[Step]) -> int | None:
    """Return the position of the step that gives the first map its codes, if there is one."""
    at = next((at for at, view in enumerate(views) if isinstance(view, steps.Map)), 0)
    return at - 1 if at and isinstance(views[at - 1], Recode) else None


def _serves(base: Source, schema: Schema, wanted: Schema) -> bool:
    """Tell whether the columns have roles from which the wanted ones can be picked."""
    if base.undeclared_text() or (wanted.target_names and not schema.n_targets):
        return False
    found: Sequence[int] = range(schema.n_features)
    if wanted.names != schema.names:
        own = {plain_name(name): j for j, name in enumerate(schema.feature_names)}
        found = [own.get(plain_name(name), -1) for name in wanted.feature_names]
        if -1 in found:
            return False
    uncoded = [found[j] for j in wanted.levels if found[j] not in schema.levels]
    if not isinstance(base, SideBySide):
        return not uncoded
    return {Kind.INTEGER, *TIMES}.isdisjoint(map(schema.type_of, uncoded))  # floats would round


def _coded_as_before(base: Source, views: Sequence[Step], wanted: Schema) -> Sequence[Step]:
    """Return the views with the codes that a model's map saw, whichever levels these rows have."""
    if (at := _recode_before_map(views)) is None or not wanted.mapped_levels:
        return views
    schema, recode = View.of(base, *views[:at]).schema, cast(Recode, views[at])
    theirs = {plain_name(name): levels for name, levels in wanted.mapped_levels.items()}
    names = {j: plain_name(schema.name(j)) for j in schema.levels}
    first = {j: theirs[name] for j, name in names.items() if name in theirs}
    # These rows may have too few levels to show which columns a map without names leaves alone.
    same = [j if j in names and j in wanted.levels else None for j in range(wanted.n_features)]

    def as_before(view: Step) -> Step:
        unnamed = isinstance(view, steps.Map) and not view.result.names
        return replace(view, origins=same) if unnamed else view  # type: ignore[type-var]

    return [*views[:at], Recode({**recode.first, **first}), *map(as_before, views[at + 1 :])]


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
