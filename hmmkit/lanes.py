"""How the portable recursions batch their work: all the data, end to end, cut into equal lanes."""

import math

import numpy as np

from .backend import Array, Backend

# Cutting inside sequences multiplies the work by the number of states, to shorten the scan.
MAX_STATES_TO_CUT = 16
MIN_LANE_STEPS = 32


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(math.log2(at_least)), 0)


class Lanes:
    """Folds `(T, ...)` into `(length, count, ...)`, padded with dummy sequences of one step.

    Both sizes are rounded up, so that a backend that compiles its scans meets few shapes.
    """

    def __init__(self, backend: Backend, seq_ends: Array, n_states: int) -> None:
        self.backend, self.xp, self.seq_ends = backend, backend.xp, seq_ends
        self.n_steps = n_steps = int(seq_ends[-1])
        self.lengths = np.diff(seq_ends, prepend=0)
        longest = int(self.lengths.max())

        length = max(math.sqrt(n_steps), MIN_LANE_STEPS, n_steps * n_states**2 / 2**22)
        if longest > 2 * length and n_states <= MAX_STATES_TO_CUT:
            length = max(length, n_steps * n_states**3 / 2**22)
        else:
            length = max(length, longest)
        self.length = _power_of_two(length if n_steps > 2 * length else n_steps)
        self.count = _power_of_two(n_steps / self.length)
        self.all_restart = longest <= self.length

        size = self.length * self.count
        breaks = np.arange(size + 1) >= n_steps
        breaks[seq_ends] = breaks[0] = True
        self.breaks = self._fold_flags(breaks[:-1])  # where a sequence starts, or a dummy
        self.ends = self._fold_flags(breaks[1:])
        self.starts = self._fold_flags(breaks[:-1] & (np.arange(size) < n_steps))
        self.identity = backend.asarray(np.eye(n_states))

    def _fold_flags(self, flags: Array) -> Array:
        return self.backend.asarray(flags.reshape(self.count, self.length).T.copy())

    def fold(self, rows: Array) -> Array:
        xp = self.xp
        padding = (self.length * self.count - self.n_steps, rows.shape[1])
        rows = xp.concat([rows, xp.broadcast_to(xp.zeros_like(rows[:1, :]), padding)])
        return xp.permute_dims(xp.reshape(rows, (self.count, self.length, -1)), (1, 0, 2))

    def unfold(self, folded: Array) -> Array:
        xp = self.xp
        in_order = xp.permute_dims(folded, (1, 0, *range(2, folded.ndim)))
        return xp.reshape(in_order, (-1, *folded.shape[2:]))[: self.n_steps, ...]

    def following(self, folded: Array) -> Array:
        """Each step's row replaced by that of the step after it."""
        return self.xp.concat([folded[1:, ...], self.xp.roll(folded[:1, ...], -1, axis=1)])

    def sum_by_sequence(self, folded: Array) -> Array:
        """By doubling: as accurate as a pairwise sum, and the same bits in every run."""
        xp = self.xp
        sums = self.unfold(folded)
        starts = np.repeat(self.seq_ends - self.lengths, self.lengths)
        positions = self.backend.asarray(np.arange(self.n_steps) - starts)
        for level in range(int(self.lengths.max() - 1).bit_length()):
            sums = sums + xp.where(positions >= 2**level, xp.roll(sums, 2**level), 0.0)
        return self.backend.take(sums, self.seq_ends - 1)
