"""The moments of two sets of rows as those of all, whatever terms each was fitted with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import coo_array

from dgd.design.terms import Terms
from dgd.stats.gram import add_to_triangle
from dgd.stats.means import Means
from dgd.stats.moments import Moments, Scatter, Triangle


def restated(
    moments: Scatter, old: Terms, new: Terms, columns: Sequence[int]
) -> Moments | Triangle:
    """A copy, for the terms `new`. `columns` says which of the old features each new one is.

    A level that the old rows lack is zero in them, and their reference is 1 − their other levels.
    """
    index = {key: at for at, key in enumerate(old.keys())}
    references = {(c.position, c.levels[0]): c.terms for c in old.categories if c.has_reference}
    n_targets = len(moments.means.shift) - old.count
    entries = [(old.count + k, new.count + k, 1) for k in range(n_targets)]
    constant = np.zeros(new.count + n_targets)
    for at, (position, level) in enumerate(new.keys()):
        j = columns[position]
        if (j, level) in index:
            entries.append((index[j, level], at, 1))
        elif (j, level) in references:
            entries += [(index[j, other], at, -1) for other in references[j, level]]  # type: ignore[index]
            constant[at] = 1.0
    sources, places, signs = np.transpose(entries)
    T = coo_array((signs * 1.0, (sources, places)), (old.count + n_targets, len(constant))).tocsr()
    means = moments.means
    means = replace(means, shift=means.shift @ T + constant, remainder=means.remainder @ T)
    if isinstance(moments, Triangle):
        return _triangle(means, moments.factor @ T, moments.log_weight)
    scatter = T.T @ (moments.whole().symmetric() @ T)
    return Moments(means, np.asfortranarray(np.triu(scatter)), moments.log_weight)


def merged(first: Moments | Triangle, second: Moments | Triangle) -> Moments | Triangle:
    """Uses up both. If one needed the digits of a triangle, so may the whole."""
    if isinstance(first, Moments) and isinstance(second, Moments):
        first.merge(second)
        return first
    total = as_triangle(first)
    total.merge(as_triangle(second))
    return total


def as_triangle(moments: Moments | Triangle) -> Triangle:
    if isinstance(moments, Triangle):
        return moments
    size = np.sqrt(np.maximum(moments.squares, 0))
    unit = np.divide(1.0, size, out=np.zeros(len(size)), where=size > 0)
    R, pivots, rank, _ = lapack.dpstrf(moments.scatter * unit * unit[:, None])
    rows = np.zeros((max(rank, 1), len(size)))
    rows[:rank, pivots - 1] = np.triu(R)[:rank]
    return _triangle(moments.means, rows * size, moments.log_weight)


def _triangle(means: Means, rows: np.ndarray, log_weight: float) -> Triangle:
    factor = np.zeros((rows.shape[1],) * 2, order="F")
    add_to_triangle(factor, rows)
    return Triangle(means, factor, log_weight)
