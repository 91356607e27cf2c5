"""Counts."""

from collections.abc import Callable
from math import inf, nan
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import NONNEGATIVE, Domain
from ..registry import peek, to_numpy
from .family import Scalar, Tabulator
from .floors import SpreadFloor
from .moments import Sums, per_weight
from .special import log_gamma_peak

COUNT_RULE = "a count is a whole number from 0 up"


def poisson_logdensity(xp: Any, count: Array, peak: Array, lam: Array) -> Array:
    """Relative to the density under `lam = count`, so that large counts cancel nothing."""
    regular = (count > 0.0) & (lam > 0.0)
    ratio = xp.where(regular, lam, 1.0) / xp.where(regular, count, 1.0)
    edge = xp.where(count > 0.0, -inf, 0.0 - lam)
    edge = xp.where(lam < 0.0, nan, edge)  # a traced parameter cannot be checked
    return peak + xp.where(regular, count * (xp.log(ratio) - (ratio - 1.0)), edge)


def is_count(xp: Any, values: Array) -> Array:
    return (values >= 0) & (values == xp.floor(values))


def poisson_peak(backend: Backend, count: Array) -> Array:
    """The log-density under `lam = count`, which need not be whole."""
    xp = backend.xp
    positive = xp.where(count > 0, count, 1.0)
    return xp.where(count > 0, log_gamma_peak(backend, positive) - xp.log(positive), 0.0)


def _peak(backend: Backend, count: Array) -> Array:
    return backend.xp.where(is_count(backend.xp, count), poisson_peak(backend, count), -inf)


def looked_up(
    backend: Backend, of_counts: Callable[[Array], Array], directly: Callable[[Array], Array]
) -> Tabulator:
    """Where all steps are small counts, they take their columns from `of_counts(0, 1, ...)`."""
    tables: dict[int, Array] = {}

    def tabulate(obs: Array, has_gaps: bool) -> Array:
        values = None if backend.compiles_by_shape else peek(obs)
        counts = None if values is None else values.astype(np.int64, copy=False)
        if counts is None or (counts is not values and np.count_nonzero(counts != values)):
            return directly(backend.floats(obs))
        size = 1 << int(np.maximum.reduce(counts.view(np.uint64))).bit_length()
        if size > max(len(counts), 64):  # negative counts come here too
            return directly(backend.floats(obs))
        if size not in tables or backend.differentiates:
            tables[size] = of_counts(backend.floats(np.arange(size)))
        return backend.take(tables[size], counts, axis=1)

    return tabulate


class Poisson(Scalar):
    """Mean `lam`."""

    domains: ClassVar[dict[str, Domain]] = {"lam": NONNEGATIVE}
    discrete = True
    lam: Array

    def __init__(self, lam: Any = 1.0) -> None:
        super().__init__(lam)

    def tabulator(self, backend: Backend) -> Tabulator:
        def of_counts(count: Array) -> Array:
            return poisson_logdensity(backend.xp, count, _peak(backend, count), self.lam[:, None])

        def directly(count: Array) -> Array:
            peak = backend.map_repeated(lambda values: _peak(backend, values), count)
            return backend.tabulate(poisson_logdensity, [count, peak], [self.lam])

        if self.lam.ndim > 1 or backend.differentiates:
            return lambda obs, has_gaps: directly(backend.floats(obs))
        return looked_up(backend, of_counts, directly)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Sums:
        centers = backend.xp.zeros_like(self.lam)
        return Sums(*backend.power_sums(backend.floats(obs), weights, centers)[:2])

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        return (statistics.sums / statistics.total,)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        return (per_weight(np, statistics.sums, self.lam) - statistics.total,)

    def admits(self, values: Array) -> tuple[Array, str]:
        return is_count(np, values), COUNT_RULE

    def rand(self, rng: Any, n: int) -> Array:
        return rng.poisson(to_numpy(self.lam), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.poisson.cdf(x, self.lam)

    def _mean_on(self, backend: Backend) -> Array:
        return self.lam

    def _var_on(self, backend: Backend) -> Array:
        return self.lam
