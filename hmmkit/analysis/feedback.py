"""Forecasts where the controls are lags, so that each forecast step feeds into the next."""

from functools import cached_property
from typing import Any

import numpy as np

from ..backend import Array
from ..memory import require_room
from ..models import Autoregression, ControlledEmissionHMM
from ..models.regression import Regression
from ..prepared import PreparedModel
from ..problem import read_controls
from ..registry import to_numpy
from ..sparse import dense

MAX_PATHS = 2**15


def _is_autoregression(hmm: Any) -> bool:
    return isinstance(hmm, ControlledEmissionHMM) and any(
        isinstance(dist, Autoregression) for dist in hmm.dists
    )


def _count_lags(obs: Array, controls: Array, ends: Array, expected: bool) -> int:
    """How many of the first columns of (T, K) `controls` are those that `lagged` would give.

    Data too short to tell are taken for lags only if these are `expected`.
    """
    lengths = np.diff(ends, prepend=0)
    places = np.arange(len(obs)) - np.repeat(ends - lengths, lengths)
    for k, column in enumerate(controls.T):
        steps = np.flatnonzero(places > k)
        given, earlier = column[steps], obs[steps - k - 1]
        known = ~np.isnan(given + earlier)
        given, earlier = given[known].astype(np.float32), earlier[known].astype(np.float32)
        if (given != earlier).any() or not (expected or (given != given[:1]).any()):
            return k
    return int(controls.shape[1])


def _with_lags(future: Array, last_obs: float, last_controls: Array, n_lags: int) -> Array:
    """(horizon, K) controls, with each lag that is NaN filled in if it has been observed."""
    known, filled = np.append(last_obs, last_controls[: n_lags - 1]), future.copy()
    for ahead, row in enumerate(filled[:n_lags, :n_lags]):
        row[ahead:] = np.where(np.isnan(row[ahead:]), known[: n_lags - ahead], row[ahead:])
    return filled


class Future:
    """The `controls` of the steps to be forecast: those that are given, and the lags.

    A lag is NaN where its step has not been observed.
    """

    def __init__(
        self,
        model: PreparedModel,
        obs_seq: Array,
        past: Array,
        ends: Array,
        given: Any,
        horizon: int,
    ) -> None:
        past, given = to_numpy(past), read_controls(given, model.hmm)
        rows, shape = past.reshape(len(past), -1), (horizon, *past.shape[1:])
        if given is not None and len(given) != horizon:
            raise ValueError(f"future_controls has {len(given)} steps, but horizon is {horizon}.")
        given = np.empty((horizon, 0)) if given is None else to_numpy(given).reshape(horizon, -1)
        self.model, self.n_lags, width = model, 0, rows.shape[1]
        if given.shape[1] != width or np.isnan(given).any():
            obs = to_numpy(obs_seq)
            if obs.size == len(obs) and obs.dtype != object:
                obs = obs.reshape(-1).astype(float)
                self.n_lags = _count_lags(obs, rows, ends, _is_autoregression(model.hmm))
        if given.shape[1] not in (width, width - self.n_lags):
            lags = f", or just the {width - self.n_lags} after the lags" * bool(self.n_lags)
            raise ValueError(
                f"This model reads controls, so future_controls needs {horizon} steps of the "
                f"{width} columns in control_seq{lags}."
            )
        if self.n_lags:
            start = ends[-2] if len(ends) > 1 else 0
            self.obs, self.rows = obs[start:], rows[start:]
            given = np.hstack([np.full((horizon, width - given.shape[1]), np.nan), given])
            if len(self.obs):
                given = _with_lags(given, obs[-1], rows[-1], self.n_lags)
            if np.isnan(given[:, : self.n_lags]).any():
                self._require_regressions()
            elif past.dtype.kind == "i" and (given == np.floor(given)).all():
                given = given.astype(past.dtype)  # symbols, which may be used as indices
        self.controls = given.reshape(shape)

    def _require_regressions(self) -> None:
        hmm = self.model.hmm
        if not isinstance(hmm, ControlledEmissionHMM) or not all(
            isinstance(dist, Regression) for dist in hmm.dists
        ):
            cause = "not every state is an Autoregression or a LinearRegression"
        elif not self.model.is_plain:
            cause = "the transitions read the controls too"
        else:
            return
        raise ValueError(
            f"This forecast needs lags that have not been observed, and {cause}, so those cannot "
            "be integrated out. Forecast one step from observed lags, or simulate the steps."
        )

    def feedback(self, alpha: Array) -> "Feedback | None":
        """If it needs unobserved lags. `alpha` covers the last sequence and the steps after it."""
        horizon, n_lags = len(self.controls), self.n_lags
        ahead = self.controls.reshape(horizon, -1)
        if not np.isnan(ahead[:, :n_lags]).any():
            return None
        first = np.flatnonzero(~np.isnan(self.obs)).max(initial=-1) + 1
        controls = np.concatenate([self.rows[first:], ahead]).astype(float)
        if np.isnan(controls[0, :n_lags]).any():
            raise ValueError(
                f"This forecast needs {n_lags} lags, but the last sequence does not end with that "
                "many observations in a row, before any final gap."
            )
        if np.isnan(controls[:, n_lags:]).any():
            raise ValueError("A control other than a lag is NaN after the last observation.")
        hmm = self.model.hmm
        trans = to_numpy(dense(hmm.trans)).astype(float)
        return Feedback(hmm.dists, trans, alpha[first], controls, n_lags, horizon)


