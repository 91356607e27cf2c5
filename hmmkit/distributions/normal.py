"""Normal distributions whose coordinates, if several, are independent."""

import math
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import POSITIVE, POSITIVE_VECTOR, REAL, REAL_VECTOR, Domain
from ..selection import to_numpy
from .family import Family, Tabulator
from .floors import SpreadFloor
from .moments import Moments, scalar_moments

LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def _logdensity(xp: Any, x: Array, mu: Array, scale: Array, peak: Array) -> Array:
    z = (x - mu) * scale
    return peak - z * z


def _constants(xp: Any, mu: Array, sigma: Array) -> tuple[Array, Array, Array]:
    return mu, math.sqrt(0.5) / sigma, -LOG_SQRT_2PI - xp.log(sigma)


class Normal(Family):
    """Mean `mu` and standard deviation `sigma`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL, "sigma": POSITIVE}
    mu: Array
    sigma: Array

    def __init__(self, mu: Any = 0.0, sigma: Any = 1.0) -> None:
        super().__init__(mu, sigma)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = _constants(backend.xp, self.mu, self.sigma)
        return lambda obs, has_gaps: backend.tabulate(_logdensity, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        return scalar_moments(backend, backend.floats(obs), weights)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        return mean, floor.spreads(mean, np.sqrt(abs(scatter) / total), self.sigma)

    def rand(self, rng: Any, n: int) -> Array:
        return to_numpy(self.mu) + to_numpy(self.sigma) * rng.standard_normal(n)


class DiagNormal(Family):
    """A vector of independent Normals, with means `mu` and variances `var`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL_VECTOR, "var": POSITIVE_VECTOR}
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
        mu, scale, peak = _constants(xp, self.mu, xp.sqrt(self.var))

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            columns = backend.columns(obs)
            if has_gaps:
                present = xp.astype(~xp.isnan(columns), columns.dtype)
                columns = xp.where(xp.isnan(columns), 0.0, columns)
                z = (columns - mu[..., None]) * present * scale[..., None]
                return peak @ present - backend.sum_squares(z)
            z = (columns - mu[..., None]) * scale[..., None]
            return xp.sum(peak, axis=1, keepdims=True) - backend.sum_squares(z)

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        xp = backend.xp

        def of_column(values: Array) -> Moments:
            if not has_gaps:
                return scalar_moments(backend, values, weights)
            missing = xp.isnan(values)
            present = xp.astype(~missing, weights.dtype)
            return scalar_moments(backend, xp.where(missing, 0.0, values), weights * present)

        by_column = map(of_column, xp.unstack(backend.columns(obs)))
        return Moments(*(xp.stack(field, axis=1) for field in zip(*by_column)))

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        seen = total > 0  # a coordinate that a state never saw keeps its parameters
        mean = np.where(seen, mean, self.mu)
        var = np.where(seen, abs(scatter) / np.where(seen, total, 1), self.var)
        return mean, floor.spreads(mean, np.sqrt(var), np.sqrt(self.var)) ** 2

    def rand(self, rng: Any, n: int) -> Array:
        noise = rng.standard_normal((n, *self.step_shape))
        return to_numpy(self.mu) + np.sqrt(to_numpy(self.var)) * noise
