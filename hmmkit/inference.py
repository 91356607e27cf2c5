"""Likelihoods, marginals and paths under a given model.

`obs_seq` has time on its first axis. Several sequences are concatenated, with their cumulative
lengths in `seq_ends`. NaN means missing. For a semi-Markov model, `max_duration` leaves out stays
that are longer.
"""

from typing import Any, NamedTuple

from .backend import Array, Arrays
from .models import AbstractHMM
from .padding import decode, with_empty_sequences
from .problem import MARGINALS, PATH, Problem, pose
from .registry import public, sum_of
from .transforms import traced_inference, traced_loglikelihood


class Filtered(NamedTuple):
    alpha: Array  # (T, N): the probability of each state, given its sequence up to that step
    logL: Array  # one log-likelihood per sequence


class Smoothed(NamedTuple):
    gamma: Array  # (T, N): the probability of each state, given its whole sequence
    logL: Array


class Decoded(NamedTuple):
    path: Array  # (T,)
    logL: Array  # per sequence, the joint log-density of the data and the path


def _infer(recursion: str, hmm: AbstractHMM, *given: Any, allow_impossible: bool = False) -> Arrays:
    problem = pose(hmm, *given, keeps=PATH if recursion == "decode" else MARGINALS)
    data = problem.data
    with problem.backend.computing():
        if problem.traced:
            result, loglikelihoods = traced_inference(problem, recursion)
        elif recursion == "decode":
            result, loglikelihoods = decode(problem.recursions, problem.trellis, data.absent)
        else:
            result, loglikelihoods = getattr(problem.recursions, recursion)(problem.trellis)
        problem.check(loglikelihoods, allow_impossible)
        if data.all_ends is not data.seq_ends:
            loglikelihoods = with_empty_sequences(loglikelihoods, data.all_ends)
        return problem.output.asarrays(result, loglikelihoods)


@public
def forward(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    error_if_not_finite: bool = True,
) -> Filtered:
    """The filtered marginals `alpha`, (T, N), and the log-likelihood of each sequence.

    Impossible data raise an error. With `error_if_not_finite=False` they score -inf, and `alpha`
    is zero from the first impossible step to the end of its sequence.
    """
    allow = not error_if_not_finite
    return Filtered(
        *_infer("filter", hmm, obs_seq, control_seq, seq_ends, max_duration, allow_impossible=allow)
    )


@public
def forward_backward(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
) -> Smoothed:
    """The smoothed marginals `gamma`, (T, N), and the log-likelihood of each sequence."""
    return Smoothed(*_infer("smooth", hmm, obs_seq, control_seq, seq_ends, max_duration))


@public
def viterbi(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
) -> Decoded:
    """The most likely `path`, (T,), and its joint log-density with each sequence.

    Exact ties go to the lowest state, from the last step backwards. Missing steps at the end of a
    sequence change neither the path before them nor `logL`, and get its likeliest continuation.
    """
    return Decoded(*_infer("decode", hmm, obs_seq, control_seq, seq_ends, max_duration))


def total_loglikelihood(problem: Problem) -> Array:
    with problem.backend.computing():
        if problem.traced:
            total = traced_loglikelihood(problem)
        else:
            loglikelihoods = problem.recursions.loglikelihoods(problem.trellis)
            total = sum_of(loglikelihoods)
        problem.check(total, allow_impossible=True)
        return problem.output.adopt(total)
