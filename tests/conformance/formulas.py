"""The values of the axis `formula`: its text, and the terms that it gives, found without dgd."""

import numpy as np
import pandas as pd
from scipy.interpolate import BSpline

_KNOTS = [-1.0, 0.2, 0.6, 3.0]  # named, where the first rows must not decide them


class NoFormula:
    def __init__(self, columns, in_batches):
        self.columns, self.in_batches = columns, in_batches

    text = None

    def terms(self, rows, used, coded):
        """Return X. `used` marks the rows that are learned from, and `coded` gives one column."""
        return pd.concat(map(coded, self.columns.features), axis=1)


class EveryColumn(NoFormula):
    text = "~ ."


class Terms(NoFormula):
    """A function, a spline, and products with a number and with a category."""

    @property
    def spline(self):
        named = "knots=[0.2, 0.6], lower_bound=-1, upper_bound=3"
        return f"bs(x3, {named if self.in_batches else 'df=4'}, degree=2)"

    @property
    def text(self):
        categories = "".join(f" + {name}" for name in self.columns.categories)
        slopes = " + x1:kind" * bool(categories)
        return f"~ x0 + sqrt(abs(x2)) + {self.spline}{categories} + x0:x2{slopes}"

    def terms(self, rows, used, coded):
        x0, x1, x2, x3 = (rows[f"x{j}"].astype(float) for j in range(4))
        knots = _KNOTS if self.in_batches else np.quantile(x3[used], [0, 1 / 3, 2 / 3, 1])
        basis = BSpline.design_matrix(x3.clip(knots[0], knots[-1]), np.pad(knots, 2, "edge"), 2)
        names = [f"{self.spline}[{j}]" for j in range(1, 5)]
        parts = [x0, (x2.abs() ** 0.5).rename("sqrt(abs(x2))")]
        parts += [pd.DataFrame(basis.toarray()[:, 1:], rows.index, names)]
        parts += [*map(coded, self.columns.categories), (x0 * x2).rename("x0:x2")]
        if self.columns.categories:
            parts.append(
                pd.get_dummies(rows["kind"]).mul(x1, axis=0).rename(columns="x1:kind[{}]".format)
            )
        return pd.concat(parts, axis=1)


FORMULAS = {"no_formula": NoFormula, "every_column": EveryColumn, "terms": Terms}
