"""A two-dimensional histogram whose range need not be known before the pass."""

import copy
import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.rows import Floats

CELLS = 256


@dataclass(frozen=True)
class Axis:
    """Cells that are a power of two wide and start at its multiples, so that two axes nest."""

    exponent: int
    first: int
    last: int

    @classmethod
    def covering(cls, low: float, high: float, finest: int = -1000) -> Self:
        span = max(high - low, 1e-12 * max(abs(low), abs(high)), 1e-100)
        exponent = max(math.ceil(math.log2(span / (CELLS - 2))), finest)
        return cls(exponent, *(math.floor(math.ldexp(end, -exponent)) for end in (low, high)))

    def joined(self, other: Self) -> Self:
        ends = [
            math.ldexp(end, axis.exponent)
            for axis in (self, other)
            for end in (axis.first, axis.last)
        ]
        return self.covering(min(ends), max(ends), max(self.exponent, other.exponent))

    @property
    def width(self) -> float:
        return math.ldexp(1.0, self.exponent)

    @property
    def middles(self) -> Floats:
        return (self.first + 0.5 + np.arange(self.last - self.first + 1)) * self.width

    def cells(self, values: Floats) -> NDArray[np.intp]:
        return (np.floor(values / self.width) - self.first).astype(np.intp)


@dataclass
class Histogram:
    """The weight of the rows in each cell. Its axes widen as rows come."""

    axes: list[Axis] = field(default_factory=list)
    weights: Floats = field(default_factory=lambda: np.zeros((CELLS, CELLS)))
    y_sums: Floats = field(default_factory=lambda: np.zeros(CELLS))  # for each cell across

    def add(self, x: Floats, y: Floats, w: Floats) -> None:
        self._widen([Axis.covering(float(v.min()), float(v.max())) for v in (x, y)])
        across, up = self.axes[0].cells(x), self.axes[1].cells(y)
        np.add.at(self.weights.reshape(-1), across * CELLS + up, w)
        self.y_sums += np.bincount(across, w * y, CELLS)

    def merge(self, other: Self) -> None:
        if other.axes:
            self._widen(other.axes)
            other = copy.copy(other)
            other.move_to(self.axes)
            self.weights += other.weights
            self.y_sums += other.y_sums

    def _widen(self, axes: list[Axis]) -> None:
        self.axes = self.axes or axes
        self.move_to(list(map(Axis.joined, self.axes, axes)))

    def move_to(self, axes: list[Axis]) -> None:
        if axes != self.axes:
            across, up = (new.cells(old.middles) for old, new in zip(self.axes, axes, strict=True))
            weights = np.zeros((CELLS, CELLS))
            np.add.at(weights, np.ix_(across, up), self.weights[: len(across), : len(up)])
            y_sums = np.zeros(CELLS)
            np.add.at(y_sums, across, self.y_sums[: len(across)])
            self.axes, self.weights, self.y_sums = axes, weights, y_sums
