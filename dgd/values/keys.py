"""64-bit keys that stand for values, in clusters and splits."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dgd.jit import inlined_kernel, kernel
from dgd.values.column import Column

Keys = NDArray[np.uint64]
Bytes = NDArray[np.uint8]

_MINUS, _ZERO = b"-0"
_LARGEST = 2**64 - 1


def keys_of(labels: pa.Array, seed: int = 0) -> Keys:
    """Hash text. Among a million labels, a clash has odds under 1e-7. Null counts as empty.

    Splits depend on this hash, so it never changes.
    """
    return _hashes(*_runs(labels), seed)


def value_keys(column: Column, by_value: bool = False) -> tuple[Keys, int | None]:
    """Return keys that are equal where labels are, and the first row without a value, if any.

    An integer is its own key, however it is stored, so ids need not be spelt out to be hashed.
    `by_value` is as in `Column.labels`.
    """
    values = column.values
    if pa.types.is_dictionary(values.type) and len(values.dictionary) < len(values):
        dictionary, indices = column.distinct()
        keys, gap = value_keys(dictionary, by_value)
        if gap is None and indices.min() >= 0:
            return keys[indices], None
    if pa.types.is_integer(values.type):
        keys = (values.fill_null(0) if values.null_count else values).to_numpy().astype(np.uint64)
    else:
        keys = _integers_or_hashes(*_runs(values := column.labels(by_value)))
    return keys, int(np.argmax(values.is_null())) if values.null_count else None


def _runs(labels: pa.Array) -> tuple[Bytes, NDArray[np.int64]]:
    """Return the bytes of all labels, and where each starts and ends."""
    labels = labels.cast(pa.large_string()).fill_null("")
    _, ends, text = labels.buffers()
    ends = np.frombuffer(ends, np.int64, len(labels) + 1, 8 * labels.offset)
    return np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]].copy(), ends - ends[0]


@inlined_kernel
def _fnv(text: Bytes, start: int, stop: int, seed: int) -> Any:
    """Return the FNV-1a hash of a run of bytes."""
    key = np.uint64(0xCBF29CE484222325) ^ np.uint64(seed)
    for at in range(np.uint64(start), np.uint64(stop)):
        key = (key ^ np.uint64(text[at])) * np.uint64(0x100000001B3)
    return key


@inlined_kernel
def _integer(text: Bytes, start: int, stop: int) -> tuple[bool, Any]:
    """Tell whether a run of bytes is the label of a 64-bit integer, and return its bits."""
    negative, value, ten = start < stop and text[start] == _MINUS, np.uint64(0), np.uint64(10)
    first, largest = start + negative, np.uint64(2**63) if negative else np.uint64(_LARGEST)
    valid = first < stop and (text[first] != _ZERO or stop - start == 1)
    for at in range(first, stop):
        digit = np.uint64(text[at]) - np.uint64(_ZERO)
        if digit >= ten or value > (largest - digit) // ten:
            valid = False
            break
        value = ten * value + digit
    return valid, np.uint64(0) - value if negative else value


@kernel
def _hashes(text: Bytes, ends: NDArray[np.int64], seed: int) -> Keys:
    keys = np.empty(len(ends) - 1, np.uint64)
    for i in range(len(keys)):
        keys[i] = _fnv(text, ends[i], ends[i + 1], seed)
    return keys


@kernel
def _integers_or_hashes(text: Bytes, ends: NDArray[np.int64]) -> Keys:
    keys = np.empty(len(ends) - 1, np.uint64)
    for i in range(len(keys)):
        is_integer, value = _integer(text, ends[i], ends[i + 1])
        keys[i] = value if is_integer else _fnv(text, ends[i], ends[i + 1], 0)
    return keys
