"""What a loss provides, and how kernels call it."""

from functools import partial
from typing import Any, Protocol

from numba.extending import overload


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


def value_and_slope(self: Loss, margin: Any, y: Any) -> tuple[float, float]:
    return self.value_and_slope(margin, y)


def curvature(self: Loss, margin: Any, y: Any) -> float:
    return self.curvature(margin, y)


def escape(self: Loss, y: Any) -> float:
    return self.escape(y)


# Inside a kernel, each function above is the method of that name.
_method = partial(overload, strict=False, jit_options={"forceinline": True, "error_model": "numpy"})
_method(value_and_slope)(lambda self, margin, y: self.instance_class.value_and_slope)
_method(curvature)(lambda self, margin, y: self.instance_class.curvature)
_method(escape)(lambda self, y: self.instance_class.escape)
