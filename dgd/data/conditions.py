"""The step behind `where`: compare columns with numbers, text, dates or each other, exactly."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgd.data.clocks import Clock
from dgd.data.named import ByName, Named, kind_of_text, locate
from dgd.errors import DataError
from dgd.expressions import parser, tree
from dgd.expressions.evaluation import Rows, evaluate
from dgd.expressions.functions import OF_TIMES
from dgd.expressions.tree import Call, Comparison, IsNull, Literal, Logic, Moment, Node
from dgd.rows import Floats, Schema, Source, Tile
from dgd.rows.source import Bounds
from dgd.values.column import Column
from dgd.values.fields import NUMBERS, TIMES, BadCell, Form, Kind, Need, Spelling
from dgd.values.labels import read_values
from dgd.values.times import DAY, ISO, in_ticks
from dgd.values.vocabulary import folded

Outcomes = set[bool | None]

_TRUTH = False, None, True  # "and" takes the lowest, and "or" the highest
_ANY: Outcomes = set(_TRUTH)
_NUMBERS = "numbers"
_KERNELS = {"eq": pc.equal, "ne": pc.not_equal, "lt": pc.less, "le": pc.less_equal}
_KERNELS |= {"gt": pc.greater, "ge": pc.greater_equal}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


@dataclass(frozen=True)
class Where(ByName):
    """Keep the rows for which a condition is true.

    A comparison with a missing value is not true, and neither is its negation.
    """

    condition: str
    holds: bool  # if not, the rows for which it is not true
    readings: Mapping[str, str]  # of text that stands for something else: a date format, or numbers
    prunes = True

    def __call__(self, tile: Tile) -> Tile:
        true = self._evaluate(self._tree, tile, {})
        true = true.fill_null(False) if true.null_count else true
        if true.true_count == (len(tile) if self.holds else 0):
            return tile
        chosen = true.to_numpy(zero_copy_only=False)
        return tile.select(chosen if self.holds else ~chosen)

    @property
    def leaves_no_rest(self) -> bool:  # type: ignore[override]
        return self.holds  # else it is the training half of a split

    def may_keep(self, bounds: Callable[[str], Bounds | None]) -> bool:
        """Tell whether it may keep any of the rows whose columns lie within `bounds`."""
        outcomes = self._outcomes(self._tree, cache(bounds))
        return True in outcomes if self.holds else outcomes != {True}

    @property
    def columns(self) -> dict[str, str]:
        """How the data spells each name."""
        return {name: each.name for name, each in self.named.items()}

    def needs(self) -> Iterable[Need]:
        for leaf in tree.leaves(self._tree):
            for name in tree.columns_in(leaf):
                yield from self.named[name].needs(*self._form(leaf, name))

    def identity(self) -> Any:
        return [self.condition, self.holds, sorted(self.readings.items())]

    @cached_property
    def _tree(self) -> Node:
        return parser.parse(self.condition)

    @cached_property
    def _domains(self) -> dict[int, Form]:
        tests = (
            leaf
            for leaf in tree.leaves(self._tree)
            if _is_plain(leaf) and isinstance(leaf, Comparison)
        )
        return {id(leaf): self._find_domain(leaf) for leaf in tests}

    def __getstate__(self) -> dict[str, Any]:
        # `_domains` goes by the ids of nodes, which hold only in this process.
        return {name: value for name, value in vars(self).items() if name != "_domains"}

    def _domain(self, leaf: Comparison) -> Form:
        return self._domains.get(id(leaf)) or self._find_domain(leaf)

    def _find_domain(self, leaf: Comparison) -> Form:
        """Return as what the two sides are compared, or raise if a literal cannot be that."""
        names = tree.columns_in(leaf)
        columns, readings = [self.named[n] for n in names], [self.readings.get(n) for n in names]
        literal = next(
            (side for side in (leaf.left, leaf.right) if isinstance(side, Literal)), None
        )
        if literal is None:
            if any(c.kind is Kind.TIMESTAMP for c in columns) or set(readings) - {None, _NUMBERS}:
                return Form.TIME
            return (
                Form.NUMBER if any(readings) or not all(c.is_text for c in columns) else Form.TEXT
            )
        column, value = columns[0], literal.value
        if isinstance(value, Moment) and column.kind is not Kind.DURATION:
            return Form.TIME
        if isinstance(value, str) and column.is_text:
            equality = leaf.operator in ("eq", "ne")
            if column.kind in NUMBERS and read_values([value], Spelling())[0] in NUMBERS:
                return Form.LABEL if equality or column.kind is Kind.BOOLEAN else Form.NUMBER
            if column.kind not in NUMBERS or equality or parser.number_in(value) is not None:
                return Form.TEXT  # so '007' is not 7
        if column.kind is not Kind.TIMESTAMP and parser.number_in(literal.text) is not None:
            return Form.NUMBER
        if column.kind is not Kind.TIMESTAMP and isinstance(value, Fraction):  # true or false
            return Form.NUMBER
        wanted = "a date, written as 2024-01-31" if column.kind is Kind.TIMESTAMP else "a number"
        raise DataError(f"In {self.condition!r}, {literal.text!r} must be {wanted}.")

    def _form(self, leaf: Comparison | IsNull, name: str) -> tuple[Form, str | None]:
        """Return the form in which a test needs a column, with the format of its dates."""
        if isinstance(leaf, IsNull) or not _is_plain(leaf):
            return Form.AS_IS, None
        if (domain := self._domain(leaf)) is Form.TIME:
            reading = self.readings.get(name, _NUMBERS)
            return domain, ISO if reading == _NUMBERS else reading
        counts_days = domain is Form.NUMBER and self.named[name].kind in TIMES
        return (Form.TIME if counts_days else domain), None

    def _evaluate(self, node: Node, tile: Tile, known: dict[Any, pa.Array]) -> pa.Array:
        match node:
            case Logic("not", (part,)):
                return pc.invert(self._evaluate(part, tile, known))
            case Logic(word, parts):
                truths = (self._evaluate(part, tile, known) for part in parts)
                return reduce(pc.and_kleene if word == "and" else pc.or_kleene, truths)
            case IsNull(tree.Column(name)):
                return pa.array(self.named[name].missing(tile))
            case Comparison() if _is_plain(node):
                return self._compare(node, tile, known)
        values = evaluate(node, _Computed(self, tile))
        return pa.array(values == 1, mask=np.isnan(values))

    def _outcomes(self, node: Node, bounds: Callable[[str], Bounds | None]) -> Outcomes:
        """Return the values that a condition may have in rows that lie within `bounds`."""
        if isinstance(node, Comparison | IsNull) and _is_plain(node):
            with suppress(DataError):  # it is for the rows themselves to raise
                return self._outcomes_of_test(node, bounds)
        if not isinstance(node, Logic):
            return _ANY
        parts = [self._outcomes(part, bounds) for part in node.parts]
        if node.word == "not":
            return {None if each is None else not each for each in parts[0]}
        choose = partial(min if node.word == "and" else max, key=_TRUTH.index)
        return reduce(lambda a, b: set(map(choose, product(a, b))), parts)

    def _outcomes_of_test(
        self, leaf: Comparison | IsNull, bounds: Callable[[str], Bounds | None]
    ) -> Outcomes:
        names = tree.columns_in(leaf)
        named = self.named[names[0]]
        if len(names) > 1 or not named.carried or (found := bounds(named.name)) is None:
            return _ANY
        ends, gaps = found.ends, set() if found.complete else {isinstance(leaf, IsNull) or None}
        nothing = np.empty((len(ends), 0))
        tile = Tile.whole(Schema(1), nothing, nothing, None, 0, {Need(named.name): ends})

        def at_ends(node: Node) -> list[bool | None]:
            return self._evaluate(node, tile, {}).to_pylist()

        if len(ends) == 1:
            return {*at_ends(leaf), *gaps}
        # Text is stored in another order than it is compared in, and old writers count NaN.
        if ends.kind not in (*NUMBERS, *TIMES) or ends.missing().any():
            return _ANY
        if isinstance(leaf, IsNull):
            return {False, *gaps}
        if self._domain(leaf) not in (Form.NUMBER, Form.TIME) or leaf.left == leaf.right:
            return _ANY
        if leaf.operator not in ("eq", "ne"):
            return {*at_ends(leaf), *gaps}
        within = all(any(at_ends(replace(leaf, operator=each))) for each in ("le", "ge"))
        return {leaf.operator == "ne", *((True, False) if within else ()), *gaps}

    def _compare(self, leaf: Comparison, tile: Tile, known: dict[Any, pa.Array]) -> pa.Array:
        left, right, operator, domain = leaf.left, leaf.right, leaf.operator, self._domain(leaf)
        if isinstance(left, Literal):
            left, right, operator = right, left, _MIRRORED.get(operator, operator)
        assert isinstance(left, tree.Column) and isinstance(right, tree.Column | Literal)
        values = self._values(leaf, left.name, tile, known)
        if not isinstance(right, Literal):
            return _KERNELS[operator](
                *_comparable(values, self._values(leaf, right.name, tile, known))
            )
        if isinstance(right.value, Moment):
            days = pa.types.is_date32(values.type)  # which need no widening
            ticks, tick = (values.view(pa.int32()), DAY) if days else in_ticks(values)
            return _compare_integers(ticks, operator, Fraction(right.value.nanoseconds, tick))
        if domain is Form.NUMBER:
            number = (
                right.value if isinstance(right.value, Fraction) else Fraction(right.text.strip())
            )
            if not pa.types.is_floating(values.type):
                return _compare_integers(values, operator, number)
            with np.errstate(over="ignore"):  # 0.1 is the column's own 0.1, also in float32
                return _KERNELS[operator](values, values.type.to_pandas_dtype()(float(number)))
        text = read_values([right.text], Spelling())[1][0] if domain is Form.LABEL else right.text
        text = unicodedata.normalize("NFC", text)
        return _KERNELS[operator](values, folded(text) if self._ignores_case(left.name) else text)

    def _values(
        self, leaf: Comparison, name: str, tile: Tile, known: dict[Any, pa.Array]
    ) -> pa.Array:
        """Return a column as the comparison needs it. `known` has those that others needed."""
        named, domain, form = self.named[name], self._domain(leaf), self._form(leaf, name)
        if (name, domain) not in known:
            try:
                column = named.column(tile, *form)
            except BadCell as bad:
                raise self.error(named, bad, tile) from None
            values = column.numbers() if domain is Form.NUMBER else column.values
            if domain in (Form.TEXT, Form.LABEL) and self._ignores_case(name):
                encoded = values.dictionary_encode()
                plain = pa.array(map(folded, encoded.dictionary.to_pylist()), pa.string())
                values = plain.take(encoded.indices)
            known[name, domain] = values
        return known[name, domain]

    def error(self, named: Named, bad: BadCell, tile: Tile) -> DataError:
        advice = f"The condition {self.condition!r} needs that, so correct one of the two"
        return named.error(bad, tile, advice)

    def _ignores_case(self, name: str) -> bool:
        return getattr(self.named[name].spelling, "match_case", None) is False


def _is_plain(test: Node) -> bool:
    """Tell whether a test has only columns and literals, which are compared exactly."""
    return all(isinstance(side, tree.Column | Literal) for side in tree.children(test))


class _Computed(Rows):
    """The columns of a test that computes with them, in float64."""

    def __init__(self, step: Where, tile: Tile) -> None:
        self._step, self._tile = step, tile

    def numbers(self, name: str) -> Floats:
        named, reading = self._step.named[name], self._step.readings.get(name, _NUMBERS)
        form = (Form.AS_IS, None) if reading == _NUMBERS else (Form.TIME, reading)
        try:
            return named.column(self._tile, *form).floats().to_numpy(zero_copy_only=False)
        except BadCell as bad:
            raise self._step.error(named, bad, self._tile) from None

    def clock(self, name: str) -> Floats:
        return Clock(self._step.named[name], self._step.readings.get(name)).read(self._tile)[0]


def settle(
    source: Source, condition: str, readings: Mapping[str, str] | None = None
) -> tuple[Source, Where]:
    """Return a source that has the condition's columns, and the step that applies it.

    Which columns of text hold dates or numbers, and in which form, is decided here, once.
    """
    root = parser.parse(condition)
    source, named = locate(source, tree.columns_in(root), keep=[Kind.TEXT, *TIMES])
    calls = [each for each in tree.walk(root) if isinstance(each, Call) and each.name in OF_TIMES]
    for call in calls:
        (column,) = map(named.__getitem__, tree.columns_in(call))
        if not (
            column.is_text or column.kind in (TIMES if call.name == "days" else [Kind.TIMESTAMP])
        ):
            raise DataError(
                f"In {condition!r}, {call.name} needs timestamps, but {column.name!r} has none."
            )
    if readings is None:
        readings, timed = {}, tree.columns_in(*calls)
        for leaf in tree.leaves(root):
            sides, names = tree.children(leaf), tree.columns_in(leaf)
            moment = any(isinstance(getattr(side, "value", None), Moment) for side in sides)
            for name in names if moment or len(names) > 1 or not _is_plain(leaf) else ():
                if named[name].is_text and readings.get(name, _NUMBERS) == _NUMBERS:
                    dated = (
                        moment
                        if _is_plain(leaf)
                        else name in timed and named[name].kind is not Kind.DURATION
                    )
                    reading = _reading(source, named[name], dated)
                    readings |= {name: reading} if reading else {}
    return source, Where(named, condition, True, readings)


def _reading(source: Source, named: Named, dated: bool) -> str | None:
    """Return a text column's date format, or `_NUMBERS`, or None if it stays text."""
    kind = named.kind if named.spelling or dated else kind_of_text(source, named)
    if dated or kind is Kind.TIMESTAMP:
        return named.date_format(source)
    return None if kind is Kind.TEXT else _NUMBERS


