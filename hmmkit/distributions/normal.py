"""Normal distributions whose coordinates, if several, are independent."""

import math
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import POSITIVE, POSITIVE_VECTOR, REAL, REAL_VECTOR, Domain
from ..registry import to_numpy
from .family import Family, Scalar, Tabulator, refuse_vector
from .floors import SpreadFloor
from .moments import Moments, scalar_moments

LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def normal_logdensity(xp: Any, x: Array, mu: Array, scale: Array, peak: Array) -> Array:
    z = (x - mu) * scale
    return peak - z * z


def _logdensity_if_seen(xp: Any, x: Array, seen: Array, mu: Array, *constants: Array) -> Array:
    return seen * normal_logdensity(xp, xp.where(seen > 0.0, x, mu), mu, *constants)


def _split(xp: Any, x: Array) -> tuple[Array, Array]:
    """The values with zero for NaN, and 1.0 or 0.0 for whether each was seen."""
    missing = xp.isnan(x)
    return xp.where(missing, 0.0, x), xp.astype(~missing, x.dtype)


def normal_constants(xp: Any, mu: Array, sigma: Array) -> tuple[Array, Array, Array]:
    return mu, math.sqrt(0.5) / sigma, -LOG_SQRT_2PI - xp.log(sigma)


def _slopes(moments: Moments, mu: Array, var: Array) -> tuple[Array, Array]:
    total, offset = moments.total, moments.mean - mu
    return total * offset / var, ((moments.scatter + total * offset**2) / var - total) / (2 * var)


class Normal(Scalar):
    """Mean `mu` and standard deviation `sigma`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL, "sigma": POSITIVE}
    mu: Array
    sigma: Array

    def __init__(self, mu: Any = 0.0, sigma: Any = 1.0) -> None:
        super().__init__(mu, sigma)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = normal_constants(backend.xp, self.mu, self.sigma)
        return lambda obs, _: backend.tabulate(normal_logdensity, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        return scalar_moments(backend, backend.floats(obs), weights, self.mu)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        return mean, floor.spreads(mean, np.sqrt(abs(scatter) / total), self.sigma)

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        by_mu, by_var = _slopes(statistics, self.mu, self.sigma.astype(float) ** 2)
        return by_mu, 2 * self.sigma * by_var

    def rand(self, rng: Any, n: int) -> Array:
        return to_numpy(self.mu) + to_numpy(self.sigma) * rng.standard_normal(n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.norm.cdf(x, self.mu, self.sigma)

    def _mean_on(self, backend: Backend) -> Array:
        return self.mu

    def _var_on(self, backend: Backend) -> Array:
        return self.sigma**2

    def _resultant_on(self, backend: Backend) -> tuple[Array, Array]:
        length = backend.xp.exp(-(self.sigma**2) / 2)
        return length * backend.xp.cos(self.mu), length * backend.xp.sin(self.mu)


class DiagNormal(Family):
    """A vector of independent Normals, with means `mu` and variances `var`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL_VECTOR, "var": POSITIVE_VECTOR}
    discrete = False
    mu: Array
    var: Array

    def __init__(self, mu: Any, var: Any) -> None:
        super().__init__(mu, var)
        if self.mu.shape != self.var.shape:
            raise ValueError(
                f"DiagNormal's mu has {self.mu.shape[0]} entries, but var has {self.var.shape[0]}."
            )

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (self.mu.shape[-1],)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp = backend.xp
        constants = normal_constants(xp, self.mu, xp.sqrt(self.var))

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            columns = backend.columns(obs)
            if has_gaps:
                return backend.tabulate_summed(_logdensity_if_seen, _split(xp, columns), constants)
            return backend.tabulate_summed(normal_logdensity, [columns], constants)

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        xp = backend.xp
        if not has_gaps:
            return scalar_moments(backend, backend.columns(obs), weights, self.mu)

        def of_column(values: Array, mu: Array) -> Moments:
            values, present = _split(xp, values)
            return scalar_moments(backend, values, weights * present, mu)

        by_column = map(of_column, xp.unstack(backend.columns(obs)), xp.unstack(self.mu, axis=1))
        return Moments(*(xp.stack(field, axis=1) for field in zip(*by_column)))

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        seen = total > 0  # a coordinate that a state never saw keeps its parameters
        mean = np.where(seen, mean, self.mu)
        var = np.where(seen, abs(scatter) / np.where(seen, total, 1), self.var)
        return mean, floor.spreads(mean, np.sqrt(var), np.sqrt(self.var)) ** 2

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        return _slopes(statistics, self.mu, self.var)

    def rand(self, rng: Any, n: int) -> Array:
        noise = rng.standard_normal((n, *self.step_shape))
        return to_numpy(self.mu) + np.sqrt(to_numpy(self.var)) * noise

    def _mean_on(self, backend: Backend) -> Array:
        return self.mu

    def _var_on(self, backend: Backend) -> Array:
        return self.var

    def _marginal(self, k: int) -> Any:
        return Normal.of(self.mu[k], self.var[k] ** 0.5)


class IsoNormal(Family):
    """A vector of independent Normals, with means `mu` and the one variance `var`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL_VECTOR, "var": POSITIVE}
    discrete = False
    mu: Array
    var: Array

    def __init__(self, mu: Any, var: Any) -> None:
        super().__init__(mu, var)
        refuse_vector(self, "var")

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (self.mu.shape[-1],)

    def _diagonal(self, xp: Any) -> DiagNormal:
        return DiagNormal.of(self.mu, xp.broadcast_to(self.var[:, None], self.mu.shape))

    def tabulator(self, backend: Backend) -> Tabulator:
        return self._diagonal(backend.xp).tabulator(backend)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        return self._diagonal(backend.xp).statistics(backend, obs, weights, has_gaps)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        mean = np.where(total > 0, mean, self.mu)
        sigma = np.sqrt(abs(scatter).sum(axis=1) / total.sum(axis=1))
        return mean, floor.shared(mean, sigma, np.sqrt(self.var), np.ones_like(mean)) ** 2

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        by_mu, by_var = self._diagonal(np).gradient(statistics)
        return by_mu, by_var.sum(axis=1)

    def rand(self, rng: Any, n: int) -> Array:
        return DiagNormal.of(self.mu, self.var).rand(rng, n)

    def _mean_on(self, backend: Backend) -> Array:
        return self.mu

    def _var_on(self, backend: Backend) -> Array:
        return backend.xp.broadcast_to(self.var, self.mu.shape)

    def _marginal(self, k: int) -> Any:
        return Normal.of(self.mu[k], self.var**0.5)
