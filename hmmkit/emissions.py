"""From the distributions of all states to one table of log-densities, and back in the M-step."""

import copy
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from . import tree
from .backend import Array, Arrays, Backend
from .data import Sequences, Stretch
from .distributions import Family
from .distributions.compound import Compound, Group
from .distributions.floors import Label, SpreadFloor, has_weight, path_of, report_no_weight
from .distributions.masses import states_on_one_measure
from .distributions.moments import Statistics
from .objects import as_plain
from .optimization.driver import fit_by_gradient
from .optimization.parameters import with_declared_floats
from .registry import namespace_of, owner, peek, to_numpy
from .stack import Stack

# Statistics larger than this, per state, would outweigh the marginals that they summarise.
MAX_STREAMED_SIZE = 4096


def inherits(dist: Any, method: str) -> bool:
    """Whether `dist` is a `Family` that has not replaced this method of the protocol."""
    return (
        getattr(type(dist), method, None) is getattr(Family, method) and method not in dist.__dict__
    )


def compounds(dist: Any, method: str) -> bool:
    """Likewise for a `Compound`."""
    return getattr(type(dist), method, None) is getattr(Compound, method) and method not in vars(
        dist
    )


def _adopted(backend: Backend, dist: Any) -> Any:
    if getattr(dist, "constraints", None):
        dist = with_declared_floats(dist, to_fit=False)
    return tree.map_leaves(backend.adopt, dist)


class Custom:
    """A distribution that is reached through the protocol alone."""

    any_order = varies_by_step = False

    def __init__(self, backend: Backend, dist: Any, state: Label, lock: Any) -> None:
        self.backend, self.states, self.lock = backend, [state], lock
        self.dist = _adopted(backend, dist)
        self.name = path_of(state, dist)

    def table(self, stretch: Stretch) -> Array:
        """Its one row, in either shape that the protocol allows."""
        with self.lock:  # tables are built on several threads, which users' code need not expect
            values = self.backend.floats(self.dist.logdensityof(stretch.obs))
            n_steps = stretch.obs.shape[0]
            if tuple(values.shape) not in ((n_steps,), (n_steps, 1)):
                raise ValueError(
                    f"{self.name}.logdensityof returned shape {tuple(values.shape)} for {n_steps} "
                    "steps. It gets an array of steps, and must return one value for each."
                )
            return values + 0.0 if self.backend.is_mutable else values  # it may reuse its buffer


def _joined(backend: Backend, n_steps: int, tables: Arrays) -> Arrays:
    """One function, so that a library which compiles does it in one operation."""
    xp, row = backend.xp, (1, n_steps)
    return (xp.concat([t if t.shape[1:] == (n_steps,) else xp.reshape(t, row) for t in tables]),)


