"""Turn a pass into dask tasks, and run them."""

import copy
import math
import secrets
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from dgd import config, thresholds
from dgd.engine.assignment import Assignment, Session, Work
from dgd.engine.executors import Executor, Graph
from dgd.engine.tree import UNLIMITED_DEPTH, Tree, merge
from dgd.rows import Grid, Read, Reduction, Source, Total
from dgd.rows.views import parts_of

_TASK_BYTES = 2**29  # before anything has been timed
_MOST_TASKS_PER_THREAD, _FEW_LEVELS = 2048, 1000
_SHORTEST_SEGMENT, _LONGEST_SEGMENT = 2.0, 40.0  # seconds between chances to save a checkpoint


class Pace:
    """Sizes tasks and segments by how fast the same pass was. Neither affects the result."""

    def __init__(self) -> None:
        self._seconds_per_row: dict[str, float] = {}
        self._started = time.monotonic()

    def note(self, name: str, n_rows: int, busy_seconds: float) -> None:
        self._seconds_per_row[name] = busy_seconds / max(n_rows, 1)

    def count_tasks(self, name: str, n_rows: int, n_bytes: int, threads: int, local: bool) -> int:
        """Return as few as keep all threads busy; more in a long pass, for balance and progress."""
        if name in self._seconds_per_row:
            seconds = self._seconds_per_row[name] * n_rows
            if seconds < 0.002 and local:
                return 1
            wanted = max(min(seconds / 0.2, 8 * threads), seconds / 5)
        else:
            wanted = max(4 * threads, n_bytes / _TASK_BYTES)
        fewest = threads if threads.bit_count() == 1 else 3 * threads  # halving must come out even
        return max(fewest, min(math.ceil(wanted), _MOST_TASKS_PER_THREAD * threads))

    def segment_rows(self, name: str, threads: int) -> int:
        """Return how many rows to read before the next chance to save a checkpoint.

        The interval grows from 2 s to 40 s with the elapsed time.
        """
        if name not in self._seconds_per_row:
            return 0
        elapsed = time.monotonic() - self._started
        seconds = min(max(elapsed / 4, _SHORTEST_SEGMENT), _LONGEST_SEGMENT)
        return int(seconds * threads / self._seconds_per_row[name])


class PassCount:
    """How many passes were made, with fractions. `report` hears of each change."""

    value = 0.0
    report: Callable[[float], None] = staticmethod(lambda n_passes: None)

    def add(self, count: float) -> None:
        self.value += count
        self.report(self.value)


