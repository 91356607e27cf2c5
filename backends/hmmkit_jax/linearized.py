"""A function and its pull-back, compiled once however many fits use them."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hmmkit.backend import Array, Arrays

MAX_PROGRAMS = 32
# By their text, so that no edit to a user's code or constants can meet a stale program.
_programs: dict[bytes, tuple[Any, Any]] = {}
_NOT_COMPILABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def _compile(function: Callable[..., Arrays], arrays: Arrays, constants: Arrays) -> Any:
    """What `function` closes over becomes an argument, so fits to new data share a program."""
    flat, structure = jax.tree.flatten(constants)
    traced = jax.make_jaxpr(lambda a, c: function(a, jax.tree.unflatten(structure, c)))(
        arrays, flat
    )
    jaxpr, closed_over = traced.jaxpr, jax.device_put(traced.consts)

    def forward(closed_over: Any, arrays: Arrays, flat: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, closed_over, *arrays, *flat)

    def backward(closed_over: Any, arrays: Arrays, flat: Any, weights: Arrays) -> Any:
        return jax.vjp(lambda varied: forward(closed_over, varied, flat), arrays)[1]([*weights])[0]

    # The pull-back shows what the values do not: stopped gradients, and custom derivatives.
    weights = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in traced.out_avals)
    pair = (jax.jit(forward), jax.jit(backward))
    text = pair[0].lower(closed_over, arrays, flat).as_text()
    text += pair[1].lower(closed_over, arrays, flat, weights).as_text()
    if "callback" in text:  # the text does not say what it calls
        return closed_over, *pair
    if len(_programs) >= MAX_PROGRAMS:
        _programs.clear()
    return closed_over, *_programs.setdefault(hashlib.sha256(text.encode()).digest(), pair)


class Linearized:
    def __init__(self, backend: Any, function: Callable[..., Arrays]) -> None:
        self.backend, self.function = backend, function
        self.compiled: dict[Any, Any] = {}

    def __call__(self, arrays: Sequence[Array], constants: Arrays) -> tuple[Arrays, Any]:
        precision = self.backend.precision
        varied = tuple(np.asarray(array, precision) for array in arrays)
        shapes = tuple(None if array is None else array.shape for array in constants)
        if shapes not in self.compiled:
            try:
                self.compiled[shapes] = _compile(self.function, varied, constants)
            except _NOT_COMPILABLE:  # it branches on values, which plain autodiff allows
                self.compiled[shapes] = None
        if self.compiled[shapes] is None:
            outputs, vjp = jax.vjp(lambda a: self.function(a, constants), jax.device_put(varied))
            return outputs, lambda weights: _on_host(vjp(self._cast(weights))[0])
        closed_over, forward, backward = self.compiled[shapes]
        inputs = (closed_over, varied, [array for array in constants if array is not None])
        return forward(*inputs), lambda weights: _on_host(backward(*inputs, self._cast(weights)))

    def _cast(self, weights: Arrays) -> Arrays:
        return tuple(weight.astype(self.backend.precision, copy=False) for weight in weights)


def _on_host(gradients: Arrays) -> list[Array]:
    return [np.asarray(gradient) for gradient in gradients]
