"""What residuals and forecasts need to know of one state's distribution."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import distributions as d
from ..backend import Array
from ..models import ControlBoundEmission
from ..registry import to_numpy


def _gamma_ratio(a: Array, b: Array) -> Array:
    from scipy.special import poch

    return poch(b, a - b)


_MEANS: dict[Any, Callable[..., Array]] = {
    d.Bernoulli: lambda p: p,
    d.Beta: lambda alpha, beta: alpha / (alpha + beta),
    d.Binomial: lambda n, p: n * p,
    d.Categorical: lambda p: p @ np.arange(len(p)),
    d.Chi: lambda nu: math.sqrt(2) * _gamma_ratio((nu + 1) / 2, nu / 2),
    d.Chisq: lambda nu: nu,
    d.Dirichlet: lambda alpha: alpha / alpha.sum(),
    d.DiscreteNonParametric: lambda support, p: support @ p,
    d.Exponential: lambda theta: theta,
    d.Gamma: lambda alpha, theta: alpha * theta,
    d.Geometric: lambda p: (1 - p) / p,
    d.LocationScaleTDist: lambda mu, sigma, nu: np.where(nu > 1, mu, np.nan),
    d.LogNormal: lambda mu, sigma: np.exp(mu + sigma**2 / 2),
    d.Multinomial: lambda n, p: n * p,
    d.NegativeBinomial: lambda r, p: r * (1 - p) / p,
    d.Poisson: lambda lam: lam,
    d.Uniform: lambda a, b: (a + b) / 2,
    d.Weibull: lambda alpha, theta: theta * _gamma_ratio(1 + 1 / alpha, 1),
}
_MEANS |= dict.fromkeys(
    (d.Normal, d.MvNormal, d.DiagNormal, d.IsoNormal, d.Laplace, d.InverseGaussian),
    lambda mu, _: mu,
)


def mean_of(dist: Any) -> Array:
    """Users' distributions give theirs by a method `mean`, which takes any controls."""
    if isinstance(dist, ControlBoundEmission):
        if hasattr(dist.dist, "given"):
            return mean_of(dist.dist.given(dist.control_seq))
        if hasattr(dist.dist, "mean"):
            return to_numpy(dist.dist.mean(dist.control_seq))
        dist = dist.dist
    if hasattr(dist, "mean"):
        return to_numpy(dist.mean())
    if isinstance(dist, d.Product):
        return np.stack(np.broadcast_arrays(*map(mean_of, dist.components)), axis=-1)
    if isinstance(dist, d.MixtureModel):
        return sum(p * mean_of(part) for p, part in zip(to_numpy(dist.prior), dist.components))
    if isinstance(dist, d.ZeroInflated):
        return (1 - to_numpy(dist.p)) * mean_of(dist.dist)
    for kind, mean in _MEANS.items():
        if isinstance(dist, kind):
            return mean(*(to_numpy(getattr(dist, name)).astype(float) for name in kind.domains))
    if hasattr(dist, "frozen"):
        return dist.frozen.mean()
    raise TypeError(f"{type(dist).__name__} has no method mean().")


def _coordinate(dist: Any, k: int) -> Any:
    if isinstance(dist, d.Product):
        return dist.components[k]
    if isinstance(dist, d.MixtureModel):
        return d.MixtureModel([_coordinate(part, k) for part in dist.components], dist.prior)
    if isinstance(dist, d.MvNormal):
        return d.Normal(dist.mu[k], dist.cov[k, k] ** 0.5)
    if isinstance(dist, d.DiagNormal | d.IsoNormal):
        return d.Normal(dist.mu[k], (dist.var[k] if np.ndim(dist.var) else dist.var) ** 0.5)
    raise TypeError(f"{type(dist).__name__} has no cdf for each of its coordinates.")


def cdf_of(dist: Any, values: Array) -> Array:
    """From `(T,)` or `(T, D)` values to NumPy's probabilities, coordinate by coordinate."""
    if values.ndim > 1 and getattr(dist, "step_shape", ()) != ():
        columns = range(values.shape[1])
        return np.stack([cdf_of(_coordinate(dist, k), values[:, k]) for k in columns], axis=1)
    if not hasattr(dist, "cdf"):
        raise TypeError(f"{type(dist).__name__} needs a method cdf(obs_seq) for this.")
    return to_numpy(dist.cdf(values)).astype(float).reshape(values.shape)
