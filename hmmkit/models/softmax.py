"""Transitions that are a softmax of covariates."""

from typing import Any, ClassVar

import numpy as np

from ..backend import Array
from ..data import Sequences, as_array
from ..domains import LOGITS, REAL
from ..formatting import show
from ..memory import FEWER_CONTROLS, require_room
from ..optimization.parameters import as_floats
from ..registry import public, register, to_numpy
from ..selection import default_backend, following
from .abstract import ForwardBackward
from .logit_fit import MoveRegression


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

    @staticmethod
    def held_entries(bias: Array, weights: Array) -> tuple[Array, Array]:
        """Those that a fit leaves: of forbidden moves, and of the move that a row is measured
        against, which is its stay or else its first.
        """
        allowed = bias > -np.inf
        references = np.where(allowed.diagonal(), np.arange(len(bias)), allowed.argmax(axis=1))
        held = ~allowed | (np.arange(len(bias)) == references[:, None])
        return held, np.broadcast_to(held, weights.shape)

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
            slopes = xp.permute_dims(weights, (1, 2, 0))
            chances = backend.softmax(bias, slopes, backend.columns(controls))[0]
        return xp.permute_dims(chances, (2, 0, 1))

    def gradient(self, control_seq: Array, counts: Array) -> Array:
        """For `bias` and then each of `weights`, from NumPy's (steps, N, N) counts of moves."""
        x, chances = self._covariates(control_seq), to_numpy(self.matrices(control_seq))
        design, host = np.vstack([np.ones(len(x)), x.T]), default_backend()
        rows = zip(np.einsum("tij->it", counts, order="C"), chances.transpose(1, 2, 0))
        expected = [host.inner_sums(design * leaving, row) for leaving, row in rows]
        return np.tensordot(design, counts, 1) - np.stack(expected, axis=1)

    def regression(self, data: Sequences) -> MoveRegression:
        controls = data.controls_into(np.arange(data.n_steps))
        return MoveRegression(to_numpy(self._covariates(controls)), self.shape[0])

    def fit_(self, fb: ForwardBackward, data: Sequences) -> None:
        regression = fb._regression
        if regression is None:
            regression = self.regression(data)
            regression.sums = fb.sum_over_moves(regression.tally)
        before = (to_numpy(array).astype(float) for array in (self.bias, self.weights))
        self.bias, self.weights = map(data.backend.asarray, regression.improved(*before))

    def __repr__(self) -> str:
        return show("SoftmaxTransitions", vars(self))
