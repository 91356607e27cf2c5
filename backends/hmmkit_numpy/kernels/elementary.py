"""`exp` and `log` on SIMD vectors, good to a few ulps.

Numba's own are scalar calls, and NumPy's are vectorised only on CPUs with AVX-512.
"""

import math
from collections.abc import Sequence
from typing import Any

from numpy.polynomial import Chebyshev, Polynomial

from .simd import Vector, inlined, maximum, minimum, where

__all__ = ["capped_exp", "exp", "finite", "log", "log1p", "where"]

LN2 = math.log(2)
CAP = 690.0
# Adding this leaves the nearest integer, biased like an exponent, in a double's low bits.
ROUNDER = 1.5 * 2**52 + 1023
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
ONE_BITS = 0x3FF0000000000000
TWO_TO_52_BITS = 0x4330000000000000


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Any:
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def _exp_coefficients() -> list[float]:
    """Taylor's series, economised to degree 10 within LN2 / 2 of zero."""
    taylor = Polynomial([1 / math.factorial(k + 1) for k in range(15)])
    short = taylor.convert(domain=[-LN2 / 2, LN2 / 2], kind=Chebyshev).truncate(10)
    return [1.0, *short.convert(kind=Polynomial).coef]


@inlined
def exp(x: Vector) -> Any:
    """For x <= 709. From -709 down, the power of two has no bits set, and the result is zero."""
    x = maximum(Vector(x.builder, x.lift(-709.0)), x)
    rounded = x * (1 / LN2) + ROUNDER
    rest = x - (rounded - ROUNDER) * LN2
    return _polynomial(rest, _exp_coefficients()) * rounded.with_bits(("shl", 52))


@inlined
def power_of(x: Vector) -> Any:
    """With `mantissa_of`, `exp(x)` for any x below zero: the whole number nearest its log2."""
    return where(x > -1e15, (x * (1 / LN2) + 1.5 * 2**52) - 1.5 * 2**52, x * (1 / LN2))


@inlined
def mantissa_of(x: Vector) -> Any:
    return _polynomial(where(x > -1e15, x - power_of(x) * LN2, 0.0), _exp_coefficients())


@inlined
def two_to(power: Vector) -> Any:
    """For whole numbers. It is zero for NaN or from -1023 down, and stops growing at 1023."""
    return (minimum(maximum(power, -1023.0), 1023.0) + ROUNDER).with_bits(("shl", 52))


@inlined
def significand(x: Vector) -> Any:
    """Of a positive number: from 1 up to 2."""
    return x.with_bits(("and_", 2**52 - 1), ("or_", ONE_BITS))


@inlined
def exponent(x: Vector) -> Any:
    return x.with_bits(("lshr", 52), ("or_", TWO_TO_52_BITS)) - (2.0**52 + 1023)


@inlined
def capped_exp(x: Vector) -> Any:
    """For gradients, which can truly be beyond the range of a double."""
    return exp(minimum(x, CAP))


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
    value = power * LN2 + series
    return where(x == 0.0, -math.inf, where(x < math.inf, value, x))


@inlined
def log1p(x: Vector) -> Any:
    """For x > -1. The second term puts back what was rounded off in adding 1."""
    rounded = 1.0 + x
    return where(x < math.inf, log(rounded) + (x - (rounded - 1.0)) / rounded, x)


@inlined
def finite(x: Vector) -> Any:
    """Zero in place of -inf, so that subtracting it from -inf gives no NaN."""
    return where(x == -math.inf, 0.0, x)
