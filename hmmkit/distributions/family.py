"""The base of distributions that are scored and fitted for all their states in one pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..data import Sequences, as_array, as_count
from ..domains import Domain
from ..formatting import show
from ..memory import require_room
from ..pickling import PicklesExactly
from ..registry import peek, public, register, to_numpy
from ..selection import resolve
from .describing import Described

if TYPE_CHECKING:
    from .floors import SpreadFloor

# From observations, and whether single coordinates may be NaN, to an (N, T) table.
Tabulator = Callable[[Array, bool], Array]


class Family(Described, PicklesExactly, ABC):
    """A subclass writes its mathematics once, for a *stack*, and inherits the protocol.

    A stack is an instance whose parameters have a leading axis of N states. `tabulator` and
    `statistics` get one in the backend's arrays, and `maximizer` gets one in NumPy's.
    """

    domains: ClassVar[dict[str, Domain]]  # the parameters, in order
    constraints: ClassVar[dict[str, str]]
    # Whether a value outside the support is a mistake in the data, and not merely impossible.
    rejects_unsupported: ClassVar[bool] = False
    # Whether the statistics of stretches of data combine, so that no marginals need be kept.
    streams: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if callable(vars(cls).get("support")):  # another name for `admits`
            cls.admits = vars(cls)["support"]  # type: ignore[method-assign]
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

    @classmethod
    def of(cls, *parameters: Array) -> Self:
        """With these parameters, unchecked: how one family makes a stack of another."""
        made = object.__new__(cls)
        vars(made).update(zip(cls.domains, parameters, strict=True))
        return made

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
        stretches of data combine with `+`. For stepwise EM, `discounted(factor)` gives them under
        weights that were multiplied by it.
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

    def admits(self, values: Array) -> tuple[Array, str]:
        """Which NumPy `values` some parameters could produce, and the rule in words."""
        return np.ones(values.shape, dtype=bool), ""

    def check_fittable(self, data: Sequences, weights: Array) -> None:
        """Raise for a step that has weight, and that no parameters could produce."""
        inside, rule = self.admits(data.values)
        unweighted = (to_numpy(weights) == 0).reshape(-1, *[1] * (inside.ndim - 1))
        data.require(inside | unweighted | np.isnan(data.values), rule)

    def logdensityof(self, obs_seq: Any) -> Array:
        """The log-density of each step, or of a single observation. What is missing counts 0."""
        from ..protocol import stacked_logdensityof

        return stacked_logdensityof(self, obs_seq)

    def fit_(self, obs_seq: Any, weights: Any = None) -> None:
        """Set the parameters to those of highest weighted likelihood."""
        from ..protocol import stacked_fit_

        stacked_fit_(self, obs_seq, weights)

    def _for_moments(self, backend: Backend) -> Any:
        """A copy in the backend's floats. If one number varies by step, then all do."""
        values = [backend.floats(getattr(self, name)) for name in self.domains]
        if not any(domain.ndim for domain in self.domains.values()):
            values = backend.xp.broadcast_arrays(*values)
        made = object.__new__(type(self))
        vars(made).update(vars(self) | dict(zip(self.domains, values)))
        return made

    def _require_inherited_density(self, name: str) -> None:
        """A subclass that has changed the density cannot keep what followed from the old one."""
        known = all(peek(leaf) is not None for leaf in tree.arrays(self))
        if type(self).logdensityof is Family.logdensityof or not known:
            return
        sizes = (np.shape(getattr(self, key))[: -d.ndim or None] for key, d in self.domains.items())
        draws = self.rand(np.random.default_rng(0), (*max(sizes), 8)[0])  # one a step, if they vary
        own, inherited = self.logdensityof(draws), Family.logdensityof(self, draws)
        if not np.allclose(to_numpy(own), to_numpy(inherited), 1e-4, 1e-4):
            raise TypeError(
                f"{type(self).__name__} has a density of its own, so it needs its own {name}()."
            )

    def __repr__(self) -> str:
        return show(type(self).__name__, {name: getattr(self, name) for name in self.domains})


@public
def cdf_on_host(dist: Any, obs_seq: Any, cdf: Callable[[Any, Array], Array]) -> Array:
    """`cdf(dist, values)` is given NumPy doubles. The result is the backend's, NaN if missing."""
    obs = as_array(obs_seq, "obs_seq")
    backend = resolve(dist, obs)

    def doubles(array: Array) -> Array:
        return to_numpy(array).astype(backend.precision).astype(np.float64)

    values = doubles(obs[:, 0] if obs.shape[1:] == (1,) else obs)
    with np.errstate(all="ignore"):
        found = cdf(tree.map_leaves(doubles, dist), values)
    return backend.adopt(np.where(np.isnan(values), np.nan, found))


class Scalar(Family):
    """A family whose observations are single numbers."""

    discrete: ClassVar[bool] = False

    @abstractmethod
    def cumulative(self, stats: Any, x: Array) -> Array:
        """`cdf`, given `scipy.stats`, with NumPy doubles for `x` and the parameters."""

    def cdf(self, obs_seq: Any) -> Array:
        """The probability of each value or a lower one. It has no derivatives."""
        from scipy import stats

        self._require_inherited_density("cdf")
        return cdf_on_host(self, obs_seq, lambda dist, x: dist.cumulative(stats, x))


def refuse_vector(dist: Family, name: str) -> None:
    """Only scalar families take a value for each step."""
    if shape := tuple(np.shape(getattr(dist, name))):
        raise ValueError(f"{type(dist).__name__}'s {name} must be a number, not of shape {shape}.")


def as_integers(value: Any) -> Any:
    """A whole-valued constant as integers, which fits and gradients leave alone."""
    if isinstance(value, float | np.generic):
        return int(value)
    return value.astype(np.int64) if isinstance(value, np.ndarray) else value


def repeated(size: Any, value: Any, name: str) -> list[Any]:
    require_room(name, (as_count(size, name, least=1), 4), "Use fewer entries.")
    return [value] * int(size)


def equal_chances(p: Any, name: str) -> Any:
    """`p`, unless it is an integer: then that many equal probabilities."""
    return repeated(p, 1 / max(int(p), 1), f"The size of {name}") if isinstance(p, Integral) else p


def row_sums(dist: Family, backend: Backend, columns: Array, has_gaps: bool) -> Array:
    """Of (D, T) columns, for a family that cannot leave out single coordinates."""
    values = peek(columns) if has_gaps else None
    if values is not None and np.isnan(values).any():
        row = values[:, np.isnan(values).any(axis=0).argmax()]
        raise ValueError(
            f"obs_seq has the row {row}, but a {type(dist).__name__} needs every coordinate of a "
            "step. Fill in the row, or make all of it NaN."
        )
    return backend.xp.sum(columns, axis=0)
