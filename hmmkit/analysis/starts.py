"""Starting guesses drawn from the data: each divides the steps among the states in some way."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import distributions as families
from ..backend import Array
from ..data import Sequences
from ..emissions import Emissions
from ..models import HMM, Autoregression, ControlledEmissionHMM, LinearRegression
from ..models.controlled import takes_controls
from ..models.stored import StoredHMM
from ..protocol import fit_
from ..quoting import quote
from ..registry import to_numpy
from ..unobserved import observed, require_columns

MAX_SYMBOL, MAX_COLUMNS = 10**6, 5000
SYMBOLIC = (families.Categorical, families.DiscreteNonParametric)


def require_values(data: Sequences, obs_seq: Any) -> None:
    """`obs_seq` is as it was given, with any labels."""
    if data.values is None:
        raise TypeError("A fit cannot be traced. Call it outside jit, grad and vmap.")
    require_columns(data.values, obs_seq)


def require_one_column(values: Array, family: type, how: str = "pass") -> None:
    """Columns may be features, or the steps of sequences laid out in rows. Only the user knows."""
    if values.size != len(values):
        name = f"hk.{family.__name__}"
        joint = "Pass family=hk.MvNormal for columns that vary together. " * (name == "hk.Normal")
        raise ValueError(
            f"obs_seq has shape {values.shape}, but {family.__name__} needs one number a step. "
            f"{joint}For independent columns, {how} "
            f"family=hk.Product([{name}(...)] * {values.shape[-1]}). If each row is a sequence, "
            "hk.sequences(list(rows)) joins them."
        )


def require_few_columns(values: Array, name: str = "obs_seq") -> None:
    """Far more columns than a covariance could be fitted to are most often steps."""
    if values.size // len(values) > MAX_COLUMNS:
        raise ValueError(
            f"{name} has shape {values.shape}, but this fit needs the covariance of its columns, "
            f"so it takes at most {MAX_COLUMNS:,} columns. Time is the first axis."
        )


def template(family: Any, values: Array, controls: Array) -> Any:
    """A distribution of the right kind and size. One that is given as such is copied."""
    if family is families.Uniform or isinstance(family, families.Uniform):
        raise TypeError(
            "EM cannot move the ends of a Uniform outwards, so it needs your own guess."
        )
    if not isinstance(family, type):
        if not hasattr(family, "logdensityof"):
            raise TypeError(
                f"family must be a class such as hk.Normal, or a distribution, not {quote(family)}."
            )
        return copy.deepcopy(family)
    size = values.size // len(values)
    if family in (families.MvNormal, families.DiagNormal, families.IsoNormal):
        if family is not families.MvNormal:
            return family([0.0] * size, [1.0] * size if family is families.DiagNormal else 1.0)
        require_few_columns(values)
        return family([0.0] * size, np.eye(size).tolist())
    if family is families.Categorical:
        if np.nanmax(values) > MAX_SYMBOL:
            raise ValueError(
                f"Symbols must be numbered from 0 to {MAX_SYMBOL}, as hk.sequences does."
            )
        n_symbols = max(int(np.nanmax(values)), 0) + 1
        return family([1 / n_symbols] * n_symbols)
    if family is families.DiscreteNonParametric:
        support = np.unique(values[~np.isnan(values)]).tolist()
        return family(support, [1 / len(support)] * len(support))
    if family in (LinearRegression, Autoregression):
        if controls is None:
            return family([0.0])
        require_few_columns(controls, "control_seq")
        return family([0.0] * (controls.size // len(controls)))
    arguments: dict[Any, tuple[Any, ...]] = {families.Chi: (1,), families.Chisq: (1,)}
    if family is families.Dirichlet:
        return family([1] * size)
    if family is families.LocationScaleTDist:
        return family(float(np.nanmedian(values)), float(np.nanstd(values)) or 1, 5)
    if family is families.Multinomial:
        return family(np.nanmax(values.reshape(len(values), -1).sum(axis=1)), [1 / size] * size)
    try:
        if family is not families.Binomial:  # its number of trials cannot be guessed
            return family(*arguments.get(family, ()))
    except TypeError:
        pass
    raise TypeError(
        f"{family.__name__} needs parameters. Pass one such distribution as family, with any "
        "plausible values, as in family=hk.Binomial(10, 0.5)."
    )


def _standardized(columns: Array) -> Array:
    seen = ~np.isnan(columns)
    centered = np.where(seen, columns - np.nansum(columns, 0) / np.maximum(seen.sum(0), 1), 0)
    return (
        centered / np.where(centered.any(axis=0), np.hypot.reduce(centered), 1) * len(seen) ** 0.5
    )


def _by_neighbours(values: Array, n_states: int) -> Array:
    """Symbols as points, close together if they have the same symbols before and after them."""
    _, symbols = np.unique(values.reshape(-1), return_inverse=True)
    commonest = np.argsort(np.argsort(-np.bincount(symbols), kind="stable"))
    symbols = np.minimum(commonest[symbols], 255)
    counts = np.bincount(symbols)
    pairs = np.bincount(symbols[:-1] * len(counts) + symbols[1:], minlength=len(counts) ** 2)
    expected = np.outer(counts, counts) / len(symbols)
    surplus = (pairs.reshape(expected.shape) - expected) / np.sqrt(expected)
    axes, sizes, _ = np.linalg.svd(np.hstack([surplus, surplus.T]), full_matrices=False)
    return (axes * sizes / np.sqrt(counts)[:, None])[symbols, : max(n_states - 1, 1)]


def coordinates(dist: Any, values: Array, controls: Array, n_states: int) -> Array:
    """(T, D) points whose distances mean something."""
    if values.dtype == object:
        return _by_neighbours(np.array([*map(repr, values)]), n_states)
    if isinstance(dist, SYMBOLIC):
        return _by_neighbours(values, n_states)
    if isinstance(dist, LinearRegression | Autoregression):
        means = controls.reshape(len(controls), -1) @ to_numpy(dist.coeffs)
        return _standardized(values.reshape(-1, 1) - means[:, None])
    return _standardized(values.reshape(len(values), -1).astype(float))


def nearest_centers(rng: np.random.Generator, points: Array, n_states: int) -> Array:
    """Each centre is a point, drawn by its distance from those before."""
    states, nearest = np.zeros(len(points), dtype=np.int64), np.full(len(points), np.inf)
    for k in range(n_states):
        chances = np.cumsum(nearest if k else np.ones(len(points)))
        center = points[chances.searchsorted(rng.random() * chances[-1])]
        distances = np.hypot.reduce(points - center, axis=1, initial=0)
        states[distances < nearest], nearest = k, np.minimum(distances, nearest)
    return states


def by_time(rng: np.random.Generator, n_steps: int, n_states: int) -> Array:
    length = int(np.clip(n_steps // (4 * n_states), 1, 25))
    return np.repeat(rng.integers(n_states, size=n_steps // length + 1), length)[:n_steps]


def divisions(rng: np.random.Generator, points: Array, n_states: int) -> Iterator[Array]:
    """Without end, by turns: by value, by rank, by the level and spread nearby, and by time."""
    from scipy.ndimage import uniform_filter1d

    n_steps = len(points)
    while True:
        yield nearest_centers(rng, points, n_states)
        ranks = (points @ rng.standard_normal(points.shape[1])).argsort(kind="stable").argsort()
        yield rng.dirichlet([4] * n_states).cumsum()[:-1].searchsorted(ranks / n_steps)
        yield nearest_centers(rng, points, n_states)
        for features in (points, np.log(abs(points) + 0.1)):
            nearby = uniform_filter1d(features, int(rng.integers(3, 20)), axis=0)
            yield nearest_centers(rng, nearby, n_states)
        yield by_time(rng, n_steps, n_states)


def renumbered(states: Array, like: Array, n_states: int) -> Array:
    """To agree with the other path as far as can be. Its steps of -1 have no say."""
    from scipy.optimize import linear_sum_assignment

    overlaps = np.bincount((states * n_states + like)[like >= 0], minlength=n_states**2)
    return linear_sum_assignment(overlaps.reshape(n_states, -1), maximize=True)[1][states]


def is_controlled(dist: Any, controls: Array) -> bool:
    return isinstance(dist, LinearRegression | Autoregression) or (
        controls is not None and takes_controls(dist)
    )


class Guesses:
    """`pooled` is fitted to all the data. `points` and paths cover only the `steps` observed."""

    def __init__(self, rng: np.random.Generator, pooled: Any, data: Sequences, n_states: int):
        self.rng, self.pooled, self.data, self.n_states = rng, pooled, data, n_states
        self.controls = None if data.control_seq is None else to_numpy(data.control_seq)
        for _ in range(2):
            fit_(pooled, data.obs_seq, control_seq=data.control_seq)
        self.steps = np.flatnonzero(observed(data.values).any(axis=1))
        controls = None if self.controls is None else self.controls[self.steps]
        self.points = coordinates(pooled, data.values[self.steps], controls, n_states)

    def _fit_(self, dist: Any, own: Array, possible: Array) -> None:
        """With a little of all the data too, so that it starts neither collapsed nor shut out.

        It sees only the `possible` steps: a density beside a point mass must not see that value.
        """
        if isinstance(dist, families.MixtureModel) and own.any():
            return self._fit_mixture_(dist, own, possible)
        spare = 0.1 if isinstance(dist, SYMBOLIC) else 1e-3
        weights = np.zeros(self.data.n_steps)
        weights[self.steps] = possible * (own + max(spare * own.mean(), 1 / len(own)))
        data = self.data if possible.all() else self.data.leaving_out(weights == 0)
        fit_(dist, data.obs_seq, control_seq=data.control_seq, weights=weights)

    def _fit_mixture_(self, dist: Any, own: Array, possible: Array) -> None:
        """Components that can produce the same values divide those among them, narrowest first."""
        dist.separate_(set())
        backend, stretch = self.data.backend, self.data.at(self.steps)._replace(absent=None)
        with backend.computing():
            group: Any = Emissions(backend, [dist], named=False, stacked=True).groups[0]
            reaches = possible & (to_numpy(group.parts(stretch))[0] > -np.inf)
        alike: dict[bytes, list[int]] = {}
        for k, reach in enumerate(reaches):
            alike.setdefault(reach.tobytes(), []).append(k)
        sizes = np.zeros(len(reaches))
        for members in sorted(alike.values(), key=lambda members: reaches[members[0]].sum()):
            reach, parts = reaches[members[0]], np.full(len(own), -1)
            shared, own = own & reach, own & ~reach
            if shared.any():
                parts[shared] = nearest_centers(self.rng, self.points[shared], len(members))
            for part, k in enumerate(members if reach.any() else ()):
                self._fit_(dist.components[k], parts == part, reach)
            sizes[members] = (shared.sum() + 1) / len(members)
        dist.prior = backend.adopt(sizes / sizes.sum())

    def from_states(self, states: Array) -> StoredHMM:
        n_states = self.n_states
        dists = [copy.deepcopy(self.pooled) for _ in range(n_states)]
        for k, dist in enumerate(dists):
            self._fit_(dist, states == k, np.ones(len(states), bool))
        moves = np.bincount(states[:-1] * n_states + states[1:], minlength=n_states**2) + 0.5
        moves = moves.reshape(n_states, n_states)
        trans = 0.9 * moves / moves.sum(axis=1, keepdims=True) + 0.1 / n_states
        kind = ControlledEmissionHMM if is_controlled(self.pooled, self.controls) else HMM
        return kind([1 / n_states] * n_states, trans.tolist(), dists)
