"""Adam, for models with many parameters, or data too large to score at every step."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array
from .landscape import MAX_PROBED, Landscape, Minimum

MEMORY, SQUARE_MEMORY = 0.9, 0.99
PATIENCE = 10  # passes without a new best, before the rate is halved
TOLERANCE = 1e-6  # of the objective's size; Adam is for getting near an optimum


class Momentum(NamedTuple):
    """Running means of the slopes and of their squares, on any backend."""

    mean: Array
    square: Array

    def update(
        self, slopes: Array, n_steps: Array, least: float, square_memory: float = SQUARE_MEMORY
    ) -> tuple["Momentum", Array]:
        """Also returns the step, at a rate of 1. Slopes well under `least` move nothing."""
        mean = MEMORY * self.mean + (1 - MEMORY) * slopes
        square = square_memory * self.square + (1 - square_memory) * (slopes * slopes)
        spread = (square / (1 - square_memory**n_steps) + least**2) ** 0.5
        return Momentum(mean, square), mean / (1 - MEMORY**n_steps) / spread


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

    rate, momentum, n_steps, n_stalled, feasible = learning_rate, Momentum(0 * x, 0 * x), 0, 0, x
    while len(history) <= max_iterations and rate > 1e-3 * learning_rate:
        for batch in batches():
            here = landscape.at(x, *batch)
            if here is None:
                x, rate, momentum = feasible, rate / 2, momentum._replace(mean=0 * x)
                continue
            feasible, n_steps = x, n_steps + 1
            momentum, step = momentum.update(units * here.gradient, n_steps, 1e-8 * landscape.unit)
            x = x - rate * units * step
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
