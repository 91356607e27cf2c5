"""Weighted means and centred second moments, which survive any offset in the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backend import Array, Backend
from ..registry import namespace_of


def per_weight(xp: Any, value: Array, total: Array) -> Array:
    """`value / total`, which is zero for a state with no weight."""
    return value / xp.where(total > 0.0, total, 1.0)


def in_pairs(parts: Sequence[Any]) -> Any:
    """Their sum. One by one, statistics that grow would take quadratic time."""
    half = len(parts) // 2
    return in_pairs(parts[:half]) + in_pairs(parts[half:]) if half else parts[0]


class Moments(NamedTuple):
    total: Array  # the weight, shaped to broadcast against `mean`
    mean: Array
    scatter: Array  # summed squares about the mean; outer products if it has one more axis

    def __add__(self, other: Any) -> Moments:
        xp = namespace_of(self.total)
        total = self.total + other.total
        share, gap = per_weight(xp, other.total, total), other.mean - self.mean
        pull = self.total * share * gap
        between = pull * gap if self.scatter.ndim == gap.ndim else pull[..., None] * gap[:, None, :]
        # Moving from the heavier mean keeps its digits, however far off the lighter one is.
        from_other = other.mean - gap * per_weight(xp, self.total, total)
        mean = xp.where(share > 0.5, from_other, self.mean + gap * share)
        return Moments(total, mean, self.scatter + other.scatter + between)

    def discounted(self, factor: float) -> Moments:
        return Moments(factor * self.total, self.mean, factor * self.scatter)


class Sums(NamedTuple):
    total: Array
    sums: Array

    def __add__(self, other: Any) -> Sums:
        return Sums(self.total + other.total, self.sums + other.sums)

    def discounted(self, factor: float) -> Sums:
        return Sums(factor * self.total, factor * self.sums)


class Statistics(list[Any]):
    """Those of several things, side by side."""

    def __add__(self, other: Any) -> Statistics:
        return Statistics(mine + theirs for mine, theirs in zip(self, other))

    def discounted(self, factor: float) -> Statistics:
        for part in self:
            if not hasattr(part, "discounted"):
                raise TypeError(f"{type(part).__name__} needs a method discounted(factor).")
        return Statistics(part.discounted(factor) for part in self)


def scalar_moments(backend: Backend, values: Array, weights: Array, near: Array) -> Moments:
    """Taken about `near`, and again about the mean if that was too far off to keep the digits."""
    xp, near = backend.xp, near if backend.on_cpu else 0 * near
    # An accelerator would have to be asked each time, which costs more than a second pass.
    for _ in range(3 if backend.on_cpu else 2):
        total, first, second = backend.power_sums(values, weights, near)
        shift = first / (total + backend.tiny)
        near, scatter = near + shift, second - shift * first
        if backend.on_cpu and not xp.count_nonzero(scatter < 0.01 * second):
            break
    return Moments(total, near, scatter)
