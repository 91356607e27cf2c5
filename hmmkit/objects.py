"""Observations of any Python type, which distributions take one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .backend import Array
from .domains import stacked_if_mixed
from .registry import owner, to_numpy


class Objects(np.ndarray):
    """One object for each step. No backend converts it."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from the steps, such as their sum, is no longer steps."""
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain


def as_objects(values: Iterable[Any]) -> Objects:
    if isinstance(values, Mapping | set) or is_frame(values) or not isinstance(values, Iterable):
        raise TypeError(f"obs_seq must be a list of steps, not {type(values).__name__}.")
    return np.fromiter(values, dtype=object).view(Objects)


def as_plain(obs_seq: Array) -> Array:
    """For users' code: numbers, and arrays of one shape, as the array that they would make."""
    if not isinstance(obs_seq, Objects):
        return obs_seq
    objects = obs_seq.view(np.ndarray)
    steps = [to_numpy(step) if owner(step) else step for step in objects]
    kinds = set(map(type, steps))
    if kinds == {np.ndarray}:
        alike = len({step.shape for step in steps}) == 1
        return np.stack(steps) if alike else objects
    if all(kind in (bool, int, float) or issubclass(kind, np.number | np.bool_) for kind in kinds):
        numbers = np.array(steps)
        if numbers.tolist() == steps:  # a very large integer may have been rounded
            return numbers
    return objects


def is_frame(values: Any) -> bool:
    return hasattr(type(values), "columns")


def is_absent(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ == "NAType"


class OneAtATime(ABC):
    """Subclass this for a distribution over any objects, such as words or tuples.

    Under controls, each method gets that step's control as a further argument. A `fit_` gets a
    NumPy array of the observed steps, which is numeric if they are numbers. Without one, the
    distribution is fitted by gradients.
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
