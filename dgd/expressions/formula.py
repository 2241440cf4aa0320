"""From a formula's text to its terms. formulaic parses it, and evaluates none of it."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from dgd.display import printable
from dgd.errors import require
from dgd.expressions.parser import DEEPEST, PYTHON_TEXT, QUOTED_NAME, parse_variable
from dgd.expressions.tree import Call, Column, Node, columns_in, inside, is_call

Term = tuple[Node, ...]  # a product of variables. The intercept is that of none
Terms = dict[frozenset[Node], Term]  # in order, and each once whatever the order of its variables
Expansion = Callable[[str], Sequence[str]]

MOST_PRODUCTS, MOST_FACTORS = 20_000, 8  # terms as they are written, and variables in one
OTHER_COLUMNS = "."

_LONGEST = 2**20
_OFFSET = "offset"
_QUOTED = re.compile(f"{QUOTED_NAME}|{PYTHON_TEXT}")
_MARKED = re.compile(r"\n\n(.*?)⧛", re.DOTALL)  # formulaic's text up to a fault
_SHOWN = 60  # characters on each side of a fault


@dataclass(frozen=True)
class Formula:
    """The parts of `response ~ terms + offset(…) + [endogenous ~ instruments] | absorbed`."""

    text: str
    response: list[Node] = field(default_factory=list)
    intercept: bool = True
    terms: list[Term] = field(default_factory=list)  # main effects first, as in R
    offsets: list[Node] = field(default_factory=list)
    absorbed: list[Term] = field(default_factory=list)
    endogenous: list[Term] = field(default_factory=list)
    instruments: list[Term] = field(default_factory=list)


def parse_formula(
    text: str,
    functions: Collection[str],
    others: Callable[[list[str]], Sequence[str]] = lambda _: [OTHER_COLUMNS],
    entries: Expansion = lambda name: [name],
) -> Formula:
    """Parse a formula, or raise a `ValueError` that points into it.

    Args:
        functions: Those that it may call besides the row-wise ones.
        others: Gives the columns that `.` stands for, from those of the response.
        entries: Gives the columns that a name on the right stands for: for a vector, several.
    """
    require(isinstance(text, str) and text.strip(), "formula", "text, such as 'y ~ a + b'", text)
    return _Expander(text, [*functions, _OFFSET], others, entries).formula(_syntax_tree(text))


def pointing(text: str, at: int | str, message: str) -> str:
    """Return a message with the formula under it, marked at a place or where a name is."""
    if isinstance(at, str):
        found = re.search(rf"(?<![\w.]){re.escape(at)}(?![\w.(])", text)
        at = found.start() if found else max(text.find(at.partition("(")[0]), 0)
    start = max(at - _SHOWN, 0)
    before, after = (printable(re.sub(r"\s", " ", t)) for t in (text[start:at], text[at:][:_SHOWN]))
    return f"{message}\n    {before}{after}\n    {' ' * len(before)}^"


def fault(text: str, at: int | str, message: str) -> ValueError:
    return ValueError(pointing(text, at, f"The formula cannot be read: {message}."))


@lru_cache(16)  # a search over penalties parses one formula many times
def _syntax_tree(text: str) -> Any:
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
    from formulaic.parser.algos import tokenize, tokens_to_ast

    if len(text) > _LONGEST:
        raise fault(text, _LONGEST, f"it may have at most {_LONGEST:,} characters")
    # formulaic counts brackets also within quotes, so it gets blanks in their place.
    masked = _QUOTED.sub(
        lambda found: f"{found[0][0]}{'_' * (len(found[0]) - 2)}{found[0][0]}", text
    )
    for at, depth in enumerate(accumulate((c in "([{") - (c in ")]}") for c in masked)):
        if depth > DEEPEST:
            raise fault(text, at, f"it may have at most {DEEPEST} levels of nesting")
    resolver = DefaultOperatorResolver(feature_flags=DefaultFormulaParser.FeatureFlags.ALL)
    try:
        return tokens_to_ast(tokenize(masked), resolver)
    except FormulaicError as error:
        message, marked = str(error).partition("\n\n")[0].rstrip("."), _MARKED.search(str(error))
        raise fault(
            text, len(marked[1]) if marked else 0, message[:1].lower() + message[1:]
        ) from None


def _sign(node: Any) -> str:
    return node.operator.symbol if hasattr(node, "operator") else ""


def _start(node: Any) -> int:
    """Return where a part of the syntax tree begins in the text."""
    while _sign(node):
        node = node.args[0]
    return getattr(node, "source_start", None) or 0


def _terms(terms: Iterable[Term]) -> Terms:
    return {frozenset(term): term for term in terms}


class _Expander:
    """Multiplies a syntax tree out, and stops as soon as that gives too many terms."""

    def __init__(
        self,
        text: str,
        functions: Collection[str],
        others: Callable[[list[str]], Sequence[str]],
        entries: Expansion,
    ) -> None:
        self._text, self._functions, self._others, self._entries = text, functions, others, entries
        self._response: list[Node] | None = None
        self._absorbing, self._depth = False, 0

    def formula(self, tree: Any) -> Formula:
        *left, right = tree.args if _sign(tree) == "~" else [tree]
        response = list(self._sum(left[0], {}).values()) if left else []
        if any(len(term) != 1 for term in response):
            raise self._fault(left[0], "left of ~, arithmetic goes into I(), as in I(a * b)")
        self._response = [variable for (variable,) in response]
        right, *effects = right.args if _sign(right) == "|" else [right]
        stages: list[Any] = []
        terms = self._sum(right, {frozenset(): ()}, stages)
        if len(stages) > 1:
            raise self._fault(stages[1], "all instruments go into one [a + b ~ c + d]")
        first_stage = [self._listed(self._sum(side, {})) for stage in stages for side in stage.args]
        offsets = [term for term in terms.values() if any(is_call(v, _OFFSET) for v in term)]
        fitted = [term for term in self._listed(terms) if term not in offsets]
        if any(term != (Call(_OFFSET, (inside(term[0], _OFFSET),)),) for term in offsets):
            raise fault(self._text, _OFFSET, "an offset has one argument, and is a term of its own")
        self._absorbing = True
        absorbed = self._listed(self._sum(effects[0], {})) if effects else []
        parts: Any = fitted, [inside(v, _OFFSET) for (v,) in offsets], absorbed, *first_stage
        return Formula(self._text, self._response, frozenset() in terms, *parts)

    def _listed(self, terms: Terms) -> list[Term]:
        return sorted(filter(None, terms.values()), key=len)

    def _sum(self, node: Any, terms: Terms, stages: list[Any] | None = None) -> Terms:
        """Add to `terms`, or take from them, from left to right. First stages go to `stages`."""
        pending = [(node, True)]
        while pending:  # a long sum is a deep tree
            node, adds = pending.pop()
            if (sign := _sign(node)) in ("+", "-") and adds:
                *earlier, last = node.args
                pending += [(last, sign == "+"), *((each, True) for each in earlier)]
            elif sign == "~" and stages is not None and adds:
                stages.append(node)
            elif self._value(node) == "0":
                terms.pop(frozenset(), None) if adds else terms.setdefault(frozenset(), ())
            else:
                for key, term in self._expanded(node).items():
                    terms.setdefault(key, term) if adds else terms.pop(key, None)
                self._require_few(node, len(terms))
        return terms

    def _expanded(self, node: Any) -> Terms:
        if not (sign := _sign(node)):
            return self._variables(node)
        if sign in ("~", "|"):
            raise self._fault(node.args[-1], f"{sign} cannot stand before this")
        if (depth := self._depth) > DEEPEST:
            raise self._fault(node, f"it may have at most {DEEPEST} levels of nesting")
        self._depth += 1
        terms = self._sum(node, {}) if sign in "+-" else self._crossed(sign, *node.args)
        self._depth = depth
        return terms

    def _crossed(self, sign: str, left: Any, right: Any) -> Terms:
        if sign == "in":
            sign, left, right = "/", right, left
        these, times = self._expanded(left), partial(self._product, right)
        if sign == "**" or (sign == "^" and not self._absorbing):
            if not (power := self._value(right)).isdecimal() or not int(power[:9]):
                raise self._fault(
                    right, f"{sign} takes a whole number above 0. For a power, use I()"
                )
            terms = dict(these)
            for _ in range(min(int(power[:9]), MOST_FACTORS + 1) - 1):
                terms |= {
                    key: term for key, term in times(terms, these).items() if key not in terms
                }
            return terms
        those = self._expanded(right)
        if sign == "/":
            outer = tuple(dict.fromkeys(variable for term in these.values() for variable in term))
            return these | times(_terms([outer]), those)
        return these | those | times(these, those) if sign == "*" else times(these, those)

    def _product(self, node: Any, these: Terms, those: Terms) -> Terms:
        terms: Terms = {}
        for first in these.values():
            for second in those.values():
                if len(term := tuple(dict.fromkeys(first + second))) > MOST_FACTORS:
                    raise self._fault(node, f"a term may have at most {MOST_FACTORS} variables")
                terms.setdefault(frozenset(term), term)
            self._require_few(node, len(terms))
        return terms

    def _variables(self, token: Any) -> Terms:
        if (value := self._value(token)) == "1":
            return _terms([()])
        if value == OTHER_COLUMNS and self._response is not None:
            return _terms((Column(name),) for name in self._others(columns_in(*self._response)))
        if value:
            raise self._fault(token, "a number or text goes into a function, as in I(2 * x)")
        start, size = token.source_start, len(token.token)
        start, size = {"{": (start + 1, size), "`": (start, size + 2)}.get(
            self._text[start], (start, size)
        )
        text = self._text[start : start + size]
        node: Node = Column(text)
        if token.kind.value != "name" or text.startswith("`"):
            node = parse_variable(
                text, lambda at, why: fault(self._text, start + at, why), self._functions
            )
        if not columns_in(node):
            raise self._fault(token, "a term needs a column")
        if isinstance(node, Column) and self._response is not None:
            return _terms((Column(name),) for name in self._entries(node.name))
        return _terms([(node,)])

    def _value(self, node: Any) -> str:
        return node.token if not _sign(node) and node.kind.value == "value" else ""

    def _require_few(self, node: Any, count: int) -> None:
        if count > MOST_PRODUCTS:
            raise self._fault(node, f"it multiplies out to over {MOST_PRODUCTS:,} terms, the limit")

    def _fault(self, node: Any, message: str) -> ValueError:
        return fault(self._text, _start(node), message)
