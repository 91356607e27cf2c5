"""The recursions one step after another, four states at a time, for chains with few moves.

Here a number is a mantissa and a power of two of its own. That has the range of logarithms, and
no `exp` or `log` stands between one step and the next. Zero has the power -inf. For the best path,
powers are logarithms and mantissas go unused.

A *row* holds a number for each state, in groups of four mantissas and their four powers.
`edges` are `(starts, others, moves)`. The group at `8 * g` is joined by the rows of `moves` from
`starts[g]` up to `starts[g + 1]`, each of them to the four places listed in `others`. The first
joins each state to itself.
"""

from math import exp, inf, log, nan
from typing import Any

import numpy as np

from hmmkit.backend import Array

from .compiler import MAX, WIDE, Kernel, kernel, specialized, within
from .elementary import CAP, LN2, exponent, finite, mantissa_of, power_of, significand, two_to
from .simd import (
    Vector,
    any_lane,
    copy_transposed,
    inlined,
    load,
    max_lanes,
    maximum,
    minimum,
    splat,
    store,
    sum_lanes,
    take,
    where,
)

INTERVAL = 16  # steps between rescalings; no mantissa can leave its range in so few
LOW = -1000.0  # a row whose powers are all below this is rescaled at once, to keep their digits
INEXACT = -1e12  # well above where sums of powers begin to be rounded
HALVES = np.append(0.5 ** np.arange(900), 0.0)


@within
def place_of(state: Any) -> Any:
    """Of its mantissa, in a row."""
    return (state >> 2 << 3) + (state & 3)


@within
def _edges_of(edges: Any, group: int) -> range:
    return range(edges[0][np.uint64(group)], edges[0][np.uint64(group + 1)])


@within
def _along(edges: Any, edge: int, rows: Array, row: int) -> Any:
    return (
        take(rows, row, 0, edges[1], edge) * load(4, edges[2], edge, 0),
        take(rows, row, 4, edges[1], edge) + load(4, edges[2], edge, 4),
    )


@within
def _staying(edges: Any, group: int, rows: Array, row: int) -> Any:
    """Like `_along`, for a group's first edge, with the range of its others."""
    every = _edges_of(edges, group)
    mass = load(4, rows, row, 8 * group) * load(4, edges[2], every.start, 0)
    power = load(4, rows, row, 8 * group + 4) + load(4, edges[2], every.start, 4)
    return mass, power, range(every.start + 1, every.stop)


@within
def _sum_along(edges: Any, group: int, rows: Array, row: int) -> Any:
    mass, top, others = _staying(edges, group, rows, row)
    for edge in others:
        mantissa, power = _along(edges, edge, rows, row)
        higher = maximum(power, top)
        mass = mass * two_to(top - higher) + mantissa * two_to(power - higher)
        top = higher
    return mass, top


@within
def _inner(rows: Array, row: int, others: Array, other: int) -> tuple[float, float]:
    """The sum of the products of two rows."""
    powers, masses = splat(4, -inf), splat(4, 0.0)
    for j in range(0, rows.shape[1], 8):
        powers = maximum(load(4, rows, row, j + 4) + load(4, others, other, j + 4), powers)
    top = max_lanes(powers)
    top = top if top > -inf else 0.0
    for j in range(0, rows.shape[1], 8):
        power = load(4, rows, row, j + 4) + load(4, others, other, j + 4)
        masses += load(4, rows, row, j) * load(4, others, other, j) * two_to(power - top)
    return sum_lanes(masses), top


@within
def _highest(rows: Array, row: int) -> Any:
    powers = splat(4, -inf)
    for j in range(4, rows.shape[1], 8):
        powers = maximum(load(4, rows, row, j), powers)
    return max_lanes(powers)


@kernel
def _rescale(rows: Array, row: int, maximal: bool) -> float:
    """Bring the mantissas near 1 and the highest power to 0. Returns what that power was."""
    for j in range(0, 0 if maximal else rows.shape[1], 8):
        mass = load(4, rows, row, j)
        store(rows, row, j, significand(mass))
        store(rows, row, j + 4, exponent(mass) + load(4, rows, row, j + 4))
    top = _highest(rows, row)
    top = top if top > -inf else 0.0
    for j in range(4, rows.shape[1], 8):
        store(rows, row, j, load(4, rows, row, j) - top)
    return top


