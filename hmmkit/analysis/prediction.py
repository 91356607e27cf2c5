"""Forecasts, pseudo-residuals and dwell times."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array
from ..data import Stretch, as_count, spans
from ..draws import as_generator
from ..memory import require_room
from ..models import AbstractHMM
from ..models.abstract import check_model
from ..objects import Objects, as_objects
from ..prepared import PreparedModel
from ..problem import MARGINALS, Problem, pose, read_controls
from ..registry import public, to_numpy
from ..selection import copied, resolve, running_on
from ..sparse import SparseMatrix
from .marginals import cdf_of, mean_of


def _filtered(problem: Problem) -> Array:
    if not problem.has_values():
        raise TypeError("Forecasts and residuals cannot be traced. Call them outside jit and grad.")
    alpha, loglikelihoods = problem.recursions.filter(problem.trellis)
    problem.check(loglikelihoods)
    return to_numpy(alpha).astype(float)


def _blend(problem: Problem, controls: Array, chances: Array, of: Callable[[Any], Array]) -> Array:
    """The mean over states of `of(dist)`, which has a first axis for the steps."""
    backend = problem.backend
    with running_on(backend), backend.computing(), backend.untracked()():
        hmm = backend.adopt_all(problem.model.hmm)
        dists = hmm.obs_distributions(controls)
        return sum(np.where(p > 0, p * of(dist).T, 0).T for dist, p in zip(dists, chances.T))


def _cdf(problem: Problem, controls: Array, chances: Array, values: Array) -> Array:
    given = problem.backend.asarray(values)
    return _blend(problem, controls, chances, lambda dist: cdf_of(dist, given))


def _predicted(problem: Problem, alpha: Array) -> Array:
    """The probability of each state, given the steps before."""
    chain, data, before = problem.moves, problem.data, np.roll(alpha, 1, axis=0)
    if chain.pattern is not None:
        predicted = before @ SparseMatrix(chain.pattern, chain.trans).to_scipy()
    elif chain.stepwise is None and chain.which is None:
        predicted = before @ to_numpy(chain.trans)
    else:
        predicted = np.empty_like(alpha)
        for span in spans(data.n_steps, 2**20 // alpha.shape[1] ** 2):
            steps = np.arange(span.start, span.stop)
            moves = (
                problem.matrices(steps)
                if chain.stepwise
                else to_numpy(chain.trans)[chain.which[steps]]
            )
            predicted[span] = np.vecmat(before[span], to_numpy(moves))
    predicted[data.seq_ends % data.n_steps] = to_numpy(chain.init)
    return predicted / predicted.sum(axis=1, keepdims=True)


@public
def pseudo_residuals(
    hmm: AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None, rng: Any = 0
) -> Array:
    """Where each observation falls in its forecast from the steps before, as a Normal quantile.

    Under the true model they are independent standard Normals. Where a value has a mass of its own,
    as a count does, `rng` draws a place within that. Vectors get one for each coordinate.
    """
    from scipy.special import ndtri

    problem = pose(hmm, obs_seq, control_seq, seq_ends, keeps=MARGINALS)
    if problem.model.semi_markov or isinstance(problem.data.values, Objects):
        raise TypeError("Pseudo-residuals need numbers, and a model that is not semi-Markov.")
    backend, controls = problem.backend, problem.data.controls_at(slice(None))
    with backend.computing(), backend.untracked()():
        chances, missing = _predicted(problem, _filtered(problem)), np.isnan(problem.data.values)
        values = to_numpy(problem.data.whole.obs).astype(backend.precision)
        below = np.where(values == 0, -backend.tiny, np.nextafter(values, -np.inf))
        lower, upper = (
            _cdf(problem, controls, chances, x) for x in (below.astype(values.dtype), values)
        )
        ranks = lower + (upper - lower) * as_generator(rng).random(values.shape)
    residuals = ndtri(np.clip(ranks, 2.0**-53, 1 - 2.0**-53))
    return problem.output.asarray(np.where(missing, np.nan, residuals))


class Forecast:
    """Of the steps after the data. Each array has one row for each, and is the backend's."""

    def __init__(self, problem: Problem, chances: Array, controls: Array) -> None:
        self._problem, self._chances, self._output = problem, chances, problem.output
        self._controls = controls
        self._shape = (len(chances), *problem.data.values.shape[1:])
        self.states = self._output.asarray(chances)  # (horizon, N)

    def _values(self, values: Any) -> Array:
        return np.broadcast_to(to_numpy(values), self._shape).astype(float)

    @cached_property
    def mean(self) -> Array:
        def of(dist: Any) -> Array:
            if hasattr(dist, "by_phase"):
                return dist._each(lambda own, steps: self._values(mean_of(own))[steps])
            mean = mean_of(dist)
            return self._values(mean[:, None] if mean.ndim and self._shape[1:] == (1,) else mean)

        return self._output.asarray(_blend(self._problem, self._controls, self._chances, of))

    def logdensityof(self, values: Any) -> Array:
        """Of one value at every step, or of one for each."""
        from scipy.special import logsumexp

        problem, backend = self._problem, self._problem.backend
        objects = isinstance(problem.data.values, Objects)
        obs = as_objects(values) if objects else backend.asarray(self._values(values))
        stretch = Stretch(obs, None, False, self._controls)
        with backend.computing():
            table = to_numpy(problem.model.table(stretch)).T
            return self._output.asarray(logsumexp(table + np.log(self._chances), axis=1))

    def _cdf(self, values: Array) -> Array:
        return _cdf(self._problem, self._controls, self._chances, values)

    def cdf(self, values: Any) -> Array:
        return self._output.asarray(self._cdf(self._values(values)))

    def quantile(self, probability: float) -> Array:
        """The least value whose `cdf` reaches it, by bisection over all floats in their order."""
        if not 0 < probability < 1:
            raise ValueError(f"probability must be between 0 and 1, not {probability!r}.")
        limit = np.array(1e150 if self._problem.backend.precision == "float64" else 1e30)
        if (
            self._cdf(self._values(-limit)).max() > 1e-9
            or self._cdf(self._values(limit)).min() < 0.999
        ):
            raise ValueError("These distributions have no quantiles: their cdf is not from 0 to 1.")
        high = np.full(self._shape, limit.view(np.int64))
        low = -high

        def floats(ranks: Array) -> Array:
            sizes = abs(ranks).view(np.float64)
            return np.where(sizes < self._problem.backend.tiny, 0, np.copysign(sizes, ranks))

        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            reached = self._cdf(floats(middle)) >= probability
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        return self._output.asarray(floats(high))

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)


