"""Timestamps and durations: from text, to text, and as days.

A timestamp with a zone is its instant in UTC, and one without is taken to be in UTC.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd.errors import DataError

ISO, COMPACT = "%Y-%m-%d", "%Y%m%d"
DATE_FORMATS = (
    *(ISO, "%Y/%m/%d", "%Y.%m.%d", COMPACT, "%d.%m.%Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"),
)
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
DAY = 86_400 * 10**9
NO_TIME = np.iinfo(np.int64).min  # numpy's NaT

_CLOCKS = (
    "",
    *(f"{gap}%H:%M{rest}" for rest in (":%S", ":%S%z", "", "%z") for gap in " T"),
    *(" %H:%M:%S UTC", " %I:%M:%S %p", " %I:%M %p"),
)
_FRACTION = r"(?P<clock>:\d\d:\d\d)[.,](?P<digits>\d+)"
_DURATION = (
    r"^(?P<days>-?\d+) days?,?(?: \+?(?P<h>\d\d?):(?P<m>\d\d):(?P<s>\d\d)(?:\.(?P<digits>\d+))?)?$"
)
_YEAR_100 = -59_011_459_200  # in seconds. An earlier date is one such as 1/2/24, read with %Y
_FIRST_FEW = 20


def parse_times(text: pa.Array, date_format: str) -> pa.Array:
    """Convert dates, which a time may follow, to timestamps. A cell that does not fit is null."""
    for unit, zone in ((u, z) for z in (None, "UTC") for u in ("us", "ns") if date_format == ISO):
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.timestamp(unit, zone)).cast(pa.timestamp(unit))
    encoded = text.dictionary_encode()
    text = encoded.dictionary
    whole = pc.replace_substring_regex(text, _FRACTION, r"\1")
    pattern = re.sub(r"\.?%\.?\d?f", "", date_format).replace("%#z", "%z")
    seconds = pa.nulls(len(text), pa.int64())
    for clock in [""] if re.search("%[HIT]", pattern) else _CLOCKS:
        if seconds.null_count:
            found = pc.strptime(whole, pattern + clock, "s", error_is_null=True)
            seconds = pc.coalesce(seconds, found.cast(pa.int64()))
    seconds = pc.if_else(pc.less(seconds, _YEAR_100), None, seconds)
    digits = pc.struct_field(pc.extract_regex(text, _FRACTION), "digits")
    return _with_fraction(seconds, digits, pa.timestamp).take(encoded.indices)


def parse_dates(text: pa.Array, date_format: str) -> pa.Array:
    """Do what `parse_times` does, but take ISO's dates too, as they can mean nothing else."""
    found = parse_times(text, date_format)
    if found.null_count == text.null_count or date_format == ISO:
        return found
    plain = parse_times(text, ISO)
    return pc.coalesce(found, plain) if plain.null_count < len(plain) else found


def parse_durations(text: pa.Array) -> pa.Array:
    """Convert text such as "2 days 12:00:00" to durations. A cell that does not fit is null."""
    parts = pc.extract_regex(text, _DURATION)
    seconds = pc.struct_field(parts, "days").cast(pa.int64())
    for name, factor in ("h", 24), ("m", 60), ("s", 60):
        count = pc.utf8_lpad(pc.struct_field(parts, name), 1, "0").cast(pa.int64())
        seconds = pc.add(pc.multiply(seconds, factor), count)
    return _with_fraction(seconds, pc.struct_field(parts, "digits"), pa.duration)


