"""Standard errors, tests and intervals of a fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.special import fdtrc, ndtr, ndtri, stdtr, stdtrit

from dgd.display import MOST_ROWS, Panel
from dgd.errors import listing, require
from dgd.families.base import Family
from dgd.fitting import describe
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import Missing, Output, Predictor, Unknown, per_row
from dgd.inference.hessian import row_squares
from dgd.inference.scores import squared_norms
from dgd.rows import Floats, Tile
from dgd.rows.products import margins, predictors

_ENOUGH_GROUPS = 100  # with 50, a 95% interval covers about 93%
_NO_INTERVAL = np.finfo(float).max  # as a margin, where NaN stands for a missing feature


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The standard errors, tests and intervals of a fit, which `summary` returns.

    It prints as a table. Arrays line up with `names`, which has the intercept first.

    Attributes:
        coef, stderr, statistic, pvalues: The statistic is t if the dispersion is estimated, else z.
        cov_type: The kind of errors. With class weights, "HC1" takes the place of "nonrobust".
            So it does for Huber's loss, and for a quantile "ker" does: quantreg's kernel sandwich.
        aliased: The terms that the data cannot tell from others. Their errors are NaN.
        unsupported: The terms that rest on a single cluster or row, or on residuals of zero, so
            that a sandwich cannot estimate their errors. Those are NaN too.
        n_samples: The rows of positive weight, or the sum of frequency weights.
        df_resid: `n_samples` less the rank. A lower bound, unless `df_is_exact`.
        df_test: The degrees of freedom of t: `n_groups` − 1 if there are groups, else `df_resid`.
        weights: "precision" or "frequency", or None if the rows have no weights.
        dispersion: σ² for least squares, Pearson's estimate for Gamma, Tweedie and with
            `scale="X2"`, else None.
        r2: For other models than least squares, the share of the deviance that is explained.
            NaN for quantile and Huber models.
        centred: Whether R² and F compare the fit with y's mean. Without any constant they use 0.
        adjusted_r2, f_statistic, f_pvalue: For least squares.
        log_likelihood, aic, bic, n_groups: As in statsmodels.

    Examples:
        >>> import dgd
        >>> summary = dgd.LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 5, 6]).summary()
        >>> summary.names, summary.stderr.round(3).tolist()
        (['intercept', 'x0'], [0.529, 0.283])
    """

    model: FittedModel
    title: str
    names: list[str]
    coef: Floats
    cov_root: Floats  # A, where the covariance is A·Aᵀ
    cov_type: str
    weights: str | None
    class_weighted: bool
    n_samples: float
    n_groups: int | None
    df_resid: float
    df_is_exact: bool
    aliased: list[str]
    unsupported: list[str]
    dispersion: float | None
    centre: Floats
    margin_root: Floats | None  # `cov_root` of the centred terms, with the intercept last
    blind: Floats  # a θ whose margin is zero for rows that have an interval, and else about 1
    r2: float
    log_likelihood: float
    aic: float
    bic: float
    centred: bool = True
    adjusted_r2: float = math.nan
    f_statistic: float = math.nan
    f_df: tuple[int, float] = (0, 0)

    @property
    def use_t(self) -> bool:
        return self.model.family.estimates_dispersion

    @property
    def df_test(self) -> float:
        return self.df_resid if self.n_groups is None else self.n_groups - 1

    @property
    def stderr(self) -> Floats:
        return np.sqrt(row_squares(self.cov_root))

    @property
    def cov(self) -> Floats:
        return self.cov_root @ self.cov_root.T

    @property
    def statistic(self) -> Floats:
        return self.coef / np.where(self.stderr > 0, self.stderr, np.nan)

    @property
    def pvalues(self) -> Floats:
        lower = -np.abs(self.statistic)
        return 2 * (stdtr(self.df_test, lower) if self.use_t else ndtr(lower))

    @property
    def f_pvalue(self) -> float:
        return float(fdtrc(*self.f_df, self.f_statistic))

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper end for each term, at the level 1 − alpha."""
        return self.coef[:, None] + np.outer(self.stderr, self._quantiles(alpha))

    def intervals(
        self,
        X: Any,
        kind: Literal["confidence", "prediction"] = "confidence",
        alpha: float = 0.05,
        *,
        unknown: Unknown = "error",
        missing: Missing = "error",
        offset: Any = None,
    ) -> Any:
        """Return the lower and upper end for each new row: of its mean, or of a new y.

        A new y has weight 1. The ends are NaN for a row whose mean depends on what makes terms
        `aliased` or `unsupported`. The other arguments and the type of the result are as in
        `predict`.
        """
        kinds = ("confidence", "prediction")[: 2 if self.model.family.constant_hessian else 1]
        require(kind in kinds, "kind", f"one of {kinds} for this model", kind)
        if self.margin_root is None:
            raise ValueError("Intervals need the summary of all terms. Leave out columns=.")
        model, ordered = self.model, self.model.terms.for_prediction
        centre, root = ordered(np.append(self.centre, 0.0))[:-1], ordered(self.margin_root.T).T
        noise = (self.dispersion or 0.0) if kind == "prediction" else 0.0
        ends = partial(_ends, ordered(model.theta), centre, root, noise, self._quantiles(alpha))
        output = Output(partial(_means, model.family), (2,))
        if self.blind.any():
            ends = partial(_marked_if_blind, ordered(self.blind), ends)
        return per_row(model, X, output, Predictor(model, unknown, missing, ends), offset)

    def to_frame(self) -> Any:
        """Return a pandas data frame, with a row for each term."""
        import pandas as pd

        names = "coef", "stderr", "statistic", "pvalue", "lower", "upper"
        return pd.DataFrame(self._table(), self.names, names)

    def panel(self, most: int = MOST_ROWS) -> Panel:
        test = "t" if self.use_t else "z"
        headings = "term", "coefficient", "std. error", test, "p", "2.5%", "97.5%"
        styles = ".10g", ".6g", ".2f", ".3g", ".6g", ".6g"
        rows = [
            [name, *map(format, row, styles)]
            for name, row in zip(self.names, self._table()[:most], strict=False)
        ]
        notes = [f"and {len(self.names) - most:,} more terms"] if len(self.names) > most else []
        return Panel(self.title, self._facts(), headings, rows, notes + self._caveats())

    def __repr__(self) -> str:
        return self.panel().text()

    def _repr_html_(self) -> str:
        return self.panel().html()

    def _facts(self) -> dict[str, object]:
        facts = describe.facts(self.model)
        if self.model.family.constant_hessian:
            name = "R²" if self.centred else "uncentred R²"
            facts[name] = f"{self.r2:.10g}, adjusted {self.adjusted_r2:.10g}"
        elif self.model.family.is_distribution:
            facts["deviance explained"] = f"{self.r2:.10g}"
            if self.dispersion is not None:
                facts["dispersion"] = f"{self.dispersion:.6g}, by Pearson's X²"
        if not math.isnan(self.f_statistic):
            degrees = "{:,} and {:,.15g}".format(*self.f_df)
            facts["F"] = (
                f"{self.f_statistic:.6g} on {degrees} degrees of freedom, p {self.f_pvalue:.3g}"
            )
        if not math.isnan(self.log_likelihood):
            facts["log-likelihood"] = (
                f"{self.log_likelihood:.9g}, AIC {self.aic:.9g}, BIC {self.bic:.9g}"
            )
        if self.weights == "frequency":
            facts["weights"] = f"frequency, standing for {self.n_samples:,.15g} rows"
        elif self.weights:
            facts["weights"] = "precision, as in weighted least squares"
        errors = [
            self.cov_type,
            "Powell's kernel sandwich" if self.model.family.piecewise_linear else "",
            f"{self.n_groups:,} groups" if self.n_groups else "",
            "a sandwich that allows for the class weights" if self.class_weighted else "",
            f"t on {self.df_test:,.15g} degrees of freedom" if self.use_t else "",
        ]
        facts["standard errors"] = ", ".join(filter(None, errors))
        return facts

    def _caveats(self) -> list[str]:
        notes = []
        if self.df_resid <= 0 and np.isnan(self.stderr).all():
            notes.append("With as many parameters as rows, no standard error can be estimated.")
        elif (self.stderr == 0).any():
            notes.append(
                "The fit is perfect to within rounding, so there are no tests. Look for a feature "
                "that is computed from y. After a merge, summary(data) sees smaller residuals."
            )
        if self.aliased:
            notes.append(f"Aliased, so without a standard error: {listing(self.aliased, 50)}.")
        if self.unsupported:
            notes.append(
                f"Resting on one {'cluster' if self.n_groups else 'row'} or on residuals of zero, "
                f"so without a standard error: {listing(self.unsupported, 50)}."
            )
        if self.n_groups and self.n_groups < _ENOUGH_GROUPS:
            notes.append(f"With only {self.n_groups} clusters, intervals tend to be too short.")
        if not self.df_is_exact:
            notes.append(
                f"The rank is an upper bound, which leaves at least {self.df_resid:,.15g} residual "
                "degrees of freedom. Errors may be a little too large."
            )
        return notes

    def _table(self) -> Floats:
        return np.column_stack(
            [self.coef, self.stderr, self.statistic, self.pvalues, self.conf_int()]
        )

    def _quantiles(self, alpha: float) -> Floats:
        require(0 < alpha < 1, "alpha", "between 0 and 1", alpha)
        lower = stdtrit(self.df_test, alpha / 2) if self.use_t else ndtri(alpha / 2)
        return np.array([lower, -lower])


def _ends(
    theta: Floats, centre: Floats, root: Floats, noise: float, quantiles: Floats, tile: Tile
) -> Floats:
    with np.errstate(invalid="ignore"):
        variance = squared_norms(tile, centre, root)
        return predictors(tile, theta) + np.outer(np.sqrt(variance + noise), quantiles)


def _marked_if_blind(blind: Floats, ends: Callable[[Tile], Floats], tile: Tile) -> Floats:
    """Return the ends, with a mark for each row that has no interval."""
    result = ends(tile)
    with np.errstate(invalid="ignore"):
        rounding = 1e-7 * (abs(tile.matrix()) @ np.abs(blind[:-1]) + abs(blind[-1]) + 1)
        result[np.abs(margins(tile, blind[None])[:, 0]) > rounding] = _NO_INTERVAL
    return result


def _means(family: Family, ends: Floats) -> Floats:
    return family.mean(np.where(ends == _NO_INTERVAL, np.nan, ends))
