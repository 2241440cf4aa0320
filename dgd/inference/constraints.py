"""Linear constraints on coefficients, such as "2 * a - b = 1", parsed into R·θ = q.

The parser of formulas will not do: a term's name may hold anything, as `I(a + b):c[New York]` does,
so names are matched against those that the summary has.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import qr

from dgd.errors import DataError, require, unknown_name
from dgd.rows import Floats, Indices

_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SYMBOLS = "+-−*/()=,<>!^"
_WHOLE_NAME = re.compile(rf"\s*($|[{re.escape(_SYMBOLS.replace('(', ''))}])|\s")
_UNKNOWN = re.compile(rf"(\[[^\]]*\]?|\((\([^)]*\)|[^)])*\)?|[^{re.escape(_SYMBOLS)}])+")
_CONSTANT = -1  # takes the place of a term
_DEEPEST = 50  # of brackets
_DEPENDENT = 1e-12

Linear = dict[int, float]  # the factor of each term


@dataclass(frozen=True)
class Constraints:
    """matrix·coef[terms] = values, with a row for each of the `texts`."""

    texts: list[str]
    terms: Indices
    matrix: Floats
    values: Floats

    @classmethod
    def parse(cls, given: str | Sequence[str], names: Sequence[str]) -> Self:
        """Read constraints on the terms `names`. Commas part them, and "= 0" may be left out."""
        texts = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
        valid = texts and all(isinstance(text, str) for text in texts)
        require(valid, "constraints", "text such as 'a + b = 0', or a list of such", given)
        known = _Names(names)
        found = [each for text in texts for each in _Parser(str(text), known).constraints()]
        terms = sorted({at for _, row in found for at in row} - {_CONSTANT})
        matrix = np.array([[row.get(at, 0.0) for at in terms] for _, row in found])
        values = np.array([0.0 - row.get(_CONSTANT, 0.0) for _, row in found])
        return cls([text for text, _ in found], np.array(terms, np.intp), matrix, values)

    def independent(self) -> tuple[Floats, Floats]:
        """Return R and q without the rows that follow from others, or raise if they conflict."""
        R = self.matrix / np.abs(self.matrix).max(axis=0)
        lengths = np.abs(R).max(axis=1)
        R, q = R / lengths[:, None], self.values / lengths
        triangle, order = qr(R.T, mode="r", pivoting=True)
        kept = np.sort(order[: np.count_nonzero(np.abs(triangle.diagonal()) > _DEPENDENT)])
        if len(kept) < len(R):
            solution = np.linalg.lstsq(R[kept], q[kept], rcond=None)[0]
            if np.abs(R @ solution - q).max() > 1e-9 * np.abs(solution).max(initial=0):
                raise ValueError("The constraints contradict each other, so they cannot all hold.")
        return self.matrix[kept], self.values[kept]


class _Names:
    """Finds the names of terms in text."""

    def __init__(self, names: Sequence[str]) -> None:
        self._places, self._counts = {name: at for at, name in enumerate(names)}, Counter(names)
        self._lengths = sorted({len(name) for name in names if name}, reverse=True)

    def longest(self, text: str, start: int) -> str:
        """Return the longest name that stands at `start`, or nothing."""
        found = (text[start : start + n] for n in self._lengths)
        known = (name for name in found if name in self._places)
        return next((name for name in known if _WHOLE_NAME.match(text, start + len(name))), "")

    def term(self, name: str) -> Linear:
        if name not in self._places:
            raise unknown_name(name, self._places, "the summary")
        if self._counts[name] > 1:
            raise DataError(f"Several terms are named {name!r}. Rename the column, and fit again.")
        return {self._places[name]: 1.0}


class _Token(NamedTuple):
    value: Linear | str  # a term or a number; else a symbol, which is empty at the end
    start: int


class _Parser:
    """Recursive descent, which works out the factors as it goes."""

    def __init__(self, text: str, names: _Names) -> None:
        self._text, self._names, self._depth = text, names, 0
        self._tokens = [*self._scan(), _Token("", len(text))][::-1]

    def constraints(self) -> Iterator[tuple[str, Linear]]:
        """Yield each constraint's text, and what it says is zero. "a = b = 0" is two."""
        while True:
            sides = [self._side()]
            while self._take("="):
                self._take("=")
                sides.append(self._side())
            if self._tokens[-1].value not in (",", ""):
                raise self._unexpected("+, -, *, / or =")
            for (left, a), (right, b) in pairwise(sides if sides[1:] else [*sides, ("0", {})]):
                row = _plus(a, b, -1.0)
                if not np.isfinite(list(row.values())).all():
                    raise self._error("has a number that is too large")
                if _is_number(row):
                    raise self._error("says nothing of any term")
                yield f"{left} = {right}", row
            if not self._take(","):
                return

    def _scan(self) -> Iterator[_Token]:
        text, at = self._text, 0
        while at < len(text):
            name, number = self._names.longest(text, at), _NUMBER.match(text, at)
            if len(name) > (len(number[0]) if number else 0):
                yield _Token(self._names.term(name), at)
            elif number:
                yield _Token({_CONSTANT: float(name := number[0])}, at)
            elif text[at] == "`":
                if (stop := text.find("`", at + 1)) < 0:
                    raise self._error("has a backtick that is not closed")
                yield _Token(self._names.term((name := text[at : stop + 1])[1:-1]), at)
            elif text[at] in _SYMBOLS:
                yield _Token(text[at].replace("−", "-"), at)
            elif not text[at].isspace() and (unknown := _UNKNOWN.match(text, at)):
                yield _Token(self._names.term(name := unknown[0].rstrip()), at)
            at += len(name) or 1

    def _side(self) -> tuple[str, Linear]:
        start, value = self._tokens[-1].start, self._sum()
        return self._text[start : self._tokens[-1].start].strip(), value

    def _sum(self) -> Linear:
        total = self._product()
        while sign := self._take("+", "-"):
            total = _plus(total, self._product(), float(f"{sign}1"))
        return total

    def _product(self) -> Linear:
        result = self._factor()
        while symbol := self._take("*", "/"):
            other = self._factor()
            if symbol == "*" and _is_number(result):
                result, other = other, result
            if not _is_number(other):
                raise self._error(
                    "is not linear: a term can only be multiplied or divided by a number"
                )
            factor = other.get(_CONSTANT, 0.0)
            if symbol == "/" and not factor:
                raise self._error("divides by zero")
            result = _plus({}, result, factor if symbol == "*" else 1 / factor)
        return result

    def _factor(self) -> Linear:
        factor = 1.0
        while sign := self._take("+", "-"):
            factor *= float(f"{sign}1")
        if self._take("("):
            self._depth += 1
            if self._depth > _DEEPEST:
                raise self._error("has too many brackets")
            value = self._sum()
            if not self._take(")"):
                raise self._unexpected("a closing bracket")
            self._depth -= 1
        elif isinstance(own := self._tokens[-1].value, str):
            raise self._unexpected("a term or a number")
        else:
            value = own
            self._tokens.pop()
        return _plus({}, value, factor)

    def _take(self, *symbols: str) -> str:
        """Pass over the next token and return it, if it is one of these."""
        return str(self._tokens.pop().value) if self._tokens[-1].value in symbols else ""

    def _unexpected(self, wanted: str) -> ValueError:
        rest = self._text[self._tokens[-1].start :]
        return self._error(f"needs {wanted} at {f'{rest!r:.40}' if rest else 'its end'}")

    def _error(self, fault: str) -> ValueError:
        return ValueError(f"The constraint {self._text!r:.200} {fault}.")


def _plus(a: Linear, b: Linear, factor: float) -> Linear:
    """Return a + factor·b, without the terms that cancel."""
    total = a | {at: a.get(at, 0.0) + factor * own for at, own in b.items()}
    return {at: own for at, own in total.items() if own}


def _is_number(value: Linear) -> bool:
    return value.keys() <= {_CONSTANT}