class Feedback:
    """The coming steps of a switching linear regression on its own lags.

    Along one path of states they are Normal, so each is a mixture over the paths that reach it.
    `controls` has a row for each step, and the lags of the first must be known. `first` is the
    probability of each state there. Only the last `horizon` steps are reported.
    """

    is_angle = False  # it stands in for a `Column`

    def __init__(
        self, dists: Any, trans: Array, first: Array, controls: Array, n_lags: int, horizon: int
    ) -> None:
        def gathered(name: str) -> Array:
            return np.array([to_numpy(getattr(dist, name, 0.0)) for dist in dists], float)

        coeffs, self.variances = gathered("coeffs"), gathered("sigma") ** 2
        self.coeffs, self.start = coeffs[:, :n_lags], controls[0, :n_lags]
        self.offsets = gathered("intercept") + controls[:, n_lags:] @ coeffs[:, n_lags:].T
        self.trans, self.first, self.horizon = trans, first, horizon

    def mean(self) -> Array:
        """Exact at any horizon, from the mean of the lags within each state."""
        chances, means = self.first, []
        lags = chances[:, None] * self.start
        for offsets in self.offsets:
            newest = np.vecdot(self.coeffs, lags) + offsets * chances
            means.append(newest.sum())
            lags = self.trans.T @ np.column_stack([newest, lags[:, :-1]])
            chances = chances @ self.trans
        return np.array(means[-self.horizon :])

    @cached_property
    def _mixtures(self) -> list[tuple[Array, Array, Array]]:
        """For each step: the weight, the mean and the standard deviation of each path."""
        size = len(self.start)
        n_paths = max(min(MAX_PATHS, 2**23 // size**2), len(self.first))
        require_room("The paths", (len(self.offsets), 3, n_paths), "Use a shorter horizon.")
        weights, lags, cov, found = (
            self.first[None],
            self.start[None],
            np.zeros((1, size, size)),
            [],
        )
        for offsets in self.offsets:
            means = lags @ self.coeffs.T + offsets
            kept, weights = _thinned(weights.ravel(), means.ravel(), n_paths)
            parents, states = np.divmod(kept, len(self.first))
            coeffs, before = self.coeffs[states], cov[parents]
            across = np.matvec(before, coeffs)
            cov = np.empty_like(before)
            cov[:, 1:, 1:] = before[:, :-1, :-1]
            cov[:, 0, 1:] = cov[:, 1:, 0] = across[:, :-1]
            cov[:, 0, 0] = np.vecdot(coeffs, across) + self.variances[states]
            lags = np.column_stack([means[parents, states], lags[parents, :-1]])
            found.append((weights, lags[:, 0].copy(), np.sqrt(cov[:, 0, 0])))
            weights = weights[:, None] * self.trans[states]
        return found[-self.horizon :]

    def cdf(self, values: Array) -> Array:
        from scipy.special import ndtr

        pairs = zip(values, self._mixtures)
        return np.array([weights @ ndtr((x - mu) / sigma) for x, (weights, mu, sigma) in pairs])

    def quantile(self, probability: float) -> Array:
        from scipy.optimize import brentq
        from scipy.special import ndtr, ndtri

        def solve(weights: Array, mu: Array, sigma: Array) -> Any:
            def excess(x: float) -> Any:
                return np.average(ndtr((x - mu) / sigma), weights=weights) - probability

            own = mu + sigma * ndtri(probability)
            ends = (own - sigma).min(), (own + sigma).max()
            return brentq(excess, *ends, xtol=1e-13 * sigma.min(), maxiter=2000)

        return np.array([solve(*mixture) for mixture in self._mixtures])

    def logdensityof(self, values: Array) -> Array:
        from scipy.special import logsumexp
        from scipy.stats import norm

        pairs = zip(values, self._mixtures)
        return np.array([logsumexp(norm.logpdf(x, mu, sigma), b=w) for x, (w, mu, sigma) in pairs])


def _thinned(weights: Array, means: Array, n_paths: int) -> tuple[Array, Array]:
    """The paths to keep, and their weights: all if they are few enough.

    Otherwise the heavy ones stay as they are, and the rest are sampled evenly in order of mean.
    """
    possible = np.flatnonzero(weights > 0)
    if len(possible) <= n_paths:
        return possible, weights[possible]
    is_heavy = weights[possible] >= 2 / n_paths
    heavy, light = possible[is_heavy], possible[~is_heavy]
    light = light[np.argsort(means[light], kind="stable")]
    sums, n_draws = weights[light].cumsum(), n_paths - len(heavy)
    share = sums[-1] / n_draws
    drawn, counts = np.unique(
        sums.searchsorted((np.arange(n_draws) + 0.5) * share), False, False, True
    )
    return np.append(heavy, light[drawn]), np.append(weights[heavy], counts * share)
