"""A loss over some rows: everything that a solver may ask of the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dgd.core.chains import Chains
from dgd.core.errors import DataError
from dgd.core.gradient import Gradient
from dgd.core.losses.base import Loss
from dgd.core.moments import Moments, Triangle
from dgd.core.passes import Collected, Passes, Reduction
from dgd.core.residuals import PreciseGradient
from dgd.core.textbook import LongestRow, Rule, Schedule, Walk
from dgd.core.tile import Floats, Tile, concatenate
from dgd.core.whitening import Survey, Whitening

_MOST_SAMPLED_FEATURES = 4096


def require_rows(count: int) -> None:
    if not count:
        raise DataError(
            "There are no rows to use: the data is empty, a filter or split left none, "
            "or every sample_weight is zero."
        )


@dataclass(frozen=True)
class Objective:
    """The weighted mean of `loss` over `data`. Each method is one pass."""

    data: Passes
    loss: Loss
    fit_intercept: bool

    @property
    def n_features(self) -> int:
        return self.data.schema.n_features

    @property
    def n_targets(self) -> int:
        return self.data.schema.n_targets

    @property
    def n_columns(self) -> int:
        return self.n_features + self.n_targets

    @property
    def scatter_bytes(self) -> int:
        return 8 * self.n_columns**2

    def gradient(
        self, theta: Floats, rows: range | None = None, with_loss_at_zero: bool = False
    ) -> Gradient:
        """Σ w·loss and its gradient, over all rows or one batch."""
        origin = np.zeros(self.n_features)
        total = self._gradient(theta, rows, centre=origin, with_loss_at_zero=with_loss_at_zero)
        if rows is None:
            require_rows(total.count)
        return total

    def curvature(self, direction: Floats, centre: Floats, rows: range | None = None) -> Gradient:
        """XᵀX·direction, for X centred on `centre`."""
        return self._gradient(direction, rows, centre=centre, fit_y=False)

    def precise_gradient(self, theta: Floats) -> PreciseGradient:
        start = partial(PreciseGradient.zero, theta.shape)
        add = partial(PreciseGradient.add, theta=theta)
        return self.data.reduce(Reduction("refinement", start, add, 2 * theta.nbytes))

    def moments(self) -> Moments:
        start = partial(Moments.zero, self.n_columns)
        total = self.data.reduce(Reduction("moments", start, Moments.add, self.scatter_bytes))
        require_rows(total.means.count)
        return total

    def triangle(self) -> Triangle:
        start = partial(Triangle.zero, self.n_columns)
        return self.data.reduce(Reduction("qr", start, Triangle.add, self.scatter_bytes))

    def survey(self) -> Survey:
        """Means, variances and Xᵀy, with the correlations of a sample where they fit."""
        n, p = self.data.layout.n_rows, self.n_features
        # A sample of this size costs a fraction of a pass, and its rows save iterations.
        size = min(max(2000, 40 * p, 8 * n // max(p, 100)), n // 4)
        fits = p <= _MOST_SAMPLED_FEATURES and 4 * self.scatter_bytes <= self.data.memory
        sampled = fits and size >= 2 * p
        start = partial(Survey.zero, p, self.n_targets, sampled)
        add = partial(Survey.add, fraction=size / max(n, 1))
        nbytes = 8 * self.n_columns * (3 + self.n_targets) + sampled * self.scatter_bytes
        total = self.data.reduce(Reduction("survey", start, add, nbytes))
        require_rows(total.outline.means.count)
        return total

    def all_rows(self) -> Tile:
        """The rows themselves, for data that is wide and short."""
        add = partial(Collected.add, function=Tile.compact)
        tiles = self.data.reduce(Reduction("rows", Collected, add)).items
        require_rows(len(tiles))
        return concatenate(tiles)

    def chains(
        self, whitening: Whitening, gradient: Floats, rate: float, batch_size: int, seed: int
    ) -> Floats:
        """The step, in whitened coordinates, that an epoch of stochastic updates takes."""
        add = partial(
            Chains.add,
            whitening=whitening,
            gradient=gradient,
            rate=rate,
            batch_size=batch_size,
            seed=seed,
        )
        start = partial(Chains.zero, gradient.shape)
        return self.data.reduce(Reduction("epoch", start, add, gradient.nbytes)).delta

    def epoch(self, walk: Walk, rule: Rule, rate: float | Schedule, order: Sequence[int]) -> Walk:
        """Textbook updates, one after another, through the blocks in `order`."""
        step = partial(Walk.step, loss=self.loss, rule=rule, rate=rate)
        return self.data.walk("epoch", step, walk, order).closed(rule, rate)

    def longest_row(self, by_row: bool) -> float:
        add = partial(LongestRow.add, by_row=by_row)
        return self.data.reduce(Reduction("longest-row", LongestRow, add)).square

    def _gradient(self, theta: Floats, rows: range | None, **options: Any) -> Gradient:
        start = partial(Gradient.zero, theta.shape)
        add = partial(Gradient.add, loss=self.loss, theta=theta, **options)
        return self.data.reduce(Reduction("gradient", start, add, theta.nbytes), rows)
