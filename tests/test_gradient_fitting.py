import math
from typing import ClassVar

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import hmmkit as hk
from hmmkit.optimization.constraints import CONSTRAINTS
from hmmkit_conformance.oracles import step_by_step

TRANS = [[0.9, 0.1], [0.15, 0.85]]
GUESS = [[0.7, 0.3], [0.3, 0.7]]
OBS = hk.rand(0, hk.HMM([1, 0], TRANS, [hk.Normal(0, 1), hk.Normal(4, 1.5)]), 400).obs_seq


@pytest.fixture(params=["numpy", "jax", "torch"])
def backend(request):
    with hk.use_backend(request.param):
        yield request.param


class OwnNormal:
    constraints: ClassVar = {"mu": "real", "sigma": "positive"}

    def __init__(self, mu, sigma):
        self.mu, self.sigma = mu, sigma

    def logdensityof(self, obs_seq):
        z = (obs_seq - self.mu) / self.sigma
        return -z * z / 2 - hk.namespace(z).log(self.sigma * math.sqrt(2 * math.pi))


def guess(family=hk.Normal, shift=0, unit=1, init=(0.5, 0.5), **options):
    dists = [family(shift + unit * m, unit * 2) for m in (0, 3)]
    return hk.HMM(init, GUESS, dists, **options)


def by_em(hmm, obs_seq=OBS, **options):
    with hk.use_backend("numpy"):
        return hk.baum_welch(hmm, obs_seq, atol=1e-11, max_iterations=2000, **options)


def values(hmm, name):
    return [float(getattr(dist, name)) for dist in hmm.dists]


@pytest.mark.parametrize("family", [hk.Normal, OwnNormal])
@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (0, 1e-6), (1e6, 1), (0, 1e6)])
def test_fits_converge_in_any_units(family, shift, unit, backend):
    expected = by_em(guess())
    start = guess(family, shift, unit)
    before = repr(vars(start.dists[0]))
    fit = hk.fit_gradient(start, shift + unit * OBS)
    assert fit.converged
    assert float(fit.loglikelihood) + 400 * math.log(unit) == pytest.approx(
        expected.loglikelihood, abs=1e-6
    )
    found = (np.array(values(fit.hmm, "mu")) - shift) / unit
    np.testing.assert_allclose(found, values(expected.hmm, "mu"), atol=1e-5)
    assert (np.diff(hk.to_numpy(fit.loglikelihood_evolution)) > -1e-9).all()
    assert repr(vars(start.dists[0])) == before


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (0, 1e-6), (1e6, 1)])
def test_a_density_alone_is_fitted_by_baum_welch(shift, unit, backend):
    found, expected = (
        hk.baum_welch(guess(family, shift, unit), shift + unit * OBS, max_iterations=3)
        for family in (OwnNormal, hk.Normal)
    )
    np.testing.assert_allclose(hk.to_numpy(found[1]), hk.to_numpy(expected[1]), rtol=1e-8)


def test_a_log_prior_counts_in_both_fits(backend):
    class Shrunk(OwnNormal):
        def log_prior(self):
            return -10 * self.mu**2

    em = hk.baum_welch(guess(Shrunk), OBS[:150], atol=1e-9)
    direct = hk.fit_gradient(guess(Shrunk), OBS[:150])
    penalty = 10 * sum(mu**2 for mu in values(direct.hmm, "mu"))
    assert float(direct[1][-1]) == pytest.approx(float(direct.loglikelihood) - penalty)
    assert float(em[1][-1]) == pytest.approx(float(direct[1][-1]), abs=1e-6)


