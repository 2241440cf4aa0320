"""A design's margins in SQL: its variables, its terms times θ, and its separated levels."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from itertools import compress
from typing import NamedTuple

import numpy as np

from dgd.design.bases import Polynomial, Spline
from dgd.design.effects_sql import EffectsOfRow
from dgd.design.factors import Cells, Factor
from dgd.design.learning import Design
from dgd.design.terms import Product
from dgd.design.variables import Variable
from dgd.expressions.sql.columns import Columns, Labels
from dgd.expressions.sql.query import Constant, Sql
from dgd.expressions.sql.translation import FINITE, Translator
from dgd.expressions.tree import Column
from dgd.rows import Floats, Indices


class _Levels(NamedTuple):
    """A column of the model frame that has levels."""

    code: Sql  # NULL in a gap
    code_of: dict[str, int]


class _Pieces(NamedTuple):
    """A spline as a polynomial between each two knots."""

    number: Sql  # of a row's piece
    u: Sql  # its place in that, from −1 to 1
    columns: Indices  # by piece: those of the B-splines that are not zero there, or −1
    powers: Floats  # by piece, B-spline and power of u


class Margins:
    """Writes x·θ, which is NULL for a missing value, and ±∞ in a separated level."""

    def __init__(self, design: Design, columns: Columns, unknown: str) -> None:
        self._design, self._frame, self._columns = design, design.frame, columns
        self._query, self._apply = columns.query, columns.query.apply
        self._translator = Translator(columns, self._frame.means if self._frame else {})
        self._keys = list(self._frame.columns) if self._frame else []
        self._unknown = unknown
        self._codes: list[Sql] = []  # of each factor
        self._unseen: list[Sql] = []  # each is 1 in a row with a level that is new, else 0
        self._parts, self._pieces = cache(self._find_parts), cache(self._find_pieces)
        self._levels = {j: self._find_levels(j) for j in design.variables.levels}
        self._rank = self._find_rank() if design.separation else None
        self._effects = None
        if design.formula and design.effects:
            own = EffectsOfRow(design.effects, design.formula, self._translator, self._query)
            self._effects = own.value
            rank = self._query.constant(0) if self._rank is None else self._rank
            self._rank = self._query.let(
                self._apply("CASE WHEN a = 0 THEN b ELSE a END", rank, own.limit)
            )
            self._unseen.append(own.n_new)

    def __call__(self, theta: Floats) -> Sql:
        """Return the margin for one target's θ, which is in the solver's order."""
        query, apply, terms = self._query, self._apply, self._design.terms
        products = [*terms.products, *(Product(each, (), None) for each in terms.categories)]
        counts = [each.count for each in products]
        ends = np.cumsum([terms.count - sum(counts), *counts])
        numbers, *blocks, (intercept,) = np.split(theta, ends)
        query.require_room(len(theta))
        summands = [query.constant(intercept)]
        for j, coef in zip(terms.columns.tolist(), numbers.tolist(), strict=False):
            summands.append(apply("a * b", coef, self._number(j)))
        if name := self._design.columns.offset:
            summands.append(apply(query.dialect.number, query.column(name)))
        offsets = self._frame.offsets if self._frame else ()
        summands += (self._translator.value(each.argument) for each in offsets)
        summands += [] if self._effects is None else [self._effects]
        summands += map(self._product, products, blocks)
        summands += (apply("0 * a", code) for code in self._codes)  # which passes on their gaps
        margin = apply(FINITE, query.sum(summands))
        return query.let(margin if self._rank is None else self._or_limit(margin, self._rank))

    def _number(self, j: int) -> Sql:
        if not self._frame:
            return self._columns.number(j)
        factors = (self._parts(at)[part] for at, part in self._keys[j])
        return reduce(partial(self._apply, "a * b"), factors)

    def _find_parts(self, at: int) -> list[Sql]:
        """Return what `Variable.apply` does."""
        assert self._frame
        variable: Variable = self._frame.variables[at]
        if isinstance(variable, Factor):
            return [self._factor(variable)]
        if isinstance(variable.argument, Column) and not isinstance(variable, Spline | Polynomial):
            # If it is not finite, neither is the margin.
            return [self._columns.number(self._translator.position(variable.argument))]
        x = self._query.let(self._translator.value(variable.argument))
        return list(self._polynomials(variable, x)) if isinstance(variable, Polynomial) else [x]

    def _polynomials(self, polynomial: Polynomial, x: Sql) -> Iterator[Sql]:
        query, apply, norms = self._query, self._apply, [0.0, *polynomial.norms]
        before, current = query.constant(0), query.constant(polynomial.first)
        for j in range(polynomial.degree):
            if polynomial.is_raw:
                following = apply("a * b", x, current)
            else:
                raised = apply("(a - b) * c", x, polynomial.centres[j], current)
                lowered = apply("a * b", norms[j], before)
                following = apply("(a - b) / c", raised, lowered, norms[j + 1])
            before, current = current, query.let(following)
            yield current

    def _product(self, product: Product, coef: Floats) -> Sql:
        """Look up the polynomial of a row's level and pieces, and work it out by Horner's rule."""
        apply, category = self._apply, product.category
        splines = [self._pieces(j) for j, _ in product.splines]
        key, codes = self._query.constant(0), np.zeros(1, np.int64)
        if category:
            key, code_of = self._levels[category.position]
            codes = np.array([code_of[level] for level in category.terms], np.int64)
        n_rows = len(codes) * math.prod(len(each.columns) for each in splines)
        self._query.require_room(n_rows * product.row_entries)
        # Its axes are the lookup's rows, the splines yet to come, and the powers of the others.
        table = coef.reshape(len(codes), *(spline.width for _, spline in product.splines))
        for pieces in splines:
            own = np.insert(table, table.shape[1], 0.0, axis=1)[:, pieces.columns]
            table = np.einsum("lpb...,pbk->lp...k", own, pieces.powers)
            table = table.reshape(len(codes) * (n := len(pieces.columns)), *table.shape[2:])
            codes = (codes[:, None] * n + np.arange(n)).ravel()
            key = apply("a * b + c", key, n, pieces.number)
        rows = zip(codes.tolist(), table.reshape(-1, product.row_entries).tolist(), strict=True)
        values = self._query.lookup(key, dict(rows), [0.0] * product.row_entries)
        for pieces in reversed(splines):
            n = pieces.powers.shape[2]
            values = [
                self._horner(values[at : at + n], pieces.u) for at in range(0, len(values), n)
            ]
        if product.number is None:
            return values[0]
        return apply("a * b", values[0], self._number(product.number))

    def _horner(self, coefs: Sequence[Sql], u: Sql) -> Sql:
        *lower, total = coefs
        for coef in reversed(lower):
            total = self._apply("a * b + c", total, u, coef)
        return total if lower else self._apply("a + 0 * b", total, u)

    def _find_pieces(self, j: int) -> _Pieces:
        assert self._frame
        query, spline = self._query, self._frame.variables[self._keys[j][0][0]]
        assert isinstance(spline, Spline)
        knots = np.unique(spline.knots)
        centres, radii = knots[:-1] / 2 + knots[1:] / 2, np.diff(knots) / 2
        clip = "CASE WHEN a < b THEN b WHEN a > c THEN c ELSE a END"
        x = query.let(self._apply(clip, self._number(j), knots[0], knots[-1]))
        numbers = [*map(query.constant, range(len(centres)))]
        number = query.piecewise(x, knots[1:-1].tolist(), numbers, "<")
        rows = dict(enumerate(zip(centres.tolist(), radii.tolist(), strict=True)))
        u = self._apply("(a - b) / c", x, *query.lookup(number, rows, [0.0, 1.0]))  # type: ignore[arg-type]
        return _Pieces(number, query.let(u), *_polynomials_of(spline, centres, radii))

    def _find_levels(self, j: int) -> _Levels:
        if not (frame := self._frame):
            separation = self._design.separation
            aside = compress(separation.levels, separation.positions == j)
            code_of = _numbered([*self._design.columns.levels[j], *aside])
            labels = self._columns.labels(j, list(code_of))
            code = labels.code(self._query, code_of, self._new(len(code_of)), None)
            return _Levels(self._noted(code, len(code_of)), code_of)
        ((at, _),) = self._keys[j]
        if at < len(frame.variables):
            return _Levels(self._parts(at)[0], _numbered(frame.levels[j]))
        return self._cells(frame.cells[at - len(frame.variables)])

    def _cells(self, cells: Cells) -> _Levels:
        """Number all combinations of codes, with the two that follow a factor's levels."""
        assert self._frame
        sizes = [len(factor.levels) + 2 for factor in self._frame.factors_of(cells)]
        code, *others = (self._parts(at)[0] for at in cells.factors)
        for size, own in zip(sizes[1:], others, strict=True):
            code = self._apply("a * b + c", code, size, own)
        numbers = np.ravel_multi_index(tuple(cells.cells), sizes).tolist()
        return _Levels(self._query.let(code), dict(zip(cells.levels, numbers, strict=True)))

    def _factor(self, factor: Factor) -> Sql:
        query, code_of, n = self._query, _numbered(factor.levels), len(factor.levels)
        new = code_of.get(factor.other or "", n) if factor.min_count else self._new(n)
        gap = None if factor.missing is None else code_of.get(factor.missing, new)
        j = self._translator.labelled(factor.argument)
        if factor.breaks is None and j is not None:
            labels = self._columns.labels(j, factor.known.levels)
        elif factor.domain is None:
            labels = Labels(self._translator.value(factor.argument), lambda label: [float(label)])
        else:
            key, index = self._translator.value(factor.argument), _numbered(factor.domain)
            if factor.breaks is not None:
                bins = [*map(query.constant, index.values())]
                key = query.piecewise(key, factor.breaks.tolist(), bins, "<=")
            labels = Labels(key, lambda label: [index[label]] if label in index else [])
        known = {label: code_of[label] for label in factor.known.levels}
        return self._noted(labels.code(query, known, new, gap), n)

    def _new(self, n_levels: int) -> int | None:
        """Return the code of a level that is new: one that adds nothing, or a fault."""
        if self._unknown == "reference":
            return n_levels
        # A limit outweighs it, unless a model frame has refused the row by then.
        outweighed = self._design.separation and (self._unknown == "nan" or not self._frame)
        return n_levels + 1 if outweighed else None

    def _noted(self, code: Sql, n_levels: int) -> Sql:
        self._codes.append(code)
        if self._design.separation:
            self._unseen += self._query.lookup(code, {n_levels + 1: [1]}, [0])
        return code

    def _find_rank(self) -> Sql:
        """Return the rank of the first separated level that a row is in, or else 0."""
        query, separation, terms = self._query, self._design.separation, self._design.terms
        crossed = (each.category for each in terms.products if each.category)
        for category in (*terms.categories, *crossed):
            # Levels may have lost all of their rows to separated ones.
            code, code_of = self._levels[category.position]
            lost = (at for level, at in code_of.items() if level not in category.known.position)
            self._unseen += query.lookup(code, dict.fromkeys(lost, (1,)), [0])
        ranks = []
        for j in np.unique(separation.positions).tolist():
            (code, code_of), own = self._levels[j], np.flatnonzero(separation.positions == j)
            # A rank counts down from the first, and has the sign of its limit.
            rows: dict[Constant, Sequence[float]] = {
                code_of[separation.levels[at]]: [(len(separation) - at) * int(separation.signs[at])]
                for at in own.tolist()
            }
            ranks += query.lookup(code, rows, [0])
        first = partial(self._apply, "CASE WHEN ABS(a) > ABS(b) THEN a ELSE b END")
        return query.let(reduce(first, ranks))

    def _or_limit(self, margin: Sql, rank: Sql) -> Sql:
        unseen = [] if self._unknown == "reference" else [each.copy() for each in self._unseen]
        template = (
            "CASE WHEN a IS NULL THEN NULL WHEN b > 0 THEN inf WHEN b < 0 THEN -inf "
            "WHEN c = 0 THEN a END"
        )
        return self._apply(template, margin, rank, self._query.sum(unseen))


def _numbered(labels: Sequence[str]) -> dict[str, int]:
    return {label: at for at, label in enumerate(dict.fromkeys(labels))}


def _polynomials_of(spline: Spline, centres: Floats, radii: Floats) -> tuple[Indices, Floats]:
    """Run de Boor's recursion on polynomials in u, where x = centre + radius·u in each piece.

    With u from −1 to 1, their coefficients stay small, so that little cancels.
    """
    k = spline.degree
    t = np.pad(spline.knots, k, "edge")
    spans = np.flatnonzero(np.diff(t) > 0)
    powers = np.zeros((k + 1, k + 1, len(spans)))
    powers[0, 0] = 1.0
    for degree in range(1, k + 1):
        carried = np.zeros_like(powers[0])
        for r in range(degree):
            right, left = t[spans + r + 1], t[spans + r + 1 - degree]
            share = powers[r] / (right - left)
            times_u = radii * np.roll(share, 1, axis=0)
            powers[r] = carried + (right - centres) * share - times_u
            carried = (centres - left) * share + times_u
        powers[degree] = carried
    return spans[:, None] - k - 1 + np.arange(k + 1), powers.transpose(2, 0, 1)
