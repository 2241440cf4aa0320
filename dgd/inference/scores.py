"""The pass behind standard errors: sums over the training rows, and over their scores.

A row's score is w·loss′·[x − centre, 1], seen along some directions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.errors import DataError
from dgd.families.base import Family
from dgd.inference.groups import role_of
from dgd.inference.hessian import row_squares
from dgd.inference.request import Request
from dgd.inference.support import Support
from dgd.jit import kernel
from dgd.rows import Floats, Reduction, Schema, Tile
from dgd.rows.products import add_rows, project
from dgd.solvers.objective import Objective
from dgd.stats.gradient import derivatives
from dgd.stats.metrics import Averages
from dgd.stats.moments import DiagonalMoments, sum_of_logs
from dgd.values.keys import Keys


@dataclass(frozen=True)
class ScoreFunction:
    """How to find each row's score."""

    request: Request
    theta: Floats
    centre: Floats
    directions: Floats  # (features + 1, any)
    root: Floats | None = None  # of the inverse Hessian, to divide each score by 1 − leverage

    @property
    def width(self) -> int:
        """The entries of a score. Under balanced classes a last one is w, signed by the class."""
        return self.directions.shape[1] + self.request.balanced

    def sample_weights(self, tile: Tile) -> Floats:
        """Return the active rows' weights without their classes' weights."""
        w, by_class = tile.active(tile.weights), self.request.class_weights
        return w if by_class is None else w / by_class[tile.active(tile.target(0)).astype(np.intp)]

    def marked(self, tile: Tile, slope: Floats, curvature: Floats) -> Tile:
        """Return the tile with the extras "slope" and "factor", which takes the place of w."""
        w = factor = tile.active(tile.weights)
        copies = self.sample_weights(tile) if self.request.frequency else 1.0
        if self.root is not None:
            factor = w / _one_minus_leverage(tile, self.centre, self.root, w / copies * curvature)
        if self.request.frequency and not self.request.clustered:
            factor = factor / np.sqrt(copies)  # their scores are squared before they are summed
        for role, values in ("factor", factor), ("slope", slope):
            tile = tile.with_active_extra(role, values)
        return tile

    def cluster_keys(self, tile: Tile) -> list[Keys]:
        """Return the active rows' keys, for each way of clustering."""
        return [tile.active(tile.extras[role_of(way)]) for way in self.request.ways]

    def units(self, tile: Tile) -> list[tuple[Keys, Keys]]:
        """Return the first and last key of the independent units in each active row, by way."""
        if self.request.clustered:
            return [(keys, keys) for keys in self.cluster_keys(tile)]
        keys = tile.row_numbers().view(np.uint64)
        return [(keys, keys + (self.sample_weights(tile) > 1) if self.request.frequency else keys)]

    def of(self, tile: Tile) -> Iterator[tuple[Tile, Floats]]:
        """Yield pieces of a `marked` tile, each with its rows' scores."""
        for piece in tile.pieces(8 * self.width):
            factor, slope = (piece.active(piece.extras[role]) for role in ("factor", "slope"))
            rows = project(piece, self.centre, self.directions)
            _scale(rows, factor * slope)
            if self.request.balanced:
                rows = np.column_stack([rows, factor * (2 * piece.active(piece.target(0)) - 1)])
            yield piece, rows


