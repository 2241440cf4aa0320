"""Gram matrices and QR updates: a kernel for narrow tiles, BLAS and LAPACK for the rest.

On narrow tiles BLAS spends most of its time packing. The library calls release the GIL.
A result may have more columns than rows. The columns from its last row on then get no products
with each other, and each keeps its own square, or its own length, in that row.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features
from numba.extending import get_cython_function_address

from dgd.jit import LANES, kernel, lanes_at, prefetch, put_lanes, strict_kernel, transposed
from dgd.rows import Array, Floats, Positions

_FEATURES = get_host_cpu_features()
# Beyond so many columns BLAS is faster than the kernel.
MOST_COLUMNS = 400 if _FEATURES.get("avx512f") else 128 if _FEATURES.get("avx2") else 48
_SLAB = 511  # rows whose columns stay in the second-level cache. With one more, they fill vectors
_AHEAD = 2048  # bytes
_LINE = 8  # values in a cache line


@strict_kernel
def add_scatter(
    X: Array, y: Floats, w: Floats, rows: Positions, shift: Floats, scatter: Floats
) -> tuple[Floats, float]:
    """Add the scatter matrix of [X, y] to the upper triangle of `scatter`.

    Return the means less `shift`, and Σ w, which lines up with `rows`. Each slab is centred on its
    own means while it is in the cache, and one more row makes up for that, as in `Means.absorb`.
    """
    q, padded = len(shift), (len(shift) + 3) // 4 * 4
    # Columns start on cache lines, and not a power of two apart, which would crowd the cache.
    length = (min(len(rows), _SLAB) + 2 * _LINE) // _LINE * _LINE
    space = np.zeros(padded * length + _LINE)
    first = -np.int64(space.ctypes.data) // 8 % _LINE
    columns = space[first : first + padded * length].reshape((padded, length))
    products, roots = np.zeros((padded, padded)), np.empty(length)
    means, weight = np.zeros(q), 0.0
    for start in range(0, len(rows), _SLAB):
        slab, weights = rows[start : start + _SLAB], w[start : start + _SLAB]
        _transpose(X, y, slab, shift, columns)
        n, own = len(slab), _total(weights)
        for i in range(n):
            roots[i] = np.sqrt(weights[i])
        share = own / (weight + own) if own else 0.0
        for j in range(q):
            column = columns[j]
            mean = _dot(weights, column) / own if own else 0.0
            for i in range(n):
                column[i] = roots[i] * (column[i] - mean)
            column[n] = np.sqrt(weight * share) * (mean - means[j])
            means[j] += share * (mean - means[j])
        weight += own
        _add_products(columns, n + 1, products)
    for j in range(q):
        last = min(j, len(scatter) - 1)
        for i in range(last):
            scatter[i, j] += products[i, j]
        scatter[last, j] += products[j, j]
    return means, weight


@strict_kernel
def _transpose(X: Array, y: Floats, rows: Positions, shift: Floats, columns: Floats) -> None:
    """Set `columns` to [X, y] − shift. Up to three places after the last row are written too."""
    p, last, length = X.shape[1], len(rows) - 1, columns.shape[1]
    address, stride = np.int64(X.ctypes.data), X.strides[0]
    for i in range(0, len(rows) if p >= LANES else 0, LANES):
        a, b = rows[np.uint64(i)], rows[np.uint64(min(i + 1, last))]
        c, d = rows[np.uint64(min(i + 2, last))], rows[np.uint64(min(i + 3, last))]
        ahead = address + stride * a + _AHEAD
        for j in range(0, p, LANES):
            prefetch(ahead + 4 * X.itemsize * j)
            prefetch(ahead + 4 * X.itemsize * j + 64)
            first = min(j, p - LANES)
            less = -1.0 * lanes_at(shift, first)
            four = transposed(
                lanes_at(X, a * p + first) + less,
                lanes_at(X, b * p + first) + less,
                lanes_at(X, c * p + first) + less,
                lanes_at(X, d * p + first) + less,
            )
            for k in range(LANES):
                put_lanes(columns, (first + k) * length + i, four[k])
    for j in range(p if p < LANES else 0):
        for i in range(len(rows)):
            columns[j, i] = X[rows[i], j] - shift[j]
    for j in range(y.shape[1]):
        for i in range(len(rows)):
            columns[np.uint64(p + j), i] = y[rows[i], j] - shift[np.uint64(p + j)]


@kernel
def _total(values: Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@kernel
def _dot(weights: Floats, values: Floats) -> float:
    total = 0.0
    for i in range(len(weights)):
        total += weights[i] * values[i]
    return total


@kernel
def _add_products(columns: Floats, n: int, products: Floats) -> None:
    """Add the dot products of four columns with two others at a time, over `n` rows.

    Sixteen registers hold their eight sums and six values.
    """
    for j in range(0, len(columns), 4):
        e, f, g, h = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
        for i in range(0, j + 4, 2):
            a, b = columns[i], columns[i + 1]
            ae = af = ag = ah = be = bf = bg = bh = 0.0
            for k in range(n):
                ae, af, ag, ah = _add_four(ae, af, ag, ah, a[k], e[k], f[k], g[k], h[k])
                be, bf, bg, bh = _add_four(be, bf, bg, bh, b[k], e[k], f[k], g[k], h[k])
            sums = (ae, af, ag, ah), (be, bf, bg, bh)
            for down in range(2):
                for across in range(4):
                    products[i + down, j + across] += sums[down][across]


@kernel
def _add_four(*values: Any) -> tuple[float, float, float, float]:
    s0, s1, s2, s3, x, v0, v1, v2, v3 = values
    return s0 + x * v0, s1 + x * v1, s2 + x * v2, s3 + x * v3


_FEW_COLUMNS = 200


def add_gram(gram: Floats, rows: Floats) -> None:
    """Add rowsᵀ·rows to the upper triangle of a column-major `gram`."""
    (n, q), p = rows.shape, len(gram)
    if n == 1 and p <= _FEW_COLUMNS:  # the call would cost more than the sums
        _add_square(gram.T, rows[0])
        return
    rows = np.ascontiguousarray(rows)
    _call("blas", "dsyrk", b"U", b"N", p, n, 1.0, rows, q, 1.0, gram, p)
    if q > p:
        others = rows[:, p:]
        gram[:-1, p:] += (others.T @ rows[:, : p - 1]).T
        gram[-1, p:] += np.einsum("ij,ij->j", others, others)


def add_to_triangle(triangle: Floats, rows: Floats) -> None:
    """Replace the column-major `triangle` by the R of QR([triangle; rows]). Destroys `rows`."""
    (n, q), height = rows.shape, len(triangle)
    p, below = height - 1, np.asfortranarray(rows)
    others, panel = below[:, p:], min(p, 16)
    if p:
        reflectors, work = np.empty(panel * p), np.empty(panel * q)
        Q = below, n, reflectors, panel
        _call("lapack", "dtpqrt", n, p, 0, panel, triangle, height, *Q, work, 0)
        operands = triangle[:, p:], height, others, n
        _call("lapack", "dtpmqrt", b"L", b"T", n, q - p, p, 0, panel, *Q, *operands, work, 0)
    triangle[p, p:] = np.hypot(triangle[p, p:], np.linalg.norm(others, axis=0))


@kernel
def _add_square(lower: Floats, row: Floats) -> None:
    for i in range(len(row)):
        last = min(i, lower.shape[1] - 1)
        for j in range(last):
            lower[i, j] += row[i] * row[j]
        lower[i, last] += row[i] * row[i]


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
