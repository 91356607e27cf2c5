"""Arithmetic on whole tables, on the Array API. A backend's kernel may do each in one pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from .logspace import Array, capped_exp, finite, log, logsumexp

# `formula(xp, *arrays)`, elementwise: arithmetic, `<`, `>`, `==`, `&`, `abs`, and xp's `where`,
# `log`, `log1p` and `exp`. It may be compiled on its first use, with whatever else it reads.
Formula: TypeAlias = Callable[..., Array]


class Arithmetic(ABC):
    """The part of a `Backend` that distributions compute with."""

    xp: ClassVar[Any]  # its Array API namespace
    # Temporary arrays are kept to about this many values, by working on some steps at a time.
    block_values: ClassVar[int] = 2**24

    @abstractmethod
    def asarray(self, value: Any) -> Array: ...

    @abstractmethod
    def floats(self, value: Any) -> Array: ...

    def if_any(self, mask: Array, some: Callable[[], Array], none: Callable[[], Array]) -> Array:
        """`some()` is always right; `none()` is faster, and right if `mask` is all false."""
        return some() if self.xp.any(mask) else none()

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        """`xp.take`, for indices that are known to be in range."""
        return self.xp.take(array, self.asarray(indices), axis=axis)

    def rows(self, array: Array, steps: Array) -> Array:
        """Like `take`, for observations, which may be Python's objects."""
        return array[steps] if getattr(array.dtype, "kind", "") == "O" else self.take(array, steps)

    def columns(self, obs: Array) -> Array:
        """`(T, D)` observations as `(D, T)` floats."""
        return self.floats(obs).T

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b` for two or more axes, in full precision whatever the library's settings."""
        return a @ b

    def solve(self, a: Array, b: Array) -> Array:
        """Likewise for `xp.linalg.solve`."""
        return self.xp.linalg.solve(a, b)

    @staticmethod
    def whiten(xp: Any, cov: Array) -> tuple[Array, ...]:
        """The inverse of the Cholesky factor, and half the log-determinant of `cov`."""
        root = xp.linalg.cholesky((cov + cov.mT) / 2)
        spreads = xp.linalg.diagonal(root)
        # With a unit diagonal, the inverse does not depend on the units of the coordinates.
        inverse = xp.linalg.inv(root / spreads[..., None]) / spreads[..., None, :]
        return inverse, xp.sum(xp.log(spreads), axis=-1)

    def squared_distances(self, columns: Array, centers: Array, whiteners: Array) -> Array:
        """`(N, T)`: the squared norm of `whiteners[i] @ (columns[..., t] - centers[i])`.

        The whiteners are lower triangular. `columns` is `(D, T)`, or `(N, D, T)`.
        """
        whitened = self.matmul(whiteners, columns - centers[..., None])
        return self.xp.sum(whitened * whitened, axis=1)

    def inner_sums(self, weights: Array, columns: Array) -> Array:
        """`weights @ columns.T`, for a few long rows."""
        return self.matmul(weights, columns.T)

    def outer_sums(self, columns: Array, weights: Array, centers: Array) -> Array:
        """`(N, D, D)`: the outer products of `columns[..., t] - centers[i]`, under `weights`."""
        deviations = columns - centers[..., None]
        return self.matmul(deviations * weights[:, None, :], deviations.mT)

    def exp(self, logs: Array) -> Array:
        """`xp.exp`, for large arrays of numbers that are at most 709."""
        return self.xp.exp(logs)

    def softmax(self, bias: Array, slopes: Array, columns: Array) -> tuple[Array, Array]:
        """Over K, of `bias[..., None] + slopes @ columns`: (R, K, T), and the logs of the sums."""
        xp, flat = self.xp, self.xp.reshape(slopes, (-1, columns.shape[0]))
        logits = xp.reshape(self.matmul(flat, columns), (*bias.shape, -1)) + bias[..., None]
        top = xp.max(logits, axis=1, keepdims=True)
        weights = xp.exp(logits - top)
        totals = xp.sum(weights, axis=1, keepdims=True)
        return weights / totals, (top + xp.log(totals))[:, 0, :]

    def map_repeated(self, function: Callable[[Array], Array], values: Array) -> Array:
        """An elementwise `function` of values that are usually a few small whole numbers."""
        return function(values)

    def by_step(self, per_state: Array) -> Array:
        """(N,) parameters, in a form that broadcasts against a row of steps."""
        return per_state[:, None]

    def tabulate(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        """`formula(xp, *per_step, *per_state)` for each state and step, as an (N, T) table."""
        columns = [p if p.ndim > 1 else p[:, None] for p in per_state]
        return formula(self.xp, *(row[None, :] for row in per_step), *columns)

    def tabulate_summed(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        """The sum of `tabulate` over coordinates. The arrays are (D, T) and (N, D)."""
        steps = zip(*map(self.xp.unstack, per_step))
        states = zip(*(self.xp.unstack(array, axis=1) for array in per_state))
        return sum(self.tabulate(formula, *own) for own in zip(steps, states))

    def power_sums(self, values: Array, weights: Array, centers: Array) -> Sequence[Array]:
        """For k = 0, 1, 2, the sums over t of `weights[i, t] * (values[t] - centers[i]) ** k`.

        With (D, T) values, the centers and the sums are (N, D).
        """
        if values.ndim > 1:
            pairs = zip(self.xp.unstack(values), self.xp.unstack(centers, axis=1))
            by_column = (self.power_sums(column, weights, own) for column, own in pairs)
            return [self.xp.stack(sums, axis=1) for sums in zip(*by_column)]
        deviations = values[None, :] - centers[:, None]
        first = weights * deviations
        return [self.xp.sum(terms, axis=1) for terms in (weights, first, first * deviations)]

    def tabulate_phased(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array], phases: Array
    ) -> Array:
        """Like `tabulate`, where each of `per_state` is (N, period) and a step takes one column."""
        return self.tabulate(formula, per_step, [self.take(p, phases, 1) for p in per_state])

    def power_sums_phased(
        self, values: Array, weights: Array, centers: Array, phases: Array
    ) -> Sequence[Array]:
        """Like `power_sums` for each phase apart. `centers` and the sums are (N, period)."""
        deviations = values - self.take(centers, phases, 1)
        first = weights * deviations
        powers = (weights, first, first * deviations)
        return [self.bin_sums(terms, phases, centers.shape[1]) for terms in powers]

    def bin_sums(self, weights: Array, bins: Array, n_bins: int) -> Array:
        """`(N, n_bins)`: entry i, k sums `weights[i, t]` over the steps where `bins[t] == k`."""
        labels, size = self.asarray(np.arange(n_bins)), max(self.block_values // n_bins, 1)
        spans = (slice(t, min(t + size, bins.shape[0])) for t in range(0, bins.shape[0], size))
        return sum(self.matmul(weights[:, s], self.floats(bins[s, None] == labels)) for s in spans)

    def sum_chosen(self, table: Array, rows: Array) -> Array:
        """The sum over t of `table[rows[t], t]`."""
        xp, steps = self.xp, self.asarray(np.arange(rows.shape[0]))
        places = xp.astype(rows, steps.dtype) * rows.shape[0] + steps
        return xp.sum(self.take(xp.reshape(table, (-1,)), places))

    def _blended(self, parts: Array, chances: Array) -> tuple[Array, Array]:
        """Each part's joint density over that of the largest, and the log of the largest."""
        xp = self.xp
        joint = parts + log(xp, xp.where(chances > 0, chances, 0.0))
        top = finite(xp, xp.max(joint, axis=1, keepdims=True))
        terms = xp.exp(joint - top)

        def with_slopes_at_zero() -> Array:  # which the logarithm hides
            return xp.where(chances > 0, terms, chances * capped_exp(xp, parts - top))

        return self.if_any(chances <= 0, with_slopes_at_zero, lambda: terms), top[:, 0, :]

    def blend(self, parts: Array, chances: Array) -> Array:
        """(N, T) log-densities of mixtures, from those of their parts, (N, K, T).

        `chances` is (N, K, 1) or (N, K, T).
        """
        terms, top = self._blended(parts, chances)
        return log(self.xp, self.xp.sum(terms, axis=1)) + top

    def share_out(self, parts: Array, chances: Array, weights: Array) -> tuple[Array, Array]:
        """(N, T) weights, divided among the parts of those mixtures; and the sums over time."""
        xp, terms = self.xp, self._blended(parts, chances)[0]
        sums = xp.sum(terms, axis=1)
        shares = xp.where((sums > 0)[:, None, :], terms * (weights / sums)[:, None, :], 0.0)
        return shares, xp.sum(shares, axis=2)

    def log_tail_sums(self, logs: Array) -> Array:
        """For each entry of a matrix of logarithms, the log of the sum from there to the right."""
        xp = self.xp
        for level in range((logs.shape[1] - 1).bit_length()):
            later = xp.concat(
                [logs[:, 2**level :], xp.full_like(logs[:, : 2**level], -np.inf)], axis=1
            )
            logs = logsumexp(xp, xp.stack([logs, later]), 0)
        return logs
