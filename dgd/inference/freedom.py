"""The counts of rows, parameters and clusters, and the degrees of freedom that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Freedom:
    """Every degree of freedom and small-sample correction of a summary comes from here."""

    n: Any  # rows, or the sum of frequency weights
    n_parameters: int  # K
    groups: Mapping[str, int]  # the clusters of each way, by its name
    n_nested: int = 0  # of the parameters, those of effects that are nested in a cluster

    @property
    def n_groups(self) -> int | None:
        """G: the clusters of the way that has the fewest."""
        return min(self.groups.values(), default=None)

    @property
    def residual(self) -> float:
        return self.n - self.n_parameters

    @property
    def test(self) -> float:
        """Those of t, and of the denominator of F."""
        return self.residual if self.n_groups is None else self.n_groups - 1

    @property
    def absorbed_correction(self) -> float:
        """fixest's factor on the inverse Hessian of a family other than least squares."""
        return (self.n - 1) / self.residual if self.residual > 0 else math.nan

    def correction(self, cov_type: str) -> float:
        """Return the factor by which a sandwich allows for the size of the sample."""
        if (G := self.n_groups) is not None:
            return G / (G - 1) * (self.n - 1) / (self.residual + self.n_nested)
        return self.n / self.residual if cov_type == "HC1" else 1.0
