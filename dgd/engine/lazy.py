"""Dask arrays with one row for each row of a source."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dgd.engine.assignment import Assignment
from dgd.errors import DataError
from dgd.rows.source import Read, Source
from dgd.rows.tile import Tile

PerTile = Callable[[Tile], NDArray[Any]]


def lazy_array(
    name: str,
    source: Source,
    counts: NDArray[np.int64],
    function: PerTile,
    row_shape: tuple[int, ...],
    dtype: DTypeLike,
    sparse: bool = False,
) -> Any:
    """Return a dask array of `function` of each tile. `counts` has each block's number of rows."""
    import dask.array

    name = f"dgd-{name}-{secrets.token_hex(16)}"
    blocks = [(block, int(n)) for block, n in zip(source.layout().blocks, counts, strict=True) if n]
    if not blocks:
        return dask.array.empty((0, *row_shape), dtype=dtype)
    graph = dict(source.graph())
    for index, (block, n) in enumerate(blocks):
        key = (name, index, *[0] * len(row_shape))
        work = partial(_stack_sparse if sparse else _stack, function, block, (n, *row_shape), dtype)
        graph[key] = Assignment(work, source.part([block]), [block]).task(key)
    chunks = (tuple(n for _, n in blocks), *((size,) for size in row_shape))
    if sparse:
        from scipy.sparse import csr_array

        return dask.array.Array(graph, name, chunks, meta=csr_array((0, 0), dtype=dtype))
    return dask.array.Array(graph, name, chunks, dtype)


def _stack(
    function: PerTile, block: range, shape: tuple[int, ...], dtype: DTypeLike, read: Read
) -> NDArray[Any]:
    result = np.empty(shape, dtype)
    filled = 0
    for tile in read(block):
        first, filled = filled, filled + len(tile)
        if filled <= len(result):
            result[first:filled] = function(tile).reshape(-1, *shape[1:])
    require_same_count(filled, len(result))
    return result


def _stack_sparse(
    function: PerTile, block: range, shape: tuple[int, ...], dtype: DTypeLike, read: Read
) -> Any:
    from scipy.sparse import vstack

    parts = list(map(function, read(block)))
    require_same_count(sum(part.shape[0] for part in parts), shape[0])
    return vstack(parts, format="csr", dtype=dtype)


def require_same_count(found: int, expected: int) -> None:
    """Raise if a second read found another number of rows than the first."""
    if found != expected:
        raise DataError(
            "The number of rows changed between two reads. The data was modified, or a filter "
            "is random: make it depend on the rows alone, or use split()."
        )
