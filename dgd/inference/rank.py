"""The rank of a design whose XᵀX is too large to factor.

Categories may have thousands of redundant levels, which their connected components count. Any other
dependence is found by probes: for a random z, z − H⁺·H·z is a random vector of H's null space, so
more probes than that has dimensions span it. If there are too many, zᵀ·(z − H⁺·H·z) still has their
number as its mean, which is Hutchinson's estimate of a trace.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigvalsh, svd

from dgd.inference.components import Pairing, pairings
from dgd.rows import Floats
from dgd.solvers.objective import Objective
from dgd.stats.moments import reciprocal

_FIRST_PROBES, _ENOUGH_FOR_A_MEAN, _MOST_PROBES = 2, 16, 256
_COPIES = 16  # of a probe, while it is solved for
_SAFETY = 4  # standard errors by which an estimate of the nullity is lowered
# For columns of norm 1: what a solve leaves of a probe, and the curvature of a null vector.
_SOLVED, _FLAT = 1e-4, 1e-15


@dataclass(frozen=True)
class NullSpace:
    """What is known of the dependences among the columns."""

    rank: int
    is_exact: bool  # else the rank is an upper bound
    samples: Floats  # random null vectors as rows, for columns of norm 1


def null_space(
    local: Objective, centre: Floats, sizes: Floats, solve: Callable[[Floats], Floats]
) -> NullSpace:
    """Find the rank of a least-squares problem, whose columns less `centre` have these norms."""
    probes, paired = _Probes(local, centre, sizes, solve), pairings(local)
    redundant = sum(pairing.n_redundant for pairing in paired)
    most = int(np.clip(probes.room, _ENOUGH_FOR_A_MEAN, _MOST_PROBES))
    wanted, found, is_exact = _FIRST_PROBES, 0, False
    while probes.extend(wanted):
        suspected, found = probes.dimensions_besides(paired)
        if found < suspected:
            probes.refine()
            suspected, found = probes.dimensions_besides(paired)
        is_exact = found == suspected < wanted
        if found < wanted or wanted == most or probes.least_nullity() - redundant >= most:
            break
        wanted = min(2 * wanted, most)
    nullity = (
        redundant + found if found < wanted else max(redundant + found, probes.least_nullity())
    )
    samples = probes.vectors[: _FIRST_PROBES if nullity else 0].copy()
    return NullSpace(int(np.count_nonzero(sizes)) - nullity, is_exact, samples)


class _Probes:
    """Random vectors of the null space, for columns that are scaled to a norm of 1."""

    def __init__(
        self, local: Objective, centre: Floats, sizes: Floats, solve: Callable[[Floats], Floats]
    ) -> None:
        self._local, self._centre, self._solve = local, centre, solve
        self._sizes, self._unit = sizes, reciprocal(sizes)
        self._random = np.random.default_rng(0)
        self._traces: list[float] = []
        self.vectors = np.empty((0, len(sizes)))
        self.room = max(1, local.data.memory // (_COPIES * 8 * len(sizes)))

    def extend(self, count: int) -> bool:
        """Draw probes until there are `count`. Return False if the solver fails on one."""
        while missing := min(count - len(self.vectors), self.room):
            z = self._random.normal(size=(missing, len(self._sizes))) * (self._sizes > 0)
            null = z - self._visible(z)
            if np.isnan(null).any():
                return False
            self._traces += np.einsum("ij,ij->i", z, null).tolist()
            self.vectors = np.vstack([self.vectors, null])
        return True

    def refine(self) -> None:
        """Take from the probes what the first solve left, where a second one succeeds."""
        for first in range(0, len(self.vectors), self.room):
            some = self.vectors[first : first + self.room]
            some -= np.nan_to_num(self._visible(some))

    def dimensions_besides(self, paired: list[Pairing]) -> tuple[int, int]:
        """Count the dimensions that are not redundant levels: all, and those that rows confirm."""
        coef = self.vectors * self._unit
        for pairing in paired:
            pairing.eliminate(coef)
        mixtures, lengths, _ = svd(coef * self._sizes, full_matrices=False, check_finite=False)
        if not (left := lengths > _SOLVED).any():
            return 0, 0
        basis = (mixtures[:, left] / lengths[left]).T @ self.vectors * self._unit
        curvatures = eigvalsh(basis @ self._times(basis).T, check_finite=False)
        return len(basis), int(np.count_nonzero(curvatures < _FLAT))

    def least_nullity(self) -> int:
        """Return a number of dimensions that the null space all but surely has."""
        if len(self._traces) < _ENOUGH_FOR_A_MEAN:
            return 0
        error = np.std(self._traces, ddof=1) / np.sqrt(len(self._traces))
        return int(np.mean(self._traces) - _SAFETY * error)

    def _visible(self, z: Floats) -> Floats:
        """Return H⁺·H·z: the part of z that changes the margins."""
        return self._solve(self._times(z * self._unit)) * self._sizes

    def _times(self, coef: Floats) -> Floats:
        theta = np.pad(coef, ((0, 0), (0, 1)))
        return self._local.gram_product(theta, self._centre).slope[:, :-1] * (self._sizes > 0)
