"""The means and the triangular factor of [X, y] for each group of rows, which come in any order.

A group's record has its count, its first row, and the rows [1, x − first, y − first] reduced to
UᵀDU by Gentleman's rotations without square roots. U's rows are packed, with D in place of their
ones. So the first has the weight and the means, and the others factor the centred scatter matrix.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dgd.errors import DoesNotFit, format_bytes
from dgd.jit import inlined_kernel, kernel, prefetch, strict_inlined_kernel, strict_kernel
from dgd.rows import Array, Floats, Indices, Positions, Tile
from dgd.stats.means import Means
from dgd.stats.moments import Triangle
from dgd.values.key_table import KeyTable, Numbers, first_rows
from dgd.values.keys import Keys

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
    table: KeyTable
    spare: Floats  # the records, with room for more

    @classmethod
    def zero(cls, n_columns: int, memory: int) -> Self:
        return cls(n_columns, memory, [], KeyTable(), np.zeros((0, record_length(n_columns))))

    @property
    def count(self) -> int:
        return len(self.table)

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
            places = self._places(other.table.keys, pa.concat_arrays(other.labels))
            _add_records(self.spare, places, other.records, self.n_columns)

    def pooled(self) -> Triangle:
        """Return the factor of all groups' rows together."""
        q, whole = self.n_columns, np.zeros_like(self.records[:1])
        _add_records(whole, np.zeros(self.count, np.uint32), self.records, q)
        (record,), factor = whole, np.zeros((q, q), order="F")
        unpack(record, q, factor.T, 0)
        means = Means(record[1 : q + 1], record[q + 2 : 2 * q + 2], record[q + 1], int(record[0]))
        return Triangle(means, factor)

    def _places(self, keys: Keys, labels: pa.Array) -> Numbers:
        """Return the record of each key, after making room for the new ones."""
        known, places = self.count, self.table.numbers(keys)
        if self.count > known:
            require_room(self.count, self.n_columns, self.memory)
            if self.count > len(self.spare):
                records, self.spare = self.spare, np.zeros((2 * self.count, self.spare.shape[1]))
                self.spare[:known] = records[:known]
            self.labels.append(labels.take(first_rows(places, known)).cast(pa.large_string()))
        return places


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
def _fetch(records: Floats, places: Numbers, t: int) -> None:
    if t + _AHEAD < len(places):
        address = np.int64(records.ctypes.data) + places[t + _AHEAD] * records.strides[0]
        for line in range(address, address + min(records.strides[0], 512) + 63, 64):
            prefetch(line)


@strict_kernel
def _add_rows(
    records: Floats, places: Numbers, X: Array, y: Floats, w: Floats, rows: Positions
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
def _add_records(records: Floats, places: Numbers, others: Floats, q: int) -> None:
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
