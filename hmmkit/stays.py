"""From the distributions of a semi-Markov model's durations to tables, and back in the M-step."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import inf
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .data import Sequences, Stretch
from .domains import is_checking
from .emissions import Emissions
from .quoting import quote
from .registry import peek, to_numpy
from .selection import doubled
from .stay_tails import Tails, gives_counts, parts_of

MAX_TABULATED = 2**28  # values in all, when durations depend on controls
MAX_IMPUTED = 2**22  # the most rows in a table of counts that has one for every length


def diagonal_rounding(values: Array) -> float:
    """The most that rounding leaves on a diagonal. Singles may have been cast to doubles since."""
    is_single = np.array_equal(values, values.astype(np.float32))
    return 64 * float(np.finfo(np.float32 if is_single else np.float64).eps)


def check_changes(trans: Array) -> None:
    """A diagonal that is only rounding may stay, since the recursions do not read it."""
    values = peek(trans)
    if values is not None and is_checking() and (diagonal := np.linalg.diagonal(values)).any():
        for index in np.argwhere(diagonal > diagonal_rounding(diagonal))[:1]:
            raise ValueError(
                f"trans[{index[-1]}, {index[-1]}] is {values[(*index, index[-1])]}, but in a "
                "semi-Markov model the diagonal must be zero: dur_dists say how long states stay. "
                "In SoftmaxTransitions, give it a bias of -inf."
            )


def check_counts(dur_dists: Sequence[Any]) -> None:
    for i, dist in enumerate(dur_dists):
        is_scalar = getattr(dist, "step_shape", ()) == ()
        if getattr(dist, "discrete", True) is False or not (is_scalar and gives_counts(dist)):
            raise TypeError(
                f"dur_dists[{i}] is {quote(dist)}, but it must be a distribution of whole numbers "
                "from 0 up, such as hk.Poisson(3): that of a stay's length minus one."
            )


def n_scored(n_lengths: int) -> int:
    """Far enough past the longest stay for a light tail to be summed to full accuracy."""
    return 4 * n_lengths + 256


def _names(dur_dists: Sequence[Any]) -> list[str]:
    return [f"dur_dists[{i}]" for i in range(len(dur_dists))]


def _precise(backend: Backend) -> Backend:
    """Tails are long sums and small differences, which float32 would spoil."""
    has_doubles = backend.on_cpu and backend.within_reach("float64") == "float64"
    return backend.in_doubles() if has_doubles else backend


class _Durations:
    """`tails` has a row for each part of each state's distribution."""

    def __init__(
        self, backend: Backend, dur_dists: Sequence[Any], size: int, to_impute: bool
    ) -> None:
        check_counts(dur_dists)
        self.backend, names = backend, _names(dur_dists)
        self.parts = [parts_of(backend, *named) for named in zip(dur_dists, names)]
        _, dists, part_names = zip(*(part for parts in self.parts for part in parts))
        self.is_mixed = len(dists) > len(names) or [*part_names] != names
        if self.is_mixed:
            Emissions(backend, dur_dists, names)  # which checks the mixtures' weights
        self.tails = Tails(backend, dists, part_names, size, to_impute)

    def by_state(self, logs: Array) -> Array:
        """Mix the rows of log-probabilities."""
        backend, xp, rows, first = self.backend, self.backend.xp, [], 0
        if not self.is_mixed:
            return logs
        for parts in self.parts:
            own, first = logs[first : first + len(parts), :], first + len(parts)
            chances = xp.stack([xp.reshape(backend.floats(part[0]), (1,)) for part in parts])
            rows.append(backend.blend(own[None, ...], chances[None, ...]))
        return xp.concat(rows)


def tabulate_stays(backend: Backend, dur_dists: Sequence[Any], n_lengths: int) -> Arrays:
    """(N, `n_lengths`): the log-probabilities of exactly each length, and of at least that.

    Tails are summed from the far end, since one minus a running sum would lose them.
    """
    precise = _precise(backend)
    with doubled() if precise is not backend else nullcontext():
        durations = _Durations(precise, dur_dists, n_scored(n_lengths), to_impute=False)
    beyond = durations.tails.log_beyond(n_lengths)[:, None]
    terms = durations.by_state(
        backend.xp.concat([durations.tails.table[:, :n_lengths], beyond], axis=1)
    )
    (at_least,) = precise.compile(_at_least)(precise, None, (terms,))
    totals = peek(at_least[:, 0])
    if totals is not None and is_checking():
        for i in np.flatnonzero(~(totals < 1e-4))[:1]:
            raise ValueError(
                f"The probabilities that dur_dists[{i}] gives to 0, 1, 2 and so on sum to "
                f"{np.exp(totals[i]):.6g}, but they can sum to no more than 1."
            )
    return backend.floats(terms[:, :-1]), backend.floats(at_least[:, :-1])


