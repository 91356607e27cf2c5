"""Sums over all the lengths that a stay could have, however long.

A grid holds every short length. Beyond those it has panels, which double in width, and a few nodes
in each stand for all its lengths. A panel is halved where some distribution is not smooth in it.
Mixtures are taken apart first, since a rare component can hide under a common one.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from .backend import Array, Backend
from .data import Stretch
from .distributions import (
    Binomial,
    Categorical,
    DiscreteNonParametric,
    Geometric,
    NegativeBinomial,
    Poisson,
)
from .distributions.of_scipy import ScipyDistribution
from .distributions.poisson import is_count
from .emissions import Emissions, compounds, inherits
from .logspace import finite, log, logsumexp
from .registry import peek, to_numpy

N_NODES, NARROW = 16, 128  # a panel no wider than this holds every length
FARTHEST = 2**40  # past this, formulas with log-gamma functions keep few digits
FARTHEST_SMOOTH = 2**62  # for the families below, which do keep them
FARTHEST_INTEGER = 2**20  # for code that takes only integers, whose cubes must not overflow
SEARCHED = 2**17  # the lengths that are tried one by one for a mass that the panels miss
SMOOTH = (Poisson, Geometric, NegativeBinomial, Binomial)  # each has one mode

Panels = tuple[tuple[int, int], ...]  # each one's first length and width


class Grid(NamedTuple):
    lengths: Array  # less one, as `dur_dists` count; in order
    log_weights: Array  # how many lengths each stands for
    panels: Panels
    firsts: Array  # where each panel's nodes begin


@cache
def _rule(width: int) -> tuple[Array, Array]:
    """Whole nodes near Gauss's, and weights that sum any polynomial of lower degree exactly."""
    if width <= NARROW:
        return np.arange(width), np.ones(width)

    def basis(x: Array) -> Array:
        return legendre.legvander(2 * (x / (width - 1)) - 1, N_NODES - 1)

    nodes = np.rint((legendre.leggauss(N_NODES)[0] + 1) / 2 * (width - 1)).astype(np.int64)
    half, weights = _rule(width // 2)
    sums = weights @ (basis(half) + basis(half + width // 2))
    return nodes, np.linalg.solve(basis(nodes).T, sums)


def _grid(size: int, panels: Panels) -> Grid:
    lengths = [np.arange(size), *(first + _rule(width)[0] for first, width in panels)]
    weights = np.concatenate([np.ones(size), *(_rule(width)[1] for _, width in panels)])
    return Grid(
        np.concatenate(lengths), np.log(weights), panels, np.cumsum([*map(len, lengths)])[:-1]
    )


@lru_cache(maxsize=256)
def _doubling(size: int, farthest: int) -> Panels:
    unit = 1 << size.bit_length() - 1
    count = max((farthest // unit).bit_length() - 1, 2)
    return tuple((size + (unit << k) - unit, unit << k) for k in range(count))


_short_grid = lru_cache(maxsize=16)(_grid)


def _plain_grid(size: int, farthest: int) -> Grid:
    return (_short_grid if size < 2**14 else _grid)(size, _doubling(size, farthest))


def _halved(grid: Grid, chosen: Array) -> Grid | None:
    """None if the chosen panels already hold every length."""
    panels: list[tuple[int, int]] = []
    for (first, width), is_chosen in zip(grid.panels, chosen):
        half = width // 2
        split = is_chosen and width > NARROW
        panels += [(first, half), (first + half, half)] if split else [(first, width)]
    return _grid(grid.firsts[0], tuple(panels)) if len(panels) > len(grid.panels) else None


def parts_of(backend: Backend, dist: Any, name: str) -> list[tuple[Array, Any, str]]:
    """The probability, distribution and name of each part that is no mixture itself."""
    if not (compounds(dist, "logdensityof") and hasattr(dist, "_parts")):
        return [(1.0, dist, name)]
    return [
        (chance * share, inner, path)
        for k, (chance, part) in enumerate(dist._parts(backend))
        for share, inner, path in parts_of(backend, part, dist.path(name, k))
    ]


def _listed(dist: Any) -> tuple[Array, Array] | None:
    """The values and probabilities of a distribution that is a list of those."""
    if isinstance(dist, Categorical | DiscreteNonParametric) and inherits(dist, "logdensityof"):
        return getattr(dist, "support", np.arange(np.shape(dist.p)[0])), dist.p
    if isinstance(dist, ScipyDistribution) and hasattr(family := dist.frozen.dist, "xk"):
        return family.xk + dist.loc, family.pk
    return None


def gives_counts(dist: Any) -> bool:
    """False if it is known to give some value that is negative or not whole."""
    if compounds(dist, "logdensityof"):
        return all(map(gives_counts, dist.components))
    if (listed := _listed(dist)) is not None:
        values, chances = map(peek, listed)
        return values is None or chances is None or bool(is_count(np, values[chances > 0]).all())
    if isinstance(dist, ScipyDistribution):
        return bool(is_count(np, np.asarray(dist.frozen.support()[0])).all())
    return True


class Tails:
    """The `table` of some distributions that are no mixtures, on a `grid` that suits them all."""

    def __init__(
        self,
        backend: Backend,
        dists: Sequence[Any],
        names: Sequence[str],
        size: int,
        to_impute: bool,
    ) -> None:
        """A sum that is large can be had from its complement, but `to_impute` needs every mode."""
        self.backend, self.emissions = backend, Emissions(backend, dists, names)
        self.lists = [*map(_listed, dists)]
        self.is_unlisted = np.array([listed is None for listed in self.lists])
        self.is_unknown = self.is_unlisted & [type(dist) not in SMOOTH for dist in dists]
        self.eps, self.dtype = float(np.finfo(backend.precision).eps), "float64"
        farthest = FARTHEST_SMOOTH if to_impute and not self.is_unknown.any() else FARTHEST
        try:
            self._tabulate(_plain_grid(size, farthest))
        except Exception:  # users' code may index or allocate by length; other errors come again
            self.dtype, farthest = "int64", FARTHEST_INTEGER
            self._tabulate(_plain_grid(size, farthest))
        examined = self.is_unlisted if to_impute else self.is_unknown
        if (to_impute or examined.any()) and peek(self.table) is not None:
            self._refine(examined, to_impute)
            masses = np.exp(self._masses()[self.is_unknown])
            missed = 1 - masses.sum(axis=1)
            missed -= 100 * masses[:, self.grid.firsts[-1] :].sum(axis=1)  # in a heavy tail
            found_anyway = inf if to_impute else self.unmistakable
            if size < SEARCHED and ((missed > self.eps**0.7) & (missed <= found_anyway)).any():
                self._tabulate(_plain_grid(SEARCHED, farthest))
                self._refine(examined, to_impute)

    @property
    def unmistakable(self) -> float:
        """Probabilities that fall further short of 1 than this were not just rounded."""
        return float(64 * self.eps**0.5)

    def _tabulate(self, grid: Grid) -> None:
        backend, lengths = self.backend, grid.lengths.astype(self.dtype)
        table = backend.floats(self.emissions.table(Stretch(backend.asarray(lengths), None, False)))
        if self.is_unknown.any():  # a formula may overflow out there
            is_far = backend.asarray(np.arange(len(lengths)) >= grid.firsts[0])
            table = backend.xp.where(is_far & ~(table < inf), -inf, table)
        self.grid, self.table = grid, table

    def _masses(self) -> Array:
        return to_numpy(self.table) + self.grid.log_weights

    def _refine(self, examined: Array, with_lists: bool) -> None:
        """Halve the panels that hold a listed value, or are steep and hold a mode or much mass."""
        values = [to_numpy(listed[0]) for listed in self.lists if listed and with_lists]
        marks = np.sort(np.concatenate([[], *values]))
        while True:
            grid, logs, masses = self.grid, to_numpy(self.table)[examined], self._masses()[examined]
            high, low = (f.reduceat(logs, grid.firsts, axis=1) for f in (np.maximum, np.minimum))
            firsts, widths = np.array(grid.panels).T
            beyond = logsumexp(np, masses[:, grid.firsts[0] // 4 :], 1)
            before = np.hstack([logs[:, grid.firsts[0] - 1, None], high[:, :-1]])
            after = np.hstack([high[:, 1:], low[:, -1:]])
            matters = high + np.log(widths) > beyond[:, None] - 30
            matters |= (high >= before) & (high >= after)
            chosen = (matters & (high - low > 12)).any(axis=0)
            chosen |= marks.searchsorted(firsts) < marks.searchsorted(firsts + widths)
            if len(grid.lengths) > grid.firsts[0] + SEARCHED or not (
                finer := _halved(grid, chosen)
            ):
                return
            self._tabulate(finer)

    def log_beyond(self, n: int) -> Array:
        """For each, the log-probability of `n` or more."""
        backend, xp, grid = self.backend, self.backend.xp, self.grid
        limits = n, *grid.firsts[[0, -1]].tolist(), self.eps, self.unmistakable
        arrays = self.table, backend.floats(grid.log_weights)
        (beyond,) = backend.compile(_log_beyond)(backend, limits, arrays)
        if self.is_unlisted.all():
            return beyond

        def of_list(values: Array, chances: Array) -> Array:
            values = backend.floats(values)
            counted = (values >= n) & (values == xp.floor(values))
            return log(xp, xp.sum(xp.where(counted, backend.floats(chances), 0.0)))

        return xp.stack([of_list(*own) if own else beyond[k] for k, own in enumerate(self.lists)])


def _log_total(backend: Backend, logs: Array) -> Array:
    """`logsumexp` along rows, which may be long enough for a kernel."""
    top = finite(backend.xp, backend.xp.max(logs, axis=1))
    return log(backend.xp, backend.xp.sum(backend.exp(logs - top[:, None]), axis=1)) + top


def _log_beyond(backend: Backend, limits: Any, arrays: Any) -> tuple[Array]:
    """One minus the rest loses a small tail, and a sum on the grid loses what lies off the grid."""
    xp, (n, size, last_panel, eps, unmistakable), masses = backend.xp, limits, arrays[0] + arrays[1]
    summed, left = _log_total(backend, masses[:, n:]), -xp.expm1(_log_total(backend, masses[:, :n]))
    is_heavy = xp.sum(xp.exp(masses[:, last_panel:]), axis=1) > 8 * eps
    is_large = (left > eps**0.2) | (left - xp.exp(summed) > unmistakable) | (is_heavy & (left > 0))
    # A sum that is too large is kept, so that the check of the total sees it.
    is_large = is_large & (xp.sum(backend.exp(masses[:, n:size]), axis=1) - left < 1e-4)
    return (xp.where(is_large, xp.log(xp.where(is_large, left, 1.0)), summed),)
