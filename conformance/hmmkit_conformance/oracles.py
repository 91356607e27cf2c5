"""Slow, plain references that share no code with hmmkit."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp


class Truth(NamedTuple):
    alpha: Any
    gamma: Any
    counts: Any
    loglikelihoods: Any
    best_scores: Any


def _into_each_step(trans: Any, table: Any) -> Any:
    return np.broadcast_to(np.log(trans), (*table.shape, table.shape[1]))


def _over_sequences(solve: Any, init: Any, trans: Any, table: Any, seq_ends: Any) -> Truth:
    with np.errstate(divide="ignore"):
        log_init, log_trans = np.log(init), _into_each_step(trans, table)
    sequences = (np.split(array, seq_ends[:-1]) for array in (log_trans, table))
    parts = [solve(log_init, *sequence) for sequence in zip(*sequences)]
    alpha, gamma, counts, loglikelihoods, best = zip(*parts)
    joined = (np.concatenate(alpha), np.concatenate(gamma), sum(counts))
    return Truth(*joined, np.array(loglikelihoods), np.array(best))


def sum_over_paths(init: Any, trans: Any, table: Any, seq_ends: Any) -> Truth:
    """By listing every path of every sequence. `table` is (T, N) log-densities."""

    def solve(log_init: Any, log_trans: Any, rows: Any) -> Any:
        n_steps, n_states = rows.shape
        paths = np.array(list(itertools.product(range(n_states), repeat=n_steps)))
        terms = rows[np.arange(n_steps), paths]
        terms[:, 0] += log_init[paths[:, 0]]
        terms[:, 1:] += log_trans[np.arange(1, n_steps), paths[:, :-1], paths[:, 1:]]
        prefixes = terms.cumsum(axis=1)
        chances = np.exp(prefixes - logsumexp(prefixes, axis=0))
        visits = paths[..., None] == np.arange(n_states)
        return (
            np.einsum("pt,pti->ti", chances, visits),
            np.einsum("p,pti->ti", chances[:, -1], visits),
            np.einsum("p,pti,ptj->ij", chances[:, -1], visits[:, :-1], visits[:, 1:]),
            logsumexp(prefixes[:, -1]),
            prefixes[:, -1].max(),
        )

    return _over_sequences(solve, init, trans, table, seq_ends)


def step_by_step(init: Any, trans: Any, table: Any, seq_ends: Any) -> Truth:
    """The textbook recursions, in order and in log space, for lengths that cannot be listed."""
    add = np.logaddexp.reduce

    def solve(log_init: Any, log_trans: Any, rows: Any) -> Any:
        alpha, beta, totals = np.empty_like(rows), np.zeros_like(rows), np.empty(len(rows))
        predicted = best = log_init
        for t, row in enumerate(rows):
            totals[t] = add(predicted + row)
            alpha[t] = predicted + row - totals[t]
            onward = log_trans[(t + 1) % len(rows)]
            predicted = add(alpha[t, :, None] + onward, axis=0)
            score = (best + row).max()
            best = ((best + row)[:, None] + onward).max(axis=0)
        counts = np.zeros(log_trans.shape[1:])
        for t in range(len(rows) - 2, -1, -1):
            moves = log_trans[t + 1] + (rows[t + 1] + beta[t + 1])
            beta[t] = add(moves, axis=1)
            mass = add(alpha[t] + beta[t])
            beta[t] -= mass
            flows = np.exp(alpha[t, :, None] + moves - mass)
            counts += flows / flows.sum()  # huge logarithms leave the sum a little off 1
        gamma = np.exp(alpha + beta)
        return np.exp(alpha), gamma / gamma.sum(axis=1, keepdims=True), counts, totals.sum(), score

    return _over_sequences(solve, init, trans, table, seq_ends)


def best_before_padding(
    init: Any, trans: Any, table: Any, seq_ends: Any, absent: Any
) -> tuple[Any, Any]:
    """Each sequence's best score up to its last observation, and then with the likeliest way on."""
    with np.errstate(divide="ignore"):
        log_init, log_trans = np.log(init), _into_each_step(trans, table)
    scores, continued = np.zeros((2, len(seq_ends)))
    for k, (start, end) in enumerate(itertools.pairwise([0, *seq_ends])):
        last, best = (start + np.flatnonzero(~absent[start:end])).max(initial=-1), np.zeros(1)
        for t in range(start, end):
            best = table[t] + (log_init if t == start else (best[:, None] + log_trans[t]).max(0))
            if t == last:
                scores[k] = best.max()
                best = np.where(np.arange(len(best)) == best.argmax(), best, -np.inf)
        continued[k] = best.max()
    return scores, continued


def draw_backwards(init: Any, trans: Any, table: Any, seq_ends: Any, uniforms: Any) -> Any:
    """A path from the posterior, by inverting each state's distribution given the next."""
    with np.errstate(divide="ignore"):
        log_init, log_trans = np.log(init), _into_each_step(trans, table)
    alpha, path, ends = np.empty_like(table), np.empty(len(table), dtype=int), {0, *seq_ends}
    for t, row in enumerate(table):
        moved = log_init if t in ends else np.logaddexp.reduce(alpha[t - 1, :, None] + log_trans[t])
        alpha[t] = moved + row - (moved + row).max()
    for t in reversed(range(len(table))):
        scores = alpha[t] + (0 if t + 1 in ends else log_trans[t + 1, :, path[t + 1]])
        sums = np.exp(scores - scores.max()).cumsum()
        path[t] = sums.searchsorted(uniforms[t] * sums[-1], side="right")
    return path
