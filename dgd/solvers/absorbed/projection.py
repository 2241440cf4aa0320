"""Least squares with absorbed effects, by the theorem of Frisch, Waugh and Lovell.

One pass sums each column by level, and gathers the table of pairs. The effects on all columns
follow from those in memory. What they leave of the columns is fitted as any rows are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from dgd.errors import DoesNotFit, format_bytes
from dgd.jit import LANES, add_lanes, kernel, lanes_at, prefetch, put_lanes, zero_lanes
from dgd.rows import Array, Floats, Indices, Positions, Reduction, Schema, Step, Tile
from dgd.rows.schema import DOUBLE
from dgd.rows.tile import LEVELS, OFFSET
from dgd.solvers.absorbed.lanes import aligned_zeros, padded
from dgd.solvers.absorbed.pairs import Numbers
from dgd.solvers.absorbed.schur import Schur
from dgd.solvers.absorbed.table import Panel
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON, Means
from dgd.stats.moments import Moments, Scatter, Triangle, reciprocal
from dgd.stats.sparse_moments import moments_reduction

Marks = NDArray[np.bool_]

FLOOR = 1e-22  # the share of a column's squares below which an error is lost in rounding
_PLENTY = 1e-3  # a share of them that a difference of moments gives with enough digits
_DOUBTFUL = 1e-6  # one that is so little to have left that a second round is due
_LEFT_OVER = 1e-9  # the error after that, as a share of what the first round left
_ROOM = 2**28  # for the sums of the levels, whatever the budget
_SLAB = 256


def require_room(n_levels: int, n_terms: int, memory: int) -> None:
    if (needed := 8 * n_levels * (n_terms + 2)) > max(memory, _ROOM):
        raise DoesNotFit(
            f"Absorbing {n_levels:,} levels from {n_terms:,} terms needs {format_bytes(needed)}, "
            f"but dgd.memory is {format_bytes(memory)}. Absorb any large category too, by moving "
            "it behind the |, or raise dgd.memory."
        )


@dataclass(frozen=True)
class Partialled(Step):
    """Takes the effects from dense rows. They have a column for each term, one for y, and padding.

    `in_margin` adds those on y to the offset instead. `dropped` terms become zero.
    """

    effects: Floats
    dropped: Marks
    in_margin: bool = False
    is_bulky = True

    def __call__(self, tile: Tile) -> Tile:
        X, own = _partialled(tile.X, tile.rows, tile.extras[LEVELS], self.effects)
        if self.dropped.any():
            X[:, self.dropped] = 0.0
        tile = tile.with_features(self.schema_after(tile.schema), X)
        if not self.in_margin:
            return replace(tile, y=tile.y - own[:, None])
        return tile.with_extra(OFFSET, own if tile.offset is None else own + tile.offset)

    def values(self, coef: Floats) -> Floats:
        """Return each level's effect in the model that has these coefficients."""
        return self.effects @ np.append(-coef, np.eye(self.effects.shape[1] - len(coef))[0])

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(dtype=DOUBLE)


@dataclass
class LevelSums:
    """For each level Σ w·z for each column z of [X, y, 1], and padding."""

    sums: Floats

    @classmethod
    def reduction(cls, n_levels: int, n_terms: int) -> "Reduction[LevelSums]":
        shape = n_levels, padded(n_terms + 2)
        return Reduction("sums", partial(cls.zero, shape), cls.add, 8 * n_levels * shape[1])

    @classmethod
    def zero(cls, shape: tuple[int, int]) -> Self:
        return cls(aligned_zeros(shape))

    def add(self, tile: Tile) -> None:
        _add_by_level(tile.X, tile.y, tile.weights, tile.rows, tile.extras[LEVELS], self.sums)

    def merge(self, other: Self) -> None:
        self.sums += other.sums


@dataclass(frozen=True)
class Projection:
    """A problem of least squares, less what its effects explain."""

    objective: Objective
    equations: Equations
    step: Partialled
    schur: Schur
    raw: Moments  # of [X, y] as they were

    @classmethod
    def of(
        cls, objective: Objective, panel: Panel, tol: float, most: int, orders: Sequence[Indices]
    ) -> Self:
        """Make one pass. Where the effects leave little of a mixture of columns, make two or four.

        A term is dropped if the effects explain it: alone, or with those before it in any of the
        `orders`.
        """
        p = objective.n_features
        by_level = LevelSums.reduction(len(panel.counts), p)
        table, (found, raw) = panel.gather(
            objective, [by_level, moments_reduction(objective.schema)]
        )
        effects, squares = found.sums, _squares(raw)
        schur = Schur(panel, table(), effects[:, p + 1].copy())
        explained = schur.solve(effects, squares, FLOOR * squares, tol, most)
        view = objective.through(step := Partialled(effects, np.zeros(p, bool)))
        mean, means = raw.means.values, _times(raw.means, 0.0)
        left = raw.symmetric() + means.weight * np.outer(mean, mean) - explained
        moments = Moments(means, np.asfortranarray(np.triu(left)), raw.log_weight)
        equations = Equations(moments, p, False)
        if _least_share(moments, squares) <= _PLENTY:
            equations = normal.gather(view)
        if _least_share(equations.moments, squares) > _DOUBTFUL:
            return cls(view, equations, step, schur, raw)
        squares_left, more = _squares(equations.moments), view.reduce(by_level).sums
        schur.solve(more, squares_left, FLOOR * squares_left, 0.0, most)
        effects += more
        triangle = normal.by_qr(view, equations).moments
        assert isinstance(triangle, Triangle)
        noise = 64 * EPSILON * np.sqrt(squares) + _LEFT_OVER * np.sqrt(squares_left)
        step = replace(step, dropped=_explained(_rows_of(triangle), noise[:p], orders))
        kept = np.append(~step.dropped, True)
        means = _times(triangle.means, kept)
        X, y = np.hsplit(triangle.factor * kept, [p])
        equations = replace(equations, moments=Triangle.of_rows(means, X, y, triangle.log_weight))
        return cls(objective.through(step), equations, step, schur, raw)


