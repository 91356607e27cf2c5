"""A model, checked and converted for one backend."""

import copy
import threading
from typing import Any

import numpy as np

from . import distributions, tree
from .backend import Array, Backend
from .emissions import Emissions
from .models import HMM, AbstractHMM, check_dists, read_chain
from .selection import chosen, is_untyped, resolve

MAX_REMEMBERED = 16
MAX_REMEMBERED_VALUES = 2**16
_BUILT_IN = {getattr(distributions, name) for name in distributions.__all__}
_remembered: dict[Any, "PreparedModel"] = {}


def check_model(hmm: Any) -> None:
    if not isinstance(hmm, AbstractHMM):
        hint = " That is a fit; its model is `.hmm`." * hasattr(hmm, "hmm")
        raise TypeError(f"hmm must be an hk.HMM or hk.AbstractHMM, not {type(hmm).__name__}.{hint}")


class PreparedModel:
    def __init__(self, backend: Backend, hmm: AbstractHMM, control_seq: Array = None) -> None:
        self.backend = backend
        # A model's own methods must see the backend's arrays. Those of an `HMM` compute nothing.
        self.hmm = hmm if type(hmm) is HMM else tree.map_leaves(backend.adopt, hmm)
        self.controlled = control_seq is not None and type(hmm) is not HMM
        self.lock = threading.RLock()  # for calls into the user's model from several threads
        first_control = backend.asarray(control_seq[:1, ...]) if self.controlled else None
        with backend.quietly():
            self.chain = read_chain(backend, self.hmm, first_control)
            self.n_states = int(self.chain.init.shape[0])
            self.emissions = self.emissions_under(first_control)
        self.any_order = self.emissions.all_stacked and not self.controlled

    def emissions_under(self, control_seq: Array) -> Emissions:
        dists = self.hmm.obs_distributions(control_seq)
        check_dists(dists, self.n_states)
        emissions = Emissions(self.backend, dists)
        for stack in emissions.stacks:
            if stack.varies_by_step and control_seq is None:
                raise ValueError(
                    f"dists[{stack.states[0]}] has a vector for a parameter that is one number. "
                    "For vector observations, use DiagNormal or MvNormal."
                )
        return emissions


def _contents(hmm: Any) -> list[Any] | None:
    """Every value in a small `HMM` of built-in families and NumPy parameters, else None."""
    if type(hmm) is not HMM:
        return None
    values: list[Any] = [hmm.init, hmm.trans]
    kinds = [*map(type, hmm.dists)]
    if not _BUILT_IN.issuperset(kinds):
        return None
    for dist in hmm.dists:
        values += dist.__dict__.values()
    room = MAX_REMEMBERED_VALUES
    for k, value in enumerate(values):
        if not isinstance(value, float):
            if type(value) is not np.ndarray or (room := room - value.size) < 0:
                return None
            values[k] = (value.tobytes(), value.shape, value.dtype, is_untyped(value))
    return values + kinds


def prepare(hmm: AbstractHMM, obs_seq: Array, control_seq: Array) -> PreparedModel:
    """On short data, preparing a model takes longer than using it, so recent ones are remembered.

    They are found by their contents, never by identity, so editing a parameter is always seen.
    """
    contents = _contents(hmm) if control_seq is None and type(obs_seq) is np.ndarray else None
    if contents is None:
        check_model(hmm)
        return PreparedModel(resolve(hmm, obs_seq, control_seq), hmm, control_seq)
    key = (chosen(), obs_seq.dtype, *contents)
    model = _remembered.get(key)
    if model is None:
        frozen: Any = copy.copy(hmm)
        frozen.init, frozen.trans = np.array(hmm.init), np.array(hmm.trans)  # type: ignore[attr-defined]
        model = PreparedModel(resolve(hmm, obs_seq), frozen)
        if len(_remembered) >= MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = model
    return model
