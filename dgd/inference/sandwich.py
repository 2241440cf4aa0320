"""Robust and clustered errors: the meat of the sandwich, and the terms that it cannot judge."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from dgd.errors import DataError
from dgd.inference.basis import Basis, row_squares
from dgd.inference.hessian import Factored, Hessian
from dgd.inference.scores import ScoreFunction, cluster_meat, row_meat
from dgd.rows import Floats
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON, Centring
from dgd.stats.moments import reciprocal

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
        if request.balanced:
            scores = scores.within_classes(objective)
        if request.clustered:
            self.evidence, self._meat, self.n_groups = cluster_meat(objective, scores)
            return
        mild = False
        if isinstance(hessian, Factored):
            if request.cov_type == "HC3":
                scores = replace(scores, root=basis.directions if basis.whole else hessian.root())
            mild = basis.whole and not request.balanced and hessian.condition < _MILD_CONDITION
            self._magnification = hessian.condition if mild else 1.0
        self.evidence, self._meat = row_meat(objective, scores, mild)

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

    def _flat_directions(self, floor: float) -> Floats:
        """Return, as columns, the mixtures of terms whose scores are zero in every cluster."""
        if self._basis.whole and self.n_groups:
            sizes, vectors = eigh(self._meat, check_finite=False)
            # G scores span G − 1 dimensions at most, so at that rank the others prove nothing.
            if np.count_nonzero(sizes > floor) < self.n_groups - 1:
                return vectors[:, sizes <= floor]
        return np.empty((0, 0))

    def _rounding(self, n: float) -> float:
        """Return the variance of a whitened score that is zero but for rounding and convergence."""
        basis, left = self._basis, (self.evidence.gradient @ self._basis.directions) ** 2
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
