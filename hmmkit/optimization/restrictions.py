"""Parameters that a fit holds as they are, or keeps equal, named as in `dists[0].mu`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import tree
from ..backend import Array
from ..quoting import quote
from ..registry import to_numpy

_ENTRY = re.compile(r"(.*)\[([\d*:, ]+)\]")


class Place(NamedTuple):
    leaf: int
    entries: Array  # flat, within the leaf
    sign: float = 1.0


def parameter_names(structure: tree.Structure) -> list[str]:
    """For each leaf. The keys of a dict read like attributes."""
    names = (re.sub(r"\['(\w+)'\]", r".\1", name) for name in tree.leaf_names(structure))
    return [name.removeprefix(".") or "params" for name in names]


def find(name: str, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> list[Place]:
    """`name` is a path or its end, with `*` for any index. It may stop short, or pick entries."""
    if not isinstance(name, str):
        raise TypeError(f'A parameter is named by text, such as "dists[0].mu", not {quote(name)}.')
    sign, path, index = -1.0 if name.startswith("-") else 1.0, name.lstrip("-"), list[Any]()
    while True:
        pattern = re.escape(path).replace(r"\*", r"[^\]]+")
        within = "" if index else r"([.\[].*)?"
        leaves = [
            k for k, own in enumerate(names) if re.fullmatch(rf"(.*\.)?{pattern}{within}", own)
        ]
        if leaves or not (entry := _ENTRY.fullmatch(path)):
            break
        parts = [part.strip() for part in entry[2].split(",")]
        path, index = entry[1], [slice(None) if p in "*:" else int(p) for p in parts] + index
    if not leaves:
        listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
        raise ValueError(f"There is no parameter {quote(name)}. The model has {listed}.")
    try:
        numbers = (np.arange(int(np.prod(shapes[k]))).reshape(shapes[k]) for k in leaves)
        return [Place(k, np.ravel(own[tuple(index)]), sign) for k, own in zip(leaves, numbers)]
    except IndexError:
        raise ValueError(
            f"{quote(name)} is outside {path}, of shape {shapes[leaves[0]]}."
        ) from None


def _listed(names: Any) -> list[Any]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


class Restrictions(NamedTuple):
    """`fixed` is names, or a dict of their values. `tied` is names, or lists of them."""

    fixed: Any = None
    tied: Any = None

    def __bool__(self) -> bool:
        return bool(self.fixed or self.tied)

    def locate(self, params: Any) -> tuple[list[Place], list[list[Place]]]:
        leaves, structure = tree.flatten(params)
        names, shapes = parameter_names(structure), [tuple(np.shape(leaf)) for leaf in leaves]
        fixed = [place for name in _listed(self.fixed) for place in find(name, names, shapes)]
        ties = []
        for group in _listed(self.tied):
            ties.append([p for name in _listed(group) for p in find(name, names, shapes)])
            if len(ties[-1]) < 2 or len({len(place.entries) for place in ties[-1]}) > 1:
                raise ValueError(
                    f"tied has {quote(group)}, but a tie needs two or more parameters of one size. "
                    'To tie some together, put them in a list of their own: tied=[["a", "b"]].'
                )
        patterns = [*tree.patterns(structure)]
        for place in (*fixed, *(place for tie in ties for place in tie)):
            if patterns[place.leaf] and len(place.entries) < shapes[place.leaf][0]:
                raise ValueError("A sparse matrix can be fixed or tied only as a whole.")
        return fixed, ties

    def imposed_on(self, params: Any, simplexes: Sequence[bool]) -> Any:
        """With the values of `fixed` set, and each tie at its mean, or its fixed member."""
        leaves, structure = tree.flatten(params)
        names, (fixed, ties) = parameter_names(structure), self.locate(params)
        values = {place.leaf: np.array(to_numpy(leaves[place.leaf]), float) for place in fixed}
        held = masks(fixed, leaves)
        for name, value in self.fixed.items() if isinstance(self.fixed, Mapping) else ():
            for place in find(name, names, [tuple(np.shape(leaf)) for leaf in leaves]):
                if np.size(value) not in (1, len(place.entries)):
                    raise ValueError(
                        f"{quote(name)} has {len(place.entries)} entries, not {np.size(value)}."
                    )
                values[place.leaf].flat[place.entries] = np.ravel(value)
        for k in [k for k in values if simplexes[k]]:
            values[k] = rescaled(values[k], held[k], names[k])
        for tie in ties:
            for k, entries, _ in tie:
                value = values.setdefault(k, np.array(to_numpy(leaves[k]), float))
                if (
                    simplexes[k]
                    and (np.bincount(entries // value.shape[-1]) % value.shape[-1]).any()
                ):
                    raise ValueError(
                        f"{names[k]} can be tied only by whole rows. Otherwise use fit_parameters."
                    )
            members = np.array([p.sign * values[p.leaf].flat[p.entries] for p in tie])
            pinned = np.array([held[p.leaf].flat[p.entries] for p in tie])
            weights = np.where(pinned.any(axis=0), pinned, True)
            shared = np.average(members, axis=0, weights=weights)
            for place in tie:
                values[place.leaf].flat[place.entries] = place.sign * shared
        for k, value in values.items():
            if tree.is_float(leaves[k]):
                leaves[k] = value.astype(to_numpy(leaves[k]).dtype)[()]
        return tree.unflatten(structure, leaves)


def masks(places: Sequence[Place], leaves: Sequence[Any]) -> list[Array]:
    marked = [np.zeros(tuple(np.shape(leaf)), bool) for leaf in leaves]
    for place in places:
        marked[place.leaf].flat[place.entries] = True
    return marked


def rescaled(values: Array, held: Array, name: str) -> Array:
    """Rows of probabilities, in which those that are not held share what the others leave."""
    left = 1 - (values * held).sum(axis=-1, keepdims=True)
    if (left < -1e-6).any():
        raise ValueError(f"The fixed entries in a row of {name} sum to more than 1.")
    totals = (values * ~held).sum(axis=-1, keepdims=True)
    return np.where(held, values, values * np.maximum(left, 0) / np.where(totals > 0, totals, 1))
