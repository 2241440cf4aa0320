"""The value of an expression in each row: a float64, with NaN for a missing one.

True is 1 and false is 0. A value that is not finite counts as missing, as NULL does in SQL.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce

import numpy as np

from dgd.errors import DataError
from dgd.expressions.functions import FILL, FUNCTIONS
from dgd.expressions.parser import MEAN
from dgd.expressions.tree import (
    Call,
    Column,
    Comparison,
    IsNull,
    Literal,
    Logic,
    Node,
    spelt,
    text_of,
)
from dgd.jit import kernel
from dgd.rows import Floats
from dgd.values.fields import EXACT_FLOATS
from dgd.values.vocabulary import Known


class Rows(ABC):
    """The columns of some rows, by name."""

    @abstractmethod
    def numbers(self, name: str) -> Floats:
        """Return a column in float64. Times count days."""

    @abstractmethod
    def clock(self, name: str) -> Floats:
        """Return the whole seconds since 1970 that a timestamp has in its own zone."""

    def labels(self, name: str) -> tuple[Floats, Sequence[str]] | None:
        """Return each row's code and the labels that they stand for, if the column has any."""
        return None

    def mean(self, node: Node) -> float:
        """Return the mean that an expression had in the training rows."""
        raise NotImplementedError


def evaluate(node: Node, rows: Rows) -> Floats:
    """Return the value of each row. That of a constant is one number."""
    with np.errstate(all="ignore"):
        return _value(node, rows)


def _value(node: Node, rows: Rows) -> Floats:
    match node:
        case Literal():
            return np.asarray(node.number)
        case Column(name):
            return _finite(rows.numbers(name))
        case Call(name, (Column(column),)) if FUNCTIONS[name].of_clock:
            return FUNCTIONS[name].apply(rows.clock(column))
        case Call(name, (operand, filler)) if name == FILL and filler == MEAN:
            return FUNCTIONS[FILL].apply(_value(operand, rows), rows.mean(operand))
        case Call(name, arguments):
            function, values = FUNCTIONS[name], [_value(each, rows) for each in arguments]
            if name == "%" and (np.abs(values[0]) >= EXACT_FLOATS).any():
                raise DataError(
                    f"{spelt(node)} is computed in float64, which has lost the last digits of "
                    "numbers as large as these. To sample rows by an id, use split(by=)."
                )
            chain = len(values) > function.arity
            return _finite(reduce(function.apply, values) if chain else function.apply(*values))
        case IsNull(operand):
            labelled = isinstance(operand, Column) and rows.labels(operand.name)
            return 1.0 * np.isnan(labelled[0] if labelled else _value(operand, rows))
        case Logic("not", (part,)):
            return 1 - _value(part, rows)
        case Logic(word, parts):  # as in SQL, a missing value lies between false and true
            truths = (np.nan_to_num(_value(part, rows), nan=0.5) for part in parts)
            truth = reduce(np.minimum if word == "and" else np.maximum, truths)
            return np.where(truth == 0.5, np.nan, truth)
    assert isinstance(node, Comparison)
    left, right = _as_labels(node, rows) or (_value(node.left, rows), _value(node.right, rows))
    # Adding the product makes the result NaN if either side is.
    return getattr(operator, node.operator)(left, right) + 0 * left * right


def _finite(values: Floats) -> Floats:
    """Return the values with NaN for infinity."""
    return values + (values - values)


def _as_labels(node: Comparison, rows: Rows) -> list[Floats] | None:
    """Return the rank of each side's label, if it is text that is compared."""
    sides = node.left, node.right
    coded = [rows.labels(side.name) if isinstance(side, Column) else None for side in sides]
    texts = [text_of(side) is not None for side in sides]
    if not (any(texts) or (all(coded) and node.operator in ("eq", "ne"))):
        return None
    known = Known(next(filter(None, coded), (None, ()))[1])
    pairs = [
        own or (np.zeros(1), known.spell([text_of(side) or ""]))
        for side, own in zip(sides, coded, strict=True)
    ]
    rank = {label: at for at, label in enumerate(sorted({*pairs[0][1], *pairs[1][1]}))}
    return [looked_up(codes, np.array([*map(rank.get, labels), np.nan])) for codes, labels in pairs]


@kernel
def looked_up(codes: Floats, table: Floats) -> Floats:
    """Return each code's entry in a table, whose last entry is that of a missing code."""
    values = np.empty(len(codes))
    for i, code in enumerate(codes):
        values[i] = table[int(code) if 0 <= code < len(table) else -1]
    return values
