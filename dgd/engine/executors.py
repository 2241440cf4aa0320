"""Where a graph of tasks runs: on threads or on a cluster, as dask's own settings choose."""

import secrets
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from dgd import config
from dgd.engine.assignment import Session
from dgd.engine.leases import hand_over, release
from dgd.engine.parcels import Parcel, Sent

Graph = dict[Hashable, Any]
Places = Mapping[Hashable, float]  # where in the data, from 0 to 1, each of dgd's tasks works
Tick = Callable[[float], None]

_SENT_BYTES = 2**23  # in one task, which is less than dask warns of
_GRAPHS_BETWEEN_TIDYING = 500


class LocalScheduler:
    """dask's threads, or the `get` function in its `scheduler` setting, which may use processes."""

    memory_limit: int | None = None

    def __init__(self, threads: int, get: Callable[..., Any] | None = None) -> None:
        self.threads, self.in_this_process, self._get = threads, get is None, get
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="dgd")  # it starts them on use

    def compute(self, graph: Graph, keys: list[Hashable], places: Places, tick: Tick) -> list[Any]:
        """Return the values of `keys`. `tick` hears now and then which share of tasks is done."""
        done = 0

        def count(key: Hashable, *_: Any) -> None:
            nonlocal done
            done += key in places
            tick(done / len(places))

        return self.hold(graph, keys, places, callbacks=[(None, None, None, count, None)])

    def hold(self, graph: Graph, keys: list[Hashable], places: Places, **options: Any) -> list[Any]:
        """Return the values of `keys`, to be kept."""
        if self._get:
            return list(self._get(graph, keys))
        if self.threads == 1:
            return list(dask.get(graph, keys, **options))
        return list(dask.threaded.get(graph, keys, pool=self._pool, **options))

    def pin(self, session: Session) -> None:
        """Do nothing: threads share one session."""

    def send(self, value: Any) -> Any:
        return value

    def forget(self, value: Any) -> None:
        """Do nothing: no copy was made."""

    def close(self, holds_cache: bool) -> None:
        self._pool.shutdown(cancel_futures=True)


