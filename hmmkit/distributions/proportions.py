"""Shares of a whole. Each is a Gamma, given that they sum to 1."""

from functools import cache
from math import inf
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import POSITIVE, POSITIVE_VECTOR, Domain
from ..registry import to_numpy
from .family import Family, Scalar, Tabulator, repeated, row_sums
from .fitting import climb
from .floors import SpreadFloor
from .gamma import Gamma, GammaStatistics, gamma_constants, gamma_logdensity, refuse_edge
from .moments import Moments
from .special import digamma_gap, inverse_digamma, log_gamma_peak

SUM_TOLERANCE = 1e-5


def _beta(xp: Any, x: Array, constant: Array, *both: Array) -> Array:
    return constant + gamma_logdensity(xp, x, *both[:4]) + gamma_logdensity(xp, 1.0 - x, *both[4:])


def _statistics(backend: Backend, alphas: list[Array], columns: Any, weights: Array) -> Any:
    """Those of a Gamma, with a second axis for the shares."""
    scale = 1 / sum(alphas)
    gammas = (Gamma.of(alpha, scale) for alpha in alphas)
    parts = (g.statistics(backend, x, weights, False) for g, x in zip(gammas, columns))
    fields = [backend.xp.stack(field, axis=1) for field in zip(*map(_fields, parts))]
    return GammaStatistics(Moments(*fields[:3]), *fields[3:])


def _fields(statistics: GammaStatistics) -> tuple[Array, ...]:
    return *statistics.moments, *statistics[1:]


def _solve(mean: Array, gap: Array, start: float, eps: float) -> Array:
    """One state's alpha, given each share's mean and the `gap` from its log to the mean log."""

    @cache
    def given(size: float) -> tuple[Array, Array]:
        gaps = digamma_gap(size) + gap
        return inverse_digamma(np.log(size * mean) - gaps), gaps

    def slope(size: float) -> Array:
        """How far that alpha sums to more than `size`, in a form that keeps its digits."""
        alpha, gaps = given(size)
        return mean @ np.expm1(digamma_gap(alpha) - gaps)

    return given(climb(slope, start, 1e-6, eps**-2))[0]


def _maximizer(alpha: Array, statistics: GammaStatistics, floor: SpreadFloor) -> Array:
    (total, mean, scatter), log_sum, _ = statistics
    # For so narrow a share the difference of logarithms is all rounding, and moments are exact.
    relative = abs(scatter) / total / mean / mean
    gap = np.where(relative < np.sqrt(floor.eps), relative / 2, np.log(mean) - log_sum / total)
    mean, previous = mean / mean.sum(axis=1, keepdims=True), alpha.sum(axis=1)
    alpha = np.array([_solve(*state, floor.eps) for state in zip(mean, gap, previous)])
    spread, units = alpha.sum(axis=1) ** -0.5, np.sqrt(mean * np.maximum(1 - mean, floor.eps))
    floored = floor.shared(mean, spread, previous**-0.5, units)
    return np.where((floored > spread)[:, None], mean / floored[:, None] ** 2, alpha)


def _gradient(alpha: Array, statistics: GammaStatistics) -> Array:
    from scipy.special import digamma

    total, log_sum, weight_at_zero = statistics.total, *statistics[1:]
    alpha = alpha.astype(np.float64)
    of_sum = digamma(alpha.sum(axis=1, keepdims=True))
    # At an exact zero the density jumps with that shape, which is given no slope of its own.
    at_zero = weight_at_zero * (digamma(alpha) - np.log(alpha.sum(axis=1, keepdims=True)))
    return log_sum + total * (of_sum - digamma(alpha)) + at_zero


def _with_complement(values: Array) -> Array:
    return np.stack([values, 1 - values], axis=-1)


