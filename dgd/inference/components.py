"""Redundant levels, from the connected components of pairs of categories.

Rows join the levels of two categories into a graph. In each component the levels of one category
add up to those of the other, so each component after the first costs the design one rank.
"""

from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np

from dgd.inference.levels import category_terms, level_numbers
from dgd.jit import inlined_kernel, kernel
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.solvers.objective import Objective

_MOST_CATEGORIES = 5  # the largest. Pairs grow with the square of their number


@dataclass(frozen=True)
class Pairing:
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


def pairings(objective: Objective) -> list[Pairing]:
    """Pair each category with the larger one that makes most of its levels redundant.

    It takes a pass. The smallest category comes first, which is the order to `eliminate` in.
    """
    terms, sizes = category_terms(objective.schema), objective.schema.category_sizes
    pairs = list(combinations(range(len(terms))[-_MOST_CATEGORIES:], 2))
    if not pairs:
        return []
    shapes = [(sizes[a] + 1, sizes[b] + 1) for a, b in pairs]
    add = partial(Components.add, pairs=pairs)
    nbytes = 8 * sum(map(sum, shapes))
    found = objective.reduce(Reduction("components", partial(Components.zero, shapes), add, nbytes))
    best: dict[int, Pairing] = {}
    for (a, b), roots in zip(pairs, found.roots(), strict=True):
        own, theirs = np.split(roots, [sizes[a] + 1])
        pairing = Pairing(terms[a], terms[b], own, np.where(theirs < len(own), theirs, -1))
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
        levels, sizes = level_numbers(tile), tile.schema.category_sizes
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
