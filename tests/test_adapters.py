"""SciPy's and Torch's distributions, against the built-in ones."""

import pickle

import jax
import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as td

import hmmkit as hk

COV, P = [[2.0, 0.5], [0.5, 1.0]], [0.25, 0.25, 0.5]
TRANS = [[0.9, 0.1], [0.2, 0.8]]


def t(value):
    return torch.tensor(value, dtype=torch.float64)


PAIRS = {
    "scipy-norm": (stats.norm(1, 2), lambda: hk.Normal(1, 2)),
    "scipy-gamma": (stats.gamma(2, scale=3), lambda: hk.Gamma(2, 3)),
    "scipy-beta": (stats.beta(2, b=3), lambda: hk.Beta(2, 3)),
    "scipy-vonmises": (stats.vonmises(2, 0.5), lambda: hk.VonMises(0.5, 2)),
    "scipy-binom": (stats.binom(9, 0.3), lambda: hk.Binomial(9, 0.3)),
    "scipy-poisson": (stats.poisson(3), lambda: hk.Poisson(3)),
    "scipy-mvnormal": (stats.multivariate_normal([0, 1], COV), lambda: hk.MvNormal([0, 1], COV)),
    "scipy-dirichlet": (stats.dirichlet([2, 3]), lambda: hk.Dirichlet([2, 3])),
    "scipy-multinomial": (stats.multinomial(5, P), lambda: hk.Multinomial(5, P)),
    "torch-normal": (td.Normal(t(1), t(2)), lambda: hk.Normal(1, 2)),
    "torch-gamma": (td.Gamma(t(2), t(0.25)), lambda: hk.Gamma(2, 4)),
    "torch-beta": (td.Beta(t(2), t(3)), lambda: hk.Beta(2, 3)),
    "torch-logits": (td.Bernoulli(logits=t(0)), lambda: hk.Bernoulli(0.5)),
    "torch-binomial": (td.Binomial(9, t(0.3)), lambda: hk.Binomial(9, 0.3)),
    "torch-categorical": (td.Categorical(t(P)), lambda: hk.Categorical(P)),
    "torch-multinomial": (td.Multinomial(5, t(P)), lambda: hk.Multinomial(5, P)),
    "torch-mvnormal": (
        td.MultivariateNormal(t([0, 1]), scale_tril=torch.linalg.cholesky(t(COV))),
        lambda: hk.MvNormal([0, 1], COV),
    ),
    "torch-independent": (
        td.Independent(td.Normal(t([0, 1]), t([1, 2])), 1),
        lambda: hk.DiagNormal([0, 1], [1, 4]),
    ),
}


def adapt(name):
    return (hk.from_scipy if name.startswith("scipy") else hk.from_torch)(PAIRS[name][0])


def score(dist, x):
    return hk.to_numpy(hk.logdensityof(dist, x))


@pytest.mark.parametrize("name", PAIRS)
def test_scores_draws_and_fits_like_the_built_in(name):
    adapted, built_in = adapt(name), PAIRS[name][1]()
    x = hk.to_numpy(hk.rand(0, adapted, 40))
    np.testing.assert_array_equal(x, hk.to_numpy(hk.rand(0, adapted, 40)))
    assert not np.array_equal(x, hk.to_numpy(hk.rand(1, adapted, 40)))
    x, weights = x.astype(float), np.linspace(0, 2, 40)
    x[5] = np.nan
    np.testing.assert_allclose(score(adapted, x), score(built_in, x), 1e-10, 1e-10)
    assert adapted.discrete == getattr(built_in, "discrete", "multinomial" in name)
    for dist in (adapted, built_in):
        hk.fit_(dist, x, weights)
    np.testing.assert_allclose(score(adapted, x), score(built_in, x), atol=1e-3)


@pytest.mark.parametrize("name", ["scipy-gamma", "torch-gamma"])
def test_as_a_state_and_as_a_component(name):
    def model(dist):
        return hk.HMM([0.5, 0.5], TRANS, [hk.ZeroInflated(dist, 0.2), hk.Normal(-5, 1)])

    built_in = PAIRS[name][1]()
    x = hk.rand(0, model(built_in), 60).obs_seq
    np.testing.assert_allclose(hk.to_numpy(adapt(name).cdf(x)), built_in.cdf(x), 1e-7)
    expected = hk.baum_welch(model(built_in), x, max_iterations=2).loglikelihood
    fit = hk.baum_welch(pickle.loads(pickle.dumps(model(adapt(name)))), x, max_iterations=2)
    assert float(fit.loglikelihood) == pytest.approx(expected, abs=1e-4)
    positive = x[x > 0]
    built_in.fit_(positive)
    fit = hk.fit_gradient(hk.HMM([1], [[1]], [adapt(name)]), positive)
    assert float(fit.loglikelihood) == pytest.approx(score(built_in, positive).sum(), abs=1e-5)


