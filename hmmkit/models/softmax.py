"""Transitions that are a softmax of covariates."""

from math import inf
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..data import Sequences, as_array, spans
from ..domains import LOGITS, REAL
from ..formatting import show
from ..memory import FEWER_CONTROLS, require_room
from ..optimization.parameters import as_floats
from ..registry import public, register, to_numpy
from ..selection import default_backend, following
from .abstract import ForwardBackward

MAX_NEWTON_STEPS = 4  # in each M-step; the first gains nearly all that there is


def _softmax(backend: Backend, logits: Array) -> tuple[Array, Array, Array]:
    """Over the last axis but one, with the largest logit and the sum. Steps come last."""
    xp = backend.xp
    top = xp.max(logits, axis=-2, keepdims=True)
    weights = backend.exp(logits - top)
    totals = xp.sum(weights, axis=-2, keepdims=True)
    return weights / totals, top, totals


@register
class SoftmaxTransitions:
    """Under covariates u, row i is the softmax over j of `bias[i, j] + u @ weights[:, i, j]`.

    It stands for `trans` in any ready-made model but `PeriodicHMM`. Fitting leaves the diagonals as
    they are, for the other entries to be measured against. A bias of -inf forbids a move.
    """

    constraints: ClassVar[dict[str, str]] = {"bias": "logits", "weights": "logits"}

    @public
    def __init__(self, bias: Any, weights: Any) -> None:
        self.bias = LOGITS.accept(bias, "SoftmaxTransitions's bias")
        self.weights = weights = REAL.accept(weights, "SoftmaxTransitions's weights", extra_axes=3)
        if tuple(np.shape(self.weights)[1:]) != self.shape:
            raise ValueError(
                f"SoftmaxTransitions's weights has shape {tuple(np.shape(weights))}, but it must "
                f"hold a matrix shaped like bias, {self.shape}, for each covariate."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        """An edit may take any form that the constructor does."""
        value = as_floats(value) if isinstance(value, list | tuple) else value
        one_covariate = name == "weights" and getattr(value, "ndim", 0) == 2
        super().__setattr__(name, value[None, ...] if one_covariate else value)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.bias.shape)

    def _covariates(self, control_seq: Any) -> Array:
        n_covariates = self.weights.shape[0]
        if control_seq is None:
            raise TypeError("SoftmaxTransitions needs covariates. Pass them as control_seq.")
        controls = as_array(control_seq, "control_seq")
        controls = controls[:, None] if controls.ndim == 1 else controls
        if tuple(controls.shape[1:]) != (n_covariates,):
            raise ValueError(
                f"Each step of control_seq has shape {tuple(controls.shape[1:])}, but "
                f"SoftmaxTransitions has weights for {n_covariates} covariates."
            )
        return controls

    def matrices(self, control_seq: Any) -> Array:
        """(steps, N, N), or (N, N) for a control that is one number."""
        if getattr(control_seq, "ndim", 1) == 0:
            return self.matrices(control_seq[None])[0, ...]
        controls = self._covariates(control_seq)
        require_room("The transition matrices", (controls.shape[0], *self.shape), FEWER_CONTROLS)
        backend = following(self, controls)
        xp, (bias, weights) = backend.xp, map(backend.floats, (self.bias, self.weights))
        with backend.computing():
            slopes = xp.reshape(weights, (weights.shape[0], -1)).T @ backend.floats(controls).T
            chances = _softmax(backend, xp.reshape(slopes, (*self.shape, -1)) + bias[..., None])[0]
        return xp.permute_dims(chances, (2, 0, 1))

    def gradient(self, control_seq: Array, counts: Array) -> Array:
        """For `bias` and then each of `weights`, from NumPy's (steps, N, N) counts of moves."""
        x, chances = self._covariates(control_seq), to_numpy(self.matrices(control_seq))
        surplus = counts - np.einsum("tij->ti", counts)[..., None] * chances
        return np.tensordot(np.c_[np.ones(len(x)), x].T, surplus, 1)

    def fit_(self, fb: ForwardBackward, data: Sequences) -> None:
        """Each row is a multinomial regression. Covariates are standardised while it is solved."""
        x = to_numpy(self._covariates(data.controls_into(np.arange(data.n_steps)))).astype(float)
        center, unit = x.mean(axis=0), x.std(axis=0)
        unit[unit <= 1e-14 * abs(center)] = inf  # a constant says no more than the bias
        design = np.vstack([np.ones(len(x)), ((x - center) / unit).T])
        leaving = np.zeros((self.shape[0], len(x)))

        def tally(steps: Array, counts: Array) -> Array:
            leaving[:, steps] = np.einsum("tij->it", counts)
            return design[:, steps] @ counts.reshape(len(steps), -1)

        sums = fb.sum_over_moves(tally).reshape(-1, *self.shape)
        bias, weights = (to_numpy(array).astype(float) for array in (self.bias, self.weights))
        scale = np.where(unit < inf, unit, 0)[:, None, None]
        start = np.vstack([(bias + np.tensordot(center, weights, 1))[None], weights * scale])
        rows = [
            _fit_row(design, leaving[i], sums[:, i], start[:, i], i) for i in range(self.shape[0])
        ]
        change = np.stack(rows, axis=1)
        slopes = change[1:] / unit[:, None, None]
        self.bias = data.backend.asarray(bias + change[0] - np.tensordot(center, slopes, 1))
        self.weights = data.backend.asarray(weights + slopes)

    def __repr__(self) -> str:
        return show("SoftmaxTransitions", vars(self))


