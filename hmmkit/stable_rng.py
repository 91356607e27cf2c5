"""The random streams of Julia's StableRNGs, so that a ported script sees the same data."""

import decimal
import functools
import math
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from .backend import Array
from .quoting import quote

MULTIPLIER = 0x45A31EFC5A35D971261FD0407A968ADD
# Of the ziggurat for normal draws: where its tail starts, and the area of each of its layers.
TAIL_START = "3.6541528853610087963519472518560466"
LAYER_AREA = "0.004928673233974654931590913430903975"


@functools.cache
def _ziggurat() -> tuple[list[float], list[int], list[float]]:
    """Each layer's width, threshold and height. In float64 they would drift by hundreds of ulps."""
    with decimal.localcontext(decimal.Context(prec=50)):
        start, area, unit = decimal.Decimal(TAIL_START), decimal.Decimal(LAYER_AREA), 2**51

        def bell(x: decimal.Decimal) -> decimal.Decimal:
            return (-x * x / 2).exp()

        edges = [start]
        while len(edges) < 255:
            edges.append((-2 * (area / edges[-1] + bell(edges[-1])).ln()).sqrt())
        edges = [decimal.Decimal(0), *reversed(edges)]
        outer, inner = [area / bell(start), *edges[1:]], [start, *edges[:-1]]
        return (
            [float(x / unit) for x in outer],
            [int(unit * below / x) for below, x in zip(inner, outer)],
            [float(bell(x)) for x in edges],
        )


def _fill(draw: Callable[[], Any], size: Any, *parameters: Any) -> Array:
    shape = np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size
    return np.reshape([draw() for _ in range(int(np.prod(shape)))], shape)[()]


def warn_not_julias(what: str) -> None:
    warnings.warn(f"{what} is repeatable, but its draws are not those of Julia.", stacklevel=3)


class StableRNG:
    """A generator with NumPy's method names, whose draws are those of `StableRNG(seed)` in Julia.

    That holds for `random`, `uniform`, `integers`, `standard_normal` and `normal`. Arrays are
    filled row by row.
    """

    draws_in_time_order = True  # as Julia does when it samples a model

    def __init__(self, seed: int) -> None:
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
            raise ValueError(f"seed must be a whole number from 0 to 2**64 - 1, not {quote(seed)}.")
        self.seed: int = int(seed)
        self._state: int = 2 * int(seed) + 1

    def random_raw(self) -> int:
        """The next 64-bit word."""
        self._state = self._state * MULTIPLIER % 2**128
        return self._state >> 64

    def _uniform(self) -> float:
        return self.random_raw() % 2**52 / 2**52

    def _normal(self) -> float:
        widths, thresholds, heights = _ziggurat()
        while True:
            magnitude, negative = divmod(self.random_raw() % 2**52, 2)
            layer = magnitude % 256
            z = (-magnitude if negative else magnitude) * widths[layer]
            if magnitude < thresholds[layer]:
                return z
            if layer == 0:
                return self._tail() * (-1 if magnitude & 256 else 1)
            height = (heights[layer - 1] - heights[layer]) * self._uniform() + heights[layer]
            if height < math.exp(-z * z / 2):
                return z

    def _tail(self) -> float:
        start = float(TAIL_START)
        while True:
            excess = -(1 / start) * math.log(self._uniform())
            if -2 * math.log(self._uniform()) > excess * excess:
                return start + excess

    def random(self, size: Any = None) -> Array:
        return _fill(self._uniform, size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Array:
        low, high = np.asarray(low), np.asarray(high)
        return low + (high - low) * _fill(self._uniform, size, low, high)

    def standard_normal(self, size: Any = None) -> Array:
        return _fill(self._normal, size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Array:
        return np.asarray(loc) + np.asarray(scale) * _fill(self._normal, size, loc, scale)

    def integers(
        self, low: int, high: int | None = None, size: Any = None, *, endpoint: bool = False
    ) -> Array:
        low, high = (0, int(low)) if high is None else (int(low), int(high))
        span = high - low - (not endpoint)
        if not 0 <= span < 2**64:
            raise ValueError(f"There must be from 1 to 2**64 integers between {low} and {high}.")

        def draw() -> int:
            while (offset := self.random_raw() % (1 << span.bit_length())) > span:
                pass
            return low + offset

        return _fill(draw, size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(np.random.Generator, name, None)):
            raise AttributeError(name)

        def draw(*arguments: Any, **keywords: Any) -> Any:
            warn_not_julias(f"StableRNG.{name}")
            return getattr(np.random.default_rng(self.random_raw()), name)(*arguments, **keywords)

        return draw

    def __repr__(self) -> str:
        return f"StableRNG({self.seed})"
