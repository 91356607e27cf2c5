"""Running a pass over all windows, exactly, with the windows of one sequence in parallel.

A filter forgets where it started. So the messages at each seam are first estimated from a short
probe around it, and the windows run from those. Each window then reports what it would have handed
its neighbours, and any that was given something else runs again. A chain that does not forget is
run in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Trellis

from .block import FORWARD, Block, Chain, Underflow
from .kernels.compiler import LOG, Mode
from .passes import Likelihood
from .threads import for_each
from .windows import NARROW, Window, lane_count, plan_windows

PROBE_STEPS = 384
SEAM_AGREEMENT = 1e-12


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
    with np.errstate(invalid="ignore"):
        allowed = SEAM_AGREEMENT + 1e-14 * np.minimum(abs(given), abs(found))
        return bool((abs(given - found) > allowed).any())


class Run:
    def __init__(self, trellis: Trellis, task: Likelihood) -> None:
        self.trellis, self.task, self.chain = trellis, task, Chain(trellis)
        self.mode = Mode(task.arithmetic, lane_count(trellis.n_states))
        self.windows = plan_windows(trellis.seq_ends, trellis.n_states)
        self.outcomes: list[Any] = [None] * len(self.windows)
        # The messages at the start of each window; None where a sequence starts there.
        self.before: list[Any] = [None] * (len(self.windows) + 1)
        self.after: list[Any] = [None] * (len(self.windows) + 1)
        self.forgets = True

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

    def _exactly(self, attempt: Callable[[Mode], Any]) -> Any:
        try:
            return attempt(self.mode)
        except Underflow:
            pass
        return attempt(Mode(LOG, NARROW))

    def _run(self, k: int, task: Likelihood) -> Outcome:
        window = self.windows[k]
        before, after = self.before[k], self.after[k + 1]
        owned = slice(window.start, window.stop - window.seam_after)

        def attempt(mode: Mode) -> Outcome:
            block = self._load(window, mode)
            try:
                block.sweep(FORWARD, before)
                handed_on = block.message(FORWARD, block.n_slots - 1) if window.seam_after else None
                seq_ends = self.trellis.seq_ends[window.sequences]
                loglikelihoods = block.loglikelihoods(owned.start, owned.stop, seq_ends)
                task.look_back(block, after)
                handed_back = task.handed_back(block, 0) if window.seam_before else None
                result = task.finish(block, owned, window.seam_after)
            finally:
                block.release()
            if window.seam_after and not block.forgets:
                self.forgets = False
            return Outcome(before, after, handed_on, handed_back, loglikelihoods, result)

        outcome: Outcome = self._exactly(attempt)
        return outcome

    def _load(self, window: Window, mode: Mode) -> Block:
        length = -((window.start - window.stop) // mode.width)
        lane_starts = np.arange(window.start, window.start + length * mode.width, length)
        return Block(self.trellis, self.chain, mode, lane_starts, length, window.stop)

    def _probe(self, seams: list[int]) -> None:
        """Estimate the messages at some seams, with one lane around each."""
        n_steps = self.trellis.n_steps
        length = PROBE_STEPS * (1 + self.task.looks_ahead) + 1

        def attempt(mode: Mode) -> None:
            for first in range(0, len(seams), mode.width):
                group = seams[first : first + mode.width]
                lane_starts = np.full(mode.width, n_steps)
                lane_starts[: len(group)] = [self.windows[k].start - PROBE_STEPS for k in group]
                block = Block(self.trellis, self.chain, mode, lane_starts, length, n_steps)
                block.max_rounds = 1
                try:
                    block.sweep(FORWARD, self.chain.log_guess)
                    self.task.look_back(block, None)
                    for slot, k in enumerate(group, PROBE_STEPS * mode.width):
                        self.before[k] = block.message(FORWARD, slot)
                        self.after[k] = self.task.handed_back(block, slot)
                finally:
                    block.release()

        self._exactly(attempt)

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
