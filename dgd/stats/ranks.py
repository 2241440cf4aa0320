"""Rows in the order of a score, as a histogram of bounded size that further passes can refine.

Bins are an array with a column for each bin, sorted by group and then by score. Its rows are the
group, the lowest and the highest score, the number of rows, and any sums over those rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from dgd.jit import inlined_kernel, kernel
from dgd.rows import Array, Floats, Indices
from dgd.values.key_table import KeyTable

GROUP, LOW, HIGH, COUNT, SUMS = range(5)
TOLERANCE = 1e-4
USUAL_BINS = 2**17  # with which one pass meets the tolerance for any smooth spread of scores
BIN_BYTES = 256  # with the rows that wait, and the copies of a merge

_GROUP_BINS = 2**15  # that a group asks for in a further pass
_FRACTION, _EVEN_FROM, _EVEN_OCTAVES = 52, 1023 - 8, 9  # of a float64's bits
_APART = 65 + _EVEN_OCTAVES  # the distance between groups


@dataclass
class Ranks:
    """A bin for each distinct score of each group, as long as there are at most `most`.

    Beyond that, scores share a bin if their distance is at most `level`, the least that will do.
    So the bins depend neither on the order of the rows nor on how they are cut up.
    """

    most: int
    joined: Floats
    level: int = 0
    waiting: list[Floats] = field(default_factory=list)  # until sorting them pays
    n_waiting: int = 0
    slots: Array | None = None  # a hash table of the joined bins, so that few rows need sorting

    @classmethod
    def zero(cls, most: int, n_sums: int) -> Self:
        return cls(most, np.empty((SUMS + n_sums, 0)))

    def add(self, groups: Floats, scores: Floats, values: list[Floats]) -> None:
        scores = scores + 0.0  # which turns −0 into 0
        rows = np.array([groups, scores, scores, np.ones(len(scores)), *values])
        if self.slots is None:
            self.slots = _hashed(self.joined, self.level)
        self._take([rows.compress(_absorb(self.joined, self.slots, self.level, rows), axis=1)])

    def merge(self, other: Self) -> None:
        self.level, self.slots = max(self.level, other.level), None
        self._take([other.joined, *other.waiting])

    def bins(self) -> Floats:
        return self._join()[0]

    def _take(self, parts: list[Floats]) -> None:
        self.waiting += parts
        self.n_waiting += sum(part.shape[1] for part in parts)
        if self.n_waiting >= self.most:
            (self.joined, self.level), self.waiting, self.n_waiting = self._join(), [], 0
            self.slots = None

    def _join(self) -> tuple[Floats, int]:
        nothing, level = np.empty((len(self.joined), 0)), self.level
        new = np.concatenate([nothing, *self.waiting], axis=1)
        bins, distances = _merged(self.joined, _sorted(new), level)
        if bins.shape[1] > self.most:
            sizes = bins.shape[1] - distances[:_APART].cumsum()  # at each level
            level = min(int(np.count_nonzero(sizes > self.most)), _APART - 1)
            bins = _merged(np.ascontiguousarray(bins), nothing, level)[0]
        return np.ascontiguousarray(bins), level


def runs(bins: Floats) -> tuple[Indices, Indices]:
    """Return where each group starts, and each bin's group as a number from 0."""
    first = np.diff(bins[GROUP], prepend=-1) != 0
    return np.flatnonzero(first), first.cumsum() - 1


def containing(bins: Floats) -> Callable[[Floats, Floats], Indices]:
    """Return the function from rows' groups and scores to their bins, or to −1 for none."""
    return _Lookup(_pairs(bins[GROUP], bins[LOW]), bins[HIGH].copy())


@dataclass(frozen=True, eq=False)
class _Lookup:
    starts: Array
    highs: Floats

    def __call__(self, groups: Floats, scores: Floats) -> Indices:
        order, at = _order(groups, scores), np.empty(len(scores), np.intp)  # for the cache
        at[order] = self.starts.searchsorted(_pairs(groups, scores)[order], "right") - 1
        return np.where((self.starts.real[at] == groups) & (scores <= self.highs[at]), at, -1)


def settled(
    bins: Floats,
    doubts_of: Callable[[Floats], Floats],
    split: Callable[[Floats, int], Floats],
    most: int,
) -> Iterator[Floats]:
    """Yield the bins of some groups at a time, once their doubts add up to `TOLERANCE` at most.

    Args:
        bins: Those of the first pass.
        doubts_of: Gives, for each result and bin, the error that the order within it may cause.
        split: Makes a pass over the rows of some bins. It returns up to a given number of finer
            ones, whose group is the position of the bin that they came from.
        most: About how many bins a pass may make.
    """
    while bins.shape[1]:
        doubts, (starts, group) = doubts_of(bins), runs(bins)
        unsure = np.add.reduceat(doubts, starts, axis=1).max(axis=0)[group] > TOLERANCE
        if not unsure.all():
            yield bins[:, ~unsure]
        if not unsure.any():
            return
        worst = doubts.max(axis=0)
        # The bins that stay whole use up half of the tolerance at most.
        wide = unsure & (worst * np.bincount(group, worst > 0)[group] > TOLERANCE / 2)
        n_wide, n_rows = np.bincount(group, wide), np.bincount(group, wide * bins[COUNT])
        needs = np.minimum(n_rows, np.maximum(4 * n_wide, _GROUP_BINS))
        now = needs.cumsum() - needs < most
        wide &= now[group]
        finer = split(bins[:, wide], max(most, int(needs[now].sum())))
        finer[GROUP] = bins[GROUP, wide][finer[GROUP].astype(np.intp)]
        bins = _sorted(np.concatenate([bins[:, unsure & ~wide], finer], axis=1))


