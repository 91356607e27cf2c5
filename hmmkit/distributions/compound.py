"""Distributions that are built from others, and the simplest of them, the product."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..data import Sequences, Stretch, filled
from ..domains import Domain
from ..draws import draw
from ..formatting import show
from ..memory import require_room
from ..pickling import PicklesExactly
from ..quoting import quote
from ..registry import public, register, to_numpy
from ..stable_rng import warn_not_julias
from .angles import is_angle
from .describing import Described, mean, var
from .family import Family
from .floors import Label, SpreadFloor, has_weight, path_of, report_no_weight
from .moments import Statistics, Sums

if TYPE_CHECKING:
    from ..emissions import Emissions

# Joins components, with their names for messages, so that those of a family share one pass.
Nest = Callable[[Sequence[Any], Sequence[Label]], "Emissions"]


def _takes_controls(dist: Any) -> bool:
    """Whether it cannot score a step without them."""
    score = getattr(type(dist), "logdensityof", None)
    if score in (Family.logdensityof, Compound.logdensityof) or not inspect.isfunction(score):
        return False
    arguments = list(inspect.signature(dist.logdensityof).parameters.values())[1:]
    required = (a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments)
    is_regression = isinstance(dist, Family) and hasattr(type(dist), "covariates")
    return is_regression or any(required)


def _may_vary_unseen(dist: Any, n: int) -> bool:
    """Whether it may have a value for each of `n` steps, in a part that `_at_step` cannot cut."""
    if isinstance(dist, Compound):
        return any(_may_vary_unseen(one, n) for one in dist.components)
    return not isinstance(dist, Family) and any(a.shape[:1] == (n,) for a in tree.arrays(dist))


def _at_step(dist: Any, t: int) -> Any:
    """With one step's value of each parameter that varies by step."""
    changes: dict[str, Any] = {}
    if isinstance(dist, Family):
        numbers = [name for name, domain in dist.domains.items() if domain.ndim == 0]
    elif isinstance(dist, Compound):
        numbers = [name for name, kind in dist.constraints.items() if kind == "probability"]
        changes["components"] = [_at_step(one, t) for one in dist.components]
    else:
        return dist
    for name in numbers:
        if np.ndim(values := getattr(dist, name)):
            changes[name] = values[min(t, len(values) - 1)]
    made = copy.copy(dist) if changes else dist
    for name, value in changes.items():
        setattr(made, name, value)
    return made


class Compound(Described, PicklesExactly, ABC):
    """Its components are any distributions, including other compounds."""

    components: list[Any]
    constraints: ClassVar[dict[str, str]]
    group: ClassVar[type[Group]]

    def _accept(self, components: Any, scalar: bool) -> None:
        name = type(self).__name__
        if hasattr(components, "logdensityof") or not hasattr(components, "__iter__"):
            raise TypeError(f"{name} takes a list of distributions, not {quote(components)}.")
        self.components = list(components)
        if not self.components:
            raise ValueError(f"{name} needs at least one component.")
        register(type(self))
        for k, component in enumerate(self.components):
            if not hasattr(component, "logdensityof") or isinstance(component, type):
                raise TypeError(
                    f"{self.path(None, k)} is {quote(component)}, but it must be an object with a "
                    "method logdensityof, such as hk.Normal(0, 1). Wrap SciPy's distributions in "
                    "hk.from_scipy, and Torch's in hk.from_torch."
                )
            if _takes_controls(component):
                raise TypeError(
                    f"{self.path(None, k)} needs controls, but a {name} passes none on. Build it "
                    "in your model's obs_distributions(control_seq), from parts such as "
                    "hk.ControlBoundEmission(dist, control_seq)."
                )
            if scalar and getattr(component, "step_shape", None):
                raise ValueError(f"{self.path(None, k)} gives vectors, but it must give numbers.")

    def path(self, label: Label, k: int) -> str:
        return f"{path_of(label, self)}.components[{k}]"

    @property
    def step_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def layout(self) -> Hashable:
        """States of one class and layout are scored and fitted together."""
        return len(self.components)

    def separate_(self, seen: set[int]) -> None:
        """Give each place where an object is listed again its own copy."""
        components = []
        for component in self.components:
            components.append(copy.deepcopy(component) if id(component) in seen else component)
            seen.add(id(components[-1]))
            if isinstance(components[-1], Compound):
                components[-1].separate_(seen)
        self.components = components

    def _draws(self, rng: Any, n: int) -> list[Array]:
        """All `n` from each component, whose parameters may have a value for each step."""
        require_room("The components' draws", (2, len(self.components), n), "Draw fewer at a time.")
        return [draw(rng, one, n, self.path(None, k)) for k, one in enumerate(self.components)]

    def _draws_by_step(self, rng: Any, n: int) -> bool:
        """Whether to finish each step before the next, as Julia does."""
        if not getattr(rng, "draws_in_time_order", False) or n == 0:
            return False
        if n > 1 and _may_vary_unseen(self, n):
            warn_not_julias(f"A {type(self).__name__} of distributions that vary by step")
            return False
        return True

    def _draw_at(self, rng: Any, k: int, t: int) -> Array:
        return draw(rng, _at_step(self.components[k], t), 1, self.path(None, k))

    def log_prior(self) -> Array:
        return sum((one.log_prior() for one in self.components if hasattr(one, "log_prior")), 0.0)

    def logdensityof(self, obs_seq: Any) -> Array:
        """The log-density of each step, or of a single observation. What is missing counts 0."""
        from ..protocol import stacked_logdensityof

        return stacked_logdensityof(self, obs_seq)

    def fit_(self, obs_seq: Any, weights: Any = None) -> None:
        """Fit each component to its share of the weights: one step of EM, if shares are hidden."""
        from ..protocol import compound_fit_

        compound_fit_(self, obs_seq, weights)


