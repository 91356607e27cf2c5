"""The default backend: NumPy arrays, with the recursions compiled by Numba."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from hmmkit.backend import Array, Backend, Formula
from hmmkit.recursions import Recursions

from .kernels import paths, tables
from .recursions import KernelRecursions

__all__ = ["NumpyBackend"]


def _doubles(array: Array) -> Array:
    """In the one form that kernels are compiled for."""
    doubles = np.ascontiguousarray(array, dtype=np.float64)
    return doubles if doubles.flags.writeable else doubles.copy()


class NumpyBackend(Backend):
    name = "numpy"
    xp = np
    block_values = 2**17

    @staticmethod
    def owns(array: Any) -> bool:
        return isinstance(array, np.ndarray | np.generic)

    def from_numpy(self, array: Array) -> Array:
        return array

    @staticmethod
    def to_numpy(array: Array) -> Array:
        return np.asarray(array)

    def asarray(self, value: Any) -> Array:
        if type(value) is np.ndarray and value.dtype == self.dtype:
            return value
        return super().asarray(value)

    def adopt(self, parameter: Any) -> Any:
        return parameter if type(parameter) is float else self.asarray(parameter)[()]

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        return array.take(indices, axis=axis, mode="clip")

    def columns(self, obs: Array) -> Array:
        return np.ascontiguousarray(obs.T, dtype=self.dtype)

    def sum_squares(self, array: Array) -> Array:
        return np.einsum("ndt,ndt->nt", array, array)

    def map_repeated(self, function: Callable[[Array], Array], values: Array) -> Array:
        indices = values.astype(np.int64)
        top = indices.max()
        if top > len(values) // 2 or indices.min() < 0 or (indices != values).any():
            return function(values)
        return function(np.arange(top + 1, dtype=values.dtype)).take(indices)

    def quietly(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def gammaln(self, x: Array) -> Array:
        from scipy.special import gammaln  # slow to import, and most models do without

        return gammaln(x)

    def bin_sums(self, weights: Array, bins: Array, n_bins: int) -> Array:
        return np.array([np.bincount(bins, row, n_bins) for row in weights])

    @cached_property
    def recursions(self) -> Recursions:
        return KernelRecursions(self) if self.kernels else Recursions(self)

    def tabulate(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        n_steps = len(per_step[0])
        if not self.kernels or n_steps < tables.WIDTH or any(p.ndim > 1 for p in per_state):
            return super().tabulate(formula, per_step, per_state)
        table = np.empty((len(per_state[0]), n_steps))
        tables.tabulator(formula)((*map(_doubles, per_step),), (*map(_doubles, per_state),), table)
        return table

    def power_sums(self, values: Array, weights: Array, centers: Array) -> Sequence[Array]:
        if not self.kernels:
            return super().power_sums(values, weights, centers)
        if weights.dtype != np.float64 or weights.strides[1] != 8:
            weights = _doubles(weights)
        sums = np.empty((3, len(weights)))
        tables.power_sums(_doubles(values), weights, _doubles(centers), sums)
        return sums[0], sums[1], sums[2]

    def walk(self, thresholds: Array, uniforms: Array) -> Array:
        if not self.kernels:
            return super().walk(thresholds, uniforms)
        path = np.empty(len(uniforms), dtype=np.int64)
        paths.walk(thresholds, uniforms, path)
        return path
