"""Where the kernels' arrays come from."""

import contextlib
import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from hmmkit.backend import Array

from .threads import N_THREADS

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_spares: deque[Array] = deque(maxlen=8 * N_THREADS)


def doubles(array: Array) -> Array:
    """In the one form that kernels are compiled for."""
    if array.dtype == DOUBLE and array.flags.carray:
        return array
    return np.array(array, float, order="C")


def floats(array: Array) -> Array:
    """Like `doubles`, for the kernels that are worth compiling for float32 too."""
    return array if array.dtype in (DOUBLE, SINGLE) and array.flags.carray else doubles(array)


def aligned(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """Starting on a cache line, which is also what JAX needs to share it."""
    size = math.prod(shape)
    memory = np.empty(size + 16, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][:size].reshape(shape)


def recycled(n_rows: int, n_columns: int) -> Array:
    """Doubles for one window's table, whose memory serves again once nothing refers to them.

    `malloc` may give each such table fresh pages, which cost more than filling them. It does so in
    Dask's workers.
    """
    size = n_rows * n_columns
    is_small = size <= 2**16 and n_columns <= 2**14  # then the bookkeeping would cost more
    if is_small or size > 2**20:
        return np.empty((n_rows, n_columns))
    memory = None
    with contextlib.suppress(IndexError):
        for _ in range(len(_spares)):
            if size <= len(spare := _spares.pop()) <= 2 * size:
                memory = spare
                break
            _spares.appendleft(spare)
    memory = aligned((size + size // 8,)) if memory is None else memory
    lent = np.frombuffer(memory.data, count=size)  # every view of this keeps it alive
    weakref.finalize(lent, _spares.append, memory)
    return lent.reshape(n_rows, n_columns)
