"""Angles. They are handled as points on the unit circle, where a small spread keeps its digits."""

import math
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import NONNEGATIVE, REAL, Domain
from ..registry import to_numpy
from .angles import warn_of_degrees
from .family import Scalar, Tabulator
from .fitting import climb
from .floors import SpreadFloor
from .moments import Moments
from .normal import DiagNormal
from .special import circular_variance, log_scaled_bessel


def _logdensity(
    xp: Any, cos: Array, sin: Array, cos_mu: Array, sin_mu: Array, kappa: Array, peak: Array
) -> Array:
    across, up = cos - cos_mu, sin - sin_mu
    return peak - 0.5 * kappa * (across * across + up * up)


def _points(xp: Any, angles: Array) -> Array:
    return xp.stack([xp.cos(angles), xp.sin(angles)], axis=1)


def _wrapped(angles: Array) -> Array:
    return angles - 2 * math.pi * np.round(angles / (2 * math.pi))


def _circular_variance(kappa: Array) -> Array:
    """1 - I1(kappa) / I0(kappa), by SciPy, which is quick enough to be solved for kappa."""
    from scipy.special import i0e, i1e

    by_series = np.polyval([13 / 32, 25 / 128, 1 / 8, 1 / 8, 1 / 2, 0], 1 / np.maximum(kappa, 1))
    return np.where(kappa > 1e3, by_series, 1 - i1e(kappa) / i0e(kappa))


def _concentration(variance: float) -> float:
    start = 1 / (2 * variance + 1e-30)
    return climb(lambda kappa: _circular_variance(kappa) - variance, start, 1e-15, 1e30)


class VonMises(Scalar):
    """Mean direction `mu` and concentration `kappa`. Any real angle wraps, in radians."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL, "kappa": NONNEGATIVE}
    _is_angle = True
    mu: Array
    kappa: Array

    def __init__(self, first: Any = None, /, kappa: Any = None, *, mu: Any = None) -> None:
        """`VonMises(mu, kappa)`, or as in Julia `VonMises(kappa)`. The defaults are 0 and 1."""
        if kappa is None:
            first, kappa = None, 1.0 if first is None else first
        if first is not None and mu is not None:
            raise TypeError("VonMises was given mu twice.")
        super().__init__(next(value for value in (first, mu, 0.0) if value is not None), kappa)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp = backend.xp
        peak = -math.log(2 * math.pi) - log_scaled_bessel(backend, self.kappa)
        constants = (xp.cos(self.mu), xp.sin(self.mu), self.kappa, peak)

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            x = backend.floats(obs)
            return backend.tabulate(_logdensity, [xp.cos(x), xp.sin(x)], constants)

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        points, near = (_points(backend.xp, angles) for angles in (backend.floats(obs), self.mu))
        return DiagNormal.of(near, None).statistics(backend, points, weights, False)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        warn_of_degrees(floor._sample[0])
        total, mean, scatter = statistics
        mu = np.arctan2(mean[:, 1], mean[:, 0])
        variance = (abs(scatter) / total).sum(axis=1) / (1 + np.hypot(*mean.T))
        kappa = np.array([*map(_concentration, variance)])
        return mu, floor.after(_wrapped).spreads(mu, kappa**-0.5, self.kappa**-0.5) ** -2

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        mu, kappa = self.mu.astype(float), self.kappa.astype(float)
        offset = mean - _points(np, mu)
        by_mu = kappa * total[:, 0] * (offset[:, 1] * np.cos(mu) - offset[:, 0] * np.sin(mu))
        squares = (scatter + total * offset**2).sum(axis=1)
        return by_mu, total[:, 0] * _circular_variance(kappa) - squares / 2

    def rand(self, rng: Any, n: int) -> Array:
        return rng.vonmises(to_numpy(self.mu), to_numpy(self.kappa), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        """From the direction opposite `mu`."""
        return stats.vonmises.cdf(_wrapped(x - self.mu), np.maximum(self.kappa, 1e-300))

    def _mean_on(self, backend: Backend) -> Array:
        return self.mu

    def _var_on(self, backend: Backend) -> Array:
        return circular_variance(backend, self.kappa)
