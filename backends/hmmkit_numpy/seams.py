"""Running a pass over all windows, exactly, with the windows of one sequence in parallel.

A filter forgets where it started. So the messages at each seam are first estimated from a short
probe around it, and the windows run from those. Each window then reports what it would have handed
its neighbours, and any that was given something else runs again. A chain that does not forget is
run in order.
"""

from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Stepwise, Trellis

from .block import Block, Underflow
from .kernels.compiler import LOG, NARROW, SCALED, WIDE, Mode
from .moves import FORWARD
from .passes import Likelihood
from .threads import for_each
from .windows import lane_count, plan_windows, window_steps

PROBE_STEPS = 384
SEAM_AGREEMENT = 1e-12
EXACT = Mode(LOG, NARROW)


class Outcome(NamedTuple):
    before: Array  # the two messages that the window was given
    after: Any
    handed_on: Array
    handed_back: Any
    loglikelihoods: Array
    result: Any


def _differ(given: Any, found: Any) -> bool:
    if not isinstance(given, np.ndarray):
        return bool(given != found)
    allowed = SEAM_AGREEMENT + 1e-14 * np.minimum(abs(given), abs(found))
    return bool(np.count_nonzero(abs(given - found) > allowed))


class Run:
    def __init__(self, trellis: Trellis, task: Likelihood) -> None:
        chain = trellis.chain
        if chain.which is None and chain.trans is not None and chain.trans.ndim == 3:
            chain = chain._replace(trans=None, stepwise=Stepwise(chain.trans.__getitem__))
            trellis = trellis._replace(chain=chain)
        self.trellis, self.task, self.n_states = trellis, task, len(chain.init)
        self.mode, self.target = Mode(task.arithmetic, lane_count(chain)), window_steps(chain)
        self.windows = plan_windows(trellis.seq_ends, self.target, self.mode.width)
        self.bounds = np.zeros(len(trellis.seq_ends) + 1, dtype=np.int64)
        self.bounds[1:] = trellis.seq_ends
        self.outcomes: list[Any] = [None] * len(self.windows)
        # The messages at the start of each window; None where a sequence starts there.
        self.before: list[Any] = [None] * (len(self.windows) + 1)
        self.after: list[Any] = [None] * (len(self.windows) + 1)
        self.forgets = True
        # From a window's scouting run, the message that starts each lane; it saves the repairs.
        self.lane_entries: dict[tuple[int, Mode], Array] = {}

    def complete(self) -> tuple[Array, list[Any]]:
        """The log-likelihood of each sequence, and what the pass returned for each window."""
        if len(self.windows) == 1:
            outcome = self._run(0, self.task)
            return outcome.loglikelihoods, [outcome.result]

        seams = [k for k, window in enumerate(self.windows) if window.seam_before]
        width = self.mode.width
        for_each(self._probe, (seams[k : k + width] for k in range(0, len(seams), width)))
        for_each(self._speculate, range(len(self.windows)))
        if seams:
            self._repair(seams)

        loglikelihoods = np.zeros(len(self.trellis.seq_ends))
        for window, outcome in zip(self.windows, self.outcomes):
            loglikelihoods[window.sequences] += outcome.loglikelihoods
        return loglikelihoods, [outcome.result for outcome in self.outcomes]

    def _run(self, k: int, task: Likelihood) -> Outcome:
        try:
            return self._attempt(k, task, self.mode)
        except Underflow:
            return self._attempt(k, task, EXACT)

    def _attempt(self, k: int, task: Likelihood, mode: Mode) -> Outcome:
        start, stop, seam_before, seam_after, sequences = self.windows[k]
        before, after = self.before[k], self.after[k + 1]
        length = -(-max(stop - start, WIDE) // mode.width)
        lane_starts = np.arange(start, start + length * mode.width, length)
        block = Block.borrow(self.n_states, length, mode.width)
        try:
            block.load(
                self.trellis,
                mode,
                lane_starts,
                stop,
                self.bounds[sequences.start : sequences.stop + 1],
            )
            known = self.lane_entries.pop((k, mode), None)
            if known is not None:
                block.forward[:, : mode.width] = known
            block.sweep(FORWARD, before, resume=known is not None)
            if task is not self.task:
                self.lane_entries[k, mode] = block.forward[:, : mode.width].copy()
            handed_on = block.message(FORWARD, block.n_slots - 1) if seam_after else None
            loglikelihoods = block.loglikelihoods(sequences.stop - sequences.start, seam_after)
            task.look_back(block, after)
            handed_back = task.handed_back(block, 0) if seam_before else None
            result = task.finish(block, slice(start, stop - seam_after), seam_after)
            if seam_after and not block.forgets:
                self.forgets = False
        finally:
            block.release()
        return Outcome(before, after, handed_on, handed_back, loglikelihoods, result)

    def _probe(self, seams: list[int]) -> None:
        try:
            self._attempt_probe(seams, self.mode)
        except Underflow:
            for first in range(0, len(seams), EXACT.width):
                self._attempt_probe(seams[first : first + EXACT.width], EXACT)

    def _attempt_probe(self, seams: list[int], mode: Mode) -> None:
        """Estimate the messages at some seams, with one lane around each."""
        n_steps, reach = self.trellis.n_steps, min(PROBE_STEPS, self.target // 8)
        lane_starts = np.full(mode.width, n_steps)
        lane_starts[: len(seams)] = [self.windows[k].start - reach for k in seams]
        length = reach * (1 + self.task.looks_ahead) + 1
        block = Block.borrow(self.n_states, length, mode.width)
        try:
            block.load(self.trellis, mode, lane_starts, n_steps, self.bounds)
            block.max_rounds = 1
            block.sweep(FORWARD, np.log(block.moves.facing(FORWARD, SCALED)[2]))
            self.task.look_back(block, None)
            for slot, k in enumerate(seams, reach * mode.width):
                self.before[k] = block.message(FORWARD, slot)
                self.after[k] = self.task.handed_back(block, slot)
        finally:
            block.release()

    def _speculate(self, k: int) -> None:
        window = self.windows[k]
        if self.forgets or not (window.seam_before or window.seam_after):
            self.outcomes[k] = self._run(k, self.task)

    def _repair(self, seams: list[int]) -> None:
        if self.forgets:
            wrong = set()
            for k in seams:
                if _differ(self.before[k], self.outcomes[k - 1].handed_on):
                    self.before[k] = self.outcomes[k - 1].handed_on
                    wrong.add(k)
                if _differ(self.after[k], self.outcomes[k].handed_back):
                    self.after[k] = self.outcomes[k].handed_back
                    wrong.add(k - 1)
            if not wrong:
                return
            for_each(self._speculate, sorted(wrong))

        # Each cut sequence, as the range of its windows.
        cut = set(seams)
        firsts = [k - 1 for k in seams if k - 1 not in cut]
        lasts = [k for k in seams if k + 1 not in cut]
        spans = [range(first, last + 1) for first, last in zip(firsts, lasts)]
        if not self.forgets:
            self.mode = Mode(self.mode.arithmetic, NARROW)  # only one lane at a time makes progress
            # Which windows ran before this was found out depends on timing, and results must not.
            for span in spans:
                self.outcomes[span.start : span.stop] = [None] * len(span)
        for_each(self._run_in_order, spans)

    def _run_in_order(self, span: range) -> None:
        outcomes, task = self.outcomes, self.task
        scout = Likelihood()  # a window's full pass must wait for the message from behind it
        handed_on = None
        for k in span:
            if outcomes[k] is None or _differ(outcomes[k].before, handed_on):
                self.before[k] = handed_on
                if task.looks_ahead:
                    outcomes[k] = None
                    handed_on = self._run(k, scout).handed_on if k != span[-1] else None
                    continue
                outcomes[k] = self._run(k, task)
            handed_on = outcomes[k].handed_on
        handed_back = None
        for k in reversed(span):
            if outcomes[k] is None or _differ(outcomes[k].after, handed_back):
                self.after[k + 1] = handed_back
                outcomes[k] = self._run(k, task)
            handed_back = outcomes[k].handed_back
