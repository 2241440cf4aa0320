"""A loss and a penalty over some rows: everything that a solver may ask of the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd import thresholds
from dgd.families.base import Loss
from dgd.families.gaussian import Squared
from dgd.rows.reduction import Collected, Passes, Reduction, Total, require_rows
from dgd.rows.schema import Schema
from dgd.rows.tile import Floats, Tile, concatenate
from dgd.solvers.descent.svrg import Chains, Epoch
from dgd.solvers.descent.textbook_kernels import LongestRow, Rule, Schedule, Walk
from dgd.solvers.direct.refinement import PreciseGradient
from dgd.solvers.penalty import Penalty
from dgd.stats import curvature as local
from dgd.stats.columns import ColumnStatistics
from dgd.stats.gradient import Gradient
from dgd.stats.moments import Arrowhead, Moments, Triangle
from dgd.stats.sparse_moments import SparseMoments, centred

_MOST_SAMPLED_FEATURES, _MOST_SAMPLED_SPARSE = 4096, 1024
_NEGLIGIBLE = 2e7  # operations, which take as long as starting a few passes
_OPERATIONS_PER_READ = 36  # by BLAS, in the time that a pass takes for one value

Lens = Callable[[Tile], Tile]


@dataclass(frozen=True)
class Objective:
    """The weighted mean of `loss` over `data`, with `penalty`.

    Each method that returns numbers is one pass. Passes are of the loss alone.
    """

    data: Passes
    loss: Loss
    fit_intercept: bool
    penalty: Penalty = field(default_factory=Penalty)
    rows: range | None = None  # the numbers of the rows to use, if not all
    lenses: tuple[Lens, ...] = ()  # what is done to each tile first

    @property
    def schema(self) -> Schema:
        return self.data.schema

    @property
    def n_features(self) -> int:
        return self.schema.n_features

    @property
    def n_targets(self) -> int:
        return self.schema.n_targets

    @property
    def n_columns(self) -> int:
        return self.n_features + self.n_targets

    @property
    def scatter_bytes(self) -> int:
        return 8 * self.n_columns**2

    @property
    def n_levels(self) -> int:
        """How many columns `arrow` leaves out of its head."""
        largest = max(self.schema.category_sizes, default=0)
        return largest if largest >= thresholds.MANY_LEVELS else 0

    @property
    def arrow_bytes(self) -> int:
        return 8 * self.n_columns * (self.n_columns - self.n_levels)

    @property
    def correlations_are_dear(self) -> bool:
        """Whether finding and factoring them takes longer than ten gradient passes."""
        p, n, size = self.n_features, self.data.layout.n_rows, self._sample_size
        operations = min(size, n) * p**2 + 3 * p**3
        dense = size > 0 and not self.schema.n_sparse
        return dense and operations > max(10 * _OPERATIONS_PER_READ * n * p, 10 * _NEGLIGIBLE)

    @property
    def _sample_size(self) -> int:
        """Rows that mostly cost a fraction of a pass, and save iterations. 0 if none will do."""
        schema, p, n = self.schema, self.n_features, self.data.layout.n_rows
        if schema.n_sparse:
            size, most = max(2000, 40 * p, 10 * n // schema.row_entries), _MOST_SAMPLED_SPARSE
        else:
            size = min(max(2000, 40 * p, 8 * n // max(p, 100)), n // 4)
            most = _MOST_SAMPLED_FEATURES
        size = n if n * p * p <= _NEGLIGIBLE else size
        fits = p <= most and 4 * self.scatter_bytes <= self.data.memory
        return size if fits and min(size, n) >= 2 * p else 0

    def through(self, lens: Lens) -> Self:
        return replace(self, lenses=(*self.lenses, lens))

    def near(self, theta: Floats) -> Self:
        """A least-squares problem with the Hessian that this one has at θ."""
        if isinstance(self.loss, Squared):
            return self
        lens = partial(local.curved, loss=self.loss, theta=theta)
        return replace(self.through(lens), loss=Squared())

    def gradient(
        self,
        theta: Floats,
        rows: range | None = None,
        centre: Floats | None = None,
        **options: Any,
    ) -> Gradient:
        """Σ w·loss and its gradient, over all rows or one batch, with X centred on `centre`."""
        d = self.schema.n_dense
        offset = None if centre is None or not self.schema.n_sparse else centre[d:]
        if offset is not None:  # centring would fill sparse columns, so the intercept does it
            theta = np.column_stack([theta[:, :-1], theta[:, -1] - theta[:, d:-1] @ offset])
        start = partial(Gradient.zero, theta.shape)
        dense_centre = np.zeros(d) if centre is None else centre[:d]
        add = partial(Gradient.add, loss=self.loss, theta=theta, centre=dense_centre, **options)
        # Starting and merging a total costs as much as going through a few times its size in rows.
        total = self.reduce(Reduction("gradient", start, add, 4 * theta.nbytes), rows)
        if offset is not None:
            total = replace(total, slope=total.slope.copy())  # a checkpoint may hold the original
            with np.errstate(over="ignore", invalid="ignore"):
                total.slope[:, d:-1] -= total.slope[:, -1:] * offset
        return total

    def curvature(self, direction: Floats, centre: Floats, rows: range | None = None) -> Gradient:
        """XᵀX·direction, for X centred on `centre`."""
        return self.gradient(direction, rows, centre, fit_y=False)

    def precise_gradient(self, theta: Floats) -> PreciseGradient:
        start = partial(PreciseGradient.zero, theta.shape)
        add = partial(PreciseGradient.add, theta=theta)
        return self.reduce(Reduction("refinement", start, add, 2 * theta.nbytes))

    def moments(self) -> Moments:
        return self._moments(0, self.scatter_bytes)

    def arrow(self) -> Moments | Arrowhead:
        """The moments, without the block of a large category."""
        return self._moments(self.n_levels, self.arrow_bytes)

    def triangle(self) -> Triangle:
        start = partial(Triangle.zero, self.n_columns)
        return self.reduce(Reduction("qr", start, Triangle.add, self.scatter_bytes))

    def survey(self, correlations: bool = True) -> ColumnStatistics:
        """Means, variances and Xᵀy, with the correlations of a sample where they fit."""
        schema, n = self.schema, self.data.layout.n_rows
        size = self._sample_size if correlations else 0
        sampled = size > 0
        fraction = min(1.0, size / max(n if self.rows is None else len(self.rows), 1))
        start = partial(ColumnStatistics.zero, _sizes(schema), sampled)
        add = partial(ColumnStatistics.add, fraction=fraction)
        nbytes = 16 * self.n_columns * (3 + self.n_targets) + sampled * self.scatter_bytes
        return self.reduce(Reduction("survey", start, add, nbytes)).centred(schema)

    def all_rows(self) -> Tile:
        """The rows themselves, dense, for data that is wide and short."""
        add = partial(Collected.add, function=Tile.compact)
        tiles = self.reduce(Reduction("rows", Collected, add)).items
        require_rows(len(tiles))
        return concatenate([piece for tile in tiles for piece in tile.dense_pieces()])

    def chains(self, epoch: Epoch) -> Floats:
        """The step, in whitened coordinates, that an epoch of stochastic updates takes."""
        gradient, whitening = epoch.gradient, epoch.whitening
        offset = whitening.centre * whitening.scale
        offset[: self.schema.n_dense] = 0.0
        add = partial(Chains.add, epoch=epoch)
        if self.schema.n_sparse:
            products = np.append(gradient @ offset, offset @ offset)
            add = partial(Chains.add_sparse, epoch=epoch, offset=offset, products=products)
        start = partial(Chains.zero, gradient.shape)
        total = self.reduce(Reduction("epoch", start, add, 4 * gradient.nbytes))
        return total.delta + total.owed[:, :1] * gradient + total.owed[:, 1:2] * offset

    def epoch(self, walk: Walk, rule: Rule, rate: float | Schedule, order: Sequence[int]) -> Walk:
        """Textbook updates, one after another, through the blocks in `order`."""
        step = partial(Walk.step, loss=self.loss, rule=rule, rate=rate)
        return self.data.walk("epoch", step, walk, order).closed(self.schema.n_dense, rule, rate)

    def longest_row(self, by_row: bool) -> LongestRow:
        add = partial(LongestRow.add, by_row=by_row)
        return self.reduce(Reduction("longest-row", LongestRow, add))

    def recession(self, directions: Floats) -> local.Recession:
        start = partial(local.Recession.zero, len(directions))
        add = partial(local.Recession.add, loss=self.loss, directions=directions)
        return self.reduce(Reduction("separation", start, add))

    def reduce(self, reduction: Reduction[Total], rows: range | None = None) -> Total:
        if self.lenses:
            reduction = replace(reduction, add=partial(_add_through, self.lenses, reduction.add))
        return self.data.reduce(reduction, self.rows if rows is None else rows)

    def empty_moments(self, n_levels: int = 0) -> Callable[[], Any]:
        """What makes a total for moments. It has to be `centred` in the end."""
        if self.schema.n_sparse:
            return partial(SparseMoments.for_moments, _sizes(self.schema), n_levels)
        return partial(Moments.zero, self.n_columns)

    def _moments(self, n_levels: int, nbytes: int) -> Any:
        reduction = Reduction("moments", self.empty_moments(n_levels), _add, nbytes)
        return centred(self.reduce(reduction), self.schema)


def _add(total: Any, tile: Tile) -> None:
    total.add(tile)


def _add_through(
    lenses: Sequence[Lens], add: Callable[[Total, Tile], None], total: Total, tile: Tile
) -> None:
    for lens in lenses:
        if not len(tile := lens(tile)):
            return
    add(total, tile)


def _sizes(schema: Schema) -> Schema:
    """Without the names, which need not travel with every task."""
    return Schema(schema.n_features, n_targets=schema.n_targets, n_sparse=schema.n_sparse)
