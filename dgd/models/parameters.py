"""Checks of the parameters that make up a penalty."""

import math
from numbers import Real
from typing import Any

from dgd.core.penalty import Penalty
from dgd.solvers.settings import require


def elastic(model: Any, alpha: Any, l1_ratio: Any, on_mean: bool) -> Penalty:
    """alpha·(l1_ratio·‖c‖₁ + ½·(1 − l1_ratio)·‖c‖²)."""
    require(
        isinstance(alpha, Real) and 0 <= float(alpha) < math.inf,
        "alpha",
        "one finite number from 0",
        alpha,
    )
    require(
        isinstance(l1_ratio, Real) and 0 <= float(l1_ratio) <= 1,
        "l1_ratio",
        "from 0 to 1",
        l1_ratio,
    )
    switches = {name: getattr(model, name, False) for name in ("standardize", "positive")}
    for name, value in switches.items():
        require(value in (True, False), name, "True or False", value)
    l1, l2 = float(alpha * l1_ratio), float(alpha * (1 - l1_ratio))
    return Penalty(l1, l2, on_mean, **{name: bool(value) for name, value in switches.items()})
