"""The order in which blocks' results are merged.

Blocks are halved, and halved again, down to a depth that the data and the settings fix. A task
takes a whole subtree, so the sum has the same bits however many tasks there are.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from dgd.rows import Grid, Read, Reduction, Total

Value = TypeVar("Value")

UNLIMITED_DEPTH = 64
_PLENTY = 128  # with room for this many totals, a depth-first merge always fits


@dataclass(frozen=True)
class Tree:
    """Blocks, to be halved at most `depth` times."""

    blocks: Grid
    depth: int

    @classmethod
    def plan(cls, blocks: Grid, data_bytes: int, total_bytes: int, memory: int) -> "Tree":
        """Choose a depth at which each leaf dwarfs its total, and the totals fit in `memory`."""
        leaves = max(2, data_bytes // max(4 * total_bytes, 1))
        room = memory // max(total_bytes, 1)
        if room < _PLENTY:
            leaves = min(leaves, max(room, 1))
        return cls(blocks, int(leaves).bit_length() - 1)

    @property
    def is_leaf(self) -> bool:
        return self.depth == 0 or len(self.blocks) <= 1

    @property
    def n_leaves(self) -> int:
        return min(len(self.blocks), 2**self.depth)

    def halves(self) -> tuple["Tree", "Tree"]:
        n = len(self.blocks)
        first, second = self.blocks.part(0, n // 2), self.blocks.part(n // 2, n)
        return Tree(first, self.depth - 1), Tree(second, self.depth - 1)

    def subtrees(self, levels: int) -> Iterator["Tree"]:
        """Yield the trees that lie `levels` down, in order."""
        if levels == 0 or self.is_leaf:
            yield self
        else:
            for half in self.halves():
                yield from half.subtrees(levels - 1)

    def join(
        self, levels: int, values: Iterable[Value], join: Callable[[Value, Value], Value]
    ) -> Value:
        """Join `values`, one for each of `subtrees(levels)`, in pairs on the way up."""
        values = iter(values)
        if levels == 0 or self.is_leaf:
            return next(values)
        return join(*(half.join(levels - 1, values, join) for half in self.halves()))

    def reduce(self, reduction: Reduction[Total, Any], read: Read) -> Total:
        """Add up each leaf, and merge depth first, so that few totals exist at once."""
        if not self.is_leaf:
            return merge(*(half.reduce(reduction, read) for half in self.halves()))
        total = reduction.start()
        for block in self.blocks:
            for tile in read(block):
                reduction.add(total, tile)
        return total


def merge(first: Total, second: Total) -> Total:
    """Merge `second` into `first`, and return that."""
    first.merge(second)
    return first
