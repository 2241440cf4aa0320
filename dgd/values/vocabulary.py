"""Which level each cell of a column is: among its own, and among those that a model knows."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from dgd.errors import DataError
from dgd.values.fields import MISSING_LABELS, NAMES, NUMBERS, Kind, Levels, Spelling
from dgd.values.labels import MAX_LEVELS, label_of, read_values, too_many_levels

if TYPE_CHECKING:
    from dgd.values.column import Column

_ABBREVIATION = re.compile("[A-Z]{2,5}")
_WHOLE = re.compile(r"(-?\d+)\.0*")
_PLAIN = Spelling()


class Known:
    """The levels of a model or a store, to which other labels are matched."""

    def __init__(self, levels: Sequence[str]) -> None:
        self.levels = levels

    @cached_property
    def position(self) -> dict[str, int]:
        return {label: at for at, label in enumerate(self.levels)}

    def spell(self, labels: Sequence[str], spelling: Spelling | None = None) -> Sequence[str]:
        """Return each label as it is known, and the others as they are to be named.

        Text stands for a value only if all of it, and all known levels, are values of one kind:
        250.0 is 250 among numbers, but not beside V58. `spelling` is that of a text file's cells.
        """
        known = self.position
        if all(label in known for label in labels) or not (known or spelling):
            return labels
        kind, by_value = self._by_value
        if known and kind is Kind.TEXT:
            return [label if label in known else by_value.get(label, label) for label in labels]
        own_kind, values = read_values(labels, spelling or _PLAIN, codes=bool(known))
        if not known or own_kind is Kind.TEXT:
            return values
        return [
            label if label in known else by_value.get(_key(value), value if spelling else label)
            for label, value in zip(labels, values, strict=True)
        ]

    @cached_property
    def _by_value(self) -> tuple[Kind, dict[str, str]]:
        kind, values = read_values(self.levels, _PLAIN)
        if kind in NUMBERS and len(set(values)) < len(values):  # so they were text
            kind, values = Kind.TEXT, self.levels
        keys = map(label_of if kind is Kind.TEXT else _key, values)
        return kind, dict(zip(keys, self.levels, strict=True))


def _key(label: str) -> str:
    """Return what values of different types share: True is 1, and float32's 0.1 is 0.1."""
    if "." in label and ":" not in label and 1e-37 < abs(number := float(label)) < 1e37:
        return label_of(narrow) if float(narrow := np.float32(number)) == number else label
    return {"True": "1", "False": "0"}.get(label, label)


class Vocabulary:
    """Names the levels of one column, piece by piece.

    What a cell of a text file stands for may depend on later ones, so `settle` has the last word.
    """

    def __init__(self, column: str, known: Sequence[str] = (), untyped: bool = False) -> None:
        """With `untyped` the known levels are of version 1, which wrote any 3.0 as 3."""
        self._column, self._known, self._untyped = column, Known(known), untyped
        self._labels: dict[Spelling | None, dict[str, str | None]] = {}  # by cell
        self._dropped_na, self._n_readings = False, 0

    def labels(self, distinct: "Column") -> list[str | None]:
        """Return the label of each of some distinct cells, or None if it is missing."""
        spelling = distinct.spelling
        label_of_cell = self._labels.setdefault(spelling, {})
        cells = (distinct.values if spelling else distinct.labels()).to_pylist()
        if new := [cell for cell in cells if cell not in label_of_cell]:
            label_of_cell.update(self._read(new, spelling))
            self._n_readings += 1
            if len(label_of_cell) > MAX_LEVELS:
                raise too_many_levels(self._column)
        return list(map(label_of_cell.__getitem__, cells))

    @property
    def levels(self) -> Levels:
        """The labels that the cells have had so far."""
        labels = (label for own in self._labels.values() for label in own.values())
        return tuple(label for label in dict.fromkeys(labels) if label is not None)

    def settle(self) -> bool:
        """Name the levels in the light of all cells. Return whether their names so far stand."""
        stand = True
        for spelling, before in self._labels.items():
            if spelling and self._n_readings > 1:
                cells = [cell for s, own in self._labels.items() if s for cell in own]
                final = self._read(cells, spelling)
                stand &= all(final[cell] == label for cell, label in before.items())
                before.update((cell, final[cell]) for cell in before)
        if self._dropped_na:
            self._require_na_is_missing()
        return stand

    def _read(self, cells: list[str], spelling: Spelling | None) -> dict[str, str | None]:
        known = self._known.position
        texts = cells if spelling is None else [self._tidy(cell, spelling) for cell in cells]
        present = [text for text in texts if text or text in known]
        labels = self._known.spell(present, spelling)
        if spelling and not spelling.match_case:
            labels = self._in_one_case(labels, spelling.match_case is None)
        label_of_text = dict(zip(present, labels, strict=True))
        return dict(zip(cells, map(label_of_text.get, texts), strict=True))  # type: ignore[arg-type]

    def _tidy(self, cell: str, spelling: Spelling) -> str | None:
        """Return a cell without its padding, or None if it is missing."""
        text, known = unicodedata.normalize("NFC", cell).strip(), self._known.position
        if spelling.na_values is not None and text in spelling.na_values:
            return None
        if self._untyped and text not in known and (whole := _WHOLE.fullmatch(text)):
            text = whole[1] if whole[1] in known else text
        if cell in known or text in known:
            return cell if cell in known else text
        if spelling.na_values is None and text.lower() in MISSING_LABELS and text not in NAMES:
            self._dropped_na |= text == "NA"
            return None
        return text or None

    def _in_one_case(self, labels: Sequence[str], refuse: bool) -> Sequence[str]:
        """Give one spelling to labels that differ only in case, width or a last full stop."""
        known = self._known.position
        if not (new := {label for label in labels if label not in known}):
            return labels
        theirs, chosen = self._known_by_fold, dict[str, str]()
        if refuse and len(theirs) < len(known):
            return labels  # the known levels are told apart so
        renamed: dict[str, str] = {}
        for label in new:
            key = folded(label)
            if (other := theirs.get(key) or chosen.setdefault(key, label)) == label:
                continue
            if refuse:
                first, second = sorted([other, label], key=_plainness)
                raise DataError(
                    f"Column {self._column!r} has both {first!r} and {second!r}, which differ only "
                    "in case, width or a last full stop. The read option match_case=False makes "
                    "them one level, and match_case=True keeps two."
                )
            chosen[key] = theirs.get(key) or min(other, label, key=_plainness)
            renamed |= {label: key, other: key}
        return [chosen[renamed[x]] if x in renamed and x in new else x for x in labels]

    @cached_property
    def _known_by_fold(self) -> dict[str, str]:
        return {folded(label): label for label in self._known.levels}

    def _require_na_is_missing(self) -> None:
        levels = sorted(self.levels)
        if levels and all(map(_ABBREVIATION.fullmatch, levels)):
            raise DataError(
                f"In column {self._column!r}, among levels such as {levels[0]!r}, 'NA' may be a "
                "level or a missing value. The read option na_values='' keeps it as a level, and "
                "na_values='NA' makes it missing."
            )


def folded(label: str) -> str:
    """Return a label without its case, its width and a last full stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _plainness(label: str) -> tuple[int, bool, str]:
    return len(label), label.isupper(), label
