"""Residuals and forecasts, crossed with the families and the kinds of model."""

import itertools

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from test_families import FAMILIES, NUMBERS, build

import hmmkit as hk

TRANS = np.array([[0.8, 0.2], [0.3, 0.7]])
LIBRARY = torch.distributions


def chain(*dists):
    return hk.HMM([0.6, 0.4], TRANS, dists)


def refitted(name):
    other = build(name)
    other.fit_(hk.rand(5, other, 12))
    return build(name), other


def table(*values):
    return hk.DiscreteNonParametric(values, [1 / len(values)] * len(values))


def in_torch(family, *states):
    return [hk.from_torch(family(*map(torch.tensor, parameters))) for parameters in states]


STATES = {name: refitted(name) for name in FAMILIES | NUMBERS} | {
    "Categorical": (hk.Categorical([0.9, 0.1, 0]), hk.Categorical(3)),
    "MvNormal": (hk.MvNormal([[1, 0.8], [0.8, 1]]), hk.DiagNormal([3, 0], [1, 4])),
    "opposed-angles": (hk.VonMises(np.pi, 1), hk.VonMises(0, 60)),
    "mixed-angles": (
        hk.MixtureModel([hk.VonMises(3, 4), hk.VonMises(-1, 2), hk.Uniform(-np.pi, np.pi)]),
        hk.ZeroInflated(hk.MixtureModel([hk.VonMises(1, 2), table(np.pi)]), 0.2),
    ),
    "proportions": [hk.MixtureModel([hk.Beta(a, 2), table(0, 0.1, 1)]) for a in (0.7, 5)],
    "counts-and-densities": [hk.MixtureModel([hk.Normal(k), hk.Poisson(k)]) for k in (1, 5)],
    "tracks": [
        hk.Product([hk.ZeroInflated(hk.Gamma(2, k), 0.2), hk.VonMises(k, 2), hk.Poisson(k)])
        for k in (1, 4)
    ],
    "mixed-vectors": [
        hk.MixtureModel([hk.Dirichlet([k, 2, 1]), hk.Dirichlet(3, 5)]) for k in (1, 9)
    ],
    "scipy-counts": [hk.from_scipy(stats.geom(p, -1)) for p in (0.2, 0.7)],
    "scipy-angles": [hk.from_scipy(stats.vonmises(2, mu)) for mu in (0, 3)],
    "scipy-vectors": [hk.from_scipy(stats.multivariate_t([k, 0], df=3)) for k in (0, 3)],
    "torch-counts": in_torch(LIBRARY.NegativeBinomial, (2.0, 0.3), (5.0, 0.7)),
    "torch-columns": in_torch(LIBRARY.Gamma, ([2.0, 1], [1.0, 3]), ([9.0, 4], [1.0, 1])),
    "torch-angles": in_torch(LIBRARY.VonMises, ([0.0, 1], [2.0, 3]), ([3.0, -2], [1.0, 1])),
}
NEED_WHOLE_ROWS = ("Dirichlet", "Multinomial", "mixed-vectors", "scipy-vectors")


def assert_standard_normal(residuals):
    for column in residuals.reshape(len(residuals), -1).T:
        seen, products = column[~np.isnan(column)], column[1:] * column[:-1]
        assert stats.kstest(seen, "norm").pvalue > 1e-4
        assert abs(seen.std() - 1) < 3 / len(seen) ** 0.5
        assert abs(np.nanmean(products)) < 4 / len(seen) ** 0.5


@pytest.mark.parametrize("name", STATES)
def test_residuals_with_gaps_and_ragged_data(name):
    hmm, lengths = chain(*STATES[name]), [700, 1, 1299]
    obs_seq = np.concatenate([hk.to_numpy(hk.rand(n, hmm, n).obs_seq) for n in lengths]) * 1.0
    obs_seq[::50] = np.nan
    if name not in NEED_WHOLE_ROWS:
        obs_seq.flat[::31] = np.nan
    for dtype in ("float64", "float32"):
        with hk.use_backend("numpy", dtype=dtype):
            residuals = hk.pseudo_residuals(hmm, obs_seq, seq_ends=np.cumsum(lengths))
        assert residuals.dtype == dtype and (np.isnan(residuals) == np.isnan(obs_seq)).all()
        assert_standard_normal(residuals)


