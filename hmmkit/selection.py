"""Which backend, device and precision a call runs with."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from . import tree
from .backend import Array, Backend

ENTRY_POINTS = "hmmkit.backends"
DEFAULT = "numpy"


class Choice(NamedTuple):
    kind: type[Backend]
    device: Any = None
    precision: str | None = None
    kernels: bool = True


_block_choice: ContextVar[Choice | None] = ContextVar("hmmkit_backend", default=None)
_process_choice: Choice | None = None
_seen_kinds: list[type[Backend]] = []  # a class can be chosen without being registered
_owners: dict[type, type[Backend] | None] = {}
# Arrays that hmmkit made from lists. They say nothing of the precision that the user wants.
_untyped: dict[int, Any] = {}


@functools.cache
def _registered() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINTS)}


@functools.cache
def _load(name: str) -> type[Backend]:
    if name not in _registered():
        raise ValueError(
            f"There is no backend named {name!r}. The installed ones are {sorted(_registered())}."
        )
    kind: type[Backend] = _registered()[name].load()
    return kind


def available_backends() -> list[str]:
    """The names of the backends that can be used. Finding out imports their libraries."""
    names = []
    for name in sorted(_registered(), key=lambda name: (name != DEFAULT, name)):
        with contextlib.suppress(ImportError):
            _load(name)
            names.append(name)
    return names


@functools.cache
def _instance(kind: type[Backend], device: Any, precision: str, kernels: bool) -> Backend:
    return kind(device, precision, kernels)


@functools.lru_cache(typed=True)
def _precision_name(dtype: Any) -> str | None:
    """ "float32" or "float64" for any library's floating dtype, else None."""
    text = str(np.dtype(dtype).name if dtype is float else dtype)
    if "float" not in text and text not in (">f4", ">f8"):
        return None
    return "float32" if any(size in text for size in ("32", "16", "f4")) else "float64"


def _choose(name: str | type[Backend], device: Any, dtype: Any, kernels: bool) -> Choice:
    if isinstance(name, str):
        name, _, named_device = name.partition(":")
        name, device = _load(name), device or named_device or None
    precision = None if dtype is None else _precision_name(dtype)
    if dtype is not None and (precision is None or "16" in str(dtype)):
        raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
    _instance(name, device, precision or "float64", kernels)  # a missing device fails here
    if name not in _seen_kinds:
        _seen_kinds.append(name)
        _owners.clear()
    return Choice(name, device, precision, kernels)


@contextlib.contextmanager
def use_backend(
    name: str | type[Backend], *, device: Any = None, dtype: Any = None, kernels: bool = True
) -> Iterator[None]:
    """Run the calls in a `with` block on this backend. Other threads are not affected.

    Every input is converted. `dtype` is "float32" or "float64"; by default the arrays decide.
    `kernels=False` runs the portable recursions in place of the backend's compiled ones.
    """
    token = _block_choice.set(_choose(name, device, dtype, kernels))
    try:
        yield
    finally:
        _block_choice.reset(token)


def set_backend(
    name: str | type[Backend] | None, *, device: Any = None, dtype: Any = None, kernels: bool = True
) -> None:
    """Like `use_backend`, for the whole process. None undoes the choice."""
    global _process_choice
    _process_choice = None if name is None else _choose(name, device, dtype, kernels)


@functools.cache
def _environment_choice() -> Choice | None:
    name = os.environ.get("HMMKIT_BACKEND")
    return _choose(name, None, None, True) if name else None


def owner(array: Any) -> type[Backend] | None:
    """The backend whose library made `array`. None for NumPy's, which any backend accepts."""
    cls = type(array)
    if cls not in _owners:
        foreign = not isinstance(array, np.ndarray | np.generic) and tree.is_array(array)
        kinds = _candidates(cls.__module__) if foreign else ()
        _owners[cls] = next((kind for kind in kinds if kind.owns(array)), None)
    return _owners[cls]


def _candidates(module: str) -> Iterator[type[Backend]]:
    """The likeliest come first, to avoid importing libraries that are not in use."""
    yield from _seen_kinds
    for name in sorted(_registered(), key=lambda name: not module.startswith(name)):
        with contextlib.suppress(ImportError):
            yield _load(name)


def untyped(array: Array) -> Array:
    key = id(array)
    _untyped[key] = weakref.ref(array, lambda _: _untyped.pop(key, None))
    return array


def is_untyped(array: Array) -> bool:
    return id(array) in _untyped


def chosen() -> Choice | None:
    return _block_choice.get() or _process_choice or _environment_choice()


def resolve(*inputs: Any) -> Backend:
    """The backend for a call on `inputs`: the one chosen, or else that of their arrays."""
    arrays = tree.arrays(inputs)
    choice = chosen() or _infer(arrays)
    precision = choice.precision
    if precision is None:
        stated = {_precision_name(array.dtype) for array in arrays if not is_untyped(array)}
        precision = "float32" if "float32" in stated and "float64" not in stated else "float64"
    return _instance(choice.kind, choice.device, precision, choice.kernels)


def _infer(arrays: list[Array]) -> Choice:
    kinds = {kind for kind in map(owner, arrays) if kind}
    if len(kinds) > 1:
        names = " and ".join(sorted(kind.name for kind in kinds))
        raise TypeError(
            f"The inputs mix {names} arrays. Choose one with `hk.use_backend(name)`, "
            "which converts the others."
        )
    return Choice(kinds.pop() if kinds else _load(DEFAULT))


def to_numpy(x: Any) -> Array:
    """Any backend's array as a NumPy array, on the host."""
    if type(x) is np.ndarray:
        return x
    kind = owner(x)
    return kind.to_numpy(x) if kind else np.asarray(x)


def namespace_of(array: Array) -> Any:
    return (owner(array) or _load(DEFAULT)).xp


def namespace(*arrays: Any) -> Any:
    """The Array API namespace to write a distribution with: `xp = hk.namespace(obs_seq)`."""
    return resolve(*arrays).xp
