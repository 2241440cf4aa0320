"""exp and log as plain arithmetic. A loop over them vectorises; one that calls libm does not."""

import math
from typing import Any

import numpy as np

from dgd.jit import fma, strict_inlined_kernel

_LN2, _LN2_LOW = 0.6931471805599453, 2.3190468138462996e-17
_BIAS, _MANTISSA_BITS = 1023, 52
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH_SERIES = tuple(1 / k for k in range(31, 0, -2))


@strict_inlined_kernel
def exp(x: float) -> float:
    """Return eˣ = 2ᵏ·eʳ, with |r| ≤ ½·log 2."""
    x = 710.0 if x > 710.0 else -746.0 if x < -746.0 else x  # NaN stays
    k = np.rint(x * (1 / _LN2))
    r = fma(k, -_LN2_LOW, fma(k, -_LN2, x))
    whole = np.int32(k if k == k else 0.0)
    half = whole >> 1  # 2ᵏ itself may be out of range
    return _polynomial(_EXP_SERIES, r) * _power_of_two(half) * _power_of_two(whole - half)


@strict_inlined_kernel
def log1p(x: float) -> float:
    """Return log(1 + x) = 2·atanh(x / (2 + x)), for x from 0 to 1."""
    s = x / (2.0 + x)
    return 2.0 * s * _polynomial(_ATANH_SERIES, s * s)


@strict_inlined_kernel
def log(x: float) -> float:
    """Return log x for a positive, normal x, with an absolute error of about 1e-16."""
    exponent = (np.float64(x).view(np.int64) >> _MANTISSA_BITS) - _BIAS
    mantissa = np.int64(np.float64(x).view(np.int64) - (exponent << _MANTISSA_BITS))
    return fma(np.int32(exponent), _LN2, log1p(mantissa.view(np.float64) - 1.0))


@strict_inlined_kernel
def _power_of_two(k: Any) -> float:
    return np.int64((k + _BIAS) << _MANTISSA_BITS).view(np.float64)


@strict_inlined_kernel
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Evaluate by Horner's rule, odd and even powers side by side. The highest comes first."""
    odd, even = coefficients[0], coefficients[1]
    for at in range(2, len(coefficients), 2):
        odd, even = fma(odd, x * x, coefficients[at]), fma(even, x * x, coefficients[at + 1])
    return fma(odd, x, even)
