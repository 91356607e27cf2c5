"""What sets angles apart: their means are directions, and a cdf must cut the circle somewhere."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..backend import Array, Backend
from ..errors import notify
from .describing import mean, var

TURN = 2 * math.pi


def is_angle(dist: Any) -> Array:
    """A NumPy boolean, or one for each coordinate."""
    return np.asarray(getattr(dist, "_is_angle", False))


def has_resultant(dist: Any) -> bool:
    return hasattr(dist, "_resultant_on") or bool(is_angle(dist).any())


def resultant(backend: Backend, dist: Any) -> tuple[Array, Array]:
    """The means of the cosine and of the sine of a draw."""
    if hasattr(dist, "_resultant_on"):
        found: tuple[Array, Array] = dist._for_moments(backend)._resultant_on(backend)
        return found
    if not has_resultant(dist):
        raise TypeError(
            f"{type(dist).__name__} is mixed with angles, but it has no mean direction. Use "
            "VonMises, Uniform, Normal or DiscreteNonParametric."
        )
    direction, length = backend.floats(mean(dist)), 1 - backend.floats(var(dist))
    return length * backend.xp.cos(direction), length * backend.xp.sin(direction)


def warn_of_degrees(angles: Array) -> None:
    """Radians wrap, so any number is legal. These would be far likelier as degrees."""
    seen = angles[~np.isnan(angles)]
    within = seen[abs(seen) <= 360]
    if len(within) > 0.9 * len(seen) and np.ptp(within) > TURN and abs(within).max() > 1.5 * TURN:
        notify(
            "The angles in obs_seq span more than a turn and look like degrees, but VonMises "
            "takes radians. Convert them with np.radians, or wrap them if they are radians."
        )


def check_radians(dists: Iterable[Any], values: Array) -> None:
    """Warn if a column of NumPy `values` holds angles for some distribution, in degrees."""
    masks = [mask for mask in map(is_angle, dists) if mask.any()]
    if masks and values is not None:
        columns = values.reshape(len(values), -1).T
        marked = {k for mask in masks for k in np.flatnonzero(mask).tolist()}
        for k in marked & {*range(len(columns))}:  # a wrong shape has its own error
            warn_of_degrees(columns[k])
