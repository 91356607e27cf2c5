"""Special functions in forms that keep their digits for large arguments."""

import math
from typing import Any

import numpy as np

from ..backend import Array, Backend

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
# Bessel functions are means of smooth periodic ones, for which the midpoint rule is exact.
_DROPS = np.cos((np.arange(32) + 0.5) * math.pi / 32) - 1


def log_gamma_peak(backend: Backend, a: Array) -> Array:
    """a log a - a - log gamma(a), for a > 0: the log-density at 1 of a Gamma of mean 1."""
    xp = backend.xp
    # The series takes over as soon as it is exact to this precision, since gammaln cancels.
    is_large = a > (15 if backend.precision == "float64" else 2.5)
    small, large = xp.where(is_large, 1.0, a), xp.where(is_large, a, 15.0)
    series: Any = 0.0
    for coefficient in reversed(_STIRLING):
        series = series / (large * large) + coefficient
    by_series = 0.5 * xp.log(large / (2 * math.pi)) - series / large
    return xp.where(is_large, by_series, small * xp.log(small) - small - backend.gammaln(small))


def log_half_step(backend: Backend, a: Array) -> Array:
    """log(gamma(a + 1/2) / (gamma(a) sqrt(a))), for a > 0."""
    xp = backend.xp
    is_large = a > (100 if backend.precision == "float64" else 4)
    small, inverse = xp.where(is_large, 1.0, a), 1 / xp.where(is_large, a, 100.0)
    peaks = log_gamma_peak(backend, small) - log_gamma_peak(backend, small + 0.5)
    series = inverse * (-1 / 8 + inverse**2 * (1 / 192 - inverse**2 / 640))
    return xp.where(is_large, series, peaks + (small + 0.5) * xp.log1p(0.5 / small) - 0.5)


def log_central_binomial(backend: Backend, x: Array) -> Array:
    """log(gamma(1 + 2x) / gamma(1 + x)**2), for x > 0."""
    from scipy.special import zeta

    xp, is_small = backend.xp, x < 0.1
    small = xp.where(is_small, x, 0.0)
    series: Any = 0.0
    for k in range(24, 1, -1):
        series = float(zeta(k)) * (2**k - 2) / k - small * series
    directly = backend.gammaln(1 + 2 * x) - 2 * backend.gammaln(1 + x)
    return xp.where(is_small, small * small * series, directly)


def log_scaled_bessel(backend: Backend, kappa: Array) -> Array:
    """log I0(kappa) - kappa, for kappa >= 0."""
    xp = backend.xp
    is_large = kappa > 50
    small, large = xp.where(is_large, 1.0, kappa), xp.where(is_large, kappa, 50.0)
    drops = backend.floats(_DROPS)
    by_integral = xp.log(xp.mean(xp.exp(small[..., None] * drops), axis=-1))
    series: Any = 0.0
    for k in range(11, 0, -1):
        series = (1 + series) * ((2 * k - 1) ** 2 / (8 * k)) / large
    return xp.where(is_large, xp.log1p(series) - 0.5 * xp.log(2 * math.pi * large), by_integral)


def circular_variance(backend: Backend, kappa: Array) -> Array:
    """1 - I1(kappa) / I0(kappa), which is minus the derivative of `log_scaled_bessel`."""
    xp, is_large, drops = backend.xp, kappa > 50, backend.floats(_DROPS)
    small, large = xp.where(is_large, 1.0, kappa), xp.where(is_large, kappa, 50.0)
    heights = xp.exp(small[..., None] * drops)
    by_integral = -xp.sum(heights * drops, axis=-1) / xp.sum(heights, axis=-1)
    term, total, slope = 1.0, 1.0, 0.5
    for k in range(1, 13):
        term = term * ((2 * k - 1) ** 2 / (8 * k)) / large
        total, slope = total + term, slope + (k + 0.5) * term
    return xp.where(is_large, slope / total / large, by_integral)


def _gap_series(a: Array) -> Array:
    inverse, series = 1 / a, 9 * _STIRLING[4]
    square = inverse * inverse
    for k in range(3, -1, -1):
        series = series * square + (2 * k + 1) * _STIRLING[k]
    return 0.5 * inverse + square * series


def digamma_gap(a: Array) -> Array:
    """log a - digamma(a), in NumPy."""
    from scipy.special import digamma

    is_large = a > 15
    n_large = np.count_nonzero(is_large)
    if n_large == np.size(a):
        return _gap_series(a)
    directly = np.log(a) - digamma(a)
    return np.where(is_large, _gap_series(np.maximum(a, 15.0)), directly) if n_large else directly


def inverse_digamma(y: Array) -> Array:
    """In NumPy, by Newton's method from the nearer asymptote."""
    from scipy.special import digamma, zeta

    a = np.where(y > -2.22, np.exp(y) + 0.5, -1 / (y + np.euler_gamma))
    for _ in range(5):
        a = a - (digamma(a) - y) / zeta(2, a)
    return a
