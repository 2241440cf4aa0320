"""Solve DᵀWD·a = b for the effects, from the table of pairs and without a pass.

The block of the largest effect is diagonal, so it is eliminated. Conjugate gradients solve the
Schur complement that is left, which is never formed. Its diagonal preconditions them, and once
that proves slow, each effect's own block does: the Laplacian of the links between its levels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.jit import LANES, add_lanes, inlined_kernel, kernel, lanes_at, zero_lanes
from dgd.rows import Array, Floats
from dgd.solvers.absorbed.lanes import add_scaled, dots
from dgd.solvers.absorbed.laplacian import NEGLIGIBLE, Laplacian, edges_of, joined, root
from dgd.solvers.absorbed.pairs import Numbers, Part
from dgd.solvers.absorbed.table import Panel, Table
from dgd.stats.moments import reciprocal

Operator = Callable[[Floats], Floats]
Allowed = Callable[[Floats], Floats]  # from the squares explained so far, the error's

_SLOW = 0.1  # an iteration leaves more than this share of the squared error
_STALE = 4  # a factor by which the weight of a level has changed
_FEW_LEVELS = 32  # conjugate gradients need no more iterations than that
_INNER_ERROR, _INNER_ITERATIONS = 1e-3, 30
_EDGE_BYTES = 80  # with its share of the factor
_DENSITIES = 8, 64  # the edges for each level that there is room for: at least, and at most
_SLAB = 2**12
_NONE = 2**32 - 1


@dataclass(frozen=True)
class Blocks:
    """The Laplacians of the smaller effects, and the levels' weights that they were made for."""

    laplacians: list[tuple[slice, Laplacian]]
    diagonal: Floats

    def suit(self, diagonal: Floats) -> bool:
        """Tell whether they will do for other weights."""
        low, high = np.minimum(diagonal, self.diagonal), np.maximum(diagonal, self.diagonal)
        return bool((high <= _STALE * low).all())


