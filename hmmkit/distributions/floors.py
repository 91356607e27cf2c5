"""What keeps a spread above zero when a state collapses onto one value, or onto a plane."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ..backend import Array
from ..data import Sequences
from ..errors import CollapseWarning, notify

FLOOR = 1e-4  # of the data's scale; much lower, and rounding makes the likelihood fall

# In messages: a state's number, a path such as "dists[0].dist", or None for a lone distribution.
Label = int | str | None


def describe(label: Label) -> str:
    if isinstance(label, str):
        return f"the component {label}" if "." in label else f"the distribution {label}"
    return "the distribution" if label is None else f"state {label}"


def path_of(label: Label, dist: object) -> str:
    return f"dists[{label}]" if isinstance(label, int) else label or type(dist).__name__


def robust_scale(values: Array) -> float:
    """The width that the distinct values would cover at their usual spacing.

    Neither wild readings nor the distance between far-apart levels has any say in it.
    """
    for sample in (values[:: len(values) // 512 + 1], values):
        ordered = np.sort(sample.astype(np.float64))
        gaps = ordered[1:] - ordered[:-1]
        gaps = np.sort(gaps[gaps > 0])
        if len(gaps) >= 8:
            break
    if len(gaps) == 0:
        return float(np.abs(values[~np.isnan(values)]).max(initial=0)) or 1.0
    return float(gaps[(len(gaps) - 1) // 2]) * len(gaps) / 2


class SpreadFloor:
    """A floor never exceeds a state's previous spread, so it cannot lower the likelihood."""

    def __init__(self, data: Sequences, transform: Callable[[Array], Array] = np.asarray) -> None:
        self.data, self.transform = data, transform
        self.eps = float(np.finfo(data.backend.precision).eps)
        self.states: Sequence[Label] = ()  # those being updated, for the warning
        self._transformed: dict[Callable[[Array], Array], SpreadFloor] = {}

    def after(self, transform: Callable[[Array], Array]) -> "SpreadFloor":
        """The floor for the spread of a function of the data, such as their logarithm."""
        floor = self._transformed.setdefault(transform, SpreadFloor(self.data, transform))
        floor.states = self.states
        return floor

    @property
    def columns(self) -> Array:
        return self.transform(self.data.values).reshape(self.data.n_steps, -1).T

    @cached_property
    def scales(self) -> Array:
        scales = [robust_scale(column) for column in self.columns]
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
            column = self.columns[d]
            if len(np.unique(column[abs(column - mean[i, d]) <= 3 * sigma[i, d]])) >= 3:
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
        sizes = abs(self.columns[0])
        sizes = sizes[sizes > 0]
        return float(np.median(sizes[:: len(sizes) // 512 + 1])) if len(sizes) else 1.0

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
