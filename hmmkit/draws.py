"""Random draws. They are made on the host, so a seed gives the same data on every backend."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend, Shapes
from .objects import Objects
from .registry import loaded_backends, owner, peek, to_numpy


class _Seeded(np.random.Generator):
    """Made from a seed within a trace, so its draws are meant to be constants."""


class TracedKey:
    """A key that has no value yet. Its draws are made when the traced program runs."""

    def __init__(self, words: Array) -> None:
        self.words = words

    def draw(
        self, backend: Backend, function: Callable[..., Arrays], shapes: Shapes, *arrays: Array
    ) -> Arrays:
        """`function(generator, *arrays)` on the host, whose results have these shapes."""
        if not backend.owns(self.words):
            raise TypeError(f"The {backend.name} backend cannot draw with a traced key.")

        def on_host(words: Array, *values: Array) -> Arrays:
            return function(np.random.default_rng(words.tolist()), *values)

        return backend.call_on_host(on_host, shapes, self.words, *map(backend.constant, arrays))

    def __getattr__(self, name: str) -> Any:
        raise TypeError(
            "This call needs the value of its key, so the key cannot be traced. Make the call "
            "outside jit and vmap."
        )


def traced_words(rng: Any) -> Array:
    """What a call's backend must follow: the words of a traced key, or else None."""
    return rng.words if isinstance(rng, TracedKey) else None


def _draws_would_repeat() -> bool:
    return any(kind.repeats_draws() for kind in loaded_backends())


def as_generator(rng: Any) -> Any:
    """An object with the methods of NumPy's generators, or a `TracedKey`."""
    if isinstance(rng, _Seeded | TracedKey):
        return rng
    if rng is None or hasattr(rng, "standard_normal"):
        if _draws_would_repeat():
            raise TypeError(
                "Under jit or vmap, a generator would draw once, and every call or member of "
                "the batch would get the same numbers. Pass a JAX key as an argument instead, "
                "from jax.random.split, or draw outside. To share one draw, pass an integer seed."
            )
        return np.random.default_rng() if rng is None else rng
    if not isinstance(rng, Integral | np.random.SeedSequence):
        kind = owner(rng)
        if (words := kind and kind.key_words(rng)) is None:
            raise TypeError(
                "rng comes first, and must be a seed, a NumPy generator, hk.StableRNG or a JAX "
                f"key, not {type(rng).__name__}."
            )
        if (values := peek(words)) is None:
            return TracedKey(words)
        rng = values.tolist()
    return (_Seeded if _draws_would_repeat() else np.random.Generator)(np.random.PCG64(rng))


def as_numpy_generator(rng: Any) -> np.random.Generator:
    """For draws that a `StableRNG` lacks. Such a one gives the seed."""
    rng = as_generator(rng)
    is_numpys = isinstance(rng, np.random.Generator)
    return rng if is_numpys else np.random.default_rng(rng.integers(2**62))


def drawn_arrays(
    rng: Any, backend: Backend, function: Callable[[Any], Arrays], *shapes: tuple[int, ...]
) -> Arrays:
    """`function(generator)`, which gives floats of these shapes, for any kind of `rng`."""
    if isinstance(rng, TracedKey):
        return rng.draw(backend, function, [(shape, float) for shape in shapes])
    return tuple(map(backend.floats, function(rng)))


def draw(rng: Any, dist: Any, n: int, name: str) -> Array:
    if not hasattr(dist, "rand"):
        raise TypeError(f"{name} needs a method rand(rng, n) to be sampled.")
    draws = dist.rand(rng, n)
    draws = draws if isinstance(draws, Objects) else to_numpy(draws)
    if draws.shape[:1] != (n,):
        raise ValueError(f"{name}.rand returned shape {draws.shape} when asked for {n} draws.")
    return draws


def thresholds(probabilities: Array) -> Array:
    """Running sums, such that rounding can never choose a state of probability zero."""
    sums = np.cumsum(probabilities, axis=-1, dtype=np.float64)
    sums[sums >= sums[..., -1:]] = np.inf
    sums[sums == 0] = -1.0
    return sums
