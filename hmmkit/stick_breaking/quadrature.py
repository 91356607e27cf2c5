"""The density of a normalised stick, as an integral over the remainder R that was dropped.

With u = logit R and S the tails of the row, the integrand is R**b * (1 - R) / prod(exp(u) + S).
It is smooth and log-concave in u, so the trapezoid rule converges geometrically. Below the least
tail it is a plain exponential, which for a small b is very long, so there the nodes spread out.
"""

from math import inf
from typing import Any

import numpy as np

from ..backend import Array, Arrays, Backend
from ..lanes import round_up

DEPTH = 36.0  # this far below its peak, in logarithms, the integrand is lost in rounding
N_SCOUTS, N_ZOOMS = 16, 3


def count_nodes(widest_gap: float) -> int:
    """Between tails far apart, in logarithms, the integrand can be level all the way."""
    return round_up((widest_gap + 60) / 0.75)


def _log_integrand(xp: Any, x: Array, knee: Array, tails: Array, b: Array) -> Arrays:
    """At `(rows, nodes)` points x, where u is about `knee + x`. It also returns log R."""
    stretch = xp.exp(-x / 2)
    u = knee + x - 2 * stretch
    log_remainder = -xp.logaddexp(-u, xp.zeros_like(u))
    logs = xp.sum(xp.log(xp.exp(u)[:, None, :] + tails[:, :, None]), axis=1)
    return (b + 1) * log_remainder - u - logs + xp.log1p(stretch), log_remainder


def integrate(backend: Backend, tails: Array, b: Array, n_nodes: int) -> Arrays:
    """For each row: the log of the integral, and the mean and variance of b log R under it."""
    xp, b = backend.xp, b[:, None]
    knee = xp.log(tails[:, -1:]) - 4
    low, high = -2 * xp.log(2 + DEPTH / b), xp.log1p(b) + DEPTH / 2 - knee + 2

    def nodes(count: int) -> Arrays:
        spacing = (high - low) / (count - 1)
        return low + spacing * backend.floats(np.arange(count)), spacing

    for _ in range(N_ZOOMS):
        x, spacing = nodes(N_SCOUTS)
        heights, _ = _log_integrand(xp, x, knee, tails, b)
        matters = heights > xp.max(heights, axis=1, keepdims=True) - DEPTH
        low = xp.maximum(xp.min(xp.where(matters, x, inf), axis=1, keepdims=True) - spacing, low)
        high = xp.minimum(xp.max(xp.where(matters, x, -inf), axis=1, keepdims=True) + spacing, high)
        if backend.differentiates:
            low, high = backend.constant(low), backend.constant(high)

    x, spacing = nodes(n_nodes)
    heights, log_remainder = _log_integrand(xp, x, knee, tails, b)
    top = xp.max(heights, axis=1, keepdims=True)
    masses, scaled = xp.exp(heights - top), b * log_remainder
    total = xp.sum(masses, axis=1)
    mean = xp.sum(masses * scaled, axis=1) / total
    variance = xp.sum(masses * (scaled - mean[:, None]) ** 2, axis=1) / total
    return xp.log(total * spacing[:, 0]) + top[:, 0], mean, variance
