"""The sums of the scores in each cluster, for several ways of clustering and their intersections.

An intersection is a set of ways, written as bits: 0b101 has a cluster for each pair of values of
the first and the third. One table holds the clusters of them all, so they share its room.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from dgd.inference.groups import MOST_WAYS
from dgd.inference.hessian import row_squares
from dgd.inference.scores import Evidence, ScoreFunction, gather
from dgd.jit import kernel, prefetch
from dgd.rows import Floats, Positions, Reduction, Tile
from dgd.rows.randomness import scramble
from dgd.rows.tile import every_row
from dgd.solvers.objective import Objective
from dgd.values.key_table import KeyTable, Numbers
from dgd.values.keys import Keys

_LAST_KEY = 2**64 - 1
_SLACK = 1.5  # by which a table may outgrow its room, so that it is seldom rebuilt
_MARGIN = 1.4  # by which a pass looks further than the one before it got
_AHEAD = 16  # rows


@dataclass
class Meat:
    """Σ sum·sumᵀ over the clusters of one way or intersection."""

    total: Floats
    n_groups: int = 0
    n_scoring: int = 0  # clusters that their own terms do not fit perfectly

    def add(self, sums: Floats) -> None:
        squares = row_squares(sums)
        self.total += sums.T @ sums
        self.n_groups += len(sums)
        self.n_scoring += int(np.count_nonzero(squares > 1e-12 * squares.max(initial=0)))


def cluster_meats(
    objective: Objective, scores: ScoreFunction
) -> tuple[Evidence, Floats, list[Meat]]:
    """Return the meat V_A + V_B − V_AB, and that of each way. Less memory means more passes."""
    width, n_ways = scores.width, len(scores.request.ways)
    meats = {bits: Meat(np.zeros((width, width))) for bits in _intersections(n_ways)}
    most = max(16, objective.data.memory // 24 // (8 * width + 8))
    nbytes = 4 * min(most, len(meats) * objective.data.layout.n_rows) * 8 * width
    first, last, add = 0, _LAST_KEY, partial(Clusters.add, scores=scores)
    while first <= _LAST_KEY:
        start = partial(Clusters.zero, first, last, most, width)
        evidence = gather(objective, scores, Reduction("meat", start, add, nbytes))
        sums, done = evidence.meat.sums(), evidence.meat.last
        # Keys are spread evenly, so the next pass need not take in many that it must drop.
        first, last = done + 1, min(done + int(_MARGIN * (done + 1 - first)), _LAST_KEY)
        owners = evidence.meat.table.keys.astype(np.uint8) % 2**MOST_WAYS
        for bits, meat in meats.items():
            meat.add(sums.compress(owners == bits, axis=0))
        evidence.meat = sums = None  # which frees their room for the next pass
    total = np.sum([-((-1) ** bits.bit_count()) * each.total for bits, each in meats.items()], 0)
    return evidence, total, [meats[1 << way] for way in range(n_ways)]


@dataclass
class Clusters:
    """The sum of the scores of each cluster whose key is from `first` to `last`.

    `last` comes down as far as it must to keep `most` clusters. Another pass goes on from it.
    """

    first: int
    most: int
    rows: Floats  # the sums by their numbers in the table, then zeros
    last: int = _LAST_KEY
    table: KeyTable = field(default_factory=KeyTable)

    @classmethod
    def zero(cls, first: int, last: int, most: int, width: int) -> Self:
        return cls(first, most, np.zeros((0, width)), last)

    def add(self, tile: Tile, scores: ScoreFunction) -> None:
        for piece, rows in scores.of(tile):
            ways = scores.cluster_keys(piece)
            for bits in _intersections(len(ways)):
                own = tuple(keys for way, keys in enumerate(ways) if bits >> way & 1)
                self._take(_joint_keys(own, bits), rows)

    def merge(self, other: Self) -> None:
        self.last = min(self.last, other.last)
        self._take(other.table.keys, other.rows)

    def sums(self) -> Floats:
        """Drop the clusters that have no room, and return a row for each key in the table."""
        keys = self.table.keys
        if len(keys) > self.most:
            self.last = min(self.last, int(np.partition(keys, self.most)[self.most]) - 1)
        if not (kept := keys <= self.last).all():
            self.table, self.rows = KeyTable(keys[kept]), self.rows[: len(keys)].compress(kept, 0)
        return self.rows[: len(self.table)]

    def _take(self, keys: Keys, rows: Floats) -> None:
        wanted = every_row(len(keys))
        if (self.first, self.last) != (0, _LAST_KEY):
            wanted = wanted.compress((keys >= self.first) & (keys <= self.last))
            keys = keys.take(wanted)
        numbers = self.table.numbers(keys)
        if (size := len(self.table)) > len(self.rows):
            before, room = self.rows, max(size, min(2 * size, int(_SLACK * self.most)))
            self.rows = np.zeros((room, before.shape[1]))
            self.rows[: len(before)] = before
        _add_to(self.rows, numbers, rows, wanted)
        if size > _SLACK * self.most:
            self.sums()


def _intersections(n_ways: int) -> range:
    return range(1, 2**n_ways)


@kernel
def _joint_keys(ways: tuple[Keys, ...], bits: int) -> Keys:
    """Hash each row's keys into one, which ends in the `bits` of its intersection."""
    joint = np.empty(len(ways[0]), np.uint64)
    for i in range(len(joint)):
        key = 0
        for way in range(len(ways)):
            key = scramble(key, np.int64(ways[way][i]))  # type: ignore[arg-type]
        joint[i] = key << MOST_WAYS | bits
    return joint


@kernel
def _add_to(sums: Floats, numbers: Numbers, rows: Floats, wanted: Positions) -> None:
    """Add each wanted row to the sum of its number."""
    address, stride, last = np.int64(sums.ctypes.data), sums.strides[0], len(numbers) - 1
    for t in range(len(numbers)):
        ahead = address + stride * np.int64(numbers[min(t + _AHEAD, last)])
        prefetch(ahead)
        prefetch(ahead + stride - 8)
        number, i = numbers[t], wanted[t]
        for j in range(np.uint64(sums.shape[1])):
            sums[number, j] += rows[i, j]
