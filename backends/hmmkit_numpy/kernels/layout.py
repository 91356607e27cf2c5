"""Between time order and lanes."""

from hmmkit.backend import Array

from .compiler import kernel

# What `breaks` says of a slot.
CONTINUES = 0.0
STARTS = 1.0  # the first step of a sequence
PADS = 2.0  # past the end: a dummy sequence of one step, whose results are dropped


@kernel
def assign_slots(
    lane_starts: Array, stop: int, seq_ends: Array, steps: Array, breaks: Array
) -> None:
    """Fill in the step of each slot, and `breaks`, which looks one step past each lane's end."""
    width = len(lane_starts)
    length = len(steps) // width
    for t in range(length):
        for lane in range(width):
            steps[t * width + lane] = min(lane_starts[lane] + t, stop - 1)
    for slot in range(len(breaks)):
        breaks[slot] = CONTINUES
    sequence = 0
    for lane in range(width):
        start = lane_starts[lane]
        if start == 0:
            breaks[lane] = STARTS
        while sequence < len(seq_ends) and seq_ends[sequence] < start:
            sequence += 1
        for ended in range(sequence, len(seq_ends)):
            if seq_ends[ended] > start + length:
                break
            breaks[(seq_ends[ended] - start) * width + lane] = STARTS
        for t in range(max(stop - start, 0), length + 1):
            breaks[t * width + lane] = PADS


@kernel
def sum_by_sequence(
    values: Array, width: int, start: int, stop: int, seq_ends: Array, sums: Array
) -> None:
    """Total the `values` of the steps from `start` to `stop` for each sequence that they touch."""
    length = len(values) // width
    lane, t, step = 0, 0, start
    for sequence in range(len(sums)):
        end = min(seq_ends[sequence], stop)
        total = 0.0
        while step < end:
            count = min(end - step, length - t)
            part = 0.0
            for k in range(t, t + count):
                part += values[k * width + lane]
            total += part
            step += count
            t += count
            if t == length:
                lane, t = lane + 1, 0
        sums[sequence] = total


@kernel
def to_time_order(values: Array, first_slot: int, n_slots: int, width: int, out: Array) -> None:
    """Copy `(state, slot)` values to `(step, state)`, as many steps as `out` has."""
    length = n_slots // width
    n_steps, n_states = out.shape
    tile = max(1024 // (n_states * width), 8)  # steps, so that what is read stays in the L1 cache
    for first in range(0, length, tile):
        for lane in range(width):
            last = min(first + tile, length, n_steps - lane * length)
            for i in range(n_states):
                for t in range(first, last):
                    out[max(lane * length + t, 0), i] = values[i, max(first_slot + t * width + lane, 0)]
