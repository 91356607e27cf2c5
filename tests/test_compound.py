"""Mixtures, products and extra zeros, against their definitions."""

import copy

import jax
import numpy as np
import pytest
from hmmkit_strict import StrictBackend
from scipy import optimize, stats

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance import check_distribution

TRANS = [[0.9, 0.1], [0.2, 0.8]]


class Wait:
    """A user's exponential distribution, with a prior that pulls its rate towards zero."""

    constraints = {"rate": "positive"}  # noqa: RUF012

    def __init__(self, rate):
        self.rate = rate

    def logdensityof(self, obs_seq):
        return hk.namespace(obs_seq).log(self.rate) - self.rate * obs_seq

    def rand(self, rng, n):
        return rng.exponential(1 / float(self.rate), n)

    def log_prior(self):
        return -3 * self.rate

    def fit_(self, obs_seq, weights):
        self.rate = weights.sum() / (weights @ obs_seq + 3)


def elk(p=(0.1, 0.0)):
    steps, angles = [hk.Gamma(1.2, 0.3), hk.Gamma(2, 2)], [hk.VonMises(3, 1), hk.VonMises(0, 2)]
    dists = [hk.Product([hk.ZeroInflated(s, q), a]) for s, q, a in zip(steps, p, angles)]
    return hk.HMM([0.5, 0.5], TRANS, dists)


def nested():
    def state(shift):
        waits = hk.MixtureModel([Wait(1.0 + shift), hk.LogNormal(shift, 0.5)], [0.4, 0.6])
        return hk.Product([hk.ZeroInflated(waits, 0.2), hk.ZeroInflated(hk.Poisson(shift), 0.3)])

    return hk.HMM([0.5, 0.5], TRANS, [hk.MixtureModel([state(1), state(2)]), state(4)])


def with_gaps(hmm, n_steps):
    x = hk.rand(0, hmm, n_steps).obs_seq
    return np.where(np.random.default_rng(0).random(x.shape) < 0.15, np.nan, x)


def leaves(model):
    return np.concatenate([hk.to_numpy(leaf).ravel() for leaf in tree.flatten(model)[0]])


X = np.array([0, 1, 3, 0, 2.0])
ZERO, GAMMA, POISSON = X == 0, stats.gamma(0.5, scale=2), stats.poisson(2)
GAMMA_PDF = np.where(ZERO, 0, GAMMA.pdf(X))
SCALARS = {
    "mixture": (
        hk.MixtureModel([hk.Normal(0, 1), hk.Laplace(2, 1), hk.Normal(3, 2)], [0.2, 0.3, 0.5]),
        0.2 * stats.norm.pdf(X) + 0.3 * stats.laplace.pdf(X, 2) + 0.5 * stats.norm.pdf(X, 3, 2),
        0.2 * stats.norm.cdf(X) + 0.3 * stats.laplace.cdf(X, 2) + 0.5 * stats.norm.cdf(X, 3, 2),
    ),
    "inflated-counts": (
        hk.ZeroInflated(hk.Poisson(2), 0.3),
        0.3 * ZERO + 0.7 * POISSON.pmf(X),
        0.3 + 0.7 * POISSON.cdf(X),
    ),
    "inflated-density": (
        hk.ZeroInflated(hk.Gamma(0.5, 2), 0.3),
        0.3 * ZERO + 0.7 * GAMMA_PDF,
        0.3 + 0.7 * GAMMA.cdf(X),
    ),
    "inflated-twice": (
        hk.ZeroInflated(hk.ZeroInflated(hk.Gamma(0.5, 2), 0.5), 0.2),
        0.6 * ZERO + 0.4 * GAMMA_PDF,
        0.6 + 0.4 * GAMMA.cdf(X),
    ),
    "mass-beside-density": (
        hk.MixtureModel([hk.ZeroInflated(hk.Gamma(0.5, 2), 0.4), hk.Exponential(1)]),
        0.2 * ZERO + 0.3 * GAMMA_PDF + 0.5 * ~ZERO * np.exp(-X),
        0.2 + 0.3 * GAMMA.cdf(X) + 0.5 * stats.expon.cdf(X),
    ),
}


@pytest.mark.parametrize("name", SCALARS)
def test_density_and_cdf(name):
    dist, density, cdf = SCALARS[name]
    for backend in ("numpy", "torch", StrictBackend):
        with hk.use_backend(backend):
            found = hk.to_numpy(dist.logdensityof([*X, np.nan]))
            np.testing.assert_allclose(found, [*np.log(density), 0], 1e-12)
            np.testing.assert_allclose(hk.to_numpy(dist.cdf([*X, np.nan])), [*cdf, np.nan], 1e-12)
    assert dist.discrete == (name == "inflated-counts")


@pytest.mark.parametrize(
    "dist", [*(entry[0] for entry in SCALARS.values()), *elk().dists, *nested().dists]
)
def test_follows_the_protocol(dist, monkeypatch):
    monkeypatch.setattr("hmmkit_conformance.distribution._on_other_backends", lambda *_: [])
    report = check_distribution(dist)
    assert report.passed, str(report)


