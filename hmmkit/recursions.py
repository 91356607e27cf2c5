"""The calls that a backend's recursions answer, and their portable form."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from .backend import Array, Arrays, Backend
from .lanes import Lanes, last_steps, mark_starts, padded_steps, plan_lanes
from .logspace import best
from .memory import require_room
from .registry import to_numpy
from .sweeps import Sweeps, sparse_indices
from .trellis import Chain, Expectations, Summarize, Trellis

Job = Callable[[Backend, Lanes, Arrays], Arrays]


class Recursions:
    """Backends with kernels subclass this. Each call also gives one log-likelihood per sequence.

    For impossible data that is -inf, with alpha zero from the first impossible step on. For a
    log-density of NaN or +inf it is NaN. Other results for such sequences are unspecified.
    """

    is_opaque = False  # whether the backend's own transformations cannot see into it

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def suiting(self, semi_markov: bool) -> "Recursions":
        return self.semi_markov if semi_markov else self

    @cached_property
    def semi_markov(self) -> "Recursions":
        from .stay_sweeps import StayRecursions

        return StayRecursions(self.backend)

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return self._run(_likelihood, trellis)[0]

    def filter(self, trellis: Trellis) -> tuple[Array, Array]:
        """alpha, (T, N)."""
        loglikelihoods, alpha = self._run(_filter, trellis)
        return alpha[: trellis.n_steps, ...], loglikelihoods

    def smooth(self, trellis: Trellis) -> tuple[Array, Array]:
        """gamma, (T, N)."""
        loglikelihoods, gamma = self._run(_smooth, trellis)
        return gamma[: trellis.n_steps, ...], loglikelihoods

    def decode(self, trellis: Trellis) -> tuple[Array, Array]:
        """The most likely path, (T,); the log-likelihoods are joint with it."""
        loglikelihoods, path = self._run(_decode, trellis)
        return path[: trellis.n_steps], loglikelihoods

    def sample(self, trellis: Trellis, uniforms: Array) -> tuple[Array, Array]:
        """A path from the posterior, (T,), drawn backwards with one NumPy uniform for each step.

        Each state is the first whose running sum of probabilities, given the next, exceeds it.
        """
        loglikelihoods, path = self._run(_sample, trellis, uniforms)
        return path[: trellis.n_steps], loglikelihoods

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        return self.conclude(trellis, Expectations(*self._run(_expect, trellis)), summarize)

    def conclude(
        self, trellis: Trellis, found: Expectations, summarize: Summarize | None
    ) -> Expectations:
        """From results for each step, which may be padded, to those that were asked for."""
        chain, n_steps = trellis.chain, trellis.n_steps
        moves = [found.transition_counts, found.trans_gradient]
        if moves[0].ndim == 3:
            moves = [array[: trellis.n_steps, ...] for array in moves]
        if chain.stepwise is not None:
            moves = [chain.stepwise.tally(np.arange(n_steps), *map(to_numpy, moves)), None]
        elif chain.which is not None:
            moves = [self._by_matrix(array, chain) for array in moves]
        found = found._replace(transition_counts=moves[0], trans_gradient=moves[1])
        if summarize is None:
            return found._replace(gamma=found.gamma[: trellis.n_steps, ...])
        size = found.gamma.shape[0] if self.backend.compiles_by_shape else n_steps
        steps = padded_steps(np.arange(n_steps), size) if size > n_steps else slice(0, n_steps)
        statistics = summarize(steps, found.gamma[:size, ...].T)
        return found._replace(gamma=None, statistics=statistics)

    def _by_matrix(self, by_step: Array, chain: Chain) -> Array:
        backend, xp, shape = self.backend, self.backend.xp, chain.trans.shape
        entries = xp.reshape(by_step, (by_step.shape[0], -1)).T
        return xp.reshape(
            backend.bin_sums(entries, backend.asarray(chain.which), shape[0]).T, shape
        )

    def arrays(self, trellis: Trellis, size: int) -> Arrays:
        """`init`, `trans`, the table and the marks of starts, padded to `size` steps."""
        if self.backend.on_cpu:  # an accelerator refuses for itself
            require_room(
                "The log-densities", (size, trellis.n_states), precision=self.backend.precision
            )
        backend, chain = self.backend, trellis.chain.whole(trellis.n_steps)
        steps, trans = padded_steps(np.arange(trellis.n_steps), size), chain.trans
        if trans.ndim == 3:
            trans = backend.take(trans, steps if chain.which is None else chain.which[steps])
        if backend.compiles_by_shape or (trellis.any_order and backend.on_cpu):
            table = trellis.table(steps)
        else:
            table, xp = trellis.table(slice(0, trellis.n_steps)), backend.xp
            padding = xp.broadcast_to(table[:, -1:], (table.shape[0], size - trellis.n_steps))
            table = xp.concat([table, padding], axis=1)
        marks = backend.asarray(mark_starts(trellis.seq_ends, trellis.n_steps, size))
        return chain.init, trans, backend.floats(table), marks

    def _run(self, job: Job, trellis: Trellis, *per_step: Array) -> Arrays:
        backend, seq_ends, pattern = self.backend, trellis.seq_ends, trellis.chain.pattern
        known = isinstance(seq_ends, np.ndarray)
        longest = int(np.diff(seq_ends, prepend=0).max()) if known else trellis.n_steps
        lanes = plan_lanes(trellis.n_steps, longest, trellis.n_states)
        others = [padded_steps(array, lanes.size) for array in per_step]
        others[:0] = sparse_indices(pattern) if pattern else ()
        arrays = (*self.arrays(trellis, lanes.size), *map(backend.asarray, others))
        running, *results = backend.compile(job)(backend, lanes, arrays)
        return backend.take(running, last_steps(seq_ends)), *results


def _results(sweeps: Sweeps, *folded: Array) -> Arrays:
    return sweeps.running_loglikelihoods(), *(sweeps.lanes.unfold(sweeps.xp, a) for a in folded)


def _likelihood(backend: Backend, lanes: Lanes, arrays: Arrays) -> Arrays:
    return _results(Sweeps(backend, lanes, arrays))


def _filter(backend: Backend, lanes: Lanes, arrays: Arrays) -> Arrays:
    sweeps = Sweeps(backend, lanes, arrays)
    return _results(sweeps, backend.xp.exp(sweeps.log_alpha))


def _smooth(backend: Backend, lanes: Lanes, arrays: Arrays) -> Arrays:
    sweeps = Sweeps(backend, lanes, arrays)
    return _results(sweeps, backend.xp.exp(sweeps.forward + sweeps.log_weights()))


def _decode(backend: Backend, lanes: Lanes, arrays: Arrays) -> Arrays:
    sweeps = Sweeps(backend, lanes, arrays, best)
    return _results(sweeps, sweeps.backtrace())


def _sample(backend: Backend, lanes: Lanes, arrays: Arrays) -> Arrays:
    sweeps = Sweeps(backend, lanes, arrays[:-1])
    return _results(sweeps, sweeps.backtrace(lanes.fold(backend.xp, arrays[-1])))


def _expect(backend: Backend, lanes: Lanes, arrays: Arrays) -> Arrays:
    sweeps = Sweeps(backend, lanes, arrays)
    log_weights = sweeps.log_weights()
    gamma = backend.xp.exp(sweeps.forward + log_weights)
    return *_results(sweeps, gamma), *sweeps.count(log_weights)
