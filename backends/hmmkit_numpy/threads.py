"""A pool that the calling thread works in too, so that Ctrl-C and nested calls need no care."""

import contextlib
import contextvars
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numba

from hmmkit.selection import is_single_threaded

Item = TypeVar("Item")
Result = TypeVar("Result")

# Past this, the Python between kernels keeps further threads waiting for the GIL.
N_THREADS = min(numba.config.NUMBA_NUM_THREADS, 12)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(N_THREADS - 1, "hmmkit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of its threads


# On a thread of the pool: for each `for_each` that it serves, whether the caller has left.
_abandoned: contextvars.ContextVar[tuple[list[bool], ...]] = contextvars.ContextVar(
    "abandoned", default=()
)


def stop_if_abandoned() -> None:
    """For an item that takes long. Only the main thread hears Ctrl-C, and this passes it on."""
    if any(map(any, _abandoned.get())):
        raise CancelledError


def for_each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results are in the order of the items."""
    pending = deque(enumerate(items))
    results: list[Any] = [None] * len(pending)

    def drain() -> None:
        try:
            while True:
                try:
                    k, item = pending.popleft()
                except IndexError:
                    return
                results[k] = work(item)
        finally:
            pending.clear()  # on an error, the others stop after their current item

    def help_out() -> None:
        _abandoned.set((*_abandoned.get(), left))
        drain()

    left = [False]
    helpers, n_threads = [], 1 if is_single_threaded.get() else N_THREADS
    try:
        with contextlib.suppress(RuntimeError):  # pools close once the main thread has finished
            for _ in range(min(n_threads, len(pending)) - 1):
                helpers.append(_pool().submit(contextvars.copy_context().run, help_out))
        drain()
        for helper in [helper for helper in helpers if not helper.cancel()]:
            helper.result()
    except BaseException:
        left[0] = True
        pending.clear()
        wait([helper for helper in helpers if not helper.cancel()])
        raise
    return results
