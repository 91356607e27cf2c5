"""The recursions of a semi-Markov chain, in log space; see `hmmkit.stay_sweeps`.

Each state keeps a list of the steps at which its present stay may have begun. One is dropped once
a later one outweighs it whatever comes next, so long stays cost nothing unless the data hold them.
"""

from math import exp, inf, log, nan
from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array

from . import elementary
from .compiler import kernel, within
from .simd import Vector, inlined, load, max_lanes, maximum, splat, store, sum_lanes, take, where

NEGLIGIBLE = 50.0  # in logarithms
PRUNING_INTERVAL = 16
SPARE = PRUNING_INTERVAL + 4  # after a row: for stays that await pruning, and for a whole vector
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
    for_slopes: bool


class Found(NamedTuple):
    """By state and step. The first two are by step and state, and are as in `StaySweeps`."""

    opening: Array
    closing: Array
    table: Array  # `forward` takes each step's normaliser out of it
    since: Array  # the sum of the table from a beginning on, and later from a step up to an end
    reach: Array  # the last step at which a beginning was kept
    lengths: Array  # for a path: that of the stay which ends here, less one
    potential: Array  # by step alone: what `opening` would be, were every move certain


class Lists(NamedTuple):
    """The beginnings that each state keeps, oldest first."""

    counts: Array
    begun: Array
    opened: Array  # their entries of `opening` and `since`
    since: Array
    places: Array  # flat; with a step added, each is that of its stay in `chances`


class Sums(NamedTuple):
    """Those that are not wanted have no rows."""

    gamma: Array
    after: Array  # room for the log-density of all that follows the end of a stay
    firsts: Array
    moves: Array  # counts, and then perhaps the gradient
    rows: Array  # where in those each step's move is added
    stays: Array  # like `chances`


@kernel
def bound_ratios(most: Array, least: Array, shortest: Array, room: Array, ratios: Array) -> None:
    """Raise `ratios[i, m]` to the most that being 2**m steps longer adds to a log-probability.

    `most` and `least` are over the laws. It holds for stays of more than `shortest[i]` steps.
    """
    for i in range(len(most)):
        for m in range(ratios.shape[1]):
            gap, best = 1 << m, splat(8, ratios[i, m])
            stop = most.shape[1] - gap
            for d in range(shortest[i], stop - 7, 8):
                best = maximum(load(8, most, i, d + gap) - load(8, least, i, d), best)
            store(room, 0, 0, best)
            for k in range(8):
                ratios[i, m] = max(ratios[i, m], room[k])
            for d in range(max(stop - 8, shortest[i]), stop):
                if most[i, d + gap] - least[i, d] > ratios[i, m]:
                    ratios[i, m] = most[i, d + gap] - least[i, d]


@inlined
def _ratio(logs: Vector) -> Any:
    """Zero if it is negligible, or NaN."""
    return where(logs > -100.0, elementary.exp(maximum(logs, -100.0)), 0.0)


@within
def _exponentiate(terms: Array, row: int, count: int, top: float) -> Any:
    """Turn terms that are padded with -inf into ratios to the largest, and return their sum."""
    sums = splat(4, 0.0)
    for k in range(0, count, 4):
        ratios = _ratio(load(4, terms, row, k) - top)
        store(terms, row, k, ratios)
        sums += ratios
    return sum_lanes(sums)


@within
def _choose(terms: Array, order: range, way: int, goal: float) -> int:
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
        return top, _choose(terms, range(count), way, top)
    total = _exponentiate(terms, 0, count, top)
    return top + log(total), _choose(terms, range(count), way, uniform * total)


@within
def _first_chance(chain: Chain, state: int, step: int) -> Any:
    return (chain.laws[step] * len(chain.init) + state) * (chain.n_lengths + SPARE)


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
def _open(chain: Chain, found: Found, t: int, way: int) -> None:
    n_states, before = len(chain.init), found.closing[t - 1]
    for j in range(0, n_states, 4):
        first, top, sums = chain.which[t] * n_states**2 + j, splat(4, -inf), splat(4, 0.0)
        for i in range(n_states):
            top = maximum(load(4, chain.moves, 0, first + i * n_states) + before[i], top)
        if way != BEST:
            for i in range(n_states):
                sums += _ratio(load(4, chain.moves, 0, first + i * n_states) + before[i] - top)
            top += elementary.log(sums)
        store(found.opening, t, j, top)


