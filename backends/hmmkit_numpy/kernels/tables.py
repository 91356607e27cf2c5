"""Single passes over `(state, step)` tables, which NumPy would make in several."""

import functools
from typing import Any

from hmmkit.backend import Array, Formula

from . import elementary
from .compiler import Kernel, kernel
from .marginals import count_moves
from .simd import (
    gather_each,
    inlined,
    instructions,
    load,
    load_each,
    registers,
    splat,
    store,
    sum_lanes,
)

WIDTH = 16
SHARING = 8  # states, for which the compiler computes once what depends on the step alone


@functools.cache
def tabulator(formula: Formula, n_arrays: int, form: str) -> Kernel:
    """Compile `formula` into a loop over states and at least `WIDTH` steps.

    `form` is "plain", "phased" or "summed", as in the methods of `Backend`.
    """
    phased = form == "phased"

    @inlined
    def evaluate(*vectors: Any) -> Any:
        return formula(elementary, *vectors)

    def tabulate(
        per_step: tuple[Array, ...], per_state: tuple[Array, ...], phases: Array, table: Array
    ) -> None:
        n_states, n_steps = table.shape
        for first in range(0, n_states, SHARING):
            for start in range(0, n_steps, WIDTH):
                t = min(start, n_steps - WIDTH)
                steps = load_each(WIDTH, per_step, 0, t)
                for i in range(first, min(first + SHARING, n_states)):
                    if phased:
                        parameters = gather_each(per_state, i, load(WIDTH, phases, 0, t))
                    else:
                        parameters = load_each(1, per_state, 0, i)
                    store(table, i, t, evaluate(*(steps + parameters)))

    def tabulate_summed(
        per_step: tuple[Array, ...], per_state: tuple[Array, ...], table: Array
    ) -> None:
        n_states, n_steps = table.shape
        for start in range(0, n_steps, WIDTH):
            t = min(start, n_steps - WIDTH)
            for i in range(n_states):
                total = splat(WIDTH, 0.0)
                for d in range(len(per_step[0])):
                    steps = load_each(WIDTH, per_step, d, t)
                    total += evaluate(*(steps + load_each(1, per_state, i, d)))
                store(table, i, t, total)

    variant = form + instructions(evaluate, n_arrays)  # so that no edit meets a stale cache
    return kernel(tabulate_summed if form == "summed" else tabulate, variant)


@kernel
def power_sums(values: Array, weights: Array, centers: Array, sums: Array) -> None:
    """See `Backend.power_sums`."""
    whole = len(values) - len(values) % 8
    for i in range(len(weights)):
        zeroth, first, second = splat(8, 0.0), splat(8, 0.0), splat(8, 0.0)
        for t in range(0, whole, 8):
            weight, deviation = load(8, weights, i, t), load(8, values, 0, t) - centers[i]
            zeroth += weight
            first += weight * deviation
            second += weight * deviation * deviation
        sums[0, i], sums[1, i], sums[2, i] = sum_lanes(zeroth), sum_lanes(first), sum_lanes(second)
        for t in range(whole, len(values)):
            offset = values[t] - centers[i]
            sums[0, i] += weights[i, t]
            sums[1, i] += weights[i, t] * offset
            sums[2, i] += weights[i, t] * offset * offset


@kernel
def power_sums_by_column(columns: Array, weights: Array, centers: Array, sums: Array) -> None:
    """`centers` and `sums` have a first axis for the columns."""
    for d in range(len(columns)):
        power_sums(columns[d], weights, centers[d], sums[d])


@kernel
def power_sums_phased(
    values: Array, weights: Array, centers: Array, phases: Array, sums: Array
) -> None:
    """See `Backend.power_sums_phased`; here `sums` is (state, phase, power)."""
    for i in range(len(weights)):
        row, own, middles = weights[i], sums[i], centers[i]
        for t in range(len(values)):
            phase = max(phases[t], 0)
            deviation = values[t] - middles[phase]
            own[phase, 0] += row[t]
            own[phase, 1] += row[t] * deviation
            own[phase, 2] += row[t] * deviation * deviation


@kernel
def take_columns(table: Array, columns: Array, out: Array) -> None:
    last = table.shape[1] - 1
    for i in range(0, len(table), 2):
        other = min(i + 1, len(table) - 1)
        for t in range(len(columns)):
            column = max(min(columns[t], last), 0)
            out[i, t], out[other, t] = table[i, column], table[other, column]


@kernel
def bin_sums(weights: Array, bins: Array, sums: Array) -> None:
    """See `Backend.bin_sums`; here `sums` has a row for each bin."""
    for t in range(len(bins)):
        row = max(min(bins[t], len(sums) - 1), 0)
        for i in range(len(weights)):
            sums[row, i] += weights[i, t]


@kernel
def sum_chosen(table: Array, rows: Array) -> float:
    """See `Backend.sum_chosen`. Short runs are summed apart, to keep the digits."""
    total = 0.0
    for first in range(0, len(rows), 256):
        part = 0.0
        for t in range(first, min(first + 256, len(rows))):
            part += table[rows[t], t]
        total += part
    return total


@kernel
def squared_distances(columns: Array, centers: Array, whiteners: Array, out: Array) -> None:
    """See `Backend.squared_distances`. It takes at least 8 steps.

    Here and in `outer_sums`, `columns` has D rows, or D for each state in turn.
    """
    n_coordinates, n_steps = centers.shape[1], columns.shape[1]
    whitened = registers(8, 4)
    for start in range(0, n_steps, 8):
        t = min(start, n_steps - 8)
        for i in range(len(centers)):
            total, first = splat(8, 0.0), i * n_coordinates * (len(columns) > n_coordinates)
            for top in range(n_coordinates - 1, -1, -4):  # four rows of the triangle at a time
                for k in range(4):
                    whitened[k] = splat(8, 0.0)
                for d in range(top + 1):
                    deviation = load(8, columns, first + d, t) - centers[i, d]
                    for k in range(4):
                        whitened[k] = whitened[k] + whiteners[i, max(top - k, 0), d] * deviation
                for k in range(4):
                    if k <= top:
                        total += whitened[k] * whitened[k]
            store(out, i, t, total)


@kernel
def outer_sums(columns: Array, weights: Array, centers: Array, scratch: Array, sums: Array) -> None:
    """See `Backend.outer_sums`. It leaves out the steps past the last multiple of 4."""
    n_coordinates, n_steps = centers.shape[1], columns.shape[1] // 4 * 4
    deviations, weighted, tile = scratch[0], scratch[1], scratch.shape[2]
    lower = n_steps >= 0  # not a literal, which would compile `count_moves` again
    for start in range(0, n_steps, tile):
        count = min(tile, n_steps - start)
        for i in range(len(weights)):
            first = i * n_coordinates * (len(columns) > n_coordinates)
            for d in range(n_coordinates):
                for t in range(0, count, 4):
                    deviation = load(4, columns, first + d, start + t) - centers[i, d]
                    store(deviations, d, t, deviation)
                    store(weighted, d, t, deviation * load(4, weights, i, start + t))
            count_moves(weighted, deviations, count, 0, lower, sums[i])
    for i in range(len(weights)):
        for d in range(n_coordinates):
            for other in range(d):
                sums[i, other, d] = sums[i, d, other]
