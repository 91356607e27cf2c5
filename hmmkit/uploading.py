"""Moving emissions that were checked and stacked on the host to a device, in one transfer."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from .backend import Array, Backend
from .distributions.compound import Group
from .emissions import Emissions
from .stack import Stack


def _moved(node: Any, backend: Backend, convert: Callable[[Array], Array]) -> Any:
    """The distributions themselves stay as they are, so the work does not grow with the states."""
    if isinstance(node, Stack):
        return node.moved(backend, convert)
    if isinstance(node, Emissions | Group):
        made = copy.copy(node)
        vars(made).update({k: _moved(value, backend, convert) for k, value in vars(node).items()})
        return made
    if type(node) is list and node and isinstance(node[0], Stack | Emissions | Group):
        return [_moved(item, backend, convert) for item in node]
    if isinstance(node, Backend):
        return backend
    return convert(node) if type(node) is np.ndarray and node.dtype.kind == "f" else node


def uploaded(backend: Backend, *parts: Any) -> list[Any]:
    """Copies of `parts`, which are arrays and `Emissions` of hmmkit's own distributions."""
    found: dict[int, Array] = {}
    for part in parts:
        _moved(part, backend, lambda array: found.setdefault(id(array), array))
    there = dict(zip(found, backend.asarrays(*found.values())))
    return [_moved(part, backend, lambda array: there[id(array)]) for part in parts]
