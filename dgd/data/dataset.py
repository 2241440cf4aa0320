"""`Dataset`: rows that are read only when something needs them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np

from dgd.core.errors import DataError, format_bytes, listing
from dgd.core.randomness import RandomState, as_seed, scramble
from dgd.core.source import Source
from dgd.core.tile import Tile
from dgd.data import census, steps
from dgd.data.lineage import Lineage
from dgd.data.views import Step, View
from dgd.engine.lazy import lazy_array
from dgd.engine.runner import Runner
from dgd.formats.arrays import table_of
from dgd.formats.location import Location, PathLike, StorageOptions

MissingChunks = Literal["error", "fill"]
_NO_END = 2**62


class Dataset:
    """Features X with an optional target y and weights, chunked in any way.

    Args:
        X: A 2-D numpy, zarr, dask or xarray array, or a data frame.
        y: One value per row, or one column per target.
        sample_weight: One weight per row. A weight acts as repeated rows.
        feature_names: By default a data frame's column names, else x0, x1, ...
        missing_chunks: "fill" reads an absent zarr chunk as the array's fill value.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        feature_names: Sequence[str] | None = None,
        missing_chunks: MissingChunks = "error",
    ) -> None:
        table = table_of(X, y, sample_weight, feature_names, fills_missing(missing_chunks))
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

    @classmethod
    def from_source(cls, source: Source, lineage: Lineage | None = None) -> Self:
        dataset = cls.__new__(cls)
        dataset._source, dataset.lineage = source, lineage or Lineage()
        return dataset

    @property
    def source(self) -> Source:
        """The description of the rows, as they are stored now."""
        self._source = self._source.refreshed()
        return self._source

    @property
    def n_samples(self) -> int:
        """The number of rows. Counting those of a filtered view takes a pass."""
        layout = self.source.layout()
        return layout.n_rows if layout.dense_numbers else int(census.count_rows(self.source).sum())

    @property
    def n_features(self) -> int:
        return self.source.schema.n_features

    @property
    def feature_names(self) -> list[str]:
        return self.source.schema.feature_names

    def split(
        self,
        test_size: float = 0.2,
        *,
        random_state: RandomState = None,
        shuffle: bool = True,
    ) -> tuple["Dataset", "Dataset"]:
        """Return the views (train, test).

        A row's side depends on the seed and its number in the source alone, so the size of a
        shuffled test set is approximate. `shuffle=False` holds out exactly the last rows.
        `test_size` is a fraction, or a number of rows.
        """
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

    def dropna(self) -> "Dataset":
        """A view without the rows that have NaN or infinity in X, y or the weight."""
        return self.through(steps.DropMissing())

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
        return self.through(steps.Map.probe(fn, census.first_rows(self.source), feature_names))

    def through(self, step: Step) -> "Dataset":
        return Dataset.from_source(View.of(self.source, step), self.lineage.after(step))

    def persist(self) -> "Dataset":
        """The same rows, held in memory: the workers' on a cluster, else this process's."""
        with Runner(self.source) as runner:
            return Dataset.from_source(runner.persist(), replace(self.lineage, origin=None))

    def to_dask(self) -> tuple[Any, Any]:
        """Return (X, y) as dask arrays; y is None if there is no target."""
        source = self.source
        schema, counts = source.schema, census.count_rows(source)
        X = lazy_array("X", source, counts, _features, (schema.n_features,), schema.dtype)
        if not schema.n_targets:
            return X, None
        shape = () if schema.flat_target else (schema.n_targets,)
        return X, lazy_array("y", source, counts, _targets, shape, np.float64)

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
        from dgd.formats.zarr_group import Choice, open_group

        location = Location.of(path, storage_options)
        write_zarr(self.source, location, mode, chunk_rows, compress)
        lineage = Lineage.opened(location).filled(None if mode == "a" else self.lineage.fill_values)
        return Dataset.from_source(open_group(location, Choice(), fill_missing=False), lineage)

    def __repr__(self) -> str:
        schema, layout = self._source.schema, self._source.layout()
        rows = f"{layout.n_rows:,}" if layout.dense_numbers else f"a view of {layout.n_rows:,}"
        targets = listing(schema.target_names or ()) or schema.n_targets or "none"
        facts = {
            "features": listing(schema.feature_names),
            "targets": targets,
            "weights": "yes" if schema.weighted else "no",
            "size": f"{format_bytes(layout.n_rows * schema.row_bytes)} as {schema.dtype}",
            "chunks": f"{len(layout.chunks):,} of up to {layout.chunks.longest:,} rows",
        }
        lines = [f"  {name:<9} {value}" for name, value in facts.items()]
        return "\n".join([f"Dataset: {rows} rows × {schema.n_features:,} features", *lines])

    def _random_split(self, share: float, random_state: RandomState) -> tuple["Dataset", "Dataset"]:
        # A split of a split must not reuse the numbers that chose its rows.
        seed = scramble(as_seed(random_state), self.lineage.random_splits)
        train, test = steps.RandomShare(seed, share, 1.0), steps.RandomShare(seed, 0.0, share)
        return self.through(train), self.through(test)


def fills_missing(missing_chunks: str) -> bool:
    if missing_chunks not in ("error", "fill"):
        raise ValueError(f"missing_chunks must be 'error' or 'fill', not {missing_chunks!r}.")
    return missing_chunks == "fill"


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _features(tile: Tile) -> Any:
    return tile.counted(tile.X)


def _targets(tile: Tile) -> Any:
    return tile.counted(tile.y)