def _pairs(groups: Floats, scores: Floats) -> Array:
    """Return complex numbers, because numpy orders them by both parts."""
    return np.column_stack([groups, scores]).view(np.complex128)[:, 0]


def _order(groups: Floats, scores: Floats) -> Indices:
    """Return the positions by group, and then by score."""
    by_score = scores.argsort()
    if not groups.any():
        return by_score
    # To sort integers that hold both places is several times as fast as a stable sort by group.
    numbers = (table := KeyTable()).numbers(groups[by_score].view(np.uint64))
    places = table.keys.argsort().argsort()[numbers] * len(scores) + np.arange(len(scores))
    return by_score[np.sort(places) % len(scores)]


def _sorted(bins: Floats) -> Floats:
    return bins.take(_order(bins[GROUP], bins[LOW]), axis=1)


@inlined_kernel
def _distance(a: np.uint64, b: np.uint64) -> Any:
    """Return how many of the last bits of two floats must go for them to be equal.

    Most margins are between 2⁻⁸ and 4 in size. There the exponent is added, so bins are even.
    """
    n_bits = 64 - np.int64(leading_zeros(a ^ b))
    return n_bits + (_EVEN_OCTAVES if n_bits > _FRACTION else _octave(a)) if n_bits else 0


@inlined_kernel
def _octave(bits: np.uint64) -> Any:
    octave: Any = np.int64(bits >> np.uint64(_FRACTION) & np.uint64(2047)) - _EVEN_FROM
    return min(max(octave, 0), _EVEN_OCTAVES)


@inlined_kernel
def _slot(group: np.uint64, score: np.uint64, level: int, n_slots: int) -> Any:
    """Hash the bits that scores within `level` of each other share, up to an octave."""
    key = (score >> np.uint64(min(max(level - _octave(score), 0), _FRACTION))) ^ group
    key = (key ^ key >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64((key >> np.uint64(32)) * np.uint64(n_slots) >> np.uint64(32))


@kernel
def _hashed(bins: Floats, level: int) -> Array:
    """Return a table with each bin's position at its slot, or in the next that is free."""
    slots, n_slots = np.full(5 * bins.shape[1] + 2, -1, np.int32), 4 * bins.shape[1] + 1
    groups, scores = bins[GROUP].view(np.uint64), bins[LOW].view(np.uint64)
    for j in range(bins.shape[1]):
        at = _slot(groups[j], scores[j], level, n_slots)
        while slots[at] >= 0:
            at += 1
        slots[at] = j
    return slots


@kernel
def _absorb(bins: Floats, slots: Array, level: int, rows: Floats) -> Array:
    """Add each row to the bin that it belongs in. Mark the rows for which there is none."""
    n, n_slots, lows = rows.shape[1], 4 * bins.shape[1] + 1, bins[LOW].view(np.uint64)
    groups, scores = rows[GROUP].view(np.uint64), rows[LOW].view(np.uint64)
    places, owners = np.empty(n, np.int64), bins[GROUP].view(np.uint64)
    for i in range(n):
        places[i] = _slot(groups[i], scores[i], level, n_slots)
    for i in range(n):
        at = places[i]
        while slots[at] >= 0:
            if _distance(scores[i], lows[slots[at]]) <= level and owners[slots[at]] == groups[i]:
                break
            at += 1
        places[i] = slots[at]
    for k in range(LOW, len(bins)):  # one array at a time, which then stays in the cache
        own, values = bins[k], rows[k]
        for i in range(n):
            j = places[i]
            if j >= 0:
                old, new = own[j], values[i]
                own[j] = min(old, new) if k == LOW else max(old, new) if k == HIGH else old + new
    return places < 0


@kernel
def _merged(these: Floats, those: Floats, level: int) -> tuple[Floats, Indices]:
    """Merge two runs of sorted bins, and join the neighbours within `level`.

    Also count, by their distance, the neighbours that stay apart.
    """
    m, n, distances = these.shape[1], those.shape[1], np.zeros(_APART + 1, np.intp)
    bins, i, j, size = np.empty((len(these), m + n)), 0, 0, 0
    bits = bins[LOW].view(np.uint64)
    while i < m or j < n:
        own = j == n or (
            i < m and (these[GROUP, i], these[LOW, i]) <= (those[GROUP, j], those[LOW, j])
        )
        for k in range(len(bins)):
            bins[k, size] = these[k, i] if own else those[k, j]
        i, j, distance = i + own, j + (not own), _APART
        if size and bins[GROUP, size] == bins[GROUP, size - 1]:
            distance = _distance(bits[size], bits[size - 1])
        if distance <= level:
            bins[HIGH, size - 1] = max(bins[HIGH, size - 1], bins[HIGH, size])
            for k in range(COUNT, len(bins)):
                bins[k, size - 1] += bins[k, size]
        else:
            distances[distance] += 1
            size += 1
    return bins[:, :size], distances
