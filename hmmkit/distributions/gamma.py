"""The Gamma distribution."""

from __future__ import annotations

from math import inf
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..backend import Array, Arrays, Backend
from ..domains import POSITIVE, Domain
from ..registry import to_numpy
from .family import Scalar, Tabulator
from .floors import SpreadFloor
from .moments import Moments, scalar_moments
from .special import log_gamma_peak


def gamma_logdensity(
    xp: Any, x: Array, alpha: Array, mean: Array, peak: Array, at_zero: Array
) -> Array:
    """Relative to the density at the mean, so that a large shape cancels nothing."""
    ratio = xp.where(x > 0.0, x, mean) / mean
    log_ratio = xp.log(ratio)
    inside = peak + alpha * (log_ratio - (ratio - 1.0)) - log_ratio
    return xp.where(x > 0.0, inside, xp.where(x == 0.0, at_zero, -inf))


def gamma_constants(backend: Backend, alpha: Array, theta: Array) -> Arrays:
    xp, mean = backend.xp, alpha * theta
    peak = log_gamma_peak(backend, alpha) - xp.log(mean)
    return alpha, mean, peak, density_at_zero(xp, alpha - 1, -xp.log(theta))


class GammaStatistics(NamedTuple):
    moments: Moments
    log_sum: Array
    weight_at_zero: Array

    @property
    def total(self) -> Array:
        return self.moments.total

    def __add__(self, other: Any) -> GammaStatistics:
        return GammaStatistics(*(mine + theirs for mine, theirs in zip(self, other)))

    def discounted(self, factor: float) -> GammaStatistics:
        return GammaStatistics(self.moments.discounted(factor), *(factor * s for s in self[1:]))


def _solve_shape(gap: Array) -> Array:
    """Solve log(alpha) - digamma(alpha) = gap, by Newton's method on 1 / alpha."""
    from scipy.special import digamma, zeta

    alpha = (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    for _ in range(5):
        slope = alpha - alpha**2 * zeta(2, alpha)
        improved = 1 / (1 / alpha + (np.log(alpha) - digamma(alpha) - gap) / slope)
        alpha = np.where(gap > 1e-5, improved, alpha)  # below that, the first guess is exact
    return alpha


def density_at_zero(xp: Any, power: Array, factor: Array) -> Array:
    """The limit of `power * log(x) + factor`."""
    return xp.where(power > 0, -inf, xp.where(power < 0, inf, factor))


def refuse_edge(dist: Any, floor: SpreadFloor, edge: float = 0.0) -> None:
    """For when an end of the support has weight: the density there can be made infinite."""
    word = "one" if edge else "zero"
    rule = (
        f"a {type(dist).__name__}'s likelihood has no maximum when it must explain an exact "
        f"{word}. Use NaN if the value is missing, or a distribution with a mass at {word}"
    ) + ", such as hk.ZeroInflated" * (not edge)
    floor.refuse(edge, rule)


class Gamma(Scalar):
    """Shape `alpha` and scale `theta`."""

    domains: ClassVar[dict[str, Domain]] = {"alpha": POSITIVE, "theta": POSITIVE}
    alpha: Array
    theta: Array

    def __init__(self, alpha: Any = 1.0, theta: Any = 1.0) -> None:
        super().__init__(alpha, theta)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = gamma_constants(backend, self.alpha, self.theta)
        return lambda obs, _: backend.tabulate(gamma_logdensity, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Any:
        xp, x = backend.xp, backend.floats(obs)
        log_x, zeros = xp.log(xp.where(x > 0, x, 1.0)), xp.zeros_like(self.alpha)
        log_sum = backend.power_sums(log_x, weights, zeros)[1]
        at_zero = backend.power_sums(backend.floats(x == 0), weights, zeros)[1]
        moments = scalar_moments(backend, x, weights, self.alpha * self.theta)
        return GammaStatistics(moments, log_sum, at_zero)

    def maximizer(self, statistics: GammaStatistics, floor: SpreadFloor) -> tuple[Array, ...]:
        (total, mean, scatter), log_sum, weight_at_zero = statistics
        if weight_at_zero.any():
            refuse_edge(self, floor)
        spread = np.sqrt(abs(scatter) / total)
        sigma = floor.spreads(mean, spread, np.sqrt(self.alpha) * self.theta)
        # For so narrow a Gamma the difference of logarithms is all rounding, and moments are exact.
        narrow = (sigma > spread) | ((sigma / mean) ** 2 < np.sqrt(floor.eps))
        gap = np.where(narrow, 1.0, np.log(mean) - log_sum / total)
        alpha = np.where(narrow, (mean / sigma) ** 2, _solve_shape(gap))
        return alpha, mean / alpha

    def gradient(self, statistics: GammaStatistics) -> tuple[Array, ...]:
        from scipy.special import digamma

        (total, mean, _), log_sum, weight_at_zero = statistics
        # At an exact zero the density jumps with the shape, so that step is given no slope for it.
        by_alpha = log_sum - (total - weight_at_zero) * (digamma(self.alpha) + np.log(self.theta))
        return by_alpha, total * (mean / self.theta - self.alpha) / self.theta

    def admits(self, values: Array) -> tuple[Array, str]:
        return values >= 0, "a Gamma gives no negative values"

    def rand(self, rng: Any, n: int) -> Array:
        return rng.gamma(to_numpy(self.alpha), to_numpy(self.theta), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.gamma.cdf(x, self.alpha, scale=self.theta)

    def _mean_on(self, backend: Backend) -> Array:
        return self.alpha * self.theta

    def _var_on(self, backend: Backend) -> Array:
        return self.alpha * self.theta**2
