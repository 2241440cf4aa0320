"""What a solver returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.rows.tile import Floats
from dgd.stats.moments import Scatter


@dataclass
class Solution:
    solver: str
    theta: Floats
    n_rows: int
    converged: bool = True
    # The rest is known only to a direct solve.
    weight: float = 0.0
    gradient_norm: float = 0.0
    moments: Scatter | None = None
    aliased: NDArray[np.bool_] | None = None  # columns that take part in a linear dependence
    residual_squares: Floats | None = None  # with twice the penalty, if there is one
    chosen: dict[str, Any] = field(default_factory=dict)  # attributes from cross-validation

    @property
    def loss(self) -> float:
        assert self.residual_squares is not None
        return float(self.residual_squares.sum() / (2 * self.weight))
