"""The protocol of a model, and what its M-step is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..backend import Array
from ..quoting import quote
from ..reading import as_controls
from ..registry import public, register


@dataclass(eq=False)
class ForwardBackward:
    """What an E-step found, for a model's `fit_`."""

    gamma: Array  # (T, N)
    init_counts: Array  # the sum of gamma over first steps
    transition_counts: Array  # (N, N): the expected moves from i to j; sparse if `trans` is
    _compute_xi: Callable[[], Array] = field(repr=False)
    _sum_over_moves: Any = field(default=None, repr=False)
    # Of a semi-Markov model, (K, N): the expected stays of k + 1 steps. Those cut short by the end
    # of a sequence are spread over the lengths that they could have had.
    duration_counts: Array = None
    # If durations depend on controls, the distinct ones; the counts have a first axis for them.
    duration_controls: Array = None
    _stay_counts: Array = field(default=None, repr=False)  # from `stays.pack_counts`
    _regression: Any = field(default=None, repr=False)  # if the E-step tallied one for a softmax

    @cached_property
    def xi(self) -> Array:
        """(T, N, N): the probability of a move from i at t to j at t + 1, computed only if read."""
        return self._compute_xi()

    def sum_over_moves(self, function: Callable[[Array, Array], Any]) -> Any:
        """The sum of `function(steps, counts)` over stretches of the data, so xi is never whole.

        Both are NumPy arrays: step numbers, and `counts[k] = xi[steps[k] - 1]`, the moves into
        them. A stretch may be given more than once, and from any thread; it is summed once.
        """
        return self._sum_over_moves(function)


class AbstractHMM(ABC):
    """Subclass this for a model of your own. Without a `fit_`, it is fitted by gradients.

    Controls arrive as an array of steps, or None. Each step's answer must depend on its own control
    alone, and that of step t drives the move into t.
    """

    @public
    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        return super().__new__(register(cls))

    @abstractmethod
    def initialization(self) -> Array:
        """The probabilities of the first state, (N,)."""

    @abstractmethod
    def transition_matrix(self, control_seq: Array) -> Array:
        """(N, N), or (steps, N, N): entry i, j is the probability of moving from i to j."""

    @abstractmethod
    def obs_distributions(self, control_seq: Array) -> Sequence[Any]:
        """One distribution per state, whose parameters may have a value for each step."""

    def fit_(
        self, fb: ForwardBackward, obs_seq: Array, control_seq: Array, seq_ends: Array
    ) -> None:
        """The M-step of Baum-Welch: update the parameters in place."""
        raise NotImplementedError(f"{type(self).__name__} has no M-step of its own.")

    def log_prior(self) -> Array:
        """Added to the log-likelihood in the objective that Baum-Welch reports."""
        return 0.0

    def __len__(self) -> int:
        return int(np.shape(self.initialization())[0])


class AbstractHSMM(AbstractHMM):
    """A semi-Markov model: a stay lasts as its distribution says, and then the state changes.

    So `transition_matrix` has a zero diagonal. The last stay of a sequence may outlast it.
    """

    max_duration: int | None = None  # longer stays are left out, unless a call gives its own

    @abstractmethod
    def duration_distributions(self, control_seq: Array) -> Sequence[Any]:
        """For each state, that of a stay's length minus one, given its first step's control."""


def check_model(hmm: Any) -> None:
    if not isinstance(hmm, AbstractHMM):
        hint = " That is a fit; its model is `.hmm`." * hasattr(hmm, "hmm")
        raise TypeError(f"hmm must be an hk.HMM or hk.AbstractHMM, not {type(hmm).__name__}.{hint}")


def check_dists(dists: Sequence[Any], n_states: int, name: str = "dists") -> list[Any]:
    if hasattr(dists, "logdensityof") or not hasattr(dists, "__iter__"):
        raise TypeError(
            f"{name} must be a list with one distribution per state, not {quote(dists)}."
        )
    dists = list(dists)
    if len(dists) != n_states:
        raise ValueError(f"{name} has {len(dists)} distributions, but init has {n_states} states.")
    for i, dist in enumerate(dists):
        if not hasattr(dist, "logdensityof") or isinstance(dist, type):
            raise TypeError(
                f"{name}[{i}] is {quote(dist)}, but it must be an object with a method "
                "logdensityof, such as hk.Normal(0, 1). Wrap SciPy's distributions in "
                "hk.from_scipy, and Torch's in hk.from_torch."
            )
    return dists


def _controls(control_seq: Any, hmm: AbstractHMM) -> Array:
    return None if control_seq is None else as_controls(control_seq, hmm)


def initialization(hmm: AbstractHMM) -> Array:
    """The probabilities of the first state."""
    return hmm.initialization()


def transition_matrix(hmm: AbstractHMM, control_seq: Any = None) -> Array:
    """Entry i, j is the probability of moving from i to j. There may be a matrix for each step."""
    return hmm.transition_matrix(_controls(control_seq, hmm))


def obs_distributions(hmm: AbstractHMM, control_seq: Any = None) -> Sequence[Any]:
    """One distribution per state."""
    return hmm.obs_distributions(_controls(control_seq, hmm))


def duration_distributions(hsmm: AbstractHSMM, control_seq: Any = None) -> Sequence[Any]:
    """For each state, that of a stay's length minus one."""
    return hsmm.duration_distributions(_controls(control_seq, hsmm))
