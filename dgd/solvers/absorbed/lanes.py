"""Arrays whose rows are `LANES` doubles, or a multiple, which one instruction adds.

Kernels take the arrays out of a `Part` first. Within a loop that would count references.
"""

import numpy as np

from dgd.jit import kernel
from dgd.rows import Floats

LANES = 4


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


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
