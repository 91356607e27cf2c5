"""SciPy's frozen distributions, behind hmmkit's protocol."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from math import inf
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..data import as_array
from ..quoting import quote
from ..registry import owner, public, to_numpy
from ..selection import default_backend, resolve, untyped
from .adapters import Adapter, Always
from .compound import Product
from .family import cdf_on_host
from .location import LocationScaleTDist
from .mvnormal import MvNormal
from .proportions import Dirichlet
from .trials import Multinomial
from .vonmises import VonMises


class ScipyDistribution(Adapter):
    """What `from_scipy` returns. `frozen` is SciPy's object, with the present parameters."""

    @property
    def frozen(self) -> Any:
        values = {key: to_numpy(value)[()] for key, value in self.parameters.items()}
        # Differences move one entry at a time, which SciPy would refuse.
        values |= {key: values[key] / values[key].sum() for key in self.probabilities}
        values |= {key: (values[key] + values[key].T) / 2 for key in self.covariance}
        return self._build.value(**values)

    def _fitting_backend(self) -> Backend:
        return default_backend()

    def _refuse_tracing(self, obs: Array = None) -> None:
        arrays = [array for array in tree.arrays((self, obs)) if owner(array)]
        if arrays and resolve(arrays).is_traced(*arrays):
            raise TypeError(
                f"SciPy's {self._name} cannot be traced or differentiated by {resolve(arrays).name}"
                ". Use the NumPy backend, which takes differences, or a built-in distribution."
            )

    def logdensityof(self, obs_seq: Any) -> Array:
        obs = as_array(obs_seq, "obs_seq")
        self._refuse_tracing(obs)
        x, frozen = to_numpy(obs), self.frozen
        score = frozen.logpmf if self.discrete else frozen.logpdf
        if not self.step_shape:
            return np.where(np.isnan(x), 0.0, score(x))
        if x.shape == self.step_shape:
            return self.logdensityof(x[None])[0]
        if x.shape[1:] != self.step_shape:
            raise ValueError(
                f"Each step of obs_seq has shape {x.shape[1:]}, but {self._name} needs "
                f"{self.step_shape}."
            )
        self._refuse_gaps(np.isnan(x))
        if self._name not in _ONE_AT_A_TIME:
            return np.reshape(score(x), len(x))
        return np.array([_score_or_impossible(score, step) for step in x])

    def rand(self, rng: Any, n: int) -> Array:
        if not isinstance(rng, np.random.Generator):
            rng = np.random.default_rng(self._seed_from(rng))
        return np.reshape(self.frozen.rvs(size=n, random_state=rng), (n, *self.step_shape))

    def cdf(self, obs_seq: Any) -> Array:
        if self.step_shape:
            raise TypeError(f"{self._name} gives vectors, so it has no cdf.")

        def evaluate(host: ScipyDistribution, x: Array) -> Array:
            frozen = host.frozen
            # Just below a count, subtracting `loc` would round up to it.
            on_integers = host.discrete and not hasattr(frozen.dist, "xk")
            return frozen.cdf(np.where(host.loc % 1 == 0, np.floor(x), x) if on_integers else x)

        return cdf_on_host(self, obs_seq, evaluate)

    @property
    def _is_angle(self) -> Array:
        return super()._is_angle & bool(self._name == "vonmises" and self._built_in())

    @property
    def mean(self) -> Any:
        """The method, but for `multivariate_normal`, which has a parameter of this name."""
        return self.parameters.get("mean", super().mean)

    def _built_in(self) -> Any:
        given = {key: to_numpy(value) for key, value in self.parameters.items()}
        match self._name:
            case "vonmises" if (given["scale"] == 1).all():
                return VonMises.of(given["loc"], given["kappa"])
            case "multivariate_normal":
                return MvNormal.of(given["mean"], given["cov"])
            case "multivariate_t":
                pairs = zip(given["loc"], np.sqrt(given["shape"].diagonal()))
                columns = [LocationScaleTDist.of(*pair, min(given["df"], 1e300)) for pair in pairs]
                return Product(columns)  # it has the same marginals, which are all that is asked
            case "dirichlet":
                return Dirichlet.of(given["alpha"])
            case "multinomial":
                return Multinomial.of(given["n"], given["p"])
        return None

    def _marginal(self, k: int) -> Any:
        if (same := self._built_in()) is None:
            raise TypeError(f"SciPy's {self._name} has no distribution for a single coordinate.")
        return same._marginal(k)

    def _moment(self, name: str) -> Array:
        self._refuse_tracing()
        if (same := self._built_in()) is not None:
            return getattr(same, name)()
        if not hasattr(self.frozen, name):
            raise TypeError(f"SciPy's {self._name} has no method {name}().")
        return getattr(self.frozen, name)()

    def _mean_on(self, backend: Backend) -> Array:
        return self._moment("mean")

    def _var_on(self, backend: Backend) -> Array:
        return self._moment("var")


