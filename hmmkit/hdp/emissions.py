"""For each family: a prior on the scale of the data, and parameters given a path of states.

Parameters are tuples of NumPy arrays with states first, in the order of the family's own.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..analysis.starts import MAX_SYMBOL, require_few_columns, require_one_column
from ..backend import Array, Arrays
from ..distributions import Categorical, MvNormal, Normal, Poisson
from ..distributions.floors import robust_scale
from ..distributions.poisson import COUNT_RULE, is_count
from ..domains import require
from .transitions import dirichlet

Generator = np.random.Generator


class EmissionPrior(ABC):
    """It is built from the observations, which it holds in `obs` as the sampler sees them."""

    family: Any
    obs: Array
    n_parameters: int  # in each state
    log_unit = 0.0  # what the change of units took from the log-likelihood

    @abstractmethod
    def typical(self, states: Array, n_states: int) -> Arrays:
        """Central values of the posterior."""

    @abstractmethod
    def draw(self, rng: Generator, states: Array, current: Arrays) -> Arrays:
        """A Gibbs update of `current`."""

    def coordinates(self) -> Array | None:
        """(T, D) points whose distances mean something, if there are such."""
        return None

    def in_own_units(self, parameters: Arrays) -> Arrays:
        return parameters

    def _observed(self, states: Array) -> tuple[Array, Array]:
        seen = ~np.isnan(self.obs).reshape(len(states), -1).all(axis=1)
        return states[seen], self.obs[seen]


def _one_column(obs: Array, family: Any) -> Array:
    require_one_column(obs, family, "use hk.compare_states with")
    return obs.reshape(-1)


def _noise(column: Array) -> float:
    """The usual change from step to step, which within a state is its spread."""
    column = column[~np.isnan(column)]
    changes = abs(np.diff(column))
    changes = changes[changes > 0]
    return float(np.median(changes)) if len(changes) else robust_scale(column)


class MvNormalPrior(EmissionPrior):
    """Means range as widely as the data. Covariances are independent of them, and inverse Wishart
    about the noise, so a narrow state far from the centre is not widened.
    """

    family: Any = MvNormal

    def __init__(self, obs: Array) -> None:
        if obs.ndim > 2:
            raise ValueError(f"obs_seq has shape {obs.shape}, but MvNormal needs (T, D).")
        require_few_columns(obs)
        obs = obs.reshape(len(obs), -1)
        self.center, self.unit = np.nanmedian(obs, axis=0), np.array([*map(_noise, obs.T)])
        self.obs = (obs - self.center) / self.unit
        self.log_unit = float(np.count_nonzero(~np.isnan(obs), axis=0) @ np.log(self.unit))
        self.reach = np.maximum(np.nanmean(self.obs**2, axis=0), 1.0)  # the variance of a mean
        size = obs.shape[1]
        self.freedom, self.scatter = size + 2, np.eye(size)
        self.n_parameters = size * (size + 3) // 2

    def coordinates(self) -> Array:
        return np.nan_to_num(self.obs.reshape(len(self.obs), -1))

    def _moments(self, states: Array, rows: Array, n_states: int) -> Arrays:
        counts, size = np.bincount(states, minlength=n_states), rows.shape[1]
        means, scatters = np.zeros((n_states, size)), np.zeros((n_states, size, size))
        groups = np.split(rows[np.argsort(states.astype(np.int16), kind="stable")], counts.cumsum())
        for k in np.flatnonzero(counts):
            means[k] = np.add.reduce(groups[k]) / counts[k]
            deviations = groups[k] - means[k]
            scatters[k] = deviations.T @ deviations
        return counts[:, None, None], means, scatters

    def typical(self, states: Array, n_states: int) -> Arrays:
        states, rows = self._observed(states)
        rows = rows.reshape(len(rows), -1)
        missing = np.isnan(rows)
        if missing.any():  # each gap takes its state's mean and variance, with no correlation
            shares = self._moments(states, 1.0 * ~missing, n_states)[1] + 1e-300
            means = self._moments(states, np.nan_to_num(rows), n_states)[1] / shares
            rows = np.where(missing, means[states], rows)
        counts, means, scatters = self._moments(states, rows, n_states)
        if missing.any():
            scatters /= np.where(np.eye(rows.shape[1]), shares[:, None, :], 1)
        return means, (self.scatter + scatters) / (counts + 1)

    def _completed(self, rng: Generator, states: Array, rows: Array, current: Arrays) -> Array:
        """Missing coordinates drawn given the others: a free draw, corrected where it is known."""
        steps = np.flatnonzero(np.isnan(rows).any(axis=1))
        if not len(steps):
            return rows
        mu, cov, root = (a[states[steps]] for a in (*current, np.linalg.cholesky(current[1])))
        free, seen = mu + np.matvec(root, rng.standard_normal(mu.shape)), ~np.isnan(rows[steps])
        among_seen = np.where(seen[:, :, None] & seen[:, None, :], cov, np.eye(rows.shape[1]))
        pull = np.linalg.solve(among_seen, np.where(seen, rows[steps] - free, 0)[..., None])
        rows[steps] = np.where(seen, rows[steps], free + (cov @ pull)[..., 0])
        return rows

    def draw(self, rng: Generator, states: Array, current: Arrays) -> Arrays:
        (mu, cov), (states, rows) = current, self._observed(states)
        rows = self._completed(rng, states, rows.reshape(len(rows), -1), current)
        counts, means, scatters = self._moments(states, rows, len(mu))
        identity = np.eye(mu.shape[1])

        evidence = counts * np.linalg.inv(cov)
        whitener = np.linalg.inv(np.linalg.cholesky(evidence + identity / self.reach))
        whitened = np.matvec(whitener, np.matvec(evidence, means)) + rng.standard_normal(mu.shape)
        mu = np.matvec(whitener.mT, whitened)

        gaps = means - mu
        scatters += self.scatter + counts * gaps[:, :, None] * gaps[:, None, :]
        # Bartlett's factor of a Wishart matrix.
        squares = rng.chisquare(self.freedom + counts - np.arange(len(identity)))
        factor = np.tril(rng.standard_normal(cov.shape), -1) + identity * np.sqrt(squares)
        root = np.linalg.cholesky(scatters) @ np.linalg.inv(factor).mT
        return mu, root @ root.mT

    def in_own_units(self, parameters: Arrays) -> Arrays:
        mu, cov = parameters
        return self.center + self.unit * mu, cov * self.unit[:, None] * self.unit


class NormalPrior(MvNormalPrior):
    family = Normal

    def __init__(self, obs: Array) -> None:
        super().__init__(_one_column(obs, Normal))
        self.obs = self.obs[:, 0]

    def typical(self, states: Array, n_states: int) -> Arrays:
        mu, cov = super().typical(states, n_states)
        return mu[:, 0], np.sqrt(cov[:, 0, 0])

    def draw(self, rng: Generator, states: Array, current: Arrays) -> Arrays:
        mu, cov = super().draw(rng, states, (current[0][:, None], current[1][:, None, None] ** 2))
        return mu[:, 0], np.sqrt(cov[:, 0, 0])

    def in_own_units(self, parameters: Arrays) -> Arrays:
        return self.center + self.unit * parameters[0], self.unit * parameters[1]


class PoissonPrior(EmissionPrior):
    """Each rate is Gamma, of shape 1/2, about the mean count."""

    family, n_parameters = Poisson, 1

    def __init__(self, obs: Array) -> None:
        self.obs = obs = _one_column(obs, Poisson)
        require(np.isnan(obs) | is_count(np, obs), obs, "obs_seq", COUNT_RULE)
        self.shape = 0.5
        self.rate = self.shape / max(float(np.nanmean(obs)), 1 / len(obs))

    def coordinates(self) -> Array:
        return np.sqrt(np.nan_to_num(self.obs))[:, None]

    def _posterior(self, states: Array, n_states: int) -> Arrays:
        states, counts = self._observed(states)
        shapes = self.shape + np.bincount(states, counts, n_states)
        return shapes, self.rate + np.bincount(states, minlength=n_states)

    def typical(self, states: Array, n_states: int) -> Arrays:
        return (np.divide(*self._posterior(states, n_states)),)

    def draw(self, rng: Generator, states: Array, current: Arrays) -> Arrays:
        shapes, rates = self._posterior(states, len(current[0]))
        return (rng.standard_gamma(shapes) / rates,)


class CategoricalPrior(EmissionPrior):
    """Each state is Dirichlet, with 1/2 for every symbol that occurs. Those are renumbered."""

    family = Categorical

    def __init__(self, obs: Array) -> None:
        obs = _one_column(obs, Categorical)
        seen = ~np.isnan(obs)
        whole = ~seen | (is_count(np, obs) & (obs <= MAX_SYMBOL))
        require(whole, obs, "obs_seq", f"a symbol must be a whole number from 0 to {MAX_SYMBOL}")
        self.symbols = np.unique(obs[seen]).astype(np.int64)
        self.obs = np.where(seen, self.symbols.searchsorted(obs), np.nan)
        self.n_parameters = len(self.symbols) - 1

    def _posterior(self, states: Array, n_states: int) -> Array:
        (states, symbols), size = self._observed(states), len(self.symbols)
        cells = states * size + symbols.astype(np.int64)
        return 0.5 + np.bincount(cells, minlength=n_states * size).reshape(n_states, size)

    def typical(self, states: Array, n_states: int) -> Arrays:
        alpha = self._posterior(states, n_states)
        return (alpha / alpha.sum(axis=1, keepdims=True),)

    def draw(self, rng: Generator, states: Array, current: Arrays) -> Arrays:
        return (dirichlet(rng, self._posterior(states, len(current[0]))),)

    def in_own_units(self, parameters: Arrays) -> Arrays:
        p = np.zeros((len(parameters[0]), self.symbols[-1] + 1))
        p[:, self.symbols] = parameters[0]
        return (p,)


PRIORS: dict[Any, Any] = {
    prior.family: prior for prior in (NormalPrior, MvNormalPrior, PoissonPrior, CategoricalPrior)
}
