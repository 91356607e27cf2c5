"""Point masses beside densities. A density gives an exact value no probability, so it gets no
share of a value at which another part has a mass.

Where the masses lie depends on a distribution's kind and constants, and never on what is fitted.
So a mass whose probability is zero still claims its value, and EM climbs one likelihood.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, reduce
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, Stretch, filled
from ..registry import peek, to_numpy
from .categorical import Categorical, DiscreteNonParametric
from .compound import Compound, Group, Nest, Product
from .family import Family
from .floors import Label, SpreadFloor, path_of
from .moments import Statistics
from .poisson import Poisson, is_count
from .trials import Bernoulli, Binomial, Geometric, Multinomial, NegativeBinomial


def draws_are_whole(dist: Any) -> bool | None:
    """None if it cannot be drawn from."""
    try:
        draws = to_numpy(dist.rand(np.random.default_rng(0), 32))
        return bool((draws == np.floor(draws)).all())
    except Exception:  # it is the user's code, which may also be traced or vary by step
        return None


def is_discrete(dist: Any) -> bool:
    """What it declares, or else whether its draws are whole numbers."""
    found = dist.discrete if hasattr(dist, "discrete") else draws_are_whole(dist)
    if found is None:
        raise TypeError(
            f"Give {type(dist).__name__} the attribute `discrete = True` if it has a mass at each "
            "value, or `discrete = False` if it has a density. Its draws could not settle that."
        )
    return bool(found)


class Masses(NamedTuple):
    key: Hashable  # equal for masses at the same places
    count: Callable[[Array], Array]  # from (T, D) floats: how many coordinates are at a mass
    alone: bool  # whether there is no density beside them
    built_in: bool = True  # if not, the distribution may give other values a finite score


def _key(constant: Any) -> Hashable:
    values = peek(constant)
    return id(constant) if values is None else values.astype(np.float64).tobytes()


def at_values(backend: Backend, support: Any) -> Masses:
    xp = backend.xp

    def count(x: Array) -> Array:
        ordered, x = xp.sort(backend.floats(support)), x[:, 0] + 0.0  # Torch wants it contiguous
        return backend.floats(backend.take(ordered, xp.searchsorted(ordered[:-1], x)) == x)

    return Masses(("values", _key(support)), count, True)


def _at_counts(backend: Backend, largest: Any) -> Masses:
    def count(x: Array) -> Array:
        counts = is_count(backend.xp, x) & (x <= backend.floats(largest)[..., None])
        return backend.xp.sum(backend.floats(counts), axis=1)

    return Masses(("counts", _key(largest)), count, True)


def _at_finite_scores(backend: Backend, dist: Any, nest: Nest) -> Masses:
    """A formula for counts may be finite between them too, but then those are no masses."""
    xp, emissions = backend.xp, nest([dist], [None])

    def scores(x: Array) -> Array:
        steps = x if x.shape[1] > 1 else x[:, 0]
        return emissions.table(Stretch(steps, None, False))[0, :] > -inf

    def count(x: Array) -> Array:
        apart = xp.all(x == xp.floor(x), axis=1) | ~scores(x * (1 + 2.0**-20))
        return x.shape[1] * backend.floats(scores(x) & apart)

    return Masses(id(dist), count, True, False)


def of_discrete(backend: Backend, dist: Any, nest: Nest) -> Masses:
    if getattr(type(dist), "logdensityof", None) is Family.logdensityof:
        if isinstance(dist, DiscreteNonParametric):
            return at_values(backend, dist.support)
        if isinstance(dist, Categorical):
            return _at_counts(backend, np.shape(dist.p)[0] - 1)
        if isinstance(dist, Bernoulli | Binomial | Multinomial):
            return _at_counts(backend, getattr(dist, "n", 1))
        if isinstance(dist, Poisson | Geometric | NegativeBinomial):
            return _at_counts(backend, inf)
    return _at_finite_scores(backend, dist, nest)


def _joined(parts: Sequence[Masses | None], count: Callable[[Array], Array], key: Any) -> Masses:
    alone = all(part and part.alone for part in parts)
    return Masses(key, count, alone, all(part.built_in for part in parts if part))


def of_any(backend: Backend, parts: Sequence[Masses | None]) -> Masses | None:
    """Of a mixture of parts, where None stands for a density."""
    distinct = {part.key: part for part in parts if part}

    def count(x: Array) -> Array:
        return reduce(backend.xp.maximum, (part.count(x) for part in distinct.values()))

    return _joined(parts, count, frozenset(distinct)) if distinct else None


def of_columns(backend: Backend, parts: Sequence[Masses | None]) -> Masses | None:
    """Of a product. A step that one of its discrete columns rules out is at no mass."""

    def count(x: Array) -> Array:
        total, possible = 0.0, 1.0
        for k, part in enumerate(parts):
            if part:
                own = part.count(x[:, k : k + 1])
                total = total + own
                if part.alone:
                    possible = possible * backend.xp.where(backend.xp.isnan(x[:, k]), 1.0, own)
        return total * possible

    return _joined(parts, count, tuple(p and p.key for p in parts)) if any(parts) else None


def leaves_of(dist: Any) -> list[Any]:
    """The distributions within it that are not made of others."""
    if not isinstance(dist, Compound):
        return [dist]
    return [leaf for one in dist.components for leaf in leaves_of(one)]


class Finder(NamedTuple):
    """Finds the masses of a distribution, or None if it has only a density."""

    backend: Backend
    nest: Nest
    undeclared: dict[str, bool]  # by class, whether those that do not say are discrete

    def __call__(self, dist: Any) -> Masses | None:
        if isinstance(dist, Product):
            return of_columns(self.backend, [self(one) for one in dist.components])
        if hasattr(dist, "_masses"):
            found: Masses | None = dist._masses(self)
            return found
        discrete = getattr(dist, "discrete", self.undeclared.get(type(dist).__qualname__))
        return of_discrete(self.backend, dist, self.nest) if discrete else None


class _Yielded(Group):
    def prepare(self, nest: Nest) -> None:
        self.nested = [nest([dist.components[0] for dist in self.dists], self.states)]

    def _hidden(self, obs: Array) -> Array:
        xp, own, others = self.backend.xp, self.dists[0].own, self.dists[0].others
        x = xp.reshape(self.backend.floats(obs), (obs.shape[0], -1))
        if own is None:
            return others.count(x) > 0
        count = own.count(x)
        return count == 0 if own.alone else count < others.count(x)

    def _seen(self, stretch: Stretch) -> Stretch:
        hidden = self._hidden(stretch.obs)
        return Stretch(filled(stretch.obs, hidden), hidden, stretch.has_gaps)

    def table(self, stretch: Stretch) -> Array:
        seen = self._seen(stretch)
        return self.backend.xp.where(
            seen.absent, -inf, self.nested[0].table(seen._replace(absent=None))
        )

    def _statistics(self, stretch: Stretch, weights: Array) -> tuple[Array, list[Statistics]]:
        return None, [self.nested[0].statistics(self._seen(stretch), weights)]

    def _update(
        self, counts: Array, nested: list[Statistics], floor: SpreadFloor, dead: Array
    ) -> None:
        self.nested[0].update(nested[0], floor, dead)

    def gradient_(self, stretch: Stretch, weights: Array, slopes: Sequence[Any]) -> None:
        """`slopes` are shaped like the distributions within."""
        self.nested[0].gradient_(self._seen(stretch), weights, slopes)

    def fit_(self, data: Sequences, gamma: Array) -> None:
        xp, obs = self.backend.xp, self.backend.floats(data.obs_seq)
        hidden = xp.reshape(self._hidden(data.whole.obs), (-1,) + (1,) * (obs.ndim - 1))
        self.nested[0].fit_(Sequences(self.backend, xp.where(hidden, nan, obs)), gamma)


class Yielding(Compound):
    """For the length of a call: a part of a mixture, which never sees the others' masses."""

    group = _Yielded

    def __init__(self, dist: Any, own: Masses | None, others: Masses) -> None:
        self.components, self.own, self.others = [dist], own, others

    @property
    def layout(self) -> Hashable:
        return self.own and (self.own.key, self.own.alone), self.others.key

    def path(self, label: Label, k: int) -> str:
        return path_of(label, self.components[0])


