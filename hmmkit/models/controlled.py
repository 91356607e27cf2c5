"""A model whose distributions take the controls as a further argument."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, as_array
from ..distributions import Family
from ..distributions.adapters import Adapter
from ..distributions.compound import Compound
from ..emissions import Emissions
from ..formatting import show
from ..optimization.driver import fit_by_gradient
from ..registry import namespace_of, register, to_numpy
from .abstract import check_dists
from .regression import Autoregression, LinearRegression, Regression, RegressionEmissions
from .stored import StoredHMM


class ControlledEmission(ABC):
    """The protocol of a distribution under controls. Subclassing it is optional.

    To be sampled it also needs `rand(rng, control_seq)`, which draws once for each step. Without
    `fit_(obs_seq, control_seq, weights)` it is fitted by gradients.
    """

    @abstractmethod
    def logdensityof(self, obs_seq: Array, control_seq: Array) -> Array:
        """One value for each step."""


@register
class ControlBoundEmission:
    """A distribution with the controls of some steps, which makes it an ordinary one for those."""

    constraints: ClassVar[dict[str, str]] = {"control_seq": "constant"}

    def __init__(self, dist: Any, control_seq: Array) -> None:
        self.dist, self.control_seq = dist, as_array(control_seq, "control_seq")

    def controls_for(self, n_steps: int) -> Array:
        """A single control serves for any number of steps."""
        controls = self.control_seq if self.control_seq.ndim else self.control_seq[None]
        if controls.shape[0] != 1:
            return controls
        return namespace_of(controls).broadcast_to(controls, (n_steps, *controls.shape[1:]))

    def logdensityof(self, obs_seq: Array) -> Array:
        return self.dist.logdensityof(obs_seq, self._beside(obs_seq))

    def _beside(self, obs_seq: Array) -> Array:
        shape = np.shape(obs_seq)
        return self.controls_for(shape[0] if shape else 1)

    def log_prior(self) -> Array:
        return self.dist.log_prior() if hasattr(self.dist, "log_prior") else 0.0

    def cdf(self, obs_seq: Array) -> Array:
        return self._method("cdf", "obs_seq, ")(obs_seq, self._beside(obs_seq))

    def _method(self, name: str, first: str = "") -> Any:
        if not hasattr(self.dist, name):
            kind = type(self.dist).__name__
            raise TypeError(f"{kind} needs a method {name}({first}control_seq) for this.")
        return getattr(self.dist, name)

    def _moment(self, name: str) -> Array:
        values = self._method(name)(self.controls_for(1))
        return values if self.control_seq.ndim or not np.ndim(values) else values[0, ...]

    def mean(self) -> Array:
        """At each step."""
        return self._moment("mean")

    def var(self) -> Array:
        return self._moment("var")

    def std(self) -> Array:
        return self._moment("std") if hasattr(self.dist, "std") else self.var() ** 0.5

    def rand(self, rng: Any, n: int) -> Array:
        return _call(self._method("rand", "rng, "), rng, self.controls_for(n), n=n)

    def fit_(self, obs_seq: Array, weights: Array) -> None:
        _call(self.dist.fit_, obs_seq, self._beside(obs_seq), weights=weights)

    def __repr__(self) -> str:
        return show("ControlBoundEmission", vars(self))


def _call(method: Any, *arguments: Any, **named: Any) -> Any:
    """Weights and controls look alike, so `weights` goes where the method has that name."""
    names, given = list(inspect.signature(method).parameters), list(arguments)
    for name, value in named.items():
        if name in names:
            given.insert(names.index(name), value)
        elif name == "weights":
            given.append(value)
    return method(*given)


def takes_controls(dist: Any) -> bool:
    """hmmkit's ordinary distributions ignore them."""
    return isinstance(dist, Regression) or not isinstance(dist, Family | Compound | Adapter)


def bind(dist: Any, control_seq: Array) -> Any:
    return ControlBoundEmission(dist, control_seq) if takes_controls(dist) else dist


def fit_controlled_(dists: list[Any], data: Sequences, gamma: Array, named: bool = True) -> None:
    """Missing steps are left out before binding, so that the controls stay in line."""
    backend, absent = data.backend, data.whole.absent
    if absent is not None:
        observed = np.flatnonzero(~to_numpy(absent))
        if not len(observed):
            return
        gamma = backend.take(gamma, observed)
        data = Sequences(backend, *(data.select(a, observed) for a in data.arrays))
    controls = data.select(data.control_seq, slice(None))
    _BoundEmissions(backend, [bind(dist, controls) for dist in dists], named).fit_(data, gamma)


class ControlledEmissionHMM(StoredHMM):
    """Like `HMM`, with `dists` that follow `ControlledEmission`, such as `LinearRegression`.

    hmmkit's ordinary distributions may be among them, and ignore the controls.
    """

    def obs_distributions(self, control_seq: Array = None) -> Sequence[Any]:
        if control_seq is None:
            raise TypeError("A ControlledEmissionHMM needs controls. Pass them as control_seq.")
        return [bind(dist, control_seq) for dist in self.dists]

    def join_emissions(self, backend: Backend, n_states: int) -> Emissions | None:
        first, *others = dists = check_dists(self.dists, n_states)
        alike = type(first) in (LinearRegression, Autoregression) and all(
            type(dist) is type(first) and dist.step_shape == first.step_shape for dist in others
        )
        return RegressionEmissions(backend, dists) if alike else None

    def fit_emissions_(self, data: Sequences, gamma: Array) -> None:
        if joined := self.join_emissions(data.backend, len(self.dists)):
            joined.fit_(data, gamma)
        else:
            fit_controlled_(self.dists, data, gamma)


class _BoundEmissions(Emissions):
    def fit_one_(self, dist: Any, obs: Array, weights: Array) -> None:
        if isinstance(dist, ControlBoundEmission) and not hasattr(dist.dist, "fit_"):
            fit_by_gradient(self.backend, dist.dist, obs, weights, dist.control_seq)
        else:
            super().fit_one_(dist, obs, weights)