@within
def _begin(chain: Chain, lists: Lists, j: int, t: int, opening: float) -> None:
    count = lists.counts[j]
    store(lists.opened, j, count, where(load(4, LANES, 0, 0) < 1.0, opening, -inf))
    store(lists.since, j, count, splat(4, 0.0))
    first, place = np.uint64(j * lists.begun.shape[1] + count), _first_chance(chain, j, t) - t
    for k in range(4):
        lists.places[first + np.uint64(k)] = place
    lists.begun[j, count], lists.counts[j] = t, count + 1


@within
def _weigh(chain: Chain, lists: Lists, j: int, t: int, ending: int, terms: Array) -> Any:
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


@kernel
def forward(
    chain: Chain,
    span: Any,
    way: int,
    uniforms: Array,
    found: Found,
    lists: Lists,
    room: Any,
    alpha: Array,
) -> float:
    """Run one sequence, and score it. `alpha`, if it has rows, is left unnormalised.

    The rows of `by_state` hold each largest weight and sum of ratios, for stays that end and for
    those that last, and then the densities. Past the last state they stay -inf.
    """
    (start, stop), (terms, by_state), table = span, room, found.table
    n_states, score, error, potential = len(chain.init), 0.0, 0.0, 0.0
    for j in range(n_states):
        lists.counts[j], found.opening[start, j] = 0, chain.init[j]
    for t in range(start, stop):
        if t > start:
            _open(chain, found, t, way)
        top, found.potential[t] = -inf, potential
        for j in range(n_states):
            _begin(chain, lists, j, t, found.opening[t, j])
            found.reach[j, t] = stop - 1
        for j in range(n_states):
            if not table[j, t] < inf:
                return nan
            closed, lasting = _weigh(chain, lists, j, t, int(t == stop - 1), terms)
            top, count = max(top, lasting + table[j, t]), lists.counts[j]
            total = 1.0 if way == BEST else _exponentiate(terms, 0, count, closed)
            by_state[0, j], by_state[1, j], by_state[2, j] = closed, total, lasting
            if way != SUM:
                goal = closed if way == BEST else uniforms[t] * total
                chosen = _choose(terms, range(count - 1, -1, -1), way, goal)
                found.lengths[j, t] = t - lists.begun[j, chosen]
            if len(alpha):
                by_state[3, j] = _exponentiate(terms, 1, count, lasting)
        if top == -inf:
            return -inf
        added = score + (top - error)  # Kahan's summation
        score, error = added, (added - score) - (top - error)

        for j in range(n_states):
            table[j, t] = by_state[4, j] = density = table[j, t] - top
            for k in range(0, lists.counts[j], 4):
                store(lists.since, j, k, load(4, lists.since, j, k) + density)
            if (t - start + 1) % PRUNING_INTERVAL == 0:
                prune(chain, j, t, found, lists)
        highest = splat(4, -inf)
        for j in range(0, n_states, 4):
            densities = load(4, by_state, 4, j)
            closing = load(4, by_state, 0, j) + densities
            if way != BEST:
                closing += elementary.log(load(4, by_state, 1, j))
            store(found.closing, t, j, closing)
            highest = maximum(closing, highest)
            if len(alpha):
                scale = elementary.exp(load(4, by_state, 2, j) + densities)
                store(alpha, t, j, scale * load(4, by_state, 3, j))
        potential = max_lanes(highest)
    return score + _last(found, stop, terms, way & BEST)  # type: ignore[no-any-return]


@within
def _last(found: Found, stop: int, terms: Array, way: int) -> Any:
    for j in range(len(found.table)):
        terms[0, j] = found.closing[stop - 1, j]
    return combine(terms, len(found.table), way, 0.0)[0]


@within
def _leave(chain: Chain, i: int, s: int, closing: float, room: Any, sums: Sums) -> Any:
    """The log-density of all that follows a stay which ends at s. Its moves are counted."""
    (terms, ahead), n_states, highest = room, len(chain.init), splat(4, -inf)
    for j in range(0, n_states, 4):
        onward = load(4, chain.moves, 0, (chain.which[s + 1] * n_states + i) * n_states + j)
        onward += load(4, ahead, 0, j)
        store(terms, 0, j, onward)
        highest = maximum(onward, highest)
        if len(sums.moves) > 1:
            store(terms, 1, j, elementary.capped_exp(load(4, ahead, 0, j) + closing))
    top = max_lanes(highest)
    total = _exponentiate(terms, 0, n_states, top)
    for kind in range(len(sums.moves)):
        scale, row = 1.0 if kind else exp(closing + top), sums.moves[kind, sums.rows[s + 1], i]
        for j in range(n_states):
            row[j] += scale * terms[kind, j]
    return top + log(total)


@inlined
def _tail_sums(x: Vector) -> Any:
    x = x + x.shifted(1)
    return x + x.shifted(2)


