"""`Dataset`: rows that are read only when something needs them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from dgd.data import census, steps
from dgd.data.categories import TARGET, Categorise, FillLabels, Lead, Recode, all_levels
from dgd.data.description import describe
from dgd.data.filling import filling
from dgd.engine.lazy import lazy_array
from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.formats.arrays import CODES, side_by_side
from dgd.rows import Floats, Levels, Schema, Source, Step, Tile, View
from dgd.rows.randomness import RandomState, as_seed, scramble
from dgd.rows.schema import plain_name
from dgd.rows.tile import OFFSET
from dgd.rows.views import parts_of
from dgd.stats.counts import Gaps
from dgd.storage.location import Location, PathLike, StorageOptions
from dgd.values.fields import Kind

if TYPE_CHECKING:
    from dgd.data.conditions import Where

MissingChunks = Literal["error", "fill"]
_NO_END = 2**62


@dataclass(frozen=True)
class Lineage:
    """Where a dataset came from, and what its views have learned."""

    random_splits: int = 0
    fill_values: Floats | None = None  # in the units of the current features
    origin: Mapping[str, Any] | None = None  # how to open the source again, as JSON
    location: Location | None = None
    first_levels: Mapping[str, Levels] = field(default_factory=dict)  # another's, by plain name

    @classmethod
    def opened(cls, location: Location, **options: Any) -> Self:
        return cls(origin={"open": {"path": str(location), **options}}, location=location)

    @property
    def storage_options(self) -> StorageOptions:
        return None if self.location is None else self.location.storage_options

    def filled(self, values: Floats | None) -> Self:
        return replace(self, fill_values=values)

    def after(self, step: Step) -> Self:
        """Return the lineage of the view through `step`."""
        match step:
            case steps.FillMissing():
                earlier = step.values if self.fill_values is None else self.fill_values
                return replace(self, fill_values=np.where(np.isnan(earlier), step.values, earlier))
            case steps.Standardise() if self.fill_values is not None:
                return replace(self, fill_values=(self.fill_values - step.centre) / step.scale)
            case steps.Reorder() if self.fill_values is not None:
                return replace(self, fill_values=self.fill_values[list(step.positions)])
            case steps.Map():
                return replace(self, fill_values=None)
        return self


class Dataset:
    """Features X with an optional target y and weights, read only when something needs them.

    Parameters
    ----------
    X : array-like, sparse matrix or frame
        A 2-D numpy, scipy.sparse, zarr, dask or xarray array, chunked in any way, or a data frame
        of any library. A timestamp counts days since 1970.
    y : array-like, default=None
        One value per row, or one column per target. A single target may hold labels.
    sample_weight : array-like, default=None
        One weight per row. A weight acts as repeated rows.
    offset : array-like, default=None
        One number per row that is added to the linear predictor, such as the logarithm of an
        exposure.
    feature_names : list of str, default=None
        By default a data frame's column names, else x0, x1, ...
    categorical : str, list or dict, default=None
        The names or positions of columns that hold labels. A data frame's category columns need no
        naming. Finding the levels of a column of numbers takes a pass. A dict gives each column's
        reference level, or None.
    missing_chunks : {"error", "fill"}, default="error"
        "fill" reads an absent zarr chunk as the array's fill value.

    Attributes
    ----------
    n_samples : int
        The number of rows. Counting those of a filtered view takes a pass.
    n_features : int
        The number of columns in X. A categorical column counts as one.
    feature_names : list of str
        The names of those columns.
    levels : dict of str to list of str
        The labels of each categorical column, in order.

    Raises
    ------
    DataError
        If the arguments differ in their rows, or hold text that is not declared.

    Examples
    --------
    >>> import dgd
    >>> data = dgd.Dataset([[1, 7], [2, 9], [3, 7]], [2, 4, 6], categorical=[1])
    >>> data.n_samples, data.feature_names, data.levels
    (3, ['x0', 'x1'], {'x1': ['7', '9']})
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        feature_names: Sequence[str] | None = None,
        categorical: str | Sequence[str | int] | Mapping[Any, Any] | None = None,
        missing_chunks: MissingChunks = "error",
    ) -> None:
        declared = [c if isinstance(c, str) else int(c) for c in listed(categorical) or ()]
        fill = fills_missing(missing_chunks)
        table = side_by_side(X, y, sample_weight, feature_names, fill, declared, offset=offset)
        self._source: Source = table
        self.lineage = Lineage()
        given = X, y, sample_weight, *([] if offset is None else [offset])
        if len(table.stamps) == sum(each is not None for each in given):  # all are stored arrays
            stored = (metadata.parent for metadata, _ in table.stamps)
            paths = [None if each is None else str(next(stored)) for each in given]
            names = table.schema.names
            arrays = {"paths": paths, "feature_names": names, "missing_chunks": missing_chunks}
            self.lineage = Lineage(origin={"arrays": arrays}, location=table.stamps[0][0])
        data = self if offset is None else self.with_offset(OFFSET)
        self._source = data.categorised(declared).referenced(categorical)._source  # noqa: SLF001

    @classmethod
    def from_source(cls, source: Source, lineage: Lineage | None = None) -> Self:
        """Wrap a source. For dgd's own use."""
        dataset = cls.__new__(cls)
        dataset._source, dataset.lineage = source, lineage or Lineage()  # noqa: SLF001
        return dataset

    @property
    def unread(self) -> Source:
        """The source as it is stored now. It may have no index yet. For dgd's own use."""
        self._source = self._source.refreshed()
        return self._source

    @property
    def source(self) -> Source:
        """The source with its index, ready for passes. For dgd's own use."""
        return self.unread.indexed()

    @property
    def schema(self) -> Schema:
        """The description of the columns. For dgd's own use."""
        return self.unread.schema

    @property
    def n_samples(self) -> int:
        """The number of rows. Counting those of a filtered view takes a pass."""
        layout = self.source.layout()
        return layout.n_rows if layout.unfiltered else int(census.count_rows(self.source).sum())

    @property
    def n_features(self) -> int:
        """The number of columns in X. A categorical column counts as one."""
        return self.schema.n_features

    @property
    def feature_names(self) -> list[str]:
        """The names of the columns in X: x0, x1, ... if they were given none."""
        return self.schema.feature_names

    @property
    def levels(self) -> dict[str, list[str]]:
        """The labels of each categorical column, in order. Its codes are indices into them."""
        schema = self.in_level_order().source.schema
        return {schema.name(j): list(levels) for j, levels in sorted(schema.levels.items())}

    def split(
        self,
        test_size: float = 0.2,
        *,
        random_state: RandomState = None,
        shuffle: bool = True,
        test_where: str | None = None,
        by: str | None = None,
    ) -> tuple["Dataset", "Dataset"]:
        """Split the rows into a training view and a test view.

        Parameters
        ----------
        test_size : float or int, default=0.2
            A fraction between 0 and 1, or a number of rows.
        random_state : int, numpy Generator or RandomState, default=None
            The seed. A row's side depends on it and on the row's number in the source alone, so the
            size of a shuffled test set is approximate.
        shuffle : bool, default=True
            If False, exactly the last rows are held out.
        test_where : str, default=None
            A condition as for `where`, in place of the other arguments. The test rows are those for
            which it is true, and all others are for training.
        by : str, default=None
            A column whose values each stay on one side, whatever rows are added later. `test_size`
            is then a share of the values, and the seed is 0 unless it is given.

        Returns
        -------
        train, test : Dataset
            Two views that share no row.

        Examples
        --------
        >>> import dgd
        >>> train, test = dgd.make_regression(100, 2).split(0.25, shuffle=False)
        >>> train.n_samples, test.n_samples
        (75, 25)
        """
        if by is not None and (test_where is not None or not shuffle):
            raise ValueError("by cannot be used with test_where or shuffle=False. Choose one.")
        if test_where is not None:
            data, step = self._condition(test_where)
            return data.through(replace(step, holds=False)), data.through(step)
        if not (isinstance(test_size, Real) and (0 < test_size < 1 or _is_count(test_size))):
            raise ValueError(
                f"test_size must be a fraction between 0 and 1 or a row count, not {test_size!r}."
            )
        if by is not None:
            return self._split_by(by, test_size, 0 if random_state is None else random_state)
        parts_of(self._source)[0].pin_order()
        if shuffle and test_size < 1:
            return self._shares(steps.RandomShare, test_size, random_state)
        source = self.through(steps.Numbered()).source
        counts = census.count_rows(source)
        n_rows = int(counts.sum())
        n_test = int(test_size) if test_size >= 1 else math.ceil(round(test_size * n_rows, 9))
        if n_test >= n_rows:
            raise DataError(f"test_size={test_size} leaves none of {n_rows:,} rows to train on.")
        if shuffle:
            return self._shares(steps.RandomShare, n_test / n_rows, random_state)
        border = census.number_of_row(source, n_rows - n_test, counts)
        train, test = steps.RowRange(0, border), steps.RowRange(border, _NO_END)
        return self.through(train), self.through(test)

    def where(self, condition: str) -> "Dataset":
        """Select the rows for which a condition is true.

        Parameters
        ----------
        condition : str
            Comparisons of columns with numbers, text or dates, and "x is null", joined by and, or,
            not, such as "town == 'Oslo' and rooms > 2". It is parsed, never run as code.

        Returns
        -------
        Dataset
            A view of those rows.

        Examples
        --------
        >>> import dgd
        >>> data = dgd.Dataset([[1], [2], [3]], [5, 6, 7], feature_names=["rooms"])
        >>> data.where("rooms > 1 and y != 7").n_samples
        1
        """
        data, step = self._condition(condition)
        return data.through(step)

    def dropna(self, subset: str | Sequence[str] | None = None) -> "Dataset":
        """Leave out the rows with a missing value or infinity in X, y, the weight or the offset.

        Parameters
        ----------
        subset : str or list of str, default=None
            The columns to look at in their place, whatever their roles.

        Returns
        -------
        Dataset
            A view of the other rows.

        Examples
        --------
        >>> import dgd
        >>> dgd.Dataset([[1], [None], [3]], [5, 6, 7]).dropna().n_samples
        2
        """
        if subset is None:
            return self.through(steps.DropMissing())

        from dgd.data.named import DropMissingIn, locate

        source, named = locate(self.unread, listed(subset) or (), keep=[Kind.TEXT])
        return self.on(source).through(DropMissingIn(named, list(named)))

    def dropped(self) -> Gaps:
        """Count the rows that `dropna` leaves out of this view.

        Returns
        -------
        Gaps
            `n_rows` that were looked at, `n_incomplete` of them left out, and the counts
            `by_column`. It prints as a sentence.

        Examples
        --------
        >>> import dgd
        >>> print(dgd.Dataset([[1], [None], [3]], [5, 6, 7]).dropna().dropped())
        1 of 3 rows have missing values: 'x0' in 1
        """
        base, earlier = parts_of(self.unread)
        total = Gaps()
        for at, step in enumerate(earlier):
            if isinstance(step, steps.DropMissing) or hasattr(step, "gaps"):
                found = census.gaps(View.of(base, *earlier[:at]), getattr(step, "gaps", None))
                # A later step sees only the rows that the first one has seen.
                total.merge(replace(found, n_rows=0) if total.n_rows else found)
        return total

    def fillna(self, value: Literal["mean"] | float | Mapping[str, Any] = "mean") -> "Dataset":
        """Fill missing values. A model fitted on the view fills the features of new rows alike.

        Parameters
        ----------
        value : "mean", float or dict, default="mean"
            "mean", which takes a pass, or a number, for every feature that is no category. Or a
            dict by column, in which a label fills a category.

        Returns
        -------
        Dataset
            A view with the gaps filled.

        Examples
        --------
        >>> import dgd
        >>> X, _ = dgd.Dataset([[1], [None], [3]]).fillna("mean").to_dask()
        >>> X.compute().tolist()
        [[1.0], [2.0], [3.0]]
        """
        return reduce(Dataset.through, filling(self.unread, value), self)

    def filter(self, fn: steps.UserFunction) -> "Dataset":
        """Select rows with a function.

        Parameters
        ----------
        fn : callable
            Takes (X, y) for a few rows at a time, and returns a boolean for each. The result for a
            row must depend on that row alone.

        Returns
        -------
        Dataset
            A view of the rows for which it is true.

        Examples
        --------
        >>> import dgd
        >>> dgd.Dataset([[1], [2], [3]], [5, 6, 7]).filter(lambda X, y: y > 5).n_samples
        2
        """
        return self.in_level_order().through(steps.Filter(fn))

    def map(self, fn: steps.UserFunction, feature_names: Sequence[str] | None = None) -> "Dataset":
        """Transform rows with a function. A model fitted on the view needs new rows mapped too.

        Parameters
        ----------
        fn : callable
            Takes (X, y) for a few rows at a time, and returns a new (X, y) for the same rows. It is
            called once now, to learn the columns.
        feature_names : list of str, default=None
            The names of the new features. By default the old ones, if there are as many features as
            before.

        Returns
        -------
        Dataset
            A view of the results.

        Examples
        --------
        >>> import dgd
        >>> data = dgd.Dataset([[1], [2], [3]], [5, 6, 7])
        >>> data.map(lambda X, y: (X ** [1, 2], y), ["x", "x²"]).feature_names
        ['x', 'x²']
        """
        data = self.in_level_order()
        first = census.first_rows(data.unread if data is self else data.source)
        return data.through(steps.Map.probe(fn, first, feature_names))

    def as_given(self) -> "Dataset":
        """Declare that the rows are transformed already, so that they are taken as arrays are.

        A model that was fitted through `map` or a scaler's view refuses other datasets, and so
        does a store that was written from one. Both accept this view. A model that is fitted on
        it demands no earlier map or scaler of new rows.

        Returns
        -------
        Dataset
            A view of the same rows.

        Examples
        --------
        >>> import dgd
        >>> data = dgd.Dataset([[1], [2], [3]], [1, 4, 9])
        >>> model = dgd.LinearRegression().fit(data.map(lambda X, y: (X**2, y)))
        >>> round(model.score(dgd.Dataset([[16], [25]], [16, 25]).as_given()), 6)
        1.0
        """
        return self.through(steps.AsGiven())

    def through(self, step: Step) -> "Dataset":
        """Return the view through `step`. For dgd's own use."""
        return Dataset.from_source(View.of(self.unread, step), self.lineage.after(step))

    def on(self, source: Source) -> "Dataset":
        """Return a dataset with the same past, and another source. For dgd's own use."""
        return Dataset.from_source(source, self.lineage)

    def with_offset(self, name: str) -> "Dataset":
        """Return the view in which a column is the offset. For dgd's own use."""
        from dgd.data.offsets import with_offset

        return self.on(with_offset(self.unread, name))

    def categorised(self, columns: Sequence[str | int]) -> "Dataset":
        """Return a view in which `columns` are categorical. For dgd's own use."""
        schema = self._source.schema
        found = [schema.positions([c])[0] if isinstance(c, str) else c for c in columns]
        if outside := [j for j in found if not 0 <= j < schema.n_features]:
            raise DataError(f"categorical has {outside[0]}, but X has {schema.n_features} columns.")
        numbers = sorted(set(found) - set(schema.levels))
        return self.through(Categorise.of(self.source, numbers)) if numbers else self

    def referenced(self, categorical: Any) -> "Dataset":
        """Return a view with the reference levels that a dict names. For dgd's own use."""
        given = categorical.items() if isinstance(categorical, Mapping) else ()
        if not (named := {name: level for name, level in given if level is not None}):
            return self
        found = [self.schema.positions([c])[0] if isinstance(c, str) else int(c) for c in named]
        return self.through(
            Lead.of_references(self.schema, dict(zip(found, named.values(), strict=True)))
        )

    def in_level_order(self) -> "Dataset":
        """Return the view whose codes a user may see. For dgd's own use."""
        schema, first = self.schema, self.lineage.first_levels
        if not (coded := all_levels(schema)):
            return self
        names = {j: "" if j == TARGET else plain_name(schema.name(j)) for j in coded}
        return self.through(Recode({j: first[name] for j, name in names.items() if name in first}))

    def persist(self) -> "Dataset":
        """Read the rows into memory: the workers' on a cluster, else this process's.

        Returns
        -------
        Dataset
            A dataset of the same rows, which no longer reads their source.

        Examples
        --------
        >>> import dgd
        >>> dgd.make_regression(100, 2).persist().n_samples
        100
        """
        with Runner(census.with_kept(self.through(steps.Numbered()).source)) as runner:
            return Dataset.from_source(runner.persist(), replace(self.lineage, origin=None))

    def to_dask(self) -> tuple[Any, Any]:
        """Convert the rows to dask arrays. Labels are given as codes, which `levels` explains.

        dgd's models and `Dataset` know the codes in this very X for what they are.

        Returns
        -------
        tuple of dask arrays
            (X, y), where y is None if there is no target.

        Examples
        --------
        >>> import dgd
        >>> X, y = dgd.make_regression(100, 2).to_dask()
        >>> X.shape, y.shape
        ((100, 2), (100,))
        """
        source = self.in_level_order().source
        schema, counts = source.schema, census.count_rows(source)
        shape, sparse = (schema.n_features,), bool(schema.n_sparse)
        X = lazy_array("X", source, counts, Tile.matrix, shape, schema.dtype, sparse)
        setattr(X, CODES, (X.name, schema))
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
        """Write the rows as a zarr group. A write that fails or is killed leaves what was there.

        Parameters
        ----------
        path : str or path
            A local path or an fsspec URL.
        chunk_rows : int, default=None
            The rows in a chunk. By default chunks have up to 16 MB.
        compress : bool, default=False
            Whether to use zstd, which makes passes slower.
        mode : {"w-", "w", "a"}, default="w-"
            "w-" (new), "w" (replace) or "a" (append, with the store's own chunks).
        storage_options : dict, default=None
            Passed to fsspec, for credentials and endpoints.

        Returns
        -------
        Dataset
            The whole store, opened.

        Raises
        ------
        FileExistsError
            If `path` holds something that `mode` may not replace.
        DataError
            If appended rows do not match the store in their columns, maps or scalers, or it holds
            their files already.

        Examples
        --------
        >>> import tempfile, dgd
        >>> data = dgd.make_regression(100, 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     stored = data.to_zarr(f"{folder}/rows.zarr")
        ...     data.to_zarr(f"{folder}/rows.zarr", mode="a").n_samples
        200
        """
        from dgd.data.writing import write_zarr
        from dgd.formats.zarr.group import open_group
        from dgd.rows.roles import Roles

        location = Location.of(path, storage_options)
        write_zarr(self.unread, location, mode, chunk_rows, compress)
        lineage = Lineage.opened(location).filled(None if mode == "a" else self.lineage.fill_values)
        stored = Dataset.from_source(open_group(location, Roles(), fill_missing=False), lineage)
        stored = stored.with_offset(name) if (name := stored.schema.offset) else stored
        fills = {} if mode == "a" else self.schema.fills
        return stored.through(FillLabels(list(fills), list(fills.values()))) if fills else stored

    def describe(self) -> str:
        """Read the rows, and describe each column: its type, gaps, levels and role.

        Returns
        -------
        str
            The text. For files and frames, it ends with a call that opens them for a fit.

        Examples
        --------
        >>> import dgd
        >>> dgd.make_regression(1000, 2).describe().splitlines()[0]
        'Dataset: 1,000 rows × 2 features'
        """
        from dgd.data.explanation import explain

        return explain(self.unread).text()

    def __repr__(self) -> str:
        return describe(self._source).text()

    def _repr_html_(self) -> str:
        return describe(self._source).html()

    def _condition(self, condition: str) -> tuple["Dataset", "Where"]:
        from dgd.data.conditions import settle

        source, step = settle(self.unread, condition)
        return self.on(source), step

    def _split_by(self, by: str, share: float, seed: RandomState) -> tuple["Dataset", "Dataset"]:
        from dgd.data.named import ShareBy, locate_key

        if share >= 1:
            raise ValueError(f"With by, test_size must be a fraction of the values, not {share!r}.")
        source, named, date_format = locate_key(self.unread, by)
        step = partial(ShareBy, named, by, date_format)
        return self.on(source)._shares(step, share, seed)  # noqa: SLF001

    def _shares(
        self, step: Callable[[int, float, float], Step], share: float, random_state: RandomState
    ) -> tuple["Dataset", "Dataset"]:
        # A split of a split must not reuse the numbers that chose its rows.
        earlier = self.lineage.random_splits
        seed = int(scramble(as_seed(random_state), earlier))
        data = Dataset.from_source(self._source, replace(self.lineage, random_splits=earlier + 1))
        return data.through(step(seed, share, 1.0)), data.through(step(seed, 0.0, share))


def listed(names: Any) -> list[Any] | None:
    """Return one name or several as a list. None stays None."""
    return None if names is None else [names] if isinstance(names, str) else list(names)


def fills_missing(missing_chunks: str) -> bool:
    """Check the `missing_chunks` option, and return whether it is "fill"."""
    if missing_chunks not in ("error", "fill"):
        raise ValueError(f"missing_chunks must be 'error' or 'fill', not {missing_chunks!r}.")
    return missing_chunks == "fill"


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _targets(tile: Tile) -> Any:
    return tile.active(tile.y)
