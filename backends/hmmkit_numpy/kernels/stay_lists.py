"""Each state keeps a list of the steps at which its present stay may have begun.

One is dropped once a later one outweighs it whatever comes next, so long stays cost nothing unless
the data hold them.
"""

from math import inf
from typing import Any

import numpy as np

from hmmkit.backend import Array

from .compiler import kernel, within
from .simd import load, max_lanes, maximum, splat, store, take, where
from .stays import AT_LEAST, LANES, Chain, Found, Lists, first_chance

NEGLIGIBLE = 50.0  # in logarithms


@kernel
def bound_ratios(most: Array, least: Array, shortest: Array, ratios: Array) -> None:
    """Raise `ratios[i, m]` to the most that being 2**m steps longer adds to a log-probability.

    `most` and `least` are over the laws. It holds for stays of more than `shortest[i]` steps.
    """
    for i in range(len(most)):
        for m in range(ratios.shape[1]):
            gap, best = 1 << m, splat(8, ratios[i, m])
            stop = most.shape[1] - gap
            for d in range(shortest[i], stop - 7, 8):
                best = maximum(load(8, most, i, d + gap) - load(8, least, i, d), best)
            ratios[i, m] = max_lanes(best)
            for d in range(max(stop - 8, shortest[i]), stop):
                if most[i, d + gap] - least[i, d] > ratios[i, m]:
                    ratios[i, m] = most[i, d + gap] - least[i, d]


@kernel
def prune(chain: Chain, j: int, t: int, found: Found, lists: Lists) -> None:
    """A stay must also be outweighed were every move certain, or a rare move would be miscounted.

    The slope of an impossible move takes in stays that begin where no real one can end.
    """
    opening, potential = found.opening, found.potential
    since, begun = found.since[j], lists.begun[j]
    kept, latest, first = 0, t - chain.shortest[j], j * len(begun)
    for k in range(lists.counts[j]):
        since[begun[k]] = lists.since[j, k]
    for k in range(lists.counts[j]):
        s, m = begun[k], 0
        most = max(potential[s], 0.0) if chain.for_slopes else potential[s]
        outweighed = since[s] == -inf or t - s + 1 >= chain.n_lengths
        while not outweighed and s + (1 << m) <= latest:
            later = np.uint64(s + (1 << m))
            margin = since[s] + chain.ratios[j, m] - since[later] + NEGLIGIBLE
            outweighed = most + margin < potential[later] and (
                opening[s, j] == -inf or opening[s, j] + margin < opening[later, j]
            )
            m += 1
        if outweighed:
            since[s], found.reach[j, s] = -inf, t
        else:
            begun[kept], lists.places[first + kept] = s, lists.places[first + k]
            lists.opened[j, kept], lists.since[j, kept] = lists.opened[j, k], since[s]
            kept += 1
    lists.counts[j] = kept


@within
def begin(chain: Chain, lists: Lists, j: int, t: int, opening: float) -> None:
    count = lists.counts[j]
    store(lists.opened, j, count, where(load(4, LANES, 0, 0) < 1.0, opening, -inf))
    store(lists.since, j, count, splat(4, 0.0))
    first, place = np.uint64(j * lists.begun.shape[1] + count), first_chance(chain, j, t) - t
    for k in range(4):
        lists.places[first + np.uint64(k)] = place
    lists.begun[j, count], lists.counts[j] = t, count + 1


@within
def weigh(chain: Chain, lists: Lists, j: int, t: int, ending: int, terms: Array) -> Any:
    """Each stay's weight if it ends at t, and if it lasts till then; and the largest of each."""
    closed = lasting = splat(4, -inf)
    for k in range(0, lists.counts[j], 4):
        weights = load(4, lists.opened, j, k) + load(4, lists.since, j, k)
        four = j * lists.begun.shape[1] + k
        ended = weights + take(chain.chances, ending, t, lists.places, four)
        weights += take(chain.chances, AT_LEAST, t, lists.places, four)
        store(terms, 0, k, ended)
        store(terms, 1, k, weights)
        closed, lasting = maximum(ended, closed), maximum(weights, lasting)
    return max_lanes(closed), max_lanes(lasting)
