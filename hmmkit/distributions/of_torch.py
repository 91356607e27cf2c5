"""Torch's distributions, behind hmmkit's protocol. They run on any backend, through Torch."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..data import as_array
from ..quoting import quote
from ..registry import load, owner, peek, public, to_numpy
from ..selection import instance
from .adapters import Adapter, Always
from .categorical import Categorical
from .family import cdf_on_host
from .location import LocationScaleTDist
from .mvnormal import MvNormal
from .poisson import Poisson
from .proportions import Beta, Dirichlet
from .trials import Bernoulli, Binomial, Geometric, Multinomial, NegativeBinomial
from .vonmises import VonMises


def _torch() -> Any:
    """The Torch backend, which is loaded on first use."""
    return instance(load("torch"), None, "float64", True)


class TorchDistribution(Adapter):
    """What `from_torch` returns. `distribution` is Torch's object, with the present parameters."""

    stand_in: tree.Opaque  # a draw, for steps that would turn densities or gradients to NaN

    @staticmethod
    def _tensor(value: Any) -> Any:
        if _torch().owns(value) or isinstance(value, int):
            return value
        if peek(value) is None:
            raise TypeError(
                "A distribution from Torch cannot be traced by another library. Use the Torch "
                "backend, or a built-in distribution."
            )
        return _torch().from_numpy(np.array(to_numpy(value)))

    @property
    def distribution(self) -> Any:
        tensors = {key: self._tensor(value) for key, value in self.parameters.items()}
        return self._build.value(**tensors, validate_args=False)

    def _fitting_backend(self) -> Backend:
        tensors = [self._tensor(leaf) for leaf in tree.flatten(self)[0]]
        kind: Any = owner(tensors[0])
        return instance(kind, kind.accelerator_of(tensors[0]), "float64", True)

    def logdensityof(self, obs_seq: Any) -> Array:
        x, dist = self._tensor(as_array(obs_seq, "obs_seq")), self.distribution
        if tuple(x.shape) == self.step_shape:
            return self.logdensityof(x[None])[0]
        if tuple(x.shape[1:]) not in (self.step_shape, self.step_shape or (1,)):
            raise ValueError(
                f"Each step of obs_seq has shape {tuple(x.shape[1:])}, but {self._name} needs "
                f"{self.step_shape}."
            )
        tensors = (a for a in tree.arrays(dist) if _torch().owns(a) and a.is_floating_point())
        like = next(tensors, self.stand_in.value)
        x, stand_in = x.reshape(-1, *self.step_shape).to(like), self.stand_in.value.to(like)
        gaps = x.isnan().reshape(len(x), *dist.batch_shape, -1)
        missing = gaps.all(-1)
        self._refuse_gaps(partly := gaps.any(-1) & ~missing)
        inside = dist.support.check(x) & ~missing
        x = x.where(inside[(..., *[None] * len(dist.event_shape))], stand_in)
        values = dist.log_prob(x).where(inside, -inf).masked_fill(missing, 0.0)
        return values.masked_fill(partly, np.nan).reshape(len(x), -1).sum(1)

    def rand(self, rng: Any, n: int) -> Array:
        return to_numpy(_torch().seeded_draws(self.distribution, self._seed_from(rng), (n,)))

    def cdf(self, obs_seq: Any) -> Array:
        def evaluate(host: TorchDistribution, x: Array) -> Array:
            dist, values = host.distribution, self._tensor(x)
            below = values < getattr(dist.support, "lower_bound", -inf)
            above = values > getattr(dist.support, "upper_bound", inf)
            return to_numpy(dist.cdf(values).masked_fill(below, 0).masked_fill(above, 1))

        if self.step_shape:
            raise TypeError(f"{self._name} gives vectors, so it has no cdf.")
        if (same := self._built_in()) is not None:
            return same.cdf(obs_seq)
        try:
            return cdf_on_host(self, obs_seq, evaluate)
        except NotImplementedError:
            raise TypeError(f"Torch has no cdf for {self._name}; use hk.from_scipy.") from None

    def _built_in(self) -> Any:
        make = None if self.distribution.batch_shape else _BUILT_IN.get(self._name)
        return make and make(self.distribution)

    def _marginal(self, k: int) -> Any:
        dist = self.distribution
        if (same := self._built_in()) is not None:
            return same._marginal(k)
        if dist.event_shape or not self._order:
            raise TypeError(f"Torch's {self._name} has no distribution for a single coordinate.")
        index, made = np.unravel_index(k, self.step_shape), copy.copy(self)
        for name, value in self.parameters.items():
            setattr(made, name, value if isinstance(value, int) else value[index])
        made.step_shape, made.stand_in = (), tree.Opaque(self.stand_in.value[index])
        return made

    def _moment(self, name: str) -> Array:
        # Torch gives a Categorical no mean, and approximates the variance of a VonMises.
        if (same := self._built_in()) is not None:
            return getattr(same, name)()
        try:
            return getattr(self.distribution, "variance" if name == "var" else name)
        except NotImplementedError:
            raise TypeError(f"Torch has no {name} for {self._name}.") from None

    def _mean_on(self, backend: Backend) -> Array:
        return self._moment("mean")

    def _var_on(self, backend: Backend) -> Array:
        return self._moment("var")


_BUILT_IN: dict[str, Callable[[Any], Any]] = {
    "Bernoulli": lambda d: Bernoulli.of(d.probs),
    "Beta": lambda d: Beta.of(d.concentration1, d.concentration0),
    "Binomial": lambda d: Binomial.of(d.total_count, d.probs),
    "Categorical": lambda d: Categorical.of(d.probs),
    "Dirichlet": lambda d: Dirichlet.of(d.concentration),
    "Geometric": lambda d: Geometric.of(d.probs),
    "LowRankMultivariateNormal": lambda d: MvNormal.of(d.loc, d.covariance_matrix),
    "Multinomial": lambda d: Multinomial.of(d.total_count, d.probs),
    "MultivariateNormal": lambda d: MvNormal.of(d.loc, d.covariance_matrix),
    "NegativeBinomial": lambda d: NegativeBinomial.of(d.total_count, 1 - d.probs),
    "OneHotCategorical": lambda d: Multinomial.of(1, d.probs),
    "Poisson": lambda d: Poisson.of(d.rate),
    "StudentT": lambda d: LocationScaleTDist.of(d.loc, d.scale, d.df),
    "VonMises": lambda d: VonMises.of(d.loc, d.concentration),
}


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
            f"torch.distributions.Normal(0.0, 1.0), not {quote(dist)}."
        )
    while type(dist) is library.Independent:
        dist = dist.base_dist
    parameters = _torch_parameters(dist)
    build = type(dist) if parameters else Always(dist)
    adapter = TorchDistribution(type(dist).__name__, build, parameters)
    adapter.step_shape = (*dist.batch_shape, *dist.event_shape)
    adapter.discrete = bool(dist.support.is_discrete)
    adapter.stand_in = tree.Opaque(_torch().value_in_support(dist))
    if not parameters:  # calls choose the Torch backend by the tensors that they can see
        adapter.fixed = {"_draw": adapter.stand_in.value}
    return adapter
