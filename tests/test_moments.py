"""Means, variances and standard deviations, against SciPy and numerical integration."""

import jax
import numpy as np
import pytest
import torch
from hmmkit_strict import StrictBackend
from scipy import integrate, special, stats
from test_families import CHANCES, FAMILIES, NUMBERS, VALUES, build

import hmmkit as hk

COV = np.array([[2.0, 0.5], [0.5, 1.0]])
LINEAR = [name for name in NUMBERS if name != "VonMises"]
MULTINOMIAL, DIRICHLET = stats.multinomial(7, CHANCES), stats.dirichlet([0.8, 2.0, 5.0])
TABLE = stats.rv_discrete(values=(VALUES, CHANCES))
OTHERS = [
    (hk.Categorical(CHANCES), 1.1, 0.49),
    (build("DiscreteNonParametric"), TABLE.mean(), TABLE.var()),
    (hk.MvNormal([1, 2], COV), [1, 2], [2, 1]),
    (hk.DiagNormal([1, 2], [3, 4]), [1, 2], [3, 4]),
    (hk.IsoNormal([1, 2], 3), [1, 2], [3, 3]),
    (build("Multinomial"), MULTINOMIAL.mean(), MULTINOMIAL.cov().diagonal()),
    (build("Dirichlet"), DIRICHLET.mean(), DIRICHLET.var()),
    (hk.LocationScaleTDist(1, 2, 1.5), 1, np.inf),
    (hk.LocationScaleTDist(1, 2, 1), np.nan, np.nan),
    (hk.Product([hk.Gamma(2, 3), hk.Poisson([1, 2])]), [[6, 1], [6, 2]], [[18, 1], [18, 2]]),
    (hk.MixtureModel([hk.Normal(1e9, 1), hk.Normal(1e9 + 4, 3)], [0.75, 0.25]), 1e9 + 1, 6),
    (hk.MixtureModel([hk.Normal(), hk.LocationScaleTDist(0, 1, 1)], [1, 0]), 0, 1),
    (hk.MixtureModel([hk.IsoNormal([0, 0], 1), hk.DiagNormal([2, 0], [1, 3])]), [1, 0], [2, 2]),
    (hk.ZeroInflated(hk.Poisson(4), [0.25, 1]), [3, 0], [6, 0]),
    (hk.from_scipy(stats.gamma(2, scale=3)), 6, 18),
    (hk.from_scipy(stats.multivariate_normal([1, 2], COV)), [1, 2], [2, 1]),
    (hk.from_scipy(stats.multivariate_t([1, 2], COV, 4)), [1, 2], [4, 2]),
    (hk.from_scipy(MULTINOMIAL), MULTINOMIAL.mean(), MULTINOMIAL.cov().diagonal()),
    (hk.from_torch(torch.distributions.Gamma(torch.tensor([2.0, 4]), 0.5)), [4, 8], [8, 16]),
    (hk.from_torch(torch.distributions.Categorical(torch.tensor([0.25, 0.75]))), 0.75, 0.1875),
]


def check(dist, mean, var, rtol=1e-11):
    for function, expected in [(hk.mean, mean), (hk.var, var), (hk.std, np.sqrt(var))]:
        found = hk.to_numpy(function(dist))
        assert found.shape == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol)


@pytest.mark.parametrize("name", LINEAR)
def test_families_of_numbers(name):
    given, make = NUMBERS[name]
    dist, frozen = build(name), make(*given)
    assert (dist.mean(), dist.var(), dist.std()) == pytest.approx([*frozen.stats(), frozen.std()])
    for backend in ("torch", StrictBackend):
        with hk.use_backend(backend):
            check(dist, *frozen.stats())
    for k, value in enumerate(given):
        varied = (*given[:k], value * np.array([1, 2]), *given[k + 1 :])
        check(build(name, varied), *make(*varied).stats())


@pytest.mark.parametrize(("dist", "mean", "var"), OTHERS)
def test_vectors_compounds_and_adapters(dist, mean, var):
    for backend in ("numpy", "torch", StrictBackend):
        with hk.use_backend(backend, dtype="float64"):
            check(dist, mean, var)


@pytest.mark.parametrize("name", LINEAR)
def test_derivatives(name):
    given, make = NUMBERS[name]
    last = torch.tensor(given[-1], dtype=torch.float64, requires_grad=True)
    dist = build(name, (*given[:-1], last))
    up, down = (sum(make(*given[:-1], given[-1] + step).stats()) for step in (1e-6, -1e-6))
    (dist.mean() + dist.var()).backward()
    assert last.grad.item() == pytest.approx((up - down) / 2e-6, 1e-6)


