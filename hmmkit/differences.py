"""Derivatives by central differences, for backends with no autodiff."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend, Linearization
from .domains import unchecked
from .registry import to_numpy
from .selection import doubled

# The second difference, over the first. Below this the step is short enough for about 9 digits.
CURVATURE = 1e-4
MAX_TRIES = 40


class Differences:
    """Finds a step to suit each parameter's scale, and remembers it for the next gradient."""

    def __init__(self) -> None:
        self.steps: dict[Any, float] = {}

    def gradient(
        self,
        function: Callable[..., Array],
        arrays: Sequence[Any],
        weights: Array,
        name: Any = None,
    ) -> list[Array]:
        """Of `weights @ function(*arrays)`. Terms of zero weight are left out, and may be infinite.

        Differences are taken term by term, which limits rounding.
        """
        values = [np.array(array, dtype=np.float64) for array in arrays]
        counted = slice(None) if weights.all() else np.flatnonzero(weights)
        weights = weights[counted]
        sizes = abs(weights)

        def evaluate() -> Array:
            return function(*(value.copy()[()] for value in values))[counted]

        def moved(value: Array, index: Any, x: float) -> Array:
            before, value[index] = value[index], x
            try:
                return evaluate() - center
            except (ValueError, ArithmeticError):  # the step left the parameter's domain
                return center * np.nan
            finally:
                value[index] = before

        def slope(k: int, index: Any) -> float:
            x, found, may_grow = float(values[k][index]), 0.0, True
            if np.isinf(x):  # such as the bias of a forbidden move
                return 0.0
            shortest, longest = 1e-11 * abs(x), 1e12 * max(abs(x), 1)
            step = max(self.steps.get((name, k, index), 1e-5 * abs(x) or 1e-5), shortest)
            for _ in range(MAX_TRIES):
                below, above = (moved(values[k], index, x + sign * step) for sign in (-1, 1))
                first, second = sizes @ abs(above - below), sizes @ abs(above + below)
                # Terms that do not move add no rounding, however much they weigh.
                rounding = errors @ (above != below) if first else errors.sum()
                allowed = CURVATURE * first + 1e6 * rounding
                if np.isfinite(first + second):
                    found = weights @ (above - below) / ((x + step) - (x - step))
                if not second <= allowed < np.inf and step > shortest:
                    step, may_grow = step / 8, False
                elif (
                    may_grow and first < 1e9 * rounding and 64 * second < allowed and step < longest
                ):
                    step *= 8 if first else 4096  # so small a change is partly rounding
                else:
                    break
            if first + second > 0:
                self.steps[name, k, index] = step
            return float(found)

        with unchecked(), doubled():
            center = evaluate()
            errors = 1e-15 * sizes * abs(center)
            return [
                np.reshape([slope(k, index) for index in np.ndindex(value.shape)], value.shape)
                for k, value in enumerate(values)
            ]


def joined(arrays: Sequence[Any]) -> Array:
    return np.concatenate([to_numpy(array).ravel() for array in arrays])


def linearize(backend: Backend, function: Callable[[Arrays, Arrays], Arrays]) -> Linearization:
    differences = Differences()

    def linearized(arrays: Sequence[Array], constants: Arrays) -> tuple[Arrays, Any]:
        def outputs(*varied: Array) -> Arrays:
            return function(tuple(map(backend.adopt, varied)), constants)

        def pull(weights: Arrays) -> list[Array]:
            return differences.gradient(lambda *v: joined(outputs(*v)), arrays, joined(weights))

        return outputs(*arrays), pull

    return linearized


def stepwise_slopes(terms: Callable[[Array], Array], values: Array, weights: Array) -> Array:
    """Of the weighted `terms(values)`, `(K, T)`, in which column t depends on `values[t]` alone.

    Every step finds its own length of difference. Where none gives finite terms, the slope is zero.
    """
    columns, counted = values.reshape(len(values), -1), weights != 0
    center, slopes, sizes = terms(values), np.zeros(columns.shape), abs(weights)
    rounding = 1e-15 * np.where(counted, sizes * abs(center), 0).sum(axis=0)

    def moved(k: int, column: Array) -> Array:
        changed = columns.copy()
        changed[:, k] = column
        return np.where(counted, terms(changed.reshape(values.shape)) - center, 0)

    for k, x in enumerate(columns.T):
        pending = ~np.isnan(x)
        step = np.where(
            pending, 1e-4 * np.fmax(abs(x), np.std(x[pending]) if pending.any() else 0), 0
        )
        step[pending & (step == 0)] = 1e-4
        for _ in range(MAX_TRIES):
            below, above = moved(k, x - step), moved(k, x + step)
            first, second = ((sizes * abs(above + sign * below)).sum(axis=0) for sign in (-1, 1))
            found = (weights * (above - below)).sum(axis=0) / ((x + step) - (x - step))
            slopes[:, k] = np.where(pending & np.isfinite(found), found, slopes[:, k])
            close = (second <= CURVATURE * first + 1e6 * rounding) & np.isfinite(second)
            pending &= ~close & (step > 1e-11 * abs(x))
            if not pending.any():
                break
            step[pending] /= 8
    return slopes.reshape(values.shape)
