"""What an M-step does about a state with no weight, or one that collapses onto a value or plane."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from ..backend import Array, Backend
from ..data import Origin, Scan
from ..domains import require
from ..errors import CollapseWarning, notify
from ..registry import to_numpy

FLOOR = 1e-4  # of the data's scale; much lower, and rounding makes the likelihood fall

SAMPLE_STEPS, MAX_DISTINCT = 512, 4096

# In messages: a state's number, a path such as "dists[0].dist", or None for a lone distribution.
Label = int | str | None


def describe(label: Label) -> str:
    if isinstance(label, str):
        return f"the component {label}" if "." in label else f"the distribution {label}"
    return "the distribution" if label is None else f"state {label}"


def path_of(label: Label, dist: object) -> str:
    return f"dists[{label}]" if isinstance(label, int) else label or type(dist).__name__


def has_weight(total: Array, precision: str) -> Array:
    """Whether a weight is far enough from underflow to mean the same on every backend."""
    return total > (1e-250 if precision == "float64" else 1e-30)


def report_no_weight(state: Label) -> None:
    who = describe(state)
    notify(
        f"{who[0].upper()}{who[1:]} was given no weight by any observation, so it keeps its "
        "parameters. Start it nearer the data, or use fewer states."
    )


def _median_gaps(rows: Array) -> list[tuple[float, int]]:
    """For each row, its median gap between distinct values, and how many gaps there are."""
    ordered = np.array(rows, np.float64, order="C")
    ordered.sort()
    gaps = ordered[:, 1:] - ordered[:, :-1]
    gaps[~(gaps > 0)] = np.inf
    gaps.sort()
    counts = (int(row.searchsorted(np.inf)) for row in gaps)
    return [(row.item((n - 1) // 2) if n else 0.0, n) for row, n in zip(gaps, counts)]


def _scales(sample: Array, distinct: Callable[[int], Array]) -> Iterator[float]:
    for row, (gap, n_gaps) in enumerate(_median_gaps(sample)):
        if n_gaps < 8:
            values = distinct(row)
            ((gap, n_gaps),) = _median_gaps(values[None])
        if n_gaps:
            yield gap * n_gaps / 2
        else:
            yield float(np.abs(values[~np.isnan(values)]).max(initial=0)) or 1.0


def robust_scale(values: Array) -> float:
    """The width that the distinct values would cover at their usual spacing.

    Neither wild readings nor the distance between far-apart levels has any say in it.
    """
    return next(_scales(values[None, :: len(values) // SAMPLE_STEPS + 1], lambda _: values))


# These scan the data, and give the same however those are cut into parts.

Transforms = tuple[tuple[Any, ...], ...]  # each is a function, and its further arguments


def _transformed(transforms: Transforms, values: Array) -> Array:
    values = to_numpy(values)
    for transform, *arguments in transforms:
        values = transform(values, *arguments)
    return values


def _every(stride: int, values: Array, before: int, _: Origin) -> Array:
    rows = to_numpy(values[-before % stride :: stride, ...])
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).copy()


def _distinct(transforms: Transforms, column: int, near: Array, values: Array, *_: Any) -> Array:
    """The lowest of those in a range."""
    values = _transformed(transforms, values).reshape(len(values), -1)[:, column]
    return np.unique(values[abs(values - near[0]) <= near[1]])[:MAX_DISTINCT]


def _refuse(transforms: Transforms, value: float, rule: str, *scanned: Any) -> None:
    values, origin = _transformed(transforms, scanned[0]), scanned[2]
    require(values != value, values, "obs_seq", rule, origin.step)


class Scannable(Protocol):
    backend: Backend
    n_steps: int

    def scan(self, scan: Scan) -> Iterator[Any]: ...


class SpreadFloor:
    """A floor never exceeds a state's previous spread, so it cannot lower the likelihood."""

    def __init__(self, data: Scannable, transforms: Transforms = ()) -> None:
        self.data, self.transforms = data, transforms
        self.eps = float(np.finfo(data.backend.precision).eps)
        self.states: Sequence[Label] = ()  # those being updated, for the warning
        self._derived: dict[Any, SpreadFloor] = {}

    def after(self, *transform: Any) -> "SpreadFloor":
        """The floor for a function of each step, such as its logarithm. Arguments may follow."""
        if transform not in self._derived:
            self._derived[transform] = SpreadFloor(self.data, (*self.transforms, transform))
        self._derived[transform].states = self.states
        return self._derived[transform]

    @cached_property
    def _sample(self) -> Array:
        """(coordinates, steps)."""
        every = partial(_every, self.data.n_steps // SAMPLE_STEPS + 1)
        rows = _transformed(self.transforms, np.concatenate([*self.data.scan(every)]))
        return rows.reshape(len(rows), -1).T

    def _distinct(self, column: int, center: float = 0.0, reach: float = np.inf) -> Array:
        found = np.empty(0)
        for values in self.data.scan(partial(_distinct, self.transforms, column, (center, reach))):
            found = np.union1d(found, values)[:MAX_DISTINCT]
        return found

    def refuse(self, value: float, rule: str) -> None:
        """Raise for the first step that has this value."""
        list(self.data.scan(partial(_refuse, self.transforms, value, rule)))

    @cached_property
    def scales(self) -> Array:
        scales = list(_scales(self._sample, self._distinct))
        limit = 1e140 if self.data.backend.precision == "float64" else 1e14
        if not 1 / limit < min(scales) <= max(scales) < limit:
            raise ValueError(
                f"obs_seq varies on a scale of {max(scales, key=lambda s: abs(np.log(s))):.0e}. "
                f"Fitting squares it, so it must be within {1 / limit:g} and {limit:g}; rescale it."
            )
        return np.array(scales)

    @cached_property
    def floors(self) -> Array:
        return FLOOR * self.scales

    def _reference(self, mean: Array, sigma: Array) -> Array:
        """The scale to measure each (state, coordinate) against."""
        scale = np.broadcast_to(self.scales, sigma.shape).copy()
        rounding = 8 * self.eps * abs(mean)
        for i, d in np.argwhere((sigma < FLOOR * scale) & (sigma > rounding)):
            if len(self._distinct(d, mean[i, d], 3 * sigma[i, d])) >= 3:
                scale[i, d] = sigma[i, d]  # narrow, but it is real spread
        return scale

    def spreads(self, mean: Array, sigma: Array, previous: Array) -> Array:
        """Standard deviations, (N,) or (N, D)."""
        if not np.count_nonzero(sigma < self.floors):
            return sigma
        shape = (len(sigma), -1)
        scale = self._reference(mean.reshape(shape), sigma.reshape(shape)).reshape(sigma.shape)
        lowest = np.minimum(FLOOR * scale, previous)
        self._report((sigma < lowest).reshape(shape).any(axis=1))
        return np.maximum(sigma, lowest)

    def spread(self, mean: float, sigma: float, previous: float) -> float:
        """For a single state."""
        return float(self.spreads(*(np.array([value]) for value in (mean, sigma, previous)))[0])

    def residuals(self, sigma: Array, previous: Array) -> Array:
        """About a regression. Those may be far narrower than the data, so rounding is the limit."""
        lowest = np.minimum(self.eps**0.75 * self._size, previous)
        self._report(sigma < lowest * (1 + 1e-6))
        return np.maximum(sigma, lowest)

    @cached_property
    def _size(self) -> float:
        sizes = abs(self._sample[0] if (abs(self._sample[0]) > 0).any() else self._distinct(0))
        return float(np.median(sizes[sizes > 0])) if (sizes > 0).any() else 1.0

    def shared(self, mean: Array, spread: Array, previous: Array, units: Array) -> Array:
        """(N,) spreads, each of which times `units`, (N, D), gives all of a state's deviations."""
        sigma = spread[:, None] * units
        if not np.count_nonzero((sigma < self.floors).all(axis=1)):
            return spread
        lowest = np.minimum((FLOOR * self._reference(mean, sigma) / units).min(axis=1), previous)
        self._report(spread < lowest)
        return np.maximum(spread, lowest)

    def covariances(self, mean: Array, cov: Array, previous: Array) -> Array:
        """Covariances, (N, D, D), floored along each direction."""
        sigma = np.sqrt(np.linalg.diagonal(cov))
        # The floor must also stand clear of the rounding in the matrix itself.
        resolvable = np.sqrt(256 * self.eps) * sigma / FLOOR
        scale = np.maximum(self._reference(mean, sigma), resolvable)
        scales = scale[:, :, None] * scale[:, None, :]
        collapsed = np.linalg.eigvalsh(cov / scales)[:, 0] < FLOOR**2
        for i in np.flatnonzero(collapsed):
            before = np.linalg.eigvalsh(previous[i] / scales[i])[0]
            rounding = 16 * self.eps * np.trace(cov[i] / scales[i])
            lowest = min(FLOOR**2, max(before, rounding, np.finfo(np.float64).tiny))
            variances, axes = np.linalg.eigh(cov[i] / scales[i])
            collapsed[i] = variances[0] < max(lowest, 1e3 * rounding)
            added = (axes * np.maximum(lowest - variances, 0)) @ axes.T
            cov[i] += (added + added.T) / 2 * scales[i]
        self._report(collapsed)
        return cov

    def _report(self, collapsed: Array) -> None:
        for i in np.flatnonzero(collapsed).tolist():
            whose = describe(self.states[i])
            notify(
                f"The spread of {whose} collapsed to zero and is held at a small floor, so the "
                "log-likelihood depends on that floor. Look for repeated values, a constant or "
                "redundant column, or too many states.",
                CollapseWarning,
            )
