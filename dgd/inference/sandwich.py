"""Robust and clustered errors: the meat of the sandwich, and the terms that it cannot judge."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from dgd.errors import DataError
from dgd.inference.clusters import Meat, cluster_meats
from dgd.inference.freedom import Freedom
from dgd.inference.hessian import Basis, Factored, Hessian, row_squares
from dgd.inference.repair import repaired
from dgd.inference.scores import Evidence, ScoreFunction, gather
from dgd.rows import Floats, Reduction, Tile, Total
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON, Centring
from dgd.stats.moments import reciprocal
from dgd.stats.sparse_moments import moments_reduction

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
        self._ways: list[Meat] = []
        if request.cov_type == "HC3":
            assert isinstance(hessian, Factored)
            scores = replace(scores, root=basis.directions if basis.whole else hessian.root())
        if request.clustered:
            self.evidence, meat, self._ways = cluster_meats(objective, scores)
        else:
            self.evidence, meat = self._row_meat(objective, scores)
        self._meat = self._within_classes(meat)
        self.groups = {n: way.n_groups for n, way in zip(request.ways, self._ways, strict=True)}

    def covariance(self, freedom: Freedom) -> tuple[Floats, bool]:
        """Return the scores' covariance, and whether it had to be made positive semi-definite."""
        several = len(self.groups) > 1
        for name, count in self.groups.items():
            if count == 1:
                raise DataError(
                    f"All rows are in one group{f' of {name!r}' * several}. Clustered errors need "
                    "at least two."
                )
        K = self._meat * freedom.correction(self._request.cov_type)
        if not several or (positive := repaired(K, self._basis)) is None:
            return K, False
        if not positive.any():
            raise DataError(
                "Clustered in these ways, every variance is negative, which happens with few "
                "clusters. Cluster in fewer ways."
            )
        return positive, True

    def unsupported(self, variances: Floats, n: float) -> tuple[NDArray[np.bool_], Floats]:
        """Mark the terms whose noise the meat misses, and return a θ that mixes the causes.

        Raise if no term is left.
        """
        basis, fit_intercept = self._basis, self._hessian.fit_intercept
        blind = np.zeros(self._schema.n_features + 1)
        for support, count in zip_longest(self.evidence.supports, self.groups.values()):
            blind += support.confined(self._schema, self._hessian, count)
        floor, plain = self._rounding(n), basis.plain_variances
        found = (blind[basis.places] != 0) | ((variances <= floor * plain) & (plain > 0))
        for flat in self._flat_directions(floor):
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

    def _within_classes(self, meat: Floats) -> Floats:
        """Return the meat of the scores less their class's mean, if classes are balanced.

        Balanced weights make the loss a sum of two class means. Those do not vary with the sizes
        of the classes, so neither may the scores. At the optimum, the two means are opposite.
        """
        if not self._request.balanced:
            return meat
        half = self.evidence.averages.weight / 2 or 1.0
        mean = self.evidence.gradients[1] @ self._basis.directions / half
        centring = np.column_stack([np.eye(len(mean)), -mean])
        return centring @ meat @ centring.T

    def _flat_directions(self, floor: float) -> Iterator[Floats]:
        """Yield, as columns, each way's mixtures of terms that score zero in every cluster."""
        for way in self._ways if self._basis.whole else ():
            sizes, vectors = eigh(self._within_classes(way.total), check_finite=False)
            # Where terms outnumber the clusters that they span, some mixtures are flat by chance.
            if sizes[0] <= floor and 2 * np.count_nonzero(sizes > floor) < way.n_scoring:
                yield vectors[:, sizes <= floor]

    def _rounding(self, n: float) -> float:
        """Return the variance of a whitened score that is zero but for rounding and convergence."""
        basis, left = self._basis, (self.evidence.gradients[0] @ self._basis.directions) ** 2
        unit = 1.0 if basis.whole else reciprocal(basis.plain_variances)
        typical = max(float((self._meat.diagonal() * unit).max()), self.evidence.pearson / n)
        unconverged = min(4 * float((left * unit).sum()), 1e-8 * typical)
        return max(100, self._magnification) * EPSILON * typical + unconverged

    def _nothing_supported(self) -> DataError:
        if not self.groups:
            return DataError(
                "Every term rests on one row or on residuals of zero, so robust errors cannot be "
                "estimated. Use cov_type='nonrobust', or fewer terms."
            )
        counts = " and ".join(f"{count:,}" for count in self.groups.values())
        return DataError(
            f"With these {counts} clusters every term rests on a single one, so no error "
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
