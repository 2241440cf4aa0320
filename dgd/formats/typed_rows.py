"""An array of one column, as typed values."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgd.formats.columns import Columns, ReadRows, Storage
from dgd.rows import Array, Grid, Reading
from dgd.values.column import Column
from dgd.values.fields import Field, Kind


@dataclass(frozen=True)
class TypedRows(Columns):
    """Reads an array of exact values as a `Column`."""

    inner: Columns

    def storage(self) -> Storage:
        return self.inner.storage()

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[ReadRows]:
        with self.inner.reader(reading) as read:
            yield lambda rows: typed(read(rows)[:, 0])

    def identity(self) -> Any:
        return self.inner.identity()

    def part(self, spans: Sequence[range] | Grid) -> Self:
        return replace(self, inner=self.inner.part(spans))

    def graph(self) -> Mapping[Hashable, Any]:
        return self.inner.graph()

    def input_keys(self) -> list[Hashable]:
        return self.inner.input_keys()

    def field(self, name: str) -> Field:
        empty = typed(np.empty(0, self.dtype))
        return Field(name, empty.kind, empty.values.type, holds_labels=empty.kind is Kind.TEXT)


def typed(values: Array) -> Column:
    """Return a zarr array's values as a column. Empty text is missing."""
    if values.dtype.kind in "OUT":
        text = pa.array(values.astype(object), pa.string())
        return Column(pc.if_else(pc.equal(text, ""), None, text))
    return Column.of(values)
