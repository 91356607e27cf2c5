"""The families beyond the first six, against SciPy and the definition of a weighted fit."""

import copy
import math

import jax
import numpy as np
import pytest
import torch
from hmmkit_strict import StrictBackend
from scipy import optimize, stats

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance import check_distribution

VALUES, CHANCES = [4.0, -1.5, 0.25], [0.2, 0.5, 0.3]
# Each family's parameters, and what makes SciPy's distribution from them.
FAMILIES = {
    "LogNormal": ((0.3, 0.7), lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu))),
    "Exponential": ((2.5,), lambda theta: stats.expon(scale=theta)),
    "InverseGaussian": ((1.5, 4.0), lambda mu, lam: stats.invgauss(mu / lam, scale=lam)),
    "Chisq": ((3.5,), stats.chi2),
    "Chi": ((3.5,), stats.chi),
    "Weibull": ((1.7, 2.0), lambda alpha, theta: stats.weibull_min(alpha, scale=theta)),
    "Beta": ((0.9, 3.0), stats.beta),
    "Uniform": ((-1.0, 2.5), lambda a, b: stats.uniform(a, b - a)),
    "Laplace": ((1.0, 0.6), stats.laplace),
    "LocationScaleTDist": ((1.0, 0.6, 3.0), lambda mu, sigma, nu: stats.t(nu, mu, sigma)),
    "VonMises": ((0.4, 2.5), lambda mu, kappa: stats.vonmises(kappa, mu)),
    "Bernoulli": ((0.3,), stats.bernoulli),
    "Binomial": ((12, 0.3), stats.binom),
    "Geometric": ((0.3,), lambda p: stats.geom(p, -1)),
    "NegativeBinomial": ((2.5, 0.3), stats.nbinom),
    "DiscreteNonParametric": ((VALUES, CHANCES), lambda *given: stats.rv_discrete(values=given)),
    "Multinomial": ((7, CHANCES), stats.multinomial),
    "Dirichlet": (([0.8, 2.0, 5.0],), stats.dirichlet),
    "IsoNormal": (([1.0, -2.0], 0.5), stats.multivariate_normal),
}
NUMBERS = {name: entry for name, entry in FAMILIES.items() if tree.is_leaf(entry[0][-1])} | {
    "Normal": ((1.0, 2.0), stats.norm),
    "Gamma": ((2.0, 3.0), lambda alpha, theta: stats.gamma(alpha, scale=theta)),
    "Poisson": ((3.0,), stats.poisson),
}
del NUMBERS["IsoNormal"]
CONTINUOUS = [name for name in NUMBERS if not getattr(hk, name).discrete]
TRANS = [[0.8, 0.2], [0.3, 0.7]]


def build(name, parameters=None):
    return getattr(hk, name)(*(parameters or (FAMILIES | NUMBERS)[name][0]))


def reference(name, x, parameters=None):
    given, make = (FAMILIES | NUMBERS)[name]
    frozen = make(*(given if parameters is None else parameters))
    if name == "Dirichlet":
        return frozen.logpdf(x.T)
    return frozen.logpdf(x) if name in [*CONTINUOUS, "IsoNormal"] else frozen.logpmf(x)


def score(dist, x):
    return hk.to_numpy(dist.logdensityof(x))


def two_states(name):
    """The second state is the family fitted to a few of its draws, and so differs a little."""
    other = build(name)
    other.fit_(hk.rand(5, other, 25))
    return hk.HMM([0.4, 0.6], TRANS, [build(name), other])


def leaves(model):
    return np.concatenate([hk.to_numpy(leaf).ravel() for leaf in tree.flatten(model)[0]])


@pytest.mark.parametrize("name", FAMILIES)
def test_logdensity_matches_scipy(name):
    x = hk.rand(0, build(name), 101)
    expected = reference(name, x)
    for backend, kernels in [("numpy", True), (StrictBackend, False), ("torch", False)]:
        with hk.use_backend(backend, kernels=kernels):
            np.testing.assert_allclose(score(build(name), x), expected, 1e-12, 1e-12)
    assert build(name).logdensityof(x[0]) == pytest.approx(expected[0])
    with_gap = np.concatenate([x, np.full_like(x[:1], np.nan, float)])
    np.testing.assert_allclose(score(build(name), with_gap), [*expected, 0], 1e-12, 1e-12)


