"""Predictions and scores for models whose prediction is the margin itself."""

from functools import partial
from typing import Any, Literal

from sklearn.base import MultiOutputMixin, RegressorMixin

from dgd.core.errors import DataError
from dgd.core.losses.base import Loss
from dgd.core.losses.squared import Squared
from dgd.core.metrics import Errors
from dgd.core.objective import require_rows
from dgd.core.passes import Reduction
from dgd.data import access
from dgd.models.base import LinearModel


class SquaredLossModel(MultiOutputMixin, RegressorMixin, LinearModel):
    def predict(self, X: Any, *, missing: Literal["error", "nan"] = "error") -> Any:
        """One value per row, in order: a dask array for a `Dataset` or lazy input, else numpy.

        Named columns are matched by name. A row with a missing value raises, or gives NaN.
        """
        return self._margins(X, missing)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R², in one pass."""
        return self.evaluate(X, y, sample_weight)["r2"]

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, float]:
        """`r2`, `rmse` and `mae`, in one pass."""
        data = self._prepared(access.as_dataset(X, y, sample_weight))
        theta, n_targets = self._theta, self._require_target(data).n_targets
        if n_targets != len(theta):
            raise DataError(f"y has {n_targets} columns, but the model predicts {len(theta)}.")
        start, add = partial(Errors.zero, n_targets), partial(Errors.add, theta=theta)
        with access.passes_over(data) as passes:
            errors = passes.reduce(Reduction("score", start, add))
        require_rows(errors.means.count)
        return errors.scores()

    def _loss(self) -> Loss:
        return Squared()
