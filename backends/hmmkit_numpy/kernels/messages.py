"""The recursion itself: one sweep serves the filter, the backward pass and Viterbi.

A *message* holds what the steps on one side say about the state at a step, before that step's own
observation. Forwards, it is the predicted distribution; backwards, it is beta.
"""

import operator
from math import inf, nan
from typing import Any

from hmmkit.backend import Array

from .compiler import LOG, MAX, NARROW, SCALED, WIDE, Kernel, Mode, specialized
from .elementary import exp, finite, log
from .layout import PADS, STARTS
from .links import ALLOWED, SPARSE, STEPWISE
from .simd import (
    Vector,
    any_lane,
    inlined,
    load,
    load_column,
    maximum,
    minimum,
    registers,
    splat,
    store,
    where,
)

# Underflow loses under 1e-300 from a sum of probabilities, so a sum above this is exact to
# rounding. One below it must be a true zero, or be taken in log space.
TRUSTED = 1e-270
# Two runs have merged when all entries of their messages are this close, relatively.
AGREEMENT = 1e-13
UNDERFLOW = -1
TILE = 256  # slots; with many states, short runs along each row would defeat the prefetcher


@inlined
def scaled_excess(a: Vector, b: Vector) -> Any:
    """Positive where two messages disagree."""
    return abs(a - b) - AGREEMENT * minimum(a, b)


@inlined
def log_excess(a: Vector, b: Vector) -> Any:
    return abs(a - b) - (AGREEMENT + 1e-15 * minimum(abs(a), abs(b)))


@inlined
def sum_product(total: Vector, a: Vector, b: Vector) -> Any:
    return total + a * b


@inlined
def best_product(best: Vector, log_a: Vector, log_b: Vector) -> Any:
    return maximum(best, log_a + log_b)


@specialized
def rescale(mode: Mode) -> Kernel:
    scaled = mode.arithmetic == SCALED

    def rescale(table: Array, breaks: Array, emissions: Array, shifts: Array) -> None:
        """Take each step's densities relative to its largest; a NaN or +inf makes the shift NaN."""
        n_states, n_slots = table.shape
        last = n_slots - WIDE
        for tile in range(0, n_slots, TILE):
            stop = min(tile + TILE, n_slots)
            for start in range(tile, stop, WIDE):
                slot = min(start, last)
                top, total = splat(WIDE, -inf), splat(WIDE, 0.0)
                for i in range(n_states):
                    value = load(WIDE, table, i, slot)
                    top = maximum(value, top)
                    total += value
                store(shifts, 0, slot, where(total < inf, finite(top), nan))
            for i in range(n_states):
                for start in range(tile, stop, WIDE):
                    slot = min(start, last)
                    value = load(WIDE, table, i, slot) - load(WIDE, shifts, 0, slot)
                    store(emissions, i, slot, exp(value) if scaled else value)
        for slot in range(0, n_slots, 4):
            padding = load(4, breaks, 0, slot) == PADS
            for i in range(n_states if any_lane(padding) else 0):
                one = 1.0 if scaled else 0.0
                store(emissions, i, slot, where(padding, one, load(4, emissions, i, slot)))

    return rescale


