"""Columns that hold a vector in each row: lists of one length, and Spark ML's structs."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd.values.fields import BadCell

_SPARK_FIELDS = ["type", "size", "indices", "values"]
_SPARK_SPARSE = 0  # its `type`


def is_vector(type: pa.DataType) -> bool:
    if pa.types.is_struct(type):
        return [field.name for field in type] == _SPARK_FIELDS
    is_list = pa.types.is_list(type) or pa.types.is_large_list(type)
    if not (is_list or pa.types.is_fixed_size_list(type)):
        return False
    return pa.types.is_floating(type.value_type) or pa.types.is_integer(type.value_type)


def vector_shape(vectors: pa.Array) -> tuple[int, bool] | None:
    """Return the length of these vectors, and whether any is sparse. None if lengths differ."""
    sizes = pc.unique(_sizes(vectors).drop_null())
    if len(sizes) != 1 or not sizes[0].as_py():
        return None
    return sizes[0].as_py(), bool(pc.any(_is_sparse(vectors)).as_py())


def missing_vectors(vectors: pa.Array) -> NDArray[np.bool_]:
    """Return which vectors are null, or hold a null or NaN."""
    lists, gaps = _lists(vectors), np.array(vectors.is_null())
    holes = pc.list_flatten(lists).is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    gaps[np.repeat(np.arange(len(lists)), _lengths(lists))[holes]] = True
    return gaps


def matrix(vectors: pa.Array, width: int, sparse: bool) -> Any:
    """Return the vectors as the rows of a numpy or a scipy array, with NaN for a missing one.

    Raises:
        BadCell: If a vector has another length than `width`.
    """
    sizes, lists, n = _sizes(vectors), _lists(vectors), len(vectors)
    if (row := pc.index(pc.not_equal(sizes, width), True).as_py()) >= 0:
        fault = f"has {sizes[row]} values where the others have {width}"
        raise BadCell(row, vectors[row].as_py(), fault, "Correct it, or leave the column out")
    values = pc.list_flatten(lists).to_numpy(zero_copy_only=False)
    listed = _is_sparse(vectors).to_numpy(zero_copy_only=False)
    if not (sparse or listed.any() or vectors.null_count):
        return values.reshape(n, width)

    from scipy.sparse import coo_array

    lengths = _lengths(lists)
    rows = np.repeat(np.arange(n), lengths)
    columns = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
    if listed.any():
        indices = pc.struct_field(vectors, "indices")
        found = pc.list_flatten(indices.filter(listed)).to_numpy(zero_copy_only=False)
        wrong = listed & (_lengths(indices) != lengths)
        if not wrong.any():
            wrong[rows[listed[rows]][~((found >= 0) & (found < width))]] = True
        if wrong.any():
            fault, row = "has indices that do not fit its size or its values", int(wrong.argmax())
            raise BadCell(row, vectors[row].as_py(), fault, "Write the file again")
        columns[listed[rows]] = found
    gaps = np.flatnonzero(np.array(vectors.is_null()))
    places = np.append(rows, gaps), np.append(columns, np.zeros_like(gaps))
    result = coo_array((np.append(values, np.full(len(gaps), np.nan)), places), (n, width))
    if sparse:
        return result.tocsr()
    dense = result.toarray()
    dense[gaps] = np.nan
    return dense


def _lists(vectors: pa.Array) -> pa.Array:
    return pc.struct_field(vectors, "values") if pa.types.is_struct(vectors.type) else vectors


def _lengths(lists: pa.Array) -> NDArray[Any]:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _is_sparse(vectors: pa.Array) -> pa.Array:
    if not pa.types.is_struct(vectors.type):
        return pa.repeat(False, len(vectors))
    return pc.equal(pc.struct_field(vectors, "type"), _SPARK_SPARSE).fill_null(False)


def _sizes(vectors: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(_lists(vectors))
    if not pa.types.is_struct(vectors.type):
        return lengths
    return pc.if_else(_is_sparse(vectors), pc.struct_field(vectors, "size"), lengths)