class Group(ABC):
    """The states that hold compounds of one class and layout. `states` name them in messages."""

    nested: list[Emissions]
    any_order: bool
    varies_by_step = False

    def __init__(
        self, backend: Backend, dists: Sequence[Any], states: Sequence[Label], nest: Nest
    ) -> None:
        self.backend, self.dists, self.states = backend, dists, states
        self.prepare(nest)
        inner = [group for emissions in self.nested for group in emissions.groups]
        self.any_order = all(group.any_order for group in inner)
        self.varies_by_step |= any(group.varies_by_step for group in inner)

    def _paths(self, k: int) -> list[str]:
        return [dist.path(state, k) for dist, state in zip(self.dists, self.states)]

    def _stacked(self, name: str, domain: Domain) -> Array:
        values = [self.backend.floats(getattr(dist, name)) for dist in self.dists]
        for value, dist, state in zip(values, self.dists, self.states):
            domain.check(value, f"{path_of(state, dist)}.{name}")
        return self.backend.xp.stack(values)

    @abstractmethod
    def prepare(self, nest: Nest) -> None:
        """Set `nested`, and whatever else depends on the parameters alone."""

    @abstractmethod
    def table(self, stretch: Stretch) -> Array:
        """(N, steps) log-densities."""

    @abstractmethod
    def fit_(self, data: Sequences, gamma: Array) -> None:
        """Under (T, N) weights, which are zero at missing steps. Every state has some."""

    @abstractmethod
    def _statistics(self, stretch: Stretch, weights: Array) -> tuple[Array, list[Statistics]]:
        """The weight of each hidden part, if there are such; and the statistics of `nested`."""

    @abstractmethod
    def _update(
        self, counts: Array, nested: list[Statistics], floor: SpreadFloor, dead: Array
    ) -> None:
        """From what `_statistics` gave. `dead` marks the states with no weight."""

    def statistics(self, stretch: Stretch, weights: Array) -> Statistics:
        if stretch.absent is not None:
            weights = weights * self.backend.floats(~stretch.absent)
        counts, nested = self._statistics(stretch._replace(absent=None), weights)
        total = self.backend.xp.sum(weights if counts is None else counts, axis=1)
        return Statistics([Sums(total, total if counts is None else counts), *nested])

    def update(self, statistics: Statistics, floor: SpreadFloor, quiet: Array = None) -> None:
        total, counts = (to_numpy(array).astype(np.float64) for array in statistics[0])
        dead = ~has_weight(total, self.backend.precision)
        for k in np.flatnonzero(dead if quiet is None else dead & ~quiet).tolist():
            report_no_weight(self.states[k])
        self._update(counts, statistics[1:], floor, dead)

    @abstractmethod
    def gradient_(self, stretch: Stretch, weights: Array, slopes: Sequence[Any]) -> None:
        """See `Emissions.gradient_`."""


