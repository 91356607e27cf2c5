"""Between an object's parameters and the one unconstrained vector that an optimiser moves."""

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from numbers import Real as Number
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..domains import stacked_if_mixed
from ..errors import notify
from ..registry import owner, to_numpy
from ..selection import untyped
from .constraints import CONSTANT, CONSTRAINTS, Covariance, Probabilities
from .restrictions import Place, Restrictions, masks, parameter_names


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


def constraints_of(
    structure: tree.Structure, constraint: str = "real", inside: tuple[Any, ...] = ()
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """For each leaf: what the nearest class that holds it declares, and all that hold it."""
    if structure.is_leaf:
        yield constraint, inside
    declared = _declared(structure.identity) if structure.has_leaves else {}
    for key, child in zip(structure.keys, structure.children):
        own = constraint if constraint == CONSTANT else declared.get(key, constraint)
        yield from constraints_of(child, own, (*inside, structure.identity))


def with_scipy(params: Any) -> Any:
    """With each sparse matrix as SciPy's again, whichever backend computed its values."""
    leaves, structure = tree.flatten(params)
    patterns = [*tree.patterns(structure)]
    if not any(patterns):
        return params
    return tree.unflatten(structure, [to_numpy(x) if p else x for x, p in zip(leaves, patterns)])


def simplexes(params: Any, probabilities: Collection[int] = ()) -> list[bool]:
    """For each leaf, whether it is dense rows of probabilities."""
    structure = tree.flatten(params)[1]
    described = enumerate(zip(constraints_of(structure), tree.patterns(structure)))
    return [
        (kind == "probabilities" or k in probabilities) and pattern is None
        for k, ((kind, _), pattern) in described
    ]


def _hold_by_class(structure: tree.Structure, leaves: list[Array], held: list[Array]) -> None:
    """Add to `held` what any object's `held_entries(*its_leaves)` marks."""
    holders: list[Any] = [inside[-1] if inside else None for _, inside in constraints_of(structure)]
    for k, holder in enumerate(holders):
        if hasattr(holder, "held_entries") and holders[k - 1 : k] != [holder]:
            own = range(k, k + len(holder.constraints))
            for j, mask in zip(own, holder.held_entries(*(to_numpy(leaves[j]) for j in own))):
                held[j] |= mask


class Parameters:
    def __init__(
        self,
        params: Any,
        probabilities: Collection[int] = (),
        restrictions: Restrictions | None = None,
    ) -> None:
        """`probabilities` numbers the leaves that are so, though their class does not say it."""
        fixed, ties = list[Place](), list[list[Place]]()
        if restrictions:
            params = restrictions.imposed_on(params, simplexes(params, probabilities))
            fixed, ties = restrictions.locate(params)
        self.leaves, self.structure = tree.flatten(params)
        self.probabilities, self.restrictions = (
            frozenset(probabilities),
            restrictions or Restrictions(),
        )
        held, patterns = masks(fixed, self.leaves), [*tree.patterns(self.structure)]
        for tie in ties:
            pinned = np.any([held[place.leaf].flat[place.entries] for place in tie], axis=0)
            for place in tie:
                held[place.leaf].flat[place.entries] = pinned

        _hold_by_class(self.structure, self.leaves, held)

        self.free: list[int] = []  # among the leaves
        self.maps: list[Any] = []
        library = next(filter(None, map(owner, self.leaves)), None)
        self.names = parameter_names(self.structure)
        described = zip(self.leaves, self.names, constraints_of(self.structure))
        for k, (leaf, name, (constraint, inside)) in enumerate(described):
            kind = owner(leaf) or library
            frozen = constraint == CONSTANT or (kind is not None and kind.is_frozen(leaf, inside))
            if tree.is_float(leaf) and not frozen:
                self.free.append(k)
                value = np.array(to_numpy(leaf), dtype=np.float64)
                if k in probabilities or constraint == "probabilities":
                    self.maps.append(Probabilities(value, name, held[k], patterns[k]))
                else:
                    self.maps.append(CONSTRAINTS[constraint](value, name, held[k]))

        ends = np.cumsum([0, *(len(mapping.start) for mapping in self.maps)])
        self._spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        start = np.concatenate([[], *(mapping.start for mapping in self.maps)])
        # Each map's number is plus or minus one of those that an optimiser moves.
        self._sources, self._signs = np.arange(len(start)), np.ones(len(start))
        for tie in ties:
            self._tie(tie)
        self._own, self._sources = np.unique(self._sources, return_inverse=True)
        self.start = (self._signs * start)[self._own]
        self.groups = [slice(*pair) for pair in itertools.pairwise(self._own.searchsorted(ends))]

    def _numbers(self, place: Place) -> Array:
        name = self.names[place.leaf]
        if place.leaf not in self.free:
            raise ValueError(f"{name} is a constant, so it cannot be tied.")
        mapping, span = self.maps[k := self.free.index(place.leaf)], self._spans[k]
        if isinstance(mapping, Covariance) and len(place.entries) < mapping.free.size:
            raise ValueError(f"{name} can be tied only as a whole. Use fit_parameters for a part.")
        numbers = np.where(mapping.free.ravel(), span.start + mapping.free.cumsum() - 1, -1)
        return numbers[place.entries]

    def _tie(self, tie: Sequence[Place]) -> None:
        if len({type(self.maps[self.free.index(p.leaf)]) for p in tie if p.leaf in self.free}) > 1:
            raise ValueError(f"{self.names[tie[0].leaf]} is tied to a parameter of another range.")
        for numbers in zip(*map(self._numbers, tie)):
            for number, place in zip(numbers[1:], tie[1:]) if numbers[0] >= 0 else ():
                members = self._sources == self._sources[number]
                flip = self._signs[numbers[0]] * self._signs[number] * place.sign * tie[0].sign
                self._signs[members] *= flip
                self._sources[members] = self._sources[numbers[0]]

    def _for_each_number(self, flags: Iterable[Array]) -> Array:
        return np.concatenate([np.zeros(0, bool), *flags])[self._own]

    @property
    def redundant(self) -> Array:
        return self._for_each_number(mapping.redundant() for mapping in self.maps)

    @property
    def linked(self) -> Array:
        """Marks the numbers that are logarithms or logits."""
        return self._for_each_number(
            np.broadcast_to(np.asarray(m.scale) != "real", m.free.shape)[m.free] for m in self.maps
        )

    def values(self, x: Array) -> list[Array]:
        x = self._signs * x[self._sources]
        return [mapping.apply(x[span]) for mapping, span in zip(self.maps, self._spans)]

    def pull_back(self, x: Array, values: Sequence[Array], gradients: Sequence[Array]) -> Array:
        each, parts = self._signs * x[self._sources], zip(self.maps, self._spans, values, gradients)
        slopes = [m.pull_back(each[s], v, np.asarray(d, float)) for m, s, v, d in parts]
        return np.bincount(self._sources, self._signs * np.concatenate(slopes), len(x))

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
