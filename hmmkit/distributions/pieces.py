"""One coordinate of a distribution, as a weighted sum of distributions of single numbers.

That is the form of a mixture, and of a forecast. All of it is worked out on the host, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, Backend
from ..registry import to_numpy
from ..selection import default_backend, running_on
from .adapters import Adapter
from .angles import TURN, has_resultant, is_angle, resultant
from .categorical import Categorical, DiscreteNonParametric
from .describing import marginal, mean
from .family import Scalar, cdf_on_host

EVERY_STEP = slice(None)
LOG_ROUNDING = -53 * math.log(2)
NO_DIRECTION = 1e-6  # a resultant shorter than this points wherever rounding sends it


class Piece(NamedTuple):
    steps: Any  # `EVERY_STEP`, or the numbers of those that it covers
    weights: Array
    dist: Any


class _Coordinate:
    """Of a user's distribution of vectors, whose `cdf` and `mean` go coordinate by coordinate."""

    def __init__(self, backend: Backend, dist: Any, k: int, shape: tuple[int, ...]) -> None:
        self.backend, self.dist, self.k, self.shape = backend, dist, k, shape

    def cdf(self, x: Array) -> Array:
        rows = np.multiply.outer(to_numpy(x), np.ones(self.shape))
        found = to_numpy(_cdf_method(self.dist)(self.backend.asarray(rows)))
        if found.size != rows.size:
            name = type(self.dist).__name__
            raise TypeError(f"{name}.cdf must give a probability for each coordinate of each step.")
        return found.reshape(len(rows), -1)[:, self.k]

    def mean(self) -> Array:
        found, size = to_numpy(mean(self.dist)), int(np.prod(self.shape))
        return found.reshape(-1, size)[:, self.k] if found.ndim else found


def split(backend: Backend, piece: Piece, k: int, shape: tuple[int, ...]) -> Iterator[Piece]:
    """Coordinate `k` of steps of this shape, with every mixture taken apart."""
    dist = piece.dist
    if hasattr(dist, "_parts"):
        for chance, part in dist._parts(backend):
            inner = Piece(piece.steps, piece.weights * to_numpy(chance), part)
            yield from split(backend, inner, k, shape if dist.step_shape else ())
    elif not getattr(dist, "step_shape", shape):
        wraps = isinstance(dist, Adapter) and is_angle(dist)
        yield piece._replace(dist=dist._built_in()) if wraps else piece
    elif hasattr(dist, "_marginal"):
        yield from split(backend, piece._replace(dist=marginal(dist, k)), 0, ())
    else:
        yield piece._replace(dist=_Coordinate(backend, dist, k, shape))


def _cdf_method(dist: Any) -> Any:
    if not hasattr(dist, "cdf"):
        raise TypeError(f"{type(dist).__name__} has no method cdf(obs_seq), which this needs.")
    return dist.cdf


def _is_own(dist: Any) -> bool:
    return isinstance(dist, Adapter) or getattr(type(dist), "cdf", None) is Scalar.cdf


class _Tails(NamedTuple):
    """Stands for `scipy.stats` in `Scalar.cumulative`, with another method in place of `cdf`."""

    method: str

    def __getattr__(self, family: str) -> Any:
        from scipy import stats

        return SimpleNamespace(cdf=getattr(getattr(stats, family), self.method))


