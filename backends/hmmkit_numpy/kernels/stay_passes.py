"""The recursions of a semi-Markov chain, in log space; see `hmmkit.stay_sweeps`."""

from math import exp, inf, log, nan
from typing import Any

from hmmkit.backend import Array

from . import elementary
from .compiler import kernel, within
from .simd import Vector, inlined, load, max_lanes, maximum, splat, store, sum_lanes, where
from .stay_lists import begin, prune, trim, weigh
from .stays import (
    AT_LEAST,
    BEST,
    BLOCK,
    EXACTLY,
    LANES,
    PRUNING_INTERVAL,
    RANDOM,
    SUM,
    TRIMMING_INTERVAL,
    Chain,
    Found,
    Lists,
    LongStays,
    Progress,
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
    first: int,
    way: int,
    uniforms: Array,
    found: Found,
    lists: Lists,
    room: Any,
    alpha: Array,
    progress: Progress,
    long: LongStays,
) -> float:
    """Run the block from `first`, and score the sequence so far. `alpha` is left unnormalised.

    The rows of `by_state` hold each largest weight and sum of ratios, for stays that end and for
    those that last, and then the densities. Past the last state they stay -inf.
    """
    (start, stop), (terms, by_state), table = span, room, found.table
    n_states, running = len(chain.init), progress.running
    score, error = running[0], running[1]
    if first == start:
        score = error = 0.0
        for j in range(n_states):
            lists.counts[j], found.opening[start, j], progress.work[j] = 0, chain.init[j], 0
    for t in range(first, min(first + BLOCK, stop)):
        if t > start:
            _open(chain, found, t, way)
        top = -inf
        for j in range(n_states):
            begin(chain, lists, j, t, found.opening[t, j])
        for j in range(n_states):
            if not table[j, t] < inf:
                return nan
            ending, count = int(t == stop - 1), lists.counts[j]
            closed, lasting = weigh(chain, lists, j, t, ending, terms)
            progress.work[j] += count
            if long.states[j]:  # all its long stays are one more term
                for row, kind in enumerate((ending, AT_LEAST)):
                    store(terms, row, count, splat(4, -inf))
                    terms[row, count] = long.weights[kind, j, t - first] + long.since[j]
                closed, lasting = max(closed, terms[0, count]), max(lasting, terms[1, count])
                count += 1
            top = max(top, lasting + table[j, t])
            total = 1.0 if way == BEST else exponentiate(terms, 0, count, closed)
            by_state[0, j], by_state[1, j], by_state[2, j] = closed, total, lasting
            if way != SUM and long.states[j]:
                found.lengths[j, t] = -1
            elif way != SUM:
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
            long.since[j] += density
            if (t - start + 1) % PRUNING_INTERVAL == 0:
                oldest = t + 2 - chain.n_lengths
                if long.states[j] and t == first + BLOCK - 1:
                    oldest = max(oldest, first)
                prune(chain, j, t, oldest, found, lists)
        for j in range(0, n_states, 4):
            densities = load(4, by_state, 4, j)
            closing = load(4, by_state, 0, j) + densities
            if way != BEST:
                closing += elementary.log(load(4, by_state, 1, j))
            store(found.closing, t, j, closing)
            if len(alpha):
                scale = elementary.exp(load(4, by_state, 2, j) + densities)
                store(alpha, t, j, scale * load(4, by_state, 3, j))
    running[0], running[1] = score, error
    if first + BLOCK >= stop:
        score += _last(found, stop, terms, way & BEST)
    return float(score)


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
def _enter(
    chain: Chain, j: int, s: int, count: int, others: Any, found: Found, terms: Array, sums: Sums
) -> Any:
    """The log-density of a stay that begins at s and of all that follows. Those are counted.

    It has `count` ends within reach. `others` weighs a stay that is cut short, and all long ones.
    """
    first, density, highest = first_chance(chain, j, s), found.table[j, s], splat(4, -inf)
    for d in range(0, count, 4):
        weights = load(4, found.since, j, s + d) + density
        store(found.since, j, s + d, weights)
        weights += load(4, chain.chances, EXACTLY, first + d)
        weights = where(load(4, LANES, 0, 0) < float(count - d), weights, -inf)
        store(terms, 0, d, weights)
        highest = maximum(weights, highest)
    top = max(max_lanes(highest), others[0], others[1])
    total = exponentiate(terms, 0, count, top)
    for weight in others:
        if weight > top - 50.0:
            total += exp(weight - top)

    if found.opening[s, j] + top > -600.0:
        scale, covering = exp(found.opening[s, j] + top), 0.0
        for d in range((count - 1) & -4, -1, -4):
            chances = load(4, terms, 0, d) * scale
            gamma = load(4, sums.gamma, j, s + d) + (_tail_sums(chances) + covering)
            store(sums.gamma, j, s + d, gamma)
            covering += sum_lanes(chances)
        for d in range(0, count if len(sums.stays) else 0, 4):
            counted = load(4, sums.stays, EXACTLY, first + d) + load(4, terms, 0, d) * scale
            store(sums.stays, EXACTLY, first + d, counted)
    return top + log(total)


