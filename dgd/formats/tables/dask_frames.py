"""Dask data frames as tables. Each partition is converted by a task, where it lies."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import DataNode, Task, TaskRef

from dgd.formats import dask_plans
from dgd.formats.columns import Columns, Computed
from dgd.formats.tables.frames import Adopted, Frame
from dgd.formats.tables.selection import explain
from dgd.formats.tables.table import SAMPLED_ROWS, WHOLE, Piece, Request, Work, place_in
from dgd.formats.tables.uses import BadColumn, Codes, Use, as_matrix, by_position
from dgd.rows import Array, Grid
from dgd.rows.source import Inputs
from dgd.values.column import Column
from dgd.values.fields import Kind, Need
from dgd.values.vocabulary import Vocabulary

UsedFrame = tuple["DaskFrame", Sequence[Use]]  # with a use for each of its columns, or for none


class DaskFrame(Frame):
    """A dask frame. It has a `graph`, `keys` and `sizes` once it has been adopted."""

    graph: dict[Hashable, Any]
    keys: list[Any]
    sizes: list[int]

    def series(self, position: int) -> Any:
        return self.frame.index if position >= self.n_columns else super().series(position)

    def selected(self, positions: Sequence[int]) -> "DaskFrame":
        frame = self.frame
        if any(j >= self.n_columns for j in positions):
            frame = frame.assign(**{self.names[-1]: frame.index})
        return DaskFrame(frame[[frame.columns[j] for j in positions]], str(self))

    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        for partition in self.selected(self.find(request.names)).frame.partitions:
            yield from Frame(partition.compute(), str(self)).batches(request)

    def open(self, need: Need) -> Columns:
        typed = partial(_typed, self.find([need.name])[0])
        name = f"dgd-column-{tokenize(self.keys, need.name)}"
        return _Typed(**vars(self.computed(name, name, [typed] * len(self.keys), 1, np.int64)))

    def computed(
        self,
        name: str,
        token: str,
        functions: Sequence[Callable[..., Any]],
        width: int,
        dtype: Any,
        *more: Any,
    ) -> Computed:
        """Return the columns that `functions` make of the partitions, and of any `more`."""
        shared = [f"{name}-argument-{at}" for at in range(len(more))]
        self.graph |= {key: DataNode(key, value) for key, value in zip(shared, more, strict=True)}
        for at, (function, key) in enumerate(zip(functions, self.keys, strict=True)):
            self.graph[name, at] = Task((name, at), function, *map(TaskRef, [key, *shared]))
        rows, filled = Grid.of_sizes(self.sizes), [at for at, size in enumerate(self.sizes) if size]
        return Computed((rows.stop, width), np.dtype(dtype), token, name, rows, filled, self.graph)

    def _sample(self, position: int) -> Column:
        series = self.series(position)
        sample = Column.of(series._meta)
        unknown = series.dtype == "category" and not series.cat.known
        if unknown or series.dtype == object or sample.kind is Kind.VECTOR:  # the values must tell
            heads = (
                dask_plans.in_memory(part).dropna().head(SAMPLED_ROWS) for part in series.partitions
            )
            return next(map(Column.of, filter(len, heads)), sample)
        return sample


def adopt(parts: Sequence[UsedFrame]) -> list[Adopted]:
    """Convert frames together. They share their tasks, and one pass that counts rows and levels."""
    graph, partitions = dask_plans.plan([frame.frame for frame, _ in parts])
    found = dask_plans.apply([partial(_census, uses) for _, uses in parts], graph, partitions)
    adopted = []
    for (frame, uses), keys, facts in zip(parts, partitions, found, strict=True):
        frame.graph, frame.keys, frame.sizes = graph, keys, [size for size, _ in facts]
        adopted.append(
            _adopt(frame, uses, [distinct for _, distinct in facts]) if uses else Adopted((), {})
        )
    return adopted


def _adopt(frame: DaskFrame, uses: Sequence[Use], distinct: list[dict[str, Column]]) -> Adopted:
    codes = {use.name: Codes() for use in uses if use.labelled}
    for name, each in codes.items():
        vocabulary = Vocabulary(name)
        each.table(
            sorted({label for own in distinct for label in vocabulary.labels(own[name]) if label})
        )
    name = f"dgd-values-{tokenize(frame.keys, uses)}"
    starts = np.cumsum([0, *frame.sizes[:-1]]).tolist()
    dtypes, width = list(frame.frame.dtypes), sum(len(use.names) for use in uses)
    plain = not codes and all(isinstance(t, np.dtype) and t.kind in "biuf" for t in dtypes)
    if plain:
        dtype = np.result_type(*set(dtypes))
        functions = [partial(np.asarray, dtype=dtype)] * len(starts)
        columns = frame.computed(name, _token(frame.frame, name), functions, width, dtype)
    else:
        functions = [partial(_values, uses, str(frame), first) for first in starts]
        columns = frame.computed(name, name, functions, width, np.float64, codes)
    return Adopted((columns,), by_position(uses, {key: each.levels for key, each in codes.items()}))


def _token(frame: Any, otherwise: str) -> str:
    """Return the name by which a checkpoint knows a frame of numbers: that of its array."""
    try:
        return frame.values.name
    except dask_plans.OPTIMISER_FAULTS:
        return otherwise


def _census(uses: Sequence[Use], partition: Any) -> tuple[int, dict[str, Column]]:
    labelled = ((use.name, _typed(j, partition)) for j, use in enumerate(uses) if use.labelled)
    return len(partition), {name: column.distinct()[0] for name, column in labelled}


def _typed(position: int, partition: Any) -> Column:
    return Column.of(Frame(partition).series(position))


def _values(
    uses: Sequence[Use], title: str, first: int, partition: Any, codes: dict[str, Codes]
) -> Array:
    columns = {use.name: _typed(j, partition) for j, use in enumerate(uses)}

    def known(name: str, column: Column) -> Array:
        distinct, indices = column.distinct()
        return codes[name].known(Vocabulary(name).labels(distinct))[indices]

    try:
        return as_matrix(uses, columns, len(partition), codes=known)[0]
    except BadColumn as bad:
        raise explain(bad, place_in(title, first, bad.cell.row), uses) from None


@dataclass(frozen=True)
class _Typed(Computed):
    """Partitions of one typed column."""

    def _read(self, inputs: Inputs, span: range) -> Any:
        parts = []
        for index in self.rows.overlapping(span):
            first, column = self.rows[index].start, inputs[self._keys(index)[0]]
            parts.append(
                replace(column, values=column[max(span.start - first, 0) : span.stop - first].plain)
            )
        return Column.joined(parts)