class Cluster:
    """A `distributed` cluster. Each of its threads is a slot, with a fixed share of the rows."""

    in_this_process = False

    def __init__(self, client: Any) -> None:
        self._client = client
        self._session: Session | None = None
        self._leases: dict[str, Any] = {}
        self._latest: dict[Hashable, list[Any]] = {}
        self._sent: dict[int, tuple[Any, Sent, Any]] = {}  # each with the futures of its bytes
        self._parcels: dict[tuple[str, str | None], Any] = {}  # by token and worker
        self._name = secrets.token_hex(16)  # of task groups, which the scheduler never frees
        self._n_graphs = 0
        self._look_at_workers()

    def compute(self, graph: Graph, keys: list[Hashable], places: Places, tick: Tick) -> list[Any]:
        if time.monotonic() > self._next_look:
            self._look_at_workers()
        self._n_graphs += 1
        if self._n_graphs % _GRAPHS_BETWEEN_TIDYING == 0:
            self._client.run_on_scheduler(_drop_notes_of_graphs)
        futures = self.hold(graph, keys, places)
        try:
            while pending := [future for future in futures if not future.done()]:
                for future in futures:
                    if future.status == "error":
                        future.result()
                tick(1 - len(pending) / len(futures))
                with suppress(TimeoutError):
                    pending[-1].exception(timeout=0.2)
            results = self._client.gather(futures)
        except BaseException:
            release(futures)
            raise
        # While a future of a task group is held, the scheduler reuses the group for the next pass.
        group = next(iter(places))[0]  # type: ignore[index]
        release(self._latest.get(group, []) + futures[1:])
        self._latest[group] = futures[:1]
        return results

    def hold(self, graph: Graph, keys: list[Hashable], places: Places) -> list[Any]:
        """Return futures for `keys`, which keep their values on the workers.

        Once a session is pinned, each task goes to the worker that caches its rows.
        """
        slots = self._slots if self._session else []
        homes = {key: [slots[int(at * len(slots))]] for key, at in places.items() if slots}
        for key in places if self._sent else ():
            parcels = self._parcels_of(homes[key][0] if homes else None)
            graph |= {parcel.key: parcel for parcel in parcels}
            graph[key] = Task(key, _first, graph[key], *(TaskRef(each.key) for each in parcels))
        affinity = {"workers": homes.get, "allow_other_workers": True} if homes else {}
        with dask.annotate(**affinity):
            return self._client.get(graph, keys, sync=False)

    def send(self, value: Any) -> Sent:
        """Return what stands for `value` in tasks. Each worker gets the value itself once."""
        from distributed.protocol.pickle import dumps

        if id(value) not in self._sent:
            sent, whole = Sent(secrets.token_hex(16)), dumps(value)
            group = f"dgd-sent-{self._name}"
            content = [
                self._client.submit(
                    bytes, whole[at : at + _SENT_BYTES], key=(group, sent.token, at)
                )
                for at in range(0, len(whole), _SENT_BYTES)
            ]
            self._sent[id(value)] = value, sent, content
        return self._sent[id(value)][1]

    def forget(self, value: Any) -> None:
        """Free what the workers hold of a value that was sent."""
        _, sent, content = self._sent.pop(id(value))
        keys = [key for key in self._parcels if key[0] == sent.token]
        release([*map(self._parcels.pop, keys), *content])

    def pin(self, session: Session) -> None:
        """Keep `session` alive on the workers, and send each block to the same worker."""
        self._session = session
        self._renew_leases()

    def close(self, holds_cache: bool) -> None:
        """Release all. What sources have kept stays for the call, unless a cache would stay too."""
        (release if holds_cache else hand_over)(self._leases.values())
        release(future for held in self._latest.values() for future in held)
        release([*self._parcels.values(), *(f for *_, own in self._sent.values() for f in own)])
        self._sent.clear()

    def _look_at_workers(self) -> None:
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        self._slots = [name for name in sorted(workers) for _ in range(workers[name]["nthreads"])]
        self.threads = max(len(self._slots), 1)
        limits = [worker["memory_limit"] for worker in workers.values() if worker["memory_limit"]]
        self.memory_limit = min(limits, default=None)
        self._next_look = time.monotonic() + max(0.5, len(workers) / 50)
        self._renew_leases()

    def _renew_leases(self) -> None:
        """Hold each worker's cache by a future, so that dask frees it even if this process dies."""
        if self._session is None:
            return
        present = set(self._slots)
        release([self._leases.pop(worker) for worker in self._leases.keys() - present])
        for worker in present - self._leases.keys():
            token = self._session.token
            self._leases[worker] = self._client.submit(
                Session.of, token, key=(f"dgd-cache-{token}", worker), workers=[worker]
            )

    def _parcels_of(self, worker: str | None) -> list[Any]:
        """Return a worker's own future of each value that was sent: dask drops idle replicas."""
        for _, sent, content in self._sent.values():
            if (sent.token, worker) not in self._parcels:
                key = f"dgd-parcel-{self._name}", sent.token, str(worker)
                home = {"workers": [worker], "allow_other_workers": True} if worker else {}
                self._parcels[sent.token, worker] = self._client.submit(
                    Parcel.open, sent.token, content, key=key, priority=1, **home
                )
        return [self._parcels[sent.token, worker] for _, sent, _ in self._sent.values()]


Executor = LocalScheduler | Cluster


def choose_executor(in_process: bool, thread_bytes: int) -> Executor:
    """Return dask's current scheduler, or threads for rows that exist only in this process.

    There are no more threads than fit in memory, at `thread_bytes` each.
    """
    if not in_process and (client := current_client()):
        return Cluster(client)
    get = _configured_get()
    threads = 1 if get is dask.get else dask.config.get("num_workers", None) or CPU_COUNT
    if get in (None, dask.get, dask.threaded.get) or in_process:
        return LocalScheduler(min(threads, max(1, (config.memory() // 2 + 2**25) // thread_bytes)))
    return LocalScheduler(threads, get)


def current_client() -> Any:
    """Return the `distributed` client that passes would use, if there is one."""
    client = config.client() or getattr(_configured_get(), "__self__", None)
    return client if hasattr(client, "scheduler_info") else None


def _configured_get() -> Any:
    # Asking dask imports distributed, which takes a second and has no client until imported.
    configured = dask.config.get("scheduler", None) or dask.config.get("scheduler-address", None)
    return get_scheduler() if configured or "distributed" in sys.modules else None


def _drop_notes_of_graphs(dask_scheduler: Any) -> None:
    """Drop all but one of the equal notes that the scheduler keeps, one for each graph."""
    spans = dask_scheduler.extensions.get("spans")
    for span in spans.spans.values() if spans else ():
        notes = (span.metadata or {}).get("collections", [])
        for note in {"type": "low-level-graph"}, {"type": "Future"}:
            if note in notes:
                notes[:] = [note, *(each for each in notes if each != note)]


def _first(result: Any, *_: Any) -> Any:
    return result
