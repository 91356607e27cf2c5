"""The combinations of backend, device, precision and kernels that can be run here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import hmmkit as hk
from hmmkit import registry
from hmmkit.on_device import DeviceRecursions
from hmmkit.recursions import Recursions
from hmmkit.selection import resolve
from hmmkit_numpy import KernelRecursions

from .report import CPU_KERNELS, FAILED, GPU_KERNELS, NOT_RUN, PORTABLE, Result

BackendName = str | type[hk.Backend]


def engine_of(backend: hk.Backend) -> str:
    """The code that runs its recursions. Backends that share it cannot check each other."""
    backend = backend.host or backend
    kind = type(backend.recursions)
    if issubclass(kind, KernelRecursions):
        return CPU_KERNELS
    if any(base.__module__.startswith("hmmkit_triton.") for base in kind.__mro__):
        return GPU_KERNELS
    if kind in (Recursions, DeviceRecursions):
        return f"{PORTABLE} in {backend.name}"
    return f"{backend.name}'s own recursions"


class Configuration(NamedTuple):
    backend: BackendName
    device: str
    precision: str
    kernels: bool

    def __str__(self) -> str:
        name = self.backend if isinstance(self.backend, str) else self.backend.name
        return f"{name} {self.device} {self.precision} {'kernels' if self.kernels else 'portable'}"

    @property
    def engine(self) -> str:
        with self.use():
            return engine_of(resolve())

    def use(self) -> AbstractContextManager[None]:
        return hk.use_backend(
            self.backend, device=self.device, dtype=self.precision, kernels=self.kernels
        )


def find_configurations(
    backends: Sequence[BackendName] | None,
    devices: Sequence[str] | None,
    precisions: Sequence[str],
    kernels: Sequence[bool],
) -> tuple[list[Configuration], list[Result]]:
    """Those that work, and the rest: a failure if it was asked for, and otherwise not run."""
    found, missing = [], []
    for backend in backends or registry.installed_names():
        try:
            kind = registry.load(backend) if isinstance(backend, str) else backend
        except (ImportError, ValueError) as error:
            status = FAILED if backends else NOT_RUN
            missing.append(Result(f"backend {backend}", str(backend), status, reason=str(error)))
            continue
        for device in devices or kind.devices():
            try:
                kind(device)
            except ValueError as error:
                status = FAILED if backends else NOT_RUN
                missing.append(Result(f"device {device}", kind.name, status, reason=str(error)))
                continue
            found += [Configuration(backend, device, p, k) for p in precisions for k in kernels]
    for device in devices or ():
        if not backends and all(configuration.device != device for configuration in found):
            missing.append(Result(f"device {device}", "any", FAILED, reason="no backend has it"))
    if not devices and all(configuration.device == "cpu" for configuration in found):
        missing.append(Result("accelerators", "any", NOT_RUN, reason="none was found"))
    return found, missing
