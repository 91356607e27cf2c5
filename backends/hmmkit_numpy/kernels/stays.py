"""The recursions of a semi-Markov chain, in log space; see `hmmkit.stay_sweeps`.

Each state keeps a list of the steps at which its present stay may have begun. One is dropped once
a later one outweighs it whatever comes next, so long stays cost nothing unless the data hold them.
"""

from math import exp, inf, log, nan
from typing import Any

from hmmkit.backend import Array

from .compiler import kernel
from .elementary import capped_exp
from .elementary import exp as vector_exp
from .simd import load, maximum, splat, store, sum_lanes, where

NEGLIGIBLE = 50.0  # in logarithms
PRUNING_INTERVAL = 8
SUM, BEST, RANDOM = 0, 1, 2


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


@kernel
def combine(terms: Array, count: int, way: int, uniform: float) -> tuple[float, int]:
    """The log of the sum of the first `count` terms, or their largest; and one of them.

    A sum leaves them as ratios to the largest, and needs four spare places.
    """
    top, chosen = -inf, 0
    for k in range(count):
        if terms[k] > top:
            top, chosen = terms[k], k
    if way == BEST or top == -inf:
        return top, chosen
    store(terms, 0, count, splat(4, -inf))
    sums = splat(4, 0.0)
    for k in range(0, count, 4):
        logs = load(4, terms, 0, k) - top
        ratios = where(logs > -100.0, vector_exp(maximum(logs, -100.0)), 0.0)
        store(terms, 0, k, ratios)
        sums += ratios
    total = sum_lanes(sums)
    if way == RANDOM:
        running = 0.0
        for k in range(count):
            running, chosen = running + terms[k], k if terms[k] > 0 else chosen
            if running > uniform * total:
                break
    return top + log(total), chosen


@kernel
def prune(chain: Any, j: int, t: int, found: Any, live: Array, count: int) -> int:
    """Drop the outweighed among the first `count` beginnings in `live`, and count the rest.

    A stay must also be outweighed were every move certain, or a rare move's slope would suffer.
    """
    shortest, ratios, (opening, _, stays, reach, _, potential, _) = chain[7], chain[8], found
    kept = 0
    for k in range(count):
        s, m = live[k], 0
        outweighed = stays[j, s] == -inf or t - s + 1 >= chain[4].shape[2]
        while not outweighed and s + (1 << m) + shortest[j] <= t:
            later = s + (1 << m)
            margin = stays[j, s] + ratios[j, m] - stays[j, later] + NEGLIGIBLE
            outweighed = potential[s] + margin < potential[later] and (
                opening[j, s] == -inf or opening[j, s] + margin < opening[j, later]
            )
            m += 1
        if outweighed:
            stays[j, s], reach[j, s] = -inf, t
        else:
            live[kept] = s
            kept += 1
    return kept


@kernel
def forward(chain: Any, span: Any, way: int, uniforms: Array, found: Any, room: Any) -> float:
    """Run one sequence, leaving its steps of `found` as in `StaySweeps`, and score it.

    For each beginning, `stays` sums the densities since, and `reach` is the last step at which it
    was kept. `table` is left with each step's normaliser taken out.
    """
    table, log_init, log_moves, which, exactly, at_least, laws, _, _ = chain
    (opening, closing, stays, reach, lengths, potential, alpha), (terms, live, counts) = found, room
    (start, stop), n_states, score, error = span, len(log_init), 0.0, 0.0
    for j in range(n_states):
        counts[j] = 0
    for t in range(start, stop):
        top, potential[t] = -inf, 0.0 if t == start else -inf
        for j in range(n_states):
            if not table[j, t] < inf:
                return nan
            opening[j, t] = log_init[j]
            if t > start:
                for i in range(n_states):
                    terms[i] = closing[i, t - 1] + log_moves[which[t], i, j]
                opening[j, t] = combine(terms, n_states, way & BEST, 0.0)[0]
                potential[t] = max(potential[t], closing[j, t - 1])
            stays[j, t], reach[j, t], live[j, counts[j]] = 0.0, stop - 1, t
            counts[j] += 1
            for s in live[j, : counts[j]]:
                weight = opening[j, s] + stays[j, s] + at_least[laws[s], j, t - s]
                top = max(top, weight + table[j, t])
        if top == -inf:
            return -inf
        added = score + (top - error)  # Kahan's summation
        score, error = added, (added - score) - (top - error)

        chances = at_least if t == stop - 1 else exactly
        for j in range(n_states):
            table[j, t] -= top
            begun, count = live[j], counts[j]
            for k in range(count):
                s = begun[count - 1 - k]
                stays[j, s] += table[j, t]
                terms[k] = opening[j, s] + stays[j, s] + chances[laws[s], j, t - s]
            closing[j, t], chosen = combine(terms, count, way, uniforms[t])
            lengths[j, t] = t - begun[count - 1 - chosen]
            if len(alpha):
                for k, s in enumerate(begun[:count]):
                    terms[k] = opening[j, s] + stays[j, s] + at_least[laws[s], j, t - s]
                alpha[t, j] = exp(combine(terms, count, SUM, 0.0)[0])
            if (t - start) % PRUNING_INTERVAL == 0 or t - begun[0] + 1 >= exactly.shape[2]:
                counts[j] = prune(chain, j, t, found, begun, count)

    for j in range(n_states):
        terms[j] = closing[j, stop - 1]
    return score + combine(terms, n_states, way & BEST, 0.0)[0]  # type: ignore[no-any-return]