def _with_fraction(seconds: pa.Array, digits: pa.Array, kind: Any) -> pa.Array:
    """Add the digits after the point. Microseconds reach further, so they come first."""
    digits = pc.utf8_rtrim(digits.fill_null(""), "0")
    unit, places = ("ns", 9) if (pc.max(pc.utf8_length(digits)).as_py() or 0) > 6 else ("us", 6)
    fraction = pc.utf8_slice_codeunits(pc.utf8_rpad(digits, places, "0"), 0, places)
    seconds = pc.if_else(pc.less(pc.abs(seconds), 2**63 // 10**places), seconds, None)
    return pc.add(pc.multiply(seconds, 10**places), fraction.cast(pa.int64())).view(kind(unit))


def formats_that_fit(text: pa.Array, candidates: Sequence[str]) -> list[str]:
    """Return the date formats that match every cell. No cell is null."""
    likely = (each for each in candidates if not parse_times(text[:_FIRST_FEW], each).null_count)
    return [each for each in likely if not parse_times(text, each).null_count]


def settle_date_format(name: str, pieces: Iterable[pa.Array], candidates: Sequence[str]) -> str:
    """Read a column's text, without its gaps, until only one of the formats fits it."""
    example = None
    for text in filter(len, pieces):
        example, fitting = text[0].as_py(), formats_that_fit(text, candidates)
        if not fitting:  # the cells that do not fit the likeliest are reported when they are used
            unread = {each: parse_times(text[:200], each).null_count for each in candidates}
            if min(unread.values()) == len(text[:200]):
                raise DataError(
                    f"Column {name!r} has {example!r}, which is not a date that dgd knows. Give "
                    "its form with the read option date_format, such as '%d/%m/%y'."
                )
            fitting = [each for each, count in unread.items() if count == min(unread.values())]
        if len(candidates := fitting) == 1:
            break
    if example is None or len(candidates) == 1:
        return candidates[0]
    raise DataError(
        f"The dates in column {name!r}, such as {example!r}, may have the day or the month first. "
        f"Say which with the read option date_format={candidates[0]!r} or {candidates[1]!r}."
    )


def in_ticks(values: pa.Array) -> tuple[pa.Array, int]:
    """Return dates, timestamps or durations as integers, and the nanoseconds in one of them."""
    if pa.types.is_date32(values.type):
        return values.view(pa.int32()).cast(pa.int64()), DAY
    return values.view(pa.int64()), NANOSECONDS[getattr(values.type, "unit", "ms")]


def from_ticks(ticks: NDArray[np.int64], kind: pa.DataType) -> pa.Array:
    """Return numpy's integers as Arrow's times, with null for NaT."""
    gaps = ticks == NO_TIME if ticks.min(initial=0) == NO_TIME else None
    return pa.array(ticks, mask=gaps).view(kind)


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Return numpy's times in the nearest unit that Arrow has."""
    unit, count = np.datetime_data(values.dtype)
    if unit not in NANOSECONDS or count != 1:
        unit = "s" if unit in ("Y", "M", "W", "D", "h", "m", "s", "generic") else "ns"
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    return from_ticks(ticks, (pa.timestamp if values.dtype.kind == "M" else pa.duration)(unit))


def days(values: pa.Array) -> NDArray[np.float64]:
    """Count days, since 1970 for a timestamp, with NaN for a gap. The unit changes no bit."""
    ticks, tick = in_ticks(values)
    counts = ticks.fill_null(0).to_numpy()
    # Toward zero, so that a short negative duration keeps its digits.
    rest = np.fmod(counts, DAY // tick)
    result = (counts - rest) // (DAY // tick) + rest / (DAY // tick)
    if ticks.null_count:
        result[ticks.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return result


def days_of_numpy(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the `days` of numpy's times, in the same shape."""
    return days(from_numpy(values.ravel())).reshape(values.shape)


def from_days(counts: NDArray[Any], kind: Any) -> pa.Array:
    """Undo `days`, to the nearest microsecond. `kind` is `pa.timestamp` or `pa.duration`."""
    gaps = ~np.isfinite(counts)
    whole, rest = np.divmod(np.where(gaps, 0.0, counts), 1)
    ticks = whole.astype(np.int64) * (DAY // 1000) + np.rint(rest * (DAY // 1000)).astype(np.int64)
    return pa.array(ticks, mask=gaps).view(kind("us"))


def time_labels(values: pa.Array) -> pa.Array:
    """Spell times in the shortest way that is exact, such as 2024-01-31 or 0 days 00:01:30."""
    if pa.types.is_duration(values.type):
        ticks, tick = in_ticks(values)
        whole, rest = np.divmod(ticks.fill_null(0).to_numpy(), DAY // tick)
        clock = pa.array(rest * tick).view(pa.time64("ns")).cast(pa.string())
        count = pa.array(whole, mask=ticks.is_null().to_numpy(zero_copy_only=False))
        text = pc.binary_join_element_wise(count.cast(pa.string()), clock, " days ")
    else:
        naive = pa.timestamp(values.type.unit) if pa.types.is_timestamp(values.type) else None
        text = (values.view(naive) if naive else values).cast(pa.string())
    text = pc.replace_substring_regex(text, r"\.0+$|(\.\d*[1-9])0+$", r"\1")
    return pc.replace_substring_regex(text, r"^(.*\d) 00:00:00$", r"\1")
