"""A shortcut for a descent on several large categories: the fit that absorbs them.

Where their levels are weakly linked, conjugate gradients would take hundreds of passes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dgd.jit import kernel
from dgd.rows import Array, Indices, Positions, Reduction, Schema, Tile
from dgd.rows.sparse import Codes
from dgd.rows.tile import LEVELS
from dgd.solvers.absorbed.pairs import Numbers
from dgd.solvers.absorbed.projection import Projection
from dgd.solvers.absorbed.table import Panel, Shelf
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Iterate, Settings

_CLOSER = 0.1  # than `tol`, so that the descent has only to confirm it


class _OfNumbers(Objective):
    @property
    def schema(self) -> Schema:
        return _numbers(self.data.schema)


@dataclass
class _Counts:
    rows: Array  # of each level

    @classmethod
    def zero(cls, n_levels: int) -> Self:
        return cls(np.zeros(n_levels, np.int64))

    def add(self, tile: Tile) -> None:
        _count(tile.extras[LEVELS], tile.rows, self.rows)

    def merge(self, other: Self) -> None:
        self.rows += other.rows


def absorbed_optimum(
    objective: Objective, settings: Settings, new_shelf: Callable[[], Shelf]
) -> Iterate:
    """Return the optimum of least squares whose sparse terms are categories with references."""
    d, terms = objective.schema.n_dense, objective.schema.category_terms[::-1]
    starts = np.cumsum([0, *(own.stop - own.start + 1 for own in terms)])
    firsts = np.array([own.start for own in terms])
    rows = _OfNumbers(**vars(objective)).through(partial(_as_levels, firsts, starts[:-1]))
    zero = partial(_Counts.zero, starts[-1])
    counts = rows.reduce(Reduction("counts", zero, _Counts.add, 8 * int(starts[-1]))).rows
    n_rows = int(counts[: starts[1]].sum())
    panel = Panel(starts, counts, n_rows, objective.data.memory, new_shelf)
    found = Projection.of(rows, panel, _CLOSER * settings.tol, Settings.max_iter, [np.arange(d)])
    theta = np.zeros((1, objective.n_features + 1))
    theta[:, :d] = found.equations.factorise(np.zeros(d))[1]
    values = found.step.values(theta[0, :d])
    for own, first in zip(terms, starts.tolist(), strict=False):
        theta[0, own] = values[first + 1 :][: own.stop - own.start] - values[first]
        theta[0, -1] += values[first]
    return Iterate(theta)


def _as_levels(firsts: Indices, starts: Indices, tile: Tile) -> Tile:
    """Give the rows their levels in place of their terms. A reference is its category's first."""
    assert isinstance(tile.S, Codes)
    numbers = _levels(tile.S.columns, firsts, starts)
    return replace(tile, schema=_numbers(tile.schema), S=None).with_extra(LEVELS, numbers)


def _numbers(schema: Schema) -> Schema:
    return schema.changed(n_features=schema.n_dense, n_sparse=0, row_entries=0, category_sizes=())


@kernel
def _levels(terms: Array, firsts: Indices, starts: Indices) -> Numbers:
    numbers = np.empty(terms.shape[::-1], np.uint32)
    for k in range(len(terms)):
        own, before, start = terms[len(terms) - 1 - k], firsts[k] - 1, starts[k]
        for i in range(len(own)):
            numbers[i, k] = max(own[i] - before, 0) + start
    return numbers


@kernel
def _count(numbers: Numbers, rows: Positions, counts: Array) -> None:
    for k in range(numbers.shape[1]):
        for t in range(len(rows)):
            counts[numbers[rows[t], k]] += 1