def test_under_jit():
    slope = jax.jit(jax.grad(lambda a: hk.ZeroInflated(hk.Gamma(a, 3), 0.5).mean()))(2.0)
    assert slope == pytest.approx(1.5)


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-6), ("float32", 1e-5)])
def test_narrow_distributions_keep_their_digits(dtype, rtol):
    with hk.use_backend("numpy", dtype=dtype):
        assert hk.Chi(1e9).var() == pytest.approx(0.5, rtol)
        assert hk.Chi(300).var() == pytest.approx(stats.chi(300).var(), rtol)
        assert hk.Weibull(1e8).std() == pytest.approx(np.pi / 6**0.5 / 1e8, rtol, 0)
        assert hk.Weibull(11).var() == pytest.approx(stats.weibull_min(11).var(), rtol)


def test_angles():
    kappa = np.array([0, 0.5, 49, 51, 1e4])
    variance = 1 - special.i1e(kappa) / special.i0e(kappa)
    check(hk.VonMises(3, kappa), np.full(5, 3), variance, 1e-10)
    check(hk.from_scipy(stats.vonmises(0.5, 3)), 3, variance[1])
    parts = [hk.VonMises(3, 4), hk.VonMises(-2.5, 2), hk.Uniform(-1, 3)]
    frozen = [stats.vonmises(4, 3), stats.vonmises(2, -2.5), stats.uniform(-1, 4)]
    points = [
        integrate.quad(
            lambda x, f=f: f.pdf(x) * np.exp(1j * x), *f.interval(1 - 1e-14), complex_func=True
        )[0]
        for f in frozen
    ]
    point = 0.1 + 0.9 * np.mean(points)
    check(hk.ZeroInflated(hk.MixtureModel(parts), 0.1), np.angle(point), 1 - abs(point), 1e-8)
    tracks = hk.MixtureModel([hk.Product([hk.Gamma(k, 1), one]) for k, one in zip((1, 3), parts)])
    np.testing.assert_allclose(tracks.mean(), [2, np.angle(sum(points[:2]))], 1e-8)


def test_parameters_keep_their_names():
    dist, adapter = build("IsoNormal"), hk.from_scipy(stats.multivariate_normal([1, 2], COV))
    assert dist.var == FAMILIES["IsoNormal"][0][1] and adapter.mean.tolist() == [1, 2]
    dist.mean()[0], adapter.mean = 9, np.zeros(2)
    assert dist.mu[0] == 1 and hk.mean(adapter).tolist() == [0, 0]


def test_a_users_distribution():
    class Coin:
        def var(self):
            return 0.25

    assert hk.std(Coin()) == 0.5
    with pytest.raises(TypeError, match=r"Coin has no method mean\(\)"):
        hk.mean(Coin())


def test_a_users_family_needs_no_moments():
    class Wait(hk.Family):
        domains = {"mean": hk.Exponential.domains["theta"]}  # noqa: RUF012
        statistics = maximizer = rand = None

        def tabulator(self, backend):
            return hk.Exponential.of(self.mean).tabulator(backend)

    dist = Wait(2.0)
    assert dist.mean == 2 and dist.logdensityof(1.0) == pytest.approx(stats.expon.logpdf(1, 0, 2))
    with pytest.raises(TypeError, match=r"Wait has no method var\(\)"):
        dist.std()


def test_a_subclass_that_changes_the_density_does_not_inherit_its_moments():
    class Same(hk.Poisson):
        def logdensityof(self, obs_seq):
            return super().logdensityof(obs_seq)

    class Shifted(hk.Poisson):
        def logdensityof(self, obs_seq):
            return super().logdensityof(obs_seq - 2)

    assert Same(3).mean() == 3 and Same([3, 4]).var().tolist() == [3, 4]
    mixture = hk.MixtureModel([Shifted(3)])
    for call in (Shifted(3).mean, Shifted(3).std, lambda: Shifted(3).cdf(1), mixture.mean):
        with pytest.raises(TypeError, match="Shifted has a density of its own"):
            call()


def test_a_log_normal_variance_whose_factors_overflow():
    assert hk.LogNormal(-1000, 30).var() == pytest.approx(np.exp(-200))
