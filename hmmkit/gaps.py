"""Normal vectors with missing coordinates: the distribution of those, given the observed ones.

With P the precision, the missing block has covariance inv(P[m, m]), and its deviations from the
center have mean -inv(P[m, m]) @ P[m, o] @ deviations[o].
"""

from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .registry import owner, peek


def whiten(xp: Any, cov: Array) -> Arrays:
    """The inverse of the Cholesky factor, and half the log-determinant of `cov`."""
    return (owner(cov) or Backend).whiten(xp, cov)


class Gaps:
    """For (D, T) columns under each of N states. It takes one inverse for each pattern of gaps."""

    def __init__(self, backend: Backend, columns: Array, mu: Array, precision: Array) -> None:
        self.backend, self.columns, self.mu, xp = backend, columns, mu, backend.xp
        self.missing = missing = xp.isnan(columns)
        patterns, self.which, n_most = self._distinct(missing.T)
        order = xp.argsort(xp.astype(~patterns, xp.int8), axis=1, stable=True)[:, :n_most]
        real = xp.take_along_axis(patterns, order, axis=1)  # patterns with fewer gaps are padded
        coordinates = backend.asarray(np.arange(columns.shape[0]))
        self.pick = backend.floats((order[..., None] == coordinates) & real[..., None])

        padding = backend.floats(~real)[..., None] * backend.floats(np.eye(n_most))
        block = backend.matmul(backend.matmul(self.pick, precision[:, None, ...]), self.pick.mT)
        inverse_root, half_logdet = whiten(xp, block + padding)
        self.cov = backend.matmul(inverse_root.mT, inverse_root)  # (N, patterns, gaps, gaps)
        self.half_logdets = backend.take(half_logdet, self.which, axis=1)

        known = xp.where(missing, 0.0, xp.where(missing, 0.0, columns) - mu[..., None])
        places = backend.take(order, self.which).T[None, ...]
        pull = self._gather(backend.matmul(precision, known), places) * backend.floats(
            backend.take(real, self.which).T
        )
        gains = backend.take(xp.permute_dims(self.cov, (0, 2, 3, 1)), self.which, axis=3)
        means = -xp.sum(gains * pull[:, None, ...], axis=2)
        rank = xp.cumulative_sum(xp.astype(missing, order.dtype), axis=0) - 1
        rank = xp.where(missing, rank, 0)[None, ...]
        self._deviations = xp.where(missing, self._gather(means, rank), known)

    def _distinct(self, missing: Array) -> tuple[Array, Array, int]:
        values = peek(self.columns)  # unlike `missing`, a fit has read these back already
        if values is None:  # then each step counts as a pattern of its own
            return missing, self.backend.asarray(np.arange(missing.shape[0])), missing.shape[1]
        host = np.isnan(values).T
        keys = np.ascontiguousarray(np.packbits(host, axis=1))
        keys = keys[:, 0] if keys.shape[1] == 1 else keys.view(f"V{keys.shape[1]}")[:, 0]
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        n_most = max(int(host[firsts].sum(axis=1).max()), 1)
        return self.backend.asarray(host[firsts]), self.backend.asarray(which), n_most

    def _gather(self, values: Array, rows: Array) -> Array:
        xp = self.backend.xp
        rows = xp.broadcast_to(rows, (values.shape[0], *rows.shape[1:]))
        return xp.take_along_axis(values, rows, axis=1)

    def deviations(self) -> tuple[Array, Array]:
        """From `mu`, (N, D, T), with their means in the gaps; and half of each log det P[m, m]."""
        return self._deviations, self.half_logdets

    def filled(self, weights: Array) -> tuple[Array, Array]:
        """The columns with those means; and the weighted sum of the covariances, (N, D, D)."""
        xp, (n_patterns, _, n_coordinates) = self.backend.xp, self.pick.shape
        totals = self.backend.bin_sums(weights, self.which, n_patterns)
        halves = self.backend.matmul(self.cov * totals[..., None, None], self.pick)
        flat = xp.reshape(halves, (halves.shape[0], -1, n_coordinates))
        filled = xp.where(self.missing, self._deviations + self.mu[..., None], self.columns)
        return filled, self.backend.matmul(xp.reshape(self.pick, (-1, n_coordinates)).T, flat)
