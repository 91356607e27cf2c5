"""Waiting times, lengths and other positive quantities."""

import math
from collections.abc import Sequence
from math import inf
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import POSITIVE, REAL, Domain
from ..registry import to_numpy
from .family import Scalar, Tabulator
from .fitting import StateByState, Summed, climb, each
from .floors import SpreadFloor
from .gamma import Gamma, density_at_zero, refuse_edge
from .moments import Moments, Sums, scalar_moments
from .normal import LOG_SQRT_2PI, Normal, normal_constants, normal_logdensity
from .special import inverse_digamma, log_central_binomial, log_gamma_peak, log_half_step

_NOT_NEGATIVE, _ABOVE_ZERO = "it must not be negative", "it must be above zero"


def _positive_or_one(backend: Backend, obs: Array) -> Array:
    x = backend.floats(obs)
    return backend.xp.where(x > 0, x, 1.0)


def _exponential(xp: Any, x: Array, theta: Array, peak: Array) -> Array:
    return xp.where(x < 0.0, -inf, peak - x / theta)


class Exponential(Summed):
    """Scale, and mean, `theta`."""

    domains: ClassVar[dict[str, Domain]] = {"theta": POSITIVE}
    theta: Array

    def __init__(self, theta: Any = 1.0) -> None:
        super().__init__(theta)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = (self.theta, -backend.xp.log(self.theta))
        return lambda obs, _: backend.tabulate(_exponential, [backend.floats(obs)], constants)

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        mean = statistics.sums[:, 0] / statistics.total
        return (floor.spreads(mean, mean, self.theta),)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        return ((statistics.sums[:, 0] / self.theta - statistics.total) / self.theta,)

    def admits(self, values: Array) -> tuple[Array, str]:
        return values >= 0, _NOT_NEGATIVE

    def rand(self, rng: Any, n: int) -> Array:
        return rng.exponential(to_numpy(self.theta), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.expon.cdf(x, scale=self.theta)

    def _mean_on(self, backend: Backend) -> Array:
        return self.theta

    def _var_on(self, backend: Backend) -> Array:
        return self.theta**2


def _logarithms(values: Array) -> Array:
    return np.log(np.where(values > 0, values, np.nan))


def _log_normal(xp: Any, x: Array, *constants: Array) -> Array:
    log_x = xp.log(xp.where(x > 0.0, x, 1.0))
    return xp.where(x > 0.0, normal_logdensity(xp, log_x, *constants) - log_x, -inf)


class LogNormal(Scalar):
    """Its logarithm is Normal, with mean `mu` and standard deviation `sigma`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL, "sigma": POSITIVE}
    mu: Array
    sigma: Array

    def __init__(self, mu: Any = 0.0, sigma: Any = 1.0) -> None:
        super().__init__(mu, sigma)

    @property
    def _normal(self) -> Normal:
        return Normal.of(self.mu, self.sigma)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = normal_constants(backend.xp, self.mu, self.sigma)
        return lambda obs, _: backend.tabulate(_log_normal, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        log_x = backend.xp.log(_positive_or_one(backend, obs))
        return self._normal.statistics(backend, log_x, weights, has_gaps)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        return self._normal.maximizer(statistics, floor.after(_logarithms))

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        return self._normal.gradient(statistics)

    def admits(self, values: Array) -> tuple[Array, str]:
        return values > 0, _ABOVE_ZERO

    def rand(self, rng: Any, n: int) -> Array:
        return np.exp(self._normal.rand(rng, n))

    def cumulative(self, stats: Any, x: Array) -> Array:
        return self._normal.cumulative(stats, np.log(np.maximum(x, 0)))

    def _mean_on(self, backend: Backend) -> Array:
        return backend.xp.exp(self.mu + self.sigma**2 / 2)

    def _var_on(self, backend: Backend) -> Array:
        return -backend.xp.expm1(-(self.sigma**2)) * backend.xp.exp(2 * (self.mu + self.sigma**2))


class _SumOfSquares(Summed):
    """Raised to `power`, an observation is the sum of `nu` squared standard Normals."""

    domains: ClassVar[dict[str, Domain]] = {"nu": POSITIVE}
    power: ClassVar[int]
    nu: Array

    def __init__(self, nu: Any) -> None:
        super().__init__(nu)

    def features(self, backend: Backend, x: Array) -> Sequence[Array]:
        log_half = self.power * backend.xp.log(_positive_or_one(backend, x)) - math.log(2)
        return backend.xp.where(x > 0, log_half, 0.0), backend.floats(x == 0)

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        log_sum, weight_at_zero = statistics.sums.T
        if weight_at_zero.any():
            refuse_edge(self, floor)
        return (2 * inverse_digamma(log_sum / statistics.total),)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        from scipy.special import digamma

        log_sum, weight_at_zero = statistics.sums.T
        return ((log_sum - (statistics.total - weight_at_zero) * digamma(self.nu / 2)) / 2,)

    def admits(self, values: Array) -> tuple[Array, str]:
        return values >= 0, _NOT_NEGATIVE

    def rand(self, rng: Any, n: int) -> Array:
        return rng.chisquare(to_numpy(self.nu), n) ** (1 / self.power)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.chi2.cdf(np.maximum(x, 0) ** self.power, self.nu)


class Chisq(_SumOfSquares):
    """The sum of `nu` squared standard Normals."""

    power = 1

    def tabulator(self, backend: Backend) -> Tabulator:
        return Gamma.of(self.nu / 2, backend.xp.full_like(self.nu, 2.0)).tabulator(backend)

    def _mean_on(self, backend: Backend) -> Array:
        return self.nu

    def _var_on(self, backend: Backend) -> Array:
        return 2 * self.nu


def _chi(xp: Any, x: Array, nu: Array, typical: Array, peak: Array, at_zero: Array) -> Array:
    ratio = xp.where(x > 0.0, x, typical) / typical
    log_ratio = xp.log(ratio)
    inside = peak + nu * (log_ratio - 0.5 * (ratio - 1.0) * (ratio + 1.0)) - log_ratio
    return xp.where(x > 0.0, inside, xp.where(x == 0.0, at_zero, -inf))


class Chi(_SumOfSquares):
    """The length of a vector of `nu` standard Normals."""

    power = 2

    def tabulator(self, backend: Backend) -> Tabulator:
        xp, nu = backend.xp, self.nu
        peak = log_gamma_peak(backend, nu / 2) - xp.log(nu / 4) / 2
        at_zero = density_at_zero(xp, nu - 1, xp.full_like(nu, math.log(2) - LOG_SQRT_2PI))
        constants = (nu, xp.sqrt(nu), peak, at_zero)
        return lambda obs, _: backend.tabulate(_chi, [backend.floats(obs)], constants)

    def _mean_on(self, backend: Backend) -> Array:
        return backend.xp.sqrt(self.nu) * backend.xp.exp(log_half_step(backend, self.nu / 2))

    def _var_on(self, backend: Backend) -> Array:
        return -self.nu * backend.xp.expm1(2 * log_half_step(backend, self.nu / 2))


def _inverse_gaussian(xp: Any, obs: Array, mu: Array, lam: Array, peak: Array) -> Array:
    x = xp.where(obs > 0.0, obs, 1.0)
    deviation = (x - mu) / mu
    inside = peak - 1.5 * xp.log(x) - 0.5 * lam * deviation * (deviation / x)
    return xp.where(obs > 0.0, inside, -inf)


class InverseGaussian(Scalar):
    """Mean `mu` and shape `lam`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": POSITIVE, "lam": POSITIVE}
    mu: Array
    lam: Array

    def __init__(self, mu: Any = 1.0, lam: Any = 1.0) -> None:
        super().__init__(mu, lam)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = (self.mu, self.lam, backend.xp.log(self.lam) / 2 - LOG_SQRT_2PI)
        return lambda obs, _: backend.tabulate(_inverse_gaussian, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        """Under the weights over x: then the mean is harmonic, and no large shape cancels."""
        x = _positive_or_one(backend, obs)
        return scalar_moments(backend, x, weights / x, self.mu)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, harmonic, scatter = statistics
        excess = abs(scatter) / (total * harmonic)
        mu = harmonic + excess
        sigma = floor.spreads(mu, mu * np.sqrt(excess / harmonic), mu * np.sqrt(mu / self.lam))
        return mu, mu * (mu / sigma) ** 2

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        total, harmonic, scatter = statistics
        mu, weight, offset = self.mu.astype(float), total * harmonic, harmonic - self.mu
        by_mu = self.lam * (scatter + weight * offset) / mu**3
        return by_mu, (weight / self.lam - (scatter + total * offset**2) / mu**2) / 2

    def admits(self, values: Array) -> tuple[Array, str]:
        return values > 0, _ABOVE_ZERO

    def rand(self, rng: Any, n: int) -> Array:
        return rng.wald(to_numpy(self.mu), to_numpy(self.lam), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.invgauss.cdf(x, self.mu / self.lam, scale=self.lam)

    def _mean_on(self, backend: Backend) -> Array:
        return self.mu

    def _var_on(self, backend: Backend) -> Array:
        return self.mu**3 / self.lam


def _weibull(
    xp: Any, x: Array, alpha: Array, theta: Array, peak: Array, at_zero: Array, overflow: Array
) -> Array:
    log_ratio = xp.log(xp.where(x > 0.0, x, theta) / theta)
    power = alpha * log_ratio
    inside = peak + power - log_ratio - xp.exp(xp.where(power < overflow, power, 0.0))
    return xp.where((x > 0.0) & (power < overflow), inside, xp.where(x == 0.0, at_zero, -inf))


def _log_ratio(xp: Any, x: Array, unit: Array) -> Array:
    return xp.log(x / unit)


def _exp_ratio(xp: Any, logs: Array, top: Array) -> Array:
    return xp.exp(logs - top)


class Weibull(StateByState):
    """Shape `alpha` and scale `theta`."""

    domains: ClassVar[dict[str, Domain]] = {"alpha": POSITIVE, "theta": POSITIVE}
    alpha: Array
    theta: Array

    def __init__(self, alpha: Any = 1.0, theta: Any = 1.0) -> None:
        super().__init__(alpha, theta)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp, alpha, theta = backend.xp, self.alpha, self.theta
        at_zero = density_at_zero(xp, alpha - 1, -xp.log(theta))
        overflow = xp.full_like(alpha, -math.log(backend.tiny))
        constants = (alpha, theta, xp.log(alpha / theta), at_zero, overflow)
        return lambda obs, _: backend.tabulate(_weibull, [backend.floats(obs)], constants)

    def best(self, x: Array, shares: Array, floor: SpreadFloor) -> tuple[float, ...]:
        if not x.all():
            refuse_edge(self, floor)
        center = x[shares.argmax()]
        logs, log_shares = (
            each(floor, _log_ratio, [x], center),
            each(floor, _log_ratio, [shares], 1),
        )
        mean_log = shares @ logs

        def tilt(alpha: float) -> tuple[float, float]:
            """The log of the mean of the powers, and the mean of `logs` weighted by them."""
            terms = log_shares + alpha * logs
            top = terms.max()
            weights = each(floor, _exp_ratio, [terms], top)
            total = weights.sum()
            return top + np.log(total), weights @ logs / total

        alpha = climb(lambda a: 1 / a + mean_log - tilt(a)[1], self.alpha, 1e-6, 1 / floor.eps**2)
        spread = floor.after(_logarithms).spread(np.log(center), 1 / alpha, 1 / self.alpha)
        return 1 / spread, center * np.exp(tilt(1 / spread)[0] * spread)

    def slopes(self, x: Array) -> tuple[Array, ...]:
        logs = np.log(np.where(x > 0, x / self.theta, 1))
        excess = np.where(x > 0, np.expm1(self.alpha * logs), -1)
        return (x > 0) / self.alpha - logs * excess, excess * self.alpha / self.theta

    def admits(self, values: Array) -> tuple[Array, str]:
        return values >= 0, _NOT_NEGATIVE

    def rand(self, rng: Any, n: int) -> Array:
        return to_numpy(self.theta) * rng.weibull(to_numpy(self.alpha), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.weibull_min.cdf(x, self.alpha, scale=self.theta)

    def _mean_on(self, backend: Backend) -> Array:
        return self.theta * backend.xp.exp(backend.gammaln(1 + 1 / self.alpha))

    def _var_on(self, backend: Backend) -> Array:
        excess = backend.xp.expm1(log_central_binomial(backend, 1 / self.alpha))
        return excess * self._mean_on(backend) ** 2
