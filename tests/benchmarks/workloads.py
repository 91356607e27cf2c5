"""The headline benchmarks' models and data, drawn without any of the libraries that are timed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import hmmkit as hk

CALLS = ("forward", "viterbi", "forward_backward", "baum_welch")
EM_ITERATIONS = 5

# name: (family, states, sequences, steps per sequence, symbols or coordinates)
SIZES = {
    "paper": ("normal", 4, 50, 100),
    "tutorial": ("normal", 3, 1, 10_000),
    "long": ("normal", 8, 1, 500_000),
    "many": ("normal", 16, 1_000, 150),
    "symbols": ("categorical", 8, 100, 2_000, 32),
    "vectors": ("mvnormal", 8, 20, 2_500, 8),
    "wide": ("normal", 128, 8, 1_000),
}
GPU_SIZES = {
    "long-4": ("normal", 4, 1, 2**20),
    "long-16": ("normal", 16, 1, 2**20),
    "many-8": ("normal", 8, 4_096, 512),
    "many-32": ("normal", 32, 1_024, 512),
    "wide": ("normal", 256, 64, 1_024),
    "vectors": ("mvnormal", 16, 512, 1_024, 16),
}


@dataclass
class Workload:
    hmm: Any
    obs_seq: np.ndarray
    lengths: np.ndarray
    control_seq: np.ndarray | None = None

    @property
    def is_ragged(self):
        return self.lengths.min() < self.lengths.max()

    def batched(self, array):
        """As (sequences, steps, ...)."""
        return array.reshape(len(self.lengths), -1, *array.shape[1:])


def sticky(n_states):
    """A chain that stays with probability 0.9 and otherwise moves to another state at random."""
    trans = np.full((n_states, n_states), 0.1 / (n_states - 1))
    np.fill_diagonal(trans, 0.9)
    return np.full(n_states, 1 / n_states), trans


def spread_means(n_states):
    return np.linspace(-1.2, 1.2, n_states) * np.sqrt(n_states)


def covariances(rng, n_states, size):
    roots = rng.standard_normal((n_states, size, size))
    return (np.eye(size) + roots @ roots.mT / size) / 2


def draw_workload(family, n_states, n_sequences, n_steps, size=None, seed=0):
    rng, shape = np.random.default_rng(seed), (n_sequences, n_steps)
    jumps = (rng.random(shape) < 0.1) * rng.integers(1, n_states, shape)
    states = (rng.integers(n_states, size=(n_sequences, 1)) + jumps.cumsum(axis=1)) % n_states
    states = states.ravel()

    if family == "normal":
        mu = spread_means(n_states)
        dists, obs = [*map(hk.Normal, mu)], mu[states] + rng.standard_normal(len(states))
    elif family == "categorical":
        p = rng.dirichlet(np.ones(size), n_states)
        dists = [*map(hk.Categorical, p)]
        obs = (rng.random((len(states), 1)) > p.cumsum(axis=1)[states, :-1]).sum(axis=-1)
    else:
        mu, cov = rng.standard_normal((n_states, size)), covariances(rng, n_states, size)
        dists, obs = [*map(hk.MvNormal, mu, cov)], rng.standard_normal((len(states), size))
        for i, root in enumerate(np.linalg.cholesky(cov)):
            obs[states == i] = mu[i] + obs[states == i] @ root.T
    return Workload(hk.HMM(*sticky(n_states), dists), obs, np.full(n_sequences, n_steps))
