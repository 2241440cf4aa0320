"""Zarr arrays of labels, as codes: arrays of text, and anndata's categorical groups."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.formats.columns import Columns, Converted
from dgd.formats.zarr.array import require_no_pickle
from dgd.rows.grid import cut
from dgd.rows.schema import Levels, label_of
from dgd.rows.source import Reading

_CODE = np.dtype(np.float32)


def is_text(array: Any) -> bool:
    return array.dtype.kind in "UTOS"


def labels_in(array: Any) -> Levels:
    """All of a short array. anndata wraps one that may have gaps in a group."""
    array = array if hasattr(array, "dtype") else array["values"]
    require_no_pickle(array)
    return tuple(map(label_of, array[:].tolist()))


def coded_text(text: Columns) -> tuple[Columns, Levels]:
    """Finding the levels takes a read of the array. The empty text is missing."""
    found: set[str] = set()
    with text.reader(Reading()) as read:
        for rows in cut(range(text.shape[0]), 2**16):
            found.update(map(label_of, set(read(rows).ravel().tolist())))
    levels = tuple(sorted(found - {""}))
    convert = partial(_look_up, {label: code for code, label in enumerate(levels)})
    return Converted.of(text, convert, 1, _CODE), levels


def coded_numbers(codes: Columns) -> Columns:
    """A negative code is missing."""
    return Converted.of(codes, _with_gaps, 1, _CODE)


def decoded(codes: Columns, levels: Levels) -> Columns:
    text = np.array([*levels, ""], object)
    return Converted.of(codes, text.__getitem__, 1, text.dtype)


def _look_up(code_of: dict[str, int], cells: NDArray[Any]) -> NDArray[np.float32]:
    codes = (code_of.get(label_of(cell), np.nan) for cell in cells.ravel().tolist())
    return np.fromiter(codes, _CODE, len(cells))[:, None]


def _with_gaps(codes: NDArray[Any]) -> NDArray[np.float32]:
    return np.where(codes < 0, np.nan, codes).astype(_CODE)
