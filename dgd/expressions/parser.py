"""The conditions that `where` takes, parsed into a tree. They are never run as code.

condition  = conjunction {"or" conjunction}
conjunction = negation {"and" negation}
negation   = "not" negation | "(" condition ")" | comparison
comparison = operand {operator operand} | operand ["not"] "in" "(" operand {"," operand} ")"
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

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
class Literal:
    value: int | float | str | datetime
    text: str


@dataclass(frozen=True)
class Comparison:
    operator: str  # as Python's `operator` module names it
    left: Column | Literal
    right: Column | Literal


@dataclass(frozen=True)
class Logic:
    word: str  # "and", "or" or "not"
    parts: "list[Node]"


Node = Comparison | Logic


def parse(text: str) -> Node:
    """Return the tree of a condition, or raise a `ValueError` that points at the fault."""
    return _Parser(text).whole()


def comparisons(node: Node) -> Iterator[Comparison]:
    """Yield the leaves of a tree, from left to right."""
    if isinstance(node, Comparison):
        yield node
    else:
        for part in node.parts:
            yield from comparisons(part)


def columns_in(node: Node) -> list[str]:
    """Return the names of the columns in a tree, each once."""
    operands = (side for each in comparisons(node) for side in (each.left, each.right))
    return list(dict.fromkeys(side.name for side in operands if isinstance(side, Column)))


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
            return Literal(int(text.lower() == "true"), text)
        if kind in ("word", "quoted"):
            return Column(text)
        if kind == "number":
            return Literal(int(text) if text.lstrip("+-").isdigit() else float(text), text)
        if not re.fullmatch(_DATE, text):
            return Literal(text, text)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError as error:
            raise self._error(f"a real date before this point ({error})") from None
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
        return Literal(moment, text)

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
