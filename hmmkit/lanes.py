"""How the portable recursions batch their work: all the data, end to end, cut into equal lanes."""

import math
from typing import Any, NamedTuple

import numpy as np

from .backend import Array
from .registry import namespace_of

# Running a lane from each state alone multiplies the work by the number of states.
MAX_STATES_TO_MIX = 16
MAX_STEP_VALUES = 2**22  # in one step of a scan


def round_up(at_least: float) -> int:
    """To 1, 2, 3, 4, 6, 8, 12 and so on, so that a backend that compiles meets few shapes."""
    power = 1 << max(math.ceil(math.log2(at_least)), 0)
    return 3 * power // 4 if power >= 4 and 3 * power >= 4 * at_least else power


class Lanes(NamedTuple):
    """Folds `(size, ...)` into `(length, count, ...)`. Dummy sequences of one step pad the end."""

    length: int
    count: int  # type: ignore[assignment]
    all_restart: bool  # whether a sequence starts in every lane

    @property
    def size(self) -> int:
        return self.length * self.count

    def fold(self, xp: Any, rows: Array) -> Array:
        stacked = xp.reshape(rows, (self.count, self.length, *rows.shape[1:]))
        return xp.permute_dims(stacked, (1, 0, *range(2, stacked.ndim)))

    def unfold(self, xp: Any, folded: Array) -> Array:
        in_order = xp.permute_dims(folded, (1, 0, *range(2, folded.ndim)))
        return xp.reshape(in_order, (self.size, *folded.shape[2:]))


def plan_lanes(n_steps: int, longest: int, n_states: int) -> Lanes:
    if n_states <= MAX_STATES_TO_MIX:
        length = max(math.sqrt(n_steps), 16, n_steps * n_states**3 / MAX_STEP_VALUES)
    else:  # long enough to forget a wrong start
        length = max(math.sqrt(n_steps), 256, n_steps * n_states**2 / MAX_STEP_VALUES)
    if longest <= 4 * length:
        length = max(length, longest)
    length = round_up(length if n_steps > 2 * length else n_steps)
    return Lanes(length, round_up(n_steps / length), longest <= length)


def mark_starts(seq_ends: Array, n_steps: int, size: int) -> Array:
    """For each of `size` steps and one more: 1 at a sequence's start, 2 at a dummy, else 0."""
    if isinstance(seq_ends, np.ndarray):
        marks = np.zeros(size + 1, np.int8)
        marks[0] = marks[seq_ends[:-1]] = 1
        marks[n_steps:] = 2
        return marks
    xp = namespace_of(seq_ends)
    steps = xp.cumulative_sum(xp.broadcast_to(xp.ones_like(seq_ends[:1]), (size + 1,))) - 1
    next_end = xp.take(seq_ends, xp.searchsorted(seq_ends[:-1] + 0, steps))  # Torch: contiguous
    starts = xp.astype((steps == 0) | (steps == next_end), xp.int8)
    return xp.where(steps >= n_steps, 2, starts)


def last_steps(seq_ends: Array) -> Array:
    """Of each sequence. Traced ones may be empty, and then get some other step."""
    return namespace_of(seq_ends).where(seq_ends > 0, seq_ends - 1, seq_ends)


def padded_steps(steps: Array, size: int) -> Array:
    """`size` step numbers: these, and then the last one over again."""
    return np.pad(steps, (0, size - len(steps)), "edge")


def padded_to_a_power(steps: Array) -> Array:
    return padded_steps(steps, 2 ** max((len(steps) - 1).bit_length(), 8))


def running_sums(xp: Any, scores: Array, marks: Array) -> Array:
    """From each sequence's start. Doubling is as accurate as a pairwise sum."""
    reaches_back = marks[:-1] == 0
    for level in range((scores.shape[0] - 1).bit_length()):
        scores = scores + xp.where(reaches_back, xp.roll(scores, 2**level), 0.0)
        reaches_back = reaches_back & xp.roll(reaches_back, 2**level)
    return scores
