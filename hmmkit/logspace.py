"""Arithmetic on logarithms in which exact zeros give -inf, and no NaN in any derivative."""

from math import inf
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any


def log(xp: Any, x: Array) -> Array:
    if xp is np:  # which has no derivatives to protect
        with np.errstate(divide="ignore"):
            return np.log(x)
    zero = x == 0
    return xp.where(zero, -inf, xp.log(xp.where(zero, 1.0, x)))


def finite(xp: Any, x: Array) -> Array:
    """Zero in place of -inf, so that subtracting it from -inf gives no NaN."""
    return xp.where(x == -inf, 0.0, x)


def best(xp: Any, x: Array, axis: int) -> Array:
    return xp.max(x, axis=axis)


def logsumexp(xp: Any, x: Array, axis: int) -> Array:
    top = finite(xp, xp.max(x, axis=axis, keepdims=True))
    return log(xp, xp.sum(xp.exp(x - top), axis=axis)) + xp.squeeze(top, axis=axis)


def capped_exp(xp: Any, x: Array) -> Array:
    """For gradients at probabilities of zero, which can truly be beyond the range of a float."""
    cap = 690.0 if x.dtype == xp.float64 else 70.0
    return xp.exp(xp.where(x > cap, cap, x))


def choose(xp: Any, scores: Array, *uniforms: Array) -> Array:
    """Along the last axis: the first of the best, or given a uniform for each, a random one."""
    if uniforms:
        top = finite(xp, xp.max(scores, axis=-1, keepdims=True))
        sums = xp.cumulative_sum(xp.exp(scores - top), axis=-1)
        total = sums[..., -1:]
        scores = xp.astype((sums > uniforms[0][..., None] * total) | (sums == total), xp.int8)
    return xp.argmax(scores, axis=-1)
