"""Markov chains by themselves, with no observations. Leading axes of `trans` are a batch."""

from functools import partial
from typing import Any

import numpy as np

from .backend import Array, Arrays, Operation
from .data import as_array, as_count
from .domains import STOCHASTIC_MATRIX, stacked_if_mixed
from .draws import as_generator, thresholds
from .memory import require_room
from .registry import peek, public
from .selection import default_backend, resolve
from .sparse import dense
from .stationary import stationary

REMEDY = "Take one closed set of states at a time."


def as_matrices(trans: Any, square: bool = True) -> Array:
    trans = as_array(stacked_if_mixed(dense(trans)), "trans")
    shape = tuple(trans.shape)
    if len(shape) < 2 or 0 in shape or (square and shape[-1] != shape[-2]):
        kind = "a square matrix" if square else "a matrix"
        raise ValueError(f"trans must be {kind} or a stack of them, but its shape is {shape}.")
    STOCHASTIC_MATRIX.check(trans, "trans")
    return trans


@public
def stationary_distribution(trans: Any) -> Array:
    """The probabilities, `(..., N)`, that a move by `trans` leaves unchanged.

    Each keeps its relative accuracy, however rare the moves between groups of states. If there
    are several such distributions it raises an error, or gives NaN where it is being traced.
    """
    trans = as_matrices(trans)
    backend = resolve(trans)
    with backend.computing():
        return backend.floats(stationary(trans, REMEDY))


@public
def markov_sequence(rng: Any, trans: Any, T: int) -> Array:
    """`T` states, `(..., T)`, of a chain that starts from its stationary distribution."""
    rng, trans, n_steps = as_generator(rng), as_matrices(trans), as_count(T, "T", least=1)
    backend, shape = resolve(trans), (*trans.shape[:-2], n_steps)
    require_room("The states and their uniforms", (2, *shape), "Draw fewer at a time.")
    walk, uniforms = default_backend(kernels=backend.kernels).walk, rng.random(shape)

    def paths(matrices: Array) -> Arrays:
        rows = np.concatenate([matrices, stationary(matrices, REMEDY)[..., None, :]], axis=-2)
        tables = thresholds(rows).reshape(-1, *rows.shape[-2:])
        walks = [*map(walk, tables, uniforms.reshape(-1, n_steps))]
        return ((np.stack(walks) if len(walks) > 1 else walks[0]).reshape(shape),)

    values = peek(trans)
    if values is not None:
        return backend.asarray(paths(values)[0])
    on_host = partial(backend.call_on_host, paths, [(shape, int)])
    return backend.call(Operation(on_host, on_host), (backend.constant(trans),))[0]