def test_a_product_leaves_out_what_is_missing():
    dist = hk.Product([hk.Normal(1, 2), hk.Poisson(3)])
    x = np.array([[0.5, 2], [np.nan, 4], [1.5, np.nan], [np.nan, np.nan]])
    parts = [stats.norm.logpdf(x[:, 0], 1, 2), stats.poisson.logpmf(x[:, 1], 3)]
    np.testing.assert_allclose(dist.logdensityof(x), np.nansum(parts, axis=0))
    assert dist.logdensityof(x[0]) == pytest.approx(parts[0][0] + parts[1][0])
    dist.fit_(x, [1, 3, 1, 9])
    np.testing.assert_allclose(leaves(dist), [1, 0.5, 3.5])


def test_a_mixture_takes_one_exact_step_and_separates_repeats():
    x, weights = np.linspace(-2, 5, 30), np.linspace(1, 2, 30)
    shared = hk.Normal(0, 1)
    dist = hk.MixtureModel([shared, hk.Normal(3, 1), shared], [0.1, 0.5, 0.4])
    joint = dist.prior * stats.norm.pdf(x[:, None], [0, 3, 0])
    shares = weights[:, None] * joint / joint.sum(axis=1, keepdims=True)
    dist.fit_(x, weights)
    np.testing.assert_allclose(dist.prior, shares.sum(axis=0) / weights.sum())
    np.testing.assert_allclose([c.mu for c in dist.components], x @ shares / shares.sum(axis=0))
    assert dist.components[0] is not dist.components[2]


def test_an_object_repeated_at_depth_is_fitted_as_copies():
    shared = hk.ZeroInflated(hk.Exponential(1), 0.5)
    guess = hk.HMM([1], [[1]], [hk.Product([shared, shared, hk.ZeroInflated(shared.dist, 0.5)])])
    fit = hk.baum_welch(guess, [[0, 2, 0], [1, 4, 0], [3, 0, 9], [0, 6, 0]])
    np.testing.assert_allclose(leaves(fit.hmm.dists), [2, 0.5, 4, 0.25, 9, 0.75])
    assert leaves(shared).tolist() == [1, 0.5]


def test_a_mixture_of_vectors_marginalises_gaps():
    dist = hk.MixtureModel([hk.MvNormal([0, 0], [[1, 0.5], [0.5, 2]]), hk.IsoNormal([3, 1], 4)])
    expected = np.log((stats.norm.pdf(1) + stats.norm.pdf(1, 3, 2)) / 2)
    assert dist.logdensityof([1, np.nan]) == pytest.approx(expected)


def test_inflated_counts_reach_the_maximum():
    x = hk.rand(0, hk.ZeroInflated(hk.Poisson(1.5), 0.3), 300)
    best = optimize.minimize(
        lambda v: -np.log(v[1] * (x == 0) + (1 - v[1]) * stats.poisson.pmf(x, v[0])).sum(),
        [1, 0.5],
        bounds=[(0.1, 5), (0.01, 0.9)],
    )
    guess = hk.HMM([1], [[1]], [hk.ZeroInflated(hk.Poisson(3), 0.5)])
    for fit in (hk.baum_welch(guess, x, atol=1e-10), hk.fit_gradient(guess, x)):
        np.testing.assert_allclose(leaves(fit.hmm.dists), best.x, 1e-4)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_elk_model_with_a_state_that_has_no_zeros(dtype):
    x = with_gaps(elk(), 600)
    with hk.use_backend("numpy", dtype=dtype):
        fit = hk.baum_welch(elk((0.05, 0.001)), x, max_iterations=40)
        exact = hk.baum_welch(elk(), x, max_iterations=40)
    resting, moving = (dist.components[0] for dist in fit.hmm.dists)
    assert resting.p == pytest.approx(0.1, abs=0.03) and moving.p < 0.02
    assert moving.dist.alpha * moving.dist.theta == pytest.approx(4, rel=0.15)
    assert exact.hmm.dists[1].components[0].p == 0


def test_fit_gradient_agrees_with_baum_welch_under_a_prior():
    dists = [hk.Product([hk.ZeroInflated(Wait(rate), 0.2)]) for rate in (5, 1)]
    guess = hk.HMM([1, 0], TRANS, dists)
    assert hk.logdensityof(guess) == -18
    x = hk.rand(0, guess, 150).obs_seq
    expected = hk.baum_welch(guess, x, atol=1e-9, max_iterations=500)
    np.testing.assert_allclose(leaves(hk.fit_gradient(guess, x).hmm), leaves(expected.hmm), 2e-3)


@pytest.mark.parametrize("model", [elk, nested])
def test_backends_agree(model):
    hmm, x = model(), with_gaps(model(), 60)

    def results():
        fit = hk.baum_welch(hmm, x, max_iterations=2)
        return leaves([*hk.logdensity_and_gradient(hmm, x), fit.hmm, fit.loglikelihood])

    expected = results()
    with hk.use_backend("torch"):
        np.testing.assert_allclose(results(), expected, 1e-6, 1e-6)


