"""What one process holds for one fit: its cached blocks, and whether to go on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from threadpoolctl import ThreadpoolController

from dgd.core.tile import Tile


class Session:
    """Lives as long as someone in this process refers to it: the runner, or a worker's lease."""

    _alive: ClassVar[WeakValueDictionary[str, "Session"]] = WeakValueDictionary()
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, token: str) -> None:
        self.token = token
        self.stopped = False
        self.blocks: dict[range, list[Tile]] = {}
        self.nbytes = 0

    @classmethod
    def of(cls, token: str) -> "Session":
        with cls._lock:
            return cls._alive.setdefault(token, cls(token))

    def __reduce__(self) -> tuple[Callable[[str], "Session"], tuple[str]]:
        return Session.of, (self.token,)  # blocks are read again, never sent

    def reserve(self, nbytes: int, room: int) -> bool:
        """Claim cache space. Fits that share a process share its room."""
        with self._lock:
            fits = nbytes + sum(session.nbytes for session in self._alive.values()) <= room
            self.nbytes += nbytes * fits
            return fits

    def keep(self, block: range, tiles: list[Tile], reserved: int) -> None:
        with self._lock:
            self.blocks[block] = tiles
            self.nbytes += sum(tile.nbytes for tile in tiles) - reserved

    def stop(self) -> None:
        self.stopped = True
        self.blocks, self.nbytes = {}, 0


class _BlasLimit:
    """One BLAS thread while any fit runs. Tasks fill the cores, and sums keep one order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limiter: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limiter = _blas_libraries().limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limiter.restore_original_limits()


@cache
def _blas_libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  it loads a BLAS of its own

    return ThreadpoolController().select(user_api="blas")


one_blas_thread = _BlasLimit()
