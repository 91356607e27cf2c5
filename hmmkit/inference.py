"""Likelihoods, marginals and paths under a given model.

`obs_seq` has time on its first axis. Several sequences are concatenated, with their cumulative
lengths in `seq_ends`. NaN means missing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .backend import Array
from .data import as_whole_numbers
from .domains import require
from .logspace import log
from .models import AbstractHMM
from .problem import Problem, pose


class Filtered(NamedTuple):
    alpha: Array  # (T, N): the probability of each state, given its sequence up to that step
    logL: Array  # one log-likelihood per sequence


class Smoothed(NamedTuple):
    gamma: Array  # (T, N): the probability of each state, given its whole sequence
    logL: Array


class Decoded(NamedTuple):
    path: Array  # (T,)
    logL: Array  # per sequence, the joint log-density of the data and the path


def _infer(
    recursion: str, hmm: AbstractHMM, *data: Any, allow_impossible: bool = False
) -> tuple[Array, Array]:
    problem = pose(hmm, *data)
    with problem.backend.quietly():
        run: Callable[..., tuple[Array, Array]] = getattr(problem.recursions, recursion)
        result, loglikelihoods = run(problem.trellis)
        problem.check(loglikelihoods, allow_impossible)
        return result, problem.backend.asarray(loglikelihoods)


def forward(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    error_if_not_finite: bool = True,
) -> Filtered:
    """The filtered marginals `alpha`, (T, N), and the log-likelihood of each sequence.

    Impossible data raise an error. With `error_if_not_finite=False` they score -inf, and `alpha`
    is zero from the first impossible step to the end of its sequence.
    """
    allow = not error_if_not_finite
    return Filtered(*_infer("filter", hmm, obs_seq, control_seq, seq_ends, allow_impossible=allow))


def forward_backward(
    hmm: AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Smoothed:
    """The smoothed marginals `gamma`, (T, N), and the log-likelihood of each sequence."""
    return Smoothed(*_infer("smooth", hmm, obs_seq, control_seq, seq_ends))


def viterbi(
    hmm: AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Decoded:
    """The most likely `path`, (T,), and its joint log-density with each sequence.

    Exact ties go to the lowest state, from the last step backwards.
    """
    return Decoded(*_infer("decode", hmm, obs_seq, control_seq, seq_ends))


def total_loglikelihood(problem: Problem) -> Array:
    backend = problem.backend
    with backend.quietly():
        loglikelihoods = problem.recursions.loglikelihoods(problem.trellis)
        problem.check(loglikelihoods, allow_impossible=True)
        return backend.adopt(backend.xp.sum(loglikelihoods))


def joint_logdensityof(
    hmm: AbstractHMM, obs_seq: Any, state_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Array:
    """The log-density of the observations together with these states, over all sequences."""
    problem = pose(hmm, obs_seq, control_seq, seq_ends)
    data, backend, xp = problem.data, problem.backend, problem.backend.xp
    with backend.quietly():
        n_states, chain = problem.model.n_states, problem.model.chain
        states = as_whole_numbers(state_seq, "state_seq")
        if len(states) != data.n_steps:
            raise ValueError(f"state_seq has {len(states)} steps, but obs_seq has {data.n_steps}.")
        rule = f"the states are numbered 0 to {n_states - 1}"
        require((states >= 0) & (states < n_states), states, "state_seq", rule)

        previous = np.roll(states, 1)
        previous[0] = previous[data.seq_ends[:-1]] = n_states  # the row that holds `init`
        moves = xp.reshape(log(xp, xp.concat([chain.trans, chain.init[None, :]])), (-1,))
        total = xp.sum(backend.take(moves, previous * n_states + states))
        for span in problem.spans():
            rows = backend.asarray(states[None, span])
            total = total + xp.sum(xp.take_along_axis(problem.table(span), rows, axis=0))
        problem.check(total, allow_impossible=True)
        return backend.adopt(total)
