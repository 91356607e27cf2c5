"""Forecasts, pseudo-residuals and dwell times."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array
from ..data import Sequences, as_count, as_seq_ends, filled, spans
from ..distributions.angles import TURN
from ..distributions.describing import mean
from ..distributions.pieces import Column
from ..draws import as_generator
from ..memory import at_most, require_room
from ..models import AbstractHMM
from ..models.abstract import check_model
from ..objects import Objects, as_objects
from ..prepared import PreparedModel
from ..problem import MARGINALS, Problem, pose, read_controls, read_observations
from ..quoting import quote
from ..registry import public, to_numpy
from ..selection import copied, resolve, running_on
from ..sparse import SparseMatrix
from ..trellis import Trellis, columns_of
from .feedback import Feedback, Future
from .marginals import Marginals

RESIDUALS_STREAM = 0x7E51D  # sets their uniforms apart from those that drew data from the same seed


@contextmanager
def _evaluating(problem: Problem) -> Iterator[None]:
    backend = problem.backend
    with running_on(backend), backend.computing(), backend.untracked()(), np.errstate(all="ignore"):
        yield


def _require_values(problem: Problem) -> None:
    if not problem.has_values() or problem.data.values is None:
        raise TypeError(
            "Forecasts and residuals cannot be traced. Call them outside jit, grad and vmap."
        )


def _filtered(problem: Problem, trellis: Trellis | None = None) -> Array:
    alpha, loglikelihoods = problem.recursions.filter(trellis or problem.trellis)
    problem.check(loglikelihoods)
    return to_numpy(alpha).astype(float)


def _marginals(problem: Problem, controls: Array, chances: Array) -> Marginals:
    if isinstance(problem.data.values, Objects):
        raise TypeError("Residuals, means and quantiles need numbers, but obs_seq holds objects.")
    dists = problem.backend.adopt_all(problem.model.hmm).obs_distributions(controls)
    return Marginals(problem.backend, dists, chances, problem.data.values.shape[1:])


def _with_missing_steps(problem: Problem) -> Trellis:
    """A semi-Markov chain at half its pace, with a missing step before each real one."""
    backend, xp, trellis = problem.backend, problem.backend.xp, problem.trellis
    n_steps, chain = trellis.n_steps, trellis.chain.whole(trellis.n_steps)
    assert chain.stays is not None

    def woven(first: Array, second: Array) -> Array:
        return xp.reshape(xp.stack([first, second], axis=-1), (*first.shape[:-1], -1))

    exactly, at_least = chain.stays.log_exactly, chain.stays.log_at_least
    stays = chain.stays._replace(
        log_exactly=woven(xp.full_like(exactly, -np.inf), exactly),
        log_at_least=woven(at_least, at_least),
        laws=chain.stays.laws.repeat(2),
    )
    which = np.arange(n_steps) if chain.which is None and chain.trans.ndim == 3 else chain.which
    chain = chain._replace(
        derived={}, which=None if which is None else which.repeat(2), stays=stays
    )
    scores = xp.concat([trellis.table(span) for span in problem.spans()], axis=1)
    table = columns_of(backend, woven(xp.zeros_like(scores), scores))
    ends = 2 * trellis.seq_ends
    return trellis._replace(chain=chain, table=table, n_steps=2 * n_steps, seq_ends=ends)


def _predicted(problem: Problem) -> Array:
    """The probability of each state, given the steps before."""
    if problem.model.semi_markov:  # its last state alone does not tell the next
        return _filtered(problem, _with_missing_steps(problem))[::2]
    alpha = _filtered(problem)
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


def _normal_quantiles(column: Column, x: Array, uniforms: Array) -> Array:
    from scipy.special import ndtri, ndtri_exp

    lower, upper = column.cdf(x, strictly=True), column.cdf(x)
    ranks = np.clip(lower + (upper - lower) * uniforms, 2.0**-53, 1 - 2.0**-53)
    found = ndtri(ranks)
    for sign, is_far, share in ((1, ranks < 1e-9, uniforms), (-1, ranks > 1 - 1e-9, 1 - uniforms)):
        if is_far.any() and not column.is_angle:
            beyond, with_value = column.log_tails(x, upper=sign < 0)
            logs = np.logaddexp(beyond + np.log1p(-share), with_value + np.log(share))
            found = np.where(is_far & np.isfinite(logs), sign * ndtri_exp(logs), found)
    return found


@public
def pseudo_residuals(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    rng: Any = 0,
) -> Array:
    """Where each observation falls in its forecast from the steps before, as a Normal quantile.

    Under the true model they are standard Normals, independent from step to step. Where a value has
    a mass of its own, as a count does, `rng` draws a place within that. Vectors get one for each
    coordinate. An angle's place is counted from the point opposite its forecast's mean direction.
    """
    problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration, keeps=MARGINALS)
    _require_values(problem)
    data = problem.data
    with _evaluating(problem):
        marginals = _marginals(problem, data.controls_at(slice(None)), _predicted(problem))
        values = data.values.reshape(data.n_steps, -1).astype(float)
        missing, absent = np.isnan(values), data.whole.absent
        if absent is not None:
            missing |= to_numpy(absent)[:, None]
        stream = np.random.default_rng([RESIDUALS_STREAM, int(as_generator(rng).integers(2**62))])
        uniforms = stream.random(values.shape)

        def residuals(column: Column, k: int) -> Array:
            x = filled(values[:, k], missing[:, k])
            found = _normal_quantiles(column, x, uniforms[:, k])
            return np.where(missing[:, k], np.nan, found)

        return problem.output.asarray(marginals.each(residuals))


def _in_their_turn(directions: Array, angles: Array) -> Array:
    """From -pi to pi or from 0 to 2 pi if the `angles` are, and otherwise near the last of them."""
    seen = angles[~np.isnan(angles)]
    for middle in (0.0, TURN / 2):
        if (abs(seen - middle) <= TURN / 2 + 1e-6).all():
            break
    else:
        middle = seen[-1]
    return directions + TURN * np.round((middle - directions) / TURN)


class Forecast:
    """Of the steps after the data. Each array has one row for each, and is the backend's.

    `states` holds the probability of each state, (horizon, N). The mean, the cdf and the quantiles
    of vectors go coordinate by coordinate.
    """

    def __init__(
        self, problem: Problem, chances: Array, controls: Array, feedback: Feedback | None = None
    ) -> None:
        self._problem, self._chances, self._output = problem, chances, problem.output
        self._controls, self._feedback = controls, feedback
        self._shape = (len(chances), *problem.data.values.shape[1:])
        self.states = self._output.asarray(chances)

    def _values(self, values: Any) -> Array:
        return np.broadcast_to(to_numpy(values), self._shape).astype(float)

    def _each(self, of: Callable[[Any, int], Array]) -> Array:
        problem = self._problem
        with _evaluating(problem):
            if self._feedback is not None:
                return self._output.asarray(of(self._feedback, 0).reshape(self._shape))
            return self._output.asarray(_marginals(problem, self._controls, self._chances).each(of))

    def _placed(self, directions: Array, k: int) -> Array:
        data = self._problem.data
        return _in_their_turn(directions, data.values.reshape(data.n_steps, -1)[:, k])

    @cached_property
    def mean(self) -> Array:
        """That of an angle is its mean direction, in the turn that the data use."""
        return self._each(lambda c, k: self._placed(c.mean(), k) if c.is_angle else c.mean())

    def logdensityof(self, values: Any) -> Array:
        """Of one value at every step, or of one for each. What is missing counts 0."""
        from scipy.special import logsumexp

        problem = self._problem
        objects = isinstance(problem.data.values, Objects)
        obs = as_objects(values) if objects else self._values(values)
        with _evaluating(problem):
            if self._feedback is not None:
                scores = self._feedback.logdensityof(obs.reshape(-1))
                return self._output.asarray(np.where(np.isnan(obs.reshape(-1)), 0.0, scores))
            stretch = Sequences(problem.backend, obs).whole._replace(controls=self._controls)
            table = to_numpy(problem.model.table(stretch)).T
            return self._output.asarray(logsumexp(table + np.log(self._chances), axis=1))

    def cdf(self, values: Any) -> Array:
        """Of one value at every step, or of one for each. Angles start opposite their mean."""
        columns = self._values(values).reshape(self._shape[0], -1)
        return self._each(lambda column, k: column.cdf(columns[:, k]))

    def quantile(self, probability: float) -> Array:
        """The least value whose `cdf` reaches it. An angle is within half a turn of the mean."""
        if not 0 < probability < 1:
            raise ValueError(f"probability must be between 0 and 1, not {quote(probability)}.")

        def of(column: Any, k: int) -> Array:
            if not column.is_angle:
                return column.quantile(probability)
            return column.quantile(probability, self._placed(column.direction, k))

        return self._each(of)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The quantiles that leave equal probabilities below and above."""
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
    max_duration: int | None = None,
) -> Forecast:
    """The distributions of states and observations, for `horizon` steps after the last sequence.

    A model with controls needs them for those steps, in `future_controls`. Controls that are lags
    of the observations need not be given there.
    """
    horizon, controls = as_count(horizon, "horizon", least=1), read_controls(control_seq, hmm)
    leaves, structure = tree.flatten(hmm)
    hmm = tree.unflatten(structure, copied(leaves))  # it is read later, perhaps after an edit
    obs_seq = read_observations(hmm, obs_seq, controls)
    if controls is None and future_controls is not None:
        raise ValueError("future_controls was given, but control_seq was not.")
    posed = pose(hmm, obs_seq, controls, seq_ends, max_duration)
    _require_values(posed)
    data, backend = posed.data, posed.backend
    ends = as_seq_ends(seq_ends, data.n_steps)
    start = int(ends[-2]) if len(ends) > 1 else 0
    past = data.values[start:]
    remedy = "Use a shorter horizon, or follow a long sequence with hk.OnlineFilter."
    require_room(
        "The forecast", (2, len(past) + horizon, posed.model.n_states + past[:1].size), remedy
    )
    at_most(horizon, "horizon", 10**6)
    future = None
    if controls is not None:
        future = Future(posed.model, obs_seq, controls, ends, future_controls, horizon)
        controls = np.concatenate([to_numpy(data.control_seq)[start:], future.controls])
    unseen = np.concatenate([past, np.full((horizon, *past.shape[1:]), np.nan)])
    unseen = unseen.view(Objects) if unseen.dtype == object else unseen
    problem = Problem(posed.model, data.like(backend, unseen, controls, None))
    with _evaluating(problem):
        alpha = _filtered(problem)
        if future is None:
            return Forecast(problem, alpha[-horizon:], None)
        given = backend.asarray(future.controls)
        return Forecast(problem, alpha[-horizon:], given, future.feedback(alpha))


@public
def dwell_times(hmm: AbstractHMM, control_seq: Any = None) -> Array:
    """The expected length of a stay in each state, (N,).

    Where controls drive it, (T, N): what it would be if each control held throughout the stay.
    """
    check_model(hmm)
    controls = read_controls(control_seq, hmm)
    backend = resolve(hmm, controls)
    with backend.computing():
        model = PreparedModel(backend, hmm, controls)
        controls = None if controls is None else backend.asarray(controls)
        if model.semi_markov:
            means = np.broadcast_arrays(
                *(to_numpy(mean(d)) for d in model.durations_under(controls))
            )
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
