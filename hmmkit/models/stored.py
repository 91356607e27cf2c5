"""Models that hold `init`, `trans` and `dists`, and the ordinary one."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, as_array
from ..distributions.floors import has_weight
from ..domains import PROBABILITY_VECTOR, STOCHASTIC_MATRIX, check_sparse_rows, sum_tolerance
from ..emissions import Emissions
from ..formatting import show
from ..pickling import PicklesExactly
from ..priors import is_transition_prior
from ..quoting import quote
from ..registry import public, register, to_numpy
from ..selection import resolve
from ..sparse import SparseMatrix, canonical, dense, is_sparse
from ..stationary import fit_transitions, stationary
from .abstract import AbstractHMM, ForwardBackward, check_dists
from .softmax import SoftmaxTransitions


def check_sizes(init: Array, shape: tuple[int, ...]) -> None:
    if init.ndim != 1:
        raise ValueError(f"init must be a vector, but its shape is {tuple(init.shape)}.")
    n_states = init.shape[0]
    if shape != (n_states, n_states):
        raise ValueError(
            f"trans has shape {shape}, but init has {n_states} states, so it must "
            f"be {(n_states, n_states)}."
        )


def _accept_transitions(trans: Any) -> Any:
    if isinstance(trans, SoftmaxTransitions):
        return trans
    if not is_sparse(trans):
        return STOCHASTIC_MATRIX.accept(trans, "trans")
    check_sizes(np.empty(trans.shape[0]), trans.shape)
    trans = trans if isinstance(trans, SparseMatrix) else canonical(trans)
    rows = SparseMatrix.of(trans)
    check_sparse_rows(rows.pattern, rows.values, "trans", sum_tolerance(rows.values))
    return trans


class StoredHMM(PicklesExactly, AbstractHMM):
    """What the ready-made models share. A class that has its own `join_emissions` is one of them.

    A subclass that only inherits it may have replaced any method, so it is run through those.
    """

    constraints: ClassVar[dict[str, str]] = {
        "init": "probabilities",
        "trans": "probabilities",
        "trans_prior": "constant",
    }
    period = 0  # if not, `trans` holds so many matrices, which take turns
    init: Any
    trans: Any
    dists: list[Any]
    trans_prior: Any = None

    @public
    def __init__(self, init: Any, trans: Any, dists: Sequence[Any], *, trans_prior: Any = None):
        if isinstance(init, str) and init != "stationary":
            raise ValueError(f'init must be probabilities or "stationary", not {quote(init)}.')
        self.init = init if isinstance(init, str) else PROBABILITY_VECTOR.accept(init, "init")
        self.trans = _accept_transitions(trans)
        shape = tuple(self.trans.shape)
        check_sizes(np.empty(shape[0]) if isinstance(init, str) else self.init, shape)
        self.dists, self.trans_prior = check_dists(dists, shape[0]), trans_prior
        if isinstance(trans, SoftmaxTransitions) and (isinstance(init, str) or trans_prior):
            raise ValueError('init="stationary" and trans_prior need one matrix for all steps.')
        self.initialization()  # a stationary distribution must be unique
        for dist in self.dists:
            register(type(dist))
        if trans_prior is not None:
            if not is_transition_prior(trans_prior):
                raise TypeError(
                    f"trans_prior must be a prior, such as hk.DirichletPrior(alpha), not "
                    f"{quote(trans_prior)}."
                )
            trans_prior.check(len(self.dists))

    def initialization(self) -> Array:
        if isinstance(self.init, str):
            return stationary(as_array(dense(self.trans), "trans"))
        return self.init

    def transition_matrix(self, control_seq: Array = None) -> Array:
        if isinstance(self.trans, SoftmaxTransitions):
            return self.trans.matrices(control_seq)
        return self.trans

    def obs_distributions(self, control_seq: Array = None) -> Sequence[Any]:
        return self.dists

    def distributions(self) -> list[Any]:
        """All that the model holds."""
        return self.dists

    def log_prior(self) -> Array:
        dists = (dist for dist in self.distributions() if hasattr(dist, "log_prior"))
        total = sum((dist.log_prior() for dist in dists), 0.0)
        if self.trans_prior is not None:
            self.trans_prior.check(len(self.dists))
            total = total + self.trans_prior.logdensityof(dense(self.trans))
        return total

    def fit_(
        self, fb: ForwardBackward, obs_seq: Array, control_seq: Array, seq_ends: Array
    ) -> None:
        backend = resolve(fb.gamma)
        controls = None if control_seq is None else as_array(control_seq, "control_seq")
        data = Sequences(backend, as_array(obs_seq, "obs_seq"), controls, seq_ends)
        with backend.computing():
            if isinstance(self.trans, SoftmaxTransitions):
                self.trans.fit_(fb, data)
            self.fit_chain_(backend, fb.init_counts, self.count_moves(fb, data))
            self.fit_emissions_(data, fb.gamma)

    def count_moves(self, fb: ForwardBackward, data: Sequences) -> Array:
        counts = fb.transition_counts
        return SparseMatrix.of(counts).values if is_sparse(counts) else counts

    def fit_emissions_(self, data: Sequences, gamma: Array) -> None:
        Emissions(data.backend, self.dists).fit_(data, gamma)

    def fit_chain_(self, backend: Backend, init_counts: Array, transition_counts: Array) -> None:
        """Update `init` and `trans`, from counts shaped like its stored values."""
        starts, counts = to_numpy(init_counts), to_numpy(transition_counts).astype(np.float64)
        if not isinstance(self.init, str):
            self.init = backend.asarray(starts / np.add.reduce(starts))
        if is_sparse(self.trans):
            self.trans = self._fitted_sparse(backend, starts, counts)
        elif not isinstance(self.trans, SoftmaxTransitions):
            self.trans = backend.asarray(self._fitted(backend, self.trans, starts, counts))

    def _fitted(self, backend: Backend, trans: Array, starts: Array, counts: Array) -> Array:
        """A state that is never left keeps its row."""

        def mode(counts: Array) -> Array:
            if self.trans_prior is not None:
                counts = self.trans_prior.mode(counts, to_numpy(trans))
            totals = np.add.reduce(counts, -1, keepdims=True)
            visited = has_weight(totals, backend.precision)
            if np.count_nonzero(visited) < totals.size:
                counts = np.where(visited, counts, to_numpy(trans))
                totals = counts.sum(axis=-1, keepdims=True)
            return counts / totals

        if not isinstance(self.init, str):
            return mode(counts)
        before = to_numpy(trans).astype(np.float64)
        return fit_transitions(before, starts, counts, self.trans_prior, mode)

    def _fitted_sparse(self, backend: Backend, starts: Array, counts: Array) -> Any:
        before = SparseMatrix.of(self.trans)
        pattern = before.pattern
        counts = counts if counts.ndim == 1 else counts[pattern.sources, pattern.targets]
        if isinstance(self.init, str) or self.trans_prior is not None:
            spread = SparseMatrix(pattern, counts).toarray()
            whole = self._fitted(backend, before.toarray(), starts, spread)
            values = whole[pattern.sources, pattern.targets]
        else:
            totals = pattern.row_sums(counts)[pattern.sources]
            visited = has_weight(totals, backend.precision)
            values = np.where(visited, counts / totals, to_numpy(before.values))
        return SparseMatrix(pattern, values.astype(backend.precision)).to_scipy()

    def __repr__(self) -> str:
        fields = {name: getattr(self, name, None) for name in _SHOWN}
        return show(type(self).__name__, {k: v for k, v in fields.items() if v is not None})


_SHOWN = ("init", "trans", "dists", "dur_dists", "trans_prior", "max_duration")


class HMM(StoredHMM):
    """A chain that starts from `init`, moves by `trans`, and emits from `dists[state]`.

    `trans` is a matrix, one of SciPy's sparse ones, or `SoftmaxTransitions`. With
    `init="stationary"` the chain starts from its stationary distribution.
    """

    def join_emissions(self, backend: Backend, n_states: int) -> Emissions:
        return Emissions(backend, check_dists(self.dists, n_states))
