"""The kernel for missing coordinates, behind the interface of the portable `Gaps`."""

import numpy as np

from hmmkit.backend import Array
from hmmkit.gaps import Gaps

from .kernels import gaps
from .memory import doubles, recycled


def _in_fours(array: Array) -> Array:
    """From (N, ..., D) to (groups, ..., 4 * D). The last state fills up its group."""
    padded = doubles(array).take(np.arange(-(-len(array) // 4) * 4), 0, None, "clip")
    groups = np.moveaxis(padded.reshape(-1, 4, *array.shape[1:]), 1, -1)
    return doubles(groups.reshape(*groups.shape[:-2], -1))


class KernelGaps(Gaps):
    def __init__(self, columns: Array, mu: Array, precision: Array) -> None:
        self.columns, self.mu, self.precision = doubles(columns), mu, precision

    def _fill(self, origin: Array, weights: Array, halves: Array) -> tuple[Array, Array]:
        (n_states, size), columns = self.mu.shape, self.columns
        filled = recycled(n_states * size, columns.shape[1]).reshape(n_states, size, -1)
        np.subtract(columns, origin[..., None], out=filled)
        mu, precision, base = map(_in_fours, (self.mu, self.precision, self.mu - origin))
        room = np.zeros(size, np.int64), np.empty((size, 4 * size)), np.empty((3, 4 * size))
        scatter = np.zeros(precision.shape)
        for k in range(len(mu)):
            four = slice(4 * k, 4 * k + 4)
            given = columns, mu[k], precision[k], base[k], weights[four]
            gaps.fill(*given, room, filled[four], halves[four], scatter[k])
        by_state = scatter.reshape(-1, size, size, 4).transpose(0, 3, 1, 2)
        return filled, by_state.reshape(-1, size, size)[:n_states]

    def deviations(self) -> tuple[Array, Array]:
        halves = recycled(len(self.mu), self.columns.shape[1])
        return self._fill(self.mu, np.empty((0, 0)), halves)[0], halves

    def filled(self, weights: Array) -> tuple[Array, Array]:
        return self._fill(0 * self.mu, doubles(weights), np.empty((0, 0)))
