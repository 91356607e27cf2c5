"""Scoring the ends of sequences, under models that were fitted to the rest."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import distributions as families
from ..backend import Array
from ..data import Sequences
from ..distributions.compound import Compound
from ..e_step import score
from ..errors import notify
from ..fit import Fit
from ..optimization.parameters import simplexes
from ..problem import Problem, pose
from ..registry import to_numpy
from ..unobserved import listed, name_columns, observed

# The parameters with which a state can rule a value out, by reaching an end of their range.
CHANCES: dict[type, str] = {
    families.Bernoulli: "p",
    families.Binomial: "p",
    families.Categorical: "p",
    families.DiscreteNonParametric: "p",
    families.Geometric: "p",
    families.MixtureModel: "prior",
    families.Multinomial: "p",
    families.Poisson: "lam",
    families.ZeroInflated: "p",
}


def _floored_rows(rows: Array, floors: Array) -> Array:
    rows = np.maximum(rows, floors)
    return rows / rows.sum(axis=-1, keepdims=True)


def _floor_dists_(dists: Sequence[Any], sizes: Array) -> None:
    """Each state, of `sizes` steps, gets one draw's worth of the values that others have seen."""
    kind = type(dists[0])
    if issubclass(kind, Compound):
        for components in zip(*(dist.components for dist in dists)):
            _floor_dists_(components, sizes)
    if kind not in CHANCES:
        return
    values = np.array([to_numpy(getattr(dist, CHANCES[kind])) for dist in dists], float)
    pooled = np.minimum(np.average(values, axis=0, weights=sizes), 1)
    for dist, value, size in zip(dists, values, sizes):
        share = 1 / (size * float(getattr(dist, "n", 1)) + 1)
        low = 0 if kind is families.Geometric else share * pooled
        high = np.inf if kind is families.Poisson else 1 - share * (1 - pooled)
        floored = _floored_rows(value, low) if value.ndim else np.clip(value, low, high)
        setattr(dist, CHANCES[kind], floored)


class Split:
    """`training` is the observations with NaN for the last `share` of each sequence."""

    def __init__(self, data: Sequences, share: float, known: Array, obs_seq: Any) -> None:
        present, steps = observed(data.values), np.arange(data.n_steps)
        starts = np.append(0, data.seq_ends[:-1])
        stops = np.maximum.reduceat((steps + 1) * present.any(axis=1), starts)  # before any padding
        cuts = starts + np.maximum(np.floor((stops - starts) * (1 - share) + 1e-6), 1)
        self.hidden = steps >= np.repeat(cuts, data.seq_ends - starts)
        self.data, self.known = data, None if known is None else np.where(self.hidden, -1, known)
        self.values = data.values if data.values.dtype.kind in "fO" else 1.0 * data.values
        held = present & self.hidden[:, None]
        late = held.any(axis=0) & (present[~self.hidden].sum(axis=0) < 2)
        if late.any():
            notify(
                f"{name_columns(late, obs_seq)} observed at most once before the held-out steps, "
                "so held_out does not score such a column."
            )
        self.held = (held & ~late).reshape(self.values.shape)
        self.training = self._without(self.held)
        self._fitted = ~self.hidden | late.any()  # EM is slower with a tail of missing steps

    @property
    def rest(self) -> dict[str, Any]:
        """The data that a fit may see, as keyword arguments."""
        data, steps = self.data, np.flatnonzero(self._fitted)
        return {
            "obs_seq": self.training[steps],
            "control_seq": data.select(data.control_seq, steps),
            "state_seq": None if self.known is None else self.known[steps],
            "seq_ends": steps.searchsorted(data.seq_ends),
        }

    def _without(self, marked: Array) -> Array:
        values = self.values.copy()
        values[marked] = np.nan
        return values

    def _pose(self, hmm: Any, values: Array) -> Problem:
        problem = pose(hmm, values, self.data.control_seq, self.data.seq_ends)
        problem.data.known_states = self.known
        return problem

    def _smoothed(self, fit: Fit) -> Any:
        """Maximum likelihood gives no chance, or next to none, to a move that it has not seen.

        One such move would outweigh all other steps. The floors are below the share of anything
        that was seen once, and what the caller fixed stays as it is.
        """
        hmm, problem = copy.deepcopy(fit.hmm), self._pose(fit.hmm, self.training)
        gamma = to_numpy(problem.recursions.smooth(problem.trellis)[0])
        sizes = gamma[~self.hidden].sum(axis=0, dtype=float)
        hmm.trans = _floored_rows(to_numpy(hmm.trans), 1 / (len(sizes) * (sizes[:, None] + 1)))
        if not isinstance(hmm.init, str):
            floor = 1 / (len(sizes) * (len(self.data.seq_ends) + 1))
            hmm.init = _floored_rows(to_numpy(hmm.init), floor)
        _floor_dists_(hmm.dists, sizes)
        return fit.restrictions.imposed_on(hmm, simplexes(hmm))

    def _impossible(self, hmm: Any, values: Array) -> Array:
        """Marks steps that no state produces, or else the first that no path reaches."""
        problem = self._pose(hmm, values)
        best = [to_numpy(problem.densities(span)).max(axis=0) for span in problem.spans()]
        found = ~np.isfinite(np.concatenate(best))
        if not found.any():
            dead = ~to_numpy(problem.recursions.filter(problem.trellis)[0]).any(axis=1)
            found = dead & ~np.append(False, dead[:-1])
        return found & self.hidden

    def scores(self, fits: Sequence[Fit]) -> list[float]:
        """For fits to `rest`: the log-likelihood of the same held-out steps, given the rest."""
        with self.data.backend.computing(), self.data.backend.untracked()():
            models, left_out = [*map(self._smoothed, fits)], np.zeros_like(self.hidden)
            values = self.values
            for hmm in models:
                while (found := self._impossible(hmm, values) & ~left_out).any():
                    left_out |= found
                    values = self._without((self.held.T & left_out).T)
            if left_out.any():
                steps = listed([f"obs_seq[{step}]" for step in np.flatnonzero(left_out)])
                notify(
                    f"A fit to the steps that were not held out cannot produce {steps}. For every "
                    "number of states, held_out leaves out such a step."
                )
            if not self.held[~left_out].any():
                return [np.nan] * len(models)
            return [
                score(self._pose(hmm, values)) - score(self._pose(hmm, self.training))
                for hmm in models
            ]
