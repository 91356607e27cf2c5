"""Fitting where some states are known: at such a step, the others have density zero."""

from typing import Any

import numpy as np

from .backend import Array, Backend
from .data import as_array
from .domains import require
from .registry import to_numpy


def read_known(state_seq: Any, n_steps: int, n_states: int) -> Array:
    """With -1 where a state is unknown."""
    if state_seq is None:
        return None
    states = to_numpy(as_array(state_seq, "state_seq"))
    if states.shape not in ((n_steps,), (n_steps, 1)):
        raise ValueError(f"state_seq has shape {states.shape}, but obs_seq has {n_steps} steps.")
    states = np.where(np.isnan(states), -1, states).reshape(-1)
    valid = (states >= -1) & (states < n_states) & (states == np.floor(states))
    rule = f"the states are numbered 0 to {n_states - 1}, with -1, NaN or None where unknown"
    require(valid, states, "state_seq", rule)
    return states.astype(np.int64)


def restricted(backend: Backend, table: Array, known: Array) -> Array:
    """`table` may be padded past the steps of `known`."""
    known = np.pad(known, (0, table.shape[1] - len(known)), constant_values=-1)
    allowed = (known < 0) | (known == np.arange(table.shape[0])[:, None])
    return backend.xp.where(backend.asarray(allowed), table, -np.inf)
