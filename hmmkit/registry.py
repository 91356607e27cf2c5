"""Finding the installed backends, and loading each only when it is needed."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from . import tree
from .backend import Array, Backend
from .quoting import quote

ENTRY_POINTS = "hmmkit.backends"
DEFAULT = "numpy"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)

_loaded: list[type[Backend]] = []
_owners: dict[type, type[Backend] | None] = {}
_classes: weakref.WeakSet[type] = weakref.WeakSet()  # of models and distributions
_dormant: set[str] = {""}  # backends that are installed and not loaded; at first, unknown
_shield: Callable[[Any], Any] | None = None


@functools.cache
def _installed() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINTS)}


@functools.cache
def load(name: str) -> type[Backend]:
    if name not in _installed():
        raise ValueError(
            f"There is no backend named {quote(name)}. The known ones are {sorted(_installed())}; "
            "others come as packages of their own, to `pip install`."
        )
    try:
        return enlist(_installed()[name].load())
    except ModuleNotFoundError as error:
        library = (error.name or name).partition(".")[0]
        raise ModuleNotFoundError(
            f"The {name} backend needs {library}. Install it with `pip install {library}`.",
            name=library,
        ) from error


def enlist(kind: type[Backend]) -> type[Backend]:
    global _shield
    if kind not in _loaded:
        _loaded.append(kind)
        _owners.clear()
        _shield = kind.shield or _shield
        for cls in list(_classes):
            kind.register(cls)
    return kind


def loaded_backends() -> list[type[Backend]]:
    return _loaded


def _usable(names: list[str]) -> Iterator[tuple[str, type[Backend]]]:
    for name in names:
        with contextlib.suppress(ImportError):
            yield name, load(name)


def installed_names() -> list[str]:
    return sorted(_installed(), key=lambda name: (name != DEFAULT, name))


def available_backends() -> list[str]:
    """The names of the backends that can be used. Finding out imports their libraries."""
    return [name for name, _ in _usable(installed_names())]


def _wake() -> None:
    """Load the backends whose libraries the user has imported."""
    if "" in _dormant:
        _dormant.update(_installed())
        _dormant.difference_update({"", DEFAULT})
    imported = [name for name in list(_dormant) if name in sys.modules]
    if imported:
        list(_usable(imported))
        _dormant.difference_update(imported)


def register(cls: Class) -> Class:
    """Let instances of `cls` be arguments of transformations such as `jax.jit`.

    Every model, and every distribution in one, comes through here. So does `hk.register`.
    """
    if cls not in _classes and not issubclass(cls, tuple):  # libraries know named tuples already
        _classes.add(cls)
        for kind in _loaded:
            kind.register(cls)
    return cls


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a way into hmmkit, which a compiler that reads Python must not look behind."""

    @functools.wraps(function)
    def enter(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if _dormant and ("" in _dormant or not sys.modules.keys().isdisjoint(_dormant)):
            _wake()
        return (_shield(function) if _shield else function)(*arguments, **keywords)

    return enter


def owner(array: Any) -> type[Backend] | None:
    """The backend whose library made `array`. None for NumPy's, which any backend accepts."""
    try:
        return _owners[type(array)]
    except KeyError:
        found = None
    if not isinstance(array, np.ndarray | np.generic) and tree.is_array(array):
        found = next((kind for kind in _loaded if kind.owns(array)), None)
        # The likeliest name comes first, to avoid importing libraries that are not in use.
        names = sorted(_installed(), key=lambda n: not type(array).__module__.startswith(n))
        found = found or next((kind for _, kind in _usable(names) if kind.owns(array)), None)
    _owners[type(array)] = found
    return found


def to_numpy(x: Any) -> Array:
    """Any backend's array as a NumPy array, on the host."""
    if type(x) is np.ndarray:
        return x
    kind = owner(x)
    return kind.to_numpy(x) if kind else np.asarray(x)


def peek(x: Any) -> Array:
    """Like `to_numpy`, but None for an array that is being traced and has no values yet."""
    if type(x) is np.ndarray:
        return x
    kind = owner(x)
    return to_numpy(x) if not kind or kind.has_values(x) else None


def namespace_of(array: Array) -> Any:
    kind = owner(array)
    return kind.xp if kind else np


def sum_of(array: Array) -> Array:
    """`np.sum` spends several microseconds before it gets to this."""
    xp = namespace_of(array)
    return np.add.reduce(array, None) if xp is np else xp.sum(array)