def test_gradients_under_jit():
    hmm, x = elk(), with_gaps(elk(), 30)
    expected = hk.logdensity_and_gradient(hmm, x).gradient
    with jax.enable_x64(True):
        found = jax.jit(jax.grad(hk.logdensityof))(hmm, x)
    np.testing.assert_allclose(leaves(found), leaves(expected), 1e-6, 1e-6)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_weight_of_zero_has_its_slope(backend):
    dist = hk.MixtureModel([hk.Normal(0, 1), hk.Normal(1, 1)], [1, 0])
    with hk.use_backend(backend):
        gradient = hk.logdensity_and_gradient(hk.HMM([1], [[1]], [dist]), [2.0]).gradient
    np.testing.assert_allclose(hk.to_numpy(gradient.dists[0].prior), [1, np.exp(1.5)], 1e-6)


def test_parameters_per_step():
    p, lam = np.linspace(0, 1, 5), np.arange(1.0, 6)
    dist = hk.ZeroInflated(hk.Poisson(lam), p)
    expected = p * ZERO + (1 - p) * stats.poisson.pmf(X, lam)
    np.testing.assert_allclose(np.exp(dist.logdensityof(X)), expected)
    np.testing.assert_allclose(dist.cdf(X), p + (1 - p) * stats.poisson.cdf(X, lam))
    assert hk.rand(0, dist, 5)[-1] == 0
    with pytest.raises(ValueError, match="has a vector"):
        hk.logdensityof(hk.HMM([1], [[1]], [dist]), X)


def test_warnings_name_the_component():
    dist = hk.MixtureModel([hk.Normal(0, 1), hk.Normal(1e6, 1)])
    with pytest.warns(hk.FitWarning, match=r"dists\[0\].components\[1\] was given no weight"):
        fit = hk.baum_welch(hk.HMM([1], [[1]], [dist]), X)
    assert fit.hmm.dists[0].prior.tolist() == [1, 0]
    with pytest.warns(hk.FitWarning, match="State 1 was given no weight"):
        hk.baum_welch(hk.HMM([1, 0], np.eye(2), [hk.Product([hk.Normal()])] * 2), X)


def test_a_subclass_may_call_what_it_replaced():
    class Tempered(hk.MixtureModel):
        def logdensityof(self, obs_seq):
            return super().logdensityof(obs_seq) / 2

    plain = SCALARS["mixture"][0]
    dist = Tempered(copy.deepcopy(plain.components), plain.prior)
    np.testing.assert_allclose(hk.logdensityof(dist, X), plain.logdensityof(X) / 2)
    hk.fit_(dist, X)
    assert dist.logdensityof(X).sum() > plain.logdensityof(X).sum() / 2


def test_mistakes_are_named():
    class Unsampled:
        def logdensityof(self, obs_seq):
            return 0 * obs_seq

    edited = hk.Product([hk.Normal(), hk.ZeroInflated(hk.Gamma(), 0.1)])
    edited.components[1].dist.alpha = -1.0
    for error, message, call in [
        (ValueError, r"components\[1\].dist.alpha", lambda: edited.logdensityof([[1, 1]])),
        (ValueError, r"shape \(T, 1\)", lambda: hk.Product([hk.Normal()]).logdensityof([[1, 2]])),
        (ValueError, "gives vectors", lambda: hk.Product([hk.IsoNormal([0, 0], 1)])),
        (ValueError, "prior has 2", lambda: hk.MixtureModel([hk.Normal()], [0.5, 0.5])),
        (ValueError, r"obs_seq\[1\]", lambda: hk.Product([hk.Poisson()]).fit_([[1], [-1]])),
        (ValueError, r"obs_seq\[1\]", lambda: hk.ZeroInflated(hk.Gamma(), 0.1).fit_([1, -1])),
        (TypeError, "from_scipy", lambda: hk.MixtureModel([stats.norm()])),
        (TypeError, "discrete = True", lambda: hk.ZeroInflated(Unsampled(), 0.1)),
        (TypeError, "no method cdf", lambda: hk.MixtureModel([Unsampled()]).cdf(X)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_gradients_on_the_host_are_those_of_autodiff():
    def state(k):
        waits = hk.MixtureModel([hk.ZeroInflated(hk.Gamma(2, 1 + k), 0.3 * k), hk.Weibull(2, 3)])
        counts = hk.MixtureModel([hk.ZeroInflated(hk.Poisson(2), 0.2), hk.Binomial(4)], [1, 0])
        return hk.Product([waits, counts])

    hmm = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [state(0), state(1)])
    obs_seq = hk.rand(0, hmm, 200).obs_seq
    obs_seq.flat[::7] = obs_seq[5] = np.nan
    with hk.use_backend("torch", kernels=False):
        expected = tree.flatten(hk.logdensity_and_gradient(hmm, obs_seq).gradient)[0]
    for found, leaf in zip(tree.flatten(hk.logdensity_and_gradient(hmm, obs_seq)[1])[0], expected):
        np.testing.assert_allclose(found, leaf, rtol=1e-9, atol=1e-9)
