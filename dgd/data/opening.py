"""Datasets from stores, from files and from a random generator."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from dgd.data.categories import Lead
from dgd.data.dataset import Dataset, Lineage, MissingChunks, fills_missing, listed
from dgd.data.steps import Reorder
from dgd.formats.files.csv_options import ReadOptions
from dgd.formats.files.file import File
from dgd.formats.files.listing import find_files
from dgd.formats.libraries import is_frame, is_query
from dgd.formats.synthetic import FEATURE_KINDS, Synthetic
from dgd.rows import Floats, Schema, Source
from dgd.rows.randomness import RandomState, as_seed
from dgd.rows.roles import Roles
from dgd.rows.schema import plain_name
from dgd.rows.views import parts_of
from dgd.storage.location import Location, StorageOptions

_RECORDED = "target", "features", "weight", "categorical", "keep"

Names = str | Sequence[str] | None


class HasSchema(Protocol):
    """A dataset, or a fitted model."""

    @property
    def schema(self) -> Schema: ...


def open_dataset(
    path: Any,
    *,
    target: Names = None,
    features: Names = None,
    categorical: Names | Mapping[str, Any] = None,
    weight: str | None = None,
    offset: str | None = None,
    keep: Names = None,
    missing_chunks: MissingChunks = "error",
    read_options: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
    like: HasSchema | Schema | None = None,
) -> Dataset:
    """Open a table or a store. Its columns are read when, and if, something needs them.

    Parameters
    ----------
    path : str, path, list or table
        A zarr group; or CSV, Parquet or svmlight: a file, a list, a glob or a folder; or a Delta
        table: on disk or at any fsspec URL. Or a pandas, polars or dask frame, a DuckDB relation or
        any Arrow stream.
    target : str or list of str, default=None
        What to predict. In a zarr group, `y` by default.
    features : str or list of str, default=None
        What to predict from. By default `X`, or all columns that have no other use.
    categorical : str, list or dict, default=None
        The columns that hold labels. A dict gives each one's reference, or None.
    weight : str, default=None
        The column of row weights. In a zarr group, `sample_weight` by default.
    offset : str, default=None
        A column that is added to the linear predictor, such as the logarithm of an exposure. It is
        kept, and a store that is written from the dataset has it as its own.
    keep : str or list of str, default=None
        Columns to carry along without fitting them, such as ids and dates.
    missing_chunks : {"error", "fill"}, default="error"
        "fill" reads an absent zarr chunk as the array's fill value.
    read_options : dict, default=None
        Settles what a text file leaves open: delimiter, decimal, thousands, header, skip,
        total_row, encoding, na_values, match_case, date_format, format, zero_based and n_features.
    storage_options : dict, default=None
        Passed to fsspec, for credentials and endpoints.
    like : fitted model or Dataset, default=None
        A fitted model or a dataset, whose columns take the place of the defaults, and whose levels
        have the same codes here.

    Returns
    -------
    Dataset
        The rows, which are not held in memory.

    Raises
    ------
    FileNotFoundError
        If there is nothing at `path`.
    DataError
        If a named column is absent, or the start of a file allows two readings.

    Examples
    --------
    >>> import pathlib, tempfile, dgd
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "houses.csv")
    ...     _ = path.write_text("town,rooms,price\\nOslo,2,5\\nAlta,3,4\\n")
    ...     dgd.open_dataset(path, target="price", categorical="town").levels
    {'town': ['Alta', 'Oslo']}
    """
    kept = list(dict.fromkeys([*(listed(keep) or ()), *(listed(offset) or ())]))
    roles = Roles(listed(target), listed(features), weight, listed(categorical) or (), kept or ())
    other: Any = like.source.schema if isinstance(like, Dataset) else getattr(like, "schema", like)
    roles = roles if other is None else roles.like(other)
    options, fill = ReadOptions.of(read_options), fills_missing(missing_chunks)
    if not is_path(path):
        data = Dataset.from_source(_in_memory(path, roles))
    elif files := find_files(path, storage_options):
        data = Dataset.from_source(_files(files, roles, options))
    else:
        location = Location.of(
            path if isinstance(path, str | os.PathLike) else path[0], storage_options
        )
        data = _store(location, roles, fill, features is not None, listed(categorical) or ())
    if offset := offset or _usual_offset(data.unread, other):
        data = data.with_offset(offset)
    if other is not None:
        data = _coded_like(
            data, like.in_level_order().source.schema if isinstance(like, Dataset) else other
        )
    return data.referenced(categorical)


def _usual_offset(source: Source, other: Schema | None) -> str | None:
    """Return the offset of a store, or else that of the other, if the source has that column."""
    own = None if parts_of(source)[0].files else source.schema.offset  # theirs may take a parse
    if own or not (other and other.offset):
        return own
    return other.offset if plain_name(other.offset) in map(plain_name, source.fields()) else None


def is_path(value: Any) -> bool:
    """Whether `value` is a path, or a list of them."""
    paths = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, str | os.PathLike) for each in paths)


def _store(
    location: Location, roles: Roles, fill: bool, chosen: bool, categorical: Sequence[str]
) -> Dataset:
    """Open a zarr group. The user has `chosen` its features, and declared `categorical`."""
    from dgd.formats.zarr.group import open_group
    from dgd.formats.zarr.members import names_a_matrix

    table = open_group(location, roles, fill)
    schema = table.schema
    # Columns of numbers get their levels from a step, which a job records with what it found.
    coded = [*map(schema.name, schema.levels), *(schema.target_names or ["y"] * schema.n_targets)]
    recorded = replace(roles, categorical=[name for name in roles.categorical if name in coded])
    arguments = {name: getattr(recorded, name) for name in _RECORDED}
    lineage = Lineage.opened(location, **arguments, missing_chunks="fill" if fill else "error")
    data = Dataset.from_source(table, replace(lineage, origin=None) if roles.other else lineage)
    names = tuple(roles.features or ())
    if schema.n_sparse and chosen and not names_a_matrix(names):
        data = data.through(Reorder(schema.positions(names), names))
    return data.categorised([name for name in categorical if name not in coded])


def _coded_like(data: Dataset, other: Schema) -> Dataset:
    """Give `data` the other's codes and references."""
    own = {other.name(j): levels for j, levels in other.levels.items()}
    first = {plain_name(name): levels for name, levels in {**own, **other.mapped_levels}.items()}
    first |= {} if other.target_levels is None else {"": other.target_levels}
    data = Dataset.from_source(data.unread, replace(data.lineage, first_levels=first))
    if not other.leading:
        return data
    return data.through(Lead(list(map(other.name, other.leading)), list(other.leading.values())))


