"""Tell the objects of other libraries apart, without importing those."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_a(value: Any, module: str, *kinds: str) -> bool:
    """Test `isinstance` for a library's classes."""
    if type(value) is np.ndarray or module not in sys.modules:
        return False
    return any(isinstance(value, getattr(sys.modules[module], kind)) for kind in kinds)


def is_dask_frame(value: Any) -> bool:
    return is_a(value, "dask.dataframe", "DataFrame", "Series")


def is_frame(value: Any) -> bool:
    """Whether `value` is a pandas, polars or dask data frame, or an Arrow table."""
    frames = (is_a(value, name, "DataFrame") for name in ("pandas", "polars", "dask.dataframe"))
    return any(frames) or is_a(value, "pyarrow", "Table")


def is_query(value: Any) -> bool:
    """Whether `value` is a lazy polars frame, an Arrow dataset, or a stream of Arrow batches."""
    if is_a(value, "polars", "LazyFrame") or is_a(value, "pyarrow.dataset", "Dataset"):
        return True
    arrays = ("pandas", "Series"), ("polars", "Series"), ("pyarrow", "ChunkedArray")
    return hasattr(type(value), "__arrow_c_stream__") and not (
        is_frame(value)
        or is_a(value, "xarray", "DataArray", "Dataset")
        or any(is_a(value, *kind) for kind in arrays)
    )


def is_lazy(value: Any) -> bool:
    """Whether `value` is an array or a frame whose rows are not in memory."""
    if is_a(value, "xarray", "DataArray", "Dataset"):
        return bool(value.chunks)
    return is_a(value, "zarr", "Array") or hasattr(value, "__dask_graph__")


def column_names(value: Any) -> tuple[str, ...] | None:
    """Return the names of a frame's columns or of an xarray's variables, if all are text."""
    if is_a(value, "pyarrow", "Table"):
        return tuple(value.column_names)
    variables = value.data_vars if is_a(value, "xarray", "Dataset") else ()
    return text_names(list(value.columns if is_frame(value) else variables))


def text_names(labels: Sequence[Any]) -> tuple[str, ...] | None:
    named = len(labels) and all(isinstance(label, str) for label in labels)
    return tuple(map(str, labels)) if named else None
