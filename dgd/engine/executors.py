"""Where a graph of tasks runs. dask's own conventions choose."""

import sys
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT

from dgd import config
from dgd.engine.session import Session

Graph = dict[Hashable, Any]
OnTaskDone = Callable[[int], None]


class Executor(Protocol):
    threads: int
    memory_limit: int | None
    in_this_process: bool

    def compute(
        self, graph: Graph, keys: list[Hashable], places: Mapping[Hashable, float], tick: OnTaskDone
    ) -> list[Any]:
        """The values of `keys`.

        `places` says where in the data, from 0 to 1, each reading task is. `tick` hears now and
        then how many of those are done.
        """

    def hold(self, graph: Graph, keys: list[Hashable]) -> list[Any]:
        """Compute `keys` and keep them: as values, or as futures."""

    def pin(self, session: Session) -> None:
        """Keep `session` alive on the workers, and send each block to the same worker."""

    def close(self) -> None:
        """Leave nothing running."""


def choose_executor(in_process: bool, most_threads: Callable[[], int]) -> Executor:
    """Rows that exist only in this process are worked on here, whatever the scheduler."""
    if config.client() is not None and not in_process:
        return Cluster(config.client())
    # Asking dask imports distributed, which takes a second and has no client until imported.
    configured = dask.config.get("scheduler", None) or dask.config.get("scheduler-address", None)
    get = get_scheduler() if configured or "distributed" in sys.modules else None
    client = getattr(get, "__self__", None)
    if get is dask.get:
        return Threads(1)
    if get in (None, dask.threaded.get) or in_process:
        return Threads(min(dask.config.get("num_workers", None) or CPU_COUNT, most_threads()))
    return Cluster(client) if hasattr(client, "scheduler_info") else OtherScheduler(get)


class Threads:
    memory_limit: int | None = None
    in_this_process = True

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool: ThreadPoolExecutor | None = None

    def compute(
        self, graph: Graph, keys: list[Hashable], places: Mapping[Hashable, float], tick: OnTaskDone
    ) -> list[Any]:
        done = 0

        def count(key: Hashable, *_: Any) -> None:
            nonlocal done
            done += key in places
            tick(done)

        return list(self._get(graph, keys, callbacks=[(None, None, None, count, None)]))

    def hold(self, graph: Graph, keys: list[Hashable]) -> list[Any]:
        return list(self._get(graph, keys))

    def pin(self, session: Session) -> None:
        pass

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _get(self, graph: Graph, keys: list[Hashable], **options: Any) -> Any:
        if self.threads == 1:
            return dask.get(graph, keys, **options)
        self._pool = self._pool or ThreadPoolExecutor(self.threads, thread_name_prefix="dgd")
        return dask.threaded.get(graph, keys, pool=self._pool, **options)


class OtherScheduler(Threads):
    """Any other `get` function in dask's `scheduler` setting."""

    in_this_process = False

    def __init__(self, get: Any) -> None:
        super().__init__(dask.config.get("num_workers", None) or CPU_COUNT)
        self._other_get = get

    def _get(self, graph: Graph, keys: list[Hashable], **options: Any) -> Any:
        return self._other_get(graph, keys)


class Cluster:
    in_this_process = False

    def __init__(self, client: Any) -> None:
        self._client = client
        self._session: Session | None = None
        self._leases: dict[str, Any] = {}
        self._latest: dict[Hashable, list[Any]] = {}
        self._look_at_workers()

    def compute(
        self, graph: Graph, keys: list[Hashable], places: Mapping[Hashable, float], tick: OnTaskDone
    ) -> list[Any]:
        if time.monotonic() > self._next_look:
            self._look_at_workers()
        with dask.annotate(**self._affinity(places)):
            futures = self._client.get(graph, keys, sync=False)
        try:
            while pending := [future for future in futures if not future.done()]:
                for future in futures:
                    if future.status == "error":
                        future.result()
                tick((len(futures) - len(pending)) * len(places) // len(futures))
                with suppress(TimeoutError):
                    pending[-1].exception(timeout=0.2)
            results = self._client.gather(futures)
        except BaseException:
            _release(futures)
            raise
        # While a future of a task group is held, the scheduler reuses the group for the next pass.
        group = next(iter(places))[0]  # type: ignore[index]
        _release(self._latest.get(group, []) + futures[1:])
        self._latest[group] = futures[:1]
        return results

    def hold(self, graph: Graph, keys: list[Hashable]) -> list[Any]:
        return self._client.get(graph, keys, sync=False)

    def pin(self, session: Session) -> None:
        self._session = session
        self._renew_leases()

    def close(self) -> None:
        _release([*self._leases.values(), *(f for held in self._latest.values() for f in held)])

    def _look_at_workers(self) -> None:
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        self._seats = [name for name in sorted(workers) for _ in range(workers[name]["nthreads"])]
        self.threads = max(len(self._seats), 1)
        limits = [worker["memory_limit"] for worker in workers.values() if worker["memory_limit"]]
        self.memory_limit = min(limits, default=None)
        self._next_look = time.monotonic() + max(0.5, len(workers) / 50)
        self._renew_leases()

    def _renew_leases(self) -> None:
        """A future on each worker holds its cache, so dask frees it even if this process dies."""
        if self._session is None:
            return
        present = set(self._seats)
        _release([self._leases.pop(worker) for worker in self._leases.keys() - present])
        for worker in present - self._leases.keys():
            token = self._session.token
            self._leases[worker] = self._client.submit(
                Session.of, token, key=(f"dgd-cache-{token}", worker), workers=[worker]
            )

    def _affinity(self, places: Mapping[Hashable, float]) -> dict[str, Any]:
        if self._session is None or not self._seats:
            return {}
        homes = {key: [self._seats[int(at * len(self._seats))]] for key, at in places.items()}
        return {"workers": homes.get, "allow_other_workers": True}


def _release(futures: list[Any]) -> None:
    for future in futures:
        future.release()
