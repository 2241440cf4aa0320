"""What all estimators share. They hold parameters, and a `FittedModel` once they have one.

The solvers are imported by the calls that fit, so that a process that only predicts starts sooner.
"""

import inspect
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress, count
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dgd.data.arguments import as_dataset
from dgd.data.dataset import Dataset
from dgd.design.separation import SeparatedLevels
from dgd.display import Panel
from dgd.errors import switch
from dgd.estimators.docstrings import documented
from dgd.estimators.printing import PrintedEstimator
from dgd.families.base import Family
from dgd.fitting import model_file, predict
from dgd.fitting.arguments import names_resolved
from dgd.fitting.by_term import ByTerm
from dgd.fitting.describe import coefficient_panel
from dgd.fitting.fixed_effects import FixedEffects
from dgd.fitting.judging import Judge
from dgd.fitting.model import FittedModel, Specification
from dgd.fitting.predict import Counts, Missing, Output, Unknown
from dgd.fitting.start import Start
from dgd.rows import Floats, Schema
from dgd.rows.randomness import RandomState
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Schedule, Settings
from dgd.storage.location import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    from dgd.fitting.fit import Training
    from dgd.inference.summary import Summary


class _Attributes:
    """The types of the fitted attributes, apart from the parameters of the dataclass."""

    coef_: Floats
    intercept_: Any
    solver_: str
    converged_: bool
    n_samples_: int
    n_features_in_: int
    n_iter_: int
    n_passes_: int
    history_: dict[str, Floats]
    feature_names_in_: NDArray[np.object_]
    target_names_: list[str] | None
    aliased_: NDArray[np.bool_] | None
    separated_: SeparatedLevels
    fixed_effects_: FixedEffects
    fill_values_: Floats | None
    batch_ids_: list[str | int]
    _fitted: FittedModel


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class LinearModel(_Attributes, PrintedEstimator, ABC):
    """The parameters and attributes that all of dgd's models have.

    Parameters
    ----------
    formula : str
        The response and the terms, such as "log(y) ~ bs(x, df=5) + a * b". By default each feature
        is a term. The model keeps what the formula learns, and takes raw rows. Effects after a bar,
        as in "y ~ x | firm + year", are absorbed, except by Huber, quantile, softmax and CV models.
    fit_intercept : bool
        Whether to fit an intercept. A formula can leave it out too, with "- 1".
    penalty_factor : dict of str to float
        A factor on the penalty of some terms, by name. 0 leaves one unpenalised. A column's name
        stands for all of its terms.
    bounds : dict of str to tuple
        The (low, high) within which a term's coefficient must lie, by name. None is an open end.
    solver : {"auto", "normal", "newton", "lbfgs", "gd", "minibatch", "sgd"}
        "normal" (XᵀX in one pass) for the squared loss, "newton" or "lbfgs" for others, and "gd",
        "minibatch" or "sgd" for all. "auto" takes the fastest that fits in `dgd.memory`, and is the
        only one that takes an L1 penalty or bounds.
    learning_rate : "auto", float or callable
        "auto" needs no tuning and no scaling. A number, or a function of the update count, gives
        the textbook update θ ← θ − rate·gradient.
    max_iter : int
        The most iterations (by default 1,000), or epochs of "sgd" and "minibatch" (100).
    tol : float
        How close to the optimum to get, in any units: by default 1e-9, or 1e-4 for "sgd" and
        "minibatch". 0 runs exactly `max_iter` iterations.
    batch_size : int
        Rows per update of "minibatch". By default, one chunk.
    shuffle : bool
        Whether "sgd" and "minibatch" take rows in a new order each epoch.
    random_state : int, numpy Generator or RandomState
        The seed of that order.
    unknown : {"error", "reference", "nan"}
        What a level that the model has not seen does in a prediction: it raises ("error"), adds
        nothing ("reference") or gives NaN ("nan").
    missing : {"error", "nan"}
        What a missing value does there: it raises ("error") or gives NaN ("nan").

    Attributes
    ----------
    coef_ : ndarray of shape (n_terms,) or (k, n_terms)
        The coefficients. As in scikit-learn, there is a row for each of several targets, for each
        of more than two classes, or one row for two classes.
    intercept_ : float or ndarray
        The intercept, or one for each target or row of `coef_`.
    term_names_ : list of str
        The name of each coefficient, such as `price` or `country[FR]`.
    solver_ : str
        The solver that ran.
    converged_ : bool
        Whether `tol` was met.
    n_samples_ : int
        The number of rows of positive weight, less those that were set aside.
    n_iter_ : int
        The number of iterations.
    n_passes_ : int
        How often the rows were read.
    history_ : dict of str to ndarray
        "loss", "gradient_norm" and "seconds" after each iteration.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they had any.
    target_names_ : list of str or None
        The names of the targets, or None.
    aliased_ : ndarray of bool or None
        After a direct fit, which terms the data cannot tell from others.
    separated_ : SeparatedLevels
        The levels that an unpenalised logistic or Poisson fit set aside, because they have one
        class, or no count above 0. It is a dict from a name such as `shop[closed]` to its rows.
        `.n_rows` counts them all, and `.limits` has what each level predicts.
    fixed_effects_ : FixedEffects
        For each absorbed effect, a mapping from its levels to their values, with `to_series()`. The
        effect with the most levels has the constant, and each other has a mean of zero.
        `.n_singletons` and `.n_separated` count the rows that were dropped.
    fill_values_ : ndarray or None
        What `fillna` put in each feature's gaps, which predictions put there too.
    batch_ids_ : list
        The ids that `partial_fit` was given.
    """

    formula: str | None = None
    fit_intercept: bool = True
    penalty_factor: Mapping[str, float] | None = None
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None
    solver: str = "auto"
    learning_rate: float | Schedule | Literal["auto"] = "auto"
    max_iter: int | None = None
    tol: float | None = None
    batch_size: int | None = None
    shuffle: bool = True
    random_state: RandomState = None
    unknown: Unknown = "error"
    missing: Missing = "error"

    def __init_subclass__(cls, **options: Any) -> None:
        """Keep scikit-learn's mixins from replacing `score`."""
        if cls.score.__module__ == "sklearn.base":
            cls.score = LinearModel.score  # type: ignore[method-assign]
        super().__init_subclass__(**options)

    @documented
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        coef_init: "ArrayLike | LinearModel | None" = None,
        intercept_init: ArrayLike | None = None,
        checkpoint: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit the model.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        DataError
            The rows cannot be fitted as they are, as when a value is missing.
        DivergenceError
            A given `learning_rate` is too large.
        """
        from dgd.fitting.checkpoint import CheckpointFile
        from dgd.fitting.fit import Training

        file = (
            None if checkpoint is None else CheckpointFile(Location.of(checkpoint, storage_options))
        )
        data = self.training_data(X, y, sample_weight, offset)
        return self.train(data, Training(self.start_from(coef_init), intercept_init, file))

    @documented
    def predict(
        self,
        X: Any,
        *,
        unknown: Unknown | None = None,
        missing: Missing | None = None,
        offset: Any = None,
    ) -> Any:
        """Predict each row.

        Parameters
        ----------
        X : Dataset, array-like, table, path, dict or list of dict
            New rows. Named columns are matched by name. A dict is one row, and a list of dicts
            several.

        Returns
        -------
        ndarray or dask array
            The mean, quantile or class of each row, with a column for each of several targets. It
            is a dask array for a `Dataset` or other lazy input.
        """
        return self._per_row(X, None, unknown, missing, offset)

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
        A classifier adds `probability`, or one such column for each of more than two classes.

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

        return write(self.fitted_model(), data, path, storage_options, keep, self._unknown(unknown))

    @documented
    def to_sql(self, table: str, *, dialect: str = "duckdb", keep: Sequence[str] = ()) -> str:
        """Return a query that gives `keep` and what `write_predictions` writes, for each row.

        It has NULL where `predict` would raise for an unseen level or a missing value.

        Parameters
        ----------
        table : str
            The name of a table or a view that has the model's columns.
        dialect : {"duckdb", "sqlite", "postgres", "spark", "bigquery", "snowflake"}
            The database that is to run the query.
        keep : list of str
            Columns to pass through, such as an id.

        Returns
        -------
        str
            One SELECT statement.
        """
        from dgd.fitting.sql import select

        return select(self.fitted_model(), table, dialect, keep, self.unknown)

    @documented
    def count_unseen(self, data: Dataset) -> int:
        """Count the rows with a level that the model was not fitted on.

        Parameters
        ----------
        data : Dataset
            The rows.

        Returns
        -------
        int
            The number of such rows.
        """
        return predict.count_unseen(self.fitted_model(), data)

    @documented
    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        unknown: Unknown | None = None,
        offset: Any = None,
    ) -> float:
        """Return scikit-learn's score for this model, which is the first entry of `evaluate`.

        Returns
        -------
        float
            R², or the accuracy for classes, or D² for Poisson, Gamma and Tweedie models.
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
        """Return the model's usual metrics as a dict, or with `by` as a frame.

        Least squares, Huber and quantile models have `r2`, `rmse` and `mae`, and the others `d2`.
        A quantile has its `pinball_loss`, and each distribution its mean `deviance`. Classes add
        `accuracy` and `log_loss`, and two also `roc_auc` and `average_precision`. Those are within
        1e-4 of exact, which now and then takes more than one pass. A row that contradicts the
        limit of a separated level makes the loss infinite.

        Returns
        -------
        dict of str to float, or pandas.DataFrame
            The metrics by name. With `by` they are the columns of a frame, which also has
            `n_samples`.
        """
        return self._judge(X, y, sample_weight, unknown, offset, by).scores()

    @documented
    def calibration(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        bins: int = 10,
        by: Any = None,
        unknown: Unknown | None = None,
        offset: Any = None,
    ) -> Any:
        """Compare the mean prediction with the mean outcome, in bins or by group.

        For two classes the prediction is the probability of the second.

        Parameters
        ----------
        bins : int
            Into how many parts of equal weight the predictions are cut, each from its `lowest` to
            its `highest`. Equal predictions stay together, which may leave fewer.

        Returns
        -------
        pandas.DataFrame
            `n_samples`, `weight`, `mean_prediction` and `mean_outcome`, for each bin or group.
        """
        return self._judge(data, y, sample_weight, unknown, offset, by).calibration(bins)

    @documented
    def summary(
        self,
        data: Any = None,
        *,
        cov_type: str | None = None,
        groups: Any = None,
        columns: Sequence[str] | None = None,
        weights: Literal["precision", "frequency"] = "precision",
        scale: Literal["X2"] | None = None,
    ) -> "Summary":
        """Return standard errors, tests and intervals, for a fit without a penalty.

        Parameters
        ----------
        data : Dataset, table, path or tuple
            The training rows. A tuple is (X, y) or (X, y, sample_weight). Only the "nonrobust"
            summary of a direct fit can do without them.
        cov_type : {"nonrobust", "HC0", "HC1", "HC3", "cluster"}
            The kind of errors. The default is the first, or with `groups` the last. Huber and
            quantile models, and those with class weights, have a sandwich by default.
        groups : str, array-like or list
            The clusters: a column's name, or an array with an entry for each row. A list of two or
            three of those clusters in as many ways.
        columns : list of str
            The columns or terms to report, where there are too many to invert XᵀX.
        weights : {"precision", "frequency"}
            What a row's weight means. "precision" is as in weighted least squares, and "frequency"
            that the row stands for that many rows.
        scale : {"X2"}
            "X2" estimates a Poisson model's dispersion by Pearson's statistic.

        Returns
        -------
        Summary
            It prints as a table, and has `to_frame`, `t_test`, `wald_test` and `intervals`.
        """
        from dgd.inference.covariance import summarise

        asked = cov_type, groups, columns, weights, scale
        return summarise(self.fitted_model(), self._title(), data, *asked)

    @documented
    def report(
        self,
        data: Any,
        path: PathLike,
        *,
        summary: "Summary | None" = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write one HTML page with the fit, its coefficients, and plots of how it does on `data`.

        Parameters
        ----------
        data : Dataset, table, path or tuple
            Any rows. A tuple is (X, y) or (X, y, sample_weight).
        path : str or path
            Where to write the page, which needs no network.
        summary : Summary
            Gives the intervals. By default they are the plain ones, if the fit has no penalty and
            either is direct or was made on `data`.
        """
        from dgd.report.page import page

        text = page(self._judge(data, None, None, "reference", None), self._title(), data, summary)
        Location.of(path, storage_options).write_bytes(text.encode())

    @documented
    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the fitted model to one `.npz` file, which `dgd.load` reads."""
        model_file.write(self.fitted_model(), self.get_params(), Location.of(path, storage_options))

    @property
    def term_names_(self) -> list[str]:
        return self.fitted_model().term_names

    @property
    def schema(self) -> Schema:
        """The columns that the model was fitted on. For dgd's own use."""
        return self.fitted_model().columns

    @abstractmethod
    def specification(self) -> Specification:
        """Check the parameters, and return what they ask for. For dgd's own use."""

    def training_data(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None
    ) -> Dataset:
        """Return the arguments of `fit` as a `Dataset`. For dgd's own use."""
        if self.formula is None:
            return as_dataset(*names_resolved(X, y, sample_weight, offset), offset=offset)
        from dgd.fitting.binding import table_for

        return table_for(self.formula, X, y, sample_weight, offset)

    def validate(self, data: Dataset) -> tuple[Specification, Dataset]:
        """Return what is to be fitted, and on which view. For dgd's own use.

        It raises what can be known without rows.
        """
        from dgd.fitting import absorbing

        specification = self.specification()
        predict.allowed_faults(self.unknown, self.missing)
        if self.formula is not None:
            from dgd.fitting.binding import bind

            specification, data = bind(self.formula, specification, data)
        specification.require_target(schema := data.schema)
        computed = specification.formula and specification.formula.response
        absorbing.require_fittable(specification, len(computed or ()) or schema.n_targets)
        if not (schema.flat_target or specification.several_targets or computed):
            from sklearn.exceptions import DataConversionWarning

            message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
            _warn(message, DataConversionWarning)
        return specification, data

    def start_from(self, coef_init: "ArrayLike | LinearModel | None") -> ArrayLike | Start | None:
        """Return `coef_init` as `Training` takes it. For dgd's own use."""
        if isinstance(coef_init, LinearModel):
            return Start.of(coef_init.fitted_model(), self.specification())
        return coef_init

    def train(self, data: Dataset, training: "Training") -> Self:
        """Fit with a caller's own watcher and checkpoints. For dgd's own use."""
        from dgd.fitting.fit import fit

        given = self.get_params() if training.checkpoint else {}
        parameters = {name: v for name, v in given.items() if name not in ("unknown", "missing")}
        return self.adopt(fit(*self.validate(data), training, parameters))

    def adopt(self, model: FittedModel) -> Self:
        """Keep this fit, and copy out `coef_` and the other attributes. For dgd's own use."""
        vars(self).pop("feature_names_in_", None)
        vars(self).update(model.attributes(), _fitted=model)
        for message in dict.fromkeys(model.warnings):
            from sklearn.exceptions import ConvergenceWarning

            _warn(message, ConvergenceWarning)
        return self

    def fitted_model(self) -> FittedModel:
        """Return the frozen fit, with any change to `coef_` or `intercept_`. For dgd's own use."""
        if "_fitted" not in vars(self):
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(self, "_fitted")
        return self._fitted.with_coefficients(self.coef_, self.intercept_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _specify(
        self, family: Family, alpha: Any, l1_ratio: Any, on_mean: bool, **others: Any
    ) -> Specification:
        """Return the specification with this elastic net, and with the shared parameters."""
        by_term = ByTerm.checked(given := vars(self))
        kind = Penalty(0.0, 0.0, on_mean, switch(given, "standardize"), by_term.box)
        penalty, fit_intercept = kind.with_strength(alpha, l1_ratio), switch(given, "fit_intercept")
        settings = Settings.checked(given, family, penalty)
        return Specification(
            type(self).__name__, family, penalty, fit_intercept, settings, by_term=by_term, **others
        )

    def _per_row(
        self, X: Any, output: Output | None, unknown: Any, missing: Any, offset: Any
    ) -> Any:
        model, missing = self.fitted_model(), self.missing if missing is None else missing
        predictor = predict.predictor_for(model, X, self._unknown(unknown), missing)
        return predict.per_row(model, X, output or predict.prediction(model), predictor, offset)

    def _judge(
        self, X: Any, y: Any, weight: Any, unknown: Unknown | None, offset: Any, by: Any = None
    ) -> Judge:
        unknown = predict.unknown_in_scores(unknown, self.unknown)
        return Judge.of(self.fitted_model(), X, y, weight, offset, unknown, by)

    def _unknown(self, given: Unknown | None) -> Unknown:
        return self.unknown if given is None else given

    def _title(self) -> str:
        shown = copy(self)
        shown.formula = None  # it has a line of its own
        return " ".join(repr(shown).split()) + f" on {self.n_samples_:,} rows"

    def _panel(self) -> Panel:
        return coefficient_panel(self.fitted_model(), self._title())


def _warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called dgd."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outside = (not frame.f_globals.get("__name__", "").startswith("dgd.") for frame in frames)
    warnings.warn(message, category, stacklevel=next(compress(count(1), outside), 1))
