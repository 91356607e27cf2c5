"""One coordinate of a distribution, as a weighted sum of distributions of single numbers.

That is the form of a mixture, and of a forecast. All of it is worked out on the host, in float64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, Backend
from ..registry import to_numpy
from ..selection import default_backend, running_on
from .adapters import Adapter
from .angles import TURN, has_resultant, is_angle, resultant
from .describing import marginal, mean
from .family import Scalar

EVERY_STEP = slice(None)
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
        backend, own = self.backend, _is_own(dist)
        if strictly and not (own and not dist.discrete):
            below = np.nextafter(x.astype(backend.precision), -np.inf)
            x = np.where(x == 0, -backend.tiny, below).astype(float)
        found = _cdf_method(dist)(x if own else backend.asarray(x))
        return to_numpy(found).astype(float).reshape(-1)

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
