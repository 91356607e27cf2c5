"""Pickling that keeps each array's precision, which JAX's own pickling does not."""

import copy
from typing import Any, Self

from . import tree
from .backend import Array
from .registry import load, owner, to_numpy


class PicklesExactly:
    """For classes that hold parameters as attributes."""

    def __getstate__(self) -> Any:
        state: Any = super().__getstate__()
        if type(state) is not dict:
            return state
        return {name: _Kept(v) if _at_risk(v) else v for name, v in state.items()}

    def __copy__(self) -> Self:
        made: Self = tree.restore_(object.__new__(type(self)), tree.state_of(self))
        return made


def _at_risk(value: Any) -> bool:
    kind = owner(value)
    return kind is not None and not kind.pickles_exactly


class _Kept:
    """Turns back into its array when it is unpickled or copied."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return copy.deepcopy(self.array, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (getattr(owner(self.array), "name", None), to_numpy(self.array))


def _revive(name: str, values: Array) -> Array:
    kind = load(name)
    with kind.chosen_for_block():
        return kind.xp.asarray(values)
