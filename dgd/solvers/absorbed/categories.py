"""Start a descent on several large categories from the fit that absorbs them.

Where their levels are weakly linked, conjugate gradients would take hundreds of passes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dgd.rows import Indices, Schema, Tile
from dgd.rows.sparse import Codes
from dgd.rows.tile import LEVELS
from dgd.solvers.absorbed.projection import LevelSums, Projection
from dgd.solvers.absorbed.table import Panel, Shelf
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Iterate, Settings

_CLOSER = 0.1  # than `tol`, so that the descent has only to confirm it


class _OfNumbers(Objective):
    @property
    def schema(self) -> Schema:
        return _numbers(self.data.schema)


def absorbed_start(
    objective: Objective, settings: Settings, new_shelf: Callable[[], Shelf]
) -> Iterate:
    """Return the optimum of least squares whose sparse terms are categories with references."""
    d, terms = objective.schema.n_dense, objective.schema.category_terms[::-1]
    starts = np.cumsum([0, *(own.stop - own.start + 1 for own in terms)])
    firsts = np.array([own.start for own in terms])
    rows = _OfNumbers(**vars(objective)).through(partial(_as_levels, firsts, starts[:-1]))
    counts = rows.through(_unweighted).reduce(LevelSums.reduction(starts[-1], 0)).sums[:, 1]
    n_rows = int(counts[: starts[1]].sum())
    panel = Panel(starts, counts.astype(np.int64), n_rows, objective.data.memory, new_shelf)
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
    numbers = np.empty((len(tile.X), len(firsts)), np.uint32)
    for k, terms in enumerate(tile.S.columns[::-1]):
        numbers[:, k] = np.maximum(terms - np.int32(firsts[k] - 1), 0) + np.int32(starts[k])
    return replace(tile, schema=_numbers(tile.schema), S=None).with_extra(LEVELS, numbers)


def _numbers(schema: Schema) -> Schema:
    return schema.changed(n_features=schema.n_dense, n_sparse=0, row_entries=0, category_sizes=())


def _unweighted(tile: Tile) -> Tile:
    return replace(tile, X=np.empty((len(tile.X), 0)), weight=None)
