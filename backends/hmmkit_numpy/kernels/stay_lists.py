"""Each state keeps a list of the steps at which its present stay may have begun.

One is dropped once a later one outweighs it whatever comes next, so long stays cost nothing unless
the data hold them. Backwards, ends are dropped likewise. Neither pass relies on the other, so even
the weight of a future that no real path reaches is right, as a gradient at zero needs.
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
def prune(chain: Chain, j: int, t: int, oldest: int, found: Found, lists: Lists) -> None:
    """Drop the starts that are outweighed, and those before `oldest`."""
    weights, begun = found.since[j], lists.begun[j]
    kept, latest, first = 0, t - chain.shortest[j], j * len(begun)
    for k in range(lists.counts[j]):
        weights[begun[k]] = lists.opened[j, k] + lists.since[j, k]
    for k in range(lists.counts[j]):
        s, m = begun[k], 0
        outweighed = weights[s] == -inf or s < oldest
        while not outweighed and s + (1 << m) <= latest:
            later = np.uint64(s + (1 << m))
            outweighed = weights[s] + chain.ratios[j, m] + NEGLIGIBLE < weights[later]
            m += 1
        if outweighed:
            weights[s] = -inf
        else:
            begun[kept], lists.places[first + kept] = s, lists.places[first + k]
            lists.opened[j, kept], lists.since[j, kept] = lists.opened[j, k], lists.since[j, k]
            kept += 1
    lists.counts[j] = kept


@kernel
def trim(chain: Chain, j: int, s: int, reach: int, weights: Array) -> int:
    """The last end that no earlier one outweighs, for stays that begin at s or before."""
    while reach > s:
        outweighed, m = weights[reach] == -inf, 0
        while not outweighed and reach - (1 << m) >= s + chain.shortest[j]:
            earlier = np.uint64(reach - (1 << m))
            outweighed = weights[reach] + chain.ratios[j, m] + NEGLIGIBLE < weights[earlier]
            m += 1
        if not outweighed:
            break
        reach -= 1
    return reach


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
