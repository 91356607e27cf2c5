"""The combinations of backend, device, precision and kernels that can be run here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import hmmkit as hk
from hmmkit import registry

from .report import FAILED, NOT_RUN, Result

BackendName = str | type[hk.Backend]


class Configuration(NamedTuple):
    backend: BackendName
    device: str
    precision: str
    kernels: bool

    def __str__(self) -> str:
        name = self.backend if isinstance(self.backend, str) else self.backend.name
        return f"{name} {self.device} {self.precision} {'kernels' if self.kernels else 'portable'}"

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
