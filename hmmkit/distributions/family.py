"""The base of distributions that are scored and fitted for all their states in one pass."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ..backend import Array, Backend
from ..domains import Domain
from ..formatting import show
from ..registry import public, register

if TYPE_CHECKING:
    from .floors import SpreadFloor

# From observations, and whether single coordinates may be NaN, to an (N, T) table.
Tabulator = Callable[[Array, bool], Array]


class Family(ABC):
    """A subclass writes its mathematics once, for a *stack*, and inherits the protocol.

    A stack is an instance whose parameters have a leading axis of N states. `tabulator` and
    `statistics` get one in the backend's arrays, and `maximizer` gets one in NumPy's.
    """

    domains: ClassVar[dict[str, Domain]]  # the parameters, in order
    constraints: ClassVar[dict[str, str]]
    # Whether a value outside the support is a mistake in the data, and not merely impossible.
    rejects_unsupported: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "domains" in vars(cls):
            cls.constraints = {name: domain.constraint for name, domain in cls.domains.items()}
        else:  # what a subclass declares adds to what it inherits
            inherited = getattr(super(cls, cls), "constraints", {})
            cls.constraints = inherited | vars(cls).get("constraints", {})

    @public
    def __init__(self, *parameters: Any) -> None:
        register(type(self))
        for (name, domain), value in zip(self.domains.items(), parameters, strict=True):
            # A number may instead be given for each step, in a model with controls.
            accepted = domain.accept(value, f"{type(self).__name__}'s {name}", domain.ndim == 0)
            setattr(self, name, accepted)

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    @abstractmethod
    def tabulator(self, backend: Backend) -> Tabulator:
        """Work out what depends on the parameters alone, and return what does the rest."""

    @abstractmethod
    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Any:
        """Sufficient statistics under (N, T) weights.

        They are a named tuple of arrays, states first, with the weight in `total`. Those of two
        stretches of data combine with `+`.
        """

    @abstractmethod
    def maximizer(self, statistics: Any, floor: SpreadFloor) -> tuple[Array, ...]:
        """The parameters of highest likelihood. Every state has some weight."""

    def gradient(self, statistics: Any) -> tuple[Array, ...]:
        """Of the weighted log-likelihood, for each parameter of a NumPy stack."""
        raise NotImplementedError

    @abstractmethod
    def rand(self, rng: Any, n: int) -> Array:
        """`n` draws, as a NumPy array."""

    def support(self, values: Array) -> tuple[Array, str]:
        """Which NumPy `values` some parameters could produce, and the rule in words."""
        return np.ones(values.shape, dtype=bool), ""

    def logdensityof(self, obs_seq: Any) -> Array:
        """The log-density of each step, or of a single observation. What is missing counts 0."""
        from ..protocol import stacked_logdensityof

        return stacked_logdensityof(self, obs_seq)

    def fit_(self, obs_seq: Any, weights: Any = None) -> None:
        """Set the parameters to those of highest weighted likelihood."""
        from ..protocol import stacked_fit_

        stacked_fit_(self, obs_seq, weights)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The default takes as long as an iteration of a small fit."""
        made = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(made)[name] = value if isinstance(value, float) else copy.deepcopy(value, memo)
        return made

    def __repr__(self) -> str:
        return show(type(self).__name__, {name: getattr(self, name) for name in self.domains})
