"""The Array API for Torch: that of array-api-compat, mended to work under `torch.func`."""

from typing import Any

import array_api_compat.torch
import torch
from array_api_compat.torch import *  # noqa: F403

moveaxis = torch.movedim  # `vmap` has no rule for its alias, which `unstack` would call


def unstack(x: torch.Tensor, /, *, axis: int = 0) -> tuple[torch.Tensor, ...]:
    return torch.unbind(x, axis)


def asarray(obj: Any, /, **options: Any) -> Any:
    """A tensor keeps its derivatives, with no warning that older versions of Torch dropped them."""
    if isinstance(obj, torch.Tensor) and "requires_grad" not in options:
        dtype, device, copy = map(options.get, ("dtype", "device", "copy"))
        return obj.to(device=device, dtype=dtype, copy=copy is True)
    return array_api_compat.torch.asarray(obj, **options)


def __getattr__(name: str) -> Any:
    return getattr(array_api_compat.torch, name)