def _at_least(backend: Backend, _: None, arrays: Arrays) -> Arrays:
    return (backend.log_tail_sums(arrays[0]),)


def spread_counts(
    backend: Backend, dur_dists: Sequence[Any], whole: Array, cut: Array, size: int = 0
) -> tuple[Array, Array]:
    """From (N, D) stays that ended and that were cut short, to K lengths and (K, N) stays.

    Those cut short are spread over what they could have been. The first `size` lengths, or more,
    are consecutive, and each later one also stands for its neighbours.
    """
    whole, cut = (to_numpy(counts).astype(float) for counts in (whole, cut))
    used, precise = (
        int(np.flatnonzero((whole + cut).any(axis=0)).max(initial=0)) + 1,
        _precise(backend),
    )
    with doubled() if precise is not backend else nullcontext():
        durations = _Durations(precise, dur_dists, max(n_scored(used), size), to_impute=True)
    grid = durations.tails.grid
    masses = to_numpy(durations.by_state(durations.tails.table)) + grid.log_weights
    at_least = np.logaddexp.accumulate(masses[:, ::-1], axis=1)[:, : -used - 1 : -1]
    rates = np.where(at_least > -inf, np.log(cut[:, :used]) - at_least, -inf)
    padding = ((0, 0), (0, masses.shape[1] - used))
    counts = np.exp(masses + np.pad(np.logaddexp.accumulate(rates, axis=1), padding, "edge"))
    counts[:, :used] += whole[:, :used]
    kept = np.flatnonzero(counts.any(axis=0)).max(initial=0) + 1
    return grid.lengths[:kept], counts[:, :kept].T


def _that_matter(counts: Array) -> int:
    """How many rows, from the first."""
    return int(np.flatnonzero((counts > 1e-20 * counts.sum(axis=0)).any(axis=1)).max(initial=0)) + 1


def complete_counts(backend: Backend, dur_dists: Sequence[Any], whole: Array, cut: Array) -> Array:
    """Like `spread_counts`, with a row for every length."""
    lengths, counts = spread_counts(backend, dur_dists, whole, cut)
    n_rows = _that_matter(counts)
    size = min(int(lengths[n_rows - 1]) + 1, MAX_IMPUTED)
    if size > n_rows:
        counts = spread_counts(backend, dur_dists, whole, cut, size)[1]
    return counts[:size]


def pack_counts(whole: Array, cut: Array) -> Array:
    """(lengths, 2 N), from those of an E-step with one law. Such tables add up."""
    counts = np.concatenate([to_numpy(whole)[0], to_numpy(cut)[0]], dtype=float).T
    return counts[: np.flatnonzero(counts.any(axis=1)).max(initial=0) + 1]


def fit_durations_(backend: Backend, dur_dists: Sequence[Any], packed: Array) -> None:
    with backend.computing():
        whole, cut = np.split(to_numpy(packed).T, 2)
        lengths, counts = spread_counts(backend, dur_dists, whole, cut)
        lengths = lengths[: _that_matter(counts)]
        data = Sequences(backend, lengths if lengths[-1] < 2**31 else lengths.astype(float))
        weights = backend.asarray(counts[: len(lengths)])
        Emissions(backend, dur_dists, _names(dur_dists)).fit_(data, weights)


def duration_gradient_(
    backend: Backend, dur_dists: Sequence[Any], whole: Array, cut: Array, gradients: Sequence[Any]
) -> None:
    """Of hmmkit's own distributions, on NumPy, into `gradients`, which are shaped like them."""
    lengths, counts = spread_counts(backend, dur_dists, whole[0], cut[0])
    stretch = Stretch(lengths.astype(float), None, False)
    Emissions(_precise(backend), dur_dists).gradient_(stretch, counts.T, gradients)
