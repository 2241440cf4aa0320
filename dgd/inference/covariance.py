"""From a fitted model and its training rows to a `Summary`."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from scipy.linalg import eigh

from dgd.engine.leases import one_call
from dgd.errors import DataError
from dgd.fitting.model import FittedModel
from dgd.inference.bandwidth import with_curvature
from dgd.inference.freedom import Freedom
from dgd.inference.groups import ways_of
from dgd.inference.hessian import Basis, Factored, Hessian, hessian_of, row_squares, square_root
from dgd.inference.request import Request
from dgd.inference.sandwich import Sandwich
from dgd.inference.scores import ScoreFunction, gather
from dgd.inference.summary import Summary
from dgd.inference.training import Sums, training_rows
from dgd.rows import Floats
from dgd.solvers.objective import Objective
from dgd.stats.moments import reciprocal

_FURTHEST = 0.25  # standard errors from the optimum, at which a 95% interval still covers 94%


@one_call()
def summarise(
    model: FittedModel,
    title: str,
    data: Any,
    cov_type: str | None,
    groups: Any,
    columns: Sequence[str] | None,
    weights: str = "precision",
    scale: str | None = None,
) -> Summary:
    """Return the summary, with the arguments of `LinearModel.summary`."""
    ways = ways_of(groups, model.solution.n_rows)
    request = Request.of(model, cov_type, ways, columns, weights, scale)
    if data is None and request.needs_rows:
        raise ValueError("This summary needs the training data: call summary(data).")
    with nullcontext() if data is None else training_rows(model, data, ways) as rows:
        objective = rows and with_curvature(rows, model, request)
        hessian = hessian_of(model, objective, request.may_iterate)
        return _Inference(model, request, hessian, objective).summary(title)


class _Inference:
    """Makes the passes that a request needs, and then its summary."""

    def __init__(
        self, model: FittedModel, request: Request, hessian: Hessian, objective: Objective | None
    ) -> None:
        self._model, self._request, self._hessian = model, request, hessian
        self._basis = basis = Basis.of(model, hessian, request.asked)
        self._sandwich: Sandwich | None = None
        if objective is None:
            self._sums = Sums.of_moments(model, hessian)
        else:
            scores = ScoreFunction(request, model.theta, hessian.centre, basis.directions)
            if request.robust:
                self._sandwich = Sandwich(objective, scores, hessian, basis)
            evidence = self._sandwich.evidence if self._sandwich else gather(objective, scores)
            self._sums = Sums.of_evidence(model, hessian, evidence)
        self._freedom = Freedom(
            n=self._sums.n_copies if request.frequency else model.solution.n_rows,
            n_parameters=hessian.rank + int(hessian.fit_intercept),
            groups=self._sandwich.groups if self._sandwich else {},
        )

    def summary(self, title: str) -> Summary:
        model, request, hessian, basis = self._model, self._request, self._hessian, self._basis
        lack = self._lack_of_residuals()
        sandwich = self._sandwich if lack is None else None
        dispersion = 1.0 if lack is None else lack
        if lack is None and request.estimates_dispersion:
            dispersion = self._sums.pearson / self._freedom.residual
        K, repaired = sandwich.covariance(self._freedom) if sandwich else (None, False)
        root = square_root(K) if K is not None else basis.plain_root(dispersion)
        cov_root = np.dot(basis.B, root)
        variances = row_squares(cov_root)
        if lack is None:
            self._require_optimum(variances)
        unsupported, blind = np.zeros(len(variances), bool), np.zeros(model.terms.count + 1)
        if sandwich:
            unsupported, blind = sandwich.unsupported(variances, self._freedom.n)
        if basis.whole and isinstance(hessian, Factored):
            blind += hessian.null_mixture()
        cov_root[basis.aliased | unsupported] = np.nan
        names = np.array(["intercept", *np.array(model.term_names, object)[basis.shown]], object)
        shown = slice(0 if hessian.fit_intercept else 1, None)
        weighted = self._sums.sample_weight != model.solution.n_rows or self._sums.log_weight != 0
        return Summary(
            model=model,
            title=title,
            names=names[shown].tolist(),
            coef=model.theta[0, basis.places][shown],
            cov_root=cov_root[shown],
            cov_type=request.cov_type,
            weights=("frequency" if request.frequency else "precision") if weighted else None,
            class_weighted=request.class_weights is not None,
            freedom=self._freedom,
            repaired=repaired,
            df_is_exact=hessian.rank_is_exact,
            aliased=names[shown][basis.aliased[shown]].tolist(),
            unsupported=names[shown][unsupported[shown]].tolist(),
            dispersion=dispersion if request.estimates_dispersion else None,
            centre=hessian.centre,
            margin_root=np.dot(basis.directions, root) if basis.whole else None,
            blind=blind,
            **self._likelihood(),
            **self._explained(K, testable=lack is None and not unsupported.any()),
        )

    def _lack_of_residuals(self) -> float | None:
        """Return the dispersion if there are no residuals: NaN, or 0 for a perfect fit."""
        if not (self._request.robust or self._request.estimates_dispersion):
            return None
        if self._freedom.residual <= 0:
            return math.nan
        return 0.0 if self._sums.pearson <= self._sums.noise else None

    def _require_optimum(self, variances: Floats) -> None:
        """Raise if a descent stopped so early that intervals around its θ would not cover."""
        basis, sums = self._basis, self._sums
        if self._request.direct or self._model.family.piecewise_linear or sums.gradient is None:
            return
        newton_step = basis.B @ (sums.gradient @ basis.directions)
        # A sandwich of few clusters can be tiny by chance.
        variances = np.maximum(variances, basis.plain_variances * sums.pearson / self._freedom.n)
        distances = np.abs(newton_step) * np.sqrt(reciprocal(variances))
        if (distance := distances[~basis.aliased].max(initial=0)) > _FURTHEST:
            raise DataError(
                f"The fit stopped {distance:,.1f} standard errors short of its optimum, so tests "
                "and intervals would be off. Fit again with solver='auto', or with a smaller tol "
                "and a larger max_iter."
            )

    def _likelihood(self) -> dict[str, Any]:
        sums, n, k = self._sums, self._freedom.n, self._freedom.n_parameters
        log_weight = 0.0 if self._request.frequency else sums.log_weight
        value = self._model.family.log_likelihood(sums.loss, sums.measures, n, log_weight)
        return {"log_likelihood": value, "aic": 2 * (k - value), "bic": math.log(n) * k - 2 * value}

    def _explained(self, K: Floats | None, testable: bool) -> dict[str, Any]:
        """Return R² with the F test for least squares, and else the share of the deviance."""
        family, hessian, sums = self._model.family, self._hessian, self._sums
        n, df, G = self._freedom.n, self._freedom.residual, self._freedom.n_groups
        if not family.is_distribution:
            return {"r2": math.nan}
        if not family.constant_hessian:
            means = [each / sums.weight for each in sums.measures]
            return {"r2": family.scores(sums.loss / sums.weight, means)["d2"]}
        n_tested = hessian.rank + hessian.fit_intercept - hessian.has_constant
        total = sums.y_squares + (0.0 if hessian.has_constant else sums.weight * sums.y_mean**2)
        unexplained = float(sums.pearson / total) if total > 0 else math.nan
        f = math.nan
        if n_tested and testable and K is None:
            f = (1 / unexplained - 1) * df / n_tested
        elif (
            n_tested
            and K is not None
            and testable
            and self._basis.whole
            and n_tested < (G or math.inf)
        ):
            f = self._wald_f(K, n_tested)
        return {
            "r2": 1 - unexplained,
            "centred": hessian.has_constant,
            "adjusted_r2": 1
            - unexplained * (n - hessian.has_constant) / (df if df > 0 else math.nan),
            "f_statistic": f,
            "f_df": (n_tested, self._freedom.test),
        }

    def _wald_f(self, K: Floats, n_tested: int) -> float:
        """Test that the fit is constant, or zero if it has no constant. NaN if K is singular."""
        hessian, root, K = self._hessian, self._basis.directions[:-1, :-1], K[:-1, :-1]
        assert hessian.equations is not None
        whitened = hessian.equations.times(self._model.theta[:, :-1])[0] @ root
        if hessian.has_constant and not hessian.fit_intercept:
            constant = hessian.means.values[: len(root)] @ root
            others = np.eye(len(K)) - np.outer(constant, constant) / (constant @ constant)
            whitened, K = whitened @ others, others @ K @ others
        sizes, vectors = eigh(K, check_finite=False)
        if not sizes[-n_tested] > 1e-12 * sizes[-1]:
            return math.nan
        return float(((whitened @ vectors[:, -n_tested:]) ** 2 / sizes[-n_tested:]).mean())
