"""The means and the triangular factor of [X, y] for each group of rows, which come in any order.

A group's record has its count, its first row, and the rows [1, x − first, y − first] reduced to
UᵀDU by Gentleman's rotations without square roots. U's rows are packed, with D in place of their
ones. So the first has the weight and the means, and the others factor the centred scatter matrix.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dgd.errors import DoesNotFit, format_bytes
from dgd.jit import inlined_kernel, kernel, prefetch, strict_inlined_kernel, strict_kernel
from dgd.rows import Array, Floats, Indices, Positions, Tile
from dgd.stats.means import Means
from dgd.stats.moments import Triangle

Keys = NDArray[np.uint64]

_COPIES = 8  # of a total that may exist at once: on threads, in merges, and while it grows
_NAME_BYTES = 64  # for a group's key, slots and label
_AHEAD = 8  # rows, by which memory is asked for before it is needed
_SMALLEST = 1e-300  # whose reciprocal is finite


def record_length(n_columns: int) -> int:
    return 1 + n_columns + (n_columns + 1) * (n_columns + 2) // 2


def require_room(n_groups: int, n_columns: int, memory: int) -> None:
    """Raise unless the totals of so many groups fit in `memory`."""
    each = _COPIES * (8 * record_length(n_columns) + _NAME_BYTES)
    if n_groups * each > memory:
        raise DoesNotFit(
            f"A model of {n_columns - 1:,} terms takes {format_bytes(each)} for each group, so "
            f"dgd.memory ({format_bytes(memory)}) has room for {memory // each:,} groups, and the "
            "data has more. Raise dgd.memory (--memory), use fewer terms, or fit some of the "
            "groups at a time with where()."
        )


@dataclass
class GroupFactors:
    """A record for each group, in the order in which they first came."""

    n_columns: int
    memory: int
    labels: list[pa.Array]  # end to end
    keys: Keys
    slots: NDArray[np.int32]  # a hash table of places in `keys`, with −1 where it is free
    spare: Floats  # the records, with room for more
    count: int = 0

    @classmethod
    def zero(cls, n_columns: int, memory: int) -> Self:
        records = np.zeros((0, record_length(n_columns)))
        return cls(n_columns, memory, [], np.empty(0, np.uint64), np.empty(0, np.int32), records)

    @property
    def records(self) -> Floats:
        return self.spare[: self.count]

    @property
    def counts(self) -> Indices:
        return self.records[:, 0].astype(np.intp)

    def means(self, columns: slice) -> Floats:
        """Return each group's means of some columns."""
        records, q = self.records, self.n_columns
        return records[:, 1:][:, columns] + records[:, q + 2 :][:, columns]

    def add(self, tile: Tile, keys: Keys, labels: pa.Array) -> None:
        """Add a tile's active rows, each with the key and the label of its group."""
        places = self._places(keys, labels)
        for piece in tile.dense_pieces():
            own, places = places[: len(piece)], places[len(piece) :]
            if not _add_rows(self.spare, own, piece.X, piece.y, piece.weights, piece.rows):
                piece.require_finite()

    def merge(self, other: Self) -> None:
        if other.count:
            places = self._places(other.keys[: other.count], pa.concat_arrays(other.labels))
            _add_records(self.spare, places, other.records, self.n_columns)

    def pooled(self) -> Triangle:
        """Return the factor of all groups' rows together."""
        q, whole = self.n_columns, np.zeros_like(self.records[:1])
        _add_records(whole, np.zeros(self.count, np.int32), self.records, q)
        (record,), factor = whole, np.zeros((q, q), order="F")
        unpack(record, q, factor.T, 0)
        means = Means(record[1 : q + 1], record[q + 2 : 2 * q + 2], record[q + 1], int(record[0]))
        return Triangle(means, factor)

    def _places(self, keys: Keys, labels: pa.Array) -> NDArray[np.int32]:
        """Return the record of each key, after making room for the new ones."""
        if (most := self.count + len(keys)) > len(self.keys):
            known, size = self.keys[: self.count], 1 << (most - 1).bit_length()
            self.keys, self.slots = np.zeros(size, np.uint64), np.full(2 * size, -1, np.int32)
            _look_up(self.slots, self.keys, 0, known)
        places, new = _look_up(self.slots, self.keys, self.count, keys)
        if len(new):
            require_room(count := self.count + len(new), self.n_columns, self.memory)
            if count > len(self.spare):
                records, self.spare = self.records, np.zeros((2 * count, self.spare.shape[1]))
                self.spare[: self.count] = records
            self.labels.append(labels.take(new).cast(pa.large_string()))
            self.count = count
        return places


