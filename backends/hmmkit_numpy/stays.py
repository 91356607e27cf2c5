"""The CPU kernels for semi-Markov chains, behind the interface of the portable recursions."""

from itertools import pairwise
from typing import Any

import numpy as np

from hmmkit.backend import Array
from hmmkit.data import spans
from hmmkit.memory import require_room
from hmmkit.recursions import Recursions
from hmmkit.stay_sweeps import second_uniforms
from hmmkit.trellis import Expectations, Summarize, Trellis

from .kernels import stays
from .memory import doubles
from .threads import for_each

MAX_PARTS = 8  # of the sequences; each has counts of its own, so no bit depends on the threads


class _Run:
    def __init__(self, trellis: Trellis, wanted: str, uniforms: Array = None) -> None:
        n_states, n_steps = trellis.n_states, trellis.n_steps
        require_room("The tables of a semi-Markov model", (7, n_steps, n_states))
        chain = trellis.chain.whole(n_steps)
        assert chain.stays is not None
        table = np.empty((n_states, n_steps))
        for span in spans(n_steps, 2**18 // n_states):
            table[:, span] = trellis.table(span)
        self.rows = np.arange(n_steps) * (chain.trans.ndim == 3)  # of the counts of moves
        exactly, at_least = map(doubles, chain.stays[:2])
        self.stays_shape, n_lengths = exactly.shape, exactly.shape[2]
        possible = exactly > -np.inf  # below its first, a law's ratios are infinite
        shortest = np.where(possible.any(axis=2), possible.argmax(axis=2), n_lengths).max(axis=0)
        bounds = shortest, np.full((n_states, n_lengths.bit_length()), -np.inf)
        for chances in (exactly, at_least):
            extremes = chances.max(axis=0), chances.min(axis=0)
            stays.bound_ratios(*extremes, shortest, np.empty(8), bounds[1])
        logs = (
            np.log(doubles(chain.init)),
            np.log(doubles(chain.trans)).reshape(-1, *[n_states] * 2),
        )
        which = self.rows if chain.which is None else np.array(chain.which)
        self.chain = (table, *logs, which, exactly, at_least, np.array(chain.stays.laws), *bounds)

        self.alpha = np.zeros((n_steps * (wanted == "alpha"), n_states))
        self.gamma = np.zeros((n_states, n_steps * (wanted == "counts")))
        self.way = {"best": stays.BEST, "random": stays.RANDOM}.get(wanted, stays.SUM)
        self.path = np.zeros(n_steps * (self.way != stays.SUM), np.int64)
        uniforms = np.zeros(n_steps) if uniforms is None else uniforms
        self.uniforms = uniforms, second_uniforms(uniforms) if wanted == "random" else uniforms
        floats, whole = np.empty((3, *table.shape)), np.empty((2, *table.shape), np.int64)
        self.found = (*floats, *whole, np.empty(n_steps), self.alpha)
        self.scores = np.empty(len(trellis.seq_ends))

        self.bounds = np.concatenate([[0], trellis.seq_ends])
        n_parts = min(MAX_PARTS, 1 + n_steps // max(n_lengths, 2000))
        cuts = np.unique(self.bounds.searchsorted(np.linspace(0, n_steps, n_parts + 1)))
        self.parts = [*pairwise(cuts)]
        counted = len(self.parts) * (wanted == "counts")
        self.firsts = np.zeros((len(self.parts), 2, n_states))
        self.stays = np.zeros((len(self.parts), 2 * bool(counted), *self.stays_shape))
        # Parts write to different steps, so they can share counts that are kept by step.
        shape = (2 * bool(counted), self.rows[-1] + 1, n_states, n_states)
        self.moves = np.zeros((1 if self.rows[-1] else len(self.parts), *shape))
        for_each(self._run_part, range(len(self.parts)))

    def _run_part(self, k: int) -> None:
        (first, last), n_states = self.parts[k], self.stays_shape[1]
        live = np.empty(self.stays_shape[1:], np.int64)
        room = np.empty(max(live.shape) + 4), live, np.empty(n_states, np.int64)
        moves = self.moves[k % len(self.moves)]
        sums = (self.gamma, self.firsts[k], moves, self.rows, self.stays[k])
        results = (self.scores[first:last], self.path, np.zeros(n_states + 4), sums)
        bounds = self.bounds[first : last + 1]
        stays.run(self.chain, bounds, self.way, self.uniforms, self.found, room, results)


class KernelStayRecursions(Recursions):
    def loglikelihoods(self, trellis: Trellis) -> Array:
        return _Run(trellis, "scores").scores

    def filter(self, trellis: Trellis) -> Any:
        run = _Run(trellis, "alpha")
        totals = run.alpha.sum(axis=1, keepdims=True)
        return self.backend.asarray(run.alpha / np.where(totals > 0, totals, 1)), run.scores

    def smooth(self, trellis: Trellis) -> Any:
        run = _Run(trellis, "counts")
        return self.backend.asarray(run.gamma.T), run.scores

    def decode(self, trellis: Trellis) -> Any:
        run = _Run(trellis, "best")
        return run.path, run.scores

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        run = _Run(trellis, "random", uniforms)
        return run.path, run.scores

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        run, trans = _Run(trellis, "counts"), trellis.chain.trans
        firsts, moves, counted = (sums.sum(axis=0) for sums in (run.firsts, run.moves, run.stays))
        moves = moves[:, 0] if trans is not None and trans.ndim == 2 else moves
        sums = (firsts[0], moves[0], firsts[1], moves[1])
        found = Expectations(
            run.scores, self.backend.asarray(run.gamma.T), *sums, None, (*counted,)
        )
        return self.conclude(trellis, found, summarize)
