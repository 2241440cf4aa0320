"""What is known of a named column before it is read, and the forms in which it is asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

Levels = tuple[str, ...]

EXACT_FLOATS = 2**53  # below it, every integer is a float64
MISSING_LABELS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
MISSING_NUMBERS = MISSING_LABELS | {"none", "missing", "-", "--", "."}
NAMES = "Na", "Nan"  # of sodium and of people, so as labels they are not missing


class Kind(StrEnum):
    FLOAT = "float"
    INTEGER = "integer"
    BOOLEAN = "boolean"
    TEXT = "text"
    TIMESTAMP = "timestamp"
    DURATION = "duration"
    VECTOR = "vector"
    OTHER = "other"


NUMBERS = Kind.FLOAT, Kind.INTEGER, Kind.BOOLEAN
TIMES = Kind.TIMESTAMP, Kind.DURATION
# numpy's types of classes
LABEL_TYPES: Mapping[str, str] = {Kind.BOOLEAN: "bool", Kind.INTEGER: "int64"}


@dataclass(frozen=True)
class Spelling:
    """How the cells of a text file are written. None is to be worked out from the cells."""

    decimal: str | None = None
    thousands: str | None = None
    na_values: Sequence[str] | None = None
    match_case: bool | None = None
    date_format: str | None = None
    semicolons: bool = False  # such files come from places where a point groups thousands


@dataclass(frozen=True)
class Field:
    """A named column of a table."""

    name: str
    kind: Kind  # in a text file, what its first cells look like
    type: Any  # Arrow's
    spelling: Spelling | None = None  # if it holds the cells of a text file
    holds_labels: bool = False  # text, and not just numbers with faults such as $12
    categorical: bool = False  # its writer said so
    order: Levels = ()  # of an ordered category
    is_index: bool = False  # it labels the rows, so it is a feature only if it is named as one
    width: int = 1  # of a vector
    sparse: bool = False
    long: bool = False  # it is known to hold integers that float64 would round


class LazyFields(Mapping[str, Field]):
    """Fields by name. Each is worked out only when it is asked for, so it causes no other error."""

    def __init__(self, names: Iterable[str], field: Callable[[str], Field]) -> None:
        self._names, self._field = dict.fromkeys(names), field

    def __getitem__(self, name: str) -> Field:
        if name not in self._names:
            raise KeyError(name)
        return self._field(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Form(StrEnum):
    AS_IS = "as is"
    TEXT = "text"  # without padding, and with null for a missing value
    LABEL = "label"  # the same, with one spelling for each number and date
    NUMBER = "number"
    TIME = "time"


class Need(NamedTuple):
    """A column that tiles are to carry. A source may save later work by converting it to `form`."""

    name: str
    form: Form = Form.AS_IS
    date_format: str | None = None


class BadCell(ValueError):
    """A cell is not what it has to be. Whoever catches this knows its column and its place."""

    def __init__(self, row: int, value: object, fault: str, advice: str = "") -> None:
        super().__init__(row, value, fault, advice)
        self.row, self.value, self.fault, self.advice = row, value, fault, advice

    def message(self, column: str, place: str, advice: str) -> str:
        """Return the text of an error. `advice` is for a cell that brings none of its own."""
        found = f"Column {column!r} has {self.value!r:.80} at {place}"
        return f"{found}, which {self.fault}. {self.advice or advice}."
