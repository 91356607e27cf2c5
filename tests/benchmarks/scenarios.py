"""The sweep's workloads: every family, every kind of model, and awkward shapes of data."""

import zlib

import numpy as np
from scipy import sparse
from workloads import Workload, covariances, spread_means, sticky

import hmmkit as hk

# name: the choices of a number of states, and the least and most steps
SIZES = {"small": ((2, 3, 4, 5), 2_000, 5_000), "large": ((5, 7, 9, 11), 80_000, 120_000)}


class OwnNormal:
    def __init__(self, mu, sigma):
        self.mu, self.sigma = mu, sigma

    def logdensityof(self, obs_seq):
        z = (obs_seq - self.mu) / self.sigma
        return -0.5 * z * z - hk.namespace(obs_seq).log(self.sigma * np.sqrt(2 * np.pi))

    def rand(self, rng, n):
        return self.mu + self.sigma * rng.standard_normal(n)

    def fit_(self, obs_seq, weights):
        total = weights.sum()
        self.mu = (weights * obs_seq).sum() / total
        self.sigma = ((weights * (obs_seq - self.mu) ** 2).sum() / total) ** 0.5


def _vectors(size):
    return lambda rng, k: hk.MvNormal(rng.normal(size=size), covariances(rng, 1, size)[0])


# Each makes a state's distribution from a generator and a level k, which is between 0 and 1.
FAMILIES = {
    "Normal": lambda rng, k: hk.Normal(8 * k, 1),
    "Bernoulli": lambda rng, k: hk.Bernoulli(k),
    "Beta": lambda rng, k: hk.Beta(2 + 9 * k, 11 - 9 * k),
    "Binomial": lambda rng, k: hk.Binomial(20, k),
    "Categorical": lambda rng, k: hk.Categorical(rng.dirichlet(np.ones(21))),
    "Chi": lambda rng, k: hk.Chi(2 + 30 * k),
    "Chisq": lambda rng, k: hk.Chisq(3 + 30 * k),
    "DiagNormal": lambda rng, k: hk.DiagNormal(rng.normal(size=3), rng.uniform(0.5, 1, 3)),
    "Dirichlet": lambda rng, k: hk.Dirichlet(rng.uniform(2, 9, 3)),
    "DiscreteNonParametric": lambda rng, k: hk.DiscreteNonParametric(
        np.arange(6) / 2, rng.dirichlet(np.ones(6))
    ),
    "Exponential": lambda rng, k: hk.Exponential(50**k),
    "Gamma": lambda rng, k: hk.Gamma(3 + 20 * k, 1),
    "Geometric": lambda rng, k: hk.Geometric(k),
    "InverseGaussian": lambda rng, k: hk.InverseGaussian(1 + 5 * k, 30),
    "IsoNormal": lambda rng, k: hk.IsoNormal(rng.normal(size=3), 0.7),
    "Laplace": lambda rng, k: hk.Laplace(8 * k, 1),
    "LocationScaleTDist": lambda rng, k: hk.LocationScaleTDist(8 * k, 1, 5),
    "LogNormal": lambda rng, k: hk.LogNormal(3 * k, 0.4),
    "Multinomial": lambda rng, k: hk.Multinomial(10, rng.dirichlet(np.ones(4))),
    "MvNormal": _vectors(3),
    "NegativeBinomial": lambda rng, k: hk.NegativeBinomial(8, 0.1 + 0.8 * k),
    "Poisson": lambda rng, k: hk.Poisson(30 * k),
    "Uniform": lambda rng, k: hk.Uniform(4 * k, 4 * k + 3),
    "VonMises": lambda rng, k: hk.VonMises(6 * k - 3, 5),
    "Weibull": lambda rng, k: hk.Weibull(3, 1 + 8 * k),
    "mixture": lambda rng, k: hk.MixtureModel([hk.Normal(12 * k + d, 1) for d in (0, 2, 9)]),
    "product": lambda rng, k: hk.Product([hk.Normal(8 * k, 1), hk.Poisson(30 * k)]),
    "zero-inflated": lambda rng, k: hk.ZeroInflated(hk.Gamma(3 + 20 * k, 1), 0.2),
    "own class": lambda rng, k: OwnNormal(8 * k, 1.0),
    "50-D": _vectors(50),
    "50-D diagonal": lambda rng, k: hk.DiagNormal(rng.normal(size=50) / 3, rng.uniform(0.5, 1, 50)),
}


def _normals(n_states):
    return [*map(hk.Normal, spread_means(n_states))]


def _sampled(rng, hmm, lengths, control_seq=None):
    """One run of the chain, cut into sequences."""
    steps = int(np.sum(lengths)) if control_seq is None else control_seq
    return Workload(hmm, hk.rand(rng, hmm, steps).obs_seq, np.array(lengths), control_seq)


