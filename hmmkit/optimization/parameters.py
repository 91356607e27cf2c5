"""Between an object's parameters and the one unconstrained vector that an optimiser moves."""

import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from numbers import Real as Number
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..domains import stacked_if_mixed
from ..errors import notify
from ..registry import owner, to_numpy
from ..selection import untyped
from .constraints import CONSTANT, CONSTRAINTS, SparseRows


def _declared(cls: Any) -> dict[str, str]:
    declared = getattr(cls, "constraints", None)
    if not isinstance(declared, dict):
        return {}
    for name, constraint in declared.items():
        if constraint != CONSTANT and constraint not in CONSTRAINTS:
            raise ValueError(
                f"{cls.__name__}.constraints[{name!r}] is {constraint!r}, but it must be one of "
                f"{[*CONSTRAINTS, CONSTANT]}."
            )
    return declared


def as_floats(value: Any) -> Any:
    """Numbers, and lists or arrays of them, as float arrays; anything else as it is."""
    if isinstance(value, dict):
        return {key: as_floats(item) for key, item in value.items()}
    if isinstance(value, Number) and not isinstance(value, np.floating):
        return float(value)
    if type(value) in (list, tuple):
        items = [as_floats(item) for item in value]
        shapes = {np.shape(item) if tree.is_leaf(item) else None for item in items}
        if len(shapes) != 1 or None in shapes:
            return type(value)(items)
        return stacked_if_mixed(items) if any(map(owner, items)) else untyped(np.array(items))
    if tree.is_leaf(value) and not tree.is_float(value):
        return value * 1.0
    return value


def with_declared_floats(node: Any, to_fit: bool = True) -> Any:
    """A copy of a model or distribution, in which declared parameters are floats however given."""
    if type(node) is list:
        return [with_declared_floats(item, to_fit) for item in node]
    declared, made = _declared(type(node)), copy.copy(node)
    for name, value in tree.attributes(node):
        if declared.get(name, CONSTANT) != CONSTANT and not isinstance(value, str):
            object.__setattr__(made, name, as_floats(value))
        elif name in ("dists", "dur_dists"):
            object.__setattr__(made, name, [with_declared_floats(dist, to_fit) for dist in value])
        elif to_fit and name not in declared and type(value) is int and not name.startswith("_"):
            notify(
                f"{type(node).__name__}.{name} is the integer {value}, so it was not fitted. Make "
                f'it a float to fit it, or declare `constraints = {{"{name}": "constant"}}`.'
            )
    if hasattr(node, "separate_"):  # a compound distribution
        made.components = [with_declared_floats(one, to_fit) for one in node.components]
    missing = declared.keys() - {name for name, _ in tree.attributes(node)}
    if missing := {name for name in missing if not hasattr(node, name)}:
        raise ValueError(f"{type(node).__name__}.constraints names no attribute {min(missing)!r}.")
    return made


def _constraints(
    structure: tree.Structure, constraint: str = "real", inside: tuple[Any, ...] = ()
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """For each leaf: what the nearest class that holds it declares, and all that hold it."""
    if structure.is_leaf:
        yield constraint, inside
    declared = _declared(structure.identity) if structure.has_leaves else {}
    for key, child in zip(structure.keys, structure.children):
        own = constraint if constraint == CONSTANT else declared.get(key, constraint)
        yield from _constraints(child, own, (*inside, structure.identity))


def with_scipy(params: Any) -> Any:
    """With each sparse matrix as SciPy's again, whichever backend computed its values."""
    leaves, structure = tree.flatten(params)
    patterns = [*tree.patterns(structure)]
    if not any(patterns):
        return params
    return tree.unflatten(structure, [to_numpy(x) if p else x for x, p in zip(leaves, patterns)])


class Parameters:
    def __init__(self, params: Any, probabilities: Collection[int] = ()) -> None:
        """`probabilities` numbers the leaves that are so, though their class does not say it."""
        self.leaves, self.structure = tree.flatten(params)
        self.free: list[int] = []  # among the leaves
        self.maps: list[Any] = []
        library = next(filter(None, map(owner, self.leaves)), None)
        described = zip(self.leaves, tree.leaf_names(self.structure), _constraints(self.structure))
        patterns = [*tree.patterns(self.structure)]
        for k, (leaf, name, (constraint, inside)) in enumerate(described):
            kind = owner(leaf) or library
            fixed = constraint == CONSTANT or (kind is not None and kind.is_frozen(leaf, inside))
            if tree.is_float(leaf) and not fixed:
                self.free.append(k)
                value = np.array(to_numpy(leaf), dtype=np.float64)
                pattern, kind_of = (
                    patterns[k],
                    "probabilities" if k in probabilities else constraint,
                )
                if pattern is not None and kind_of == "probabilities":
                    self.maps.append(SparseRows(value, name, pattern))
                else:
                    self.maps.append(CONSTRAINTS[kind_of](value, name or "params"))
        ends = np.cumsum([0, *(len(mapping.start) for mapping in self.maps)])
        self.groups = [slice(*pair) for pair in itertools.pairwise(ends)]
        self.start = np.concatenate([[], *(mapping.start for mapping in self.maps)])

    def values(self, x: Array) -> list[Array]:
        return [mapping.apply(x[group]) for mapping, group in zip(self.maps, self.groups)]

    def pull_back(self, x: Array, values: Sequence[Array], gradients: Sequence[Array]) -> Array:
        parts = zip(self.maps, self.groups, values, gradients)
        return np.concatenate([m.pull_back(x[g], v, np.asarray(d, float)) for m, g, v, d in parts])

    def build(self, *values: Array) -> Any:
        """The object, with these for its free leaves."""
        leaves = list(self.leaves)
        for k, value in zip(self.free, values):
            leaves[k] = value
        return tree.unflatten(self.structure, leaves)

    def result(self, x: Array, backend: Backend) -> Any:
        pairs = zip(self.free, self.values(x))
        fitted = self.build(*(backend.replace(self.leaves[k], value) for k, value in pairs))
        return with_scipy(tree.map_leaves(backend.detached, fitted))
