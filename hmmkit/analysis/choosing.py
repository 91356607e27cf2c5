"""Comparing numbers of states."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..distributions import Normal
from ..errors import CollapseWarning, gathering_notices, held_notices, notify
from ..fit import Fit
from ..formatting import tabulate
from ..known_states import read_known
from ..quoting import quote
from ..registry import public
from ..selection import running_on
from .held_out import Split
from .search import as_n_states, as_scored, fit_hmm, read_data, require_room_to_search
from .starts import SYMBOLIC
from .summary import information_criteria

MAX_CANDIDATES = 100


class Candidate(NamedTuple):
    n_states: int
    n_parameters: int
    loglikelihood: float
    aic: float
    bic: float
    held_out: float  # the log-likelihood of the ends of the sequences, under a fit to the rest
    converged: bool


class Comparison:
    def __init__(self, rows: list[Candidate], fits: Mapping[int, Fit]) -> None:
        self.rows, self.fits = rows, fits

    def best(self, criterion: str = "bic") -> Fit:
        """The fit to all the data that does best by "aic", "bic" or "held_out"."""
        if criterion not in ("aic", "bic", "held_out"):
            raise ValueError(
                f'criterion must be "aic", "bic" or "held_out", not {quote(criterion)}.'
            )
        losses = np.array([getattr(row, criterion) for row in self.rows])
        losses = -losses if criterion == "held_out" else losses
        if not np.isfinite(losses).any():
            raise ValueError(
                "Nothing was held out, or no fit to the rest gives it any probability."
            )
        return self.fits[self.rows[int(np.nanargmin(losses))].n_states]

    def __repr__(self) -> str:
        return tabulate(Candidate._fields, self.rows, "{:.3f}")


def _read_counts(n_states: Any) -> list[int]:
    """No more is read than is allowed, since an iterator may have no end."""
    listed = [*islice(n_states, MAX_CANDIDATES + 1)] if isinstance(n_states, Iterable) else []
    if not listed:
        raise ValueError("n_states must list the numbers to compare, such as range(1, 5).")
    if len(listed) > MAX_CANDIDATES:
        raise ValueError(
            f"n_states can list at most {MAX_CANDIDATES} numbers, since each takes two searches. "
            "Compare a coarser range first, or use hk.fit_hdp_hmm."
        )
    return [*dict.fromkeys(map(as_n_states, listed))]


def _fit_rest(split: Split, n_states: int, family: Any, options: Mapping[str, Any]) -> Fit:
    with held_notices() as notices:  # they are about a model that the caller never sees
        fit = fit_hmm(n_states=n_states, family=family, **split.rest, **options)
    if CollapseWarning in notices.values():
        notify(
            f"With n_states={n_states}, a spread collapsed in the fit to the steps that were not "
            "held out, so held_out depends on its floor.",
            CollapseWarning,
        )
    return fit


@public
def compare_states(
    obs_seq: Any,
    n_states: Iterable[int],
    family: Any = Normal,
    *,
    seq_ends: Any = None,
    control_seq: Any = None,
    state_seq: Any = None,
    held_out: float = 0.2,
    **options: Any,
) -> Comparison:
    """Run `fit_hmm`, with these `options`, for each of several numbers of states.

    Each is also fitted without the last share `held_out` of every sequence, and scored on that.
    A step that any such fit cannot produce is left out of every score, with a `FitWarning`.
    """
    counts = _read_counts(n_states)
    if not 0 <= held_out < 1:
        raise ValueError(f"held_out must be a share from 0 to below 1, not {quote(held_out)}.")
    data, dist = read_data(obs_seq, family, control_seq, seq_ends)
    require_room_to_search(data, dist, max(counts), 1)
    scored, known = as_scored(data, dist), read_known(state_seq, data.n_steps, min(counts))
    given = {"seq_ends": data.seq_ends, "control_seq": data.control_seq, "state_seq": known}

    rows = []
    with gathering_notices(), running_on(data.backend):
        fits = {n: fit_hmm(data.obs_seq, n, dist, **given, **options) for n in counts}
        split, scores = Split(scored, held_out, known, obs_seq), [np.nan] * len(counts)
        if split.held.any():
            # Only the alphabet may come from all the data.
            family = dist if isinstance(dist, SYMBOLIC) else family
            scores = split.scores([_fit_rest(split, count, family, options) for count in counts])
        for (count, fit), score in zip(fits.items(), scores):
            loglikelihood = float(fit.loglikelihood)
            size, _, aic, bic = information_criteria(fit, loglikelihood, scored)
            rows.append(Candidate(count, size, loglikelihood, aic, bic, score, fit.converged))
    return Comparison(rows, fits)
