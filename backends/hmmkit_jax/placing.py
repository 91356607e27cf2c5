"""Where JAX will run a computation, which need not be on its default device."""

import functools
from typing import Any

import jax

from hmmkit.backend import Array
from hmmkit.on_device import DeviceRecursions
from hmmkit.trellis import Trellis, columns_of

from .programs import is_staging


def default_platform() -> str:
    chosen = jax.default_device.value
    if chosen is None:
        return jax.default_backend()
    return chosen if isinstance(chosen, str) else str(chosen.platform)


def committed_device(array: Array) -> Any:
    """None if JAX is free to move it to the other arrays, or if its place is not yet known."""
    traced = isinstance(array, jax.core.Tracer)
    while isinstance(array, jax.core.Tracer):  # outside `jit`, `grad` and `vmap` wrap real arrays
        array = getattr(array, "primal", getattr(array, "val", None))
    if not getattr(array, "committed", False):
        return None
    devices = array.devices()
    return None if traced and len(devices) > 1 else min(devices, key=lambda device: device.id)


def only_on_cuda(kernels: Any) -> Any:
    """A class of recursions like `kernels`, which gives way where its work lands on a CPU."""

    class OnlyOnCuda(kernels):  # type: ignore[misc]
        def run(self, call: str, trellis: Trellis, *arguments: Any) -> Any:
            backend, n_steps = self.backend, trellis.n_steps
            table = backend.floats(trellis.table(slice(0, n_steps)))

            # Both branches are traced, so neither may run the model's code, which keeps results.
            staging = is_staging()
            chain = trellis.chain.whole(n_steps) if staging else trellis.chain
            trellis = trellis._replace(
                chain=chain, table=columns_of(backend, table), any_order=True
            )
            launched = functools.partial(super().run, call, trellis, *arguments)
            portable = functools.partial(DeviceRecursions.run, self, call, trellis, *arguments)
            if staging:
                return jax.lax.platform_dependent(cuda=launched, default=portable)
            devices = filter(None, map(committed_device, (table, *chain.arrays)))
            return portable() if any(d.platform == "cpu" for d in devices) else launched()

    return OnlyOnCuda
