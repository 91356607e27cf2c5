"""Another backend's arrays, run through the host's kernels where they lie in CPU memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .backend import Array, Backend
from .lanes import padded_to_a_power
from .recursions import Recursions
from .registry import to_numpy
from .trellis import Expectations, Steps, Summarize, Trellis

STRETCH = 2**17


def _tabulated(table: Callable[[Steps], Array], trellis: Trellis) -> Callable[[Steps], Array]:
    """In long stretches, since each of a library's operations has a fixed cost."""
    whole = np.empty((trellis.n_states, trellis.n_steps))
    for start in range(0, trellis.n_steps, STRETCH):
        steps = slice(start, min(start + STRETCH, trellis.n_steps))
        whole[:, steps] = table(steps)
    return lambda steps: whole[:, steps] if isinstance(steps, slice) else whole.take(steps, 1)


class HostedRecursions(Recursions):
    """The backend builds the table, and the kernels read it on the host."""

    def __init__(self, backend: Backend, host: Backend) -> None:
        super().__init__(backend)
        self.kernels = host.recursions

    def suiting(self, semi_markov: bool) -> Recursions:
        return self

    def _run_on_host(self, name: str, trellis: Trellis, *others: Any) -> Any:
        backend, chain = self.backend, trellis.chain
        settings, stepwise = backend.untracked(), chain.stepwise

        def ask(function: Callable[[Steps], Array], axis: int, steps: Steps) -> Array:
            count = None
            if backend.compiles_by_shape:
                steps = np.arange(steps.start, steps.stop) if isinstance(steps, slice) else steps
                count = len(steps)
                steps = padded_to_a_power(steps)
            with settings():
                return to_numpy(function(steps))[(slice(None),) * axis + (slice(count),)]

        chain = chain.with_arrays(*(a if a is None else to_numpy(a) for a in chain.arrays))
        if stepwise is not None:
            matrices = partial(ask, stepwise.matrices, 0)
            chain = chain._replace(stepwise=stepwise._replace(matrices=matrices))
        table: Callable[[Steps], Array] = partial(ask, trellis.table, 1)
        if name == "expect":  # which returns marginals of the same size anyway
            table = _tabulated(table, trellis)
        on_host = trellis._replace(chain=chain, table=table)
        return getattr(self.kernels.suiting(chain.stays is not None), name)(on_host, *others)

    def _convert(self, results: Any) -> Any:
        """Log-likelihoods stay on the host, in float64, until they are returned to the user."""
        return self.backend.asarray(results[0]), results[1]

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return self._run_on_host("loglikelihoods", trellis)

    def filter(self, trellis: Trellis) -> Any:
        return self._convert(self._run_on_host("filter", trellis))

    def smooth(self, trellis: Trellis) -> Any:
        return self._convert(self._run_on_host("smooth", trellis))

    def decode(self, trellis: Trellis) -> Any:
        return self._convert(self._run_on_host("decode", trellis))

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        return self._convert(self._run_on_host("sample", trellis, uniforms))

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        expected: Expectations = self._run_on_host("expect", trellis)
        gamma = self.backend.asarray(expected.gamma)
        if summarize is None:
            return expected._replace(gamma=gamma)
        statistics = summarize(slice(0, trellis.n_steps), gamma.T)
        return expected._replace(gamma=None, statistics=statistics)
