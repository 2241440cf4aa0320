"""Column statistics: what one pass finds out before a descent starts."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from dgd.rows import Reduction, Schema, Tile
from dgd.rows.randomness import draw
from dgd.stats.moments import DiagonalMoments, Moments
from dgd.stats.sparse_moments import SparseMoments, diagonal_reduction, moments_reduction
from dgd.storage.records import record

_SEED = 0x5A3B1E


@record("ColumnStatistics", "diagonal sample")
@dataclass(frozen=True)
class ColumnStatistics:
    """The diagonal moments of all rows, and the full moments of a sample of them."""

    diagonal: DiagonalMoments
    sample: Moments | None

    @classmethod
    def reduction(cls, schema: Schema, fraction: float) -> "Reduction[Any, ColumnStatistics]":
        """Return the pass, with this `fraction` of the rows in the sample. 0 is no sample."""
        parts = [diagonal_reduction(schema), *([moments_reduction(schema)] if fraction else [])]
        start, add = partial(_Totals.zero, parts), partial(_Totals.add, fraction=fraction)
        nbytes = sum(part.nbytes for part in parts)
        return Reduction("statistics", start, add, nbytes, partial(_Totals.finalize, parts=parts))


@record("ColumnTotals", "totals")
@dataclass
class _Totals:
    totals: list[DiagonalMoments | Moments | SparseMoments]  # of all rows, then of the sample

    @classmethod
    def zero(cls, parts: list[Reduction[Any, Any]]) -> Self:
        return cls([part.start() for part in parts])

    def add(self, tile: Tile, fraction: float) -> None:
        self.totals[0].add(tile)
        if 0 < fraction < 1:
            tile = replace(tile, rows=draw(tile.rows, tile.row_numbers(), _SEED, 0.0, fraction))
        if fraction and len(tile):
            self.totals[1].add(tile)

    def merge(self, other: Self) -> None:
        for own, theirs in zip(self.totals, other.totals, strict=True):
            own.merge(theirs)  # type: ignore[arg-type]

    def finalize(self, parts: list[Reduction[Any, Any]]) -> ColumnStatistics:
        diagonal, *sample = (p.finalize(t) for p, t in zip(parts, self.totals, strict=True))
        return ColumnStatistics(diagonal, sample[0] if sample else None)
