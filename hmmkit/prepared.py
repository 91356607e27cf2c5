"""A model, checked and converted for one backend."""

import copy
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import distributions, tree
from .backend import Array, Backend
from .emissions import Emissions
from .models import HMM, AbstractHMM, check_dists, read_chain
from .selection import chosen, is_untyped, resolve_arrays
from .trellis import Chain

MAX_REMEMBERED_VALUES = 2**16
_BUILT_IN = {
    member
    for member in vars(distributions).values()
    if isinstance(member, type) and issubclass(member, distributions.Family)
}
_PLAIN = (float, str, int)
_remembered: deque[tuple[Any, "PreparedModel"]] = deque(maxlen=16)


def check_model(hmm: Any) -> None:
    if not isinstance(hmm, AbstractHMM):
        hint = " That is a fit; its model is `.hmm`." * hasattr(hmm, "hmm")
        raise TypeError(f"hmm must be an hk.HMM or hk.AbstractHMM, not {type(hmm).__name__}.{hint}")


def is_built_in(hmm: Any) -> bool:
    """Whether the model runs none of the user's code."""
    return type(hmm) is HMM and _BUILT_IN.issuperset(map(type, hmm.dists))


class PreparedModel:
    def __init__(
        self,
        backend: Backend,
        hmm: AbstractHMM,
        control_seq: Array = None,
        output: Backend | None = None,
    ) -> None:
        self.backend = backend
        self.output = output or backend  # whose arrays the results become
        self.built_in = is_built_in(hmm)
        # A model's own methods must see the backend's arrays. Those of an `HMM` compute nothing.
        self.hmm = hmm if type(hmm) is HMM else tree.map_leaves(backend.adopt, hmm)
        self.controlled = control_seq is not None and type(hmm) is not HMM
        self.lock = threading.RLock()  # for calls into the user's model from several threads
        first_control = backend.asarray(control_seq[:1, ...]) if self.controlled else None
        with backend.computing():
            self.chain = read_chain(backend, self.hmm, first_control)
            self.n_states = int(self.chain.init.shape[0])
            self.emissions = self.emissions_under(first_control)
        self.any_order = self.emissions.any_order and not self.controlled

    def log_prior(self) -> Array:
        hmm: Any = self.hmm
        if type(hmm) is not HMM:
            return hmm.log_prior()
        prior = hmm.trans_prior
        return self.emissions.log_prior() + (prior.logdensityof(self.chain.trans) if prior else 0.0)

    @property
    def parameters(self) -> tuple[Array, ...]:
        """Of a built-in model: `init`, `trans`, and the parameters of each stack."""
        stacked = (array for stack in self.emissions.stacks for array in stack.parameters)
        return self.chain.init, self.chain.trans, *stacked

    def with_parameters(self, backend: Backend, parameters: Sequence[Array]) -> "PreparedModel":
        made = copy.copy(self)
        made.backend = made.output = backend
        made.chain = Chain.checked(*parameters[:2])
        made.emissions = self.emissions.with_parameters(backend, parameters[2:])
        return made

    def emissions_under(self, control_seq: Array) -> Emissions:
        dists = self.hmm.obs_distributions(control_seq)
        check_dists(dists, self.n_states)
        emissions = Emissions(self.backend, dists)
        for group in emissions.groups:
            if group.varies_by_step and control_seq is None:
                raise ValueError(
                    f"dists[{group.states[0]}] has a vector for a parameter that is one number. "
                    "For vector observations, use DiagNormal or MvNormal."
                )
        return emissions


def _values(hmm: Any) -> list[Any]:
    """Of a built-in model; this is much quicker than walking it."""
    values = [hmm.init, hmm.trans]
    for dist in hmm.dists:
        values += dist.__dict__.values()
    return values


def _contents(hmm: Any) -> list[Any] | None:
    """Every value in a small `HMM` of built-in families and NumPy parameters, else None."""
    if not is_built_in(hmm):
        return None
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
    contents, key = _contents(hmm), None
    if contents and type(obs_seq) is np.ndarray and control_seq is None and not others:
        key = (chosen(), obs_seq.dtype, *contents)
        if model := _recall(key):
            return model

    check_model(hmm)
    arrays = tree.arrays(((_values(hmm), hmm.trans_prior) if is_built_in(hmm) else hmm, data))
    output = backend = resolve_arrays(arrays)
    if backend.host and is_built_in(hmm) and not backend.is_traced(*arrays):
        backend = backend.host  # it has no use for the library until the results are converted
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