@public
def forecast(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    horizon: int = 1,
    future_controls: Any = None,
    seq_ends: Any = None,
) -> Forecast:
    """The distributions of states and observations, for `horizon` steps after the last sequence.

    A model with controls needs them for those steps, in `future_controls`.
    """
    horizon, controls = as_count(horizon, "horizon", least=1), read_controls(control_seq)
    future = read_controls(future_controls)
    leaves, structure = tree.flatten(hmm)
    hmm = tree.unflatten(structure, copied(leaves))  # it is read later, perhaps after an edit
    posed = pose(hmm, obs_seq, controls, seq_ends)
    data, backend = posed.data, posed.backend
    if (controls is None) != (future is None) or (future is not None and len(future) != horizon):
        raise ValueError(f"With control_seq, and only then, future_controls needs {horizon} steps.")
    if not posed.has_values() or data.values is None:
        raise TypeError("A forecast cannot be traced. Call it outside jit, grad and vmap.")
    start = int(data.seq_ends[-2]) if len(data.seq_ends) > 1 else 0
    past = data.values[start:]
    remedy = "Use a shorter horizon, or follow a long sequence with hk.OnlineFilter."
    require_room(MARGINALS, (len(past) + horizon, posed.model.n_states), remedy)
    if controls is not None:
        controls = np.concatenate(
            [to_numpy(controls)[start:], to_numpy(future).reshape(horizon, *controls.shape[1:])]
        )
    unseen = np.concatenate([past, np.full((horizon, *past.shape[1:]), np.nan)])
    unseen = unseen.view(Objects) if unseen.dtype == object else unseen
    problem = Problem(posed.model, data.like(backend, unseen, controls, None))
    with backend.computing(), backend.untracked()():
        return Forecast(
            problem,
            _filtered(problem)[-horizon:],
            None if future is None else backend.asarray(controls[-horizon:]),
        )


@public
def dwell_times(hmm: AbstractHMM, control_seq: Any = None) -> Array:
    """The expected length of a stay in each state, (N,).

    Where controls drive it, (T, N): what it would be if each control held throughout the stay.
    """
    check_model(hmm)
    controls = read_controls(control_seq)
    backend = resolve(hmm, controls)
    with backend.computing():
        model = PreparedModel(backend, hmm, controls)
        controls = None if controls is None else backend.asarray(controls)
        if model.semi_markov:
            means = np.broadcast_arrays(*map(mean_of, model.durations_under(controls)))
            return backend.asarray(1.0 + np.stack(means, axis=-1))
        if pattern := model.chain.pattern:
            leaving = to_numpy(model.chain.trans) * (pattern.sources != pattern.targets)
            return backend.asarray(1 / pattern.row_sums(leaving))
        trans = backend.floats(
            model.chain.trans
            if model.is_plain
            else backend.adopt_all(hmm).transition_matrix(controls)
        )
        # The chance of leaving is summed, since one minus that of staying would lose its digits.
        return 1 / backend.xp.sum(trans * backend.floats(1 - np.eye(model.n_states)), axis=-1)
