"""Mixtures that join point masses with densities, against their definitions."""

import jax
import numpy as np
import pytest
from hmmkit_strict import StrictBackend
from scipy import optimize, special, stats
from test_compound import TRANS, leaves, with_gaps

import hmmkit as hk

X = np.array([0, 0.25, 1, 0.5, 2, 3.5, -1])
ENDS, COUNT = (X == 0) | (X == 1), (X >= 0) & (X % 1 == 0)
NORMAL, POISSON = stats.norm.pdf(X), stats.poisson.pmf(X, 2)


class Counts:
    """A user's Poisson, which does not say that it is discrete, and is finite between counts."""

    def __init__(self, lam):
        self.lam = lam

    def logdensityof(self, obs_seq):
        x, lam = hk.to_numpy(obs_seq), float(self.lam)
        return x * np.log(lam) - lam - special.gammaln(x + 1)

    def rand(self, rng, n):
        return rng.poisson(self.lam, n)


class LogScale:
    """A user's log-normal, whose score and fit turn to NaN if they ever see a zero."""

    def __init__(self, mu):
        self.mu = mu

    def logdensityof(self, obs_seq):
        logs = hk.namespace(obs_seq).log(obs_seq)
        return -logs - (logs - self.mu) ** 2 / 2 - np.log(2 * np.pi) / 2

    def rand(self, rng, n):
        return rng.lognormal(float(self.mu), 1, n)

    def fit_(self, obs_seq, weights):
        self.mu = weights @ hk.namespace(obs_seq).log(obs_seq) / weights.sum()


def ends(p=0.25):
    return hk.DiscreteNonParametric([0, 1], [p, 1 - p])


def halves(*components):
    return hk.MixtureModel(components)


AT_ENDS = 0.25 * (X == 0) + 0.75 * (X == 1)
CASES = {
    "proportion": (
        halves(hk.Beta(0.5, 0.5), ends()),
        np.where(ENDS, AT_ENDS, stats.beta.pdf(X, 0.5, 0.5)) / 2,
    ),
    "counts": (halves(hk.Normal(), hk.Poisson(2)), np.where(COUNT, POISSON, NORMAL) / 2),
    "users-counts": (halves(hk.Normal(), Counts(2.0)), np.where(COUNT, POISSON, NORMAL) / 2),
    "scipys-counts": (
        halves(hk.Normal(), hk.from_scipy(stats.poisson(2))),
        np.where(COUNT, POISSON, NORMAL) / 2,
    ),
    "bounded-counts": (
        halves(hk.Normal(), hk.Bernoulli(0.75)),
        np.where(ENDS, AT_ENDS, NORMAL) / 2,
    ),
    "symbols": (
        halves(hk.Categorical([0.25, 0.75]), hk.Normal()),
        np.where(ENDS, AT_ENDS, NORMAL) / 2,
    ),
    "a-mass-of-zero": (halves(hk.Normal(), ends(1)), np.where(ENDS, X == 0, NORMAL) / 2),
    "inflated-beside-counts": (
        halves(hk.ZeroInflated(hk.Normal(), 0.2), hk.Poisson(2)),
        np.where(COUNT, POISSON + 0.2 * (X == 0), 0.8 * NORMAL) / 2,
    ),
    "inflated-mixture": (
        hk.ZeroInflated(halves(hk.Normal(), ends()), 0.2),
        0.2 * (X == 0) + 0.4 * np.where(ENDS, AT_ENDS, NORMAL),
    ),
    "inflated-mixture-with-no-zero": (
        hk.ZeroInflated(halves(hk.Normal(), hk.DiscreteNonParametric([0.25], [1])), 0.2),
        np.where(X == 0, 0.2, 0.4 * np.where(X == 0.25, 1, NORMAL)),
    ),
    "nested": (
        halves(halves(hk.Normal(), ends()), hk.Normal()),
        np.where(ENDS, AT_ENDS / 4, 0.75 * NORMAL),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_masses_take_their_values(name):
    dist, expected = CASES[name]
    for backend in ("numpy", "torch", StrictBackend):
        with hk.use_backend(backend):
            found = np.exp(hk.to_numpy(dist.logdensityof([*X, np.nan])))
        np.testing.assert_allclose(found, [*expected, 1], 1e-12)


def test_vectors_yield_to_the_part_with_most_masses():
    dist = halves(hk.Product([ends(), ends()]), hk.IsoNormal([0, 0], 1))
    x, peak = [[0, 1], [0, 0.5], [0, np.nan]], stats.norm.pdf(0)
    expected = [0.25 * 0.75, peak * stats.norm.pdf(0.5), 0.25]
    np.testing.assert_allclose(2 * np.exp(dist.logdensityof(x)), expected)


def wet():
    dists = [
        hk.MixtureModel([hk.Beta(*shapes), ends(p)], [0.8, 0.2])
        for shapes, p in [((0.7, 3), 0.9), ((3, 0.7), 0.2)]
    ]
    return hk.HMM([0.5, 0.5], TRANS, dists)


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-5), ("float32", 1e-3)])
def test_every_fit_reaches_the_maximum(dtype, rtol):
    x = with_gaps(wet(), 300)
    exact, inside = x[(x == 0) | (x == 1)], x[(x > 0) & (x < 1)]
    shapes = stats.beta.fit(inside, floc=0, fscale=1)[:2]
    share = len(exact) / (len(exact) + len(inside))
    expected = [*shapes, 0, 1, 1 - exact.mean(), exact.mean(), 1 - share, share]
    dist = halves(hk.Beta(2, 2), ends())
    guess = hk.HMM([1], [[1]], [dist])
    with hk.use_backend("numpy", dtype=dtype):
        fitted = [fit(guess, x).hmm.dists[0] for fit in (hk.baum_welch, hk.fit_gradient)]
        hk.fit_(dist, x)
    for found in (dist, *fitted):
        np.testing.assert_allclose(leaves(found), expected, rtol)


