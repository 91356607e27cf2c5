"""A model, checked and converted for one backend."""

import copy
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import distributions, tree
from .backend import Array, Arrays, Backend
from .data import Stretch, as_array
from .distributions import MixtureModel, Product, ZeroInflated
from .domains import stacked_if_mixed
from .emissions import Emissions
from .models import HMM, AbstractHSMM, Autoregression, LinearRegression
from .models.abstract import check_dists, check_model
from .models.softmax import SoftmaxTransitions
from .models.stored import check_sizes
from .optimization.parameters import with_declared_floats
from .registry import namespace_of, peek
from .selection import chosen, is_untyped, resolve_arrays
from .sparse import SparseMatrix, is_sparse
from .stays import check_changes, tabulate_stays
from .trellis import Chain

MAX_REMEMBERED_VALUES = 2**16
_BUILT_IN = {
    member
    for member in vars(distributions).values()
    if isinstance(member, type) and issubclass(member, distributions.Family)
}
_PLAIN = (float, str, int)
_remembered: deque[tuple[Any, "PreparedModel"]] = deque(maxlen=16)


def is_ready_made(hmm: Any) -> bool:
    return "join_emissions" in vars(type(hmm))


def is_built_in(hmm: Any) -> bool:
    """Whether it is an `HMM` of one matrix and of families, which have analytic gradients."""
    return (
        type(hmm) is HMM
        and _BUILT_IN.issuperset(map(type, hmm.dists))
        and type(hmm.trans) is not SoftmaxTransitions
    )


def _is_own(dist: Any) -> bool:
    if type(dist) in (MixtureModel, Product, ZeroInflated):
        return all(map(_is_own, dist.components))
    return type(dist) in _BUILT_IN or type(dist) in (LinearRegression, Autoregression)


def is_own(hmm: Any) -> bool:
    """Whether the model runs none of the user's code."""
    return is_ready_made(hmm) and all(map(_is_own, hmm.distributions()))


def _as_array(values: Any, name: str) -> Array:
    return as_array(stacked_if_mixed(values), name)


class PreparedModel:
    """`chain.trans` is None if controls drive it, and `emissions` is None if they rebuild those."""

    def __init__(
        self,
        backend: Backend,
        hmm: Any,
        control_seq: Array = None,
        output: Backend | None = None,
    ) -> None:
        self.backend = backend
        self.output = output or backend  # whose arrays the results become
        self.built_in, self.ready_made = is_built_in(hmm), is_ready_made(hmm)
        self.is_own = self.built_in or is_own(hmm)
        # A model's own methods must see the backend's arrays. Ready-made ones convert their own.
        self.hmm: Any = hmm if self.ready_made else tree.map_leaves(backend.adopt, hmm)
        self.period: int = self.hmm.period if self.ready_made else 0
        self.semi_markov = not self.built_in and isinstance(hmm, AbstractHSMM)
        self.lock = threading.RLock()  # for calls into the user's model from several threads
        self._transitions = self.hmm.transition_matrix
        if self.ready_made and type(self.hmm.trans) is SoftmaxTransitions:
            self._transitions = tree.map_leaves(backend.adopt, self.hmm.trans).matrices
        with backend.computing():
            probe = None
            if control_seq is not None and not self.built_in:
                ends = (control_seq[:1, ...], control_seq[-1:, ...])
                probe = backend.asarray(namespace_of(control_seq).concat(ends))
            self.chain = self._read_chain(probe)
            self.n_states = int(self.chain.init.shape[0])
            self.emissions = self._read_emissions(probe)
            self.stays_vary = self.semi_markov and self._stays_vary(probe)
        self.any_order = self.emissions is not None and self.emissions.any_order
        self.reads_controls = self.emissions is None or self.emissions.reads_controls
        # Whether `chain` is all that the recursions need, whatever the data.
        self.is_plain = not (self.period or self.semi_markov or self.chain.trans is None)

    def _read_chain(self, probe: Array) -> Chain:
        """Checked afresh, since users may edit parameters."""
        backend, init = self.backend, _as_array(self.hmm.initialization(), "init")
        trans, pattern = self.hmm.trans if self.period else self._transitions(probe), None
        if is_sparse(trans):
            check_sizes(init, trans.shape)
            sparse = SparseMatrix.of(trans)
            trans, pattern = sparse.values, sparse.pattern
            if self.semi_markov:
                trans, pattern = sparse.toarray(), None
        else:
            trans = _as_array(trans, "trans")
            by_step = trans.ndim == 3 and (probe is not None or self.period > 0)
            check_sizes(init, tuple(trans.shape[by_step:]))
            if by_step and not self.period:
                trans = None
            elif probe is not None and not self.ready_made:
                self._check_constant(trans, probe)
        Chain(init, trans, {}, pattern).checked()
        if trans is not None and self.semi_markov:
            check_changes(trans)
        return Chain(
            backend.floats(init), trans if trans is None else backend.floats(trans), {}, pattern
        )

    def _check_constant(self, trans: Array, probe: Array) -> None:
        other = _as_array(self._transitions(self.backend.xp.flip(probe, axis=0)), "trans")
        first, second = peek(trans), peek(other)
        if (
            first is not None
            and second is not None
            and not np.allclose(first, second, 1e-5, 0, True)
        ):
            raise ValueError(
                "transition_matrix returned one matrix, but it depends on the controls. It gets an "
                "array of steps, and must then return a matrix for each, (steps, N, N)."
            )

    def matrices_under(self, control_seq: Array) -> Array:
        with self.lock:
            matrices = _as_array(self._transitions(control_seq), "trans")
            shape = (control_seq.shape[0], self.n_states, self.n_states)
            if tuple(matrices.shape) != shape:
                raise ValueError(
                    f"transition_matrix returned shape {tuple(matrices.shape)} for {shape[0]} "
                    f"steps of controls. It gets the data in pieces, and must return {shape}."
                )
            return self.backend.floats(matrices)

    def _read_emissions(self, probe: Array) -> Emissions | None:
        joined = self.hmm.join_emissions(self.backend, self.n_states) if self.ready_made else None
        if joined is None and probe is None:
            joined = self.emissions_under(None)
        for group in joined.groups if joined else ():
            if group.varies_by_step:
                raise ValueError(
                    f"dists[{group.states[0]}] has a vector for a parameter that is one number. "
                    "For vector observations, use DiagNormal or MvNormal."
                )
        return joined

    def emissions_under(self, control_seq: Array) -> Emissions:
        dists = check_dists(self.hmm.obs_distributions(control_seq), self.n_states)
        return Emissions(self.backend, dists)

    def table(self, stretch: Stretch) -> Array:
        if self.emissions is not None:
            return self.emissions.table(stretch)
        with self.lock:
            return self.emissions_under(stretch.controls).table(stretch)

    def durations_under(self, control_seq: Array) -> list[Any]:
        return check_dists(self.hmm.duration_distributions(control_seq), self.n_states, "dur_dists")

    def _stays_vary(self, probe: Array) -> bool:
        """If so, some parameter has a value for each step."""
        if probe is None or self.ready_made:
            return False
        leaves = (tree.flatten(self.durations_under(probe[:k, ...]))[0] for k in (1, 2))
        one, two = ([tuple(np.shape(leaf)) for leaf in found] for found in leaves)
        return one != two

    def stays_under(self, controls: Array, n_lengths: int) -> Arrays:
        """The two tables of `Stays`, with a law for each control, or one law for None."""
        rows = (
            [None]
            if controls is None
            else [row[None, ...] for row in self.backend.xp.unstack(controls)]
        )
        tables = [tabulate_stays(self.backend, self.durations_under(c), n_lengths) for c in rows]
        return tuple(map(self.backend.xp.stack, zip(*tables)))

    def log_prior(self) -> Array:
        hmm = self.hmm
        if self.ready_made:
            if hmm.trans_prior is None and not any(
                hasattr(d, "log_prior") for d in hmm.distributions()
            ):
                return 0.0
            hmm = tree.map_leaves(self.backend.adopt, with_declared_floats(hmm, to_fit=False))
        return hmm.log_prior()

    @property
    def families(self) -> Emissions:
        """`emissions`, where they are known to be fixed."""
        assert self.emissions is not None
        return self.emissions

    @property
    def parameters(self) -> tuple[Array, ...]:
        """Of a built-in model: `init`, `trans`, and the parameters of each stack."""
        stacked = (array for stack in self.families.stacks for array in stack.parameters)
        return self.chain.init, self.chain.trans, *stacked

    def with_parameters(self, backend: Backend, parameters: Sequence[Array]) -> "PreparedModel":
        made = copy.copy(self)
        made.backend = made.output = backend
        made.chain = self.chain.with_arrays(*parameters[:2]).checked()
        made.emissions = self.families.with_parameters(backend, parameters[2:])
        return made


