"""What a loss provides, and how kernels call it."""

from typing import Any, Protocol

from numba.extending import overload


class Loss(Protocol):
    """A loss on one row, as a function of its margin x·θ.

    Write it as a `NamedTuple` in the subset of Python that numba compiles. Kernels are then
    specialised by its type, which inlines it and keeps them in numba's disk cache.
    """

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]: ...


def value_and_slope(self: Loss, margin: Any, y: Any) -> tuple[float, float]:
    """`Loss.value_and_slope`, for use inside kernels."""
    return self.value_and_slope(margin, y)


@overload(value_and_slope, strict=False)
def _compile_value_and_slope(self: Any, margin: Any, y: Any) -> Any:
    return self.instance_class.value_and_slope
