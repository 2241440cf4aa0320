"""The one way to run passes over a source."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from dgd import config
from dgd.engine.assignment import Work, require_unchanged
from dgd.engine.dispatch import Dispatcher, PassCount
from dgd.engine.executors import LocalScheduler, choose_executor
from dgd.engine.persisted import Persisted, collect
from dgd.engine.progress import progress
from dgd.engine.segments import Segments
from dgd.errors import DataError
from dgd.process import let_ctrl_c_end_waits, one_blas_thread
from dgd.rows import (
    Collected,
    Grid,
    Layout,
    Reading,
    Reduction,
    Schema,
    Source,
    Step,
    Tile,
    Total,
    View,
)
from dgd.rows.journal import Journal
from dgd.rows.reduction import Result, State
from dgd.rows.scaling import Scaling, without_scaling
from dgd.rows.tile import concatenate, fits_one_tile, tile_rows


class Runner:
    """Runs the passes of one call over one source, as `Passes` describes. Use it in a `with`.

    A few megabytes in memory are reduced in the calling thread, and nothing of dask is set up.

    Args:
        source: The rows. If they have no index yet, the first pass may do without. Any other pass,
            and `layout`, makes the index.
        in_process: Keep the tasks in this process, for work whose result lives here.
        memory: Replaces the setting `dgd.memory`, for a fit that goes on from a checkpoint.
        cache: Replaces the setting `dgd.cache`, likewise.
        title: Of a bar that shows how far the first pass is.
    """

    def __init__(
        self,
        source: Source,
        *,
        in_process: bool = False,
        memory: int | None = None,
        cache: bool | None = None,
        title: str | None = None,
    ) -> None:
        self._source = self._opened = source
        self._layout: Layout | None = None
        self._in_process, self._memory, self._title = in_process, memory or 0, title
        self._cache = cache
        self._scanned, self._bar = False, ExitStack()
        self._count = PassCount()
        self._journal: Journal | None = None
        self._resident: Tile | None = None
        self._started: Dispatcher | None = None
        self.scaling: Scaling | None = None
        self._keeps_rows = False
        if source.unindexed() is None:
            self._index()

    def __enter__(self) -> Self:
        let_ctrl_c_end_waits()
        if self._title:
            self._count.report = self._bar.enter_context(progress(self._title))
        one_blas_thread.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._stop_tasks()
        finally:
            self._bar.close()
            one_blas_thread.__exit__()
        if error is None or isinstance(error, DataError):
            require_unchanged(self._opened)

    @property
    def schema(self) -> Schema:
        return self._source.schema

    @property
    def layout(self) -> Layout:
        return self._layout or self._index()

    @property
    def n_rows(self) -> float:
        return self._layout.n_rows if self._layout else math.inf

    @property
    def n_passes(self) -> float:
        return self._count.value

    @property
    def memory(self) -> int:
        if not self._memory:
            here = self._layout is None or self._layout.in_process
            self._memory = config.memory() if here else self._dispatcher.memory
        return self._memory

    @property
    def threads(self) -> int:
        return self._dispatcher.threads

    def defer_scaling(self) -> None:
        if not (self._keeps_rows or self.scaling or self._small):
            self._source, self.scaling = without_scaling(self._source)
            self._layout = self._source.layout()

    def through(self, steps: Sequence[Step]) -> None:
        if steps:
            assert not self.scaling
            self._source = View.of(self._source, *steps)
            self._layout = self._layout and self._source.layout()

    def observe(self, on_progress: Callable[[float], None], journal: Journal | None) -> None:
        self._count.report, self._journal = on_progress, journal

    def keep_rows(self, resident: bool) -> None:
        layout, self._keeps_rows = self.layout, True
        free = layout.in_process and not layout.worth_caching
        if not (free or self._caches):
            return
        if layout.n_rows and resident:
            self._make_resident()
        elif layout.worth_caching and not self._source.graph():
            self._dispatcher.start_caching(self._thread_bytes)
        elif layout.worth_caching and layout.n_rows * self.schema.row_bytes <= self.memory // 2:
            self._source = self.persist()

    def count_passes(self, count: float) -> None:
        self._count.add(count)

    def resident(self) -> Tile | None:
        return self.scaling(self._resident) if self.scaling and self._resident else self._resident

    def reduce(self, reduction: Reduction[Total, Result], rows: range | None = None) -> Result:
        first = self._layout is None and rows is None and not self._scanned
        if first and (unindexed := self._source.unindexed()):
            self._scanned = True
            with Runner(unindexed, memory=self._memory, cache=False) as runner:
                runner.observe(self._count.report, None)
                result = runner.reduce(reduction)
            self._count.add(1)
            return result
        if self.scaling and not reduction.unscaled:
            reduction = replace(reduction, add=partial(_scaled, self.scaling, reduction.add))
        if self._resident is not None or (self._small and self._journal is None):
            total = self._reduce_here(reduction, self._tiles_here(rows))
            self._count.add(1 if rows is None else len(rows) / max(self.n_rows, 1))
        else:
            journal = None if reduction.start is Collected else self._journal
            total = Segments(self._dispatcher, self._source, journal).reduce(reduction, rows)
        return reduction.finalize(total)

    def walk(
        self, name: str, step: Callable[[State, Tile], None], state: State, order: Sequence[int]
    ) -> State:
        segments = Segments(self._dispatcher, self._source, self._journal)
        step = partial(_scaled, self.scaling, step) if self.scaling else step
        return segments.walk(name, step, state, order)

    def run(self, name: str, works: Sequence[Work]) -> list[Any]:
        """Run each piece of work as a task, and return their results."""
        return self._dispatcher.run(self._source, name, works)

    def send(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function for works to call, which goes to each worker once."""
        return self._dispatcher.send(self._source, function)

    def persist(self) -> Source:
        """Return the same rows, held in memory: the workers' on a cluster, else this process's."""
        works = [(partial(collect, block), [block]) for block in self.layout.blocks]
        held = self._dispatcher.hold(self._source, works) if works else []
        return Persisted.of(self.schema, self.layout, held)

    def divide(self, name: str, grid: Grid) -> list[Grid]:
        """Cut `grid` into as many parts as a pass should have tasks."""
        return self._dispatcher.divide(self._source, name, grid)

    @property
    def _caches(self) -> bool:
        return config.cache_enabled() if self._cache is None else self._cache

    @property
    def _small(self) -> bool:
        layout = self.layout
        one_task = len(layout.blocks) == 1 and not layout.worth_caching
        return layout.in_process and (one_task or fits_one_tile(layout.n_rows, self._opened.schema))

    @property
    def _thread_bytes(self) -> int:
        """The memory that one reading thread holds."""
        row_bytes = self.schema.row_bytes
        return self.layout.working_bytes + 4 * row_bytes * tile_rows(row_bytes)

    @property
    def _dispatcher(self) -> Dispatcher:
        """The dispatcher, which is set up when the first task needs it."""
        if self._started is None:
            serial = self._small or self._resident is not None
            local = self._in_process or self.layout.in_process
            executor = LocalScheduler(1) if serial else choose_executor(local, self._thread_bytes)
            self._started = Dispatcher(
                executor, self.layout.blocks, self._memory, self._count, self._caches
            )
        return self._started

    def _stop_tasks(self) -> None:
        if self._started:
            self._started.close()
        self._started = None

    def _index(self) -> Layout:
        self._source = self._source.indexed()
        self._layout = self._source.layout()
        return self._layout

    def _reduce_here(self, reduction: Reduction[Total, Any], tiles: Iterator[Tile]) -> Total:
        total = reduction.start()
        for tile in filter(len, tiles):
            reduction.add(total, tile)
        return total

    def _tiles_here(self, rows: range | None = None) -> Iterator[Tile]:
        """Yield the tiles of `rows`, or of all rows, in this thread, bypassing dask."""
        span = range(self.layout.n_rows) if rows is None else rows
        if self._resident is not None:
            yield self._resident.within(span)
        else:
            with self._source.reader(Reading([span])) as read:
                yield from read(span)

    def _make_resident(self) -> None:
        everything, before = range(self.layout.n_rows), self._count.value
        if self._small:
            tiles = [tile.compact() for tile in self._tiles_here() if len(tile)]
        else:
            (tiles,) = self.run("read", [(partial(collect, everything), [everything])])
        self._count.value = before  # the first pass that uses these rows counts the read
        if tiles:
            self._resident = concatenate(tiles)
            self._layout = replace(self.layout, blocks=Grid.even(len(everything), len(everything)))
            self._source = Persisted.of(self.schema, self._layout, [[self._resident]])
            self._stop_tasks()


def _scaled(scaling: Scaling, add: Callable[[Any, Tile], None], total: Any, tile: Tile) -> None:
    add(total, scaling(tile))