@specialized
def split(arithmetic: str) -> Kernel:
    maximal = arithmetic == MAX

    def split(table: Array, scratch: Array, densities: Array, shifts: Array) -> None:
        """Into a row for each of at least `WIDE` steps, relative to its largest log-density.

        That is its shift, which is NaN if one is NaN or +inf. `scratch` starts as zeros.
        """
        n_states, n_steps = table.shape
        for start in range(0, n_steps, WIDE):
            t, top, total = min(start, n_steps - WIDE), splat(WIDE, -inf), splat(WIDE, 0.0)
            for i in range(n_states):
                top = maximum(load(WIDE, table, i, t), top)
                total += load(WIDE, table, i, t)
            store(shifts, 0, t, where(total < inf, top, nan))
            for i in range(n_states):
                value = load(WIDE, table, i, t) - finite(top)
                store(scratch, place_of(i) + 4, 0, value if maximal else power_of(value))
                if not maximal:
                    store(scratch, place_of(i), 0, mantissa_of(value))
            for j in range(4 * maximal, len(scratch), 4 + 4 * maximal):
                for k in range(0, WIDE, 4):
                    steps = (t + k, t + k + 1, t + k + 2, t + k + 3)
                    copy_transposed(scratch, (j, j + 1, j + 2, j + 3), k, densities, steps, j)

    return split


@specialized
def forward(arithmetic: str) -> Kernel:
    maximal = arithmetic == MAX
    unit = 1.0 if maximal else LN2

    def forward(
        densities: Array,
        shifts: Array,
        bounds: Array,
        n_steps: int,
        edges: Any,
        outer: Array,
        rows: Array,
        scores: Array,
    ) -> None:
        """Leave step t's unnormalised alpha in `rows[t + 1]`, and add to its sequence's score.

        If there are only two rows, they take turns. `outer` holds `init`, and a row of ones.
        Each shift is replaced by whether that step was rescaled.
        """
        turn = 1 if len(rows) == 2 else -1
        for k in range(len(scores)):
            shifted = raised = 0.0
            first = bounds[k]
            for t in range(max(first, 0), min(bounds[k + 1], n_steps)):
                row, highest = (t + 1) & turn, splat(4, -inf)
                for group in range(rows.shape[1] >> 3):
                    j = 8 * group
                    if t == first:
                        mass, power = load(4, outer, 0, j), load(4, outer, 0, j + 4)
                    elif maximal:
                        _, power, others = _staying(edges, group, rows, t & turn)
                        for edge in others:
                            power = maximum(_along(edges, edge, rows, t & turn)[1], power)
                    else:
                        mass, power = _sum_along(edges, group, rows, t & turn)
                    if not maximal:
                        store(rows, row, j, mass * load(4, densities, t, j))
                    power += load(4, densities, t, j + 4)
                    store(rows, row, j + 4, power)
                    highest = maximum(power, highest)
                shifted += shifts[t]
                shifts[t] = 0.0
                if t % INTERVAL == 0 or not any_lane(highest > LOW):
                    raised += _rescale(rows, row, maximal)
                    shifts[t] = 1.0
            if bounds[k + 1] <= n_steps:
                row = bounds[k + 1] & turn
                if maximal:
                    raised += _highest(rows, row)
                else:
                    total, top = _inner(rows, row, outer, 1)
                    raised, shifted = raised + top, shifted + (log(total) if total > 0 else -inf)
            scores[k] += shifted + raised * unit

    return forward


@kernel
def filter_states(rows: Array) -> None:
    """Turn the start of each row into alpha. Two short loops overlap better than one."""
    size = rows.shape[1]
    for first in range(1, len(rows), 32):
        some = range(first, min(first + 32, len(rows)))
        for row in some:
            top = _highest(rows, row)
            for j in range(0, size, 8):
                store(
                    rows,
                    row,
                    j >> 1,
                    load(4, rows, row, j) * two_to(load(4, rows, row, j + 4) - top),
                )
        for row in some:
            sums = splat(4, 0.0)
            for j in range(0, size >> 1, 4):
                sums += load(4, rows, row, j)
            inverse = 1.0 / max(sum_lanes(sums), 1e-300)
            for j in range(0, size >> 1, 4):
                store(rows, row, j, load(4, rows, row, j) * inverse)


@inlined
def _capped(mantissa: Vector, power: Vector) -> Any:
    """The first factor lets even a small mantissa reach the cap."""
    return minimum(mantissa * 2.0**64 * two_to(power - 64.0), exp(CAP))


@within
def _add(sums: Array, row: int, column: int, terms: Any) -> None:
    store(sums, row, column, load(4, sums, row, column) + terms)


