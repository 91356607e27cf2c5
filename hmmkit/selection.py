"""Which backend, device and precision a call runs with."""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from . import tree
from .backend import Array, Backend
from .quoting import quote
from .registry import DEFAULT, enlist, load, owner


class Choice(NamedTuple):
    kind: type[Backend]
    device: Any = None
    precision: str | None = None
    kernels: bool = True


_block_choice: ContextVar[Choice | None] = ContextVar("hmmkit_backend", default=None)
is_single_threaded = ContextVar("hmmkit_single_threaded", default=False)
_process_choice: Choice | None = None
_undo_process_choice: Callable[[], None] | None = None
_environment_unread = True
# Arrays that hmmkit made from lists. They say nothing of the precision that the user wants.
_untyped: dict[int, Any] = {}


@functools.cache
def _instance(kind: type[Backend], device: Any, precision: str, kernels: bool) -> Backend:
    return kind(device, precision, kernels)


def instance(kind: type[Backend], device: Any, precision: str, kernels: bool) -> Backend:
    """On the device that `device` means now, and in float32 if that is all it has."""
    made = _instance(kind, device, precision, kernels)
    if device is None or made.on_cpu:
        return made
    precision = precision if made.has_doubles else "float32"
    return _instance(kind, made.find_device(device), precision, kernels)


def default_backend(precision: str = "float64", kernels: bool | None = None) -> Backend:
    """Unless `kernels` is given, they are off if the user has turned them off."""
    if kernels is None:
        choice = chosen()
        kernels = choice is None or choice.kernels
    return _instance(load(DEFAULT), None, precision, kernels)


@functools.lru_cache(typed=True)
def precision_of(dtype: Any) -> str | None:
    """The precision to compute in for any library's floating dtype, and otherwise None."""
    text = np.dtype(dtype).name if dtype is float or isinstance(dtype, np.dtype) else str(dtype)
    if "float" not in text:
        return None
    return "float32" if "32" in text or "16" in text else "float64"


def _choose(
    name: str | type[Backend], device: Any, dtype: Any, kernels: bool, pin: bool = False
) -> Choice:
    """With `pin`, a name such as "cuda" keeps to the device that is current now."""
    if isinstance(name, str):
        name, _, named_device = name.partition(":")
        name, device = load(name), device or named_device or None
    precision = None if dtype is None else precision_of(dtype)
    if dtype is not None and (precision is None or "16" in str(dtype)):
        raise ValueError(f"dtype must be 'float32' or 'float64', not {quote(dtype)}.")
    backend = instance(enlist(name), device, precision or "float64", kernels)
    if precision == "float64" and not backend.has_doubles:
        raise ValueError(f"The device {backend.device} has no float64. Use float32, or the CPU.")
    return Choice(
        name,
        backend.device if pin and not backend.on_cpu and device else device,
        precision,
        kernels,
    )


@contextlib.contextmanager
def use_backend(
    name: str | type[Backend], *, device: Any = None, dtype: Any = None, kernels: bool = True
) -> Iterator[None]:
    """Run the calls in a `with` block on this backend. Other threads are not affected.

    Every input is converted. `dtype` is "float32" or "float64"; by default the arrays decide.
    `kernels=False` runs the portable recursions in place of the compiled ones.
    """
    choice = _choose(name, device, dtype, kernels, pin=True)
    with choosing(choice), choice.kind.chosen_for_block():
        yield


def set_backend(
    name: str | type[Backend] | None, *, device: Any = None, dtype: Any = None, kernels: bool = True
) -> None:
    """Like `use_backend`, for the whole process. None leaves the choice to the arrays again."""
    global _process_choice, _undo_process_choice, _environment_unread
    choice = None if name is None else _choose(name, device, dtype, kernels)
    if _undo_process_choice:
        _undo_process_choice()
    _process_choice, _undo_process_choice = choice, choice and choice.kind.chosen_for_process()
    _environment_unread = False


@contextlib.contextmanager
def choosing(choice: Choice | None) -> Iterator[None]:
    token = _block_choice.set(choice)
    try:
        yield
    finally:
        _block_choice.reset(token)


def doubled() -> contextlib.AbstractContextManager[None]:
    """Within this block, a choice of float32 gives way to float64."""
    choice = chosen()
    return choosing(choice and choice._replace(precision="float64"))


def running_on(backend: Backend) -> contextlib.AbstractContextManager[None]:
    """For the public calls that another one makes, once it has found its backend."""
    return choosing(choice_of(backend))


def choice_of(backend: Backend) -> Choice:
    return Choice(type(backend), backend.device, backend.precision, backend.kernels)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Within this block, kernels run on the calling thread alone."""
    token = is_single_threaded.set(True)
    try:
        yield
    finally:
        is_single_threaded.reset(token)


def chosen() -> Choice | None:
    choice = _block_choice.get()
    if choice is None and _environment_unread:
        set_backend(os.environ.get("HMMKIT_BACKEND") or None)
    return choice or _process_choice


def untyped(array: Array) -> Array:
    key = id(array)
    _untyped[key] = weakref.ref(array, lambda _: _untyped.pop(key, None))
    return array


def is_untyped(array: Array) -> bool:
    return id(array) in _untyped or getattr(array, "weak_type", False)


def copied(model: Any) -> Any:
    """A deep copy, whose arrays have the same say in the precision, and no derivatives."""
    copies = {}
    for array in tree.arrays(model):
        if owner(array):
            copies[id(array)] = copy.deepcopy(following(array).detached(array))
        if id(array) in _untyped:
            copies[id(array)] = untyped(copies[id(array)] if owner(array) else array.copy())
    return copy.deepcopy(model, copies)


def resolve(*inputs: Any) -> Backend:
    """The backend for a call on `inputs`: the one chosen, or else that of their arrays."""
    return resolve_arrays(tree.arrays(inputs))


def following(*inputs: Any) -> Backend:
    """That of the arrays, whatever was chosen: for methods that are given converted inputs."""
    return resolve_arrays(tree.arrays(inputs), ignore_choice=True)


def resolve_arrays(arrays: list[Array], ignore_choice: bool = False) -> Backend:
    choice = chosen()
    kind, device, precision, _ = (None if ignore_choice else choice) or _infer(arrays)
    kernels = choice is None or choice.kernels
    if precision is None:
        stated = {precision_of(array.dtype) for array in arrays if not is_untyped(array)}
        precision = "float32" if "float32" in stated and "float64" not in stated else "float64"
    if device is None:
        devices = (kind.accelerator_of(array) for array in arrays if owner(array) is kind)
        device = next((device for device in devices if device is not None), None)
    return instance(kind, device, kind.within_reach(precision), kernels)


def _infer(arrays: list[Array]) -> Choice:
    kinds = {kind for kind in map(owner, arrays) if kind}
    if len(kinds) > 1:
        names = " and ".join(sorted(kind.name for kind in kinds))
        raise TypeError(
            f"The inputs mix {names} arrays. Choose one with `hk.use_backend(name)`, "
            "which converts the others."
        )
    return Choice(kinds.pop() if kinds else load(DEFAULT))


def namespace(*arrays: Any) -> Any:
    """The Array API namespace to write a distribution with: `xp = hk.namespace(obs_seq)`."""
    found = tree.arrays(arrays)
    return (_infer(found) if found else chosen() or _infer(found)).kind.xp
