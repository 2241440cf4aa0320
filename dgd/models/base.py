"""What all estimators share: fitting through an objective, predicting, and saving."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dgd.core.errors import DataError
from dgd.core.losses.base import Loss
from dgd.core.objective import Objective
from dgd.core.passes import Passes
from dgd.core.prediction import margins
from dgd.core.randomness import RandomState, as_seed
from dgd.core.schema import Schema
from dgd.core.textbook import Schedule
from dgd.core.tile import Floats, Tile
from dgd.data import access
from dgd.data.dataset import Dataset
from dgd.data.steps import FillMissing
from dgd.models import model_file
from dgd.models.checkpoint import CheckpointFile
from dgd.models.training import Training
from dgd.solvers.choice import solve
from dgd.solvers.monitor import Monitor
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution

LearningRate = float | Schedule | Literal["auto"]


class LinearModel(BaseEstimator, ABC):
    fit_intercept: bool
    random_state: RandomState

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
        checkpoint: access.PathLike | None = None,
        storage_options: access.StorageOptions = None,
    ) -> Self:
        """Fit on a `Dataset`, or on anything that `Dataset` takes.

        A descent starts from `coef_init` and `intercept_init`, or from zero. With `checkpoint`,
        the path of a file (and its `storage_options`), a fit that was killed goes on from there.
        """
        data = access.as_dataset(X, y, sample_weight)
        start = self._start(self._require_target(data), coef_init, intercept_init)
        file = (
            None
            if checkpoint is None
            else CheckpointFile(access.Location.of(checkpoint, storage_options))
        )
        return self.train(data, Training(start, file))

    def train(self, data: Dataset, training: Training) -> Self:
        """`fit`, for callers that watch the progress or place the checkpoints themselves."""
        solution, monitor, n_passes = training.run(self, data, self._solve)
        self._adopt(solution, data.source.schema)
        self.fill_values_ = data.lineage.fill_values
        self.n_iter_, self.history_, self.n_passes_ = monitor.n_iter, monitor.history(), n_passes
        return self

    def validate(self, data: Dataset) -> None:
        """Raise the errors that a fit would raise before it reads any rows."""
        self._require_target(data)
        Settings.checked(vars(self), as_seed(self.random_state), None)

    @property
    def term_names_(self) -> list[str]:
        """The name of each entry of `coef_`."""
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", None)
        return Schema(self.n_features_in_).feature_names if names is None else list(names)

    def save(self, path: access.PathLike, *, storage_options: access.StorageOptions = None) -> None:
        """Write the fitted model to one `.npz` file, which `dgd.load` reads."""
        check_is_fitted(self)
        model_file.write(self, access.Location.of(path, storage_options))

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _solve(self, passes: Passes, settings: Settings, monitor: Monitor) -> Solution:
        return solve(Objective(passes, self._loss(), bool(self.fit_intercept)), settings, monitor)

    def _adopt(self, solution: Solution, schema: Schema) -> None:
        if not np.isfinite(solution.theta).all():
            raise DataError("The coefficients overflow float64. Rescale the data with map().")
        coef, intercept = solution.theta[:, :-1].copy(), solution.theta[:, -1].copy()
        self.coef_ = coef[0] if schema.flat_target else coef
        self.intercept_ = (
            intercept[0] if schema.flat_target or not self.fit_intercept else intercept
        )
        self.solver_, self.converged_ = solution.solver, solution.converged
        self.n_samples_ = solution.n_rows
        self.aliased_ = solution.aliased
        self._moments, self._residual_squares = solution.moments, solution.residual_squares
        access.remember_features(self, schema)

    @property
    def _theta(self) -> Floats:
        coef = np.atleast_2d(np.asarray(self.coef_, np.float64))
        return np.column_stack([coef, np.broadcast_to(self.intercept_, len(coef))])

    def _margins(self, X: Any, missing: str) -> Any:
        if missing not in ("error", "nan"):
            raise ValueError(f"missing must be 'error' or 'nan', not {missing!r}.")
        data = self._prepared(access.as_dataset(X))
        function = partial(_margins, theta=self._theta, allow_missing=missing == "nan")
        return access.per_row("predict", X, data, function, np.shape(self.coef_)[:-1])

    def _prepared(self, data: Dataset) -> Dataset:
        """New data, in the form that the training data had."""
        check_is_fitted(self)
        data = access.with_features(data, self)
        return data if self.fill_values_ is None else data.through(FillMissing(self.fill_values_))

    def _require_target(self, data: Dataset) -> Schema:
        schema = data.source.schema
        if not schema.n_targets:
            raise DataError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. "
                "Pass y, or name it with target= when opening the data."
            )
        return schema

    def _start(self, schema: Schema, coef: Any, intercept: Any) -> Floats | None:
        if coef is None and intercept is None:
            return None
        if intercept is not None and np.any(intercept) and not self.fit_intercept:
            raise ValueError("intercept_init needs fit_intercept=True.")
        theta = np.zeros((schema.n_targets, schema.n_features + 1))
        for name, given, part in (
            ("coef", coef, theta[:, :-1]),
            ("intercept", intercept, theta[:, -1]),
        ):
            if given is None:
                continue
            if np.size(given) != part.size or not np.isfinite(given).all():
                raise ValueError(f"{name}_init must hold {part.size} finite numbers.")
            part[...] = np.reshape(given, part.shape)
        return theta


def _margins(tile: Tile, theta: Floats, allow_missing: bool) -> Floats:
    values = margins(tile, theta)
    if not np.isfinite(values).all():
        if not allow_missing:
            tile.require_finite_features("Or predict NaN there, with missing='nan'.")
        values[~np.isfinite(values)] = np.nan
    return values
