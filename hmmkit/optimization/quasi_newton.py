"""SciPy's BFGS and L-BFGS, in units that suit the problem, restarted until nothing can gain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backend import Array
from ..memory import require_room
from .landscape import Landscape, Minimum, Point

MAX_RESTARTS = 30


def quasi_newton(
    landscape: Landscape,
    x: Array,
    method: str,
    max_iterations: int,
    report: Callable[[float], None],
) -> Minimum:
    if method == "bfgs":  # an update holds several at once
        require_room("The matrices of BFGS", (6, len(x), len(x)), 'Use method="lbfgs".')
    point = landscape.begin(x)
    history = [point.value]

    def record(value: float) -> None:
        history.append(value)
        report(value)

    probe = landscape.probe(point, None)
    for _ in range(MAX_RESTARTS):
        before, scales, remaining = point.value, probe.scales, max_iterations + 1 - len(history)
        if remaining <= 0:
            break
        point, inverse = _descend(landscape, point, scales, method, remaining, record)
        probe = landscape.probe(point, scales)
        if len(history) > max_iterations:
            break
        lower = None if probe.lowest is None else landscape.at(probe.lowest)
        point = lower or point
        if method == "bfgs":
            point = _polish(landscape, point, scales, inverse)
        if probe.gain > landscape.tolerance(point.value):
            probe = landscape.probe(point, scales)
        if probe.gain <= landscape.tolerance(point.value) or not point.value < before:
            break
    if len(history) > 1:
        history[-1] = point.value
    return Minimum(point.x, history, bool(probe.gain <= landscape.tolerance(point.value)))


def _descend(
    landscape: Landscape,
    start: Point,
    scales: Array,
    method: str,
    max_iterations: int,
    record: Callable[[float], None],
) -> tuple[Point, Array]:
    """Until progress is lost in rounding. It also returns the inverse Hessian, in `scales`."""
    from scipy.optimize import minimize

    best, previous, fine = start, start.value, landscape.eps < 1e-10

    def objective(z: Array) -> tuple[float, Array]:
        nonlocal best
        x = start.x + scales * z
        point = landscape.at(x) if z.any() else start
        if point is None:
            # Infinity would derail the line search. A rise like the hoped-for fall turns it back.
            return best.value + abs(best.gradient @ (x - best.x)), -scales * best.gradient
        best = point if point.value < best.value else best
        return point.value, scales * point.gradient

    def after_iteration(intermediate_result: Any) -> None:
        nonlocal previous
        gain, previous = previous - best.value, best.value
        record(best.value)
        # BFGS leaves the last digits to the polish, which needs its matrix.
        if gain < landscape.noise(best.value) * (1e3 if method == "bfgs" and fine else 0.1):
            raise StopIteration

    options: dict[str, Any] = {"maxiter": max_iterations, "gtol": 0}
    if method == "lbfgs":
        options |= {"ftol": 0, "maxcor": 30, "maxfun": 50 * max_iterations}
    name = "BFGS" if method == "bfgs" else "L-BFGS-B"
    result = minimize(
        objective, 0 * scales, jac=True, method=name, callback=after_iteration, options=options
    )
    return best, result.hess_inv


def _polish(landscape: Landscape, point: Point, scales: Array, inverse: Array) -> Point:
    """The gradient still points the way where the objective is too coarse to."""
    best, least, n_idle = point, np.inf, 0
    for _ in range(30):
        slopes, noise = scales * point.gradient, landscape.noise(point.value)
        move = -(inverse @ slopes)
        expected = abs(slopes @ move)
        n_idle += least / 2 < expected < noise
        if expected < least or point.value < best.value - noise or point is best:
            best, least = point, expected
        if expected < 1e-4 * noise or n_idle > 5:
            break
        trial = landscape.at(point.x + scales * move)
        if trial is None:
            break
        turn = scales * trial.gradient - slopes
        if trial.value <= best.value + noise:
            point = trial
        else:
            n_idle += 1
        if turn @ move > 0:  # the BFGS update
            projection = np.eye(len(move)) - np.outer(move, turn) / (turn @ move)
            inverse = projection @ inverse @ projection.T + np.outer(move, move) / (turn @ move)
    return best
