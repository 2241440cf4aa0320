"""What a task does: read its rows, through the cache of its process, and work on them."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from dask.task_spec import Task, TaskRef

from dgd.engine.parcels import Parcel, Sent
from dgd.errors import DataError
from dgd.process import one_blas_thread, reuse_freed_tiles
from dgd.rows import Grid, Read, Reading, Source, Tile

Work = tuple[Callable[[Read], Any], Sequence[range] | Grid]  # what to do, and the rows it reads

_IDLE_PASSES = 3


class Session:
    """A cache of blocks and a stop flag, shared by a fit's tasks in one process.

    It lives as long as someone there refers to it: the dispatcher, or a worker's lease.
    """

    _alive: ClassVar[WeakValueDictionary[str, "Session"]] = WeakValueDictionary()
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, token: str) -> None:
        self.token = token
        self.stopped = False
        self.blocks: dict[range, list[Tile]] = {}
        self.nbytes = 0
        self.parcels: set[Parcel] = set()  # the rows that their sources keep last as long
        self._last_used: dict[range, int] = {}  # the number of the pass; the oldest comes first

    @classmethod
    def of(cls, token: str) -> "Session":
        """Return this process's session for `token`, and create it if there is none."""
        with cls._lock:
            return cls._alive.setdefault(token, cls(token))

    def __reduce__(self) -> tuple[Callable[[str], "Session"], tuple[str]]:
        return Session.of, (self.token,)  # blocks are read again, never sent

    def cached(self, block: range, pass_number: int) -> list[Tile] | None:
        """Return the tiles of `block` if they are cached, and mark them as used."""
        with self._lock:
            if block in self.blocks:
                del self._last_used[block]
                self._last_used[block] = pass_number
            return self.blocks.get(block)

    def reserve(self, nbytes: int, room: int, pass_number: int) -> bool:
        """Claim `nbytes` of cache, if they fit in `room`, which all fits in a process share."""
        with self._lock:
            # When workers come or go, blocks get new homes, and the old copies go unused.
            while (oldest := next(iter(self._last_used), None)) is not None:
                if self._last_used[oldest] >= pass_number - _IDLE_PASSES:
                    break
                del self._last_used[oldest]
                self.nbytes -= sum(tile.nbytes for tile in self.blocks.pop(oldest))
            fits = nbytes + sum(session.nbytes for session in self._alive.values()) <= room
            if fits:
                self.nbytes += nbytes
            return fits

    def keep(self, block: range, tiles: list[Tile], reserved: int, pass_number: int) -> None:
        """Cache `tiles`, in the space that was reserved for them."""
        with self._lock:
            self.nbytes -= reserved
            if block not in self.blocks:
                self.blocks[block], self._last_used[block] = tiles, pass_number
                self.nbytes += sum(tile.nbytes for tile in tiles)

    def stop(self) -> None:
        """Empty the cache, and tell running tasks to stop."""
        with self._lock:
            self.stopped = True
            self.blocks, self._last_used, self.nbytes = {}, {}, 0


@dataclass(frozen=True)
class Assignment:
    """Some work, with the rows that it reads. Running it changes neither it nor its inputs."""

    work: Callable[[Read], Any]
    source: Any  # or what was `Sent` in its place
    spans: Sequence[range] | Grid
    session: Session | None = None
    cache_room: int = 0
    verify: bool = True
    pass_number: int = 0
    again: bool = False  # a later pass is likely to read the same rows

    def task(self, key: Hashable) -> Task:
        inputs = [] if isinstance(self.source, Sent) else self.source.input_keys()
        return Task(key, self.run, *map(TaskRef, inputs))

    def run(self, *values: Any) -> Any:
        """Do the work. `values` are those of the source's `input_keys()`."""
        source, session = self.source, self.session
        if isinstance(source, Sent):
            if session:
                session.parcels.add(source.parcel)
            source = source.parcel.value
        inputs = dict(zip(source.input_keys(), values, strict=True))
        cached, cache = session.blocks if session else {}, _ThroughCache(self, source)
        spans = (span for span in self.spans if span not in cached)
        reading = Reading(spans, inputs, self.verify, lambda: self.again and not cache.filling)
        reuse_freed_tiles()
        with one_blas_thread, source.reader(reading) as read:
            result = self.work(partial(cache.read, read))
        if session is None:  # a lazy array's task: no runner checks the store for it
            require_unchanged(source)
        return result


class _ThroughCache:
    """Reads one task's rows."""

    filling = False  # the rows that are being read go into the cache

    def __init__(self, assignment: Assignment, source: Source) -> None:
        self._assignment, self._row_bytes = assignment, source.schema.row_bytes
        self._cancelled = _cancellation_on_worker()

    def read(self, read: Read, span: range) -> Iterator[Tile]:
        """Yield the non-empty tiles of `span`, from the cache or into it, until told to stop."""
        task = self._assignment
        session, room, number = task.session, task.cache_room, task.pass_number
        cached = session.cached(span, number) if session else None
        estimate = len(span) * self._row_bytes
        caching = session and cached is None and room and session.reserve(estimate, room, number)
        kept, self.filling = [], bool(caching)
        for tile in read(span) if cached is None else cached:
            if (session and session.stopped) or self._cancelled():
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