# These put the steps on the last axis, and raise for any that is outside the support.
_ONE_AT_A_TIME = ("dirichlet", "wishart", "invwishart")
MULTIVARIATE = {
    "multivariate_normal": {"mean": "real", "cov": "covariance"},
    "multivariate_t": {"loc": "real", "shape": "covariance", "df": "positive"},
    "dirichlet": {"alpha": "positive"},
    "multinomial": {"n": "fixed", "p": "probabilities"},
}


def _score_or_impossible(score: Callable[[Array], Any], step: Array) -> float:
    try:
        return float(score(step))
    except ValueError:
        return -inf


def _univariate(frozen: Any, fit: Iterable[str] | None) -> dict[str, tuple[str, Any]]:
    family = frozen.dist
    discrete = hasattr(family, "pmf")
    defaults = {"loc": 0} if discrete else {"loc": 0.0, "scale": 1.0}
    names = [*(family.shapes or "").replace(",", " ").split(), *defaults]
    values = defaults | dict(zip(names, frozen.args)) | frozen.kwds
    ends = family.support(**values)
    if np.isnan(ends).any():
        raise ValueError(f"SciPy's {family.name} does not allow the parameters {values}.")
    shapes = {shape.name: shape for shape in getattr(family, "_shape_info", list)()}

    def kind_of(name: str) -> str:
        if name in shapes:
            low, high = shapes[name].endpoints
            return "real" if low < 0 else "probability" if high <= 1 else "positive"
        return "positive" if name == "scale" else "real"

    def is_free(name: str) -> bool:
        if shapes[name].integrality if name in shapes else discrete and name == "loc":
            return False
        if fit is not None:
            return name in fit
        if (family.name, name) == ("vonmises", "scale"):  # its density repeats without end
            return False
        nudged = family.support(
            **values | {name: np.asarray(values[name]) * 0.999 + math.pi * 1e-4}
        )
        return np.array_equal(nudged, ends)

    kinds = {name: kind_of(name) if is_free(name) else "fixed" for name in names}
    return {name: (kinds[name], values[name]) for name in names}


@public
def from_scipy(frozen: Any, fit: Iterable[str] | None = None) -> ScipyDistribution:
    """A frozen `scipy.stats` distribution, such as `scipy.stats.gamma(2, scale=3)`, for hmmkit.

    `fit` names the parameters to fit. By default those are all that are not whole numbers and do
    not move an end of the support, so a gamma keeps its `loc`.
    """
    from scipy import stats

    fit = None if fit is None else {fit} if isinstance(fit, str) else set(fit)
    if isinstance(frozen, stats.rv_continuous | stats.rv_discrete) and not frozen.shapes:
        frozen = frozen.freeze()
    kind = type(frozen).__name__
    scores = hasattr(frozen, "logpdf") or hasattr(frozen, "logpmf")
    if not kind.endswith("frozen") or not scores:
        raise TypeError(
            "from_scipy takes a frozen scipy.stats distribution with a logpdf or a logpmf, such "
            f"as scipy.stats.gamma(2, scale=3), not a {kind}."
        )
    if hasattr(frozen, "args"):
        name, build, step_shape = frozen.dist.name, frozen.dist.freeze, ()
        discrete, parameters = hasattr(frozen.dist, "pmf"), _univariate(frozen, fit)
    else:
        name, discrete = kind.removesuffix("_frozen"), hasattr(frozen, "logpmf")
        build = getattr(stats, name) if name in MULTIVARIATE else Always(frozen)
        if not hasattr(frozen, "rvs"):
            raise TypeError(f"SciPy's {name} has no rvs, so the shape of a step is unknown.")
        step_shape = np.shape(frozen.rvs(size=2, random_state=0))[1:]
        parameters = {
            key: (own if fit is None or key in fit else "fixed", getattr(frozen, key))
            for key, own in MULTIVARIATE.get(name, {}).items()
        }
    free = {key for key, (own, _) in parameters.items() if own != "fixed"}
    if unfittable := (fit or set()) - free:
        raise ValueError(f"{name} has no parameter {quote(min(unfittable))} that can be fitted.")
    for key, (own, value) in parameters.items():
        array = np.array(to_numpy(value), dtype=np.float64 if key in free else None)
        parameters[key] = own, untyped(array) if array.ndim else array.item()
    adapter = ScipyDistribution(name, build, parameters)
    adapter.step_shape, adapter.discrete = step_shape, discrete
    return adapter
