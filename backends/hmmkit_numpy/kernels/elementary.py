"""`exp` and `log` on SIMD vectors, good to a few ulps.

Numba's own are scalar calls, and NumPy's are vectorised only on CPUs with AVX-512.
"""

import math
from collections.abc import Sequence
from typing import Any

from .simd import Vector, inlined, minimum, where

__all__ = ["exp", "finite", "log", "where"]

LN2_HIGH = 0.693359375  # 355/512, so that its multiples are exact
LN2_LOW = -2.121944400546905827679e-4
ROUNDER = 1.5 * 2**52  # adding this leaves the nearest integer in a double's low bits
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
ONE_BITS = 0x3FF0000000000000
TWO_TO_52_BITS = 0x4330000000000000


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Any:
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


@inlined
def exp(x: Vector) -> Any:
    """Zero below -708, where results turn subnormal and slow; capped at exp(709)."""
    capped = minimum(Vector(x.builder, x.lift(709.0)), x)
    rounded = capped * (1 / math.log(2)) + ROUNDER
    power = rounded - ROUNDER
    rest = capped - power * LN2_HIGH - power * LN2_LOW
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(13)])
    scale = rounded.with_bits(("add", 1023), ("shl", 52))
    return where(x < -708.0, 0.0, series * scale)


@inlined
def log(x: Vector) -> Any:
    """For x >= 0. With x = m * 2**k and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    subnormal = x < 1e-300
    shifted = where(subnormal, x * 2.0**64, x).with_bits(("add", ONE_BITS - SQRT_HALF_BITS))
    biased = shifted.with_bits(("lshr", 52), ("or_", TWO_TO_52_BITS))
    power = biased - where(subnormal, 2.0**52 + 1023 + 64, 2.0**52 + 1023)
    mantissa = shifted.with_bits(("and_", 2**52 - 1), ("add", SQRT_HALF_BITS))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * _polynomial(ratio * ratio, [2 / k for k in range(1, 21, 2)])
    value = power * LN2_HIGH + (power * LN2_LOW + series)
    return where(x == 0.0, -math.inf, where(x < math.inf, value, x))


@inlined
def finite(x: Vector) -> Any:
    """Zero in place of -inf, so that subtracting it from -inf gives no NaN."""
    return where(x == -math.inf, 0.0, x)