def on_one_measure(find: Finder, parts: Sequence[Any], more: Sequence[Masses] = ()) -> list[Any]:
    """The parts of a mixture that may have `more` masses, each kept from those of the others."""
    masses = [find(one) for one in parts]
    whole = of_any(find.backend, [*masses, *more])
    if whole is None or whole.alone or len({own and own.key for own in (*masses, *more)}) == 1:
        return list(parts)
    return [
        one if own and own.alone and own.built_in else Yielding(one, own, whole)
        for one, own in zip(parts, masses)
    ]


def _has_exact_values(dist: Any) -> bool:
    """Whether it singles out some values. A family of counts may stand beside a density that
    approximates another, so it does not.
    """
    if isinstance(dist, Compound):
        return getattr(dist, "inflates_a_density", False) or any(
            map(_has_exact_values, dist.components)
        )
    return isinstance(dist, DiscreteNonParametric)


@lru_cache
def _may_have_exact_values(*kinds: type) -> bool:
    return any(issubclass(kind, Compound | DiscreteNonParametric) for kind in kinds)


def _kinds(dist: Any) -> Hashable:
    return type(dist), *map(_kinds, dist.components if isinstance(dist, Compound) else ())


def differ_in_masses(dists: Sequence[Any]) -> bool:
    """Whether one state may have a mass at a value where another has only a density."""
    if not _may_have_exact_values(*{*map(type, dists)}):
        return False
    return any(map(_has_exact_values, dists)) and len(set(map(_kinds, dists))) > 1


def states_on_one_measure(backend: Backend, dists: Sequence[Any], nest: Nest) -> Sequence[Any]:
    """States compete for a step as the parts of a mixture do."""
    return on_one_measure(Finder(backend, nest, {}), dists) if differ_in_masses(dists) else dists
