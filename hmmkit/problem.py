"""A model joined to its data: the trellis for the recursions, and the cause when they fail."""

import threading
from typing import Any

import numpy as np

from . import tree
from .backend import Array, Backend
from .data import Sequences, as_array, seq_limits, spans
from .emissions import Emissions
from .errors import ImpossibleDataError
from .models import HMM, AbstractHMM, check_dists, read_chain
from .selection import resolve, to_numpy
from .trellis import Steps, Trellis


def check_model(hmm: Any) -> None:
    if not isinstance(hmm, AbstractHMM):
        hint = " That is a fit; its model is `.hmm`." * hasattr(hmm, "hmm")
        raise TypeError(f"hmm must be an hk.HMM or hk.AbstractHMM, not {type(hmm).__name__}.{hint}")


def read_data(hmm: AbstractHMM, obs_seq: Any, control_seq: Any, seq_ends: Any) -> Sequences:
    """The data, on the backend that this call will use."""
    check_model(hmm)
    obs_seq = as_array(obs_seq, "obs_seq")
    if control_seq is not None:
        control_seq = as_array(control_seq, "control_seq")
    return Sequences(resolve(hmm, obs_seq, control_seq), obs_seq, control_seq, seq_ends)


def adopt_model(backend: Backend, hmm: AbstractHMM) -> AbstractHMM:
    """A model whose own methods compute with the backend's arrays. An `HMM` computes nothing."""
    return hmm if type(hmm) is HMM else tree.map_leaves(backend.adopt, hmm)


class Problem:
    def __init__(self, hmm: AbstractHMM, data: Sequences) -> None:
        self.data, self.backend = data, data.backend
        self.hmm = adopt_model(self.backend, hmm)
        self.recursions = self.backend.recursions
        first_control = data.select(data.control_seq, slice(0, 1))
        init, trans = read_chain(self.backend, self.hmm, first_control)
        self.n_states = init.shape[0]
        self.controlled = first_control is not None and type(hmm) is not HMM
        self._lock = threading.RLock()
        self.emissions = self._emissions(first_control if self.controlled else None)
        any_order = self.emissions.all_stacked and not self.controlled
        self.trellis = Trellis(init, trans, self.table, data.seq_ends, any_order)

    def _emissions(self, control_seq: Array) -> Emissions:
        dists = self.hmm.obs_distributions(control_seq)
        check_dists(dists, self.n_states)
        emissions = Emissions(self.backend, dists)
        for stack in emissions.stacks:
            if stack.varies_by_step and control_seq is None:
                raise ValueError(
                    f"dists[{stack.states[0]}] has a vector for a parameter that is one number. "
                    "For vector observations, use DiagNormal or MvNormal."
                )
        return emissions

    def table(self, steps: Steps) -> Array:
        if not self.controlled:
            return self.emissions.table(self.data.at(steps))
        with self._lock:
            emissions = self._emissions(self.data.select(self.data.control_seq, steps))
            return emissions.table(self.data.at(steps))

    def spans(self) -> list[slice]:
        return spans(self.data.n_steps, self.backend.block_values // self.n_states)

    def check(self, loglikelihoods: Array, allow_impossible: bool = False) -> None:
        """Raise, naming the step, unless the log-likelihoods are finite or allowed to be -inf."""
        values = to_numpy(loglikelihoods)
        if np.isfinite(values).all():
            return
        self.emissions.check_support(self.data)
        if not (values < np.inf).all():
            self._check_densities()
        if not allow_impossible:
            raise self._impossible(int(np.flatnonzero(~np.isfinite(values))[0]))

    def _check_densities(self) -> None:
        for span in self.spans():
            table = to_numpy(self.table(span)).T
            for offset, state in np.argwhere(~(table < np.inf))[:1]:
                step = span.start + offset
                remedy = "A log-density must be finite or -inf."
                if np.isnan(self.data.values[step]).any():
                    remedy = "The distribution must leave out the coordinates that are NaN."
                raise ValueError(
                    f"The log-density of obs_seq[{step}] = {self.data.values[step]} under "
                    f"dists[{state}] is {table[offset, state]}. {remedy}"
                )

    def _impossible(self, sequence: int) -> ImpossibleDataError:
        start, stop = seq_limits(self.data.seq_ends, sequence)

        def shifted(steps: Steps) -> Array:
            if isinstance(steps, slice):
                return self.table(slice(steps.start + start, steps.stop + start))
            return self.table(steps + start)

        alone = self.trellis._replace(table=shifted, seq_ends=np.array([stop - start]))
        step = start + int(np.argmin(to_numpy(self.recursions.filter(alone)[0]).any(axis=1)))
        where = f" (step {step - start} of sequence {sequence})" * (len(self.data.seq_ends) > 1)
        cause = "every state"
        if (to_numpy(self.table(slice(step, step + 1))) > -np.inf).any():
            cause = "every state that the chain can be in at that step"
        return ImpossibleDataError(
            f"The data are impossible under this model: obs_seq[{step}] = {self.data.values[step]}"
            f"{where} has probability zero in {cause}. Check that value, and the model's zeros."
        )