def test_each_kind_of_declaration(backend):
    class Both:
        constraints: ClassVar = {"p": "probabilities", "cov": "covariance", "mu": "constant"}

        def __init__(self):
            self.p, self.cov, self.mu = [0.5, 0, 0.5], np.eye(2), np.array([0.1, 0.2])

        def logdensityof(self, x):
            symbols = hk.logdensityof(hk.Categorical(self.p), x[:, 0])
            return symbols + hk.logdensityof(hk.MvNormal(self.mu, self.cov), x[:, 1:])

    rng = np.random.default_rng(0)
    x = np.column_stack([2 * (rng.random(80) < 0.3), rng.normal(size=(80, 2)) @ [[1, 2], [0, 1]]])
    dist = Both()
    hk.fit_(dist, x)
    deviations, share = x[:, 1:] - [0.1, 0.2], x[:, 0].mean() / 2
    np.testing.assert_allclose(hk.to_numpy(dist.cov), deviations.T @ deviations / 80, rtol=1e-6)
    np.testing.assert_allclose(hk.to_numpy(dist.p), [1 - share, 0, share], rtol=1e-6, atol=0)
    assert hk.to_numpy(dist.mu).tolist() == [0.1, 0.2]


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize("pinned", [False, True])
def test_constraints_pull_back_their_own_derivative(name, pinned):
    rng = np.random.default_rng(0)
    value = np.array([[0.7, 0.3, 0], [0.3, 0.6, 0.1], [0, 0.1, 0.9]])
    held = (np.arange(9).reshape(3, 3) == 4) & pinned & (name != "covariance")
    mapping, weights = CONSTRAINTS[name](value, "value", held), rng.normal(size=(3, 3))
    np.testing.assert_allclose(mapping.apply(mapping.start), value, atol=1e-15)
    x = mapping.start + rng.normal(size=len(mapping.start)) / 3
    expected = optimize.approx_fprime(x, lambda x: (weights * mapping.apply(x)).sum())
    np.testing.assert_allclose(mapping.pull_back(x, mapping.apply(x), weights), expected, atol=1e-6)


def test_an_undeclared_integer_is_reported():
    class Careless(OwnNormal):
        constraints: ClassVar = {"sigma": "positive"}

    with pytest.warns(hk.FitWarning, match=r"Careless.mu is the integer"):
        hk.fit_gradient(guess(Careless), OBS)


def test_exact_zeros_stay(backend):
    obs_seq = np.concatenate([OBS[OBS < 2][:40], OBS[OBS > 2][:40]])
    start = hk.HMM([1, 0], [[0.8, 0.2], [0, 1]], guess().dists)
    hmm = hk.fit_gradient(start, obs_seq).hmm
    assert float(hmm.init[1]) == float(hmm.trans[1, 0]) == 0
    assert float(hmm.trans[0, 1]) == pytest.approx(by_em(start, obs_seq).hmm.trans[0, 1], abs=1e-6)


def test_a_probability_that_starts_near_zero_can_return():
    fit = hk.fit_gradient(guess(init=[1e-30, 1]), OBS)
    assert fit.loglikelihood == pytest.approx(by_em(guess()).loglikelihood, abs=1e-6)


@pytest.mark.parametrize("tiny", [1e-12, 1e-250])
def test_a_stuck_probability_is_not_taken_for_converged(tiny):
    best = by_em(guess())
    stuck = hk.HMM([tiny, 1 - tiny], best.hmm.trans, best.hmm.dists)
    assert hk.fit_gradient(stuck, OBS).loglikelihood == pytest.approx(best.loglikelihood, abs=1e-6)


def raw(params):
    """Nothing keeps these in range, and the optimum is near the edge."""
    stay, sigma = params["stay"], params["sigma"]
    dists = [hk.Normal(mu, sigma) for mu in hk.namespace(sigma).unstack(params["mu"])]
    return hk.HMM([0.5, 0.5], [[stay, 1 - stay], [1 - stay, stay]], dists)


@pytest.mark.parametrize("method", ["bfgs", "lbfgs"])
def test_steps_into_an_impossible_region_are_backed_out_of(method, backend):
    obs_seq = np.repeat([0.0, 1.0], 150) + 0.01 * OBS[:300] % 0.02
    start = {"stay": 0.5, "sigma": 1, "mu": [0, 1]}
    fit = hk.fit_parameters(raw, start, obs_seq, method=method)
    assert fit.converged
    assert float(fit.params["stay"]) == pytest.approx(298 / 299, abs=1e-6)
    assert float(fit.hmm.dists[0].sigma) == pytest.approx(
        obs_seq.reshape(2, -1).var(1).mean() ** 0.5
    )
    assert start["sigma"] == 1


