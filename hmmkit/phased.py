"""Scoring a stack of `period * N` distributions, of which each step uses the N of its phase."""

from collections.abc import Sequence
from typing import Any

from .arithmetic import Arithmetic
from .backend import Array, Backend, Formula


class Phased:
    """Stands in for a backend, before a family that meets its data through these methods alone."""

    def __init__(self, backend: Backend, phases: Array, period: int) -> None:
        self.backend, self.phases, self.period = backend, backend.asarray(phases), period

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def _by_phase(self, array: Array) -> Array:
        """`(period * N,)` as `(N, period)`."""
        return self.backend.xp.reshape(array, (self.period, -1)).T

    def by_step(self, per_state: Array) -> Array:
        return self.backend.take(self._by_phase(per_state), self.phases, 1)

    def tabulate(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        by_phase = [*map(self._by_phase, per_state)]
        return self.backend.tabulate_phased(formula, per_step, by_phase, self.phases)

    tabulate_summed = Arithmetic.tabulate_summed

    def power_sums(self, values: Array, weights: Array, centers: Array) -> Sequence[Array]:
        if values.ndim > 1:
            return Arithmetic.power_sums(self, values, weights, centers)  # type: ignore[arg-type]
        xp = self.backend.xp
        if centers.shape[0] == weights.shape[0]:
            centers = xp.tile(centers, (self.period,))
        sums = self.backend.power_sums_phased(values, weights, self._by_phase(centers), self.phases)
        return [xp.reshape(array.T, (-1,)) for array in sums]

    def take(self, table: Array, columns: Array, axis: int) -> Array:
        xp, size = self.backend.xp, table.shape[1]
        side_by_side = xp.permute_dims(xp.reshape(table, (self.period, -1, size)), (1, 0, 2))
        rows = xp.reshape(side_by_side, (-1, self.period * size))
        return self.backend.take(rows, self.phases * size + self.backend.asarray(columns), axis)

    def bin_sums(self, weights: Array, bins: Array, n_bins: int) -> Array:
        xp = self.backend.xp
        sums = self.backend.bin_sums(weights, self.phases * n_bins + bins, self.period * n_bins)
        by_phase = xp.permute_dims(xp.reshape(sums, (-1, self.period, n_bins)), (1, 0, 2))
        return xp.reshape(by_phase, (-1, n_bins))
