"""How kernels are compiled, specialised and cached on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.extending import register_jitable

from .cache import KernelCache

Kernel = Callable[..., Any]
within: Callable[[Kernel], Kernel] = register_jitable(forceinline=True)  # for parts of kernels

# A kernel may inline from any of these files.
_FILES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, _FILES))).hexdigest()

WIDE, NARROW = 16, 4  # the lane counts


class Mode(NamedTuple):
    """What a recursion is compiled for. The number of states is not part of it."""

    arithmetic: str
    width: int


SCALED = "scaled"  # probabilities, rescaled at each step: fast, but they can underflow
LOG = "log"  # their logarithms: always right
MAX = "max"  # logarithms, with the best path in place of the sum over paths


def kernel(function: Kernel, variant: str = "") -> Kernel:
    """`variant` must spell out whatever `function` closes over."""
    identity = repr((_SOURCES, function.__module__, function.__code__.co_firstlineno, variant))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    function.__qualname__ = f"{function.__name__}_{digest}"
    # Without its runtime Numba counts no references; kernels allocate nothing.
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy", _nrt=False)
    compiled._cache = KernelCache(function.__qualname__)
    return compiled  # type: ignore[no-any-return]


def specialized(build: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Compile `build(mode, ...)` once for each mode; the values it closes over become constants."""
    return functools.cache(lambda *modes: kernel(build(*modes), repr(modes)))
