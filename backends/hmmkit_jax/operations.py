"""Operations that JAX cannot see into, with rules for `jit`, `vmap` and derivatives.

The rules are `custom_jvp`s, since `custom_vjp` has no forward mode and so no Hessian.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from hmmkit.backend import Array, Arrays, Operation

from .programs import is_staging


def callback(function: Callable[..., Arrays], results: Any, arrays: Arrays, on_cpu: bool) -> Arrays:
    """Run a function of NumPy arrays on traced ones. Invalid input gives NaN, as in JAX."""

    def guarded(*inputs: Any) -> Arrays:
        try:
            return function(*map(np.asarray, inputs))
        except ValueError:
            return tuple(np.nan if result.dtype.kind == "f" else -1 for result in results)

    return tuple(_on_host(guarded, results, arrays, on_cpu))


def _on_host(function: Callable[..., Arrays], results: Any, arrays: Arrays, on_cpu: bool) -> Any:
    def fill(context: Any, outputs: Any, *inputs: Any) -> None:
        for output, value in zip(outputs, function(*inputs)):
            np.asarray(output)[...] = value

    def computed(*inputs: Any) -> Arrays:
        outputs = tuple(np.empty(result.shape, result.dtype) for result in results)
        fill(None, outputs, *inputs)
        return outputs

    def in_program(*inputs: Array) -> Any:
        """Only a CPU's buffers can be read in place, and where a program runs is settled late."""
        copying = partial(_through_copies, computed, results)
        if not on_cpu:
            return copying(*inputs)
        in_place = buffer_callback(fill, results, vmap_method="sequential")
        return jax.lax.platform_dependent(*inputs, cpu=in_place, default=copying)

    if is_staging():
        return in_program(*arrays)
    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return jax.device_put(computed(*arrays))

    # Outside `jit`, a callback would compile anew for each call, so the host loops over a `vmap`.
    def rule(size: int, batched: list[bool], *stacks: Array) -> Any:
        def for_each(*inputs: Any) -> Arrays:
            hosted = [*zip(map(np.asarray, inputs), batched)]
            found = [computed(*(a[k] if own else a for a, own in hosted)) for k in range(size)]
            return tuple(map(np.stack, zip(*found)))

        stacked = tuple(jax.ShapeDtypeStruct((size, *r.shape), r.dtype) for r in results)
        return _on_host(for_each, stacked, stacks, on_cpu), (True,) * len(results)

    mapped = jax.custom_batching.custom_vmap(in_program)
    mapped.def_vmap(rule)
    return mapped(*arrays)


def _through_copies(function: Callable[..., Arrays], results: Any, *arrays: Array) -> Arrays:
    """As bytes, since JAX would cut them to 32 bits in a thread that has its 64-bit mode off."""
    forms = [(array.shape, array.dtype) for array in map(jnp.asarray, arrays)]

    def of_bytes(*inputs: Array) -> Arrays:
        given = (np.asarray(x).view(t).reshape(s) for x, (s, t) in zip(inputs, forms))
        return tuple(output.reshape(-1).view(np.uint8) for output in function(*given))

    sizes = tuple(jax.ShapeDtypeStruct((r.size * r.dtype.itemsize,), np.uint8) for r in results)
    inputs = (jnp.ravel(array).view(np.uint8) for array in arrays)
    outputs = jax.pure_callback(of_bytes, sizes, *inputs, vmap_method="sequential")
    return tuple(x.view(r.dtype).reshape(r.shape) for x, r in zip(outputs, results))


def _closing_over_numpy(arrays: Arrays, define: Callable[[Callable[..., Arrays]], Any]) -> Any:
    """NumPy inputs, such as `seq_ends`, stay out of the operands and so keep their values."""

    def merge(*operands: Array) -> Arrays:
        given = iter(operands)
        return tuple(a if isinstance(a, np.ndarray) else next(given) for a in arrays)

    return define(merge)(*(a for a in arrays if not isinstance(a, np.ndarray)))


def _jvp(function: Callable[..., Any], primals: Arrays, tangents: Arrays) -> Any:
    """Along the inputs that vary; the others may be integers or hold NaN."""
    varying = [k for k, tangent in enumerate(tangents) if not _is_zero(tangent)]

    def of_varying(*values: Array) -> Any:
        changed = dict(zip(varying, values))
        return function(*(changed.get(k, primal) for k, primal in enumerate(primals)))

    return jax.jvp(of_varying, [primals[k] for k in varying], [tangents[k] for k in varying])


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def call(operation: Operation, arrays: Arrays) -> Any:
    def define(merge: Callable[..., Arrays]) -> Any:
        def rule(primals: Arrays, tangents: Arrays) -> Any:
            return _jvp(
                lambda *varied: operation.differentiable(*merge(*varied)), primals, tangents
            )

        function = jax.custom_jvp(lambda *operands: operation.run(*merge(*operands)))
        function.defjvp(rule, symbolic_zeros=True)
        return function

    return _closing_over_numpy(arrays, define)


def call_with_gradient(value: Operation, both: Operation, arrays: Arrays, n_parameters: int) -> Any:
    def define(merge: Callable[..., Arrays]) -> Any:
        def rule(primals: Arrays, tangents: Arrays) -> Any:
            if not all(map(_is_zero, tangents[n_parameters:])):
                return _jvp(lambda *x: value.differentiable(*merge(*x))[0], primals, tangents)
            total, *gradients = call(both, merge(*primals))
            pairs = [pair for pair in zip(gradients, tangents) if not _is_zero(pair[1])]
            return total, sum((jnp.sum(g * tangent) for g, tangent in pairs), jnp.zeros_like(total))

        function = jax.custom_jvp(lambda *operands: value.run(*merge(*operands))[0])
        function.defjvp(rule, symbolic_zeros=True)
        return function

    return _closing_over_numpy(arrays, define)


@jax.custom_batching.custom_vmap
def any_in_batch(mask: Array) -> Array:
    """One answer for a whole `vmap`; given one for each member, `cond` would run both branches."""
    return jnp.any(mask)


any_in_batch.def_vmap(lambda size, batched, mask: (any_in_batch(mask), False))
