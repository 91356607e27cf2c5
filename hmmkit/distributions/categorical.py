"""Symbols from a finite alphabet."""

from math import inf
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import PROBABILITY_VECTOR, Domain
from ..logspace import log
from ..registry import to_numpy
from .family import Family, Tabulator
from .floors import SpreadFloor
from .moments import Sums, per_weight


class Categorical(Family):
    """Symbol k, counting from 0, has probability `p[k]`."""

    domains: ClassVar[dict[str, Domain]] = {"p": PROBABILITY_VECTOR}
    rejects_unsupported = True
    p: Array

    def __init__(self, p: Any) -> None:
        super().__init__(p)

    def _bins(self, backend: Backend, obs: Array) -> Array:
        """The symbols as integers, with one extra bin for everything that is not a symbol."""
        xp, n_symbols = backend.xp, self.p.shape[-1]
        symbols = xp.astype(obs, backend.index_dtype, copy=False)
        valid = (symbols >= 0) & (symbols < n_symbols)
        if obs.dtype == backend.dtype:
            valid = valid & (obs == xp.floor(obs)) & (obs < n_symbols)
        return xp.where(valid, symbols, n_symbols)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp = backend.xp
        log_p = xp.concat([log(xp, self.p), xp.full_like(self.p[:, :1], -inf)], axis=1)
        return lambda obs, has_gaps: backend.take(log_p, self._bins(backend, obs), axis=1)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Sums:
        counts = backend.bin_sums(weights, self._bins(backend, obs), self.p.shape[-1] + 1)[:, :-1]
        return Sums(backend.xp.sum(counts, axis=1), counts)

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        return (statistics.sums / statistics.sums.sum(axis=1, keepdims=True),)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        return (per_weight(np, statistics.sums, self.p),)

    def support(self, values: Array) -> tuple[Array, str]:
        n_symbols = self.p.shape[-1]
        inside = (values >= 0) & (values < n_symbols) & (values == np.floor(values))
        return inside, (
            f"a symbol must be a whole number from 0 to {n_symbols - 1}. "
            "Use NaN for one that is missing"
        )

    def rand(self, rng: Any, n: int) -> Array:
        p = to_numpy(self.p)
        symbols = np.cumsum(p, dtype=np.float64).searchsorted(rng.random(n), side="right")
        return np.minimum(symbols, np.flatnonzero(p)[-1])
