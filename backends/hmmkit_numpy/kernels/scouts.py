"""The recursion in order, one step after another, to find the message that enters each lane.

Here a number is a mantissa and a power of two of its own. That has the range of logarithms, and
no `exp` or `log` stands between one step and the next. For the best path, powers are logarithms.
"""

from math import frexp, inf, log

import numpy as np

from hmmkit.backend import Array

from .compiler import MAX, Kernel, kernel, specialized
from .elementary import LN2, finite, mantissa_of, power_of
from .simd import load, maximum, splat, store, where

HALVES = np.append(0.5 ** np.arange(900), 0.0)


@kernel
def _before(ascending: Array, bound: int) -> int:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] < bound else (low, middle)
    return low


@specialized
def split(arithmetic: str) -> Kernel:
    maximal = arithmetic == MAX

    def split(table: Array, parts: Array) -> None:
        """Into mantissas and powers, relative to each step's largest. It takes at least 4 steps."""
        n_states, n_steps = table.shape
        for start in range(0, n_steps, 4):
            t, top = min(start, n_steps - 4), splat(4, -inf)
            for i in range(n_states):
                top = maximum(load(4, table, i, t), top)
            for i in range(n_states):
                value = load(4, table, i, t) - finite(top)
                value = where(value < inf, value, -inf)  # the lanes report what is invalid
                store(parts, n_states + i, t, value if maximal else power_of(value))
                if not maximal:
                    store(parts, i, t, mantissa_of(value))

    return split


@specialized
def scout(arithmetic: str) -> Kernel:
    maximal = arithmetic == MAX
    unit = 1.0 if maximal else LN2

    def scout(
        parts: Array,
        offset: int,
        n_steps: int,
        restarts: Array,
        marks: Array,
        direction: int,
        starts: Array,
        sources: Array,
        moves: Array,
        restart: Array,
        state: Array,
        found: Array,
    ) -> None:
        """Run through `parts`, carrying the last step's weighted message in `state[:2]`.

        Its steps are numbered from `offset`. At each of `marks`, the message's logarithm goes to
        that row of `found`. Those and `restarts` ascend. `moves` and `restart` have a row of
        mantissas and one of powers.
        """
        n_states, backward = len(starts) - 1, direction < 0
        bound = offset + n_steps * backward
        r, m = _before(restarts, bound) - backward, _before(marks, bound) - backward
        for count in range(n_steps):
            t, highest = n_steps - 1 - count if backward else count, -inf
            restarting = 0 <= r < len(restarts) and restarts[r] == offset + t
            marked = 0 <= m < len(marks) and marks[m] == offset + t
            total = 1.0 if maximal or restarting or not marked else 0.0
            for i in range(n_states if total == 0 else 0):
                total += state[0, i] * HALVES[int(min(-state[1, i], 900.0))]
            for j in range(n_states):
                top, mass = -inf, 0.0
                if restarting:
                    mass, top = restart[0, j], restart[1, j]
                else:
                    first, stop = np.uint64(starts[j]), np.uint64(starts[j + 1])
                    for e in range(first, stop):
                        top = max(top, state[1, np.uint64(sources[e])] + moves[1, e])
                    for e in range(first, first if maximal else stop):
                        source = np.uint64(sources[e])
                        below = top - (state[1, source] + moves[1, e])
                        share = HALVES[np.uint32(below if below < 900.0 else 900.0)]
                        mass += state[0, source] * moves[0, e] * share
                if marked:
                    size = 0.0 if maximal or top == -inf else log(mass / total)
                    found[m, j] = top * unit + size
                top += parts[n_states + j, t]
                if not maximal:
                    mass *= parts[j, t]
                    if not 1e-20 < mass < 1e20:
                        mass, shift = frexp(mass)
                        top += shift
                state[2, j], state[3, j], highest = mass, top, max(highest, top)
            highest = highest if highest > -inf else 0.0
            for j in range(n_states):
                state[0, j], state[1, j] = state[2, j], state[3, j] - highest
            r += direction * restarting
            while marked:  # a step may be marked more than once
                m += direction
                marked = 0 <= m < len(marks) and marks[m] == offset + t
                for j in range(n_states * marked):
                    found[m, j] = found[m - direction, j]

    return scout
