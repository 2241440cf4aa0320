"""Random choices that depend on a seed and a row's number alone, never on who reads the row."""

import secrets
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows.positions import Positions

RandomState = int | np.random.RandomState | np.random.Generator | None


def as_seed(random_state: RandomState) -> int:
    """Return `random_state` as an integer of up to 62 bits; a random one for None."""
    if random_state is None:
        return secrets.randbits(62)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(7))
    if isinstance(random_state, Integral) and random_state >= 0:
        return int(random_state) % 2**62
    raise ValueError(f"random_state must be None or an integer from 0, not {random_state!r}.")


@kernel
def scramble(seed: int, index: int) -> int:
    """Return 62 well-mixed bits: SplitMix64's output function on a counter."""
    z = np.uint64(seed) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]


@kernel
def draw(
    rows: Positions, numbers: NDArray[np.int64], seed: int, low: float, high: float
) -> Positions:
    """Return the rows whose own uniform number lies in [low, high)."""
    stream = scramble(seed, 0)
    lowest, highest = int(low * 2.0**62), int(high * 2.0**62)
    chosen = np.empty(len(rows), np.bool_)
    for i in range(len(rows)):
        value = scramble(stream, numbers[i])
        chosen[i] = (lowest <= value) & (value < highest)
    kept = np.empty(len(rows), np.uint32)
    count = np.uint64(0)
    for i in range(len(rows)):
        kept[count] = rows[i]
        count += np.uint64(chosen[i])
    return kept[:count]


@kernel
def shuffled(rows: Positions, seed: int) -> Positions:
    """Return `rows` in random order, by Fisher and Yates's shuffle."""
    order = rows.copy()
    for i in range(len(order) - 1, 0, -1):
        j = ((scramble(seed, i) >> 31) * (i + 1)) >> 31
        order[i], order[j] = order[j], order[i]
    return order
