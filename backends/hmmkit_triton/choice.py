"""Whether a device gets the kernels."""

from hmmkit.backend import Backend
from hmmkit.on_device import DeviceRecursions
from hmmkit.recursions import Recursions

from .verdicts import passes


def recursions_for(backend: Backend) -> Recursions:
    """For a backend on an NVIDIA GPU: the kernels, if they compile and are right there."""

    def check() -> None:
        from .checks import check_every_kernel

        check_every_kernel(backend)

    if not passes(backend, None, check):
        return DeviceRecursions(backend)
    from .checks import CheckedRecursions

    return CheckedRecursions(backend)
