"""The portable recursions: the mathematics in log space, on the Array API and a backend's `scan`.

A *message* holds what the steps on one side say about the state at a step, before that step's own
observation. With `e` the log-densities and `A` the log of `trans`:

    forward[t + 1, j]  = logsumexp over i of (forward[t, i] + e[t, i] + A[i, j])
    backward[t - 1, i] = logsumexp over j of (backward[t, j] + e[t, j] + A[i, j])

so one sweep serves both, and Viterbi too with max for logsumexp. Messages are normalised at each
step, and the normalisers of the forward sweep add up to the log-likelihood.
"""

from collections.abc import Callable
from functools import cache
from math import inf
from typing import Any

from .backend import Array, Arrays, Backend, ScanStep
from .lanes import Lanes
from .logspace import best, finite, log, logsumexp
from .trellis import Expectations, Summarize, Trellis

Reduce = Callable[[Any, Array, int], Array]


class Recursions:
    """Backends with kernels subclass this. Each method returns one log-likelihood per sequence.

    For impossible data that is -inf, with alpha zero from the first impossible step on. For a
    log-density of NaN or +inf it is NaN. Other results for such sequences are unspecified.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return _Filter(self.backend, trellis, logsumexp).loglikelihoods()

    def filter(self, trellis: Trellis) -> tuple[Array, Array]:
        """alpha, (T, N)."""
        run = _Filter(self.backend, trellis, logsumexp)
        return run.lanes.unfold(self.backend.xp.exp(run.log_alpha)), run.loglikelihoods()

    def smooth(self, trellis: Trellis) -> tuple[Array, Array]:
        """gamma, (T, N)."""
        run = _Smoother(self.backend, trellis)
        return run.lanes.unfold(run.gamma), run.loglikelihoods()

    def decode(self, trellis: Trellis) -> tuple[Array, Array]:
        """The most likely path, (T,); the log-likelihoods are joint with it."""
        run = _Filter(self.backend, trellis, best)
        return run.lanes.unfold(run.backtrace()), run.loglikelihoods()

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        xp = self.backend.xp
        run = _Smoother(self.backend, trellis)
        gamma = run.lanes.unfold(run.gamma)
        starts = run.lanes.starts[..., None]
        init_counts = xp.sum(xp.where(starts, run.gamma, 0.0), axis=(0, 1))
        init_gradient = xp.sum(xp.exp(xp.where(starts, run.log_weights, -inf)), axis=(0, 1))

        # Summed with the log of `trans`, moves give counts; without it, the gradient.
        allowed = trellis.trans > 0
        zeros = xp.zeros_like(trellis.trans)
        constants, pairs = (xp.where(allowed, run.log_trans, 0.0),), run.adjacent_steps()
        (flows, _), _ = self.backend.scan(_add_moves(xp), constants, (zeros, zeros), pairs)
        return Expectations(
            run.loglikelihoods(),
            None if summarize else gamma,
            init_counts,
            xp.where(allowed, flows, zeros),
            init_gradient,
            flows / xp.where(allowed, trellis.trans, 1.0),
            summarize(slice(0, trellis.n_steps), gamma.T) if summarize else None,
        )

    def pairwise(self, trellis: Trellis) -> Array:
        """xi, (T, N, N): the probability of i at t and j at t + 1; zero at a sequence's end."""
        run = _Smoother(self.backend, trellis)
        log_alpha, log_weights = map(run.lanes.unfold, run.adjacent_steps())
        return self.backend.xp.exp(log_alpha[:, :, None] + run.log_trans + log_weights[:, None, :])