@specialized
def sweep(mode: Mode, kind: str) -> Kernel:
    width = mode.width
    scaled, logarithmic, maximal = (mode.arithmetic == name for name in (SCALED, LOG, MAX))
    times = operator.mul if scaled else operator.add
    excess = scaled_excess if scaled else log_excess
    accumulate = best_product if maximal else sum_product
    sparse, stepwise = kind == SPARSE, kind == STEPWISE
    edges_into, move_along = ALLOWED[kind]

    def sweep(
        table: Array,
        emissions: Array,
        breaks: Array,
        links: Any,
        restart: Array,
        guess: Array,
        entry: Array,
        direction: int,
        max_rounds: int,
        resume: bool,
        messages: Array,
        totals: Array,
        scratch: Array,
    ) -> int:
        """Fill in `messages` and each step's normaliser; return the rounds run, or `UNDERFLOW`.

        The first lane starts from `entry`, and the others from `guess` or, to `resume`, from what
        is stored. Each later round restarts every lane from its neighbour's end, and stops once
        all agree with what is stored. Round r makes lane r exact, so a chain that never forgets
        costs what a sequential run would.

        Backwards, a step's message is stored one row after the step, so that each direction has a
        row for the message that leaves a lane.
        """
        (n_states, n_slots), panels = table.shape, links[1]
        first = 0 if direction > 0 else n_slots
        last = n_slots - first
        edge = 0 if direction > 0 else width - 1
        lag = 0 if direction > 0 else width
        weighted, summed, terms = 0, width, 0  # columns of `scratch`
        spare_row = len(scratch) - NARROW

        for round_number in range(max_rounds):
            restarts = load(width, breaks, 0, first) > 0.0
            change = splat(width, 0.0)
            for i in range(n_states):
                if round_number == 0 and resume:
                    message = load(width, messages, i, first)
                elif round_number == 0:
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

                # Starting above zero keeps the sums from turning subnormal and slow.
                empty = -inf if maximal else 1e-300
                if sparse:
                    for j in range(n_states):
                        value = splat(width, empty)
                        for e in edges_into(links, j, n_states):
                            source = load(width, scratch, links[3][e], weighted)
                            value = accumulate(value, source, panels[0, e])
                        store(scratch, j, summed, value)
                elif width == WIDE:  # two states at a time, across lanes
                    sums = registers(WIDE, 2)
                    for j in range(0, n_states, 2):
                        panel, column = panels[j >> 3], j & 6
                        sums[0] = sums[1] = splat(WIDE, empty)
                        for i in range(n_states):
                            value = load(WIDE, scratch, i, weighted)
                            for k in range(2):
                                sums[k] = accumulate(sums[k], value, panel[i, column + k])
                        for k in range(2):
                            store(scratch, j + k, summed, sums[k])
                else:  # with so few lanes it takes fewer loads to run across eight states
                    rows = registers(8, NARROW)
                    for j in range(0, n_states, 8):
                        for k in range(NARROW):
                            rows[k] = splat(8, empty)
                        if stepwise:
                            which = links[4][ahead:]
                            tops = (int(which[0]), int(which[1]), int(which[2]), int(which[3]))
                        else:
                            panel = panels[j >> 3]
                        for i in range(n_states):
                            for k in range(NARROW):
                                if stepwise:
                                    eight = load(8, panels, tops[k] + i, j)
                                else:
                                    eight = load(8, panel, i, 0)
                                rows[k] = accumulate(rows[k], eight, scratch[i, weighted + k])
                        for k in range(NARROW):
                            store(scratch, spare_row + k, 0, rows[k])
                        for k in range(8):
                            store(
                                scratch, j + k, summed, load_column(NARROW, scratch, spare_row, k)
                            )

                change = splat(width, 0.0)
                for j in range(n_states):
                    value = load(width, scratch, j, summed)
                    if maximal:
                        message = value - top
                    elif scaled:
                        message = value * inverse
                        if any_lane(value < TRUSTED):
                            doubtful = where(restarts, 1.0, value) < TRUSTED
                            for e in edges_into(links, j, n_states):
                                i, move = move_along(links, e, j, ahead)
                                allowed = splat(width, 0.0) < move
                                if any_lane(allowed) and any_lane(
                                    doubtful
                                    & allowed
                                    & (load(width, messages, i, here) > 0.0)
                                    & (load(width, table, i, slot) > -inf)
                                ):
                                    return UNDERFLOW
                            message = where(doubtful, 0.0, message)
                    elif any_lane(value < TRUSTED):
                        best, second = splat(width, -inf), splat(width, -inf)
                        n_terms = 0
                        for e in edges_into(links, j, n_states):
                            i, move = move_along(links, e, j, ahead)
                            if any_lane(splat(width, -inf) < move):
                                term = load(width, messages, i, here) + move
                                term += load(width, emissions, i, slot)
                                store(scratch, n_terms, terms, term)
                                second = maximum(minimum(term, best), second)
                                best = maximum(term, best)
                                n_terms += 1
                        message = best - finite(total)
                        if any_lane(second > best - 45.0):  # else the rest is lost in rounding
                            mass = splat(width, 0.0)
                            if n_terms == 2:  # the best is 1
                                store(scratch, 0, terms, second)
                                mass, n_terms = splat(width, 1.0), 1
                            for k in range(n_terms):
                                mass += exp(load(width, scratch, k, terms) - finite(best))
                            message += log(mass)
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
def score_sequences(mode: Mode) -> Kernel:
    width, scaled = mode.width, mode.arithmetic == SCALED

    def score_sequences(
        totals: Array, shifts: Array, breaks: Array, scratch: Array, sums: Array
    ) -> None:
        """Add each step's shift and log-normaliser to the sum for its sequence."""
        n_slots = len(totals)
        pending, sequences = 0, width  # the two columns of `scratch`
        started = splat(width, 0.0)
        for slot in range(width, n_slots + width, width):
            started += where(load(width, breaks, 0, slot) == STARTS, 1.0, 0.0)
        store(scratch, 0, pending, started)
        scratch[0, sequences] = 0.0
        for lane in range(1, width):
            scratch[0, sequences + lane] = scratch[0, sequences + lane - 1] + scratch[0, lane - 1]

        running, product = splat(width, 0.0), splat(width, 1.0)
        for slot in range(0, n_slots, width):
            real = load(width, breaks, 0, slot) != PADS
            total, shift = load(width, totals, 0, slot), load(width, shifts, 0, slot)
            running += where(real, shift if scaled else shift + total, 0.0)
            ending = slot + width == n_slots or any_lane(
                real & (load(width, breaks, 0, slot + width) > 0.0)
            )
            if scaled:  # one logarithm serves for as many steps as keep the product in range
                product = product * where(real, total, 1.0)
                if ending or any_lane(product < 1e-30) or any_lane(product > 1e30):
                    running, product = running + log(product), splat(width, 1.0)
            if ending:
                store(scratch, 0, pending, running)
                for lane in range(width):
                    after = breaks[slot + width + lane]
                    if breaks[slot + lane] != PADS and (after > 0.0 or slot + width == n_slots):
                        sums[int(scratch[0, sequences + lane])] += scratch[0, lane]
                        scratch[0, sequences + lane] += 1.0
                running = where(load(width, breaks, 0, slot + width) > 0.0, 0.0, running)

    return score_sequences
