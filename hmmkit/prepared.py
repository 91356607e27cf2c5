"""A model, checked and converted for one backend."""

import copy
import itertools
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from . import distributions, tree
from .backend import Array, Arrays, Backend
from .data import Stretch, all_finite, as_array
from .distributions import MixtureModel, Product, ZeroInflated
from .distributions.masses import differ_in_masses
from .domains import half_rounding, stacked_if_mixed, widened
from .emissions import Emissions
from .models import (
    HMM,
    HSMM,
    AbstractHSMM,
    Autoregression,
    ControlledEmissionHMM,
    LinearRegression,
    PeriodicHMM,
)
from .models.abstract import check_dists, check_model
from .models.softmax import SoftmaxTransitions
from .models.stored import check_sizes
from .optimization.parameters import with_declared_floats
from .priors import DirichletPrior
from .registry import namespace_of, owner, peek
from .selection import chosen, copied, default_backend, is_untyped, precision_of, resolve_arrays
from .sparse import SparseMatrix, is_sparse
from .stays import check_changes, tabulate_stays
from .trellis import Chain
from .uploading import uploaded

MAX_REMEMBERED_VALUES = 2**16
_BUILT_IN = {
    member
    for member in vars(distributions).values()
    if isinstance(member, type) and issubclass(member, distributions.Family)
}
_OWN: set[type] = {
    *_BUILT_IN,
    MixtureModel,
    Product,
    ZeroInflated,
    LinearRegression,
    Autoregression,
}
_OWN |= {HMM, HSMM, PeriodicHMM, ControlledEmissionHMM, SoftmaxTransitions, DirichletPrior}
_PLAIN = {float, np.float64, int, bool, str, type(None)}
_NUMBERS = {*_PLAIN, np.float32}
_remembered: deque["_Seen"] = deque(maxlen=16)


def is_ready_made(hmm: Any) -> bool:
    return "join_emissions" in vars(type(hmm))


def is_built_in(hmm: Any) -> bool:
    """Whether it is an `HMM` of one matrix and of families, which have analytic gradients."""
    return (
        type(hmm) is HMM
        and _BUILT_IN.issuperset(map(type, hmm.dists))
        and type(hmm.trans) is not SoftmaxTransitions
        and not differ_in_masses(hmm.dists)
    )


def _is_own(dist: Any) -> bool:
    return type(dist) in _OWN and all(map(_is_own, getattr(dist, "components", ())))


def is_own(hmm: Any) -> bool:
    """Whether the model runs none of the user's code."""
    return is_ready_made(hmm) and all(map(_is_own, hmm.distributions()))


def _is_traced(backend: Backend, hmm: Any) -> bool:
    """Inside `jit`, so is any new array, even where the model is a constant."""
    return backend.is_traced(backend.xp.zeros(0), *tree.arrays(hmm))


def _two_steps(control_seq: Array) -> Array:
    """The first and last controls, to learn a model's form from. None of them is missing."""
    xp = namespace_of(control_seq)
    ends = xp.concat((control_seq[:1, ...], control_seq[-1:, ...]))
    values = peek(ends)
    if not tree.is_float(ends) or (values is not None and all_finite(values)):
        return ends
    if (every := peek(control_seq)) is None:
        return xp.where(xp.isnan(ends), 0.0, ends)
    complete = every[~np.isnan(every).reshape(len(every), -1).any(axis=1)]
    return complete[[0, -1]] if len(complete) else np.nan_to_num(every[[0, -1]])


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
        self._given = [] if self.ready_made else tree.arrays(hmm)  # before they were converted
        self._rounding = half_rounding(self._given) if self._given else 0.0
        self._returned_singles = False
        self.period: int = self.hmm.period if self.ready_made else 0
        self.semi_markov = not self.built_in and isinstance(hmm, AbstractHSMM)
        self.lock = threading.RLock()  # for calls into the user's model from several threads
        self._transitions = self.hmm.transition_matrix
        softmax = self.ready_made and type(self.hmm.trans) is SoftmaxTransitions
        if softmax:
            self._transitions = tree.map_leaves(backend.adopt, self.hmm.trans).matrices
        ignores_probe = self.is_own and not softmax
        if not backend.on_cpu and ignores_probe and not _is_traced(backend, hmm):
            # On a device, each conversion and each check would make the host wait.
            host = default_backend(backend.precision, backend.kernels)
            here = PreparedModel(host, backend.gather(hmm), control_seq)
            vars(self).update(vars(here.on(backend)), output=self.output, hmm=hmm)
            return
        with backend.computing():
            probe = None if self.built_in else control_seq
            if probe is not None and not ignores_probe:
                probe = backend.asarray(_two_steps(control_seq))
            self.chain = self._read_chain(probe)
            self.n_states = int(self.chain.init.shape[0])
            self.emissions = self._read_emissions(probe)
            self.stays_vary = self.semi_markov and self._stays_vary(probe)
        self.any_order = self.emissions is not None and self.emissions.any_order
        self.reads_controls = self.emissions is None or self.emissions.reads_controls
        # Whether `chain` is all that the recursions need, whatever the data.
        self.is_plain = not (self.period or self.semi_markov or self.chain.trans is None)

    def _probabilities(self, values: Any, name: str) -> Array:
        if type(values) is np.ndarray and values.dtype == np.float64 and not self._rounding:
            return values
        array = widened(as_array(stacked_if_mixed(values), name), name, self._rounding)
        self._returned_singles |= precision_of(array.dtype) == "float32"
        return array

    @property
    def has_singles(self) -> bool:
        """Whether some gradient will end in float32, whatever the precision of the call."""
        dtypes = (array.dtype for array in self._given or tree.arrays(self.hmm))
        precisions = {self.backend.precision, *map(precision_of, dtypes)}
        return self._returned_singles or "float32" in precisions

    def _read_chain(self, probe: Array) -> Chain:
        """Checked afresh, since users may edit parameters."""
        backend, init = self.backend, self._probabilities(self.hmm.initialization(), "init")
        trans, pattern = self.hmm.trans if self.period else self._transitions(probe), None
        if is_sparse(trans):
            check_sizes(init, trans.shape)
            sparse = SparseMatrix.of(trans)
            trans, pattern = sparse.values, sparse.pattern
            if self.semi_markov:
                trans, pattern = sparse.toarray(), None
        else:
            trans = self._probabilities(trans, "trans")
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
        other = self._probabilities(self._transitions(self.backend.xp.flip(probe, axis=0)), "trans")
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
            matrices = self._probabilities(self._transitions(control_seq), "trans")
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

    @cached_property
    def is_summarizable(self) -> bool:
        """Whether counts and sufficient statistics are all that its M-step needs."""
        closed = self.ready_made and self.chain.trans is not None and self.emissions is not None
        return closed and self.families.unsummarizable is None

    @property
    def parameters(self) -> tuple[Array, ...]:
        """Of a built-in model: `init`, `trans`, and the parameters of each stack."""
        stacked = (array for stack in self.families.stacks for array in stack.parameters)
        return self.chain.init, self.chain.trans, *stacked

    @property
    def travels_whole(self) -> bool:
        """Whether `on` sends all of it: controls rebuild nothing, and no user's code runs."""
        return self.is_own and self.chain.trans is not None and self.emissions is not None

    def on(self, device: Backend) -> "PreparedModel":
        """A copy of one of hmmkit's own models, sent from the host in one transfer."""
        made = copy.copy(self)
        made.backend = made.output = device
        init, trans, made.emissions = uploaded(device, *self.chain[:2], self.emissions)
        made.chain = self.chain.with_arrays(init, trans)
        return made

    def with_parameters(self, backend: Backend, parameters: Sequence[Array]) -> "PreparedModel":
        made = copy.copy(self)
        made.backend = made.output = backend
        made.chain = self.chain.with_arrays(*parameters[:2]).checked()
        made.emissions = self.families.with_parameters(backend, parameters[2:])
        return made


