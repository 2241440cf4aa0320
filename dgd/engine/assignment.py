"""One task: open the source, and hand its tiles to some work."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.task_spec import Task, TaskRef

from dgd.engine.session import Session
from dgd.errors import DataError
from dgd.process import one_blas_thread, reuse_freed_tiles
from dgd.rows.grid import Grid
from dgd.rows.source import Read, Reading, Source
from dgd.rows.tile import Tile

Work = tuple[Callable[[Read], Any], Sequence[range] | Grid]  # what to do, and the rows it reads


@dataclass(frozen=True)
class Assignment:
    """Some work, with the rows that it reads. Running it changes neither it nor its inputs."""

    work: Callable[[Read], Any]
    source: Source
    spans: Sequence[range] | Grid
    session: Session | None = None
    cache_room: int = 0
    verify: bool = True
    pass_number: int = 0

    def task(self, key: Hashable) -> Task:
        return Task(key, self.run, *map(TaskRef, self.source.input_keys()))

    def run(self, *values: Any) -> Any:
        """Do the work. `values` are those of the source's `input_keys()`."""
        inputs = dict(zip(self.source.input_keys(), values, strict=True))
        cached = self.session.blocks if self.session else {}
        reading = Reading((span for span in self.spans if span not in cached), inputs, self.verify)
        reuse_freed_tiles()
        with one_blas_thread, self.source.reader(reading) as read:
            result = self.work(partial(self._read, read, _cancellation_on_worker()))
        if self.session is None:  # a lazy array's task: no runner checks the store for it
            require_unchanged(self.source)
        return result

    def _read(self, read: Read, cancelled: Callable[[], bool], span: range) -> Iterator[Tile]:
        """Yield the non-empty tiles of `span`, from the cache or into it, until told to stop."""
        session, room, number = self.session, self.cache_room, self.pass_number
        cached = session.cached(span, number) if session else None
        estimate = len(span) * self.source.schema.row_bytes
        caching = session and cached is None and room and session.reserve(estimate, room, number)
        kept = []
        for tile in read(span) if cached is None else cached:
            if (session and session.stopped) or cancelled():
                raise CancelledError
            if len(tile) and caching:
                kept.append(tile.compact())
                yield kept[-1]
            elif len(tile):
                yield tile
        if session and caching:
            session.keep(span, kept, estimate, number)


def require_unchanged(source: Source) -> None:
    """Raise if the store was rewritten since `source` was opened."""
    if source.changed():
        raise DataError("The store was rewritten while it was being read. Run the call again.")


def _cancellation_on_worker() -> Callable[[], bool]:
    """Return a test of whether this task was cancelled: dask marks it, but lets it run."""
    if distributed := sys.modules.get("distributed"):
        try:
            worker = distributed.get_worker()
            task = worker.state.tasks[worker.get_current_task()]
        except (ValueError, KeyError, AttributeError):  # not inside a worker's task
            return bool
        return lambda: task.state == "cancelled"
    return bool
