"""Running a pass over all windows, exactly, with the windows of one sequence in parallel.

A filter forgets where it started. So the messages at each seam are first estimated from a short
probe around it, and the windows run from those. Each window then reports what it would have handed
its neighbours, and any that was given something else runs again. A chain that does not forget is
run in order. If its form shows that beforehand, only scouts are, and windows follow in parallel.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.selection import one_thread
from hmmkit.sparse import Pattern
from hmmkit.trellis import Stepwise, Trellis

from .block import Block
from .kernels.compiler import MAX, NARROW, SCALED, Mode
from .moves import BACKWARD, FORWARD
from .passes import Likelihood
from .scouting import pattern_to_scout, scout
from .threads import for_each
from .windows import lane_count, plan_lanes, plan_windows, window_steps

PROBE_STEPS = 384
SEAM_AGREEMENT = 1e-12
MIN_SCOUTED_WORK = 250_000  # table entries that repairs would go over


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
        self.mode = Mode(task.arithmetic, lane_count(chain))
        self.target = window_steps(chain, trellis.step_size)
        self.windows = plan_windows(trellis.seq_ends, self.target, self.mode.width)
        self.bounds = np.zeros(len(trellis.seq_ends) + 1, dtype=np.int64)
        self.bounds[1:] = trellis.seq_ends
        self.outcomes: list[Any] = [None] * len(self.windows)
        # The messages at the start of each window; None where a sequence starts there.
        self.before: list[Any] = [None] * (len(self.windows) + 1)
        self.after: list[Any] = [None] * (len(self.windows) + 1)
        self.forgets = True
        # From a window's first run in order, the message that starts each lane.
        self.lane_entries: dict[tuple[int, Mode], Array] = {}

    def complete(self) -> tuple[Array, list[Any]]:
        """The log-likelihood of each sequence, and what the pass returned for each window."""
        if (pattern := pattern_to_scout(self.trellis.chain)) and self._needs_scouts():
            self._follow_scouts(pattern)
        elif len(self.windows) == 1:
            outcome = self._run(0, self.task)
            return outcome.loglikelihoods, [outcome.result]
        else:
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

    def _lanes(self, k: int) -> tuple[Array, int]:
        return plan_lanes(self.windows[k].start, self.windows[k].stop, self.mode.width)

    def _run(self, k: int, task: Likelihood) -> Outcome:
        window, (lane_starts, length) = self.windows[k], self._lanes(k)
        bounds = self.bounds[window.sequences.start : window.sequences.stop + 1]
        block = Block.borrow(self.n_states, length, self.mode.width)
        try:
            block.load(self.trellis, lane_starts, window.stop, bounds)
            return block.exactly(self.mode, self._pass, k, task)  # type: ignore[no-any-return]
        finally:
            block.release()

    def _pass(self, block: Block, k: int, task: Likelihood) -> Outcome:
        start, stop, seam_before, seam_after, sequences = self.windows[k]
        before, after, mode = self.before[k], self.after[k + 1], block.mode
        known = self.lane_entries.pop((k, mode), None)
        if known is not None:
            block.forward[:, : mode.width] = known
        block.sweep(FORWARD, before, resume=known is not None)
        if task is not self.task:
            self.lane_entries[k, mode] = block.forward[:, : mode.width].copy()
        handed_on = block.message(FORWARD, block.n_slots - 1) if seam_after else None
        loglikelihoods = block.loglikelihoods(sequences.stop - sequences.start, seam_after)
        task.look_back(block, after)
        if after is None and seam_after and not task.sweeps_back:  # it made its own guess
            after = task.handed_back(block, block.n_slots - 1)
        handed_back = task.handed_back(block, 0) if seam_before else None
        result = task.finish(block, slice(start, stop - seam_after), seam_after)
        if seam_after and not block.forgets:
            self.forgets = False
        return Outcome(before, after, handed_on, handed_back, loglikelihoods, result)

    def _probe(self, seams: list[int]) -> None:
        """Estimate the messages at some seams, with one lane around each."""
        n_steps, width = self.trellis.n_steps, self.mode.width
        reach, lane_starts = min(PROBE_STEPS, self.target // 8), np.full(width, n_steps)
        lane_starts[: len(seams)] = [self.windows[k].start - reach for k in seams]

        def estimate(block: Block) -> None:
            block.max_rounds = 1
            block.sweep(FORWARD, np.log(block.moves.facing(FORWARD, SCALED)[2]))
            self.task.look_back(block, None)
            for slot, k in enumerate(seams, reach * width):
                self.before[k] = block.message(FORWARD, slot)
                self.after[k] = self.task.handed_back(block, slot)

        block = Block.borrow(self.n_states, reach * (1 + self.task.looks_ahead) + 1, width)
        try:
            block.load(self.trellis, lane_starts, n_steps, self.bounds)
            block.exactly(self.mode, estimate)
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

        spans = [span for span in self._joined() if len(span) > 1]
        if not self.forgets:
            self.mode = Mode(self.mode.arithmetic, NARROW)  # only one lane at a time makes progress
            # Which windows ran before this was found out depends on timing, and results must not.
            for span in spans:
                self.outcomes[span.start : span.stop] = [None] * len(span)
        for_each(self._run_in_order, spans)

    def _joined(self) -> list[range]:
        """The windows, in runs that seams join."""
        firsts = [k for k, window in enumerate(self.windows) if not window.seam_before]
        return [*map(range, firsts, [*firsts[1:], len(self.windows)])]

    def _needs_scouts(self) -> bool:
        """Whether repairs would cost more. They take a round for each lane in a sequence."""
        longest = (self.bounds[1:] - self.bounds[:-1]).max()
        rounds = min(longest / self._lanes(0)[1], self.mode.width)
        entries = self.trellis.n_steps * self.n_states * (1 if self.mode.arithmetic == MAX else 3)
        return bool(rounds > 2 and rounds * entries > MIN_SCOUTED_WORK)

    def _follow_scouts(self, pattern: Pattern) -> None:
        windows, spans = self.windows, self._joined()

        def send(job: tuple[range, int]) -> None:
            span, direction = job
            lanes = [
                np.minimum(starts + (length - 1) * (direction == BACKWARD), windows[k].stop - 1)
                for k, (starts, length) in zip(span, map(self._lanes, span))
            ]
            first, last = windows[span[0]].sequences, windows[span[-1]].sequences
            bounds, marks = self.bounds[first.start : last.stop + 1], np.concatenate(lanes)
            found = scout(self.trellis, pattern, self.mode.arithmetic, direction, bounds, marks)
            messages, lag = (self.before, 0) if direction == FORWARD else (self.after, 1)
            messages[span.start + lag : span.stop + lag] = found.reshape(
                len(span), self.mode.width, -1
            )

        def run(k: int) -> None:
            self.outcomes[k] = self._run(k, self.task)

        jobs = [
            (span, way)
            for span in spans
            for way in (FORWARD, BACKWARD)[: 1 + self.task.sweeps_back]
        ]
        with one_thread() if self.trellis.n_steps * self.n_states < 2**15 else nullcontext():
            for_each(send, jobs)
        for_each(run, range(len(windows)))
        if not self.task.sweeps_back:  # paths must still be joined
            for_each(self._hand_back, spans)

    def _run_in_order(self, span: range) -> None:
        outcomes, task = self.outcomes, self.task
        ahead = Likelihood()  # a window's full pass must wait for the message from behind it
        handed_on = None
        for k in span:
            if outcomes[k] is None or _differ(outcomes[k].before, handed_on):
                self.before[k] = handed_on
                if task.looks_ahead:
                    outcomes[k] = None
                    handed_on = self._run(k, ahead).handed_on if k != span[-1] else None
                    continue
                outcomes[k] = self._run(k, task)
            handed_on = outcomes[k].handed_on
        self._hand_back(span)

    def _hand_back(self, span: range) -> None:
        outcomes, task, handed_back = self.outcomes, self.task, None
        for k in reversed(span):
            if outcomes[k] is None or _differ(outcomes[k].after, handed_back):
                self.after[k + 1] = handed_back
                outcomes[k] = self._run(k, task)
            handed_back = outcomes[k].handed_back
