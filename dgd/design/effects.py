"""Absorbed effects: their levels, the value of each, and the steps that find a row's.

The levels of all effects are numbered end to end, from the effect that has the most.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dgd.design.encoding import MISSING, UNSEEN
from dgd.design.frame import ModelFrame
from dgd.design.framing import Memo, TileRows
from dgd.design.separation import LIMIT
from dgd.design.variables import Variable
from dgd.errors import DataError, UnseenLevel
from dgd.expressions import tree
from dgd.rows import Array, Floats, Indices, Step, Tile
from dgd.rows.tile import LEVELS, OFFSET, id_of
from dgd.storage.records import record
from dgd.values.column import Column
from dgd.values.ids import Ids
from dgd.values.key_table import ABSENT, KeyTable
from dgd.values.keys import Keys, value_keys

Marks = NDArray[np.bool_]

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def joint_keys(keys: Sequence[Keys]) -> Keys:
    """Return a key for each combination of keys. That of one column is its own."""

    def join(first: Keys, second: Keys) -> Keys:
        first = first * _MIXER
        return (first ^ first >> np.uint64(29)) * _MIXER + second

    return reduce(join, keys)


@record("Effect", "name ids")
@dataclass(frozen=True, eq=False)
class Effect:
    """A column of ids or a product of several, with its levels in the order in which they came."""

    name: str
    stored: Sequence[Sequence[Array]]  # of each column: its integers, or its text and their ends

    @classmethod
    def of(cls, name: str, columns: Sequence[pa.Array], table: KeyTable) -> Self:
        effect = cls(name, list(map(_as_arrays, columns)))
        vars(effect)["table"] = table
        return effect

    def __len__(self) -> int:
        *text, last = self.stored[0]
        return len(last) - len(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.stored)

    @property
    def columns(self) -> list[pa.Array]:
        """Each level's integer or label, in each column."""
        return list(map(_as_arrow, self.stored))

    @cached_property
    def table(self) -> KeyTable:
        return KeyTable(joint_keys([value_keys(Column(each))[0] for each in self.columns]))


def _as_arrays(values: pa.Array) -> list[Array]:
    if pa.types.is_integer(values.type):
        return [values.to_numpy()]
    _, ends, text = values.cast(pa.large_string()).buffers()
    return [np.frombuffer(text, np.uint8), np.frombuffer(ends, np.int64, len(values) + 1)]


def _as_arrow(arrays: Sequence[Array]) -> pa.Array:
    if len(arrays) == 1:
        return pa.array(arrays[0])
    text, ends = map(pa.py_buffer, arrays)
    return pa.Array.from_buffers(pa.large_string(), len(arrays[1]) - 1, [None, ends, text])


class IdsOfRows(NamedTuple):
    """What the active rows of a tile have in the columns of one effect."""

    columns: list[Ids]
    keys: Keys
    gaps: Marks | None


@dataclass(frozen=True)
class IdReader:
    """Finds the ids in tiles whose features are a formula's inputs."""

    frame: ModelFrame
    _memo: Memo = field(default_factory=dict)

    def __call__(self, tile: Tile, allow_gaps: bool = False) -> Iterator[IdsOfRows]:
        for variables in self.frame.absorbed:
            columns, keys, gaps = [self._ids(tile, each) for each in variables], [], None
            for variable, ids in zip(variables, columns, strict=True):
                own, gap = value_keys(ids.column, ids.by_value)
                if gap is not None and not allow_gaps:
                    raise _no_id(variable, ids, tile.schema.place(tile.row_numbers()[gap]))
                if gap is not None:
                    gaps = ids.column.missing() | (False if gaps is None else gaps)
                keys.append(own)
            yield IdsOfRows(columns, joint_keys(keys), gaps)

    def _ids(self, tile: Tile, variable: Variable) -> Ids:
        if isinstance(variable.argument, tree.Column):
            return tile.active(tile.extras[id_of(variable.argument.name)])
        with np.errstate(all="ignore"):
            (values,) = variable.apply(TileRows(self.frame, self._memo, tile))
        return Ids(Column(pa.array(values, from_pandas=True).dictionary_encode()))

    def without_ids(self, tile: Tile) -> Tile:
        roles = set(map(id_of, self.frame.inputs.ids))
        return replace(tile, extras={k: v for k, v in tile.extras.items() if k not in roles})


def _no_id(variable: Variable, ids: Ids, place: str) -> DataError:
    names = tree.columns_in(variable.argument)
    advice = " If NA is a level, use the read option na_values=''." * bool(ids.column.spelling)
    return DataError(
        f"The effect {variable.name!r} has a missing value at {place}. Leave such rows out with "
        f"dropna(subset={names!r}), which is --dropna-in on the command line.{advice}"
    )


