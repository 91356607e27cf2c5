"""A model whose transitions and distributions repeat with a period."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, Stretch, as_phases
from ..distributions import (
    Bernoulli,
    Binomial,
    Categorical,
    DiagNormal,
    Exponential,
    Gamma,
    Geometric,
    LogNormal,
    Normal,
    Poisson,
    describing,
)
from ..distributions.floors import SpreadFloor, report_no_weight
from ..distributions.masses import states_on_one_measure
from ..distributions.moments import Statistics
from ..domains import PROBABILITY_VECTOR, STOCHASTIC_MATRIX
from ..draws import draw
from ..emissions import Emissions
from ..memory import FEWER_CONTROLS, require_room
from ..phased import Phased
from ..registry import peek, public, register, to_numpy
from ..selection import following
from ..stack import Stack
from .abstract import ForwardBackward, check_dists
from .stored import StoredHMM, check_sizes

IN_ONE_PASS = (
    Normal,
    DiagNormal,
    LogNormal,
    Gamma,
    Exponential,
    Poisson,
    Geometric,
    Bernoulli,
    Binomial,
    Categorical,
)


def _by_phase(phases: Array, period: int) -> tuple[Array, list[slice]]:
    """The steps in order of phase, and where each phase lies among them."""
    order = np.argsort(phases.astype(np.min_scalar_type(period)), kind="stable")
    ends = np.bincount(phases, minlength=period).cumsum().tolist()
    return order, [*map(slice, [0, *ends], ends)]


class PeriodicEmissions(Emissions):
    """`dists[phase][state]`. If all are of one family in `IN_ONE_PASS`, they share a stack.

    Otherwise the steps of each phase are gathered, and scored together.
    """

    reads_controls = True

    def __init__(self, backend: Backend, dists: Sequence[Sequence[Any]]) -> None:
        self.names = [[f"dists[{k}][{i}]" for i in range(len(row))] for k, row in enumerate(dists)]
        flat, names = ([item for row in rows for item in row] for rows in (dists, self.names))
        super().__init__(backend, flat, names)
        self.rows, self.period = dists, len(dists)
        self.in_one_pass = len(self.groups) == 1 and type(flat[0]) in IN_ONE_PASS
        self.phases = [] if self.in_one_pass else [*map(self.in_phase, range(self.period))]

    def in_phase(self, k: int) -> Emissions:
        dists = states_on_one_measure(self.backend, self.rows[k], self._nest)
        return Emissions(self.backend, dists, self.names[k], lock=self.lock)

    def _stack_for(self, stretch: Stretch) -> Stack:
        phases = as_phases(stretch.controls, self.period)
        return self.stacks[0].on(Phased(self.backend, phases, self.period))

    def _split(self, stretch: Stretch) -> tuple[Array, list[slice], list[Stretch]]:
        order, spans = _by_phase(as_phases(stretch.controls, self.period), self.period)
        obs = self.backend.rows(stretch.obs, order)
        return order, spans, [Stretch(obs[span, ...], None, stretch.has_gaps) for span in spans]

    def table(self, stretch: Stretch) -> Array:
        backend, xp = self.backend, self.backend.xp
        if self.in_one_pass:
            table = self._stack_for(stretch).table(stretch)
        elif backend.compiles_by_shape or peek(stretch.controls) is None:
            phases, pairs = as_phases(stretch.controls, self.period), enumerate(self.phases)
            table = sum(
                xp.where(backend.asarray(phases == k), p.table(stretch), 0) for k, p in pairs
            )
        else:
            order, _, parts = self._split(stretch)
            tables = [p.table(part) for p, part in zip(self.phases, parts) if part.obs.shape[0]]
            table = backend.take(xp.concat(tables, axis=1), np.argsort(order), axis=1)
        return table if stretch.absent is None else xp.where(stretch.absent, 0.0, table)

    @cached_property
    def streams(self) -> bool:
        return self.in_one_pass and super().streams

    @property
    def updates_itself(self) -> bool:
        return self.in_one_pass

    def statistics(self, stretch: Stretch, gamma: Array) -> Statistics:
        if self.in_one_pass:
            return Statistics([self._stack_for(stretch).statistics(stretch, gamma)])
        backend, (order, spans, parts) = self.backend, self._split(stretch)
        gamma = gamma if stretch.absent is None else gamma * backend.floats(~stretch.absent)
        unweighted = Stretch(stretch.obs[:1, ...], None, stretch.has_gaps), 0 * gamma[:, :1]
        return Statistics(
            phase.statistics(part, backend.take(gamma, order[span], 1))
            if span.stop > span.start
            else phase.statistics(*unweighted)
            for phase, part, span in zip(self.phases, parts, spans)
        )

    def update(self, statistics: Statistics, floor: SpreadFloor, quiet: Array = None) -> None:
        if self.in_one_pass:
            super().update(statistics, floor)
        for phase, own in zip(self.phases, statistics):
            phase.update(own, floor)

    def gradient_(self, stretch: Stretch, gamma: Array, slopes: Sequence[Any]) -> None:
        order, spans, parts = self._split(stretch)
        gamma = gamma if stretch.absent is None else gamma * ~stretch.absent
        for k, (part, span) in enumerate(zip(parts, spans)):
            if span.stop > span.start:
                self.in_phase(k).gradient_(part, gamma[:, order[span]], slopes[k])

    def fit_(self, data: Sequences, gamma: Array) -> None:
        order, spans = _by_phase(data.phases(self.period), self.period)
        for k, steps in enumerate(order[span] for span in spans):
            if len(steps):
                own = Sequences(self.backend, data.select(data.obs_seq, steps))
                self.in_phase(k).fit_(own, self.backend.take(gamma.T, steps, axis=1).T)
            for name in () if len(steps) else self.names[k]:
                report_no_weight(name)


class _Phased:
    """One state's distributions, at some steps."""

    constraints: ClassVar[dict[str, str]] = {"control_seq": "constant"}

    def __init__(self, by_phase: list[Any], control_seq: Array) -> None:
        self.by_phase, self.control_seq = by_phase, control_seq

    def logdensityof(self, obs_seq: Array) -> Array:
        backend = following(self, obs_seq)
        stretch = Sequences(backend, obs_seq).whole._replace(controls=self.control_seq)
        return PeriodicEmissions(backend, [[dist] for dist in self.by_phase]).table(stretch)[0, :]

    def _each(self, function: Any) -> Array:
        order, spans = _by_phase(
            as_phases(to_numpy(self.control_seq), period := len(self.by_phase)), period
        )
        parts = [function(d, order[s]) for d, s in zip(self.by_phase, spans) if s.stop > s.start]
        return np.concatenate(parts)[np.argsort(order)]

    def cdf(self, obs_seq: Array) -> Array:
        return self._each(lambda dist, steps: to_numpy(dist.cdf(to_numpy(obs_seq)[steps])))

    def _moment(self, of: Callable[[Any], Array]) -> Array:
        return self._each(lambda dist, steps: to_numpy(of(dist))[None].repeat(len(steps), 0))

    def mean(self) -> Array:
        return self._moment(describing.mean)

    def var(self) -> Array:
        return self._moment(describing.var)

    def std(self) -> Array:
        return self._moment(describing.std)

    def rand(self, rng: Any, n: int) -> Array:
        return self._each(lambda dist, steps: draw(rng, dist, len(steps), type(dist).__name__))


