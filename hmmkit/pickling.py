"""Pickling that keeps each array's precision, which JAX's own pickling does not."""

import copy
from typing import Any, Self

from . import tree
from .backend import Array
from .registry import load, owner, to_numpy


class PicklesExactly:
    """Covers all that an instance holds. Copies leave the arrays as they are."""

    def __getstate__(self) -> Any:
        return object.__getstate__(tree.map_leaves(_kept, self))

    def __copy__(self) -> Self:
        made: Self = tree.restore_(object.__new__(type(self)), tree.state_of(self))
        return made

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = made = object.__new__(type(self))
        state = tree.state_of(self)
        for name, value in state.items():
            if not isinstance(value, float):  # copying these would slow small fits
                state[name] = copy.deepcopy(value, memo)
        tree.restore_(made, state)
        return made


def _kept(leaf: Any) -> Any:
    kind = owner(leaf)
    return _Revived((kind.name, to_numpy(leaf))) if kind and not kind.pickles_exactly else leaf


class _Revived(tree.Opaque):
    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, self.value


def _revive(name: str, values: Array) -> Array:
    kind = load(name)
    with kind.chosen_for_block():
        return kind.xp.asarray(values)
