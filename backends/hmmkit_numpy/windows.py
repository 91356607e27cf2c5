"""Cutting the data into windows that fit in cache and can run on any thread."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Chain

from .kernels.compiler import NARROW, WIDE

WINDOW_VALUES = 2**18  # states times steps
MIN_STEPS, MAX_STEPS = 4096, 2**16


class Window(NamedTuple):
    """The steps from `start` up to `stop`. Where it is cut inside a sequence, there is a *seam*.

    Both windows at a seam compute the step there, which belongs to the later one.
    """

    start: int
    stop: int
    seam_before: bool
    seam_after: bool
    sequences: slice  # those that it touches


def lane_count(chain: Chain) -> int:
    """Few states need many lanes to hide latency. Many do not, and long lanes need less repair."""
    return WIDE if len(chain.init) <= 32 and getattr(chain.trans, "ndim", 0) == 2 else NARROW


def window_steps(chain: Chain, step_size: int) -> int:
    n_states = len(chain.init)
    if chain.stepwise is not None:  # a window holds a matrix for each of its steps
        fitting = max(WINDOW_VALUES // n_states**2, MIN_STEPS // 4)
        return min(fitting, max(16 * WINDOW_VALUES // n_states**2, 128), MAX_STEPS // 4)
    steps = min(max(WINDOW_VALUES // max(n_states, step_size), MIN_STEPS), MAX_STEPS)
    return steps if chain.pattern is None else min(steps, max(8 * WINDOW_VALUES // n_states, 256))


def plan_windows(seq_ends: Array, target: int, width: int) -> list[Window]:
    n_steps = int(seq_ends[-1])
    if n_steps <= target * 1.25:
        return [Window(0, n_steps, False, False, slice(0, len(seq_ends)))]

    target = -(-n_steps // (2 * -(-n_steps // (2 * target))))  # an even number of equal windows
    windows = []
    start, first, seam_before = 0, 0, False
    while start < n_steps:
        last = int(seq_ends.searchsorted(start + target - 1))
        if start + target * 1.25 >= n_steps:
            last = len(seq_ends) - 1
        elif last - first >= width:
            last -= (last + 1 - first) % width  # equal sequences then start with the lanes
        if seq_ends[last] > start + target * 1.5 and last > first:
            last -= seq_ends[last - 1] > start + target // 2
        seam_after = bool(seq_ends[last] > start + target * 1.5)
        # No padding may follow a seam's step; an odd lane length spreads lanes over the cache.
        stop = start + WIDE * (target // WIDE | 1) if seam_after else int(seq_ends[last])
        windows.append(Window(start, stop, seam_before, seam_after, slice(first, last + 1)))
        start, first, seam_before = stop - seam_after, last + 1 - seam_after, seam_after
    return windows


class Lanes(NamedTuple):
    starts: Array
    length: int
    stop: int  # from this step on they are padded
    bounds: Array  # the steps where a sequence starts or the data end, at least those in the lanes


class Layout:
    """The windows of some sequences."""

    def __init__(self, seq_ends: Array, target: int, width: int) -> None:
        self.windows = plan_windows(seq_ends, target, width)
        self.bounds = np.zeros(len(seq_ends) + 1, dtype=np.int64)
        self.bounds[1:] = seq_ends
        self._lanes: dict[tuple[int, int], Lanes] = {}

    @functools.cached_property
    def longest(self) -> int:
        return int((self.bounds[1:] - self.bounds[:-1]).max())

    @functools.cached_property
    def joined(self) -> list[range]:
        """The windows, in runs that seams join."""
        firsts = [k for k, window in enumerate(self.windows) if not window.seam_before]
        return [*map(range, firsts, [*firsts[1:], len(self.windows)])]

    def bounds_of(self, k: int) -> Array:
        sequences = self.windows[k].sequences
        return self.bounds[sequences.start : sequences.stop + 1]

    def lanes(self, k: int, width: int) -> Lanes:
        if (k, width) not in self._lanes:
            start, stop = self.windows[k][:2]
            length = -(-max(stop - start, WIDE) // width)
            starts = np.arange(start, start + length * width, length)
            self._lanes[k, width] = Lanes(starts, length, stop, self.bounds_of(k))
        return self._lanes[k, width]

    def summed(self, loglikelihoods: Iterable[Array]) -> Array:
        """For each sequence, from those that each window found."""
        sums = np.zeros(len(self.bounds) - 1)
        for window, own in zip(self.windows, loglikelihoods):
            sums[window.sequences] += own
        return sums


@functools.lru_cache(16)
def _known_layout(seq_ends: bytes, target: int, width: int) -> Layout:
    return Layout(np.frombuffer(seq_ends, np.int64), target, width)


def layout_of(seq_ends: Array, target: int, width: int) -> Layout:
    if len(seq_ends) > 4096:
        return Layout(seq_ends, target, width)
    return _known_layout(seq_ends.tobytes(), target, width)
