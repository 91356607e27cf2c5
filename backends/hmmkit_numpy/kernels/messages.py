"""The recursion itself: one sweep serves the filter, the backward pass and Viterbi.

A *message* holds what the steps on one side say about the state at a step, before that step's own
observation. Forwards, it is the predicted distribution; backwards, it is beta.
"""

import operator
from math import inf
from typing import Any

from hmmkit.backend import Array

from .compiler import LOG, MAX, SCALED, Kernel, Mode, specialized
from .elementary import exp, finite, log
from .layout import PADS
from .simd import Vector, any_lane, inlined, load, maximum, minimum, registers, splat, store, where

# Underflow loses under 1e-300 from a sum of probabilities, so a sum above this is exact to
# rounding. One below it must be a true zero, or be taken in log space.
TRUSTED = 1e-270
# Two runs have merged when all entries of their messages are this close, relatively.
AGREEMENT = 1e-13
UNDERFLOW = -1
N_SUMS = 32  # how many doubles are summed at once; they fill half of the AVX2 registers


@inlined
def scaled_excess(a: Vector, b: Vector) -> Any:
    """Positive where two messages disagree."""
    return abs(a - b) - AGREEMENT * minimum(a, b)


@inlined
def log_excess(a: Vector, b: Vector) -> Any:
    return abs(a - b) - (AGREEMENT + 1e-15 * minimum(abs(a), abs(b)))


@specialized
def rescale(mode: Mode) -> Kernel:
    width, scaled = mode.width, mode.arithmetic == SCALED

    def rescale(table: Array, breaks: Array, emissions: Array, shifts: Array) -> None:
        """Take each step's densities relative to its largest; a NaN or +inf makes the shift NaN."""
        n_states, n_slots = table.shape
        for slot in range(0, n_slots, width):
            top = splat(width, -inf)
            poison = splat(width, 0.0)
            for i in range(n_states):
                value = load(width, table, i, slot)
                top = maximum(value, top)
                poison += maximum(0.0, value)
            top = finite(top)
            store(shifts, 0, slot, top + 0.0 * poison)
            padding = load(width, breaks, 0, slot) == PADS
            for i in range(n_states):
                value = where(padding, 0.0, load(width, table, i, slot) - top)
                store(emissions, i, slot, exp(value) if scaled else value)

    return rescale