def test_convergence_is_reported_honestly():
    short = hk.fit_gradient(guess(), OBS, max_iterations=2)
    assert (short.converged, len(short.loglikelihood_evolution)) == (False, 3)
    assert not hk.fit_gradient(guess(), OBS, max_iterations=0).converged
    assert not hk.fit_gradient(guess(), OBS, method="adam", max_iterations=3).converged
    unbounded = hk.fit_gradient(guess(), np.where(OBS < 2, 0, OBS), max_iterations=200)
    assert not unbounded.converged
    assert hk.valid_hmm(unbounded.hmm)


def test_strongly_correlated_parameters_are_not_taken_for_converged(backend):
    x = 1e4 + np.linspace(0, 1, 200)
    y = 3 * x + OBS[:200] % 1
    slope, intercept = hk.to_numpy(
        hk.minimize(
            lambda p: (
                (p[0] * hk.namespace(p).asarray(x) + p[1] - hk.namespace(p).asarray(y)) ** 2
            ).sum(),
            [0, 0],
        )
    )
    best = np.polyfit(x, y, 1, full=True)[1][0]
    assert ((slope * x + intercept - y) ** 2).sum() == pytest.approx(best, rel=1e-6)


def test_minimize_keeps_the_form_of_its_parameters(backend):
    def rosenbrock(p):
        return 100 * (p["y"][0] - p["x"] ** 2) ** 2 + (1 - p["x"]) ** 2

    best = hk.minimize(rosenbrock, {"x": -1, "y": [1]})
    assert (float(best["x"]), tuple(best["y"].shape)) == (pytest.approx(1, abs=1e-6), (1,))
    assert float(hk.minimize(lambda x: (x - 2) ** 2 if x > 0 else 4 - 4 * x, -3)) == pytest.approx(
        2
    )
    with pytest.warns(hk.FitWarning, match="stopped short"):
        hk.minimize(rosenbrock, {"x": -1, "y": [1]}, max_iterations=2)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_adam_reaches_the_optimum(batch_size, backend):
    seq_ends = np.cumsum([30, 50, 40, 41, 39, 20, 60, 45, 35, 40])
    expected = by_em(guess(), seq_ends=seq_ends)
    options = {"method": "adam", "batch_size": batch_size, "max_iterations": 150}
    fit = hk.fit_gradient(guess(OwnNormal), OBS, seq_ends=seq_ends, **options)
    assert float(fit.loglikelihood) == pytest.approx(expected.loglikelihood, abs=0.02)


def test_many_parameters_take_the_limited_memory_route():
    trans = 0.8 * np.eye(16) + 0.2 / 16
    hmm = hk.HMM("stationary", trans, [hk.Normal(3 * k, 1) for k in range(16)])
    hmm.trans_prior = hk.DirichletPrior(1.5)
    obs_seq = hk.rand(0, hmm, 3000).obs_seq
    fit = hk.fit_gradient(hmm, obs_seq)
    assert fit.converged
    assert fit[1][-1] == pytest.approx(by_em(hmm, obs_seq)[1][-1], abs=1e-5)


def test_only_a_network_s_parameters_are_trained():
    class Neural:
        def __init__(self):
            self.net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.LeakyReLU(0.3))
            self.net[0].bias.requires_grad_(False)

        def logdensityof(self, x):
            return -((x[:, 0] - self.net(x[:, 1:])[:, 0]) ** 2)

    torch.manual_seed(0)
    dist, x = Neural(), torch.rand(50, 1)
    fitted = hk.fit_gradient(hk.HMM([1], [[1]], [dist]), torch.hstack([5 * x, x])).hmm.dists[0].net
    assert isinstance(fitted[0].weight, torch.nn.Parameter)
    assert fitted[0].weight.item() > 3 > dist.net[0].weight.item()
    assert (fitted[0].bias.item(), fitted[1].negative_slope) == (
        dist.net[0].bias.item(),
        pytest.approx(0.3),
    )


