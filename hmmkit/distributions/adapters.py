"""The distributions of SciPy and Torch, behind hmmkit's protocol."""

from __future__ import annotations

import inspect
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from math import inf
from typing import Any, ClassVar

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..data import as_array
from ..domains import require
from ..errors import notify
from ..formatting import show
from ..optimization.driver import fit_by_gradient
from ..pickling import PicklesExactly
from ..registry import owner, peek, public, register, to_numpy
from ..selection import default_backend, instance, resolve, untyped
from .family import cdf_on_host


class Adapter(PicklesExactly, ABC):
    """Holds a foreign distribution's parameters, sorted by constraint, and rebuilds it from them.

    Each parameter can be read as an attribute, under the name that its library gives it.
    """

    constraints: ClassVar[dict[str, str]] = {
        "real": "real",
        "positive": "positive",
        "probability": "probability",
        "probabilities": "probabilities",
        "covariance": "covariance",
        "fixed": "constant",
    }

    def __init__(
        self, name: str, build: Callable[..., Any], parameters: dict[str, tuple[str, Any]]
    ) -> None:
        """`parameters` gives each one's key in `constraints`, and its value."""
        register(type(self))
        self._name, self._build, self._order = name, tree.Opaque(build), tuple(parameters)
        for kind in self.constraints:
            setattr(self, kind, {key: v for key, (own, v) in parameters.items() if own == kind})

    @property
    def parameters(self) -> dict[str, Any]:
        merged = {key: v for kind in self.constraints for key, v in getattr(self, kind).items()}
        return {key: merged[key] for key in self._order}

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_order", ()):
            return self.parameters[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        held = (kind for kind in self.constraints if name in vars(self).get(kind, ()))
        if kind := next(held, None):
            name, value = kind, vars(self)[kind] | {name: value}
        super().__setattr__(name, value)

    @abstractmethod
    def _fitting_backend(self) -> Backend:
        """The one whose arrays the library can differentiate, or take differences of."""

    @abstractmethod
    def logdensityof(self, obs_seq: Any) -> Array: ...

    def fit_(self, obs_seq: Any, weights: Any = None) -> None:
        """Climb the weighted likelihood, from the present parameters."""
        if not self._order:
            raise TypeError(
                f"{self._name} can be scored and sampled, but not fitted: hmmkit cannot rebuild it "
                "from parameters. Use a built-in distribution, or write one with a method fit_."
            )
        if len(self.fixed) == len(self._order):
            notify(f"Every parameter of {self._name} is fixed, so it was not fitted.")
            return
        given, backend = resolve(self, obs_seq), self._fitting_backend()
        obs = to_numpy(as_array(obs_seq, "obs_seq"))
        weights = np.ones(len(obs)) if weights is None else to_numpy(weights)
        counted = (weights > 0) & ~np.isnan(obs).reshape(len(obs), -1).all(axis=1)
        working = tree.map_leaves(lambda leaf: backend.adopt(to_numpy(leaf).copy()), self)
        possible = np.ones(len(obs), dtype=bool)
        possible[counted] = np.isfinite(to_numpy(working.logdensityof(obs[counted])))
        rule = f"{self._name} must start with a density there that is positive and finite"
        require(possible, obs, "obs_seq", rule)
        shares = weights[counted] / weights[counted].mean()
        fit_by_gradient(backend, working, backend.asarray(obs[counted]), backend.floats(shares))
        for kind in self.constraints.keys() - {"fixed"}:
            setattr(self, kind, tree.map_leaves(given.detached, getattr(working, kind)))

    def _refuse_gaps(self, gaps: Array) -> None:
        if gaps.any():
            raise ValueError(
                f"obs_seq has a step that is partly NaN, but {self._name} needs every coordinate. "
                "Make the whole step NaN, or use hk.MvNormal or hk.Product, which leave gaps out."
            )

    def __repr__(self) -> str:
        return show(self._name, self.parameters)


class ScipyDistribution(Adapter):
    """What `from_scipy` returns. `frozen` is SciPy's object, with the present parameters."""

    step_shape: tuple[int, ...]
    discrete: bool

    @property
    def frozen(self) -> Any:
        values = {key: to_numpy(value)[()] for key, value in self.parameters.items()}
        # Differences move one entry at a time, which SciPy would refuse.
        values |= {key: values[key] / values[key].sum() for key in self.probabilities}
        values |= {key: (values[key] + values[key].T) / 2 for key in self.covariance}
        return self._build.value(**values)

    def _fitting_backend(self) -> Backend:
        return default_backend()

    def logdensityof(self, obs_seq: Any) -> Array:
        obs = as_array(obs_seq, "obs_seq")
        arrays = [array for array in tree.arrays((self, obs)) if owner(array)]
        if arrays and resolve(arrays).is_traced(*arrays):
            raise TypeError(
                f"SciPy's {self._name} cannot be traced or differentiated by {resolve(arrays).name}"
                ". Use the NumPy backend, which takes differences, or a built-in distribution."
            )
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
            rng = np.random.default_rng(int(rng.integers(2**62)))
        return np.reshape(self.frozen.rvs(size=n, random_state=rng), (n, *self.step_shape))

    def cdf(self, obs_seq: Any) -> Array:
        if self.step_shape:
            raise TypeError(f"{self._name} gives vectors, so it has no cdf.")
        return cdf_on_host(self, obs_seq, lambda host, x: host.frozen.cdf(x))


# These put the steps on the last axis, and raise for any that is outside the support.
_ONE_AT_A_TIME = ("dirichlet", "wishart", "invwishart")
_MULTIVARIATE = {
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


class _Always:
    """Stands in for the constructor of an object that cannot be rebuilt."""

    def __init__(self, dist: Any) -> None:
        self.dist = dist

    def __call__(self, **options: Any) -> Any:
        return self.dist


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
        build = getattr(stats, name) if name in _MULTIVARIATE else _Always(frozen)
        if not hasattr(frozen, "rvs"):
            raise TypeError(f"SciPy's {name} has no rvs, so the shape of a step is unknown.")
        step_shape = np.shape(frozen.rvs(size=2, random_state=0))[1:]
        parameters = {
            key: (own if fit is None or key in fit else "fixed", getattr(frozen, key))
            for key, own in _MULTIVARIATE.get(name, {}).items()
        }
    free = {key for key, (own, _) in parameters.items() if own != "fixed"}
    if unfittable := (fit or set()) - free:
        raise ValueError(f"{name} has no parameter {min(unfittable)!r} that can be fitted.")
    for key, (own, value) in parameters.items():
        array = np.array(to_numpy(value), dtype=np.float64 if key in free else None)
        parameters[key] = own, untyped(array) if array.ndim else array.item()
    adapter = ScipyDistribution(name, build, parameters)
    adapter.step_shape, adapter.discrete = step_shape, discrete
    return adapter


class TorchDistribution(Adapter):
    """What `from_torch` returns. `distribution` is Torch's object, with the present parameters."""

    step_shape: tuple[int, ...]
    discrete: bool
    stand_in: tree.Opaque  # a draw, for steps that would turn densities or gradients to NaN

    @staticmethod
    def _tensor(value: Any) -> Any:
        import torch

        if isinstance(value, torch.Tensor | int):
            return value
        if peek(value) is None:
            raise TypeError(
                "A distribution from Torch cannot be traced by another library. Use the Torch "
                "backend, or a built-in distribution."
            )
        return torch.tensor(np.array(to_numpy(value)))

    @property
    def distribution(self) -> Any:
        tensors = {key: self._tensor(value) for key, value in self.parameters.items()}
        return self._build.value(**tensors, validate_args=False)

    def _fitting_backend(self) -> Backend:
        tensors = [self._tensor(leaf) for leaf in tree.flatten(self)[0]]
        kind: Any = owner(tensors[0])
        return instance(kind, kind.accelerator_of(tensors[0]), "float64", True)

    def logdensityof(self, obs_seq: Any) -> Array:
        import torch

        x, dist = self._tensor(as_array(obs_seq, "obs_seq")), self.distribution
        if tuple(x.shape) == self.step_shape:
            return self.logdensityof(x[None])[0]
        if tuple(x.shape[1:]) not in (self.step_shape, self.step_shape or (1,)):
            raise ValueError(
                f"Each step of obs_seq has shape {tuple(x.shape[1:])}, but {self._name} needs "
                f"{self.step_shape}."
            )
        tensors = (a for a in tree.arrays(dist) if torch.is_tensor(a) and a.is_floating_point())
        like = next(tensors, self.stand_in.value)
        x, stand_in = x.reshape(-1, *self.step_shape).to(like), self.stand_in.value.to(like)
        gaps = x.isnan().reshape(len(x), *dist.batch_shape, -1)
        missing = gaps.all(-1)
        self._refuse_gaps(gaps.any(-1) & ~missing)
        inside = dist.support.check(x) & ~missing
        x = torch.where(inside[(..., *[None] * len(dist.event_shape))], x, stand_in)
        values = torch.where(inside, dist.log_prob(x), -inf).masked_fill(missing, 0.0)
        return values.reshape(len(x), -1).sum(1)

    def rand(self, rng: Any, n: int) -> Array:
        return to_numpy(_seeded_draws(self.distribution, int(rng.integers(2**62)), (n,)))

    def cdf(self, obs_seq: Any) -> Array:
        def evaluate(host: TorchDistribution, x: Array) -> Array:
            dist, values = host.distribution, self._tensor(x)
            below = values < getattr(dist.support, "lower_bound", -inf)
            above = values > getattr(dist.support, "upper_bound", inf)
            return to_numpy(dist.cdf(values).masked_fill(below, 0).masked_fill(above, 1))

        if self.step_shape:
            raise TypeError(f"{self._name} gives vectors, so it has no cdf.")
        try:
            return cdf_on_host(self, obs_seq, evaluate)
        except NotImplementedError:
            raise TypeError(f"Torch has no cdf for {self._name}; use hk.from_scipy.") from None


def _seeded_draws(dist: Any, seed: int, shape: tuple[int, ...]) -> Any:
    """Torch's distributions draw from its global generators, which are put back afterwards."""
    import torch

    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(seed)
        return dist.sample(shape)


def _torch_kind(name: str, constraint: Any) -> str:
    kind = type(constraint).__name__
    if kind == "_IndependentConstraint":
        return _torch_kind(name, constraint.base_constraint)
    bounds = tuple(getattr(constraint, end, None) for end in ("lower_bound", "upper_bound"))
    if constraint is None or kind.startswith("_Integer") or name == "total_count":
        return "fixed"
    if all(isinstance(end, int | float | None) for end in bounds) and bounds[0] == 0:
        return {None: "positive", 1: "probability"}.get(bounds[1], "fixed")
    known = {"_Real": "real", "_Simplex": "probabilities", "_PositiveDefinite": "covariance"}
    return known.get(kind, "fixed")


def _torch_parameters(dist: Any) -> dict[str, tuple[str, Any]]:
    """The arguments that rebuild `dist`, or none if it is made of other distributions."""
    signature = inspect.signature(type(dist)).parameters
    names = [name for name in signature if name != "validate_args"]
    # Of alternatives such as probs and logits, the one given is stored first.
    alternatives = [name for name in names if signature[name].default is None]
    if alternatives:
        holder = getattr(dist, "_categorical", dist)
        stored = [name for name in vars(holder) if name in alternatives]
        chosen = (
            "covariance_matrix" if "covariance_matrix" in names else [*stored, *alternatives][0]
        )
        names = [name for name in names if name == chosen or name not in alternatives]
    values = {name: getattr(dist, name, None) for name in names}
    if not all(isinstance(value, int) or tree.is_leaf(value) for value in values.values()):
        return {}
    return {n: (_torch_kind(n, dist.arg_constraints.get(n)), v) for n, v in values.items()}


@public
def from_torch(dist: Any) -> TorchDistribution:
    """A `torch.distributions` object for hmmkit. Its batch axes are independent coordinates."""
    library = sys.modules.get("torch.distributions")
    if library is None or not isinstance(dist, library.Distribution):
        raise TypeError(
            "from_torch takes a torch.distributions object, such as "
            f"torch.distributions.Normal(0.0, 1.0), not {dist!r}."
        )
    while type(dist) is library.Independent:
        dist = dist.base_dist
    parameters = _torch_parameters(dist)
    build = type(dist) if parameters else _Always(dist)
    adapter = TorchDistribution(type(dist).__name__, build, parameters)
    adapter.step_shape = (*dist.batch_shape, *dist.event_shape)
    adapter.discrete = bool(dist.support.is_discrete)
    adapter.stand_in = tree.Opaque(_seeded_draws(dist, 0, ()))
    if not parameters:  # calls choose the Torch backend by the tensors that they can see
        adapter.fixed = {"_draw": adapter.stand_in.value}
    return adapter
