"""The seam between models and recursions: what goes in, and what comes back."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .backend import Array
from .domains import PROBABILITY_VECTOR, STOCHASTIC_MATRIX

Steps: TypeAlias = slice | Array  # a stretch of time, or a NumPy array of step numbers
# From some steps and their marginals, (N, steps), to statistics that can be added up.
Summarize: TypeAlias = Callable[[Steps, Array], Any]


class Chain(NamedTuple):
    init: Array  # (N,)
    trans: Array  # (N, N)
    derived: dict[Any, Any]  # where recursions may keep their own forms of the two

    @classmethod
    def checked(cls, init: Array, trans: Array) -> "Chain":
        PROBABILITY_VECTOR.check(init, "init")
        STOCHASTIC_MATRIX.check(trans, "trans")
        return cls(init, trans, {})


class Trellis(NamedTuple):
    """A chain and the log-densities of the data under each state. There is no model in it.

    The table is a function so that recursions can ask for as much of it as fits in cache.
    """

    chain: Chain
    table: Callable[[Steps], Array]  # (N, steps)
    n_steps: int
    seq_ends: Array  # NumPy int64, unless it is being traced
    any_order: bool  # whether `table` may be given steps out of time order

    @property
    def n_states(self) -> int:
        return int(self.chain.init.shape[0])


class Expectations(NamedTuple):
    """An E-step. Gradients are of the total log-likelihood, with each probability left free."""

    loglikelihoods: Array  # one per sequence
    gamma: Array  # (T, N), or None where it was summarised
    init_counts: Array
    transition_counts: Array
    init_gradient: Array
    trans_gradient: Array
    statistics: Any = None