def _compare_integers(values: pa.Array, operator: str, number: Fraction) -> pa.Array:
    """Compare integers with any number, without rounding either."""
    whole = math.ceil(number) if operator in ("lt", "ge") else math.floor(number)
    comparable = operator not in ("eq", "ne") or number.denominator == 1
    if comparable and (scalar := _scalar(whole, values.type)) is not None:
        return _KERNELS[operator](values, scalar)
    always = operator == "ne" or operator in (("lt", "le") if whole > 0 else ("gt", "ge"))
    return pc.equal(values, values) if always else pc.not_equal(values, values)


@lru_cache
def _scalar(number: int, type: pa.DataType) -> pa.Scalar | None:
    """Return the number in a type, or None if it lies beyond all values of that."""
    with suppress(pa.ArrowInvalid):
        return pa.scalar(str(number)).cast(type)
    return None


def _comparable(first: pa.Array, second: pa.Array) -> list[pa.Array]:
    """Return two columns in one type that holds both."""
    pair = [first, second]
    if first.type == second.type or Column(first).kind is Kind.TEXT:
        return pair
    if any(pa.types.is_floating(each.type) for each in pair):
        return [each.cast(pa.float64(), safe=False) for each in pair]
    if Column(first).kind not in TIMES:
        return [each.cast(pa.decimal256(76, 0)) for each in pair]
    wide = pa.decimal256(20, 0)
    return [
        pc.multiply(ticks.cast(wide), pa.scalar(tick).cast(wide))
        for ticks, tick in map(in_ticks, pair)
    ]
