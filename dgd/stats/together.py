"""Several reductions in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from dgd.rows import Reduction, Tile
from dgd.storage.records import record

Parts = Sequence[Reduction[Any, Any]]


@record("ColumnTotals", "totals")
@dataclass
class Totals:
    """A total for each of some reductions."""

    totals: list[Any]

    @classmethod
    def reduction(cls, name: str, parts: Parts) -> "Reduction[Totals, Any]":
        start, add = partial(cls.zero, parts), partial(cls.add, parts=parts)
        return Reduction(name, start, add, sum(part.nbytes for part in parts))

    @classmethod
    def zero(cls, parts: Parts) -> Self:
        return cls([part.start() for part in parts])

    def add(self, tile: Tile, parts: Parts) -> None:
        for part, total in zip(parts, self.totals, strict=True):
            part.add(total, tile)

    def merge(self, other: Self) -> None:
        for own, theirs in zip(self.totals, other.totals, strict=True):
            own.merge(theirs)
