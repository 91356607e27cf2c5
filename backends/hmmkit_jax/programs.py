"""Keeping the number of compiled programs bounded.

JAX compiles a program for each shape that meets a function or a single operation, and keeps many
thousands of them. Each takes megabytes and up to hundreds of memory maps, of which Linux allows a
process 65,530. The programs of functions that a user has passed to `jit` are never touched here.
"""

import functools
import gc
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax

from hmmkit.backend import Array, Arrays, Backend

MAX_JOBS = 48
MAX_TRANSFORMED_JOBS = 12  # each of these also holds the programs of its derivatives
MAX_COMPILATIONS = 512  # between two releases of the programs of single operations

# The modules whose jitted functions are JAX's single operations.
_OPERATIONS = (
    "jax.numpy",
    *(f"jax._src.{name}" for name in ("dispatch", "lax", "nn", "numpy", "random", "scipy")),
)

# Converts NumPy arrays ten times as fast as `device_put`, but compiles for each shape.
identity: Any = jax.jit(lambda x: x)
_sightings: Counter[Any] = Counter()
_n_compilations = 0


def is_staging() -> bool:
    """Whether a `jit`, or the body of a loop, is being traced, to be run later."""
    return isinstance(jax.lax.full((), False), jax.core.Tracer)


def is_familiar(array: Array) -> bool:
    """Whether it is small, and its shape has come up often enough to be worth compiling for."""
    key = array.shape, array.dtype
    if array.size <= 2**16 and (key in _sightings or len(_sightings) < 1024):
        _sightings[key] += 1
    return _sightings[key] > 16


def _new_program(job: Callable[..., Arrays], backend: Backend, settings: Any, _: Any) -> Any:
    """JAX frees a program along with its function, so each set of shapes gets its own."""
    return jax.jit(functools.partial(job, backend, settings))


_program = functools.lru_cache(MAX_JOBS)(_new_program)
_transformed_program = functools.lru_cache(MAX_TRANSFORMED_JOBS)(_new_program)


def run(job: Callable[..., Arrays], backend: Backend, settings: Any, arrays: Arrays) -> Arrays:
    """`job(backend, settings, arrays)`, compiled. The programs used longest ago are freed."""
    leaves = jax.tree.leaves(arrays)
    transformed = any(isinstance(x, jax.core.Tracer) for x in leaves) and not is_staging()
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
    program = (_transformed_program if transformed else _program)(job, backend, settings, shapes)
    results: Arrays = program(arrays)
    return results


def _release_operations() -> None:
    """Tables and users' classes run one operation at a time, and JAX caches those for the whole
    process with no way to drop a chosen entry. Any that are still in use compile again.
    """
    jitted = type(identity)
    for function in gc.get_referrers(jitted):
        if type(function) is jitted and str(function.__module__).startswith(_OPERATIONS):
            function.clear_cache()
    identity.clear_cache()
    _sightings.clear()


def _count_compilation(event: str, duration_secs: float, **_: Any) -> None:
    global _n_compilations
    if event != "/jax/core/compile/backend_compile_duration":
        return
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if any(str(name).startswith("hmmkit") and name != __name__ for name in modules):
        _n_compilations += 1
    if _n_compilations >= MAX_COMPILATIONS:
        _n_compilations = 0
        _release_operations()


jax.monitoring.register_event_duration_secs_listener(_count_compilation)
