"""From draws to weights and back, and random transition matrices."""

from typing import Any

import numpy as np

from ..backend import Array, Arrays, Backend
from ..chains import FEWER, as_matrices
from ..data import as_array, as_count
from ..domains import NONNEGATIVE, POSITIVE, PROBABILITY_VECTOR, require, stacked_if_mixed
from ..draws import as_generator, drawn_arrays, traced_words
from ..memory import require_room
from ..quoting import quote
from ..registry import owner, peek, public
from ..selection import resolve, untyped

N_WORKING_ARRAYS = 7  # of the size of the result, while sticks are broken


def normalizes(remainder: str) -> bool:
    if remainder not in ("append", "normalize"):
        raise ValueError(f'remainder must be "append" or "normalize", not {quote(remainder)}.')
    return remainder == "normalize"


def as_numbers(values: Any, name: str) -> Array:
    """Lists and Python's numbers have no say in the precision."""
    if isinstance(values, range):  # NumPy reads it as a list of Python's integers
        require_room(name, (6, len(values)), "Take fewer values.")
    array = as_array(stacked_if_mixed(values), name)
    return array if owner(array) or hasattr(values, "dtype") else untyped(array)


def batch_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"The batch axes of {listed} do not broadcast together.") from None


def tails(xp: Any, weights: Array) -> Array:
    """What is left before each piece. One minus the running sum would cancel."""
    return xp.flip(xp.cumulative_sum(xp.flip(weights, axis=-1), axis=-1), axis=-1)


def break_sticks(xp: Any, shares: Array, rests: Array, normalize: bool) -> Array:
    """`rests` is one minus `shares`, given apart since either may be too small for the other."""
    whole = xp.ones_like(xp.sum(rests, axis=-1, keepdims=True))
    left = xp.cumulative_prod(xp.concat([whole, rests], axis=-1), axis=-1)
    pieces = left * xp.concat([shares, whole], axis=-1)
    if not normalize:
        return pieces
    return pieces[..., :-1] / xp.sum(pieces[..., :-1], axis=-1, keepdims=True)


def _weights(backend: Backend, normalize: bool, arrays: Arrays) -> Arrays:
    return (break_sticks(backend.xp, arrays[0], 1 - arrays[0], normalize),)


@public
def weights(betas: Any, remainder: str = "append") -> Array:
    """Break a stick of length 1 by the shares along the last axis.

    With "append", what remains is one more weight. With "normalize" it is dropped, and the weights
    are divided by their sum.
    """
    normalize, shares = normalizes(remainder), as_numbers(betas, "betas")
    if shares.ndim == 0:
        raise ValueError("betas must be a vector or a stack of them, not a single number.")
    if (values := peek(shares)) is not None:
        require((values >= 0) & (values <= 1), values, "betas", "it must be between 0 and 1")
        if normalize and not values.any(axis=-1).all():
            raise ValueError("A row of betas is all zero, so it has no weight to normalize.")
    backend = resolve(shares)
    with backend.computing():
        return backend.compile(_weights)(backend, normalize, (backend.floats(shares),))[0]


def _betas(backend: Backend, _: None, arrays: Arrays) -> Arrays:
    left = tails(backend.xp, arrays[0])[..., :-1]
    return (arrays[0][..., :-1] / backend.xp.where(left > 0, left, 1.0),)


@public
def betas(weights: Any) -> Array:
    """The K - 1 shares behind K weights. Once the stick is used up, they are 0."""
    pieces = as_numbers(weights, "weights")
    if pieces.ndim == 0:
        raise ValueError("weights must be a vector or a stack of them, not a single number.")
    PROBABILITY_VECTOR.check(pieces, "weights")
    backend = resolve(pieces)
    with backend.computing():
        return backend.compile(_betas)(backend, None, (backend.floats(pieces),))[0]


def _add_diagonal(backend: Backend, _: None, arrays: Arrays) -> Arrays:
    trans, diagonal = arrays
    raised = trans + diagonal[..., None] * backend.asarray(np.eye(trans.shape[-1]))
    return (raised / backend.xp.sum(raised, axis=-1, keepdims=True),)


@public
def add_diagonal(trans: Any, diagonal: Any) -> Array:
    """Add a number, or one for each state, to the diagonal, and divide each row by its sum."""
    trans, diagonal = as_matrices(as_numbers(trans, "trans")), as_numbers(diagonal, "diagonal")
    NONNEGATIVE.check(diagonal, "diagonal")
    rows = batch_shape(**{"the rows of trans": trans.shape[:-1], "diagonal": diagonal.shape})
    require_room("The matrices", (2, *rows, trans.shape[-1]), FEWER)
    backend = resolve(trans, diagonal)
    with backend.computing():
        arrays = (backend.floats(trans), backend.floats(diagonal))
        return backend.compile(_add_diagonal)(backend, None, arrays)[0]


def _random_matrix(backend: Backend, normalize: bool, arrays: Arrays) -> Arrays:
    """A uniform to the power 1 / a is Beta(a, 1), which makes the draws differentiable."""
    xp, (concentration, log_uniforms, *sticky) = backend.xp, arrays
    log_rests = log_uniforms / concentration[..., None, None]
    trans = break_sticks(xp, -xp.expm1(log_rests), xp.exp(log_rests), normalize)
    if not sticky:
        return (trans,)
    stickiness, log_uniforms = sticky[0][..., None], sticky[1]
    powers = xp.exp(log_uniforms / xp.where(stickiness > 0, stickiness, 1.0))
    return _add_diagonal(backend, None, (trans, xp.where(stickiness > 0, powers, 0.0)))


@public
def transition_matrix(
    rng: Any,
    n_states: int,
    concentration: Any,
    *,
    stickiness: Any = None,
    remainder: str = "append",
) -> Array:
    """A random matrix, `(..., N, N)`, for each entry of `concentration` and `stickiness`.

    Each row is a broken stick. With `stickiness`, a draw from Beta(stickiness, 1) is then added
    to each diagonal entry, as in `add_diagonal`.

    `rng` is a seed, a generator or a JAX key. Under `jit` or `vmap`, only a key gives new draws.
    """
    rng, n_states = as_generator(rng), as_count(n_states, "n_states", least=1)
    normalize, concentration = normalizes(remainder), as_numbers(concentration, "concentration")
    POSITIVE.check(concentration, "concentration")
    shape = tuple(concentration.shape)
    if stickiness is not None:
        stickiness = as_numbers(stickiness, "stickiness")
        NONNEGATIVE.check(stickiness, "stickiness")
        shape = batch_shape(concentration=shape, stickiness=stickiness.shape)
    held = (N_WORKING_ARRAYS, *shape, n_states, n_states)
    require_room("Breaking the sticks", held, "Draw fewer at a time, or use fewer states.")
    parameters = [concentration] if stickiness is None else [concentration, stickiness]
    shapes = [(*shape, n_states, n_states - 1 + normalize), (*shape, n_states)][: len(parameters)]

    def log_uniforms(generator: Any) -> Arrays:
        return tuple(np.log1p(-generator.random(size)) for size in shapes)

    backend = resolve(concentration, stickiness, traced_words(rng))
    with backend.computing():
        pairs = zip(
            map(backend.floats, parameters), drawn_arrays(rng, backend, log_uniforms, *shapes)
        )
        arrays = tuple(array for pair in pairs for array in pair)
        return backend.compile(_random_matrix)(backend, normalize, arrays)[0]
