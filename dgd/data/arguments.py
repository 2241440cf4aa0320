"""Make a `Dataset` of whatever a caller gives as X, y and the weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dgd.data.dataset import Dataset
from dgd.data.offsets import Offset
from dgd.data.opening import is_path, open_dataset
from dgd.formats.arrays import side_by_side
from dgd.formats.dicts import dict_rows
from dgd.formats.libraries import column_names, is_a, is_frame, is_query
from dgd.rows import Schema, View
from dgd.rows.schema import plain_name, positions, whole_columns
from dgd.rows.tile import OFFSET
from dgd.rows.transforms import GIVEN
from dgd.rows.views import parts_of


def as_dataset(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    like: Schema | None = None,
    offset: Any = None,
    others: Sequence[str] = (),
) -> Dataset:
    """Return X and y as a `Dataset`. `like` says which columns to take, and which hold labels.

    A frame's columns `others` stay within reach, without a role.
    """
    if isinstance(X, Dataset):
        if y is not None or sample_weight is not None or offset is not None:
            raise ValueError(
                "A Dataset carries its own target and weights, so y and sample_weight must be "
                "None, as must offset. Give them to dgd.Dataset or dgd.open_dataset."
            )
        return X
    if isinstance(X, np.ndarray):
        return _of_arrays(X, y, sample_weight, like, offset)
    X = as_frame(X)
    by_name = all(isinstance(each, str | None) for each in (y, sample_weight, offset))
    opened = partial(open_dataset, X, target=y, weight=sample_weight, offset=offset, like=like)
    if is_path(X) and X not in ([], ()):
        if not by_name:
            raise ValueError(
                "With a path, y and sample_weight must be names of columns, or None. "
                "So must offset."
            )
        return opened()
    if by_name and (is_query(X) or (is_frame(X) and (y or _needs_a_table(X, like)))):
        return opened().as_given()
    return _of_arrays(X, y, sample_weight, like, offset, others)


def as_frame(X: Any) -> Any:
    """Return a list of dicts, or a dict of columns or of one row, as a frame; else X itself."""
    if (rows := dict_rows(X)) is None:
        return X
    import pandas as pd

    return pd.DataFrame(X if isinstance(X, dict) and all(map(np.ndim, X.values())) else rows)


def as_table(X: Any, like: Schema) -> Dataset:
    """Do what `as_dataset` does, but leave a frame all of its columns."""
    X = as_frame(X)
    if like.names and is_frame(X) and column_names(X):
        return open_dataset(X, like=like).as_given()
    return as_dataset(X, like=like)


def _needs_a_table(frame: Any, like: Schema | None) -> bool:
    """Tell whether a frame must give more than its columns as features: a target or an index."""
    if not (like and like.names and (names := column_names(frame))):
        return False
    return bool(like.n_targets) or not set(like.names) <= set(names)


def _of_arrays(
    X: Any, y: Any, weight: Any, like: Schema | None, offset: Any, others: Sequence[str] = ()
) -> Dataset:
    """Return arrays or frames side by side, which are taken as given."""
    if is_query(X):
        from dgd.formats.tables.queries import collected

        X = collected(X)
    X, offset, offset_name = _without_offset(X, offset, like)
    if like is None or not (like.levels or like.types or like.names):
        data = Dataset(X, y, weight, offset=offset)
    else:
        wanted = set(map(plain_name, others))
        names = (
            [name for name in column_names(X) or () if plain_name(name) in wanted] if others else []
        )
        beside, (X, labelled) = _selected(X, names) if names else None, _columns_like(X, like)
        source = side_by_side(
            X, y, weight, None, False, labelled, like, offset=offset, beside=beside
        )
        data = Dataset.from_source(source)
        data = data if offset is None else data.with_offset(OFFSET)
        data = data.categorised([j for j in labelled if isinstance(j, int)])
    table: Any
    table, views = parts_of(data.unread)  # this does what `as_given` does, without a view
    table = replace(table, schema=table.schema.changed(transforms=GIVEN))
    if offset_name:  # by which the model finds it in new rows
        views = tuple(v.renamed(offset_name) if isinstance(v, Offset) else v for v in views)
    return data.on(View.of(table, *views))


def _without_offset(X: Any, offset: Any, like: Schema | None) -> tuple[Any, Any, str | None]:
    """Return X and the offset, and its name if that, or a model's, is a column of a frame."""
    own = (column_names(X) if like or isinstance(offset, str) else None) or ()
    if offset is None and like and like.offset and plain_name(like.offset) in map(plain_name, own):
        offset = like.offset
    if not isinstance(offset, str):
        return X, offset, None
    name = own[positions([offset], own, "X")[0]]
    others = X if like and like.names else _selected(X, [n for n in own if n != name])
    return others, X[name], name


def _selected(X: Any, names: list[str]) -> Any:
    return X.select(names) if is_a(X, "pyarrow", "Table") else X[names]


def _columns_like(X: Any, like: Schema) -> tuple[Any, list[Any]]:
    """Return the columns of X that `like` has, and the names or positions of the categorical."""
    if like.names and (own := column_names(X)):
        if own != like.names:
            names = [own[j] for j in positions(whole_columns(like.names, own), own, "X")]
            X = _selected(X, names)
        return X, list(map(like.name, like.levels))
    if not like.levels or hasattr(X, "nnz"):
        return X, []
    shape = (
        (0, len(X.data_vars))
        if hasattr(X, "data_vars")
        else getattr(X, "shape", None) or np.shape(X)
    )
    return X, list(like.levels) if shape[1:] == (like.n_features,) else []
