"""What the semi-Markov kernels share: their arrays, and sums of logarithms."""

from math import inf, log
from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array

from . import elementary
from .compiler import kernel, within
from .simd import Vector, inlined, load, maximum, splat, store, sum_lanes, where

PRUNING_INTERVAL, TRIMMING_INTERVAL = 16, 8
SPARE = PRUNING_INTERVAL + 4  # after a row: for stays that await pruning, and for a whole vector
BLOCK = 128  # steps; a pass can pause after each block, and a stay that spans three is long
SUM, BEST, RANDOM = 0, 1, 2
EXACTLY, AT_LEAST = 0, 1
LANES = np.arange(4.0)


class Chain(NamedTuple):
    """In logarithms. `moves` and the two rows of `chances` are flat, and end in spare places."""

    init: Array
    moves: Array  # as (matrices, N, N)
    which: Array  # the matrix that leads into each step
    chances: Array  # as (2, laws, N, `n_lengths + SPARE`), of `EXACTLY` and `AT_LEAST` each length
    laws: Array  # that of a stay which begins at each step
    n_lengths: int
    shortest: Array  # these two are from `bound_ratios`
    ratios: Array


class Found(NamedTuple):
    """By state and step. The first two are by step and state, and are as in `StaySweeps`."""

    opening: Array
    closing: Array
    table: Array  # `forward` takes each step's normaliser out of it
    since: Array  # room for the weights of starts while pruning, and then for those of ends
    lengths: Array  # for a path: that of the stay which ends here, less one, or -1 if it is long


class Lists(NamedTuple):
    """The beginnings that each state keeps, oldest first."""

    counts: Array
    begun: Array
    opened: Array  # their entries of `opening` and `since`
    since: Array
    places: Array  # flat; with a step added, each is that of its stay in `chances`


class Progress(NamedTuple):
    """What a run needs in order to resume."""

    position: Array  # the sequence, and its blocks that are done, forwards and then backwards
    running: Array  # the score, and its rounding error
    work: Array  # by state: the stays that have been weighed in this sequence
    remaining: Array  # by state, backwards: the weight of a stay that the sequence's end cuts short
    reach: Array  # by state, backwards: the last step at which a stay may still end


class LongStays(NamedTuple):
    """For the states that leave their long stays to `hmmkit_numpy.long_stays`."""

    states: Array  # a mask
    weights: Array  # (2, N, `BLOCK`): of `EXACTLY` and `AT_LEAST`, without this block's densities
    since: Array  # by state: the sum of those densities so far


class Sums(NamedTuple):
    """Those that are not wanted have no rows."""

    gamma: Array
    after: Array  # room for the log-density of all that follows the end of a stay
    cut: Array  # room for the probability that the last stay begins at each step
    firsts: Array
    moves: Array  # counts, and then perhaps the gradient
    rows: Array  # where in those each step's move is added
    stays: Array  # like `chances`


@inlined
def ratio(logs: Vector) -> Any:
    """Zero if it is negligible, or NaN."""
    return where(logs > -100.0, elementary.exp(maximum(logs, -100.0)), 0.0)


@within
def exponentiate(terms: Array, row: int, count: int, top: float) -> Any:
    """Turn terms that are padded with -inf into ratios to the largest, and return their sum."""
    sums = splat(4, 0.0)
    for k in range(0, count, 4):
        ratios = ratio(load(4, terms, row, k) - top)
        store(terms, row, k, ratios)
        sums += ratios
    return sum_lanes(sums)


@within
def choose(terms: Array, order: range, way: int, goal: float) -> int:
    """The first in row 0 that reaches `goal`, or at which the ratios so far sum to more."""
    running, chosen = 0.0, order.start
    for k in order:
        if way == BEST:
            if terms[0, k] >= goal:
                return k
        elif terms[0, k] > 0:
            running, chosen = running + terms[0, k], k
            if running > goal:
                break
    return chosen


@kernel
def combine(terms: Array, count: int, way: int, uniform: float) -> tuple[float, int]:
    """The log of the sum of the first `count` in row 0, or their largest; and one of them."""
    store(terms, 0, count, splat(4, -inf))
    top = -inf
    for k in range(count):
        top = max(top, terms[0, k])
    if way == BEST:
        return top, choose(terms, range(count), way, top)
    total = exponentiate(terms, 0, count, top)
    return top + log(total), choose(terms, range(count), way, uniform * total)


@within
def first_chance(chain: Chain, state: int, step: int) -> Any:
    return (chain.laws[step] * len(chain.init) + state) * (chain.n_lengths + SPARE)
