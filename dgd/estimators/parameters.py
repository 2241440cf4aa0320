"""Checks of the parameters that make up a penalty."""

import math
from typing import Any

from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import is_number, require


def elastic(model: Any, alpha: Any, l1_ratio: Any, on_mean: bool) -> Penalty:
    """alpha·(l1_ratio·‖c‖₁ + ½·(1 − l1_ratio)·‖c‖²)."""
    require(is_number(alpha) and 0 <= alpha < math.inf, "alpha", "one finite number from 0", alpha)
    require(is_number(l1_ratio) and 0 <= l1_ratio <= 1, "l1_ratio", "from 0 to 1", l1_ratio)
    standardize, positive = _switch(model, "standardize"), _switch(model, "positive")
    l1, l2 = float(alpha * l1_ratio), float(alpha * (1 - l1_ratio))
    return Penalty(l1, l2, on_mean, standardize, positive)


def _switch(model: Any, name: str) -> bool:
    value = getattr(model, name, False)
    require(value in (True, False), name, "True or False", value)
    return bool(value)