def _fit_row(design: Array, leaving: Array, sums: Array, start: Array, own: int) -> Array:
    """The change in a row's (covariate, target) coefficients, by Newton's method with halving."""
    host, allowed = default_backend(), np.flatnonzero(start[0] > -inf)
    moved = np.flatnonzero(allowed != own) if own in allowed else np.arange(1, len(allowed))
    sums, point, size = sums[:, allowed], start[:, allowed], len(design) * len(moved)
    blocks = spans(len(leaving), 2**17 // max(size, 1))

    def evaluate(point: Array, derivatives: bool) -> tuple[float, Array, Array]:
        value, slopes = float(np.sum(sums * point)), sums[:, moved].copy()
        bends = np.zeros((len(design), len(moved)) * 2)
        for block in blocks:
            x, w = design[:, block], leaving[block]
            chances, top, totals = _softmax(host, point.T @ x)
            value -= w @ (top + np.log(totals))[0]
            if derivatives:
                products = (x[:, None] * chances[moved]).reshape(size, -1)
                weighted = products * w
                slopes -= weighted.sum(axis=1).reshape(slopes.shape)
                bends -= (weighted @ products.T).reshape(bends.shape)
                np.einsum("ajbj->ajb", bends)[...] += (weighted @ x.T).reshape(*slopes.shape, -1)
        return value, slopes.ravel(), bends.reshape(size, size)

    change, reach = np.zeros(start.shape), abs(design).max(axis=1)
    for _ in range(MAX_NEWTON_STEPS if size and leaving.sum() > 1e-250 else 0):
        value, slopes, bends = evaluate(point, True)
        ridge = 1e-12 * leaving.sum() * np.eye(size)
        step = np.zeros(point.shape)
        step[:, moved] = np.linalg.solve(bends + ridge, slopes).reshape(len(design), -1)
        expected, noise = slopes @ step[:, moved].ravel(), 1e-13 * leaving.sum()
        step /= max(abs(step).max() / 10, 1)
        # A step that moves no logit far is sure to gain.
        while (reach @ abs(step)).max() > 0.25 and evaluate(point + step, False)[0] < value - noise:
            step /= 2
        point, change[:, allowed] = point + step, change[:, allowed] + step
        if expected < 1e-6 * leaving.sum():
            break
    return change
