"""Markov chains by themselves, with no observations. Leading axes of `trans` are a batch."""

from functools import partial
from typing import Any

import numpy as np

from .backend import Array, Arrays, Operation
from .data import as_array, as_count
from .domains import STOCHASTIC_MATRIX, stacked_if_mixed, widened
from .draws import TracedKey, as_generator, thresholds, traced_words
from .memory import require_room
from .registry import peek, public
from .selection import default_backend, resolve
from .sparse import dense
from .stationary import stationary

REMEDY = "Take one closed set of states at a time."
FEWER = "Use fewer states, or take fewer matrices at a time."


def as_matrices(trans: Any, square: bool = True) -> Array:
    require_room("trans", np.shape(trans) if hasattr(trans, "shape") else (), FEWER)
    trans = widened(as_array(stacked_if_mixed(dense(trans)), "trans"), "trans")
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
    """`T` states, `(..., T)`, of a chain that starts from its stationary distribution.

    `rng` is a seed, a generator or a JAX key. Under `jit` or `vmap`, only a key gives new draws.
    """
    rng, trans, n_steps = as_generator(rng), as_matrices(trans), as_count(T, "T", least=1)
    backend, shape = resolve(trans, traced_words(rng)), (*trans.shape[:-2], n_steps)
    n_arrays = 2 if backend.xp is np and len(shape) == 1 else 3
    require_room("The states and their uniforms", (n_arrays, *shape), "Draw fewer at a time.")
    walk = default_backend(kernels=backend.kernels).walk

    def paths(uniforms: Array, matrices: Array) -> Arrays:
        rows = np.concatenate([matrices, stationary(matrices, REMEDY)[..., None, :]], axis=-2)
        tables = thresholds(rows).reshape(-1, *rows.shape[-2:])
        walks = [*map(walk, tables, uniforms.reshape(-1, n_steps))]
        return ((np.stack(walks) if len(walks) > 1 else walks[0]).reshape(shape),)

    values = peek(trans)
    if isinstance(rng, TracedKey):
        if values is not None:  # while an error can still be raised
            stationary(values := values.copy(), REMEDY)

        def keyed(generator: Any, *traced: Array) -> Arrays:
            return paths(generator.random(shape), *(traced or [values]))

        return rng.draw(backend, keyed, [(shape, int)], *([trans] if values is None else []))[0]
    drawn = partial(paths, rng.random(shape))
    if values is not None:
        return backend.asarray(drawn(values)[0])
    on_host = partial(backend.call_on_host, drawn, [(shape, int)])
    return backend.call(Operation(on_host, on_host), (backend.constant(trans),))[0]
