"""The values of absorbed effects, as users see them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgd.design.effects import Effect, Effects, joint_keys
from dgd.rows import Floats, Indices
from dgd.values.column import Column
from dgd.values.key_table import ABSENT
from dgd.values.keys import value_keys
from dgd.values.labels import label_of


class LevelValues(Mapping[Any, float]):
    """One effect: a mapping from each level, in sorted order, to its value.

    A level is an integer or a label, and for a product of columns a tuple of those. The value of a
    separated level is infinite.
    """

    def __init__(self, effects: Effects, at: int) -> None:
        self._effects, self._at = effects, at

    def __getitem__(self, level: Any) -> float:
        parts = level if isinstance(level, tuple) else (level,)
        if len(parts) == len(self._effect.stored):
            keys = [value_keys(Column(pa.array([label_of(each)])))[0] for each in parts]
            (number,) = self._effect.table.find(joint_keys(keys))
            if number != ABSENT and not np.isnan(value := self._values[number]):
                return float(value)
        raise KeyError(level)

    def __iter__(self) -> Iterator[Any]:
        first, *others = (each.take(self._order).to_pylist() for each in self._effect.columns)
        return zip(first, *others, strict=True) if others else iter(first)

    def __len__(self) -> int:
        return int(np.count_nonzero(~np.isnan(self._values)))

    def __repr__(self) -> str:
        return f"<{len(self):,} levels of {self._effect.name}>"

    def values(self) -> Any:
        """Return the values alone.

        Returns
        -------
        ndarray
            They are in the order of the levels.
        """
        return self._values[self._order]

    def items(self) -> Any:
        return list(zip(self, self.values().tolist(), strict=True))

    def to_series(self) -> Any:
        """Return the values by level.

        Returns
        -------
        pandas.Series
            Its index has the levels, in sorted order.
        """
        import pandas as pd

        columns = [each.take(self._order).to_pandas() for each in self._effect.columns]
        index = pd.MultiIndex.from_arrays(columns) if columns[1:] else pd.Index(columns[0])
        return pd.Series(self.values(), index, name=self._effect.name)

    @property
    def _effect(self) -> Effect:
        return self._effects.effects[self._at]

    @cached_property
    def _values(self) -> Floats:
        own, limits = self._effects.part(self._at), self._effects.limits
        values = self._effects.values[own]
        return (
            values
            if limits is None
            else np.where(limits[own], np.copysign(np.inf, limits[own]), values)
        )

    @cached_property
    def _order(self) -> Indices:
        table = pa.table({str(j): each for j, each in enumerate(self._effect.columns)})
        order = pc.sort_indices(
            table, [(name, "ascending") for name in table.column_names]
        ).to_numpy()
        return order[~np.isnan(self._values[order])]


class FixedEffects(dict[str, LevelValues]):
    """The values of each absorbed effect, by its name.

    Attributes
    ----------
    n_singletons : int
        The rows that were dropped because they were alone in a level.
    n_separated : int
        The rows that were dropped because they were in a separated level.
    """

    def __init__(self, effects: Effects | None = None) -> None:
        self.n_singletons = effects.n_singletons if effects else 0
        self.n_separated = effects.n_separated if effects else 0
        if effects:
            self.update({e.name: LevelValues(effects, at) for at, e in enumerate(effects.effects)})
