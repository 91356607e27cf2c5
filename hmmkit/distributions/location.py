"""Numbers spread evenly, or about a centre with heavier tails than a Normal's."""

from __future__ import annotations

from math import inf, nan
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..backend import Array, Backend
from ..domains import POSITIVE, REAL, Domain
from ..registry import namespace_of, peek, to_numpy
from ..selection import default_backend
from .family import Scalar, Tabulator
from .fitting import StateByState, climb, each
from .floors import SpreadFloor
from .normal import LOG_SQRT_2PI
from .special import digamma_gap, log_gamma_peak


class _Range(NamedTuple):
    total: Array
    low: Array
    high: Array

    def __add__(self, other: Any) -> _Range:
        xp = namespace_of(self.total)
        low, high = xp.minimum(self.low, other.low), xp.maximum(self.high, other.high)
        return _Range(self.total + other.total, low, high)

    def discounted(self, factor: float) -> _Range:
        """The ends stay those of all that was ever seen."""
        return self._replace(total=factor * self.total)


def _uniform(xp: Any, x: Array, a: Array, b: Array, height: Array) -> Array:
    return xp.where(x < a, -inf, xp.where(x > b, -inf, height + 0.0 * x))  # x has a slope of 0


class Uniform(Scalar):
    """Any number from `a` to `b`, both included."""

    domains: ClassVar[dict[str, Domain]] = {"a": REAL, "b": REAL}
    a: Array
    b: Array

    def __init__(self, a: Any = 0.0, b: Any = 1.0) -> None:
        super().__init__(a, b)
        self._check_order()

    def _check_order(self) -> None:
        a, b = peek(self.a), peek(self.b)
        if a is not None and b is not None:
            POSITIVE.check(b - a, "Uniform's width (b - a)")

    def tabulator(self, backend: Backend) -> Tabulator:
        self._check_order()
        constants = (self.a, self.b, -backend.xp.log(self.b - self.a))
        return lambda obs, _: backend.tabulate(_uniform, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> _Range:
        xp, x, counted = backend.xp, backend.floats(obs), weights > 0
        low, high = xp.where(counted, x, inf), xp.where(counted, x, -inf)
        return _Range(xp.sum(weights, axis=1), xp.min(low, axis=1), xp.max(high, axis=1))

    def maximizer(self, statistics: _Range, floor: SpreadFloor) -> tuple[Array, ...]:
        _, low, high = statistics
        width = floor.spreads((low + high) / 2, high - low, self.b - self.a)
        margin = (width - (high - low)) / 2
        margin = np.where(margin > 0, np.maximum(margin, floor.eps * abs(low)), 0)
        return low - margin, high + margin

    def gradient(self, statistics: _Range) -> tuple[Array, ...]:
        slope = statistics.total / (self.b - self.a)
        return slope, -slope

    def rand(self, rng: Any, n: int) -> Array:
        return rng.uniform(to_numpy(self.a), to_numpy(self.b), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.uniform.cdf(x, self.a, self.b - self.a)

    def _mean_on(self, backend: Backend) -> Array:
        return (self.a + self.b) / 2

    def _var_on(self, backend: Backend) -> Array:
        return (self.b - self.a) ** 2 / 12

    def _resultant_on(self, backend: Backend) -> tuple[Array, Array]:
        xp, middle, half = backend.xp, (self.a + self.b) / 2, (self.b - self.a) / 2
        return xp.sin(half) / half * xp.cos(middle), xp.sin(half) / half * xp.sin(middle)


def _laplace(xp: Any, x: Array, mu: Array, theta: Array, peak: Array) -> Array:
    distance = xp.where(x == mu, 0.0, abs(x - mu))  # libraries differ on the slope at the kink
    return peak - distance / theta


class Laplace(StateByState):
    """Centre `mu` and scale `theta`."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL, "theta": POSITIVE}
    needs_order = True
    mu: Array
    theta: Array

    def __init__(self, mu: Any = 0.0, theta: Any = 1.0) -> None:
        super().__init__(mu, theta)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = (self.mu, self.theta, -backend.xp.log(2 * self.theta))
        return lambda obs, _: backend.tabulate(_laplace, [backend.floats(obs)], constants)

    def best(self, x: Array, shares: Array, floor: SpreadFloor) -> tuple[float, ...]:
        # Where the weight splits evenly between two values, rounding must not choose.
        middle = np.cumsum(shares).searchsorted([0.5 - 1e-12, 0.5 + 1e-12])
        mu = x[middle].mean()
        return mu, floor.spread(mu, shares @ abs(x - mu), self.theta)

    def slopes(self, x: Array) -> tuple[Array, ...]:
        z = (x - self.mu) / self.theta
        return np.sign(z) / self.theta, (abs(z) - 1) / self.theta

    def rand(self, rng: Any, n: int) -> Array:
        return rng.laplace(to_numpy(self.mu), to_numpy(self.theta), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.laplace.cdf(x, self.mu, self.theta)

    def _mean_on(self, backend: Backend) -> Array:
        return self.mu

    def _var_on(self, backend: Backend) -> Array:
        return 2 * self.theta**2


_NU_LIMITS = 1e-3, 1e8  # tails no heavier than a Normal's send nu to infinity


def _student(xp: Any, x: Array, mu: Array, scale: Array, power: Array, peak: Array) -> Array:
    z = (x - mu) * scale
    return peak - power * xp.log1p(z * z)


def _slope_for_nu(xp: Any, x: Array, mu: Array, scale: Array, nu: Array, constant: Array) -> Array:
    """Of each step's log-density. The last three arguments come from `_for_nu`."""
    ratio = (x - mu) * scale * ((x - mu) * scale)
    return 0.5 * (constant - xp.log1p(ratio) + (1.0 + 1.0 / nu) * ratio / (1.0 + ratio))


def _for_nu(sigma: float, nu: float) -> tuple[float, ...]:
    lower, upper = digamma_gap(np.array([nu / 2, (nu + 1) / 2]))
    return 1 / (sigma * np.sqrt(nu)), nu, np.log1p(1 / nu) - 1 / nu + lower - upper


class LocationScaleTDist(StateByState):
    """`mu + sigma * t`, where t is Student's, with `nu` degrees of freedom."""

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL, "sigma": POSITIVE, "nu": POSITIVE}
    mu: Array
    sigma: Array
    nu: Array

    def __init__(self, mu: Any, sigma: Any, nu: Any) -> None:
        super().__init__(mu, sigma, nu)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp, nu, power = backend.xp, self.nu, (self.nu + 1) / 2
        peak = log_gamma_peak(backend, nu / 2) - log_gamma_peak(backend, power)
        peak = peak + power * xp.log1p(1 / nu) - 0.5 - LOG_SQRT_2PI - xp.log(self.sigma)
        constants = (self.mu, 1 / (self.sigma * xp.sqrt(nu)), power, peak)
        return lambda obs, _: backend.tabulate(_student, [backend.floats(obs)], constants)

    def _after_em(self, x: Array, shares: Array, floor: SpreadFloor) -> LocationScaleTDist:
        """A step of EM for `mu` and `sigma`, and then the best `nu` for those."""
        weights = shares / (self.nu + ((x - self.mu) / self.sigma) ** 2)
        weights /= weights.sum()
        mu = weights @ x
        mu += weights @ (x - mu)  # puts back the digits that a large offset took
        sigma = floor.spread(mu, np.sqrt(weights @ (x - mu) ** 2), self.sigma)

        def slope(nu: float) -> Array:
            return shares @ each(floor, _slope_for_nu, [x], mu, *_for_nu(sigma, nu))

        return self.of(mu, sigma, climb(slope, self.nu, *_NU_LIMITS))

    def _newton_step(self, x: Array, shares: Array, floor: SpreadFloor) -> Array:
        """For `mu / sigma` and the logarithms of `sigma` and `nu`. None far from a maximum."""
        from scipy.special import zeta

        mu, sigma, nu = self._values
        z = (x - mu) / sigma
        v = 1 / (nu + z * z)
        # Under the weights: v, zv, and then v squared times 1, z, and z squared.
        shared, pull = shares * v, z * v
        a, b, c, d, e = (
            shared.sum(),
            shares @ pull,
            shared @ v,
            shared @ pull,
            (shares * pull) @ pull,
        )
        by_nu = nu * (shares @ each(floor, _slope_for_nu, [x], mu, *_for_nu(sigma, nu)))
        slopes = np.array([(nu + 1) * b, (nu + 1) * (1 - nu * a) - 1, by_nu])
        of_gamma = (
            (zeta(2, (nu + 1) / 2) - zeta(2, nu / 2)) / 4 + 1 / (2 * nu) - a + (nu + 1) * c / 2
        )
        across = -2 * nu * (nu + 1) * d, nu * (b - (nu + 1) * d), nu * (1 - nu * a - (nu + 1) * e)
        bends = np.diag([(nu + 1) * (e - nu * c), -2 * nu * (nu + 1) * e, by_nu + nu**2 * of_gamma])
        bends[[0, 0, 1], [1, 2, 2]] = bends[[1, 2, 2], [0, 0, 1]] = across
        concave = np.isfinite(bends).all() and np.linalg.eigvalsh(bends)[-1] < 0
        return np.linalg.solve(-bends, slopes) if concave and nu < 1e3 else None

    def _scoring_step(self, x: Array, shares: Array) -> Array:
        slopes = np.array(self.slopes(x)) * [[self.sigma], [self.sigma], [self.nu]]
        return np.linalg.lstsq((slopes * shares) @ slopes.T, slopes @ shares)[0]

    def _moved(self, step: Array, floor: SpreadFloor) -> LocationScaleTDist:
        mu, nu = self.mu + self.sigma * step[0], np.clip(self.nu * np.exp(step[2]), *_NU_LIMITS)
        return self.of(mu, floor.spread(mu, self.sigma * np.exp(step[1]), self.sigma), nu)

    def _better(
        self, other: LocationScaleTDist, x: Array, shares: Array, floor: SpreadFloor
    ) -> LocationScaleTDist:
        both = self.of(*np.array([self._values, other._values]).T)
        host = default_backend(kernels=floor.data.backend.kernels)
        before, after = both.tabulator(host)(x, False) @ shares
        return other if after > before else self

    @property
    def _values(self) -> tuple[float, ...]:
        return self.mu, self.sigma, self.nu

    def best(self, x: Array, shares: Array, floor: SpreadFloor) -> tuple[float, ...]:
        """Newton's method near the maximum. Elsewhere EM, after a leap by Fisher scoring."""
        fitted = self
        for _ in range(100):
            step = fitted._newton_step(x, shares, floor)
            if step is not None and (size := abs(step).max()) < 1:
                moved = fitted._moved(step, floor)
                if size < 1e-4:
                    return moved._values
                if size < 0.05 or fitted._better(moved, x, shares, floor) is moved:
                    fitted = moved
                    continue
            leap = fitted._moved(fitted._scoring_step(x, shares).clip(-1, 1), floor)
            before = fitted._better(leap, x, shares, floor)
            fitted = before._after_em(x, shares, floor)
            if abs(fitted.mu - before.mu) + abs(fitted.sigma - before.sigma) < 1e-6 * fitted.sigma:
                break
        return fitted._values

    def slopes(self, x: Array) -> tuple[Array, ...]:
        z = (x - self.mu) / self.sigma
        pull = (self.nu + 1) * z / (self.nu + z * z)
        by_nu = _slope_for_nu(np, x, self.mu, *_for_nu(self.sigma, self.nu))
        return pull / self.sigma, (pull * z - 1) / self.sigma, by_nu

    def rand(self, rng: Any, n: int) -> Array:
        return to_numpy(self.mu) + to_numpy(self.sigma) * rng.standard_t(to_numpy(self.nu), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.t.cdf(x, self.nu, self.mu, self.sigma)

    def _mean_on(self, backend: Backend) -> Array:
        return backend.xp.where(self.nu > 1, self.mu, nan)

    def _var_on(self, backend: Backend) -> Array:
        xp, nu = backend.xp, self.nu
        finite = self.sigma**2 * nu / xp.where(nu > 2, nu - 2, 1.0)
        return xp.where(nu > 1, xp.where(nu > 2, finite, inf), nan)
