"""Random draws. They are made on the host, so a seed gives the same data on every backend."""

from numbers import Integral
from typing import Any

import numpy as np

from .backend import Array
from .objects import Objects
from .registry import to_numpy


def as_generator(rng: Any) -> Any:
    if hasattr(rng, "standard_normal"):
        return rng
    if rng is None or isinstance(rng, Integral | np.random.SeedSequence):
        return np.random.default_rng(rng)  # type: ignore[arg-type]
    raise TypeError(
        f"rng comes first, and must be a seed, a NumPy generator or hk.StableRNG, "
        f"not {type(rng).__name__}."
    )


def as_numpy_generator(rng: Any) -> np.random.Generator:
    """For draws that a `StableRNG` lacks. Such a one gives the seed."""
    rng = as_generator(rng)
    is_numpys = isinstance(rng, np.random.Generator)
    return rng if is_numpys else np.random.default_rng(rng.integers(2**62))


def draw(rng: Any, dist: Any, n: int, name: str) -> Array:
    if not hasattr(dist, "rand"):
        raise TypeError(f"{name} needs a method rand(rng, n) to be sampled.")
    draws = dist.rand(rng, n)
    draws = draws if isinstance(draws, Objects) else to_numpy(draws)
    if draws.shape[:1] != (n,):
        raise ValueError(f"{name}.rand returned shape {draws.shape} when asked for {n} draws.")
    return draws


def thresholds(probabilities: Array) -> Array:
    """Running sums, such that rounding can never choose a state of probability zero."""
    sums = np.cumsum(probabilities, axis=-1, dtype=np.float64)
    sums[sums >= sums[..., -1:]] = np.inf
    sums[sums == 0] = -1.0
    return sums