def _of_family(make):
    def scenario(rng, n_states, n_steps):
        dists = [make(rng, (i + 0.5) / n_states) for i in range(n_states)]
        n_steps //= 5 if getattr(dists[0], "step_shape", ()) == (50,) else 1
        return _sampled(rng, hk.HMM(*sticky(n_states), dists), [n_steps // 4] * 4)

    return scenario


def _of_lengths(lengths, states=lambda n_states: n_states):
    def scenario(rng, n_states, n_steps):
        n_states = states(n_states)
        return _sampled(rng, hk.HMM(*sticky(n_states), _normals(n_states)), lengths(rng, n_steps))

    return scenario


def _with_gaps(family):
    def scenario(rng, *sizes):
        workload = _of_family(FAMILIES[family])(rng, *sizes)
        workload.obs_seq[rng.random(workload.obs_seq.shape) < 0.1] = np.nan
        return workload

    return scenario


def _float32(rng, n_states, n_steps):
    dists = [hk.Normal(mu, np.float32(1)) for mu in spread_means(n_states).astype(np.float32)]
    hmm = hk.HMM(*(array.astype(np.float32) for array in sticky(n_states)), dists)
    return _sampled(rng, hmm, [n_steps // 4] * 4)


def _left_to_right(length):
    def scenario(rng, n_states, n_steps):
        steps = length or n_steps
        trans = np.eye(n_states) + n_states / steps * np.eye(n_states, k=1)
        trans /= trans.sum(axis=1, keepdims=True)
        hmm = hk.HMM(np.eye(n_states)[0], trans, _normals(n_states))
        obs = [hk.rand(rng, hmm, steps).obs_seq for _ in range(n_steps // steps)]
        return Workload(hmm, np.concatenate(obs), np.full(len(obs), steps))

    return scenario


def _of_model(build, controls=lambda rng, n_steps: None, share=1):
    def scenario(rng, n_states, n_steps):
        hmm, n_steps = build(rng, *sticky(n_states), _normals(n_states)), n_steps // share // 4 * 4
        return _sampled(rng, hmm, [n_steps // 4] * 4, controls(rng, n_steps))

    return scenario


def _banded(rng, init, trans, dists):
    size = 20 * len(init)
    band = sparse.diags_array([1.0, 8, 1], offsets=range(-1, 2), shape=(size, size))
    band = sparse.csr_array(band / band.sum(axis=1)[:, None])
    return hk.HMM(np.ones(size) / size, band, _normals(size))


def _regression(rng, init, trans, dists):
    dists = [hk.LinearRegression([dist.mu, *rng.normal(size=2)]) for dist in dists]
    return hk.ControlledEmissionHMM(init, trans, dists)


def _autoregression(rng, n_states, n_steps):
    dists = [hk.Autoregression([0.5, -0.2], mu) for mu in spread_means(n_states)]
    workload = _sampled(rng, hk.ControlledEmissionHMM(*sticky(n_states), dists), [n_steps])
    workload.control_seq = hk.lagged(workload.obs_seq, 2)
    return workload


def _softmax(rng, init, trans, dists):
    weights = 0.3 * rng.normal(size=(2, *trans.shape))
    return hk.HMM(init, hk.SoftmaxTransitions(np.log(trans), weights), dists)


def _semi_markov(rng, init, trans, dists):
    changes = (1 - np.eye(len(init))) / (len(init) - 1)
    return hk.HSMM(init, changes, dists, [hk.Poisson(9)] * len(init))


def _cycle(rng, init, trans, dists):
    return hk.HMM(init, np.roll(np.eye(len(init)), 1, axis=1), dists)


SCENARIOS = {name: _of_family(make) for name, make in FAMILIES.items()} | {
    "one sequence": _of_lengths(lambda rng, n: [n]),
    "odd states": _of_lengths(lambda rng, n: [n // 32] * 8, lambda n: 4 * n + 1),
    "5-step sequences": _of_lengths(lambda rng, n: [5] * (n if n > 50_000 else n // 5)),
    "long among short": _of_lengths(
        lambda rng, n: rng.permutation([n // 2, *rng.integers(1, 20, n // 20)])
    ),
    "left-to-right": _left_to_right(200),
    "left-to-right, long": _left_to_right(None),
    "cycle": _of_model(_cycle),
    "missing": _with_gaps("Normal"),
    "missing coordinates": _with_gaps("MvNormal"),
    "float32": _float32,
    "stationary": _of_model(lambda rng, init, trans, dists: hk.HMM("stationary", trans, dists)),
    "prior": _of_model(lambda rng, *parts: hk.HMM(*parts, trans_prior=hk.DirichletPrior(2))),
    "sparse": _of_model(_banded, share=10),
    "periodic": _of_model(
        lambda rng, init, trans, dists: hk.PeriodicHMM(init, [trans] * 7, [dists] * 7),
        lambda rng, n: np.arange(n),
    ),
    "regression": _of_model(_regression, lambda rng, n: np.c_[np.ones(n), rng.normal(size=(n, 2))]),
    "autoregression": _autoregression,
    "softmax": _of_model(_softmax, lambda rng, n: rng.normal(size=(n, 2)), share=4),
    "semi-Markov": _of_model(_semi_markov, share=4),
}


def draw_scenario(name, size, seed, times=1):
    """`times` multiplies the steps, and changes nothing else."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{name} {size}".encode())])
    states, least, most = SIZES[size]
    return SCENARIOS[name](rng, int(rng.choice(states)), times * int(rng.integers(least, most)))


def plain_like(workload):
    """A Normal model with as many states, on sequences of the same lengths."""
    n_states = len(workload.hmm)
    hmm = hk.HMM(*sticky(n_states), _normals(n_states))
    return _sampled(np.random.default_rng(0), hmm, workload.lengths)
