"""Dask arrays with one row for each row of a source."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import DTypeLike, NDArray

from dgd.engine.assignment import Assignment
from dgd.errors import DataError
from dgd.rows import Array, Read, Source, Tile
from dgd.rows.views import parts_of

PerTile = Callable[[Tile], Array]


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
    graph, common = dict(source.graph()), f"{name}-common"
    # Files and levels go to each worker once. Other sources differ from block to block.
    whole = bool(parts_of(source)[0].files) and not source.layout().in_process
    graph[common] = DataNode(common, _Common(function, source if whole else None))
    for index, (block, n) in enumerate(blocks):
        key = (name, index, *[0] * len(row_shape))
        stack = partial(_stack_sparse if sparse else _stack, block, (n, *row_shape), dtype)
        part = None if whole else source.part([block])
        inputs = map(TaskRef, [common, *(part.input_keys() if part else ())])
        graph[key] = Task(key, partial(_run, stack, block, part), *inputs)
    chunks = (tuple(n for _, n in blocks), *((size,) for size in row_shape))
    if sparse:
        from scipy.sparse import csr_array

        return dask.array.Array(graph, name, chunks, meta=csr_array((0, 0), dtype=dtype))
    return dask.array.Array(graph, name, chunks, dtype)


@dataclass(frozen=True, eq=False)
class _Common:
    function: PerTile
    source: Source | None


def _run(stack: Any, block: range, part: Source | None, common: _Common, *inputs: Any) -> Any:
    return Assignment(partial(stack, common.function), part or common.source, [block]).run(*inputs)


def _stack(
    block: range, shape: tuple[int, ...], dtype: DTypeLike, function: PerTile, read: Read
) -> Array:
    result = np.empty(shape, dtype)
    filled = 0
    for tile in read(block):
        first, filled = filled, filled + len(tile)
        if filled <= len(result):
            result[first:filled] = function(tile).reshape(-1, *shape[1:])
    require_same_count(filled, len(result))
    return result


def _stack_sparse(
    block: range, shape: tuple[int, ...], dtype: DTypeLike, function: PerTile, read: Read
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
