"""Tables that another library computes: lazy polars frames, DuckDB relations and Arrow streams.

A query may give its rows in another order each time, and a stream gives them once. So the columns
in use are read together into a spill file, and are read again only if another one is needed.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.libraries import is_a
from dgd.formats.tables.spill import SpillFile
from dgd.formats.tables.table import (
    SAMPLED_ROWS,
    WHOLE,
    Batch,
    Piece,
    Request,
    Table,
    Work,
    place_in,
    typed_field,
)
from dgd.rows.source import digest_of_array
from dgd.values.adoption import from_polars
from dgd.values.column import Column
from dgd.values.fields import Field

Run = Callable[[Sequence[int], int | None], Iterable[Any]]  # takes columns and a limit on rows

_LIST_BYTES = 2**12  # a guess, for the size of a piece


class Query(Table):
    def __init__(self, title: str, schema: pa.Schema, run: Run, once: bool = False) -> None:
        self.names, self._title, self._schema = schema.names, title, schema
        self._run, self._once = run, once
        self._spill, self._held = SpillFile(), list[int]()
        self._pieces: list[tuple[int, list[Any]]] = []
        self._fields: dict[int, Field] = {}
        self._version, self._pinned = 0, False

    def __str__(self) -> str:
        return self._title

    def field(self, position: int) -> Field:
        if position not in self._fields:
            empty = Column.of(pa.nulls(0, self._schema.types[position]))
            sample = partial(self._sample, position, empty)
            self._fields[position] = typed_field(self.names[position], empty, sample)
        return self._fields[position]

    def stamps(self, names: Sequence[str] = ()) -> Any:
        self._hold(self.find(names))
        return self._version

    def identity(self, stamps: Any) -> Any:
        first = self._spill.get(self._pieces[0][1], slice(SAMPLED_ROWS)) if self._pieces else []
        plain = (c for c in first if pa.types.is_primitive(c.values.type))
        return [digest_of_array(column.floats().to_numpy(False)) for column in plain]

    def pin_order(self) -> None:
        self._pinned = True

    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        self._hold(found := self.find(request.names))
        at, first = dict(zip(request.names, map(self._held.index, found), strict=True)), 0
        for n_rows, stored in self._pieces:
            columns = {name: stored[index] for name, index in at.items()}
            yield partial(
                _batch, self._spill, columns, n_rows, partial(place_in, self._title, first)
            )
            first += n_rows

    def place(self, piece: Piece, row: int, empty_rows: bool) -> str:
        return place_in(self, 0, row)

    def _sample(self, position: int, empty: Column) -> Column:
        if self._once:
            return next(self.column(self.names[position]), empty)[:SAMPLED_ROWS]
        batches = (batch for batch in self._run([position], SAMPLED_ROWS) if len(batch))
        return next((Column.of(batch.column(0)) for batch in batches), empty)

    def _hold(self, positions: Sequence[int]) -> None:
        """Run the query, unless the spill file has these columns."""
        if not (new := sorted(set(positions) - set(self._held))):
            return
        held = list(range(len(self.names))) if self._once else [*self._held, *new]
        row_bytes = sum(_LIST_BYTES if pa.types.is_nested(t) else 8 for t in self._schema.types)
        size = max(256, thresholds.PARQUET_PIECE_BYTES // row_bytes)
        spill, pieces, before = SpillFile(), [], iter(self._pieces)
        same = True
        for table in _in_even_pieces(self._run(held, None), size):
            columns = list(map(Column.of, table.columns))
            pieces.append((len(table), spill.put(columns)))
            if self._held and same:
                n_rows, stored = next(before, (0, []))
                same = n_rows == len(table) and all(map(_equal, self._spill.get(stored), columns))
        if not same or next(before, None):
            if self._pinned:
                raise DataError(
                    f"{self} was run again for {self.names[new[0]]!r} and gave other rows, or "
                    "another order, so its split would change. Name that column in keep, sort the "
                    "query, or use split(by=)."
                )
            self._version += 1
        self._spill, self._held, self._pieces = spill, held, pieces


def query_of(value: Any) -> Query:
    """Return the table of a lazy frame, a relation, an Arrow dataset or a stream."""
    if is_a(value, "polars", "LazyFrame"):
        schema = from_polars(sys.modules["polars"].DataFrame(schema=value.collect_schema())).schema
        return Query("the lazy frame", schema, partial(_run_polars, value))
    if is_a(value, "pyarrow.dataset", "Dataset"):
        return Query("the Arrow dataset", value.schema, partial(_run_dataset, value))
    if type(value).__name__ == "DuckDBPyRelation":
        schema = pa.RecordBatchReader.from_stream(value.limit(0)).schema
        return Query("the relation", schema, partial(_run_duckdb, value))
    reader = pa.RecordBatchReader.from_stream(value)
    return Query("the Arrow stream", reader.schema, partial(_run_once, [reader]), once=True)


def collected(value: Any) -> pa.Table:
    """Return all rows of a query in memory, to stand beside arrays."""
    if is_a(value, "polars", "LazyFrame"):
        return from_polars(value.collect())
    return value.to_table() if is_a(value, "pyarrow.dataset", "Dataset") else pa.table(value)


def _run_polars(frame: Any, positions: Sequence[int], limit: int | None) -> Iterator[Any]:
    frame = frame.select(sys.modules["polars"].nth(list(positions)))  # a name may act as a pattern
    for part in frame.collect_batches() if limit is None else [frame.head(limit).collect()]:
        yield from from_polars(part).to_batches()


def _run_duckdb(relation: Any, positions: Sequence[int], limit: int | None) -> Iterable[Any]:
    relation = relation.project(", ".join(f"#{j + 1}" for j in positions))
    return pa.RecordBatchReader.from_stream(relation if limit is None else relation.limit(limit))


def _run_dataset(dataset: Any, positions: Sequence[int], limit: int | None) -> Iterable[Any]:
    names = [dataset.schema.names[j] for j in positions]
    if limit is None:
        return dataset.to_batches(columns=names)
    return dataset.head(limit, names).to_batches()


def _run_once(readers: list[Any], positions: Sequence[int], limit: int | None) -> Iterable[Any]:
    if not readers:
        raise DataError(
            "The Arrow stream was left half read, and cannot start again. Make a new one."
        )
    return readers.pop()


def _in_even_pieces(batches: Iterable[Any], size: int) -> Iterator[pa.Table]:
    waiting, n_rows = [], 0
    for batch in batches:
        waiting.append(batch)
        n_rows += len(batch)
        if n_rows >= size:
            table, whole = pa.Table.from_batches(waiting), n_rows // size * size
            yield from (table.slice(start, size) for start in range(0, whole, size))
            waiting, n_rows = table.slice(whole).to_batches(), n_rows - whole
    if n_rows:
        yield pa.Table.from_batches(waiting)


def _equal(first: Column, second: Column) -> bool:
    one, other = first.plain, second.plain
    if pa.types.is_floating(one.type):  # NaN is not equal to itself
        one, other = first.numbers(), second.numbers()
    return bool(one.equals(other))


def _batch(spill: SpillFile, stored: dict[str, Any], n_rows: int, place: Any) -> Batch:
    return Batch({name: spill.get(each) for name, each in stored.items()}, n_rows, place)
