"""Bringing the sampler to where the posterior is, before any draw is kept.

Gibbs sampling seldom splits a state, and takes thousands of sweeps to merge two that are alike.
So it starts with all the states there are, and between sweeps the redundant ones are merged.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ..analysis.starts import by_time, nearest_centers
from ..backend import Array
from .gibbs import Draw, Gibbs
from .merging import merged

N_ROUNDS = 4


def _starts(rng: np.random.Generator, gibbs: Gibbs) -> Iterator[Array]:
    """Paths that divide the steps by value, and by time, which suits states that overlap."""
    points, n_steps = gibbs.prior.coordinates(), gibbs.data.n_steps
    if points is None:
        yield np.nan_to_num(gibbs.prior.obs).astype(np.int64) % gibbs.n_states
    else:
        yield nearest_centers(rng, points, gibbs.n_states)
    yield by_time(rng, n_steps, gibbs.n_states)


def warm_up(
    rng: np.random.Generator, gibbs: Gibbs, n_sweeps: int, sweep: Callable[[Draw], Draw]
) -> Draw:
    """Two starts share `n_sweeps`, and the one of greater merit is returned."""
    finals = []
    for states in _starts(rng, gibbs):
        for _ in range(N_ROUNDS):
            draw = gibbs.start(rng, states)
            for _ in range(n_sweeps // (2 * N_ROUNDS)):
                draw = sweep(draw)
            states, score = merged(gibbs, draw.states)
        finals.append((score, states))
    return gibbs.start(rng, max(finals, key=lambda final: final[0])[1])
