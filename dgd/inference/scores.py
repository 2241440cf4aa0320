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
from dgd.inference.hessian import row_squares
from dgd.inference.request import Request
from dgd.inference.support import Keys, Support
from dgd.rows import Floats, Reduction, Schema, Tile
from dgd.rows.products import add_rows, project
from dgd.solvers.objective import Objective
from dgd.stats.gradient import derivatives
from dgd.stats.metrics import Averages
from dgd.stats.moments import DiagonalMoments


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

    def keys(self, tile: Tile) -> tuple[Keys, Keys]:
        """Return the first and last key of the independent units in each active row."""
        if self.request.clustered:
            keys = tile.active(tile.extras["group"])
            return keys, keys
        keys = tile.row_numbers().view(np.uint64)
        return keys, keys + (self.sample_weights(tile) > 1) if self.request.frequency else keys

    def of(self, tile: Tile) -> Iterator[tuple[Tile, Floats]]:
        """Yield pieces of a `marked` tile, each with its rows' scores."""
        for piece in tile.pieces(8 * self.width):
            factor, slope = (piece.active(piece.extras[role]) for role in ("factor", "slope"))
            rows = project(piece, self.centre, self.directions)
            rows *= (factor * slope)[:, None]
            if self.request.balanced:
                rows = np.column_stack([rows, factor * (2 * piece.active(piece.target(0)) - 1)])
            yield piece, rows


@dataclass
class Evidence:
    """What a summary needs to know of the training rows."""

    meat: Any  # the total of another reduction, or None
    support: Support | None  # with a meat
    averages: Averages
    gradients: Floats  # the sum of all rows' scores, and that of the second class's, if needed
    target: DiagonalMoments = field(default_factory=lambda: DiagonalMoments.zero(0, 1))
    pearson: float = 0.0
    sample_weight: float = 0.0
    log_weight: float = 0.0

    @classmethod
    def zero(cls, family: Family, schema: Schema, meat: Reduction[Any, Any] | None) -> Self:
        total, support = (meat.start(), Support.zero(schema)) if meat else (None, None)
        return cls(total, support, Averages(family), np.zeros((2, schema.n_features + 1)))

    def add(self, tile: Tile, scores: ScoreFunction, meat: Reduction[Any, Any] | None) -> None:
        _, slope, curvature = derived = derivatives(tile, self.averages.family, scores.theta)
        residuals, own = tile.active(tile.weights) * slope, scores.sample_weights(tile)
        self.averages.add_derivatives(tile, derived)
        self.target.add(replace(tile, X=np.empty((len(tile.X), 0), tile.X.dtype), S=None))
        if (
            self.averages.family.residual_loss
        ):  # the same for least squares; others have no variance
            self.pearson += 2 * float(tile.active(tile.weights) @ derived[0])
        else:
            self.pearson += float(residuals @ (slope / np.maximum(curvature, np.finfo(float).tiny)))
        self.sample_weight += float(own.sum()) if tile.schema.weighted else len(tile)
        self.log_weight += float(np.log(own).sum()) if tile.schema.weighted else 0.0
        if scores.request.needs_rows:
            _add_scores(tile, scores.centre, residuals, self.gradients[0])
        if scores.request.balanced:
            second = residuals * tile.active(tile.target(0))
            _add_scores(tile, scores.centre, second, self.gradients[1])
        if meat and self.support:
            self.support.add(tile, *scores.keys(tile))
            meat.add(self.meat, scores.marked(tile, slope, curvature))

    def merge(self, other: Self) -> None:
        if self.support and other.support:
            self.meat.merge(other.meat)
            self.support.merge(other.support)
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
    start = partial(Evidence.zero, objective.family, objective.schema, meat)
    add = partial(Evidence.add, scores=scores, meat=meat)
    nbytes = 16 * objective.n_features + (meat.nbytes + 32 * objective.n_features if meat else 0)
    evidence = objective.reduce(Reduction("summary", start, add, nbytes))
    # Centring would fill sparse columns, so it is done to their sums.
    gradients, d = evidence.gradients.copy(), objective.schema.n_dense
    gradients[:, d:-1] -= np.outer(gradients[:, -1], scores.centre[d:])
    return replace(evidence, gradients=gradients)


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
