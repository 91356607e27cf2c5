"""The portable recursions: the mathematics in log space, on the Array API and a backend's `scan`.

A *message* holds what the steps on one side say about the state at a step, before that step's own
observation. With `e` the log-densities and `A` the log of `trans`:

    forward[t + 1, j]  = logsumexp over i of (forward[t, i] + e[t, i] + A[i, j])
    backward[t - 1, i] = logsumexp over j of (backward[t, j] + e[t, j] + A[i, j])

so one sweep serves both, and Viterbi too with max for logsumexp. Messages are normalised at each
step, and the normalisers of the forward sweep add up to the log-likelihood.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .lanes import MAX_STATES_TO_MIX, Lanes
from .logspace import capped_exp, finite, log, logsumexp

REPAIR_ROUNDS = 6


class Sweeps:
    """Runs the forward sweep, and the others on request. Arrays are `(step, lane, state)`."""

    def __init__(
        self,
        backend: Backend,
        lanes: Lanes,
        arrays: Arrays,
        reduce: Callable[[Any, Array, int], Array] = logsumexp,
    ) -> None:
        self.backend, self.lanes, self.reduce = backend, lanes, reduce
        self.xp = xp = backend.xp
        self.init, self.trans, table, self.marks = arrays
        self.log_trans = log(xp, self.trans)
        self.ends = lanes.fold(xp, self.marks[1:] > 0)

        table = lanes.fold(xp, table.T)
        valid = xp.all(table < inf, axis=-1)
        table = xp.where(valid[..., None], table, 0.0)
        shifts = finite(xp, xp.max(table, axis=-1))
        self.emissions = table - shifts[..., None]
        log_init = log(xp, self.init)
        self.forward, totals = self.sweep(self.log_trans, log_init, self.emissions, self.ends)
        self.log_alpha = self.forward + self.emissions - finite(xp, totals)[..., None]
        self.scores = xp.where(valid, totals + shifts, xp.nan)

    def propagate(self, weighted: Array, log_moves: Array) -> Arrays:
        total = self.reduce(self.xp, weighted, -1)
        normalised = weighted - finite(self.xp, total)[..., None]
        return self.reduce(self.xp, normalised[..., None] + log_moves, -2), total

    def sweep(self, log_moves: Array, restart: Array, emissions: Array, ends: Array) -> Arrays:
        """Each step's message and normaliser. After a step in `ends` the message is `restart`."""
        xp, scan, lanes = self.xp, self.backend.scan, self.lanes

        def advance(message: Array, row: Arrays) -> tuple[Array, Arrays]:
            moved, total = self.propagate(message + row[0], log_moves)
            return xp.where(row[1][..., None], restart, moved), (message, total)

        def run(entries: Array) -> tuple[Array, Arrays]:
            """Also returns where each lane would start, given how the one before it ended."""
            exits, outputs = scan(advance, entries, (emissions, ends))
            return xp.concat([restart[None, :], exits[:-1, :]]), outputs

        guess = xp.zeros_like(emissions[0, ...])
        entries = xp.concat([restart[None, :], guess[:-1, :]])
        if lanes.count == 1:
            return run(entries)[1]
        if lanes.all_restart:  # whatever such a lane starts from, it ends right
            return run(run(entries)[0])[1]
        if restart.shape[0] <= MAX_STATES_TO_MIX:
            return run(self._mix_entries(advance, restart, emissions, ends))[1]

        # Most chains forget a wrong start, so each round brings the entries nearer the truth.
        for _ in range(
            0 if self.backend.is_traced(emissions, log_moves, restart) else REPAIR_ROUNDS
        ):
            improved, outputs = run(entries)
            if self._agree(improved, entries):
                return outputs
            entries = improved
        in_order = tuple(lanes.unfold(xp, array)[:, None, ...] for array in (emissions, ends))
        _, outputs = scan(advance, restart[None, :], in_order)
        return tuple(lanes.fold(xp, array[:, 0, ...]) for array in outputs)

    def _agree(self, a: Array, b: Array) -> bool:
        xp = self.xp
        allowed = 32 * xp.finfo(a.dtype).eps * (1 + xp.minimum(xp.abs(a), xp.abs(b)))
        return bool(xp.all((a == b) | (xp.abs(a - b) < allowed)))

    def _mix_entries(self, advance: Any, restart: Array, emissions: Array, ends: Array) -> Array:
        """Run each lane from each state alone; its true exit is a mixture of those exits."""
        xp, scan = self.xp, self.backend.scan

        def advance_all(carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
            messages, (_, total) = advance(carry[0], (row[0][:, None, :], row[1][:, None]))
            masses = carry[1] + total
            return (messages, masses - finite(xp, xp.max(masses, axis=-1, keepdims=True))), ()

        def link(entry: Array, lane: Arrays) -> tuple[Array, Arrays]:
            exits, masses, restarted = lane
            mixed, _ = self.propagate(entry + masses, exits)
            return xp.where(restarted, exits[0, :], mixed), (entry,)

        masses = xp.zeros_like(emissions[0, ...])
        alone = masses[..., None] + log(xp, self.backend.asarray(np.eye(restart.shape[0])))
        carry, _ = scan(advance_all, (alone, masses), (emissions, ends))
        return scan(link, restart, (*carry, xp.any(ends, axis=0)))[1][0]

    def running_loglikelihoods(self) -> Array:
        """In time order, from each sequence's start. Doubling is as accurate as a pairwise sum."""
        xp = self.xp
        sums, reaches_back = self.lanes.unfold(xp, self.scores), self.marks[:-1] == 0
        for level in range((self.lanes.size - 1).bit_length()):
            sums = sums + xp.where(reaches_back, xp.roll(sums, 2**level), 0.0)
            reaches_back = reaches_back & xp.roll(reaches_back, 2**level)
        return sums

    def log_weights(self) -> Array:
        """Gamma over the predicted probability, from the backward sweep. A dummy step has none."""
        xp, marks = self.xp, self.lanes.fold(self.xp, self.marks[:-1])
        emissions, starts = (xp.flip(array, axis=(0, 1)) for array in (self.emissions, marks > 0))
        backward, _ = self.sweep(self.log_trans.T, xp.zeros_like(self.init), emissions, starts)
        ahead = self.emissions + xp.flip(backward, axis=(0, 1))
        mass = finite(xp, logsumexp(xp, self.forward + ahead, -1))
        return xp.where(marks[..., None] == 2, -inf, ahead - mass[..., None])

    def next_weights(self, log_weights: Array) -> Array:
        """At each step, those of the next step in its sequence."""
        xp = self.xp
        following = xp.concat([log_weights[1:, ...], xp.roll(log_weights[:1, ...], -1, axis=1)])
        return xp.where(self.ends[..., None], -inf, following)

    def count(self, log_weights: Array) -> Arrays:
        """The expected counts for `init` and `trans`, then the gradients for both."""
        xp, allowed = self.xp, self.trans > 0
        # Summed with the log of `trans`, moves give counts; without it, the gradient.
        log_moves = xp.where(allowed, self.log_trans, 0.0)

        def add_moves(carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
            total, error = carry  # Kahan's summation, or single precision would drift
            moves = capped_exp(xp, row[0][:, :, None] + log_moves + row[1][:, None, :])
            term = xp.sum(moves, axis=0) - error
            added = total + term
            return (added, (added - total) - term), ()

        zeros, pairs = xp.zeros_like(self.trans), (self.log_alpha, self.next_weights(log_weights))
        (flows, _), _ = self.backend.scan(add_moves, (zeros, zeros), pairs)
        starts = self.lanes.fold(xp, self.marks[:-1] == 1)[..., None]
        at_starts = xp.where(starts, log_weights, -inf)
        return (
            xp.sum(xp.exp(self.forward + at_starts), axis=(0, 1)),
            xp.where(allowed, flows, 0.0),
            xp.sum(capped_exp(xp, at_starts), axis=(0, 1)),
            flows / xp.where(allowed, self.trans, 1.0),
        )

    def backtrace(self, *uniforms: Array) -> Array:
        """Trace each lane back from every state that could follow it, then link the lanes.

        Each state is the best given the next, or with `uniforms` a random one.
        """
        xp, scan, lanes = self.xp, self.backend.scan, self.lanes
        into = self.log_trans.T

        def step_back(after: Array, row: Arrays) -> tuple[Array, Arrays]:
            moves = xp.reshape(xp.take(into, xp.reshape(after, (-1,)), axis=0), (*after.shape, -1))
            scores = row[0][:, None, :] + xp.where(row[1][:, None, None], 0.0, moves)
            if uniforms:
                top = finite(xp, xp.max(scores, axis=-1, keepdims=True))
                sums = xp.cumulative_sum(xp.exp(scores - top), axis=-1)
                reached = (sums > row[2][:, None, None] * sums[..., -1:]) | (sums == sums[..., -1:])
                scores = xp.astype(reached, xp.int8)
            states = xp.astype(xp.argmax(scores, axis=-1), after.dtype)
            return states, (states,)

        def link(after: Array, lane: Arrays) -> tuple[Array, Arrays]:
            return xp.take(lane[0], after, axis=0), (after,)

        followers = np.arange(into.shape[0] if lanes.count > 1 else 1)
        followers = self.backend.asarray(np.tile(followers, (lanes.count, 1)))
        inputs = tuple(xp.flip(array, axis=0) for array in (self.log_alpha, self.ends, *uniforms))
        firsts, (paths,) = scan(step_back, followers, inputs)
        _, (chosen,) = scan(link, followers[0, :1], (xp.flip(firsts, axis=0),))
        chosen = xp.broadcast_to(xp.flip(chosen, axis=0), (lanes.length, lanes.count, 1))
        return xp.flip(xp.take_along_axis(paths, chosen, axis=2)[..., 0], axis=0)
