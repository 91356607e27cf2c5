"""Fitting from data alone: many starts, of which the poorer are dropped early."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import tree
from ..backend import Array
from ..data import Sequences, as_array, as_count
from ..distributions import Normal, ZeroInflated
from ..draws import as_numpy_generator
from ..emissions import inherits
from ..errors import CollapseWarning, Notices, gathering_notices, held_notices, notify
from ..fit import Fit
from ..gradient_fitting import fit_gradient
from ..inference import forward_backward
from ..known_states import read_known
from ..learning import baum_welch
from ..memory import at_most, require_room
from ..models import ControlledEmissionHMM
from ..objects import as_objects, takes_objects
from ..problem import pose, read_controls
from ..progress import Progress
from ..registry import public, to_numpy
from ..selection import resolve, running_on
from .starts import (
    Guesses,
    divisions,
    is_controlled,
    renumbered,
    require_one_column,
    require_values,
    template,
)

MAX_STATES, MAX_STARTS = 1000, 100_000
ROUNDS = (10, 20, 40)  # iterations; after each, the poorer half of the runs is dropped
N_FINALISTS = 4
MAX_ITERATIONS, ATOL = 2000, 1e-8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SearchFit(Fit):
    optima: list[Fit]  # the distinct ones among the runs that were finished, best first


class _Run(NamedTuple):
    fit: Fit
    notices: Notices

    @property
    def merit(self) -> tuple[bool, float]:
        """A collapsed state can score as high as its floor allows, which is no optimum."""
        return CollapseWarning not in self.notices.values(), float(self.fit.loglikelihood)


def _continued(before: Fit | None, fit: Fit) -> Fit:
    if before is None:
        return fit
    histories = [to_numpy(each.loglikelihood_evolution) for each in (before, fit)]
    history = resolve(fit.loglikelihood_evolution).floats(np.concatenate(histories))
    return replace(fit, loglikelihood_evolution=history, guess=before.guess)


def _advance(run: _Run | None, call: Callable[..., Fit], hmm: Any, **options: Any) -> _Run:
    with held_notices() as notices:
        return _Run(_continued(run and run.fit, call(hmm, progress=False, **options)), notices)


def _distinct(runs: list[_Run], tolerance: float) -> list[_Run]:
    kept: list[_Run] = []
    for run in sorted(runs, key=lambda run: run.merit, reverse=True):
        if all(abs(run.merit[1] - other.merit[1]) > tolerance for other in kept[-1:]):
            kept.append(run)
    return kept


def _in_order(hmm: Any, gamma: Array, values: Array) -> Any:
    """With states by the mean of the first coordinate over their steps."""
    first = values.reshape(len(values), -1)[:, 0]
    if first.dtype == object:
        first = np.unique([*map(repr, first)], return_inverse=True)[1]
    seen = ~np.isnan(first)
    weights = to_numpy(gamma)[seen].astype(float) + 1e-300
    order = np.argsort((first[seen] - first[seen][:1].sum()) @ weights / weights.sum(axis=0))
    backend, made = resolve(hmm), copy.copy(hmm)
    made.dists = [hmm.dists[k] for k in order]
    made.trans = backend.asarray(to_numpy(hmm.trans)[np.ix_(order, order)])
    made.init = (
        hmm.init if isinstance(hmm.init, str) else backend.asarray(to_numpy(hmm.init)[order])
    )
    return made


def as_n_states(n_states: Any, name: str = "n_states") -> int:
    return at_most(as_count(n_states, name, least=1), name, MAX_STATES)


def require_room_to_search(data: Sequences, dist: Any, n_states: int, n_starts: int) -> None:
    """Every run keeps its guess and its fit, and states are put in order by their marginals."""
    size = n_states + sum(math.prod(array.shape) for array in tree.arrays(dist))
    remedy = "Use fewer states or starts, or a family with fewer parameters."
    require_room("The models of the search", (2 * n_starts, n_states, size), remedy)
    remedy = "Use fewer states, or search on part of the data and go on with baum_welch."
    require_room("The marginals", (2, data.n_steps, n_states), remedy)


def read_data(obs_seq: Any, family: Any, control_seq: Any, seq_ends: Any) -> tuple[Sequences, Any]:
    """The data, and a distribution of the family that suits them."""
    objects = takes_objects(family) or hasattr(family, "logdensityof_one")
    obs = as_objects(obs_seq) if objects else as_array(obs_seq, "obs_seq")
    controls = read_controls(control_seq)
    data = Sequences(resolve(obs, controls), obs, controls, seq_ends)
    require_values(data, obs_seq)
    dist = template(family, data.values, None if controls is None else to_numpy(controls))
    if isinstance(dist, ZeroInflated) or (inherits(dist, "logdensityof") and not dist.step_shape):
        require_one_column(data.values, type(dist))
    if controls is not None and not is_controlled(dist, controls):
        raise TypeError(f"control_seq was given, but {type(dist).__name__} takes no controls.")
    return data, dist


def as_scored(data: Sequences, dist: Any) -> Sequences:
    """The data, in which a step that `dist` cannot score for want of a lag is missing."""
    if data.control_seq is None:
        return data
    with running_on(data.backend):
        alone = ControlledEmissionHMM([1], [[1]], [dist])
        absent = pose(alone, *data.arrays, data.seq_ends).data.absent
    if absent is None:
        return data
    if to_numpy(absent).all():
        raise ValueError("No step has both its observation and all its lags. Use a lower order.")
    return data.leaving_out(to_numpy(absent))


@public
def fit_hmm(
    obs_seq: Any,
    n_states: int,
    family: Any = Normal,
    *,
    seq_ends: Any = None,
    rng: Any = 0,
    control_seq: Any = None,
    state_seq: Any = None,
    init: str = "free",
    fixed: Mapping[str, Any] | None = None,
    tied: Any = None,
    n_starts: int | None = None,
    progress: bool | None = None,
) -> SearchFit:
    """Fit a model of `n_states` with no starting guess. States are in order of their means.

    `family` is a class, or any one distribution of the kind wanted. `init` is "free" or
    "stationary". `state_seq`, `fixed` and `tied` are as in `baum_welch`, but `fixed` gives values.
    """
    n_states = as_n_states(n_states)
    if n_starts is not None:
        n_starts = at_most(as_count(n_starts, "n_starts", least=1), "n_starts", MAX_STARTS)
    if not isinstance(init, str) or init not in ("free", "stationary"):
        raise ValueError(
            'init must be "free" or "stationary". To set it, pass fixed={"init": ...}.'
        )
    if fixed is not None and not isinstance(fixed, Mapping):
        raise TypeError('With no guess, fixed must give values, as in fixed={"sigma": 1.0}.')
    rng = as_numpy_generator(rng)
    data, pooled = read_data(obs_seq, family, control_seq, seq_ends)
    scored, known = as_scored(data, pooled), read_known(state_seq, data.n_steps, n_states)
    settled = n_states == 1 or (known is not None and known.min() >= 0)
    n_starts = 1 if settled else n_starts or min(18 + 6 * n_states, 60)
    require_room_to_search(data, pooled, n_states, n_starts)
    inputs = {"obs_seq": data.obs_seq, "control_seq": data.control_seq, "seq_ends": data.seq_ends}
    given = inputs | {"state_seq": known}

    def ordered(hmm: Any) -> Any:
        if known is not None and known.max() >= 0:
            return copy.copy(hmm)
        return _in_order(hmm, forward_backward(hmm, **inputs).gamma, scored.values)

    def finish(run: _Run) -> _Run:
        hmm = ordered(run.fit.hmm)  # so that messages number states as the result does
        options = given | {"fixed": fixed, "tied": tied, "max_iterations": MAX_ITERATIONS}
        afresh = bool(fixed or tied or init == "stationary")
        if afresh:
            hmm.init = init if init == "stationary" else 0 * hmm.init + 1 / n_states
            hmm.trans = 0.999 * hmm.trans + 0.001 / n_states
        run = _advance(None if afresh else run, baum_welch, hmm, atol=ATOL, **options)
        if not run.fit.converged and run.merit[0]:  # EM can crawl where a gradient does not
            run = _advance(run, fit_gradient, run.fit.hmm, **options)
        numbered = fixed or re.search(r"\[\d", str(tied))
        return run if numbered else run._replace(fit=replace(run.fit, hmm=ordered(run.fit.hmm)))

    bar = Progress("Starts", n_starts, progress)
    with gathering_notices(), running_on(data.backend), bar:
        with held_notices():
            guesses = Guesses(rng, pooled, scored, n_states)
        runs, best = [], (False, -math.inf)
        for states in itertools.islice(divisions(rng, guesses.points, n_states), n_starts):
            with held_notices():
                if known is not None:
                    labels = known[guesses.steps]
                    states = np.where(labels >= 0, labels, renumbered(states, labels, n_states))
                guess = guesses.from_states(states)
            runs.append(_advance(None, baum_welch, guess, max_iterations=ROUNDS[0], **given))
            best = max(best, runs[-1].merit)
            bar.advance(best[1])
        for n_iterations in ROUNDS[1:]:
            runs = _distinct(runs, 1e-4)[: max(len(runs) // 2, N_FINALISTS)]
            options = given | {"max_iterations": n_iterations}
            runs = [_advance(run, baum_welch, run.fit.hmm, **options) for run in runs]
        runs = _distinct([*map(finish, _distinct(runs, 1e-3)[:N_FINALISTS])], 1e-3)
        for message, category in runs[0].notices.items():
            notify(message, category)
    return SearchFit(**vars(runs[0].fit), optima=[run.fit for run in runs])
