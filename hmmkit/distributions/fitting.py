"""Three ways for a scalar family to be fitted, and a solver for its shape parameter."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..backend import Array, Backend, Formula
from ..registry import to_numpy
from ..selection import default_backend
from .family import Scalar
from .floors import SpreadFloor
from .moments import Sums


def climb(slope: Callable[[float], Any], start: float, low: float, high: float) -> float:
    """The positive value, uphill from `start`, at which `slope` is zero, or else the limit met.

    The limits widen to include `start`, so that they never lower a likelihood.
    """
    from scipy.optimize import brentq

    @functools.cache
    def of_log(position: float) -> float:
        return float(slope(math.exp(position)))

    here = math.log(start)
    bottom, top = min(math.log(low), here), max(math.log(high), here)
    step = math.copysign(0.125, of_log(here))
    while (there := min(max(here + step, bottom), top)) != here:
        if of_log(there) * step <= 0:
            return math.exp(brentq(of_log, here, there, xtol=1e-13))
        here, step = there, 2 * step
    return math.exp(here)


def each(floor: SpreadFloor, formula: Formula, arrays: Sequence[Array], *numbers: float) -> Array:
    """`formula(xp, *arrays, *numbers)` on the host, in one pass. It needs a number."""
    host = default_backend(kernels=floor.data.backend.kernels)
    return host.tabulate(formula, arrays, np.array(numbers)[:, None])[0]  # type: ignore[arg-type]


class Summed(Scalar):
    """A family whose statistics are the weighted sums of a few `features`, in `sums[:, k]`."""

    def features(self, backend: Backend, x: Array) -> Sequence[Array]:
        """Functions of each step. They must be finite outside the support too."""
        return [x]

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Sums:
        xp, features = backend.xp, self.features(backend, backend.floats(obs))
        zeros = xp.zeros_like(weights[:, 0])
        totals, sums, _ = zip(*(backend.power_sums(row, weights, zeros) for row in features))
        return Sums(totals[0], xp.stack(sums, axis=1))


class WeightedData(NamedTuple):
    total: Array
    values: Array  # (N, T), each row the same
    weights: Array

    @classmethod
    def merged(cls, values: Array, weights: Array) -> "WeightedData":
        """With each distinct value once, in NumPy."""
        bins = values.astype(np.int64)
        if bins.min() >= 0 and bins.max() < len(bins) and (bins == values).all():
            distinct = np.arange(bins.max() + 1.0)  # which needs no sort
        else:
            distinct, bins = np.unique(values, return_inverse=True)
        sums = default_backend().bin_sums(weights, bins, len(distinct))
        return cls(sums.sum(axis=1), np.broadcast_to(distinct.astype(float), sums.shape), sums)

    def __add__(self, other: Any) -> "WeightedData":
        values = np.append(self.values[0], other.values[0])
        return self.merged(values, np.hstack([self.weights, other.weights]))

    def discounted(self, factor: float) -> "WeightedData":
        return WeightedData(factor * self.total, self.values, factor * self.weights)


class StateByState(Scalar):
    """A family in which each state is fitted apart, from all its weighted data."""

    streams = False
    needs_order: ClassVar[bool] = False  # if so, `best` gets the values ascending

    @abstractmethod
    def best(self, x: Array, shares: Array, floor: SpreadFloor) -> tuple[float, ...]:
        """For one state: its new parameters, under positive weights that sum to 1."""

    @abstractmethod
    def slopes(self, x: Array) -> tuple[Array, ...]:
        """For one state: the derivative of each step's log-density, for each parameter."""

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Any:
        values = backend.xp.broadcast_to(backend.floats(obs), weights.shape)
        return WeightedData(backend.xp.sum(weights, axis=1), values, weights)

    def _by_state(self, data: WeightedData) -> Iterator[tuple[Self, Array, Array]]:
        values, rows = data.values[0].astype(np.float64), data.weights
        if self.needs_order:
            order = np.argsort(values)
            values, rows = values[order], (row.take(order) for row in rows)
        for i, weights in enumerate(rows):
            state = self.of(*(np.float64(getattr(self, name)[i]) for name in self.domains))
            counted = slice(None) if weights.min() > 0 else weights > 0
            yield state, values[counted], weights[counted].astype(np.float64, copy=False)

    def maximizer(self, statistics: WeightedData, floor: SpreadFloor) -> tuple[Array, ...]:
        fitted = []
        for label, (state, x, weights) in zip(floor.states, self._by_state(statistics)):
            floor.states = [label]
            fitted.append(state.best(x, weights / weights.sum(), floor))
        return tuple(map(np.array, zip(*fitted)))

    def gradient(self, statistics: WeightedData) -> tuple[Array, ...]:
        states = self._by_state(statistics)
        rows = [[weights @ slope for slope in state.slopes(x)] for state, x, weights in states]
        return tuple(map(np.array, zip(*rows)))


class Tallied(StateByState):
    """One of counts, which repeat. The weight of each distinct value is then a small statistic."""

    discrete = streams = True

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Any:
        return WeightedData.merged(to_numpy(obs), to_numpy(weights))