class Beta(Scalar):
    """A proportion, with shapes `alpha` and `beta`."""

    domains: ClassVar[dict[str, Domain]] = {"alpha": POSITIVE, "beta": POSITIVE}
    alpha: Array
    beta: Array

    def __init__(self, alpha: Any = 1.0, beta: Any = None) -> None:
        """With no `beta`, it is symmetric."""
        super().__init__(alpha, alpha if beta is None else beta)

    def tabulator(self, backend: Backend) -> Tabulator:
        size = self.alpha + self.beta
        first, second = (gamma_constants(backend, a, 1 / size) for a in (self.alpha, self.beta))
        constants = (-log_gamma_peak(backend, size), *first, *second)
        return lambda obs, _: backend.tabulate(_beta, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Any:
        columns = [obs, 1 - backend.floats(obs)]
        return _statistics(backend, [self.alpha, self.beta], columns, weights)

    def maximizer(self, statistics: GammaStatistics, floor: SpreadFloor) -> tuple[Array, ...]:
        for edge in np.flatnonzero(statistics.weight_at_zero.any(axis=0)):
            refuse_edge(self, floor, float(edge))
        alpha = np.stack([self.alpha, self.beta], axis=1)
        return tuple(_maximizer(alpha, statistics, floor.after(_with_complement)).T)

    def gradient(self, statistics: GammaStatistics) -> tuple[Array, ...]:
        return tuple(_gradient(np.stack([self.alpha, self.beta], axis=1), statistics).T)

    def admits(self, values: Array) -> tuple[Array, str]:
        return (values >= 0) & (values <= 1), "a proportion is between 0 and 1"

    def rand(self, rng: Any, n: int) -> Array:
        return rng.beta(to_numpy(self.alpha), to_numpy(self.beta), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.beta.cdf(x, self.alpha, self.beta)

    def _mean_on(self, backend: Backend) -> Array:
        return self.alpha / (self.alpha + self.beta)

    def _var_on(self, backend: Backend) -> Array:
        size = self.alpha + self.beta
        return (self.alpha / size) * (self.beta / size) / (size + 1)


class Dirichlet(Family):
    """A vector of proportions that sum to 1, with shapes `alpha`."""

    domains: ClassVar[dict[str, Domain]] = {"alpha": POSITIVE_VECTOR}
    discrete = False
    alpha: Array

    def __init__(self, alpha: Any, each: Any = None) -> None:
        """As in Julia, `Dirichlet(k, each)` has `k` equal shapes."""
        super().__init__(alpha if each is None else repeated(alpha, each, "Dirichlet's size"))
        if self.alpha.shape[0] < 2:
            raise ValueError("Dirichlet's alpha must have at least 2 entries, but it has 1.")

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (self.alpha.shape[-1],)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp, size = backend.xp, backend.xp.sum(self.alpha, axis=1, keepdims=True)
        constants = gamma_constants(backend, self.alpha, 1 / size)
        constant = -log_gamma_peak(backend, size)

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            columns = backend.columns(obs)
            sums = row_sums(self, backend, columns, has_gaps)
            table = backend.tabulate_summed(gamma_logdensity, [columns], constants) + constant
            # Where one share's density is zero and another's infinite, the zero wins.
            inside = (abs(sums - 1) <= SUM_TOLERANCE) & ~xp.isnan(table)
            return xp.where(inside, table, sums - inf)  # NaN stays NaN

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Any:
        xp, columns = backend.xp, backend.columns(obs)
        row_sums(self, backend, columns, has_gaps)
        return _statistics(backend, xp.unstack(self.alpha, axis=1), xp.unstack(columns), weights)

    def maximizer(self, statistics: GammaStatistics, floor: SpreadFloor) -> tuple[Array, ...]:
        if statistics.weight_at_zero.any():
            refuse_edge(self, floor)
        return (_maximizer(self.alpha, statistics, floor),)

    def gradient(self, statistics: GammaStatistics) -> tuple[Array, ...]:
        return (_gradient(self.alpha, statistics),)

    def admits(self, values: Array) -> tuple[Array, str]:
        off = abs(values.sum(axis=-1, keepdims=True) - 1) > SUM_TOLERANCE
        return (values >= 0) & ~off, "each row must hold proportions that sum to 1"

    def rand(self, rng: Any, n: int) -> Array:
        return rng.dirichlet(to_numpy(self.alpha), n)

    def _mean_on(self, backend: Backend) -> Array:
        return self.alpha / backend.xp.sum(self.alpha)

    def _var_on(self, backend: Backend) -> Array:
        others = backend.xp.sum(self.alpha) - self.alpha
        return Beta.of(self.alpha, others)._var_on(backend)

    def _marginal(self, k: int) -> Any:
        others = sum(self.alpha[j] for j in range(self.step_shape[0]) if j != k)
        return Beta.of(self.alpha[k], others)
