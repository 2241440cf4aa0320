"""Least squares with absorbed effects, by the theorem of Frisch, Waugh and Lovell.

One pass sums each column by level, and gathers the table of pairs. The effects on all columns
follow from those in memory. What they leave of the columns is fitted as any rows are, and an error
in the effects enters that only squared.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from dgd.errors import DoesNotFit, format_bytes
from dgd.jit import kernel, prefetch, strict_kernel
from dgd.rows import Array, Floats, Indices, Positions, Reduction, Schema, Step, Tile
from dgd.rows.schema import DOUBLE
from dgd.rows.tile import LEVELS, OFFSET
from dgd.solvers.absorbed.pairs import Numbers
from dgd.solvers.absorbed.schur import Schur
from dgd.solvers.absorbed.table import Panel
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON
from dgd.stats.moments import DiagonalMoments, Scatter, Triangle, reciprocal

Marks = NDArray[np.bool_]

FLOOR = 1e-22  # the share of a column's squares below which an error is lost in rounding
_DOUBTFUL = 1e-6  # the share of them that is so little to have left that a second round is due
_LEFT_OVER = 1e-12  # of an absorbed column's spread, after that
_ROOM = 2**28  # for the sums of the levels, whatever the budget
_AHEAD = 16


def require_room(n_levels: int, n_terms: int, memory: int) -> None:
    if (needed := 8 * n_levels * (n_terms + 2)) > max(memory, _ROOM):
        raise DoesNotFit(
            f"Absorbing {n_levels:,} levels from {n_terms:,} terms needs {format_bytes(needed)}, "
            f"but dgd.memory is {format_bytes(memory)}. Absorb any large category too, by moving "
            "it behind the |, or raise dgd.memory."
        )


@dataclass(frozen=True)
class Partialled(Step):
    """Takes the effects from dense rows. `effects` has a column for each term, and one for y.

    `in_margin` adds the last column to the offset instead. `dropped` terms become zero.
    """

    effects: Floats
    dropped: Marks
    in_margin: bool = False
    is_bulky = True

    def __call__(self, tile: Tile) -> Tile:
        X, own = _partialled(tile.X, tile.rows, tile.extras[LEVELS], self.effects)
        X[:, self.dropped] = 0.0
        tile = tile.with_features(self.schema_after(tile.schema), X)
        if not self.in_margin:
            return replace(tile, y=tile.y - own[:, None])
        return tile.with_extra(OFFSET, own if tile.offset is None else own + tile.offset)

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(dtype=DOUBLE)


@dataclass
class LevelSums:
    """For each level Σ w, and then Σ w·z for each column z of [X, y]."""

    sums: Floats

    @classmethod
    def reduction(cls, n_levels: int, n_terms: int) -> "Reduction[LevelSums]":
        shape = n_levels, n_terms + 2
        return Reduction("sums", partial(cls.zero, shape), cls.add, 8 * n_levels * shape[1])

    @classmethod
    def zero(cls, shape: tuple[int, int]) -> Self:
        return cls(np.zeros(shape))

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
    raw: DiagonalMoments  # of [X, y] as they were

    @classmethod
    def of(
        cls, objective: Objective, panel: Panel, tol: float, most: int, orders: Sequence[Indices]
    ) -> Self:
        """Make two passes, or four if the effects leave very little of some mixture of columns.

        A term is dropped if the effects explain it: alone, or with those before it in any of the
        `orders`.
        """
        p = objective.n_features
        by_level = LevelSums.reduction(len(panel.counts), p)
        diagonal = Reduction("", partial(DiagonalMoments.zero, p, 1), DiagonalMoments.add)
        table, (found, raw) = panel.gather(objective, [by_level, diagonal])
        schur = Schur(panel, table(), found.sums[:, 0].copy())
        effects, squares = found.sums[:, 1:], uncentred_squares(raw)
        schur.solve(effects, squares, FLOOR * squares, tol, most)
        step = Partialled(effects, np.zeros(p, bool))
        equations = normal.gather(view := objective.through(step))
        if _least_share(equations.moments, squares) > _DOUBTFUL:
            return cls(view, equations, step, schur, raw)
        left, more = uncentred_squares(equations.moments), view.reduce(by_level).sums[:, 1:]
        schur.solve(more, left, FLOOR * left, 1e-6 * tol, most)
        effects += more
        triangle = normal.by_qr(view, equations).moments
        assert isinstance(triangle, Triangle)
        noise = 64 * EPSILON * np.sqrt(squares) + _LEFT_OVER * np.sqrt(raw.squares)
        step = replace(step, dropped=_explained(_rows_of(triangle), noise[:p], orders))
        kept = np.append(~step.dropped, True)
        means = replace(
            triangle.means,
            shift=triangle.means.shift * kept,
            remainder=triangle.means.remainder * kept,
        )
        X, y = np.hsplit(triangle.factor * kept, [p])
        equations = replace(equations, moments=Triangle.of_rows(means, X, y, triangle.log_weight))
        return cls(objective.through(step), equations, step, schur, raw)


def uncentred_squares(moments: Any) -> Floats:
    return moments.squares + moments.means.weight * moments.means.values**2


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


@strict_kernel
def _partialled(
    X: Array, rows: Positions, numbers: Numbers, effects: Floats
) -> tuple[Floats, Floats]:
    """Return the rows less their effects, and the sum of the effects' last column."""
    (n, p), address = (len(rows), X.shape[1]), np.int64(effects.ctypes.data)
    result, last = np.empty((n, p)), np.zeros(n)
    for k in range(numbers.shape[1]):
        for t in range(n):
            prefetch(
                address + effects.strides[0] * np.int64(numbers[rows[min(t + _AHEAD, n - 1)], k])
            )
            i = rows[t]
            level = numbers[i, k]
            for j in range(p):
                result[t, j] = (result[t, j] if k else X[i, j]) - effects[level, j]
            last[t] += effects[level, p]
    return result, last


@kernel
def _add_by_level(
    X: Array, y: Floats, w: Floats, rows: Positions, numbers: Numbers, sums: Floats
) -> None:
    (n, p), address = (len(rows), X.shape[1]), np.int64(sums.ctypes.data)
    for t in range(n):
        i, ahead = rows[t], rows[min(t + _AHEAD, n - 1)]
        for k in range(numbers.shape[1]):
            prefetch(address + sums.strides[0] * np.int64(numbers[ahead, k]))
            level = numbers[i, k]
            sums[level, 0] += w[i]
            for j in range(p):
                sums[level, np.uint64(j + 1)] += w[i] * X[i, j]
            sums[level, np.uint64(p + 1)] += w[i] * y[i, 0]
