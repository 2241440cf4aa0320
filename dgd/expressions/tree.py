"""The nodes of an expression, and how one is spelt."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TypeGuard

KEYWORDS = "and", "or", "not", "in"
SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
NEGATIVE, LIST = "negative", "list"  # the calls that are written as -x and as [a, b]
ATOM = 9  # how tightly a name or a call binds, which no operator does
LARGEST = sys.float_info.max

_DAY = 86_400 * 10**9
_BINDING = {"or": 1, "and": 2, "not": 3, "+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6}
_BINDING |= {NEGATIVE: 7, "**": 8}
_COMPARING = 4
_BARE = re.compile(r"[^\W\d][\w.]*")


@dataclass(frozen=True)
class Column:
    name: str


@dataclass(frozen=True)
class Moment:
    nanoseconds: int  # since 1970, in UTC


@dataclass(frozen=True)
class Literal:
    value: Fraction | str | Moment
    text: str

    @cached_property
    def number(self) -> float:
        """The value as a float64. A date counts days, and infinity is `LARGEST`."""
        value = self.value
        number = Fraction(value.nanoseconds, _DAY) if isinstance(value, Moment) else Fraction(value)
        return LARGEST if number > LARGEST else float(number)


@dataclass(frozen=True)
class Call:
    """A function, or an operator under its sign. An operator may have any number of operands."""

    name: str
    arguments: "tuple[Node, ...]"
    options: "tuple[tuple[str, Node], ...]" = ()  # the arguments that were given by name


@dataclass(frozen=True)
class Comparison:
    operator: str  # as Python's `operator` module names it
    left: "Node"
    right: "Node"


@dataclass(frozen=True)
class IsNull:
    operand: "Node"


@dataclass(frozen=True)
class Logic:
    word: str  # "and", "or" or "not"
    parts: "tuple[Node, ...]"


Test = Comparison | IsNull | Logic  # the nodes that are true or false
Node = Column | Literal | Call | Test


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Call():
            return *node.arguments, *(value for _, value in node.options)
        case Comparison():
            return node.left, node.right
        case IsNull():
            return (node.operand,)
        case Logic():
            return node.parts
    return ()


def is_call(node: Node | None, *names: str) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.name in names


def inside(node: Node, *names: str) -> Node:
    """Return the first argument of a call of one of these functions, or else the node."""
    return node.arguments[0] if is_call(node, *names) and node.arguments else node


def text_of(node: Node | None) -> str | None:
    """Return the text that a node is, if it is no number, date or anything else."""
    return node.value if isinstance(node, Literal) and isinstance(node.value, str) else None


def walk(node: Node) -> Iterator[Node]:
    """Yield a node and all below it, from left to right."""
    yield node
    for child in children(node):
        yield from walk(child)


def leaves(node: Node) -> Iterator[Comparison | IsNull]:
    """Yield the tests that a condition joins, from left to right."""
    if isinstance(node, Comparison | IsNull):
        yield node
    else:
        for part in children(node):
            yield from leaves(part)


def columns_in(*nodes: Node) -> list[str]:
    """Return the names of the columns in some trees, each once."""
    found = (each.name for node in nodes for each in walk(node) if isinstance(each, Column))
    return list(dict.fromkeys(found))


def spelt(node: Node, binding: int = 0) -> str:
    """Return the one text that a formula has for this tree, whichever way it was written."""
    own, text = _spelt(node)
    return f"({text})" if own < binding else text


def _spelt(node: Node) -> tuple[int, str]:
    """Return how tightly a node binds, and its text."""
    match node:
        case Column(name):
            bare = _BARE.fullmatch(name) and name.lower() not in (*KEYWORDS, "true", "false")
            return ATOM, name if bare else "`{}`".format(name.replace("`", "``"))
        case Literal(Fraction(), text):
            return _BINDING[NEGATIVE] if text.startswith("-") else ATOM, text
        case Literal(_, text):
            return ATOM, repr(text)
        case IsNull(operand):
            return ATOM, f"isna({spelt(operand)})"
        case Comparison(operator, left, right):
            sides = (spelt(side, _COMPARING + 1) for side in (left, right))
            return _COMPARING, f" {SIGNS[operator]} ".join(sides)
        case Logic("not", (part,)):
            return _BINDING["not"], f"not {spelt(part, _BINDING['not'])}"
        case Logic(word, parts):
            return _BINDING[word], f" {word} ".join(spelt(p, _BINDING[word] + 1) for p in parts)
    assert isinstance(node, Call)
    if own := _BINDING.get(name := node.name):
        first, *rest = node.arguments
        if name == NEGATIVE:
            return own, f"-{spelt(first, own)}"
        before, after = (own + 1, own - 1) if name == "**" else (own, own + 1)
        return own, f" {name} ".join([spelt(first, before), *(spelt(each, after) for each in rest)])
    named = (f"{option}={spelt(value)}" for option, value in node.options)
    given = ", ".join([*map(spelt, node.arguments), *named])
    return ATOM, f"[{given}]" if name == LIST else f"{name}({given})"
