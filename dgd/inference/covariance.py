"""From a fitted model and its training rows to a `Summary`."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh, null_space

from dgd.engine.leases import one_call
from dgd.errors import DataError
from dgd.fitting.absorbing import stages_of
from dgd.fitting.model import FittedModel
from dgd.inference.bandwidth import with_curvature
from dgd.inference.freedom import Freedom
from dgd.inference.groups import ways_of
from dgd.inference.hessian import Basis, Factored, Hessian, hessian_of, row_squares, square_root
from dgd.inference.nesting import nested_effects
from dgd.inference.request import Request
from dgd.inference.sandwich import Sandwich
from dgd.inference.scores import ScoreFunction, gather
from dgd.inference.summary import Summary
from dgd.inference.training import Sums, training_rows
from dgd.rows import Floats
from dgd.solvers.monitor import direct_history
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
    whole = model.with_instruments()
    with nullcontext() if data is None else training_rows(whole, data, ways) as rows:
        nested = nested_effects(whole.design, rows.data, request.ways) if rows else []

        def inference(fit: FittedModel, objective: Objective | None) -> _Inference:
            objective = objective and with_curvature(objective, fit, request)
            hessian = hessian_of(fit, objective, request.may_iterate)
            return _Inference(fit, request, hessian, objective, nested)

        if (unstaged := whole.solution.unstaged) is None:
            return inference(model, rows).summary(title, model)
        stages = stages_of(whole.design, unstaged, whole.specification.fit_intercept)
        summary = inference(whole, rows and rows.through(stages.second()[0])).summary(title, model)
        request, tests = replace(request, asked=None), {}
        terms = np.arange(whole.terms.count)[whole.terms.order].tolist()
        for name, j in zip(whole.term_names, terms, strict=True):
            if stages.endogenous[j]:
                stage, solution = stages.first(j)
                first = replace(whole, solution=solution, history=direct_history(solution, 0.0))
                own = inference(first, rows.through(stage) if rows and request.robust else None)
                tests[name] = own.test_beyond(whole.design.roles[0])
        return replace(summary, first_stage_f=tests)


class _Inference:
    """Makes the passes that a request needs, and then its summary."""

    def __init__(
        self,
        model: FittedModel,
        request: Request,
        hessian: Hessian,
        objective: Objective | None,
        nested: Sequence[int],
    ) -> None:
        """`nested` are the absorbed effects that are nested in a cluster."""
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
        effects = model.design.effects
        sizes, self._nested = effects.sizes if effects else [], nested
        n_constants = int(hessian.fit_intercept or bool(sizes))
        self._freedom = Freedom(
            n=self._sums.n_copies if request.frequency else model.solution.n_rows,
            n_parameters=hessian.rank + n_constants + sum(size - 1 for size in sizes),
            groups=self._sandwich.groups if self._sandwich else {},
            n_nested=sum(sizes[at] - 1 for at in nested),
        )

    def summary(self, title: str, shown_as: FittedModel) -> Summary:
        """`shown_as` is the model without any instruments."""
        model, request, hessian, basis = self._model, self._request, self._hessian, self._basis
        lack = self._lack_of_residuals()
        sandwich = self._sandwich if lack is None else None
        dispersion = 1.0 if lack is None else lack
        if lack is None and request.estimates_dispersion:
            dispersion = self._sums.pearson / self._freedom.residual
        K, repaired = sandwich.covariance(self._freedom) if sandwich else (None, False)
        effects, factor = model.design.effects, dispersion
        if effects and not model.family.constant_hessian:
            factor *= self._freedom.absorbed_correction
        root = square_root(K) if K is not None else basis.plain_root(factor)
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
        shown = np.append(hessian.fit_intercept, basis.shown < shown_as.terms.count)
        own = np.append(model.places_of(shown_as.terms), model.terms.count)
        weighted = self._sums.sample_weight != model.solution.n_rows or self._sums.log_weight != 0
        return Summary(
            model=shown_as,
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
            centre=hessian.centre[own[:-1]],
            margin_root=np.dot(basis.directions, root)[own] if basis.whole else None,
            blind=blind[own],
            nested=[effects.effects[at].name for at in self._nested] if effects else [],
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
        value = value if self._model.solution.unstaged is None else math.nan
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
            constant = hessian.has_constant and not hessian.fit_intercept
            f = self._wald_f(
                K, hessian.means.values[None, : self._model.terms.count][: int(constant)]
            )
        if (unstaged := self._model.solution.unstaged) is not None:  # y is not the second stage's
            total = (
                unstaged.squares[-1]
                + (not hessian.has_constant) * sums.weight * unstaged.means.values[-1] ** 2
            )
            unexplained = float(sums.pearson / total) if total > 0 else math.nan
        within, centred = math.nan, hessian.has_constant
        if effects := self._model.design.effects:
            within, centred = 1 - unexplained if hessian.rank else 0.0, True
            unexplained = sums.pearson / effects.y_squares if effects.y_squares > 0 else math.nan
        return {
            "r2": 1 - unexplained,
            "within_r2": within,
            "centred": centred,
            "adjusted_r2": 1 - unexplained * (n - centred) / (df if df > 0 else math.nan),
            "f_statistic": f,
            "f_df": (n_tested, self._freedom.test),
        }

    def test_beyond(self, given: NDArray[np.bool_]) -> float:
        """Return Wald's F for all that the terms add to those that are `given`."""
        if (lack := self._lack_of_residuals()) is not None:
            return math.inf if lack == 0 else math.nan
        assert self._hessian.equations is not None
        K = np.eye(self._basis.directions.shape[1]) * self._sums.pearson / self._freedom.residual
        K = self._sandwich.covariance(self._freedom)[0] if self._sandwich else K
        units = np.diag(reciprocal(self._hessian.sizes))[given]
        return self._wald_f(K, self._hessian.equations.times(units))

    def _wald_f(self, K: Floats, given: Floats) -> float:
        """Test that the fit is a mixture of some vectors. NaN if K is singular.

        `given` has a row for each of those, with its products with the terms.
        """
        hessian, root = self._hessian, self._basis.directions[:-1, :-1]
        assert hessian.equations is not None
        others = null_space(given @ root, 1e-8) if len(given) else np.eye(root.shape[1])
        whitened = hessian.equations.times(self._model.theta[:, :-1])[0] @ root @ others
        sizes, vectors = eigh(others.T @ K[:-1, :-1] @ others, check_finite=False)
        spare = root.shape[1] - hessian.rank  # directions that a root may have beyond its rank
        sizes, vectors = sizes[spare:], vectors[:, spare:]
        if not (len(sizes) and sizes[0] > 1e-12 * sizes[-1]):
            return math.nan
        return float(((whitened @ vectors) ** 2 / sizes).mean())
