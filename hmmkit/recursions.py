"""The calls that a backend's recursions answer, and their portable form."""

from collections.abc import Callable

import numpy as np

from .backend import Array, Arrays, Backend
from .lanes import Lanes, mark_starts, padded_steps, plan_lanes
from .logspace import best
from .sweeps import Sweeps
from .trellis import Expectations, Summarize, Trellis


class Recursions:
    """Backends with kernels subclass this. Each call also gives one log-likelihood per sequence.

    For impossible data that is -inf, with alpha zero from the first impossible step on. For a
    log-density of NaN or +inf it is NaN. Other results for such sequences are unspecified.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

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
        loglikelihoods, gamma, *counts = self._run(_expect, trellis)
        if summarize is None:
            return Expectations(loglikelihoods, gamma[: trellis.n_steps, ...], *counts)
        steps = padded_steps(np.arange(trellis.n_steps), gamma.shape[0])
        return Expectations(loglikelihoods, None, *counts)._replace(
            statistics=summarize(steps, gamma.T)
        )

    def pairwise(self, trellis: Trellis) -> Array:
        """xi, (T, N, N): the probability of i at t and j at t + 1; zero at a sequence's end."""
        return self._run(_pairwise, trellis)[1][: trellis.n_steps, ...]

    def _run(
        self, job: Callable[[Backend, Lanes, Arrays], Arrays], trellis: Trellis, *per_step: Array
    ) -> Arrays:
        backend, seq_ends = self.backend, trellis.seq_ends
        known = isinstance(seq_ends, np.ndarray)
        longest = int(np.diff(seq_ends, prepend=0).max()) if known else trellis.n_steps
        lanes = plan_lanes(trellis.n_steps, longest, trellis.n_states)
        steps = padded_steps(np.arange(trellis.n_steps), lanes.size)
        if trellis.any_order or backend.compiles_by_shape:
            table = trellis.table(steps)
        else:
            table = backend.take(trellis.table(slice(0, trellis.n_steps)), steps, axis=1)
        marks = backend.asarray(mark_starts(seq_ends, trellis.n_steps, lanes.size))
        arrays = (trellis.chain.init, trellis.chain.trans, backend.floats(table), marks)
        others = (backend.asarray(array[steps]) for array in per_step)
        running, *results = backend.compile(job)(backend, lanes, (*arrays, *others))
        return backend.take(running, seq_ends - 1), *results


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


def _pairwise(backend: Backend, lanes: Lanes, arrays: Arrays) -> Arrays:
    sweeps = Sweeps(backend, lanes, arrays)
    after = sweeps.next_weights(sweeps.log_weights())[..., None, :]
    return _results(sweeps, backend.xp.exp(sweeps.log_alpha[..., None] + sweeps.log_trans + after))
