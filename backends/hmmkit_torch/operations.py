"""Operations that Torch cannot see into, with rules for autograd and `torch.func`.

Nested forward-mode derivatives through an `autograd.Function` are silently wrong, so in forward
mode the differentiable form runs instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from hmmkit.backend import Array, Arrays, Operation


def in_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def requires_grad(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and array.requires_grad


def is_tracked(*arrays: Any) -> bool:
    recording = torch.is_grad_enabled() and any(map(requires_grad, arrays))
    return recording or in_transform() or in_forward_mode()


def _pull_back(
    function: Callable[..., Arrays], arrays: Arrays, wanted: list[int], cotangents: Arrays
) -> dict[int, Array]:
    """A vector-Jacobian product, in operations that can be differentiated again."""
    used = [k for k, cotangent in enumerate(cotangents) if cotangent is not None]

    def of_wanted(*values: Array) -> Arrays:
        changed = dict(zip(wanted, values))
        outputs = function(*(changed.get(k, array) for k, array in enumerate(arrays)))
        return tuple(outputs[k] for k in used)

    _, pull, *_ = torch.func.vjp(of_wanted, *(arrays[k] for k in wanted))
    return dict(zip(wanted, pull(tuple(cotangents[k] for k in used))))


class _Opaque(torch.autograd.Function):
    """With `value` given, the outputs are a total and its gradients for the first inputs."""

    @staticmethod
    def forward(operations: Any, *arrays: Array) -> Arrays:
        return tuple(operations.own.run(*arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.operations, *arrays = inputs
        ctx.on_host = [None if isinstance(array, torch.Tensor) else array for array in arrays]
        tensors = (array if isinstance(array, torch.Tensor) else None for array in arrays)
        # Saved as outputs, the gradients stay in the graph, and so Hessians are right.
        ctx.save_for_backward(*tensors, *(output[1:] if ctx.operations.value else ()))
        ctx.mark_non_differentiable(*(o for o in output if not o.is_floating_point()))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Any:
        saved, n_arrays = ctx.saved_tensors, len(ctx.on_host)
        arrays = tuple(a if a is not None else host for a, host in zip(saved, ctx.on_host))
        gradients, own, value = saved[n_arrays:], ctx.operations.own, ctx.operations.value
        wanted = [k for k in range(n_arrays) if ctx.needs_input_grad[k + 1]]
        parts = []
        if value and cotangents[0] is not None:
            if max(wanted) < len(gradients):
                parts.append({k: cotangents[0] * gradients[k] for k in wanted})
            else:
                parts.append(_pull_back(value.differentiable, arrays, wanted, cotangents[:1]))
            cotangents = (None, *cotangents[1:])
        if any(cotangent is not None for cotangent in cotangents):
            parts.append(_pull_back(own.differentiable, arrays, wanted, cotangents))
        return None, *(
            sum(part[k] for part in parts) if parts and k in wanted else None
            for k in range(n_arrays)
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, operations: Any, *arrays: Array) -> Any:
        def member(k: int) -> Any:
            picked = (a if dim is None else a.select(dim, k) for a, dim in zip(arrays, in_dims[1:]))
            return _apply(operations, *picked)

        outputs = tuple(map(torch.stack, zip(*map(member, range(info.batch_size)))))
        return outputs, (0,) * len(outputs)


class _Operations:
    """Not a tuple, which `torch.func` would look inside."""

    def __init__(self, own: Operation, value: Operation | None = None) -> None:
        self.own, self.value = own, value


_apply: Callable[..., Arrays] = _Opaque.apply


def call(operation: Operation, arrays: Arrays) -> Arrays:
    if in_forward_mode():
        return operation.differentiable(*arrays)
    return _apply(_Operations(operation), *arrays)


def call_with_gradient(value: Operation, both: Operation, arrays: Arrays, n_parameters: int) -> Any:
    if in_forward_mode() or any(map(requires_grad, arrays[n_parameters:])):
        return value.differentiable(*arrays)[0]
    return _apply(_Operations(both, value), *arrays)[0]