@dataclass
class _Seen:
    key: list[Any]
    output: Backend
    model: PreparedModel | None = None


def _of_numbers(dists: list[Any]) -> Any:
    """The contents of a list of families with plain parameters, found with no loop in Python."""
    kinds = [*map(type, dists)]
    if not _BUILT_IN.issuperset(kinds):
        return None
    attributes: list[Any] = [*map(dict, map(vars, dists))]
    types = [*map(type, itertools.chain.from_iterable(map(dict.values, attributes)))]
    return (kinds, types, attributes) if _NUMBERS.issuperset(types) else None


def _contents(hmm: Any) -> list[Any] | None:
    """Every value in a model, if it is small and holds only hmmkit's classes and NumPy's arrays."""
    found, pending, room = [], [hmm], MAX_REMEMBERED_VALUES
    for value in pending:  # it grows as it is read
        kind = type(value)
        if kind in _PLAIN:
            found.append(value)
        elif kind is np.ndarray and (room := room - value.size) > 0:
            found.append((value.tobytes(), value.shape, value.dtype, is_untyped(value)))
        elif kind in _OWN and (room := room - 1) > 0:
            found.append((kind, *value.__dict__))
            pending += value.__dict__.values()
        elif kind is list and (room := room - 1 - len(value)) > 0:
            flat = _of_numbers(value)
            found.append(flat or len(value))
            pending += () if flat else value
        elif kind is np.float32:
            found.append((float(value),))
        elif kind.__name__ == "csr_array":
            pending += value.data, value.indices, value.indptr
        else:
            return None
    return found


def _form(array: Array) -> Any:
    """What an input has to say about how a model is prepared."""
    if type(array) is np.ndarray:
        return array.dtype, array.shape[1:], is_untyped(array)
    kind = owner(array)
    place = kind and (type(array), kind.accelerator_of(array), kind.within_reach("float64"))
    return array.dtype, array.shape[1:], is_untyped(array), place


def _prepare(hmm: Any, given: list[Array], control_seq: Array) -> PreparedModel:
    arrays = tree.arrays((hmm, given))
    output = resolve_arrays(arrays)
    # With none of the user's code to run, the library has no use until results are converted.
    host = output.host if not output.is_traced(*arrays) and is_own(hmm) else None
    return PreparedModel(host or output, hmm, control_seq, output)


def prepare(hmm: Any, data: tuple[Array, ...]) -> PreparedModel:
    """For a call on `obs_seq`, `control_seq` and any further inputs in `data`.

    On short data, preparing a model takes longer than using it, so one that comes twice is kept,
    as a copy that no edit can reach. It is found by its contents, so an edit is always seen.
    """
    check_model(hmm)
    key, given = _contents(hmm), [array for array in data if array is not None]
    if key is None:
        return _prepare(hmm, given, data[1])
    choice = chosen()
    key += choice, choice and choice.kind.within_reach("float64"), *map(_form, given)
    for entry in tuple(_remembered):  # comparing bytes is far quicker than hashing them
        if entry.key == key:
            if entry.output.is_traced(*given):
                return _prepare(hmm, given, data[1])
            entry.model = entry.model or _prepare(copied(hmm), given, data[1])
            return entry.model
    model = _prepare(hmm, given, data[1])
    if model.backend.xp is np:
        _remembered.appendleft(_Seen(key, model.output))
    return model
