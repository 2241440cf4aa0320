"""Datasets as JSON, so that a job folder can say what to fit without holding code or secrets."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import reduce
from typing import Any

import numpy as np

from dgd.data import steps
from dgd.data.categories import Categorise, FillLabels, Lead
from dgd.data.census import fingerprint, with_kept
from dgd.data.conditions import Where, settle
from dgd.data.dataset import Dataset, Lineage, listed
from dgd.data.fold_groups import FoldGroups
from dgd.data.named import ByName, DropMissingIn, ShareBy, locate
from dgd.data.offsets import Offset
from dgd.data.opening import make_regression
from dgd.errors import DataError
from dgd.rows import Source, Step, View
from dgd.rows.roles import Roles
from dgd.rows.views import parts_of
from dgd.storage.location import Location, StorageOptions

Recipe = Mapping[str, Any]

# The tags of each step and of its fields, in order, are part of job.json and never change.
_STEPS: dict[str, tuple[type[Step], str]] = {
    "as given": (steps.AsGiven, ""),
    "categorise": (Categorise, "positions values"),
    "where": (Where, "condition holds columns readings"),
    "dropna": (steps.DropMissing, ""),
    "dropna in": (DropMissingIn, "subset"),
    "fillna": (steps.FillMissing, "values"),
    "fill labels": (FillLabels, "positions labels"),
    "fill outcomes": (steps.FillOutcomes, "values"),
    "fold groups": (FoldGroups, "name date_format"),
    "lead": (Lead, "names levels"),
    "offset": (Offset, "name"),
    "share by": (ShareBy, "by date_format seed low high"),
    "random share": (steps.RandomShare, "seed low high"),
    "reorder": (steps.Reorder, "positions names"),
    "row range": (steps.RowRange, "start stop"),
    "standardise": (steps.Standardise, "centre scale"),
}
_WAY_OUT = "Write the rows with to_zarr(), and submit what it returns."


def recipe_of(data: Dataset) -> Recipe:
    """Return how to open `data` again, and all the steps of its view."""
    origin, source = data.lineage.origin, data.unread
    base = parts_of(source)[0]
    if has_files := bool(base.files) and not any(file.location.in_process for file in base.files):
        from dgd.data.file_recipes import encode

        origin = {"files": encode(base)}
    if origin is None or (not has_files and source.layout().in_process):
        raise DataError(
            f"A job outlives this process, so it cannot use arrays that are held or computed here. "
            f"{_WAY_OUT}"
        )
    views = list(map(_encode_step, parts_of(source)[1]))
    origin = {**origin, "times": "days"} if "open" in origin else origin
    return {**origin, "views": views, "fill_values": _plain(data.lineage.fill_values)}


def with_rows_fixed(recipe: Recipe, storage_options: StorageOptions) -> Recipe:
    """Return a recipe for the rows that a zarr store has now, whatever is appended to it later."""
    if not {"open", "arrays"} & recipe.keys():
        return recipe
    fixed = {**recipe, "extent": {"lengths": {}, "manifest": {}}}
    with_kept(follow(fixed, storage_options).source)  # the extent notes each array that is opened
    return fixed


def follow(recipe: Recipe, storage_options: StorageOptions) -> Dataset:
    """Return the dataset that `recipe` describes."""
    data: Dataset
    if "generate" in recipe:
        data = make_regression(**recipe["generate"])
    elif "files" in recipe:
        from dgd.data.file_recipes import decode

        data = Dataset.from_source(decode(recipe["files"], storage_options))
    else:
        data = _stored(recipe, storage_options)
    base, _ = parts_of(data.unread)  # the steps that opening adds are among the recipe's
    source = reduce(_through, recipe["views"], base)
    return Dataset.from_source(source, data.lineage.filled(_typed(recipe["fill_values"])))


def fingerprint_of(data: Dataset) -> str:
    """Return the digest that a job holds its data to. That of files takes no reading."""
    base = parts_of(data.unread)[0]
    if not base.files:
        return fingerprint(data.source)
    versions = [version.portable for version in base.versions()]
    return hashlib.sha256(json.dumps(versions).encode()).hexdigest()


def _stored(recipe: Recipe, storage_options: StorageOptions) -> Dataset:
    """Open the zarr group or the zarr arrays of a recipe."""
    from dgd.formats.zarr.array import open_array
    from dgd.formats.zarr.extent import Extent
    from dgd.formats.zarr.group import open_group

    fixed = recipe.get("extent")
    extent = fixed and Extent(fixed["lengths"], fixed["manifest"])
    if "open" in recipe:
        given = dict(recipe["open"])
        location = Location.of(given.pop("path"), storage_options)
        lineage, fill = Lineage.opened(location, **given), given.pop("missing_chunks", "") == "fill"
        roles = Roles(**given, untyped="times" not in recipe)
        return Dataset.from_source(open_group(location, roles, fill, extent), lineage)

    def array_at(path: str) -> Any:
        array = open_array(Location.of(path, storage_options))
        return extent.array(path, array) if extent else array

    arguments = dict(recipe["arrays"])
    X, y, weight, *offset = (path and array_at(path) for path in arguments.pop("paths"))
    return Dataset(X, y, weight, offset=offset[0] if offset else None, **arguments)


def _encode_step(step: Step) -> dict[str, Any]:
    for tag, (kind, field_tags) in _STEPS.items():
        if type(step) is kind:
            tags = field_tags.split()
            names = tags if isinstance(step, ByName) else [field.name for field in fields(step)]  # type: ignore[arg-type]
            values = (_plain(getattr(step, name)) for name in names)
            return {"view": tag, **dict(zip(tags, values, strict=True))}
    raise DataError(f"A job holds no code, so it cannot use filter() or map(). {_WAY_OUT}")


def _through(source: Source, view: Recipe) -> Source:
    """Return the view through a recorded step. One that names columns finds them again."""
    kind, field_tags = _STEPS[view["view"]]
    values = [_typed(view[tag]) for tag in field_tags.split()]
    if kind is Where:
        condition, holds, _, readings = values
        source, step = settle(source, condition, readings)
        return View.of(source, replace(step, holds=holds))
    if issubclass(kind, ByName):
        source, named = locate(source, listed(values[0]) or ())
        values.insert(0, named)
    return View.of(source, kind(*values))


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
