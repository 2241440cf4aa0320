"""A 64-bit hash of each value's label, for clusters and splits. It never changes."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dgd.jit import kernel


def keys_of(labels: pa.Array, seed: int = 0) -> NDArray[np.uint64]:
    """Hash text. Among a million labels, a clash has odds under 1e-7. Null counts as empty."""
    labels = labels.cast(pa.large_string()).fill_null("")
    _, ends, text = labels.buffers()
    ends = np.frombuffer(ends, np.int64, len(labels) + 1, 8 * labels.offset).copy()
    text = np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]].copy()
    return _fnv(text, ends - ends[0], seed)


@kernel
def _fnv(text: NDArray[np.uint8], ends: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """Return the FNV-1a hash of each run of bytes."""
    keys = np.empty(len(ends) - 1, np.uint64)
    for i in range(len(keys)):
        key = np.uint64(0xCBF29CE484222325) ^ np.uint64(seed)
        for at in range(ends[i], ends[i + 1]):
            key = (key ^ np.uint64(text[at])) * np.uint64(0x100000001B3)
        keys[i] = key
    return keys