class PeriodicHMM(StoredHMM):
    """With k the control modulo the period, the move into a step is by `trans[k]`, and the step
    emits from `dists[k][state]`. Controls are whole numbers, such as the hour or the step's own.
    """

    constraints: ClassVar[dict[str, str]] = {"init": "probabilities", "trans": "probabilities"}

    @public
    def __init__(self, init: Any, trans: Any, dists: Sequence[Sequence[Any]]) -> None:
        self.init = PROBABILITY_VECTOR.accept(init, "init")
        self.trans = STOCHASTIC_MATRIX.accept(trans, "trans", extra_axes=1)
        if self.trans.ndim != 3 or len(dists) != self.period:
            raise ValueError(
                f"trans and dists need a matrix and a list for each phase, but trans has shape "
                f"{tuple(self.trans.shape)} and dists has {len(dists)} entries."
            )
        check_sizes(self.init, tuple(self.trans.shape[1:]))
        self.dists = [check_dists(row, len(self), f"dists[{k}]") for k, row in enumerate(dists)]
        for dist in self.distributions():
            register(type(dist))

    @property
    def period(self) -> int:  # type: ignore[override]
        return len(self.trans) if isinstance(self.trans, list) else int(self.trans.shape[0])

    def distributions(self) -> list[Any]:
        return [dist for row in self.dists for dist in row]

    def transition_matrix(self, control_seq: Array = None) -> Array:
        if getattr(control_seq, "ndim", 1) == 0:
            return self.transition_matrix(control_seq[None])[0, ...]
        backend = following(self.trans, control_seq)
        phases = as_phases(control_seq, self.period)
        shape = (phases.shape[0], len(self), len(self))
        require_room("The transition matrices", shape, FEWER_CONTROLS)
        return backend.take(backend.floats(self.trans), phases)

    def obs_distributions(self, control_seq: Array = None) -> Sequence[Any]:
        if getattr(control_seq, "ndim", 1) == 0:
            return list(self.dists[int(as_phases(control_seq[None], self.period)[0])])
        as_phases(control_seq, self.period)
        return [_Phased(list(by_phase), control_seq) for by_phase in zip(*self.dists)]

    def join_emissions(self, backend: Backend, n_states: int) -> Emissions:
        if len(self.dists) != self.period:
            raise ValueError(f"dists has {len(self.dists)} phases, but trans has {self.period}.")
        rows = [check_dists(row, n_states, f"dists[{k}]") for k, row in enumerate(self.dists)]
        return PeriodicEmissions(backend, rows)

    def count_moves(self, fb: ForwardBackward, data: Sequences) -> Array:
        def tally(steps: Array, counts: Array) -> Array:
            sums = np.zeros(np.shape(self.trans))
            np.add.at(sums, data.phases(self.period)[steps], counts)
            return sums

        return fb.sum_over_moves(tally)

    def fit_emissions_(self, data: Sequences, gamma: Array) -> None:
        PeriodicEmissions(data.backend, self.dists).fit_(data, gamma)
