"""What a case is run on: the values of the axes `columns`, `source` and `view`.

Everything starts from one plain pandas table. A source hands it to dgd, and a view is stated twice:
for dgd and for the table.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from uuid import uuid4

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse
from scipy.special import expit
from sklearn.preprocessing import StandardScaler

import dgd

N_ROWS, N_DAYS = 1200, 4


@dataclass(frozen=True)
class Place:
    """A folder on disk or on S3."""

    url: str
    options: dict | None = field(default=None, compare=False)

    def __truediv__(self, name):
        return Place(f"{self.url}/{name}", self.options)

    def open(self, mode):
        return fsspec.open(self.url, mode, **(self.options or {}))


# Columns


@dataclass(frozen=True)
class Columns:
    """Which columns of the table a case uses, and in what form."""

    n_numbers: int = 4
    dtype: str = "float64"
    categories: tuple = ()
    sparse: bool = False
    weight: str | None = None
    n_targets: int = 1
    target: str = "amount"  # the model sets it
    offset: str | None = None  # so it does this
    gaps: bool = False  # the view sets it

    @property
    def numbers(self):
        return [f"x{j}" for j in range(self.n_numbers)]

    @property
    def features(self):
        """The names in order. Categories stand among the numbers, as they do in real tables."""
        return [*self.numbers[:-1], *self.categories, self.numbers[-1]]

    @property
    def targets(self):
        """A name or a list of names, so that it selects a series or a frame."""
        return self.target if self.n_targets == 1 else [self.target, f"other_{self.target}"]


COLUMNS = {
    "dense": Columns(),
    "float32": Columns(dtype="float32"),
    "few_levels": Columns(categories=("kind",)),
    "many_levels": Columns(categories=("kind", "shop")),
    "sparse": Columns(n_numbers=12, sparse=True),
    "weights": Columns(weight="weight"),
    "several_targets": Columns(n_targets=2),
}


@cache
def table(columns):
    """Return the plain table. Its `x0` differs in every row, and `x1` is a day, in rising order."""
    rng, n = np.random.default_rng(0), N_ROWS
    X = rng.normal(1, 1, (n, columns.n_numbers)) + rng.normal(0, 0.5, (n, 1))
    if columns.sparse:
        X *= rng.random(X.shape) < 0.2
    X[:, 0], X[:, 1] = rng.permutation(np.linspace(0.5, 3, n)), np.arange(n) * N_DAYS // n
    kind, shop = rng.integers(1, 5, n), rng.integers(0, 23, n)
    kind[-450::4] = 0  # the reference level comes late, after other tiles and batches are done

    rows = pd.DataFrame(X, columns=columns.numbers).astype(columns.dtype)
    rows["kind"], rows["shop"] = np.array(list("abcde"))[kind], 7 * shop
    rows["weight"] = rng.uniform(0.2, 3, n) * (rng.random(n) > 0.05)
    for prefix in "", "other_":
        margin = (X - X.mean(axis=0)) @ rng.normal(0, 0.3, X.shape[1])
        margin += rng.normal(0, 0.3, 5)[kind] + rng.normal(0, 0.2, 23)[shop]
        rows[f"{prefix}amount"] = 3 + margin + rng.normal(0, 0.5, n)
        rows[f"{prefix}clicked"] = rng.binomial(1, expit(margin))
        rows[f"{prefix}visits"] = rng.poisson(np.exp(0.5 + margin))
    rows["offset"] = rng.uniform(-1, 1, n)
    for prefix in "", "other_":
        rows[f"{prefix}cost"] = rng.gamma(3, np.exp(rows[f"{prefix}amount"] / 3))
        rows[f"{prefix}grade"] = rows[f"{prefix}visits"].clip(upper=2)
        rows[f"{prefix}claims"] = rng.gamma(rows[f"{prefix}visits"], np.exp(rows["offset"]))
    if "shop" in columns.categories:  # two separated levels, of which one is the reference
        rows.loc[shop % 22 == 0, ["clicked", "visits", "claims"]] = 0
    if columns.gaps:
        for name in "x2", columns.target, *columns.categories[:1]:
            rows[name] = rows[name].mask(rng.random(n) < 0.03)
    others = filter(None, [columns.weight, columns.offset])
    return rows[[*columns.features, *np.atleast_1d(columns.targets).tolist(), *others]]


# Sources: each takes the columns and a place for its files, and returns a Dataset


def _from_frame(frame, columns):
    X, y = frame[columns.features], frame[columns.targets]
    weight, offset = (name and frame[name] for name in (columns.weight, columns.offset))
    return dgd.Dataset(X, y, weight, offset=offset, categorical=columns.categories)


def _open_table(rows, columns, **options):
    roles = {"features": columns.features, "target": columns.targets, "weight": columns.weight}
    roles |= {"offset": columns.offset, "categorical": columns.categories}
    return dgd.open_dataset(rows, **roles, **options)


def _open(place, columns):
    return _open_table(place.url, columns, storage_options=place.options)


@cache
def _written(write, suffix, columns, folder):
    """Call `write(columns, place)` once for all the cases that need it, and return the place."""
    place = folder / f"{uuid4().hex}{suffix}"
    write(columns, place)
    return place


def _write_csv(columns, place):
    widened = table(columns).astype(dict.fromkeys(columns.numbers, float))  # to print every digit
    with place.open("wb") as file:
        widened.to_csv(file, index=False)


def _write_svmlight(columns, place):
    rows = table(columns)
    with place.open("w") as file:
        for y, x in zip(rows[columns.target], rows[columns.features].to_numpy(), strict=True):
            print(y, *(f"{j}:{x[j]}" for j in np.flatnonzero(x)), file=file)


def _write_parts(columns, place):
    for day, rows in table(columns).groupby("x1"):
        with (place / f"part-{day:.0f}.parquet").open("wb") as file:
            rows.to_parquet(file, index=False)


def _write_lake(columns, place):
    for day, rows in table(columns).groupby("x1"):
        with (place / f"x1={day:.0f}/part-0.parquet").open("wb") as file:
            rows.drop(columns="x1").to_parquet(file, index=False, row_group_size=200)


def _write_zarr(columns, place):
    chunk_rows = 450 if place.url.startswith("s3:") else 170  # each request to moto is slow
    arrays(columns, place).to_zarr(place.url, chunk_rows=chunk_rows, storage_options=place.options)


def arrays(columns, place):
    rows = table(columns)
    X, y = rows[columns.features].to_numpy(), rows[columns.targets].to_numpy()
    return dgd.Dataset(
        sparse.csr_array(X) if columns.sparse else X,
        y,
        rows[columns.weight].to_numpy() if columns.weight else None,
        offset=rows[columns.offset].to_numpy() if columns.offset else None,
        feature_names=columns.features,
        categorical=columns.categories,
    )


def pandas(columns, place):
    return _from_frame(table(columns), columns)


def polars(columns, place):
    """A query, as a DuckDB relation or an Arrow stream is."""
    return _open_table(pl.from_pandas(table(columns)).lazy(), columns)


def dask_parquet(columns, place):
    parts = _written(_write_parts, "", columns, place)
    frame = dd.read_parquet(parts.url, storage_options=parts.options, filesystem="fsspec")
    return _from_frame(frame, columns)


def dask_merged(columns, place):
    rows = table(columns)
    others = (
        rows.drop(columns=columns.features).assign(key=rows.index).sample(frac=1, random_state=0)
    )
    left = dd.from_pandas(rows[columns.features].assign(key=rows.index), npartitions=4)
    right = dd.from_pandas(others.reset_index(drop=True), npartitions=3)
    return _from_frame(left.merge(right, on="key"), columns)


def dask_shuffled(columns, place):
    return _open_table(dd.from_pandas(table(columns), npartitions=3).shuffle("x0"), columns)


def zarr(columns, place):
    store = _written(_write_zarr, ".zarr", columns, place)
    features = columns.features if columns.sparse else None  # naming them takes a path of its own
    return dgd.open_dataset(store.url, features=features, storage_options=store.options)


def csv(columns, place):
    if columns.sparse and not columns.offset:  # svmlight, the text format of sparse rows, has none
        file = _written(_write_svmlight, ".svm", columns, place)
        return dgd.open_dataset(file.url, storage_options=file.options)
    return _open(_written(_write_csv, ".csv", columns, place), columns)


def parquet_folder(columns, place):
    return _open(_written(_write_lake, "", columns, place), columns)


SOURCES = {
    source.__name__: source
    for source in (
        *(arrays, pandas, polars, dask_parquet, dask_merged, dask_shuffled),
        *(zarr, csv, parquet_folder),
    )
}
UNORDERED = {"dask_merged", "dask_shuffled"}  # the others promise the table's order of rows


# Views


@dataclass(frozen=True)
class View:
    """The same view of a Dataset, and of the plain rows."""

    of_data: Callable = lambda data, columns: data
    of_rows: Callable = lambda rows, columns: rows
    gaps: bool = False  # whether it needs a table with missing values
    random: bool = False  # whether only dgd can say which rows it holds
    remembered: bool = False  # whether a model that is fitted through it refuses raw rows


def _scaler(data, columns):
    return dgd.StandardScaler(with_mean=not columns.sparse).fit(data)


def _scaled_data(data, columns):
    return _scaler(data, columns).transform(data)


def _scaled_and_back(data, columns):
    scaler = _scaler(data, columns)
    return scaler.inverse_transform(scaler.transform(data.as_given())).dropna()


def _scaled_rows(rows, columns):
    X = rows[columns.numbers].astype(float)
    scaler = StandardScaler(with_mean=not columns.sparse).set_output(transform="pandas")
    rows = rows.assign(unscaled_x0=rows["x0"], unscaled_x1=rows["x1"])
    return rows.assign(**scaler.fit_transform(X, sample_weight=rows.get("weight")))


def _square_last_column(X, y):
    if sparse.issparse(X):
        return sparse.hstack([X[:, :-1], X[:, -1:].power(2) / 4], format="csr"), y
    return np.c_[X[:, :-1], X[:, -1] ** 2 / 4], y


def _squared(rows, columns):
    last = columns.features[-1]
    return rows.assign(**{last: rows[last].astype(float) ** 2 / 4})


def _fills(columns):
    return {"x2": 0.5, **dict.fromkeys(columns.categories[:1], "b")}


CONDITION = "x1 != 1 and x2 < 2.25"
VIEWS = {
    "none": View(),
    "split": View(lambda data, _: data.split(0.25, random_state=0)[0], random=True),
    "where": View(lambda data, _: data.where(CONDITION), lambda rows, _: rows.query(CONDITION)),
    "dropna": View(lambda data, _: data.dropna(), lambda rows, _: rows.dropna(), gaps=True),
    "split_by": View(lambda data, _: data.split(0.25, by="x0")[0], random=True),
    "fillna": View(
        lambda data, columns: (
            data.fillna(_fills(columns)).dropna("x0").where("x2 is not null").dropna()
        ),
        lambda rows, columns: rows.fillna(_fills(columns)).dropna(),
        gaps=True,
    ),
    "scaler": View(_scaled_data, _scaled_rows, remembered=True),
    "unscaled": View(_scaled_and_back, lambda rows, _: rows.dropna(), gaps=True),
    "map": View(lambda data, _: data.map(_square_last_column), _squared, remembered=True),
}
