"""Find the absorbed effects whose levels each lie within one cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd import thresholds
from dgd.design.census import sample, tally
from dgd.design.learning import Design
from dgd.inference.groups import role_of
from dgd.jit import kernel
from dgd.rows import Array, Passes, Reduction, Tile
from dgd.rows.schema import plain_name
from dgd.rows.tile import LEVELS
from dgd.values.keys import Keys

Pair = tuple[int, slice, str]  # an effect's column of `LEVELS`, its levels, and a way

_MARK = np.uint64(0x5851F42D4C957F2D)  # so that no likely key is held as zero


def nested_effects(design: Design, passes: Passes, ways: Sequence[str]) -> list[int]:
    """Return their places in the formula. Rows are read until each has a level in two clusters."""
    if not (design.formula and (effects := design.effects) and ways):
        return []
    names = set(map(plain_name, ways))
    nested = {
        at
        for at, variables in enumerate(design.formula.absorbed)
        if any(plain_name(each.name) in names for each in variables)
    }
    others = [(at, way) for at in range(len(effects.effects)) if at not in nested for way in ways]
    if pairs := [(effects.order.index(at), effects.part(at), way) for at, way in others]:
        nbytes = 8 * sum(levels.stop - levels.start for _, levels, _ in pairs)
        start, add = partial(Nesting.zero, pairs), partial(Nesting.add, pairs=pairs)
        reduction, first = Reduction("nesting", start, add, nbytes), passes.layout.blocks[0]
        if not (found := sample(passes, reduction, first[: thresholds.TILE_ROWS])).is_settled():
            found = tally(passes, reduction, Nesting.is_settled)
        nested |= {
            at for (at, _), own in zip(others, found.clusters, strict=True) if own is not None
        }
    return sorted(nested)


@dataclass
class Nesting:
    """For each pair, the marked cluster of each level so far; or None, once a level had two."""

    clusters: list[Keys | None]

    @classmethod
    def zero(cls, pairs: Sequence[Pair]) -> Self:
        return cls([np.zeros(levels.stop - levels.start, np.uint64) for _, levels, _ in pairs])

    def add(self, tile: Tile, pairs: Sequence[Pair]) -> None:
        for at, (column, levels, way) in enumerate(pairs):
            if (own := self.clusters[at]) is not None:
                numbers = tile.active(tile.extras[LEVELS])[:, column] - np.intp(levels.start)
                if not _agrees(own, numbers, tile.active(tile.extras[role_of(way)]) ^ _MARK):
                    self.clusters[at] = None

    def merge(self, other: Self) -> None:
        for at, (own, theirs) in enumerate(zip(self.clusters, other.clusters, strict=True)):
            if (
                own is None
                or theirs is None
                or not _agrees(own, seen := np.flatnonzero(theirs), theirs[seen])
            ):
                self.clusters[at] = None

    def is_settled(self) -> bool:
        return all(each is None for each in self.clusters)


@kernel
def _agrees(clusters: Keys, levels: NDArray[np.intp], keys: Array) -> bool:
    for i in range(len(levels)):
        if clusters[levels[i]] and clusters[levels[i]] != keys[i]:
            return False
        clusters[levels[i]] = keys[i]
    return True