@pytest.mark.parametrize("name", FAMILIES)
def test_follows_the_protocol(name, monkeypatch):
    monkeypatch.setattr("hmmkit_conformance.distribution._on_other_backends", lambda *_: [])
    report = check_distribution(build(name))
    assert report.passed, str(report)


@pytest.mark.parametrize("name", NUMBERS)
def test_cdf_and_parameters_per_step(name):
    given, make = NUMBERS[name]
    x = hk.rand(0, build(name), 20).astype(float)
    x = x.clip(-2.5, 2.5) if name == "VonMises" else x
    probes = np.append(x, [np.nan, -2.6, 0.5])
    np.testing.assert_allclose(build(name).cdf(probes), make(*given).cdf(probes), 1e-9, 1e-14)
    for k, value in enumerate(given):
        varied = value + np.arange(20) if type(value) is int else value * np.linspace(1, 1.2, 20)
        parameters = (*given[:k], varied, *given[k + 1 :])
        dist = build(name, parameters)
        np.testing.assert_allclose(score(dist, x), reference(name, x, parameters), 1e-11, 1e-11)
        np.testing.assert_allclose(dist.cdf(x), make(*parameters).cdf(x), 1e-9)
        assert np.isfinite(score(dist, hk.rand(0, dist, 20))).all()


def test_cdf_of_tables():
    found = hk.DiscreteNonParametric(VALUES, CHANCES).cdf([-2, -1.5, 1, 4])
    np.testing.assert_allclose(found, [0, 0.5, 0.8, 1])
    np.testing.assert_allclose(hk.Categorical(CHANCES).cdf([-1, 0, 1.5, 7]), [0, 0.2, 0.7, 1])
    assert not hasattr(hk.Dirichlet([1, 2]), "cdf")


@pytest.mark.parametrize("name", FAMILIES)
def test_no_nearby_parameters_beat_the_fit(name):
    x, weights = hk.rand(0, build(name), 203), np.random.default_rng(0).random(203) ** 2
    dist = build(name)
    dist.fit_(x, weights)
    fitted = [getattr(dist, key) for key in dist.domains]
    best = weights @ score(dist, x)
    for k, (value, constraint) in enumerate(zip(fitted, dist.constraints.values())):
        if constraint == "constant":
            assert np.array_equal(value, FAMILIES[name][0][k])
            continue
        for index, side in np.ndindex(np.size(value), 2):
            nudged = value * (1 + np.eye(np.size(value))[index] * (2e-4 * side - 1e-4))
            nudged = nudged / nudged.sum() if constraint == "probabilities" else nudged.squeeze()
            assert weights @ reference(name, x, [*fitted[:k], nudged, *fitted[k + 1 :]]) < best

    for backend, dtype, tolerance in [(StrictBackend, None, 1e-9), ("torch", "float32", 1e-3)]:
        with hk.use_backend(backend, dtype=dtype, kernels=False):
            other = build(name)
            other.fit_(x, weights)
        np.testing.assert_allclose(leaves(other), leaves(dist), tolerance)


@pytest.mark.parametrize("name", ["Weibull", "Beta", "NegativeBinomial", "LocationScaleTDist"])
def test_one_fit_from_far_away_finds_the_optimisers_maximum(name):
    given, x = FAMILIES[name][0], hk.rand(1, build(name), 150)
    best = optimize.minimize(lambda v: -reference(name, x, v).sum(), given, method="Nelder-Mead")
    dist = build(name, [value / 1000 if value < 1 else value * 50 for value in given])
    dist.fit_(x)
    assert score(dist, x).sum() == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_agree_with_autodiff_and_differences(name):
    hmm = two_states(name)
    x = hk.rand(0, hmm, 40).obs_seq.astype(float)
    x[3] = np.nan
    if name == "Laplace":  # away from the kink
        x += 1e-3
    analytic = hk.logdensity_and_gradient(hmm, x).gradient
    with hk.use_backend("torch", kernels=False):
        found = hk.logdensity_and_gradient(hmm, x).gradient
    np.testing.assert_allclose(leaves(found), leaves(analytic), 1e-7, 1e-7)

    def moved(key, change):
        model = copy.deepcopy(hmm)
        setattr(model.dists[0], key, getattr(hmm.dists[0], key) + change)
        return hk.logdensityof(model, x)

    for key, constraint in hmm.dists[0].constraints.items():
        slope = getattr(analytic.dists[0], key)
        if constraint != "constant":
            difference = (moved(key, 1e-6) - moved(key, -1e-6)) / 2e-6
            assert np.sum(slope) == pytest.approx(difference, rel=1e-5, abs=1e-6)
        elif key == "n":
            assert type(slope) is int and slope == hmm.dists[0].n


