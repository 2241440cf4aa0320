"""Robust and clustered errors: the meat of the sandwich, and the terms that it cannot judge."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.sparse import csc_array

from dgd.errors import DataError
from dgd.inference.hessian import Basis, Factored, Hessian, row_squares
from dgd.inference.scores import Evidence, ScoreFunction, gather
from dgd.inference.support import Keys
from dgd.rows import Floats, Reduction, Tile, Total
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON, Centring
from dgd.stats.moments import reciprocal
from dgd.stats.sparse_moments import moments_reduction

_NO_LIMIT = 2**64
_MILD_CONDITION = 1e8  # up to which the meat can be summed as it is, and whitened afterwards
_MOST_UNSEEN = 0.01  # the share of a term's variance that a sandwich may miss


class Sandwich:
    """Σ score·scoreᵀ over the rows or the clusters, along the directions of a basis."""

    def __init__(
        self, objective: Objective, scores: ScoreFunction, hessian: Hessian, basis: Basis
    ) -> None:
        self._schema, self._hessian, self._basis = objective.schema, hessian, basis
        self._request = request = scores.request
        self._magnification = 1.0  # of the meat's rounding error
        self.n_groups: int | None = None
        self._n_scoring = 0  # clusters that their own terms do not fit perfectly
        if request.cov_type == "HC3":
            assert isinstance(hessian, Factored)
            scores = replace(scores, root=basis.directions if basis.whole else hessian.root())
        sum_up = self._cluster_meat if request.clustered else self._row_meat
        self.evidence, meat = sum_up(objective, scores)
        self._meat = self._within_classes(meat) if request.balanced else meat

    def covariance(self, n: float, df: float) -> Floats:
        """Return the scores' covariance: the meat, corrected for the size of the sample."""
        if (G := self.n_groups) is None:
            return self._meat * (n / df if self._request.cov_type == "HC1" else 1.0)
        if G == 1:
            raise DataError("All rows are in one group. Clustered errors need at least two.")
        assert self.evidence.support
        # Effects that are nested in the clusters take nothing from the clusters' scores.
        nested = self.evidence.support.n_nested(self._schema)
        return self._meat * (G / (G - 1) * (n - 1) / (df + nested))

    def unsupported(self, variances: Floats, n: float) -> tuple[NDArray[np.bool_], Floats]:
        """Mark the terms whose noise the meat misses, and return a θ that mixes the causes.

        Raise if no term is left.
        """
        assert self.evidence.support
        basis, fit_intercept = self._basis, self._hessian.fit_intercept
        blind = self.evidence.support.confined(self._schema, self._hessian, self.n_groups)
        floor, plain = self._rounding(n), basis.plain_variances
        found = (blind[basis.places] != 0) | ((variances <= floor * plain) & (plain > 0))
        if (flat := self._flat_directions(floor)).size:
            leaning = row_squares(basis.B @ flat) > _MOST_UNSEEN * plain
            mixture = basis.directions @ (flat @ np.random.default_rng(0).normal(size=len(flat.T)))
            theta = Centring(self._hessian.centre).uncentred(mixture[None])[0]
            places = basis.places[leaning]
            blind[places] += theta[places] * np.sqrt(self._hessian.means.weight)
            found |= leaning
        found &= ~basis.aliased
        if found.any() and (found | basis.aliased)[not fit_intercept :].all():
            raise self._nothing_supported()
        return found, blind

    def _row_meat(self, objective: Objective, scores: ScoreFunction) -> tuple[Evidence, Floats]:
        """Return Σ score·scoreᵀ over rows. It is fastest to sum first, and project afterwards."""
        V, p, hessian = scores.directions, objective.n_features, self._hessian
        condition = hessian.condition if isinstance(hessian, Factored) else np.inf
        if not self._basis.whole or condition >= _MILD_CONDITION:
            add, nbytes = partial(Products.add, scores=scores), 8 * scores.width**2
            evidence = gather(objective, scores, Reduction("meat", Products, add, nbytes))
            return evidence, evidence.meat.total
        self._magnification, plain = condition, moments_reduction(objective.schema)
        add = partial(_add_by_residual, plain.add, self._request.balanced)
        evidence = gather(objective, scores, replace(plain, add=add))
        moments = plain.finalize(evidence.meat)
        means, M = moments.means, moments.symmetric()
        gap = Centring(scores.centre).further(means.shift[:p], means.remainder[:p])
        mean, spread = np.append(gap.centre, 1.0) @ V, V[:p].T @ M[:p, :p] @ V[:p]
        if self._request.balanced:
            border = M[p:, :p] @ V[:p]
            mean = np.append(mean, means.values[p])
            spread = np.block([[spread, border.T], [border, M[p:, p:]]])
        return evidence, spread + means.weight * np.outer(mean, mean)

    def _cluster_meat(self, objective: Objective, scores: ScoreFunction) -> tuple[Evidence, Floats]:
        """Return Σ score·scoreᵀ over clusters, and count them. Less memory means more passes."""
        width = scores.width
        most = max(16, objective.data.memory // 24 // (8 * width + 8))
        nbytes = 4 * min(most, objective.data.layout.n_rows) * 8 * width
        first, self.n_groups, meat = 0, 0, np.zeros((width, width))
        while first < _NO_LIMIT:
            start, add = partial(Clusters, first, most), partial(Clusters.add, scores=scores)
            evidence = gather(objective, scores, Reduction("meat", start, add, nbytes))
            if not evidence.averages.count:
                break
            squares = row_squares(sums := evidence.meat.sums())
            meat += sums.T @ sums
            self.n_groups += len(sums)
            self._n_scoring += int(np.count_nonzero(squares > 1e-12 * squares.max(initial=0)))
            first = evidence.meat.limit
        return evidence, meat

    def _within_classes(self, meat: Floats) -> Floats:
        """Return the meat of the scores less their class's mean.

        Balanced weights make the loss a sum of two class means. Those do not vary with the sizes
        of the classes, so neither may the scores. At the optimum, the two means are opposite.
        """
        half = self.evidence.averages.weight / 2 or 1.0
        mean = self.evidence.gradients[1] @ self._basis.directions / half
        centring = np.column_stack([np.eye(len(mean)), -mean])
        return centring @ meat @ centring.T

    def _flat_directions(self, floor: float) -> Floats:
        """Return, as columns, the mixtures of terms whose scores are zero in every cluster."""
        if self._basis.whole and self.n_groups:
            sizes, vectors = eigh(self._meat, check_finite=False)
            # Where terms outnumber the clusters that they span, some mixtures are flat by chance.
            if 2 * np.count_nonzero(sizes > floor) < self._n_scoring:
                return vectors[:, sizes <= floor]
        return np.empty((0, 0))

    def _rounding(self, n: float) -> float:
        """Return the variance of a whitened score that is zero but for rounding and convergence."""
        basis, left = self._basis, (self.evidence.gradients[0] @ self._basis.directions) ** 2
        unit = 1.0 if basis.whole else reciprocal(basis.plain_variances)
        typical = max(float((self._meat.diagonal() * unit).max()), self.evidence.pearson / n)
        unconverged = min(4 * float((left * unit).sum()), 1e-8 * typical)
        return max(100, self._magnification) * EPSILON * typical + unconverged

    def _nothing_supported(self) -> DataError:
        if self.n_groups is None:
            return DataError(
                "Every term rests on one row or on residuals of zero, so robust errors cannot be "
                "estimated. Use cov_type='nonrobust', or fewer terms."
            )
        return DataError(
            f"With these {self.n_groups:,} clusters every term rests on a single one, so no error "
            "can be estimated. Use more clusters for each term, or terms that vary within them."
        )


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


def _add_by_residual(
    add: Callable[[Total, Tile], None], balanced: bool, total: Total, tile: Tile
) -> None:
    """Add rows whose weighted products are those of their scores."""
    slope = tile.extras["slope"]
    if balanced:  # y times the slope is the class's sign, which is the last entry of a score
        slope = np.maximum(np.abs(slope), EPSILON)
        tile = replace(tile, y=-1 / slope[:, None])
    tile = replace(tile, weight=(tile.extras["factor"] * slope) ** 2)
    if len(tile := tile.select(tile.active(tile.weights) > 0)):
        add(total, tile)