@dataclass(frozen=True, eq=False)
class Levels:
    """The levels of a formula's effects."""

    effects: Sequence[Effect]

    @cached_property
    def order(self) -> list[int]:
        """The effects, from the one with the most levels."""
        return sorted(range(len(self.effects)), key=lambda at: -len(self.effects[at]))

    @cached_property
    def starts(self) -> Indices:
        """Where the levels of each begin in that order, and where the last end."""
        return np.cumsum([0, *(len(self.effects[at]) for at in self.order)])

    def part(self, at: int) -> slice:
        """Return the numbers of the levels of a formula's effect."""
        return slice(*self.starts[self.order.index(at) :][:2].tolist())

    def numbers(self, ids: Sequence[IdsOfRows]) -> tuple[NDArray[np.uint32], Marks]:
        """Return each row's levels in that order, and which are new. Those have their first's."""
        numbers = np.empty((len(ids[0].keys), len(ids)), np.uint32)
        new = np.empty(numbers.shape[::-1], bool)
        for k, at in enumerate(self.order):
            own = self.effects[at].table.find(ids[at].keys)
            if np.equal(own, ABSENT, out=new[at]).any():
                own[new[at]] = 0
            np.add(own, np.uint32(self.starts[k]), out=numbers[:, k])
        return numbers, new


@record(
    "Effects",
    "effects values limits kept explained dropped y_squares n_singletons n_separated",
)
@dataclass(frozen=True, eq=False)
class Effects(Levels):
    """The effects as they were fitted.

    A row's margin is infinite if the `limits` of its levels do not add up to zero.
    """

    values: Floats  # NaN if the rows that were fitted say nothing of a level
    limits: Floats | None
    kept: Marks  # the levels whose rows were fitted
    explained: Floats  # each level's effect on each term, then on y or the margin; and padding
    dropped: Marks  # the terms that the effects explain, in the solver's order
    y_squares: float  # about its mean
    n_singletons: int
    n_separated: int  # rows

    @property
    def sizes(self) -> list[int]:
        """How many levels of each effect were fitted."""
        return [int(self.kept[self.part(at)].sum()) for at in range(len(self.effects))]

    def is_sound(self, frame: ModelFrame, n_terms: int) -> bool:
        """Check effects that were read from a file, because kernels do not check bounds."""
        n, columns = self.starts[-1], [effect.columns for effect in self.effects]
        for effect, own in zip(self.effects, columns, strict=True):
            for each in own:
                each.validate(full=True)
            if {len(effect.table), *map(len, own)} != {len(effect)} or not len(effect):
                return False
        limits = self.values if self.limits is None else self.limits
        shapes = [a.shape for a in (self.values, limits, self.kept, self.explained, self.dropped)]
        wanted = [(n,), (n,), (n,), (n, (n_terms + 5) // 4 * 4), (n_terms,)]
        packed = self.explained.dtype == np.float64 and self.explained.flags.c_contiguous
        return (
            packed
            and shapes == wanted
            and list(map(len, columns)) == list(map(len, frame.absorbed))
        )


@dataclass(frozen=True)
class NumberLevels(Step):
    """Replaces the ids of training rows by the extra `LEVELS`."""

    levels: Levels
    reader: IdReader
    is_bulky = True

    def __call__(self, tile: Tile) -> Tile:
        tile = tile.compact()
        numbers, new = self.levels.numbers(ids := list(self.reader(tile)))
        if new.any():
            raise _unseen(self.levels, ids, new, tile)
        return self.reader.without_ids(tile).with_extra(LEVELS, numbers)


@dataclass(frozen=True)
class AddEffects(Step):
    """Adds their effects to the offset of any rows. `allowed` faults do not raise."""

    effects: Effects
    reader: IdReader
    allowed: int = 0
    is_bulky = True

    def __call__(self, tile: Tile) -> Tile:
        return self.apply(tile, self.allowed)[0]

    def apply(self, tile: Tile, allowed: int) -> tuple[Tile, Marks]:
        """Return the tile, and which rows have a level without a value. That adds nothing."""
        effects, tile = self.effects, tile.compact()
        numbers, new = effects.numbers(ids := list(self.reader(tile, bool(allowed & MISSING))))
        numbers = numbers.T[np.argsort(effects.order)]
        values, signs = effects.values[numbers], np.zeros(len(tile), np.int8)
        if effects.limits is not None:
            signs = np.sign((effects.limits[numbers] * ~new).sum(axis=0)).astype(np.int8)
        values[new := new | np.isnan(values)] = 0.0
        total = values.sum(axis=0) if tile.offset is None else values.sum(axis=0) + tile.offset
        for gaps in (each.gaps for each in ids if each.gaps is not None):
            total[gaps], new[:, gaps] = np.nan, False
        new &= signs == 0  # no other level could move a limit
        if not allowed & UNSEEN and new.any():
            raise _unseen(effects, ids, new, tile)
        tile = self.reader.without_ids(tile).with_extra(OFFSET, total)
        if effects.limits is not None:
            tile = tile.with_extra(LIMIT, signs * np.isfinite(total))
        return tile, np.logical_or.reduce(new)


def _unseen(levels: Levels, ids: Sequence[IdsOfRows], new: Marks, tile: Tile) -> UnseenLevel:
    i, at = np.argwhere(new.T)[0].tolist()
    label = ":".join(str(each[i : i + 1].values[0]) for each in ids[at].columns)
    return UnseenLevel(
        f"The effect {levels.effects[at].name!r} has the level {label!r} at "
        f"{tile.schema.place(tile.row_numbers()[i])}, which the model was not fitted on."
    )
