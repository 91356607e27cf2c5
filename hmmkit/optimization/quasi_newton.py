"""SciPy's BFGS and L-BFGS, in units that suit the problem, restarted until nothing can gain."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backend import Array
from .landscape import Landscape, Minimum, Point

MAX_RESTARTS = 30


def quasi_newton(
    landscape: Landscape,
    x: Array,
    method: str,
    max_iterations: int,
    report: Callable[[float], None],
) -> Minimum:
    point = landscape.begin(x)
    history = [point.value]

    def record(value: float) -> None:
        history.append(value)
        report(value)

    scales, gain = landscape.probe(point, None)
    for _ in range(MAX_RESTARTS):
        before, remaining = point.value, max_iterations + 1 - len(history)
        if remaining <= 0:
            break
        point = _descend(landscape, point, scales, method, remaining, record)
        scales, gain = landscape.probe(point, scales)
        if gain <= landscape.tolerance(point.value) or not point.value < before:
            break
    history[-1] = point.value
    return Minimum(point.x, history, bool(gain <= landscape.tolerance(point.value)))


def _descend(
    landscape: Landscape,
    start: Point,
    scales: Array,
    method: str,
    max_iterations: int,
    record: Callable[[float], None],
) -> Point:
    from scipy.optimize import minimize

    best, previous = start, start.value

    def objective(z: Array) -> tuple[float, Array]:
        nonlocal best
        x = start.x + scales * z
        point = landscape.at(x) if z.any() else start
        if point is None:
            # Infinity would derail the line search. A rise like the hoped-for fall turns it back.
            return best.value + abs(best.gradient @ (x - best.x)), -scales * best.gradient
        best = point if point.value < best.value else best
        return point.value, scales * point.gradient

    def settled(point: Point) -> bool:
        """Below this slope, a line search would be comparing rounding errors."""
        margin = 10 if method == "bfgs" else 1e-3  # only BFGS has a matrix to polish with
        return bool(abs(scales * point.gradient).max() ** 2 < margin * landscape.noise(point.value))

    def after_iteration(intermediate_result: Any) -> None:
        nonlocal previous
        gain, previous = previous - best.value, best.value
        record(best.value)
        if settled(best) and gain < 30 * landscape.noise(best.value):
            raise StopIteration

    options: dict[str, Any] = {"maxiter": max_iterations, "gtol": 0}
    if method == "lbfgs":
        options |= {"ftol": 0, "maxcor": 30, "maxfun": 50 * max_iterations}
    if settled(start):
        return _polish(landscape, start, scales, np.eye(len(scales))) if method == "bfgs" else start
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="scipy")  # a failed line search is judged later
        name = "BFGS" if method == "bfgs" else "L-BFGS-B"
        result = minimize(
            objective, 0 * scales, jac=True, method=name, callback=after_iteration, options=options
        )
    return (
        _polish(landscape, best, scales, result.hess_inv)
        if method == "bfgs" and settled(best)
        else best
    )


def _polish(landscape: Landscape, point: Point, scales: Array, inverse: Array) -> Point:
    """The gradient still points the way where the objective is too coarse to."""
    best, least = point, np.inf
    for _ in range(30):
        slopes, noise = scales * point.gradient, landscape.noise(point.value)
        move = -(inverse @ slopes)
        if (expected := abs(slopes @ move)) < least or point.value < best.value - noise:
            best, least = point, expected
        trial = None if expected < 1e-4 * noise else landscape.at(point.x + scales * move)
        if trial is None or trial.value > best.value + noise:
            break
        turn, point = scales * trial.gradient - slopes, trial
        if turn @ move > 0:  # the BFGS update
            projection = np.eye(len(move)) - np.outer(move, turn) / (turn @ move)
            inverse = projection @ inverse @ projection.T + np.outer(move, move) / (turn @ move)
    return best
