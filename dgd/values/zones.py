"""Timestamps in a zone: what its clocks show, and which instant a time on them is."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd.values import times
from dgd.values.column import Column
from dgd.values.fields import Kind

_OFFSET = r"(:\d\d(?:[.,]\d+)?)(?:Z| UTC|[-+]\d\d(?::?\d\d)?)\s*$"
# In seconds. Arrow reads the changes that a zone lists, but not its rule for the years after 2037.
_END_OF_LISTS, _LAST_DAY = 2_145_916_800, 253_402_128_000
_QUARTER = 900  # of an hour: clocks change only at multiples of it
_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)


def on_the_clock(
    column: Column, date_format: str | None, zone: str | None
) -> tuple[pa.Array, pa.Array]:
    """Return times as the clocks of `zone` show them, or else their own; and as instants.

    A time without a zone is read in `zone`. If that has it twice, it is the earlier instant.
    """
    wall = instants = column.times(date_format)
    zoned: pa.Array | bool = bool(own := getattr(wall.type, "tz", None))
    if column.kind is Kind.TEXT and pc.any(pc.match_substring_regex(column.plain, _OFFSET)).as_py():
        bare = pc.replace_substring_regex(column.plain, _OFFSET, r"\1")
        pattern = date_format and date_format.replace("%z", "").replace("%#z", "")
        wall, zoned = Column(bare, column.spelling).times(pattern), pc.not_equal(bare, column.plain)
    if zoned is True:
        return local(instants, zone or own), instants
    if zone is None or (zone == "UTC" and zoned is False):
        return wall, instants
    assumed = _instants(wall.cast(pa.timestamp(getattr(wall.type, "unit", "s"))), zone)
    if zoned is False:
        return wall, assumed
    return pc.if_else(zoned, local(instants, zone), wall), pc.if_else(zoned, instants, assumed)


def local(instants: pa.Array, zone: str | None) -> pa.Array:
    """Return what the clocks of a zone show at some instants."""
    if zone is None or zone == "UTC":
        return instants

    def shown(instant: datetime) -> datetime:
        return instant.replace(tzinfo=UTC).astimezone(tzinfo_of(zone)).replace(tzinfo=None)

    wall = pc.local_timestamp(instants.view(pa.timestamp(instants.type.unit, zone)))
    return _with_late_years(instants, wall, shown)


def _instants(wall: pa.Array, zone: str) -> pa.Array:
    """Return the instants, in UTC, at which the clocks of a zone show some times."""

    def instant(shown: datetime) -> datetime:
        return shown.replace(tzinfo=tzinfo_of(zone)).astimezone(UTC).replace(tzinfo=None)

    assumed = pc.assume_timezone(wall, zone, ambiguous="earliest", nonexistent="latest")
    return _with_late_years(wall, assumed.view(wall.type), instant)


def _with_late_years(
    given: pa.Array, converted: pa.Array, convert: Callable[[datetime], datetime]
) -> pa.Array:
    """Return the times that Arrow has `converted`, but those after 2037 as Python converts them."""
    ticks, tick = times.in_ticks(given)
    per_second = 10**9 // tick
    if (pc.max(ticks).as_py() or 0) < _END_OF_LISTS * per_second:
        return converted
    late = pc.greater_equal(ticks, _END_OF_LISTS * per_second).fill_null(False)
    own = ticks.filter(late).to_numpy()
    quarters, at = np.unique(
        np.minimum(own // per_second, _LAST_DAY) // _QUARTER, return_inverse=True
    )
    starts = (_EPOCH + _SECOND * _QUARTER * count for count in quarters.tolist())
    shifts = np.array([(convert(start) - start) // _SECOND for start in starts])
    moved = pa.array(own + shifts[at] * per_second).view(converted.type)
    return pc.replace_with_mask(converted, late, moved)


def seconds(values: pa.Array) -> NDArray[np.float64]:
    """Count the whole seconds since 1970, with NaN for a gap."""
    ticks, tick = times.in_ticks(values)
    counts = (ticks.fill_null(0) if ticks.null_count else ticks).to_numpy()
    result = counts * float(tick // 10**9) if tick >= 10**9 else (counts // (10**9 // tick)) * 1.0
    if ticks.null_count:
        result[ticks.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return result


def tzinfo_of(zone: str) -> tzinfo | None:
    """Return Python's zone for one of Arrow's, which is a name or an offset."""
    return datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)
