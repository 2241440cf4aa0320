"""Times as the CF conventions store them: counts of a unit, such as "days since 2024-1-1"."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dgd.errors import DataError
from dgd.rows import Array

NAT = np.iinfo(np.int64).min
_LARGEST = np.iinfo(np.int64).max
_TICKS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}  # these and the next are nanoseconds
_SECOND, _MINUTE, _HOUR, _DAY = 10**9, 60 * 10**9, 3600 * 10**9, 86400 * 10**9
_STEPS = {
    spelling: step
    for step, spellings in {
        7 * _DAY: "week",
        _DAY: "day d",
        _HOUR: "hour hr h",
        _MINUTE: "minute min",
        _SECOND: "second sec s",
        10**6: "millisecond millisec msec ms",
        10**3: "microsecond microsec usec us",
        1: "nanosecond nanosec nsec ns",
    }.items()
    for spelling in spellings.split()
}
_UNEVEN_STEPS = "month", "mon", "year", "yr", "common_year"
_MIXED_CALENDARS = "standard", "gregorian"  # Julian until the reform
_REFORM = 1582, 10, 15
_SINCE = re.compile(r"(\w+)\s+since\s+([+-]?(?:\d{4}|\d+[-/]\d).*)")
_ORIGIN = re.compile(
    r"""(?P<year>[+-]?\d{1,5}) (?:[-/](?P<month>\d\d?) (?:[-/](?P<day>\d\d?))?)?
    (?:(?:t|\s+) (?P<hour>\d\d?)
        (?::?(?P<minute>\d\d?) (?::?(?P<second>\d\d?) (?:\.(?P<fraction>\d*))?)?)?)?
    \s* (?:z|utc|gmt)? \s* (?:(?P<sign>[+-]|(?<=\s)) (?P<hours>\d\d?) (?::?(?P<minutes>\d\d))?)?""",
    re.VERBOSE,
)


class UndecodableTime(DataError):
    """An array holds times that are no dates of the usual calendar."""


@dataclass(frozen=True)
class TimeUnits:
    """What a count of time means. `step` and `origin`, from 1970, are in nanoseconds."""

    array: str  # for messages
    step: int
    origin: int
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, attrs: Mapping[str, Any], fractional: bool, array: str) -> Self | None:
        """Return the units in an array's attributes, or None if it does not hold times."""
        units = _units(attrs)
        if since := _SINCE.fullmatch(units):
            unit, kind = _singular(since[1]), "M"
            if unit not in _STEPS and unit not in _UNEVEN_STEPS:
                return None
            origin = _checked_origin(unit, since[2], attrs, array)
        elif _singular(units) in _STEPS and str(attrs.get("dtype")).startswith("timedelta64"):
            unit, kind, origin = _singular(units), "m", 0
        else:
            return None
        step = _STEPS[unit]
        # The coarsest tick that loses nothing has the widest range of dates.
        longest = min(max(step // 1000, 1), _TICKS["us"]) if fractional else step
        if fractional and attrs.get("dtype") == "timedelta64[ns]":
            longest = 1
        tick = next(name for name, size in _TICKS.items() if longest % size == origin % size == 0)
        return cls(array, step, origin, np.dtype(f"{kind}8[{tick}]"))

    def decode(self, counts: Array, missing: Array) -> Array:
        """Return counts as times, with NaT where they are `missing`."""
        tick = _TICKS[np.datetime_data(self.dtype)[0]]
        step, origin = self.step // tick, self.origin // tick
        present = counts[~missing]
        if present.size:
            for count in present.min().item(), present.max().item():
                if not abs(count * step + origin) <= _LARGEST or abs(count) >= 2**64:
                    raise self._out_of_range(count)
        counts, fraction = np.where(missing, 0, counts), 0
        if counts.dtype.kind == "f":
            part, counts = np.modf(counts.astype(np.float64))
            fraction = np.rint(part * step).astype(np.int64)
        # The result is in range, so terms that are not may wrap around.
        wrapped = np.int64((origin - NAT) % 2**64 + NAT)
        ticks = counts.astype(np.int64) * step + fraction + wrapped
        return np.where(missing, NAT, ticks).view(self.dtype)

    def _out_of_range(self, count: float) -> DataError:
        return DataError(
            f"{self.array} holds the time {count}, which is out of the range of {self.dtype}. If "
            "it marks a gap, name it in the attribute missing_value. Otherwise write the array "
            "with coarser units."
        )


def counts_time(attrs: Mapping[str, Any]) -> bool:
    """Whether an array's units are of time, in whatever calendar."""
    unit = _singular(_units(attrs).partition(" ")[0])
    return unit in _STEPS or unit in _UNEVEN_STEPS


def usual_resolution(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a native type for times that counts days, or seconds to nanoseconds."""
    unit = np.datetime_data(dtype)[0]
    if unit not in ("D", *_TICKS):
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    return np.dtype(f"{dtype.kind}8[{unit}]")


def _units(attrs: Mapping[str, Any]) -> str:
    return " ".join(str(attrs.get("units", "")).lower().split())


def _singular(unit: str) -> str:
    return unit if unit in _STEPS else unit.removesuffix("s")


def _checked_origin(unit: str, date: str, attrs: Mapping[str, Any], array: str) -> int:
    calendar = str(attrs.get("calendar") or "standard").lower()
    if calendar not in (*_MIXED_CALENDARS, "proleptic_gregorian"):
        fault = f"has the calendar {calendar!r}, whose days are not those of real dates"
        remedy = "Convert it with xarray's convert_calendar('standard')"
    elif unit in _UNEVEN_STEPS:
        fault = f"counts {attrs['units']!r}, which are not all of one length"
        remedy = "Write it in days"
    elif (origin := _origin(date, calendar in _MIXED_CALENDARS)) is None:
        fault = f"has the units {attrs['units']!r}, whose date cannot be read"
        remedy = "Write the date as in 'days since 2024-01-31 12:00:00'"
    else:
        return origin
    raise UndecodableTime(
        f"{array} {fault}. {remedy}, or remove its attribute 'units' to use the numbers stored."
    )


def _origin(text: str, mixed_calendar: bool) -> int | None:
    """Return a date and time as nanoseconds since 1970 in UTC, or None if it is not one."""
    match = _ORIGIN.fullmatch(re.sub(r"^(\d{4})(\d\d)(\d\d)(?!\d)", r"\1-\2-\3", text))
    if not match:
        return None
    year, month, day = (int(match[name] or 1) for name in ("year", "month", "day"))
    hour, minute, second, hours, minutes = (
        int(match[name] or 0) for name in ("hour", "minute", "second", "hours", "minutes")
    )
    julian = mixed_calendar and (year, month, day) < _REFORM
    if julian and year < 0:
        year += 1  # that calendar has no year 0
    first, following = (_first_day(year, each, julian) for each in (month, month + 1))
    in_calendar = 1 <= month <= 12 and 1 <= day <= following - first
    if not in_calendar or max(hour, hours) > 24 or max(minute, minutes, second) > 60:
        return None
    zone = (hours * _HOUR + minutes * _MINUTE) * (-1 if match["sign"] == "-" else 1)
    clock = hour * _HOUR + minute * _MINUTE + second * _SECOND
    fraction = int((match["fraction"] or "").ljust(9, "0")[:9])
    return (first + day - 1) * _DAY + clock + fraction - zone


def _first_day(year: int, month: int, julian: bool) -> int:
    """Return the days from 1970 to the start of a month."""
    years, months = divmod(12 * year + month - 3, 12)  # from March, so a leap day comes last
    leap_days = years // 4 - (2 if julian else years // 100 - years // 400)
    return 365 * years + leap_days + (153 * months + 2) // 5 - 719468