class _Filter:
    """The forward sweep. Its arrays are `(step in lane, lane, state)`."""

    def __init__(self, backend: Backend, trellis: Trellis, reduce: Reduce) -> None:
        self.backend, self.reduce = backend, reduce
        self.xp = xp = backend.xp
        self.lanes = Lanes(backend, trellis.seq_ends, trellis.n_states)
        self.log_trans = log(xp, trellis.trans)

        table = self.lanes.fold(backend.floats(trellis.table(slice(0, trellis.n_steps))).T)
        valid = xp.all(table < inf, axis=-1)
        table = xp.where(valid[..., None], table, 0.0)
        shifts = finite(xp, xp.max(table, axis=-1))
        self.emissions = table - shifts[..., None]
        self.forward, totals = self.sweep(
            self.log_trans, log(xp, trellis.init), self.emissions, self.lanes.ends
        )
        self.log_alpha = self.forward + self.emissions - finite(xp, totals)[..., None]
        self.scores = xp.where(valid, totals + shifts, xp.nan)

    def loglikelihoods(self) -> Array:
        return self.lanes.sum_by_sequence(self.scores)

    def sweep(self, log_moves: Array, restart: Array, emissions: Array, ends: Array) -> Arrays:
        """Each step's message and normaliser. After a step in `ends` the message is `restart`."""
        xp, scan = self.xp, self.backend.scan
        advance, carry_rows, link = _sweep_steps(xp, self.reduce)
        constants, inputs = (log_moves, restart), (emissions, ends)
        entries = xp.broadcast_to(restart, emissions.shape[1:])
        if self.lanes.count > 1 and self.lanes.all_restart:
            # Whatever a lane starts from, a sequence starts inside it, and so it ends right.
            (exits,), _ = scan(advance, constants, (entries,), inputs)
            entries = xp.concat([entries[:1, :], exits[:-1, :]])
        elif self.lanes.count > 1:
            # Run each lane from each state alone. Its true exit is a mixture of those exits.
            shape = (*entries.shape, restart.shape[0])
            alone = xp.broadcast_to(log(xp, self.lanes.identity), shape)
            carry, _ = scan(carry_rows, constants, (alone, xp.zeros_like(entries)), inputs)
            _, (entries,) = scan(link, constants, (restart,), (*carry, xp.any(ends, axis=0)))
        return scan(advance, constants, (entries,), inputs)[1]

    def backtrace(self) -> Array:
        """Trace each lane back from every state that could follow it, then link the lanes."""
        xp, scan, lanes = self.xp, self.backend.scan, self.lanes
        step_back, link = _backtrace_steps(xp)
        followers = xp.argmax(lanes.identity, axis=0)[: None if lanes.count > 1 else 1]
        followers = xp.broadcast_to(followers, (lanes.count, followers.shape[0]))
        inputs = (xp.flip(self.log_alpha, axis=0), xp.flip(lanes.ends, axis=0))
        (firsts,), (paths,) = scan(step_back, (self.log_trans.T,), (followers,), inputs)
        _, (chosen,) = scan(link, (), (followers[0, :1],), (xp.flip(firsts, axis=0),))
        chosen = xp.broadcast_to(xp.flip(chosen, axis=0), (lanes.length, lanes.count, 1))
        return xp.flip(xp.take_along_axis(paths, chosen, axis=2)[..., 0], axis=0)


class _Smoother(_Filter):
    def __init__(self, backend: Backend, trellis: Trellis) -> None:
        super().__init__(backend, trellis, logsumexp)
        xp, lanes = self.xp, self.lanes
        emissions, starts = (xp.flip(a, axis=(0, 1)) for a in (self.emissions, lanes.breaks))
        backward, _ = self.sweep(self.log_trans.T, xp.zeros_like(trellis.init), emissions, starts)
        ahead = self.emissions + xp.flip(backward, axis=(0, 1))
        # A weight is gamma over the predicted probability.
        self.log_weights = ahead - finite(xp, logsumexp(xp, self.forward + ahead, -1))[..., None]
        self.gamma = xp.exp(self.forward + self.log_weights)

    def adjacent_steps(self) -> Arrays:
        """Log alpha at each step, and the log weights at the next one in its sequence."""
        following = self.lanes.following(self.log_weights)
        return self.log_alpha, self.xp.where(self.lanes.ends[..., None], -inf, following)


@cache
def _sweep_steps(xp: Any, reduce: Reduce) -> tuple[ScanStep, ScanStep, ScanStep]:
    def propagate(weighted: Array, log_moves: Array) -> Arrays:
        total = reduce(xp, weighted, -1)
        normalised = weighted - finite(xp, total)[..., None]
        return reduce(xp, normalised[..., None] + log_moves, -2), total

    def advance(constants: Arrays, carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        (log_moves, restart), (message,), (emissions, ends) = constants, carry, row
        moved, total = propagate(message + emissions, log_moves)
        return (xp.where(ends[..., None], restart, moved),), (message, total)

    def carry_rows(constants: Arrays, carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        (messages, masses), (emissions, ends) = carry, row
        moved, (_, total) = advance(constants, (messages,), (emissions[:, None, :], ends[:, None]))
        masses = masses + total
        masses = masses - finite(xp, xp.max(masses, axis=-1, keepdims=True))
        return (*moved, xp.where(ends[:, None], 0.0, masses)), ()

    def link(constants: Arrays, carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        (entry,), (exits, masses, restarted) = carry, row
        return (xp.where(restarted, exits[0, :], propagate(entry + masses, exits)[0]),), (entry,)

    return advance, carry_rows, link


@cache
def _backtrace_steps(xp: Any) -> tuple[ScanStep, ScanStep]:
    def step_back(constants: Arrays, carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        (into,), (after,), (scores, ends) = constants, carry, row
        moves = xp.reshape(xp.take(into, xp.reshape(after, (-1,)), axis=0), (*after.shape, -1))
        states = xp.argmax(scores[:, None, :] + xp.where(ends[:, None, None], 0.0, moves), axis=-1)
        return (states,), (states,)

    def link(constants: Arrays, carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        return (xp.take(row[0], carry[0], axis=0),), carry

    return step_back, link


@cache
def _add_moves(xp: Any) -> ScanStep:
    def step(constants: Arrays, carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        (log_moves,), (total, error), (log_alpha, log_weights) = constants, carry, row
        moves = xp.exp(log_alpha[:, :, None] + log_moves + log_weights[:, None, :])
        # Kahan's summation, or single precision would drift. A gradient may be infinite.
        term = xp.sum(moves, axis=0) - error
        added = total + term
        return (added, xp.where(added < inf, (added - total) - term, 0.0)), ()

    return step
