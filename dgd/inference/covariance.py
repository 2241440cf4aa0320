"""From a fitted model and its training rows to a `Summary`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import eigh

from dgd import config
from dgd.data import matching
from dgd.data.dataset import listed
from dgd.errors import DataError, UnseenLevel, format_bytes, require
from dgd.fitting.model import FittedModel
from dgd.inference import sandwich
from dgd.inference.groups import KeyByNumber, KeyFromKept
from dgd.inference.hessian import Hessian
from dgd.inference.sandwich import Evidence, ScoreFunction
from dgd.inference.summary import Summary
from dgd.rows import Floats, Indices
from dgd.rows.schema import positions
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Objective
from dgd.solvers.plan import inverting_bytes
from dgd.stats.moments import reciprocal

_COV_TYPES = "nonrobust", "HC0", "HC1", "HC3", "cluster"
_NOT_THE_SAME = (
    "summary needs the data that the model was fitted on, with the same views and weights"
)


def summarise(
    model: FittedModel,
    title: str,
    data: Any,
    cov_type: str,
    groups: Any,
    columns: Sequence[str] | None,
) -> Summary:
    """Return the summary, with the arguments of `LinearModel.summary`."""
    _require_answerable(model, data, cov_type, groups)
    asked = None if columns is None else _asked(model, listed(columns) or [])
    may_iterate = asked is not None and cov_type != "HC3"
    if not may_iterate and (needed := inverting_bytes(model.terms.count)) > config.memory():
        way_out = "Name the columns that you need, with columns="
        way_out = "Use cov_type='HC1'" if cov_type == "HC3" else way_out
        raise DataError(
            f"This summary of {model.terms.count:,} terms needs {format_bytes(needed)}. "
            f"{way_out}, or raise dgd.memory."
        )
    with nullcontext() if data is None else _training_rows(model, data, groups) as objective:
        if moments := model.solution.moments:
            equations = Equations(moments, model.terms.count, model.specification.fit_intercept)
            hessian = Hessian.of_equations(equations)
        else:
            assert objective is not None
            hessian = Hessian.of_rows(objective.near(model.theta), may_iterate)
        return _Inference(model, hessian, cov_type, asked).summary(title, objective)


def _require_answerable(model: FittedModel, data: Any, cov_type: str, groups: Any) -> None:
    require(cov_type in _COV_TYPES, "cov_type", f"one of {_COV_TYPES}", cov_type)
    if model.specification.penalty:
        raise ValueError(
            f"This {model.specification.name} is penalised or constrained, and tests on such a fit "
            "are not valid. Fit without the penalty (alpha=0) to get standard errors."
        )
    if model.columns.n_targets > 1:
        raise ValueError("A summary is of one target. Fit each target alone.")
    if (cov_type == "cluster") != (groups is not None):
        raise ValueError("cov_type='cluster' and groups= go together. Give both, or neither.")
    if data is None and (model.solution.moments is None or cov_type != "nonrobust"):
        raise ValueError("This summary needs the training data: call summary(data).")


def _asked(model: FittedModel, columns: list[str]) -> Indices:
    """Return these terms' places in `coef_`. A categorical column stands for all its terms."""
    features, terms = model.columns.feature_names, model.term_names
    owners, names = model.terms.columns[model.terms.order], list(dict.fromkeys(features + terms))
    asked: list[int] = []
    for at in positions(columns, names, "the model"):
        whole = at < len(features)
        asked += np.flatnonzero(owners == at).tolist() if whole else [terms.index(names[at])]
    return np.array(list(dict.fromkeys(asked)), np.intp)


@contextmanager
def _training_rows(model: FittedModel, data: Any, groups: Any) -> Iterator[Objective]:
    keep = [groups] if isinstance(groups, str) else []
    data = model.prepare(*(data if isinstance(data, tuple) else [data]), keep=keep)
    if groups is not None:
        data = data.through(KeyFromKept() if keep else KeyByNumber.of(data, groups))
    with matching.passes_over(data) as passes:
        model.design.apply(passes)
        try:
            yield model.specification.objective(passes)
        except UnseenLevel as error:
            raise DataError(f"{_NOT_THE_SAME}. {error.found}") from None


