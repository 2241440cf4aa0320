"""Regression data that is generated where it is used."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgd.jit import strict_kernel
from dgd.rows import Floats, Grid, Layout, Read, Reading, Schema, Source, Tile
from dgd.rows.products import dot_rows
from dgd.rows.source import digest_of_array
from dgd.rows.tile import every_row

FEATURE_KINDS = "uniform", "normal", "correlated"
_NEIGHBOUR_CORRELATION = 0.9
_STRIPE_VALUES, _MOST_STRIPE_ROWS = 2**18, 2**16  # these fix what a seed generates
_STRIPES_PER_BLOCK = 4


@dataclass(frozen=True)
class Synthetic(Source):
    """Generates y = X·coef + intercept + noise. Each stripe of rows has its own random streams."""

    schema: Schema
    n_rows: int
    features: str
    theta: Floats  # (1, features + 1)
    noise: float
    seed: int

    def layout(self) -> Layout:
        blocks = self._stripes.every(_STRIPES_PER_BLOCK)
        return Layout(blocks, blocks, worth_caching=True)

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def identity(self) -> Any:
        return [self.features, digest_of_array(self.theta), self.noise, self.seed]

    @property
    def _stripes(self) -> Grid:
        size = min(_STRIPE_VALUES // self.schema.n_features, _MOST_STRIPE_ROWS)
        return Grid.even(self.n_rows, size)

    def _read(self, span: range) -> Iterator[Tile]:
        stripes = self._stripes
        for index in stripes.overlapping(span):
            yield self._generate(index, stripes[index]).within(span)

    def _generate(self, index: int, rows: range) -> Tile:
        for_x, for_noise = (
            np.random.Generator(np.random.SFC64([self.seed, index, stream])) for stream in (1, 2)
        )
        shape = len(rows), self.schema.n_features
        X = for_x.random(shape) if self.features == "uniform" else for_x.standard_normal(shape)
        if self.features == "correlated":
            _correlate(X, _NEIGHBOUR_CORRELATION)
        y = dot_rows(X, None, every_row(len(X)), self.theta)
        if self.noise:
            y += self.noise * for_noise.standard_normal(y.shape)
        return Tile.whole(self.schema, X, y, None, rows.start)


@strict_kernel
def _correlate(X: Floats, rho: float) -> None:
    """Apply an autoregression across the columns, so that those k apart have correlation ρᵏ."""
    fresh = np.sqrt(1 - rho * rho)
    for i in range(X.shape[0]):
        for j in range(1, X.shape[1]):
            X[i, j] = rho * X[i, j - 1] + fresh * X[i, j]