def _values(hmm: Any) -> list[Any]:
    """Of a built-in model; this is much quicker than walking it."""
    values = [hmm.init, hmm.trans]
    for dist in hmm.dists:
        values += dist.__dict__.values()
    return values


def _contents(hmm: Any) -> list[Any] | None:
    """Every value in a built-in model, if it is small and they are NumPy's."""
    values = _values(hmm)
    room = MAX_REMEMBERED_VALUES
    for k, value in enumerate(values):
        if not isinstance(value, _PLAIN):
            if type(value) is not np.ndarray or (room := room - value.size) < 0:
                return None
            values[k] = (value.tobytes(), value.shape, value.dtype, is_untyped(value))
    return [*values, *map(type, hmm.dists)]


def _recall(key: Any) -> PreparedModel | None:
    for known, model in tuple(_remembered):  # comparing bytes is far quicker than hashing them
        if known == key:
            return model
    return None


def prepare(hmm: Any, data: tuple[Array, ...]) -> PreparedModel:
    """For a call on `obs_seq`, `control_seq` and any further inputs in `data`.

    On short data, preparing a model takes longer than using it, so recent ones are remembered.
    They are found by their contents, never by identity, so editing a parameter is always seen.
    """
    obs_seq, control_seq, *others = data
    built_in = is_built_in(hmm)
    contents, key = _contents(hmm) if built_in else None, None
    if contents and type(obs_seq) is np.ndarray and control_seq is None and not others:
        key = (chosen(), obs_seq.dtype, *contents)
        if model := _recall(key):
            return model

    check_model(hmm)
    arrays = tree.arrays(((_values(hmm), hmm.trans_prior) if built_in else hmm, data))
    output = backend = resolve_arrays(arrays)
    # With none of the user's code to run, the library has no use until results are converted.
    if backend.host and (built_in or is_own(hmm)) and not backend.is_traced(*arrays):
        backend = backend.host
        if contents and key is None:
            key = (output, *contents)
            if model := _recall(key):
                return model
    if key is None or backend.xp is not np:
        return PreparedModel(backend, hmm, control_seq, output)

    frozen: Any = copy.copy(hmm)
    frozen.init, frozen.trans = copy.copy(hmm.init), copy.copy(hmm.trans)
    model = PreparedModel(backend, frozen, None, output)
    _remembered.appendleft((key, model))
    return model
