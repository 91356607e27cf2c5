"""How kernels are compiled, specialised and cached on disk."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.extending import register_jitable

Kernel = Callable[..., Any]
within: Callable[[Kernel], Kernel] = register_jitable(forceinline=True)  # for parts of kernels

# Numba's cache watches only the file that defines a kernel, not the files it inlines from.
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


WIDE, NARROW = 16, 4  # the lane counts


class Mode(NamedTuple):
    """What a recursion is compiled for. The number of states is not part of it."""

    arithmetic: str
    width: int


SCALED = "scaled"  # probabilities, rescaled at each step: fast, but they can underflow
LOG = "log"  # their logarithms: always right
MAX = "max"  # logarithms, with the best path in place of the sum over paths


def kernel(function: Kernel, variant: str = "") -> Kernel:
    function.__qualname__ = f"{function.__name__}_{zlib.crc32(variant.encode(), _SOURCES):x}"
    # Without its runtime Numba counts no references; kernels allocate nothing.
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy", _nrt=False)
    with contextlib.suppress(RuntimeError):  # no folder is writable, the user's cache included
        compiled.enable_caching()
    return compiled  # type: ignore[no-any-return]


def specialized(build: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Compile `build(mode, ...)` once for each mode; the values it closes over become constants."""
    return functools.cache(lambda *modes: kernel(build(*modes), repr(modes)))
