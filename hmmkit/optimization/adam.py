"""Adam, for models with many parameters, or data too large to score at every step."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..backend import Array
from .landscape import MAX_PROBED, Landscape, Minimum

MEMORY, SQUARE_MEMORY = 0.9, 0.99
PATIENCE = 10  # passes without a new best, before the rate is halved
TOLERANCE = 1e-6  # of the objective's size; Adam is for getting near an optimum


def adam(
    landscape: Landscape,
    x: Array,
    learning_rate: float,
    batches: Callable[[], Iterable[tuple[Any, ...]]],
    max_iterations: int,
    report: Callable[[float], None],
) -> Minimum:
    """An iteration is one pass over `batches()`, and the best point after any pass is returned."""
    point = landscape.begin(x)
    history, best_x, best_value = [point.value], x, point.value
    tolerance = max(TOLERANCE * abs(point.value), landscape.tolerance(point.value))
    units: Array = 1.0
    if len(x) <= MAX_PROBED:  # how far each number must move to matter to one observation
        reach = landscape.probe(point, None).scales * np.sqrt(max(landscape.n_terms, 1))
        units = np.minimum(reach, np.maximum(abs(x), 1))

    rate, mean, square, n_steps, n_stalled, feasible = learning_rate, 0 * x, 0 * x, 0, 0, x
    while len(history) <= max_iterations and rate > 1e-3 * learning_rate:
        for batch in batches():
            here = landscape.at(x, *batch)
            if here is None:
                x, rate, mean = feasible, rate / 2, 0 * x
                continue
            feasible, n_steps, slopes = x, n_steps + 1, units * here.gradient
            mean = MEMORY * mean + (1 - MEMORY) * slopes
            square = SQUARE_MEMORY * square + (1 - SQUARE_MEMORY) * slopes**2
            spread = np.sqrt(square / (1 - SQUARE_MEMORY**n_steps)) + 1e-8 * landscape.unit
            x = x - rate * units * mean / (1 - MEMORY**n_steps) / spread
        value = landscape.value(x)
        n_stalled = 0 if value < best_value - tolerance / 100 else n_stalled + 1
        if value < best_value:
            best_x, best_value = x, value
        if n_stalled == PATIENCE:
            rate, n_stalled = rate / 2, 0
        history.append(value if np.isfinite(value) else history[-1])
        report(history[-1])

    gain = landscape.probe(landscape.begin(best_x), None).gain
    tolerance = max(TOLERANCE * abs(best_value), landscape.tolerance(best_value))
    return Minimum(best_x, history, bool(gain <= tolerance))
