"""Random choices that depend on a seed and a row's number alone, never on who reads the row."""

import secrets
from dataclasses import replace
from numbers import Integral

import numpy as np

from dgd.jit import kernel
from dgd.rows.arrays import Array, Positions
from dgd.rows.tile import Tile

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


def drawn(tile: Tile, seed: int, low: float, high: float) -> Tile:
    """Keep the rows for which the uniform number of their row number is in [low, high)."""
    if isinstance(tile.numbers, range):
        return replace(tile, rows=draw(tile.rows, tile.rows, tile.numbers.start, seed, low, high))
    return replace(tile, rows=draw(tile.rows, tile.row_numbers(), 0, seed, low, high))


@kernel
def draw(rows: Positions, keys: Array, first: int, seed: int, low: float, high: float) -> Positions:
    """Return the rows for which the uniform number of `first` + their key lies in [low, high)."""
    stream, kept, count = scramble(seed, 0), np.empty(len(rows), np.uint32), np.uint64(0)
    lowest, highest = int(low * 2.0**62), int(high * 2.0**62)
    for i in range(len(rows)):
        kept[count], value = rows[i], scramble(stream, first + keys[i])
        count += np.uint64((lowest <= value) & (value < highest))
    return kept[:count]


@kernel
def shuffled(rows: Positions, seed: int) -> Positions:
    """Return `rows` in random order, by Fisher and Yates's shuffle."""
    order = rows.copy()
    for i in range(len(order) - 1, 0, -1):
        j = ((scramble(seed, i) >> 31) * (i + 1)) >> 31
        order[i], order[j] = order[j], order[i]
    return order
