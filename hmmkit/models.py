"""What a hidden Markov model is, and the ordinary one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from .backend import Array, Backend
from .data import Sequences, as_array
from .domains import PROBABILITY_VECTOR, STOCHASTIC_MATRIX, stacked_if_mixed
from .emissions import Emissions
from .formatting import show
from .registry import public, register, to_numpy
from .selection import resolve
from .stack import has_weight
from .stationary import fit_transitions, stationary
from .trellis import Chain


class ForwardBackward:
    """What an E-step found, for a model's `fit_`.

    `gamma` is (T, N). `init_counts` is its sum over first steps, and `transition_counts`, (N, N),
    is the expected number of moves from i to j.
    """

    def __init__(
        self, gamma: Array, init_counts: Array, transition_counts: Array, xi: Callable[[], Array]
    ) -> None:
        self.gamma, self.init_counts, self.transition_counts = gamma, init_counts, transition_counts
        self._compute_xi = xi

    @cached_property
    def xi(self) -> Array:
        """(T, N, N): the probability of i at t and j at t + 1, computed only if read."""
        return self._compute_xi()


class AbstractHMM(ABC):
    """Subclass this for a model of your own. To be fitted, it also needs `fit_`."""

    @public
    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        return super().__new__(register(cls))

    @abstractmethod
    def initialization(self) -> Array:
        """The probabilities of the first state, (N,)."""

    @abstractmethod
    def transition_matrix(self, control_seq: Array) -> Array:
        """(N, N): entry i, j is the probability of moving from i to j."""

    @abstractmethod
    def obs_distributions(self, control_seq: Array) -> Sequence[Any]:
        """One distribution per state, for a stretch of controls; that is None without controls."""

    def fit_(
        self, fb: ForwardBackward, obs_seq: Array, control_seq: Array, seq_ends: Array
    ) -> None:
        """The M-step of Baum-Welch: update the parameters in place."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a method fit_(fb, obs_seq, control_seq, seq_ends) "
            "to be fitted by baum_welch."
        )

    def log_prior(self) -> Array:
        """Added to the log-likelihood in the objective that Baum-Welch reports."""
        return 0.0

    def __len__(self) -> int:
        return int(np.shape(self.initialization())[0])


class HMM(AbstractHMM):
    """A chain that starts from `init`, moves by `trans`, and emits from `dists[state]`.

    With `init="stationary"` it starts from the stationary distribution of `trans`.
    """

    constraints: ClassVar[dict[str, str]] = {
        "init": "probabilities",
        "trans": "probabilities",
        "trans_prior": "constant",
    }

    @public
    def __init__(self, init: Any, trans: Any, dists: Sequence[Any], *, trans_prior: Any = None):
        if isinstance(init, str) and init != "stationary":
            raise ValueError(f'init must be probabilities or "stationary", not {init!r}.')
        self.init = init if isinstance(init, str) else PROBABILITY_VECTOR.accept(init, "init")
        self.trans = STOCHASTIC_MATRIX.accept(trans, "trans")
        if hasattr(dists, "logdensityof") or not hasattr(dists, "__iter__"):
            raise TypeError(f"dists must be a list with one distribution per state, not {dists!r}.")
        self.dists = list(dists)
        self.trans_prior = trans_prior
        check_sizes(self.trans[:, 0] if isinstance(init, str) else self.init, self.trans)
        check_dists(self.dists, self.trans.shape[0])
        self.initialization()  # a stationary distribution must be unique
        for dist in self.dists:
            register(type(dist))
        if trans_prior is not None:
            if not hasattr(trans_prior, "mode"):
                raise TypeError(
                    f"trans_prior must be a prior, such as hk.DirichletPrior(alpha), not "
                    f"{trans_prior!r}."
                )
            trans_prior.check(len(self.dists))

    def initialization(self) -> Array:
        return (
            stationary(as_array(self.trans, "trans")) if isinstance(self.init, str) else self.init
        )

    def transition_matrix(self, control_seq: Array = None) -> Array:
        return self.trans

    def obs_distributions(self, control_seq: Array = None) -> Sequence[Any]:
        return self.dists

    def log_prior(self) -> Array:
        total = sum((dist.log_prior() for dist in self.dists if hasattr(dist, "log_prior")), 0.0)
        if self.trans_prior is not None:
            self.trans_prior.check(len(self.dists))
            total = total + self.trans_prior.logdensityof(self.trans)
        return total

    def fit_(
        self, fb: ForwardBackward, obs_seq: Array, control_seq: Array, seq_ends: Array
    ) -> None:
        obs_seq = as_array(obs_seq, "obs_seq")
        backend = resolve(fb.gamma)
        with backend.computing():
            self.fit_chain_(backend, fb.init_counts, fb.transition_counts)
            Emissions(backend, self.dists).fit_(Sequences(backend, obs_seq), fb.gamma)

    def fit_chain_(self, backend: Backend, init_counts: Array, transition_counts: Array) -> None:
        """Update `init` and `trans`. A state that is never left keeps its row."""
        starts, counts = to_numpy(init_counts), to_numpy(transition_counts).astype(np.float64)
        prior = self.trans_prior

        def mode(counts: Array) -> Array:
            if prior is not None:
                counts = prior.mode(counts, to_numpy(self.trans))
            totals = np.add.reduce(counts, 1, keepdims=True)
            visited = has_weight(totals, backend.precision)
            if np.count_nonzero(visited) < len(totals):
                counts = np.where(visited, counts, to_numpy(self.trans))
                totals = counts.sum(axis=1, keepdims=True)
            return counts / totals

        if isinstance(self.init, str):
            trans = to_numpy(self.trans).astype(np.float64)
            self.trans = backend.asarray(fit_transitions(trans, starts, counts, prior, mode))
        else:
            self.init = backend.asarray(starts / np.add.reduce(starts))
            self.trans = backend.asarray(mode(counts))

    def __repr__(self) -> str:
        fields = {"init": self.init, "trans": self.trans, "dists": self.dists}
        if self.trans_prior is not None:
            fields["trans_prior"] = self.trans_prior
        return show(type(self).__name__, fields)


