"""`partial_fit` and `merge`: the fit on all rows, from moments, without reading old rows again."""

import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from dgd import config
from dgd.data import matching as access
from dgd.data.dataset import Dataset
from dgd.design import learning as design
from dgd.design.terms import Terms
from dgd.errors import DataError, format_bytes, listing
from dgd.estimators.regressor import SquaredLossModel
from dgd.fitting import streaming
from dgd.fitting.fit import Training
from dgd.rows.schema import Schema, plain_name
from dgd.rows.tile import Floats
from dgd.solvers.direct import merging, normal
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import HISTORY
from dgd.solvers.objective import Objective
from dgd.solvers.solution import Solution
from dgd.stats.moments import Scatter

_COPIES = 6  # of XᵀX, held at once


@dataclass(frozen=True)
class _Part:
    """What is known of some rows."""

    schema: Schema
    terms: Terms
    moments: Scatter
    batch_ids: list[Any]
    n_passes: int


class UpdatableModel(SquaredLossModel):
    def train(self, data: Dataset, training: Training) -> Self:
        direct = (
            training.is_plain
            and streaming.applies(data)
            and self.validate(data).solver in ("auto", "normal")
        )
        if not (found := direct and streaming.in_one_pass(self, data)):
            return super().train(data, training)
        self._adopt(found[0], Terms(data.n_features), data.schema, data.lineage.fill_values, {})
        return self._record(*found, n_passes=1)

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, batch_id: str | int | None = None
    ) -> Self:
        """Become the exact fit on these rows and all that were seen before, in one pass.

        Columns and levels are matched by name. A `batch_id` that was seen before is refused.
        """
        started, fitted = time.perf_counter(), hasattr(self, "coef_")
        ids = (
            []
            if batch_id is None
            else [batch_id if isinstance(batch_id, str | int) else str(batch_id)]
        )
        parts = [self._part()] if fitted else []
        _require_new(ids, parts[0].batch_ids if parts else [])
        data = (
            self._prepared(X, y, sample_weight)
            if fitted
            else access.as_dataset(X, y, sample_weight)
        )
        self.validate(data)
        with access.passes_over(data) as passes:
            schema, fit_intercept = passes.schema, bool(self.fit_intercept)
            terms = design.find_terms(passes, fit_intercept, self._keeps_every_level(), not fitted)
            passes.through(design.encoding(terms, schema))
            objective = Objective(passes, self._loss(), fit_intercept, self._penalty())
            solution = None if fitted else normal.from_moments(objective, normal.gather(objective))
            moments = solution.moments if solution else normal.trusted_moments(objective)
        assert moments is not None
        parts.append(_Part(schema, terms, moments, ids, round(passes.n_passes)))
        fill_values = self.fill_values_ if fitted else data.lineage.fill_values
        return self._become(parts, fill_values, started, solution)

    def merge(self, other: Self) -> Self:
        """A new model: the exact fit on the rows of both, with columns and levels by name."""
        started = time.perf_counter()
        if type(other) is not type(self):
            raise ValueError(
                f"A {type(self).__name__} cannot be merged with a {type(other).__name__}."
            )
        if (self.fit_intercept, self._penalty()) != (other.fit_intercept, other._penalty()):
            raise ValueError(f"{self!r} and {other!r} minimise different things. Fit both alike.")
        parts = [self._part(), other._part()]
        _require_new(parts[0].batch_ids, parts[1].batch_ids)
        return clone(self)._become(parts, self.fill_values_, started)

    def _part(self) -> _Part:
        check_is_fitted(self)
        if self._moments is None:
            raise ValueError(
                f"This model was fitted by solver={self.solver_!r} without XᵀX, so it cannot be "
                "updated or merged. Fit it with partial_fit from the start."
            )
        schema = self.schema.changed(flat_target=self.coef_.ndim == 1)
        return _Part(schema, self._terms, self._moments, self.batch_ids_, self.n_passes_)

    def _become(
        self, parts: list[_Part], fill_values: Floats | None, started: float, solution: Any = None
    ) -> Self:
        first, last = parts[0], parts[-1]
        terms = first.terms
        if solution is None:
            columns = _matching_columns(first.schema, last.schema)
            levels = {c.position: set(c.levels) for c in first.terms.categories}
            for category in last.terms.categories:
                levels[columns.index(category.position)] |= set(category.levels)
            if levels:
                terms = Terms.of_levels(
                    terms.n_features, levels, bool(self.fit_intercept), self._keeps_every_level()
                )
            if (needed := _COPIES * 8 * terms.count**2) > config.memory():
                raise DataError(
                    f"Merging the moments of {terms.count:,} terms needs {format_bytes(needed)}. "
                    "Raise dgd.memory, or fit on all rows."
                )
            moments = merging.merged(
                merging.restated(first.moments, first.terms, terms, range(terms.n_features)),
                merging.restated(last.moments, last.terms, terms, columns),
            )
            solution = Equations(moments, terms.count, bool(self.fit_intercept)).solve(
                self._penalty()
            )
        self._adopt(solution, terms, first.schema, fill_values, {})
        self.batch_ids_ = [each for part in parts for each in part.batch_ids]
        return self._record(
            solution, time.perf_counter() - started, max(part.n_passes for part in parts)
        )

    def _record(self, solution: Solution, seconds: float, n_passes: int) -> Self:
        step = solution.loss, solution.gradient_norm, seconds
        self.history_ = {name: np.array([value]) for name, value in zip(HISTORY, step, strict=True)}
        self.n_iter_, self.n_passes_ = 1, n_passes
        return self


def _require_new(these: list[Any], those: list[Any]) -> None:
    if repeated := set(these) & set(those):
        raise DataError(
            f"The batch {listing(repeated)} is in the model already, and would count twice."
        )


def _matching_columns(first: Schema, second: Schema) -> list[int]:
    """Where each of the first's features is in the second."""
    columns = list(range(first.n_features))
    if first.names and second.names:
        columns = second.positions(first.names)
    targets = {tuple(map(plain_name, s.target_names)) for s in (first, second) if s.target_names}
    same = (
        (first.n_features, first.n_targets, first.first_index)
        == (second.n_features, second.n_targets, second.first_index)
        and {columns[j] for j in first.levels} == set(second.levels)
        and len(targets) <= 1
    )
    if not same:
        raise DataError(
            "The two fits differ in their features, in which of them are categorical, or in their "
            "targets. Fit both on the same columns."
        )
    return columns
