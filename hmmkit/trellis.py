"""The seam between models and recursions: what goes in, and what comes back."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .backend import Array, Arrays, Backend
from .domains import PROBABILITY_VECTOR, STOCHASTIC_MATRIX, check_sparse_rows
from .memory import IN_BATCHES, require_room
from .sparse import Pattern

Steps: TypeAlias = slice | Array  # a stretch of time, or a NumPy array of step numbers
# From some steps and their marginals, (N, steps), to statistics that can be added up.
Summarize: TypeAlias = Callable[[Steps, Array], Any]
# Likewise from the expected counts of the moves into some steps, and the gradient for their
# matrices. All three are NumPy arrays, and the last two are (steps, N, N).
Tally: TypeAlias = Callable[[Array, Array, Array], Any]


def total_counts(steps: Array, counts: Array, gradient: Array) -> Array:
    return counts.sum(axis=0)


class Stepwise(NamedTuple):
    """A matrix for each step, made a few steps at a time so that all are never held."""

    matrices: Callable[[Array], Array]  # from NumPy step numbers to the moves into those steps
    tally: Tally = total_counts


class Stays(NamedTuple):
    """How long a semi-Markov chain stays. Entry m, i, d is for state i and d + 1 steps."""

    log_exactly: Array
    log_at_least: Array
    laws: Array  # NumPy, (T,): the m of a stay that begins at each step


class Chain(NamedTuple):
    """`trans` takes one of these forms.

    (N, N)       one matrix
    (entries,)   a sparse one, with its `pattern`
    (M, N, N)    a few, with `which` of them leads into each step
    (T, N, N)    one for each step
    None         the same, from `stepwise`
    """

    init: Array  # (N,)
    trans: Array
    derived: dict[Any, Any]  # where recursions may keep their own forms of the two
    pattern: Pattern | None = None
    which: Array = None  # NumPy
    stepwise: Stepwise | None = None
    stays: Stays | None = None

    @property
    def arrays(self) -> Arrays:
        """Those that have derivatives."""
        return self.init, self.trans, *(self.stays[:2] if self.stays else ())

    def with_arrays(self, init: Array, trans: Array, *stays: Array) -> "Chain":
        changed = self.stays and Stays(stays[0], stays[1], self.stays.laws)
        return Chain(init, trans, {}, self.pattern, self.which, self.stepwise, changed)

    def checked(self) -> "Chain":
        PROBABILITY_VECTOR.check(self.init, "init")
        if self.pattern is not None:
            check_sparse_rows(self.pattern, self.trans, "trans")
        elif self.trans is not None:
            STOCHASTIC_MATRIX.check(self.trans, "trans")
        return self

    def whole(self, n_steps: int) -> "Chain":
        """With every matrix in `trans`."""
        if self.stepwise is None:
            return self
        remedy = f"This call holds one for each step. {IN_BATCHES}"
        require_room("The transition matrices", (n_steps, *self.init.shape * 2), remedy)
        return self._replace(trans=self.stepwise.matrices(np.arange(n_steps)), stepwise=None)


class Trellis(NamedTuple):
    """A chain and the log-densities of the data under each state. There is no model in it.

    The table is a function so that recursions can ask for as much of it as fits in cache.
    """

    chain: Chain
    table: Callable[[Steps], Array]  # (N, steps)
    n_steps: int
    seq_ends: Array  # NumPy int64, unless it is being traced
    any_order: bool  # whether `table` may be given steps out of time order
    step_size: int = 1  # the values that `table` reads for each step
    wants_gradient: bool = True  # if not, an E-step may give None for that of `trans`

    @property
    def n_states(self) -> int:
        return int(self.chain.init.shape[0])


def columns_of(backend: Backend, table: Array) -> Callable[[Steps], Array]:
    """A whole (N, T) table, in the form that a `Trellis` holds."""
    return lambda steps: (
        table[:, steps] if isinstance(steps, slice) else backend.take(table, steps, 1)
    )


class Expectations(NamedTuple):
    """An E-step. Gradients are of the total log-likelihood, with each probability left free.

    Counts and gradients for `trans` are shaped like it. For a `Stepwise`, the counts are the sum
    of what its `tally` returned.
    """

    loglikelihoods: Array  # one per sequence
    gamma: Array  # (T, N), or None where it was summarised
    init_counts: Array
    transition_counts: Array
    init_gradient: Array
    trans_gradient: Array
    statistics: Any = None
    stay_counts: Arrays = ()  # of those that end and those cut short: the gradients for `Stays`