@pytest.mark.parametrize("name", STATES)
def test_forecasts_describe_their_draws(name):
    hmm, n_draws = chain(*STATES[name]), 10_000
    with hk.use_backend("numpy", dtype="float64"):
        ahead = hk.forecast(hmm, hk.rand(0, hmm, 20).obs_seq)
        pairs = zip(hmm.dists, ahead.states[0])
        draws = np.concatenate([hk.rand(1, dist, round(p * n_draws)) for dist, p in pairs])
    draws, means = draws.reshape(len(draws), -1), ahead.mean.reshape(-1)
    for k, (x, mean, quantile) in enumerate(zip(draws.T, means, ahead.quantile(0.8).reshape(-1))):
        if "angles" in name or name == "VonMises" or (name, k) == ("tracks", 1):
            assert abs(np.sin(x - mean).mean()) < 0.03 < np.cos(x - mean).mean()
            x = x + 2 * np.pi * np.round((mean - x) / (2 * np.pi))
        else:
            assert abs(x.mean() - mean) < 0.04 * x.std()
        assert np.mean(x < quantile) - 0.015 < 0.8 < np.mean(x <= quantile) + 0.015


@pytest.mark.parametrize("seed", [0, 7])
def test_residuals_are_independent_of_data_from_the_same_seed(seed):
    hmm = chain(hk.Bernoulli(0.1), hk.Bernoulli(0.8))
    for make in (int, np.random.default_rng, hk.StableRNG):
        obs_seq = hk.rand(make(seed), hmm, 4000).obs_seq
        assert_standard_normal(hk.pseudo_residuals(hmm, obs_seq, rng=make(seed)))


def test_angles_in_any_turn():
    hmm = chain(hk.VonMises(-3, 4), hk.VonMises(2.5, 2))
    angles = hk.rand(0, hmm, 50).obs_seq
    residuals, ahead = hk.pseudo_residuals(hmm, angles), hk.forecast(hmm, angles)

    def density(x):
        return ahead.states[0] @ stats.vonmises.pdf(x, [4, 2], [-3, 2.5])

    point = integrate.quad(lambda x: density(x) * np.exp(1j * x), 0, 2 * np.pi, complex_func=True)
    for low in (-np.pi, 0, 9 * np.pi):
        turned = (angles - low) % (2 * np.pi) + low
        np.testing.assert_allclose(hk.pseudo_residuals(hmm, turned), residuals, atol=1e-7)
        moved = hk.forecast(hmm, turned)
        (mean,), ((lower,), (upper,)) = moved.mean, moved.interval(0.9)
        assert np.exp(1j * mean) == pytest.approx(point[0] / abs(point[0]))
        assert lower < mean < upper and abs(mean - low - np.pi) < (np.pi if low <= 0 else 7)
        assert integrate.quad(density, mean - np.pi, lower)[0] == pytest.approx(0.05)
        assert integrate.quad(density, lower, upper)[0] == pytest.approx(0.9)
        assert moved.cdf(upper - 2 * np.pi)[0] == pytest.approx(0.95)


def test_a_mixture_of_angles_has_one_cut():
    dist = hk.MixtureModel([hk.VonMises(3, 4), hk.VonMises(0.5, 1)])
    start = dist.mean() - np.pi
    for x in start + np.array([0.1, 3, 6]):
        area = integrate.quad(lambda a: stats.vonmises.pdf(a, [4, 1], [3, 0.5]).mean(), start, x)
        assert dist.cdf([x, x - 2 * np.pi]) == pytest.approx([area[0]] * 2)


def test_one_column_never_breaks_another():
    class Bare:
        def logdensityof(self, obs_seq):
            return -abs(obs_seq)

    hmm = hk.HMM([1], [[1]], [hk.Product([Bare(), hk.Normal(2, 1)])])
    ahead = hk.forecast(hmm, np.ones((1, 2)))
    for call, expected in [
        (lambda: ahead.mean, 2),
        (lambda: ahead.quantile(0.5), 2),
        (lambda: hk.pseudo_residuals(hmm, np.ones((1, 2))), -1),
    ]:
        with pytest.warns(UserWarning, match="Column 0 is left as NaN. Bare has no method"):
            np.testing.assert_allclose(call(), [[np.nan, expected]])
    assert ahead.logdensityof([np.nan, 2]) == pytest.approx([stats.norm.logpdf(0)])
    with pytest.raises(TypeError, match="Bare has no method cdf"):
        hk.pseudo_residuals(hk.HMM([1], [[1]], [Bare()]), [1.0])


