"""The Torch backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar

import array_api_compat.torch
import numpy as np
import torch
from torch.utils import _pytree

from hmmkit import tree
from hmmkit.backend import Array, Arrays, Backend, Linearization, Operation, Shapes
from hmmkit.recursions import Recursions

from . import operations

__all__ = ["TorchBackend"]


def _outside_the_graph(function: Callable[..., Any]) -> Any:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


class TorchBackend(Backend):
    name = "torch"
    xp: ClassVar[Any] = array_api_compat.torch
    differentiates = True
    shield = staticmethod(_outside_the_graph)

    @staticmethod
    def owns(array: Any) -> bool:
        return isinstance(array, torch.Tensor)

    def from_numpy(self, array: Array) -> Array:
        shareable = array.flags.writeable and min(array.strides, default=0) >= 0
        tensor = torch.from_numpy(array if shareable else array.copy())
        return tensor if self.on_cpu else tensor.to(self.device)

    @staticmethod
    def to_numpy(array: Array) -> Array:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def gammaln(self, x: Array) -> Array:
        return torch.lgamma(x)

    def asarray(self, value: Any) -> Array:
        if type(value) is np.ndarray and value.dtype in self.exact_dtypes:
            return self.from_numpy(value)
        array = super().asarray(value)
        narrow = array.dtype in (torch.uint8, torch.int8, torch.int16)  # comparisons would wrap
        return (array.long() if narrow else array).to(self.device)

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        return torch.index_select(array, axis, self.asarray(indices))

    def detached(self, parameter: Any) -> Any:
        array = self.asarray(parameter).detach()
        if isinstance(parameter, torch.nn.Parameter):
            same = array.data_ptr() == parameter.data_ptr()  # then its optimiser still knows it
            return parameter if same else torch.nn.Parameter(array, parameter.requires_grad)
        return array.requires_grad_(operations.requires_grad(parameter) and parameter.is_leaf)

    @staticmethod
    def seeded_draws(dist: Any, seed: int, shape: tuple[int, ...]) -> Array:
        """Torch's distributions draw from its global generators, which are put back afterwards."""
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(devices):
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(seed)
            return dist.sample(shape)

    # Devices and settings

    def find_device(self, device: Any) -> Any:
        try:
            return torch.empty(0, device="cuda" if device == "gpu" else device or "cpu").device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"Torch has no device {device!r}; it has {self.devices()}. For an NVIDIA GPU, "
                "install its CUDA build with `pip install --upgrade --force-reinstall torch`."
            ) from error

    @staticmethod
    def devices() -> list[str]:
        return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

    @staticmethod
    def accelerator_of(array: Array) -> Any:
        return None if array.is_cpu else array.device

    @cached_property
    def on_cpu(self) -> bool:
        return bool(self.device.type == "cpu")

    @cached_property
    def recursions(self) -> Recursions:
        if self.kernels and self.device.type == "cuda" and find_spec("triton"):
            from hmmkit_triton import recursions_for

            return recursions_for(self)
        return super().recursions

    def launch(self, kernels: Callable[..., None], shapes: Shapes, *arrays: Array) -> Arrays:
        new = [torch.empty(s, dtype=self.dtype_for(k), device=self.device) for s, k in shapes]
        with torch.cuda.device_of(arrays[0]):
            kernels(*(array.detach().contiguous() for array in arrays), *new)
        return tuple(new)

    def untracked(self) -> Callable[[], AbstractContextManager[Any]]:
        return torch.no_grad

    # Transformations

    @staticmethod
    def register(cls: type) -> None:
        def flatten(node: Any) -> Any:
            leaves, structure = tree.flatten(node)
            # `torch.func` takes tensors only.
            on_host = float | np.ndarray | np.generic
            return [
                torch.tensor(np.array(x)) if isinstance(x, on_host) else x for x in leaves
            ], structure

        if cls not in _pytree.SUPPORTED_NODES and not issubclass(cls, torch.nn.Module):
            _pytree.register_pytree_node(
                cls, flatten, lambda leaves, structure: tree.unflatten(structure, leaves)
            )

    @staticmethod
    def has_values(array: Array) -> bool:
        return not operations.in_transform()

    def is_traced(self, *arrays: Array) -> bool:
        recording = torch.is_grad_enabled() and any(map(operations.requires_grad, arrays))
        return recording or operations.in_transform() or operations.in_forward_mode()

    def if_any(self, mask: Array, some: Callable[[], Array], none: Callable[[], Array]) -> Array:
        # Under `vmap` this asks of the whole batch, for which `some` is right too.
        return some() if torch.func.debug_unwrap(mask).any() else none()

    def constant(self, array: Array) -> Array:
        return array.detach()

    def value_and_gradient(self, function: Callable[..., Array], arrays: Arrays) -> Arrays:
        of_tuple = torch.func.grad_and_value(lambda varied: function(*varied))
        gradients, value = of_tuple(tuple(arrays))
        return value, *gradients

    def linearize(self, function: Callable[[Arrays, Arrays], Arrays]) -> Linearization:
        @torch.enable_grad()
        def linearized(arrays: Sequence[Array], constants: Arrays) -> tuple[Arrays, Any]:
            varied = tuple(self.asarray(array).requires_grad_() for array in arrays)
            outputs = function(varied, constants)

            def pull(weights: Arrays) -> list[Array]:
                used = [(o, self.asarray(w)) for o, w in zip(outputs, weights) if o.requires_grad]
                if not used:
                    raise TypeError(
                        "Nothing depends on the parameters through Torch. Compute with "
                        "`hk.namespace(...)`, and not with `math`, NumPy or `float`."
                    )
                tracked, cotangents = zip(*used)
                slopes = torch.autograd.grad(tracked, varied, cotangents, materialize_grads=True)
                return [*map(self.to_numpy, slopes)]

            return tuple(output.detach() for output in outputs), pull

        return linearized

    @staticmethod
    def is_frozen(leaf: Any, inside: tuple[type, ...]) -> bool:
        if isinstance(leaf, torch.nn.Parameter):
            return not leaf.requires_grad
        return any(issubclass(cls, torch.nn.Module) for cls in inside)

    def replace(self, parameter: Any, value: Array) -> Array:
        array = self.asarray(value)
        return torch.nn.Parameter(array) if isinstance(parameter, torch.nn.Parameter) else array

    def call(self, operation: Operation, arrays: Arrays) -> Arrays:
        return operations.call(operation, arrays)

    def call_with_gradient(
        self, value: Operation, both: Operation, arrays: Arrays, n_parameters: int
    ) -> Array:
        return operations.call_with_gradient(value, both, arrays, n_parameters)