@kernel
def smooth_states(
    densities: Array,
    rescaled: Array,
    bounds: Array,
    edges: Any,
    outer: Array,
    rows: Array,
    ahead: Array,
    firsts: Array,
    counts: Array,
    slopes: Array,
    pairs: Array,
) -> None:
    """After `forward`: turn the start of each row into gamma.

    `ahead[0]` is the next step's density times its beta, before the call and after it; the other
    row is spare. `firsts` sums gamma at first steps, and the gradient for `init`. If they have
    rows, `counts` and `slopes` sum those of `edges`, and `pairs[j, i]` the slope of any move.
    """
    n_steps, size = len(rows) - 1, rows.shape[1]
    inverse, top, is_stale = 0.0, 0.0, True
    for k in range(len(bounds) - 2, -1, -1):
        for t in range(min(bounds[k + 1], n_steps) - 1, max(bounds[k], 0) - 1, -1):
            is_last = t == bounds[k + 1] - 1
            for j in range(0, size, 8):
                if is_last:
                    mass, power = load(4, outer, 1, j), load(4, outer, 1, j + 4)
                else:
                    mass, power = _sum_along(edges, j >> 3, ahead, 0)
                store(ahead, 1, j, mass)
                store(ahead, 1, j + 4, power)
            if is_stale or is_last or top < INEXACT:  # or else alpha times beta has the same sum
                total, top = _inner(rows, t + 1, ahead, 1)
                inverse = 1.0 / total if total > 0 else 0.0

            for j in range(0, size if len(counts) and not is_last else 0, 8):
                # Measured from beta's power, huge ones cancel exactly.
                base, mass = finite(load(4, ahead, 1, j + 4)), load(4, rows, t + 1, j) * inverse
                power = (load(4, rows, t + 1, j + 4) + base) - top
                for edge in _edges_of(edges, j >> 3):
                    mantissa, onward = _along(edges, edge, ahead, 0)
                    _add(counts, edge, 0, mass * mantissa * two_to((onward - base) + power))
                    if len(slopes):
                        mantissa = take(ahead, 0, 0, edges[1], edge)
                        onward = take(ahead, 0, 4, edges[1], edge)
                        _add(slopes, edge, 0, _capped(mass * mantissa, (onward - base) + power))
                for i in range(len(pairs)):
                    place = place_of(i)
                    mantissa, onward = splat(4, ahead[0, place]), splat(4, ahead[0, place + 4])
                    _add(pairs, i, j >> 1, _capped(mass * mantissa, (onward - base) + power))

            highest = splat(4, -inf)
            for j in range(0, size, 8):
                mass, power = load(4, ahead, 1, j), load(4, ahead, 1, j + 4)
                store(ahead, 0, j, mass * load(4, densities, t, j))
                weighted = power + load(4, densities, t, j + 4)
                store(ahead, 0, j + 4, weighted)
                highest = maximum(weighted, highest)
                scale = two_to((load(4, rows, t + 1, j + 4) + power) - top)
                store(rows, t + 1, j >> 1, load(4, rows, t + 1, j) * mass * inverse * scale)
            is_stale = rescaled[t] > 0 or not any_lane(highest > LOW)
            if is_stale:
                _rescale(ahead, 0, False)

        if bounds[k] >= 0:
            total, top = _inner(ahead, 0, outer, 0)
            for j in range(0, size, 8):
                mass, power = load(4, ahead, 0, j) / total, load(4, ahead, 0, j + 4) - top
                _add(firsts, 0, j >> 1, load(4, rows, bounds[k] + 1, j >> 1))
                _add(firsts, 1, j >> 1, _capped(mass, power))


@within
def _chance(row: Array, place: int, moves: Array, edge: int, best: float) -> Any:
    below = best - (row[place + 4] + moves[1, edge])
    return row[place] * moves[0, edge] * HALVES[np.uint32(below if below < 900.0 else 900.0)]


@within
def _pick(row: Array, edges: range, sources: Array, moves: Array, uniforms: Array, t: int) -> Any:
    best, place = -inf, 0
    for e in edges:
        power = row[np.uint64(sources[e] + 4)] + moves[1, e]
        if power > best:
            best, place = power, sources[e]
    if len(uniforms) and best > -inf:
        total = running = 0.0
        for e in edges:
            total += _chance(row, sources[e], moves, e, best)
        for e in edges:
            running += _chance(row, sources[e], moves, e, best)
            if running > uniforms[t] * total or running == total:
                return sources[e]
    return place


@kernel
def backtrace(
    rows: Array, bounds: Array, into: Any, uniforms: Array, state: int, path: Array
) -> None:
    """Find the best state at each step given the next, or with `uniforms` draw one.

    `into` lists the moves into each state one by one, and lastly those that end a sequence.
    """
    starts, sources, moves = into
    for k in range(len(bounds) - 2, -1, -1):
        state = state if bounds[k + 1] > len(path) else len(starts) - 2
        t = min(bounds[k + 1], len(path)) - 1
        while t >= max(bounds[k], 0):
            edges, later = range(starts[state], starts[state + 1]), state
            # While the state stays the same, a step need not wait for the one after it.
            while t >= max(bounds[k], 0) and state == later:
                place = _pick(rows[np.uint64(t + 1)], edges, sources, moves, uniforms, t)
                path[np.uint64(t)] = state = (place >> 3 << 2) + (place & 3)
                t -= 1


@kernel
def write_marginals(rows: Array, out: Array) -> None:
    """From the start of `rows[1:]`."""
    for first in range(0, len(out), 64):
        for i in range(out.shape[1]):
            for t in range(first, min(first + 64, len(out))):
                out[np.uint64(t), i] = rows[np.uint64(t + 1), i]
