"""Emissions that are a linear function of their controls, plus Normal noise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, Stretch, as_array
from ..distributions.family import Family, Tabulator, refuse_vector
from ..distributions.floors import SpreadFloor
from ..distributions.moments import Moments, Statistics, per_weight
from ..distributions.normal import LOG_SQRT_2PI, Normal
from ..domains import POSITIVE, REAL, REAL_VECTOR, Domain, require
from ..emissions import Emissions
from ..errors import gathering_notices
from ..registry import namespace_of, peek, public, to_numpy
from ..selection import following

MAX_FUSED = 12  # controls; past this, a matrix product is faster than one loop


def _logdensity(xp: Any, residual: Array, *arrays: Array) -> Array:
    *pairs, offset, scale, peak = arrays
    for control, coefficient in zip(pairs, pairs[len(pairs) // 2 :]):
        residual = residual - control * coefficient
    z = (residual - offset) * scale
    return peak - z * z


class Regression(Family):
    """Its stack reads each step as one vector: the observation, and then the controls."""

    coeffs: Array
    sigma: Array

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (1 + np.shape(self.coeffs)[-1],)

    def _offsets(self, xp: Any) -> Array:
        return xp.zeros_like(self.sigma)

    def covariates(self, control_seq: Any) -> Array:
        name, size = type(self).__name__, np.shape(self.coeffs)[-1]
        if control_seq is None:
            raise TypeError(
                f"{name} needs a control_seq. Of the ready-made models, only a "
                "ControlledEmissionHMM passes the controls on to its distributions."
            )
        controls = as_array(control_seq, "control_seq")
        controls = controls[:, None] if controls.ndim == 1 else controls
        if tuple(controls.shape[1:]) != (size,):
            raise ValueError(
                f"Each step of control_seq has shape {tuple(controls.shape[1:])}, but {name} has "
                f"{size} coefficients."
            )
        return controls

    def mean(self, control_seq: Any = None) -> Array:
        """(T,): the mean under each of (T, K) controls. It is NaN where a control is missing."""
        controls = self.covariates(control_seq)
        backend = following(self, controls)
        means = backend.matmul(backend.floats(controls), backend.floats(self.coeffs)[:, None])[:, 0]
        return means + backend.floats(getattr(self, "intercept", 0.0))

    def std(self, control_seq: Any = None) -> Array:
        """`sigma`, or with (T, K) controls its value at each step."""
        return self.sigma if control_seq is None else 0 * self.mean(control_seq) + self.sigma

    def var(self, control_seq: Any = None) -> Array:
        """The square of `std`."""
        return self.std(control_seq) ** 2

    def given(self, control_seq: Any) -> Normal:
        """The distribution at each step."""
        return Normal(self.mean(control_seq), self.sigma)

    def _of_each(self, method: Callable[[Normal], Array], control_seq: Any) -> Array:
        """NaN where a control is missing."""
        means = self.mean(control_seq)
        xp = namespace_of(means)
        found = method(Normal(xp.where(xp.isnan(means), 0.0, means), self.sigma))
        backend = following(found)
        return backend.xp.where(backend.asarray(xp.isnan(means)), np.nan, found)

    def _residuals(self, backend: Backend, columns: Array) -> Array:
        signs = backend.xp.concat([backend.xp.ones_like(self.sigma[:, None]), -self.coeffs], axis=1)
        return backend.matmul(signs, columns) - self._offsets(backend.xp)[:, None]

    def tabulator(self, backend: Backend) -> Tabulator:
        xp, coeffs = backend.xp, backend.xp.unstack(self.coeffs, axis=1)
        peak, scale = -LOG_SQRT_2PI - xp.log(self.sigma), 0.5**0.5 / self.sigma
        constants = (*coeffs, self._offsets(xp), scale, peak)

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            if len(coeffs) <= MAX_FUSED:
                return backend.tabulate(_logdensity, xp.unstack(backend.columns(obs)), constants)
            return peak[:, None] - (self._residuals(backend, obs.T) * scale[:, None]) ** 2

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Moments:
        """Of the residual and then the controls."""
        xp, columns = backend.xp, backend.columns(obs)
        sums = [backend.power_sums(row, weights, 0 * self.sigma) for row in xp.unstack(columns)]
        total = sums[0][0][:, None]
        means = per_weight(xp, xp.stack([first for _, first, _ in sums], axis=1), total)
        about_means = backend.outer_sums(columns, weights, means)
        identity = backend.floats(np.eye(means.shape[1]))
        slopes = xp.concat([0 * total, self.coeffs], axis=1)
        basis = identity - identity[0, :, None] * slopes[:, None, :]
        scatter = backend.matmul(backend.matmul(basis, about_means), basis.mT)
        sizes = xp.sum(basis[:, 0, :] ** 2 * xp.linalg.diagonal(about_means), axis=-1)

        def from_residuals() -> Array:  # so close a fit has cancelled digits
            residuals = backend.matmul(basis, columns - means[..., None])
            return backend.outer_sums(residuals, weights, 0 * means)

        exact = backend.if_any(scatter[:, 0, 0] < 1e-3 * sizes, from_residuals, lambda: scatter)
        shifted = backend.matmul(basis, means[..., None])[..., 0]
        return Moments(total, shifted - identity[0, :] * self._offsets(xp)[:, None], exact)

    def maximizer(self, statistics: Moments, floor: SpreadFloor) -> tuple[Array, ...]:
        """Least squares on a root of the moments, which is no worse conditioned than the data."""
        total, means, scatter = statistics
        spreads = np.sqrt(abs(np.linalg.diagonal(scatter)) / total)
        spreads[:, 1:] *= spreads[:, 1:] > 64 * floor.eps * abs(means[:, 1:])  # it is constant
        units = np.where(spreads > 0, spreads, np.inf)
        variances, axes = np.linalg.eigh(scatter / (total * units)[..., None] / units[:, None, :])
        variances = np.where(variances > 64 * floor.eps, variances, 0)
        root = np.sqrt(variances)[..., None] * axes.mT * spreads[:, None, :]
        has_intercept, sizes = "intercept" in self.domains, np.hypot(means, spreads)
        if not has_intercept:
            root = np.concatenate([root, means[:, None, :]], axis=1)
        units = np.where(sizes > 0, sizes, 1)[:, 1:]
        inverse = np.linalg.pinv(root[..., 1:] / units[:, None, :], rtol=64 * floor.eps)
        change = np.matvec(inverse, root[..., 0]) / units
        sigma = np.linalg.norm(root[..., 0] - np.matvec(root[..., 1:], change), axis=1)
        # What is far below the old residuals is lost in their rounding, until the next update.
        sigma = floor.residuals(np.maximum(sigma, 8 * floor.eps**0.5 * sizes[:, 0]), self.sigma)
        shift = means[:, 0] - np.vecdot(means[:, 1:], change)
        return self.coeffs + change, *[self._offsets(np) + shift] * has_intercept, sigma

    def gradient(self, statistics: Moments) -> tuple[Array, ...]:
        total, means, scatter = statistics
        by_offset, var = total * means[:, :1], self.sigma[:, None].astype(float) ** 2
        slopes = (scatter[:, 0] + by_offset * means) / var
        by_intercept = [(by_offset / var)[:, 0]] * ("intercept" in self.domains)
        return slopes[:, 1:], *by_intercept, (slopes[:, 0] - total[:, 0]) / self.sigma

    def logdensityof(self, obs_seq: Any, control_seq: Any = None) -> Array:
        return self._of_each(lambda normal: normal.logdensityof(obs_seq), control_seq)

    def cdf(self, obs_seq: Any, control_seq: Any = None) -> Array:
        return self._of_each(lambda normal: normal.cdf(obs_seq), control_seq)

    def rand(self, rng: Any, control_seq: Any) -> Array:
        """One draw for each step. It is missing where a control is."""
        means = to_numpy(self.mean(control_seq))
        return means + Normal(0, self.sigma).rand(rng, len(means))

    @public
    def fit_(self, obs_seq: Any, control_seq: Any = None, weights: Any = None) -> None:  # type: ignore[override]
        """Weighted least squares."""
        from ..protocol import read_weighted

        data, weights = read_weighted(self, obs_seq, weights, self.covariates(control_seq))
        with gathering_notices(), data.backend.computing():
            for _ in range(2):  # the second pass recovers the digits that a poor start loses
                RegressionEmissions(data.backend, [self], False).fit_(data, weights[:, None])


class LinearRegression(Regression):
    """Normal, with mean `coeffs @ control` and standard deviation `sigma`.

    For an intercept, give the controls a column of ones.
    """

    domains: ClassVar[dict[str, Domain]] = {"coeffs": REAL_VECTOR, "sigma": POSITIVE}

    def __init__(self, coeffs: Any, sigma: Any = 1.0) -> None:
        super().__init__(coeffs, sigma)
        refuse_vector(self, "sigma")


class Autoregression(Regression):
    """Normal, with mean `intercept + coeffs @ control`, for controls that come from `lagged`."""

    domains: ClassVar[dict[str, Domain]] = {
        "coeffs": REAL_VECTOR,
        "intercept": REAL,
        "sigma": POSITIVE,
    }
    intercept: Array

    def __init__(self, coeffs: Any, intercept: Any = 0.0, sigma: Any = 1.0) -> None:
        super().__init__(coeffs, intercept, sigma)
        refuse_vector(self, "intercept")
        refuse_vector(self, "sigma")

    def _offsets(self, xp: Any) -> Array:
        return self.intercept


def feed_back(rng: Any, dists: list[Autoregression], states: Array) -> Array:
    """Observations, each drawn given those before it, and zeros before the first."""
    parameters = [
        [to_numpy(getattr(dist, name)).tolist() for name in dist.domains] for dist in dists
    ]
    order = max(len(coeffs) for coeffs, _, _ in parameters)
    values = [0.0] * order
    for state, noise in zip(states.tolist(), rng.standard_normal(len(states)).tolist()):
        coeffs, intercept, sigma = parameters[state]
        values.append(sum(map(mul, coeffs, reversed(values)), intercept) + sigma * noise)
    return np.array(values[order:])


class RegressionEmissions(Emissions):
    """States that all hold the same kind of regression."""

    reads_controls = streams = True
    unsummarizable = None

    def __init__(self, backend: Backend, dists: list[Any], named: bool = True) -> None:
        super().__init__(backend, dists, named, stacked=True)

    def _joined(self, stretch: Stretch) -> Stretch:
        backend, controls = self.backend, self.dists[0].covariates(stretch.controls)
        if tuple(stretch.obs.shape[1:]) not in ((), (1,)):
            raise ValueError(
                f"Each step of obs_seq has shape {tuple(stretch.obs.shape[1:])}, but "
                f"{type(self.dists[0]).__name__} needs one number."
            )
        obs = backend.xp.reshape(backend.floats(stretch.obs), (1, -1))
        return stretch._replace(obs=backend.xp.concat([obs, backend.columns(controls)]).T)

    def table(self, stretch: Stretch) -> Array:
        return super().table(self._joined(stretch))

    def statistics(self, stretch: Stretch, gamma: Array) -> Statistics:
        return super().statistics(self._joined(stretch), gamma)

    def gradient_(self, stretch: Stretch, gamma: Array, slopes: Sequence[Any]) -> None:
        super().gradient_(self._joined(stretch), gamma, slopes)

    def fit_(self, data: Sequences, gamma: Array) -> None:
        stretch = data.at(slice(0, data.n_steps), with_controls=True)
        if (values := peek(stretch.controls)) is not None:
            require(np.isfinite(values), values, "control_seq", "a control must be finite")
        self.update(self.statistics(stretch, gamma.T), SpreadFloor(data))