def _squares(moments: Any) -> Floats:
    """Return each column's sum of squares about 0."""
    return moments.squares + moments.means.weight * moments.means.values**2


def _times(means: Means, factors: Any) -> Means:
    return replace(means, shift=means.shift * factors, remainder=means.remainder * factors)


def _rows_of(triangle: Triangle) -> Floats:
    return np.vstack([triangle.factor, np.sqrt(triangle.means.weight) * triangle.means.values])


def _least_share(moments: Scatter, squares: Floats) -> float:
    """Return the least that is left of a mixture of the columns, as a share of their `squares`."""
    unit = np.sqrt(reciprocal(squares))
    return float(np.linalg.eigvalsh(moments.whole().symmetric() * np.outer(unit, unit))[0])


def _explained(rows: Floats, noise: Floats, orders: Sequence[Indices]) -> Marks:
    """Mark the columns of which those before them leave no more than their errors would."""
    found = np.linalg.norm(rows[:, : len(noise)], axis=0) <= noise
    for order in orders:
        Q, R, basis = np.zeros((len(order), len(rows))), np.zeros((len(order),) * 2), list[int]()
        for j in order[~found[order]].tolist():
            rank, rest = len(basis), rows[:, j]
            R[:, rank] = 0.0
            for _ in range(2):  # Gram and Schmidt's method is exact the second time
                R[:rank, rank] += (inside := Q[:rank] @ rest)
                rest = rest - inside @ Q[:rank]
            mixture = solve_triangular(R[:rank, :rank], R[:rank, rank])
            R[rank, rank] = length = np.linalg.norm(rest)
            if length <= noise[j] + np.abs(mixture) @ noise[basis]:
                found[j] = True
            else:
                Q[rank] = rest / length
                basis.append(j)
    return found


@kernel
def _partialled(
    X: Array, rows: Positions, numbers: Numbers, effects: Floats
) -> tuple[Floats, Floats]:
    """Return the rows less their effects, and the sum of the effects on y."""
    n, p, width = len(rows), X.shape[1], effects.shape[1]
    result, last, sums = np.empty((n, p)), np.empty(n), np.empty((_SLAB, width))
    for first in range(0, n, _SLAB):
        slab, out = rows[first : first + _SLAB], result[first:]
        for at in range(0, sums.size, LANES):
            put_lanes(sums, at, zero_lanes())
        for k in range(numbers.shape[1]):
            for block in range(0, width, LANES):
                for t in range(len(slab)):
                    own = lanes_at(effects, numbers[slab[t], k] * width + block)
                    add_lanes(sums, t * width + block, own)
        for j in range(p):
            for t in range(len(slab)):
                out[t, j] = X[slab[t], j] - sums[t, j]
        for t in range(len(slab)):
            last[np.uint64(first + t)] = sums[t, np.uint64(p)]
    return result, last


@kernel
def _add_by_level(
    X: Array, y: Floats, w: Floats, rows: Positions, numbers: Numbers, sums: Floats
) -> None:
    n, p, width, address = len(rows), X.shape[1], sums.shape[1], np.int64(sums.ctypes.data)
    Z = np.zeros((_SLAB, width))
    for first in range(0, n, _SLAB):
        slab = rows[first : first + _SLAB]
        for j in range(p):
            for t in range(len(slab)):
                Z[t, j] = X[slab[t], j]
        for t in range(len(slab)):
            prefetch(address + 8 * width * numbers[slab[t], 0])
            Z[t, np.uint64(p)], Z[t, np.uint64(p + 1)] = y[slab[t], 0], 1.0
        for k in range(numbers.shape[1]):
            for block in range(0, width, LANES):
                for t in range(len(slab)):
                    own = w[slab[t]] * lanes_at(Z, t * width + block)
                    add_lanes(sums, numbers[slab[t], k] * width + block, own)
