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


@dataclass(frozen=True)
class Assignment:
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
        session = self.session
        if session and (tiles := session.cached(span, self.pass_number)) is not None:
            if session.stopped or cancelled():
                raise CancelledError
            yield from tiles
            return
        estimate, room = len(span) * self.source.schema.row_bytes, self.cache_room
        caching = bool(session and room and session.reserve(estimate, room, self.pass_number))
        kept = []
        for tile in read(span):
            if (session and session.stopped) or cancelled():
                raise CancelledError
            if len(tile) and caching:
                kept.append(tile.compact())
                yield kept[-1]
            elif len(tile):
                yield tile
        if session and caching:
            session.keep(span, kept, estimate, self.pass_number)


def require_unchanged(source: Source) -> None:
    if source.changed():
        raise DataError("The store was rewritten while it was being read. Run the call again.")


def _cancellation_on_worker() -> Callable[[], bool]:
    """dask marks a cancelled task but lets it run, so the task has to look."""
    if distributed := sys.modules.get("distributed"):
        try:
            worker = distributed.get_worker()
            task = worker.state.tasks[worker.get_current_task()]
        except (ValueError, KeyError, AttributeError):  # not inside a worker's task
            return bool
        return lambda: task.state == "cancelled"
    return bool
