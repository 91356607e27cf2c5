"""Where JAX will run a computation, which need not be on its default device."""

from typing import Any

import jax

from hmmkit.backend import Array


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