@specialized
def sweep(mode: Mode) -> Kernel:
    width = mode.width
    scaled, logarithmic, maximal = (mode.arithmetic == name for name in (SCALED, LOG, MAX))
    times = operator.mul if scaled else operator.add
    excess = scaled_excess if scaled else log_excess
    n_sums = N_SUMS // width

    def sweep(
        table: Array,
        emissions: Array,
        breaks: Array,
        moves: Array,
        log_moves: Array,
        restart: Array,
        guess: Array,
        entry: Array,
        direction: int,
        max_rounds: int,
        messages: Array,
        totals: Array,
        scratch: Array,
    ) -> int:
        """Fill in `messages` and each step's normaliser; return the rounds run, or `UNDERFLOW`.

        The first lane starts from `entry` and the others from `guess`. Each later round restarts
        every lane from its neighbour's end, and stops once all agree with what is stored. Round r
        makes lane r exact, so a chain that never forgets costs what a sequential run would.

        The columns of `moves` are padded for the sums. Backwards, a step's message is stored one
        row after the step, so that each direction has a row for the message that leaves a lane.
        """
        n_states, n_slots = table.shape
        first = 0 if direction > 0 else n_slots
        last = n_slots - first
        edge = 0 if direction > 0 else width - 1
        lag = 0 if direction > 0 else width
        weighted, summed = 0, width  # the two columns of `scratch`

        for round_number in range(max_rounds):
            restarts = load(width, breaks, 0, first) > 0.0
            change = splat(width, 0.0)
            for i in range(n_states):
                if round_number == 0:
                    message = splat(width, guess[i])
                else:
                    message = load(width, messages, i, last - direction)
                store(scratch, i, 0, where(restarts, restart[i], message))
                scratch[i, edge] = entry[i]
                message = load(width, scratch, i, 0)
                change = maximum(excess(message, load(width, messages, i, first)), change)
                store(messages, i, first, message)
            if round_number > 0 and not any_lane(change > 0.0):
                return round_number

            here = first
            while here != last:
                slot = here - lag
                ahead = here + direction * width
                restarts = load(width, breaks, 0, ahead) > 0.0

                total = splat(width, 0.0 if scaled else -inf)
                for i in range(n_states):
                    value = times(load(width, messages, i, here), load(width, emissions, i, slot))
                    store(scratch, i, weighted, value)
                    total = total + value if scaled else maximum(value, total)
                if scaled:
                    if any_lane(total < TRUSTED):
                        return UNDERFLOW
                    inverse = 1.0 / total
                else:
                    top = finite(total)
                if logarithmic:
                    mass = splat(width, 0.0)
                    for i in range(n_states):
                        value = exp(load(width, scratch, i, weighted) - top)
                        store(scratch, i, weighted, value)
                        mass += value
                    log_mass = log(mass)
                    total = top + log_mass
                store(totals, 0, slot, total)

                sums = registers(width, n_sums)
                for j in range(0, n_states, n_sums):
                    for k in range(n_sums):
                        # Starting above zero keeps the sums from turning subnormal and slow.
                        sums[k] = splat(width, -inf if maximal else 1e-300)
                    for i in range(n_states):
                        value = load(width, scratch, i, weighted)
                        for k in range(n_sums):
                            if maximal:
                                sums[k] = maximum(sums[k], value + log_moves[i, j + k])
                            else:
                                sums[k] = sums[k] + value * moves[i, j + k]
                    for k in range(n_sums):
                        store(scratch, j + k, summed, sums[k])

                change = splat(width, 0.0)
                for j in range(n_states):
                    value = load(width, scratch, j, summed)
                    if maximal:
                        message = value - top
                    elif scaled:
                        message = value * inverse
                        if any_lane(value < TRUSTED):
                            doubtful = where(restarts, 1.0, value) < TRUSTED
                            for i in range(n_states):
                                if moves[i, j] > 0.0 and any_lane(
                                    doubtful
                                    & (load(width, messages, i, here) > 0.0)
                                    & (load(width, table, i, slot) > -inf)
                                ):
                                    return UNDERFLOW
                            message = where(doubtful, 0.0, message)
                    elif any_lane(value < TRUSTED):
                        best, mass = splat(width, -inf), splat(width, 0.0)
                        for i in range(n_states):
                            if moves[i, j] > 0.0:
                                term = load(width, messages, i, here) + log_moves[i, j]
                                term += load(width, emissions, i, slot)
                                lesser = exp(minimum(term, best) - finite(maximum(term, best)))
                                mass = where(term > best, mass * lesser + 1.0, mass + lesser)
                                best = maximum(term, best)
                        message = best - finite(total) + log(mass)
                    else:
                        message = log(value) - log_mass
                    message = where(restarts, restart[j], message)
                    if round_number > 0:
                        change = maximum(excess(message, load(width, messages, j, ahead)), change)
                    store(messages, j, ahead, message)
                if round_number > 0 and not any_lane(change > 0.0):
                    break
                here = ahead
        return max_rounds

    return sweep


@specialized
def score_steps(mode: Mode) -> Kernel:
    width, scaled = mode.width, mode.arithmetic == SCALED

    def score_steps(totals: Array, shifts: Array) -> None:
        """Add the normalisers to `shifts`, which then holds each step's log-likelihood."""
        for slot in range(0, len(shifts), width):
            total = load(width, totals, 0, slot)
            store(shifts, 0, slot, load(width, shifts, 0, slot) + (log(total) if scaled else total))

    return score_steps
