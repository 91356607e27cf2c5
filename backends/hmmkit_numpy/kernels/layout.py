"""Between time order and lanes."""

from hmmkit.backend import Array

from .compiler import kernel
from .simd import copy_transposed, load_column, splat, store

# What `breaks` says of a slot.
CONTINUES = 0.0
STARTS = 1.0  # the first step of a sequence
PADS = 2.0  # past the end: a dummy sequence of one step, whose results are dropped


@kernel
def assign_slots(lane_starts: Array, stop: int, bounds: Array, steps: Array, breaks: Array) -> None:
    """Fill in the step of each slot, and `breaks`, which looks one step past each lane's end.

    `bounds` holds the steps where a sequence starts or the data end, at least those in the lanes.
    """
    width = len(lane_starts)
    length = len(steps) // width
    for lane in range(width):
        steps[lane] = lane_starts[lane]
    for slot in range(0, len(steps) - width, 4):
        for k in range(4):
            steps[max(slot + width + k, 0)] = steps[max(slot + k, 0)] + 1
    for slot in range(0, len(breaks), 4):
        store(breaks, 0, slot, splat(4, CONTINUES))
    sequence = 0
    for lane in range(width):
        start = lane_starts[lane]
        while sequence < len(bounds) and bounds[sequence] < start:
            sequence += 1
        for ended in range(sequence, len(bounds)):
            if bounds[ended] > start + length:
                break
            breaks[(bounds[ended] - start) * width + lane] = STARTS
        for t in range(max(stop - start, 0), length + 1):
            breaks[t * width + lane] = PADS
            if t < length:
                steps[t * width + lane] = stop - 1


@kernel
def write_marginals(values: Array, first_slot: int, length: int, width: int, out: Array) -> None:
    """Copy `(state, slot)` values to `(step, state)`, as many steps as `out` has."""
    n_steps, n_states = out.shape
    tile = max(2048 // (n_states * width), 16)  # steps, so that what is read stays in cache
    for first in range(0, length, tile):
        for lane in range(0, width, 4):
            stop = min(first + tile, length)
            # Four lanes and four states at a time, as far as all four have real steps.
            whole = max(min(stop, n_steps - (lane + 3) * length), first) if n_states >= 4 else first
            for t in range(first, whole):
                step, slot = lane * length + t, first_slot + t * width + lane
                steps = (step, step + length, step + 2 * length, step + 3 * length)
                for start in range(0, n_states, 4):
                    i = min(start, n_states - 4)
                    copy_transposed(values, (i, i + 1, i + 2, i + 3), slot, out, steps, i)
            for own in range(lane, lane + 4):
                for t in range(whole, min(stop, n_steps - own * length)):
                    step, slot = own * length + t, first_slot + t * width + own
                    for i in range(0, n_states - 1, 2):
                        store(out, step, i, load_column(2, values, i, slot))
                    store(out, step, n_states - 1, load_column(1, values, n_states - 1, slot))


@kernel
def take_transposed(rows: Array, steps: Array, columns: Array) -> None:
    """`columns[...] = rows[steps].T`, for at least four of each."""
    size, n_steps = columns.shape
    for first in range(0, n_steps, 4):
        t = min(first, n_steps - 4)
        four = (steps[t], steps[t + 1], steps[t + 2], steps[t + 3])
        for start in range(0, size, 4):
            d = min(start, size - 4)
            copy_transposed(rows, four, d, columns, (d, d + 1, d + 2, d + 3), t)


@kernel
def write_rows(values: Array, first_slot: int, length: int, width: int, out: Array) -> None:
    """Like `write_marginals`, to `(state, step)`."""
    for i in range(len(out)):
        write_path(values[i, first_slot:], length, width, out[i])


@kernel
def write_path(values: Array, length: int, width: int, out: Array) -> None:
    for first in range(0, length, 128):
        for lane in range(width):
            for t in range(first, min(first + 128, length, len(out) - lane * length)):
                out[max(lane * length + t, 0)] = values[max(t * width + lane, 0)]
