"""Running a pass over all windows, exactly, with the windows of one sequence in parallel.

A filter forgets where it started. So the messages at each seam are first estimated from a short
probe around it, and the windows run from those. Each window then reports what it would have handed
its neighbours, and any that was given something else runs again. A chain that does not forget is
run in order: in lanes still or, if its form shows that beforehand, on a `Track`.
"""

from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Stepwise, Trellis

from .block import Block
from .kernels.compiler import MAX, NARROW, SCALED, Mode
from .moves import FORWARD
from .passes import Likelihood
from .threads import for_each
from .track import Route, Track, route_of
from .windows import Lanes, Layout, lane_count, layout_of, window_steps

PROBE_STEPS = 384
SEAM_AGREEMENT = 1e-12
MIN_TRACKED_STEPS = 64  # of the longest sequence; over fewer, probabilities seldom underflow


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


def complete(trellis: Trellis, task: Likelihood) -> tuple[Array, list[Any]]:
    """The log-likelihood of each sequence, and what the pass returned for each window."""
    chain = trellis.chain
    if chain.which is None and chain.trans is not None and chain.trans.ndim == 3:
        chain = chain._replace(trans=None, stepwise=Stepwise(chain.trans.__getitem__))
        trellis = trellis._replace(chain=chain)
    key = task.arithmetic, trellis.step_size, chain.stepwise is None
    if key not in chain.derived:
        mode = Mode(task.arithmetic, lane_count(chain))
        chain.derived[key] = mode, window_steps(chain, trellis.step_size), route_of(chain)
    mode, target, route = chain.derived[key]
    if route:
        layout = layout_of(trellis.seq_ends, target // 2, 1)  # its rows take twice the room
        # Best paths never underflow, so lanes serve them if sequences are about as short.
        in_lanes = 2 * min(trellis.n_steps, target) // mode.width * (task.arithmetic == MAX)
        if layout.longest >= max(MIN_TRACKED_STEPS, in_lanes):
            return _on_track(trellis, task, route, layout)
    layout = layout_of(trellis.seq_ends, target, mode.width)
    if len(layout.windows) > 1:
        return _Run(trellis, task, layout, mode, min(PROBE_STEPS, target // 8)).complete()
    return Block.run(trellis, layout.lanes(0, mode.width), mode, _in_one_window, trellis, task)  # type: ignore[no-any-return]


def _in_one_window(block: Block, trellis: Trellis, task: Likelihood) -> tuple[Array, list[Any]]:
    block.sweep(FORWARD, None)
    loglikelihoods = block.loglikelihoods(len(trellis.seq_ends), False)
    task.look_back(block, None)
    return loglikelihoods, [task.finish(block, slice(0, trellis.n_steps), False)]


def _on_track(
    trellis: Trellis, task: Likelihood, route: Route, layout: Layout
) -> tuple[Array, list[Any]]:
    """A pass that looks ahead goes through a sequence's windows twice, to hold one at a time."""
    loglikelihoods: list[Any] = [None] * len(layout.windows)
    results, before = loglikelihoods.copy(), [*loglikelihoods, None]

    def visit(k: int, task: Likelihood, after: Any = None) -> Any:
        window, bounds, keeps = layout.windows[k], layout.bounds_of(k), type(task) is not Likelihood
        track = Track(trellis, route, arithmetic, window, bounds, before[k], keeps)
        loglikelihoods[k], before[k + 1] = track.loglikelihoods, track.handed_on
        handed_back, results[k] = task.follow(track, after)
        return handed_back

    def run(span: range) -> None:
        for k in span[:-1]:
            visit(k, Likelihood() if task.looks_ahead else task)
        after = None
        for k in reversed(span if task.looks_ahead else span[-1:]):
            after = visit(k, task, after)

    arithmetic = task.arithmetic
    if len(results) == 1:
        visit(0, task)
        return loglikelihoods[0], results
    for_each(run, layout.joined)
    return layout.summed(loglikelihoods), results


class _Run:
    def __init__(
        self, trellis: Trellis, task: Likelihood, layout: Layout, mode: Mode, reach: int
    ) -> None:
        """`reach` is that of a probe, on each side of its seam."""
        self.trellis, self.task, self.layout = trellis, task, layout
        self.mode, self.reach, self.windows = mode, reach, layout.windows
        self.outcomes: list[Any] = [None] * len(self.windows)
        # The messages at the start of each window; None where a sequence starts there.
        self.before: list[Any] = [None] * (len(self.windows) + 1)
        self.after: list[Any] = [None] * (len(self.windows) + 1)
        self.forgets = True
        # From a window's first run in order, the message that starts each lane.
        self.lane_entries: dict[tuple[int, Mode], Array] = {}

    def complete(self) -> tuple[Array, list[Any]]:
        seams = [k for k, window in enumerate(self.windows) if window.seam_before]
        width, outcomes = self.mode.width, self.outcomes
        for_each(self._probe, (seams[k : k + width] for k in range(0, len(seams), width)))
        for_each(self._speculate, range(len(self.windows)))
        if seams:
            self._repair(seams)
        loglikelihoods = self.layout.summed(outcome.loglikelihoods for outcome in outcomes)
        return loglikelihoods, [outcome.result for outcome in outcomes]

    def _run(self, k: int, task: Likelihood) -> Outcome:
        lanes = self.layout.lanes(k, self.mode.width)
        return Block.run(self.trellis, lanes, self.mode, self._pass, k, task)  # type: ignore[no-any-return]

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
        reach, lane_starts = self.reach, np.full(width, n_steps)
        lane_starts[: len(seams)] = [self.windows[k].start - reach for k in seams]

        def estimate(block: Block) -> None:
            block.max_rounds = 1
            block.sweep(FORWARD, np.log(block.moves.facing(FORWARD, SCALED)[2]))
            self.task.look_back(block, None)
            for slot, k in enumerate(seams, reach * width):
                self.before[k] = block.message(FORWARD, slot)
                self.after[k] = self.task.handed_back(block, slot)

        lanes = Lanes(
            lane_starts, reach * (1 + self.task.looks_ahead) + 1, n_steps, self.layout.bounds
        )
        Block.run(self.trellis, lanes, self.mode, estimate)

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

        spans = [span for span in self.layout.joined if len(span) > 1]
        if not self.forgets:
            self.mode = Mode(self.mode.arithmetic, NARROW)  # only one lane at a time makes progress
            # Which windows ran before this was found out depends on timing, and results must not.
            for span in spans:
                self.outcomes[span.start : span.stop] = [None] * len(span)
        for_each(self._run_in_order, spans)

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
        handed_back = None
        for k in reversed(span):
            if outcomes[k] is None or _differ(outcomes[k].after, handed_back):
                self.after[k + 1] = handed_back
                outcomes[k] = self._run(k, task)
            handed_back = outcomes[k].handed_back