@inlined_kernel
def _slot(key: np.uint64, mask: np.uint64) -> np.uint64:
    return (key * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask


@kernel
def _look_up(
    slots: NDArray[np.int32], known: Keys, count: int, keys: Keys
) -> tuple[NDArray[np.int32], Indices]:
    """Return each key's place in `known`, and where those were that it has added to `count`."""
    places, new, before = np.empty(len(keys), np.int32), np.empty(len(keys), np.intp), count
    mask = np.uint64(len(slots) - 1)
    for t, key in enumerate(keys):
        if t + 2 * _AHEAD < len(keys):
            prefetch(np.int64(slots.ctypes.data) + 4 * np.int64(_slot(keys[t + 2 * _AHEAD], mask)))
            prefetch(np.int64(known.ctypes.data) + 8 * slots[_slot(keys[t + _AHEAD], mask)])
        slot = _slot(key, mask)
        while slots[slot] >= 0 and known[np.uint32(slots[slot])] != key:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot] < 0:
            slots[slot], known[count], new[count - before] = count, key, t
            count += 1
        places[t] = slots[slot]
    return places, new[: count - before]


@strict_inlined_kernel
def _rotate(records: Floats, g: Any, at: int, row: Floats, first: int, weight: float) -> None:
    """Take in a row that begins at `first`, and destroy it. That row of U begins at `at`."""
    one, m, group, start = np.uint64(1), np.uint64(len(row)), np.uint64(g), np.uint64(at)
    for column in range(first, len(row)):
        k = np.uint64(column)
        x, old = row[k], records[group, start]
        gain = weight * x * x
        if gain > _SMALLEST:
            records[group, start] = old + gain
            inverse = 1.0 / (old + gain)
            keep, take = old * inverse, weight * x * inverse
            weight *= keep
            for j in range(one, m - k):
                u, v = records[group, start + j], row[k + j]
                row[k + j] = rest = v - x * u
                # The first form rounds less, and the second does not cancel where u is replaced.
                records[group, start + j] = u + take * rest if keep > 0.5 else keep * u + take * v
        start += m - k


@inlined_kernel
def _fetch(records: Floats, places: NDArray[np.int32], t: int) -> None:
    if t + _AHEAD < len(places):
        address = np.int64(records.ctypes.data) + places[t + _AHEAD] * records.strides[0]
        for line in range(address, address + min(records.strides[0], 512) + 63, 64):
            prefetch(line)


@strict_kernel
def _add_rows(
    records: Floats, places: NDArray[np.int32], X: Array, y: Floats, w: Floats, rows: Positions
) -> bool:
    """Add each row to its record, and return whether all were finite."""
    p = X.shape[1]
    row, check = np.empty(p + 2), 0.0
    for t in range(len(rows)):
        _fetch(records, places, t)
        g, i = np.uint32(places[t]), rows[t]
        if records[g, 0] == 0:
            for j in range(p):
                records[g, 1 + j] = X[i, j]
            records[g, 1 + p] = y[i, 0]
        records[g, 0] += 1
        row[0], row[p + 1] = 1.0, y[i, 0] - records[g, 1 + p]
        check += 0.0 * y[i, 0]
        for j in range(p):
            row[1 + j] = X[i, j] - records[g, 1 + j]
            check += 0.0 * X[i, j]
        _rotate(records, g, p + 2, row, 0, w[i])
    return check == 0


@strict_kernel
def _add_records(records: Floats, places: NDArray[np.int32], others: Floats, q: int) -> None:
    """Add each of `others` to a record: its factor stands for its rows."""
    row = np.empty(q + 1)
    for t in range(len(others)):
        _fetch(records, places, t)
        g, at = places[t], q + 1
        if records[g, 0] == 0:
            for j in range(others.shape[1]):
                records[g, j] = others[t, j]
            continue
        records[g, 0] += others[t, 0]
        for k in range(q + 1):
            row[k] = 1.0
            for j in range(k + 1, q + 1):
                gap = others[t, j] - records[g, j] if k == 0 else 0.0
                row[j] = others[t, at + j - k] + gap
            _rotate(records, g, at, row, k, others[t, at])
            at += q + 1 - k


@kernel
def unpack(record: Floats, q: int, columns: Floats, first: int) -> None:
    """Write the columns of a record's centred R into zeros, from the entry `first` of each."""
    at = 2 * q + 2
    for k in range(q):
        columns[k, first + k] = root = np.sqrt(record[at])
        for j in range(k + 1, q):
            columns[j, first + k] = root * record[at + j - k]
        at += q - k
