"""How a problem is cut up for the GPU. These sizes are reasoned for an H100, and not measured."""

from typing import NamedTuple

import numpy as np
from triton import cdiv, next_power_of_2

from hmmkit.backend import Array

MAX_STATES = 4096  # a message must fit in one program's registers


class Tuning(NamedTuple):
    chunk: int = 256  # steps; most chains forget their start within one or two such
    turns: int = 3  # of all chunks, before those that are still stale are repaired in runs
    run: int = 32  # stale chunks; a longer run takes transfers rather than go in order
    mixed_states: int = 128  # with more, one chunk's transfers would fill most of the device
    threads: int = 2**14  # enough to keep the device busy
    warp: int = 32
    values: int = 32  # that a thread holds of the largest array


class Plan(NamedTuple):
    """It is constant under `jit`, so every launch is fixed before any result is known."""

    n_steps: int
    n_states: int
    length: int  # of a chunk
    turns: int
    repairs: bool  # whether the turns may leave chunks stale
    longest_run: int  # of stale chunks that go in order; longer ones take transfers
    tuning: Tuning

    @property
    def n_chunks(self) -> int:
        return int(cdiv(self.n_steps, self.length))

    @property
    def transfers(self) -> bool:
        return self.longest_run < self.n_chunks

    @property
    def width(self) -> int:
        return max(int(next_power_of_2(self.n_states)), 2)

    @property
    def warps(self) -> int:
        return min(max(self.width // 32, 1), 8)

    @property
    def lanes(self) -> int:
        """Few states share a warp. With many, lanes share the matrix as it streams from cache."""
        return max(self.tuning.warp // self.width, 4 if 64 < self.width <= 512 else 1)

    def fitting(self, per_row: int, warps: int = 4) -> int:
        """How many rows of this size a program can hold."""
        return max(warps * self.tuning.warp * self.tuning.values // per_row, 1)

    @property
    def tile(self) -> int:
        """The rows of a matrix that are taken at once."""
        return min(self.fitting(self.lanes * self.width, self.warps), self.width)


def plan_chunks(n_steps: int, n_states: int, seq_ends: Array, tuning: Tuning) -> Plan:
    longest, equal = n_steps, False
    if isinstance(seq_ends, np.ndarray):
        longest = int(np.diff(seq_ends, prepend=0).max())
        equal = longest * len(seq_ends) == n_steps
    # With this many steps in a chunk, transfer matrices take no more room than the table.
    length = max(tuning.chunk, n_states)
    if equal and (longest <= length or len(seq_ends) * n_states >= tuning.threads):
        return Plan(n_steps, n_states, longest, 0, False, len(seq_ends), tuning)
    length = min(length, n_steps)
    n_chunks = int(cdiv(n_steps, length))
    needed = min(int(cdiv(longest - 1, length)), n_chunks - 1)  # turns, if nothing is forgotten
    # Transfers do N times the work so that chunks need not wait in line, which must be a long one.
    run = min(tuning.run, 2 * n_states)
    if n_states > tuning.mixed_states or needed - tuning.turns <= run:
        run = n_chunks
    turns = min(needed, tuning.turns)
    return Plan(n_steps, n_states, length, turns, needed > turns, run, tuning)
