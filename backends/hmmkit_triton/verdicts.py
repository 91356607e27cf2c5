"""Each check of the kernels runs once in a process, and a device's first failure is reported."""

import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from hmmkit.backend import Backend

_verdicts: dict[Hashable, bool] = {}
_reported: set[Hashable] = set()
_lock = threading.RLock()


def _setting(backend: Backend) -> Hashable:
    return type(backend), backend.device, backend.precision


def passes(backend: Backend, variant: Hashable, check: Callable[[], None]) -> bool:
    """Whether `check` returns without an error. A `variant` of None stands for all the kernels."""
    key = _setting(backend), variant
    if key not in _verdicts:
        with _lock:
            if key not in _verdicts:
                try:
                    _run_apart(backend, check)
                    _verdicts[key] = True
                except Exception as error:
                    reject(backend, variant, error)
    return _verdicts[key]


def _run_apart(backend: Backend, check: Callable[[], None]) -> None:
    """A new thread is outside the caller's `jit`, `vmap` or autocast, but lacks its 64-bit mode."""
    doubles = backend.precision == "float64"
    settings = backend.chosen_for_block if doubles else backend.untracked()

    def run() -> None:
        with settings():
            check()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


def reject(backend: Backend, variant: Hashable, error: Exception) -> None:
    with _lock:
        _verdicts[_setting(backend), variant] = False
        if _setting(backend) in _reported:
            return
        _reported.add(_setting(backend))
    # A compiler's message quotes the source first, and ends with the cause.
    cause = (str(error).strip().splitlines() or [type(error).__name__])[-1][:200]
    calls = "hmmkit uses" if variant is None else "calls of this kind and size use"
    warnings.warn(
        f"The GPU kernels failed on {backend.name}'s {backend.device or 'default'} device in "
        f"{backend.precision}, so {calls} the slower portable recursions there. The cause: {cause}",
        RuntimeWarning,
        stacklevel=2,
    )
