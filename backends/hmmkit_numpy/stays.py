"""The CPU kernels for semi-Markov chains, behind the interface of the portable recursions."""

from itertools import pairwise
from typing import Any

import numpy as np

from hmmkit.backend import Array
from hmmkit.data import spans
from hmmkit.memory import require_room
from hmmkit.recursions import Recursions
from hmmkit.stay_sweeps import capped, second_uniforms
from hmmkit.trellis import Chain, Expectations, Summarize, Trellis

from .kernels import stay_lists, stays
from .long_stays import Job, run_in_pieces
from .memory import doubles
from .threads import for_each, stop_if_abandoned

MAX_PARTS = 8  # of the sequences; each has counts of its own, so no bit depends on the threads
MIN_PART_VALUES = 4096


def _flat(array: Array) -> Array:
    return np.append(array, np.zeros(4))


def _chain_for_kernels(chain: Chain, n_steps: int) -> stays.Chain:
    assert chain.stays is not None
    n_laws, n_states, n_lengths = chain.stays.log_exactly.shape
    chances = np.full((2, n_laws, n_states, n_lengths + stays.SPARE), -np.inf)
    chances[0, ..., :n_lengths], chances[1, ..., :n_lengths] = chain.stays[:2]
    possible = chances[0] > -np.inf  # below its first, a law's ratios are infinite
    shortest = np.where(possible.any(axis=2), possible.argmax(axis=2), n_lengths).max(axis=0)
    ratios = np.full((n_states, n_lengths.bit_length()), -np.inf)
    for logs in chances[..., :n_lengths]:
        stay_lists.bound_ratios(logs.max(axis=0), logs.min(axis=0), shortest, ratios)
    which = np.arange(n_steps) * (chain.trans.ndim == 3) if chain.which is None else chain.which
    moves = np.where(np.eye(n_states, dtype=bool), -np.inf, np.log(doubles(chain.trans)))
    return stays.Chain(
        np.log(doubles(chain.init)), _flat(moves), np.array(which),
        chances.reshape(2, -1), np.array(chain.stays.laws), n_lengths, shortest, ratios,
    )  # fmt: skip


