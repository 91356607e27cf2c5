"""Compounds in which each step comes from one hidden part: mixtures and extra zeros."""

from __future__ import annotations

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from math import inf, nan
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, Stretch, filled
from ..domains import PROBABILITY, PROBABILITY_VECTOR
from ..formatting import show
from ..logspace import capped_exp, finite, log
from ..registry import namespace_of, public, to_numpy
from .blend import Blend
from .categorical import Categorical, DiscreteNonParametric
from .compound import Group, Nest
from .describing import marginal
from .floors import Label, SpreadFloor, path_of
from .masses import (
    Finder,
    Masses,
    at_values,
    draws_are_whole,
    is_discrete,
    leaves_of,
    of_any,
    of_discrete,
    on_one_measure,
)
from .moments import Statistics


class _Blends(Group):
    """Each step comes from one of K parts, which is hidden."""

    chances: Array  # (N, K, 1), or (N, K, steps)

    @abstractmethod
    def parts(self, stretch: Stretch) -> Array:
        """(N, K, steps) log-densities."""

    @abstractmethod
    def _for_nested(self, weights: Array) -> Array:
        """Of (N, K, steps) weights, a row for each of its distributions."""

    @abstractmethod
    def _set_chances(self, dist: Any, chances: Array) -> None: ...

    def _seen_by_nested(self, data: Sequences) -> Sequences:
        return data

    def _stretch_for_nested(self, stretch: Stretch) -> Stretch:
        return stretch

    def _floor_for_nested(self, floor: SpreadFloor) -> SpreadFloor:
        return floor

    def table(self, stretch: Stretch) -> Array:
        return self.backend.blend(self.parts(stretch._replace(absent=None)), self.chances)

    def _statistics(self, stretch: Stretch, weights: Array) -> tuple[Array, list[Statistics]]:
        shares, counts = self.backend.share_out(self.parts(stretch), self.chances, weights)
        stretch = self._stretch_for_nested(stretch)
        return counts, [self.nested[0].statistics(stretch, self._for_nested(shares))]

    def _update(
        self, counts: Array, nested: list[Statistics], floor: SpreadFloor, dead: Array
    ) -> None:
        quiet = dead.repeat(len(self.nested[0].dists) // len(dead))
        self.nested[0].update(nested[0], self._floor_for_nested(floor), quiet)
        for k in np.flatnonzero(~dead).tolist():
            self._set_chances(self.dists[k], counts[k] / counts[k].sum())

    def fit_(self, data: Sequences, gamma: Array) -> None:
        backend, parts = self.backend, self.parts(data.whole._replace(absent=None))
        explained = backend.xp.isfinite(backend.blend(parts, self.chances)) | (gamma.T == 0)
        name = type(self.dists[0]).__name__
        rule = f"the {name} must start with a density there that is positive and finite"
        data.require(to_numpy(backend.xp.all(explained, axis=0)), rule)
        shares, counts = backend.share_out(parts, self.chances, gamma.T)
        self.nested[0].fit_(self._seen_by_nested(data), self._for_nested(shares).T)
        for dist, own in zip(self.dists, to_numpy(counts).astype(np.float64)):
            self._set_chances(dist, own / own.sum())

    def _slopes(self, stretch: Stretch, weights: Array) -> tuple[Array, Array]:
        """On NumPy: (N, K, T) weights, and the (N, K) gradient for the chances."""
        backend, parts = self.backend, self.parts(stretch)
        if self.chances.min() > 1e-200:
            shares, counts = backend.share_out(parts, self.chances, weights)
            return shares, counts / self.chances[..., 0]
        logs = parts - finite(np, backend.blend(parts, self.chances))[:, None, :]
        # A ratio is at most one over its chance, so only a chance of about zero needs the cap.
        ratios = np.where(self.chances > 1e-305, np.exp(logs), capped_exp(np, logs))
        ratios *= weights[:, None, :]
        return ratios * self.chances, ratios.sum(axis=2)


class _Mixtures(_Blends):
    def prepare(self, nest: Nest) -> None:
        for dist, state in zip(self.dists, self.states):
            dist.check_sizes(state)
        self.chances = self._stacked("prior", PROBABILITY_VECTOR)[..., None]
        components = [one for dist in self.dists for one in dist._apart(self.backend, nest)]
        by_state = zip(*map(self._paths, range(self.chances.shape[1])))
        self.nested = [nest(components, [path for paths in by_state for path in paths])]

    def parts(self, stretch: Stretch) -> Array:
        table = self.nested[0].table(stretch)
        return self.backend.xp.reshape(table, (*self.chances.shape[:2], -1))

    def _for_nested(self, weights: Array) -> Array:
        return self.backend.xp.reshape(weights, (-1, weights.shape[2]))

    def _set_chances(self, dist: Any, chances: Array) -> None:
        dist.prior = self.backend.adopt(chances)

    def gradient_(self, stretch: Stretch, weights: Array, slopes: Sequence[Any]) -> None:
        weights, by_prior = self._slopes(stretch, weights)
        components = [one for slope in slopes for one in slope.components]
        self.nested[0].gradient_(stretch, self._for_nested(weights), components)
        for slope, values in zip(slopes, by_prior):
            slope.prior = values


def _in_julias_forms(init: Callable[..., None]) -> Callable[..., None]:
    """Also `MixtureModel(family, parameters, prior)`, with a tuple of parameters for each."""

    @functools.wraps(init)
    def spelt_out(self: Any, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > 1 and isinstance(family := arguments[0], type):
            listed = (each if isinstance(each, tuple) else (each,) for each in arguments[1])
            arguments = ([family(*each) for each in listed], *arguments[2:])
        init(self, *arguments, **keywords)

    return spelt_out


class MixtureModel(Blend):
    """A draw from `components[k]` with probability `prior[k]`; by default these are equal."""

    constraints: ClassVar[dict[str, str]] = {"prior": "probabilities"}
    group = _Mixtures
    _found_discrete: dict[str, bool] = {}  # noqa: RUF012 (it is replaced, and never edited)

    @public
    @_in_julias_forms
    def __init__(self, components: Sequence[Any], prior: Any = None) -> None:
        self._accept(components, scalar=False)
        prior = prior.p if isinstance(prior, Categorical) else prior
        if prior is None:
            prior = [1 / len(self.components)] * len(self.components)
        self.prior = PROBABILITY_VECTOR.accept(prior, "MixtureModel's prior")
        self.check_sizes(None)
        leaves = {type(leaf).__qualname__: leaf for leaf in leaves_of(self)}
        for name, leaf in leaves.items() if len(leaves) > 1 else ():
            # It cannot be drawn from once it is traced.
            if not hasattr(leaf, "discrete") and (whole := draws_are_whole(leaf)) is not None:
                self._found_discrete = self._found_discrete | {name: whole}

    def check_sizes(self, label: Label) -> None:
        if len(self.components) != np.shape(self.prior)[0]:
            raise ValueError(
                f"{path_of(label, self)} has {len(self.components)} components, but its prior has "
                f"{np.shape(self.prior)[0]} entries."
            )

    @property
    def step_shape(self) -> tuple[int, ...]:
        return max(getattr(component, "step_shape", ()) for component in self.components)

    @property
    def discrete(self) -> bool:
        return all(map(is_discrete, self.components))

    def _parts(self, backend: Backend) -> list[tuple[Array, Any]]:
        return list(zip(backend.xp.unstack(backend.floats(self.prior)), self.components))

    def _finder(self, backend: Backend, nest: Nest, outer: dict[str, bool]) -> Finder:
        return Finder(backend, nest, outer | self._found_discrete)

    def _masses(self, outer: Finder) -> Masses | None:
        find = self._finder(*outer)
        return of_any(outer.backend, [find(one) for one in self.components])

    def _apart(self, backend: Backend, nest: Nest) -> list[Any]:
        """The components, with no density taking a share of the values that have a mass."""
        kinds = {getattr(leaf, "discrete", None) for leaf in leaves_of(self)}
        find = self._finder(backend, nest, {})
        if kinds == {True, None} and all(find.undeclared.values()):
            return self.components  # those that cannot be told are taken to be like the rest
        return on_one_measure(find, self.components)

    def _marginal(self, k: int) -> Any:
        made = copy.copy(self)
        made.components = [marginal(one, k) for one in self.components]
        return made

    def rand(self, rng: Any, n: int) -> Array:
        if self._draws_by_step(rng, n):
            choose = Categorical.of(self.prior).rand
            return np.concatenate([self._draw_at(rng, choose(rng, 1)[0], t) for t in range(n)])
        choices = Categorical.of(self.prior).rand(rng, n)
        return np.stack(self._draws(rng, n))[choices, np.arange(n)]

    def __repr__(self) -> str:
        return show(type(self).__name__, {"components": self.components, "prior": self.prior})


def _declares_discrete(dist: Any) -> bool:
    if isinstance(dist, MixtureModel):
        return all(map(_declares_discrete, dist.components))
    return hasattr(dist, "discrete")


def _has_masses(dist: Any) -> bool:
    if isinstance(dist, MixtureModel):
        return any(dist._found_discrete.values()) or any(map(_has_masses, dist.components))
    return isinstance(dist, ZeroInflated) or bool(getattr(dist, "discrete", False))


def _without_zeros(values: Array) -> Array:
    return namespace_of(values).where(values == 0, nan, values)


class _Inflated(_Blends):
    def prepare(self, nest: Nest) -> None:
        p = self._stacked("p", PROBABILITY)
        self.varies_by_step = p.ndim > 1
        p = p if self.varies_by_step else p[:, None]
        self.chances = self.backend.xp.stack([p, 1 - p], axis=1)
        self.shares_zeros = self.dists[0].shares_zeros
        inner = [dist.dist for dist in self.dists]
        if self.shares_zeros:
            find, zero = Finder(self.backend, nest, {}), at_values(self.backend, [0])
            inner = [
                one if dist.discrete else on_one_measure(find, [one], [zero])[0]
                for dist, one in zip(self.dists, inner)
            ]
        self.nested = [nest(inner, self._paths(0))]

    def _seen_by_nested(self, data: Sequences) -> Sequences:
        if self.shares_zeros:
            return data
        return Sequences(self.backend, _without_zeros(self.backend.floats(data.obs_seq)))

    def _stretch_for_nested(self, stretch: Stretch) -> Stretch:
        if self.shares_zeros:
            return stretch
        x = self.backend.floats(stretch.obs)
        zero = self.backend.xp.reshape(x == 0, (-1,))
        return Stretch(filled(x, zero), zero, False)

    def _floor_for_nested(self, floor: SpreadFloor) -> SpreadFloor:
        return floor if self.shares_zeros else floor.after(_without_zeros)

    def _for_nested(self, weights: Array) -> Array:
        return weights[:, 1, :]

    def _set_chances(self, dist: Any, chances: Array) -> None:
        dist.p = self.backend.adopt(chances[0])

    def _zero_and_rest(self, stretch: Stretch) -> tuple[Array, Array]:
        obs = stretch.obs
        if tuple(obs.shape[1:]) not in ((), (1,)):
            raise ValueError(f"ZeroInflated needs obs_seq of shape (T,), not {tuple(obs.shape)}.")
        rest = self.nested[0].table(self._stretch_for_nested(stretch)._replace(absent=None))
        return self.backend.xp.reshape(obs == 0, (-1,)), rest

    def table(self, stretch: Stretch) -> Array:
        if self.shares_zeros or self.backend.xp is not np:
            return super().table(stretch)
        # Each step's part is known. Autodiff needs the blend, for the slope at a chance of zero.
        (zero, rest), logs = self._zero_and_rest(stretch), log(np, self.chances)
        table = rest + logs[:, 1]
        np.copyto(table, logs[:, 0], where=zero)
        return table

    def parts(self, stretch: Stretch) -> Array:
        xp, (zero, rest) = self.backend.xp, self._zero_and_rest(stretch)
        rest = rest if self.shares_zeros else xp.where(zero, -inf, rest)
        at_zero = xp.where(zero, xp.zeros_like(rest[0, :]), -inf)
        return xp.stack([xp.broadcast_to(at_zero, rest.shape), rest], axis=1)

    def gradient_(self, stretch: Stretch, weights: Array, slopes: Sequence[Any]) -> None:
        weights, by_chance = self._slopes(stretch, weights)
        rest = self._stretch_for_nested(stretch)
        self.nested[0].gradient_(rest, self._for_nested(weights), [slope.dist for slope in slopes])
        for slope, (at_zero, elsewhere) in zip(slopes, by_chance):
            slope.p = at_zero - elsewhere


class ZeroInflated(Blend):
    """Exactly 0 with probability `p`, and otherwise a draw from `dist`.

    A discrete `dist` can give zeros too. A continuous one cannot, and never sees them.
    """

    constraints: ClassVar[dict[str, str]] = {"p": "probability"}
    group = _Inflated

    @public
    def __init__(self, dist: Any, p: Any) -> None:
        self._accept([dist], scalar=True)
        self.p = PROBABILITY.accept(p, "ZeroInflated's p", extra_axes=1)
        self._found_discrete = is_discrete(dist)  # it cannot be drawn from once it is traced

    @property
    def components(self) -> list[Any]:
        return [self.dist]

    @components.setter
    def components(self, components: list[Any]) -> None:
        (self.dist,) = components

    def path(self, label: Label, k: int) -> str:
        return f"{path_of(label, self)}.dist"

    @property
    def discrete(self) -> bool:
        return bool(self.dist.discrete) if _declares_discrete(self.dist) else self._found_discrete

    @property
    def inflates_a_density(self) -> bool:
        return not self.discrete

    @property
    def shares_zeros(self) -> bool:
        """Whether `dist` has masses of its own, one of which may be at zero."""
        return self.discrete or _has_masses(self.dist)

    def _masses(self, outer: Finder) -> Masses | None:
        backend, whole = outer.backend, self.discrete
        inner = outer(self.dist) or (of_discrete(backend, self.dist, outer.nest) if whole else None)
        return of_any(backend, [at_values(backend, [0]), inner])

    @property
    def layout(self) -> Hashable:
        return np.shape(self.p), self.shares_zeros

    def _parts(self, backend: Backend) -> list[tuple[Array, Any]]:
        p, one = backend.floats(self.p), backend.floats(np.ones(1))
        return [(p, DiscreteNonParametric.of(0 * one, one)), (1 - p, self.dist)]

    def rand(self, rng: Any, n: int) -> Array:
        if self._draws_by_step(rng, n):  # as a mixture whose first component is the zero
            chances = np.broadcast_to(to_numpy(self.p), n)
            return np.array([
                0 if rng.random() < p else self._draw_at(rng, 0, t).item()
                for t, p in enumerate(chances)
            ])  # fmt: skip
        return np.where(rng.random(n) < to_numpy(self.p), 0, self._draws(rng, n)[0].reshape(n))

    def __repr__(self) -> str:
        return show(type(self).__name__, {"dist": self.dist, "p": self.p})
