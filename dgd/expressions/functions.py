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
    sql: str  # DuckDB's, with a and b for the arguments. NULL where the result is not finite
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


FUNCTIONS = {
    "+": Function(np.add, "a + b", 2),
    "-": Function(np.subtract, "a - b", 2),
    "*": Function(np.multiply, "a * b", 2),
    "/": Function(np.divide, "a / NULLIF(b, 0)", 2),
    "//": Function(lambda a, b: np.floor(a / b), "FLOOR(a / NULLIF(b, 0))", 2),
    "%": Function(lambda a, b: a - b * np.floor(a / b), "a - b * FLOOR(a / NULLIF(b, 0))", 2),
    # numpy has NaN ** 0 and 1 ** NaN as 1.
    "**": Function(lambda a, b: np.power(a, b) + 0 * a * b, "POWER(a, b)", 2),
    NEGATIVE: Function(np.negative, "-a"),
    "I": Function(np.positive, "a"),
    "log": Function(np.log, "CASE WHEN a > 0 THEN LN(a) END"),
    "log1p": Function(np.log1p, "CASE WHEN a > -1 THEN LN(1 + a) END"),
    "log2": Function(np.log2, "CASE WHEN a > 0 THEN LN(a) / LN(2) END"),
    "log10": Function(np.log10, "CASE WHEN a > 0 THEN LN(a) / LN(10) END"),
    "exp": Function(np.exp, "EXP(a)"),
    "sqrt": Function(np.sqrt, "CASE WHEN a >= 0 THEN SQRT(a) END"),
    "abs": Function(np.abs, "ABS(a)"),
    "clip": Function(
        lambda a, b, c: np.minimum(np.maximum(a, b), c),
        "CASE WHEN a > c THEN c WHEN a < b THEN b ELSE a END",
        3,
    ),
    FILL: Function(lambda a, b: np.where(np.isnan(a), b, a), "COALESCE(a, b)", 2),
    "days": Function(np.positive, "a"),  # which is what a timestamp is as a number
    "year": _of_date(lambda dates: dates.astype("M8[Y]").view(np.int64) + 1970, "YEAR(a)", None),
    "month": _of_date(partial(_position, "M", "Y"), "MONTH(a)", range(1, 13)),
    "day": _of_date(partial(_position, "D", "M"), "DAY(a)", range(1, 32)),
    "dayofyear": _of_date(partial(_position, "D", "Y"), "DAYOFYEAR(a)", range(1, 367)),
    "weekday": Function(
        partial(_cycle, unit=86_400, period=7, start=3), "ISODOW(a) - 1", 1, True, range(7)
    ),
    "hour": Function(partial(_cycle, unit=3600, period=24), "HOUR(a)", 1, True, range(24)),
}
OF_TIMES = frozenset({"days", *(name for name, each in FUNCTIONS.items() if each.of_clock)})
