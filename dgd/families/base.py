"""What a family states about itself, and how kernels call its loss."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from dgd.jit import method
from dgd.rows import Floats


class Loss(Protocol):
    """A loss on one row, as a function of its margin x·θ. Its lowest value is 0.

    Write it as a `NamedTuple` in the subset of Python that numba compiles. Kernels are then
    specialised by its type, which inlines it and keeps them in numba's disk cache.
    """

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]: ...

    def curvature(self, margin: float, y: float) -> float:
        """Return the second derivative, or its mean over y."""


@dataclass(frozen=True)
class Family(ABC):
    """A distribution of y with its link. Other code asks for these properties, never for a type."""

    constant_hessian = False  # the loss is quadratic, so moments determine the fit
    identity_link = False  # margins are in the units of y
    residual_loss = False  # it depends on y − margin alone, so an offset can be taken from y
    estimates_dispersion = False  # else it is 1
    cheap_loss = False  # it takes no exp or log
    has_classes = False  # y holds labels, which the loss gets as 0, 1 and so on
    n_margins = 1  # linear predictors for each target
    is_distribution = True  # else it is only a loss, whose errors need a sandwich
    piecewise_linear = False  # the fit is a linear program
    fits_scale = False  # the loss has a scale, which is fitted beside θ
    is_convex = True
    curves_as_expected = True  # else `observed_curvature` depends on y
    lowest_y = -math.inf
    range_rule = ""  # why y cannot be lower
    separation_message = ""  # with {terms}; empty if there is always an optimum
    sql_mean = "a"  # `mean` as a template of `Query.apply`

    @property
    @abstractmethod
    def loss(self) -> Loss: ...

    @abstractmethod
    def link(self, mean: Any) -> Any:
        """Return the margin that gives each mean. It is infinite at the ends of y's range."""

    @abstractmethod
    def mean(self, margins: Floats) -> Floats:
        """Return the expected y: the inverse of the link."""

    @abstractmethod
    def expected_curvature(self, margin: float) -> float:
        """Return the mean of the loss's curvature over y: the Fisher information of one row."""

    def observed_curvature(self, slope: Floats, expected: Floats) -> Floats:
        """Return each row's curvature for Newton's step, from its slope and the expected one."""
        return expected

    @abstractmethod
    def largest_curvature(self, largest_y: float) -> float:
        """Return the curvature that a fixed learning rate has to allow for."""

    def separation_signs(self, y: Floats) -> Floats:
        """Return the direction in which each row's margin lowers its loss for ever, or 0."""
        return np.zeros(len(y))

    def measures(self, slope: Floats, y: Floats) -> list[Floats]:
        """Return what `scores` and `log_likelihood` need of each row, besides its loss."""
        return []

    def scores(self, loss: float, measures: list[float]) -> dict[str, float]:
        """Return the metrics, from the means of the loss and the measures. The first is `score`."""
        return {"deviance": 2 * loss}

    @abstractmethod
    def log_likelihood(
        self, loss: float, measures: list[float], n_rows: int, log_weight: float
    ) -> float:
        """Return the log-likelihood, from the sums of the loss, the measures and log w."""


def explained(loss: float, null_loss: float) -> float:
    """Return D², the share of the deviance that the features explain."""
    return 1 - loss / null_loss if null_loss > 1e-14 else float(loss <= 1e-14)


@method
def value_and_slope(self: Loss, margin: float, y: float) -> tuple[float, float]:
    return self.value_and_slope(margin, y)


@method
def curvature(self: Loss, margin: float, y: float) -> float:
    return self.curvature(margin, y)


class WithOffset(NamedTuple):
    """A loss whose y brings the row's offset along as its imaginary part.

    So every kernel takes offsets, and compiles to the same code as before for rows without.
    """

    inner: Any

    def value_and_slope(self, margin: float, y: complex) -> tuple[float, float]:
        return value_and_slope(self.inner, margin + y.imag, y.real)

    def curvature(self, margin: float, y: complex) -> float:
        return curvature(self.inner, margin + y.imag, y.real)
