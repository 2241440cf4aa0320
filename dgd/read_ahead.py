"""A queue that works on the next few items while the caller uses the last."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Generic, Self, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

_MOST_THREADS = 4


class ReadAhead(Generic[Item, Value]):
    """Runs `read` on up to `depth` of `items` ahead, on `threads` threads (by default `depth`).

    Iterate over it for all results in order, or call `get`. Leaving its `with` block cancels the
    reads that have not begun, and waits for the others.
    """

    def __init__(
        self, read: Callable[[Item], Value], items: Iterable[Item], depth: int, threads: int = 0
    ) -> None:
        self._read, self._items, self._depth = read, iter(items), depth
        self._pool = ThreadPoolExecutor(threads or max(depth, 1), "dgd-read")
        self._coming: deque[tuple[Item, Future[Value]]] = deque()
        self._top_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close(wait=True)

    def __iter__(self) -> Iterator[Value]:
        while self._coming:
            yield self._next()

    def get(self, item: Item) -> Value:
        """Return `read(item)`, skipping the items before it. One that is not due is read now."""
        if all(item != due for due, _ in self._coming):
            return self._read(item)
        while self._coming[0][0] != item:
            self._coming.popleft()[1].cancel()
        return self._next()

    def close(self, wait: bool) -> None:
        self._pool.shutdown(wait, cancel_futures=True)

    def _next(self) -> Value:
        future = self._coming.popleft()[1]
        self._top_up()
        return future.result()

    def _top_up(self) -> None:
        for item in islice(self._items, self._depth - len(self._coming)):
            self._coming.append((item, self._pool.submit(self._read, item)))


def side_by_side(function: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
    """Yield the results in order, which a few threads work out."""
    if len(items) < 2:
        yield from map(function, items)
        return
    with ReadAhead(function, items, min(os.cpu_count() or 1, _MOST_THREADS)) as results:
        yield from results
