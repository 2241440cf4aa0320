"""What one pass finds out before a descent starts."""

from dataclasses import dataclass, replace
from typing import Any, Self

from dgd.rows.randomness import draw
from dgd.rows.schema import Schema
from dgd.rows.tile import Tile
from dgd.stats.moments import DiagonalMoments, Moments
from dgd.stats.sparse_moments import SparseMoments, centred
from dgd.storage.records import record


@record("Survey", "outline sample")
@dataclass
class ColumnStatistics:
    """The outline of all rows, and the full moments of a sample of them."""

    outline: Any  # an `DiagonalMoments`, once it is `centred`
    sample: Any  # `Moments` or None, likewise

    @classmethod
    def zero(cls, schema: Schema, sampled: bool) -> Self:
        if schema.n_sparse:
            sample = SparseMoments.for_moments(schema) if sampled else None
            return cls(SparseMoments.for_outline(schema), sample)
        p, k = schema.n_features, schema.n_targets
        return cls(DiagonalMoments.zero(p, k), Moments.zero(p + k) if sampled else None)

    def centred(self, schema: Schema) -> Self:
        return type(self)(centred(self.outline, schema), centred(self.sample, schema))

    def add(self, tile: Tile, fraction: float) -> None:
        self.outline.add(tile)
        if self.sample is not None:
            if fraction < 1:
                tile = replace(
                    tile, rows=draw(tile.rows, tile.row_numbers(), 0x5A3B1E, 0.0, fraction)
                )
            if len(tile):
                self.sample.add(tile)

    def merge(self, other: Self) -> None:
        self.outline.merge(other.outline)
        if self.sample is not None and other.sample is not None:
            self.sample.merge(other.sample)
