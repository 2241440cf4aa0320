"""Parse a condition, or what a formula has in one variable, into a tree. Nothing is run as code.

expression  = conjunction {"or" conjunction}
conjunction = negation {"and" negation}
negation    = "not" negation | comparison
comparison  = arithmetic {operator arithmetic} | arithmetic ["not"] "in" list
            | arithmetic "is" ["not"] "null"
arithmetic  = operands joined by | & + - * / // % ** as in Python
operand     = column | number | text | date | "(" expression ")" | list | function list
"""

import ast
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from dgd.errors import listing, nearest
from dgd.expressions.functions import FILL, FUNCTIONS, OF_TIMES
from dgd.expressions.tree import (
    KEYWORDS,
    LIST,
    NEGATIVE,
    Call,
    Column,
    Comparison,
    IsNull,
    Literal,
    Logic,
    Moment,
    Node,
    Test,
    columns_in,
    text_of,
)

DEEPEST = 50
MEAN = Literal("mean", "mean")
PYTHON_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*" """.strip()
QUOTED_NAME = "`(?:[^`]|``)*`"

_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:\d\d)?)?"
_TOKEN = rf"""\s*(?:(?P<date>{_DATE})
    |(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?!\w))
    |(?P<text>TEXT)
    |(?P<quoted>{QUOTED_NAME})
    |(?P<word>\w[\w.]*)
    |(?P<sign>[<>=!]=|<>|\*\*|//|[-+*/%^&|~<>=(),\[\]]))"""
_CONDITION_TOKEN, _FORMULA_TOKEN = (
    re.compile(_TOKEN.replace("TEXT", text), re.VERBOSE)
    for text in (r"""'(?:[^']|'')*'|"(?:[^"]|"")*" """, PYTHON_TEXT)
)
_OPTION = re.compile(r"\s*(\w+)\s*=(?!=)")
_OPERATORS = {"=": "eq", "==": "eq", "!=": "ne", "<>": "ne"}
_OPERATORS |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_ARITHMETIC = ("|",), ("&",), ("+", "-"), ("*", "/", "//", "%")  # the loosest first
_WORDS = {"|": "or", "&": "and"}
_NAMED = [*(name for name in FUNCTIONS if name.isalnum() and name != NEGATIVE), "isna"]
_EXAMPLE = "An example is: town == 'Oslo' and date >= 2024-01-31"

Fault = Callable[[int, str], ValueError]  # from a place in the text, and what is wrong there


def parse(text: str) -> Node:
    """Return the tree of a condition, or raise a `ValueError` that points at the fault."""
    if not isinstance(text, str):
        raise ValueError(f"A condition is text, not {text!r}. For a function, use filter().")

    def fault(at: int, message: str) -> ValueError:
        place = repr(rest[:30]) if (rest := text[at:].strip()) else "its end"
        found = f"The condition {text.rstrip()!r:.200} cannot be read at {place}"
        return ValueError(f"{found}: {message}. {_EXAMPLE}")

    parser = _Parser(text, fault)
    return parser.tested(parser.whole())


def parse_variable(text: str, fault: Fault, others: Collection[str] = ()) -> Node:
    """Return the tree of one of a formula's variables, which may call the functions `others`."""
    return _Parser(text, fault, others, in_formula=True).whole()


def number_in(text: str) -> Fraction | None:
    """Return the exact number that `text` spells, if it is one that float64 comes near."""
    with suppress(ValueError):
        if math.isfinite(near := float(text)):
            return Fraction(text.strip()) if near else Fraction(0)
    return None


