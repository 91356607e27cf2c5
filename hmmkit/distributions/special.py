"""Special functions in forms that keep their digits for large arguments."""

import math
from typing import Any

import numpy as np

from ..backend import Array, Backend

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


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


def log_scaled_bessel(backend: Backend, kappa: Array) -> Array:
    """log I0(kappa) - kappa, for kappa >= 0."""
    xp = backend.xp
    is_large = kappa > 50
    small, large = xp.where(is_large, 1.0, kappa), xp.where(is_large, kappa, 50.0)
    # It is the mean of a smooth periodic function, for which the midpoint rule is exact.
    drops = backend.floats(np.cos((np.arange(32) + 0.5) * math.pi / 32) - 1)
    by_integral = xp.log(xp.mean(xp.exp(small[..., None] * drops), axis=-1))
    series: Any = 0.0
    for k in range(11, 0, -1):
        series = (1 + series) * ((2 * k - 1) ** 2 / (8 * k)) / large
    return xp.where(is_large, xp.log1p(series) - 0.5 * xp.log(2 * math.pi * large), by_integral)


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