def test_jax_never_reuses_a_program_whose_constants_changed():
    target = [1.0]
    with hk.use_backend("jax"):
        for target[0] in (1.0, 2.0):
            assert float(hk.minimize(lambda x: (x - target[0]) ** 2, 0.0)) == pytest.approx(
                target[0]
            )


@pytest.mark.parametrize("fit", [by_em, hk.fit_gradient])
def test_a_stationary_start_is_maximised_as_such(fit):
    """With many short sequences, the first states say as much about trans as the moves do."""
    obs_seq, seq_ends = np.where(np.arange(90) % 3, OBS[:90], OBS[:90] % 1), np.arange(3, 91, 3)

    def loss(v):
        a, b = stats.logistic.cdf(v[:2])
        table = stats.norm.logpdf(obs_seq[:, None], v[2:4], np.exp(v[4:]))
        chain = np.array([b, a]) / (a + b), [[1 - a, a], [b, 1 - b]]
        return -step_by_step(*chain, table, seq_ends).loglikelihoods.sum()

    result = fit(guess(init="stationary"), obs_seq, seq_ends=seq_ends)
    hmm = result.hmm
    start = [*stats.logistic.ppf([hmm.trans[0, 1], hmm.trans[1, 0]]), *values(hmm, "mu")]
    start += [*np.log(values(hmm, "sigma"))]
    assert result.loglikelihood == pytest.approx(-loss(np.array(start)), rel=1e-12)
    assert result.loglikelihood == pytest.approx(-optimize.minimize(loss, start).fun, abs=1e-7)
    assert hmm.init == "stationary"


def test_the_stationary_distribution_and_its_gradient(route):
    rare = [[0.5, 0.5, 1e-20], [0.5, 0.5, 0], [3e-20, 0, 1]]
    found = hk.initialization(hk.HMM("stationary", rare, [hk.Normal()] * 3))
    np.testing.assert_allclose(hk.to_numpy(found), np.array([3, 3, 1]) / 7, rtol=1e-14)

    def total(a):
        hmm = hk.HMM(np.array([0.3, a]) / (0.3 + a), [[1 - a, a], [0.3, 0.7]], guess().dists)
        return float(hk.logdensityof(hmm, OBS[:5]))

    slopes = hk.logdensity_and_gradient(guess(init="stationary"), OBS[:5]).gradient.trans
    expected = (total(0.3 + 1e-6) - total(0.3 - 1e-6)) / 2e-6
    assert float(slopes[0, 1] - slopes[0, 0]) == pytest.approx(expected, rel=1e-6)


def test_stable_rng_fills_matrices_as_julia_and_flags_other_draws():
    uniforms = hk.StableRNG(1).random(4)
    assert hk.rand_trans_mat(hk.StableRNG(1), 2)[0, 1] == uniforms[2] / (uniforms[0] + uniforms[2])
    with pytest.warns(UserWarning, match="not those of Julia"):
        first, again = (hk.rand(hk.StableRNG(1), hk.Poisson(9), 20) for _ in range(2))
    np.testing.assert_array_equal(first, again)


ERRORS = {
    "method must be": lambda: hk.fit_gradient(guess(), OBS, method="newton"),
    "batch_size is for": lambda: hk.fit_gradient(guess(), OBS, batch_size=2),
    r"obs_seq\[1\] = -1": lambda: hk.fit_gradient(hk.HMM([1], [[1]], [hk.Poisson(2)]), [1, -1]),
    "states 0 and 1": lambda: hk.HMM("stationary", np.eye(2), guess().dists),
    "not 'uniform'": lambda: guess(init="uniform"),
    "must be an hk.HMM": lambda: hk.fit_parameters(lambda p: None, [0], OBS),
    "one number": lambda: hk.minimize(lambda p: p, [0, 1]),
    "objective is nan": lambda: hk.minimize(np.log, -1),
    "must be one of": lambda: hk.fit_(
        type("D", (OwnNormal,), {"constraints": {"mu": "+"}})(0, 1), OBS
    ),
    "no attribute 'sd'": lambda: hk.fit_(
        type("D", (OwnNormal,), {"constraints": {"sd": "positive"}})(0.0, 1.0), OBS
    ),
    "seed must be": lambda: hk.StableRNG(-1),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()
