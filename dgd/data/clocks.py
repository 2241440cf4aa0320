"""Timestamps as a clock on the wall shows them, from which hours and dates are taken."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from dgd.values.column import Column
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
        return _zone_of_days(source, name)
    return getattr(parts_of(source)[0].fields()[named.name].type, "tz", None)


def _zone_of_days(source: Source, name: str) -> str | None:
    """Return the zone that a feature had. If that is unknown, it is the one that days count in."""
    known = {plain_name(own): zone for own, zone in source.schema.zones.items()}
    return known.get(plain_name(name), "UTC") or None


def _typed(source: Source, name: str) -> Named | None:
    """Return the column that a feature was made from, if the source still has that."""
    base, views = parts_of(source)
    mapped = any(isinstance(view, Map) for view in views)
    if mapped or plain_name(name) not in map(plain_name, base.fields()):
        return None
    named = locate(base, [name])[1][name]
    return named if named.carried and (named.is_text or named.kind is Kind.TIMESTAMP) else None


def reading_clocks(source: Source, clocks: Sequence[str], zones: Mapping[str, str]) -> list[Step]:
    """Return the steps that read the features `clocks`, and any without a zone in `zones`."""
    steps: list[Step] = []
    for name in dict.fromkeys([*clocks, *zones]):
        named, zone = _typed(source, name), zones.get(name)
        moves = zone not in (None, "UTC") and not zone_of(source, name)
        if moves or name in clocks:
            clock = Clock.of(source, named, zone) if named else None
            (j,) = source.schema.positions([name])
            steps.append(ReadClock(name, j, clock, _zone_of_days(source, name), zone, moves))
    return steps


@dataclass(frozen=True)
class ReadClock(Step):
    """Gives a feature the extra `clock_of`: from its typed column, or else from its days."""

    name: str
    position: int
    clock: Clock | None
    own_zone: str | None  # of its days
    zone: str | None
    moves: bool  # its days were counted as if its times were in UTC
    leaves_no_rest = True

    def __call__(self, tile: Tile) -> Tile:
        tile = tile.compact()
        X, seconds = tile.X.copy() if self.moves else tile.X, np.full(len(tile), np.nan)
        days = X[:, self.position]
        if self.clock:
            seconds, instants = self.clock.read(tile)
        if self.clock and self.moves:
            np.copyto(days, times.days(instants), where=~np.isnan(seconds))
        if (gaps := np.isnan(seconds)).any():  # which `fillna` may have filled
            restored = times.from_days(days[gaps], partial(pa.timestamp, tz=self.own_zone))
            wall, instants = zones.on_the_clock(Column(restored), None, self.zone)
            seconds[gaps] = zones.seconds(wall)
            if self.moves:
                days[gaps] = times.days(instants)
        return replace(tile, X=X).with_extra(clock_of(self.name), seconds)

    def needs(self) -> Iterable[Need]:
        return self.clock.named.needs() if self.clock else ()

    def identity(self) -> Any:
        return [self.name, self.zone]
