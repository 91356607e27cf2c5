"""The recursions for arrays on an accelerator, where it has no kernel for a chain."""

from .recursions import Recursions


class DeviceRecursions(Recursions):
    """The base of a device's kernels, and all there is on a device that has none."""
