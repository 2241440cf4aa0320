"""A time zone in SQL, as a list of its offsets.

SQLite knows no zones, and the others disagree on the hour that a clock repeats or skips.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from dgd.expressions.sql.query import Query, Sql
from dgd.rows import Floats
from dgd.values import zones

_YEARS = "1900", "2100"  # between which changes are listed


@dataclass(frozen=True)
class Offsets:
    """The seconds by which a zone's clocks are ahead of UTC, from each change to the next."""

    changes: list[float]  # in seconds since 1970, with the ends of the years that are listed
    offsets: list[float]

    @classmethod
    def of(cls, zone: str) -> Self:
        days = np.arange(*_YEARS, dtype="M8[D]").astype("M8[s]").astype(np.float64)
        daily = offsets_at(days, zone)
        at = np.flatnonzero(np.diff(daily))
        before, after = days[at], days[at + 1]
        while (after - before > 1).any():
            middle = (before + after) // 2
            same = offsets_at(middle, zone) == daily[at]
            before, after = np.where(same, middle, before), np.where(same, after, middle)
        ends = (days[0], days[-1] + 86_400) if len(at) else (-math.inf, math.inf)
        return cls([ends[0], *after.tolist(), ends[1]], [daily[0], *daily[at + 1].tolist()])

    def local(self, query: Query, instant: Sql) -> Sql:
        """Return what the clocks show at an instant."""
        pieces = [*map(query.constant, [None, *self.offsets, None])]
        return query.apply("a + b", instant, query.piecewise(instant, self.changes, pieces, "<"))

    def instant(self, query: Query, local: Sql) -> Sql:
        """Return the first instant at which the clocks have reached a time."""
        breaks, pieces, before = list[float](), [query.constant(None)], self.offsets[0]
        for change, offset in zip(self.changes, self.offsets, strict=False):
            if offset > before:
                breaks.append(change + before)
                pieces.append(query.constant(change))
            breaks.append(change + max(before, offset))
            pieces.append(query.apply("a - b", local, before := offset))
        breaks.append(self.changes[-1] + before)
        return query.piecewise(local, breaks, [*pieces, query.constant(None)], "<")


def offsets_at(instants: Floats, zone: str | None) -> Floats:
    """Return a zone's offset at some seconds since 1970."""
    whole = np.floor(instants)
    stamps = pa.array(whole.astype(np.int64), pa.timestamp("s"))
    return zones.seconds(zones.local(stamps, zone)) - whole