class Schur:
    """`diagonal` has the weight of each level."""

    def __init__(
        self, panel: Panel, table: Table, diagonal: Floats, known: Blocks | None = None
    ) -> None:
        """`known` are the `blocks` of the same rows under other weights."""
        self._panel, self._table, self._diagonal = panel, table, diagonal
        self.blocks = known if known is None or known.suit(diagonal) else self._blocks()
        self._n = n = int(panel.starts[1])
        self._inverse = reciprocal(diagonal[:n])
        self.n_iter, self.converged = 0, True

    def solve(self, sums: Floats, squares: Floats, floor: Floats, tol: float, most: int) -> Floats:
        """Overwrite the first columns of `sums` by their solutions. The rest only pad its rows.

        The error's weighted squares are within tol² of what is left of the column's own `squares`
        (or, if that is 0, of what is explained), or within its `floor`. No column gets over `most`
        iterations. Return what the effects explain of the columns' Gram matrix.
        """
        n, m, rest = self._n, len(squares), np.zeros_like(sums[self._n :])
        sums[:, m:] = 0.0
        explained = np.zeros((sums.shape[1],) * 2)
        for first in range(0, n, _SLAB):
            slab = sums[first : min(first + _SLAB, n)]
            explained += slab.T * self._inverse[first : first + _SLAB] @ slab
        left = np.pad(squares, pad := (0, sums.shape[1] - m)) - explained.diagonal()
        for block in range(0, m if len(rest) else 0, LANES):
            own = slice(block, block + LANES)
            pass_on = partial(_pass_on, sums, block, self._inverse)
            right_sides = self._table.add_to(sums[n:, own].copy(), pass_on, n)
            allowed = partial(_allowed, left[own], np.pad(floor, pad)[own], tol)
            solution, residuals = self._iterate(right_sides, allowed, most)
            # With the residuals, the solution's error enters the Gram matrix only squared.
            sums[n:, own], rest[:, own] = solution, right_sides + residuals
            list(self._table.map(partial(_take_rows, solution, n, sums, block), n))
        sums[:n] *= self._inverse[:, None]
        explained = (explained + sums[n:].T @ rest)[:m, :m]
        return (explained + explained.T) / 2

    def normalise(self, values: Floats) -> None:
        """Give each smaller effect a mean of zero in each set of levels that the largest links."""
        starts, n, counts = self._panel.starts, self._n, self._panel.counts
        effects = np.repeat(np.arange(len(starts) - 2, dtype=np.uint32), np.diff(starts[1:]))
        roots = np.arange(len(effects), dtype=np.uint32)
        anchors = np.full((n, len(starts) - 2), _NONE, np.uint32)
        for part in self._table.map(lambda part: part, n):
            _unite(part, n, effects, roots, anchors)
        _flatten(roots)
        sums, sizes = (np.bincount(roots, counts[n:] * each) for each in (values[n:], 1))
        means = (sums / np.maximum(sizes, 1))[roots]
        values[n:] -= means
        _add_anchored(means, anchors, values)

    def _iterate(self, right_sides: Floats, allowed: Allowed, most: int) -> tuple[Floats, Floats]:
        descent = _Conjugate(self._times, self._precondition, right_sides)
        while (active := descent.squares > allowed(descent.explained)).any():
            if descent.n_iter >= most:
                self.converged = False
                break
            before = descent.squares
            descent.step(active)
            if not self.blocks and (descent.squares > _SLOW * before)[active].any():
                self.blocks = self._blocks()
                if self.blocks.laplacians:
                    descent.restart()
        self.n_iter = max(self.n_iter, descent.n_iter)
        return descent.solution, descent.residuals

    def _times(self, values: Floats) -> Floats:
        own = self._diagonal[self._n :, None] * values
        return self._table.add_to(own, partial(_add_product, values, self._inverse))

    def _precondition(self, residuals: Floats) -> Floats:
        result = residuals * self._scale[:, None]
        for own, laplacian in self.blocks.laplacians if self.blocks else ():
            inner = _Conjugate(laplacian.times, laplacian.approximate, residuals[own])
            for _ in range(_INNER_ITERATIONS):
                if not (active := inner.squares > _INNER_ERROR * inner.explained).any():
                    break
                inner.step(active)
            result[own] = inner.solution
        return result

    @cached_property
    def _scale(self) -> Floats:
        """The inverse of the diagonal, and 0 for a level that is linked to no other."""
        weights = self._diagonal[self._n :]
        diagonal = self._table.add_to(0 * weights, partial(_add_links, self._inverse), self._n)
        return reciprocal(diagonal * (diagonal > NEGLIGIBLE * weights))

    def _blocks(self) -> Blocks:
        starts, found = self._panel.starts.tolist(), []
        n = starts[1]
        density = np.clip(self._panel.memory // 2 // _EDGE_BYTES // (starts[-1] - n), *_DENSITIES)
        for levels in map(range, starts[1:], starts[2:]):
            if len(levels) > _FEW_LEVELS:
                parts = self._table.map(
                    partial(edges_of, levels=levels, diagonal=self._diagonal), n
                )
                graph = joined(parts, len(levels), int(density) * len(levels))
                laplacian = Laplacian.of(graph, self._diagonal[levels.start : levels.stop])
                found.append((slice(levels.start - n, levels.stop - n), laplacian))
        return Blocks(found, self._diagonal)


def _allowed(left: Floats, floor: Floats, tol: float, explained: Floats) -> Floats:
    return np.maximum(tol**2 * np.abs(left - explained), floor)


class _Conjugate:
    """Flexible conjugate gradients for each column, which allow the preconditioner to vary."""

    def __init__(self, times: Operator, precondition: Operator, right_sides: Floats) -> None:
        self._times, self._precondition, self.residuals = times, precondition, right_sides.copy()
        self.solution, self.explained, self.n_iter = np.zeros_like(right_sides), np.zeros(LANES), 0
        self.restart()

    def restart(self) -> None:
        self._direction = self._precondition(self.residuals)
        self.squares = dots(self.residuals, self._direction)  # about those of the error

    def step(self, active: NDArray[np.bool_]) -> None:
        product = self._times(self._direction)
        inverse = reciprocal(dots(self._direction, product)) * active
        length = self.squares * inverse
        add_scaled(self.solution, length, self._direction)
        add_scaled(self.residuals, -length, product)
        self.explained += length * self.squares
        self.n_iter += 1
        direction = self._precondition(self.residuals)
        # A direction without curvature is rounding error, so its column is done.
        self.squares = dots(self.residuals, direction) * (inverse > 0)
        add_scaled(direction, -dots(direction, product) * inverse, self._direction)
        self._direction = direction


@kernel
def _add_product(values: Floats, inverse: Floats, part: Part, result: Floats) -> None:
    """Add a part's share of the product with the Schur complement."""
    (first, starts, columns, weights), n = part, len(inverse)
    for row in range(len(starts) - 1):
        level, entries = first + row, range(starts[row], starts[row + 1])
        total = _row_times(entries, columns, weights, values, n)
        if level < n:
            spread = -inverse[level] * total
        else:
            add_lanes(result, LANES * (level - n), total)
            spread = lanes_at(values, LANES * (level - n))
        for at in entries:
            add_lanes(result, LANES * (columns[at] - n), weights[at] * spread)


@inlined_kernel
def _row_times(entries: range, columns: Numbers, weights: Array, values: Floats, n: int) -> Any:
    total = zero_lanes()
    for at in entries:
        total += weights[at] * lanes_at(values, LANES * (columns[at] - n))
    return total


@kernel
def _pass_on(sums: Floats, block: int, inverse: Floats, part: Part, result: Floats) -> None:
    """Add what eliminating a part's levels does to the right sides of the others."""
    (first, starts, columns, weights), n = part, len(inverse)
    for row in range(len(starts) - 1):
        own = -inverse[first + row] * lanes_at(sums, (first + row) * sums.shape[1] + block)
        for at in range(starts[row], starts[row + 1]):
            add_lanes(result, LANES * (columns[at] - n), weights[at] * own)


@kernel
def _take_rows(solution: Floats, n: int, sums: Floats, block: int, part: Part) -> None:
    first, starts, columns, weights = part
    for row in range(len(starts) - 1):
        total = _row_times(range(starts[row], starts[row + 1]), columns, weights, solution, n)
        add_lanes(sums, (first + row) * sums.shape[1] + block, -1.0 * total)


@kernel
def _add_links(inverse: Floats, part: Part, result: Floats) -> None:
    """Add a part's share of the diagonal of the Schur complement."""
    (first, starts, columns, weights), n = part, len(inverse)
    for row in range(len(starts) - 1):
        scale = inverse[first + row]
        for at in range(starts[row], starts[row + 1]):
            result[np.uint64(columns[at] - n)] += weights[at] * (1 - weights[at] * scale)


@kernel
def _unite(part: Part, n: int, effects: Numbers, parents: Numbers, anchors: Numbers) -> None:
    """Join the levels of one effect that share a row, and note one of them as the row's anchor."""
    start, starts, columns, _ = part
    for row in range(len(starts) - 1):
        level = np.uint64(start + row)
        for at in range(starts[row], starts[row + 1]):
            own = np.uint32(columns[at] - n)
            anchor = anchors[level, effects[own]]
            if anchor == _NONE:
                anchors[level, effects[own]] = own
            elif parents[anchor] != parents[own]:
                first, second = root(parents, anchor), root(parents, own)
                parents[max(first, second)] = min(first, second)


@kernel
def _flatten(parents: Numbers) -> None:
    for level in range(len(parents)):  # a parent comes before its children
        parents[level] = parents[parents[level]]


@kernel
def _add_anchored(means: Floats, anchors: Numbers, values: Floats) -> None:
    for level in range(len(anchors)):
        for k in range(anchors.shape[1]):
            if anchors[level, k] != _NONE:
                values[level] += means[anchors[level, k]]
