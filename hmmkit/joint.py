"""The log-density of the data together with a given path of states."""

from typing import Any

import numpy as np

from .backend import Array
from .data import as_whole_numbers, spans
from .domains import require
from .lanes import mark_starts
from .logspace import log
from .models import AbstractHMM
from .problem import Problem, pose
from .registry import owner, peek, public, sum_of


def read_states(state_seq: Any, problem: Problem) -> Array:
    n_steps, n_states = problem.data.n_steps, problem.model.n_states
    known = not owner(state_seq) or peek(state_seq) is not None
    states = as_whole_numbers(state_seq, "state_seq") if known else state_seq
    if tuple(states.shape) != (n_steps,):
        raise ValueError(f"state_seq has {states.shape[0]} steps, but obs_seq has {n_steps}.")
    if known and np.maximum.reduce(states.view(np.uint64)) >= n_states:  # negative ones are huge
        rule = f"the states are numbered 0 to {n_states - 1}"
        require((states >= 0) & (states < n_states), states, "state_seq", rule)
    if not known and (problem.model.semi_markov or problem.model.chain.pattern):
        raise TypeError("For a sparse or semi-Markov model, state_seq cannot be traced.")
    return states


def _moves(problem: Problem, states: Array) -> Array:
    """The log-probability of the move into each step from the one before."""
    backend, xp, chain = problem.backend, problem.backend.xp, problem.moves
    n_steps, n_states = problem.data.n_steps, problem.model.n_states
    if chain.pattern is not None:
        places = chain.pattern.places(np.roll(states, 1), states)
        return backend.take(log(xp, xp.concat([chain.trans, 0 * chain.trans[:1]])), places)
    states = backend.asarray(states)
    entries = xp.concat([states[-1:], states[:-1]]) * n_states + states

    def pick(matrices: Array, which: Array, span: slice) -> Array:
        flat = xp.reshape(matrices, (-1,))
        places = entries if which is None else backend.asarray(which) * n_states**2 + entries[span]
        if flat.shape[0] < n_steps:
            return backend.take(log(xp, flat), places)
        return log(xp, backend.take(flat, places))

    if chain.stepwise is None:
        by_step = chain.which is None and chain.trans.ndim == 3
        return pick(chain.trans, np.arange(n_steps) if by_step else chain.which, slice(None))
    blocks = spans(n_steps, backend.block_values // n_states**2)
    numbers = [np.arange(block.start, block.stop) for block in blocks]
    return xp.concat([pick(problem.matrices(t), t - t[0], b) for t, b in zip(numbers, blocks)])


def _score_stays(problem: Problem, states: Array, opens: Array) -> Array:
    backend, xp, data = problem.backend, problem.backend.xp, problem.data
    firsts = np.flatnonzero(opens)
    lengths = np.diff(firsts, append=data.n_steps)
    controls, laws, longest = problem.stay_plan()
    tables = xp.stack(problem.model.stays_under(controls, int(lengths.max())))
    cut = np.isin(firsts + lengths, data.seq_ends)
    places = np.ravel_multi_index((cut, laws[firsts], states[firsts], lengths - 1), tables.shape)
    total = xp.sum(backend.take(xp.reshape(tables, (-1,)), places))
    return total if lengths.max() <= longest else total - np.inf


@public
def joint_logdensityof(
    hmm: AbstractHMM,
    obs_seq: Any,
    state_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
) -> Array:
    """The log-density of the observations together with these states, over all sequences."""
    given = state_seq if owner(state_seq) else None
    problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration, given)
    data, backend, xp = problem.data, problem.backend, problem.backend.xp
    with backend.computing():
        states = read_states(state_seq, problem)
        starts = mark_starts(data.seq_ends, data.n_steps, data.n_steps - 1) > 0
        firsts, total = backend.take(log(xp, problem.model.chain.init), states), 0.0
        scores = xp.where(backend.asarray(starts), firsts, _moves(problem, states))
        if problem.model.semi_markov:
            opens = starts | (states != np.roll(states, 1))
            scores = xp.where(backend.asarray(opens), scores, 0.0)
            total = _score_stays(problem, states, opens)
        total, states = total + sum_of(scores), backend.asarray(states)

        def emitted(span: slice) -> Array:
            return backend.sum_chosen(problem.table(span), states[span])

        total = sum(backend.for_each(emitted, problem.spans()), total)
        problem.check(total, allow_impossible=True)
        return problem.output.adopt(total)