@pytest.mark.parametrize("name", CONTINUOUS)
def test_gradients_for_observations(name):
    x = hk.rand(0, build(name), 9)
    tensor = torch.tensor([*x, -50.0], requires_grad=True)
    build(name).logdensityof(tensor).sum().backward()
    expected = (reference(name, x + 1e-7) - reference(name, x - 1e-7)) / 2e-7
    np.testing.assert_allclose(tensor.grad[:-1], expected, 1e-5, 1e-6)
    assert tensor.grad.isfinite().all()


def test_every_family_is_differentiated_under_jit():
    dists = [build(name) for name in FAMILIES]
    data = [hk.rand(0, dist, 5).astype(float) for dist in dists]

    def total(dists, data):
        return sum(dist.logdensityof(x).sum() for dist, x in zip(dists, data))

    with jax.enable_x64(True):
        value, slopes = jax.jit(jax.value_and_grad(total, (0, 1)))(dists, data)
    assert float(value) == pytest.approx(total(dists, data), rel=1e-12)
    for dist, x, slope in zip(dists, data, slopes[0]):
        expected = hk.logdensity_and_gradient(hk.HMM([1], [[1]], [dist]), x).gradient.dists[0]
        np.testing.assert_allclose(leaves(slope), leaves(expected), 1e-9, 1e-9)
    assert np.isfinite(leaves(slopes[1])).all()


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("Uniform", "Laplace")])
def test_fit_gradient_reaches_the_weighted_fit(name):
    x, expected = hk.rand(0, build(name), 150), build(name)
    expected.fit_(x)
    fit = hk.fit_gradient(hk.HMM([1], [[1]], [build(name)]), x)
    np.testing.assert_allclose(leaves(fit.hmm.dists[0]), leaves(expected), 1e-3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_baum_welch_climbs(name, dtype):
    x = hk.rand(0, two_states(name), 200).obs_seq.astype(float)
    x[::17] = np.nan
    guess = two_states(name)
    with hk.use_backend("numpy", dtype=dtype):
        history = hk.baum_welch(guess, x, max_iterations=6).loglikelihood_evolution
    assert history[-1] > history[0] and np.diff(history).min() > -1e-4


OUTSIDE = {
    "LogNormal": [0, -1],
    "Exponential": [-1],
    "InverseGaussian": [0, -1],
    "Chisq": [0, -1],
    "Chi": [0, -1],
    "Weibull": [0, -1, 1e200],
    "Beta": [1, 1.5, -1],
    "Uniform": [-1.1, 3],
    "Bernoulli": [0.5, 2, -1],
    "Binomial": [13, 0.5, -1],
    "Geometric": [0.5, -1],
    "NegativeBinomial": [0.5, -1],
    "DiscreteNonParametric": [0, 5, -2],
    "Multinomial": [[1, 2, 3], [8, -1, 0], [0.5, 0.5, 6]],
    "Dirichlet": [[0.2, 0.2, 0.2], [1.2, -0.1, -0.1], [0, 0, 1]],
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_values_outside_the_support(name):
    outside = np.array(OUTSIDE[name] * 16, dtype=float)
    assert (score(build(name), outside) == -np.inf).all()
    dist = tree.map_leaves(lambda a: torch.tensor(np.array(a), requires_grad=True), build(name))
    values = dist.logdensityof(torch.tensor(outside))
    assert (values == -np.inf).all()
    values.exp().sum().backward()
    assert all(leaf.grad is None or not leaf.grad.any() for leaf in tree.flatten(dist)[0])
    if name != "Uniform":
        with pytest.raises(ValueError, match=r"obs_seq\[\d"):
            build(name).fit_(outside)


@pytest.mark.parametrize(
    ("dist", "certain", "impossible", "slope"),
    [
        (hk.Bernoulli(0), 0, 1, -1),
        (hk.Bernoulli(1), 1, 0, 1),
        (hk.Binomial(4, 0), 0, 1, -4),
        (hk.Binomial(4, 1), 4, 3, 4),
        (hk.Geometric(1), 0, 1, 1),
        (hk.NegativeBinomial(2.5, 1), 0, 1, 2.5),
        (hk.Multinomial(3, [0, 1]), [0, 3], [1, 2], [0, 3]),
    ],
    ids=repr,
)
def test_probabilities_of_zero_and_one(dist, certain, impossible, slope):
    np.testing.assert_allclose(score(dist, [certain, impossible]), [0, -np.inf], atol=1e-14)
    for backend in ("numpy", "torch"):
        with hk.use_backend(backend, kernels=backend == "numpy"):
            gradient = hk.logdensity_and_gradient(hk.HMM([1], [[1]], [dist]), [certain]).gradient
        np.testing.assert_allclose(hk.to_numpy(gradient.dists[0].p), slope, atol=1e-12)
    fitted = copy.deepcopy(dist)
    fitted.fit_([certain] * 3)
    np.testing.assert_array_equal(leaves(fitted), leaves(dist))


def test_densities_at_an_end_of_the_support():
    finite = [hk.Weibull(1, 2), hk.Chisq(2), hk.Chi(1), hk.Beta(1, 3), hk.Exponential(2)]
    expected = [1 / 2, 1 / 2, math.sqrt(2 / math.pi), 3, 1 / 2]
    np.testing.assert_allclose([dist.logdensityof(0) for dist in finite], np.log(expected))
    for dist in finite[:4]:
        with pytest.raises(ValueError, match="exact zero"):
            dist.fit_([0.5, 0.0, 0.25])


def test_large_parameters_keep_their_digits():
    def normal(variance):  # at the mean, each of these is Normal to 1e-10
        return pytest.approx(-math.log(2 * math.pi * variance) / 2, abs=1e-9)

    big = 2.0**42
    assert hk.Binomial(big, 0.25).logdensityof(big / 4) == normal(big * 3 / 16)
    assert hk.Multinomial(10**13, [0.3, 0.7]).logdensityof([3e12, 7e12]) == normal(2.1e12)
    assert hk.NegativeBinomial(big, 0.5).logdensityof(big) == normal(2 * big)
    assert hk.Beta(big, big).logdensityof(0.5) == normal(1 / (8 * big))
    assert hk.Chi(big).logdensityof(big**0.5) == normal(0.5)
    assert hk.VonMises(1, big).logdensityof(1) == normal(1 / big)
    assert hk.LocationScaleTDist(0, 1, big).logdensityof(2) + 2 == normal(1)
    for kappa in (0, 1e-3, 20, 49.9, 50.1, 700):
        expected = stats.vonmises.logpdf(0.3, kappa or 1e-300)
        assert hk.VonMises(0, kappa).logdensityof(0.3) == pytest.approx(expected, abs=1e-13)


@pytest.mark.parametrize(
    ("truth", "start"),
    [
        (hk.VonMises(3, 1e12), hk.VonMises()),
        (hk.Beta(1e12, 3e12), hk.Beta()),
        (hk.Beta(2, 1e11), hk.Beta()),
        (hk.Dirichlet([1e11, 2e11, 5e11]), hk.Dirichlet([1, 1, 1])),
        (hk.InverseGaussian(2, 1e12), hk.InverseGaussian()),
        (hk.Weibull(1e6, 1e9), hk.Weibull()),
        (hk.NegativeBinomial(1e4, 1e-7), hk.NegativeBinomial()),
        (hk.LocationScaleTDist(1e9, 1, 3), hk.LocationScaleTDist(0, 1, 5)),
    ],
    ids=repr,
)
def test_narrow_distributions_are_recovered(truth, start):
    x = hk.rand(0, truth, 2000)
    start.fit_(x)
    assert 0 <= score(start, x).sum() - score(truth, x).sum() < 8


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "name", [name for name in [*CONTINUOUS, "Dirichlet", "IsoNormal"] if "Chi" not in name]
)
def test_a_collapse_is_floored_with_a_warning(name, dtype):
    x = np.repeat(hk.rand(0, build(name), 1), 20, axis=0) * (name != "Exponential")
    with hk.use_backend("numpy", dtype=dtype), pytest.warns(hk.CollapseWarning):
        fit = hk.baum_welch(hk.HMM([1], [[1]], [build(name)]), x, max_iterations=4)
    assert np.isfinite(leaves(fit.hmm)).all()
    assert fit.loglikelihood_evolution[0] < fit.loglikelihood < np.inf


def test_one_constant_column_is_no_collapse_of_a_shared_variance():
    dist = hk.IsoNormal([0, 0], 1)
    dist.fit_([[5, 1], [5, 3], [5, np.nan]])
    assert [*dist.mu, dist.var] == pytest.approx([5, 2, 2 / 5])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_limits_at_infinity_end_finitely(dtype):
    counts, even = hk.rand(0, hk.Binomial(10, 0.5), 300), np.linspace(-1, 1, 300)
    for start, x, limit in [
        (hk.NegativeBinomial(), counts, hk.Poisson(counts.mean())),
        (hk.LocationScaleTDist(1, 1, 3), even, hk.Normal(0, even.std())),
    ]:
        with hk.use_backend("numpy", dtype=dtype):
            fit = hk.baum_welch(hk.HMM([1], [[1]], [start]), x, atol=1e-3)
        assert fit.converged and np.isfinite(leaves(fit.hmm)).all()
        tolerance = 1e-7 if dtype == "float64" else 1e-4
        assert fit.loglikelihood == pytest.approx(score(limit, x).sum(), rel=tolerance)


def test_angles_wrap():
    x, dist = hk.rand(0, hk.VonMises(3.1, 4), 200), hk.VonMises(2)
    assert (dist.mu, dist.kappa) == (0, 2)
    turned = x + 2 * np.pi * np.arange(-100, 100)
    np.testing.assert_allclose(score(dist, turned), score(dist, x), atol=1e-11)
    dist.fit_(turned)
    kappa, mu, _ = stats.vonmises.fit(x, fscale=1)
    assert (dist.mu, dist.kappa) == pytest.approx((mu, kappa))


def test_uniform_is_fitted_across_blocks():
    x, dist = np.random.default_rng(0).random(600_000), hk.Uniform(-1, 2)
    dist.fit_(x, x < 0.9)
    assert (dist.a, dist.b) == (x.min(), x[x < 0.9].max())


@pytest.mark.parametrize("name", ["Dirichlet", "Multinomial"])
def test_a_partly_missing_row_is_an_error(name):
    x = hk.rand(0, build(name), 5).astype(float)
    x[2, 1] = np.nan
    for call in (build(name).logdensityof, build(name).fit_):
        with pytest.raises(ValueError, match="needs every coordinate"):
            call(x)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("Bernoulli", (1.2,), "between 0 and 1"),
        ("Geometric", (0,), "above 0"),
        ("Binomial", (2.5, 0.5), "whole number"),
        ("Uniform", (1, 1), "b - a"),
        ("DiscreteNonParametric", ([1, 1], [0.5, 0.5]), "twice"),
        ("DiscreteNonParametric", ([1, 2, 3], [0.5, 0.5]), "3 entries"),
        ("IsoNormal", ([0, 0], [1, 1]), "must be a number"),
        ("Dirichlet", ([1],), "at least 2"),
    ],
)
def test_bad_parameters(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        build(name, parameters)


def test_a_subclass_may_state_its_support():
    class Even(hk.Poisson):
        def support(self, values):
            return values % 2 == 0, "it must be even"

    with pytest.raises(ValueError, match=r"obs_seq\[1\] is 3, but it must be even"):
        Even().fit_([2, 3])
