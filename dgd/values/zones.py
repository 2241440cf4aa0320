"""Timestamps in a zone: what its clocks show, and which instant a time on them is."""

from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd.values import times
from dgd.values.column import Column
from dgd.values.fields import Kind

_OFFSET = r"(:\d\d(?:[.,]\d+)?)(?:Z| UTC|[-+]\d\d(?::?\d\d)?)\s*$"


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
    if zone in (None, "UTC") and (zoned is False or zone is None):
        return wall, instants
    naive = wall.cast(pa.timestamp(getattr(wall.type, "unit", "s")))
    assumed = pc.assume_timezone(naive, zone, ambiguous="earliest", nonexistent="latest")
    assumed = assumed.view(naive.type)
    if zoned is False:
        return wall, assumed
    return pc.if_else(zoned, local(instants, zone), wall), pc.if_else(zoned, instants, assumed)


def local(instants: pa.Array, zone: str | None) -> pa.Array:
    """Return what the clocks of a zone show at some instants."""
    if zone in (None, "UTC"):
        return instants
    return pc.local_timestamp(instants.view(pa.timestamp(instants.type.unit, zone)))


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
