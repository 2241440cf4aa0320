"""What the columns of a dataset are."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dgd.core.errors import DataError, listing, unknown_name

MAX_COLUMNS = 50_000_000
DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class Schema:
    """The columns of X and y. `names` is None where the user gave none."""

    n_features: int
    names: tuple[str, ...] | None = None
    dtype: np.dtype[Any] = DOUBLE
    n_targets: int = 0
    target_names: tuple[str, ...] | None = None
    flat_target: bool = True  # y is (n,), not (n, 1)
    weighted: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.n_features <= MAX_COLUMNS:
            raise DataError(
                f"X has {self.n_features:,} feature(s); dgd takes 1 to {MAX_COLUMNS:,} columns."
            )
        if self.names is None:
            return
        if len(self.names) != self.n_features:
            raise DataError(
                f"There are {len(self.names)} feature names for {self.n_features} columns. "
                "Give one name per column."
            )
        if len(set(self.names)) < len(self.names):
            repeated = [name for name, count in Counter(self.names).items() if count > 1]
            raise DataError(f"More than one column is named {listing(repeated)}. Rename them.")

    @property
    def feature_names(self) -> list[str]:
        return list(self.names or (f"x{j}" for j in range(self.n_features)))

    @property
    def row_bytes(self) -> int:
        return self.n_features * self.dtype.itemsize + 8 * (self.n_targets + self.weighted)

    def changed(self, **fields: Any) -> Self:
        """Like `dataclasses.replace`, without checking the names again for every tile."""
        result = copy.copy(self)
        vars(result).update(fields)
        return result

    def positions(self, names: Sequence[str]) -> list[int]:
        """Where the named features are."""
        position = {name: j for j, name in enumerate(self.feature_names)}
        for name in names:
            if name not in position:
                raise unknown_name(name, position, "the data's features")
        return [position[name] for name in names]


def tile_dtype(*stored: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest type that kernels take and that holds these types' values."""
    narrow = all(np.can_cast(dtype, np.float32) for dtype in stored)
    return np.dtype(np.float32 if narrow else np.float64)
