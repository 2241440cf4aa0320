"""What one process holds for one fit: its cached blocks, and whether to go on."""

import threading
from collections.abc import Callable
from typing import ClassVar
from weakref import WeakValueDictionary

from dgd.rows.tile import Tile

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
