"""Launching Triton's kernels on the buffers and the stream of a compiled program."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from hmmkit.backend import Arrays


def is_possible(device: Any) -> bool:
    """Triton finds its device and its stream through Torch, which must be a CUDA build."""
    is_nvidia = "cuda" in (device or jax.devices()[0]).client.platform_version.lower()
    if not (is_nvidia and find_spec("triton") and find_spec("torch")):
        return False
    import torch

    return bool(torch.cuda.is_available())


class _Pointer:
    """All that Triton asks of an array."""

    def __init__(self, buffer: Any) -> None:
        import torch

        self.address = buffer.__cuda_array_interface__["data"][0]
        self.dtype = getattr(torch, np.dtype(buffer.dtype).name)

    def data_ptr(self) -> int:
        return int(self.address)


def run_on_stream(kernels: Callable[..., None], context: Any, buffers: list[Any]) -> None:
    import torch

    stream = torch.cuda.ExternalStream(context.stream, buffers[0].__dlpack_device__()[1])
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        kernels(*map(_Pointer, buffers))


def launch(kernels: Callable[..., None], results: Any, arrays: Arrays) -> Arrays:
    def fill(context: Any, outputs: Any, *inputs: Any) -> None:
        run_on_stream(kernels, context, [*inputs, *outputs])

    launched: Arrays = buffer_callback(fill, results, vmap_method="sequential")(*arrays)
    return launched
