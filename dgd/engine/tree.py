"""The order in which blocks' results are merged.

Blocks are halved, and halved again, down to a depth that the data and the settings fix. A task
takes a whole subtree, so the sum has the same bits however many tasks there are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from dgd.rows.grid import Grid
from dgd.rows.reduction import Reduction, Total
from dgd.rows.source import Read

Value = TypeVar("Value")

UNLIMITED_DEPTH = 64
_PLENTY = 128  # with room for this many totals, a depth-first merge always fits


@dataclass(frozen=True)
class Tree:
    blocks: Grid
    depth: int

    @classmethod
    def plan(cls, blocks: Grid, data_bytes: int, total_bytes: int, memory: int) -> "Tree":
        """Each leaf is much larger than its total, and the totals fit in `memory`."""
        leaves = max(2, data_bytes // max(4 * total_bytes, 1))
        room = memory // max(total_bytes, 1)
        if room < _PLENTY:
            leaves = min(leaves, max(room, 1))
        return cls(blocks, leaves.bit_length() - 1)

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
        """What lies `levels` down, in order."""
        if levels == 0 or self.is_leaf:
            yield self
        else:
            for half in self.halves():
                yield from half.subtrees(levels - 1)

    def fold(
        self, visit: Callable[["Tree"], Value], join: Callable[[Value, Value], Value], levels: int
    ) -> Value:
        """Visit the `subtrees(levels)` and join their values on the way up."""
        if levels == 0 or self.is_leaf:
            return visit(self)
        first, second = self.halves()
        return join(first.fold(visit, join, levels - 1), second.fold(visit, join, levels - 1))

    def reduce(self, reduction: Reduction[Total], read: Read) -> Total:
        def add_up(leaf: Tree) -> Total:
            total = reduction.start()
            for block in leaf.blocks:
                for tile in read(block):
                    reduction.add(total, tile)
            return total

        return self.fold(add_up, merge, self.depth)


def merge(first: Total, second: Total) -> Total:
    first.merge(second)
    return first