@within
def _sum_from(found: Found, j: int, s: int, summed: int) -> None:
    """Make `since` run from s to each end within reach. It ran from s + 1, as far as `summed`."""
    since, table, reach = found.since, found.table, found.reach[j, s]
    for end in range(s + 1, min(summed, reach) + 1, 4):
        store(since, j, end, load(4, since, j, end) + table[j, s])
    since[j, s] = table[j, s]
    for end in range(max(summed, s) + 1, reach + 1):
        since[j, end] = since[j, end - 1] + table[j, end]


@within
def _enter(chain: Chain, j: int, s: int, stop: int, found: Found, terms: Array, sums: Sums) -> Any:
    """The log-density of a stay that begins at s and of all that follows. Those are counted."""
    first, count = _first_chance(chain, j, s), found.reach[j, s] + 1 - s
    is_cut, highest = s + count == stop, splat(4, -inf)
    for d in range(0, count, 4):
        weights = load(4, found.since, j, s + d) + load(4, sums.after, j, s + d)
        weights += load(4, chain.chances, EXACTLY, first + d)
        weights = where(load(4, LANES, 0, 0) < float(count - is_cut - d), weights, -inf)
        store(terms, 0, d, weights)
        highest = maximum(weights, highest)
    top, last = max_lanes(highest), count - 1
    if is_cut:
        weight = found.since[j, s + last] + sums.after[j, s + last]
        terms[0, last] = weight + chain.chances[AT_LEAST, first + last]
        top = max(top, terms[0, last])
    total = _exponentiate(terms, 0, count, top)

    if found.opening[s, j] + top > -600.0:
        scale, covering = exp(found.opening[s, j] + top), 0.0
        for d in range(last & -4, -1, -4):
            chances = load(4, terms, 0, d) * scale
            gamma = load(4, sums.gamma, j, s + d) + (_tail_sums(chances) + covering)
            store(sums.gamma, j, s + d, gamma)
            covering += sum_lanes(chances)
        if len(sums.stays) and is_cut:
            sums.stays[AT_LEAST, first + last] += scale * terms[0, last]
            terms[0, last] = 0.0
        for d in range(0, count if len(sums.stays) else 0, 4):
            counted = load(4, sums.stays, EXACTLY, first + d) + load(4, terms, 0, d) * scale
            store(sums.stays, EXACTLY, first + d, counted)
    return top + log(total)


@kernel
def backward(chain: Chain, span: Any, found: Found, room: Any, sums: Sums) -> None:
    """After `forward`: add one sequence to gamma and to the counts."""
    (start, stop), (terms, ahead), n_states = span, room, len(chain.init)
    last = _last(found, stop, terms, SUM)
    for s in range(stop - 1, start - 1, -1):
        for i in range(n_states):
            if s == stop - 1:
                sums.after[i, s] = -last
            else:
                sums.after[i, s] = _leave(chain, i, s, found.closing[s, i], room, sums)
            _sum_from(found, i, s, s if s == stop - 1 else found.reach[i, s + 1])
        for j in range(n_states):
            ahead[0, j] = _enter(chain, j, s, stop, found, terms, sums)
    for j in range(n_states):
        sums.firsts[0, j] += exp(chain.init[j] + ahead[0, j])
        sums.firsts[1, j] += exp(min(ahead[0, j], elementary.CAP))


@kernel
def backtrace(
    chain: Chain, span: Any, way: int, uniforms: Array, found: Found, terms: Array, path: Array
) -> None:
    (start, stop), t, state, n_states = span, span[1] - 1, 0, len(chain.init)
    while t >= start:
        for i in range(n_states):
            terms[0, i] = found.closing[t, i]
            if t < stop - 1:
                terms[0, i] += chain.moves[(chain.which[t + 1] * n_states + i) * n_states + state]
        state = combine(terms, n_states, way, uniforms[t] if way == RANDOM else 0.0)[1]
        for _ in range(found.lengths[state, t] + 1):
            path[t] = state
            t -= 1


@kernel
def run(
    chain: Chain,
    bounds: Array,
    way: int,
    uniforms: Any,
    found: Found,
    lists: Lists,
    room: Any,
    results: Any,
) -> None:
    """Run the sequences between `bounds`. Results that are not wanted have no rows."""
    scores, alpha, path, sums = results
    for k in range(len(bounds) - 1):
        span = (bounds[k], bounds[k + 1])
        scores[k] = forward(chain, span, way, uniforms[1], found, lists, room, alpha)
        if scores[k] > -inf and len(path):
            backtrace(chain, span, way, uniforms[0], found, room[0], path)
        if scores[k] > -inf and len(sums.gamma):
            backward(chain, span, found, room, sums)