def test_a_users_vectors_and_controls():
    class Shifted:
        def __init__(self, slopes):
            self.slopes = np.array(slopes)

        def mean(self, control_seq):
            return control_seq[:, None] * self.slopes

        def logdensityof(self, obs_seq, control_seq):
            return stats.norm.logpdf(obs_seq - self.mean(control_seq)).sum(axis=1)

        def cdf(self, obs_seq, control_seq):
            return stats.norm.cdf(obs_seq - self.mean(control_seq))

    hmm, controls = hk.ControlledEmissionHMM([1], [[1]], [Shifted([1.0, 2])]), np.arange(2.0)
    found = hk.pseudo_residuals(hmm, np.ones((2, 2)), controls)
    np.testing.assert_allclose(found, [[1, 1], [0, -1]], atol=1e-12)
    ahead = hk.forecast(hmm, np.ones((2, 2)), controls, horizon=2, future_controls=[3.0, 4])
    np.testing.assert_allclose([ahead.mean, ahead.quantile(0.5)], [[[3, 6], [4, 8]]] * 2)


def test_periodic_vectors():
    tracks, hours = STATES["tracks"], np.arange(2000)
    hmm = hk.PeriodicHMM([1, 0], [TRANS, TRANS[::-1], TRANS], [tracks, tracks[::-1], tracks])
    obs_seq = hk.rand(0, hmm, hours).obs_seq
    obs_seq.flat[::13] = np.nan
    assert_standard_normal(hk.pseudo_residuals(hmm, obs_seq, hours))
    ahead = hk.forecast(hmm, obs_seq, hours, horizon=2, future_controls=[2, 1])
    np.testing.assert_allclose(ahead.mean[:, 2], np.vecdot(ahead.states, [[1, 4], [4, 1]]))


def semi_markov(trans):
    dists = [hk.Exponential(1), hk.Normal(0, 1), hk.Normal(3, 1)]
    durations = [hk.Poisson(2), hk.Binomial(2, 0.5), hk.NegativeBinomial(2, 0.3)]
    return hk.HSMM([0.3, 0.3, 0.4], trans, dists, durations)


CHANGES = [[0, 0.5, 0.5], [0.9, 0, 0.1], [0.2, 0.8, 0]]


@pytest.mark.parametrize("backend", [("numpy", True), ("numpy", False), ("torch", True)])
@pytest.mark.parametrize("controlled", [False, True])
def test_semi_markov_residuals_are_those_of_the_likelihood(backend, controlled):
    softmax = hk.SoftmaxTransitions(np.where(np.eye(3), -np.inf, 0), np.tri(3)[None])
    hmm, obs_seq = (
        semi_markov(softmax if controlled else CHANGES),
        np.array([1, -2, np.nan, 4, 0.5]),
    )
    controls = np.array([[0.3], [-1], [2], [0.5], [1]]) if controlled else None
    expected = []
    for t, x in enumerate(obs_seq):
        before = np.append(obs_seq[:t], np.nan)
        states = hk.forward(hmm, before, controls[: t + 1] if controlled else None).alpha[-1]
        expected.append(states @ [stats.expon.cdf(x), *stats.norm.cdf(x, [0, 3])])
    twice = [np.concatenate([a, a]) for a in (obs_seq, controls)[: 1 + controlled]]
    with hk.use_backend(backend[0], kernels=backend[1]):
        found = hk.to_numpy(hk.pseudo_residuals(hmm, *twice, seq_ends=[5, 10]))
    np.testing.assert_allclose(stats.norm.cdf(found), expected * 2, 1e-10)


def test_semi_markov_residuals_under_the_true_model():
    hmm = semi_markov(CHANGES)
    assert_standard_normal(hk.pseudo_residuals(hmm, hk.rand(0, hmm, 3000).obs_seq))


COEFFS, INTERCEPTS, SIGMAS = np.array([[0.9, -0.3], [-0.5, 0.2]]), [0, 2], [0.5, 1]


def autoregression(*covariate):
    coeffs = [[*own, *covariate] for own in COEFFS]
    return hk.ControlledEmissionHMM(
        [0.6, 0.4], TRANS, [*map(hk.Autoregression, coeffs, INTERCEPTS, SIGMAS)]
    )


def over_paths(first, lags, shifts):
    """The weight, mean and deviation of the last step along each path, from its shocks."""
    for path in itertools.product(range(2), repeat=len(shifts)):
        shocks = np.eye(1 + len(path))  # the first is the constant
        newer, older = np.outer(lags, shocks[0])
        for state, shift, shock in zip(path, shifts, shocks[1:]):
            level = COEFFS[state] @ [newer, older] + (INTERCEPTS[state] + shift) * shocks[0]
            newer, older = level + SIGMAS[state] * shock, newer
        yield (
            first[path[0]] * TRANS[path[:-1], path[1:]].prod(),
            newer[0],
            np.hypot.reduce(newer[1:]),
        )


