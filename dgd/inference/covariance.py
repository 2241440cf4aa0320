"""From a fitted model and its training rows to a `Summary`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import eigh

from dgd import config
from dgd.data import matching as access
from dgd.data.dataset import listed
from dgd.design import learning as design
from dgd.design.terms import Indices
from dgd.errors import DataError, DoesNotFit, UnseenLevel, format_bytes
from dgd.families.gaussian import Squared
from dgd.inference import hessian as covariance
from dgd.inference.groups import KeyByNumber, KeyFromKept
from dgd.inference.hessian import Hessian
from dgd.inference.sandwich import Evidence, Scores
from dgd.inference.summary import Summary
from dgd.rows.schema import positions
from dgd.rows.tile import Floats
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Objective
from dgd.solvers.settings import require

COV_TYPES = "nonrobust", "HC0", "HC1", "HC3", "cluster"
_COPIES = 5  # of XᵀX, held at once
_NOT_THE_SAME = (
    "summary needs the data that the model was fitted on, with the same views and weights"
)


@dataclass(frozen=True)
class _Fit:
    """Sums over the training rows."""

    loss: float
    variation: float  # of y, about its mean if there is an intercept
    log_weight: float
    evidence: Evidence | None = None


def summarise(
    model: Any, data: Any, cov_type: str, groups: Any, columns: Sequence[str] | None
) -> Summary:
    _require_answerable(model, data, cov_type, groups)
    p, fit_intercept = model._terms.count, bool(model.fit_intercept)
    asked = None if columns is None else _asked(model, listed(columns) or [])
    if asked is None or cov_type == "HC3":
        _require_invertible(p, cov_type)
    hessian = None
    if model._moments is not None:
        hessian = Hessian.of_moments(Equations(model._moments, p, fit_intercept))
    with _training_rows(model, data, groups) as objective:
        if hessian is None:
            assert objective is not None
            try:
                hessian = Hessian.of_rows(
                    objective.near(model._theta()), asked is not None and cov_type != "HC3"
                )
            except DoesNotFit as error:
                raise DataError(f"Name the columns that you need, with columns=. {error}") from None
        return _Inference(model, hessian, cov_type, asked).summary(objective)


def _require_answerable(model: Any, data: Any, cov_type: str, groups: Any) -> None:
    require(cov_type in COV_TYPES, "cov_type", f"one of {COV_TYPES}", cov_type)
    if model._penalty():
        raise ValueError(
            f"{model!r} is penalised or constrained, and tests on such a fit are not valid. "
            "Fit without the penalty (alpha=0) to get standard errors."
        )
    if model.schema.n_targets > 1:
        raise ValueError("A summary is of one target. Fit each target alone.")
    if (cov_type == "cluster") != (groups is not None):
        raise ValueError("cov_type='cluster' and groups= go together. Give both, or neither.")
    if data is None and (model._moments is None or cov_type != "nonrobust"):
        raise ValueError("This summary needs the training data: call summary(data).")


def _require_invertible(p: int, cov_type: str) -> None:
    if (needed := _COPIES * 8 * p**2) > config.memory():
        way_out = (
            "Use cov_type='HC1'"
            if cov_type == "HC3"
            else "Name the columns that you need, with columns="
        )
        raise DataError(
            f"This summary of {p:,} terms needs {format_bytes(needed)}. "
            f"{way_out}, or raise dgd.memory."
        )


def _asked(model: Any, columns: list[str]) -> Indices:
    """In the order of `coef_`. A categorical column stands for all its terms."""
    terms, features = model._terms, model.schema.feature_names
    owners, asked = terms.columns[terms.order], list[int]()
    for at in positions(
        columns, names := list(dict.fromkeys(features + model.term_names_)), "the model"
    ):
        asked += (
            np.flatnonzero(owners == at).tolist()
            if at < len(features)
            else [model.term_names_.index(names[at])]
        )
    return np.array(list(dict.fromkeys(asked)), np.intp)


@contextmanager
def _training_rows(model: Any, data: Any, groups: Any) -> Iterator[Objective | None]:
    if data is None:
        yield None
        return
    named = isinstance(groups, str)
    data = model._prepared(*(data if isinstance(data, tuple) else [data]), keep=[groups] * named)
    if groups is not None:
        data = data.through(KeyFromKept() if named else KeyByNumber.of(data, groups))
    with access.passes_over(data) as passes:
        passes.through(model._target_steps(passes.schema, training=True))
        passes.through(design.encoding(model._terms, passes.schema))
        try:
            yield Objective(passes, model._loss(), bool(model.fit_intercept))
        except UnseenLevel as error:
            raise DataError(f"{_NOT_THE_SAME}. {error.found}") from None


class _Inference:
    """The covariance is B·K·Bᵀ: K is that of the scores along some directions."""

    def __init__(self, model: Any, hessian: Hessian, cov_type: str, asked: Indices | None) -> None:
        self._model, self._hessian, self._cov_type = model, hessian, cov_type
        self._squared = isinstance(model._loss(), Squared)
        self._p = p = model._terms.count
        self._whole = asked is None
        self._shown = np.arange(p) if asked is None else asked
        self._terms = np.arange(p)[model._terms.order][self._shown]
        self._n, self._n_parameters = model.n_samples_, hessian.rank + hessian.fit_intercept
        self._df = self._n - self._n_parameters
        if asked is None:
            self._directions, self._plain = hessian.root(p), None
            intercept = np.append(-hessian.centre(p), 1.0) @ self._directions
            self._B = np.vstack([intercept, self._directions[self._terms]])
            self._unsolved: Any = np.zeros(p + 1, bool)
        else:
            directions, L = hessian.inverse_for(self._terms, p)
            self._unsolved, self._directions = (
                np.isnan(directions).any(axis=0),
                np.nan_to_num(directions),
            )
            self._plain, self._B = L @ self._directions, np.eye(len(L))

    def summary(self, objective: Objective | None) -> Summary:
        model, hessian = self._model, self._hessian
        fit, K, n_groups = self._from_moments() if objective is None else self._from_rows(objective)
        dispersion = (
            1.0 if not self._squared else 2 * fit.loss / self._df if self._df > 0 else math.nan
        )
        if K is None and self._plain is not None:
            K = dispersion * (self._plain + self._plain.T) / 2
        root = np.sqrt(dispersion) if K is None else _root(K)
        unknown = self._unsolved | self._aliased()
        names = np.array(["intercept", *np.array(model.term_names_, object)[self._shown]], object)
        theta = model._theta(encoded=False)[0]
        shown = slice(not hessian.fit_intercept, None)
        return Summary(
            model=model,
            names=names[shown].tolist(),
            coef=np.append(theta[-1], theta[self._shown])[shown],
            cov_root=np.where(unknown[:, None], np.nan, np.dot(self._B, root))[shown],
            cov_type=self._cov_type,
            n_samples=self._n,
            n_groups=n_groups,
            df_resid=self._df,
            use_t=self._squared and self._cov_type == "nonrobust",
            aliased=names[shown][unknown[shown]].tolist(),
            dispersion=dispersion if self._squared else None,
            centre=hessian.centre(self._p),
            margin_root=np.dot(self._directions, root) if self._whole else None,
            **(self._least_squares(fit, K, n_groups) if self._squared else self._likelihood(fit)),
        )

    def _from_moments(self) -> tuple[_Fit, None, None]:
        equations = self._hessian.equations
        assert equations is not None
        loss = self._model._residual_squares[0] / 2
        return _Fit(loss, equations.total_squares[0], equations.moments.log_weight), None, None

    def _from_rows(self, objective: Objective) -> tuple[_Fit, Floats | None, int | None]:
        model, hessian, kind, n = self._model, self._hessian, self._cov_type, self._n
        scores = Scores(
            model._loss(),
            model._theta(),
            model._measures,
            hessian.centre(self._p),
            self._directions,
        )
        meat, n_groups, df = None, None, self._df if self._df > 0 else math.nan
        if kind == "nonrobust":
            evidence = covariance.plain_evidence(objective, scores)
        elif kind == "cluster":
            evidence, meat, n_groups = covariance.cluster_meat(objective, scores)
            if n_groups == 1:
                raise DataError("All rows are in one group. Clustered errors need at least two.")
            meat *= n_groups / (n_groups - 1) * (n - 1) / df
        else:
            # statsmodels corrects for the size of the sample only in least squares.
            if kind == "HC3" and self._squared:
                scores = replace(
                    scores, root=self._directions if self._whole else hessian.root(self._p)
                )
            evidence, meat = covariance.row_meat(
                objective, scores, not (self._whole and hessian.mild)
            )
            meat = meat * n / df if kind == "HC1" and self._squared else meat
        self._require_same(evidence)
        target = evidence.target
        variation = (
            target.squares[0]
            + (not hessian.fit_intercept) * target.means.weight * target.means.values[0] ** 2
        )
        return (
            _Fit(evidence.averages.sums[0], variation, evidence.log_weight, evidence),
            meat,
            n_groups,
        )

    def _require_same(self, evidence: Evidence) -> None:
        """Other rows have another count, or another loss at the fitted coefficients."""
        model, found, means = self._model, evidence.averages, evidence.target.means
        if found.count != self._n:
            raise DataError(
                f"{_NOT_THE_SAME}: that had {self._n:,} rows, and this has {found.count:,}."
            )
        loss, fitted = found.means[0], model.history_["loss"][-1]
        # Margins are rounded in proportion to their terms, which a timestamp makes large.
        rounding = 1e-15 * (
            np.abs(model._theta()[0]) @ np.abs(np.append(self._hessian.means.values[: self._p], 1))
        )
        slack = 1e-8 * fitted + rounding * (rounding + 2 * math.sqrt(fitted))
        slack += 1e-11 * evidence.target.squares[0] / means.weight * self._squared
        same = abs(loss - fitted) <= slack
        if model._moments is not None:
            known = model._moments.means
            same &= math.isclose(known.weight, means.weight, rel_tol=1e-9)
            same &= math.isclose(
                known.values[-1],
                means.values[0],
                rel_tol=1e-9,
                abs_tol=1e-9 * math.sqrt(evidence.target.squares[0] / means.weight),
            )
        if not same:
            raise DataError(
                f"{_NOT_THE_SAME}: the loss was {fitted:.10g}, and on this it is {loss:.10g}."
            )

    def _aliased(self) -> Any:
        """For the intercept and the terms shown."""
        factor, centre = self._hessian.factor, self._hessian.centre(self._p)
        if factor is None:
            return False
        null = factor.null_vectors(self._p)
        intercept = (np.abs(null @ centre) > 1e-8 * (np.abs(null) @ np.abs(centre))).any()
        return np.append(intercept, factor.aliased(self._p)[self._terms])

    def _least_squares(self, fit: _Fit, K: Floats | None, n_groups: int | None) -> dict[str, Any]:
        n, df, rank, squares = self._n, self._df, self._hessian.rank, 2 * fit.loss
        with np.errstate(divide="ignore", invalid="ignore"):
            unexplained = np.float64(squares) / fit.variation
            f = (1 / unexplained - 1) * df / rank
            log_likelihood = (fit.log_weight - n * (np.log(2 * np.pi * squares / n) + 1)) / 2
            adjusted = 1 - unexplained * np.divide(n - self._hessian.fit_intercept, df)
        if self._cov_type != "nonrobust":
            f = self._wald(K) / rank if K is not None and self._whole and rank else math.nan
        return {
            "r2": float(1 - unexplained),
            "adjusted_r2": float(adjusted),
            "f_statistic": float(f),
            "f_df": (rank, df if n_groups is None else n_groups - 1),
            **self._criteria(float(log_likelihood)),
        }

    def _wald(self, K: Floats) -> float:
        """That all coefficients are zero. NaN if there are too few clusters to tell."""
        equations = self._hessian.equations
        assert equations is not None
        if not np.isfinite(K).all():
            return math.nan
        whitened = equations.times(self._model._theta()[:, :-1])[0] @ self._directions[:-1, :-1]
        sizes, turn = eigh(K[:-1, :-1], check_finite=False)
        sizes, turn = sizes[-self._hessian.rank :], turn[:, -self._hessian.rank :]
        return (
            float(((whitened @ turn) ** 2 / sizes).sum())
            if sizes[0] > 1e-12 * sizes[-1]
            else math.nan
        )

    def _likelihood(self, fit: _Fit) -> dict[str, Any]:
        assert fit.evidence is not None
        averages = fit.evidence.averages
        scores = self._model._scores(averages)
        return {"r2": scores["d2"], **self._criteria(float(averages.sums[1] - fit.loss))}

    def _criteria(self, log_likelihood: float) -> dict[str, float]:
        return {
            "log_likelihood": log_likelihood,
            "aic": 2 * (self._n_parameters - log_likelihood),
            "bic": math.log(self._n) * self._n_parameters - 2 * log_likelihood,
        }


def _root(K: Floats) -> Floats:
    """A with A·Aᵀ = K, whatever the scales of its rows."""
    if not np.isfinite(K).all():
        return K * np.nan
    size = np.sqrt(np.maximum(K.diagonal(), 0))
    unit = np.divide(1.0, size, out=np.zeros(len(K)), where=size > 0)
    sizes, turn = eigh(K * unit * unit[:, None], check_finite=False)
    return size[:, None] * turn * np.sqrt(np.maximum(sizes, 0))
