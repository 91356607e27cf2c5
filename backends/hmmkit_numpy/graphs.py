"""What follows from which moves a dense chain allows."""

import functools
from functools import cached_property

import numpy as np

from hmmkit.backend import Array
from hmmkit.sparse import Pattern
from hmmkit.trellis import Chain

MAX_CACHED_STATES = 512


class Graph(Pattern):
    def __init__(self, allowed: Array) -> None:
        super().__init__(np.append(0, allowed.sum(axis=1).cumsum()), np.nonzero(allowed)[1])
        self.allowed = allowed

    @cached_property
    def is_ergodic(self) -> bool:
        """Whether all states that outlast the start can reach each other, with no period."""
        reach = self.allowed.astype(np.float32)
        for _ in range(2 * self.n_states.bit_length()):  # to beyond N * N steps
            if reach.all():
                break
            reach = np.sign(reach @ reach)
        lasting = reach.any(axis=0)
        return bool(reach[lasting][:, lasting].all())


@functools.lru_cache(16)
def _graph(allowed: bytes, n_states: int) -> Graph:
    return Graph(np.frombuffer(allowed, bool).reshape(n_states, n_states))


def graph_of(chain: Chain) -> Graph:
    """A fit meets the same one at each iteration."""
    if "graph" not in chain.derived:
        allowed, n_states = chain.trans > 0, len(chain.trans)
        small = n_states <= MAX_CACHED_STATES
        chain.derived["graph"] = _graph(allowed.tobytes(), n_states) if small else Graph(allowed)
    return chain.derived["graph"]  # type: ignore[no-any-return]
