"""A formula's variables. Each learns from the training rows, applies to any, and names its parts.

`learn` is a generator. It yields a `Request` for each pass that it needs, is sent the total, and
returns the variable as it is learned. So all variables share their passes.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from dgd.errors import DataError, listing, nearest
from dgd.expressions.evaluation import Rows, evaluate
from dgd.expressions.formula import fault
from dgd.expressions.parser import parse_variable
from dgd.expressions.tree import (
    ATOM,
    LIST,
    NEGATIVE,
    Call,
    Column,
    Literal,
    Node,
    inside,
    is_call,
    spelt,
    walk,
)
from dgd.rows import Floats, Schema
from dgd.stats.distribution import ExactMean
from dgd.storage.records import record

Learned = TypeVar("Learned")
Learning = Generator["Request", Any, Learned]
Values = Callable[[Any], Floats]  # of some `Rows`

FUNCTIONS = "C", "Treatment", "cut", "bs", "poly"  # those that are not row-wise
_NO_NUMBERS = *FUNCTIONS, LIST, "offset"


class Request(NamedTuple):
    """Asks for a total of some values over the training rows."""

    values: Values
    start: Callable[[], Any]
    nbytes: int
    enough: Callable[[Any], bool] | None = None  # whether the rest of the rows can change nothing


@dataclass(frozen=True, eq=False)
class Variable:
    """What a formula has between two of its signs. Only its text and what it learned are stored."""

    source: str
    function: ClassVar[str] = ""  # that makes it
    parameters: ClassVar[Sequence[str]] = ()  # of that, after the first

    @cached_property
    def node(self) -> Node:
        return parse_variable(self.source, partial(fault, self.source), FUNCTIONS)

    @cached_property
    def argument(self) -> Node:
        """The row-wise expression that it is made from."""
        return inside(self.node, self.function)

    @cached_property
    def options(self) -> dict[str, Any]:
        return options_of(self.node, self.parameters) if is_call(self.node, self.function) else {}

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def parts(self) -> list[str]:
        """The names of its columns."""
        return [self.name]

    def check(self) -> None:
        """Raise a `ValueError` for arguments that can be refused before a row is read."""
        if inner := next((n for n in walk(self.argument) if is_call(n, *_NO_NUMBERS)), None):
            raise ValueError(f"{spelt(inner)} cannot stand here, where a number is needed")

    def learn(self, columns: Schema, rows: Rows) -> Learning[Self]:
        """`rows` has no row, but the labels of `columns`."""
        yield from ()
        return self

    def apply(self, rows: Rows) -> list[Floats]:
        return [evaluate(self.argument, rows)]

    def is_like(self, other: Self) -> bool:
        """Tell whether both give the same columns."""
        return self.source == other.source

    def _require(self, valid: object, wanted: str) -> None:
        if not valid:
            raise ValueError(f"{self.source} needs {wanted}")

    def _whole(self, name: str, default: int | None, lowest: int, highest: int) -> Any:
        value = self.options.get(name, default)
        whole = isinstance(value, float | int) and value % 1 == 0 and lowest <= value <= highest
        wanted = f"a whole number from {lowest} to {highest:,} as {name}"
        self._require(whole or value is None, wanted)
        return None if value is None else int(value)

    def _increasing(self, name: str, values: Any) -> Floats:
        numbers = isinstance(values, list) and all(isinstance(each, float) for each in values)
        rising = numbers and all(map(float.__lt__, values, values[1:]))
        self._require(rising, f"a list of increasing numbers as {name}")
        return np.array(values)


@record("Number", "source")
@dataclass(frozen=True, eq=False)
class Number(Variable):
    """A column, or a row-wise function of columns."""


def learn_mean(node: Node) -> Learning[float]:
    """Find the mean with which `fill` fills an expression's gaps."""
    found = yield Request(partial(evaluate, node), ExactMean, 1024)
    require_values(found.weight, node)
    return found.value


def require_values(count: int, node: Node) -> None:
    if not count:
        raise DataError(f"{name_of(node)!r} has only missing values. Leave it out of the formula.")


def name_of(node: Node) -> str:
    return node.name if isinstance(node, Column) else spelt(node, ATOM)


def options_of(call: Call, parameters: Sequence[str]) -> dict[str, Any]:
    """Return `arguments_of` a call as numbers, text and lists, where they are such."""
    return {name: _plain(node) for name, node in arguments_of(call, parameters).items()}


def arguments_of(call: Call, parameters: Sequence[str]) -> dict[str, Node]:
    """Return the arguments after the first by name, without those that are None."""
    if not 0 < len(call.arguments) <= 1 + len(parameters):
        raise ValueError(f"{call.name} takes a column, and then {listing(parameters)}")
    given = dict(zip(parameters, call.arguments[1:], strict=False))
    for name, node in call.options:
        if name not in parameters or name in given:
            found = f"{call.name} has no further argument {name!r}.{nearest(name, parameters)}"
            raise ValueError(f"{found} It has {listing(parameters)}")
        given[name] = node
    return {name: node for name, node in given.items() if node != Column("None")}


def _plain(node: Node) -> Any:
    if is_call(node, LIST):
        return list(map(_plain, node.arguments))
    if isinstance(node, Literal):
        return node.text if isinstance(node.value, str) else node.number
    size = _plain(inside(node, NEGATIVE)) if is_call(node, NEGATIVE) else None
    return -size if isinstance(size, float) else node
