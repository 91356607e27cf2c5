"""From the distributions of a semi-Markov model's durations to tables, and back in the M-step."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .data import Stretch
from .domains import is_checking
from .emissions import Emissions
from .logspace import finite, log
from .registry import peek, to_numpy

MAX_TABULATED = 2**28  # values in all, when durations depend on controls
MAX_IMPUTED = 2**22  # the longest that a stay which was cut short is taken to be


def check_changes(trans: Array) -> None:
    values = peek(trans)
    if values is not None and is_checking():
        for index in np.argwhere(np.linalg.diagonal(values) > 0)[:1]:
            raise ValueError(
                f"trans[{index[-1]}, {index[-1]}] is {values[(*index, index[-1])]}, but in a "
                "semi-Markov model the diagonal must be zero: dur_dists say how long states stay. "
                "In SoftmaxTransitions, give it a bias of -inf."
            )


def check_counts(dur_dists: Sequence[Any]) -> None:
    for i, dist in enumerate(dur_dists):
        if getattr(dist, "discrete", True) is False or getattr(dist, "step_shape", ()) != ():
            raise TypeError(
                f"dur_dists[{i}] is {dist!r}, but it must be a distribution of whole numbers from "
                "0 up, such as hk.Poisson(3): that of a stay's length minus one."
            )


def n_scored(n_lengths: int) -> int:
    """Far enough past the longest stay for a light tail to be summed to full accuracy."""
    return 4 * n_lengths + 1024


def _log_probabilities(backend: Backend, dur_dists: Sequence[Any], size: int) -> Array:
    check_counts(dur_dists)
    names = [f"dur_dists[{i}]" for i in range(len(dur_dists))]
    lengths = Stretch(backend.asarray(np.arange(size)), None, False)
    return backend.floats(Emissions(backend, dur_dists, names).table(lengths))


def tabulate_stays(backend: Backend, dur_dists: Sequence[Any], n_lengths: int) -> Arrays:
    """(N, `n_lengths`): the log-probabilities of exactly each length, and of at least that.

    Tails are summed from the far end, since one minus a running sum would lose them.
    """
    size = n_scored(n_lengths)
    table = _log_probabilities(backend, dur_dists, size)
    exactly, at_least = backend.compile(_with_tails)(backend, n_lengths, (table,))
    totals = peek(at_least[:, 0])
    if totals is not None and is_checking():
        for i in np.flatnonzero(~(totals < 1e-4))[:1]:
            raise ValueError(
                f"The probabilities that dur_dists[{i}] gives to 0, 1, 2 and so on sum to "
                f"{np.exp(totals[i]):.6g}, but they can sum to no more than 1."
            )
    return exactly, at_least


def _log_total(backend: Backend, logs: Array) -> Array:
    top = finite(backend.xp, backend.xp.max(logs, axis=1))
    return log(backend.xp, backend.xp.sum(backend.exp(logs - top[:, None]), axis=1)) + top


def _with_tails(backend: Backend, n_lengths: int, arrays: Arrays) -> Arrays:
    xp, (table,) = backend.xp, arrays
    exactly, tail = table[:, :n_lengths], _log_total(backend, table[:, n_lengths:])
    beyond = -xp.expm1(_log_total(backend, xp.concat([exactly, tail[:, None]], axis=1)))
    # What is left over is rounding, unless it is large or the tail is still heavy where it stops.
    eps = float(np.finfo(backend.precision).eps)
    heavy = (beyond > 500 * eps) & (1e3 * table.shape[1] * xp.exp(table[:, -1]) > beyond)
    beyond = log(xp, xp.where(heavy | (beyond > 64 * eps**0.5), beyond, 0.0))
    terms = xp.concat([exactly, tail[:, None], beyond[:, None]], axis=1)
    return exactly, backend.log_tail_sums(terms)[:, :n_lengths]


def complete_counts(
    backend: Backend, dur_dists: Sequence[Any], whole: Array, cut: Array, log_at_least: Array
) -> Array:
    """(K, N) stays by length, with each that was cut short spread over what it could have been."""
    whole, cut, log_at_least = (to_numpy(a).astype(float) for a in (whole, cut, log_at_least))
    used = np.flatnonzero((whole + cut).any(axis=0)).max(initial=0) + 1
    whole, cut, size = whole[:, :used], cut[:, :used], n_scored(int(used))
    rates = np.where(cut > 0, np.log(cut) - log_at_least[:, :used], -inf)
    rates = np.logaddexp.accumulate(rates, axis=1)
    while True:
        padding = ((0, 0), (0, size - used))
        table = to_numpy(_log_probabilities(backend, dur_dists, size))
        spread = np.exp(table + np.pad(rates, padding, "edge"))
        lacking = cut.sum(axis=1) - spread.sum(axis=1)
        rounding = 1e3 * np.finfo(backend.precision).eps * cut.sum(axis=1)
        if (lacking <= rounding).all() or size * 4 > MAX_IMPUTED:
            break
        size *= 4
    counts = spread + np.pad(whole, padding)
    matter = (counts > 1e-20 * counts.sum(axis=1, keepdims=True)).any(axis=0)
    return counts[:, : np.flatnonzero(matter).max(initial=0) + 1].T
