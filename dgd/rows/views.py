"""A source seen through steps that select or transform its rows, tile by tile."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from types import CodeType
from typing import Any, ClassVar, Self

import numpy as np

from dgd.errors import DataError
from dgd.rows.grid import Grid, cut
from dgd.rows.schema import Schema
from dgd.rows.source import Layout, Read, Reading, Source, digest_of_array
from dgd.rows.tile import GROWTH, Tile, tile_rows
from dgd.values.fields import Need


class Step(ABC):
    """Selects or transforms the rows of one tile. Its flags tell the engine what it may skip."""

    drops_rows: ClassVar[bool] = False
    reads_values: ClassVar[bool] = True  # not just row numbers
    reads_features: ClassVar[bool] = True  # and not just y or weights, if it reads values
    costly: ClassVar[bool] = True
    any_columns: ClassVar[bool] = False  # it does not depend on which the features are
    changes_values: ClassVar[bool] = False  # features are no longer what their columns hold
    needs_all_levels: ClassVar[bool] = False  # and not just those of its tile
    needs_numbers: ClassVar[bool] = False  # each row's, as the whole source counts them
    prunes: ClassVar[bool] = False  # it is a `Condition`
    is_bulky: ClassVar[bool] = False  # it holds large arrays, which a worker should get only once
    leaves_no_rest: ClassVar[bool] = False  # the rows that it drops are unlikely to be wanted later

    @abstractmethod
    def __call__(self, tile: Tile) -> Tile: ...

    def schema_after(self, schema: Schema) -> Schema:
        return schema

    def needs(self) -> Iterable[Need]:
        """Return the columns that tiles must carry for it."""
        return ()

    def identity(self) -> Any:
        """Return JSON that differs if the step's settings do, or the code of its function."""
        return [_identity(value) for value in vars(self).values()]

    def narrow(self, span: range) -> range:
        """Return the part of `span` in which this step may keep rows."""
        return span


@dataclass(frozen=True)
class View(Source):
    """A source whose tiles go through `steps`. Its `base` is never a view."""

    schema: Schema
    base: Source
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, source: Source, *steps: Step) -> Source:
        (base, earlier), schema = parts_of(source), source.schema
        if needs := [need for step in steps for need in step.needs()]:
            base = base.carrying(list(dict.fromkeys([*base.schema.carried, *needs])))
            schema = schema.changed(carried=base.schema.carried)
        for step in steps:
            schema = step.schema_after(schema)
            if step.drops_rows and schema.every_level_occurs:
                schema = schema.changed(every_level_occurs=False)
        return cls(schema, base, (*earlier, *steps)) if steps else source

    def layout(self) -> Layout:
        layout = self.base.layout()
        before = max(self.base.schema.row_bytes, self.schema.row_bytes // GROWTH)
        return replace(
            layout,
            working_bytes=layout.working_bytes + 2 * self.schema.row_bytes * tile_rows(before),
            worth_caching=layout.worth_caching or any(step.costly for step in self.steps),
            unfiltered=layout.unfiltered and not any(s.drops_rows for s in self.steps),
        )

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[Read]:
        with self.base.reader(reading) as read_base:

            def read(span: range) -> Iterator[Tile]:
                for step in self.steps:
                    span = step.narrow(span)
                for tile in read_base(span) if span else ():
                    for piece in tile.narrowed_for(self.schema.row_bytes):
                        yield through(self.steps, piece)

            yield read

    def part(self, spans: Sequence[range] | Grid) -> Self:
        return replace(self, base=self.base.part(spans))

    def graph(self) -> Mapping[Hashable, Any]:
        return self.base.graph()

    def input_keys(self) -> list[Hashable]:
        return self.base.input_keys()

    def identity(self) -> Any:
        return [self.base.identity(), [step.identity() for step in self.steps]]

    def changed(self) -> bool:
        return self.base.changed()

    def indexed(self) -> Source:
        return self._on(self._pruned_base().indexed())

    def scan(self, all_levels: bool = False) -> Iterator[Tile] | None:
        all_levels |= any(step.needs_all_levels for step in self.steps)
        tiles = self._pruned_base().scan(all_levels)
        return None if tiles is None else (through(self.steps, tile) for tile in tiles)

    def unindexed(self) -> Source | None:
        if any(step.needs_numbers for step in self.steps):
            return None
        base = self._pruned_base().unindexed()
        return base and self._on(base)

    def _pruned_base(self) -> Source:
        conditions: list[Any] = [step for step in self.steps if step.prunes]
        # Codes that a user sees must not depend on what was pruned.
        if not conditions or any(step.needs_all_levels for step in self.steps):
            return self.base
        return self.base.pruned(conditions, any(step.needs_numbers for step in self.steps))

    def carrying(self, needs: Sequence[Need]) -> Source:
        return self._on(self.base.carrying(needs))

    def with_empty_rows(self) -> Source:
        dropping = any(step.drops_rows for step in self.steps)
        return self if dropping else self._on(self.base.with_empty_rows())

    def _on(self, base: Source) -> Source:
        return self if base is self.base else View.of(base, *self.steps)

    def refreshed(self) -> Source:
        if (base := self.base.refreshed()) is self.base:
            return self
        then, now = self.base.schema, base.schema
        columns = attrgetter("n_features", "names", "n_targets", "weighted")
        if columns(then) != columns(now) or list(then.levels) != list(now.levels):
            raise DataError("The store now has other columns than this view. Open it again.")
        return View.of(base, *self.steps)

    def for_counting(self) -> Source:
        """Return the cheapest source that has the same row numbers."""
        layout = self.base.layout()
        dropping = tuple(step for step in self.steps if step.drops_rows)
        if not layout.unfiltered or any(step.reads_values for step in dropping):
            return self
        blank = Schema(1, dtype=np.dtype(np.float32))
        return View(blank, _RowNumbers(blank, layout.blocks), dropping)


def parts_of(source: Source) -> tuple[Source, tuple[Step, ...]]:
    """Return the source under a view, and the view's steps."""
    return (source.base, source.steps) if isinstance(source, View) else (source, ())


def through(steps: Iterable[Step], tile: Tile) -> Tile:
    for step in steps:
        tile = step(tile) if len(tile) else tile
    return tile


@dataclass(frozen=True)
class _RowNumbers(Source):
    schema: Schema
    blocks: Grid

    def layout(self) -> Layout:
        return Layout(self.blocks, self.blocks, in_process=self.blocks.n_rows < 10**8)

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def _read(self, span: range) -> Iterator[Tile]:
        for rows in cut(span, tile_rows(1)):
            nothing = np.empty((len(rows), 0))
            yield Tile.whole(self.schema, nothing, nothing, None, rows.start)


def _identity(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return digest_of_array(value)
    if isinstance(value, list | tuple):
        return list(map(_identity, value))
    if isinstance(code := getattr(value, "__code__", value), CodeType):
        return [code.co_code.hex(), code.co_names, _identity(code.co_consts)]
    return value if isinstance(value, int | float | str) else None