def test_which_parameters_of_scipys_are_fitted():
    for frozen, fixed in [
        (stats.t(3), []),
        (stats.gamma(2), ["loc"]),
        (stats.pareto(2), ["loc", "scale"]),
        (stats.truncnorm(-1, 2), ["a", "b", "loc", "scale"]),
        (stats.binom(5, 0.5), ["n", "loc"]),
        (stats.skellam(1, 2), ["loc"]),
    ]:
        assert list(hk.from_scipy(frozen).fixed) == fixed
    dist = hk.from_scipy(stats.norm(0, 1), fit=["scale"])
    dist.loc = 1.0
    dist.fit_([-1.0, 3.0])
    assert (dist.loc, dist.scale, dist.frozen.std()) == pytest.approx((1, 2, 2))
    with pytest.warns(hk.FitWarning, match="Every parameter of uniform is fixed"):
        hk.from_scipy(stats.uniform()).fit_([0.5])


def test_gradients_reach_torchs_tensors():
    loc, log_scale = t(0.5).requires_grad_(), t(0.0).requires_grad_()
    x = [0.1, np.nan, 2.0, -1.0]

    def slopes(dist):
        total = hk.logdensityof(hk.HMM([0.5, 0.5], TRANS, [dist, hk.Normal()]), x)
        return torch.stack(torch.autograd.grad(total, [loc, log_scale]))

    expected = slopes(hk.LogNormal(loc, log_scale.exp()))
    torch.testing.assert_close(slopes(hk.from_torch(td.LogNormal(loc, log_scale.exp()))), expected)
    opaque = td.TransformedDistribution(td.Normal(loc, log_scale.exp()), td.ExpTransform())
    torch.testing.assert_close(slopes(hk.from_torch(opaque)), expected)
    with pytest.raises(TypeError, match="not fitted"):
        hk.fit_(hk.from_torch(opaque), [1.0, 2.0])


def test_sampling_leaves_global_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    for name in ("torch-normal", "scipy-mvnormal"):
        with pytest.warns(UserWarning, match="not those of Julia"):
            assert len(hk.rand(hk.StableRNG(0), adapt(name), 1)) == 1
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_array_equal(before[1], np.random.get_state()[1])


def test_gaps_and_impossible_values():
    x = [[0.5, np.nan], [1.0, 2.0]]
    expected = score(PAIRS["torch-independent"][1](), x)
    np.testing.assert_allclose(score(adapt("torch-independent"), x), expected)
    for name in ("scipy-mvnormal", "torch-mvnormal"):
        with pytest.raises(ValueError, match="needs every coordinate"):
            score(adapt(name), x)
    assert score(adapt("scipy-dirichlet"), x[1:]) == -np.inf
    assert (score(adapt("torch-categorical"), [3, -1, 0.5]) == -np.inf).all()
    with pytest.raises(ValueError, match=r"obs_seq\[1\] is -1"):
        adapt("scipy-gamma").fit_([1, -1])


def test_what_cannot_be_done_is_an_error():
    for adapter, wrong in [(hk.from_scipy, stats.gamma), (hk.from_torch, stats.norm())]:
        with pytest.raises(TypeError, match="takes a"):
            adapter(wrong)
    with pytest.raises(ValueError, match="no parameter 'n'"):
        hk.from_scipy(stats.binom(3, 0.5), fit=["n"])
    with pytest.raises(ValueError, match="does not allow"):
        hk.from_scipy(stats.gamma(-1))
    with hk.use_backend("torch"), pytest.raises(TypeError, match="Use the NumPy backend"):
        hk.logdensity_and_gradient(hk.HMM([1], [[1]], [adapt("scipy-norm")]), [0.5])
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(adapt("torch-normal").logdensityof)(np.ones(2))


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        (lambda rate: torch.distributions.Poisson(rate, False), stats.poisson.logpmf),
        (lambda rate: torch.distributions.Gamma(rate, 1.0, False), stats.gamma.logpdf),
    ],
)
def test_torch_s_distributions_under_vmap(family, reference):
    def total(rate, obs_seq):
        return hk.logdensityof(hk.HMM([1], [[1]], [hk.from_torch(family(rate))]), obs_seq)

    rates, batch = torch.tensor([2.0, 3.0]), torch.tensor([[1.0, np.nan], [4.0, 2.0]])
    expected = np.nansum(reference(batch.numpy(), rates.numpy()[:, None]), axis=1)
    np.testing.assert_allclose(torch.func.vmap(total)(rates, batch), expected, rtol=1e-5)
