"""Timestamps as a clock on the wall shows them, from which hours and dates are taken."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dgd.data.named import Named, locate
from dgd.data.steps import Map
from dgd.rows import Floats, Source, Step, Tile
from dgd.rows.schema import plain_name
from dgd.rows.tile import clock_of
from dgd.rows.views import parts_of
from dgd.values import times, zones
from dgd.values.fields import BadCell, Kind, Need


@dataclass(frozen=True)
class Clock:
    """Reads a column of timestamps in `zone`, or else each in its own."""

    named: Named
    date_format: str | None  # if they are text
    zone: str | None = None

    @classmethod
    def of(cls, source: Source, named: Named, zone: str | None = None) -> Self:
        return cls(named, named.date_format(source) if named.is_text else None, zone)

    def read(self, tile: Tile) -> tuple[Floats, pa.Array]:
        """Return the active rows' whole seconds since 1970 on the clock, and their instants."""
        column = self.named.column(tile)
        try:
            wall, instants = zones.on_the_clock(column, self.date_format, self.zone)
        except BadCell as bad:
            raise self.named.error(bad, tile, "Correct it, or use another column") from None
        return zones.seconds(wall), instants


def zone_of(source: Source, name: str) -> str | None:
    """Return the zone of a feature or another column of timestamps, if it has one."""
    if (named := _typed(source, name)) is None:
        return "UTC"  # which is what its days count in
    return getattr(parts_of(source)[0].fields()[named.name].type, "tz", None)


def _typed(source: Source, name: str) -> Named | None:
    """Return the column that a feature was made from, if the source still has that."""
    base, views = parts_of(source)
    if any(isinstance(v, Map) for v in views) or plain_name(name) not in map(
        plain_name, base.fields()
    ):
        return None
    named = locate(base, [name])[1][name]
    return named if named.carried and (named.is_text or named.kind is Kind.TIMESTAMP) else None


def reading_clocks(source: Source, clocks: Sequence[str], zones: Mapping[str, str]) -> list[Step]:
    """Return the steps that read the features `clocks`, and any without a zone in `zones`."""
    steps: list[Step] = []
    for name in dict.fromkeys([*clocks, *zones]):
        named, zone = _typed(source, name), zones.get(name)
        moves = named is not None and zone not in (None, "UTC") and not zone_of(source, name)
        if moves or name in clocks:
            clock = Clock.of(source, named, zone) if named else None
            steps.append(ReadClock(name, source.schema.positions([name])[0], clock, zone, moves))
    return steps


@dataclass(frozen=True)
class ReadClock(Step):
    """Adds the extra for one feature. Where it has no typed value, its days are used."""

    name: str
    position: int
    clock: Clock | None
    zone: str | None
    moves: bool  # its days were counted as if its times were in UTC
    leaves_no_rest = True

    def __call__(self, tile: Tile) -> Tile:
        X = (tile := tile.compact()).X
        seconds = np.full(len(tile), np.nan)
        if self.clock:
            seconds, instants = self.clock.read(tile)
        if self.moves:
            X = X.copy()
            np.copyto(X[:, self.position], times.days(instants), where=~np.isnan(seconds))
        if (gaps := np.isnan(seconds)).any():  # which `fillna` may have filled
            instants = times.from_days(X[gaps, self.position], pa.timestamp)
            seconds[gaps] = zones.seconds(zones.local(instants, self.zone))
        return replace(tile, X=X).with_extra(clock_of(self.name), seconds)

    def needs(self) -> Iterable[Need]:
        return self.clock.named.needs() if self.clock else ()

    def identity(self) -> Any:
        return [self.name, self.zone]
