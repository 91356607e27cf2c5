"""A pool that the calling thread works in too, so that Ctrl-C and nested calls need no care."""

import contextlib
import contextvars
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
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

    helpers, n_threads = [], 1 if is_single_threaded.get() else N_THREADS
    with contextlib.suppress(RuntimeError):  # pools close once the main thread has finished
        for _ in range(min(n_threads, len(pending)) - 1):
            helpers.append(_pool().submit(contextvars.copy_context().run, drain))
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        if started:
            wait(started)
    for helper in started:
        helper.result()
    return results
