"""The gradient for a parameter at the end of its range, such as a symbol's probability of zero.

The steps that it rules out have no weight in an E-step, so their share of the gradient is lost.
The likelihood is smooth up to the boundary, so that entry is read off a second E-step, with the
parameter a hair's breadth inside.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from . import tree
from .backend import Array, Arrays, Backend
from .domains import NONNEGATIVE, Domain
from .optimization.parameters import constraints_of
from .prepared import PreparedModel
from .problem import Problem
from .registry import namespace_of, owner, peek, to_numpy
from .selection import precision_of


class Range(NamedTuple):
    """Which ends a parameter can reach."""

    zero: bool = False
    one: bool = False
    of_symbols: bool = False  # if so, it enters only the steps that it rules out
    if_rows: bool = False  # whether that holds only if its rows are probabilities


_RANGES = {
    "probabilities": Range(zero=True, of_symbols=True),
    "probability": Range(zero=True, one=True),
}


def _range_of(constraint: str, domains: Sequence[Domain]) -> Range:
    is_rate = constraint == "positive" and NONNEGATIVE in domains
    return _RANGES.get(constraint, Range(zero=is_rate))


def ranges_of_stacks(model: PreparedModel) -> list[Range]:
    """For `model.parameters`. The recursions see to `init` and `trans` themselves."""
    domains = (d for stack in model.families.stacks for d in stack.stacked.domains.values())
    return [Range(), Range(), *(_range_of(domain.constraint, [domain]) for domain in domains)]


def _declared_ranges(structure: tree.Structure, undeclared: Range) -> list[Range]:
    described = zip(tree.leaf_names(structure), constraints_of(structure))
    return [
        Range()
        if name.partition(".")[0] in ("init", "trans")
        else undeclared
        if constraint == "real" and not hasattr(holders[-1], "domains")
        else _range_of(constraint, [*getattr(holders[-1], "domains", {}).values()])
        for name, (constraint, holders) in described
    ]


@lru_cache(16)
def _own_ranges(structure: tree.Structure) -> list[Range]:
    return _declared_ranges(structure, Range())


def ranges_of_leaves(problem: Problem, structure: tree.Structure) -> list[Range]:
    """A user's model that builds a `Categorical` may well hold its rows without declaring them."""
    model, has_symbols = problem.model, False
    if model.is_own:
        return _own_ranges(structure)
    if not model.ready_made:
        dists = model.hmm.obs_distributions(problem.data.controls_at(slice(0, 1)))
        built = _declared_ranges(tree.flatten([*dists])[1], Range())
        has_symbols = any(ends.of_symbols for ends in built)
    return _declared_ranges(structure, Range(zero=has_symbols, of_symbols=True, if_rows=True))


def _at_boundary(array: Array, ends: Range) -> Array:
    found, xp = (array == 0) | ((array == 1) & ends.one), namespace_of(array)
    if ends.if_rows:
        rows = xp.reshape(array, array.shape or (1,))
        found = found & xp.all(rows >= 0) & xp.all(abs(xp.sum(rows, axis=-1) - 1) < 1e-4)
    return found


def _inside(xp: Any, array: Array, ends: Range, model: PreparedModel, precision: str) -> Array:
    above, below = (1e-150, 2.0**-53) if precision == "float64" else (1e-20, 2.0**-24)
    if model.semi_markov:  # its kernels drop what is negligible in the likelihood
        above = 1e-12
    if not (model.is_own or model.backend.differentiates):  # differences need room
        above, below = above if ends.of_symbols else 1e-7, 1e-7
    return xp.where(
        _at_boundary(array, ends), xp.where(array == 0, array + above, 1 - below), array
    )


def at_boundaries(arrays: Sequence[Array], ranges: Sequence[Range]) -> dict[int, Array]:
    """For each array that has entries at a boundary, a mask of those."""
    masks = ((k, _at_boundary(to_numpy(arrays[k]), r)) for k, r in enumerate(ranges) if r.zero)
    return {k: mask for k, mask in masks if np.count_nonzero(mask)}


def completed(
    model: PreparedModel,
    arrays: Sequence[Array],
    ranges: Sequence[Range],
    gradients: Sequence[Array],
    gradients_at: Callable[[list[Array]], Sequence[Array]],
) -> Sequence[Array]:
    """`gradients` for `arrays`, put right at the boundaries. `gradients_at` must use doubles."""
    if not (masks := at_boundaries(arrays, ranges)):
        return gradients
    moved = list(arrays)
    for k in masks:
        moved[k] = _inside(np, to_numpy(arrays[k]).astype(float), ranges[k], model, "float64")[()]
    inside, found = gradients_at(moved), list(gradients)
    for k, mask in masks.items():
        merged: Array = np.where(mask, to_numpy(inside[k]), to_numpy(found[k]))
        found[k] = merged[()]
    return found


def traced_total(
    model: PreparedModel,
    backend: Backend,
    arrays: Sequence[Array],
    ranges: Sequence[Range],
    total_at: Callable[[Sequence[Array]], Array],
) -> Array:
    """`total_at(arrays)`, with its first derivatives put right at the boundaries."""
    xp = backend.xp
    bounded = {
        k: backend.floats(array)
        for k, (array, ends) in enumerate(zip(arrays, ranges))
        if ends.zero and owner(array) and backend.is_traced(array)
    }
    masks = [_at_boundary(array, ranges[k]) for k, array in bounded.items()]
    flags = xp.concat([xp.reshape(mask, (-1,)) for mask in masks]) if masks else np.zeros(0, bool)
    if (known := peek(flags)) is not None and not known.any():
        return total_at(arrays)
    held = [*map(backend.constant, bounded.values())]

    def total(others: Sequence[Array], varied: Sequence[Array]) -> Array:
        changed = dict(zip(bounded, varied))
        return total_at([changed.get(k, array) for k, array in enumerate(others)])

    def gradients_inside() -> Arrays:
        constants = [backend.constant(array) if owner(array) else array for array in arrays]
        moved = [_inside(xp, x, ranges[k], model, backend.precision) for k, x in zip(bounded, held)]
        return backend.value_and_gradient(lambda *varied: total(constants, varied), (*moved,))[1:]

    exact = total(arrays, [*map(xp.where, masks, held, bounded.values())])
    gradients = backend.if_any(flags, gradients_inside, lambda: (*map(xp.zeros_like, held),))
    for mask, array, value, gradient in zip(masks, bounded.values(), held, gradients):
        slope = xp.where(mask & (exact > -np.inf), backend.constant(gradient), 0.0)
        slope = within_singles(slope, value) if model.has_singles else slope
        exact = exact + xp.sum(slope * (array - value))
    return exact


def within_singles(gradient: Array, parameter: Array) -> Array:
    """A gradient in float64, capped so that it stays finite in float32.

    At a zero, where the chain rule will multiply it by zero, room is left for sums and scaling.
    """
    if precision_of(getattr(gradient, "dtype", None)) != "float64":
        return gradient
    xp = namespace_of(gradient)
    at_zero = (to_numpy(parameter) if xp is np else parameter) == 0
    cap = xp.where(at_zero, math.exp(70), xp.full_like(gradient, float(np.finfo("float32").max)))
    return xp.minimum(xp.maximum(gradient, -cap), cap)
