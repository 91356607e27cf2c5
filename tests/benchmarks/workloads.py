"""The benchmark's models and data, drawn without any of the libraries that are timed."""

from dataclasses import dataclass

import numpy as np

CALLS = ("forward", "viterbi", "forward_backward", "baum_welch")
EM_ITERATIONS = 5
N_SYMBOLS = 32
N_COORDINATES = 8

# name: (family, states, sequences, steps per sequence)
SIZES = {
    "paper": ("normal", 4, 50, 100),
    "tutorial": ("normal", 3, 1, 10_000),
    "long": ("normal", 8, 1, 500_000),
    "many": ("normal", 16, 1_000, 150),
    "symbols": ("categorical", 8, 100, 2_000),
    "vectors": ("mvnormal", 8, 20, 2_500),
    "wide": ("normal", 128, 8, 1_000),
}


@dataclass
class Workload:
    family: str
    init: np.ndarray
    trans: np.ndarray
    emissions: dict  # parameter name -> array with one row per state
    obs: np.ndarray  # (sequences, steps, ...)

    @property
    def concatenated(self):
        return self.obs.reshape(-1, *self.obs.shape[2:])

    @property
    def lengths(self):
        return np.full(self.obs.shape[0], self.obs.shape[1])


def draw_workload(family, n_states, n_sequences, n_steps, seed=0):
    """A chain that stays with probability 0.9 and otherwise moves to another state at random."""
    rng = np.random.default_rng(seed)
    init = np.full(n_states, 1 / n_states)
    trans = np.full((n_states, n_states), 0.1 / (n_states - 1))
    np.fill_diagonal(trans, 0.9)

    shape = (n_sequences, n_steps)
    jumps = (rng.random(shape) < 0.1) * rng.integers(1, n_states, shape)
    states = (rng.integers(n_states, size=(n_sequences, 1)) + jumps.cumsum(axis=1)) % n_states

    if family == "normal":
        mu = np.linspace(-1.2, 1.2, n_states) * np.sqrt(n_states)
        emissions = {"mu": mu, "sigma": np.ones(n_states)}
        obs = mu[states] + rng.standard_normal(shape)
    elif family == "categorical":
        p = rng.dirichlet(np.ones(N_SYMBOLS), n_states)
        emissions = {"p": p}
        obs = (rng.random((*shape, 1)) > p.cumsum(axis=1)[states, :-1]).sum(axis=-1)
    else:
        mu = rng.standard_normal((n_states, N_COORDINATES))
        roots = rng.standard_normal((n_states, N_COORDINATES, N_COORDINATES))
        cov = (np.eye(N_COORDINATES) + roots @ roots.mT / N_COORDINATES) / 2
        emissions = {"mu": mu, "cov": cov}
        noise = rng.standard_normal((*shape, N_COORDINATES))
        obs = mu[states] + np.matvec(np.linalg.cholesky(cov)[states], noise)
    return Workload(family, init, trans, emissions, obs)
