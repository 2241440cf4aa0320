"""Two in-place LAPACK updates that release the GIL, which scipy's Python wrappers do not."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from numba.extending import get_cython_function_address

from dgd.core.jit import kernel
from dgd.core.tile import Floats

_FEW_COLUMNS = 200


def add_gram(gram: Floats, rows: Floats) -> None:
    """gram += rowsᵀ·rows, in the upper triangle of a column-major `gram`."""
    n, p = rows.shape
    if n == 1 and p <= _FEW_COLUMNS:  # the call would cost more than the sums
        _add_square(gram.T, rows[0])
        return
    _call("blas", "dsyrk", b"U", b"N", p, n, 1.0, np.ascontiguousarray(rows), p, 1.0, gram, p)


def add_to_triangle(triangle: Floats, rows: Floats) -> None:
    """Replace the column-major `triangle` by the R of QR([triangle; rows]). Destroys `rows`."""
    n, p = rows.shape
    panel = min(p, 16)
    reflectors, work = np.empty((2, panel * p))
    below = np.asfortranarray(rows)
    _call("lapack", "dtpqrt", n, p, 0, panel, triangle, p, below, n, reflectors, panel, work, 0)


@kernel
def _add_square(lower: Floats, row: Floats) -> None:
    for i in range(len(row)):
        for j in range(i + 1):
            lower[i, j] += row[i] * row[j]


def _call(library: str, name: str, *arguments: bytes | int | float | Floats) -> None:
    _routine(library, name, len(arguments))(*map(_by_reference, arguments))


@cache
def _routine(library: str, name: str, n_arguments: int) -> Callable[..., None]:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)


def _by_reference(value: bytes | int | float | Floats) -> object:
    if isinstance(value, np.ndarray):
        return value.ctypes
    if isinstance(value, bytes):
        return value
    return ctypes.byref(ctypes.c_int(value) if isinstance(value, int) else ctypes.c_double(value))
