"""The name of a value as a level or a class, and the order of levels.

Two values are the same if they have the same label. So 3 and 3.0 are one, as are a day in
nanoseconds and in microseconds. Text is itself, apart from how Unicode composes it.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.values.fields import Kind, Levels, Spelling

MAX_LEVELS = 2_000_000

_BOOLEANS = {"true": "True", "false": "False"}
_WHOLE = re.compile(r"(-?\d{1,4000})(\.0*)?", re.ASCII)
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?|inf)", re.ASCII)
_CODE = re.compile(r"-?0\d|\+")  # such as a post code or a dialling code
_DATE = re.compile(r"(?=.*\d{4})(\d{1,4}[-/. ]|[A-Za-z]{3,9} \d)")


def label_of(value: Any) -> str:
    """Return the label of a Python or numpy value."""
    if isinstance(value, np.float32 | np.float16):
        value = float(str(value))  # float32's 0.1 is 0.1
    if isinstance(value, float | np.floating):
        return str(int(value) if abs(float(value)) < 1e30 and value % 1 == 0 else float(value))
    if isinstance(value, Decimal):
        return number_label(f"{value:f}") or str(value)
    if isinstance(value, date | timedelta | np.datetime64 | np.timedelta64):
        return _time_label(value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def _time_label(value: Any) -> str:
    import pyarrow as pa

    from dgd.values import times

    exact = value.to_numpy() if hasattr(value, "to_numpy") else value  # with its nanoseconds
    values = (
        times.from_numpy(np.array([exact])) if isinstance(exact, np.generic) else pa.array([exact])
    )
    return times.time_labels(values)[0].as_py()


def number_label(text: str, codes: bool = False) -> str | None:
    """Return the label of the number that `text` spells. 007 is one only with `codes`."""
    if not codes and _CODE.match(text):
        return None
    if whole := _WHOLE.fullmatch(text):
        return str(int(whole[1]))
    return label_of(float(text)) if _NUMBER.fullmatch(text) else None


def read_values(
    texts: Sequence[str], spelling: Spelling, codes: bool = False
) -> tuple[Kind, Sequence[str]]:
    """Return the kind of value that all of `texts` spell, and their labels. Text stays as it is."""
    if not texts:
        return Kind.TEXT, texts
    if all(text.lower() in _BOOLEANS for text in texts):
        return Kind.BOOLEAN, [_BOOLEANS[text.lower()] for text in texts]
    numbers = []
    for text in texts:
        if (label := number_label(_with_point(text, spelling), codes)) is None:
            return _read_times(texts, spelling)
        numbers.append(label)
    whole = all(label.lstrip("-").isdigit() for label in numbers)
    return Kind.INTEGER if whole else Kind.FLOAT, numbers


def _with_point(text: str, spelling: Spelling) -> str:
    if (mark := spelling.thousands) and re.fullmatch(
        rf"-?\d+({re.escape(mark)}\d{{3}})+\W?\d*", text
    ):
        text = text.replace(mark, "")
    return text.replace(".", "?").replace(",", ".") if spelling.decimal == "," else text


def date_formats(example: str, spelling: Spelling) -> Sequence[str]:
    """Return the formats of dates that a column with this cell may have, if it is no number."""
    from dgd.values import times

    if spelling.date_format:
        return [spelling.date_format, times.ISO]
    return times.DATE_FORMATS if _DATE.match(example) else ()


def kind_of_times(texts: Sequence[str], spelling: Spelling) -> Kind:
    """Tell whether text holds times, even if it leaves open whether the day or month is first."""
    import pyarrow as pa

    from dgd.values import times

    if (candidates := date_formats(texts[0], spelling)) and times.formats_that_fit(
        pa.array(texts), candidates
    ):
        return Kind.TIMESTAMP
    return _read_times(texts, spelling)[0] if " day" in texts[0] else Kind.TEXT


def _read_times(texts: Sequence[str], spelling: Spelling) -> tuple[Kind, Sequence[str]]:
    import pyarrow as pa

    from dgd.values import times

    if " day" in texts[0] and not (found := times.parse_durations(pa.array(texts))).null_count:
        return Kind.DURATION, times.time_labels(found).to_pylist()
    if candidates := date_formats(texts[0], spelling):
        fitting = times.formats_that_fit(cells := pa.array(texts), candidates)
        if len(fitting) == 1 or (fitting and spelling.date_format):
            found = times.parse_times(cells, fitting[0])
            return Kind.TIMESTAMP, times.time_labels(found).to_pylist()
    return Kind.TEXT, texts


def in_order(labels: Iterable[str], first: Sequence[str] = ()) -> Levels:
    """Sort labels: as numbers or durations if all are such, else by code point.

    Those that are in `first` come before the others, and in its order.
    """
    labels = list(labels)
    if first:
        present, leading = set(labels), set(first)
        rest = (label for label in in_order(labels) if label not in leading)
        return (*(label for label in first if label in present), *rest)
    size = _whole_days if all(" day" in label for label in labels) else float
    try:
        numbers = np.fromiter(map(size, labels), float)
    except ValueError:
        return tuple(sorted(labels))
    if (numbers[1:] > numbers[:-1]).all():
        return tuple(labels)
    if np.isnan(numbers).any():
        return tuple(sorted(labels))
    # Long integers that are one float64 are told apart by their digits.
    ties = (int(label) if label.lstrip("-").isdecimal() else 0 for label in labels)
    return tuple(label for *_, label in sorted(zip(numbers.tolist(), ties, labels, strict=True)))


def _whole_days(duration: str) -> float:
    return float(duration.partition(" day")[0])  # the rest sorts as text


def too_many_levels(column: str) -> DataError:
    return DataError(
        f"Column {column!r} has over {MAX_LEVELS:,} levels, which is the limit. If it is an id, "
        "name it in keep, not in categorical."
    )
