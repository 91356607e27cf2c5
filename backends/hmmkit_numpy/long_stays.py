"""Runs the semi-Markov kernels in pieces, and steps in where their lists of starts grow long.

A state's list then keeps only its last two blocks. Convolutions supply the rest, with a row for
each distribution of durations and each such state.
"""

from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.memory import require_room

from .convolution import Convolution, Tiling
from .kernels import stay_lists, stay_passes, stays
from .kernels.stays import BLOCK, EXACTLY
from .threads import stop_if_abandoned

PIECE = 2**21  # the terms that a kernel sums before it returns, so that Ctrl-C is heard
MIN_COST = 400  # of a step with convolutions, in the terms of a list


class Job(NamedTuple):
    """The arguments of `stay_passes.run`."""

    chain: stays.Chain
    bounds: Array
    way: int
    uniforms: Any
    found: stays.Found
    lists: stays.Lists
    room: Any
    results: Any
    progress: stays.Progress
    long: stays.LongStays


def run_in_pieces(job: Job, dtype: Any) -> None:
    """`dtype` is that in which the tables of durations were rounded."""
    position, sequence = job.progress.position, None
    while position[0] < len(job.bounds) - 1:
        stop_if_abandoned()
        if position[1] and (sequence is None or sequence.number != position[0]):
            sequence = _Sequence(job, dtype)
        if position[1] and sequence is not None and sequence.is_slow().any():
            sequence.finish_pass()
        else:
            stay_passes.run(*job, PIECE)


class _Sequence:
    """The one that `job` has paused in."""

    def __init__(self, job: Job, dtype: Any) -> None:
        chain, self.job, self.number = job.chain, job, int(job.progress.position[0])
        self.span = span = slice(*job.bounds[self.number : self.number + 2].tolist())
        self.n_steps = span.stop - span.start
        self.n_blocks = -(-self.n_steps // BLOCK)
        self.shape = (2, -1, len(chain.init), chain.n_lengths + stays.SPARE)
        self.logs = chain.chances.reshape(self.shape)[..., : chain.n_lengths]
        self.n_laws, self.laws = self.logs.shape[1], chain.laws[span]
        self.opening, self.table = job.found.opening[span].T, job.found.table[:, span]
        self.tolerance = max(1e-12, 4 * float(np.finfo(dtype).eps))
        self.costs: dict[int, float] = {}

    def _tiling(self, logs: Array) -> Tiling:
        # A tile reads up to a third further than the longest stay in it.
        logs = logs[..., : 2 * self.n_steps]
        return Tiling(logs.reshape(-1, logs.shape[-1]), self.job.way == stays.BEST, self.tolerance)

    def is_slow(self, factor: int = 1) -> Array:
        """Which states' lists have taken half of what convolutions would for the whole sequence."""
        work = factor * self.job.progress.work * ~self.job.long.states
        slow = work > MIN_COST * self.n_laws * self.n_steps
        for j in np.flatnonzero(slow).tolist():
            if j not in self.costs:
                self.costs[j] = self._tiling(self.logs[:, :, j]).cost(self.n_steps)
            slow[j] = 2 * work[j] > self.costs[j]
        return slow

    def finish_pass(self) -> None:
        """Each feeder fills in `long.weights` for its states, and yields for a block to be run."""
        position, long, feeders = self.job.progress.position, self.job.long, []
        backwards = position[1] >= self.n_blocks
        while position[0] == self.number and (backwards or position[1] < self.n_blocks):
            stop_if_abandoned()
            if self.is_slow().any():
                states = np.flatnonzero(self.is_slow(factor=2))  # with those that soon would be
                long.states[states] = True
                shape = (48, self.n_laws, len(states), self.n_steps)
                require_room("The sums over long stays", shape)
                feed = self._backwards if backwards else self._forwards
                feeders.append(feed(states, int(position[1]) % self.n_blocks))
            for feeder in feeders:
                next(feeder)
            stay_passes.run(*self.job, 0)
        long.states[:] = False
        for feeder in feeders if backwards else ():
            next(feeder, None)

    def _block(self, k: int) -> slice:
        return slice(k * BLOCK, min((k + 1) * BLOCK, self.n_steps))

    def _starts(self, states: Array, steps: slice) -> Array:
        """(laws, states, steps): each weighs only under its own law."""
        own = self.laws[steps] == np.arange(self.n_laws)[:, None, None]
        return np.where(own, self.opening[states, steps], -inf)

    def _forwards(self, states: Array, done: int) -> Iterator[None]:
        job, shape, now = (
            self.job,
            (2, self.n_laws, len(states), -1),
            self.span.start + done * BLOCK,
        )
        for j in states.tolist():
            stay_lists.prune(job.chain, j, now - 1, now - BLOCK, job.found, job.lists)
        sums = Convolution(self._tiling(self.logs[:, :, states]), self.n_blocks)
        starts, table = sums.starts.reshape(shape), sums.table.reshape(shape)
        add = np.maximum if job.way == stays.BEST else np.logaddexp
        for k, weights in enumerate(sums):
            if k >= done:
                job.long.weights[:, states] = add.reduce(weights.reshape(shape), axis=1)
                yield
            block = self._block(k)
            starts[..., block] = self._starts(states, block)
            table[..., block] = self.table[states, block]

    def _backwards(self, states: Array, done: int) -> Iterator[None]:
        """Ends take the place of starts, in reverse. Afterwards, the long stays are counted."""
        shape, size = (self.n_laws, len(states), -1), self.n_blocks * BLOCK
        tiling, counts = self._tiling(self.logs[EXACTLY][:, states]), self.job.results[-1]
        sums, after = Convolution(tiling, self.n_blocks), counts.after[:, self.span]
        ends, table = (a.reshape(shape)[..., size - 1 :: -1] for a in (sums.starts, sums.table))
        for k, weights in enumerate(sums):
            block = self._block(self.n_blocks - 1 - k)
            if k >= done:
                places = np.arange(block.stop - block.start)
                own = weights.reshape(shape)[self.laws[block], :, BLOCK - 1 - places]
                self.job.long.weights[EXACTLY][states, : len(places)] = own.T
                yield
            ends[..., block], table[..., block] = after[states, block], self.table[states, block]

        sums, fed = (
            Convolution(tiling, self.n_blocks),
            slice(self._block(self.n_blocks - 1 - done).stop),
        )
        sums.starts.reshape(shape)[..., fed] = self._starts(states, fed)
        sums.table.reshape(shape)[..., :size] = table
        steps, lengths = (a.reshape(shape) for a in sums.count(ends.reshape(-1, size)))
        counts.gamma[states, self.span] += steps[..., : self.n_steps].sum(axis=0)
        if len(counts.stays):
            used = min(self.n_steps, self.logs.shape[-1])
            counts.stays.reshape(self.shape)[EXACTLY][:, states, :used] += lengths[..., :used]
