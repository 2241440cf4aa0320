"""Fetch what will be needed next while the last is being worked on."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

Value = TypeVar("Value")


class FetchAhead(Generic[Value]):
    """`expected` is a hint: a key may be skipped, and any other may be asked for."""

    def __init__(self, fetch: Callable[[str], Value], expected: Iterable[str], depth: int) -> None:
        self._fetch, self._expected, self._depth = fetch, iter(expected), depth
        self._pool = ThreadPoolExecutor(depth, thread_name_prefix="dgd-fetch") if depth else None
        self._coming: dict[str, Future[Value]] = {}
        self._top_up()

    def get(self, key: str) -> Value:
        if key not in self._coming:
            return self._fetch(key)
        while (first := next(iter(self._coming))) != key:
            self._coming.pop(first).cancel()
        future = self._coming.pop(key)
        self._top_up()
        return future.result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _top_up(self) -> None:
        if self._pool:
            for key in islice(self._expected, self._depth - len(self._coming)):
                self._coming[key] = self._pool.submit(self._fetch, key)
