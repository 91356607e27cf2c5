"""Maps from unconstrained numbers onto the values that a parameter may take, in NumPy.

Each is built from the parameter's starting value. Exact zeros in it are not free, and stay zero.
"""

from typing import Any

import numpy as np

from ..backend import Array
from ..domains import (
    COVARIANCE,
    LOGITS,
    NONNEGATIVE,
    PROBABILITY,
    PROBABILITY_VECTOR,
    REAL,
    check_sparse_rows,
)
from ..sparse import Pattern


class Real:
    """`free` marks the entries that have a number in x, in their order. `held` ones have none."""

    scale: Any = "real"  # on which an interval for each entry is symmetric

    def __init__(self, value: Array, name: str, held: Array) -> None:
        self.value, self.free = value, self.movable(value, name) & ~held
        self.start = self.link(value[self.free])

    def movable(self, value: Array, name: str) -> Array:
        REAL.check(value, name)
        return np.ones(value.shape, dtype=bool)

    def link(self, values: Array) -> Array:
        return values

    def unlink(self, x: Array) -> Array:
        return x

    def apply(self, x: Array) -> Array:
        value = self.value.copy()
        value[self.free] = self.unlink(x)
        return value

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        """The gradient for `x`, given that for `value = apply(x)`."""
        return gradient[self.free]

    def redundant(self) -> Array:
        """Marks numbers in x that could stay as they are, with no value lost."""
        return np.zeros(len(self.start), dtype=bool)


class Logits(Real):
    """Matrices in which the diagonal, and any -inf, stay as they are."""

    def movable(self, value: Array, name: str) -> Array:
        LOGITS.check(value, name)
        return np.isfinite(value) & ~np.eye(value.shape[-1], dtype=bool)


class Positive(Real):
    """By its logarithm."""

    scale = "log"

    def movable(self, value: Array, name: str) -> Array:
        NONNEGATIVE.check(value, name)
        return np.asarray(value > 0)

    def link(self, values: Array) -> Array:
        return np.log(values)

    def unlink(self, x: Array) -> Array:
        return np.exp(x)

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        return value[self.free] * gradient[self.free]


class Probability(Real):
    """Each entry by its logit."""

    scale = "logit"

    def movable(self, value: Array, name: str) -> Array:
        PROBABILITY.check(value, name)
        return np.asarray((value > 0) & (value < 1))

    def link(self, values: Array) -> Array:
        return np.log(values) - np.log1p(-values)

    def unlink(self, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        return value[self.free] / (1 + np.exp(x)) * gradient[self.free]


class Probabilities(Positive):
    """Along the last axis, or the rows of a sparse `pattern`: a softmax shares what is not held."""

    scale = "logit"

    def __init__(self, value: Array, name: str, held: Array, pattern: Pattern | None = None):
        if pattern is None:
            PROBABILITY_VECTOR.check(value, name)
        else:
            check_sparse_rows(pattern, value, name.removesuffix(".values"))
        super().__init__(value, name, held)
        rows = pattern.sources if pattern else np.arange(value.size) // value.shape[-1]
        left = 1 - np.bincount(rows, (value * held).ravel())
        own, self.firsts, self.rows = np.unique(rows[self.free.ravel()], True, True)
        self.masses = left[own][self.rows]

    def _sums(self, values: Array) -> Array:
        return np.add.reduceat(values, self.firsts)[self.rows] if len(values) else values

    def _largest(self, x: Array) -> Array:
        return np.maximum.reduceat(x, self.firsts)[self.rows] if len(x) else x

    def unlink(self, x: Array) -> Array:
        # An entry that underflowed would be taken for a structural zero, and leave the prior.
        weights = np.exp(np.maximum(x - self._largest(x), -600))
        return self.masses * weights / self._sums(weights)

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        counts = super().pull_back(x, value, gradient)
        return counts - value[self.free] / self.masses * self._sums(counts)

    def redundant(self) -> Array:
        largest = np.flatnonzero(self.start == self._largest(self.start))
        return np.isin(np.arange(len(self.start)), largest[np.unique(self.rows[largest], True)[1]])


class Covariance(Real):
    """By its Cholesky factor, with a logarithm on the diagonal, in units of the starting one."""

    def __init__(self, value: Array, name: str, held: Array) -> None:
        COVARIANCE.check(value, name)
        if held.any() and not held.all():
            raise ValueError(f"{name} can be fixed only as a whole. Use fit_parameters for a part.")
        self.value, self.unit = value, np.linalg.cholesky(value)
        self.identity = np.eye(value.shape[-1], dtype=bool)
        self.free = np.broadcast_to(np.tri(value.shape[-1], dtype=bool), value.shape) & ~held
        self.scale = np.where(self.identity, "log", "real")
        self.start = np.zeros(self.free.sum())

    def _factor(self, x: Array) -> Array:
        factor = np.zeros(self.free.shape)
        factor[self.free] = x
        return np.where(self.identity, np.exp(factor), factor)

    def apply(self, x: Array) -> Array:
        if not len(x):
            return self.value.copy()
        root = self.unit @ self._factor(x)
        return root @ root.mT

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        factor = self._factor(x)
        slopes = self.unit.mT @ (gradient + gradient.mT) @ self.unit @ factor
        return np.where(self.identity, slopes * factor, slopes)[self.free]


CONSTANT = "constant"
CONSTRAINTS: dict[str, type[Real]] = {
    "real": Real,
    "positive": Positive,
    "probability": Probability,
    "probabilities": Probabilities,
    "covariance": Covariance,
    "logits": Logits,
}