class _Parser:
    def __init__(
        self, text: str, fault: Fault, others: Collection[str] = (), in_formula: bool = False
    ) -> None:
        self._text, self._fault, self._at, self._depth = text.rstrip(), fault, 0, 0
        self._others, self._in_formula = others, in_formula
        self._token = _FORMULA_TOKEN if in_formula else _CONDITION_TOKEN
        self._next = -1, "", 0  # the latest token: its start, its text and its end

    def whole(self) -> Node:
        node = self._joined("or")
        if self._at < len(self._text):
            raise self._needs(
                "an operator, or the end" if self._in_formula else "and, or, or the end"
            )
        return node

    def tested(self, node: Node) -> Node:
        """Return a node that must be true or false. In a formula, a number is true unless 0."""
        if isinstance(node, Test):
            return node
        if self._in_formula and not isinstance(node, Literal):
            return Comparison("ne", node, Literal(Fraction(0), "0"))
        raise self._needs("one of " + " ".join(_OPERATORS))

    def _joined(self, word: str) -> Node:
        parts: list[Node] = []
        while not parts or self._take(word):
            parts.append(self._joined("and") if word == "or" else self._negation())
        return self._logic(word, parts)

    def _logic(self, word: str, parts: list[Node]) -> Node:
        if len(parts) == 1 and word != "not":
            return parts[0]
        return Logic(word, tuple(map(self.tested, parts)))

    def _negation(self) -> Node:
        with self._deeper():
            if self._take("not"):
                return self._logic("not", [self._negation()])
            return self._comparison()

    def _comparison(self) -> Node:
        left = self._arithmetic()
        if columns_in(left) and self._take("is"):
            negated = self._take("not")
            self._require("null")
            return Logic("not", (IsNull(left),)) if negated else IsNull(left)
        if word := self._take("in", "not"):
            if word == "not":
                self._require("in")
            options = self._items(self._require("(", "["))
            node = self._logic("or", [self._compared("eq", left, each) for each in options])
            return node if word == "in" else Logic("not", (node,))
        links = list[Node]()
        while sign := self._take(*_OPERATORS):
            right = self._arithmetic()
            links.append(self._compared(_OPERATORS[sign], left, right))
            left = right
        return self._logic("and", links) if links else left

    def _compared(self, operator: str, left: Node, right: Node) -> Node:
        if not columns_in(left, right):
            raise self._needs("a column on one side (`backticks` go round a name with spaces)")
        sides = (left, right), (right, left)
        if any(text_of(one) is not None and not isinstance(other, Column) for one, other in sides):
            raise self._needs("a number before this point: only a column can be compared with text")
        return Comparison(operator, left, right)

    def _arithmetic(self, level: int = 0) -> Node:
        if level == len(_ARITHMETIC):
            return self._signed()
        node, depth = self._arithmetic(level + 1), self._depth
        sign, operands = "", [node]
        while following := self._take(*_ARITHMETIC[level]):
            if sign not in ("", following):
                operands, self._depth = [self._operation(sign, operands)], self._depth + 1
                self._require_shallow()
            sign = following
            operands.append(self._arithmetic(level + 1))
        self._depth = depth
        return self._operation(sign, operands) if sign else node

    def _operation(self, sign: str, operands: list[Node]) -> Node:
        if sign in _WORDS:
            return self._logic(_WORDS[sign], operands)
        return Call(sign, tuple(map(self._number, operands)))

    def _signed(self) -> Node:
        if sign := self._take("-", "+", "~"):
            with self._deeper():
                node = self._signed()
            if sign == "~":
                return self._logic("not", [node])
            match node:
                case Literal(Fraction() as value, text) if sign == "-" and text[0] in "0123456789.":
                    return Literal(-value, f"-{text}")
            return self._operation(NEGATIVE, [node]) if sign == "-" else self._number(node)
        base = self._operand()
        if not self._take("**", "^"):
            return base
        with self._deeper():
            return self._operation("**", [base, self._signed()])

    def _operand(self) -> Node:
        if self._take("("):
            node = self._joined("or")
            self._require(")")
            return node
        if self._others and self._take("["):
            return Call(LIST, tuple(self._items("[")))
        token = self._token.match(self._text, self._at)
        kind = (token and token.lastgroup) or "sign"
        if token is None or kind == "sign" or token[kind].lower() in KEYWORDS:
            raise self._needs("a column, a number, 'text' or a date")
        self._at, text = token.end(), token[kind]
        if kind == "word" and self._take("("):
            return self._call(text.removeprefix("np.").removeprefix("numpy."), token.start(kind))
        if kind == "word" and text.lower() in ("true", "false"):
            return Literal(Fraction(text.lower() == "true"), text)
        if kind == "word" and self._in_formula and text in ("np.inf", "numpy.inf"):
            return Literal(Fraction(2**1024), "np.inf")
        if kind in ("word", "quoted"):
            return Column(text if kind == "word" else text[1:-1].replace("``", "`"))
        if kind == "number":
            if (number := number_in(text)) is None:
                raise self._needs("a number within the range of float64 before this point")
            return Literal(number, text)
        return self._text_or_date(self._unquoted(text) if kind == "text" else text)

    def _unquoted(self, text: str) -> str:
        if not self._in_formula:
            return text[1:-1].replace(text[0] * 2, text[0])
        try:
            with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
                return ast.literal_eval(text)
        except (SyntaxError, ValueError):
            raise self._needs("text as Python writes it before this point") from None

    def _text_or_date(self, text: str) -> Literal:
        if not re.fullmatch(_DATE, text):
            return Literal(text, text)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError as error:
            raise self._needs(f"a real date before this point ({error})") from None
        since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
        finer = found[1].ljust(3, "0") if (found := re.search(r"\.\d{6}(\d{1,3})", text)) else 0
        return Literal(Moment(since // timedelta(microseconds=1) * 1000 + int(finer)), text)

    def _call(self, name: str, start: int) -> Node:
        if name not in (known := [*_NAMED, *self._others]):
            raise self._fault(
                start,
                f"there is no function {name!r}.{nearest(name, known)} "
                f"There are {listing(known, len(known))}",
            )
        options: dict[str, Node] = {}
        arguments = self._items("(", options if name in self._others else None)
        if name in self._others:
            return Call(name, tuple(arguments), tuple(options.items()))
        if len(arguments) != (arity := 1 if name == "isna" else FUNCTIONS[name].arity):
            raise self._fault(start, f"{name} takes {arity} argument(s), not {len(arguments)}")
        first, *rest = arguments
        if name == "isna":
            return IsNull(first if isinstance(first, Column) else self._number(first))
        if name in OF_TIMES and not isinstance(first, Column):
            raise self._fault(start, f"{name} takes a column of times, as it is")
        # In a formula, text after a column is "mean" or the level that its gaps get.
        unchecked = (
            name == FILL and self._in_formula and (MEAN in rest or isinstance(first, Column))
        )
        return Call(name, (self._number(first), *(rest if unchecked else map(self._number, rest))))

    def _items(self, opening: str, options: dict[str, Node] | None = None) -> list[Node]:
        """Return what stands between brackets. What is given by name goes to `options`."""
        items, closing, first = list[Node](), {"(": ")", "[": "]"}[opening], True
        while first or self._take(","):
            first = False
            if options is not None and (option := _OPTION.match(self._text, self._at)):
                self._at = option.end()
                options[option[1]] = self._joined("or")
            else:
                items.append(self._joined("or"))
        self._require(closing)
        return items

    def _number(self, node: Node) -> Node:
        if text_of(node) is not None:
            raise self._needs("a number before this point, not text")
        return node

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self._depth += 1
        self._require_shallow()
        yield
        self._depth -= 1

    def _require_shallow(self) -> None:
        if self._depth > DEEPEST:
            raise self._needs(f"at most {DEEPEST} levels of nesting")

    def _take(self, *wanted: str) -> str:
        if self._next[0] != self._at:
            token = self._token.match(self._text, self._at)
            text, end = (token[0].strip().lower(), token.end()) if token else ("", 0)
            self._next = self._at, text, end
        if (found := self._next[1]) not in wanted:
            return ""
        self._at = self._next[2]
        return found

    def _require(self, *wanted: str) -> str:
        if found := self._take(*wanted):
            return found
        raise self._needs("one of " + " ".join(wanted))

    def _needs(self, wanted: str) -> ValueError:
        return self._fault(
            len(self._text) - len(self._text[self._at :].lstrip()), f"it needs {wanted}"
        )
