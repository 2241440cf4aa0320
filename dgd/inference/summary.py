"""Standard errors, tests and intervals of a fit."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.special import fdtrc, ndtr, ndtri, stdtr, stdtrit

from dgd.display import MOST_ROWS, Panel
from dgd.errors import listing, require
from dgd.fitting import describe
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import Missing, Output, Predictor, Unknown, per_row
from dgd.inference.sandwich import squared_norms
from dgd.rows import Floats, Tile
from dgd.rows.products import margins


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The standard errors, tests and intervals of a fit, which `summary` returns.

    It prints as a table. Arrays line up with `names`, which has the intercept first.

    Attributes:
        coef, stderr, statistic, pvalues: The statistic is t for "nonrobust" least squares, else z.
        aliased: The terms that the data cannot tell from others. Their errors are NaN.
        r2: For logistic and Poisson models, the share of the deviance that is explained.
        adjusted_r2, f_statistic, f_pvalue: For least squares.
        log_likelihood, aic, bic, n_samples, n_groups, df_resid: As in statsmodels.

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
    n_samples: int
    n_groups: int | None
    df_resid: int
    use_t: bool
    aliased: list[str]
    dispersion: float | None  # σ², of least squares
    centre: Floats
    margin_root: Floats | None  # `cov_root` of the centred terms, with the intercept last
    r2: float
    log_likelihood: float
    aic: float
    bic: float
    adjusted_r2: float = math.nan
    f_statistic: float = math.nan
    f_df: tuple[int, int] = field(default=(0, 0))

    @property
    def stderr(self) -> Floats:
        return np.sqrt(np.einsum("ij,ij->i", self.cov_root, self.cov_root))

    @property
    def cov(self) -> Floats:
        return self.cov_root @ self.cov_root.T

    @property
    def statistic(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.stderr

    @property
    def pvalues(self) -> Floats:
        lower = -np.abs(self.statistic)
        return 2 * (stdtr(self.df_resid, lower) if self.use_t else ndtr(lower))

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
    ) -> Any:
        """Return the lower and upper end for each new row: of its mean, or of a new y.

        A new y has weight 1. `X`, `unknown`, `missing` and the type of the result are as in
        `predict`.
        """
        kinds = ("confidence", "prediction")[: 1 if self.dispersion is None else 2]
        require(kind in kinds, "kind", f"one of {kinds} for this model", kind)
        if self.margin_root is None:
            raise ValueError("Intervals need the summary of all terms. Leave out columns=.")
        model, ordered = self.model, self.model.terms.for_prediction
        centre, root = ordered(np.append(self.centre, 0.0))[:-1], ordered(self.margin_root.T).T
        noise = (self.dispersion or 0.0) if kind == "prediction" else 0.0
        ends = partial(_ends, ordered(model.theta), centre, root, noise, self._quantiles(alpha))
        output = Output(model.family.mean, (2,))
        return per_row(model, X, output, Predictor(model, unknown, missing, ends))

    def to_frame(self) -> Any:
        """Return a pandas data frame, with a row for each term."""
        import pandas as pd

        names = "coef", "stderr", "statistic", "pvalue", "lower", "upper"
        return pd.DataFrame(self._table(), self.names, names)

    def panel(self, most: int = MOST_ROWS) -> Panel:
        facts = describe.facts(self.model)
        if self.dispersion is None:
            facts["deviance explained"] = f"{self.r2:.10g}"
        else:
            facts["R²"] = f"{self.r2:.10g}, adjusted {self.adjusted_r2:.10g}"
        if not math.isnan(self.f_statistic):
            degrees = "{:,} and {:,}".format(*self.f_df)
            facts["F"] = (
                f"{self.f_statistic:.6g} on {degrees} degrees of freedom, p {self.f_pvalue:.3g}"
            )
        facts["log-likelihood"] = (
            f"{self.log_likelihood:.9g}, AIC {self.aic:.9g}, BIC {self.bic:.9g}"
        )
        facts["standard errors"] = self.cov_type + (
            f", {self.n_groups:,} groups" if self.n_groups else ""
        )
        test = "t" if self.use_t else "z"
        headings = "term", "coefficient", "std. error", test, "p", "2.5%", "97.5%"
        styles = ".10g", ".6g", ".2f", ".3g", ".6g", ".6g"
        rows = [
            [name, *map(format, row, styles)]
            for name, row in zip(self.names, self._table()[:most], strict=False)
        ]
        notes = [f"and {len(self.names) - most:,} more terms"] if len(self.names) > most else []
        if self.aliased:
            notes.append(f"Aliased, so without a standard error: {listing(self.aliased, 50)}.")
        return Panel(self.title, facts, headings, rows, notes)

    def __repr__(self) -> str:
        return self.panel().text()

    def _repr_html_(self) -> str:
        return self.panel().html()

    def _table(self) -> Floats:
        return np.column_stack(
            [self.coef, self.stderr, self.statistic, self.pvalues, self.conf_int()]
        )

    def _quantiles(self, alpha: float) -> Floats:
        require(0 < alpha < 1, "alpha", "between 0 and 1", alpha)
        lower = stdtrit(self.df_resid, alpha / 2) if self.use_t else ndtri(alpha / 2)
        return np.array([lower, -lower])


def _ends(
    theta: Floats, centre: Floats, root: Floats, noise: float, quantiles: Floats, tile: Tile
) -> Floats:
    with np.errstate(invalid="ignore"):
        variance = squared_norms(tile, centre, root)
        return margins(tile, theta) + np.outer(np.sqrt(variance + noise), quantiles)
