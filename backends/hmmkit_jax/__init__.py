"""The JAX backend."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from hmmkit import tree
from hmmkit.backend import Array, Arrays, Backend, Linearization, Operation, ScanStep, Shapes
from hmmkit.on_device import DeviceRecursions
from hmmkit.recursions import Recursions

from . import keys, launching, operations, placing, programs
from .linearized import Linearized
from .programs import identity, is_familiar, is_staging

__all__ = ["JaxBackend"]


class JaxBackend(Backend):
    name = "jax"
    xp: ClassVar[Any] = jnp
    compiles_by_shape = True
    differentiates = True
    is_mutable = pickles_exactly = False

    @staticmethod
    def owns(array: Any) -> bool:
        return isinstance(array, jax.Array)

    def from_numpy(self, array: Array) -> Array:
        if self.device is None and (array.ndim == 0 or is_familiar(array)):
            return identity(np.array(array))
        # JAX would share a small array's memory, and its arrays must never change.
        return jax.device_put(array if array.size > 2**16 else np.array(array), self.device)

    @staticmethod
    def to_numpy(array: Array) -> Array:
        return np.asarray(array)

    def gammaln(self, x: Array) -> Array:
        return gammaln(x)

    def asarray(self, value: Any) -> Array:
        array = super().asarray(value)
        misplaced = self.device and self.has_values(array) and array.devices() != {self.device}
        return jax.device_put(array, self.device) if misplaced else array

    def asarrays(self, *values: Any) -> Arrays:
        on_host = self.device is None and all(type(x) is np.ndarray for x in values)
        if on_host and all([*map(is_familiar, values)]):
            return identity((*map(self._copied, values),))  # type: ignore[no-any-return]
        return super().asarrays(*values)

    def _copied(self, value: Any) -> Array:
        is_float = isinstance(value, float) or value.dtype.kind == "f"
        return np.array(value, self.precision if is_float else None)

    def adopt_all(self, model: Any) -> Any:
        leaves, structure = tree.flatten(model)
        on_host = all(isinstance(x, float | np.ndarray | np.generic) for x in leaves)
        if self.device or not on_host or any(tree.patterns(structure)):
            return super().adopt_all(model)
        return tree.unflatten(structure, identity([*map(self._copied, leaves)]))

    # Devices and settings

    def find_device(self, device: Any) -> Any:
        if not isinstance(device, str):
            return device
        platform, _, index = device.partition(":")
        try:
            return jax.devices(platform)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise ValueError(
                f"JAX has no device {device!r}; it has {self.devices()}. For an NVIDIA GPU, "
                'install it with `pip install "jax[cuda13]"`.'
            ) from error

    @staticmethod
    def devices() -> list[str]:
        return sorted({"cpu", jax.default_backend().replace("gpu", "cuda")})

    @staticmethod
    def accelerator_of(array: Array) -> Any:
        return None if jax.default_backend() == "cpu" else placing.committed_device(array)

    @property
    def on_cpu(self) -> bool:
        return (self.device.platform if self.device else placing.default_platform()) == "cpu"

    @property
    def index_dtype(self) -> Any:
        return jnp.int64 if jax.enable_x64.value else jnp.int32

    @staticmethod
    def within_reach(precision: str) -> str:
        return precision if jax.enable_x64.value else "float32"

    @staticmethod
    def chosen_for_block() -> AbstractContextManager[Any]:
        # Changing the precision under a `jit` would break it.
        return contextlib.nullcontext() if is_staging() else jax.enable_x64(True)

    @staticmethod
    def chosen_for_process() -> Callable[[], None]:
        before = jax.enable_x64.get_global()
        jax.config.update("jax_enable_x64", before or not is_staging())
        return lambda: jax.config.update("jax_enable_x64", before)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        # Accelerators round the inputs of float32 matrix products unless told not to.
        exact = jax.default_matmul_precision("highest")
        with super().computing(), contextlib.nullcontext() if self.on_cpu else exact:
            yield

    # `jax.default_device` can change `on_cpu`, so what is cached holds for one side of it alone.

    @property
    def host(self) -> Backend | None:
        return super().host if self.on_cpu else None

    @property
    def recursions(self) -> Recursions:
        return super().recursions if self.on_cpu else self._device_recursions

    @functools.cached_property
    def _device_recursions(self) -> Recursions:
        if self.kernels and launching.is_possible(self.device):
            from hmmkit_triton import recursions_for

            found = recursions_for(self)
            return (
                found
                if type(found) is DeviceRecursions
                else placing.only_on_cuda(type(found))(self)
            )
        return DeviceRecursions(self) if self.kernels else Recursions(self)

    def _structs(self, shapes: Shapes) -> tuple[Any, ...]:
        return tuple(jax.ShapeDtypeStruct(shape, self.dtype_for(kind)) for shape, kind in shapes)

    def launch(self, kernels: Callable[..., None], shapes: Shapes, *arrays: Array) -> Arrays:
        return launching.launch(kernels, self._structs(shapes), arrays)

    def untracked(self) -> Callable[[], AbstractContextManager[Any]]:
        doubles, device = jax.enable_x64.value, jax.default_device.value

        @contextlib.contextmanager
        def settings() -> Iterator[None]:
            with jax.enable_x64(doubles), jax.default_device(device):
                yield

        return settings

    # Transformations

    @staticmethod
    def register(cls: type) -> None:
        def flatten_with_keys(node: Any) -> Any:
            leaves, structure = tree.flatten(node)
            keys = map(jax.tree_util.GetAttrKey, tree.leaf_names(structure))
            return list(zip(keys, leaves)), structure

        with contextlib.suppress(ValueError):  # its author has registered it
            jax.tree_util.register_pytree_with_keys(
                cls, flatten_with_keys, tree.unflatten, tree.flatten
            )

    key_words = staticmethod(keys.key_words)
    repeats_draws = staticmethod(keys.repeats_draws)

    @staticmethod
    def has_values(array: Array) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def is_traced(self, *arrays: Array) -> bool:
        return not all(map(self.has_values, arrays))

    def scan(self, step: ScanStep, carry: Any, inputs: Arrays) -> tuple[Any, Arrays]:
        return jax.lax.scan(step, carry, inputs)

    def compile(self, job: Callable[..., Arrays]) -> Callable[..., Arrays]:
        return functools.partial(programs.run, job)

    def if_any(self, mask: Array, some: Callable[[], Array], none: Callable[[], Array]) -> Array:
        found = mask if self.has_values(mask) else operations.any_in_batch(mask)
        if self.has_values(found):  # outside `jit`, `cond` would compile anew for each call
            return some() if self.to_numpy(found if self.on_cpu else found.any()).any() else none()
        return jax.lax.cond(found, some, none)

    def constant(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def value_and_gradient(self, function: Callable[..., Array], arrays: Arrays) -> Arrays:
        value, gradients = jax.value_and_grad(lambda varied: function(*varied))(tuple(arrays))
        return value, *gradients

    def linearize(self, function: Callable[[Arrays, Arrays], Arrays]) -> Linearization:
        return Linearized(self, function)

    def call_on_host(
        self, function: Callable[..., Arrays], shapes: Shapes, *arrays: Array
    ) -> Arrays:
        if not self.is_traced(*arrays):
            return super().call_on_host(function, shapes, *arrays)
        return operations.callback(function, self._structs(shapes), arrays, self.on_cpu)

    def call(self, operation: Operation, arrays: Arrays) -> Arrays:
        return tuple(operations.call(operation, arrays))

    def call_with_gradient(
        self, value: Operation, both: Operation, arrays: Arrays, n_parameters: int
    ) -> Array:
        return operations.call_with_gradient(value, both, arrays, n_parameters)
