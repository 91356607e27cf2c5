"""The covariance of estimates, from the curvature of the objective at its optimum."""

from typing import NamedTuple

import numpy as np

from ..backend import Array, Arrays
from ..errors import notify
from ..optimization.landscape import Landscape, Point
from ..optimization.parameters import Parameters

LEVEL = 1e-3  # a parameter that can go to its limit and lose less than this is at that limit
SINGULAR = 1e-5  # an eigenvalue of the information, scaled to a unit diagonal


class Curvature(NamedTuple):
    """Over the numbers of a `Parameters`."""

    steps: Array  # short ones, for differences
    at_limit: Array
    root: Array  # (numbers, directions): the covariance is `root @ root.T`
    flat: Array  # likewise, the directions that the data do not determine


def _rise(landscape: Landscape, point: Point, move: Array) -> float:
    return sum(landscape.value(point.x + sign * move) for sign in (-1, 1)) / 2 - point.value


def _misleads(rise: float) -> bool:
    """A parabola would rise by 0.5 over one standard error."""
    return rise < 0.1 or 50 < rise < np.inf


def _bends(landscape: Landscape, point: Point, axis: Array, step: float) -> Array:
    """A row of the Hessian, or None where the number stands against a wall.

    At a kink, such as a Laplace's, the curvature is taken across two standard errors.
    """

    def secant(step: float) -> Array:
        below, above = (landscape.at(point.x + sign * step * axis) for sign in (-1, 1))
        if below is None or above is None:
            return None
        return (above.gradient - below.gradient) / ((above.x - below.x) @ axis)

    def rise(step: float) -> float:
        return _rise(landscape, point, step * axis)

    row = secant(step)
    if row is None or (row @ axis > 0 and not _misleads(rise((row @ axis) ** -0.5))):
        return row
    while rise(step) < 2 and step < 1e12 * max(abs(point.x @ axis), 1):
        step *= 1.25
    wider = secant(step)
    return row if wider is None or rise(step) < 2 else wider


def _with_ridges(landscape: Landscape, point: Point, root: Array, weak: Array) -> Arrays:
    """`root`, with the `weak` directions that the data do determine; and the others.

    A covariate far from zero leaves a ridge whose curvature is lost in the error of short steps
    across it, so it is measured again by long steps along it.
    """
    lengths = np.full(weak.shape[1], 100 if landscape.eps < 1e-10 else 30.0)
    for _ in range(2):
        ends = [[landscape.at(point.x + s * step) for s in (-1, 1)] for step in (weak * lengths).T]
        if any(end is None for pair in ends for end in pair):
            return root, weak
        rows = np.transpose([b.gradient - a.gradient for a, b in ends if a and b]) / (2 * lengths)
        across = root.T @ rows
        hessian = weak.T @ rows - across.T @ across
        bends, turn = np.linalg.eigh((hessian + hessian.T) / 2)
        weak = (weak - root @ across) @ turn
        measured = bends > 100 * landscape.eps
        errors = np.where(measured, bends, 1) ** -0.5
        lengths = np.where(measured, 0.03 * errors, lengths.min())
    # Along a ridge that curves, as where only a product is known, the objective is no parabola.
    for k in np.flatnonzero(measured).tolist():
        measured[k] = 0.25 < _rise(landscape, point, weak[:, k] * errors[k]) < 1
    return np.hstack([root, (weak * errors)[:, measured]]), weak[:, ~measured]


def curvature(parameters: Parameters, landscape: Landscape) -> Curvature:
    x, size = parameters.start, len(parameters.start)
    point, axes = landscape.begin(x), np.eye(size)
    landscape.groups = [slice(k, k + 1) for k in range(size)]
    probed, linked = landscape.probe(point, None).scales, parameters.linked
    scales: Array = np.where(linked, np.minimum(probed, 1), probed)
    moved = ~parameters.redundant

    # How far the objective rises, on the way to each end of a number's range.
    reaches: Array = np.where(linked, 12, 30 * scales)
    rises = np.full((size, 2), np.inf)
    for k in np.flatnonzero(moved).tolist():
        rises[k] = [landscape.value(x + s * reaches[k] * axes[k]) - point.value for s in (-1, 1)]
    level = rises < LEVEL + 10 * landscape.noise(point.value)
    at_limit, unseen = level[:, 0] != level[:, 1], level.all(axis=1)
    for k in np.flatnonzero(unseen & linked).tolist():  # it may be too far out to feel its way back
        at_limit[k] = landscape.value(x - x[k] * axes[k]) > point.value + LEVEL
    unseen &= ~at_limit

    steps = np.maximum(scales * (1e-3 if landscape.eps < 1e-10 else 0.1), 1e-12 * abs(x))
    rows = np.zeros((size, size))
    for k in np.flatnonzero(moved & ~level.any(axis=1)).tolist():
        row = _bends(landscape, point, axes[k], steps[k])
        at_limit[k], rows[k] = row is None, 0 if row is None else row
    inner = np.flatnonzero(moved & ~at_limit & ~unseen)
    hessian = rows[np.ix_(inner, inner)]
    units = np.sqrt(np.where(hessian.diagonal() != 0, abs(hessian.diagonal()), 1))
    bends, directions = np.linalg.eigh((hessian + hessian.T) / 2 / units / units[:, None])
    directions = axes[:, inner] @ (directions / units[:, None])
    firm = bends > SINGULAR * (1 if landscape.eps < 1e-10 else 100)
    root, flat = directions[:, firm] / np.sqrt(bends[firm]), directions[:, ~firm]
    if flat.size:
        root, flat = _with_ridges(landscape, point, root, flat)

    gain = max(np.sum((point.gradient @ root) ** 2) / 2, -rises.min(initial=0))
    if gain > 0.05 or bends.min(initial=0) < -0.01:
        notify(
            "The model is not at a maximum for these data, so its standard errors are unreliable. "
            "Fit it to convergence, and pass the same data here."
        )
    return Curvature(steps, at_limit, root, np.hstack([flat, axes[:, unseen]]))
