"""Likelihoods, marginals and paths under a given model.

`obs_seq` has time on its first axis. Several sequences are concatenated, with their cumulative
lengths in `seq_ends`. NaN means missing.
"""

from typing import Any, NamedTuple

from .backend import Array
from .data import as_count, as_whole_numbers
from .domains import require
from .lanes import mark_starts
from .logspace import log
from .models import AbstractHMM
from .problem import Problem, pose
from .recursions import Recursions
from .registry import namespace_of, owner, peek, public
from .sampling import as_generator
from .transforms import traced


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
    with problem.backend.computing():
        if problem.traced:
            result, loglikelihoods = traced(problem).infer(recursion)
        else:
            result, loglikelihoods = getattr(problem.recursions, recursion)(problem.trellis)
        problem.check(loglikelihoods, allow_impossible)
        return problem.output.asarray(result), problem.output.asarray(loglikelihoods)


@public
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


@public
def forward_backward(
    hmm: AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Smoothed:
    """The smoothed marginals `gamma`, (T, N), and the log-likelihood of each sequence."""
    return Smoothed(*_infer("smooth", hmm, obs_seq, control_seq, seq_ends))


@public
def viterbi(
    hmm: AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Decoded:
    """The most likely `path`, (T,), and its joint log-density with each sequence.

    Exact ties go to the lowest state, from the last step backwards.
    """
    return Decoded(*_infer("decode", hmm, obs_seq, control_seq, seq_ends))


@public
def sample_states(
    rng: Any,
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    n_samples: int | None = None,
) -> Array:
    """A path of states, (T,), drawn from its distribution given the data; or (n_samples, T)."""
    rng = as_generator(rng)
    n_paths = 1 if n_samples is None else as_count(n_samples, "n_samples", least=1)
    problem = pose(hmm, obs_seq, control_seq, seq_ends)
    backend, paths = problem.backend, []
    with backend.computing(), backend.untracked()():
        recursions = problem.recursions if problem.has_values() else Recursions(backend)
        for _ in range(n_paths):
            uniforms = rng.random(problem.data.n_steps)
            path, loglikelihoods = recursions.sample(problem.trellis, uniforms)
            problem.check(loglikelihoods)
            paths.append(path)
        return problem.output.asarray(paths[0] if n_samples is None else backend.xp.stack(paths))


def total_loglikelihood(problem: Problem) -> Array:
    with problem.backend.computing():
        if problem.traced:
            total = traced(problem).total()
        else:
            loglikelihoods = problem.recursions.loglikelihoods(problem.trellis)
            total = namespace_of(loglikelihoods).sum(loglikelihoods)
        problem.check(total, allow_impossible=True)
        return problem.output.adopt(total)


def _read_states(state_seq: Any, problem: Problem) -> Array:
    n_steps, n_states = problem.data.n_steps, problem.model.n_states
    known = not owner(state_seq) or peek(state_seq) is not None
    states = as_whole_numbers(state_seq, "state_seq") if known else state_seq
    if tuple(states.shape) != (n_steps,):
        raise ValueError(f"state_seq has {states.shape[0]} steps, but obs_seq has {n_steps}.")
    if known:
        rule = f"the states are numbered 0 to {n_states - 1}"
        require((states >= 0) & (states < n_states), states, "state_seq", rule)
    return problem.backend.asarray(states)


@public
def joint_logdensityof(
    hmm: AbstractHMM, obs_seq: Any, state_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Array:
    """The log-density of the observations together with these states, over all sequences."""
    problem = pose(hmm, obs_seq, control_seq, seq_ends, state_seq if owner(state_seq) else None)
    data, backend, xp = problem.data, problem.backend, problem.backend.xp
    with backend.computing():
        n_states, chain = problem.model.n_states, problem.model.chain
        states = _read_states(state_seq, problem)
        starts = backend.asarray(mark_starts(data.seq_ends, data.n_steps, data.n_steps - 1) > 0)
        previous = xp.where(starts, n_states, xp.roll(states, 1))  # row `n_states` holds `init`
        moves = xp.reshape(log(xp, xp.concat([chain.trans, chain.init[None, :]])), (-1,))
        total = xp.sum(backend.take(moves, previous * n_states + states))
        for span in problem.spans():
            rows = xp.astype(states[None, span], backend.index_dtype)
            total = total + xp.sum(xp.take_along_axis(problem.table(span), rows, axis=0))
        problem.check(total, allow_impossible=True)
        return problem.output.adopt(total)
