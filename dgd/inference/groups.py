"""The ways of clustering that `groups=` names, and steps that give each row its key in each."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.data.census import in_sequence
from dgd.data.dataset import Dataset
from dgd.data.named import Named
from dgd.data.steps import Uncarry
from dgd.engine.runner import Runner
from dgd.errors import DataError, listing
from dgd.fitting.id_columns import column_of
from dgd.rows import Collected, Reduction, Step, Tile
from dgd.rows.schema import plain_name
from dgd.values.fields import BadCell, Kind
from dgd.values.key_table import KeyTable, Numbers
from dgd.values.keys import value_keys

MOST_WAYS = 3


def role_of(way: str) -> str:
    """Return the extra that has each row's key in a way of clustering, as a uint64."""
    return f"cluster by {way}"


def ways_of(groups: Any, n_rows: int) -> dict[str, Any]:
    """Return each way's column name or array, by what to call it. The fit had `n_rows`."""
    if groups is None:
        return {}
    if not _lists_ways(groups, n_rows):
        return {groups if isinstance(groups, str) else "groups": groups}
    names = [way if isinstance(way, str) else f"groups[{at}]" for at, way in enumerate(groups)]
    if not 0 < len(names) <= MOST_WAYS:
        raise DataError(
            f"Errors can be clustered in one to three ways, but groups lists {len(names):,}. Give "
            "up to three column names or arrays, or one entry for each row."
        )
    plain = list(map(plain_name, names))
    if repeated := [name for at, name in enumerate(names) if plain[at] in plain[:at]]:
        raise ValueError(f"groups has {listing(repeated[:1])} twice. Name each column once.")
    return dict(zip(names, groups, strict=True))


def _lists_ways(groups: Any, n_rows: int) -> bool:
    """Tell a list of names or arrays from a list of the rows' own labels."""
    if not isinstance(groups, list | tuple):
        return False
    if len(groups) >= max(n_rows, MOST_WAYS + 1):
        return False
    if all(isinstance(way, str) for way in groups):
        return len(groups) < n_rows
    return any(hasattr(way, "__len__") and not isinstance(way, str | bytes) for way in groups)


def with_keys(data: Dataset, ways: Mapping[str, Any], named: Mapping[str, Named]) -> Dataset:
    """Return a view whose rows have their keys. `named` has the columns that tiles carry."""
    steps = [
        KeyFromColumn.of(data, way, named[way]) if way in named else KeyByNumber.of(data, way, own)
        for way, own in ways.items()
    ]
    for step in [*steps, Uncarry()] if named else steps:
        data = data.through(step)
    return data


@dataclass(frozen=True)
class KeyFromColumn(Step):
    """Makes a key of each row's value. `by_value` is for text that spells numbers or dates."""

    way: str
    named: Named
    by_value: bool
    costly = False

    @classmethod
    def of(cls, data: Dataset, way: str, named: Named) -> Self:
        """Text from a file stands for values only if all of it does, which takes a pass to see."""
        if named.spelling is None or named.kind is Kind.TEXT or named.as_codes:
            return cls(way, named, False)
        add = partial(Collected.add, function=partial(_spells_values, named))
        with Runner(data.source) as runner:
            return cls(way, named, all(runner.reduce(Reduction("groups", Collected, add)).items))

    def __call__(self, tile: Tile) -> Tile:
        try:
            keys, gap = value_keys(self.named.column(tile), self.by_value)
        except BadCell as bad:
            raise self.named.error(bad, tile, "Use another column") from None
        if gap is not None:
            name, place = self.named.name, tile.schema.place(tile.row_numbers()[gap])
            advice = " If NA is a group, use the read option na_values=''."
            raise DataError(
                f"The groups column {name!r} is empty at {place}. Every row needs a group: fit "
                f"and summarise data.dropna(subset=[{name!r}]).{advice * bool(self.named.spelling)}"
            )
        return tile.with_active_extra(role_of(self.way), keys)


def _spells_values(named: Named, tile: Tile) -> bool:
    return named.column(tile).spells_values()


@dataclass(frozen=True)
class KeyByNumber(Step):
    """Looks up each row's key by its number."""

    way: str
    keys: Numbers
    costly = False

    @classmethod
    def of(cls, data: Dataset, way: str, groups: Any) -> Self:
        if (column := column_of(groups)) is None:
            raise DataError(
                f"{way} must be a column's name, or have one entry for each row. For several "
                "ways of clustering, give a list of those."
            )
        hashes, gap = value_keys(column)
        if gap is not None:
            raise DataError(
                f"{way} is empty at row {gap}. Every row needs a group: leave such rows out of "
                "the fit too, as dropna(subset=) does for a column."
            )
        keys, layout = KeyTable().numbers(hashes), data.source.layout()
        if len(keys) == layout.n_rows:
            return cls(way, keys)
        if len(keys) != data.n_samples:
            raise DataError(
                f"{way} has {len(keys):,} entries, but the data has {data.n_samples:,} rows."
            )
        spread = np.zeros(layout.n_rows, np.uint32)
        spread[np.concatenate(list(in_sequence(data.source, Tile.row_numbers)))] = keys
        return cls(way, spread)

    def __call__(self, tile: Tile) -> Tile:
        numbers = tile.numbers
        rows = slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        return tile.with_extra(role_of(self.way), self.keys[rows].astype(np.uint64))
