"""Find the levels of a formula's absorbed effects, in one pass."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from dgd.design.effects import Effect, IdReader, IdsOfRows, Levels
from dgd.design.frame import ModelFrame
from dgd.errors import DataError
from dgd.jit import kernel
from dgd.rows import Array, Passes, Positions, Reduction, Tile
from dgd.rows.reduction import require_rows
from dgd.values.key_table import KeyTable, Numbers, first_rows
from dgd.values.keys import Keys

_MOST_LEVELS = 2**31
_GUESSED_BYTES = 2**24  # of a total. It keeps them few, as each may find the same levels


def find_effects(frame: ModelFrame, passes: Passes) -> tuple[Levels, Array]:
    """Return the levels, and the rows that each has."""
    start = partial(Census.zero, len(frame.absorbed))
    add = partial(Census.add, read=IdReader(frame))
    nbytes = min(_GUESSED_BYTES, 2 * passes.layout.n_rows)
    found = passes.reduce(Reduction("effects", start, add, nbytes)).effects
    require_rows(len(found[0].table))
    if sum(len(each.table) for each in found) > _MOST_LEVELS:
        raise DataError(f"The effects have over {_MOST_LEVELS:,} levels, which is the limit.")
    names = (":".join(variable.name for variable in each) for each in frame.absorbed)
    levels = Levels(list(map(Distinct.effect, found, names)))
    counts = [found[at].counts[: len(found[at].table)] for at in levels.order]
    kind = np.uint32 if passes.n_rows < 2**32 else np.int64
    return levels, np.concatenate(counts, dtype=kind, casting="unsafe")


@dataclass
class Distinct:
    """The levels of one effect, in the order in which they come."""

    table: KeyTable = field(default_factory=KeyTable)
    parts: list[list[pa.Array]] = field(default_factory=list)  # of their values in each column
    is_text: list[bool] = field(default_factory=list)  # for each column
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # of rows, and then room

    def add(self, ids: IdsOfRows) -> None:
        if len(rows := self._new_among(ids.keys, np.ones(1, np.int64))):
            self.parts.append([each[rows].values for each in ids.columns])
            self.is_text = [each.is_text for each in ids.columns]

    def merge(self, other: Self) -> None:
        if len(rows := self._new_among(other.table.keys, other.counts)):
            self.parts.append([_joined(each).take(rows) for each in zip(*other.parts, strict=True)])
            self.is_text = other.is_text

    def effect(self, name: str) -> Effect:
        columns = map(_joined, zip(*self.parts, strict=True))
        return Effect.of(name, list(map(_typed, columns, self.is_text)), self.table)

    def _new_among(self, keys: Keys, counts: Array) -> Positions:
        """Add one of `counts` for each key, or one for all. Return where the new keys are."""
        known, numbers = len(self.table), self.table.numbers(keys)
        if (size := len(self.table)) > len(self.counts):
            self.counts = np.pad(self.counts, (0, size + size // 2 - len(self.counts)))
        _count(numbers, counts, self.counts)
        return first_rows(numbers if size > known else numbers[:0], known)


@dataclass
class Census:
    """The levels of each effect."""

    effects: list[Distinct]

    @classmethod
    def zero(cls, n_effects: int) -> Self:
        return cls([Distinct() for _ in range(n_effects)])

    def add(self, tile: Tile, read: IdReader) -> None:
        for own, ids in zip(self.effects, read(tile), strict=True):
            own.add(ids)

    def merge(self, other: Self) -> None:
        for own, theirs in zip(self.effects, other.effects, strict=True):
            own.merge(theirs)


def _joined(parts: tuple[pa.Array, ...]) -> pa.Array:
    if len({part.type for part in parts}) > 1 or not pa.types.is_integer(parts[0].type):
        parts = tuple(part.cast(pa.large_string()) for part in parts)
    return pa.concat_arrays(parts)


def _typed(labels: pa.Array, is_text: bool) -> pa.Array:
    """Return labels as integers, if that is what all of them stand for."""
    if not (is_text or pa.types.is_integer(labels.type)):
        with suppress(pa.ArrowInvalid):
            if (numbers := labels.cast(pa.int64())).cast(labels.type).equals(labels):
                return numbers
    return labels


@kernel
def _count(numbers: Numbers, counts: Array, total: Array) -> None:
    for i in range(len(numbers)):
        total[numbers[i]] += counts[np.uint64(min(i, len(counts) - 1))]
