"""The GPU kernels, in Triton. The JAX and Torch backends both launch them."""

from .recursions import TritonRecursions

__all__ = ["TritonRecursions"]
