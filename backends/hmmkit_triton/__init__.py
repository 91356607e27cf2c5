"""The GPU kernels, in Triton. The JAX and Torch backends both launch them."""

from typing import TYPE_CHECKING, Any

from .choice import recursions_for

if TYPE_CHECKING:
    from .recursions import TritonRecursions

__all__ = ["TritonRecursions", "recursions_for"]


def __getattr__(name: str) -> Any:
    """Triton loads late, so that `recursions_for` can do without one that fails to."""
    if name != "TritonRecursions":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .recursions import TritonRecursions

    return TritonRecursions
