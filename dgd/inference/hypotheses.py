"""t and Wald tests of linear constraints, and how they print."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import svd
from scipy.special import chdtrc, fdtrc, ndtr, ndtri, stdtr, stdtrit

from dgd.display import MOST_ROWS, Panel, Shown, number, p_value
from dgd.errors import DataError, require
from dgd.inference.constraints import Constraints
from dgd.inference.hessian import row_squares
from dgd.rows import Floats

_SINGULAR = 1e-7  # the square root of a covariance's rounding error, with a margin


@dataclass(frozen=True, repr=False, eq=False)
class TTest(Shown):
    """Estimates, each tested against a value. For a single constraint they are numbers, not arrays.

    Attributes
    ----------
    df : float or None
        The degrees of freedom of t, or None for z.
    names : list of str
        The constraints.
    estimate : float or ndarray
        The left side, once all terms are there and `value` is on the right.
    value : float or ndarray
        The right side.
    stderr : float or ndarray
        The standard error of `estimate`.
    statistic : float or ndarray
        t or z.
    pvalue : float or ndarray
        Its two-sided p.

    Examples
    --------
    >>> import dgd
    >>> summary = dgd.LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 5, 6]).summary()
    >>> print(summary.t_test("x0 = 1").statistic.round(3))
    2.828
    """

    names: Sequence[str]
    estimate: Any
    stderr: Any
    df: float | None
    value: Any = 0.0

    @property
    def statistic(self) -> Any:
        return (self.estimate - self.value) / np.where(self.stderr > 0, self.stderr, np.nan)

    @property
    def pvalue(self) -> Any:
        lower = -np.abs(self.statistic)
        return 2 * (ndtr(lower) if self.df is None else stdtr(self.df, lower))

    @property
    def headings(self) -> list[str]:
        return ["std. error", "z" if self.df is None else "t", "p", "2.5%", "97.5%"]

    def quantiles(self, alpha: float) -> Floats:
        """Return the ends of an interval of the level 1 − alpha, in standard errors."""
        require(0 < alpha < 1, "alpha", "between 0 and 1", alpha)
        lower = ndtri(alpha / 2) if self.df is None else stdtrit(self.df, alpha / 2)
        return np.array([lower, -lower])

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the confidence interval of each estimate.

        Parameters
        ----------
        alpha : float, default=0.05
            The intervals have the level 1 − alpha.

        Returns
        -------
        ndarray
            The lower and the upper end, along the last axis.
        """
        reach = np.multiply.outer(self.stderr, self.quantiles(alpha))
        return np.expand_dims(self.estimate, -1) + reach

    def table(self) -> Floats:
        """Return a row for each estimate: itself, and then what `headings` names."""
        tests = [self.estimate, self.stderr, self.statistic, self.pvalue]
        return np.column_stack([*tests, np.atleast_2d(self.conf_int())])

    def rows(self, most: int) -> list[list[str]]:
        """Return the first rows of the table as text, each after its name."""
        styles = number, number, number, p_value, number, number
        return [
            [name, *(style(cell) for style, cell in zip(styles, row, strict=True))]
            for name, row in zip(self.names, self.table()[:most].tolist(), strict=False)
        ]

    def panel(self) -> Panel:
        title = "z test" if self.df is None else f"t test on {self.df:,.15g} degrees of freedom"
        headings = ["constraint", "estimate", *self.headings]
        return Panel(title, {}, headings, self.rows(len(self.names)))


@dataclass(frozen=True, repr=False, eq=False)
class WaldTest(Shown):
    """The test that several constraints all hold.

    Attributes
    ----------
    df_num : int
        The number of independent constraints.
    df_denom : float or None
        The degrees of freedom of the denominator of F.
    constraints : list of str
        What was tested.
    statistic : float
        F, or χ² if `df_denom` is None.
    pvalue : float
        Its p.

    Examples
    --------
    >>> import dgd
    >>> summary = dgd.LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 5, 6]).summary()
    >>> round(summary.wald_test(["x0 = 1"]).statistic, 3)
    8.0
    """

    constraints: Sequence[str]
    statistic: float
    df_num: int
    df_denom: float | None

    @classmethod
    def of(cls, given: Constraints, coef: Floats, cov_root: Floats, df: float | None) -> Self:
        """Compute (R·θ − q)ᵀ·(R·V·Rᵀ)⁻¹·(R·θ − q), where V = cov_root·cov_rootᵀ."""
        R, q = given.independent()
        stderr, chi_squared = np.sqrt(row_squares(cov_root)), math.nan
        if (stderr > 0).all():
            # Against its terms' own errors, a mixture that has no variance is small in any units.
            scale = np.sqrt(row_squares(R * stderr))
            U, sizes, _ = svd(R @ cov_root / scale[:, None], full_matrices=False)
            if (rank := np.count_nonzero(sizes > _SINGULAR)) < len(R):
                raise DataError(
                    f"These {len(R):,} constraints cannot be tested together: their covariance has "
                    f"the rank {rank:,}, as happens with few clusters, a repaired covariance or "
                    "nearly collinear terms. Test fewer of them."
                )
            chi_squared = float(np.square((R @ coef - q) / scale @ U / sizes).sum())
        return cls(given.texts, chi_squared / (1 if df is None else len(R)), len(R), df)

    @property
    def pvalue(self) -> float:
        if self.df_denom is None:
            return float(chdtrc(self.df_num, self.statistic))
        return float(fdtrc(self.df_num, self.df_denom, self.statistic))

    def panel(self) -> Panel:
        shown, n_more = list(self.constraints[:MOST_ROWS]), len(self.constraints) - MOST_ROWS
        name, degrees = "χ²", f"{self.df_num:,}"
        if self.df_denom is not None:
            name, degrees = "F", f"{degrees} and {self.df_denom:,.15g}"
        facts = {
            "constraints": ", ".join(shown) + f" and {n_more:,} more" * (n_more > 0),
            name: number(self.statistic),
            "degrees of freedom": degrees,
            "p": p_value(self.pvalue),
        }
        redundant = self.df_num < len(self.constraints)
        notes = ["Constraints that follow from the others do not count."] * redundant
        return Panel("Wald test", facts, notes=notes)
