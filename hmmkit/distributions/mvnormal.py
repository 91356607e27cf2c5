"""The multivariate Normal with a full covariance."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import COVARIANCE, REAL_VECTOR, Domain
from ..registry import peek, to_numpy
from .family import Family, Tabulator
from .floors import SpreadFloor
from .moments import Moments, per_weight
from .normal import LOG_SQRT_2PI


def _whiten(xp: Any, cov: Array) -> tuple[Array, Array]:
    """The inverse of the Cholesky factor, and half the log-determinant of `cov`."""
    root = xp.linalg.cholesky((cov + cov.mT) / 2)
    spreads = xp.linalg.diagonal(root)
    # With a unit diagonal, the inverse does not depend on the units of the coordinates.
    inverse = xp.linalg.inv(root / spreads[..., None]) / spreads[..., None, :]
    return inverse, xp.sum(xp.log(spreads), axis=-1)


class _Gaps:
    """Each state's distribution of the missing coordinates, given the observed ones.

    It takes one small inverse for each distinct pattern of gaps: with P the precision, the
    missing block has covariance inv(P[m, m]) and mean -inv(P[m, m]) @ P[m, o] @ deviations[o].
    """

    def __init__(self, backend: Backend, columns: Array, mu: Array, whitener: Array) -> None:
        self.backend, xp = backend, backend.xp
        self.missing = missing = xp.isnan(columns)
        patterns, self.which, n_most = self._distinct(missing.T)
        order = xp.argsort(xp.astype(~patterns, xp.int8), axis=1, stable=True)[:, :n_most]
        real = xp.take_along_axis(patterns, order, axis=1)  # patterns with fewer gaps are padded
        coordinates = backend.asarray(np.arange(columns.shape[0]))
        self.pick = backend.floats((order[..., None] == coordinates) & real[..., None])

        precision = whitener.mT @ whitener
        padding = backend.floats(~real)[..., None] * backend.floats(np.eye(n_most))
        inverse_root, half_logdet = _whiten(
            xp, self.pick @ precision[:, None, ...] @ self.pick.mT + padding
        )
        self.cov = inverse_root.mT @ inverse_root  # (N, patterns, gaps, gaps)
        # The joint density at the conditional mean, over the conditional density there.
        n_gaps = xp.sum(backend.floats(missing), axis=0)
        self.log_ratio = n_gaps * LOG_SQRT_2PI - backend.take(half_logdet, self.which, axis=1)

        known = xp.where(missing, 0.0, xp.where(missing, 0.0, columns) - mu[..., None])
        places = backend.take(order, self.which).T[None, ...]
        pull = self._gather(precision @ known, places) * backend.floats(
            backend.take(real, self.which).T
        )
        gains = backend.take(xp.permute_dims(self.cov, (0, 2, 3, 1)), self.which, axis=3)
        means = -xp.sum(gains * pull[:, None, ...], axis=2)
        rank = xp.cumulative_sum(xp.astype(missing, order.dtype), axis=0) - 1
        rank = xp.where(missing, rank, 0)[None, ...]
        self.deviations = xp.where(missing, self._gather(means, rank), known)

    def _distinct(self, missing: Array) -> tuple[Array, Array, int]:
        host = peek(missing)
        if host is None:  # then each step counts as a pattern of its own
            return missing, self.backend.asarray(np.arange(missing.shape[0])), missing.shape[1]
        keys = np.ascontiguousarray(np.packbits(host, axis=1))
        keys = keys[:, 0] if keys.shape[1] == 1 else keys.view(f"V{keys.shape[1]}")[:, 0]
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        n_most = max(int(host[firsts].sum(axis=1).max()), 1)
        return self.backend.asarray(host[firsts]), self.backend.asarray(which), n_most

    def _gather(self, values: Array, rows: Array) -> Array:
        xp = self.backend.xp
        rows = xp.broadcast_to(rows, (values.shape[0], *rows.shape[1:]))
        return xp.take_along_axis(values, rows, axis=1)

    def scatter(self, weights: Array) -> Array:
        """The weighted sum of the conditional covariances, (N, D, D)."""
        xp, (n_patterns, _, n_coordinates) = self.backend.xp, self.pick.shape
        totals = self.backend.bin_sums(weights, self.which, n_patterns)
        halves = (self.cov * totals[..., None, None]) @ self.pick
        flat = xp.reshape(halves, (halves.shape[0], -1, n_coordinates))
        return xp.reshape(self.pick, (-1, n_coordinates)).T @ flat


class MvNormal(Family):
    """Mean vector `mu` and covariance matrix `cov`.

    Missing coordinates are integrated out. With them, `fit_` is one step of EM.
    """

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL_VECTOR, "cov": COVARIANCE}
    mu: Array
    cov: Array

    def __init__(self, mu: Any, cov: Any) -> None:
        super().__init__(mu, cov)
        if self.mu.shape[0] != self.cov.shape[0]:
            raise ValueError(
                f"MvNormal's mu has {self.mu.shape[0]} entries, but cov has shape "
                f"{tuple(self.cov.shape)}."
            )

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (self.mu.shape[-1],)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp, mu = backend.xp, self.mu
        whitener, half_logdet = _whiten(xp, self.cov)
        peak = (-half_logdet - mu.shape[-1] * LOG_SQRT_2PI)[:, None]

        def complete(columns: Array) -> Array:
            return peak - 0.5 * backend.squared_distances(columns, mu, whitener)

        def with_gaps(columns: Array) -> Array:
            gaps = _Gaps(backend, columns, mu, whitener)
            distances = backend.squared_distances(gaps.deviations, xp.zeros_like(mu), whitener)
            return peak - 0.5 * distances + gaps.log_ratio

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            columns = backend.columns(obs)
            if not has_gaps:
                return complete(columns)
            if xp is np:  # most steps are whole, and those are far quicker
                table, partial_steps = (
                    complete(columns),
                    np.flatnonzero(np.isnan(columns.sum(axis=0))),
                )
                if len(partial_steps):
                    table[:, partial_steps] = with_gaps(columns.take(partial_steps, 1))
                return table
            branches = (partial(branch, columns) for branch in (with_gaps, complete))
            return backend.if_any(xp.isnan(columns), *branches)

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        xp = backend.xp
        columns = backend.columns(obs)
        if not has_gaps or xp is not np:
            return self._moments(backend, columns, weights, has_gaps)
        partly = np.isnan(columns.sum(axis=0))
        whole = self._moments(backend, np.where(partly, 0, columns), weights * ~partly, False)
        if not partly.any():
            return whole
        some = columns.compress(partly, 1), weights.compress(partly, 1)
        return whole + self._moments(backend, *some, True)

    def _moments(self, backend: Backend, columns: Array, weights: Array, has_gaps: bool) -> Moments:
        xp, uncertainty = backend.xp, 0.0
        if has_gaps:
            gaps = _Gaps(backend, columns, self.mu, _whiten(xp, self.cov)[0])
            columns = xp.where(gaps.missing, gaps.deviations + self.mu[..., None], columns)
            uncertainty = gaps.scatter(weights)
        total = xp.sum(weights, axis=1, keepdims=True)
        if columns.ndim > 2:
            mean = per_weight(xp, (columns @ weights[..., None])[..., 0], total)
        else:
            mean = per_weight(xp, backend.inner_sums(weights, columns), total)
        return Moments(total, mean, backend.outer_sums(columns, weights, mean) + uncertainty)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        cov = (scatter + scatter.mT) / (2 * total[..., None])
        return mean, floor.covariances(mean, cov, self.cov)

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        whitener, _ = _whiten(np, self.cov)
        precision = whitener.mT @ whitener
        pull = np.matvec(precision, mean - self.mu)
        about_mu = total[..., None] * (pull[..., None] * pull[:, None, :] - precision)
        return total * pull, (precision @ scatter @ precision + about_mu) / 2

    def rand(self, rng: Any, n: int) -> Array:
        noise = rng.standard_normal((n, *self.step_shape))
        return to_numpy(self.mu) + noise @ np.linalg.cholesky(to_numpy(self.cov)).T
