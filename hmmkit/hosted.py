"""Another backend's arrays, run through the host's kernels where they lie in CPU memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .backend import Array, Backend
from .lanes import padded_to_a_power
from .memory import require_room
from .recursions import Recursions
from .registry import to_numpy
from .trellis import Expectations, Steps, Summarize, Trellis

STRETCH = 2**17


def _tabulated(trellis: Trellis) -> Trellis:
    """In long stretches, since each of a library's operations has a fixed cost."""
    require_room("The log-densities and marginals", (2, trellis.n_steps, trellis.n_states))
    whole = np.empty((trellis.n_states, trellis.n_steps))
    for start in range(0, trellis.n_steps, STRETCH):
        steps = slice(start, min(start + STRETCH, trellis.n_steps))
        whole[:, steps] = trellis.table(steps)
    return trellis._replace(
        table=lambda s: whole[:, s] if isinstance(s, slice) else whole.take(s, 1)
    )


class HostedRecursions(Recursions):
    """The backend builds the table, and the kernels read it on the host."""

    def __init__(self, backend: Backend, host: Backend) -> None:
        super().__init__(backend)
        self.kernels = host.recursions

    def suiting(self, semi_markov: bool) -> Recursions:
        return self

    def _kernels_for(self, trellis: Trellis) -> Recursions:
        return self.kernels.suiting(trellis.chain.stays is not None)

    def _on_host(self, trellis: Trellis) -> Trellis:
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
        return trellis._replace(chain=chain, table=partial(ask, trellis.table, 1))

    def _convert(self, results: Any) -> Any:
        """Log-likelihoods stay on the host, in float64, until they are returned to the user."""
        return self.backend.asarray(results[0]), results[1]

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return self._kernels_for(trellis).loglikelihoods(self._on_host(trellis))

    def filter(self, trellis: Trellis) -> Any:
        return self._convert(self._kernels_for(trellis).filter(self._on_host(trellis)))

    def smooth(self, trellis: Trellis) -> Any:
        return self._convert(self._kernels_for(trellis).smooth(self._on_host(trellis)))

    def decode(self, trellis: Trellis) -> Any:
        return self._convert(self._kernels_for(trellis).decode(self._on_host(trellis)))

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        return self._convert(self._kernels_for(trellis).sample(self._on_host(trellis), uniforms))

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        # The whole table is no larger than the marginals that are returned.
        expected = self._kernels_for(trellis).expect(_tabulated(self._on_host(trellis)))
        gamma = self.backend.asarray(expected.gamma)
        if summarize is None:
            return expected._replace(gamma=gamma)
        statistics = summarize(slice(0, trellis.n_steps), gamma.T)
        return expected._replace(gamma=None, statistics=statistics)
