"""Read text as numbers."""

import re
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from dgd.values.fields import EXACT_FLOATS, MISSING_NUMBERS, BadCell, Spelling

_NUMBER = r"^(?i:[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan))$"
_MARKED = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_INTEGER_TYPES = pa.int64(), pa.uint64(), pa.decimal256(76, 0)


def parse_numbers(text: pa.Array, spelling: Spelling, exact: bool = False) -> pa.Array:
    """Convert text to float64, or if `exact` to integers where float64 would round them.

    Raises:
        BadCell: If a cell is neither a number nor missing.
    """
    numbers = None
    if reads_plainly(spelling) or not (
        spelling.thousands or spelling.na_values or pc.any(pc.match_substring(text, ".")).as_py()
    ):
        with suppress(pa.ArrowInvalid):
            numbers = text.cast(pa.float64())
    if numbers is None:
        text = _plain(text, spelling)
        numbers = text.cast(pa.float64())
    if exact and (pc.max(pc.abs(numbers)).as_py() or 0) >= EXACT_FLOATS:
        digits = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
        digits = pc.if_else(pc.is_nan(numbers), None, digits)
        if pc.all(pc.match_substring_regex(digits, r"^-?\d+$")).as_py():
            for integers in _INTEGER_TYPES:
                with suppress(pa.ArrowInvalid):
                    return digits.cast(integers)
    return numbers


def reads_plainly(spelling: Spelling) -> bool:
    """Tell whether every cell that looks like 1.234 is that number."""
    point = spelling.decimal == "." or not (spelling.decimal or spelling.semicolons)
    return point and not (spelling.thousands or spelling.na_values)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first cell that shows one beyond doubt."""
    marked = filter(None, (_MARKED.fullmatch(cell) for cell in cells if "." in cell or "," in cell))
    return next((found[1] for found in marked if not _GROUPED.fullmatch(found[0])), None)


def missing_numbers(text: pa.Array, spelling: Spelling) -> pa.Array:
    """Return which cells, already without their padding, stand for a missing number."""
    gaps = pc.is_in(pc.ascii_lower(text), pa.array([*MISSING_NUMBERS, None]))
    if spelling.na_values:
        return pc.or_(gaps, pc.is_in(text, pa.array(spelling.na_values)))
    return gaps


def _plain(cells: pa.Array, spelling: Spelling) -> pa.Array:
    """Return the cells as Arrow reads numbers, with null for the missing ones."""
    cells = pc.utf8_trim_whitespace(cells)
    text = pc.if_else(missing_numbers(cells, spelling), None, cells)
    decimal = spelling.decimal or _settled_mark(text, spelling)
    if mark := spelling.thousands:
        mark = r"[\s\pZ]" if mark.isspace() else rf"\x{{{ord(mark):x}}}"
        grouped = pc.match_substring_regex(text, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+([.,]\d*)?$")
        text = pc.if_else(grouped, pc.replace_substring_regex(text, mark, ""), text)
    if decimal == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    if not pc.all(pc.match_substring_regex(text, _NUMBER), min_count=0).as_py():
        for word, digit in ("true", "1"), ("false", "0"):
            text = pc.if_else(pc.equal(pc.ascii_lower(text), word), digit, text)
        if (row := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
            raise BadCell(row, cells[row].as_py(), "is not a number")
    return text


def _settled_mark(text: pa.Array, spelling: Spelling) -> str:
    """Return the decimal mark of these cells, or raise if it may separate thousands."""
    if spelling.thousands in (".", ","):
        return "," if spelling.thousands == "." else "."
    doubtful = pc.match_substring_regex(text, "[.,]" if spelling.semicolons else ",")
    cells = text.filter(doubtful).to_pylist()
    if found := decimal_mark(cells):
        return found
    if cell := next(filter(_GROUPED.fullmatch, cells), None):
        fault, mark = "may have a decimal mark or a thousands separator", cell[-4]
        advice = f"Say which with the read option decimal={mark!r} or thousands={mark!r}"
        raise BadCell(pc.index(text, cell).as_py(), cell, fault, advice)
    return "."
