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
from typing import Any, NamedTuple

import numpy as np

from .backend import Array, Arrays, Backend
from .lanes import MAX_STATES_TO_MIX, Lanes, running_sums
from .logspace import capped_exp, choose, finite, log, logsumexp
from .sparse import Pattern

REPAIR_ROUNDS = 6


def sparse_indices(pattern: Pattern) -> list[Array]:
    """The padded edges into each state and out of it, and each entry's place among the first."""
    into = pattern.incoming.padded()
    places = np.argsort(into[1], axis=None, kind="stable")[: len(pattern.targets)]
    return [*into, *pattern.outgoing.padded(), places]


class Moves(NamedTuple):
    """`logs[..., k, j]` is for the move into j from k, or if sparse from `sources[k, j]`."""

    logs: Array  # if they change by step, those after each step, folded
    sources: Array = None

    @property
    def by_step(self) -> Arrays:
        return (self.logs,) if self.logs.ndim > 2 else ()

    def spread(self, xp: Any, states: Array) -> Array:
        """Values for each state, laid out like `logs`."""
        if self.sources is None:
            return states[..., None]
        taken = xp.take(states, xp.reshape(self.sources, (-1,)), axis=states.ndim - 1)
        return xp.reshape(taken, (*states.shape[:-1], *self.sources.shape))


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
        self.init, self.trans, table, self.marks, *self.indices = arrays
        self.moves = self._moves(log(xp, self.trans), -inf, backward=False)
        self.ends = lanes.fold(xp, self.marks[1:] > 0)

        table = lanes.fold(xp, table.T)
        valid = xp.all(table < inf, axis=-1)
        table = xp.where(valid[..., None], table, 0.0)
        shifts = finite(xp, xp.max(table, axis=-1))
        self.emissions = table - shifts[..., None]
        log_init = log(xp, self.init)
        self.forward, totals = self.sweep(self.moves, log_init, self.emissions, self.ends)
        self.log_alpha = self.forward + self.emissions - finite(xp, totals)[..., None]
        self.scores = xp.where(valid, totals + shifts, xp.nan)

    def _moves(self, values: Array, spare: float, backward: bool) -> Moves:
        xp = self.xp
        if values.ndim == 1:
            sources, edges = self.indices[2:4] if backward else self.indices[:2]
            padded = xp.concat([values, xp.full_like(values[:1], spare)])
            taken = self.backend.take(padded, xp.reshape(edges, (-1,)))
            return Moves(xp.reshape(taken, edges.shape), sources)
        if values.ndim == 2:
            return Moves(values.T if backward else values)
        if backward:
            return Moves(xp.flip(self.lanes.fold(xp, values.mT), axis=(0, 1)))
        return Moves(self.lanes.fold(xp, xp.roll(values, -1, axis=0)))

    def propagate(self, weighted: Array, moves: Moves) -> Arrays:
        total = self.reduce(self.xp, weighted, -1)
        normalised = weighted - finite(self.xp, total)[..., None]
        return self.reduce(self.xp, moves.spread(self.xp, normalised) + moves.logs, -2), total

    def sweep(self, moves: Moves, restart: Array, emissions: Array, ends: Array) -> Arrays:
        """Each step's message and normaliser. After a step in `ends` the message is `restart`."""
        xp, scan, lanes = self.xp, self.backend.scan, self.lanes
        rows = (emissions, ends, *moves.by_step)

        def advance(message: Array, row: Arrays) -> tuple[Array, Arrays]:
            moved, total = self.propagate(message + row[0], Moves(row[2]) if row[2:] else moves)
            return xp.where(row[1][..., None], restart, moved), (message, total)

        def run(entries: Array) -> tuple[Array, Arrays]:
            """Also returns where each lane would start, given how the one before it ended."""
            exits, outputs = scan(advance, entries, rows)
            return xp.concat([restart[None, :], exits[:-1, :]]), outputs

        guess = xp.zeros_like(emissions[0, ...])
        entries = xp.concat([restart[None, :], guess[:-1, :]])
        if lanes.count == 1:
            return run(entries)[1]
        if lanes.all_restart:  # whatever such a lane starts from, it ends right
            return run(run(entries)[0])[1]
        if restart.shape[0] <= MAX_STATES_TO_MIX:
            return run(self._mix_entries(advance, restart, rows))[1]

        # Most chains forget a wrong start, so each round brings the entries nearer the truth.
        for _ in range(
            0 if self.backend.is_traced(emissions, moves.logs, restart) else REPAIR_ROUNDS
        ):
            improved, outputs = run(entries)
            if self._agree(improved, entries):
                return outputs
            entries = improved
        in_order = tuple(lanes.unfold(xp, array)[:, None, ...] for array in rows)
        _, outputs = scan(advance, restart[None, :], in_order)
        return tuple(lanes.fold(xp, array[:, 0, ...]) for array in outputs)

    def _agree(self, a: Array, b: Array) -> bool:
        xp = self.xp
        allowed = 32 * xp.finfo(a.dtype).eps * (1 + xp.minimum(xp.abs(a), xp.abs(b)))
        return bool(xp.all((a == b) | (xp.abs(a - b) < allowed)))

    def _mix_entries(self, advance: Any, restart: Array, rows: Arrays) -> Array:
        """Run each lane from each state alone; its true exit is a mixture of those exits."""
        xp, scan = self.xp, self.backend.scan

        def advance_all(carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
            messages, (_, total) = advance(carry[0], tuple(array[:, None, ...] for array in row))
            masses = carry[1] + total
            return (messages, masses - finite(xp, xp.max(masses, axis=-1, keepdims=True))), ()

        def link(entry: Array, lane: Arrays) -> tuple[Array, Arrays]:
            exits, masses, restarted = lane
            mixed, _ = self.propagate(entry + masses, Moves(exits))
            return xp.where(restarted, exits[0, :], mixed), (entry,)

        masses = xp.zeros_like(rows[0][0, ...])
        alone = masses[..., None] + log(xp, self.backend.asarray(np.eye(restart.shape[0])))
        carry, _ = scan(advance_all, (alone, masses), rows)
        return scan(link, restart, (*carry, xp.any(rows[1], axis=0)))[1][0]

    def running_loglikelihoods(self) -> Array:
        return running_sums(self.xp, self.lanes.unfold(self.xp, self.scores), self.marks)

    def log_weights(self) -> Array:
        """Gamma over the predicted probability, from the backward sweep. A dummy step has none."""
        xp, marks = self.xp, self.lanes.fold(self.xp, self.marks[:-1])
        emissions, starts = (xp.flip(array, axis=(0, 1)) for array in (self.emissions, marks > 0))
        moves = self._moves(log(xp, self.trans), -inf, backward=True)
        backward, _ = self.sweep(moves, xp.zeros_like(self.init), emissions, starts)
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
        moves = self._moves(xp.log(xp.where(allowed, self.trans, 1.0)), -inf, backward=False)

        def flow(log_alpha: Array, after: Array) -> Array:
            return capped_exp(xp, moves.spread(xp, log_alpha) + moves.logs + after[..., None, :])

        def add_moves(carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
            total, error = carry  # Kahan's summation, or single precision would drift
            term = xp.sum(flow(*row), axis=0) - error
            added = total + term
            return (added, (added - total) - term), ()

        zeros, pairs = xp.zeros_like(moves.logs), (self.log_alpha, self.next_weights(log_weights))
        if moves.by_step:
            flows = xp.roll(self.lanes.unfold(xp, flow(*pairs)), 1, axis=0)
        else:
            (flows, _), _ = self.backend.scan(add_moves, (zeros, zeros), pairs)
        if self.indices:
            flows = self.backend.take(xp.reshape(flows, (-1,)), self.indices[4])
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
        n_states, (logs, sources) = self.init.shape[0], self.moves

        def moves_into(after: Array, *by_step: Array) -> Array:
            """(lanes, followers, N)."""
            if by_step:
                rows = xp.broadcast_to(after[..., None], (*after.shape, n_states))
                return xp.take_along_axis(by_step[0].mT, rows, axis=1)

            def columns(array: Array) -> Array:
                taken = xp.take(array.T, xp.reshape(after, (-1,)), axis=0)
                return xp.reshape(taken, (*after.shape, -1))

            if sources is None:
                return columns(logs)
            from_state = columns(sources)[..., None] == self.backend.asarray(np.arange(n_states))
            return xp.max(xp.where(from_state, columns(logs)[..., None], -inf), axis=-2)

        def step_back(after: Array, row: Arrays) -> tuple[Array, Arrays]:
            log_alpha, ends, *others = row
            moves = xp.where(ends[:, None, None], 0.0, moves_into(after, *others[len(uniforms) :]))
            draws = (array[:, None] for array in others[: len(uniforms)])
            states = xp.astype(choose(xp, log_alpha[:, None, :] + moves, *draws), after.dtype)
            return states, (states,)

        def link(after: Array, lane: Arrays) -> tuple[Array, Arrays]:
            return xp.take(lane[0], after, axis=0), (after,)

        followers = np.arange(n_states if lanes.count > 1 else 1)
        followers = self.backend.asarray(np.tile(followers, (lanes.count, 1)))
        rows = (self.log_alpha, self.ends, *uniforms, *self.moves.by_step)
        inputs = tuple(xp.flip(array, axis=0) for array in rows)
        firsts, (paths,) = scan(step_back, followers, inputs)
        _, (chosen,) = scan(link, followers[0, :1], (xp.flip(firsts, axis=0),))
        chosen = xp.broadcast_to(xp.flip(chosen, axis=0), (lanes.length, lanes.count, 1))
        return xp.flip(xp.take_along_axis(paths, chosen, axis=2)[..., 0], axis=0)
