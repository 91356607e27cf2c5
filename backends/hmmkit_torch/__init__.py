"""The Torch backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import torch

from hmmkit import tree
from hmmkit.backend import Array, Arrays, Backend, Linearization, Operation, Shapes
from hmmkit.recursions import Recursions
from hmmkit.registry import to_numpy

from . import namespace, operations, precision, pytrees, transfers

__all__ = ["TorchBackend"]


_found_devices: set[torch.device] = set()


def _without_autocast(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with precision.without_autocast():
        return function(*arguments, **keywords)


def _shielded(function: Callable[..., Any]) -> Any:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)
    return partial(_without_autocast, function) if precision.is_autocasting() else function


def _whitened(cov: Array) -> Arrays:
    # To raise for a matrix that has no root, the host would have to wait for the device.
    root, failed = torch.linalg.cholesky_ex((cov + cov.mT) / 2, check_errors=cov.is_cpu)
    identity = torch.eye(cov.shape[-1], dtype=cov.dtype, device=cov.device)
    half_logdet = torch.where(failed > 0, torch.nan, root.diagonal(0, -2, -1).log().sum(-1))
    return torch.linalg.solve_triangular(root, identity, upper=False), half_logdet


class TorchBackend(Backend):
    name = "torch"
    xp: ClassVar[Any] = namespace
    differentiates = True
    shield = staticmethod(_shielded)

    @staticmethod
    def owns(array: Any) -> bool:
        return isinstance(array, torch.Tensor)

    def from_numpy(self, array: Array) -> Array:
        return transfers.shared(array) if self.on_cpu else transfers.upload(array, self.device)

    @staticmethod
    def to_numpy(array: Array) -> Array:
        return transfers.read_back(array.float() if array.dtype == torch.bfloat16 else array)

    def gammaln(self, x: Array) -> Array:
        return torch.lgamma(x)

    def asarray(self, value: Any) -> Array:
        if type(value) is np.ndarray and value.dtype in self.exact_dtypes:
            return self.from_numpy(value)
        if self.on_cpu and self.owns(value):  # before a cast that its device may not have
            value = value.cpu()
        array = super().asarray(value)
        narrow = array.dtype in (torch.uint8, torch.int8, torch.int16)  # comparisons would wrap
        return (array.long() if narrow else array).to(self.device)

    def asarrays(self, *values: Any) -> Arrays:
        on_host = (
            isinstance(x, np.ndarray | float | np.generic) and tree.is_float(x) for x in values
        )
        if self.on_cpu or not values or not all(on_host):
            return super().asarrays(*values)
        return transfers.upload_together(values, self.precision, self.device)

    def matmul(self, a: Array, b: Array) -> Array:
        return precision.matmul(a, b)

    def solve(self, a: Array, b: Array) -> Array:
        return precision.unrounded(lambda a, b: (torch.linalg.solve_ex(a, b)[0],), a, b)[0]

    @staticmethod
    def whiten(xp: Any, cov: Array) -> Arrays:
        return precision.unrounded(_whitened, cov)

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

    def value_in_support(self, dist: Any) -> Array:
        """Of one of Torch's distributions. Under `vmap`, nothing may be drawn."""
        if not operations.in_transform():
            return self.seeded_draws(dist, 0, ())
        if dist.support.is_discrete:
            return dist.mode.detach()
        parameter = next(a for a in tree.arrays(dist) if self.owns(a) and a.is_floating_point())
        zeros = parameter.new_zeros(dist.batch_shape + dist.event_shape)
        return torch.distributions.transform_to(dist.support)(zeros).detach()

    # Devices and settings

    def find_device(self, device: Any) -> Any:
        if isinstance(device, torch.device) and device in _found_devices:
            return device
        try:  # with no index, this finds the current one
            found = torch.empty(0, device="cuda" if device == "gpu" else device or "cpu").device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"Torch has no device {device!r}; it has {self.devices()}. For an NVIDIA GPU, "
                "install its CUDA build with `pip install --upgrade --force-reinstall torch`."
            ) from error
        _found_devices.add(found)
        return found

    @staticmethod
    def devices() -> list[str]:
        return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

    @staticmethod
    def accelerator_of(array: Array) -> Any:
        return None if array.is_cpu else array.device

    @cached_property
    def on_cpu(self) -> bool:
        return bool(self.device.type == "cpu")

    @property
    def has_doubles(self) -> bool:
        return precision.has_doubles(self.device)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), precision.without_autocast():
            yield

    def copying_once(self) -> AbstractContextManager[Any]:
        return transfers.copying_once()

    @cached_property
    def recursions(self) -> Recursions:
        on_nvidia = self.device.type == "cuda" and not torch.version.hip  # ROCm says "cuda" too
        if self.kernels and on_nvidia and find_spec("triton"):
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
        pytrees.register(cls)

    @staticmethod
    def repeats_draws() -> bool:
        """Under `vmap`, unless it was told that its members share their draws."""
        functorch: Any = torch._C._functorch
        return any(
            level.key() == functorch.TransformType.Vmap
            and functorch.CVmapInterpreterPtr(level).randomness() != functorch.RandomnessType.Same
            for level in functorch.get_interpreter_stack() or ()
        )

    @staticmethod
    def has_values(array: Array) -> bool:
        return not operations.in_transform()

    def is_traced(self, *arrays: Array) -> bool:
        return operations.is_tracked(*arrays)

    def if_any(self, mask: Array, some: Callable[[], Array], none: Callable[[], Array]) -> Array:
        # Under `vmap` this asks of the whole batch, for which `some` is right too. A device is not
        # asked at all, since the host would wait for its answer.
        return some() if not mask.is_cpu or torch.func.debug_unwrap(mask).any() else none()

    def constant(self, array: Array) -> Array:
        return array.detach()

    def value_and_gradient(self, function: Callable[..., Array], arrays: Arrays) -> Arrays:
        of_tuple = torch.func.grad_and_value(lambda varied: function(*varied))
        gradients, value = of_tuple(tuple(arrays))
        return value, *gradients

    def linearize(self, function: Callable[[Arrays, Arrays], Arrays]) -> Linearization:
        @torch.enable_grad()
        def linearized(arrays: Sequence[Array], constants: Arrays) -> tuple[Arrays, Any]:
            varied = tuple(array.detach().requires_grad_() for array in self.asarrays(*arrays))
            outputs = function(varied, constants)

            def pull(weights: Arrays, fetch: bool = True) -> list[Array]:
                used = [(o, self.asarray(w)) for o, w in zip(outputs, weights) if o.requires_grad]
                if not used:
                    raise TypeError(
                        "Nothing depends on the parameters through Torch. Compute with "
                        "`hk.namespace(...)`, and not with `math`, NumPy or `float`."
                    )
                tracked, cotangents = zip(*used)
                slopes = torch.autograd.grad(tracked, varied, cotangents, materialize_grads=True)
                return [*(map(to_numpy, self.gather(slopes)) if fetch else slopes)]

            return tuple(output.detach() for output in outputs), pull

        return linearized

    def pull_and_gather(self, pull: Callable[..., Any], weights: Arrays, others: Any) -> Any:
        return tree.map_leaves(to_numpy, self.gather((pull(weights, fetch=False), others)))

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
