"""Arrays whose rows are `LANES` doubles, or a multiple, which one instruction adds.

Kernels take the arrays out of a `Part` first. Within a loop that would count references.
"""

import math

import numpy as np

from dgd.jit import LANES, kernel
from dgd.rows import Floats

_LINE = 8  # doubles


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


def aligned_zeros(shape: tuple[int, ...]) -> Floats:
    """Return zeros that begin on a cache line. Half of numpy's rows would lie across two."""
    space = np.zeros((size := math.prod(shape)) + _LINE)
    return space[-space.ctypes.data // 8 % _LINE :][:size].reshape(shape)


@kernel
def dots(first: Floats, second: Floats) -> Floats:
    a = b = c = d = 0.0
    for i in range(len(first)):
        a, b = a + first[i, 0] * second[i, 0], b + first[i, 1] * second[i, 1]
        c, d = c + first[i, 2] * second[i, 2], d + first[i, 3] * second[i, 3]
    return np.array([a, b, c, d])


@kernel
def add_scaled(total: Floats, factors: Floats, values: Floats) -> None:
    for i in range(len(total)):
        for lane in range(LANES):
            total[i, lane] += factors[lane] * values[i, lane]
