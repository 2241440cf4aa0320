"""`Dataset`: rows that are read only when something needs them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np

from dgd.data import census, steps
from dgd.data.categories import Categorise
from dgd.data.description import describe
from dgd.data.lineage import Lineage
from dgd.data.sequence import is_stream
from dgd.engine.lazy import lazy_array
from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.formats.arrays import table_of
from dgd.rows.randomness import RandomState, as_seed, scramble
from dgd.rows.schema import Schema
from dgd.rows.source import Source
from dgd.rows.tile import Tile
from dgd.rows.views import Step, View, parts_of
from dgd.stats.gaps import Gaps
from dgd.storage.location import Location, PathLike, StorageOptions

MissingChunks = Literal["error", "fill"]
_NO_END = 2**62


class Dataset:
    """Features X with an optional target y and weights, chunked in any way.

    Args:
        X: A 2-D numpy, scipy.sparse, zarr, dask or xarray array, or a data frame.
        y: One value per row, or one column per target.
        sample_weight: One weight per row. A weight acts as repeated rows.
        feature_names: By default a data frame's column names, else x0, x1, ...
        categorical: The names or positions of columns that hold labels. A data frame's category
            columns need no naming. Finding the levels of a column of numbers takes a pass.
        missing_chunks: "fill" reads an absent zarr chunk as the array's fill value.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        feature_names: Sequence[str] | None = None,
        categorical: str | Sequence[str | int] | None = None,
        missing_chunks: MissingChunks = "error",
    ) -> None:
        declared = [c if isinstance(c, str) else int(c) for c in listed(categorical) or ()]
        fill = fills_missing(missing_chunks)
        table = table_of(X, y, sample_weight, feature_names, fill, declared)
        self._source: Source = table
        self.lineage = Lineage()
        given = X, y, sample_weight
        if len(table.stamps) == sum(each is not None for each in given):  # all are stored arrays
            stored = (metadata.parent for metadata, _ in table.stamps)
            paths = [None if each is None else str(next(stored)) for each in given]
            arrays = {
                "paths": paths,
                "feature_names": table.schema.names,
                "missing_chunks": missing_chunks,
            }
            self.lineage = Lineage(origin={"arrays": arrays}, location=table.stamps[0][0])
        self._source = self.categorised(declared)._source

    @classmethod
    def from_source(cls, source: Source, lineage: Lineage | None = None) -> Self:
        dataset = cls.__new__(cls)
        dataset._source, dataset.lineage = source, lineage or Lineage()
        return dataset

    @property
    def unread(self) -> Source:
        """The description of the rows. CSV and Parquet files are not parsed for it."""
        if not is_stream(self._source):
            self._source = self._source.refreshed()
        return self._source

    @property
    def source(self) -> Source:
        """The rows as they are stored now, ready for passes."""
        return self._source.refreshed() if is_stream(self._source) else self.unread

    @property
    def schema(self) -> Schema:
        return self.unread.schema

    @property
    def n_samples(self) -> int:
        """The number of rows. Counting those of a filtered view takes a pass."""
        layout = self.source.layout()
        return layout.n_rows if layout.unfiltered else int(census.count_rows(self.source).sum())

    @property
    def n_features(self) -> int:
        return self.schema.n_features

    @property
    def feature_names(self) -> list[str]:
        return self.schema.feature_names

    @property
    def levels(self) -> dict[str, list[str]]:
        """The labels of each categorical column. Its values in X are indices into them."""
        schema = self.source.schema
        return {schema.name(j): list(levels) for j, levels in sorted(schema.levels.items())}

    def split(
        self,
        test_size: float = 0.2,
        *,
        random_state: RandomState = None,
        shuffle: bool = True,
        test_where: str | None = None,
    ) -> tuple["Dataset", "Dataset"]:
        """Return the views (train, test).

        A row's side depends on the seed and its number in the source alone, so the size of a
        shuffled test set is approximate. `shuffle=False` holds out exactly the last rows.
        `test_size` is a fraction, or a number of rows. With `test_where`, a condition as for
        `where`, the test rows are those for which it is true, and all others are for training.
        """
        if test_where is not None:
            data, step = self._condition(test_where)
            return data.through(replace(step, holds=False)), data.through(step)
        if not (isinstance(test_size, Real) and (0 < test_size < 1 or _is_count(test_size))):
            raise ValueError(
                f"test_size must be a fraction between 0 and 1 or a row count, not {test_size!r}."
            )
        if shuffle and test_size < 1:
            return self._random_split(test_size, random_state)
        counts = census.count_rows(self.source)
        n_rows = int(counts.sum())
        n_test = int(test_size) if test_size >= 1 else math.ceil(round(test_size * n_rows, 9))
        if n_test >= n_rows:
            raise DataError(f"test_size={test_size} leaves none of {n_rows:,} rows to train on.")
        if shuffle:
            return self._random_split(n_test / n_rows, random_state)
        border = census.number_of_row(self.source, n_rows - n_test, counts)
        return self.through(steps.RowRange(0, border)), self.through(
            steps.RowRange(border, _NO_END)
        )

    def where(self, condition: str) -> "Dataset":
        """A view of the rows for which `condition` is true, such as "town == 'Oslo' and rooms > 2".

        It compares columns with numbers, text or dates, joined by and, or, not. It is parsed,
        and never run as code.
        """
        data, step = self._condition(condition)
        return data.through(step)

    def dropna(self) -> "Dataset":
        """A view without the rows that have NaN or infinity in X, y or the weight."""
        return self.through(steps.DropMissing())

    def dropped(self) -> Gaps:
        """How many rows `dropna` leaves out of this view, and for which columns. It prints well."""
        base, earlier = parts_of(self.unread)
        if steps.DropMissing() not in earlier:
            return Gaps()
        return census.gaps(View.of(base, *earlier[: earlier.index(steps.DropMissing())]))

    def fillna(self, value: Literal["mean"] = "mean") -> "Dataset":
        """A view with each feature's NaNs replaced by its mean, which takes one pass to find.

        A model fitted on the view fills new data with the same means.
        """
        if value != "mean":
            raise ValueError(f"fillna takes 'mean', not {value!r}. For other values use map().")
        return self.through(steps.FillMissing(census.means_of_present(self.source)))

    def filter(self, fn: steps.UserFunction) -> "Dataset":
        """A view of the rows for which `fn(X, y)` is true. It is called on a few rows at a time."""
        return self.through(steps.Filter(fn))

    def map(self, fn: steps.UserFunction, feature_names: Sequence[str] | None = None) -> "Dataset":
        """A view of `fn(X, y)`, which returns a new (X, y) for the same few rows."""
        return self.through(steps.Map.probe(fn, census.first_rows(self.unread), feature_names))

    def through(self, step: Step) -> "Dataset":
        return Dataset.from_source(View.of(self.unread, step), self.lineage.after(step))

    def categorised(self, columns: Sequence[str | int]) -> "Dataset":
        """A view in which these columns are categorical, if they are not yet."""
        schema = self._source.schema
        found = [schema.positions([c])[0] if isinstance(c, str) else c for c in columns]
        if outside := [j for j in found if not 0 <= j < schema.n_features]:
            raise DataError(f"categorical has {outside[0]}, but X has {schema.n_features} columns.")
        numbers = sorted(set(found) - set(schema.levels))
        return self.through(Categorise.of(self.source, numbers)) if numbers else self

    def persist(self) -> "Dataset":
        """The same rows, held in memory: the workers' on a cluster, else this process's."""
        with Runner(self.source) as runner:
            return Dataset.from_source(runner.persist(), replace(self.lineage, origin=None))

    def to_dask(self) -> tuple[Any, Any]:
        """Return (X, y) as dask arrays; y is None if there is no target. Labels are codes."""
        source = self.source.keeping(())
        schema, counts = source.schema, census.count_rows(source)
        shape, sparse = (schema.n_features,), bool(schema.n_sparse)
        X = lazy_array("X", source, counts, Tile.matrix, shape, schema.dtype, sparse)
        if not schema.n_targets:
            return X, None
        y_shape = () if schema.flat_target else (schema.n_targets,)
        return X, lazy_array("y", source, counts, _targets, y_shape, np.float64)

    def to_zarr(
        self,
        path: PathLike,
        *,
        chunk_rows: int | None = None,
        compress: bool = False,
        mode: Literal["w-", "w", "a"] = "w-",
        storage_options: StorageOptions = None,
    ) -> "Dataset":
        """Write the rows as a zarr group and return it, opened.

        `mode` is "w-" (new), "w" (replace) or "a" (append). A write that fails or is killed
        leaves what was there before.
        """
        from dgd.data.writing import write_zarr
        from dgd.formats.roles import Roles
        from dgd.formats.zarr.group import open_group

        location = Location.of(path, storage_options)
        write_zarr(self.unread, location, mode, chunk_rows, compress)
        lineage = Lineage.opened(location).filled(None if mode == "a" else self.lineage.fill_values)
        return Dataset.from_source(open_group(location, Roles(), fill_missing=False), lineage)

    def describe(self) -> str:
        """As the dataset prints, but CSV and Parquet files are read to count rows and gaps."""
        return describe(self.unread, read=True).text()

    def __repr__(self) -> str:
        return describe(self._source).text()

    def _repr_html_(self) -> str:
        return describe(self._source).html()

    def _condition(self, condition: str) -> tuple["Dataset", Any]:
        from dgd.data.conditions import settle

        source, step = settle(self.unread, condition)
        return Dataset.from_source(source, self.lineage), step

    def _random_split(self, share: float, random_state: RandomState) -> tuple["Dataset", "Dataset"]:
        # A split of a split must not reuse the numbers that chose its rows.
        seed = scramble(as_seed(random_state), self.lineage.random_splits)
        train, test = steps.RandomShare(seed, share, 1.0), steps.RandomShare(seed, 0.0, share)
        return self.through(train), self.through(test)


def listed(names: Any) -> list[Any] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def fills_missing(missing_chunks: str) -> bool:
    if missing_chunks not in ("error", "fill"):
        raise ValueError(f"missing_chunks must be 'error' or 'fill', not {missing_chunks!r}.")
    return missing_chunks == "fill"


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _targets(tile: Tile) -> Any:
    return tile.active(tile.y)
