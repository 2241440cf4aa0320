"""Steps that give each row the key of its cluster, as the extra "group"."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.data.census import in_sequence
from dgd.data.dataset import Dataset
from dgd.errors import DataError
from dgd.formats.dask_frames import in_memory
from dgd.formats.frames import codes_of
from dgd.rows import Step, Tile


@dataclass(frozen=True)
class KeyFromKept(Step):
    """Hashes the kept column to 64 bits. Among a million clusters, a clash has odds under 1e-7."""

    costly = False

    def __call__(self, tile: Tile) -> Tile:
        assert tile.kept is not None
        column = tile.kept.to_series()
        if column.null_count() and (gaps := tile.active(column.is_null().to_numpy())).any():
            raise DataError(
                f"The groups column {column.name!r} is empty at "
                f"{tile.schema.place(tile.row_numbers()[gaps.argmax()])}. Every row needs a group."
            )
        # As text, because files may differ in the type of a column.
        keys = column.cast(str).str.strip_chars().hash().to_numpy()
        return replace(tile, kept=None).with_extra("group", keys)


@dataclass(frozen=True)
class KeyByNumber(Step):
    """Looks up each row's key by its number."""

    keys: NDArray[np.uint32]
    costly = False

    @classmethod
    def of(cls, data: Dataset, groups: Any) -> Self:
        groups = in_memory(groups)
        values = groups if hasattr(groups, "iloc") else np.asarray(groups)
        if values.ndim != 1:
            raise DataError("groups must be a column's name, or have one entry for each row.")
        if hasattr(values, "iloc") or values.dtype.kind == "O":
            values = codes_of(values)[0]
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise DataError(
                f"groups is empty at row {np.isnan(values).argmax()}. Every row needs a group."
            )
        keys = np.unique(values, return_inverse=True)[1].astype(np.uint32)
        layout = data.source.layout()
        if len(keys) == layout.n_rows:
            return cls(keys)
        if len(keys) != data.n_samples:
            raise DataError(
                f"groups has {len(keys):,} entries, but the data has {data.n_samples:,} rows."
            )
        spread = np.zeros(layout.n_rows, np.uint32)
        spread[np.concatenate(list(in_sequence(data.source, Tile.row_numbers)))] = keys
        return cls(spread)

    def __call__(self, tile: Tile) -> Tile:
        numbers = tile.numbers
        rows = slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        return tile.with_extra("group", self.keys[rows].astype(np.uint64))