def _files(files: list[File], roles: Roles, options: ReadOptions) -> Source:
    from dgd.data.scanning import Scanned
    from dgd.formats.files.file_table import FileTable
    from dgd.formats.files.svmlight import Svmlight

    if (options.format or files[0].format()) == "svmlight":
        return Svmlight(files, options)
    return Scanned(FileTable(files, options, roles.named), roles)


def _in_memory(value: Any, roles: Roles) -> Source:
    from dgd.data.scanning import Scanned
    from dgd.formats.tables.held import FrameRows, frame_of
    from dgd.formats.tables.queries import query_of

    if is_frame(value):
        return FrameRows(frame_of(value), roles)
    if is_query(value):
        return Scanned(query_of(value), roles)
    raise TypeError(
        f"open_dataset takes a path, a data frame or an Arrow stream, not {type(value).__name__}. "
        "For arrays, use dgd.Dataset(X, y)."
    )


class GeneratedDataset(Dataset):
    """A dataset that knows the truth behind it."""

    coef: Floats
    intercept: float


def make_regression(
    n_samples: int,
    n_features: int,
    *,
    noise: float = 0.1,
    features: str = "uniform",
    coef_range: tuple[float, float] = (0, 1),
    intercept: float = 0.0,
    random_state: RandomState = None,
) -> GeneratedDataset:
    """Describe rows with y = X·coef + intercept + noise. They are generated where they are used.

    Parameters
    ----------
    n_samples : int
        Rows. They take no memory.
    n_features : int
        Columns.
    noise : float, default=0.1
        The standard deviation of the normal noise.
    features : {"uniform", "normal", "correlated"}, default="uniform"
        "uniform" on [0, 1), standard "normal", or "correlated": standard normal, with a correlation
        of 0.9 between neighbouring columns.
    coef_range : tuple of float, default=(0, 1)
        The true coefficients, kept as `.coef`, are uniform in this range.
    intercept : float, default=0.0
        The true intercept.
    random_state : int, numpy Generator or RandomState, default=None
        The same seed gives the same rows.

    Returns
    -------
    Dataset
        A dataset that also has the true `coef` and `intercept`.

    Examples
    --------
    >>> import dgd
    >>> data = dgd.make_regression(10**12, 3, coef_range=(2, 2), random_state=0)
    >>> data.n_samples, data.coef.tolist()
    (1000000000000, [2.0, 2.0, 2.0])
    """
    for name, size in ("n_samples", n_samples), ("n_features", n_features):
        if not (isinstance(size, Integral) and size > 0):
            raise ValueError(f"{name} must be a positive integer, not {size!r}.")
    if features not in FEATURE_KINDS:
        raise ValueError(f"features must be one of {FEATURE_KINDS}, not {features!r}.")
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise must be a finite number from 0, not {noise!r}.")
    schema, seed = Schema(int(n_features), n_targets=1), as_seed(random_state)
    coef = np.random.default_rng([seed, 0, 3]).uniform(*coef_range, n_features)
    theta = np.append(coef, intercept)[None]
    source = Synthetic(schema, int(n_samples), features, theta, float(noise), seed)
    arguments = {
        "n_samples": source.n_rows,
        "n_features": schema.n_features,
        "noise": source.noise,
        "features": features,
        "coef_range": list(map(float, coef_range)),
        "intercept": float(intercept),
        "random_state": seed,
    }
    dataset = GeneratedDataset.from_source(source, Lineage(origin={"generate": arguments}))
    dataset.coef, dataset.intercept = coef, float(intercept)
    return dataset
