"""The loops of `hmmkit_numpy.convolution`. Each row of their arrays is for one tile.

In a tile of B starts and B ends, start s and end t meet at entry B + t - s of its window.
"""

from math import inf

from hmmkit.backend import Array

from . import elementary
from .compiler import kernel, within
from .simd import load, maximum, minimum, splat, store, sum_lanes
from .stays import ratio


@kernel
def carry_starts(
    starts: Array, table: Array, totals: Array, rows: Array, offsets: Array, block: int, out: Array
) -> None:
    """The weight of each start, with all the densities from it up to `block`."""
    size = out.shape[1]
    for r in range(len(out)):
        row, source, since = rows[r], block - offsets[r], 0.0
        for between in range(source + 1, block):
            since += totals[row, between]
        for s in range(size - 1, -1, -1):
            since += table[row, source * size + s]
            out[r, s] = starts[row, source * size + s] + since


@kernel
def convolve_directly(weights: Array, windows: Array, is_best: bool, out: Array) -> None:
    size = out.shape[1]
    for r in range(len(out)):
        for t in range(0, size, 4):
            top, sums = splat(4, -inf), splat(4, 0.0)
            for s in range(size):
                top = maximum(load(4, windows, r, size + t - s) + weights[r, s], top)
            if not is_best:
                for s in range(size):
                    sums += ratio(load(4, windows, r, size + t - s) + weights[r, s] - top)
                top += elementary.log(sums)
            store(out, r, t, top)


@within
def _best_start(weights: Array, window: Array, t: int, a: int, b: int) -> int:
    size, best, chosen = len(weights), -inf, a
    for s in range(min(a, b), max(a, b) + 1):
        if weights[s] + window[size + t - s] > best:
            best, chosen = weights[s] + window[size + t - s], s
    return chosen


@kernel
def maximize_by_halving(weights: Array, windows: Array, chosen: Array, out: Array) -> None:
    """Under a concave or convex window, an end's best start lies between its neighbours'."""
    size = out.shape[1]
    for r in range(len(out)):
        own, window, gap = weights[r], windows[r], size // 2
        chosen[0] = _best_start(own, window, 0, 0, size - 1)
        chosen[size] = _best_start(own, window, size - 1, 0, size - 1)
        while gap:
            for t in range(gap, size, 2 * gap):
                chosen[t] = _best_start(own, window, t, chosen[t - gap], chosen[t + gap])
            gap //= 2
        for t in range(size):
            out[r, t] = own[chosen[t]] + window[size + t - chosen[t]]


@kernel
def add_logs(logs: Array, rows: Array, is_best: bool, out: Array) -> None:
    for r in range(len(logs)):
        for t in range(0, logs.shape[1], 4):
            a, b = load(4, logs, r, t), load(4, out, rows[r], t)
            top = maximum(a, b)
            if not is_best:
                top += elementary.log1p(ratio(minimum(a, b) - top))
            store(out, rows[r], t, top)


@kernel
def count_directly(
    weights: Array, ends: Array, windows: Array, by_start: Array, by_end: Array, by_length: Array
) -> None:
    """Add the probability of each stay to those of its start, its end and its length."""
    size = weights.shape[1]
    for r in range(len(weights)):
        for s in range(size):
            sums = splat(4, 0.0)
            for t in range(0, size, 4):
                d = size + t - s
                four = elementary.exp(load(4, windows, r, d) + load(4, ends, r, t) + weights[r, s])
                store(by_end, r, t, load(4, by_end, r, t) + four)
                store(by_length, r, d, load(4, by_length, r, d) + four)
                sums += four
            by_start[r, s] = sum_lanes(sums)


@kernel
def cover(
    by_start: Array,
    by_end: Array,
    rows: Array,
    offsets: Array,
    block: int,
    steps: Array,
    blocks: Array,
) -> None:
    """Add each stay's probability to the steps that it covers, or to whole `blocks` of them."""
    size = by_start.shape[1]
    for r in range(len(by_start)):
        row, source, begun, unended = rows[r], block - offsets[r], 0.0, 0.0
        for k in range(size):
            begun, unended = begun + by_start[r, k], unended + by_end[r, size - 1 - k]
            steps[row, source * size + k] += begun
            steps[row, (block + 1) * size - 1 - k] += unended
        for between in range(source + 1, block):
            blocks[row, between] += begun
