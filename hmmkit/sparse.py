"""Sparse transition matrices: a fixed pattern, and values that may be any backend's."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


class Edges(NamedTuple):
    """The moves of a pattern, grouped by one of their ends."""

    starts: Any  # (N + 1,): where each state's group begins
    others: Any  # the state at each move's other end, ascending within a group
    order: Any  # each move's place among the values

    def padded(self) -> tuple[Any, Any]:
        """`others` and `order`, as (largest group, N). Spare places point past the values."""
        places = self.starts[:-1] + np.arange(np.diff(self.starts).max())[:, None]
        places = np.where(places < self.starts[1:], places, len(self.order))
        return np.append(self.others, 0)[places], np.append(self.order, len(self.order))[places]


class Pattern:
    """Where a matrix has entries, row by row."""

    def __init__(self, starts: Any, targets: Any) -> None:
        self.starts, self.targets = starts.astype(np.int64), targets.astype(np.int64)
        self.n_states = len(starts) - 1
        self.sources = np.repeat(np.arange(self.n_states), np.diff(starts))

    @cached_property
    def outgoing(self) -> Edges:
        return Edges(self.starts, self.targets, np.arange(len(self.targets)))

    @cached_property
    def incoming(self) -> Edges:
        order = np.argsort(self.targets, kind="stable")
        starts = self.targets[order].searchsorted(np.arange(self.n_states + 1))
        return Edges(starts, self.sources[order], order)

    def row_sums(self, values: Any) -> Any:
        return np.bincount(self.sources, values, self.n_states)

    def places(self, sources: Any, targets: Any) -> Any:
        """Of these moves among the values; one past the last for a move that has no entry."""
        keys, wanted = (
            self.sources * self.n_states + self.targets,
            sources * self.n_states + targets,
        )
        found = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
        return np.where(keys[found] == wanted, found, len(keys))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and (
            np.array_equal(self.starts, other.starts)
            and np.array_equal(self.targets, other.targets)
        )

    def __hash__(self) -> int:
        return hash(self.targets.tobytes())


class SparseMatrix:
    """Stands in for one of SciPy's while its values are traced or differentiated."""

    def __init__(self, pattern: Pattern, values: Any) -> None:
        self.pattern, self.values = pattern, values

    @classmethod
    def of(cls, matrix: Any) -> "SparseMatrix":
        if isinstance(matrix, cls):
            return matrix
        rows = canonical(matrix)
        return cls(Pattern(rows.indptr, rows.indices), rows.data)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.n_states, self.pattern.n_states

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array

        from .registry import to_numpy

        indices = self.pattern.targets.copy(), self.pattern.starts.copy()
        return csr_array((to_numpy(self.values), *indices), self.shape)

    def toarray(self) -> Any:
        from .registry import namespace_of

        xp, states = namespace_of(self.values), np.arange(self.pattern.n_states)
        places = self.pattern.places(states[:, None], states)
        return xp.concat([self.values, 0 * self.values[:1]])[places]


def is_sparse(matrix: Any) -> bool:
    if type(matrix) is np.ndarray:
        return False
    return isinstance(matrix, SparseMatrix) or type(matrix).__module__.startswith("scipy.sparse")


def canonical(matrix: Any) -> Any:
    """As CSR of floats, in order and with no repeats. One that is so already is not copied."""
    if matrix.format == "csr" and matrix.dtype.kind == "f" and matrix.has_canonical_format:
        return matrix
    from scipy.sparse import csr_array

    rows = csr_array(matrix, dtype=None if matrix.dtype.kind == "f" else float, copy=True)
    rows.sum_duplicates()
    return rows


def dense(matrix: Any) -> Any:
    return matrix.toarray() if is_sparse(matrix) else matrix
