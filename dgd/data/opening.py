"""Datasets from stores and from a random generator."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from dgd.core.randomness import RandomState, as_seed
from dgd.core.schema import Schema
from dgd.core.tile import Floats
from dgd.data.dataset import Dataset, MissingChunks, fills_missing
from dgd.data.lineage import Lineage
from dgd.formats.location import Location, PathLike, StorageOptions
from dgd.formats.synthetic import FEATURE_KINDS, Synthetic


def open_dataset(
    path: PathLike,
    *,
    target: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    weight: str | None = None,
    missing_chunks: MissingChunks = "error",
    storage_options: StorageOptions = None,
) -> Dataset:
    """Open a zarr group, on disk or at any fsspec URL, without reading its rows.

    Args:
        path: The group.
        target: The array, or the labelled columns, to predict. By default `y`.
        features: The arrays or labelled columns to predict from. By default `X`.
        weight: The array of row weights. By default `sample_weight`, if there is one.
        missing_chunks: "fill" reads an absent chunk as the array's fill value.
        storage_options: Passed to fsspec, for credentials and endpoints.
    """
    from dgd.formats.zarr_group import Choice, open_group

    location = Location.of(path, storage_options)
    choice = Choice(_listed(target), _listed(features), weight)
    lineage = Lineage.opened(location, **vars(choice), missing_chunks=missing_chunks)
    return Dataset.from_source(open_group(location, choice, fills_missing(missing_chunks)), lineage)


def _listed(names: str | Sequence[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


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
    """Synthetic data with y = X·coef + intercept + noise, generated where it is used.

    Args:
        n_samples: Rows. They take no memory.
        n_features: Columns.
        noise: The standard deviation of the normal noise.
        features: "uniform" on [0, 1), standard "normal", or "correlated": standard normal, with
            a correlation of 0.9 between neighbouring columns.
        coef_range: The true coefficients, kept as `.coef`, are uniform in this range.
        intercept: The true intercept.
        random_state: The same seed gives the same rows.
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
