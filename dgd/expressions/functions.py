"""The closed list of functions. Each takes one row's values, and gives one number."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.expressions.tree import NEGATIVE
from dgd.rows import Floats

FILL = "fill"  # the one function that takes a missing value


@dataclass(frozen=True)
class Function:
    """A function in numpy and in SQL. A result that is not finite counts as missing."""

    apply: Callable[..., Any]
    # A template for `Query.apply`, in what all dialects share. It must not raise for finite
    # arguments, and may give NULL for a result that is not finite.
    sql: str
    arity: int = 1
    of_clock: bool = False  # it takes the seconds that a timestamp's own clock has since 1970
    values: range | None = None  # all that it can give, if those are few


def _floor(seconds: Floats, unit: int) -> Floats:
    return np.floor(seconds / unit)


def _cycle(seconds: Floats, unit: int, period: int, start: int = 0) -> Floats:
    count = _floor(seconds, unit) + start
    return count - period * _floor(count, period)


def _calendar(
    count: Callable[[NDArray[np.datetime64]], NDArray[np.generic]], seconds: Floats
) -> Floats:
    """Return `count` of each day, which is worked out once for each day in their range."""
    days = _floor(seconds, 86_400)
    low, high = np.fmin.reduce(days, initial=np.inf), np.fmax.reduce(days, initial=-np.inf)
    if not low <= high:
        return days
    offsets = np.fmax(days - low, 0).astype(np.intp)
    few = high - low < len(days)
    dates = np.datetime64(int(low), "D") + (np.arange(int(high - low) + 1) if few else offsets)
    counts = count(dates).astype(np.float64)
    return (counts[offsets] if few else counts) + 0 * days


def _of_date(count: Callable[..., NDArray[np.generic]], sql: str, values: range | None) -> Function:
    return Function(partial(_calendar, count), sql, of_clock=True, values=values)


def _position(unit: str, within: str, dates: NDArray[np.datetime64]) -> NDArray[np.generic]:
    return dates.astype(f"M8[{unit}]") - dates.astype(f"M8[{within}]") + 1


# Gregorian dates by arithmetic, which unlike date functions is the same in each database. Years
# start in March here, so that a leap day is their last.
_DATE = (
    "FLOOR(a / 86400) + 719468 AS n; FLOOR((4 * n + 3) / 146097) AS century;"
    "n - FLOOR(146097 * century / 4) AS r; FLOOR((4 * r + 3) / 1461) AS y;"
    "r - FLOOR(1461 * y / 4) AS d; FLOOR((5 * d + 2) / 153) AS m;"
)
_YEAR = _DATE + "100 * century + y + CASE WHEN m < 10 THEN 0 ELSE 1 END"
_MONTH = _DATE + "CASE WHEN m < 10 THEN m + 3 ELSE m - 9 END"
_DAY = _DATE + "d - FLOOR((153 * m + 2) / 5) + 1"
_DAY_OF_YEAR = _DATE + (
    "CASE WHEN y = 0 THEN century ELSE y END AS leap;"
    "CASE WHEN m >= 10 THEN d - 305 WHEN leap = 4 * FLOOR(leap / 4) THEN d + 61 ELSE d + 60 END"
)
_WEEKDAY = "FLOOR(a / 86400) + 3 AS n; n - 7 * FLOOR(n / 7)"
_HOUR = "FLOOR(a / 3600) - 24 * FLOOR(a / 86400)"
# Below 1e-300 these two give 0, because PostgreSQL raises if a product with them underflows.
_POWER = (
    "b * LN(NULLIF(ABS(a), 0)) AS size;"
    "CASE WHEN (a = 0 AND b < 0) OR (a < 0 AND b <> FLOOR(b)) OR size > 709.782712893 THEN NULL "
    "WHEN size < -690 THEN 0 ELSE POWER(a, b) END"
)
_EXP = "CASE WHEN a < -690 THEN 0 WHEN a < 709.782712893 THEN EXP(a) END"
# The quotient undoes the rounding of 1 + a.
_LOG1P = "1 + a AS u; CASE WHEN u = 1 THEN a WHEN u > 0 THEN LN(u) * (a / (u - 1)) END"
_CLIP = (
    "CASE WHEN a IS NULL OR b IS NULL OR c IS NULL THEN NULL "
    "WHEN a > c OR b > c THEN c WHEN a < b THEN b ELSE a END"
)

FUNCTIONS = {
    "+": Function(np.add, "a + b", 2),
    "-": Function(np.subtract, "a - b", 2),
    "*": Function(np.multiply, "a * b", 2),
    "/": Function(np.divide, "a / NULLIF(b, 0)", 2),
    "//": Function(lambda a, b: np.floor(a / b), "FLOOR(a / NULLIF(b, 0))", 2),
    "%": Function(lambda a, b: a - b * np.floor(a / b), "a - b * FLOOR(a / NULLIF(b, 0))", 2),
    # numpy has NaN ** 0 and 1 ** NaN as 1.
    "**": Function(lambda a, b: np.power(a, b) + 0 * a * b, _POWER, 2),
    NEGATIVE: Function(np.negative, "-a"),
    "I": Function(np.positive, "a"),
    "log": Function(np.log, "CASE WHEN a > 0 THEN LN(a) END"),
    "log1p": Function(np.log1p, _LOG1P),
    "log2": Function(np.log2, "CASE WHEN a > 0 THEN LN(a) / LN(2) END"),
    "log10": Function(np.log10, "CASE WHEN a > 0 THEN LN(a) / LN(10) END"),
    "exp": Function(np.exp, _EXP),
    "sqrt": Function(np.sqrt, "CASE WHEN a >= 0 THEN SQRT(a) END"),
    "abs": Function(np.abs, "ABS(a)"),
    "clip": Function(lambda a, b, c: np.minimum(np.maximum(a, b), c), _CLIP, 3),
    FILL: Function(lambda a, b: np.where(np.isnan(a), b, a), "COALESCE(a, b)", 2),
    "days": Function(np.positive, "a"),  # which is what a timestamp is as a number
    "year": _of_date(lambda dates: dates.astype("M8[Y]").view(np.int64) + 1970, _YEAR, None),
    "month": _of_date(partial(_position, "M", "Y"), _MONTH, range(1, 13)),
    "day": _of_date(partial(_position, "D", "M"), _DAY, range(1, 32)),
    "dayofyear": _of_date(partial(_position, "D", "Y"), _DAY_OF_YEAR, range(1, 367)),
    "weekday": Function(
        partial(_cycle, unit=86_400, period=7, start=3), _WEEKDAY, 1, True, range(7)
    ),
    "hour": Function(partial(_cycle, unit=3600, period=24), _HOUR, 1, True, range(24)),
}
OF_TIMES = frozenset({"days", *(name for name, each in FUNCTIONS.items() if each.of_clock)})
