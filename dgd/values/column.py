"""Some rows of one column as an Arrow array, and the forms that its roles need."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.values import times
from dgd.values.adoption import arrow_array, kind_of
from dgd.values.fields import (
    EXACT_FLOATS,
    MISSING_LABELS,
    NAMES,
    TIMES,
    BadCell,
    Form,
    Kind,
    Need,
    Spelling,
)
from dgd.values.labels import label_of, read_values
from dgd.values.numbers import missing_numbers, parse_numbers
from dgd.values.vectors import missing_vectors

_PLAIN = Spelling(decimal=".")
_SPELT_OTHERWISE = r"(?i)^(true|false|-0|-?[\d.,]*[.,][\d.,]*|-?[\d.,]+e[-+]?\d+)$"
_VALUE = r"(?i)^(true|false|-?([1-9]\d*|0)?([.,]\d*)*(e[-+]?\d+)?|\d{4}-\d\d-\d\d.*|-?\d+ days.*)$"
_ISO_DATE = r"^\d{4}-\d\d-\d\d."


@dataclass(frozen=True)
class Column:
    """Typed values, or with a `spelling` the cells of a text file.

    Null, NaN, NaT and empty text are missing, and in a text file the usual words for that.
    """

    values: pa.Array
    spelling: Spelling | None = None

    @classmethod
    def of(cls, values: Any) -> Self:
        """Adopt a 1-D numpy or Arrow array, or a pandas or polars series."""
        return cls(arrow_array(values))

    @classmethod
    def joined(cls, columns: Sequence[Self]) -> Self:
        arrays = [each.values for each in columns]
        if len(arrays) > 1 and pa.types.is_dictionary(type := arrays[0].type):
            wide = pa.dictionary(pa.int32(), type.value_type)  # together they have more values
            arrays = arrays if type == wide else [each.cast(wide) for each in arrays]
        return replace(columns[0], values=pa.concat_arrays(arrays))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        values = self.values[rows] if isinstance(rows, slice) else self.values.take(rows)
        return type(self)(values, self.spelling)

    @property
    def kind(self) -> Kind:
        return kind_of(self.values.type)

    @property
    def plain(self) -> pa.Array:
        """The values, without any dictionary."""
        encoded = pa.types.is_dictionary(self.values.type)
        return self.values.dictionary_decode() if encoded else self.values

    def in_form(self, need: Need) -> Self:
        """Return the column as `need` asks for it. One that is in that form stays as it is.

        Raises:
            BadCell: If a cell cannot take the form.
        """
        has_few_values = len(getattr(self.values, "dictionary", self)) < len(self)
        if need.form is not Form.AS_IS and has_few_values:  # convert each value once
            with suppress(BadCell):  # the bad value may be in no row
                levels = type(self)(self.values.dictionary, self.spelling).in_form(need)
                return type(self)(levels.values.take(self.values.indices))
        match need.form:
            case Form.NUMBER:
                return type(self)(self.numbers())
            case Form.TIME:
                return type(self)(self.times(need.date_format))
            case Form.TEXT:
                return type(self)(self.labels())
            case Form.LABEL:
                spelling = self.spelling and replace(self.spelling, date_format=need.date_format)
                return type(self)(replace(self, spelling=spelling).labels(by_value=True))
        return type(self)(self.plain, self.spelling)

    def missing(self, as_number: bool = False) -> NDArray[np.bool_]:
        """Return which values are missing. `as_number` adds the words for a missing number."""
        values = self.plain
        if self.kind is Kind.VECTOR:
            return missing_vectors(values)
        if self.kind is not Kind.TEXT:
            gaps = values.is_null(nan_is_null=True)
        elif self.spelling and as_number:
            gaps = missing_numbers(pc.utf8_trim_whitespace(values), self.spelling)
        else:
            gaps = self.labels().is_null()
        return gaps.to_numpy(zero_copy_only=False)

    def without_gaps(self) -> pa.Array:
        """Return text without its padding and its missing values, as a text file means them."""
        return self._tidied().drop_null()

    def numbers(self) -> pa.Array:
        """Return exact numbers, with null for a gap: integers stay so, and times count days."""
        values, kind = self.plain, self.kind
        if kind in TIMES:
            values = pa.array(times.days(values))
        elif kind is Kind.BOOLEAN:
            values = values.cast(pa.int8())
        elif kind is Kind.TEXT or pa.types.is_decimal(values.type):
            values = parse_numbers(values.cast(pa.string()), self.spelling or _PLAIN, exact=True)
        elif kind not in (Kind.FLOAT, Kind.INTEGER):
            raise self._first("is not a number")
        if pa.types.is_floating(values.type) and pc.any(gaps := pc.is_nan(values)).as_py():
            return pc.if_else(gaps, None, values)
        return values

    def floats(self) -> pa.Array:
        """Return the values of a feature: float64, with NaN or null for a gap."""
        if pa.types.is_floating(type := self.values.type):
            return self.values if type == pa.float64() else self.values.cast(pa.float64())
        if self.kind is Kind.TEXT:
            return parse_numbers(self.plain, self.spelling or _PLAIN)
        return self.numbers().cast(pa.float64(), safe=False)

    def times(self, date_format: str | None) -> pa.Array:
        """Return timestamps. Text is read by `date_format`, or without one as durations."""
        if self.kind in TIMES or self.values.null_count == len(self):
            return self.plain if self.kind in TIMES else pa.nulls(len(self), pa.timestamp("s"))
        if date_format == times.ISO and self.kind is Kind.TEXT and not self._has_own_gaps:
            with suppress(pa.ArrowInvalid):  # most columns need no tidying
                return self.plain.cast(pa.timestamp("us"))
        text = self._tidied() if self.kind is Kind.TEXT else self.labels()
        found = times.parse_dates(text, date_format) if date_format else times.parse_durations(text)
        if found.null_count > text.null_count:
            row = pc.index(pc.and_(found.is_null(), text.is_valid()), True).as_py()
            what = "date" if date_format else "duration"
            raise BadCell(row, text[row].as_py(), f"is not a {what} like the others")
        return found

    def labels(self, by_value: bool = False) -> pa.Array:
        """Return each value's label, or null for a gap.

        With `by_value`, text that spells a number, a truth value or a time gets its label.
        """
        values, kind = self.plain, self.kind
        if kind is Kind.TEXT:
            return self._by_value(self._present(values)) if by_value else self._present(values)
        if kind in TIMES:
            return times.time_labels(values)
        if kind is Kind.BOOLEAN:
            return pc.if_else(values, "True", "False")
        if pa.types.is_integer(values.type):
            return values.cast(pa.string())
        if kind is Kind.VECTOR or pa.types.is_nested(values.type):
            raise self._first("is not a single value")
        if pa.types.is_floating(values.type):
            values = self.numbers()
            if values.type != pa.float64():
                values = values.cast(pa.string()).cast(pa.float64())  # float32's 0.1 is 0.1
            if (pc.max(pc.abs(values)).as_py() or 0) < EXACT_FLOATS:
                with suppress(pa.ArrowInvalid):
                    return values.cast(pa.int64()).cast(pa.string())
        encoded = values.dictionary_encode()
        names = pa.array(map(label_of, encoded.dictionary.to_pylist()), pa.string())
        return names.take(encoded.indices)

    def spells_values(self) -> bool:
        """Tell whether each cell is missing or is a number, a truth value or a time."""
        return (
            self.kind is not Kind.TEXT
            or pc.all(pc.match_substring_regex(self.labels(), _VALUE), min_count=0).as_py()
        )

    def encoded(self) -> tuple[Self, NDArray[np.int32]]:
        """Return a dictionary, of which some values may be in no row, and each row's index in it.

        A null has the index −1.
        """
        if self.kind is Kind.VECTOR or pa.types.is_nested(self.values.type):
            raise self._first("is not a single value")
        was_encoded = pa.types.is_dictionary(self.values.type)
        encoded = self.values if was_encoded else self.values.dictionary_encode()
        indices = encoded.indices
        indices = indices if indices.type == pa.int32() else indices.cast(pa.int32())
        indices = (indices.fill_null(-1) if indices.null_count else indices).to_numpy()
        return type(self)(encoded.dictionary, self.spelling), indices

    def distinct(self) -> tuple[Self, NDArray[np.int32]]:
        """Return the values that occur, and each row's index in them: −1 for a null."""
        dictionary, indices = self.encoded()
        values = dictionary.values
        if pa.types.is_dictionary(self.values.type):
            used = _occurring(indices, len(values))
            used &= values.is_valid().to_numpy(zero_copy_only=False) if values.null_count else True
            if not used.all():
                renumbered = np.where(used, used.cumsum() - 1, -1)
                indices = np.append(renumbered, -1).astype(np.int32)[indices]
                values = values.filter(used)
        return type(self)(values, self.spelling), indices

    @property
    def _has_own_gaps(self) -> bool:
        return bool(self.spelling and self.spelling.na_values)

    def _tidied(self) -> pa.Array:
        """Return text with null for the usual words for a gap, and for those of `na_values`."""
        own = self.labels() if self._has_own_gaps else self.plain
        return type(self)(own, _PLAIN).labels()

    def _present(self, text: pa.Array) -> pa.Array:
        """Return text in Unicode's composed form, with null where it is missing."""
        if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
            text = pc.utf8_normalize(text, "NFC")
        words = [""]
        if self.spelling:
            text = pc.utf8_trim_whitespace(text)
            words += self.spelling.na_values or ()
        gaps = pc.is_in(text, pa.array(words))
        if self.spelling and self.spelling.na_values is None:
            usual = pc.is_in(pc.ascii_lower(text), pa.array(MISSING_LABELS))
            gaps = pc.and_not(usual, pc.is_in(text, pa.array(NAMES)))
        return pc.if_else(gaps, None, text) if pc.any(gaps).as_py() else text

    def _by_value(self, text: pa.Array) -> pa.Array:
        spelling = self.spelling or _PLAIN
        text = text.cast(pa.string())
        marks = pc.match_substring_regex(text, _SPELT_OTHERWISE).fill_null(False)
        if marks.true_count:
            encoded = text.filter(marks).dictionary_encode()
            labels = [read_values([t], spelling)[1][0] for t in encoded.dictionary.to_pylist()]
            text = pc.replace_with_mask(text, marks, pa.array(labels).take(encoded.indices))
        if spelling.date_format or pc.any(pc.match_substring_regex(text, _ISO_DATE)).as_py():
            dates = times.parse_dates(text, spelling.date_format or times.ISO)
            text = pc.coalesce(times.time_labels(dates), text)
        if pc.any(pc.match_substring(text, " day")).as_py():
            text = pc.coalesce(times.time_labels(times.parse_durations(text)), text)
        return text

    def _first(self, fault: str) -> BadCell:
        row = max(pc.index(self.values.is_valid(), True).as_py(), 0)
        return BadCell(row, self.values[row].as_py() if len(self) else None, fault)


@kernel
def _occurring(indices: NDArray[np.int32], size: int) -> NDArray[np.bool_]:
    """Mark the indices below `size` that occur."""
    found = np.zeros(size + 1, np.bool_)
    for index in indices:
        found[min(np.uint32(index), np.uint32(size))] = True
    return found[:size]
