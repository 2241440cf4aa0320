"""The model frame: a formula's variables side by side, as the columns that its terms are made of.

A column is a product of numbers, the argument of a spline, or the codes of a factor or of cells.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product
from typing import Any, Self

import numpy as np

from dgd.design.bases import Polynomial, Spline
from dgd.design.coding import Block, Coded, FormulaTerms, PartlyCoded, full_rank
from dgd.design.factors import NO_TERM, Cells, Factor, require_few_terms
from dgd.design.terms import Category, Product
from dgd.design.variables import Number, Variable
from dgd.errors import DataError
from dgd.expressions.tree import Column, columns_in
from dgd.rows import Levels, Schema
from dgd.rows.schema import plain_name
from dgd.storage.records import record

Key = tuple[tuple[int, int], ...]  # of a column: the variables that it multiplies, and their parts

MOST_ROW_ENTRIES = 4096  # of one product


@record("Inputs", "features targets optional clocks zones ids")
@dataclass(frozen=True)
class Inputs:
    """The columns that a formula reads, as the training data spelt them."""

    features: Sequence[str]
    targets: Sequence[str]
    optional: Sequence[str]  # in which a gap is no fault
    clocks: Sequence[str]  # whose hour or date is taken
    zones: Mapping[str, str]  # of the timestamps that had one
    ids: Sequence[str] = ()  # that are absorbed as they stand


@record(
    "ModelFrame",
    "text inputs response offsets variables products intercept every_level cells means aside "
    "absorbed n_endogenous n_instruments",
)
@dataclass(frozen=True, eq=False)
class ModelFrame:
    """A formula as it applies to some columns, and whatever it has learned from their rows."""

    text: str
    inputs: Inputs
    response: Sequence[Number]  # none, if it is the targets as they stand
    offsets: Sequence[Number]
    variables: Sequence[Variable]
    products: Sequence[Sequence[int]]  # the formula's terms, by their variables
    intercept: bool
    every_level: bool  # has a term, as under a penalty
    cells: Sequence[Cells] = ()  # numbered after the variables
    means: Mapping[str, float] = field(default_factory=dict)
    # By a column's position, the levels that no row has once separated ones are set aside.
    aside: Sequence[Sequence[Any]] = ()
    absorbed: Sequence[Sequence[Number]] = ()
    # Of the products. The instruments are the last, and the endogenous ones come just before.
    n_endogenous: int = 0
    n_instruments: int = 0

    @property
    def fits_intercept(self) -> bool:
        """Whether the constant is a term, and not part of the absorbed effects."""
        return self.intercept and not self.absorbed

    @cached_property
    def is_plain(self) -> bool:
        """Whether the frame is just the data's features, so that nothing has to be computed."""
        simple = all(
            type(each) in (Number, Factor)
            and isinstance(each.argument, Column)
            and each.name == each.argument.name
            and not each.options
            for each in self.variables
        )
        single = len(self.products) == len(self.variables) == len(self.inputs.features)
        return (
            simple
            and single
            and max(map(len, self.products)) == 1
            and not (self.response or self.offsets or self.n_endogenous)
        )

    @cached_property
    def coded(self) -> list[Coded]:
        if self.every_level:
            return [Coded(tuple(term)) for term in self.products]
        factors = {at for at, each in enumerate(self.variables) if isinstance(each, Factor)}
        return full_rank(self.products, factors, self.intercept)

    @cached_property
    def crossed(self) -> list[tuple[int, ...]]:
        """The factors that have cells."""
        found = (self._of_kind(term, Factor) for term in self.coded)
        return list(dict.fromkeys(each for each in found if len(each) > 1))

    @cached_property
    def columns(self) -> dict[Key, int]:
        """The position of each column."""
        keys: list[Key] = []
        for term in self.coded:
            keys += [*self._numbers(term), self._codes(term)]
            keys += [((at, 0),) for at in self._of_kind(term, Spline)]
        return {key: j for j, key in enumerate(dict.fromkeys(filter(None, keys)))}

    @cached_property
    def names(self) -> list[str]:
        """The name of each variable. Two that would have the same are spelt out."""
        first = {each.name: each for each in reversed(self.variables)}
        return [each.name if first[each.name] is each else each.source for each in self.variables]

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        return tuple(":".join(self._part_name(*part) for part in key) for key in self.columns)

    @cached_property
    def levels(self) -> dict[int, Levels]:
        """The levels of each column that has any."""
        every: Any = [*self.variables, *self.cells]
        firsts = {j: every[key[0][0]] for key, j in self.columns.items()}
        return {j: tuple(v.levels) for j, v in firsts.items() if isinstance(v, Factor | Cells)}

    @property
    def spanned(self) -> set[int]:
        """The columns whose levels each have an effect of their own, so can be separated."""
        pure = (t for t in self.coded if len(self._of_kind(t, Factor)) == len(t.variables))
        return {self.columns[self._codes(term)] for term in pure}

    @property
    def interacting(self) -> set[int]:
        """The factors whose reference the terms of an interaction depend on."""
        return {at for term in self.coded if len(term.variables) > 1 for at in term.reduced}

    @cached_property
    def terms(self) -> FormulaTerms:
        blocks = [block for term in self.coded for block in self._blocks(term)]
        return FormulaTerms.of(len(self.columns), blocks)

    @property
    def row_bytes(self) -> int:
        """What a row takes, with the entries of its products."""
        return 8 * len(self.columns) + 12 * sum(each.row_entries for each in self.terms.products)

    def factors_of(self, cells: Cells) -> list[Factor]:
        return [self.variables[at] for at in cells.factors]  # type: ignore[misc]

    def input_levels(self, columns: Schema) -> dict[int, Levels]:
        """Return for each column of labels those by which its cells in new rows are to be read."""
        found: dict[int, dict[str, None]] = {}
        for each in self.variables:
            if isinstance(each, Factor) and isinstance(each.argument, Column) and not each.domain:
                (j,) = columns.positions([each.argument.name])
                found.setdefault(j, {}).update(dict.fromkeys(each.known.levels))
        return {j: tuple(found.get(j, own)) for j, own in columns.levels.items()}

    def level_name(self, position: int, level: str) -> str:
        """Return the name that a level of a column would have as a term."""
        ((at, _),) = list(self.columns)[position]
        return ":".join(next(self._level_parts(at, [level])).values())

    def having(self, levels: Mapping[int, Levels]) -> Self:
        """Return the frame in which only these levels have terms."""
        pairs = ((j, own, set(levels[j])) for j, own in self.levels.items())
        aside = [[j, [each for each in own if each not in left]] for j, own, left in pairs]
        return replace(self, aside=[each for each in aside if each[1]])

    def head(self, n_products: int) -> Self:
        """Return the frame of the first products. Its terms are the first of this one's."""
        products = self.products[:n_products]
        variables = self.variables[: 1 + max((max(each) for each in products), default=-1)]
        frame = replace(self, products=products, variables=variables, n_instruments=0)
        used = [*variables, *self.offsets, *self.response, *chain.from_iterable(self.absorbed)]
        ids = {each for own in self.absorbed for each in own if isinstance(each.argument, Column)}
        names = set(map(plain_name, columns_in(*(v.argument for v in used if v not in ids))))
        features = [name for name in self.inputs.features if plain_name(name) in names]
        clocks = [name for name in self.inputs.clocks if name in features]
        inputs = replace(self.inputs, features=features, clocks=clocks)
        return replace(frame, inputs=inputs, cells=self.cells[: len(frame.crossed)])

    def is_sound(self, n_features: int) -> bool:
        """Check a frame that was read from a file, because kernels do not check bounds."""
        knots = (each.knots for each in self.variables if isinstance(each, Spline))
        return (
            len(self.inputs.features) == n_features
            and all(k.ndim == 1 and np.diff(k).min() >= 0 and k[0] < k[-1] for k in knots)
            and [tuple(each.factors) for each in self.cells] == self.crossed
        )

    def require_few_terms(self) -> None:
        """Raise if a product has too many terms, as far as their number is known."""
        for term in self.coded:
            own, names = [self.variables[at] for at in term.variables], self._name(term)
            sizes = [len(v.levels) if isinstance(v, Factor) else len(v.parts) for v in own]
            require_few_terms(int(np.prod(np.maximum(sizes, 1), dtype=object)), [names])
            entries = [
                v.degree + isinstance(v, Spline) for v in own if isinstance(v, Spline | Polynomial)
            ]
            if np.prod(entries) > MOST_ROW_ENTRIES:
                raise DataError(
                    f"{names} would give each row {np.prod(entries):,} terms that are not zero, "
                    f"and the limit is {MOST_ROW_ENTRIES:,}. Use lower degrees, or fewer variables."
                )

    def _of_kind(self, term: Coded, *kinds: type) -> tuple[int, ...]:
        return tuple(at for at in term.variables if isinstance(self.variables[at], kinds))

    def _name(self, term: Coded) -> str:
        return ":".join(self.names[at] for at in term.variables)

    def _part_name(self, at: int, part: int) -> str:
        if at >= len(self.variables):
            return ":".join(self.names[each] for each in self.crossed[at - len(self.variables)])
        variable = self.variables[at]
        return variable.parts[part] if isinstance(variable, Polynomial) else self.names[at]

    def _numbers(self, term: Coded) -> list[Key]:
        """Return the key of each product of a term's dense numbers, the first changing fastest."""
        own = self._of_kind(term, Number, Polynomial)
        parts = [[(at, j) for j in range(len(self.variables[at].parts))] for at in reversed(own)]
        return [each[::-1] for each in product(*parts)]

    def _codes(self, term: Coded) -> Key:
        """Return the key of the column that has a term's levels."""
        factors = self._of_kind(term, Factor)
        if len(factors) > 1:
            return ((len(self.variables) + self.crossed.index(factors), 0),)
        return tuple((at, 0) for at in factors)

    def _blocks(self, term: Coded) -> Iterator[Block]:
        axes, splines = list[Sequence[dict[int, str]]](), list[tuple[int, Spline]]()
        if category := self._category(term):
            axes.append(list(self._level_parts(self._codes(term)[0][0], category.terms)))
        for at in reversed(self._of_kind(term, Spline)):
            splines.append((self.columns[(at, 0),], spline := self.variables[at]))  # type: ignore[arg-type]
            axes.append([{at: name} for name in spline.parts])
        for key in self._numbers(term):
            number, own = self.columns.get(key), [{at: self._part_name(at, j) for at, j in key}]
            kind: Any = Product(category, splines, number)
            if not (splines or (category and key)):
                kind = category
            position = number if key else splines[0][0] if splines else kind.position
            yield Block(self._name(term), position, kind, term.variables, [*axes, own])  # type: ignore[arg-type]

    def _category(self, term: Coded) -> Category | None:
        if not (key := self._codes(term)):
            return None
        j = self.columns[key]
        aside = {level for position, levels in self.aside if position == j for level in levels}
        levels = [each for each in self.levels[j] if each not in aside]
        if (at := key[0][0] - len(self.variables)) < 0:
            return PartlyCoded(j, levels, bool(term.reduced), [NO_TERM])
        cells = self.cells[at]
        codes, has_term = cells.cells[:, list(map(int, levels))], np.ones(len(levels), bool)
        for factor, own in zip(cells.factors, codes, strict=True):
            has_term &= own > own.min() if factor in term.reduced else True
        labels = np.array(levels, object)
        return PartlyCoded(j, list(labels[has_term]), False, [*labels[~has_term], NO_TERM])

    def _level_parts(self, at: int, levels: Iterable[str]) -> Iterator[dict[int, str]]:
        """Yield for each level of a factor or of cells what it adds to a name, by variable."""
        if at < len(self.variables):
            return ({at: f"{self.names[at]}[{level}]"} for level in levels)
        cells = self.cells[at - len(self.variables)]
        factors = list(zip(cells.factors, self.factors_of(cells), strict=True))
        return (
            {v: f"{self.names[v]}[{f.levels[c]}]" for (v, f), c in zip(factors, codes, strict=True)}
            for codes in cells.cells[:, list(map(int, levels))].T.tolist()
        )
