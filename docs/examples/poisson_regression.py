"""Counts whose rate depends on covariates, with other coefficients in each state.

Each row of `obs_seq` holds a count and then its covariates. The class gives only a density, so
Baum-Welch fits it by gradient ascent.
"""

import numpy as np

import hmmkit as hk


class PoissonRegression:
    def __init__(self, coefficients):
        self.coefficients = np.array(coefficients, dtype=float)

    def logdensityof(self, obs_seq):
        counts, covariates = obs_seq[:, 0], obs_seq[:, 1:]
        rates = hk.namespace(obs_seq).exp(covariates @ self.coefficients)
        return hk.logdensityof(hk.Poisson(rates), counts)


rng = np.random.default_rng(0)
states = np.arange(3000) // 100 % 2
covariates = np.column_stack([np.ones(3000), rng.normal(size=3000)])
truth = np.array([[0.5, 0.8], [2.0, -0.4]])
counts = rng.poisson(np.exp((covariates * truth[states]).sum(axis=1)))

dists = [PoissonRegression([0, 0]), PoissonRegression([1.5, 0])]
guess = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], dists)
fit = hk.baum_welch(guess, np.column_stack([counts, covariates]))

found = np.array([hk.to_numpy(dist.coefficients) for dist in fit.hmm.dists])
print(f"Coefficients:\n{found.round(2)}\nThe truth:\n{truth}")