class Column:
    """If any piece is an angle then all are, and they share one cut, opposite their mean."""

    def __init__(self, backend: Backend, n_steps: int, pieces: Iterable[Piece]) -> None:
        self.backend, self.n_steps, self.pieces = backend, n_steps, list(pieces)
        self.is_angle = any(is_angle(piece.dist) for piece in self.pieces)

    @classmethod
    def of_one(cls, backend: Backend, dist: Any, n_steps: int) -> Column:
        whole = Piece(EVERY_STEP, np.ones(1), backend.adopt_all(dist))
        return cls(backend, n_steps, split(backend, whole, 0, ()))

    def _sum(self, of: Callable[[Any, Any], Array], dtype: type = float) -> Array:
        """Of `of(dist, steps)`, under the weights. Users' code runs on the call's own backend."""
        total: Array = np.zeros(self.n_steps, dtype)
        for steps, weights, dist in self.pieces:
            with running_on(default_backend() if _is_own(dist) else self.backend):
                term = np.where(weights > 0, weights * of(dist, steps), 0)
            if steps is EVERY_STEP:
                total = total + term
            else:
                total[steps] += term
        return total

    def _resultant(self, dist: Any, steps: Any = None) -> Array:
        cos, sin = resultant(default_backend(), dist)
        return cos + 1j * sin

    @cached_property
    def direction(self) -> Array:
        """The mean direction, from -pi to pi, of the pieces that have one."""
        point = self._sum(lambda d, _: self._resultant(d) if has_resultant(d) else 0, complex)
        return np.where(abs(point) > NO_DIRECTION, np.angle(point), 0.0)

    def mean(self) -> Array:
        if not self.is_angle:
            return self._sum(lambda dist, _: to_numpy(mean(dist)).reshape(-1))
        self._sum(self._resultant, complex)  # it raises for a piece that has none
        return self.direction

    def _on_a_line(self, dist: Any, x: Array, strictly: bool = False) -> Array:
        x = self._below(dist, x) if strictly else x
        found = _cdf_method(dist)(x if _is_own(dist) else self.backend.asarray(x))
        return to_numpy(found).astype(float).reshape(-1)

    def _below(self, dist: Any, x: Array) -> Array:
        if _is_own(dist) and not dist.discrete:
            return x
        below = np.nextafter(x.astype(self.backend.precision), -np.inf)
        return np.where(x == 0, -self.backend.tiny, below).astype(float)

    def _log_tail(self, dist: Any, x: Array, upper: bool) -> Array:
        is_listed = isinstance(dist, Categorical | DiscreteNonParametric)
        if isinstance(dist, Scalar) and _is_own(dist) and not is_listed:
            logs = _Tails("logsf" if upper else "logcdf")
            return to_numpy(cdf_on_host(dist, x, lambda host, at: host.cumulative(logs, at)))
        below = self._on_a_line(dist, x)
        return np.log1p(-below) if upper else np.log(below)

    def log_tails(self, values: Array, upper: bool) -> tuple[Array, Array]:
        """The log-probability of more than each value, or else of less; and with the value itself.

        They keep their digits far out, where `cdf` has rounded to 1 or to 0.
        """
        x = values.astype(self.backend.precision).astype(float)
        totals = np.full((2, self.n_steps), -np.inf)
        for steps, weights, dist in self.pieces:
            with running_on(default_backend() if _is_own(dist) else self.backend):
                ends = x[steps], self._below(dist, x[steps])
                tails = np.array([self._log_tail(dist, at, upper) for at in ends])
                tails = tails if upper else tails[::-1]
                if hasattr(dist, "logdensityof") and (tails[1] == -np.inf).any():
                    # So far out, a tail is nearly the density where it begins.
                    given = ends[0] if _is_own(dist) else self.backend.asarray(ends[0])
                    densities = np.minimum(to_numpy(dist.logdensityof(given)).ravel(), LOG_ROUNDING)
                    tails = np.where(tails[1] == -np.inf, densities, tails)
            totals[:, steps] = np.logaddexp(totals[:, steps], np.log(weights) + tails)
        return totals[0], totals[1]

    def _on_an_arc(self, dist: Any, start: Array, x: Array, strictly: bool) -> Array:
        if is_angle(dist):  # its own cdf starts anew opposite its mean
            center = to_numpy(mean(dist))
            ends = (self._on_a_line(dist, a) + np.round((a - center) / TURN) for a in (x, start))
            return next(ends) - next(ends)
        return sum(
            self._on_a_line(dist, x + shift, strictly) - self._on_a_line(dist, start + shift)
            for shift in TURN * np.arange(-2, 3)
        )

    def cdf(self, values: Array, strictly: bool = False) -> Array:
        """The probability of each value or a lower one; or `strictly`, of a lower one."""
        x = values.astype(self.backend.precision).astype(float)
        if self.is_angle:
            cut = self.direction - TURN / 2
            start = cut + TURN * (np.ceil((x - cut) / TURN) - 1)
            found = self._sum(lambda d, steps: self._on_an_arc(d, start[steps], x[steps], strictly))
        else:
            found = self._sum(lambda dist, steps: self._on_a_line(dist, x[steps], strictly))
        return np.where(np.isnan(x), np.nan, found.clip(0, 1))

    def quantile(self, probability: float, center: Array = None) -> Array:
        """The least value whose `cdf` reaches it, by bisection over all floats in their order.

        Angles are within half a turn of `center`, which is their `direction` in any turn.
        """
        if self.is_angle:
            ends = [center - TURN / 2, center + TURN / 2]
        else:
            limit = 1e150 if self.backend.precision == "float64" else 1e30
            ends = [np.full(self.n_steps, -limit), np.full(self.n_steps, limit)]
            if self.cdf(ends[0]).max() > 1e-9 or self.cdf(ends[1]).min() < 0.999:
                raise ValueError(
                    "These distributions have no quantiles: their cdf is not from 0 to 1."
                )
        low, high = (np.sign(end).astype(np.int64) * abs(end).view(np.int64) for end in ends)

        def floats(ranks: Array) -> Array:
            sizes = abs(ranks).view(np.float64)
            return np.where(sizes < self.backend.tiny, 0, np.copysign(sizes, ranks))

        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            reached = self.cdf(floats(middle)) >= probability
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        return floats(high)