def check_sizes(init: Array, trans: Array) -> None:
    if init.ndim != 1:
        raise ValueError(f"init must be a vector, but its shape is {tuple(init.shape)}.")
    n_states = init.shape[0]
    if trans.ndim == 3:
        raise NotImplementedError("A transition matrix that changes by step is not supported.")
    if tuple(trans.shape) != (n_states, n_states):
        raise ValueError(
            f"trans has shape {tuple(trans.shape)}, but init has {n_states} states, so it must "
            f"be {(n_states, n_states)}."
        )


def check_dists(dists: Sequence[Any], n_states: int) -> None:
    if len(dists) != n_states:
        raise ValueError(f"dists has {len(dists)} distributions, but init has {n_states} states.")
    for i, dist in enumerate(dists):
        if not hasattr(dist, "logdensityof") or isinstance(dist, type):
            raise TypeError(
                f"dists[{i}] is {dist!r}, but it must be an object with a method logdensityof, "
                "such as hk.Normal(0, 1)."
            )


def read_chain(backend: Backend, hmm: AbstractHMM, control_seq: Array) -> Chain:
    """`init` and `trans` as the backend's arrays, checked afresh since users may edit them."""
    given = (hmm.initialization(), hmm.transition_matrix(control_seq))
    init, trans = (as_array(stacked_if_mixed(a), n) for a, n in zip(given, ("init", "trans")))
    check_sizes(init, trans)
    Chain.checked(init, trans)
    return Chain(backend.floats(init), backend.floats(trans), {})


def initialization(hmm: AbstractHMM) -> Array:
    """The probabilities of the first state."""
    return hmm.initialization()


def transition_matrix(hmm: AbstractHMM, control_seq: Any = None) -> Array:
    """Entry i, j is the probability of moving from i to j."""
    return hmm.transition_matrix(control_seq)


def obs_distributions(hmm: AbstractHMM, control_seq: Any = None) -> Sequence[Any]:
    """One distribution per state."""
    return hmm.obs_distributions(control_seq)


@public
def valid_hmm(hmm: AbstractHMM, control_seq: Any = None) -> bool:
    """Whether the sizes agree and every parameter is in range, as the constructors require."""
    try:
        dists = hmm.obs_distributions(control_seq)
        HMM(hmm.initialization(), hmm.transition_matrix(control_seq), dists)
        Emissions(resolve(hmm), dists)
    except (ValueError, TypeError):
        return False
    return True