@kernel
def backward(chain: Any, span: Any, found: Any, terms: Array, ahead: Array, sums: Any) -> None:
    """After `forward`: add one sequence to gamma and to the counts."""
    table, _, log_moves, which, exactly, at_least, laws, _, _ = chain
    (opening, closing, after, reach, _, _, _), (start, stop) = found, span
    gamma, firsts, moves, rows, counts = sums
    n_states = len(table)
    for j in range(n_states):
        terms[j] = closing[j, stop - 1]
    last = combine(terms, n_states, SUM, 0.0)[0]

    for s in range(stop - 1, start - 1, -1):
        for i in range(n_states):
            after[i, s], top = -last, -inf
            if s < stop - 1:
                for j in range(n_states):
                    terms[j] = log_moves[which[s + 1], i, j] + ahead[j]
                    top = max(top, terms[j])
                after[i, s] = combine(terms, n_states, SUM, 0.0)[0]
                scale = exp(closing[i, s] + top)
                for j in range(n_states if top > -inf else 0):
                    moves[0, rows[s + 1], i, j] += scale * terms[j]
                for j in range(0, n_states, 4):
                    store(terms, 0, j, capped_exp(load(4, ahead, 0, j) + closing[i, s]))
                for j in range(n_states):
                    moves[1, rows[s + 1], i, j] += terms[j]
        for j in range(n_states):
            law, count, densities, top = laws[s], reach[j, s] + 1 - s, 0.0, -inf
            for d in range(count):
                densities += table[j, s + d]
                chance = at_least[law, j, d] if s + d == stop - 1 else exactly[law, j, d]
                terms[d] = densities + after[j, s + d] + chance
                top = max(top, terms[d])
            ahead[j] = combine(terms, count, SUM, 0.0)[0]
            if opening[j, s] + top > -600.0:
                scale, covering = exp(opening[j, s] + top), 0.0
                for d in range(count - 1, -1, -1):
                    counts[int(s + d == stop - 1), law, j, d] += scale * terms[d]
                    covering += scale * terms[d]
                    gamma[j, s + d] += covering
    for j in range(n_states):
        firsts[0, j] += exp(opening[j, start] + ahead[j])
        firsts[1, j] += exp(min(ahead[j], 690.0))


@kernel
def backtrace(
    chain: Any, span: Any, way: int, uniforms: Array, found: Any, terms: Array, path: Array
) -> None:
    log_moves, which, closing, lengths = chain[2], chain[3], found[1], found[4]
    (start, stop), t, state = span, span[1] - 1, 0
    while t >= start:
        for i in range(len(closing)):
            terms[i] = closing[i, t] + (log_moves[which[t + 1], i, state] if t < stop - 1 else 0.0)
        state = combine(terms, len(closing), way, uniforms[t])[1]
        for _ in range(lengths[state, t] + 1):
            path[t] = state
            t -= 1


@kernel
def run(
    chain: Any, bounds: Array, way: int, uniforms: Any, found: Any, room: Any, results: Any
) -> None:
    """Run the sequences between `bounds`. Results that are not wanted have no rows."""
    scores, path, ahead, sums = results
    for k in range(len(bounds) - 1):
        span = (bounds[k], bounds[k + 1])
        scores[k] = forward(chain, span, way, uniforms[1], found, room)
        if scores[k] > -inf and len(path):
            backtrace(chain, span, way, uniforms[0], found, room[0], path)
        if scores[k] > -inf and sums[0].shape[1]:
            backward(chain, span, found, room[0], ahead, sums)