class Dispatcher:
    """Runs the tasks of one call, on one executor and in one session."""

    def __init__(
        self, executor: Executor, blocks: Grid, memory: int, n_passes: PassCount, cache: bool
    ) -> None:
        self.memory = memory or config.memory(executor.memory_limit)
        self.pace = Pace()
        self._executor, self._n_rows, self._n_passes = executor, max(blocks.stop, 1), n_passes
        self._blocks, self._pinned, self._cache = blocks, False, cache
        self._session = Session.of(secrets.token_hex(16))
        self._serial = count()
        self._thread_bytes: int | None = None  # set once blocks are cached
        self._totals_bytes = 0  # the most that a pass has held
        self._verify = True

    @property
    def threads(self) -> int:
        return self._executor.threads

    def close(self) -> None:
        self._session.stop()
        self._executor.close(holds_cache=self._thread_bytes is not None)

    def start_caching(self, thread_bytes: int) -> None:
        """Let full passes cache their blocks, leaving `thread_bytes` free for each thread."""
        self._thread_bytes = thread_bytes
        self._pin()

    def send(self, source: Source, value: Any) -> Any:
        """Return what stands for `value` in tasks. If `source` is bulky, a worker gets it once."""
        if not _is_bulky(source):
            return value
        self._pin()
        return self._executor.send(value)

    def count_rows(self, n_rows: int) -> None:
        self._n_passes.add(n_rows / self._n_rows)

    def note_full_pass(self, source: Source) -> None:
        """Stop verifying checksums if the data fits in the page cache, and so is not read again."""
        self._verify = self._n_rows * source.schema.row_bytes >= config.machine_memory() // 2

    def divide(self, source: Source, name: str, grid: Grid) -> list[Grid]:
        """Cut `grid` into as many parts as a pass should have tasks."""
        levels = self._levels(source, name, self._n_rows)
        return [part.blocks for part in Tree(grid, UNLIMITED_DEPTH).subtrees(levels)]

    def reduce(
        self, source: Source, reduction: Reduction[Total, Any], tree: Tree, fill_cache: bool
    ) -> Total:
        """Give each task a subtree, and merge their totals: here, or in tasks if they are large."""
        name, nbytes = reduction.name, reduction.nbytes
        live_bytes = nbytes * min(tree.n_leaves, self.threads * (tree.n_leaves.bit_length() + 1))
        self._totals_bytes = max(self._totals_bytes, live_bytes)
        levels = self._levels(source, name, tree.blocks.n_rows)
        if live_bytes > self.memory // 2:
            levels = UNLIMITED_DEPTH  # a task for each leaf holds no stack of totals
        with self._sending(source, partial(_reduce, reduction), reduction.is_bulky) as function:
            works = [(partial(function, part), part.blocks) for part in tree.subtrees(levels)]
            run = partial(self.run, source, name, works, fill_cache, is_sample=not fill_cache)
            if len(works) * nbytes <= thresholds.LOCAL_MERGE_BYTES:
                return tree.join(levels, run(), merge)
            return run(partial(tree.join, levels))[0]

    def run(
        self,
        source: Source,
        name: str,
        works: Sequence[Work],
        fill_cache: bool = False,
        join: Callable[..., Hashable] | None = None,
        is_sample: bool = False,
    ) -> list[Any]:
        """Run each piece of work as a task. `join`, a `Tree.join`, merges the results into one."""
        started, before = time.perf_counter(), self._n_passes.value
        n_rows = sum(_rows_in(spans) for _, spans in works)
        shared = self._executor.in_this_process and not source.graph()
        # Rows are likely to be read again after a sample of them, and after a second pass. To keep
        # those of a local file costs as much as to read them twice, so that waits for a third.
        files = parts_of(source)[0].files
        patience = 2 if files and files[0].location.is_local else 1
        later = self._thread_bytes is not None or before >= patience
        again = self._cache and (is_sample or (fill_cache and later))
        room = self._cache_room() if fill_cache else 0
        options = self._session, room, self._verify, int(before), again
        assignments = [
            Assignment(work, source if shared else self._part(source, spans), spans, *options)
            for work, spans in works
        ]
        if shared and len(works) == 1:
            results = [assignments[0].run()]
        else:
            graph, keys = self._graph(source, name, assignments)
            places, share = self._places(keys, works), n_rows / self._n_rows
            if join:
                keys = [join(keys, partial(self._add_merge, graph, places))]
            results = self._executor.compute(
                graph, keys, places, lambda done: self._n_passes.report(before + share * done)
            )
        busy = (time.perf_counter() - started) * min(len(works), self.threads)
        self.pace.note(name, n_rows, busy)
        self.count_rows(n_rows)
        return results

    def hold(self, source: Source, works: Sequence[Work]) -> list[Any]:
        """Run the works and keep their results. These outlive the call, so they have no session."""
        assignments = [Assignment(work, self._part(source, spans), spans) for work, spans in works]
        graph, keys = self._graph(source, "persist", assignments)
        return self._executor.hold(graph, keys, self._places(keys, works))

    @contextmanager
    def _sending(self, source: Source, value: Any, is_bulky: bool) -> Iterator[Any]:
        """Yield what stands for `value` in the tasks of one pass."""
        if not (is_bulky and _is_bulky(source)):
            yield value
            return
        sent = self.send(source, value)
        try:
            yield sent
        finally:
            self._executor.forget(value)

    def _pin(self) -> None:
        if not self._pinned:
            self._pinned = True
            self._executor.pin(self._session)

    def _part(self, source: Source, spans: Sequence[range] | Grid) -> Any:
        return self.send(source, source) if _is_bulky(source) else source.part(spans)

    def _places(self, keys: Sequence[Hashable], works: Sequence[Work]) -> dict[Hashable, float]:
        """Return where among the blocks each task's rows are. Pruned rows thus take no share."""
        blocks = self._blocks
        middles = (spans[len(spans) // 2].start if len(spans) else 0 for _, spans in works)
        found = (blocks.overlapping(range(row, row + 1)).start for row in middles)
        return {key: at / max(len(blocks), 1) for key, at in zip(keys, found, strict=True)}

    def _levels(self, source: Source, name: str, n_rows: int) -> int:
        """Return how often to halve the blocks among tasks."""
        if source.graph():  # dask holds a task's inputs all at once: one block for each task
            return UNLIMITED_DEPTH
        n_bytes, local = n_rows * source.schema.row_bytes, self._executor.in_this_process
        return (self.pace.count_tasks(name, n_rows, n_bytes, self.threads, local) - 1).bit_length()

    def _cache_room(self) -> int:
        if self._thread_bytes is None:
            return 0
        budget = min(self.memory, config.memory(self._executor.memory_limit))
        return max(0, budget * 7 // 8 - self.threads * self._thread_bytes - self._totals_bytes)

    def _graph(
        self, source: Source, name: str, assignments: list[Assignment]
    ) -> tuple[Graph, list[Hashable]]:
        group, serial = f"dgd-{name}-{self._session.token}", next(self._serial)
        keys: list[Hashable] = [(group, serial, i) for i in range(len(assignments))]
        graph = {key: each.task(key) for key, each in zip(keys, assignments, strict=True)}
        if source.graph():
            inputs = [key for each in assignments for key in each.source.input_keys()]
            graph.update(cull(source.graph(), inputs)[0])
        return graph, keys

    def _add_merge(
        self, graph: Graph, places: dict[Hashable, float], first: Hashable, second: Hashable
    ) -> Hashable:
        """Add a task that merges two totals, in the place of the first, and return its key."""
        key = f"dgd-merge-{self._session.token}", next(self._serial)
        function = merge if self._executor.in_this_process else _merge_into_copy
        graph[key] = Task(key, function, TaskRef(first), TaskRef(second))
        places[key] = places[first]
        return key


def _is_bulky(source: Source) -> bool:
    """Tell whether a source lists files or many levels, and can be read by any task."""
    base, steps = parts_of(source)
    n_levels = sum(map(len, base.schema.levels.values()))
    bulky = base.files or n_levels > _FEW_LEVELS or any(step.is_bulky for step in steps)
    return bool(bulky) and not source.graph()


def _reduce(reduction: Reduction[Total, Any], tree: Tree, read: Read) -> Total:
    return tree.reduce(reduction, read)


def _merge_into_copy(first: Total, second: Total) -> Total:
    """Merge without changing `first`: unlike threads, a cluster may run a task twice."""
    return merge(copy.deepcopy(first), second)


def _rows_in(spans: Sequence[range] | Grid) -> int:
    return spans.n_rows if isinstance(spans, Grid) else sum(map(len, spans))
