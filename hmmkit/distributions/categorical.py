"""Symbols from a finite alphabet."""

from math import inf
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import DISTINCT_VECTOR, PROBABILITY_VECTOR, Domain
from ..logspace import log
from ..registry import owner, peek, to_numpy
from ..stable_rng import StableRNG
from .family import Scalar, Tabulator, as_integers, equal_chances
from .floors import SpreadFloor
from .moments import Sums, per_weight


class Categorical(Scalar):
    """Symbol k, counting from 0, has probability `p[k]`."""

    domains: ClassVar[dict[str, Domain]] = {"p": PROBABILITY_VECTOR}
    discrete = True
    rejects_unsupported = True
    p: Array

    def __init__(self, p: Any, *more: Any) -> None:
        """As in Julia, `p` may be a number of equally likely symbols, or be spelt out."""
        super().__init__([p, *more] if more else equal_chances(p, "Categorical's p"))

    def _bins(self, backend: Backend, obs: Array) -> Array:
        """The symbols as integers, with one extra bin for everything that is not a symbol."""
        xp, n_symbols = backend.xp, self.p.shape[-1]
        symbols = xp.astype(obs, backend.index_dtype, copy=False)
        if xp is np and symbols is obs and np.maximum.reduce(obs.view(np.uint64)) < n_symbols:
            return obs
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

    def admits(self, values: Array) -> tuple[Array, str]:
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

    def cumulative(self, stats: Any, x: Array) -> Array:
        return DiscreteNonParametric.of(np.arange(len(self.p)), self.p).cumulative(stats, x)

    def _for_moments(self, backend: Backend) -> Any:
        symbols = np.arange(np.shape(self.p)[0])
        return DiscreteNonParametric.of(symbols, self.p)._for_moments(backend)


class DiscreteNonParametric(Scalar):
    """The value `support[k]` has probability `p[k]`."""

    domains: ClassVar[dict[str, Domain]] = {"support": DISTINCT_VECTOR, "p": PROBABILITY_VECTOR}
    discrete = True
    support: Array
    p: Array

    def __init__(self, support: Any, p: Any) -> None:
        super().__init__(support, p)
        if self.support.shape != self.p.shape:
            raise ValueError(
                f"DiscreteNonParametric's support has {self.support.shape[0]} entries, but p has "
                f"{self.p.shape[0]}."
            )
        if not owner(self.support) and np.asarray(support).dtype.kind in "iu":
            self.support = as_integers(self.support)

    def _by_state(self, backend: Backend, obs: Array) -> list[tuple[Categorical, Array]]:
        """Each state, or all at once, as a Categorical. The data are its symbols, or else -1."""
        xp, x = backend.xp, backend.floats(obs)

        def symbols(support: Array) -> Array:
            order = xp.argsort(support)
            ordered = backend.take(support, order)
            places = xp.searchsorted(ordered[:-1], x + 0.0)  # Torch wants it contiguous
            return xp.where(backend.take(ordered, places) == x, backend.take(order, places), -1)

        supports = peek(self.support)
        if supports is not None and (supports == supports[0]).all():
            return [(Categorical.of(self.p), symbols(self.support[0, :]))]
        states = zip(xp.unstack(self.support), xp.unstack(self.p))
        return [(Categorical.of(p[None, :]), symbols(support)) for support, p in states]

    def tabulator(self, backend: Backend) -> Tabulator:
        def tabulate(obs: Array, has_gaps: bool) -> Array:
            states = self._by_state(backend, obs)
            return backend.xp.concat([one.tabulator(backend)(x, False) for one, x in states])

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Sums:
        rows = (
            some.statistics(backend, x, weights[i : i + some.p.shape[0], :], False)
            for i, (some, x) in enumerate(self._by_state(backend, obs))
        )
        return Sums(*map(backend.xp.concat, zip(*rows)))

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        return self.support, *Categorical.of(self.p).maximizer(statistics, floor)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        return np.zeros_like(self.support), *Categorical.of(self.p).gradient(statistics)

    def admits(self, values: Array) -> tuple[Array, str]:
        support = to_numpy(self.support)
        support = support.astype(values.dtype) if values.dtype.kind == "f" else support
        return np.isin(values, support), "it must be one of the values in support"

    def rand(self, rng: Any, n: int) -> Array:
        support, p = to_numpy(self.support), to_numpy(self.p)
        order = np.argsort(support) if isinstance(rng, StableRNG) else slice(None)  # Julia sorts
        return support[order][Categorical.of(p[order]).rand(rng, n)]

    def cumulative(self, stats: Any, x: Array) -> Array:
        order = np.argsort(self.support)
        sums = np.cumsum([0, *self.p[order]])
        return (sums / sums[-1])[self.support[order].searchsorted(x, side="right")]

    def _mean_on(self, backend: Backend) -> Array:
        return backend.xp.sum(self.p * self.support)

    def _var_on(self, backend: Backend) -> Array:
        return backend.xp.sum(self.p * (self.support - self._mean_on(backend)) ** 2)

    def _resultant_on(self, backend: Backend) -> tuple[Array, Array]:
        xp = backend.xp
        return xp.sum(self.p * xp.cos(self.support)), xp.sum(self.p * xp.sin(self.support))
