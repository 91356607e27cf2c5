"""The covariance of estimates, from the curvature of the objective at its optimum."""

from typing import NamedTuple

import numpy as np

from ..backend import Array
from ..errors import notify
from ..optimization.landscape import Landscape
from ..optimization.parameters import Parameters

LEVEL = 1e-3  # a parameter that can go to its limit and lose less than this is at that limit
SINGULAR = 1e-5  # an eigenvalue of the information, scaled to a unit diagonal


class Curvature(NamedTuple):
    """Over the numbers of a `Parameters`."""

    steps: Array  # short ones, for differences
    at_limit: Array
    root: Array  # (numbers, directions): the covariance is `root @ root.T`
    flat: Array  # likewise, the directions that the data do not determine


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
    inner = np.flatnonzero(moved & ~level.any(axis=1))

    steps = scales * (1e-3 if landscape.eps < 1e-10 else 0.1)
    hessian = np.zeros((len(inner), len(inner)))
    for row, k in enumerate(inner.tolist()):
        below, above = (landscape.at(x + sign * steps[k] * axes[k]) for sign in (-1, 1))
        if below is not None and above is not None:
            hessian[row] = (above.gradient - below.gradient)[inner] / (above.x[k] - below.x[k])
    units = np.sqrt(np.where(hessian.diagonal() != 0, abs(hessian.diagonal()), 1))
    bends, directions = np.linalg.eigh((hessian + hessian.T) / 2 / units / units[:, None])
    directions = axes[:, inner] @ (directions / units[:, None])
    firm = bends > SINGULAR * (1 if landscape.eps < 1e-10 else 100)
    root = directions[:, firm] / np.sqrt(bends[firm])

    gain = max(np.sum((point.gradient @ root) ** 2) / 2, -rises.min(initial=0))
    if gain > 0.05 or bends.min(initial=0) < -0.01:
        notify(
            "The model is not at a maximum for these data, so its standard errors are unreliable. "
            "Fit it to convergence, and pass the same data here."
        )
    return Curvature(steps, at_limit, root, np.hstack([directions[:, ~firm], axes[:, unseen]]))
