"""The moments and the cdf of a distribution whose draws each come from one of several parts."""

from abc import abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ..backend import Array, Backend
from ..data import as_array
from ..registry import public, to_numpy
from ..selection import resolve
from .angles import is_angle, resultant
from .compound import Compound, side_by_side
from .describing import marginal, mean, var
from .pieces import Column


class Blend(Compound):
    """A draw comes from one of its parts."""

    @abstractmethod
    def _parts(self, backend: Backend) -> list[tuple[Array, Any]]:
        """The chance of each, and its distribution."""

    @property
    def _is_angle(self) -> Array:
        return reduce(np.logical_or, map(is_angle, self.components))

    @public
    def cdf(self, obs_seq: Any) -> Array:
        """The probability of each value or a lower one. Angles start opposite their mean."""
        if self.step_shape:
            raise TypeError(f"This {type(self).__name__} gives vectors, so it has no cdf.")
        obs = as_array(obs_seq, "obs_seq")
        backend, x = resolve(self, obs), to_numpy(obs).astype(np.float64)
        x = x[:, 0] if x.shape[1:] == (1,) else x
        with backend.computing(), backend.untracked()():
            found = Column.of_one(backend, self, x.size).cdf(x.reshape(-1))
        return backend.adopt(found.reshape(x.shape) if found.size == x.size else found)

    def _average(self, backend: Backend, of: Callable[[Any], Array]) -> Array:
        """A part that is never drawn counts for nothing, even if its value is infinite."""
        xp, total = backend.xp, 0.0
        for chance, part in self._parts(backend):
            value = backend.floats(of(part))
            total = total + chance * xp.where((chance > 0) | xp.isfinite(value), value, 0.0)
        return total

    def _by_coordinate(self, backend: Backend, of: Callable[[Any], Array]) -> Array:
        return side_by_side(backend, [of(marginal(self, k)) for k in range(self.step_shape[0])])

    def _resultant_on(self, backend: Backend) -> tuple[Array, Array]:
        pairs = [(chance, resultant(backend, part)) for chance, part in self._parts(backend)]
        return sum(p * cos for p, (cos, _) in pairs), sum(p * sin for p, (_, sin) in pairs)

    def _mean_on(self, backend: Backend) -> Array:
        if not self._is_angle.any():
            return self._average(backend, mean)
        if self.step_shape:
            return self._by_coordinate(backend, mean)
        cos, sin = self._resultant_on(backend)
        return backend.xp.atan2(sin, cos)

    def _var_on(self, backend: Backend) -> Array:
        if self._is_angle.any():
            if self.step_shape:
                return self._by_coordinate(backend, var)
            return 1 - backend.xp.hypot(*self._resultant_on(backend))
        center = self._mean_on(backend)
        return self._average(
            backend,
            lambda one: backend.floats(var(one)) + (backend.floats(mean(one)) - center) ** 2,
        )
