"""The pass behind standard errors: sums over the training rows, and the meat of the sandwich.

A row's score is w·loss′·[x − centre, 1], seen along some directions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from dgd.errors import DataError
from dgd.families.base import Family
from dgd.rows import Floats, Reduction, Tile, Total
from dgd.rows.products import project
from dgd.solvers.objective import Objective
from dgd.stats.gradient import derivatives
from dgd.stats.means import Centring
from dgd.stats.metrics import Averages
from dgd.stats.moments import DiagonalMoments
from dgd.stats.sparse_moments import moments_reduction

Keys = NDArray[np.uint64]
_NO_LIMIT = 2**64


@dataclass(frozen=True)
class ScoreFunction:
    """How to find each row's score."""

    theta: Floats
    centre: Floats
    directions: Floats  # (features + 1, any)
    root: Floats | None = None  # of the inverse Hessian, to divide each score by 1 − leverage

    def of(self, tile: Tile) -> Iterator[tuple[Tile, Floats]]:
        """Yield pieces of a tile that has the extra "residual", each with its rows' scores."""
        for piece in tile.pieces(8 * self.directions.shape[1]):
            rows = project(piece, self.centre, self.directions)
            rows *= piece.active(piece.extras["residual"])[:, None]
            yield piece, rows


@dataclass
class Evidence:
    """What a summary needs to know of the training rows."""

    meat: Any  # the total of another reduction, or None
    averages: Averages
    target: DiagonalMoments = field(default_factory=lambda: DiagonalMoments.zero(0, 1))
    log_weight: float = 0.0

    @classmethod
    def zero(cls, family: Family, meat: Reduction[Any, Any] | None) -> Self:
        return cls(meat.start() if meat else None, Averages(family))

    def add(self, tile: Tile, scores: ScoreFunction, meat: Reduction[Any, Any] | None) -> None:
        derived = derivatives(tile, self.averages.family, scores.theta)
        w = tile.active(tile.weights)
        self.averages.add_derivatives(tile, derived)
        self.target.add(replace(tile, X=np.empty((len(tile.X), 0), tile.X.dtype), S=None))
        self.log_weight += float(np.log(w).sum()) if tile.schema.weighted else 0.0
        if meat:
            residuals = w * derived[1]
            if scores.root is not None:
                residuals /= _one_minus_leverage(tile, scores.centre, scores.root, w * derived[2])
            stored = np.zeros(len(tile.X))
            stored[tile.rows if len(tile) < len(stored) else ...] = residuals
            meat.add(self.meat, tile.with_extra("residual", stored))

    def merge(self, other: Self) -> None:
        if self.meat is not None:
            self.meat.merge(other.meat)
        self.averages.merge(other.averages)
        self.target.merge(other.target)
        self.log_weight += other.log_weight


def gather(
    objective: Objective, scores: ScoreFunction, meat: Reduction[Any, Any] | None = None
) -> Evidence:
    """Make one pass. `meat` gets each tile with its weighted residuals."""
    start = partial(Evidence.zero, objective.family, meat)
    add = partial(Evidence.add, scores=scores, meat=meat)
    return objective.reduce(Reduction("summary", start, add, meat.nbytes if meat else 0))


def row_meat(objective: Objective, scores: ScoreFunction, mild: bool) -> tuple[Evidence, Floats]:
    """Return Σ score·scoreᵀ. For a `mild` Hessian, it sums rows before it projects them."""
    directions, p = scores.directions, objective.n_features
    if not mild:
        add, nbytes = partial(Products.add, scores=scores), 8 * directions.shape[1] ** 2
        evidence = gather(objective, scores, Reduction("meat", Products, add, nbytes))
        return evidence, evidence.meat.total
    plain = moments_reduction(objective.schema)
    evidence = gather(objective, scores, replace(plain, add=partial(_add_by_residual, plain.add)))
    moments = plain.finalize(evidence.meat)
    gap = Centring(scores.centre).further(moments.means.shift[:p], moments.means.remainder[:p])
    mean = np.append(gap.centre, 1.0) @ directions
    spread = directions[:p].T @ moments.symmetric()[:p, :p] @ directions[:p]
    return evidence, spread + moments.means.weight * np.outer(mean, mean)


def cluster_meat(objective: Objective, scores: ScoreFunction) -> tuple[Evidence, Floats, int]:
    """Return the same for the sums of clusters, and their number. Less memory means more passes."""
    width = scores.directions.shape[1]
    most = max(16, objective.data.memory // 24 // (8 * width + 8))
    nbytes = 4 * min(most, objective.data.layout.n_rows) * 8 * width
    first, count, meat = 0, 0, np.zeros((width, width))
    while first < _NO_LIMIT:
        start, add = partial(Clusters, first, most), partial(Clusters.add, scores=scores)
        evidence = gather(objective, scores, Reduction("meat", start, add, nbytes))
        if not evidence.averages.count:
            break
        sums = evidence.meat.sums()
        meat += sums.T @ sums
        first, count = evidence.meat.limit, count + len(sums)
    return evidence, meat, count


@dataclass
class Products:
    """Σ score·scoreᵀ over rows."""

    total: Any = 0.0

    def add(self, tile: Tile, scores: ScoreFunction) -> None:
        for _, rows in scores.of(tile):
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
    limit: int = _NO_LIMIT
    parts: list[tuple[Keys, Floats]] = field(default_factory=list)
    size: int = 0

    def add(self, tile: Tile, scores: ScoreFunction) -> None:
        for piece, rows in scores.of(tile):
            keys = piece.active(piece.extras["group"])
            wanted = (keys >= self.first) & (keys < self.limit)
            self._take([_summed(keys[wanted], rows[wanted])])

    def merge(self, other: Self) -> None:
        self.limit = min(self.limit, other.limit)
        self._take(other.parts)

    def sums(self) -> Floats:
        """Join the parts, and return one row for each cluster."""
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
    distinct, which = np.unique(keys, return_inverse=True)
    members = csc_array(
        (np.ones(len(keys)), which, np.arange(len(keys) + 1)), (len(distinct), len(keys))
    )
    return distinct, members @ rows


def _add_by_residual(add: Callable[[Total, Tile], None], total: Total, tile: Tile) -> None:
    tile = replace(tile, weight=tile.extras["residual"] ** 2)
    if len(tile := tile.select(tile.active(tile.weights) > 0)):
        add(total, tile)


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
    return np.concatenate([np.einsum("ij,ij->i", Z, Z) for Z in parts])
