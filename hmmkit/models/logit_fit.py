"""The M-step for softmax transitions: each row is a multinomial regression."""

from math import inf

import numpy as np

from ..backend import Array
from ..data import spans
from ..selection import default_backend

MAX_NEWTON_STEPS = 4  # in each M-step; the first gains nearly all that there is


class MoveRegression:
    """On the (T, P) covariates of the moves into each step, which it standardises."""

    sums: Array  # the total of `tally` over an E-step

    def __init__(self, x: Array, n_states: int) -> None:
        columns = np.array(x.T, float, order="C")
        self.center, self.unit = columns.mean(axis=1), columns.std(axis=1)
        self.unit[self.unit <= 1e-14 * abs(self.center)] = inf  # a constant is one more bias
        standardised = (columns - self.center[:, None]) / self.unit[:, None]
        self.design = np.vstack([np.ones(len(x)), standardised])
        self.reach, self.pairs = abs(self.design).max(axis=1), np.triu_indices(len(self.design))
        self.leaving = np.zeros((n_states, len(x)))

    def tally(self, steps: Array, counts: Array, _: Array = None) -> Array:
        self.leaving[:, steps] = np.einsum("tij->it", counts)
        sums = self.design.take(steps, 1) @ counts.reshape(len(steps), -1)
        return sums.reshape(-1, *counts.shape[1:])

    def improved(self, bias: Array, weights: Array) -> tuple[Array, Array]:
        center, unit = self.center, self.unit[:, None, None]
        at_center = bias + np.einsum("p,pij->ij", center, weights)
        start = np.vstack([at_center[None], weights * np.where(unit < inf, unit, 0)])
        change = np.stack([self._fit_row(i, start[:, i]) for i in range(len(bias))], axis=1)
        slopes = change[1:] / unit
        return bias + change[0] - np.einsum("p,pij->ij", center, slopes), weights + slopes

    def _log_totals(self, leaving: Array, point: Array) -> tuple[float, Array, Array]:
        """Their weighted sum, with its first and second derivatives in `point`, (P, targets)."""
        host, (firsts, seconds), (size, n_targets) = default_backend(), self.pairs, point.shape
        value, chances, products = 0.0, 0.0, 0.0
        for block in spans(len(leaving), 2**16 // max(n_targets, len(firsts)) + 256):
            x, w = self.design[:, block], leaving[block]
            each, log_totals = host.softmax(point[:1], point[1:].T[None], x[1:])
            weights = (x * w)[firsts] * x[seconds]
            value += w @ log_totals[0]
            chances += host.inner_sums(weights, each[0])
            products -= host.outer_sums(each[0], weights, np.zeros((len(firsts), n_targets)))
        np.einsum("qjj->qj", products)[...] += chances
        bends = np.empty((size, n_targets) * 2)
        bends[firsts, :, seconds] = bends[seconds, :, firsts] = products
        return value, np.asarray(chances)[:size], bends

    def _fit_row(self, own: int, start: Array) -> Array:
        """The change in its (covariate, target) coefficients, by Newton's method with halving."""
        allowed, leaving = np.flatnonzero(start[0] > -inf), self.leaving[own]
        moved = np.flatnonzero(allowed != own) if own in allowed else np.arange(1, len(allowed))
        sums, point, size = self.sums[:, own, allowed], start[:, allowed], len(start) * len(moved)
        change, total, found = np.zeros(start.shape), leaving.sum(), None
        for _ in range(MAX_NEWTON_STEPS if size and total > 1e-250 else 0):
            value, expected, bends = found or self._log_totals(leaving, point)
            slopes, bends = (sums - expected)[:, moved].ravel(), bends[:, moved][..., moved]
            solved = np.linalg.solve(bends.reshape(size, -1) + 1e-12 * total * np.eye(size), slopes)
            step, found = np.zeros(point.shape), None
            step[:, moved] = solved.reshape(len(start), -1) / max(abs(solved).max() / 10, 1)
            while (self.reach @ abs(step)).max() > 0.25:  # a shorter step is sure to gain
                found = self._log_totals(leaving, point + step)
                if not np.vdot(sums, step) - (found[0] - value) < -1e-13 * total:
                    break
                step, found = step / 2, None
            point, change[:, allowed] = point + step, change[:, allowed] + step
            if slopes @ solved < 1e-6 * total:
                break
        return change
