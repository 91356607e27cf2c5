"""The portable recursions for semi-Markov chains, in order and in log space.

Forwards, row d of the carry weighs a stay that began d steps ago; backwards, one that ends d steps
on. Neither includes the chance of its length, which comes in where the stay closes: that of exactly
so long, or at the end of a sequence, of at least so long.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .lanes import last_steps, padded_steps, round_up, running_sums
from .logspace import best, capped_exp, choose, finite, log, logsumexp
from .recursions import Recursions
from .trellis import Expectations, Summarize, Trellis


def second_uniforms(uniforms: Array) -> Array:
    """The low digits of a step's uniform draw a stay's length, and the high ones its state."""
    return uniforms * 2.0**24 % 1


def capped(xp: Any, gradient: Array) -> Array:
    """Put a sum of `capped_exp` under the same cap, or it would count the terms that hit that."""
    return xp.minimum(gradient, capped_exp(xp, xp.full_like(gradient, inf)))


class StaySweeps:
    def __init__(self, backend: Backend, arrays: Arrays, reduce: Any = logsumexp) -> None:
        self.backend, self.reduce = backend, reduce
        self.xp = xp = backend.xp
        self.init, self.trans, table, self.marks, exactly, at_least, self.laws, *uniforms = arrays
        self.exactly, self.at_least = exactly.mT, at_least.mT  # (law, length, state)
        self.uniforms = tuple(uniforms)
        self.starts, self.ends = self.marks[:-1] > 0, self.marks[1:] > 0
        changes = backend.asarray(~np.eye(self.init.shape[0], dtype=bool))
        self.log_trans = log(xp, xp.where(changes, self.trans, 0.0))  # a diagonal is only rounding
        valid = xp.all(table < inf, axis=0)
        self.table = xp.where(valid, table, 0.0).T
        self.opening, self.closing, self.log_alpha, self.totals, self.lengths = self._forward()
        self.scores = xp.where(valid, self.totals, xp.nan)

    def _scan(self, step: Any, carry: Any, rows: Arrays, reverse: bool = False) -> Any:
        """`step(carry, log_moves, *row)` gets the moves that lie ahead of it."""
        xp, varies = self.xp, self.trans.ndim == 3
        if varies:
            rows = (xp.roll(self.log_trans, -reverse, axis=0), *rows)
        in_order: Callable[[Array], Array] = (
            (lambda a: xp.flip(a, axis=0)) if reverse else (lambda a: a)
        )
        given = () if varies else (self.log_trans,)
        carry, outputs = self.backend.scan(
            lambda carry, row: step(carry, *given, *row), carry, tuple(map(in_order, rows))
        )
        return carry, tuple(map(in_order, outputs))

    def _push(self, first: Array, rest: Array) -> Array:
        return self.xp.concat([first[None, ...], rest[:-1, ...]])

    def _forward(self) -> Any:
        xp, reduce, (n_lengths, n_states) = self.xp, self.reduce, self.exactly.shape[1:]
        lags, log_init = self.backend.asarray(np.arange(n_lengths)), log(xp, self.init)
        tables = [xp.reshape(array, (-1, n_states)) for array in (self.exactly, self.at_least)]

        def advance(carry: Arrays, log_moves: Array, *row: Array) -> tuple[Arrays, Arrays]:
            (stays, laws, closed), (densities, start, end, law, *uniforms) = carry, row
            opening = xp.where(start, log_init, reduce(xp, closed[:, None] + log_moves, 0))
            stays = self._push(opening, xp.where(start, -inf, stays)) + densities
            laws = self._push(law, laws)
            exactly, at_least = (self.backend.take(t, laws * n_lengths + lags) for t in tables)
            ongoing = reduce(xp, stays + at_least, 0)
            total = reduce(xp, ongoing, 0)
            stays = stays - finite(xp, total)
            closing = stays + xp.where(end, at_least, exactly)
            closed, lengths = reduce(xp, closing, 0), choose(xp, closing.T, *uniforms[1:])
            outputs = (opening, closed, ongoing - finite(xp, total), total, lengths)
            return (stays, laws, closed), outputs

        nothing = xp.full_like(self.exactly[0, ...], -inf)
        rows = (self.table, self.starts, self.ends, self.laws, *self.uniforms)
        return self._scan(advance, (nothing, 0 * lags, nothing[0, :]), rows)[1]

    def smooth(self) -> Arrays:
        """Gamma; the weight of the future given a stay that begins at each step; stays counted."""
        xp, backend, n_laws = self.xp, self.backend, self.exactly.shape[0]
        every_law = backend.asarray(np.arange(n_laws))

        def retreat(carry: Arrays, log_moves: Array, *row: Array) -> tuple[Arrays, Arrays]:
            (stays, cut, ahead, gamma, *counts), (densities, end, law, opening) = carry, row
            after = xp.where(end, 0.0, logsumexp(xp, log_moves + ahead, 1))
            stays = self._push(after, xp.where(end, -inf, stays)) + densities
            cut = self._push(end, cut)
            exactly, at_least = (
                backend.take(table, law[None])[0, ...] for table in (self.exactly, self.at_least)
            )
            closed = stays + xp.where(cut[:, None], at_least, exactly)
            ahead, chances = logsumexp(xp, closed, 0), xp.exp(opening + closed)
            covering = xp.flip(xp.cumulative_sum(xp.flip(chances, axis=0), axis=0), axis=0)
            own = (every_law == law)[:, None, None]
            counts = [
                total + xp.where(own & kind[:, None], chances, 0.0)
                for total, kind in zip(counts, (~cut, cut))
            ]
            # A step's gamma is complete once no earlier stay can reach it.
            pushed = self._push(0 * gamma[0, :], gamma) + covering
            return (stays, cut, ahead, pushed, *counts), (gamma[-1, :], ahead)

        zeros, real = xp.zeros_like(self.exactly), self.marks[:-1, None] < 2
        empty = zeros[0, ...]
        start = (empty - inf, empty[:, 0] > 0, empty[0, :] - inf, empty, zeros, zeros)
        densities = self.table - finite(xp, self.totals)[:, None]
        rows = (densities, self.ends, self.laws, xp.where(real, self.opening, -inf))
        (*_, firsts, whole, cut), (later, ahead) = self._scan(retreat, start, rows, reverse=True)
        gamma = xp.concat([firsts, later])[: later.shape[0], :]
        return gamma, xp.where(real, ahead, -inf), whole.mT, cut.mT

    def count(self, ahead: Array) -> Arrays:
        """The expected counts for `init` and `trans`, then the gradients for both."""
        xp, starts = self.xp, self.starts[:, None]
        before = xp.where(starts, -inf, xp.roll(self.closing, 1, axis=0))
        pairs, firsts = before[:, :, None] + ahead[:, None, :], xp.where(starts, ahead, -inf)
        moves = [xp.exp(pairs + self.log_trans), capped_exp(xp, pairs)]
        if self.trans.ndim == 2:
            moves = [xp.sum(array, axis=0) for array in moves]
        init_counts = xp.sum(xp.exp(firsts + self.opening), axis=0)
        by_init = xp.sum(capped_exp(xp, firsts), axis=0)
        return init_counts, moves[0], capped(xp, by_init), capped(xp, moves[1])

    def backtrace(self) -> Array:
        xp, take = self.xp, self.backend.take

        def retreat(carry: Arrays, log_moves: Array, *row: Array) -> tuple[Arrays, Arrays]:
            (state, left), (closing, lengths, end, *uniforms) = carry, row
            moves = xp.where(end, 0.0, take(log_moves, state, axis=1)[:, 0])
            chosen = choose(xp, (closing + moves)[None, :], *uniforms)
            closes = end | (left == 0)
            state = xp.where(closes, chosen, state)
            return (state, xp.where(closes, take(lengths, chosen), left - 1)), (state[0],)

        rows = (self.closing, self.lengths, self.ends, *self.uniforms[:1])
        return self._scan(retreat, (0 * self.lengths[0, :1],) * 2, rows, reverse=True)[1][0]


def _job(backend: Backend, wanted: str, arrays: Arrays) -> Arrays:
    xp, sweeps = backend.xp, StaySweeps(backend, arrays, best if wanted == "best" else logsumexp)
    running = running_sums(xp, sweeps.scores, sweeps.marks)
    if wanted == "alpha":
        return running, xp.exp(sweeps.log_alpha)
    if wanted == "counts":
        gamma, ahead, *stay_counts = sweeps.smooth()
        return running, gamma, *sweeps.count(ahead), *stay_counts
    return running, sweeps.backtrace()


class StayRecursions(Recursions):
    """It takes time in proportion to the steps times the longest stay."""

    def _stays(self, wanted: str, trellis: Trellis, *uniforms: Array) -> Any:
        backend, stays = self.backend, trellis.chain.stays
        assert stays is not None
        size = round_up(trellis.n_steps) if backend.compiles_by_shape else trellis.n_steps
        per_step = (backend.asarray(padded_steps(a, size)) for a in (stays.laws, *uniforms))
        arrays = (*self.arrays(trellis, size), *stays[:2], *per_step)
        running, by_step, *sums = backend.compile(_job)(backend, wanted, arrays)
        loglikelihoods = backend.take(running, last_steps(trellis.seq_ends))
        return by_step[: trellis.n_steps, ...], loglikelihoods, *sums

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return self.filter(trellis)[1]

    def filter(self, trellis: Trellis) -> Any:
        return self._stays("alpha", trellis)

    def smooth(self, trellis: Trellis) -> Any:
        return self._stays("counts", trellis)[:2]

    def decode(self, trellis: Trellis) -> Any:
        return self._stays("best", trellis)

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        return self._stays("random", trellis, uniforms, second_uniforms(uniforms))

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        gamma, loglikelihoods, *sums, whole, cut = self._stays("counts", trellis)
        found = Expectations(loglikelihoods, gamma, *sums)._replace(stay_counts=(whole, cut))
        return self.conclude(trellis, found, summarize)
