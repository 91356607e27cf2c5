"""Arrays that start on a cache line, which is also what JAX needs to share them."""

import math
from typing import Any

import numpy as np

from hmmkit.backend import Array


def aligned(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    size = math.prod(shape)
    memory = np.empty(size + 16, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][:size].reshape(shape)
