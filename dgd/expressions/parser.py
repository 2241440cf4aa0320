"""The conditions that `where` takes, parsed into a tree. They are never run as code.

condition  = conjunction {"or" conjunction}
conjunction = negation {"and" negation}
negation   = "not" negation | "(" condition ")" | comparison
comparison = operand {operator operand} | operand ["not"] "in" "(" operand {"," operand} ")"
           | column "is" ["not"] "null"
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fractions import Fraction

_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:\d\d)?)?"
_TOKEN = re.compile(
    rf"""\s*(?:(?P<date>{_DATE})
    |(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?!\w))
    |(?P<text>'(?:[^']|'')*'|"(?:[^"]|"")*")
    |(?P<quoted>`(?:[^`]|``)*`)
    |(?P<word>\w[\w.]*)
    |(?P<sign>[<>=!]=|<>|[<>=(),\[\]]))""",
    re.VERBOSE,
)
_OPERATORS = {"=": "eq", "==": "eq", "!=": "ne", "<>": "ne"}
_OPERATORS |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_KEYWORDS = "and", "or", "not", "in"
_DEEPEST = 50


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


@dataclass(frozen=True)
class Comparison:
    operator: str  # as Python's `operator` module names it
    left: Column | Literal
    right: Column | Literal


@dataclass(frozen=True)
class IsNull:
    column: Column


@dataclass(frozen=True)
class Logic:
    word: str  # "and", "or" or "not"
    parts: "list[Node]"


Node = Comparison | IsNull | Logic


def parse(text: str) -> Node:
    """Return the tree of a condition, or raise a `ValueError` that points at the fault."""
    return _Parser(text).whole()


def leaves(node: Node) -> Iterator[Comparison | IsNull]:
    """Yield the tests in a tree, from left to right."""
    if isinstance(node, Logic):
        for part in node.parts:
            yield from leaves(part)
    else:
        yield node


def columns_in(node: Node) -> list[str]:
    """Return the names of the columns in a tree, each once."""
    operands = (side for leaf in leaves(node) for side in vars(leaf).values())
    return list(dict.fromkeys(side.name for side in operands if isinstance(side, Column)))


def number_in(text: str) -> Fraction | None:
    """Return the exact number that `text` spells, if it is one that float64 comes near."""
    with suppress(ValueError):
        if math.isfinite(near := float(text)):
            return Fraction(text.strip()) if near else Fraction(0)
    return None


class _Parser:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ValueError(f"A condition is text, not {text!r}. For a function, use filter().")
        self._text, self._at, self._depth = text.rstrip(), 0, 0

    def whole(self) -> Node:
        node = self._joined("or")
        if self._at < len(self._text):
            raise self._error("and, or, or the end")
        return node

    def _joined(self, word: str) -> Node:
        parts: list[Node] = []
        while not parts or self._take(word):
            parts.append(self._joined("and") if word == "or" else self._negation())
        return Logic(word, parts)

    def _negation(self) -> Node:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise self._error(f"at most {_DEEPEST} levels of nesting")
        node: Node
        if self._take("not"):
            node = Logic("not", [self._negation()])
        elif self._take("("):
            node = self._joined("or")
            self._require(")")
        else:
            node = self._comparison()
        self._depth -= 1
        return node

    def _comparison(self) -> Node:
        left = self._operand()
        if isinstance(left, Column) and self._take("is"):
            negated = self._take("not")
            self._require("null")
            return Logic("not", [IsNull(left)]) if negated else IsNull(left)
        if word := self._take("in", "not"):
            if word == "not":
                self._require("in")
            closing, options = {"(": ")", "[": "]"}[self._require("(", "[")], list[Node]()
            while not options or self._take(","):
                options.append(self._compared("eq", left, self._operand()))
            self._require(closing)
            return Logic("or", options) if word == "in" else Logic("not", [Logic("or", options)])
        links, sign = list[Node](), self._require(*_OPERATORS)
        while sign:
            right = self._operand()
            links.append(self._compared(_OPERATORS[sign], left, right))
            left, sign = right, self._take(*_OPERATORS)
        return Logic("and", links)

    def _compared(self, operator: str, left: Column | Literal, right: Column | Literal) -> Node:
        if isinstance(left, Literal) and isinstance(right, Literal):
            raise self._error("a column on one side (`backticks` go round a name with spaces)")
        return Comparison(operator, left, right)

    def _operand(self) -> Column | Literal:
        token = _TOKEN.match(self._text, self._at)
        kind = token.lastgroup if token else None
        if token is None or kind in (None, "sign") or token[kind].lower() in _KEYWORDS:  # type: ignore[index]
            raise self._error("a column, a number, 'text' or a date")
        self._at, text = token.end(), token[kind]  # type: ignore[index]
        if kind in ("text", "quoted"):
            text = text[1:-1].replace(text[0] * 2, text[0])
        if kind == "word" and text.lower() in ("true", "false"):
            return Literal(Fraction(text.lower() == "true"), text)
        if kind in ("word", "quoted"):
            return Column(text)
        if kind == "number":
            if (number := number_in(text)) is None:
                raise self._error("a number within the range of float64 before this point")
            return Literal(number, text)
        if not re.fullmatch(_DATE, text):
            return Literal(text, text)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError as error:
            raise self._error(f"a real date before this point ({error})") from None
        since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
        finer = found[1].ljust(3, "0") if (found := re.search(r"\.\d{6}(\d{1,3})", text)) else 0
        return Literal(Moment(since // timedelta(microseconds=1) * 1000 + int(finer)), text)

    def _take(self, *wanted: str) -> str:
        token = _TOKEN.match(self._text, self._at)
        if token is None or (found := token[0].strip().lower()) not in wanted:
            return ""
        self._at = token.end()
        return found

    def _require(self, *wanted: str) -> str:
        if found := self._take(*wanted):
            return found
        raise self._error("one of " + " ".join(wanted))

    def _error(self, wanted: str) -> ValueError:
        rest = self._text[self._at :].strip()
        place = repr(rest[:30]) if rest else "its end"
        return ValueError(
            f"The condition {self._text!r:.200} cannot be read at {place}: "
            f"it needs {wanted}. An example is: town == 'Oslo' and date >= 2024-01-31"
        )