@within
def _cut_short(
    chain: Chain, j: int, s: int, stop: int, found: Found, remaining: Array, sums: Sums
) -> Any:
    """Weigh and count a last stay from s. However rare, a mixture's gradient may rest on it."""
    remaining[j] += found.table[j, s]
    if stop - s > chain.n_lengths:
        return -inf
    place = first_chance(chain, j, s) + stop - 1 - s
    weight = remaining[j] + chain.chances[AT_LEAST, place]
    if found.opening[s, j] + weight > -745.0:
        sums.cut[j, s] = exp(found.opening[s, j] + weight)
        if len(sums.stays):
            sums.stays[AT_LEAST, place] += sums.cut[j, s]
    return weight


@kernel
def backward(
    chain: Chain,
    span: Any,
    first: int,
    found: Found,
    room: Any,
    sums: Sums,
    progress: Progress,
    long: LongStays,
) -> None:
    """After `forward`, and after the later blocks: add this one to gamma and to the counts."""
    (start, stop), (terms, ahead), n_states = span, room, len(chain.init)
    reach, last = progress.reach, _last(found, stop, terms, SUM)
    for s in range(min(first + BLOCK, stop) - 1, first - 1, -1):
        for i in range(n_states):
            if s == stop - 1:
                sums.after[i, s], progress.remaining[i], reach[i] = -inf, -last, s
            else:
                sums.after[i, s] = _leave(chain, i, s, found.closing[s, i], room, sums)
            found.since[i, s] = sums.after[i, s]
        for j in range(n_states):
            reach[j], lasting = min(reach[j], s + chain.n_lengths - 1), -inf
            if long.states[j]:
                long.since[j] += found.table[j, s]
                lasting = long.weights[EXACTLY, j, s - first] + long.since[j]
                reach[j] = min(reach[j], first + 2 * BLOCK - 1)
            others = _cut_short(chain, j, s, stop, found, progress.remaining, sums), lasting
            ahead[0, j] = _enter(chain, j, s, reach[j] + 1 - s, others, found, terms, sums)
            progress.work[j] += reach[j] + 1 - s
            if (stop - s) % TRIMMING_INTERVAL == 0:
                reach[j] = trim(chain, j, s, reach[j], found.since[j])
    for j in range(n_states if first == start else 0):
        sums.firsts[0, j] += exp(chain.init[j] + ahead[0, j])
        sums.firsts[1, j] += exp(min(ahead[0, j], elementary.CAP))
        begun = 0.0
        for s in range(start, stop):
            begun += sums.cut[j, s]
            sums.gamma[j, s] += begun


@within
def _look_back(
    chain: Chain, span: Any, j: int, t: int, way: int, uniform: float, found: Found
) -> int:
    """What `found.lengths` would hold. It reads no further back than the stay that it chooses."""
    kind, since, running, best, chosen = int(t == span[1] - 1), 0.0, 0.0, -inf, 0
    for d in range(min(t + 1 - span[0], chain.n_lengths)):
        since += found.table[j, t - d]
        chance = chain.chances[kind, first_chance(chain, j, t - d) + d]
        share = found.opening[t - d, j] + since + chance - found.closing[t, j]
        if way == BEST and share > best:
            best, chosen = share, d
            if share > -1e-14 * (abs(since) + abs(chance) + abs(found.closing[t, j])):
                break
        elif way == RANDOM and share > -100.0:
            running, chosen = running + exp(share), d
            if running > uniform:
                break
        if since == -inf:
            break
    return chosen


@kernel
def backtrace(
    chain: Chain, span: Any, way: int, uniforms: Any, found: Found, terms: Array, path: Array
) -> None:
    (start, stop), t, state, n_states = span, span[1] - 1, 0, len(chain.init)
    while t >= start:
        for i in range(n_states):
            terms[0, i] = found.closing[t, i]
            if t < stop - 1:
                terms[0, i] += chain.moves[(chain.which[t + 1] * n_states + i) * n_states + state]
        first, second = (uniforms[0][t], uniforms[1][t]) if way == RANDOM else (0.0, 0.0)
        state = combine(terms, n_states, way, first)[1]
        length = found.lengths[state, t]
        if length < 0:
            length = _look_back(chain, span, state, t, way, second, found)
        for _ in range(length + 1):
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
    progress: Progress,
    long: LongStays,
    budget: int,
) -> None:
    """Resume the sequences between `bounds`, for a block and then until `budget` terms are summed.

    Results that are not wanted have no rows.
    """
    (scores, alpha, path, sums), n_states = results, len(chain.init)
    k, done = progress.position[0], progress.position[1]
    while k < len(bounds) - 1 and budget >= 0:
        span, before = (bounds[k], bounds[k + 1]), 0
        n_blocks = (span[1] - span[0] + BLOCK - 1) // BLOCK
        for j in range(n_states):
            before, long.since[j] = before + progress.work[j] * (done > 0), 0.0
        if done < n_blocks:
            first = span[0] + done * BLOCK
            scores[k] = forward(
                chain, span, first, way, uniforms[1], found, lists, room, alpha, progress, long
            )
        else:
            first = span[0] + (2 * n_blocks - 1 - done) * BLOCK
            backward(chain, span, first, found, room, sums, progress, long)
        budget += before - min(span[1] - first, BLOCK) * n_states * (n_states + 16)
        for j in range(n_states):
            budget -= progress.work[j]
        done += 1
        if done == n_blocks and scores[k] > -inf and len(path):
            backtrace(chain, span, way, uniforms, found, room[0], path)
        if done == n_blocks * (2 if len(sums.gamma) else 1) or not scores[k] > -inf:
            k, done = k + 1, 0
    progress.position[0], progress.position[1] = k, done
