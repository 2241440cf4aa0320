"""The problem that a solver is given, and the solution that it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.families.base import Family
from dgd.families.gaussian import Gaussian
from dgd.rows import Floats, Passes, Reduction, Schema, Tile, Total
from dgd.rows.reduction import Result
from dgd.solvers.penalty import Penalty
from dgd.solvers.plan import Shape
from dgd.solvers.settings import Solver
from dgd.stats.columns import ColumnStatistics
from dgd.stats.gradient import Gradient, weighted_by_curvature
from dgd.stats.moments import Moments, Scatter, Triangle
from dgd.stats.precise import PreciseGradient
from dgd.stats.sparse_moments import moments_reduction

Transform = Callable[[Tile], Tile]


@dataclass(frozen=True)
class Objective:
    """The weighted mean of a family's loss over `data`, with `penalty`.

    Each method that returns numbers makes one pass, and leaves the penalty out.
    """

    data: Passes
    family: Family
    fit_intercept: bool
    penalty: Penalty = field(default_factory=Penalty)
    rows: range | None = None  # the numbers of the rows to use, if not all
    transforms: tuple[Transform, ...] = ()  # what is done to each tile first
    precise: bool = False  # gradients are summed in twice the precision, at several times the cost

    @property
    def schema(self) -> Schema:
        return self.data.schema

    @property
    def shape(self) -> Shape:
        shape, n_margins = replace(Shape.of(self.data), schema=self.schema), self.family.n_margins
        if n_margins > 1:  # each costs what a target does
            return replace(shape, schema=shape.schema.changed(n_targets=n_margins))
        return shape

    @property
    def n_features(self) -> int:
        return self.schema.n_features

    def through(self, transform: Transform) -> Self:
        return replace(self, transforms=(*self.transforms, transform))

    def near(self, theta: Floats, least: float = 0.0, observed: bool = False) -> Self:
        """Return a least-squares problem with the Hessian that this one has at θ.

        That is its mean over y, unless it is `observed`. No row has less curvature than `least`.
        """
        if self.family.constant_hessian:
            return self
        weigh = partial(
            weighted_by_curvature, family=self.family, theta=theta, least=least, observed=observed
        )
        return replace(self.through(weigh), family=Gaussian())

    def reduce(self, reduction: Reduction[Total, Result], rows: range | None = None) -> Result:
        """Run a reduction over the objective's rows, or over those with numbers in `rows`."""
        if self.transforms:
            add = partial(_add_transformed, self.transforms, reduction.add)
            bulky = reduction.is_bulky or any(
                getattr(t, "is_bulky", False) for t in self.transforms
            )
            reduction = replace(reduction, add=add, is_bulky=bulky)
        return self.data.reduce(reduction, self.rows if rows is None else rows)

    def gradient(
        self, theta: Floats, rows: range | None = None, centre: Floats | None = None, **options: Any
    ) -> Gradient:
        """Return Σ w·loss and its gradient, with the dense columns centred on `centre`."""
        dense = np.zeros(self.schema.n_dense) if centre is None else centre
        scaling = None if self.precise or self.transforms else self.data.scaling
        if plain := scaling and scaling.undone(dense):
            theta, dense = plain.theta(theta), plain.centre
        kind = PreciseGradient if self.precise else Gradient
        start = partial(kind.zero, theta.shape)
        add = partial(kind.add, family=self.family, theta=theta, centre=dense, **options)
        # Starting and merging a total costs as much as going through a few times its size in rows.
        reduction = Reduction("gradient", start, add, 4 * theta.nbytes, unscaled=bool(plain))
        total: Any = self.reduce(reduction, rows)
        if plain:
            return replace(total, slope=plain.slope(total.slope))
        return total.rounded() if self.precise else total

    def gram_product(
        self, direction: Floats, centre: Floats, rows: range | None = None, offset: Any = 0.0
    ) -> Gradient:
        """Return XᵀX·direction as a slope, for X centred on `centre` and margins plus `offset`."""
        d, p = self.schema.n_dense, self.n_features
        # Centring would fill sparse columns, so the intercept does it.
        theta = np.column_stack([direction, offset - direction[:, d:] @ centre[d:]])
        total = self.gradient(theta, rows, centre[:d], fit_y=False)
        np.copyto(theta, total.slope)
        theta[:, d:p] -= theta[:, p:] * centre[d:]
        return replace(total, slope=theta)

    def moments(self) -> Moments:
        return self.reduce(moments_reduction(self.schema))

    def statistics(self, sample_size: int = 0, dense_only: bool = False) -> ColumnStatistics:
        """Return means, variances and Xᵀy, with the correlations of a sample of that size."""
        n_rows = self.data.n_rows if self.rows is None else len(self.rows)
        fraction = min(1.0, sample_size / max(n_rows, 1))
        return self.reduce(ColumnStatistics.reduction(self.schema, fraction, dense_only))


def _add_transformed(
    transforms: Sequence[Transform], add: Callable[[Total, Tile], None], total: Total, tile: Tile
) -> None:
    for transform in transforms:
        if not len(tile := transform(tile)):
            return
    add(total, tile)


@dataclass(frozen=True)
class Solution:
    """The θ that a solver found, and what it learned on the way."""

    solver: Solver
    theta: Floats
    n_rows: int
    converged: bool = True
    chosen: Mapping[str, Any] = field(default_factory=dict)  # attributes from cross-validation
    # The rest is known only to a direct solve.
    moments: Scatter | None = None
    aliased: NDArray[np.bool_] | None = None  # columns that take part in a linear dependence
    residual_squares: Floats | None = None  # with twice the penalty, if there is one
    weight: float = 0.0
    gradient_norm: float = 0.0
    unstaged: Triangle | None = None  # with instruments: of the columns, which both stages map
