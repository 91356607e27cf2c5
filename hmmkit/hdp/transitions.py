"""The chain of a sticky HDP-HMM in its weak limit of L states, and its Gibbs update.

    popularity ~ Dirichlet(breadth / L),  which is also the distribution of first states
    trans[j]   ~ Dirichlet(strength * ((1 - stickiness) * popularity + stickiness * [j]))

In the terms of Fox, Sudderth, Jordan and Willsky, these are beta, gamma, alpha + kappa and rho.
"""

from typing import NamedTuple

import numpy as np

from ..backend import Array

BREADTH_PRIOR = (1.0, 1.0)  # the shape and rate of a Gamma
STRENGTH_PRIOR = (1.0, 0.01)
STICKINESS_PRIOR = (2.0, 1.0)  # of a Beta


def dirichlet(rng: np.random.Generator, alpha: Array) -> Array:
    """Along the last axis. It works in logarithms, since tiny shapes underflow every draw."""
    logs = np.log(rng.standard_gamma(alpha + 1)) - rng.standard_exponential(alpha.shape) / alpha
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _count_tables(rng: np.random.Generator, customers: Array, weights: Array) -> Array:
    """Seat each count as in a Chinese restaurant, where a new table has the given weight."""
    flat = customers.ravel()
    cells = np.repeat(np.arange(flat.size), flat)
    seated = np.arange(len(cells)) - (flat.cumsum() - flat)[cells]
    weight = np.broadcast_to(weights, customers.shape).ravel()[cells]
    opens = rng.random(len(cells)) * (weight + seated) <= weight
    return np.bincount(cells[opens], minlength=flat.size).reshape(customers.shape)


def _concentration(
    rng: np.random.Generator, current: float, customers: Array, n_tables: int, prior: Array
) -> float:
    """Given how many tables some restaurants share, through a Beta variable for each."""
    customers = customers[customers > 0]
    shares = np.log(rng.standard_gamma(current + 1, len(customers)))
    shares -= rng.standard_exponential(len(customers)) / current
    log_betas = shares - np.logaddexp(shares, np.log(rng.standard_gamma(customers)))
    return float(rng.standard_gamma(prior[0] + n_tables) / (prior[1] - log_betas.sum()))


def count_moves(states: Array, seq_ends: Array, n_states: int) -> Array:
    """(N + 1, N): the moves of a path, and in the last row its first states."""
    previous = np.roll(states, 1)
    previous[seq_ends % len(states)] = n_states
    counts = np.bincount(previous * n_states + states, minlength=(n_states + 1) * n_states)
    return counts.reshape(-1, n_states)


class Transitions(NamedTuple):
    popularity: Array
    trans: Array
    breadth: float = 1.0
    strength: float = 20.0
    stickiness: float = 0.8

    def pseudocounts(self) -> Array:
        stay = self.stickiness * np.eye(len(self.popularity))
        return self.strength * ((1 - self.stickiness) * self.popularity + stay)

    def update(self, rng: np.random.Generator, counts: Array) -> "Transitions":
        """Draw everything anew, given `count_moves` of a path."""
        moves, starts, n_states = counts[:-1], counts[-1], counts.shape[1]
        tables = _count_tables(rng, moves, self.pseudocounts())
        by_chance = (1 - self.stickiness) * self.popularity
        sticky = rng.binomial(tables.diagonal(), self.stickiness / (self.stickiness + by_chance))
        votes, n_tables = tables.sum(axis=0) - sticky + starts, tables.sum()

        n_dishes = _count_tables(rng, votes, self.breadth / n_states).sum()
        breadth = _concentration(rng, self.breadth, votes.sum()[None], n_dishes, BREADTH_PRIOR)
        drawn = Transitions(
            dirichlet(rng, breadth / n_states + votes),
            self.trans,
            breadth,
            _concentration(rng, self.strength, moves.sum(axis=1), n_tables, STRENGTH_PRIOR),
            rng.beta(*np.add(STICKINESS_PRIOR, (sticky.sum(), n_tables - sticky.sum()))),
        )
        return drawn._replace(trans=dirichlet(rng, drawn.pseudocounts() + moves))
