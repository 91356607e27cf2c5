"""Another backend's arrays, run through the host's kernels where they lie in CPU memory."""

from typing import Any

import numpy as np

from .backend import Array, Backend
from .lanes import padded_steps
from .recursions import Recursions
from .trellis import Chain, Expectations, Steps, Summarize, Trellis


class HostedRecursions(Recursions):
    """The backend builds each window's table, and the kernels read it without a copy."""

    def __init__(self, backend: Backend, host: Backend) -> None:
        super().__init__(backend)
        self.kernels = host.recursions

    def _on_host(self, trellis: Trellis) -> Trellis:
        backend, settings = self.backend, self.backend.untracked()

        def table(steps: Steps) -> Array:
            count = None
            if backend.compiles_by_shape:
                steps = np.arange(steps.start, steps.stop) if isinstance(steps, slice) else steps
                count = len(steps)
                steps = padded_steps(steps, 2 ** max((count - 1).bit_length(), 8))
            with settings():
                return backend.to_numpy(trellis.table(steps))[:, :count]

        chain = Chain(
            backend.to_numpy(trellis.chain.init), backend.to_numpy(trellis.chain.trans), {}
        )
        return trellis._replace(chain=chain, table=table)

    def _convert(self, results: Any) -> Any:
        """Log-likelihoods stay on the host, in float64, until they are returned to the user."""
        return self.backend.asarray(results[0]), results[1]

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return self.kernels.loglikelihoods(self._on_host(trellis))

    def filter(self, trellis: Trellis) -> Any:
        return self._convert(self.kernels.filter(self._on_host(trellis)))

    def smooth(self, trellis: Trellis) -> Any:
        return self._convert(self.kernels.smooth(self._on_host(trellis)))

    def decode(self, trellis: Trellis) -> Any:
        return self._convert(self.kernels.decode(self._on_host(trellis)))

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        return self._convert(self.kernels.sample(self._on_host(trellis), uniforms))

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        expected = self.kernels.expect(self._on_host(trellis))
        gamma = self.backend.asarray(expected.gamma)
        if summarize is None:
            return expected._replace(gamma=gamma)
        statistics = summarize(slice(0, trellis.n_steps), gamma.T)
        return expected._replace(gamma=None, statistics=statistics)
