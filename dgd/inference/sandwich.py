"""The pass behind robust standard errors: the second moments of the rows' scores.

A row's score is w·loss′·[x − centre, 1], seen along some directions.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.families.base import Loss
from dgd.rows.products import project
from dgd.rows.tile import Floats, Tile
from dgd.stats.curvature import derivatives, reweighed
from dgd.stats.metrics import Averages, Measures
from dgd.stats.moments import DiagonalMoments

Keys = NDArray[np.uint64]
NO_LIMIT = 2**64


@dataclass(frozen=True)
class Scores:
    loss: Loss
    theta: Floats
    measures: Measures
    centre: Floats
    directions: Floats | None  # (features + 1, any); None leaves the rows as they are
    root: Floats | None = None  # of the inverse Hessian, to divide each score by 1 − leverage


@dataclass
class Evidence:
    """What a summary needs to know of the training rows."""

    meat: Any  # None, `Products`, `Clusters`, or moments of the rows weighted by score²
    averages: Averages = field(default_factory=Averages)
    target: DiagonalMoments = field(default_factory=lambda: DiagonalMoments.zero(0, 1))
    log_weight: float = 0.0

    def add(self, tile: Tile, scores: Scores) -> None:
        derived, w = derivatives(tile, scores.loss, scores.theta), tile.active(tile.weights)
        self.averages.add_rows(tile, derived, scores.measures)
        self.target.add(replace(tile, X=np.empty((len(tile.X), 0), tile.X.dtype), S=None))
        self.log_weight += float(np.log(w).sum()) if tile.schema.weighted else 0.0
        pull = w * derived[1]
        if scores.root is not None:
            pull /= _room(tile, scores, w * derived[2])
        if scores.directions is not None:
            first = 0
            for piece in tile.pieces(8 * scores.directions.shape[1]):
                rows = project(piece, scores.centre, scores.directions)
                rows *= pull[first : (first := first + len(piece)), None]
                keys = piece.extras.get("group")
                self.meat.add(rows, keys if keys is None else piece.active(keys))
        elif self.meat is not None:
            weighted = reweighed(tile, pull * pull / w)
            if len(weighted := weighted.select(weighted.active(weighted.weights) > 0)):
                self.meat.add(weighted)

    def merge(self, other: Self) -> None:
        if self.meat is not None:
            self.meat.merge(other.meat)
        self.averages.merge(other.averages)
        self.target.merge(other.target)
        self.log_weight += other.log_weight


@dataclass
class Products:
    total: Any = 0.0

    def add(self, rows: Floats, keys: object) -> None:
        self.total += rows.T @ rows

    def merge(self, other: Self) -> None:
        self.total += other.total


@dataclass
class Clusters:
    """The sum of the scores of each cluster whose key is from `first` and below `limit`.

    The limit comes down as far as it must to keep `most` clusters. Another pass goes on from it.
    """

    first: int
    most: int
    limit: int = NO_LIMIT
    parts: list[tuple[Keys, Floats]] = field(default_factory=list)
    size: int = 0

    def add(self, rows: Floats, keys: Keys) -> None:
        wanted = (keys >= self.first) & (keys < self.limit)
        self._take([_summed(keys[wanted], rows[wanted])])

    def merge(self, other: Self) -> None:
        self.limit = min(self.limit, other.limit)
        self._take(other.parts)

    def sums(self) -> Floats:
        keys, rows = _summed(*map(np.concatenate, zip(*self.parts, strict=True)))
        if len(keys) > self.most:
            self.limit = min(self.limit, int(keys[self.most]))
        below = keys < self.limit
        self.parts, self.size = [(keys[below], rows[below])], int(below.sum())
        return self.parts[0][1]

    def _take(self, parts: list[tuple[Keys, Floats]]) -> None:
        self.parts += parts
        self.size += sum(len(keys) for keys, _ in parts)
        if self.parts and self.size > 2 * len(self.parts[0][0]) + 1000:
            self.sums()


def _summed(keys: Keys, rows: Floats) -> tuple[Keys, Floats]:
    from scipy.sparse import csc_array

    distinct, which = np.unique(keys, return_inverse=True)
    members = csc_array(
        (np.ones(len(keys)), which, np.arange(len(keys) + 1)), (len(distinct), len(keys))
    )
    return distinct, members @ rows


def _room(tile: Tile, scores: Scores, weights: Floats) -> Floats:
    """1 − leverage."""
    assert scores.root is not None
    whitened = (
        project(p, scores.centre, scores.root) for p in tile.pieces(8 * scores.root.shape[1])
    )
    room = 1 - weights * np.concatenate([np.einsum("ij,ij->i", Z, Z) for Z in whitened])
    if room.min() < 1e-9:
        place = tile.schema.place(tile.row_numbers()[room.argmin()])
        raise DataError(
            f"HC3 is undefined: {place} has leverage 1, as the only row of a level has. "
            "Use cov_type='HC1', or leave the row out."
        )
    return room
