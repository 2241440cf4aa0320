"""What a loss provides, and how kernels call it."""

from typing import Any, Protocol

from dgd.jit import method


class Loss(Protocol):
    """A convex loss on one row, as a function of its margin x·θ. Its lowest value is 0.

    Write it as a `NamedTuple`, with the first three methods in the subset of Python that numba
    compiles. Kernels are then specialised by its type, which inlines it and keeps them in numba's
    disk cache.
    """

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]: ...

    def curvature(self, margin: float, y: float) -> float: ...

    def escape(self, y: float) -> float:
        """The sign of a margin that lowers the loss for ever as it grows, or 0."""

    def best_margin(self, mean: float) -> float:
        """The margin of a model without features, given the mean of y. It may be infinite."""

    def steepest(self, largest_y: float) -> float:
        """The curvature that a fixed learning rate has to allow for."""


@method
def value_and_slope(self: Loss, margin: Any, y: Any) -> tuple[float, float]:
    return self.value_and_slope(margin, y)


@method
def curvature(self: Loss, margin: Any, y: Any) -> float:
    return self.curvature(margin, y)


@method
def escape(self: Loss, y: Any) -> float:
    return self.escape(y)
