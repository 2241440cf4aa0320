"""Standard errors, tests and intervals of a fit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.special import fdtrc

from dgd.display import MOST_ROWS, Panel, Shown, number, p_value
from dgd.errors import DataError, listing, require
from dgd.families.base import Family
from dgd.fitting import describe
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import Missing, Output, Predictor, Unknown, per_row
from dgd.inference.constraints import Constraints
from dgd.inference.freedom import Freedom
from dgd.inference.hessian import row_squares
from dgd.inference.hypotheses import TTest, WaldTest
from dgd.inference.scores import squared_norms
from dgd.rows import Floats, Tile
from dgd.rows.products import margins, predictors

_ENOUGH_GROUPS = 100  # with 50, a 95% interval covers about 93%
_NO_INTERVAL = np.finfo(float).max  # as a margin, where NaN stands for a missing feature


@dataclass(frozen=True, repr=False, eq=False)
class Summary(Shown):
    """The standard errors, tests and intervals of a fit, which `summary` returns.

    It prints as a table. Arrays line up with `names`, which has the intercept first.

    Attributes
    ----------
    names : list of str
        The terms.
    coef : ndarray
        Their coefficients.
    stderr : ndarray
        Their standard errors.
    statistic : ndarray
        Each coefficient over its error.
    pvalues : ndarray
        The two-sided p of each statistic.
    cov : ndarray of shape (n_terms, n_terms)
        The covariance of the coefficients.
    use_t : bool
        Whether the statistic is t, as it is where the dispersion is estimated, or z.
    cov_type : str
        The kind of errors. With class weights, "HC1" takes the place of "nonrobust". So it does for
        Huber's loss, and for a quantile "ker" does: quantreg's kernel sandwich.
    aliased : list of str
        The terms that the data cannot tell from others. Their errors are NaN.
    unsupported : list of str
        The terms that rest on a single cluster or row, or on residuals of zero, so that a sandwich
        cannot estimate their errors. Those are NaN too.
    n_samples : float
        The rows of positive weight, or the sum of frequency weights.
    groups : dict of str to int
        The number of clusters in each way of clustering.
    n_groups : int or None
        The smallest of those.
    repaired : bool
        Whether a covariance of several ways had negative eigenvalues, now set to zero.
    df_resid : float
        `n_samples` less the rank. A lower bound, unless `df_is_exact`.
    df_test : float
        The degrees of freedom of t: `n_groups` − 1 if there are groups, else `df_resid`.
    weights : str or None
        "precision" or "frequency", or None if the rows have no weights.
    dispersion : float or None
        σ² for least squares, Pearson's estimate for Gamma, Tweedie and with `scale="X2"`, else
        None.
    r2 : float
        R², or for other models than least squares the share of the deviance that is explained. NaN
        for quantile and Huber models.
    centred : bool
        Whether R² and F compare the fit with y's mean. Without any constant they use 0.
    within_r2 : float
        With absorbed effects, the share that the terms explain of what those leave.
    nested : list of str
        The absorbed effects that are nested in a cluster, so do not count as parameters in its
        correction.
    first_stage_f : dict of str to float
        For each instrumented term, Wald's F of the instruments, with these errors.
    df_is_exact : bool
        Whether the rank is known, and not only bounded.
    class_weighted : bool
        Whether the errors allow for class weights.
    adjusted_r2 : float
        For least squares, R² adjusted for the degrees of freedom.
    f_statistic : float
        For least squares, the F of the test that all terms but the constant are zero.
    f_df : tuple
        Its two degrees of freedom.
    f_pvalue : float
        Its p.
    log_likelihood : float
        As in statsmodels. NaN where the model has none.
    aic : float
        Akaike's information criterion.
    bic : float
        The Bayesian information criterion.

    Examples
    --------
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
    freedom: Freedom
    repaired: bool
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
    within_r2: float = math.nan
    nested: Sequence[str] = ()
    first_stage_f: Mapping[str, float] = field(default_factory=dict)

    @property
    def use_t(self) -> bool:
        return self.model.family.estimates_dispersion

    @property
    def n_samples(self) -> float:
        return self.freedom.n

    @property
    def groups(self) -> Mapping[str, int]:
        return self.freedom.groups

    @property
    def n_groups(self) -> int | None:
        return self.freedom.n_groups

    @property
    def df_resid(self) -> float:
        return self.freedom.residual

    @property
    def df_test(self) -> float:
        return self.freedom.test

    @property
    def stderr(self) -> Floats:
        return np.sqrt(row_squares(self.cov_root))

    @property
    def cov(self) -> Floats:
        return self.cov_root @ self.cov_root.T

    @property
    def statistic(self) -> Floats:
        return self._terms.statistic

    @property
    def pvalues(self) -> Floats:
        return self._terms.pvalue

    @property
    def f_pvalue(self) -> float:
        return float(fdtrc(*self.f_df, self.f_statistic))

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the confidence interval of each term.

        Parameters
        ----------
        alpha : float, default=0.05
            The intervals have the level 1 − alpha.

        Returns
        -------
        ndarray of shape (n_terms, 2)
            The lower and the upper ends.
        """
        return self._terms.conf_int(alpha)

    def t_test(self, constraints: str | Sequence[str]) -> TTest:
        """Test a linear constraint on the coefficients, or each of several.

        Parameters
        ----------
        constraints : str or list of str
            Such as "a + b = 0". Terms go by their `names`, with or without backticks.

        Returns
        -------
        TTest
            `estimate`, `stderr`, `statistic`, `pvalue`, `df` and `conf_int()`: numbers for one
            constraint, else arrays.
        """
        found = self._constraints(constraints)
        stderr = np.sqrt(row_squares(found.matrix @ self.cov_root[found.terms]))
        at = 0 if isinstance(constraints, str) and len(stderr) == 1 else slice(None)
        estimate = found.matrix @ self.coef[found.terms]
        return TTest(found.texts, estimate[at], stderr[at], self._terms.df, found.values[at])

    def wald_test(self, constraints: str | Sequence[str]) -> WaldTest:
        """Test that all of several linear constraints hold.

        Parameters
        ----------
        constraints : str or list of str
            Such as ["a = 0", "b = 2 * c"]. One that follows from the others does not count.

        Returns
        -------
        WaldTest
            `statistic`, `pvalue`, `df_num` and `df_denom`. The statistic is F where the table has
            t, else χ².
        """
        found = self._constraints(constraints)
        return WaldTest.of(
            found, self.coef[found.terms], self.cov_root[found.terms], self._terms.df
        )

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
        """Return an interval for each new row.

        Parameters
        ----------
        X : Dataset, array-like, table, path, dict or list of dict
            New rows. Named columns are matched by name. A dict is one row, and a list of dicts
            several.
        kind : {"confidence", "prediction"}, default="confidence"
            For the row's mean, or, in least squares, for a new y of weight 1.
        alpha : float, default=0.05
            The intervals have the level 1 − alpha.
        unknown : {"error", "reference", "nan"}, default="error"
            What a level that the model has not seen does: it raises, adds nothing, or gives NaN.
        missing : {"error", "nan"}, default="error"
            What a missing value does: it raises, or gives NaN.
        offset : array-like or str, default=None
            Numbers, or the name of their column. By default, the model's own column.

        Returns
        -------
        ndarray or dask array
            The lower and the upper end of each row, lazy as in `predict`. They are NaN for a row
            whose mean depends on what makes terms `aliased` or `unsupported`.
        """
        kinds = ("confidence", "prediction")[: 2 if self.model.family.constant_hessian else 1]
        require(kind in kinds, "kind", f"one of {kinds} for this model", kind)
        if self.model.design.effects:
            raise ValueError("Intervals need the errors of the effects. Write those as terms.")
        if self.margin_root is None:
            raise ValueError("Intervals need the summary of all terms. Leave out columns=.")
        model, ordered = self.model, self.model.terms.for_prediction
        centre, root = ordered(np.append(self.centre, 0.0))[:-1], ordered(self.margin_root.T).T
        noise = (self.dispersion or 0.0) if kind == "prediction" else 0.0
        ends = partial(
            _ends, ordered(model.theta), centre, root, noise, self._terms.quantiles(alpha)
        )
        output = Output(partial(_means, model.family), (2,))
        if self.blind.any():
            ends = partial(_marked_if_blind, ordered(self.blind), ends)
        return per_row(model, X, output, Predictor(model, unknown, missing, ends), offset)

    def to_frame(self) -> Any:
        """Return the table with all of its digits.

        Returns
        -------
        pandas.DataFrame
            A row for each term, with `coef`, `stderr`, `statistic`, `pvalue`, and the `lower` and
            `upper` ends of its 95% interval.
        """
        import pandas as pd

        names = "coef", "stderr", "statistic", "pvalue", "lower", "upper"
        return pd.DataFrame(self._terms.table(), self.names, names)

    def panel(self, most: int = MOST_ROWS) -> Panel:
        headings, rows = ["term", "coefficient", *self._terms.headings], self._terms.rows(most)
        notes = [f"and {len(self.names) - most:,} more terms"] if len(self.names) > most else []
        return Panel(self.title, self._facts(), headings, rows, notes + self._caveats())

    def _facts(self) -> dict[str, object]:
        facts = describe.facts(self.model)
        if self.model.family.constant_hessian:
            name = "R²" if self.centred else "uncentred R²"
            facts[name] = f"{number(self.r2)}, adjusted {number(self.adjusted_r2)}"
            if self.model.design.effects:
                facts["within R²"] = number(self.within_r2)
            if tests := self.first_stage_f.items():
                facts["first-stage F"] = ", ".join(f"{number(f)} for {name}" for name, f in tests)
        elif self.model.family.is_distribution:
            facts["deviance explained"] = number(self.r2)
            if self.dispersion is not None:
                facts["dispersion"] = f"{number(self.dispersion)}, by Pearson's X²"
        if not math.isnan(self.f_statistic):
            degrees = "{:,} and {:,.15g}".format(*self.f_df)
            facts["F"] = (
                f"{number(self.f_statistic)} on {degrees} degrees of freedom, "
                f"p {p_value(self.f_pvalue)}"
            )
        if not math.isnan(self.log_likelihood):
            facts["log-likelihood"] = (
                f"{self.log_likelihood:.9g}, AIC {self.aic:.9g}, BIC {self.bic:.9g}"
            )
        if self.weights == "frequency":
            facts["weights"] = f"frequency, standing for {self.n_samples:,.15g} rows"
        elif self.weights:
            facts["weights"] = "precision, as in weighted least squares"
        ways = " × ".join(f"{way} ({count:,} groups)" for way, count in self.groups.items())
        errors = [
            self.cov_type,
            "Powell's kernel sandwich" if self.model.family.piecewise_linear else "",
            f"{self.n_groups:,} groups" if len(self.groups) == 1 else ways,
            f"not counting the nested {listing(self.nested)}" if self.nested else "",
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
                f"Resting on {self._no_support}, so without a standard error: "
                f"{listing(self.unsupported, 50)}."
            )
        if self.repaired:
            notes.append(
                "The covariance was not positive definite, so its negative eigenvalues were set "
                "to zero."
            )
        if self.n_groups and self.n_groups < _ENOUGH_GROUPS:
            notes.append(f"With only {self.n_groups} clusters, intervals tend to be too short.")
        if not self.df_is_exact:
            notes.append(
                f"The rank is an upper bound, which leaves at least {self.df_resid:,.15g} residual "
                "degrees of freedom. Errors may be a little too large."
            )
        return notes

    @property
    def _no_support(self) -> str:
        """What an unsupported term rests on."""
        unit = "cluster" if self.groups else "row"
        return f"one {unit} or on residuals of zero" + " or negative variance" * self.repaired

    @property
    def _terms(self) -> TTest:
        """The test of each term against zero."""
        return TTest(self.names, self.coef, self.stderr, self.df_test if self.use_t else None)

    def _constraints(self, texts: str | Sequence[str]) -> Constraints:
        """Parse constraints, and raise if they need a term that has no standard error."""
        found = Constraints.parse(texts, self.names)
        for name in map(self.names.__getitem__, found.terms):
            if name in self.aliased:
                raise DataError(
                    f"{name!r} cannot be tested: it is aliased, so the data cannot tell it from "
                    "other terms. Fit without one of them."
                )
            if name in self.unsupported:
                raise DataError(
                    f"{name!r} cannot be tested: it has no standard error, because it rests on "
                    f"{self._no_support}."
                )
        return found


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