def _column(values: Array, k: int) -> Array:
    return values.reshape(len(values), -1)[:, k]


class _Products(Group):
    def prepare(self, nest: Nest) -> None:
        by_column = enumerate(zip(*(dist.components for dist in self.dists)))
        self.nested = [nest(components, self._paths(k)) for k, components in by_column]

    def _columns(self, obs: Array) -> Sequence[Array]:
        n_columns = len(self.nested)
        if obs.ndim == 1 and n_columns == 1:
            return [obs]
        if tuple(obs.shape[1:]) != (n_columns,):
            raise ValueError(
                f"Each step of obs_seq has shape {tuple(obs.shape[1:])}, but a Product of "
                f"{n_columns} components needs obs_seq of shape (T, {n_columns})."
            )
        return [obs[:, k] * 1 for k in range(n_columns)]  # contiguous copies

    def _by_column(self, stretch: Stretch) -> Iterator[tuple[Emissions, Stretch]]:
        for emissions, column in zip(self.nested, self._columns(stretch.obs)):
            if not stretch.has_gaps:
                yield emissions, Stretch(column, None, False)
            elif self.backend.on_cpu:
                yield emissions, Sequences(self.backend, column).whole
            else:  # asking whether this column has gaps would wait for the device
                absent = self.backend.xp.isnan(column)
                yield emissions, Stretch(filled(column, absent), absent, False)

    def table(self, stretch: Stretch) -> Array:
        return sum(emissions.table(column) for emissions, column in self._by_column(stretch))

    def _statistics(self, stretch: Stretch, weights: Array) -> tuple[Array, list[Statistics]]:
        return None, [own.statistics(column, weights) for own, column in self._by_column(stretch)]

    def _update(
        self, counts: Array, nested: list[Statistics], floor: SpreadFloor, dead: Array
    ) -> None:
        for k, (emissions, statistics) in enumerate(zip(self.nested, nested)):
            emissions.update(statistics, floor.after(_column, k), dead)

    def gradient_(self, stretch: Stretch, weights: Array, slopes: Sequence[Any]) -> None:
        for k, (emissions, column) in enumerate(self._by_column(stretch)):
            emissions.gradient_(column, weights, [slope.components[k] for slope in slopes])

    def fit_(self, data: Sequences, gamma: Array) -> None:
        obs = self.backend.asarray(data.obs_seq)
        columns = [Sequences(self.backend, column) for column in self._columns(obs)]
        for emissions, column in zip(self.nested, columns):
            for i, component in enumerate(emissions.dists):
                if isinstance(component, Family):
                    component.check_fittable(column, gamma[:, i])
        for emissions, column in zip(self.nested, columns):
            emissions.fit_(column, gamma)


def side_by_side(backend: Backend, columns: Sequence[Array]) -> Array:
    return backend.xp.stack(backend.xp.broadcast_arrays(*map(backend.floats, columns)), axis=-1)


class Product(Compound):
    """A vector of independent numbers, with one component for each column."""

    constraints: ClassVar[dict[str, str]] = {}
    group = _Products

    @public
    def __init__(self, components: Sequence[Any]) -> None:
        self._accept(components, scalar=True)

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (len(self.components),)

    def rand(self, rng: Any, n: int) -> Array:
        if self._draws_by_step(rng, n):
            columns = range(len(self.components))
            return np.array([[self._draw_at(rng, k, t).item() for k in columns] for t in range(n)])
        return np.column_stack(self._draws(rng, n))

    @property
    def _is_angle(self) -> Array:
        return np.array([is_angle(one).any() for one in self.components])

    def _mean_on(self, backend: Backend) -> Array:
        return side_by_side(backend, [*map(mean, self.components)])

    def _var_on(self, backend: Backend) -> Array:
        return side_by_side(backend, [*map(var, self.components)])

    def _marginal(self, k: int) -> Any:
        return self.components[k]

    def __repr__(self) -> str:
        return show(type(self).__name__, {"components": self.components})
