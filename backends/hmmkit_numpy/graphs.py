"""What follows from which moves a chain allows."""

import functools

import numpy as np

from hmmkit.backend import Array
from hmmkit.sparse import Pattern
from hmmkit.trellis import Chain

MAX_CACHED_STATES = 512
FAR = 32  # moves; probabilities underflow across such a distance, and lanes are slow to agree


def mixes_quickly(pattern: Pattern) -> bool:
    """Whether all states that outlast the start are near each other, with no period.

    Of a large chain it asks only that the first leads soon to all, and that some move goes back.
    """
    n_states = pattern.n_states
    if n_states >= FAR:
        reached = np.arange(n_states) == 0
        for _ in range(FAR - 1):
            reached[pattern.targets[reached[pattern.sources]]] = True
        if not reached.all() or n_states > MAX_CACHED_STATES:
            return bool(reached.all() and (pattern.targets < pattern.sources).any())
    reach = np.zeros((n_states, n_states), np.float32)
    reach[pattern.sources, pattern.targets] = 1
    for _ in range(2 * n_states.bit_length()):  # to beyond N * N steps
        if reach.all():
            break
        reach = np.sign(reach @ reach)
    lasting = reach.any(axis=0)
    return bool(reach[lasting][:, lasting].all())


def _pattern_of(allowed: Array) -> Pattern:
    return Pattern(np.append(0, allowed.sum(axis=1).cumsum()), np.nonzero(allowed)[1])


@functools.lru_cache(16)
def _graph(allowed: bytes, n_states: int) -> Pattern:
    return _pattern_of(np.frombuffer(allowed, bool).reshape(n_states, n_states))


def graph_of(chain: Chain) -> Pattern:
    """That of a dense chain. A fit meets the same one at each iteration."""
    if "graph" not in chain.derived:
        allowed, n_states = chain.trans > 0, len(chain.trans)
        small = n_states <= MAX_CACHED_STATES
        graph = _graph(allowed.tobytes(), n_states) if small else _pattern_of(allowed)
        chain.derived["graph"] = graph
    return chain.derived["graph"]  # type: ignore[no-any-return]
