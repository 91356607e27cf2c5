"""Columns with too few values to fit, in all the data or in the steps of one state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .backend import Array
from .data import Sequences
from .errors import notify
from .objects import is_absent, is_frame
from .prepared import PreparedModel
from .problem import Problem
from .registry import to_numpy
from .trellis import Steps

MAX_LISTED = 5
TOO_FEW, BUSY = 1.5, 5.0  # expected steps: one value has no spread, in a state that is in real use


def listed(items: Any) -> str:
    """The first few, for a message."""
    more = f" and {len(items) - MAX_LISTED:,} more" * (len(items) > MAX_LISTED)
    return ", ".join(map(str, items[:MAX_LISTED])) + more


def name_columns(marked: Array, obs_seq: Any) -> str:
    """The subject and verb of a message. A frame's columns go by their labels."""
    labels = [*obs_seq.columns] if is_frame(obs_seq) else range(len(marked))
    names = listed([repr(labels[d]) for d in np.flatnonzero(marked)])
    return (
        f"Columns {names} of obs_seq are" if marked.sum() > 1 else f"Column {names} of obs_seq is"
    )


def observed(values: Array) -> Array:
    """(T, D): which values are present. An object is one value."""
    if values.dtype == object:
        return np.array([[not is_absent(value)] for value in values])
    return ~np.isnan(values).reshape(len(values), -1)


def require_columns(values: Array, obs_seq: Any) -> None:
    """For a fit with no guess, which could only make up the parameters of an empty column."""
    empty = ~observed(values).any(axis=0)
    if empty.all():
        raise ValueError("Every value in obs_seq is missing.")
    if empty.any():
        raise ValueError(
            f"{name_columns(empty, obs_seq)} missing at every step. A column with no values "
            "cannot be fitted, so leave it out."
        )


def _report_columns(counts: Array, obs_seq: Any) -> None:
    for count, how in ((0, "missing at every step"), (1, "observed at only one step")):
        if (counts == count).any() and counts.max() > count:
            notify(
                f"{name_columns(counts == count, obs_seq)} {how}, so the parameters for such a "
                "column are no estimates. Leave it out."
            )


def report_weighted_columns(data: Sequences, weights: Array, obs_seq: Any) -> None:
    """Warn about the fit of one distribution. `obs_seq` is as it was given."""
    if data.whole.has_gaps and data.values is not None:
        _report_columns(observed(data.values)[to_numpy(weights) > 0].sum(axis=0), obs_seq)


def _tally(values: Array, *_: Any) -> Array:
    return observed(to_numpy(values)).sum(axis=0)


def _tally_by_state(problem: Problem) -> Array:
    """(N, D): the expected number of values of each column in each state."""

    def tally(steps: Steps, gamma: Array) -> Array:
        return to_numpy(gamma) @ observed(problem.data.values[steps]).astype(float)

    trellis = problem.trellis._replace(wants_gradient=False)
    return to_numpy(problem.recursions.expect(trellis, tally).statistics)


def report_columns(
    data: Any, run: Callable[[Callable[[Problem], Array]], Array], obs_seq: Any
) -> None:
    """Warn about the fit of a model. `run` does a job on all of `data`, under that model."""
    if isinstance(data, Sequences) and not data.whole.has_gaps:
        return
    counts: Array = sum(data.scan(_tally))
    _report_columns(counts, obs_seq)
    if counts.min() == data.n_steps or len(counts) == 1:
        return
    for state, own in enumerate(run(_tally_by_state)):
        rare = (own < TOO_FEW) & (counts > 1)
        if rare.any() and own.max() > BUSY:
            notify(
                f"{name_columns(rare, obs_seq)} observed at most once in state {state}, so that "
                "state's parameters for such a column are no estimates."
            )


def report_fitted_columns(data: Sequences, hmm: Any, obs_seq: Any) -> None:
    """The same, for data in memory."""

    def run(job: Callable[[Problem], Array]) -> Array:
        with data.backend.computing(), data.backend.untracked()():
            return job(Problem(PreparedModel(data.backend, hmm, data.control_seq), data))

    report_columns(data, run, obs_seq)
