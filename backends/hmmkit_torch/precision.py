"""Float32 arithmetic that Torch's settings cannot round to fewer digits.

Autocast belongs to a thread, so it is turned off where it is not wanted. TF32 and its like are set
for the whole process, so they are never touched: while they are on, products are taken in float64.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from hmmkit.backend import Array, Arrays

from .operations import in_forward_mode, is_tracked
from .transfers import in_a_fit

_FULL = ("none", "ieee")


def has_doubles(device: torch.device) -> bool:
    if device.type in ("cpu", "cuda"):
        return True
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


def without_autocast() -> AbstractContextManager[Any]:
    """On every kind of device, where `torch.autocast(kind, enabled=False)` is for one."""
    return torch._C._DisableAutocast()


def _rounds_products() -> bool:
    libraries: Any = torch.backends.cuda, torch.backends.mkldnn
    return any(library.matmul.fp32_precision not in _FULL for library in libraries)


def _in_doubles(function: Callable[..., Arrays], arrays: Arrays) -> Arrays:
    """No setting rounds these, in the backward pass either."""
    device = arrays[0].device
    place = device if has_doubles(device) else "cpu"
    results = function(*(array.to(place).double() for array in arrays))
    return tuple(result.float().to(device) for result in results)


def unrounded(function: Callable[..., Arrays], *arrays: Array) -> Arrays:
    """For factorisations of small matrices, whose derivatives hide products."""
    # A fit runs its own backward passes, at once and with no autocast.
    later = is_tracked(*arrays) and not in_a_fit()
    at_risk = later or (_rounds_products() and has_doubles(arrays[0].device))
    if at_risk and arrays[0].dtype == torch.float32:
        return _in_doubles(function, arrays)
    return function(*arrays)


def _product_in_doubles(a: Array, b: Array) -> Array:
    return _in_doubles(lambda a, b: (a @ b,), (a, b))[0]


def _product(a: Array, b: Array) -> Array:
    if _rounds_products() and has_doubles(a.device):
        return _product_in_doubles(a, b)
    with without_autocast():
        return a @ b


class _Product(torch.autograd.Function):
    """The backward pass runs later, under whatever settings hold then."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Array, b: Array) -> Array:
        return _product(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Any:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(cotangent, b.mT).sum_to_size(a.shape) if wanted[0] else None,
            matmul(a.mT, cotangent).sum_to_size(b.shape) if wanted[1] else None,
        )


_apply: Callable[..., Array] = _Product.apply


def matmul(a: Array, b: Array) -> Array:
    if a.dtype != torch.float32:
        return a @ b
    if in_forward_mode():  # where a `Function` cannot be nested
        return _product_in_doubles(a, b)
    return _apply(a, b) if is_tracked(a, b) else _product(a, b)
