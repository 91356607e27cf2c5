"""Cutting the data into windows that fit in cache and can run on any thread."""

from typing import NamedTuple

from hmmkit.backend import Array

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


def lane_count(n_states: int) -> int:
    """Few states need many lanes to hide latency. Many do not, and long lanes need less repair."""
    return WIDE if n_states <= 32 else NARROW


def plan_windows(seq_ends: Array, n_states: int) -> list[Window]:
    n_steps = int(seq_ends[-1])
    target = min(max(WINDOW_VALUES // n_states, MIN_STEPS), MAX_STEPS)
    if n_steps <= target * 1.25:
        return [Window(0, n_steps, False, False, slice(0, len(seq_ends)))]

    width = lane_count(n_states)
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
