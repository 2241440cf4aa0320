"""The rows that a model was fitted on: a way back to them, and their sums."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from dgd.data import matching
from dgd.data.holding import holding, taken_out
from dgd.errors import DataError, UnseenLevel
from dgd.fitting import absorbing
from dgd.fitting.arguments import names_resolved, unpacked
from dgd.fitting.id_columns import IdColumns
from dgd.fitting.model import FittedModel
from dgd.inference.groups import with_keys
from dgd.inference.hessian import Hessian
from dgd.inference.scores import Evidence
from dgd.rows import Floats
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON

_NOT_THE_SAME = (
    "summary needs the data that the model was fitted on, with the same views and weights"
)
_ROUNDING = 1e-15  # of a margin, as a share of its terms
_DESCENT_ERROR = 1e-9  # of the margins, as a share of their spread


@contextmanager
def training_rows(model: FittedModel, data: Any, ways: Mapping[str, Any]) -> Iterator[Objective]:
    """Yield the model's objective on `data`, whose rows have their keys in each of the `ways`."""
    X, y, weight = names_resolved(*unpacked(data), None, model.columns)
    ways = {way: taken_out(own, X, y) for way, own in ways.items()}
    names = [own for own in ways.values() if isinstance(own, str)]
    columns = IdColumns(names, as_codes=True)
    data = model.prepare(reduce(holding, names, X), y, weight, before=columns.view)
    data = with_keys(data, ways, columns.named)
    with matching.passes_over(data) as passes:
        absorbing.as_solved(model, passes)
        try:
            yield model.specification.objective(passes, model.design)
        except UnseenLevel as error:
            raise DataError(f"{_NOT_THE_SAME}. {error.found}") from None


@dataclass(frozen=True)
class Sums:
    """Sums over the training rows."""

    loss: float
    measures: list[float]  # the family's
    pearson: float  # Σ w·(y − mean)² / variance: for least squares, the residual sum of squares
    noise: float  # how much of that may be rounding error
    weight: float
    y_mean: float
    y_squares: float  # about the mean
    sample_weight: float  # without class weights
    log_weight: float  # likewise
    gradient: Floats | None = None  # of the loss, for centred columns and the intercept

    @property
    def n_copies(self) -> Any:
        """The sum of the weights, as an integer if it is one."""
        whole = round(self.sample_weight)
        return (
            whole if math.isclose(self.sample_weight, whole, rel_tol=1e-12) else self.sample_weight
        )

    @classmethod
    def of_moments(cls, model: FittedModel, hessian: Hessian) -> Self:
        """Read the sums from what a direct fit keeps."""
        equations, squares = hessian.equations, model.solution.residual_squares
        assert equations is not None and squares is not None
        moments, means = equations.moments, equations.moments.means
        # After a merge the residuals are known only as the difference yᵀy − cᵀXᵀy.
        cancelled = moments.squares[-1] + np.abs(model.theta[0, :-1]) @ np.abs(equations.cross[0])
        return cls(
            loss=squares[0] / 2,
            measures=[],
            pearson=squares[0],
            noise=100 * EPSILON * cancelled + _noise(model, hessian),
            weight=means.weight,
            y_mean=means.values[-1],
            y_squares=moments.squares[-1],
            sample_weight=means.weight,
            log_weight=moments.log_weight,
        )

    @classmethod
    def of_evidence(cls, model: FittedModel, hessian: Hessian, evidence: Evidence) -> Self:
        """Read the sums from a pass, and raise if that was over other rows than the fit."""
        _require_same(model, hessian, evidence)
        (loss, *measures), y = evidence.averages.sums.tolist(), evidence.target
        return cls(
            loss=loss,
            measures=measures,
            pearson=evidence.pearson,
            noise=_noise(model, hessian),
            weight=y.means.weight,
            y_mean=y.means.values[0],
            y_squares=y.squares[0],
            sample_weight=evidence.sample_weight,
            log_weight=evidence.log_weight,
            gradient=evidence.gradients[0],
        )


def _noise(model: FittedModel, hessian: Hessian) -> float:
    """Return the Pearson statistic that an exact fit can have, from the error of its margins."""
    spread = np.linalg.norm(model.theta[0, :-1] * hessian.spread) + (not model.family.identity_link)
    share = _ROUNDING if model.solution.moments else _DESCENT_ERROR
    return float(hessian.means.weight * (_rounding(model, hessian) + share * spread) ** 2)


def _rounding(model: FittedModel, hessian: Hessian) -> float:
    """Return a margin's rounding error. It follows its terms, which a timestamp makes large."""
    typical_row = np.append(hessian.means.values[: model.terms.count], 1)
    return _ROUNDING * float(np.abs(model.theta[0]) @ np.abs(typical_row))


def _require_same(model: FittedModel, hessian: Hessian, evidence: Evidence) -> None:
    """Raise if these rows have another count than the fit's, or another loss at its θ."""
    found, means, n = evidence.averages, evidence.target.means, model.solution.n_rows
    if found.count != n:
        raise DataError(f"{_NOT_THE_SAME}: that had {n:,} rows, and this has {found.count:,}.")
    loss, fitted = found.sums[0] / found.weight, model.history["loss"][-1]
    variance, rounding = evidence.target.squares[0] / means.weight, _rounding(model, hessian)
    slack = 1e-8 * fitted + rounding * (rounding + 2 * math.sqrt(max(fitted, 0)))
    same = abs(loss - fitted) <= slack + (1e-11 * variance if model.family.constant_hessian else 0)
    if moments := model.solution.moments:
        known, close = moments.means, partial(math.isclose, rel_tol=1e-9)
        same &= close(known.weight, means.weight)
        same &= close(known.values[-1], means.values[0], abs_tol=1e-9 * math.sqrt(variance))
    if not same:
        raise DataError(
            f"{_NOT_THE_SAME}: the loss was {fitted:.10g}, and on this it is {loss:.10g}."
        )
