"""A column of ids, such as people or firms. It may have too many values for Python's objects."""

from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from dgd.values.column import Column
from dgd.values.fields import Kind


@dataclass(frozen=True)
class Ids:
    """`by_value` is as in `Column.labels`."""

    column: Column
    by_value: bool = False

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.column[rows], self.by_value)

    @property
    def is_text(self) -> bool:
        """Whether they stand for themselves, and not for the numbers that they may spell."""
        return self.column.kind is Kind.TEXT and not self.by_value

    @property
    def values(self) -> pa.Array:
        """Integers as they are, and the labels of anything else."""
        plain = self.column.plain
        return plain if pa.types.is_integer(plain.type) else self.column.labels(self.by_value)
