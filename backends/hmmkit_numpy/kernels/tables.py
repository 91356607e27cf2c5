"""Single passes over `(state, step)` tables, which NumPy would make in several."""

import functools
from typing import Any

from hmmkit.backend import Array, Formula

from . import elementary
from .compiler import Kernel, kernel
from .simd import inlined, load, load_each, splat, store, sum_lanes

WIDTH = 16


@functools.cache
def tabulator(formula: Formula) -> Kernel:
    """Compile `formula` into a loop over states and at least `WIDTH` steps."""

    @inlined
    def evaluate(*vectors: Any) -> Any:
        return formula(elementary, *vectors)

    def tabulate(per_step: tuple[Array, ...], per_state: tuple[Array, ...], table: Array) -> None:
        n_states, n_steps = table.shape
        for i in range(n_states):
            parameters = load_each(1, per_state, i)
            for start in range(0, n_steps, WIDTH):
                t = min(start, n_steps - WIDTH)
                store(table, i, t, evaluate(*(load_each(WIDTH, per_step, t) + parameters)))

    code = formula.__code__
    return kernel(tabulate, repr((code.co_qualname, code.co_code, code.co_consts, code.co_names)))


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
