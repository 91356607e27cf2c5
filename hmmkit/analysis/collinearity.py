"""Coefficients that repeat one another, as a full set of indicators does an intercept."""

from typing import Any

import numpy as np

from ..backend import Array
from ..data import Sequences
from ..fit import Fit
from ..models import SoftmaxTransitions
from ..models.regression import Regression
from ..prepared import is_ready_made
from ..registry import to_numpy

SINGULAR = 1e-11  # a singular value, where each column has length 1


def _rank(matrix: Array) -> int:
    lengths = np.linalg.norm(matrix, axis=0)
    return int(np.linalg.matrix_rank(matrix / np.where(lengths > 0, lengths, 1), SINGULAR))


def _root(controls: Array) -> Array:
    """A small matrix whose columns depend on each other as do the ones and the controls."""
    rows = to_numpy(controls).reshape(len(controls), -1).astype(np.float64)
    rows = rows[np.isfinite(rows).all(axis=1)]
    return np.linalg.qr(np.column_stack([np.ones(len(rows)), rows]), mode="r")


def _coefficients(hmm: Any) -> tuple[list[Array], list[Array]]:
    """Those of the moves and those of the means, as (1 + K, predictors) with intercepts first."""
    moves, trans = [], hmm.trans
    if isinstance(trans, SoftmaxTransitions):
        bias, weights = to_numpy(trans.bias), to_numpy(trans.weights)
        logits = np.concatenate([np.where(bias > -np.inf, bias, 0)[None], weights])
        moves.append(logits.reshape(len(logits), -1))
    regressions = (dist for dist in hmm.dists if isinstance(dist, Regression))
    lines = (map(to_numpy, (getattr(dist, "intercept", 0.0), dist.coeffs)) for dist in regressions)
    return moves, [np.append(*line)[:, None] for line in lines]


def n_repeated(fit: Fit, data: Sequences) -> int:
    """How many of the fit's free coefficients add nothing to the others, under these controls."""
    is_known = fit.params is None and is_ready_made(fit.hmm)
    if data.control_seq is None or not is_known or not any(_coefficients(fit.hmm)):
        return 0
    roots = _root(data.controls_into(np.arange(data.n_steps))), _root(data.controls_at(slice(None)))
    if all(_rank(root) == root.shape[1] for root in roots):
        return 0
    parameters = fit.parameters

    def coefficients(x: Array) -> list[tuple[Array, Array]]:
        kinds = zip(roots, _coefficients(parameters.build(*parameters.values(x))))
        return [(root, block) for root, blocks in kinds for block in blocks]

    # They are linear in the free numbers, so a unit step from zero gives their exact slopes.
    origin, slopes = np.where(parameters.linked, parameters.start, 0), []
    before = coefficients(origin)
    for k in np.flatnonzero(~parameters.linked & ~parameters.redundant):
        after = coefficients(origin + (np.arange(len(origin)) == k))
        changes = [(root, new - old) for (root, new), (_, old) in zip(after, before)]
        if any(change.any() for _, change in changes):
            slopes.append(np.concatenate([(root @ change).ravel() for root, change in changes]))
    return len(slopes) - _rank(np.transpose(slopes)) if slopes else 0
