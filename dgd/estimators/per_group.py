"""One least-squares model for each group of rows."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.data.dataset import Dataset
from dgd.display import Panel
from dgd.errors import require
from dgd.estimators.docstrings import documented
from dgd.estimators.least_squares import LinearRegression, Ridge
from dgd.estimators.printing import PrintedEstimator
from dgd.estimators.sklearn_types import RegressorMixin
from dgd.fitting import group_predict, model_file
from dgd.fitting.fit import Training
from dgd.fitting.group_column import GroupColumn
from dgd.fitting.group_describe import group_frame, group_panel, in_users_order
from dgd.fitting.group_predict import GroupJudge, GroupPredictor, Routed
from dgd.fitting.model import FittedModel, Specification
from dgd.fitting.per_group import GroupFits, bound, fit_each, names_column, require_sound
from dgd.fitting.predict import Counts, Missing, Unknown, allowed_faults, unknown_in_scores
from dgd.rows import Floats, Indices, Schema
from dgd.solvers.settings import Solver
from dgd.storage.location import Location, PathLike, StorageOptions

_COLUMNS = "term", "coef", "stderr", "n_samples"


@documented
@dataclass(eq=False, repr=False)
class PerGroup(RegressorMixin, PrintedEstimator):
    """Fit one `LinearRegression` or `Ridge` for each value of a column, in one pass.

    Each group gets the fit that the estimator gives on its rows alone. All groups have the same
    terms, so levels and the knots of splines are learned from all rows. Memory follows
    groups × terms².

    Parameters
    ----------
    estimator : LinearRegression or Ridge
        What to fit, with any formula but without bounds, absorbed effects or instruments. Its
        `unknown` and `missing` apply to groups too.
    by : str
        The name of the column of ids, such as a shop or a product. It is no feature.

    Attributes
    ----------
    groups_ : pandas.Index
        The ids in sorted order. The arrays have a row for each.
    coef_ : ndarray of shape (n_groups, n_terms)
        The coefficients, with a column for each term. A term that is constant in a group, such as a
        level that the group lacks, has 0.
    intercept_ : ndarray of shape (n_groups,)
        The intercepts.
    stderr_ : ndarray of shape (n_groups, n_terms)
        The standard errors of `coef_`. They are NaN under a penalty, in a group that is too small,
        and for a term that a group's rows cannot tell from others.
    intercept_stderr_ : ndarray of shape (n_groups,)
        Those of `intercept_`.
    too_small_ : ndarray of bool
        Which groups have no more rows than coefficients to find. Without a penalty, such a group
        gets the shortest of the fits that go through all of its rows.
    group_sizes_ : ndarray of int
        Each group's number of rows of positive weight.
    term_names_ : list of str
        The name of each column of `coef_`.
    n_samples_ : int
        The number of rows of positive weight.
    n_passes_ : int
        How often the rows were read.
    n_features_in_ : int
        The number of features, without `by`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names.

    Examples
    --------
    >>> import dgd, pandas as pd
    >>> sales = pd.DataFrame({"shop": list("aaabbb"), "price": [1, 2, 3, 1, 2, 3]})
    >>> sales["sold"] = [9, 7, 5, 5, 4, 3]
    >>> model = dgd.PerGroup(dgd.LinearRegression(), by="shop").fit(sales, "sold")
    >>> model.groups_.tolist(), model.coef_.round(6).tolist()
    (['a', 'b'], [[-2.0], [-1.0]])
    >>> model.predict({"shop": "b", "price": 4}).round(6).tolist()
    [2.0]
    """

    estimator: LinearRegression | Ridge
    _: KW_ONLY
    by: str

    @documented
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit each group's model.

        Parameters
        ----------
        X : Dataset, table or path
            The rows, in any order, with the column `by`.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self.adopt(fit_each(*self._bound(X, y, sample_weight, offset)))

    @documented
    def to_frame(self) -> Any:
        """Return the coefficients of all groups, with a row for each group and term.

        Returns
        -------
        pandas.DataFrame
            The column that `by` names, then `term`, `coef`, `stderr` and `n_samples`.
        """
        return group_frame(self.fitted_model())

    @documented
    def predict(
        self,
        X: Any,
        *,
        unknown: Unknown | None = None,
        missing: Missing | None = None,
        offset: Any = None,
    ) -> Any:
        """Predict each row by its group's model.

        Parameters
        ----------
        X : Dataset, table, path, dict or list of dict
            New rows, with the column `by`. A dict is one row, and a list of dicts several.
        unknown : {"error", "reference", "nan"}
            What a new group does: it raises ("error"), gets the one fit on all groups' rows
            ("reference") or gives NaN ("nan"). By default, the estimator's own.

        Returns
        -------
        ndarray or dask array
            A number for each row. It is a dask array for a `Dataset` or other lazy input.
        """
        faults = unknown or self.unknown, missing or self.estimator.missing
        return group_predict.per_row(self.fitted_model(), X, *faults, offset)

    @documented
    def write_predictions(
        self,
        data: Any,
        path: PathLike,
        *,
        keep: Sequence[str] | None = None,
        unknown: Unknown | None = None,
        storage_options: StorageOptions = None,
    ) -> Counts:
        """Write a prediction for each row to a file, without holding the rows in memory.

        The file has the columns `keep` and `prediction`, which is empty where a feature is missing.

        Parameters
        ----------
        path : str or path
            A .csv, .tsv, .parquet or .zarr, on disk or at an fsspec URL. A path that ends in "/"
            gets Parquet parts in the order of the rows, which the workers write side by side.

        Returns
        -------
        Counts
            `n_rows` that were written, of which `n_missing` lack a feature and `n_unseen` have an
            unseen level.
        """
        from dgd.fitting.writing import write

        model = Routed.of(self.fitted_model(), unknown := unknown or self.unknown, "nan")
        return write(model, data, path, storage_options, keep, unknown, GroupPredictor)

    @documented
    def score(  # type: ignore[override]
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        unknown: Unknown | None = None,
        offset: Any = None,
    ) -> float:
        """Return the R² of all rows together.

        Returns
        -------
        float
            R², where each row is predicted by its group's model.
        """
        return self._judge(X, y, sample_weight, unknown, offset).score()

    @documented
    def evaluate(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        by: Any = None,
        unknown: Unknown | None = None,
        offset: Any = None,
    ) -> Any:
        """Return `r2`, `rmse`, `mae` and `deviance`: of all rows, or with `by` as a frame.

        Returns
        -------
        dict of str to float, or pandas.DataFrame
            The metrics by name. With `by` they are the columns of a frame, which also has
            `n_samples`.
        """
        return self._judge(X, y, sample_weight, unknown, offset, by).scores()

    @documented
    def count_unseen(self, data: Dataset) -> int:
        """Count the rows with a group or a level that the model was not fitted on.

        Parameters
        ----------
        data : Dataset
            The rows.

        Returns
        -------
        int
            The number of such rows.
        """
        return group_predict.count_unseen(self.fitted_model(), data)

    @documented
    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write all groups' models to one `.npz` file, which `dgd.load` reads."""
        location = Location.of(path, storage_options)
        model_file.write(self.fitted_model(), self.stored_parameters(), location)

    @property
    def groups_(self) -> Any:
        return self._fits.values

    @property
    def coef_(self) -> Floats:
        return in_users_order(self.fitted_model(), self._fits.theta)[:, 1:]

    @property
    def intercept_(self) -> Floats:
        return self._fits.theta[:, -1].copy()

    @property
    def stderr_(self) -> Floats:
        return in_users_order(self.fitted_model(), self._fits.stderr)[:, 1:]

    @property
    def intercept_stderr_(self) -> Floats:
        return self._fits.stderr[:, -1].copy()

    @property
    def too_small_(self) -> NDArray[np.bool_]:
        return self._fits.too_small.copy()

    @property
    def group_sizes_(self) -> Indices:
        return self._fits.counts.copy()

    @property
    def term_names_(self) -> list[str]:
        return self.fitted_model().term_names

    @property
    def n_samples_(self) -> int:
        return self.fitted_model().solution.n_rows

    @property
    def n_passes_(self) -> int:
        return self.fitted_model().n_passes

    @property
    def n_features_in_(self) -> int:
        return self.schema.n_features

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        return np.array(self.schema.feature_names, object)

    @property
    def schema(self) -> Schema:
        """The columns that the models were fitted on. For dgd's own use."""
        return self.fitted_model().columns

    @property
    def formula(self) -> str | None:
        """The estimator's `formula`."""
        return self.estimator.formula

    @property
    def unknown(self) -> Unknown:
        """The estimator's `unknown`."""
        return self.estimator.unknown

    def specification(self) -> Specification:
        """Check the parameters, and return what they ask for. For dgd's own use."""
        estimator, by = self.estimator, self.by
        valid = type(estimator) in (LinearRegression, Ridge)
        require(valid, "estimator", "dgd's LinearRegression or Ridge", estimator)
        require(isinstance(by, str), "by", "the name of one column", by)
        if by in _COLUMNS:
            raise ValueError(f"The results have a column {by!r} of their own. Rename yours.")
        allowed_faults(estimator.unknown, estimator.missing)
        own = estimator.specification()
        if own.penalty.box.binds or own.settings.solver not in (Solver.AUTO, Solver.NORMAL):
            raise ValueError(
                "PerGroup solves each group directly, so it takes no bounds, positive or descent. "
                "Leave them out, or fit each group alone with where()."
            )
        return replace(own, name="PerGroup", several_targets=False, keeps_y_shape=False)

    def stored_parameters(self) -> dict[str, Any]:
        """Return the estimator's parameters, with its name and `by`. For dgd's own use."""
        own = {"estimator": type(self.estimator).__name__, "by": self.by}
        return self.estimator.get_params() | own

    def validate(self, data: Dataset) -> tuple[Specification, Dataset]:
        """Return what is to be fitted, and on which view. For dgd's own use.

        It raises what can be known without rows.
        """
        specification, _, data = self._bound(data)
        return specification, data

    def start_from(self, coef_init: Any) -> None:
        """Refuse a start. For dgd's own use."""
        require(coef_init is None, "coef_init", "None for a direct solve of each group", coef_init)

    def train(self, data: Dataset, training: Training) -> Self:
        """Fit with a caller's watcher. The one pass has no checkpoint. For dgd's own use."""
        return self.adopt(fit_each(*self._bound(data), training.watch))

    def adopt(self, model: FittedModel) -> Self:
        """Become this fit. For dgd's own use."""
        require_sound(model)
        self._fitted = model
        return self

    def fitted_model(self) -> FittedModel:
        """Return the fit as a frozen value. For dgd's own use."""
        if "_fitted" not in vars(self):
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(self)
        return self._fitted

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    @property
    def _fits(self) -> GroupFits:
        return GroupFits.of(self.fitted_model())

    def _bound(
        self, X: Any, y: Any = None, weight: Any = None, offset: Any = None
    ) -> tuple[Specification, GroupColumn, Dataset]:
        specification = self.specification()
        column = GroupColumn(self.by, names_column(self.formula, self.by), X, y, weight, offset)
        data = self.estimator.training_data(column.X, y, weight, offset)
        specification, data = bound(specification, self.formula, column, data)
        return specification, column, data

    def _judge(
        self, X: Any, y: Any, weight: Any, unknown: Unknown | None, offset: Any, by: Any = None
    ) -> GroupJudge:
        unknown = unknown_in_scores(unknown, self.unknown)
        model = Routed.of(self.fitted_model(), unknown)
        return GroupJudge.of(model, X, y, weight, offset, unknown, by)

    def _panel(self) -> Panel:
        name = type(self.estimator).__name__
        title = f"{name} for each {self.by!r}, on {self.n_samples_:,} rows"
        return group_panel(self.fitted_model(), title)