class _Run:
    """Parts of the sequences run apart. `wanted` names what is kept beside their scores."""

    def __init__(
        self, trellis: Trellis, wanted: str, dtype: Any = float, uniforms: Array = None
    ) -> None:
        n_states, n_steps = trellis.n_states, trellis.n_steps
        require_room("The tables of a semi-Markov model", (8, n_steps, n_states))
        chain = trellis.chain.whole(n_steps)
        self.trellis, self.wanted = trellis, wanted
        for_slopes = wanted == "counts" and trellis.wants_gradient
        self.chain = _chain_for_kernels(chain, n_steps)
        self.way = {"best": stays.BEST, "random": stays.RANDOM}.get(wanted, stays.SUM)
        self.uniforms = [np.zeros(0)] * 2
        if wanted == "random":
            self.uniforms = [uniforms, second_uniforms(uniforms)]
        self.scores = np.empty(len(trellis.seq_ends))
        self.path = np.zeros(n_steps * (self.way != stays.SUM), np.int64)
        self.marginals = np.empty((n_steps * (wanted in ("alpha", "gamma")), n_states), dtype)
        if wanted == "counts":  # M-steps read one state's weights at a time
            self.marginals = np.empty((n_states, n_steps), dtype).T

        self.bounds = np.concatenate([[0], trellis.seq_ends])
        n_parts = min(MAX_PARTS, 1 + n_steps * n_states // MIN_PART_VALUES)
        cuts = self.bounds.searchsorted(np.arange(n_parts + 1) * n_steps // n_parts)
        self.parts = [(a, b) for a, b in pairwise(cuts.tolist()) if a < b]
        n_parts, n_kinds = len(self.parts), 2 * (wanted == "counts")
        self.firsts = np.zeros((n_parts, 2, n_states))
        self.stays = np.zeros((n_parts, n_kinds, self.chain.chances.shape[1]))
        # Parts write to different steps, so they can share counts that are kept by step.
        self.rows = np.arange(n_steps) * (chain.trans.ndim == 3)
        n_kinds = 1 if n_kinds and not for_slopes and chain.trans.ndim == 2 else n_kinds
        shape = (n_kinds, self.rows[-1] + 1, n_states, n_states)
        self.moves = np.zeros((1 if self.rows[-1] else n_parts, *shape))
        for_each(self._run_part, range(n_parts))

    def _room_for(self, steps: slice) -> stays.Found:
        n_states, n_steps = self.trellis.n_states, steps.stop - steps.start
        table, since = np.zeros((2, n_states, n_steps + 4))
        for span in spans(n_steps, 2**18 // n_states):
            stop_if_abandoned()
            some = slice(steps.start + span.start, steps.start + span.stop)
            table[:, span] = self.trellis.table(some)
        opening, closing = np.empty((2, n_steps, -(-n_states // 4) * 4))
        lengths = np.empty((n_states, n_steps), np.int64)
        return stays.Found(opening, closing, table, since, lengths)

    def _run_part(self, k: int) -> None:
        (first, last), n_states = self.parts[k], self.trellis.n_states
        steps = slice(int(self.bounds[first]), int(self.bounds[last]))
        chain = self.chain._replace(which=self.chain.which[steps], laws=self.chain.laws[steps])
        found, longest = self._room_for(steps), chain.n_lengths + stays.SPARE
        begun, places = np.empty((2, n_states, longest), np.int64)
        counts, weights = np.empty(n_states, np.int64), np.empty((2, n_states, longest))
        lists = stays.Lists(counts, begun, weights[0], weights[1], places.reshape(-1))
        room = np.empty((2, max(longest, n_states) + 4)), np.full((5, n_states + 3), -np.inf)

        smooths = self.wanted in ("gamma", "counts")
        gamma, after, cut = np.zeros((3, n_states * smooths, found.table.shape[1]))
        moves = self.moves[k % len(self.moves)]
        counted = self.firsts[k], moves, self.rows[steps], self.stays[k]
        sums = stays.Sums(gamma, after, cut, *counted)
        alpha = np.zeros(found.closing.shape if self.wanted == "alpha" else (0, 0))
        results = self.scores[first:last], alpha, self.path[steps], sums
        bounds = self.bounds[first : last + 1] - steps.start
        uniforms = self.uniforms[0][steps], self.uniforms[1][steps]
        progress = stays.Progress(
            np.zeros(2, np.int64), np.zeros(2), np.zeros(n_states, np.int64), np.zeros(n_states),
            np.zeros(n_states, np.int64),
        )  # fmt: skip
        long = stays.LongStays(
            np.zeros(n_states, bool), np.empty((2, n_states, stays.BLOCK)), np.empty(n_states)
        )
        job = Job(chain, bounds, self.way, uniforms, found, lists, room, results, progress, long)
        run_in_pieces(job, self.trellis.chain.arrays[2].dtype)
        if smooths:
            self.marginals[steps] = gamma[:, :-4].T
        elif len(alpha):
            totals = alpha[:, :n_states] @ np.ones((n_states, 1))
            self.marginals[steps] = alpha[:, :n_states] / np.where(totals > 0, totals, 1)


class KernelStayRecursions(Recursions):
    def loglikelihoods(self, trellis: Trellis) -> Array:
        return _Run(trellis, "scores").scores

    def filter(self, trellis: Trellis) -> Any:
        run = _Run(trellis, "alpha", self.backend.dtype)
        return run.marginals, run.scores

    def smooth(self, trellis: Trellis) -> Any:
        run = _Run(trellis, "gamma", self.backend.dtype)
        return run.marginals, run.scores

    def decode(self, trellis: Trellis) -> Any:
        run = _Run(trellis, "best")
        return run.path, run.scores

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        run = _Run(trellis, "random", uniforms=uniforms)
        return run.path, run.scores

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        run, trans = _Run(trellis, "counts", self.backend.dtype), trellis.chain.trans
        firsts, moves, counted = (sums.sum(axis=0) for sums in (run.firsts, run.moves, run.stays))
        moves = moves[:, 0] if trans is not None and trans.ndim == 2 else moves
        n_lengths = run.chain.n_lengths
        counted = counted.reshape(2, -1, trellis.n_states, n_lengths + stays.SPARE)[..., :n_lengths]
        by_trans = capped(np, moves[1]) if len(moves) > 1 else None
        sums = (firsts[0], moves[0], capped(np, firsts[1]), by_trans)
        found = Expectations(run.scores, run.marginals, *sums, None, (*counted,))
        return self.conclude(trellis, found, summarize)
