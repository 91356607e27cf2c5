"""The blocked Gibbs sampler: a whole path given the parameters, then those given the path."""

from typing import NamedTuple

import numpy as np

from ..backend import Array, Arrays, Backend
from ..data import Sequences
from ..models import HMM
from ..prepared import PreparedModel
from ..problem import Problem
from ..registry import to_numpy
from .emissions import EmissionPrior
from .transitions import Transitions, count_moves


class Draw(NamedTuple):
    states: Array
    transitions: Transitions
    parameters: Arrays
    loglikelihood: float = np.nan  # of the parameters that `states` were drawn under


class Gibbs:
    """Draws are made on the host. The backend scores the data and samples the paths."""

    def __init__(
        self, backend: Backend, prior: EmissionPrior, seq_ends: Array, n_states: int
    ) -> None:
        self.backend, self.prior, self.n_states = backend, prior, n_states
        self.data = Sequences(backend, prior.obs, None, seq_ends)
        parameters = prior.typical(np.zeros(self.data.n_steps, dtype=np.int64), n_states)
        uniform = np.full((n_states, n_states), 1 / n_states)
        dists = [prior.family(*own) for own in zip(*parameters)]
        self.model = PreparedModel(backend, HMM(uniform[0], uniform, dists))

    def pose(self, init: Array, trans: Array, parameters: Arrays) -> Problem:
        arrays = [*map(self.backend.floats, (init, trans, *parameters))]
        return Problem(self.model.with_parameters(self.backend, arrays), self.data)

    def moves(self, states: Array) -> Array:
        return count_moves(states, self.data.seq_ends, self.n_states)

    def start(self, rng: np.random.Generator, states: Array) -> Draw:
        uniform = np.full((self.n_states, self.n_states), 1 / self.n_states)
        transitions = Transitions(uniform[0], uniform).update(rng, self.moves(states))
        return Draw(states, transitions, self.prior.typical(states, self.n_states))

    def sweep(self, rng: np.random.Generator, draw: Draw) -> Draw:
        problem = self.pose(*draw.transitions[:2], draw.parameters)
        path, scores = problem.recursions.sample(problem.trellis, rng.random(self.data.n_steps))
        problem.check(scores)
        states = to_numpy(path).astype(np.int64, copy=False)
        return Draw(
            states,
            draw.transitions.update(rng, self.moves(states)),
            self.prior.draw(rng, states, draw.parameters),
            float(to_numpy(scores).sum(dtype=float)),
        )

    def typical(self, states: Array) -> tuple[Array, Array, Arrays]:
        """The `init`, `trans` and parameters that a path suggests. Other states are shut out."""
        counts = self.moves(states)
        smoothed = counts + counts.sum(axis=0) / len(states)
        rows = smoothed / smoothed.sum(axis=1, keepdims=True)
        return rows[-1], rows[:-1], self.prior.typical(states, self.n_states)

    def scores_by_state(self, states: Array, parameters: Arrays) -> Array:
        """Entry i, k is the log-density under state k of the steps that the path gives to i."""
        uniform = self.model.chain[:2]
        problem, sums = self.pose(*uniform, parameters), np.zeros((self.n_states, self.n_states))
        for span in problem.spans():
            for k, row in enumerate(to_numpy(problem.table(span))):
                sums[:, k] += np.bincount(states[span], row, self.n_states)
        return sums
