"""An objective on one vector, and what its surroundings say about scale and convergence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..backend import Array

MAX_PROBED = 200  # past this many numbers, each array is probed as a whole
LEAST_BEND = 30  # in units of rounding
SATURATION = 40.0  # a logit that moves this far takes its probability below rounding


class Point(NamedTuple):
    x: Array
    value: float
    gradient: Array


class Probe(NamedTuple):
    scales: Array  # for each number, one over the root of the curvature along it
    gain: float  # the most that moving any one could still gain
    lowest: Array  # a point that was clearly lower, if the probe met one, and otherwise None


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

    def probe(self, point: Point, scales: Array | None) -> Probe:
        """Step downhill in each number, so that no result depends on the parameters' units."""
        found, gain = np.empty(len(point.x)), 0.0
        lowest, fall = None, 10 * self.noise(point.value)
        for group in self.groups:
            if group.start == group.stop:
                continue
            direction = np.zeros(len(point.x))
            slope = float(np.hypot.reduce(point.gradient[group], initial=0))  # squares underflow
            direction[group] = -point.gradient[group] / slope if slope else 1
            size = max(float(abs(point.x[group]).max()), 1.0)
            known = None if scales is None else scales[group.start]
            step, change = self._feel(point, direction, slope, size, known)
            found[group], offered = self._judge(point.value, slope, size, step, change)
            gain = max(gain, offered)
            if -change > fall:
                lowest, fall = point.x + step * direction, -change
        return Probe(found, gain, lowest)

    def _feel(
        self, point: Point, direction: Array, slope: float, size: float, scale: float | None
    ) -> tuple[float, float]:
        """A step that is short, yet bends the objective beyond rounding; and the change there."""
        noise = self.noise(point.value)
        least, most = LEAST_BEND * noise, max(100 * LEAST_BEND * noise, 0.01 * self.unit)
        step = 1e-4 * size if scale is None else scale * np.sqrt(1e3 * least)
        short, long = 0.0, np.inf
        for _ in range(60):
            change, taken = self.value(point.x + step * direction) - point.value, step
            bend = abs(change + slope * step)  # half the curvature, times step**2
            if bend > most:
                long, step = step, step * max(np.sqrt(np.sqrt(least * most) / bend), 1e-3)
            elif change <= -slope * step - least and -change < most / 100:
                short, step = step, 2 * step  # it falls ever faster: a probability wants to return
            elif bend >= least or step >= 1e100 or (step > size and not slope):
                break
            elif step > size and slope * step < least:  # straight to where the slope should show
                short, step = step, min(3 * least / slope, 1e100)
            else:
                short, step = step, step * 100
            if short > 0 and long < np.inf:
                step = np.sqrt(short * long)
        # A slope that is exponential, like that of a logit, is all gained within a few units.
        if change < -10 * noise and bend > 0.01 * -change and taken < SATURATION and slope < 1e-2:
            further = self.value(point.x + SATURATION * direction) - point.value
            if further < change and -further < 100 * slope:
                return SATURATION, further
        return taken, change

    def _judge(
        self, value: float, slope: float, size: float, step: float, change: float
    ) -> tuple[float, float]:
        """The scale, and what is left to gain."""
        if not np.isfinite(change):  # it stands against a wall, with the slope pushing into it
            return step, slope * size
        least, bend = LEAST_BEND * self.noise(value), abs(change + slope * step)
        scale = step / np.sqrt(2 * max(bend, least))
        if change <= -slope * step - least:  # concave, so this is no minimum
            return min(scale, size) if change < -2 * slope * step else scale, np.inf
        level = abs(change) < 0.1 * bend and step >= min(size, SATURATION)
        if bend < least or level:  # as for a probability that has all but reached zero
            return min(scale, 30 * size), max(-change, 0)
        return scale, (slope * scale) ** 2 / 2
