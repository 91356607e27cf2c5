"""Each family against SciPy, and against the definition of its weighted fit."""

import numpy as np
import pytest
from scipy import optimize, stats

import hmmkit as hk

COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
P = [0.2, 0.0, 0.5, 0.3]
PAIRS = {
    "normal": (lambda: hk.Normal(1.5, 0.3), stats.norm(1.5, 0.3)),
    "gamma": (lambda: hk.Gamma(2.5, 3), stats.gamma(2.5, scale=3)),
    "gamma-small": (lambda: hk.Gamma(0.1, 3), stats.gamma(0.1, scale=3)),
    "gamma-large": (lambda: hk.Gamma(400, 0.1), stats.gamma(400, scale=0.1)),
    "poisson": (lambda: hk.Poisson(3.2), stats.poisson(3.2)),
    "poisson-large": (lambda: hk.Poisson(900), stats.poisson(900)),
    "categorical": (lambda: hk.Categorical(P), stats.rv_discrete(values=(range(4), P))),
    "mvnormal": (lambda: hk.MvNormal([1, 2, 3], COV), stats.multivariate_normal([1, 2, 3], COV)),
    "diag": (lambda: hk.DiagNormal([1, 2], [4, 9]), stats.multivariate_normal([1, 2], [4, 9])),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("n", [3, 1501])
def test_logdensity_matches_scipy(name, n, route):
    build, reference = PAIRS[name]
    x = reference.rvs(size=n, random_state=0)
    expected = reference.logpmf(x) if hasattr(reference, "logpmf") else reference.logpdf(x)
    np.testing.assert_allclose(hk.to_numpy(hk.logdensityof(build(), x)), expected, 1e-11, 1e-11)
    assert float(build().logdensityof(x[0])) == pytest.approx(expected[0])


@pytest.mark.parametrize("name", PAIRS)
def test_draws_follow_the_distribution(name):
    build, reference = PAIRS[name]
    ours, theirs = hk.rand(0, build(), 4000), reference.rvs(size=4000, random_state=1)
    assert ours.shape == theirs.shape
    direction = np.linspace(1, -2, ours[0].size)
    projected = (x.reshape(4000, -1) @ direction for x in (ours, theirs))
    assert stats.ks_2samp(*projected).pvalue > 0.01


@pytest.mark.parametrize("name", [name for name in PAIRS if name != "categorical"])
def test_no_nearby_parameters_beat_the_fit(name, route):
    build, reference = PAIRS[name]
    x, weights = reference.rvs(size=203, random_state=0), np.random.default_rng(0).random(203)
    dist = build()
    hk.fit_(dist, x, weights)
    best = weights @ hk.to_numpy(dist.logdensityof(x))
    fitted = [hk.to_numpy(getattr(dist, key)) for key in dist.domains]
    for k, value in enumerate(fitted):
        for index, factor in np.ndindex(value.size, 2):
            nudge = np.eye(value.size)[index].reshape(value.shape) * (2e-4 * factor - 1e-4)
            nudged = [*fitted[:k], value * (1 + nudge + nudge.T), *fitted[k + 1 :]]
            assert weights @ hk.to_numpy(type(dist)(*nudged).logdensityof(x)) < best


def test_categorical_keeps_symbols_that_never_occur(route):
    dist = hk.Categorical([0.25] * 4)
    dist.fit_([0, 1, 1, None], [2, 1, 5, 9])
    np.testing.assert_allclose(hk.to_numpy(dist.p), [0.25, 0.75, 0, 0])


def test_large_parameters_keep_their_digits():
    # From 50-digit arithmetic. The textbook formulas are off by 1e-4 and more.
    assert hk.Poisson(1e12).logdensityof(1e12 + 1e6) == pytest.approx(-15.23444942, abs=1e-7)
    assert hk.Gamma(1e12, 1e-12).logdensityof(1.0) == pytest.approx(12.89657202, abs=1e-7)


def test_edges_of_the_support(route):
    def score(dist, values):
        return hk.to_numpy(dist.logdensityof(np.tile(values, 9)))[: len(values)].tolist()

    assert score(hk.Poisson(0), [0, 1, -1, 0.5]) == [0, -np.inf, -np.inf, -np.inf]
    assert score(hk.Gamma(1, 0.5), [0, -1]) == [pytest.approx(np.log(2)), -np.inf]
    assert score(hk.Gamma(2, 1), [0]) + score(hk.Gamma(0.5, 1), [0]) == [-np.inf, np.inf]


def with_gaps(n_steps, n_coordinates, share):
    rng = np.random.default_rng(n_coordinates)
    root = rng.normal(size=(n_coordinates, n_coordinates))
    mu, cov = rng.normal(size=n_coordinates), root @ root.T + np.eye(n_coordinates)
    x = rng.multivariate_normal(mu, cov, n_steps)
    return mu, cov, np.where(rng.random(x.shape) < share, np.nan, x)


def observed_logdensity(mu, cov, x):
    return np.array(
        [
            stats.multivariate_normal(mu[seen], cov[seen][:, seen]).logpdf(row[seen])
            if (seen := ~np.isnan(row)).any()
            else 0
            for row in x
        ]
    )


@pytest.mark.parametrize("n_coordinates", [2, 5, 11])
def test_missing_coordinates_are_integrated_out(n_coordinates, route):
    mu, cov, x = with_gaps(60, n_coordinates, 0.35)
    for dist, matrix in [
        (hk.MvNormal(mu, cov), cov),
        (hk.DiagNormal(mu, np.diag(cov)), np.diag(np.diag(cov))),
    ]:
        found = hk.to_numpy(dist.logdensityof(x))
        np.testing.assert_allclose(found, observed_logdensity(mu, matrix, x), 1e-11, 1e-11)


@pytest.mark.parametrize(("n_states", "size", "rate"), [(3, 3, 0.05), (6, 9, 0.4), (9, 4, 0.7)])
def test_each_state_fills_in_gaps_as_the_textbook_does(n_states, size, rate):
    """One step of EM, on coordinates in very different units, with a run of one pattern."""
    rng, units = np.random.default_rng(size), 10.0 ** np.linspace(-30, 30, size)
    roots, means = rng.normal(size=(n_states, size, 2 * size)), rng.normal(size=(n_states, size))
    covs, x = roots @ roots.mT / size, rng.normal(size=(301, size))
    x[:250][rng.random((250, size)) < rate], x[270:, 1] = np.nan, np.nan
    x = x[~np.isnan(x).all(axis=1)]
    dists = [hk.MvNormal(mu * units, cov * np.outer(units, units)) for mu, cov in zip(means, covs)]
    even = np.full(n_states, 1 / n_states)
    fitted = hk.baum_welch(hk.HMM(even, [even] * n_states, dists), x * units, max_iterations=1).hmm

    densities = np.exp([observed_logdensity(mu, cov, x) for mu, cov in zip(means, covs)])
    for mu, cov, weights, dist in zip(means, covs, densities / densities.sum(0), fitted.dists):
        filled, spread = x.copy(), np.zeros(cov.shape)
        for row, weight, gap in zip(filled, weights / weights.sum(), np.isnan(x)):
            gain = np.linalg.solve(cov[~gap][:, ~gap], cov[~gap][:, gap]).T
            row[gap] = mu[gap] + gain @ (row - mu)[~gap]
            spread[np.ix_(gap, gap)] += weight * (cov[gap][:, gap] - gain @ cov[~gap][:, gap])
        spread += np.cov(filled.T, aweights=weights, ddof=0)
        np.testing.assert_allclose(dist.mu / units, np.average(filled, 0, weights), atol=1e-10)
        np.testing.assert_allclose(dist.cov / np.outer(units, units), spread, atol=1e-10)


def test_fitting_with_missing_coordinates_reaches_the_maximum(route):
    mu, cov, x = with_gaps(40, 2, 0.2)

    def unpack(v):
        root = np.array([[v[2], 0], [v[3], v[4]]])
        return v[:2], root @ root.T

    best = optimize.minimize(lambda v: -observed_logdensity(*unpack(v), x).sum(), [*mu, 1, 0, 1])
    full, diagonal = hk.MvNormal(mu, cov), hk.DiagNormal([0, 0], [1, 1])
    for _ in range(30):
        full.fit_(x)
    diagonal.fit_(x)
    for found, expected in zip((full.mu, full.cov), unpack(best.x)):
        np.testing.assert_allclose(hk.to_numpy(found), expected, atol=1e-4)
    np.testing.assert_allclose(hk.to_numpy(diagonal.var), np.nanvar(x, axis=0))


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e-20), (0, 1e30), (-1e12, 100)])
def test_a_fit_from_far_away_keeps_its_digits(offset, scale, route):
    x = offset + scale * np.random.default_rng(0).normal(size=100)
    dist = hk.Normal(5, 1)
    dist.fit_(x)
    assert float(dist.sigma) == pytest.approx(np.std(x - offset), rel=1e-9, abs=0)
