"""A model joined to its data: the trellis for the recursions, and the cause when they fail."""

from typing import Any

import numpy as np

from .backend import Array
from .data import Sequences, as_array, seq_limits, spans
from .errors import ImpossibleDataError
from .models import AbstractHMM
from .prepared import PreparedModel, prepare
from .selection import to_numpy
from .trellis import Steps, Trellis


def pose(hmm: AbstractHMM, obs_seq: Any, control_seq: Any, seq_ends: Any) -> "Problem":
    """Check a call's arguments, and put them on the backend that it will use."""
    obs_seq = as_array(obs_seq, "obs_seq")
    if control_seq is not None:
        control_seq = as_array(control_seq, "control_seq")
    model = prepare(hmm, obs_seq, control_seq)
    return Problem(model, Sequences(model.backend, obs_seq, control_seq, seq_ends))


class Problem:
    def __init__(self, model: PreparedModel, data: Sequences) -> None:
        self.model, self.data, self.backend = model, data, model.backend
        self.recursions = self.backend.recursions

    @property
    def trellis(self) -> Trellis:
        return Trellis(self.model.chain, self.table, self.data.seq_ends, self.model.any_order)

    def table(self, steps: Steps) -> Array:
        model, data = self.model, self.data
        if not model.controlled:
            return model.emissions.table(data.at(steps))
        with model.lock:
            return model.emissions_under(data.select(data.control_seq, steps)).table(data.at(steps))

    def spans(self) -> list[slice]:
        return spans(self.data.n_steps, self.backend.block_values // self.model.n_states)

    def check(self, loglikelihoods: Array, allow_impossible: bool = False) -> None:
        """Raise, naming the step, unless the log-likelihoods are finite or allowed to be -inf."""
        values = to_numpy(loglikelihoods)
        if np.count_nonzero(np.isfinite(values)) == values.size:
            return
        self.model.emissions.check_support(self.data)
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
