"""Maps from unconstrained numbers onto the values that a parameter may take, in NumPy.

Each is built from the parameter's starting value. Exact zeros in it are not free, and stay zero.
"""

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
    def __init__(self, value: Array, name: str) -> None:
        REAL.check(value, name)
        self.shape, self.start = value.shape, value.ravel()

    def apply(self, x: Array) -> Array:
        return x.reshape(self.shape).copy()

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        """The gradient for `x`, given that for `value = apply(x)`."""
        return gradient.ravel()


class Positive(Real):
    """By its logarithm."""

    def __init__(self, value: Array, name: str) -> None:
        NONNEGATIVE.check(value, name)
        self.free = value > 0
        self.start = np.log(value[self.free])

    def apply(self, x: Array) -> Array:
        value = np.zeros(self.free.shape)
        value[self.free] = np.exp(x)
        return value

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        return value[self.free] * gradient[self.free]


class Probability(Real):
    """Each entry by its logit."""

    def __init__(self, value: Array, name: str) -> None:
        PROBABILITY.check(value, name)
        self.value, self.free = value, (value > 0) & (value < 1)
        self.start = np.log(value[self.free]) - np.log1p(-value[self.free])

    def apply(self, x: Array) -> Array:
        value = self.value.copy()
        value[self.free] = 1 / (1 + np.exp(-x))
        return value

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        return value[self.free] / (1 + np.exp(x)) * gradient[self.free]


class Probabilities(Positive):
    """Along the last axis, by a softmax."""

    def __init__(self, value: Array, name: str) -> None:
        PROBABILITY_VECTOR.check(value, name)
        super().__init__(value, name)

    def apply(self, x: Array) -> Array:
        logits = np.full(self.free.shape, -np.inf)
        logits[self.free] = x
        # An entry that underflowed would be taken for a structural zero, and leave the prior.
        weights = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -600)) * self.free
        return weights / weights.sum(axis=-1, keepdims=True)

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        counts = value * np.where(self.free, gradient, 0)
        return (counts - value * counts.sum(axis=-1, keepdims=True))[self.free]


class SparseRows(Positive):
    """The stored values of a sparse stochastic matrix, by a softmax in each row."""

    def __init__(self, value: Array, name: str, pattern: Pattern) -> None:
        check_sparse_rows(pattern, value, name.removesuffix(".values"))
        super().__init__(value, name)
        self.pattern = pattern

    def apply(self, x: Array) -> Array:
        logits, rows = np.full(self.free.shape, -np.inf), self.pattern.sources
        logits[self.free] = x
        logits -= np.maximum.reduceat(logits, self.pattern.starts[:-1])[rows]
        weights = np.exp(np.maximum(logits, -600)) * self.free
        return weights / self.pattern.row_sums(weights)[rows]

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        counts = value * np.where(self.free, gradient, 0)
        return (counts - value * self.pattern.row_sums(counts)[self.pattern.sources])[self.free]


class Logits(Real):
    """Matrices in which the diagonal, and any -inf, stay as they are."""

    def __init__(self, value: Array, name: str) -> None:
        LOGITS.check(value, name)
        self.value, self.free = value, np.isfinite(value) & ~np.eye(value.shape[-1], dtype=bool)
        self.start = value[self.free]

    def apply(self, x: Array) -> Array:
        value = self.value.copy()
        value[self.free] = x
        return value

    def pull_back(self, x: Array, value: Array, gradient: Array) -> Array:
        return gradient[self.free]


class Covariance(Real):
    """By its Cholesky factor, with a logarithm on the diagonal, in units of the starting one."""

    def __init__(self, value: Array, name: str) -> None:
        COVARIANCE.check(value, name)
        self.unit = np.linalg.cholesky(value)
        self.identity = np.eye(value.shape[-1], dtype=bool)
        self.free = np.broadcast_to(np.tri(value.shape[-1], dtype=bool), value.shape)
        self.start = np.zeros(self.free.sum())

    def _factor(self, x: Array) -> Array:
        factor = np.zeros(self.free.shape)
        factor[self.free] = x
        return np.where(self.identity, np.exp(factor), factor)

    def apply(self, x: Array) -> Array:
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