@dataclass
class Evidence:
    """What a summary needs to know of the training rows."""

    meat: Any  # the total of another reduction, or None
    supports: list[Support]  # with a meat: one for each way of clustering, or one for the rows
    averages: Averages
    gradients: Floats  # the sum of all rows' scores, and that of the second class's, if needed
    target: DiagonalMoments = field(default_factory=lambda: DiagonalMoments.zero(0, 1))
    pearson: float = 0.0
    sample_weight: float = 0.0
    log_weight: float = 0.0

    @classmethod
    def zero(
        cls, family: Family, schema: Schema, meat: Reduction[Any, Any] | None, n_ways: int
    ) -> Self:
        supports = [Support.zero(schema) for _ in range(max(n_ways, 1) if meat else 0)]
        gradients = np.zeros((2, schema.n_features + 1))
        return cls(meat and meat.start(), supports, Averages(family), gradients)

    def add(self, tile: Tile, scores: ScoreFunction, meat: Reduction[Any, Any] | None) -> None:
        _, slope, curvature = derived = derivatives(tile, self.averages.family, scores.theta)
        residuals, own = tile.active(tile.weights) * slope, scores.sample_weights(tile)
        self.averages.add_derivatives(tile, derived)
        self.target.add(replace(tile, X=np.empty((len(tile.X), 0), tile.X.dtype), S=None))
        if self.averages.family.residual_loss:  # twice the loss, as robust ones have no variance
            self.pearson += 2 * float(tile.active(tile.weights) @ derived[0])
        else:
            self.pearson += float(residuals @ (slope / np.maximum(curvature, np.finfo(float).tiny)))
        self.sample_weight += float(own.sum()) if tile.schema.weighted else len(tile)
        self.log_weight += sum_of_logs(own) if tile.schema.weighted else 0.0
        if scores.request.needs_rows:
            _add_scores(tile, scores.centre, residuals, self.gradients[0])
        if scores.request.balanced:
            second = residuals * tile.active(tile.target(0))
            _add_scores(tile, scores.centre, second, self.gradients[1])
        if meat:
            for support, keys in zip(self.supports, scores.units(tile), strict=True):
                support.add(tile, *keys)
            meat.add(self.meat, scores.marked(tile, slope, curvature))

    def merge(self, other: Self) -> None:
        if self.supports:
            self.meat.merge(other.meat)
        for support, others in zip(self.supports, other.supports, strict=True):
            support.merge(others)
        self.averages.merge(other.averages)
        self.target.merge(other.target)
        self.gradients += other.gradients
        self.pearson += other.pearson
        self.sample_weight += other.sample_weight
        self.log_weight += other.log_weight


def gather(
    objective: Objective, scores: ScoreFunction, meat: Reduction[Any, Any] | None = None
) -> Evidence:
    """Make one pass. `meat` gets each tile as `scores` marks it."""
    n_ways = len(scores.request.ways)
    start = partial(Evidence.zero, objective.family, objective.schema, meat, n_ways)
    add = partial(Evidence.add, scores=scores, meat=meat)
    support_bytes = 32 * objective.n_features * max(n_ways, 1)
    nbytes = 16 * objective.n_features + (meat.nbytes + support_bytes if meat else 0)
    evidence = objective.reduce(Reduction("summary", start, add, nbytes))
    # Centring would fill sparse columns, so it is done to their sums.
    gradients, d = evidence.gradients.copy(), objective.schema.n_dense
    gradients[:, d:-1] -= np.outer(gradients[:, -1], scores.centre[d:])
    return replace(evidence, gradients=gradients)


@kernel
def _scale(rows: Floats, factors: Floats) -> None:
    """Multiply each row by its factor. numpy is slow to broadcast along short rows."""
    for i in range(len(rows)):
        factor = factors[i]
        for j in range(rows.shape[1]):
            rows[i, j] *= factor


def _add_scores(tile: Tile, centre: Floats, residuals: Floats, total: Floats) -> None:
    add_rows(tile.X, tile.S, tile.rows, centre[: tile.X.shape[1]], residuals, total)
    total[-1] += residuals.sum()


def _one_minus_leverage(tile: Tile, centre: Floats, root: Floats, weights: Floats) -> Floats:
    room = 1 - weights * squared_norms(tile, centre, root)
    if room.min() < 1e-9:
        place = tile.schema.place(tile.row_numbers()[room.argmin()])
        raise DataError(
            f"HC3 is undefined: {place} has leverage 1, as the only row of a level has. "
            "Use cov_type='HC1', or leave the row out."
        )
    return room


def squared_norms(tile: Tile, centre: Floats, root: Floats) -> Floats:
    """Return ‖[x − centre, 1]·root‖² for each active row."""
    parts = (project(piece, centre, root) for piece in tile.pieces(8 * root.shape[1]))
    return np.concatenate([row_squares(Z) for Z in parts])
