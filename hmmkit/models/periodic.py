"""A model whose transitions and distributions repeat with a period."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, Stretch, as_phases
from ..distributions.floors import SpreadFloor
from ..domains import PROBABILITY_VECTOR, STOCHASTIC_MATRIX
from ..draws import draw
from ..emissions import Emissions, Statistics
from ..registry import peek, public, register, to_numpy
from ..selection import following
from .abstract import ForwardBackward, check_dists
from .stored import StoredHMM, check_sizes


def _by_phase(phases: Array, period: int) -> tuple[Array, list[slice]]:
    """The steps in order of phase, and where each phase lies among them."""
    order = np.argsort(phases.astype(np.min_scalar_type(period)), kind="stable")
    ends = np.bincount(phases, minlength=period).cumsum().tolist()
    return order, [*map(slice, [0, *ends], ends)]


class PeriodicEmissions(Emissions):
    """`dists[phase][state]`. The steps of each phase are gathered, and scored together."""

    reads_controls = True

    def __init__(self, backend: Backend, dists: Sequence[Sequence[Any]]) -> None:
        names = [[f"dists[{k}][{i}]" for i in range(len(row))] for k, row in enumerate(dists)]
        self.backend, self.rows = backend, dists
        first = Emissions(backend, dists[0], names[0])
        others = (Emissions(backend, *pair, lock=first.lock) for pair in zip(dists[1:], names[1:]))
        self.phases = [first, *others]
        self.groups = [group for phase in self.phases for group in phase.groups]
        self.any_order = all(phase.any_order for phase in self.phases)

    def _split(self, stretch: Stretch) -> tuple[Array, list[slice], list[Stretch]]:
        phases = as_phases(to_numpy(stretch.controls), len(self.phases))
        order, spans = _by_phase(phases, len(self.phases))
        obs, absent = self.backend.rows(stretch.obs, order), stretch.absent
        absent = absent if absent is None else self.backend.take(absent, order)
        parts = [
            Stretch(obs[s, ...], absent if absent is None else absent[s], stretch.has_gaps)
            for s in spans
        ]
        return order, spans, parts

    def table(self, stretch: Stretch) -> Array:
        backend, xp = self.backend, self.backend.xp
        if backend.compiles_by_shape or peek(stretch.controls) is None:
            phases = xp.reshape(stretch.controls, (-1,)) % len(self.phases)
            tables = (
                xp.where(phases == k, p.table(stretch), 0.0) for k, p in enumerate(self.phases)
            )
            return sum(tables)
        order, _, parts = self._split(stretch)
        tables = (phase.table(part) for phase, part in zip(self.phases, parts) if part.obs.shape[0])
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return backend.take(xp.concat([*tables], axis=1), places, axis=1)

    def check_support(self, data: Sequences) -> None:
        Emissions(self.backend, [dist for row in self.rows for dist in row]).check_support(data)

    @property
    def streams(self) -> bool:
        return all(phase.streams for phase in self.phases)

    def statistics(self, stretch: Stretch, gamma: Array) -> Statistics:
        order, spans, parts = self._split(stretch)
        gamma = self.backend.take(gamma, order, axis=1)
        return Statistics(
            phase.statistics(part, gamma[:, span]) if span.stop > span.start else None
            for phase, part, span in zip(self.phases, parts, spans)
        )

    def gradient_(self, stretch: Stretch, gamma: Array, slopes: Sequence[Any]) -> None:
        order, spans, parts = self._split(stretch)
        for phase, part, span, own in zip(self.phases, parts, spans, slopes):
            if span.stop > span.start:
                phase.gradient_(part, gamma[:, order[span]], own)

    def update(self, statistics: Statistics, floor: SpreadFloor) -> None:
        for phase, part in zip(self.phases, statistics):
            if part is not None:
                phase.update(part, floor)

    def fit_(self, data: Sequences, gamma: Array) -> None:
        order, spans = _by_phase(data.phases(len(self.phases)), len(self.phases))
        for phase, steps in zip(self.phases, (order[span] for span in spans)):
            if len(steps):
                own = Sequences(self.backend, data.select(data.obs_seq, steps))
                phase.fit_(own, self.backend.take(gamma, steps))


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
        backend = following(self.trans, control_seq)
        phases = as_phases(control_seq, self.period)
        return backend.take(backend.floats(self.trans), phases)

    def obs_distributions(self, control_seq: Array = None) -> Sequence[Any]:
        as_phases(control_seq, self.period)
        return [_Phased(list(by_phase), control_seq) for by_phase in zip(*self.dists)]

    def join_emissions(self, backend: Backend, n_states: int) -> Emissions:
        if len(self.dists) != self.period:
            raise ValueError(f"dists has {len(self.dists)} phases, but trans has {self.period}.")
        rows = [check_dists(row, n_states, f"dists[{k}]") for k, row in enumerate(self.dists)]
        return PeriodicEmissions(backend, rows)

    def count_moves(self, fb: ForwardBackward, data: Sequences) -> Array:
        def tally(steps: Array, counts: Array) -> Array:
            sums = np.zeros(self.trans.shape)
            np.add.at(sums, data.phases(self.period)[steps], counts)
            return sums

        return fb.sum_over_moves(tally)

    def fit_emissions_(self, data: Sequences, gamma: Array) -> None:
        PeriodicEmissions(data.backend, self.dists).fit_(data, gamma)
