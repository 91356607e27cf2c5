"""Each coordinate's distribution at some steps, given the probability of each state there."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backend import Array, Backend
from ..data import as_phases
from ..distributions.pieces import EVERY_STEP, Column, Piece, split
from ..models import ControlBoundEmission
from ..models.regression import Regression
from ..registry import to_numpy


def _pieces(dist: Any, chances: Array) -> Iterator[Piece]:
    """Of one state."""
    if hasattr(dist, "by_phase"):
        phases = as_phases(to_numpy(dist.control_seq), len(dist.by_phase))
        groups = np.split(np.argsort(phases, kind="stable"), np.bincount(phases).cumsum()[:-1])
        for own, steps in zip(dist.by_phase, groups):
            if len(steps):
                yield Piece(steps, chances[steps], own)
    elif isinstance(dist, ControlBoundEmission) and isinstance(dist.dist, Regression):
        yield Piece(EVERY_STEP, chances, dist.dist.given(dist.control_seq))
    else:
        yield Piece(EVERY_STEP, chances, dist)


class Marginals:
    """Of steps of this `shape`, which come from `dists` with the (T, N) `chances`."""

    def __init__(
        self, backend: Backend, dists: Sequence[Any], chances: Array, shape: tuple[int, ...]
    ) -> None:
        self.backend, self.n_steps, self.shape = backend, len(chances), shape
        self.pieces = [piece for dist, p in zip(dists, chances.T) for piece in _pieces(dist, p)]

    def column(self, k: int) -> Column:
        pieces = (part for one in self.pieces for part in split(self.backend, one, k, self.shape))
        return Column(self.backend, self.n_steps, pieces)

    def each(self, of: Callable[[Column, int], Array]) -> Array:
        """(T, *shape), from `of(column, k)`. A column that has none is NaN, unless all are."""
        found, errors = np.full((self.n_steps, math.prod(self.shape)), np.nan), {}
        for k in range(found.shape[1]):
            try:
                found[:, k] = of(self.column(k), k)
            except TypeError as error:
                errors[k] = error
        if len(errors) == found.shape[1]:
            raise errors[0]
        for k, cause in errors.items():
            warnings.warn(f"Column {k} is left as NaN. {cause}", stacklevel=3)
        return found.reshape(self.n_steps, *self.shape)
