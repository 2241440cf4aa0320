"""Datasets as JSON, so that a job folder can say what to fit without holding code or secrets."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from dgd.data import steps
from dgd.data.categories import Categorise
from dgd.data.census import is_stream
from dgd.data.conditions import Where
from dgd.data.dataset import Dataset
from dgd.data.opening import make_regression, open_dataset
from dgd.errors import DataError
from dgd.rows.views import View
from dgd.storage.location import Location, StorageOptions

Recipe = Mapping[str, Any]

_STEPS = {
    "categorise": Categorise,
    "where": Where,
    "dropna": steps.DropMissing,
    "fillna": steps.FillMissing,
    "random share": steps.RandomShare,
    "reorder": steps.Reorder,
    "row range": steps.RowRange,
    "standardise": steps.Standardise,
}
_WAY_OUT = "Write the rows with to_zarr(), and submit what it returns."


def recipe_of(data: Dataset) -> Recipe:
    origin, source = data.lineage.origin, data.unread
    if is_stream(source):
        raise DataError(
            "A cluster's workers do not parse CSV or Parquet. Write the rows with `dgd ingest` or "
            "to_zarr(), and submit that store."
        )
    if origin is None or source.layout().in_process:
        raise DataError(
            f"A job outlives this process, so it cannot use arrays that are held or computed here. "
            f"{_WAY_OUT}"
        )
    names = {kind: name for name, kind in _STEPS.items()}
    views = []
    for step in source.steps if isinstance(source, View) else ():
        if type(step) not in names:
            raise DataError(f"A job holds no code, so it cannot use filter() or map(). {_WAY_OUT}")
        values = {field.name: getattr(step, field.name) for field in fields(step)}  # type: ignore[arg-type]
        views.append({"view": names[type(step)], **{k: _plain(v) for k, v in values.items()}})
    return {**origin, "views": views, "fill_values": _plain(data.lineage.fill_values)}


def follow(recipe: Recipe, storage_options: StorageOptions) -> Dataset:
    data: Dataset
    if "generate" in recipe:
        data = make_regression(**recipe["generate"])
    elif "open" in recipe:
        data = open_dataset(**recipe["open"], storage_options=storage_options)
    else:
        from dgd.formats.zarr.array import open_array

        arguments = dict(recipe["arrays"])
        arrays = [
            path and open_array(Location.of(path, storage_options))
            for path in arguments.pop("paths")
        ]
        data = Dataset(*arrays, **arguments)
    for view in recipe["views"]:
        values = {key: _typed(value) for key, value in view.items() if key != "view"}
        data = data.through(_STEPS[view["view"]](**values))
    return Dataset.from_source(data.source, data.lineage.filled(_typed(recipe["fill_values"])))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"floats": value.tolist()}
    if isinstance(value, dict):
        return {"mapping": value}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return np.array(value["floats"], np.float64) if "floats" in value else value["mapping"]
    return tuple(map(_typed, value)) if isinstance(value, list) else value
