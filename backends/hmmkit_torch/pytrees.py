"""Models as arguments of `torch.func`, which takes only tensors, and for gradients only floats."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from hmmkit import tree
from hmmkit.registry import owner, to_numpy
from hmmkit.selection import is_untyped, untyped


@dataclass(unsafe_hash=True)
class _Context:
    structure: tree.Structure
    contents: tuple[Any, ...]  # of `constants`, in a form that can be compared
    constants: dict[int, Any] = field(compare=False)  # NumPy's integers, by their place
    plain: list[int] = field(compare=False)  # the places of leaves that set no precision


def _as_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, float | np.generic) and (
        not tree.is_leaf(leaf) or torch.is_tensor(leaf)
    ):
        return leaf
    # Torch flattens arguments after it has entered a transformation, which must not see this.
    with torch._C._DisableFuncTorch():
        return torch.from_numpy(np.array(to_numpy(leaf)))


def _flatten(node: Any) -> tuple[list[Any], _Context]:
    leaves, structure = tree.flatten(node)
    constants = {
        k: leaf
        for k, leaf in enumerate(leaves)
        if tree.is_leaf(leaf) and not owner(leaf) and not tree.is_float(leaf)
    }
    contents = tuple((k, array.shape, array.tobytes()) for k, array in constants.items())
    plain = [k for k, leaf in enumerate(leaves) if type(leaf) is float or is_untyped(leaf)]
    tensors = [_as_tensor(leaf) for k, leaf in enumerate(leaves) if k not in constants]
    return tensors, _Context(structure, contents, constants, plain)


def _unflatten(tensors: Any, context: _Context) -> Any:
    leaves = list(tensors)
    for k, array in context.constants.items():
        leaves.insert(k, array)
    for k in context.plain:
        if torch.is_tensor(leaves[k]):
            untyped(leaves[k])
    return tree.unflatten(context.structure, leaves)


def register(cls: type) -> None:
    if cls not in _pytree.SUPPORTED_NODES and not issubclass(cls, torch.nn.Module):
        _pytree.register_pytree_node(cls, _flatten, _unflatten)
