"""From the distributions of all states to one table of log-densities, and back in the M-step."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import tree
from .backend import Array, Backend
from .data import Sequences, Stretch
from .distributions import Family
from .distributions.floors import SpreadFloor
from .domains import require
from .optimization.driver import fit_by_gradient
from .optimization.parameters import with_declared_floats
from .registry import to_numpy
from .stack import Stack, has_weight, report_no_weight

# Statistics larger than this, per state, would outweigh the marginals that they summarise.
MAX_STREAMED_SIZE = 4096


def inherits(dist: Any, method: str) -> bool:
    """Whether `dist` is a `Family` that has not replaced this method of the protocol."""
    return (
        getattr(type(dist), method, None) is getattr(Family, method) and method not in dist.__dict__
    )


def _adopted(backend: Backend, dist: Any) -> Any:
    if getattr(dist, "constraints", None):
        dist = with_declared_floats(dist, to_fit=False)
    return tree.map_leaves(backend.adopt, dist)


class Custom:
    """A distribution that is reached through the protocol alone."""

    def __init__(self, backend: Backend, dist: Any, state: int | None, lock: Any) -> None:
        self.backend, self.states, self.lock = backend, [state], lock
        self.dist = _adopted(backend, dist)
        self.name = type(dist).__name__ if state is None else f"dists[{state}]"

    def table(self, stretch: Stretch) -> Array:
        with self.lock:  # tables are built on several threads, which users' code need not expect
            values = self.backend.floats(self.dist.logdensityof(stretch.obs))
            n_steps = stretch.obs.shape[0]
            if tuple(values.shape) not in ((n_steps,), (n_steps, 1)):
                raise ValueError(
                    f"{self.name}.logdensityof returned shape {tuple(values.shape)} for {n_steps} "
                    "steps. It gets an array of steps, and must return one value for each."
                )
            return self.backend.xp.reshape(values, (1, n_steps)) + 0.0  # it may reuse its buffer


class Emissions:
    def __init__(
        self, backend: Backend, dists: Sequence[Any], named: bool = True, stacked: bool = False
    ) -> None:
        """`stacked` is for a subclass of a family that calls the method which it replaced."""
        self.backend, self.dists = backend, dists
        names: Sequence[int | None] = range(len(dists)) if named else [None]
        alike: dict[Any, list[int]] = {}
        for i, dist in enumerate(dists):
            if stacked or inherits(dist, "logdensityof"):
                values = (getattr(dist, name) for name in dist.domains)
                key = (type(dist), *[() if isinstance(v, float) else np.shape(v) for v in values])
                alike.setdefault(key, []).append(i)
            else:
                alike[i] = [i]

        lock = threading.RLock()
        self.members = list(alike.values())
        self.groups: list[Stack | Custom] = [
            Custom(backend, dists[key], names[key], lock)
            if isinstance(key, int)
            else Stack(backend, [dists[i] for i in members], [names[i] for i in members])
            for key, members in alike.items()
        ]
        self.stacks = [group for group in self.groups if isinstance(group, Stack)]
        self.all_stacked = len(self.stacks) == len(self.groups)

    def with_parameters(self, backend: Backend, parameters: Sequence[Array]) -> "Emissions":
        """Of stacks alone: a copy on `backend`, with each stack's parameters in turn replaced."""
        made, remaining = copy.copy(self), iter(parameters)
        made.backend = backend
        made.stacks = [stack.with_parameters(backend, remaining) for stack in self.stacks]
        made.groups = list(made.stacks)
        return made

    def table(self, stretch: Stretch) -> Array:
        """(N, steps). A step that is missing altogether has density one."""
        xp = self.backend.xp
        if len(self.groups) == 1:
            table = self.groups[0].table(stretch)
        else:
            table = xp.concat([group.table(stretch) for group in self.groups])
            if self.stacks:
                table = self.backend.take(table, np.argsort(np.concatenate(self.members)))
        return table if stretch.absent is None else xp.where(stretch.absent, 0.0, table)

    def log_prior(self) -> Array:
        """That of the distributions, computed with the backend's arrays."""
        dists = (dist for dist in self.dists if hasattr(dist, "log_prior"))
        return sum((_adopted(self.backend, dist).log_prior() for dist in dists), 0.0)

    def check_support(self, data: Sequences) -> None:
        """Raise for a value that is no symbol of any state."""
        rejecting = all(stack.stacked.rejects_unsupported for stack in self.stacks)
        if rejecting and self.all_stacked and data.values is not None:
            supports = [stack.stacked.support(data.values) for stack in self.stacks]
            inside = np.logical_or.reduce([inside for inside, _ in supports])
            widest = max(range(len(supports)), key=lambda k: self.stacks[k].size)
            require(inside | np.isnan(data.values), data.values, "obs_seq", supports[widest][1])

    @property
    def streams(self) -> bool:
        """Whether sufficient statistics are all that an update needs."""
        return (
            self.all_stacked
            and all(stack.size <= MAX_STREAMED_SIZE for stack in self.stacks)
            and all(inherits(dist, "fit_") for dist in self.dists)
        )

    def statistics(self, stretch: Stretch, gamma: Array) -> "Statistics":
        """For each stack, under (N, steps) marginals."""
        if len(self.groups) == 1:
            return Statistics([self.stacks[0].statistics(stretch, gamma)])
        return Statistics(
            stack.statistics(stretch, self.backend.take(gamma, np.array(members)))
            for stack, members in zip(self.stacks, self.members)
        )

    def update(self, statistics: "Statistics", floor: SpreadFloor) -> None:
        for stack, part in zip(self.stacks, statistics):
            stack.update(part, floor)

    def fit_(self, data: Sequences, gamma: Array) -> None:
        """Fit each distribution to the steps that were observed, under (T, N) marginals."""
        backend, (obs, absent, has_gaps), floor = self.backend, data.whole, SpreadFloor(data)
        if absent is not None:
            observed = np.flatnonzero(~to_numpy(absent))
            obs, gamma = backend.take(obs, observed), backend.take(gamma, observed)
        for group, members in zip(self.groups, self.members):
            dists = [self.dists[i] for i in members]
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
            for i, dist, state in zip(members, dists, group.states):
                weights = gamma[:, i] + 0.0  # a copy, which `fit_` may write to
                if not has_weight(backend.xp.sum(weights), backend.precision):
                    report_no_weight(state)
                elif hasattr(dist, "fit_"):
                    dist.fit_(obs, weights)
                else:
                    fit_by_gradient(backend, dist, obs, weights)


class Statistics(list[Any]):
    def __add__(self, other: Any) -> "Statistics":
        return Statistics(mine + theirs for mine, theirs in zip(self, other))
