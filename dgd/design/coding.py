"""How a formula's categories are coded, and the terms that follow from that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from dgd.design.terms import Category, Product, Terms
from dgd.rows import Floats, Indices, Schema


class Coded(NamedTuple):
    """A product of variables, some of whose factors leave out their first level."""

    variables: tuple[int, ...]
    reduced: frozenset[int] = frozenset()


def full_rank(terms: Iterable[Sequence[int]], factors: set[int], intercept: bool) -> list[Coded]:
    """Code the terms so that each adds just what those before it lack.

    A factor's levels span its reduced levels and a constant. So a term spans, for each subset of
    its factors, the product of their reduced levels with its numbers. Of these pieces it takes the
    new ones, and joins them again wherever a factor's two halves meet.
    """
    spanned = {frozenset[int]()} if intercept else set()
    coded = []
    for term in terms:
        own, numbers = [v for v in term if v in factors], frozenset(term) - factors
        subsets = (each for size in range(len(own) + 1) for each in combinations(own, size))
        new = [frozenset(each) for each in subsets if numbers.union(each) not in spanned]
        spanned |= {numbers | each for each in new}
        for reduced, whole in _joined([(each, frozenset()) for each in new]):
            coded.append(Coded(tuple(v for v in term if v in numbers | reduced | whole), reduced))
    return coded


Piece = tuple[frozenset[int], frozenset[int]]  # its reduced factors, and its whole ones


def _joined(pieces: list[Piece]) -> list[Piece]:
    for at, (reduced, whole) in enumerate(pieces):
        for later in range(at + 1, len(pieces)):
            more, same = pieces[later]
            if same == whole and len(more) == len(reduced) + 1 and reduced < more:
                pieces[later] = reduced, whole | (more - reduced)
                return _joined(pieces[:at] + pieces[at + 1 :])
    return pieces


@dataclass(frozen=True)
class PartlyCoded(Category):
    """A category in which further levels have no term."""

    without_term: Sequence[str] = ()  # the last is no level of the training rows

    @property
    def others(self) -> Sequence[str]:
        return self.without_term

    @property
    def is_whole(self) -> bool:
        return not self.has_reference and len(self.without_term) == 1


@dataclass(frozen=True)
class Block:
    """Terms that stand together: a number, a category, or a product with splines or a category."""

    name: str
    position: int  # of its column in the model frame, or of one of them
    term: Category | Product | None  # None for a dense number
    variables: Sequence[int]  # in the order of its name
    # Its terms form a grid. For each axis, the slowest first: what each step adds to a name.
    axes: Sequence[Sequence[dict[int, str]]]

    @property
    def size(self) -> int:
        return int(np.prod(list(map(len, self.axes))))

    def names(self) -> list[str]:
        steps = ({k: v for each in step for k, v in each.items()} for step in product(*self.axes))
        return [":".join(map(parts.__getitem__, self.variables)) for parts in steps]


@dataclass(frozen=True)
class FormulaTerms(Terms):
    """The terms of a formula. Its features are the columns of the model frame."""

    blocks: Sequence[Block] = field(default_factory=list)  # in the user's order

    @classmethod
    def of(cls, n_features: int, blocks: Sequence[Block]) -> "FormulaTerms":
        categories = [block.term for block in blocks if isinstance(block.term, Category)]
        return cls(n_features, sorted(categories, key=lambda each: len(each.terms)), None, blocks)

    @cached_property
    def products(self) -> Sequence[Product]:  # type: ignore[override]
        found = (block.term for block in self.blocks if isinstance(block.term, Product))
        return sorted(found, key=lambda each: not each.is_compact)

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        return sum(block.size for block in self.blocks)

    @cached_property
    def dense(self) -> Indices:
        return np.array([block.position for block in self.blocks if block.term is None], np.intp)

    @cached_property
    def columns(self) -> Indices:
        return self._for_each_term([self.blocks[at].position for at in self._as_solved])

    @cached_property
    def order(self) -> Indices:
        return np.argsort(self._for_each_term(self._as_solved), kind="stable")

    def are_columns_of(self, schema: Schema) -> bool:
        return not self.is_coded

    def for_prediction(self, theta: Floats) -> Floats:
        return theta

    def keys(self) -> list[tuple[int, str | None]]:
        """A product or a cell has its name in place of a level."""
        keys: list[tuple[int, str | None]] = []
        for block in map(self.blocks.__getitem__, self._as_solved):
            simple = isinstance(block.term, Category) and len(block.variables) == 1
            levels = block.term.terms if simple else block.names()  # type: ignore[union-attr]
            keys += [(block.position, level) for level in levels]
        return keys

    def names(self, features: list[str]) -> list[str]:
        return [name for block in self.blocks for name in block.names()]

    def sources(self, features: list[str]) -> list[str]:
        return [block.name for block in self.blocks for _ in range(block.size)]

    @cached_property
    def _as_solved(self) -> list[int]:
        """The blocks in the solver's order."""
        place = {id(block.term): at for at, block in enumerate(self.blocks)}
        dense = [at for at, block in enumerate(self.blocks) if block.term is None]
        return dense + [place[id(each)] for each in (*self.products, *self.categories)]

    def _for_each_term(self, values: Sequence[int]) -> Indices:
        sizes = [self.blocks[at].size for at in self._as_solved]
        return np.repeat(np.array(values, np.intp), sizes)
