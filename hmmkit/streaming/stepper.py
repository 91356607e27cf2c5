"""A model, in the form that an online filter steps through."""

import functools
from typing import Any

import numpy as np

from .. import blame
from ..backend import Array
from ..data import Sequences, Stretch, all_finite, as_array
from ..emissions import Emissions
from ..objects import is_absent, takes_objects
from ..prepared import PreparedModel
from ..reading import is_series
from ..registry import owner, peek, to_numpy
from ..selection import default_backend
from .belief import Moves
from .history import may_have_lags

MAX_REMEMBERED_STEPS, MAX_REMEMBERED_SIZE = 1024, 16
_INTEGERS = {int, np.int64, np.int32}
_FLOATS = {float, np.float64, np.float32}


def as_block(step: Any) -> Any:
    if owner(step) or type(step) is np.ndarray:
        return step[None, ...]
    return [step.to_numpy() if is_series(step) else step]  # a row of a frame


def _as_numbers(step: Any) -> Array:
    """As a block of one, in NumPy."""
    if type(step) in _FLOATS:
        return np.array([step])
    step = peek(step) if owner(step) else step
    return as_array(np.array([step]) if type(step) in _INTEGERS else as_block(step), "step")


class Stepper:
    """It scores steps, and says how the chain moves into them."""

    def __init__(self, model: PreparedModel) -> None:
        self.model, self.backend, self.output = model, model.backend, model.output
        self.advance = default_backend(kernels=model.backend.kernels).advance
        chain, states = model.chain, np.arange(model.n_states)
        if chain.pattern is None:
            self.moves = Moves(
                np.append(states, len(states)) * len(states), np.tile(states, len(states))
            )
        else:
            self.moves = Moves(*chain.pattern.incoming[:2])
        self.chances = None if chain.trans is None else self._in_order(chain.trans)

        self.may_have_lags = may_have_lags(model)
        dists = model.emissions.dists if model.emissions else []
        is_fixed = bool(dists) and chain.trans is not None and model.backend.xp is np
        self.takes_single_steps = is_fixed and not any(map(takes_objects, dists))
        self._is_discrete = model.is_own and all(getattr(d, "discrete", False) for d in dists)
        # Kernels take no fewer steps than this, and score them sooner than NumPy scores one.
        self._n_copies = 16 if model.is_own else 1
        self._phase = functools.cache(self._emissions_in)
        self._remembered: dict[Any, Array] = {}

    def _in_order(self, trans: Array) -> Array:
        values, pattern = to_numpy(trans).astype(np.float64), self.model.chain.pattern
        rows = values[pattern.incoming.order] if pattern else values.mT
        return np.ascontiguousarray(rows.reshape(-1, len(self.moves.sources)))

    def chances_into(self, data: Sequences, span: slice) -> Array:
        if self.model.period:
            return self.chances[data.phases(self.model.period)[span]]  # type: ignore[index]
        if self.chances is not None:
            return self.chances
        steps = np.arange(span.start, span.stop)
        unused = int(data.origin.step + span.start == 0)  # no move leads into the first step
        chances = np.zeros((len(steps), len(self.moves.sources)))
        if len(steps) > unused:
            matrices = self.model.matrices_under(data.select(data.control_seq, steps[unused:]))
            blame.check_matrices(matrices, data, steps[unused:])
            chances[unused:] = self._in_order(matrices)
        return chances

    def single(self, obs: Any, control: Any) -> tuple[Array, Array] | None:
        """The chances and the table of one step, with none of the machinery for sequences.

        Only the table's first column counts. None leaves the step to that machinery, which also
        words any error.
        """
        model, chances, phase = self.model, self.chances, None
        assert chances is not None
        if model.period:
            if type(control) not in _INTEGERS:
                return None
            phase, control = int(control) % model.period, None
            chances = chances[phase : phase + 1]
        elif not model.reads_controls:
            control = None
        elif control is None or is_absent(obs):  # the gap must be noted, for the lags after it
            return None
        if is_absent(obs):
            return chances, np.zeros((model.n_states, 1))
        try:
            table = self._table(_as_numbers(obs), phase, control)
        except (ValueError, TypeError):
            return None
        return None if table is None else (chances, table)

    def _emissions_in(self, phase: int | None) -> Emissions:
        families: Any = self.model.families
        return families if phase is None else families.in_phase(phase)  # type: ignore[no-any-return]

    def _table(self, obs: Array, phase: int | None, control: Any) -> Array:
        recurs = (self._is_discrete or obs.dtype.kind == "i") and obs.size <= MAX_REMEMBERED_SIZE
        if not recurs or control is not None:
            return self._score(obs, phase, control)
        key = phase, obs.dtype, obs.shape, obs.tobytes()
        table = self._remembered.get(key)
        if table is None:
            table = self._score(obs, phase, None)
            if table is not None and len(self._remembered) < MAX_REMEMBERED_STEPS:
                self._remembered[key] = table[:, :1].copy()
        return table

    @np.errstate(all="ignore")
    def _score(self, obs: Array, phase: int | None, control: Any) -> Array:
        obs = self.backend.asarray(obs)
        has_gaps = not all_finite(obs)
        if not obs.size or (has_gaps and (np.isinf(obs).any() or np.isnan(obs).all())):
            return None
        if control is not None:
            control = self.backend.asarray(_as_numbers(control))
            if has_gaps or not all_finite(control):
                return None
            control = control.repeat(self._n_copies, 0)
        stretch = Stretch(obs.repeat(self._n_copies, 0), None, has_gaps, control)
        return np.ascontiguousarray(self._phase(phase).table(stretch), np.float64)
