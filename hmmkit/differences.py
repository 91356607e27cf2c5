"""Derivatives of log-densities by central differences, for backends with no autodiff."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import tree
from .backend import Array
from .domains import unchecked
from .registry import to_numpy

# The second difference, over the first. Below this the step is short enough for about 9 digits.
CURVATURE = 1e-4
MAX_TRIES = 40


def _slope(evaluate: Callable[[float], Array], x: float, center: Array, weights: Array) -> float:
    """The derivative at `x` of `weights @ evaluate(x)`, taken term by term to limit rounding."""
    step, may_grow, slope = 1e-5 * abs(x) or 1e-5, True, 0.0
    sizes = abs(weights)
    for _ in range(MAX_TRIES):
        low, high = x - step, x + step
        if not low < x < high:
            break
        below, above = evaluate(low), evaluate(high)
        first, second = sizes @ abs(above - below), sizes @ abs(above + below - 2 * center)
        rounding = 1e-15 * sizes @ abs(center)
        if not np.isfinite(first + second):
            step, may_grow = step / 16, False
            continue
        slope = weights @ (above - below) / (high - low)
        if second > CURVATURE * first + 4 * rounding:
            step, may_grow = step / 8, False
        elif may_grow and first < 1e10 * rounding and step < 1e12 * max(abs(x), 1):
            step *= 8 if first else 4096  # the change is so small that rounding shows in it
        else:
            break
    return float(slope)


def weighted_gradient(function: Callable[[Any], Array], model: Any, weights: Array) -> Any:
    """The gradient of `weights @ function(model)`, shaped like `model`.

    Terms of zero weight are left out, so they may be infinite.
    """
    leaves, structure = tree.flatten(model)
    values = [np.array(to_numpy(leaf)) for leaf in leaves]
    values = [value.astype(np.float64) if value.dtype.kind == "f" else value for value in values]
    counted = weights != 0
    weights = weights[counted]

    def evaluate() -> Array:
        return function(tree.unflatten(structure, [value.copy()[()] for value in values]))[counted]

    def slope(value: Array, index: Any) -> float:
        x = float(value[index])

        def at(moved: float) -> Array:
            value[index] = moved
            try:
                return evaluate()
            except (ValueError, ArithmeticError):  # the step left the parameter's domain
                return np.full(len(weights), np.nan)
            finally:
                value[index] = x

        return _slope(at, x, center, weights)

    with unchecked():
        center = evaluate()
        slopes = [
            np.reshape([slope(value, index) for index in np.ndindex(value.shape)], value.shape)
            if value.dtype.kind == "f"
            else value
            for value in values
        ]
    return tree.unflatten(structure, slopes)
