"""Observations of any Python type, which distributions take one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .backend import Array
from .domains import stacked_if_mixed
from .registry import owner


class Objects(np.ndarray):
    """One object for each step. No backend converts it."""


def as_objects(values: Iterable[Any]) -> Objects:
    if isinstance(values, Mapping | set) or is_frame(values) or not isinstance(values, Iterable):
        raise TypeError(f"obs_seq must be a list of steps, not {type(values).__name__}.")
    return np.fromiter(values, dtype=object).view(Objects)


def is_frame(values: Any) -> bool:
    return hasattr(type(values), "columns")


def is_absent(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ == "NAType"


class OneAtATime(ABC):
    """Subclass this for a distribution over any objects, such as words or tuples.

    Under controls, each method gets that step's control as a further argument. A `fit_` gets a
    sequence of the objects; without one, the distribution is fitted by gradients.
    """

    @abstractmethod
    def logdensityof_one(self, obs: Any, *control: Any) -> Any:
        """The log-density of one observation."""

    def rand_one(self, rng: Any, *control: Any) -> Any:
        """One draw."""
        raise TypeError(f"{type(self).__name__} needs a method rand_one(rng) to be sampled.")

    def logdensityof(self, obs_seq: Any, *control_seq: Any) -> Array:
        values = [*map(self.logdensityof_one, obs_seq, *control_seq)]
        return stacked_if_mixed(values) if any(map(owner, values)) else np.array(values, float)

    def rand(self, rng: Any, steps: Any) -> Objects:
        """`steps` is a number of draws, or a control for each."""
        if isinstance(steps, int):
            return as_objects(self.rand_one(rng) for _ in range(steps))
        return as_objects(self.rand_one(rng, control) for control in steps)


def takes_objects(dist: Any) -> bool:
    """Mixtures and distributions bound to controls do if their parts do."""
    if isinstance(dist, OneAtATime):
        return True
    parts = (
        getattr(dist, "components", None) or [vars(dist).get("dist")]
        if hasattr(dist, "__dict__")
        else []
    )
    scalar = getattr(dist, "step_shape", ()) == ()
    return scalar and isinstance(parts, list) and bool(parts) and all(map(takes_objects, parts))
