"""The variables that have levels: a category, and the cells of several."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from math import prod
from typing import Any, Self

import numpy as np

from dgd.design.variables import (
    Learning,
    Request,
    Variable,
    arguments_of,
    name_of,
    options_of,
    require_values,
)
from dgd.errors import DataError, unknown_name
from dgd.expressions.evaluation import Rows, evaluate, looked_up
from dgd.expressions.functions import FILL, FUNCTIONS
from dgd.expressions.parser import MEAN
from dgd.expressions.tree import (
    LARGEST,
    Call,
    Column,
    Literal,
    Node,
    Test,
    children,
    inside,
    is_call,
    text_of,
)
from dgd.rows import Floats, Indices, Levels, Schema
from dgd.stats.distribution import Frequencies, Sketch
from dgd.storage.records import record
from dgd.values.labels import MAX_LEVELS, in_order, label_of, number_label, too_many_levels
from dgd.values.vocabulary import Known

# After its levels, a variable has two more codes for new rows: one that adds nothing, and a fault.
NO_TERM, UNSEEN = "\0no term", "\0unseen"

_OTHER, _MISSING = "(other)", "(missing)"


@record("Factor", "source levels leading missing other")
@dataclass(frozen=True, eq=False)
class Factor(Variable):
    """A category: a column of labels, `C`, `cut`, or `fill` with a label."""

    levels: Sequence[str] = ()  # in order
    leading: Sequence[str] = ()  # what decided that order
    missing: str | None = None  # the level that gaps have
    other: str | None = None  # the level that rare and unseen ones share
    function = "C"
    parameters = "contrasts", "reference", "missing", "min_count"

    @property
    def name(self) -> str:
        return name_of(self._inner)

    @cached_property
    def argument(self) -> Node:
        return inside(self._inner, FILL if self._filler is not None else "cut")

    @cached_property
    def breaks(self) -> Floats | None:
        """The finite ends of its bins, if it is a `cut`."""
        if not is_call(self._inner, "cut"):
            return None
        breaks = self._increasing("breaks", options_of(self._inner, ["breaks"]).get("breaks"))
        return breaks[np.abs(breaks) < LARGEST]

    @property
    def min_count(self) -> int:
        return int(self.options.get("min_count", 0))

    @property
    def keeps_gaps(self) -> bool:
        """Whether a missing value is a level."""
        return "missing" in self.options or self._filler is not None

    @cached_property
    def known(self) -> Known:
        """The labels that rows can have, without those that stand for gaps or for rare ones."""
        made_up = self.other, self.missing if self._filler is None else None
        return Known([level for level in self.levels if level not in made_up])

    @cached_property
    def domain(self) -> Levels | None:
        """The labels that a computed value can have, if the formula alone tells them."""
        if self.breaks is not None:
            ends = ["-inf", *map(label_of, self.breaks.tolist()), "inf"]
            return tuple(f"({a}, {b}{')' if b == 'inf' else ']'}" for a, b in pairwise(ends))
        if isinstance(inside(self.argument, "I"), Test):
            return "False", "True"
        return tuple(map(str, range(self._values.stop))) if self._values else None

    def check(self) -> None:
        self._require(self.options.get("missing", "level") == "level", "missing='level'")
        self._require(self._reference != "", "a label as the reference")
        self._require(self.breaks is None or len(self.breaks), "a finite break")
        self._whole("min_count", 0, 0, 2**53)
        super().check()

    def learn(self, columns: Schema, rows: Rows) -> Learning[Self]:
        keeps_gaps, labels = self.keeps_gaps, self._codes(rows)[1]
        if labels is None:
            sketch = yield Request(self._numbers, partial(Sketch, MAX_LEVELS), 2**20)
            if sketch.shift:
                raise too_many_levels(self.name)
            labels = tuple(map(label_of, sketch.lows.tolist()))
            counts = np.append(sketch.counts, sketch.n_missing)
        elif self.domain or self.min_count or keeps_gaps or not columns.every_level_occurs:
            lowest = self._values.start if self._values and self.breaks is None else 0
            possible = slice(lowest, None if keeps_gaps else -1)
            enough = partial(_all_occur, possible, max(self.min_count, 1))
            start = partial(Frequencies.zero, len(labels))
            counts = (yield Request(self._numbers, start, 8 * len(labels), enough)).counts
        else:
            counts = np.append(np.ones(len(labels), np.int64), 0)
        count_of = {label: n for label, n in zip(labels, counts.tolist(), strict=False) if n}
        missing = None
        if self._filler is not None:
            (missing,) = Known(labels).spell([self._filler])
        elif keeps_gaps:
            missing = _unlike(_MISSING, labels)
        if missing is not None and counts[-1]:
            count_of[missing] = count_of.get(missing, 0) + counts[-1]
        require_values(len(count_of), self.argument)
        levels = [label for label, n in count_of.items() if n >= self.min_count]
        other = _unlike(_OTHER, labels) if len(levels) < len(count_of) else None
        learned = replace(
            self, missing=missing, other=other, leading=self._leading(columns, levels)
        )
        return learned.with_levels(levels)

    def with_levels(self, levels: Iterable[str], first: Sequence[str] = ()) -> Self:
        """Return the variable with these levels, in order."""
        own, last = set(levels) - {self.other}, [self.other] if self.other else []
        if self.missing in own and self._filler is None:
            own, last = own - {self.missing}, [self.missing, *last]
        leading = list(dict.fromkeys([*first, *self.leading]))
        ordered = [*in_order(own, leading), *last]
        if leading and leading[0] in last:
            ordered.sort(key=leading[0].__ne__)
        return replace(self, levels=ordered, leading=leading)

    def apply(self, rows: Any) -> list[Floats]:
        """Return each row's place among the levels, and after those `NO_TERM` and `UNSEEN`."""
        codes, labels = self._codes(rows)
        if labels is None:
            known = self._sorted_numbers
            at = known.searchsorted(codes)
            found = np.where(np.append(known, np.nan)[at] == codes, at, len(known))
            codes, labels = found + 0 * codes, self._number_labels
        return [looked_up(codes, rows.remembered(self, labels, self._table))]

    def label_in(self, row: Rows) -> str:
        """Return what a single row has, for a message."""
        (code,), labels = self._codes(row)
        return _MISSING if np.isnan(code) else labels[int(code)] if labels else label_of(code)

    def is_like(self, other: Self) -> bool:
        pooled_alike = not self.min_count or self.levels == other.levels
        return super().is_like(other) and pooled_alike

    @cached_property
    def _inner(self) -> Node:
        return inside(self.node, self.function)

    @cached_property
    def _filler(self) -> str | None:
        return label_filled(self._inner)

    @cached_property
    def _values(self) -> range | None:
        """All that its function can give, if those are few."""
        node = inside(self.argument, "I")
        return FUNCTIONS[node.name].values if isinstance(node, Call) else None

    @cached_property
    def _reference(self) -> str | None:
        """The label that the formula names: as `reference=`, or in `Treatment`."""
        given = arguments_of(self.node, self.parameters) if is_call(self.node, "C") else {}
        node = given.get("reference") or given.get("contrasts")
        if is_call(node, "Treatment") and len(children(node)) == 1:
            (node,) = children(node)
        self._require(isinstance(node, Literal | None), "a label as the reference")
        if isinstance(node, Literal) and isinstance(node.value, Fraction):
            return number_label(node.text) or node.text.capitalize()
        return node.text if isinstance(node, Literal) else None

    def _leading(self, columns: Schema, levels: Sequence[str]) -> list[str]:
        """Return the levels that come first: a reference, then those of an ordered category."""
        order: Sequence[str] = self.domain or ()
        if isinstance(self.argument, Column) and self.domain is None:
            (j,) = columns.positions([self.argument.name])
            order = columns.leading.get(j, ())
        wanted = order if self._reference is None else Known(levels).spell([self._reference])
        required = not self.levels and (self._reference or not self.min_count)  # of the first rows
        if required and wanted and set(wanted).isdisjoint(levels):
            place = f"the rows' levels of {self.name!r}, to be the reference"
            raise unknown_name(wanted[0], in_order(levels), place)
        return list(dict.fromkeys([*wanted, *order]))

    def _codes(self, rows: Rows) -> tuple[Floats, Sequence[str] | None]:
        """Return each row's index in some labels; or else its number, and None."""
        node, breaks = self.argument, self.breaks
        if breaks is None and isinstance(node, Column) and (coded := rows.labels(node.name)):
            return coded
        values = evaluate(node, rows)
        return values if breaks is None else breaks.searchsorted(values) + 0 * values, self.domain

    def _numbers(self, rows: Rows) -> Floats:
        return self._codes(rows)[0]

    @cached_property
    def _sorted_numbers(self) -> Floats:
        return np.sort(np.array(self.known.levels, np.float64))

    @cached_property
    def _number_labels(self) -> Levels:
        return *map(label_of, self._sorted_numbers.tolist()), UNSEEN

    @cached_property
    def _code_of(self) -> dict[str | None, int]:
        return {level: code for code, level in enumerate(self.levels)}

    def _table(self, labels: Sequence[str]) -> Floats:
        """Return the code of each label, and then that of a gap."""
        code_of, n, known = self._code_of, len(self.levels), self.known.position
        new = code_of.get(self.other, n) if self.min_count else n + 1
        own = labels[:-1] if labels and labels[-1] is UNSEEN else labels
        codes = [code_of[each] if each in known else new for each in self.known.spell(own)]
        gap = np.nan if self.missing is None else code_of.get(self.missing, new)
        return np.array([*codes, *[new] * (len(labels) - len(own)), gap], np.float64)


