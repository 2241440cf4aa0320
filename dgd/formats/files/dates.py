"""Dates and times, from the ways in which people write them."""

from collections.abc import Sequence

import polars as pl

ISO = "%Y-%m-%d"
DATE_FORMATS = (
    *(ISO, "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"),
)
_TIMES = [
    "",
    *(f"{gap}%H:%M{rest}" for rest in (":%S%.f", ":%S%.f%#z", "", "%#z") for gap in " T"),
    " %I:%M:%S %p",
    " %I:%M %p",
]


def as_times(text: pl.Series, date_format: str) -> pl.Series:
    """Null where a cell does not match. A time of day may follow; with a zone it becomes UTC."""
    result = pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
    for time in [""] if "%H" in date_format or "%I" in date_format else _TIMES:
        if result.null_count() > text.null_count():
            found = text.str.to_datetime(date_format + time, time_unit="us", strict=False)
            result = result.fill_null(found.dt.replace_time_zone(None))
    return result.set((result.dt.year() < 100).fill_null(False), None)  # such as 1/2/24 for %Y


def formats_that_fit(text: pl.Series, candidates: Sequence[str]) -> list[str]:
    distinct = text.drop_nulls().unique()
    likely = [each for each in candidates if not as_times(distinct[:20], each).null_count()]
    return [each for each in likely if not as_times(distinct, each).null_count()]
