"""A hash table that numbers 64-bit keys in the order in which they first come."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.jit import inlined_kernel, kernel, prefetch
from dgd.values.keys import Keys

Numbers = NDArray[np.uint32]

ABSENT = 2**32 - 1

_SLOT = np.dtype([("key", np.uint64), ("place", np.uint32)])  # the number plus one, or 0 if free
_SLOT_BYTES, _CACHED = _SLOT.itemsize, 2**12
_AHEAD = 24  # keys, which is about as many loads as a processor keeps in flight


class KeyTable:
    """Distinct keys, each with its number. It takes 16 to 32 bytes for a key."""

    _size: int
    _slots: NDArray[Any]

    def __init__(self, keys: Keys | None = None) -> None:
        """Start with `keys`, which must be distinct."""
        self._fill(np.empty(0, np.uint64) if keys is None else keys)

    def __len__(self) -> int:
        return self._size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.keys,)

    @property
    def keys(self) -> Keys:
        """The keys by their numbers. They are gathered at each call."""
        return _keys(self._slots, self._size)

    def numbers(self, keys: Keys) -> Numbers:
        """Return each key's number. A new key gets the next."""
        numbers, done = np.empty(len(keys), np.uint32), 0
        while True:
            count, self._size = _number(self._slots, self._size, keys[done:], numbers[done:])
            if (done := done + count) == len(keys):
                return numbers
            self._fill(self.keys)

    def find(self, keys: Keys) -> Numbers:
        """Return each key's number, or `ABSENT`. Several threads may do so at once."""
        _number(self._slots, -1, keys, numbers := np.empty(len(keys), np.uint32))
        return numbers

    def _fill(self, keys: Keys) -> None:
        self._size, n_slots = len(keys), 1 << max((len(keys) * 4 // 3 + 1).bit_length(), 5)
        self._slots = np.zeros(n_slots, _SLOT)
        _number(self._slots, 0, keys, np.empty(len(keys), np.uint32))


@kernel
def first_rows(numbers: Numbers, known: int) -> NDArray[np.uint32]:
    """Return where each of the numbers from `known` on first stands, as a table gave them."""
    rows, count = np.empty(len(numbers) + 1, np.uint32), 0
    for i in range(len(numbers)):
        rows[np.uint64(count)] = i
        count += numbers[i] == known + count
    return rows[:count]


@inlined_kernel
def _slot(key: Any, shift: Any) -> Any:
    """Fibonacci's hash, under which consecutive integers hardly ever clash."""
    return (key ^ key >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15) >> shift


@kernel
def _keys(slots: NDArray[Any], size: int) -> Keys:
    keys = np.empty(size + 1, np.uint64)  # free slots go to the first
    for at in range(len(slots)):
        keys[slots[at]["place"]] = slots[at]["key"]
    return keys[1:]


@kernel
def _number(slots: NDArray[Any], size: int, keys: Keys, numbers: Numbers) -> tuple[int, int]:
    """Number keys until 3/4 of the slots are full. Return how many are done, and how many known.

    With a negative `size`, no key is added.
    """
    mask, address, last = np.uint64(len(slots) - 1), np.int64(slots.ctypes.data), len(keys) - 1
    shift = np.uint64(64 - round(np.log2(len(slots))))
    for i in range(len(keys)):
        if len(slots) > _CACHED:
            coming = keys[np.uint64(min(i + _AHEAD, last))]
            prefetch(address + _SLOT_BYTES * np.int64(_slot(coming, shift)))
        key = keys[i]
        at = _slot(key, shift)
        while slots[at]["key"] != key and slots[at]["place"]:
            at = (at + np.uint64(1)) & mask
        if not slots[at]["place"] and size >= 0:
            if size == len(slots) * 3 // 4:
                return i, size
            size += 1
            slots[at]["key"], slots[at]["place"] = key, size
        numbers[i] = slots[at]["place"] - 1
    return len(keys), size
