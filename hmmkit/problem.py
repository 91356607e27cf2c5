"""A model joined to its data: the trellis for the recursions, and the cause when they fail."""

from typing import Any

import numpy as np

from .backend import Array, Backend
from .data import Sequences, as_array, seq_limits, spans
from .errors import ImpossibleDataError
from .models import AbstractHMM
from .prepared import PreparedModel, check_model, prepare
from .registry import owner, peek, to_numpy
from .trellis import Steps, Trellis


def pose(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any,
    seq_ends: Any,
    *others: Any,
    backend: Backend | None = None,
) -> "Problem":
    """Check a call's arguments, and put them on the backend that it will use."""
    obs_seq = as_array(obs_seq, "obs_seq")
    if control_seq is not None:
        control_seq = as_array(control_seq, "control_seq")
    if type(seq_ends) is not np.ndarray and owner(seq_ends) and peek(seq_ends) is None:
        others = (*others, seq_ends)
    if backend is None:
        model = prepare(hmm, (obs_seq, control_seq, *others))
    else:
        check_model(hmm)
        model = PreparedModel(backend, hmm, control_seq)
    backend = model.backend
    problem = Problem(model, Sequences(backend, obs_seq, control_seq, seq_ends))
    if backend.differentiates:
        problem.traced = backend.is_traced(*model.parameters, obs_seq, *others)
        if not problem.traced:  # the user's code may reach traced values by other routes
            with backend.computing():
                problem.traced = backend.is_traced(problem.table(slice(0, 1)))
    return problem


class Problem:
    def __init__(self, model: PreparedModel, data: Sequences, traced: bool = False) -> None:
        self.model, self.data, self.traced = model, data, traced
        self.backend, self.output = model.backend, model.output
        self.recursions = self.backend.recursions

    @property
    def trellis(self) -> Trellis:
        model, data = self.model, self.data
        return Trellis(model.chain, self.table, data.n_steps, data.seq_ends, model.any_order)

    def table(self, steps: Steps) -> Array:
        model, data = self.model, self.data
        if not model.controlled:
            return model.emissions.table(data.at(steps))
        with model.lock:
            return model.emissions_under(data.select(data.control_seq, steps)).table(data.at(steps))

    def has_values(self) -> bool:
        """False inside `jit` and the like."""
        arrays = (*self.model.chain[:2], self.table(slice(0, 1))) if self.traced else ()
        return all(peek(array) is not None for array in arrays)

    def summarize(self, steps: Steps, gamma: Array) -> Any:
        return self.model.emissions.statistics(self.data.at(steps), gamma)

    def spans(self) -> list[slice]:
        return spans(self.data.n_steps, self.backend.block_values // self.model.n_states)

    def check(self, loglikelihoods: Array, allow_impossible: bool = False) -> None:
        """Raise, naming the step, unless the log-likelihoods are finite or allowed to be -inf."""
        values = peek(loglikelihoods)
        if values is not None and np.count_nonzero(np.isfinite(values)) == values.size:
            return
        self.model.emissions.check_support(self.data)
        if values is None:  # it is being traced, so -inf or NaN is all the caller gets
            return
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

        length = stop - start
        alone = self.trellis._replace(table=shifted, n_steps=length, seq_ends=np.array([length]))
        step = start + int(np.argmin(to_numpy(self.recursions.filter(alone)[0]).any(axis=1)))
        where = f" (step {step - start} of sequence {sequence})" * (len(self.data.seq_ends) > 1)
        cause = "every state"
        if (to_numpy(self.table(slice(step, step + 1))) > -np.inf).any():
            cause = "every state that the chain can be in at that step"
        return ImpossibleDataError(
            f"The data are impossible under this model: obs_seq[{step}] = {self.data.values[step]}"
            f"{where} has probability zero in {cause}. Check that value, and the model's zeros."
        )
