"""The columns of pandas and polars data frames, and of arrays of objects, as numbers or codes."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.formats.columns import plain_array
from dgd.rows.schema import Levels, label_of


def is_a(value: Any, module: str, *kinds: str) -> bool:
    """Test `isinstance` for a library's classes, without importing the library."""
    return module in sys.modules and any(
        isinstance(value, getattr(sys.modules[module], kind)) for kind in kinds
    )


def is_category(column: Any) -> bool:
    if isinstance(column.dtype, np.dtype):
        return False
    return str(column.dtype).lower().startswith(("categor", "enum"))


def holds_text(column: Any) -> bool:
    """Whether a series or a 1-D array has labels that are not numbers."""
    if is_category(column) and hasattr(column, "iloc"):
        return holds_text(column.cat.categories)
    if getattr(column.dtype, "kind", "O") in "biufcmM":
        return False
    return any(isinstance(value, str | bytes) for value in np.asarray(column[:100], object).flat)


def numbers_of(label: str, column: Any) -> NDArray[Any]:
    if hasattr(column, "iloc") and not (
        isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"
    ):
        numeric = column.dtype.kind in "biuf"  # with gaps
        column = column.to_numpy(np.float64 if numeric else object, na_value=np.nan)
    values = plain_array(column)
    if values.dtype.kind != "O":
        return values
    try:
        return values.astype(np.float64)
    except ValueError as error:
        raise DataError(
            f"{label} must hold numbers: {error}. Name a column of text in categorical, or leave "
            "it out."
        ) from None


def codes_of(column: Any) -> tuple[NDArray[np.float32], Levels]:
    """Each row's index among the levels that occur, or NaN where it has none."""
    if hasattr(column, "iloc"):
        indices, distinct = column.factorize()
        distinct = distinct.tolist()
    else:
        seen: dict[Any, int] = {}
        cells = np.asarray(column, object).ravel().tolist()
        found = (-1 if c is None or c != c else seen.setdefault(c, len(seen)) for c in cells)
        indices, distinct = np.fromiter(found, np.intp, len(cells)), list(seen)
    code_of: dict[str, int] = {}
    table = [code_of.setdefault(label_of(value), len(code_of)) for value in distinct]
    return np.array([*table, np.nan], np.float32)[indices], tuple(code_of)
