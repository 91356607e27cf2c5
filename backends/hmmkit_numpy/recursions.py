"""The CPU kernels behind the interface of the portable recursions. They compute in float64."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from hmmkit.backend import Array
from hmmkit.distributions.moments import in_pairs
from hmmkit.memory import require_room
from hmmkit.recursions import Recursions
from hmmkit.trellis import Expectations, Stepwise, Summarize, Trellis

from .memory import aligned
from .passes import Counting, Decoding, Filtering, Likelihood, Sampling, Smoothing
from .seams import complete
from .stays import KernelStayRecursions


def _total(parts: Iterable[Any]) -> Any:
    present = [part for part in parts if part is not None]
    return in_pairs(present) if present else None


class KernelRecursions(Recursions):
    @functools.cached_property
    def semi_markov(self) -> Recursions:
        return KernelStayRecursions(self.backend)

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return complete(trellis, Likelihood())[0]

    def filter(self, trellis: Trellis) -> tuple[Array, Array]:
        alpha = self._marginals(trellis)
        return alpha, complete(trellis, Filtering(alpha))[0]

    def smooth(self, trellis: Trellis) -> tuple[Array, Array]:
        gamma = self._marginals(trellis)
        return gamma, complete(trellis, Smoothing(gamma))[0]

    def decode(self, trellis: Trellis) -> tuple[Array, Array]:
        decoding = Decoding(trellis.n_steps)
        return decoding.path, complete(trellis, decoding)[0]

    def sample(self, trellis: Trellis, uniforms: Array) -> tuple[Array, Array]:
        sampling = Sampling(uniforms)
        return sampling.path, complete(trellis, sampling)[0]

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        chain = trellis.chain
        if chain.which is None and np.ndim(chain.trans) == 3:
            return self._expect_by_step(trellis, summarize)
        shape = (trellis.n_states, trellis.n_steps)  # M-steps read one state's weights at a time
        if not summarize:
            require_room("The marginals", shape[::-1], precision=self.backend.precision)
        gamma = None if summarize else aligned(shape, self.backend.dtype).T
        loglikelihoods, parts = complete(trellis, Counting(gamma, summarize))
        firsts, counts, gradient, sums = parts[0] if len(parts) == 1 else map(_total, zip(*parts))
        return Expectations(loglikelihoods, gamma, firsts[0], counts, firsts[1], gradient, sums)

    def _expect_by_step(self, trellis: Trellis, summarize: Summarize | None) -> Expectations:
        trans = trellis.chain.trans
        counts, gradient = np.zeros((2, *trans.shape))

        def keep(steps: Array, *found: Array) -> None:
            counts[steps], gradient[steps] = found

        chain = trellis.chain._replace(trans=None, stepwise=Stepwise(trans.__getitem__, keep))
        expected = self.expect(trellis._replace(chain=chain), summarize)
        return expected._replace(transition_counts=counts, trans_gradient=gradient)

    def _marginals(self, trellis: Trellis) -> Array:
        shape, dtype = (trellis.n_steps, trellis.n_states), self.backend.dtype
        return aligned(shape, dtype) if shape[0] * shape[1] > 2**16 else np.empty(shape, dtype)
