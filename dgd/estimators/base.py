"""What all estimators share: fitting through an objective, predicting, and saving."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted

from dgd.data import matching as access
from dgd.data.dataset import Dataset
from dgd.data.steps import FillMissing
from dgd.design import learning as design
from dgd.design.terms import Terms
from dgd.errors import DataError, listing
from dgd.families.base import Loss
from dgd.fitting import describe as display
from dgd.fitting import model_file
from dgd.fitting import predict as predicting
from dgd.fitting.checkpoint import CheckpointFile
from dgd.fitting.fit import Training
from dgd.rows.randomness import RandomState, as_seed
from dgd.rows.reduction import Reduction
from dgd.rows.schema import Schema
from dgd.rows.tile import Floats
from dgd.rows.views import Step
from dgd.solvers.descent.separation import NoOptimum
from dgd.solvers.descent.textbook_kernels import Schedule
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution
from dgd.solvers.solve import solve
from dgd.storage.location import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    from dgd.inference.summary import Summary

LearningRate = float | Schedule | Literal["auto"]
Unknown = Literal["error", "reference", "nan"]
Missing = Literal["error", "nan"]


@dataclass
class Target:
    """How y is made ready for the loss, and what the model learns of it on the way."""

    steps: Sequence[Step] = ()
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False, repr=False)
class LinearModel(BaseEstimator, ABC):
    """The parameters and attributes that all of dgd's models have.

    Args:
        fit_intercept: Whether to fit an intercept.
        solver: "normal" (XᵀX in one pass) for the squared loss, "newton" or "lbfgs" for others,
            and "gd", "minibatch" or "sgd" for all. "auto" takes the fastest that fits in
            `dgd.memory`, and is the only one that takes an L1 penalty.
        learning_rate: "auto" needs no tuning and no scaling. A number, or a function of the
            update count, gives the textbook update θ ← θ − rate·gradient.
        max_iter: Iterations (default 1,000), or epochs (default 100).
        tol: How close to the optimum to get, in any units. 0 runs exactly `max_iter` iterations.
        batch_size: Rows per update of "minibatch". By default, one chunk.
        shuffle: Whether "sgd" and "minibatch" take rows in a new order each epoch.
        random_state: The seed of that order.

    Attributes:
        coef_, intercept_: Shaped as in scikit-learn. `term_names_` lines up with `coef_`.
        solver_: The solver that ran.
        n_samples_: The number of rows of positive weight.
        n_iter_, n_passes_, converged_: Iterations, reads of the rows, and whether `tol` was met.
        history_: "loss", "gradient_norm" and "seconds" after each iteration.
    """

    fit_intercept: bool = True
    solver: str = "auto"
    learning_rate: LearningRate = "auto"
    max_iter: int | None = None
    tol: float | None = None
    batch_size: int | None = None
    shuffle: bool = True
    random_state: RandomState = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
        checkpoint: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit on a `Dataset`, or on anything that `Dataset` takes.

        A descent starts from `coef_init` and `intercept_init`, or from zero. With `checkpoint`,
        the path of a file (and its `storage_options`), a fit that was killed goes on from there.
        """
        location = None if checkpoint is None else Location.of(checkpoint, storage_options)
        training = Training(
            coef_init, intercept_init, CheckpointFile(location) if location else None
        )
        return self.train(access.as_dataset(X, y, sample_weight), training)

    def train(self, data: Dataset, training: Training) -> Self:
        """`fit`, for callers that watch the progress or place the checkpoints themselves."""
        settings = self.validate(data)
        with training.session(self, data, settings) as (passes, settings, monitor):
            schema, target = passes.schema, self._find_target(passes)
            terms = design.find_terms(passes, bool(self.fit_intercept), self._keeps_every_level())
            passes.through(target.steps)
            passes.through(design.encoding(terms, passes.schema))
            settings = replace(settings, start=training.start(terms, schema, self.fit_intercept))
            objective = Objective(passes, self._loss(), bool(self.fit_intercept), self._penalty())
            try:
                solution = self._solve(objective, settings, monitor, data)
            except NoOptimum as error:
                moving = np.array(terms.names(schema.feature_names), object)[
                    error.terms[terms.order]
                ]
                raise DataError(self._explain_no_optimum(listing(moving))) from None
        self._adopt(solution, terms, schema, data.lineage.fill_values, target.attributes)
        self.n_iter_, self.history_ = monitor.n_iter, monitor.history()
        self.n_passes_ = round(passes.n_passes)
        return self

    def validate(self, data: Dataset) -> Settings:
        """Raise the errors that a fit would raise before it reads any rows."""
        settings = Settings.checked(vars(self), as_seed(self.random_state))
        settings.require_able(self._loss(), self._penalty())
        self._require_target(data.schema)
        return settings

    def predict(self, X: Any, *, unknown: Unknown = "error", missing: Missing = "error") -> Any:
        """One value per row, in order: a dask array for a `Dataset` or lazy input, else numpy.

        Named columns match by name. A level that the model has not seen raises, adds nothing
        ("reference") or gives NaN. A missing value raises or gives NaN.
        """
        return predicting.per_row(self, X, self._prediction(), unknown, missing)

    def write_predictions(
        self,
        data: Any,
        path: PathLike,
        *,
        keep: Sequence[str] | None = None,
        unknown: Unknown = "error",
        storage_options: StorageOptions = None,
    ) -> predicting.Counts:
        """Stream a row for each row to a .csv, .parquet or .zarr, and return how many they were.

        It has the columns `keep` (by default the data's kept ones) and `prediction`, which is
        empty where a feature is missing.
        """
        return predicting.write(self, data, Location.of(path, storage_options), keep, unknown)

    def count_unseen(self, data: Dataset) -> int:
        """The number of rows with a level that the model was not fitted on."""
        return predicting.count_unseen(self, data)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, unknown: Unknown = "error"
    ) -> float:
        """As in scikit-learn: the first entry of `evaluate`."""
        return next(iter(self.evaluate(X, y, sample_weight, unknown=unknown).values()))

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, unknown: Unknown = "error"
    ) -> dict[str, float]:
        """The model's usual metrics, in one pass.

        Least squares has `r2`, `rmse` and `mae`; logistic regression `accuracy`, `log_loss` and
        `d2`; Poisson regression `d2` and `deviance`.
        """
        data = self._prepared(X, y, sample_weight)
        return self._scores(predicting.score(self, data, unknown, self._scoring))

    def summary(
        self,
        data: Any = None,
        *,
        cov_type: str = "nonrobust",
        groups: Any = None,
        columns: Sequence[str] | None = None,
    ) -> "Summary":
        """Standard errors, tests and intervals, for a fit without a penalty.

        Args:
            data: The training data, as a `Dataset` or a tuple (X, y[, sample_weight]). Only the
                "nonrobust" summary of a direct fit can do without it.
            cov_type: "nonrobust", "HC0", "HC1", "HC3" or "cluster", as in statsmodels.
            groups: For "cluster": a column's name, or an array with an entry for each row.
            columns: The columns or terms to report, where there are too many to invert XᵀX.
        """
        from dgd.inference.covariance import summarise

        check_is_fitted(self)
        return summarise(self, data, cov_type, groups, columns)

    def report(
        self,
        data: Any,
        path: PathLike,
        *,
        summary: "Summary | None" = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write one HTML page with the fit's facts, and plots of how it does on `data`."""
        from dgd.report.page import page

        text = page(self, access.as_dataset(*data) if isinstance(data, tuple) else data, summary)
        Location.of(path, storage_options).write_bytes(text.encode())

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the fitted model to one `.npz` file, which `dgd.load` reads."""
        check_is_fitted(self)
        model_file.write(self, Location.of(path, storage_options))

    @property
    def term_names_(self) -> list[str]:
        """The name of each entry of `coef_`."""
        features = self.schema.feature_names
        return self._terms.names(features)

    @property
    def schema(self) -> Schema:
        """The columns that the model was fitted on."""
        check_is_fitted(self)
        return access.fitted_columns(
            self,
            levels={
                c.position: tuple(c.levels)
                for c in sorted(self._terms.categories, key=lambda c: c.position)
            },
            n_targets=len(np.atleast_2d(self.coef_)),
            target_names=self.target_names_ and tuple(self.target_names_),
            first_index=self._first_index,
        )

    def __str__(self) -> str:
        return display.panel(self).text() if hasattr(self, "coef_") else repr(self)

    def _repr_html_inner(self) -> str:  # what scikit-learn shows in a notebook
        return display.panel(self).html() if hasattr(self, "coef_") else super()._repr_html_inner()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_inner()}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _loss(self) -> Loss: ...

    @abstractmethod
    def _scoring(self, theta: Floats) -> Reduction[Any]:
        """The pass behind `evaluate`. Its total has a `count` of rows."""

    @abstractmethod
    def _scores(self, total: Any) -> dict[str, float]:
        """From that pass. The first is `score`."""

    @staticmethod
    def _mean(margins: Floats) -> Floats:
        """The expected y."""
        return margins

    @staticmethod
    def _measures(slope: Floats, y: Floats) -> list[Floats]:
        """What a score needs of each row, besides its loss."""
        return []

    def _penalty(self) -> Penalty:
        return Penalty()

    def _keeps_every_level(self) -> bool:
        """A penalty would make the fit depend on which level is the reference."""
        penalty = self._penalty()
        return bool(penalty.l1 or penalty.l2)

    def _find_target(self, passes: Any) -> Target:
        return Target(self._target_steps(passes.schema))

    def _target_steps(self, schema: Schema, training: bool = False) -> Sequence[Step]:
        """For a fitted model. With `training`, rows get the weights that they had in the fit."""
        return ()

    def _solve(
        self, objective: Objective, settings: Settings, monitor: Monitor, data: Dataset
    ) -> Solution:
        return solve(objective, settings, monitor)

    def _explain_no_optimum(self, terms: str) -> str:
        return f"The loss falls for ever as the coefficients of {terms} grow. Add a penalty."

    def _prediction(self) -> predicting.Output:
        return predicting.Output(
            predicting.unchanged, np.shape(self.coef_)[:-1] if hasattr(self, "coef_") else ()
        )

    def _outputs(self) -> dict[str, predicting.Output]:
        """The columns of a file of predictions."""
        return {"prediction": self._prediction()}

    def _is_flat(self, schema: Schema) -> bool:
        """Whether `coef_` is 1-D."""
        return schema.n_targets == 1

    def _adopt(
        self,
        solution: Solution,
        terms: Terms,
        schema: Schema,
        fill_values: Floats | None,
        more: dict[str, Any],
    ) -> None:
        if not np.isfinite(solution.theta).all():
            raise DataError("The coefficients overflow float64. Rescale the data with map().")
        coef, intercept = (
            solution.theta[:, :-1][:, terms.order].copy(),
            solution.theta[:, -1].copy(),
        )
        flat = self._is_flat(schema)
        self.coef_ = coef[0] if flat else coef
        self.intercept_ = intercept[0] if flat or not self.fit_intercept else intercept
        self.solver_, self.converged_ = solution.solver, solution.converged
        self.n_samples_, self.fill_values_ = solution.n_rows, fill_values
        self.aliased_ = None if solution.aliased is None else solution.aliased[terms.order]
        self.target_names_ = schema.target_names and list(schema.target_names)
        self.batch_ids_: list[Any] = []
        self._terms, self._first_index = terms, schema.first_index
        self._moments, self._residual_squares = solution.moments, solution.residual_squares
        access.remember_features(self, schema)
        for name, value in (more | solution.chosen).items():
            setattr(self, name, value)

    def _theta(self, encoded: bool = True) -> Floats:
        """In the order of the solver's terms, or else of `coef_`."""
        coef = np.atleast_2d(np.asarray(self.coef_, np.float64))
        coef = self._terms.for_solver(coef) if encoded else coef
        theta = np.empty((len(coef), coef.shape[1] + 1))
        theta[:, :-1], theta[:, -1] = coef, self.intercept_
        return theta

    def _prepared(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        target: bool = True,
        keep: Sequence[str] = (),
    ) -> Dataset:
        """New data, with the columns that the training data had."""
        wanted = self.schema if target else self.schema.changed(n_targets=0, target_names=None)
        data = access.as_dataset(X, y, sample_weight, like=wanted)
        data = access.with_features(data, wanted, type(self).__name__, keep)
        if target:
            self._require_target(data.schema)
            if data.schema.n_targets != wanted.n_targets:
                raise DataError(
                    f"y has {data.schema.n_targets} columns, but the model predicts "
                    f"{wanted.n_targets}."
                )
        return data if self.fill_values_ is None else data.through(FillMissing(self.fill_values_))

    def _require_target(self, schema: Schema) -> None:
        name = type(self).__name__
        if not schema.n_targets:
            raise DataError(
                f"{name} requires y to be passed, but the target y is None. "
                "Pass y, or name it with target= (--target) when opening the data."
            )
        if (
            schema.target_levels is not None
            and self.__sklearn_tags__().estimator_type != "classifier"
        ):
            raise DataError(
                f"{name} needs numbers, but the target {listing(schema.target_names or 'y')} holds "
                "text. For two classes use LogisticRegression."
            )
        if schema.flat_target or self.__sklearn_tags__().target_tags.multi_output:
            return
        if schema.n_targets > 1:
            raise DataError(f"{name} takes one target, not {schema.n_targets}. Fit each alone.")
        message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=5)
