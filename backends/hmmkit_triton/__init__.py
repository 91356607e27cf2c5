"""The GPU kernels, in Triton. The JAX and Torch backends both launch them."""

from .choice import recursions_for
from .recursions import TritonRecursions

__all__ = ["TritonRecursions", "recursions_for"]
