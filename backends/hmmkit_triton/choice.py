"""Whether a device gets the kernels."""

from hmmkit.backend import Backend
from hmmkit.recursions import Recursions

from .recursions import TritonRecursions


def recursions_for(backend: Backend) -> Recursions:
    """For a backend on an NVIDIA GPU."""
    return TritonRecursions(backend)
