"""The missing coordinates of Normal vectors, for four states at a time; see `hmmkit.gaps`."""

from typing import Any

from hmmkit.backend import Array

from .compiler import kernel, within
from .elementary import log
from .simd import load, splat, store


@within
def _invert(precision: Array, gaps: Array, count: int, inverse: Array) -> Any:
    """That of the block for these gaps, by Gauss and Jordan. Returns its log-determinant."""
    logdet = splat(4, 0.0)
    for a in range(count):
        for b in range(count):
            store(inverse, a, 4 * b, load(4, precision, gaps[a], 4 * gaps[b]))
    for a in range(count):
        pivot = load(4, inverse, a, 4 * a)
        logdet, scale = logdet + log(pivot), 1.0 / pivot
        store(inverse, a, 4 * a, splat(4, 1.0))
        for b in range(0, 4 * count, 4):
            store(inverse, a, b, load(4, inverse, a, b) * scale)
        for row in range(count):
            if row != a:
                factor = load(4, inverse, row, 4 * a)
                store(inverse, row, 4 * a, splat(4, 0.0))
                for b in range(0, 4 * count, 4):
                    reduced = load(4, inverse, row, b) - factor * load(4, inverse, a, b)
                    store(inverse, row, b, reduced)
    return logdet


@kernel
def fill(
    columns: Array,
    mu: Array,
    precision: Array,
    base: Array,
    weights: Array,
    room: Any,
    filled: Array,
    halves: Array,
    scatter: Array,
) -> None:
    """Put the mean deviation of each gap, plus `base`, into `filled`, (states, D, T).

    `mu`, `base` and the rows of `precision` and `scatter` hold four states for each coordinate.
    If `weights` has rows, the covariances are added to `scatter`; or else `halves` gets half of
    each log-determinant.
    """
    (n_coordinates, n_steps), (gaps, inverse, rows) = columns.shape, room
    known, pull, lanes = rows[0], rows[1], rows[2]
    before, logdet = 0, splat(4, 0.0)
    for t in range(n_steps):
        count, is_same = 0, True
        for d in range(n_coordinates):
            store(known, 0, 4 * d, columns[d, t] - load(4, mu, 0, 4 * d))
            if columns[d, t] != columns[d, t]:
                store(known, 0, 4 * d, splat(4, 0.0))
                is_same &= gaps[count] == d
                gaps[count], count = d, count + 1
        if count != before or not is_same:
            before, logdet = count, _invert(precision, gaps, count, inverse)

        for a in range(count):
            total = splat(4, 0.0)
            for d in range(0, 4 * n_coordinates, 4):
                total += load(4, precision, gaps[a], d) * load(4, known, 0, d)
            store(pull, 0, 4 * a, total)
        for a in range(count):
            total = splat(4, 0.0)
            for b in range(0, 4 * count, 4):
                total += load(4, inverse, a, b) * load(4, pull, 0, b)
            store(lanes, 0, 0, load(4, base, 0, 4 * gaps[a]) - total)
            for i in range(len(filled)):
                filled[i, gaps[a], t] = lanes[i]

        store(lanes, 0, 0, 0.5 * logdet)
        for i in range(len(halves)):
            halves[i, t] = lanes[i]
        for i in range(len(weights)):
            lanes[i] = weights[i, t]
        for a in range(count if len(weights) else 0):
            for b in range(count):
                added = load(4, lanes, 0, 0) * load(4, inverse, a, 4 * b)
                store(scatter, gaps[a], 4 * gaps[b], load(4, scatter, gaps[a], 4 * gaps[b]) + added)
