"""The states of one family, scored and fitted together."""

import copy
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from . import tree
from .backend import Array, Backend
from .data import Stretch, spans
from .distributions import Family
from .distributions.family import Tabulator
from .distributions.floors import Label, SpreadFloor, has_weight, path_of, report_no_weight
from .distributions.moments import in_pairs
from .phased import Phased
from .registry import owner, to_numpy


def _with_parameters(like: Family, parameters: Sequence[Array]) -> Family:
    made = object.__new__(type(like))
    made.__dict__ = {**vars(like), **dict(zip(like.domains, parameters))}
    return made


class Stack:
    """`dists` share a class and the shapes of their parameters. `states` name them in messages."""

    any_order = True  # whether its tables may be asked for steps that are not consecutive

    def __init__(self, backend: Backend, dists: Sequence[Family], states: Sequence[Label]) -> None:
        self.backend, self.dists, self.states = backend, dists, states
        self.parameters = [self._stack(name) for name in dists[0].domains]
        self.stacked = _with_parameters(dists[0], self.parameters)
        self.step_shape = self.stacked.step_shape
        self.size = sum(prod(parameter.shape[1:]) for parameter in self.parameters)
        self.varies_by_step = any(
            parameter.ndim > domain.ndim + 1
            for parameter, domain in zip(self.parameters, dists[0].domains.values())
        )
        if self.varies_by_step:
            widened = [p if p.ndim > 1 else p[:, None] for p in self.parameters]
            self.stacked = _with_parameters(dists[0], backend.xp.broadcast_arrays(*widened))
        self._tabulator: Tabulator | None = None

    def _stack(self, name: str) -> Array:
        backend, domain = self.backend, self.dists[0].domains[name]
        values = [getattr(dist, name) for dist in self.dists]
        if not any(map(owner, values)):
            stacked = np.array(values, dtype=np.float64)
        elif (backend.compiles_by_shape and not backend.is_traced(*values)) or backend.xp is np:
            stacked = np.array([*map(to_numpy, values)], dtype=np.float64)
        else:
            stacked = backend.xp.stack([backend.floats(value) for value in values])
        try:
            domain.check(stacked, name)
        except ValueError:  # the user has edited one since it was built; find which
            for state, dist in zip(self.states, self.dists):
                domain.check(backend.floats(getattr(dist, name)), f"{path_of(state, dist)}.{name}")
            raise
        return backend.asarray(stacked)

    def with_parameters(self, backend: Backend, parameters: Iterator[Array]) -> "Stack":
        made = copy.copy(self)
        made.backend, made.parameters = backend, []
        for (name, domain), value in zip(self.stacked.domains.items(), parameters):
            domain.check(value, name)
            made.parameters.append(value)
        made._restack()
        return made

    def moved(self, backend: Backend, convert: Callable[[Array], Array]) -> "Stack":
        """On another backend, with no check of the converted parameters."""
        made = self.on(backend)
        made.parameters = [*map(convert, self.parameters)]
        made._restack()
        return made

    def on(self, backend: Any) -> "Stack":
        made = object.__new__(Stack)
        made.__dict__ = vars(self) | {"backend": backend, "_tabulator": None}
        return made

    def _restack(self) -> None:
        self.stacked = _with_parameters(self.stacked, self.parameters)
        self._tabulator = None

    def _shaped(self, obs: Array) -> Array:
        shape = tuple(obs.shape[1:])
        if shape == self.step_shape:
            return obs
        if {shape, self.step_shape} == {(), (1,)}:
            return self.backend.xp.reshape(obs, (-1, *self.step_shape))
        wanted = f"(T, {self.step_shape[0]})" if self.step_shape else "(T,)"
        hint = " For several columns, use hk.Product, with a distribution for each."
        hint *= len(shape) == 1 and not self.step_shape
        raise ValueError(
            f"Each step of obs_seq has shape {shape}, but {type(self.stacked).__name__} needs "
            f"obs_seq of shape {wanted}.{hint} Time is the first axis, and several sequences are "
            "concatenated, with their cumulative lengths in seq_ends. hk.sequences does that."
        )

    def _spans(self, stretch: Stretch) -> list[slice]:
        """Stretches of time short enough for their temporary arrays to stay in cache."""
        if isinstance(self.backend, Phased):  # its phases are those of the whole stretch
            return [slice(None)]
        n_states, width = len(self.dists), prod(self.step_shape)
        fused = self.backend.fuses_tables and not stretch.has_gaps
        per_step = max(n_states, width) if fused else n_states * width
        size = max(2 * self.backend.block_values // per_step, 256, self.size)
        return spans(stretch.obs.shape[0], size)

    def table(self, stretch: Stretch) -> Array:
        obs = self._shaped(stretch.obs)
        tabulate = self._tabulator = self._tabulator or self.stacked.tabulator(self.backend)
        if not self.step_shape or obs.shape[0] <= 256:
            return tabulate(obs, stretch.has_gaps and bool(self.step_shape))
        parts = [tabulate(obs[s, ...], stretch.has_gaps) for s in self._spans(stretch)]
        return parts[0] if len(parts) == 1 else self.backend.xp.concat(parts, axis=1)

    def statistics(self, stretch: Stretch, weights: Array) -> Any:
        backend, obs = self.backend, self._shaped(stretch.obs)

        def of_span(span: slice) -> Any:
            part = weights[:, span]
            if stretch.absent is not None:
                part = part * backend.floats(~stretch.absent[span])
            return self.stacked.statistics(backend, obs[span, ...], part, stretch.has_gaps)

        if not self.stacked.streams:
            return of_span(slice(None))
        return in_pairs([*map(of_span, self._spans(stretch))])

    def hand_out(self, stacked: Iterator[Array], dists: Sequence[Any]) -> None:
        """Set each parameter that is not a constant, in `dists`, from the next arrays."""
        for (name, domain), values in zip(self.stacked.domains.items(), stacked):
            for dist, value in zip(dists if domain.constraint != "constant" else (), values):
                setattr(dist, name, value)

    def gradient_(self, stretch: Stretch, weights: Array, slopes: Sequence[Any]) -> None:
        self.hand_out(iter(self.stacked.gradient(self.statistics(stretch, weights))), slopes)

    def update(self, statistics: Any, floor: SpreadFloor, quiet: Array = None) -> None:
        """Set the parameters of each distribution. This small part runs on the host, in float64.

        `quiet` marks those whose lack of weight has been reported already.
        """
        backend = self.backend
        on_host = statistics, self.parameters
        if backend.xp is not np or backend.precision != "float64":
            on_host = tree.map_leaves(lambda a: np.asarray(to_numpy(a), np.float64), on_host)
        alive = has_weight(on_host[0].total, backend.precision)
        all_alive, members = np.count_nonzero(alive) == alive.size, [*range(len(self.dists))]
        if not all_alive:
            alive = alive.reshape(len(members), -1).any(axis=1)
            for k in np.flatnonzero(~alive if quiet is None else ~alive & ~quiet).tolist():
                report_no_weight(self.states[k])
            members = np.flatnonzero(alive).tolist()
            on_host = tree.map_leaves(lambda array: array[alive], on_host)
            if not members:
                return

        floor.states = [self.states[k] for k in members]
        fitted = _with_parameters(self.stacked, on_host[1]).maximizer(on_host[0], floor)
        for k, (name, values) in enumerate(zip(self.stacked.domains, fitted)):
            if self.stacked.domains[name].constraint == "constant":
                continue
            for member, value in zip(members, values):
                setattr(self.dists[member], name, backend.adopt(value))
            self.parameters[k] = backend.asarray(values) if all_alive else self._stack(name)
        self._restack()
