"""The rank of a design whose XᵀX is too large to factor.

Categories may have thousands of redundant levels. Rows join the levels of two categories into a
graph, and in each connected component the levels of one add up to those of the other. So each
component after the first costs one rank.

Any other dependence is found by probes: for a random z, z − H⁺·H·z is a random vector of H's null
space, so more probes than that has dimensions span it. If there are too many, zᵀ·(z − H⁺·H·z) still
has their number as its mean, which is Hutchinson's estimate of a trace.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
from scipy.linalg import eigvalsh, svd

from dgd.jit import inlined_kernel, kernel
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.sparse import Codes
from dgd.solvers.objective import Objective
from dgd.stats.moments import reciprocal

_MOST_CATEGORIES = 5  # to pair, the largest first. Pairs grow with the square of their number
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
    local: Objective,
    centre: Floats,
    sizes: Floats,
    solve: Callable[[Floats], Floats],
    blurred: Indices,
) -> NullSpace:
    """Find the rank of a least-squares problem, whose columns less `centre` have these norms.

    The columns `blurred` are independent, but so nearly dependent that H·z cannot show it.
    """
    probes, paired = _Probes(local, centre, sizes, solve, blurred), _pairings(local)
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
    samples = probes.vectors[: _FIRST_PROBES if nullity else 0] * probes.seen
    return NullSpace(int(np.count_nonzero(sizes)) - nullity, is_exact, samples)


class _Probes:
    """Random vectors of the null space, for columns that are scaled to a norm of 1."""

    def __init__(
        self,
        local: Objective,
        centre: Floats,
        sizes: Floats,
        solve: Callable[[Floats], Floats],
        blurred: Indices,
    ) -> None:
        self._local, self._centre, self._solve = local, centre, solve
        self._sizes, self._unit = sizes, reciprocal(sizes)
        self.seen = sizes > 0
        self.seen[blurred] = False
        self._random = np.random.default_rng(0)
        self._traces: list[float] = []
        self.vectors = np.empty((0, len(sizes)))
        self.room = max(1, local.data.memory // (_COPIES * 8 * len(sizes)))

    def extend(self, count: int) -> bool:
        """Draw probes until there are `count`. Return False if the solver fails on one."""
        while missing := min(count - len(self.vectors), self.room):
            z = self._random.normal(size=(missing, len(self._sizes))) * self.seen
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

    def dimensions_besides(self, paired: list["_Pairing"]) -> tuple[int, int]:
        """Count the dimensions that are not redundant levels: all, and those that rows confirm."""
        coef = self.vectors * self._unit
        for pairing in paired:
            pairing.eliminate(coef)
        mixtures, lengths, _ = svd(
            coef * (self._sizes * self.seen), full_matrices=False, check_finite=False
        )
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
        return self._local.gram_product(coef, self._centre).slope[:, :-1] * (self._sizes > 0)


@dataclass(frozen=True)
class _Pairing:
    """The components of a category's levels with those of a larger category, references first."""

    terms: slice
    partner_terms: slice
    roots: Indices  # for each level, the first of the category's levels in its component
    partner_roots: Indices  # likewise, of the same category. −1 for a level without rows

    @property
    def n_redundant(self) -> int:
        return len(np.unique(self.partner_roots[self.partner_roots >= 0])) - 1

    def eliminate(self, coef: Floats) -> None:
        """Make each component's first level zero, and the partner's levels make up for it.

        For each row of `coef` that changes all margins alike, and removes any redundant part.
        """
        own = np.pad(coef[:, self.terms], ((0, 0), (1, 0)))
        moved = np.where(self.partner_roots >= 0, own[:, self.partner_roots], 0.0)
        coef[:, self.terms] -= own[:, self.roots[1:]]
        coef[:, self.partner_terms] += (moved - moved[:, :1])[:, 1:]


def _pairings(objective: Objective) -> list[_Pairing]:
    """Pair each category with the larger one that makes most of its levels redundant.

    It takes a pass. The smallest category comes first, which is the order to `eliminate` in.
    """
    terms, sizes = objective.schema.category_terms, objective.schema.category_sizes
    pairs = list(combinations(range(len(terms))[-_MOST_CATEGORIES:], 2))
    if not (pairs and objective.schema.n_sparse):
        return []
    shapes = [(sizes[a] + 1, sizes[b] + 1) for a, b in pairs]
    add = partial(Components.add, pairs=pairs)
    nbytes = 8 * sum(map(sum, shapes))
    found = objective.reduce(Reduction("components", partial(Components.zero, shapes), add, nbytes))
    best: dict[int, _Pairing] = {}
    for (a, b), roots in zip(pairs, found.roots(), strict=True):
        own, theirs = np.split(roots, [sizes[a] + 1])
        pairing = _Pairing(terms[a], terms[b], own, np.where(theirs < len(own), theirs, -1))
        if a not in best or pairing.n_redundant > best[a].n_redundant:
            best[a] = pairing
    return list(best.values())


@dataclass
class Components:
    """A union–find forest for each pair of categories. A component's root is its first level."""

    parents: list[Indices]

    @classmethod
    def zero(cls, shapes: list[tuple[int, int]]) -> Self:
        return cls([np.arange(sum(shape)) for shape in shapes])

    def add(self, tile: Tile, pairs: list[tuple[int, int]]) -> None:
        assert isinstance(tile.S, Codes)
        codes, sizes = tile.S.take(tile.rows).columns, tile.schema.category_sizes
        firsts = np.array([terms.start for terms in tile.schema.category_terms])
        levels = np.maximum(codes - firsts[:, None] + 1, 0)  # 0 is the reference
        for parents, (a, b) in zip(self.parents, pairs, strict=True):
            _join(parents, levels[a], levels[b] + sizes[a] + 1)

    def merge(self, other: Self) -> None:
        for own, theirs in zip(self.parents, other.parents, strict=True):
            _join(own, np.arange(len(own)), theirs)

    def roots(self) -> list[Indices]:
        """Return the root of each level, for each pair."""
        return [_roots(parents.copy()) for parents in self.parents]


@kernel
def _join(parents: Indices, these: Indices, those: Indices) -> None:
    for t in range(len(these)):
        a, b = _root(parents, these[t]), _root(parents, those[t])
        parents[max(a, b)] = min(a, b)


@kernel
def _roots(parents: Indices) -> Indices:
    for node in range(len(parents)):  # a parent comes before its children
        parents[node] = parents[parents[node]]
    return parents


@inlined_kernel
def _root(parents: Indices, node: Any) -> Any:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node
