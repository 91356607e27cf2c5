"""The multivariate Normal with a full covariance."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import COVARIANCE, REAL_VECTOR, Domain
from ..gaps import whiten
from ..registry import to_numpy
from .family import Family, Tabulator
from .floors import SpreadFloor
from .moments import Moments, per_weight
from .normal import LOG_SQRT_2PI, Normal


class MvNormal(Family):
    """Mean vector `mu` and covariance matrix `cov`.

    Missing coordinates are integrated out. With them, `fit_` is one step of EM.
    """

    domains: ClassVar[dict[str, Domain]] = {"mu": REAL_VECTOR, "cov": COVARIANCE}
    discrete = False
    mu: Array
    cov: Array

    def __init__(self, mu: Any = None, cov: Any = None) -> None:
        """As in Julia, `MvNormal(cov)` has a mean of zero."""
        if mu is None or cov is None:
            cov = COVARIANCE.accept(mu if cov is None else cov, "MvNormal's cov")
            mu = [0.0] * cov.shape[0]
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
        whitener, half_logdet = whiten(xp, self.cov)
        peak = (-half_logdet - mu.shape[-1] * LOG_SQRT_2PI)[:, None]
        halving = whitener * 0.5**0.5

        def complete(columns: Array) -> Array:
            return peak - backend.squared_distances(columns, mu, halving)

        def with_gaps(columns: Array) -> Array:
            gaps = backend.gaps(columns, mu, backend.matmul(whitener.mT, whitener))
            deviations, half_logdets = gaps.deviations()
            distances = backend.squared_distances(deviations, xp.zeros_like(mu), halving)
            # The joint density at the conditional mean, over the conditional density there.
            n_gaps = xp.sum(backend.floats(xp.isnan(columns)), axis=0)
            return peak - distances - half_logdets + n_gaps * LOG_SQRT_2PI

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            columns = backend.columns(obs)
            if not has_gaps:
                return complete(columns)
            if xp is np:  # whole steps are quicker
                partial_steps = np.flatnonzero(np.isnan(columns.sum(axis=0)))
                if 2 * len(partial_steps) > len(obs):
                    return with_gaps(columns)
                table = complete(columns)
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
        steps = np.flatnonzero(partly)
        if not 0 < 2 * len(steps) <= len(obs):
            return self._moments(backend, columns, weights, len(steps) > 0)
        whole = self._moments(backend, np.where(partly, 0, columns), weights * ~partly, False)
        some = columns.take(steps, 1), weights.take(steps, 1)
        return whole + self._moments(backend, *some, True)

    def _moments(self, backend: Backend, columns: Array, weights: Array, has_gaps: bool) -> Moments:
        xp, uncertainty = backend.xp, 0.0
        if has_gaps:
            whitener = whiten(xp, self.cov)[0]
            gaps = backend.gaps(columns, self.mu, backend.matmul(whitener.mT, whitener))
            columns, uncertainty = gaps.filled(weights)
        total = xp.sum(weights, axis=1, keepdims=True)
        if columns.ndim > 2:
            mean = per_weight(xp, backend.matmul(columns, weights[..., None])[..., 0], total)
        else:
            mean = per_weight(xp, backend.inner_sums(weights, columns), total)
        return Moments(total, mean, backend.outer_sums(columns, weights, mean) + uncertainty)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        cov = (scatter + scatter.mT) / (2 * total[..., None])
        return mean, floor.covariances(mean, cov, self.cov)

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        total, mean, scatter = statistics
        whitener, _ = whiten(np, self.cov)
        precision = whitener.mT @ whitener
        pull = np.matvec(precision, mean - self.mu)
        about_mu = total[..., None] * (pull[..., None] * pull[:, None, :] - precision)
        return total * pull, (precision @ scatter @ precision + about_mu) / 2

    def rand(self, rng: Any, n: int) -> Array:
        noise = rng.standard_normal((n, *self.step_shape))
        return to_numpy(self.mu) + noise @ np.linalg.cholesky(to_numpy(self.cov)).T

    def _mean_on(self, backend: Backend) -> Array:
        return self.mu

    def _var_on(self, backend: Backend) -> Array:
        return backend.xp.linalg.diagonal(self.cov)

    def _marginal(self, k: int) -> Any:
        return Normal.of(self.mu[k], self.cov[k, k] ** 0.5)
