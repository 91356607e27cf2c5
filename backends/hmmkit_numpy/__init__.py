"""The default backend: NumPy arrays, with the recursions compiled by Numba."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numba
import numpy as np

from hmmkit.backend import Array, Backend, Formula
from hmmkit.gaps import Gaps
from hmmkit.recursions import Recursions

from . import threads
from .gaps import KernelGaps
from .kernels import blends, layout, marginals, online, paths, stationary, tables
from .memory import DOUBLE, doubles, floats, recycled
from .recursions import KernelRecursions

__all__ = ["KernelRecursions", "NumpyBackend"]


_NO_OFFSETS = np.empty(0, np.int64)


def _rows(table: Array) -> Array:
    """Like `doubles`, but rows may lie apart."""
    return table if table.dtype == np.float64 and table.strides[1] == 8 else doubles(table)


def _exp(xp: Any, x: Array, unused: Array) -> Array:
    return xp.exp(x)


class NumpyBackend(Backend):
    name = "numpy"
    xp: ClassVar[Any] = np
    block_values = 2**18

    def __init__(self, device: Any = None, precision: str = "float64", kernels: bool = True):
        kernels = kernels and not numba.config.DISABLE_JIT  # they cannot run as plain Python
        super().__init__(device, precision, kernels)
        self.fuses_tables, self._numpy_dtype = kernels, np.dtype(precision)

    @staticmethod
    def owns(array: Any) -> bool:
        return isinstance(array, np.ndarray | np.generic)

    def from_numpy(self, array: Array) -> Array:
        return array

    @staticmethod
    def to_numpy(array: Array) -> Array:
        return np.asarray(array)

    def asarray(self, value: Any) -> Array:
        if type(value) is np.ndarray and (
            value.dtype == self._numpy_dtype or value.dtype.kind == "i"
        ):
            return value
        return super().asarray(value)

    def adopt(self, parameter: Any) -> Any:
        if type(parameter) is float or type(parameter) is self.dtype:
            return parameter
        array = self.asarray(parameter)
        return array if array.ndim else array[()]

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        if axis != 1 or array.ndim != 2 or len(indices) < 1024 or not self.kernels:
            return array.take(indices, axis, None, "clip")
        if array.shape[1] > len(indices):  # too large to copy into the kernel's form
            return array[:, indices]
        columns = recycled(len(array), len(indices))
        tables.take_columns(doubles(array), np.require(indices, np.int64, ["C", "W"]), columns)
        return columns

    def rows(self, array: Array, steps: Array) -> Array:
        shape = array.shape
        if len(steps) > 2**14 and len(shape) == 1 and array.dtype == DOUBLE:
            return array.take(steps, 0, recycled(1, len(steps))[0], "clip")
        as_columns = len(shape) == 2 and min(shape[1], len(steps)) >= 4 and self.kernels
        if not (as_columns and array.dtype == DOUBLE and array.flags.c_contiguous):
            return array.take(steps, 0, None, "clip")
        columns = recycled(shape[1], len(steps))
        layout.take_transposed(array, np.require(steps, np.int64, ["C", "W"]), columns)
        return columns.T

    def columns(self, obs: Array) -> Array:
        return np.ascontiguousarray(obs.T, dtype=self.dtype)

    def squared_distances(self, columns: Array, centers: Array, whiteners: Array) -> Array:
        if not self.kernels or columns.shape[-1] < 8:
            return super().squared_distances(columns, centers, whiteners)
        rows = columns.reshape(-1, columns.shape[-1])
        distances = recycled(len(centers), rows.shape[1])
        tables.squared_distances(*map(doubles, (rows, centers, whiteners)), distances)
        return distances

    def gaps(self, columns: Array, mu: Array, precision: Array) -> Gaps:
        if not self.kernels:
            return super().gaps(columns, mu, precision)
        return KernelGaps(columns, mu, precision)

    def inner_sums(self, weights: Array, columns: Array) -> Array:
        if not self.kernels:
            return super().inner_sums(weights, columns)
        whole = columns.shape[1] // 4 * 4
        sums = doubles(weights[:, whole:] @ columns[:, whole:].T)
        marginals.count_moves(_rows(weights), doubles(columns), whole, 0, False, sums)
        return sums

    def outer_sums(self, columns: Array, weights: Array, centers: Array) -> Array:
        if not self.kernels:
            return super().outer_sums(columns, weights, centers)
        whole, rows = columns.shape[-1] // 4 * 4, doubles(columns.reshape(-1, columns.shape[-1]))
        sums = doubles(super().outer_sums(columns[..., whole:], weights[:, whole:], centers))
        scratch = np.empty((2, centers.shape[1], 264))
        tables.outer_sums(rows, _rows(weights), doubles(centers), scratch, sums)
        return sums

    def exp(self, logs: Array) -> Array:
        if not self.kernels or logs.size < 1024 or logs.dtype != np.float64:
            return np.exp(logs)
        return self.tabulate(_exp, [logs.reshape(-1)], [np.zeros(1)]).reshape(logs.shape)

    def softmax(self, bias: Array, slopes: Array, columns: Array) -> tuple[Array, Array]:
        if not self.kernels or columns.shape[1] < blends.WIDTH:
            return super().softmax(bias, slopes, columns)
        chances, logs = recycled(bias.size, columns.shape[1]), recycled(len(bias), columns.shape[1])
        blends.softmax(*map(doubles, (bias, slopes, columns)), chances, logs)
        return self.asarray(chances.reshape(*bias.shape, -1)), logs

    def map_repeated(self, function: Callable[[Array], Array], values: Array) -> Array:
        indices = values.astype(np.int64)
        top = indices.max()
        if top > len(values) // 2 or indices.min() < 0 or (indices != values).any():
            return function(values)
        return function(np.arange(top + 1, dtype=values.dtype)).take(indices)

    def gammaln(self, x: Array) -> Array:
        from scipy.special import gammaln  # slow to import, and most models do without

        return gammaln(x)

    def bin_sums(self, weights: Array, bins: Array, n_bins: int) -> Array:
        if not self.kernels:
            bins = bins.astype(np.int64).clip(0, n_bins - 1)
            return np.array([np.bincount(bins, row, n_bins) for row in weights])
        sums = np.zeros((n_bins, len(weights)))
        tables.bin_sums(_rows(weights), np.require(bins, np.int64, ["C", "W"]), sums)
        return sums.T

    def sum_chosen(self, table: Array, rows: Array) -> Array:
        if not self.kernels:
            return super().sum_chosen(table, rows)
        return np.float64(tables.sum_chosen(doubles(table), rows))

    def for_each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        if not self.kernels or len(items) == 1:
            return super().for_each(function, items)
        return threads.for_each(function, items)

    @cached_property
    def recursions(self) -> Recursions:
        return KernelRecursions(self) if self.kernels else Recursions(self)

    def tabulate(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        n_steps = len(per_step[0])
        if not self.kernels or n_steps < tables.WIDTH or per_state[0].ndim > 1:
            return super().tabulate(formula, per_step, per_state)
        table = recycled(len(per_state[0]), n_steps)
        tabulate = tables.tabulator(formula, len(per_step) + len(per_state), "plain")
        tabulate((*map(floats, per_step),), (*map(floats, per_state),), None, table)
        return table

    def tabulate_summed(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        n_steps = per_step[0].shape[1]
        if not self.kernels:
            return super().tabulate_summed(formula, per_step, per_state)
        if n_steps < tables.WIDTH:
            return formula(np, *per_step, *(p[..., None] for p in per_state)).sum(axis=1)
        table = recycled(len(per_state[0]), n_steps)
        tabulate = tables.tabulator(formula, len(per_step) + len(per_state), "summed")
        tabulate((*map(floats, per_step),), (*map(floats, per_state),), table)
        return table

    def _blend_arrays(self, parts: Array, chances: Array) -> tuple[Array, Array] | None:
        if not self.kernels or chances.shape[2] > 1 or parts.shape[2] < blends.WIDTH:
            return None
        return doubles(parts).reshape(-1, parts.shape[2]), np.log(doubles(chances[..., 0]))

    def blend(self, parts: Array, chances: Array) -> Array:
        if (arrays := self._blend_arrays(parts, chances)) is None:
            return super().blend(parts, chances)
        table = recycled(*parts.shape[::2])
        blends.blend(*arrays, table)
        return table

    def share_out(self, parts: Array, chances: Array, weights: Array) -> tuple[Array, Array]:
        if (arrays := self._blend_arrays(parts, chances)) is None:
            return super().share_out(parts, chances, weights)
        shares, sums = recycled(*arrays[0].shape), np.empty(arrays[1].shape)
        blends.share_out(*arrays, _rows(weights), shares, sums)
        return shares.reshape(parts.shape), sums

    def power_sums(self, values: Array, weights: Array, centers: Array) -> Sequence[Array]:
        if not self.kernels:
            return super().power_sums(values, weights, centers)
        if values.ndim > 1:
            by_column = np.empty((len(values), 3, len(weights)))
            tables.power_sums_by_column(
                floats(values), _rows(weights), doubles(centers.T), by_column
            )
            return by_column[:, 0].T, by_column[:, 1].T, by_column[:, 2].T
        sums = np.empty((3, len(weights)))
        tables.power_sums(floats(values), _rows(weights), doubles(centers), sums)
        return sums[0], sums[1], sums[2]

    def tabulate_phased(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array], phases: Array
    ) -> Array:
        if not self.kernels or len(phases) < tables.WIDTH:
            return super().tabulate_phased(formula, per_step, per_state, phases)
        table, rows = recycled(len(per_state[0]), len(phases)), (*map(doubles, per_step),)
        tabulate = tables.tabulator(formula, len(per_step) + len(per_state), "phased")
        tabulate(rows, (*map(doubles, per_state),), doubles(phases), table)
        return table

    def power_sums_phased(
        self, values: Array, weights: Array, centers: Array, phases: Array
    ) -> Sequence[Array]:
        if not self.kernels:
            return super().power_sums_phased(values, weights, centers, phases)
        sums, phases = np.zeros((*centers.shape, 3)), np.require(phases, np.int64, ["C", "W"])
        tables.power_sums_phased(doubles(values), _rows(weights), doubles(centers), phases, sums)
        return np.unstack(sums, axis=2)

    def log_tail_sums(self, logs: Array) -> Array:
        return np.logaddexp.accumulate(logs[:, ::-1], axis=1)[:, ::-1]

    def walk(self, thresholds: Array, uniforms: Array, offsets: Array = None) -> Array:
        if not self.kernels:
            return super().walk(thresholds, uniforms, offsets)
        path = np.empty(len(uniforms), dtype=np.int64)
        paths.walk(thresholds, uniforms, path, _NO_OFFSETS if offsets is None else offsets)
        return path

    def advance(self, moves: Any, chances: Array, table: Array, belief: Any, out: Array) -> int:
        if not self.kernels:
            return super().advance(moves, chances, table, belief, out)
        room = np.empty(2 * len(table) + chances.shape[1])
        return online.advance(*moves, chances, table, *belief, out, room)  # type: ignore[no-any-return]

    def stationary(self, trans: Array) -> Array:
        if not self.kernels:
            return super().stationary(trans)
        matrices = doubles(trans).reshape(-1, *trans.shape[-2:])
        distributions = np.empty(matrices.shape[:2])
        stationary.eliminate(matrices, np.empty(matrices.shape[1:]), distributions)
        return distributions.reshape(trans.shape[:-1])
