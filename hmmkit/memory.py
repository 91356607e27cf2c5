"""Refusing at once a request that could only end in swapping, or in the process being killed."""

import math
import os

# Windows has no `sysconf`, and itself refuses to allocate what it could not hold.
CAPACITY = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
)
IN_BATCHES = (
    "Take some sequences at a time with hk.batches, or follow a long one with hk.OnlineFilter."
)
FEWER_CONTROLS = "Pass fewer controls at a time."


def _size(n_bytes: float) -> str:
    power = min(int(math.log10(n_bytes)) // 3, 5)
    return f"{n_bytes / 1000**power:,.1f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def require_room(
    what: str, shape: tuple[int, ...], remedy: str = IN_BATCHES, precision: str = "float64"
) -> None:
    n_bytes = math.prod(shape, start=1.0) * (4 if precision == "float32" else 8)
    if n_bytes > CAPACITY:
        sizes = " x ".join(f"{size:,}" for size in shape)
        raise MemoryError(
            f"{what} would take {_size(n_bytes)} ({sizes} values), but this machine has "
            f"{_size(CAPACITY)} of memory. {remedy}"
        )
