"""The value of an expression in SQL: a double, with NULL for a missing one.

This is `evaluation.py` for a database, case by case.
"""

import math
from collections.abc import Mapping
from functools import partial, reduce

from dgd.expressions.evaluation import evaluate
from dgd.expressions.functions import FILL, FUNCTIONS
from dgd.expressions.parser import MEAN
from dgd.expressions.sql.columns import Columns, Labels
from dgd.expressions.sql.query import Sql
from dgd.expressions.tree import (
    SIGNS,
    Call,
    Column,
    Comparison,
    IsNull,
    Logic,
    Node,
    columns_in,
    spelt,
    text_of,
)
from dgd.values.vocabulary import Known

FINITE = "CASE WHEN ABS(a) < inf THEN a END"  # NaN is below nothing, in any database
_TRUTH = "CASE a WHEN TRUE THEN b WHEN FALSE THEN c END"
_SIGNS = SIGNS | {"eq": "=", "ne": "<>"}


class Translator:
    """Translates trees over some columns. `means` are those that `fill` learned."""

    def __init__(self, columns: Columns, means: Mapping[str, float]) -> None:
        self._columns, self._means, self._apply = columns, means, columns.query.apply

    def position(self, column: Column) -> int:
        return self._columns.schema.positions([column.name])[0]

    def labelled(self, node: Node) -> int | None:
        """Return the position of a column of labels, if the node is one."""
        j = self.position(node) if isinstance(node, Column) else None
        return j if j in self._columns.schema.levels else None

    def value(self, node: Node) -> Sql:
        apply, columns = self._apply, self._columns
        if not columns_in(node):
            number = float(evaluate(node, None))  # type: ignore[arg-type]
            return apply("CAST(a AS DOUBLE)", None if math.isnan(number) else number)
        match node:
            case Column():
                return apply(FINITE, columns.number(self.position(node)))
            case Call(name, (Column() as column,)) if FUNCTIONS[name].of_clock:
                part = apply(FUNCTIONS[name].sql, columns.clock(self.position(column)))
                return apply("CAST(a AS DOUBLE)", part)
            case Call(name, (operand, filler)) if name == FILL and filler == MEAN:
                return apply(FUNCTIONS[FILL].sql, self.value(operand), self._means[spelt(operand)])
            case Call(name, arguments):
                function = partial(apply, FUNCTIONS[name].sql)
                values = list(map(self.value, arguments))
                chain = len(values) > FUNCTIONS[name].arity
                return apply(FINITE, reduce(function, values) if chain else function(*values))
        return apply(_TRUTH, self._test(node), 1, 0)

    def _test(self, node: Node) -> Sql:
        """Return a node as true, false or NULL."""
        apply = self._apply
        match node:
            case IsNull(operand):
                j = self.labelled(operand)
                return apply("a IS NULL", self.value(operand) if j is None else self._labels(j).key)
            case Logic("not", (part,)):
                return apply("NOT a", self._test(part))
            case Logic(word, parts):
                return reduce(partial(apply, f"a {word} b"), map(self._test, parts))
            case Comparison(operator, left, right):
                sides = self._as_labels(node) or [self.value(left), self.value(right)]
                return apply(f"a {_SIGNS[operator]} b", *sides)
        return apply("a <> 0", self.value(node))

    def _labels(self, j: int) -> Labels:
        return self._columns.labels(j, self._columns.schema.levels[j])

    def _as_labels(self, node: Comparison) -> list[Sql] | None:
        """Return both sides, if it is text that is compared."""
        columns, sides = self._columns, (node.left, node.right)
        positions = [j for side in sides if (j := self.labelled(side)) is not None]
        texts = [text for side in sides if (text := text_of(side)) is not None]
        is_equality = node.operator in ("eq", "ne")
        if not texts:
            return [*map(columns.text, positions)] if len(positions) == 2 and is_equality else None
        (j,), query = positions, columns.query
        (label,), labels = Known(columns.schema.levels[j]).spell(texts), self._labels(j)
        if is_equality and (keys := labels.keys_of(label)):
            return [labels.key, query.constant(keys[0])]
        pair = [query.apply(query.dialect.sortable, columns.text(j)), query.constant(label)]
        return pair if text_of(node.left) is None else pair[::-1]