def label_filled(node: Node) -> str | None:
    """Return the label of `fill(column, 'label')`, if the node is that."""
    filler = node.arguments[1] if is_call(node, FILL) else None
    return None if filler == MEAN else text_of(filler)


def _unlike(label: str, labels: Sequence[str]) -> str:
    return _unlike(f"({label})", labels) if label in labels else label


def _all_occur(codes: slice, least: int, found: Frequencies) -> bool:
    return bool((found.counts[codes] >= least).all())


@record("Cells", "factors cells")
@dataclass(frozen=True, eq=False)
class Cells:
    """The combinations of some factors' levels that occur. Their labels are their numbers."""

    factors: Sequence[int]  # among the formula's variables
    cells: Indices = field(default_factory=lambda: np.empty((0, 0), np.intp))  # codes, by factor

    @cached_property
    def levels(self) -> Levels:
        return tuple(map(str, range(self.cells.shape[1])))

    def learn(self, factors: Sequence[Factor]) -> Learning[Self]:
        sizes = [len(factor.levels) for factor in factors]
        require_few_terms(prod(sizes), [factor.name for factor in factors])
        start, enough = partial(Frequencies.zero, prod(sizes)), partial(_all_occur, slice(-1), 1)
        found = yield Request(partial(_cell_of_rows, factors), start, 8 * prod(sizes), enough)
        return self.having(np.flatnonzero(found.counts[:-1]), factors)

    def having(self, numbers: Indices, factors: Sequence[Factor]) -> Self:
        """Return the cells with these numbers among all combinations."""
        sizes = [len(factor.levels) for factor in factors]
        return replace(self, cells=np.array(np.unravel_index(numbers, sizes, "F")))

    def joined(
        self, parts: Iterable[tuple[Self, Sequence[Factor]]], factors: Sequence[Factor]
    ) -> Self:
        """Return the cells of all parts, each of which has some of the levels of `factors`."""
        numbers, sizes = [], [len(factor.levels) for factor in factors]
        require_few_terms(prod(sizes), [factor.name for factor in factors])
        for part, own in parts:
            tables = (
                list(map(Known(new.levels).position.get, old.levels))
                for old, new in zip(own, factors, strict=True)
            )
            codes = [np.array(table)[old] for table, old in zip(tables, part.cells, strict=True)]
            numbers.append(np.ravel_multi_index(codes, sizes, order="F"))
        return self.having(np.unique(np.concatenate(numbers)), factors)

    def table(self, factors: Sequence[Factor]) -> Floats:
        """Return the code of each combination of codes, `NO_TERM` and `UNSEEN` among those."""
        n = self.cells.shape[1]
        table = np.full([len(factor.levels) + 2 for factor in factors], n, np.float32, "F")
        table[tuple(self.cells)] = np.arange(n)
        for axis in range(table.ndim):
            np.moveaxis(table, axis, 0)[-1] = n + 1
        return np.append(table.ravel("F"), np.float32(np.nan))


def cell_numbers(codes: Sequence[Floats], sizes: Sequence[int]) -> Floats:
    """Number the combinations of codes, with the first factor changing fastest, as in R."""
    number = codes[-1]
    for own, size in zip(codes[-2::-1], sizes[-2::-1], strict=True):
        number = number * size + own
    return number


def _cell_of_rows(factors: Sequence[Factor], rows: Rows) -> Floats:
    return cell_numbers([each.apply(rows)[0] for each in factors], [len(f.levels) for f in factors])


def require_few_terms(count: int, names: Sequence[str]) -> None:
    if count > MAX_LEVELS:
        raise DataError(
            f"{':'.join(names)} would make {count:,} terms, and the limit is {MAX_LEVELS:,}. Pool "
            "rare levels with C(column, min_count=), or leave the interaction out."
        )