class Emissions:
    reads_controls = False

    def __init__(
        self,
        backend: Backend,
        dists: Sequence[Any],
        named: bool | Sequence[Label] = True,
        stacked: bool = False,
        lock: Any = None,
    ) -> None:
        """`stacked` is for a subclass of a built-in that calls the method which it replaced.

        The components of compounds come with their names, and the `lock` of the whole.
        """
        self.backend, self.lock = backend, lock or threading.RLock()
        self._given, self._named, self._stacked = dists, named, stacked
        dists = states_on_one_measure(backend, dists, self._nest) if named is True else dists
        self.dists = dists
        names = range(len(dists)) if named is True else named or [None]
        alike: dict[Any, list[int]] = {}
        for i, dist in enumerate(dists):
            if inherits(dist, "logdensityof") or (stacked and isinstance(dist, Family)):
                values = (getattr(dist, name) for name in dist.domains)
                key = (type(dist), *[() if isinstance(v, float) else np.shape(v) for v in values])
                alike.setdefault(key, []).append(i)
            elif stacked or compounds(dist, "logdensityof"):
                alike.setdefault((type(dist), dist.layout), []).append(i)
            else:
                alike[i] = [i]

        self.members = list(alike.values())
        self.groups: list[Stack | Group | Custom] = [
            Custom(backend, dists[key], names[key], self.lock)
            if isinstance(key, int)
            else self._join([dists[i] for i in members], [names[i] for i in members])
            for key, members in alike.items()
        ]
        self.stacks = [group for group in self.groups if isinstance(group, Stack)]
        self.all_stacked = len(self.stacks) == len(self.groups)
        self.any_order: bool = self.all_stacked or all(group.any_order for group in self.groups)

    def _join(self, dists: Sequence[Any], states: Sequence[Label]) -> Stack | Group:
        if hasattr(dists[0], "domains"):
            return Stack(self.backend, dists, states)
        return self._join_compounds(dists, states)

    def _join_compounds(self, dists: Sequence[Compound], states: Sequence[Label]) -> Group:
        return dists[0].group(self.backend, dists, states, self._nest)

    def _nest(self, components: Sequence[Any], names: Sequence[Label]) -> "Emissions":
        return Emissions(self.backend, components, names, lock=self.lock)

    def with_parameters(self, backend: Backend, parameters: Sequence[Array]) -> "Emissions":
        """Of stacks alone: a copy on `backend`, with each stack's parameters in turn replaced."""
        made, remaining = copy.copy(self), iter(parameters)
        made.backend = backend
        made.stacks = [stack.with_parameters(backend, remaining) for stack in self.stacks]
        made.groups = list(made.stacks)
        return made

    def table(self, stretch: Stretch) -> Array:
        """(N, steps). A step that is missing altogether has density one."""
        backend, groups = self.backend, self._groups_for(stretch)
        if len(groups) == 1 and type(groups[0]) is not Custom:
            table = groups[0].table(stretch)
        else:
            tables = [group.table(stretch) for group in groups]
            (table,) = backend.compile(_joined)(backend, stretch.obs.shape[0], tables)
            if len(groups) < len(self.dists):
                table = backend.take(table, np.argsort(np.concatenate(self.members)))
        return table if stretch.absent is None else backend.xp.where(stretch.absent, 0.0, table)

    def _groups_for(self, stretch: Stretch) -> list[Stack | Group | Custom]:
        """With nothing observed, a made-up value stands in, at which a user's derivatives may be
        NaN. Masking the table would not stop those, so the parameters are held constant.
        """
        backend, absent = self.backend, stretch.absent
        if absent is None or self.any_order or not backend.differentiates:
            return self.groups
        if (marks := peek(absent)) is not None and not marks.all():
            return self.groups
        xp, unseen = backend.xp, backend.xp.all(backend.asarray(absent))

        def held(leaf: Array) -> Array:
            return xp.where(unseen, backend.constant(leaf), leaf) if owner(leaf) else leaf

        dists = tree.map_leaves(held, list(self._given))
        return Emissions(backend, dists, self._named, self._stacked, self.lock).groups

    def log_prior(self) -> Array:
        """That of the distributions, computed with the backend's arrays."""
        dists = (dist for dist in self.dists if hasattr(dist, "log_prior"))
        return sum((_adopted(self.backend, dist).log_prior() for dist in dists), 0.0)

    def check_support(self, data: Sequences) -> None:
        """Raise for a value that is no symbol of any state."""
        rejecting = all(stack.stacked.rejects_unsupported for stack in self.stacks)
        if rejecting and self.all_stacked and data.values is not None:
            supports = [stack.stacked.admits(data.values) for stack in self.stacks]
            inside = np.logical_or.reduce([inside for inside, _ in supports])
            widest = max(range(len(supports)), key=lambda k: self.stacks[k].size)
            data.require(inside | np.isnan(data.values), supports[widest][1])

    @cached_property
    def unsummarizable(self) -> str | None:
        """The name of a distribution whose fit needs more than sufficient statistics, if any."""
        for group, members in zip(self.groups, self.members):
            for i, state in zip(members, group.states):
                dist = self.dists[i]
                if isinstance(group, Group):
                    summarized = compounds(dist, "fit_")
                else:
                    summarized = (
                        isinstance(group, Stack) and dist.streams and inherits(dist, "fit_")
                    )
                if not summarized:
                    return f"{path_of(state, dist)}, which is {type(dist).__name__}"
        return next(filter(None, (inner.unsummarizable for inner in self._nested)), None)

    @property
    def _nested(self) -> list["Emissions"]:
        return [inner for group in self.groups for inner in getattr(group, "nested", ())]

    @cached_property
    def streams(self) -> bool:
        """Whether statistics are best taken from each window of an E-step, while it is in cache."""
        small = all(stack.size <= MAX_STREAMED_SIZE for stack in self.stacks)
        return small and not self.unsummarizable and all(inner.streams for inner in self._nested)

    @property
    def updates_itself(self) -> bool:
        """Whether its tables follow an `update`."""
        return self.all_stacked

    def statistics(self, stretch: Stretch, gamma: Array) -> Statistics:
        """For each group, under (N, steps) marginals."""
        groups: list[Any] = self.groups
        if len(groups) == 1:
            return Statistics([groups[0].statistics(stretch, gamma)])
        return Statistics(
            group.statistics(stretch, self.backend.take(gamma, np.array(members)))
            for group, members in zip(groups, self.members)
        )

    def gradient_(self, stretch: Stretch, gamma: Array, slopes: Sequence[Any]) -> None:
        """Of hmmkit's own distributions, on NumPy, into `slopes`, which are shaped like them."""
        if stretch.absent is not None:
            gamma, stretch = gamma * ~stretch.absent, stretch._replace(absent=None)
        for group, members in zip(self.groups, self.members):
            assert not isinstance(group, Custom)
            group.gradient_(stretch, gamma[members], [slopes[i] for i in members])

    def update(self, statistics: Statistics, floor: SpreadFloor, quiet: Array = None) -> None:
        """`quiet` marks the distributions whose lack of weight has been reported already."""
        for group, members, part in zip(self.groups, self.members, statistics):
            assert not isinstance(group, Custom)
            group.update(part, floor, None if quiet is None else quiet[members])

    def fit_(self, data: Sequences, gamma: Array) -> None:
        """Fit each distribution to the steps that were observed, under (T, N) marginals."""
        backend, (obs, absent, has_gaps, _), floor = self.backend, data.whole, SpreadFloor(data)
        at_every_step = gamma
        if absent is not None:
            observed = np.flatnonzero(~to_numpy(absent))
            obs, gamma = backend.rows(obs, observed), backend.take(gamma, observed)
        for group, members in zip(self.groups, self.members):
            dists = [self.dists[i] for i in members]
            if isinstance(group, Group) and all(compounds(d, "fit_") for d in dists):
                self.fit_compounds_(group, data, backend.take(at_every_step, np.array(members), 1))
                continue
            if (
                isinstance(group, Stack)
                and all(inherits(d, "fit_") for d in dists)
                and obs.shape[0]
            ):
                weights = gamma.T
                if len(self.groups) > 1:
                    weights = backend.take(gamma, np.array(members), axis=1).T
                group.update(group.statistics(Stretch(obs, None, has_gaps), weights), floor)
                continue
            # Where each operation is compiled, slicing costs far more than it does in NumPy.
            on_host = backend.compiles_by_shape and backend.on_cpu and backend.has_values(gamma)
            columns = to_numpy(gamma) if on_host else gamma
            for i, dist, state in zip(members, dists, group.states):
                weights = columns[:, i] + 0.0  # a copy, which `fit_` may write to
                if not has_weight(namespace_of(weights).sum(weights), backend.precision):
                    report_no_weight(state)
                else:
                    self.fit_one_(dist, obs, backend.asarray(weights))

    def fit_one_(self, dist: Any, obs: Array, weights: Array) -> None:
        if hasattr(dist, "fit_"):
            dist.fit_(as_plain(obs), weights)
        else:
            fit_by_gradient(self.backend, dist, obs, weights)

    def fit_compounds_(self, group: Group, data: Sequences, gamma: Array) -> None:
        backend, absent = self.backend, data.whole.absent
        if absent is not None:
            gamma = backend.xp.where(absent[:, None], 0.0, gamma)
        weighted = has_weight(to_numpy(backend.xp.sum(gamma, axis=0)), backend.precision)
        for k in np.flatnonzero(~weighted).tolist():
            report_no_weight(group.states[k])
        alive, seen = np.flatnonzero(weighted).tolist(), set[int]()
        for dist in group.dists:
            dist.separate_(seen)
        if alive:
            dists, states = [group.dists[k] for k in alive], [group.states[k] for k in alive]
            group = self._join_compounds(dists, states)
            if group.varies_by_step:
                name = path_of(states[0], dists[0])
                raise ValueError(f"{name} has a parameter per step, so it has no fit_.")
            group.fit_(data, backend.take(gamma, np.array(alive), axis=1))
