"""Finding and replacing the parameters of any object, users' plain classes included.

A *leaf* is a float or a numeric array. Lists, tuples, dicts and the attributes of objects are
walked; integers, text, functions and everything else are left as they are. One of SciPy's sparse
matrices has its stored values for a leaf, which is found and flattened but never converted.
"""

import copy
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

import array_api_compat
import numpy as np

from .sparse import Pattern, SparseMatrix

Tree = TypeVar("Tree")


class Opaque:
    """Holds something that is never walked or copied."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "Opaque":
        return self


_LEAF, _OPAQUE, _SEQUENCE, _MAPPING, _OBJECT, _SPARSE = range(6)
_NEVER_WALKED = (type, types.ModuleType, types.FunctionType, types.MethodType, Enum, str, int)
_kinds: dict[type, int] = {}


def is_array(node: Any) -> bool:
    return not isinstance(node, np.generic | type) and bool(array_api_compat.is_array_api_obj(node))


def _classify(node: Any) -> int:
    if isinstance(node, float | np.floating) or is_array(node):
        return _LEAF
    if isinstance(node, list | tuple):
        return _SEQUENCE
    if isinstance(node, dict):
        return _MAPPING
    if isinstance(node, (*_NEVER_WALKED, Opaque, Pattern)) or hasattr(type(node), "__array__"):
        return _OPAQUE
    if type(node).__module__.startswith("scipy.sparse") and hasattr(node, "nnz"):
        return _SPARSE
    if type(node).__module__.startswith("scipy."):  # its internals are not ours to convert
        return _OPAQUE
    return _OBJECT if hasattr(node, "__dict__") or _slots(type(node)) else _OPAQUE


def _kind(node: Any) -> int:
    kind = _kinds.get(type(node))
    if kind is None:
        kind = _kinds[type(node)] = _classify(node)
    if type(node) is np.ndarray and node.dtype.kind not in "biuf":
        return _OPAQUE
    return kind


@functools.cache
def _find_slots(cls: Any) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [
        name
        for name, member in members
        if isinstance(member, types.MemberDescriptorType) and hasattr(cls, "__slots__")
    ]


_slots: Callable[[type], list[str]] = _find_slots


def _children(node: Any, kind: int) -> Any:
    if kind == _SEQUENCE:
        return enumerate(node)
    if kind == _MAPPING:
        return node.items()
    slots = _slots(type(node))
    if not slots:
        return vars(node).items()
    held = [(name, getattr(node, name)) for name in slots if hasattr(node, name)]
    return [*getattr(node, "__dict__", {}).items(), *held]


def is_leaf(node: Any) -> bool:
    return _kind(node) == _LEAF


def is_float(leaf: Any) -> bool:
    return (
        isinstance(leaf, float)
        or getattr(leaf.dtype, "kind", "") == "f"
        or "float" in str(leaf.dtype)
    )


def attributes(node: Any) -> list[tuple[str, Any]]:
    return list(_children(node, _OBJECT)) if _kind(node) == _OBJECT else []


def _assign(node: Any, kind: int, items: Iterable[tuple[Any, Any]]) -> Any:
    slots = _slots(type(node))
    for key, value in items:
        if kind != _OBJECT:
            node[key] = value
        elif key in slots:
            object.__setattr__(node, key, value)
        else:
            vars(node)[key] = value
    return node


def state_of(node: Any) -> dict[str, Any]:
    """The attributes of any object, slots included, even of one that is not walked."""
    has_state = hasattr(node, "__dict__") or _slots(type(node))
    return dict(_children(node, _OBJECT)) if has_state else {}


def restore_(node: Any, state: dict[str, Any]) -> Any:
    """The inverse of `state_of`. No setter runs."""
    return _assign(node, _OBJECT, state.items())


def arrays(tree: Any) -> list[Any]:
    """The leaves that have a dtype of their own."""
    found, seen, pending = [], set(), [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, float):
            continue
        kind = _kind(node)
        if kind == _LEAF:
            found.append(node)
        elif kind == _SPARSE:
            found.append(np.empty(0, node.dtype))
        elif kind != _OPAQUE and id(node) not in seen:
            seen.add(id(node))
            pending += [child for _, child in _children(node, kind)]
    return found


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """`tree` with `function` applied to each leaf. No `__init__` runs.

    Parts with no changed leaf are shared with the original, and parts that the original lists
    twice are mapped once.
    """
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, float):  # equal constants are one object, yet separate parameters
            return function(node)
        kind, identity = _kind(node), id(node)
        if kind in (_OPAQUE, _SPARSE):
            return node
        if identity not in done:
            done[identity] = node  # what a cycle finds
            done[identity] = function(node) if kind == _LEAF else rebuild(node, kind)
        return done[identity]

    def rebuild(node: Any, kind: int) -> Any:
        changes = {}
        for key, child in _children(node, kind):
            if child is not None and (new := visit(child)) is not child:
                changes[key] = new
        if not changes:
            return node
        if isinstance(node, tuple):
            return tuple.__new__(type(node), map(changes.get, range(len(node)), node))
        return _assign(copy.copy(node), kind, changes.items())

    mapped: Tree = visit(tree)
    return mapped


@dataclass(slots=True, unsafe_hash=True)  # never edited; frozen ones are slow to make
class Structure:
    """All of a tree but its leaves. Equal structures compute the same from the same leaves."""

    kind: int
    identity: Any
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()
    has_leaves: bool = False
    template: Any = field(default=None, compare=False, repr=False)

    @property
    def is_leaf(self) -> bool:
        return self.kind == _LEAF


_A_LEAF = Structure(_LEAF, None, has_leaves=True)
_STAND_INS = "_stand_ins"


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves in a fixed order. A part that is listed twice is flattened twice."""
    if _STAND_INS in getattr(tree, "__dict__", ()):
        return list(tree._stand_ins[0]), tree._stand_ins[1]
    leaves: list[Any] = []

    def visit(node: Any, ancestors: tuple[int, ...]) -> Structure:
        kind = _LEAF if isinstance(node, float) else _kind(node)
        if kind == _SPARSE:
            node, kind = SparseMatrix.of(node), _OBJECT
        if kind == _LEAF:
            leaves.append(node)
            return _A_LEAF
        if kind == _OPAQUE or id(node) in ancestors:
            by_value = kind == _OPAQUE and isinstance(node, Hashable)
            return Structure(_OPAQUE, (type(node), node if by_value else id(node)), template=node)
        items, n_before = dict(_children(node, kind)), len(leaves)
        children = tuple(map(visit, items.values(), itertools.repeat((*ancestors, id(node)))))
        if len(leaves) > n_before:
            empty = copy.copy(node) if kind == _MAPPING else None
            if empty is not None:
                empty.clear()
            return Structure(kind, type(node), tuple(items), children, True, empty)
        return Structure(kind, type(node), tuple(items), children, template=node)

    return leaves, visit(tree, ())


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`. No `__init__` runs, so nothing is validated."""
    leaves = list(leaves)
    remaining = iter(leaves)

    def build(part: Structure) -> Any:
        if part.kind == _LEAF:
            return next(remaining)
        if not part.has_leaves:
            return part.template
        children, cls = [*map(build, part.children)], part.identity
        if part.kind == _SEQUENCE:
            return tuple.__new__(cls, children) if issubclass(cls, tuple) else cls(children)
        if cls is SparseMatrix and type(children[1]) is np.ndarray:
            return SparseMatrix(*children).to_scipy()
        blank = copy.copy(part.template) if part.kind == _MAPPING else object.__new__(cls)
        return _assign(blank, part.kind, zip(part.keys, children))

    tree = build(structure)
    # Libraries also fill trees with axes, flags or other trees, and expect to get those back.
    if hasattr(tree, "__dict__") and not {_LEAF}.issuperset(map(_kind, leaves)):
        vars(tree)[_STAND_INS] = (leaves, structure)
    return tree


def leaves_like(structure: Structure, tree: Any) -> Iterator[Any]:
    """`flatten(tree)[0]`, far more quickly, for a tree whose structure is known."""
    if structure.kind == _LEAF:
        yield tree
    elif structure.identity is SparseMatrix:
        tree = SparseMatrix.of(tree)
    for key, child in zip(structure.keys, structure.children):
        if child.has_leaves:
            part = getattr(tree, key) if structure.kind == _OBJECT else tree[key]
            yield from leaves_like(child, part)


def patterns(structure: Structure) -> Iterator[Pattern | None]:
    """For each leaf, that of the sparse matrix whose values it is."""
    if structure.kind == _LEAF or structure.identity is SparseMatrix:
        yield structure.children[0].template if structure.children else None
        return
    for child in structure.children:
        yield from patterns(child)


def split_floats(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves that are not integers, and what rebuilds the tree with others in their place."""
    leaves, structure = flatten(tree)
    floating = [*map(is_float, leaves)]

    def rebuild(floats: Iterable[Any]) -> Any:
        given = iter(floats)
        return unflatten(
            structure, [next(given) if f else leaf for leaf, f in zip(leaves, floating)]
        )

    return [leaf for leaf, f in zip(leaves, floating) if f], rebuild


def leaf_names(structure: Structure, prefix: str = "") -> Iterator[str]:
    """Such as `dists[0].mu`, in the order of `flatten`."""
    if structure.kind == _LEAF:
        yield prefix.removeprefix(".")
    parts = [*zip(structure.keys, structure.children)]
    if getattr(structure.identity, "groups_its_parameters", False):
        parts = [part for _, group in parts for part in zip(group.keys, group.children)]
    for key, child in parts:
        step = f".{key}" if structure.kind == _OBJECT else f"[{key!r}]"
        yield from leaf_names(child, prefix + step)
