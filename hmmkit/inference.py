"""Likelihoods, marginals and paths under a given model.

`obs_seq` has time on its first axis. Several sequences are concatenated, with their cumulative
lengths in `seq_ends`. NaN means missing. For a semi-Markov model, `max_duration` leaves out stays
that are longer.
"""

from typing import Any, NamedTuple

from .backend import Array, Arrays
from .data import as_count
from .draws import as_generator
from .memory import require_room
from .models import AbstractHMM
from .problem import MARGINALS, PATH, Problem, pose
from .recursions import Recursions
from .registry import public, sum_of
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


def _infer(recursion: str, hmm: AbstractHMM, *data: Any, allow_impossible: bool = False) -> Arrays:
    problem = pose(hmm, *data, keeps=PATH if recursion == "decode" else MARGINALS)
    with problem.backend.computing():
        if problem.traced:
            result, loglikelihoods = traced(problem).infer(recursion)
        else:
            result, loglikelihoods = getattr(problem.recursions, recursion)(problem.trellis)
        problem.check(loglikelihoods, allow_impossible)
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

    Exact ties go to the lowest state, from the last step backwards.
    """
    return Decoded(*_infer("decode", hmm, obs_seq, control_seq, seq_ends, max_duration))


@public
def sample_states(
    rng: Any,
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    n_samples: int | None = None,
) -> Array:
    """A path of states, (T,), drawn from its distribution given the data; or (n_samples, T)."""
    rng = as_generator(rng)
    n_paths = 1 if n_samples is None else as_count(n_samples, "n_samples", least=1)
    problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration, keeps=PATH)
    backend, paths = problem.backend, []
    require_room("The paths", (n_paths, problem.data.n_steps), "Draw fewer at a time.")
    with backend.computing(), backend.untracked()():
        trellis, recursions = problem.trellis, problem.recursions
        if not problem.has_values():
            recursions = Recursions(backend).suiting(problem.model.semi_markov)
        for _ in range(n_paths):
            uniforms = rng.random(problem.data.n_steps)
            path, loglikelihoods = recursions.sample(trellis, uniforms)
            problem.check(loglikelihoods)
            paths.append(path)
        return problem.output.asarray(paths[0] if n_samples is None else backend.xp.stack(paths))


def total_loglikelihood(problem: Problem) -> Array:
    with problem.backend.computing():
        if problem.traced:
            total = traced(problem).total()
        else:
            loglikelihoods = problem.recursions.loglikelihoods(problem.trellis)
            total = sum_of(loglikelihoods)
        problem.check(total, allow_impossible=True)
        return problem.output.adopt(total)
