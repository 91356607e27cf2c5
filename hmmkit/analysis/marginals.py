"""What residuals and forecasts need to know of one state's distribution."""

from typing import Any

import numpy as np

from ..backend import Array
from ..distributions.describing import marginal, mean
from ..models import ControlBoundEmission
from ..registry import to_numpy


def mean_of(dist: Any) -> Array:
    """Users' distributions give theirs by a method `mean`, which takes any controls."""
    if isinstance(dist, ControlBoundEmission):
        if hasattr(dist.dist, "given"):
            return mean_of(dist.dist.given(dist.control_seq))
        return to_numpy(mean(dist.dist, dist.control_seq))
    return to_numpy(mean(dist))


def cdf_of(dist: Any, values: Array) -> Array:
    """From `(T,)` or `(T, D)` values to NumPy's probabilities, coordinate by coordinate."""
    if values.ndim > 1 and getattr(dist, "step_shape", ()) != ():
        columns = range(values.shape[1])
        return np.stack([cdf_of(marginal(dist, k), values[:, k]) for k in columns], axis=1)
    if not hasattr(dist, "cdf"):
        raise TypeError(f"{type(dist).__name__} needs a method cdf(obs_seq) for this.")
    return to_numpy(dist.cdf(values)).astype(float).reshape(values.shape)