@dataclass(frozen=True)
class _Sums:
    """Sums over the training rows."""

    loss: float
    measures: list[float]  # the family's
    weight: float
    log_weight: float
    variation: float  # of y, about its mean if there is an intercept
    meat: Floats | None = None
    n_groups: int | None = None


class _Inference:
    """The covariance is B·K·Bᵀ, where K is that of the scores along some directions."""

    def __init__(
        self, model: FittedModel, hessian: Hessian, cov_type: str, asked: Indices | None
    ) -> None:
        self._model, self._hessian, self._cov_type = model, hessian, cov_type
        self._whole, p = asked is None, model.terms.count
        self._shown = np.arange(p) if asked is None else asked
        self._terms = np.arange(p)[model.terms.order][self._shown]
        self._n = model.solution.n_rows
        self._n_parameters = hessian.rank + int(hessian.fit_intercept)
        self._df = self._n - self._n_parameters
        self._divisor = self._df if self._df > 0 else math.nan
        self._unknown = hessian.aliased(self._terms)
        if asked is None:
            self._directions, self._plain = hessian.root(), None
            intercept = np.append(-hessian.centre, 1.0) @ self._directions
            self._B = np.vstack([intercept, self._directions[self._terms]])
        else:
            directions, L = hessian.inverse_for(self._terms)
            self._unknown |= np.isnan(directions).any(axis=0)
            self._directions = np.nan_to_num(directions)
            self._plain, self._B = L @ self._directions, np.eye(len(L))

    def summary(self, title: str, objective: Objective | None) -> Summary:
        model, hessian, family = self._model, self._hessian, self._model.family
        sums = self._from_moments() if objective is None else self._from_rows(objective)
        K = sums.meat
        dispersion = 2 * sums.loss / self._divisor if family.estimates_dispersion else 1.0
        if K is None and self._plain is not None:
            K = dispersion * (self._plain + self._plain.T) / 2
        root = np.sqrt(dispersion) if K is None else _root(K)
        names = np.array(["intercept", *np.array(model.term_names, object)[self._shown]], object)
        shown = slice(0 if hessian.fit_intercept else 1, None)
        log_likelihood = family.log_likelihood(sums.loss, sums.measures, self._n, sums.log_weight)
        return Summary(
            model=model,
            title=title,
            names=names[shown].tolist(),
            coef=np.append(model.theta[0, -1], model.coef[0, self._shown])[shown],
            cov_root=np.where(self._unknown[:, None], np.nan, np.dot(self._B, root))[shown],
            cov_type=self._cov_type,
            n_samples=self._n,
            n_groups=sums.n_groups,
            df_resid=self._df,
            use_t=family.estimates_dispersion and self._cov_type == "nonrobust",
            aliased=names[shown][self._unknown[shown]].tolist(),
            dispersion=dispersion if family.estimates_dispersion else None,
            centre=hessian.centre,
            margin_root=np.dot(self._directions, root) if self._whole else None,
            log_likelihood=log_likelihood,
            aic=2 * (self._n_parameters - log_likelihood),
            bic=math.log(self._n) * self._n_parameters - 2 * log_likelihood,
            **self._explained(sums),
        )

    def _from_moments(self) -> _Sums:
        equations, squares = self._hessian.equations, self._model.solution.residual_squares
        assert equations is not None and squares is not None
        weights = equations.moments.means.weight, equations.moments.log_weight
        return _Sums(squares[0] / 2, [], *weights, equations.total_squares[0])

    def _from_rows(self, objective: Objective) -> _Sums:
        hessian, kind, n = self._hessian, self._cov_type, self._n
        scores = ScoreFunction(self._model.theta, hessian.centre, self._directions)
        # statsmodels corrects HC0 for the size of the sample only in least squares.
        corrected, meat, n_groups = self._model.family.constant_hessian, None, None
        if kind == "nonrobust":
            evidence = sandwich.gather(objective, scores)
        elif kind == "cluster":
            evidence, meat, n_groups = sandwich.cluster_meat(objective, scores)
            if n_groups == 1:
                raise DataError("All rows are in one group. Clustered errors need at least two.")
            meat *= n_groups / (n_groups - 1) * (n - 1) / self._divisor
        else:
            if kind == "HC3" and corrected:
                scores = replace(scores, root=self._directions if self._whole else hessian.root())
            evidence, meat = sandwich.row_meat(objective, scores, self._whole and hessian.mild)
            meat = meat * n / self._divisor if kind == "HC1" and corrected else meat
        self._require_same(evidence)
        (loss, *measures), y = evidence.averages.sums.tolist(), evidence.target
        variation = y.squares[0]
        if not hessian.fit_intercept:
            variation += y.means.weight * y.means.values[0] ** 2
        return _Sums(loss, measures, y.means.weight, evidence.log_weight, variation, meat, n_groups)

    def _require_same(self, evidence: Evidence) -> None:
        """Raise if these rows have another count than the fit's, or another loss at its θ."""
        model, found, means = self._model, evidence.averages, evidence.target.means
        if found.count != self._n:
            raise DataError(
                f"{_NOT_THE_SAME}: that had {self._n:,} rows, and this has {found.count:,}."
            )
        loss, fitted = found.sums[0] / found.weight, model.history["loss"][-1]
        variance = evidence.target.squares[0] / means.weight
        # Margins are rounded in proportion to their terms, which a timestamp makes large.
        typical_row = np.append(self._hessian.means.values[: model.terms.count], 1)
        rounding = 1e-15 * (np.abs(model.theta[0]) @ np.abs(typical_row))
        slack = 1e-8 * fitted + rounding * (rounding + 2 * math.sqrt(fitted))
        same = abs(loss - fitted) <= slack + (
            1e-11 * variance if model.family.constant_hessian else 0
        )
        if moments := model.solution.moments:
            known, close = moments.means, partial(math.isclose, rel_tol=1e-9)
            same &= close(known.weight, means.weight)
            same &= close(known.values[-1], means.values[0], abs_tol=1e-9 * math.sqrt(variance))
        if not same:
            raise DataError(
                f"{_NOT_THE_SAME}: the loss was {fitted:.10g}, and on this it is {loss:.10g}."
            )

    def _explained(self, sums: _Sums) -> dict[str, Any]:
        """Return R² with the F test for least squares, and else the share of the deviance."""
        family, df, rank = self._model.family, self._df, self._hessian.rank
        if not family.constant_hessian:
            means = [each / sums.weight for each in sums.measures]
            return {"r2": family.scores(sums.loss / sums.weight, means)["d2"]}
        with np.errstate(divide="ignore", invalid="ignore"):
            unexplained = np.float64(2 * sums.loss) / sums.variation
            f = float((1 / unexplained - 1) * df / rank)
            adjusted = 1 - unexplained * np.divide(df + rank, df)
        if sums.meat is not None:
            f = self._wald(sums.meat) / rank if self._whole and rank else math.nan
        return {
            "r2": float(1 - unexplained),
            "adjusted_r2": float(adjusted),
            "f_statistic": f,
            "f_df": (rank, df if sums.n_groups is None else sums.n_groups - 1),
        }

    def _wald(self, K: Floats) -> float:
        """Test that all coefficients are zero. NaN if there are too few clusters to tell."""
        equations, rank = self._hessian.equations, self._hessian.rank
        if equations is None or not np.isfinite(K).all():
            return math.nan
        whitened = equations.times(self._model.theta[:, :-1])[0] @ self._directions[:-1, :-1]
        sizes, vectors = eigh(K[:-1, :-1], check_finite=False)
        if not sizes[-rank] > 1e-12 * sizes[-1]:
            return math.nan
        return float(((whitened @ vectors[:, -rank:]) ** 2 / sizes[-rank:]).sum())


def _root(K: Floats) -> Floats:
    """Return A with A·Aᵀ = K, whatever the scales of its rows."""
    if not np.isfinite(K).all():
        return K * np.nan
    size = np.sqrt(np.maximum(K.diagonal(), 0))
    unit = reciprocal(size)
    sizes, vectors = eigh(K * unit * unit[:, None], check_finite=False)
    return size[:, None] * vectors * np.sqrt(np.maximum(sizes, 0))