def test_an_autoregression_forecasts_many_steps():
    obs_seq, covariate = hk.rand(0, autoregression(), 30).obs_seq, np.linspace(0, 1, 34)
    controls = np.column_stack([hk.lagged(obs_seq, 2), covariate[:30]])
    unknown = np.column_stack([np.full((4, 2), np.nan), covariate[30:]])
    plain, driven, gap = autoregression(), autoregression(1.0), np.append(obs_seq, np.nan)
    first = hk.forward(plain, obs_seq, controls[:, :2]).alpha[-1] @ TRANS
    driven_first = hk.forward(driven, obs_seq, controls).alpha[-1] @ TRANS
    cases = [
        (hk.forecast(plain, obs_seq, controls[:, :2]), first, [0]),
        (hk.forecast(plain, obs_seq[2:], controls[2:, :2], horizon=4), first, [0] * 4),
        (hk.forecast(plain, gap, hk.lagged(gap, 2), horizon=3), first, [0] * 4),
    ]
    for future in (covariate[30:], unknown):
        ahead = hk.forecast(driven, obs_seq, controls, horizon=4, future_controls=future)
        cases.append((ahead, driven_first, covariate[30:]))
    for ahead, states, shifts in cases:
        weights, mu, sigma = np.array([*over_paths(states, obs_seq[:-3:-1], shifts)]).T
        assert ahead.mean[-1] == pytest.approx(weights @ mu)
        assert weights @ stats.norm.cdf(ahead.quantile(0.1)[-1], mu, sigma) == pytest.approx(0.1)
        density = weights @ stats.norm.pdf(1, mu, sigma)
        assert np.exp(ahead.logdensityof(1)[-1]) == pytest.approx(density)


def test_thinning_the_paths_changes_little(monkeypatch):
    hmm, obs_seq = autoregression(), [0.3, 1, 2]
    exact = hk.forecast(hmm, obs_seq, hk.lagged(obs_seq, 2), horizon=15).cdf(1.5)
    monkeypatch.setattr("hmmkit.analysis.feedback.MAX_PATHS", 2**10)
    thinned = hk.forecast(hmm, obs_seq, hk.lagged(obs_seq, 2), horizon=15).cdf(1.5)
    assert (thinned[:10] == exact[:10]).all() and 0 < abs(thinned - exact).max() < 0.005


def test_refusals_name_their_cause():
    x = hk.rand(0, autoregression(), 20).obs_seq
    lags, noise = hk.lagged(x, 2), np.linspace(0, 1, 40).reshape(20, 2)
    mixed = hk.ControlledEmissionHMM([1, 0], TRANS, [autoregression().dists[0], hk.Laplace()])
    assert np.isfinite(hk.forecast(mixed, x, lags).mean).all()
    for message, call in [
        ("not every state is an Autoregression", lambda: hk.forecast(mixed, x, lags, horizon=2)),
        ("future_controls needs 1 steps of the 2", lambda: hk.forecast(mixed, x, noise)),
        ("horizon is 1", lambda: hk.forecast(mixed, x, noise, future_controls=noise)),
        ("control_seq was not", lambda: hk.forecast(semi_markov(CHANGES), x, future_controls=[1])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_outliers_keep_their_size(dtype):
    def residuals(obs_seq, *dists):
        n = len(dists)
        hmm = hk.HMM([1 / n] * n, [[1 / n] * n] * n, dists)
        return hk.pseudo_residuals(hmm, np.array(obs_seq, dtype))

    wild = [-60, -9, 0.5, np.nan, 7, 25, 400]
    np.testing.assert_allclose(residuals(wild, hk.Normal(), hk.Normal()), wild, rtol=1e-6)
    half = residuals([30], hk.Normal(), hk.Gamma(2, 0.01))
    assert half == pytest.approx(stats.norm.isf(stats.norm.sf(30) / 2))
    assert residuals([1e-20], hk.Exponential()) == pytest.approx(stats.norm.ppf(1e-20))
    high, highest = residuals([60, 400], hk.Poisson(2))
    assert stats.norm.isf(stats.poisson.sf(59, 2)) < high < stats.norm.isf(stats.poisson.sf(60, 2))
    assert highest == pytest.approx(-special.ndtri_exp(stats.poisson.logpmf(400, 2)), rel=1e-2)
    assert residuals([12], hk.from_scipy(stats.norm())) == pytest.approx(12, rel=0.03)
