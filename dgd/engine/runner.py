"""The one way to run a pass: plan its tasks, hand them to dask, merge what comes back."""

import copy
import secrets
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from types import TracebackType
from typing import Any, Self

from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from dgd import config, thresholds
from dgd.engine.assignment import Assignment, require_unchanged
from dgd.engine.executors import Executor, Graph, Threads, choose_executor
from dgd.engine.pace import Pace
from dgd.engine.persisted import Persisted, collect
from dgd.engine.session import Session
from dgd.engine.tree import UNLIMITED_DEPTH, Tree, merge
from dgd.errors import DataError
from dgd.process import let_ctrl_c_end_waits, one_blas_thread
from dgd.rows.grid import Grid
from dgd.rows.journal import Journal
from dgd.rows.reduction import Collected, Reduction, Result, State, Total
from dgd.rows.source import Read, Reading, Source
from dgd.rows.tile import Tile, concatenate, tile_rows
from dgd.rows.views import Step, View

Work = tuple[Callable[[Read], Any], Sequence[range] | Grid]  # what to do, and the rows it reads


class Runner:
    """Runs the passes of one call over one source. Use it in a `with` statement."""

    def __init__(
        self,
        source: Source,
        *,
        in_process: bool = False,
        memory: int | None = None,
        cache: bool | None = None,
    ) -> None:
        """`in_process` keeps the tasks in this process, for work whose result lives here.

        `memory` and `cache` replace the settings, for a fit that goes on from a checkpoint.
        """
        self._memory = memory
        self._source = self._opened = source
        self.schema = source.schema
        self.layout = source.layout()
        self.n_passes = 0.0
        self.on_progress: Callable[[float], None] = lambda n_passes: None
        self.journal: Journal | None = None
        self.cache_enabled = config.cache_enabled() if cache is None else cache
        self._session = Session.of(secrets.token_hex(16))
        self._executor: Executor = Threads(1)
        self._small = self.layout.in_process and self._fits_one_tile
        if not self._small:
            self._executor = choose_executor(
                in_process or self.layout.in_process, self._most_threads
            )
        self._serial = count()
        self._pace = Pace(self.schema.row_bytes)
        self._caching = False
        self._largest_totals = 0
        self._verified = False
        self._resident: Tile | None = None

    def __enter__(self) -> Self:
        let_ctrl_c_end_waits()
        one_blas_thread.__enter__()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self._session.stop()
            self._executor.close()
        finally:
            one_blas_thread.__exit__()
        if error is None or isinstance(error, DataError):
            require_unchanged(self._opened)

    @cached_property
    def memory(self) -> int:
        return self._memory or config.memory(self._executor.memory_limit)

    @property
    def n_rows(self) -> float:
        return self.layout.n_rows

    @property
    def threads(self) -> int:
        return self._executor.threads

    @property
    def source(self) -> Source:
        return self._source

    def through(self, steps: Sequence[Step]) -> None:
        if steps:
            view = self._source = View.of(self._source, *steps)
            self.schema, self.layout = view.schema, view.layout()

    def observe(self, on_progress: Callable[[float], None], journal: Journal | None) -> None:
        self.on_progress, self.journal = on_progress, journal

    def keep_rows(self, resident: bool) -> None:
        layout = self.layout
        free = layout.in_process and not layout.worth_caching
        if not (free or self.cache_enabled):
            return
        if layout.n_rows and resident:
            self._make_resident()
        elif self._source.graph() and layout.worth_caching:
            if self._data_bytes(layout.n_rows) <= self.memory // 2:
                self._source = self.persist()
        elif layout.worth_caching:
            self._caching = True
            self._executor.pin(self._session)

    def count_passes(self, count: float) -> None:
        self.n_passes += count
        self.on_progress(self.n_passes)

    def resident(self) -> Tile | None:
        return self._resident

    def reduce(self, reduction: Reduction[Total, Result], rows: range | None = None) -> Result:
        return reduction.finalize(self._total(reduction, rows))

    def _total(self, reduction: Reduction[Total, Any], rows: range | None) -> Total:
        if self._resident is not None or (self._small and self.journal is None):
            total, span = reduction.start(), range(self.layout.n_rows) if rows is None else rows
            for tile in self._tiles_here(span):
                reduction.add(total, tile)
            self._count_rows(len(span))
            return total
        blocks = self.layout.blocks if rows is None else self.layout.blocks.clip(rows)
        size = self._data_bytes(blocks.n_rows)
        if self._source.graph():  # dask holds a task's inputs all at once: one block per task
            tree = Tree(blocks, UNLIMITED_DEPTH)
        else:
            tree = Tree.plan(blocks, size, reduction.nbytes, self.memory // 2)
        journal = None if reduction.start is Collected else self.journal
        if journal is None:
            total = self._reduce_tree(reduction, tree, rows is None)
        elif entry := journal.replay(reduction.name):
            self._count_rows(blocks.n_rows)
            return entry.result
        else:
            total = self._reduce_in_legs(reduction, tree, rows is None, journal)
            journal.note_pass(reduction.name, total)
        if rows is None:
            self._note_verified()
        return total

    def walk(
        self, name: str, step: Callable[[State, Tile], None], state: State, order: Sequence[int]
    ) -> State:
        blocks, journal, done = self.layout.blocks, self.journal or Journal(), 0
        if entry := journal.replay(name):
            self._count_rows(blocks.n_rows)
            return entry.result
        for part in journal.parts:
            state, done = part.result, part.stop
            self._count_rows(sum(len(blocks[index]) for index in order[:done]))
        block_bytes = max(self._data_bytes(blocks.longest), 1)
        while done < len(order):
            leg = self._pace.leg_rows(name, threads=1) // blocks.longest
            if self._source.graph():
                leg = min(leg, self.memory // 2 // block_bytes)
            spans = [blocks[index] for index in order[done : done + max(leg, 1)]]
            (state,) = self.run(name, [(partial(_walk, step, state, spans), spans)], None, True)
            done += len(spans)
            journal.note_part(0, done, state)
        journal.note_pass(name, state)
        self._note_verified()
        return state

    def run(
        self,
        name: str,
        works: Sequence[Work],
        finish: Callable[[Graph, list[Hashable]], list[Hashable]] | None = None,
        fill_cache: bool = False,
    ) -> list[Any]:
        """Run each piece of work as a task. `finish` may add tasks that combine their results."""
        started, before = time.perf_counter(), self.n_passes
        n_rows = sum(_rows_in(spans) for _, spans in works)
        share = n_rows / max(self.layout.n_rows, 1)
        assignments = [self._assign(work, fill_cache) for work in works]
        if len(works) == 1 and self._executor.in_this_process and not self._source.graph():
            results = [assignments[0].run()]
        else:
            graph, keys = self._graph(name, assignments)
            middles = (_middle(spans) / max(self.layout.n_rows, 1) for _, spans in works)
            places = dict(zip(keys, middles, strict=True))
            results = self._executor.compute(
                graph,
                finish(graph, keys) if finish else keys,
                places,
                lambda done: self.on_progress(before + share * done / len(works)),
            )
        busy = (time.perf_counter() - started) * min(len(works), self.threads)
        self._pace.note(name, n_rows, busy)
        self._count_rows(n_rows)
        return results

    def persist(self) -> Source:
        """The same rows, held in memory: the workers' on a cluster, else this process's."""
        works = [(partial(collect, block), [block]) for block in self.layout.blocks]
        # These tasks outlive the runner, so they are not part of its session.
        assignments = [replace(self._assign(work), session=None) for work in works]
        held = self._executor.hold(*self._graph("persist", assignments)) if works else []
        return Persisted.of(self.schema, self.layout, held)

    def divide(self, name: str, grid: Grid) -> list[Grid]:
        """`grid`, cut into as many parts as a pass should have tasks."""
        n_tasks = len(grid) if self._source.graph() else self._count_tasks(name, self.layout.n_rows)
        parts = Tree(grid, UNLIMITED_DEPTH).subtrees((n_tasks - 1).bit_length())
        return [part.blocks for part in parts]

    def _tiles_here(self, span: range) -> Iterator[Tile]:
        """Those that have rows, read without tasks, which would cost more than so few rows."""
        if self._resident is not None:
            yield from filter(len, [self._resident.within(span)])
            return
        with self._source.reader(Reading([span])) as read:
            yield from filter(len, read(span))

    @property
    def _fits_one_tile(self) -> bool:
        return self.layout.n_rows <= tile_rows(self.schema.row_bytes)

    def _make_resident(self) -> None:
        everything = range(self.layout.n_rows)
        if self._small:
            tiles = collect(everything, self._tiles_here)
        else:
            (tiles,) = self.run("read", [(partial(collect, everything), [everything])])
        self.n_passes = 0.0  # the first pass that uses these rows counts the read
        if tiles:
            self._resident = concatenate(tiles)
            self.layout = replace(self.layout, blocks=Grid.even(len(everything), len(everything)))
            self._source = Persisted.of(self.schema, self.layout, [[self._resident]])
            self._executor.close()
            self._executor = Threads(1)

    def _reduce_tree(self, reduction: Reduction[Total], tree: Tree, fill_cache: bool) -> Total:
        levels = (self._count_tasks(reduction.name, tree.blocks.n_rows) - 1).bit_length()
        live_totals = min(tree.n_leaves, self.threads * (tree.n_leaves.bit_length() + 1))
        if self._source.graph() or live_totals * reduction.nbytes > self.memory // 2:
            levels = UNLIMITED_DEPTH  # a task for each leaf holds no stack of totals
        self._largest_totals = max(self._largest_totals, live_totals * reduction.nbytes)
        works = [(partial(part.reduce, reduction), part.blocks) for part in tree.subtrees(levels)]
        if len(works) == 1 or len(works) * reduction.nbytes <= thresholds.LOCAL_MERGE_BYTES:
            totals = iter(self.run(reduction.name, works, None, fill_cache))
            return tree.fold(lambda _: next(totals), merge, levels)
        return self.run(reduction.name, works, partial(self._add_merges, tree, levels), fill_cache)[
            0
        ]

    def _reduce_in_legs(
        self, reduction: Reduction[Total], tree: Tree, fill_cache: bool, journal: Journal
    ) -> Total:
        """One subtree after another, so that a checkpoint can fall inside a long pass."""
        stop = tree.blocks.stop
        start = stop - tree.blocks.n_rows
        begun = [part for part in journal.parts if start <= part.start < stop]
        if begun and (begun[0].start, begun[0].stop) == (start, stop):
            self._count_rows(stop - start)
            return begun[0].result
        short = stop - start <= self._pace.leg_rows(reduction.name, self.threads)
        if not begun and (short or tree.n_leaves <= 2 * self.threads):
            total = self._reduce_tree(reduction, tree, fill_cache)
        else:
            first, second = (
                self._reduce_in_legs(reduction, half, fill_cache, journal) for half in tree.halves()
            )
            journal.forget_parts(start)  # merging changes them
            total = merge(first, second)
        journal.note_part(start, stop, total)
        return total

    def _count_tasks(self, name: str, n_rows: int) -> int:
        return self._pace.count_tasks(name, n_rows, self.threads, self._executor.in_this_process)

    def _count_rows(self, n_rows: int) -> None:
        self.count_passes(n_rows / max(self.layout.n_rows, 1))

    def _assign(self, work: Work, fill_cache: bool = False) -> Assignment:
        function, spans = work
        room = 0
        if self._caching and fill_cache:
            readers = self.threads * self._thread_bytes
            budget = min(self.memory, config.memory(self._executor.memory_limit))
            room = max(0, budget * 7 // 8 - readers - self._largest_totals)
        stays_here = self._executor.in_this_process and not self._source.graph()
        source = self._source if stays_here else self._source.part(spans)
        return Assignment(
            function, source, spans, self._session, room, not self._verified, int(self.n_passes)
        )

    def _graph(self, name: str, assignments: list[Assignment]) -> tuple[Graph, list[Hashable]]:
        group, serial = f"dgd-{name}-{self._session.token}", next(self._serial)
        keys: list[Hashable] = [(group, serial, i) for i in range(len(assignments))]
        graph = {key: each.task(key) for key, each in zip(keys, assignments, strict=True)}
        if inputs := [key for each in assignments for key in each.source.input_keys()]:
            graph.update(cull(self._source.graph(), inputs)[0])
        return graph, keys

    def _add_merges(
        self, tree: Tree, levels: int, graph: Graph, keys: list[Hashable]
    ) -> list[Hashable]:
        def join(first: Hashable, second: Hashable) -> Hashable:
            key = (f"dgd-merge-{self._session.token}", next(self._serial))
            graph[key] = Task(key, merge, TaskRef(first), TaskRef(second))
            return key

        remaining = iter(keys)
        return [tree.fold(lambda _: next(remaining), join, levels)]

    def _most_threads(self) -> int:
        return max(1, (config.memory() // 2 + 2**25) // self._thread_bytes)

    @property
    def _thread_bytes(self) -> int:
        row_bytes = self.schema.row_bytes
        return self.layout.working_bytes + 4 * row_bytes * tile_rows(row_bytes)

    def _note_verified(self) -> None:
        """Data that fits in the page cache is not read from disk again, so one check is enough."""
        self._verified = self._data_bytes(self.layout.n_rows) < config.machine_memory() // 2

    def _data_bytes(self, n_rows: int) -> int:
        return n_rows * self.schema.row_bytes


def _walk(
    step: Callable[[State, Tile], None], state: State, spans: list[range], read: Read
) -> State:
    """The updates must come one after another, but the next tile can be read meanwhile."""
    state = copy.deepcopy(state)  # dask may run a task twice, and a checkpoint may hold the start
    tiles = chain.from_iterable(map(read, spans))
    with ThreadPoolExecutor(1, thread_name_prefix="dgd-read") as reader:
        coming = deque(reader.submit(next, tiles, None) for _ in range(2))
        while (tile := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, tiles, None))
            step(state, tile)
    return state


def _rows_in(spans: Sequence[range] | Grid) -> int:
    return spans.n_rows if isinstance(spans, Grid) else sum(map(len, spans))


def _middle(spans: Sequence[range] | Grid) -> int:
    return spans[len(spans) // 2].start if len(spans) else 0
