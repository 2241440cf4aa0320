"""Absorbed effects in SQL: a lookup of each row's level."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dgd.design.effects import Effect, Effects
from dgd.design.frame import ModelFrame
from dgd.design.variables import Variable
from dgd.expressions.sql.columns import Columns, Labels
from dgd.expressions.sql.query import Query, Sql
from dgd.expressions.sql.translation import Translator
from dgd.expressions.tree import Column
from dgd.rows import Schema

MOST_LEVELS = 50_000


class EffectsOfRow:
    """The sums over a row's levels: of their values, of their limits, and of those that are new.

    `value` is NULL if an id is missing.
    """

    def __init__(
        self, effects: Effects, frame: ModelFrame, translator: Translator, query: Query
    ) -> None:
        if (n := effects.starts[-1]) > MOST_LEVELS:
            raise ValueError(
                f"The model is too large for SQL: its effects have {n:,} levels, and the limit is "
                f"{MOST_LEVELS:,}. Use write_predictions, or load fixed_effects_ into a table."
            )
        self._query, self._translator, self._zones = query, translator, frame.inputs.zones
        limits = 0 * effects.values if effects.limits is None else effects.limits
        table = np.column_stack([effects.values, limits, np.zeros(n)])
        found = []
        for at, (effect, variables) in enumerate(zip(effects.effects, frame.absorbed, strict=True)):
            key, numbers = self._key(effect, variables)
            rows = zip(numbers, table[effects.part(at)].tolist(), strict=True)
            known = {number: row for number, row in rows if row[0] == row[0]}
            value, *others = query.lookup(key, known, [0.0, 0.0, 1.0])
            found.append([query.apply("a + 0 * b", value, key), *others])
        self.value, self.limit, self.n_new = (
            query.let(query.sum(each)) for each in zip(*found, strict=True)
        )

    def _key(self, effect: Effect, variables: Sequence[Variable]) -> tuple[Sql, Any]:
        """Return a number for a row's combination of ids, and that of each level."""
        codes, sizes, indices = zip(*self._codes(effect, variables), strict=True)
        key = codes[0]
        for code, size in zip(codes[1:], sizes[1:], strict=True):
            key = self._query.apply("a * b + c", key, size, code)
        return self._query.let(key), np.ravel_multi_index(indices, sizes).tolist()

    def _codes(
        self, effect: Effect, variables: Sequence[Variable]
    ) -> Iterator[tuple[Sql, int, np.ndarray]]:
        for variable, values in zip(variables, effect.columns, strict=True):
            encoded = values.cast(pa.large_string()).dictionary_encode()
            levels = encoded.dictionary.to_pylist()
            if isinstance(variable.argument, Column):
                schema = Schema(1, (variable.argument.name,), levels={0: ()})
                labels = Columns(self._query, schema, self._zones, None).labels(0, levels)
            else:
                labels = Labels(self._translator.value(variable.argument), lambda x: [float(x)])
            known = dict(zip(levels, range(len(levels)), strict=True))
            yield (
                labels.code(self._query, known, len(levels), None),
                len(levels) + 1,
                encoded.indices.to_numpy(),
            )
