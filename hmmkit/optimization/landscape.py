"""An objective on one vector, and what its surroundings say about scale and convergence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..backend import Array

MAX_PROBED = 200  # past this many numbers, each array is probed as a whole


class Point(NamedTuple):
    x: Array
    value: float
    gradient: Array


class Minimum(NamedTuple):
    x: Array
    history: list[float]  # the objective at the start, and after each iteration
    converged: bool


class Landscape:
    """Where the objective is not finite, or raises a `ValueError`, it counts as infinite."""

    def __init__(
        self,
        value: Callable[[Array], float],
        with_gradient: Callable[..., tuple[float, Array]],
        groups: Sequence[slice],
        precision: str,
        n_terms: int = 0,
    ) -> None:
        self._value, self._with_gradient, self.n_terms = value, with_gradient, n_terms
        size = groups[-1].stop
        self.groups = groups if size > MAX_PROBED else [slice(k, k + 1) for k in range(size)]
        self.eps = float(np.finfo(precision).eps)
        self.unit = 1.0

    def begin(self, x: Array) -> Point:
        """Here an error is the user's to see."""
        point = Point(x, *self._with_gradient(x))
        if not np.isfinite(point.value) or not np.isfinite(point.gradient).all():
            what = "gradient is not finite" if np.isfinite(point.value) else f"is {point.value}"
            raise ValueError(f"At the starting parameters, the objective {what}.")
        self.unit = min(abs(point.value), 1.0) or 1.0
        return point

    def value(self, x: Array) -> float:
        try:
            value = self._value(x)
        except (ValueError, ArithmeticError):
            return np.inf
        return value if np.isfinite(value) else np.inf

    def at(self, x: Array, *batch: object) -> Point | None:
        try:
            point = Point(np.array(x), *self._with_gradient(x, *batch))
        except (ValueError, ArithmeticError):
            return None
        return point if np.isfinite(point.value) and np.isfinite(point.gradient).all() else None

    def noise(self, value: float) -> float:
        """How far rounding alone can move the objective."""
        return 4 * self.eps * max(abs(value), self.unit, self.n_terms)

    def tolerance(self, value: float) -> float:
        """A gain too small to matter."""
        return self.noise(value) * (1e4 if self.eps < 1e-10 else 4)

    def probe(self, point: Point, scales: Array | None) -> tuple[Array, float]:
        """For each number, one over the root of the curvature; and the most that any could gain.

        Measured by stepping downhill in each, neither depends on the units of the parameters.
        """
        x, value, gradient = point
        noise, tolerance = self.noise(value), self.tolerance(value)
        least = 30 * noise
        most = max(100 * least, 0.01 * self.unit)
        found, best_gain = np.empty(len(x)), 0.0
        for group in self.groups:
            if group.start == group.stop:
                continue
            direction = np.zeros(len(x))
            slope = float(np.linalg.norm(gradient[group]))
            direction[group] = -gradient[group] / slope if slope else 1
            size = max(float(abs(x[group]).max()), 1.0)
            step = 1e-4 * size if scales is None else scales[group.start] * np.sqrt(1e3 * least)
            short, long = 0.0, np.inf  # steps whose effect was lost in rounding, or too large
            for _ in range(24):
                change = self.value(x + step * direction) - value
                bend, taken = abs(change + slope * step), step  # half the curvature, times step**2
                if bend > most:
                    long = step
                    step *= max(np.sqrt(np.sqrt(least * most) / bend), 1e-3)
                elif bend < least and step < 1e9 * size:
                    short = step
                    step *= 100 if bend > noise else 1e3
                else:
                    break
                if not short < step < long:
                    step = np.sqrt(short * long)
            if not np.isfinite(bend):  # it stands against a wall, with the slope pushing into it
                found[group], best_gain = taken, max(best_gain, slope * size)
            elif abs(change) <= tolerance and not least <= bend <= 2 * tolerance:
                # Level, as for a probability that has all but reached zero.
                found[group] = min(taken / np.sqrt(2 * max(bend, least)), 30 * size)
            else:
                found[group] = taken / np.sqrt(2 * max(bend, least))
                best_gain = max(best_gain, (slope * found[group.start]) ** 2 / 2)
        return found, best_gain
