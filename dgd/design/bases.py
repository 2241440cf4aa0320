"""The variables that make several columns of one number: B-splines and orthogonal polynomials."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.design.variables import Learning, Request, Values, Variable, require_values
from dgd.errors import DataError
from dgd.expressions.evaluation import Rows, evaluate
from dgd.jit import strict_kernel
from dgd.rows import Floats, Schema
from dgd.stats.distribution import MOST_BINS, Sketch
from dgd.storage.records import record

MOST_DF, HIGHEST_DEGREE = 10_000, 20
_RANK_ERROR = 1e-3  # the share of the rows that may lie between a knot and its quantile


def _sketch(values: Values) -> Request:
    return Request(values, Sketch, 24 * MOST_BINS)


@record("Spline", "source knots")
@dataclass(frozen=True, eq=False)
class Spline(Variable):
    """`bs`: the B-splines but the first, as in R. They are constant beyond the outer knots."""

    knots: Floats = field(default_factory=lambda: np.empty(0))  # the outer ones too, once each
    function = "bs"
    parameters = "df", "knots", "degree", "lower_bound", "upper_bound"

    @cached_property
    def degree(self) -> int:
        return self._whole("degree", 3, 0, HIGHEST_DEGREE)

    @property
    def width(self) -> int:
        return len(self.knots) - 2 + self.degree

    @property
    def parts(self) -> list[str]:
        return [f"{self.name}[{j + 1}]" for j in range(self.width)]

    def check(self) -> None:
        super().check()
        options = self.options
        self._require(not {"df", "knots"} <= options.keys(), "df or knots, not both")
        self._whole("df", None, max(self.degree, 1), MOST_DF)
        self._require(self.degree or options.get("df") or options.get("knots"), "df or knots")
        low, high = ([options[name]] if name in options else [] for name in self.parameters[3:])
        inner = self._increasing("knots", options.get("knots", []))
        self._increasing("lower_bound, knots and upper_bound", [*low, *inner.tolist(), *high])

    def learn(self, columns: Schema, rows: Rows) -> Learning[Self]:
        options, values = self.options, partial(evaluate, self.argument)
        low, high = options.get("lower_bound", -np.inf), options.get("upper_bound", np.inf)
        inner = np.array(options.get("knots", []))
        if "df" in options or np.isinf([low, high]).any():
            sketch = yield _sketch(partial(_within, values, np.array([low]), np.array([high])))
            require_values(len(sketch.counts), self.argument)
            low, high = np.where(
                np.isinf([low, high]), [sketch.lows[0], sketch.highs[-1]], [low, high]
            )
        if "df" in options:
            shares = np.linspace(0, 1, int(options["df"]) - self.degree + 2)[1:-1]
            while len(coarse := sketch.coarse(shares, _RANK_ERROR)):
                within = partial(_within, values, sketch.lows[coarse], sketch.highs[coarse])
                sketch = sketch.refined(coarse, (yield _sketch(within)))
            inner = sketch.quantiles(shares)
        if not (np.diff(knots := np.r_[low, inner, high]).min() >= 0 and low < high):
            raise DataError(
                f"{self.name} needs values on both sides of its knots, but the rows have only "
                f"{low:g} to {high:g}. Use other knots, or give lower_bound and upper_bound."
            )
        return replace(self, knots=knots)

    def is_like(self, other: Self) -> bool:
        return super().is_like(other) and np.array_equal(self.knots, other.knots)

    def basis(self, x: Floats) -> tuple[NDArray[np.int32], Floats]:
        """Return the columns and values of the degree + 1 splines that are not zero at each x.

        The first spline has no term. In its place comes a zero after the others, so that the
        columns are neighbours; or, if there are too few for that, the column −1.
        """
        return _de_boor(x, *self._sequence, self.degree, self.width)

    @cached_property
    def _sequence(self) -> tuple[Floats, int]:
        """The knots with the outer ones repeated, and the last interval that has a length."""
        knots = np.pad(self.knots.astype(np.float64), self.degree, "edge")
        return knots, int(np.flatnonzero(np.diff(knots) > 0)[-1])


def _within(values: Values, lows: Floats, highs: Floats, rows: Rows) -> Floats:
    """Return the values that are in one of some intervals, and NaN for the others."""
    x = values(rows)
    if np.isinf(lows[0]) and np.isinf(highs[0]):
        return x
    at = np.maximum(lows.searchsorted(x, "right") - 1, 0)
    return np.where((lows[at] <= x) & (x <= highs[at]), x, np.nan)


@strict_kernel
def _de_boor(
    x: Floats, t: Floats, last: int, k: int, width: int
) -> tuple[NDArray[np.int32], Floats]:
    """Raise the degree step by step, for all rows at once, so that the divisions vectorise."""
    n = len(x)
    columns, values = np.empty((k + 1, n), np.int32), np.zeros((k + 1, n))
    spans, points, carried = np.empty(n, np.uint32), np.empty(n), np.empty(n)
    for i in range(n):
        points[i] = t[0] if x[i] < t[0] else t[-1] if x[i] > t[-1] else x[i]
        span, size = k, last - k + 1
        while size > 1:  # a binary search without branches
            half = size // 2
            span, size = span + half * (t[span + half] <= points[i]), size - half
        spans[i], values[0, i] = span, 1 + 0 * x[i]
    for degree in range(1, k + 1):
        carried[:] = 0.0
        for r in range(degree):
            own = values[r]
            for i in range(n):
                right, left = (
                    t[spans[i] + np.uint32(r + 1)],
                    t[np.uint32(spans[i] + r + 1 - degree)],
                )
                share = own[i] / (right - left)
                own[i] = carried[i] + (right - points[i]) * share
                carried[i] = (points[i] - left) * share
        values[degree] = carried
    for r in range(k + 1):
        for i in range(n):
            moved = (spans[i] == k) & (width > k)
            following = values[r + 1, i] if r < k else 0 * points[i]
            columns[r, i] = spans[i] - k - 1 + r + moved
            values[r, i] = following if moved else values[r, i]
    return columns, values


@record("Polynomial", "source unit_variance first centres norms")
@dataclass(frozen=True, eq=False)
class Polynomial(Variable):
    """`poly`: the polynomials that are orthogonal over the training rows, after the constant.

    P[0] = first, and norms[j]·P[j + 1] = (x − centres[j])·P[j] − norms[j − 1]·P[j − 1].
    """

    unit_variance: bool = False  # else each column's squares add up to 1, as in R
    first: float = 1.0
    centres: Floats = field(default_factory=lambda: np.empty(0))
    norms: Floats = field(default_factory=lambda: np.empty(0))
    function = "poly"
    parameters = "degree", "raw"

    @cached_property
    def degree(self) -> int:
        return int(self.options.get("degree", 1))

    @property
    def is_raw(self) -> bool:
        """Whether its columns are the plain powers."""
        return bool(self.options.get("raw"))

    @property
    def parts(self) -> list[str]:
        return [f"{self.name}[{j + 1}]" for j in range(self.degree)]

    def check(self) -> None:
        super().check()
        self._whole("degree", 1, 1, HIGHEST_DEGREE)
        self._whole("raw", 0, 0, 1)

    def learn(self, columns: Schema, rows: Rows) -> Learning[Self]:
        """Run Stieltjes' procedure on the histogram of the values."""
        if self.is_raw:
            return self
        sketch = yield _sketch(partial(evaluate, self.argument))
        require_values(len(sketch.counts), self.argument)
        if len(sketch.counts) <= self.degree:
            raise DataError(
                f"{self.name} needs over {self.degree} distinct values, but the rows have "
                f"{len(sketch.counts)}. Use a lower degree."
            )
        x, n = sketch.lows / 2 + sketch.highs / 2, sketch.counts.sum()
        shares, centres, norms = sketch.counts / n, list[float](), [0.0]
        before, current = np.zeros(len(x)), np.ones(len(x))
        for _ in range(self.degree):
            centres.append(x[0] + np.sum(shares * (x - x[0]) * current**2))
            following = (x - centres[-1]) * current - norms[-1] * before
            norms.append(np.sqrt(np.sum(shares * following**2)))
            before, current = current, following / norms[-1]
        first = 1.0 if self.unit_variance else float(n**-0.5)
        return replace(self, first=first, centres=np.array(centres), norms=np.array(norms[1:]))

    def apply(self, rows: Rows) -> list[Floats]:
        x = evaluate(self.argument, rows)
        if self.is_raw:
            return [x ** (j + 1) for j in range(self.degree)]
        columns = [(x - self.centres[0]) * (self.first / self.norms[0])]
        for j in range(1, self.degree):
            before = self.norms[j - 1] * (columns[-2] if j > 1 else self.first)
            columns.append(((x - self.centres[j]) * columns[-1] - before) / self.norms[j])
        return columns

    def is_like(self, other: Self) -> bool:
        own, theirs = (np.r_[each.first, each.centres, each.norms] for each in (self, other))
        return super().is_like(other) and np.array_equal(own, theirs)