def test_a_fit_with_no_guess():
    states, x = hk.rand(0, wet(), 400)
    fit = hk.fit_hmm(x, 2, halves(hk.Beta(2, 2), ends()), n_starts=2)
    assert fit.loglikelihood > hk.logdensityof(wet(), x)
    assert np.mean(hk.viterbi(fit.hmm, x).path == states) > 0.9


def test_a_users_density_never_sees_the_masses():
    x = np.array([0, 1, 2.5, 0, 0.3, np.nan])
    guess = hk.HMM([1], [[1]], [halves(LogScale(1.0), ends())])
    for backend in ("numpy", "torch"):
        with hk.use_backend(backend):
            fitted = hk.baum_welch(guess, x).hmm.dists[0]
            slope = hk.logdensity_and_gradient(guess, x).gradient.dists[0].components[0].mu
        assert float(fitted.components[0].mu) == pytest.approx(np.log(0.75) / 2)
        assert float(slope) == pytest.approx(np.log(0.75) - 2)


def test_gradients():
    hmm, x = wet(), with_gaps(wet(), 40)

    def score(shape):
        hmm = wet()
        hmm.dists[1].components[0].beta = shape[0]
        return hk.logdensityof(hmm, x)

    expected = hk.logdensity_and_gradient(hmm, x).gradient
    slope = optimize.approx_fprime([0.7], score)[0]
    assert expected.dists[1].components[0].beta == pytest.approx(slope, 1e-5)
    with hk.use_backend("torch", kernels=False):
        found = hk.logdensity_and_gradient(hmm, x).gradient
    np.testing.assert_allclose(leaves(found), leaves(expected), 1e-8, 1e-8)


def test_under_jit():
    dist = halves(hk.Normal(), hk.DiscreteNonParametric([0.0, 1.0], [0.25, 0.75]))
    found = jax.jit(hk.logdensityof)(dist, X)
    np.testing.assert_allclose(np.exp(found), CASES["symbols"][1], 1e-5)


def test_each_state_has_its_own_masses():
    dists = [halves(hk.Normal(), hk.DiscreteNonParametric([at], [1])) for at in (0, 1)]
    gamma = hk.forward_backward(hk.HMM([0.5, 0.5], np.eye(2), dists), [0.0]).gamma
    np.testing.assert_allclose(gamma[0, 1] / gamma[0, 0], stats.norm.pdf(0))


def test_the_cdf_jumps_at_the_masses():
    expected = (stats.beta.cdf(X, 0.5, 0.5) + 0.25 * (X >= 0) + 0.75 * (X >= 1)) / 2
    np.testing.assert_allclose(CASES["proportion"][0].cdf(X), expected)


def test_saving_keeps_them_apart(tmp_path):
    hk.register(Counts)
    hk.save(CASES["users-counts"][0], tmp_path / "mixture.json")
    found = hk.load(tmp_path / "mixture.json").logdensityof(X)
    np.testing.assert_allclose(np.exp(found), CASES["users-counts"][1])
