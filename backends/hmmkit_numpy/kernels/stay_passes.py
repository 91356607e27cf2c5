"""The recursions of a semi-Markov chain, in log space; see `hmmkit.stay_sweeps`."""

from math import exp, inf, log, nan
from typing import Any

from hmmkit.backend import Array

from . import elementary
from .compiler import kernel, within
from .simd import Vector, inlined, load, max_lanes, maximum, splat, store, sum_lanes, where
from .stay_lists import begin, prune, weigh
from .stays import (
    AT_LEAST,
    BEST,
    EXACTLY,
    LANES,
    PRUNING_INTERVAL,
    RANDOM,
    SUM,
    Chain,
    Found,
    Lists,
    Sums,
    choose,
    combine,
    exponentiate,
    first_chance,
    ratio,
)


@within
def _open(chain: Chain, found: Found, t: int, way: int) -> None:
    n_states, before = len(chain.init), found.closing[t - 1]
    for j in range(0, n_states, 4):
        first, top, sums = chain.which[t] * n_states**2 + j, splat(4, -inf), splat(4, 0.0)
        for i in range(n_states):
            top = maximum(load(4, chain.moves, 0, first + i * n_states) + before[i], top)
        if way != BEST:
            for i in range(n_states):
                sums += ratio(load(4, chain.moves, 0, first + i * n_states) + before[i] - top)
            top += elementary.log(sums)
        store(found.opening, t, j, top)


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
            begin(chain, lists, j, t, found.opening[t, j])
            found.reach[j, t] = stop - 1
        for j in range(n_states):
            if not table[j, t] < inf:
                return nan
            closed, lasting = weigh(chain, lists, j, t, int(t == stop - 1), terms)
            top, count = max(top, lasting + table[j, t]), lists.counts[j]
            total = 1.0 if way == BEST else exponentiate(terms, 0, count, closed)
            by_state[0, j], by_state[1, j], by_state[2, j] = closed, total, lasting
            if way != SUM:
                goal = closed if way == BEST else uniforms[t] * total
                chosen = choose(terms, range(count - 1, -1, -1), way, goal)
                found.lengths[j, t] = t - lists.begun[j, chosen]
            if len(alpha):
                by_state[3, j] = exponentiate(terms, 1, count, lasting)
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
    total = exponentiate(terms, 0, n_states, top)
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
    first, count = first_chance(chain, j, s), found.reach[j, s] + 1 - s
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
    total = exponentiate(terms, 0, count, top)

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
