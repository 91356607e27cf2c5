import numpy as np
import pytest
from scipy import optimize, sparse, stats

import hmmkit as hk
from hmmkit_conformance.agreement import Laplace

TRANS = np.array([[0.9, 0.1], [0.2, 0.8]])
TRUTH = hk.HMM([0.5, 0.5], TRANS, [hk.Normal(0, 1), hk.Normal(3, 1.5)])
STATES, OBS_SEQ = hk.rand(0, TRUTH, 500)
BACKENDS = ["numpy", "jax", "torch"]


def chain(dists):
    return hk.HMM([0.5, 0.5], TRANS, dists)


@pytest.mark.parametrize(
    ("dists", "family"),
    [
        ([hk.Normal(1e9, 1e3), hk.Normal(1e9, 4e3)], None),
        ([hk.Poisson(0.3), hk.Poisson(4)], None),
        ([hk.Gamma(2, 1e-6), hk.Gamma(9, 1e-6)], None),
        ([hk.Categorical([0.7, 0.2, 0, 0.1]), hk.Categorical([0.1, 0.1, 0, 0.8])], None),
        ([hk.MvNormal([0, 0], [[1, r], [r, 1]]) for r in (0.9, -0.9)], None),
        ([hk.Binomial(9, 0.2), hk.Binomial(9, 0.6)], hk.Binomial(9)),
        (
            [hk.MixtureModel([hk.Normal(k), hk.Normal(k + 5)]) for k in (0, 10)],
            hk.MixtureModel([hk.Normal()] * 2),
        ),
        ([Laplace(0.0, 1.0), Laplace(0.0, 6.0)], Laplace(0.0, 1.0)),
        (
            [hk.Product([hk.Normal(k), hk.Bernoulli(0.1 + k / 4)]) for k in (0, 3)],
            hk.Product([hk.Normal(), hk.Bernoulli()]),
        ),
    ],
)
def test_fit_hmm_does_as_well_as_starting_from_the_truth(dists, family):
    obs_seq = hk.rand(0, chain(dists), 400).obs_seq * 1.0
    obs_seq.flat[::19] = np.nan
    fit = hk.fit_hmm(obs_seq, 2, family or type(dists[0]), seq_ends=[150, 400], n_starts=12)
    expected = hk.baum_welch(chain(dists), obs_seq, seq_ends=[150, 400], atol=1e-8).loglikelihood
    assert fit.converged and fit.loglikelihood > expected - 1e-3
    assert fit.loglikelihood == pytest.approx(
        hk.logdensityof(fit.hmm, obs_seq, seq_ends=[150, 400])
    )
    assert fit.optima[0].loglikelihood == fit.loglikelihood


def test_fit_hmm_passes_over_a_collapse():
    obs_seq = np.round(OBS_SEQ, 0)
    assert min(dist.sigma for dist in hk.fit_hmm(obs_seq, 3).hmm.dists) > 0.1


def test_compare_states():
    table = hk.compare_states(OBS_SEQ, [1, 2, 3], n_starts=6)
    assert [row.n_parameters for row in table.rows] == [2, 7, 14]
    assert len(table.best().hmm) == 2 and "held_out" in repr(table)
    one, (mu, sigma) = table.rows[0], stats.norm.fit(OBS_SEQ[:400])
    assert one.held_out == pytest.approx(stats.norm.logpdf(OBS_SEQ[400:], mu, sigma).sum())
    assert one.bic == pytest.approx(
        2 * np.log(500) - 2 * stats.norm.logpdf(OBS_SEQ, *stats.norm.fit(OBS_SEQ)).sum()
    )


def by_scipy(build, start):
    def loss(x):
        return -hk.logdensityof(build(*x), OBS_SEQ)

    bounds = [(0.01, 0.99) if 0 < x < 1 else (None, None) for x in start]
    return -optimize.minimize(
        loss, start, method="Nelder-Mead", bounds=bounds, options={"fatol": 1e-9, "maxfev": 3000}
    ).fun


@pytest.mark.parametrize("fit", [hk.baum_welch, hk.fit_gradient])
def test_a_shared_spread_and_a_frozen_init(fit):
    def build(a, b, low, high, sigma):
        return hk.HMM(
            [0.5, 0.5], [[a, 1 - a], [1 - b, b]], [hk.Normal(low, sigma), hk.Normal(high, sigma)]
        )

    found = fit(TRUTH, OBS_SEQ, fixed="init", tied="sigma")
    assert found.hmm.dists[0].sigma == found.hmm.dists[1].sigma and found.n_parameters == 5
    assert found.loglikelihood == pytest.approx(by_scipy(build, [0.9, 0.8, -0.1, 3, 1.2]), abs=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_pinned_entries_by_em_and_by_gradients(backend):
    guess = hk.HMM(np.ones(3) / 3, 0.1 + 0.7 * np.eye(3), [hk.Normal(k, 1) for k in (0, 2.5, 5)])
    fixed = {"trans[0, 2]": 0.05, "init": [0.2, 0.3, 0.5], "dists[0].mu": 0, "dists[0].sigma": 1}
    with hk.use_backend(backend):
        by_em = hk.baum_welch(guess, OBS_SEQ, fixed=fixed, atol=1e-10, max_iterations=3000)
        further = hk.fit_gradient(by_em.hmm, OBS_SEQ, fixed=[*fixed])
    assert np.diff(hk.to_numpy(by_em[1])).min() > -1e-10 and by_em.n_parameters == 9
    assert float(further.loglikelihood) == pytest.approx(float(by_em.loglikelihood), abs=1e-5)
    for hmm in (by_em.hmm, further.hmm):
        assert (float(hmm.trans[0, 2]), float(hmm.dists[0].mu), float(hmm.init[2])) == (
            0.05,
            0,
            0.5,
        )


def test_tied_covariances_and_rows():
    truth = chain([hk.MvNormal([k, 0], [[1, 0.5], [0.5, 2]]) for k in (0, 9)])
    states, obs_seq = hk.rand(0, truth, 300)
    hmm = hk.fit_hmm(
        obs_seq, 2, hk.MvNormal, tied=["cov", ["trans[0]", "trans[1]"]], n_starts=4
    ).hmm
    residuals = obs_seq - np.array([obs_seq[states == k].mean(axis=0) for k in (0, 1)])[states]
    np.testing.assert_allclose(
        [dist.cov for dist in hmm.dists], [residuals.T @ residuals / 300] * 2, 1e-5
    )
    np.testing.assert_allclose(hmm.trans[:, 1], states[1:].mean(), 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_known_states(backend):
    own = chain([Laplace(0.0, 1.0), hk.Normal(3, 1)])
    with hk.use_backend(backend):
        fits = [
            hk.baum_welch(own, OBS_SEQ, state_seq=STATES),
            hk.fit_gradient(own, OBS_SEQ, state_seq=STATES, fixed="dists[0]"),
        ]
        flipped = hk.fit_hmm(
            OBS_SEQ,
            2,
            state_seq=[1 - STATES[t] if t % 9 == 0 else None for t in range(500)],
            n_starts=3,
        )
    for fit in fits:
        assert float(fit.hmm.dists[1].mu) == pytest.approx(OBS_SEQ[STATES == 1].mean(), abs=1e-6)
        assert float(fit.hmm.trans[0, 1]) == pytest.approx(
            STATES[1:][STATES[:-1] == 0].mean(), abs=1e-6
        )
    assert float(flipped.hmm.dists[0].mu) > 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": "mean"}, "no parameter 'mean'"),
        ({"fixed": "trans[2, 0]"}, "outside trans"),
        ({"fixed": {"trans[0, 0]": 1.5}}, "more than 1"),
        ({"tied": ["dists[0].mu", "dists[1].mu"]}, "list of their own"),
        ({"tied": [["trans[0, 0]", "trans[1, 1]"]]}, "whole rows"),
        ({"tied": [["dists[0].mu", "dists[1].sigma"]]}, "another range"),
        ({"state_seq": [2] * 500}, r"state_seq\[0\] is 2"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        hk.baum_welch(TRUTH, OBS_SEQ, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_standard_errors_with_known_states_are_the_textbook_ones(unit, backend):
    obs_seq, guess = unit * OBS_SEQ, chain([hk.Normal(0, unit), hk.Normal(unit, unit)])
    with hk.use_backend(backend):
        summary = hk.summary(
            hk.baum_welch(guess, obs_seq, state_seq=STATES), obs_seq, state_seq=STATES
        )
    own, moves = obs_seq[STATES == 1], STATES[1:][STATES[:-1] == 1]
    assert summary["dists[1].mu"].se == pytest.approx(own.std() / len(own) ** 0.5, rel=1e-5)
    assert summary["dists[1].sigma"].se == pytest.approx(
        own.std() / (2 * len(own)) ** 0.5, rel=1e-5
    )
    assert summary["trans[1, 0]"].se == pytest.approx(moves.std() / len(moves) ** 0.5, rel=1e-5)
    assert [row.note for row in summary.rows[:3]] == ["boundary", "boundary", ""]
    assert np.isnan(summary["init[0]"].lower) and summary.n_parameters == 7


def test_intervals_cover_the_truth():
    truth, covered = hk.HMM("stationary", TRANS, TRUTH.dists), []
    values = {
        "trans[0, 1]": 0.1,
        "trans[1, 1]": 0.8,
        "dists[0].mu": 0,
        "dists[1].mu": 3,
        "dists[1].sigma": 1.5,
    }
    for seed in range(100):
        obs_seq = hk.rand(seed, truth, 600).obs_seq
        summary = hk.summary(hk.fit_gradient(truth, obs_seq), obs_seq)
        covered += [
            summary[name].lower < value < summary[name].upper for name, value in values.items()
        ]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)


def test_kinks_and_walls_get_no_false_errors():
    obs_seq = hk.rand(0, hk.Laplace(0, 2), 1001)
    fit = hk.baum_welch(hk.HMM([1], [[1]], [hk.Laplace()]), obs_seq)
    assert hk.summary(fit, obs_seq)["dists[0].mu"].se == pytest.approx(2 / 1001**0.5, rel=0.25)
    fit = hk.baum_welch(hk.HMM([1], [[1]], [hk.Uniform(-99, 99)]), obs_seq)
    assert [row.note for row in hk.summary(fit, obs_seq).rows] == ["fixed"] * 2 + ["boundary"] * 2


def test_ones_own_parameters_are_fixed_and_summarised_by_name():
    def build(params):
        return chain([hk.Normal(mu, params["sd"]) for mu in params["mu"]])

    fit = hk.fit_parameters(build, {"mu": [0, 2], "sd": 1.2}, OBS_SEQ, state_seq=STATES, fixed="sd")
    summary = hk.summary(fit, OBS_SEQ, state_seq=STATES, build=build)
    assert summary["mu[1]"].se == pytest.approx(1.2 / STATES.sum() ** 0.5, rel=1e-5)
    assert summary["sd"].note == "fixed"


def test_what_the_data_do_not_determine_gets_no_interval():
    twins = chain([hk.Normal(), hk.Normal()])
    fit = hk.fit_gradient(twins, OBS_SEQ, tied=["mu", "sigma"])
    summary = hk.summary(fit, OBS_SEQ)
    assert {row.note for row in summary.rows[:6]} == {"unidentified"}
    assert summary["dists[1].mu"].se == pytest.approx(OBS_SEQ.std() / 500**0.5, rel=1e-4)
    with pytest.warns(hk.FitWarning, match="not at a maximum"):
        hk.summary(twins, OBS_SEQ)


def regressions():
    dists = [hk.LinearRegression([1.0]), hk.LinearRegression([-2.0], 0.3)]
    trans = hk.SoftmaxTransitions([[0, -2], [-1, 0]], [[0, 2], [-2, 0]])
    return hk.ControlledEmissionHMM([0.5, 0.5], trans, dists), np.random.default_rng(0).normal(
        size=3000
    )


@pytest.mark.parametrize(
    ("hmm", "controls"),
    [
        (TRUTH, None),
        (hk.HMM([1, 0], sparse.csr_array(TRANS), [hk.Poisson(0.4), hk.Poisson(5)]), None),
        (chain([hk.ZeroInflated(hk.Gamma(2, k), 0.3) for k in (1, 9)]), None),
        (chain([hk.MvNormal([k, 0], [[1, 0.5], [0.5, 2]]) for k in (0, 3)]), None),
        (
            hk.PeriodicHMM([1, 0], [TRANS, TRANS[::-1]], [TRUTH.dists, TRUTH.dists[::-1]]),
            np.arange(3000),
        ),
        regressions(),
    ],
)
def test_residuals_under_the_true_model_are_independent_normals(hmm, controls):
    obs_seq = hk.rand(0, hmm, 3000 if controls is None else controls).obs_seq * 1.0
    obs_seq[5] = np.nan
    residuals = hk.pseudo_residuals(hmm, obs_seq, controls, rng=1).reshape(3000, -1)
    assert np.isnan(residuals).any(axis=1).nonzero()[0].tolist() == [5]
    for column in residuals[6:].T:
        assert stats.kstest(column, "norm").pvalue > 0.005
        assert abs(np.corrcoef(column[1:], column[:-1])[0, 1]) < 0.06


def test_residuals_expose_a_wrong_model():
    residuals = hk.pseudo_residuals(hk.fit_hmm(OBS_SEQ, 1).hmm, OBS_SEQ)
    assert stats.shapiro(residuals).pvalue < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_forecasts(backend):
    hmm, counts = chain([hk.Poisson(1), hk.Poisson(9)]), [0, 2, 11]
    last = hk.forward(hmm, counts).alpha[-1]
    states = np.array([last @ np.linalg.matrix_power(TRANS, h) for h in (1, 2, 3)])
    cdf = states @ stats.poisson.cdf(np.arange(40), [[1], [9]])
    with hk.use_backend(backend):
        ahead = hk.forecast(hmm, [50, *counts], horizon=3, seq_ends=[1, 4])
        np.testing.assert_allclose(ahead.states, states)
        np.testing.assert_allclose(ahead.mean, states @ [1, 9])
        np.testing.assert_allclose(
            np.exp(hk.to_numpy(ahead.logdensityof(4))), cdf[:, 4] - cdf[:, 3]
        )
        np.testing.assert_array_equal(
            ahead.interval(0.8), [(cdf < p).sum(axis=1) for p in (0.1, 0.9)]
        )
        np.testing.assert_allclose(hk.dwell_times(hmm), [10, 5])


def test_forecasts_under_controls_and_stays():
    hmm, controls = regressions()
    obs_seq = hk.rand(0, hmm, controls[:9]).obs_seq
    ahead = hk.forecast(hmm, obs_seq[:8], controls[:8], future_controls=controls[8:9])
    gain = hk.logdensityof(hmm, obs_seq, controls[:9]) - hk.logdensityof(
        hmm, obs_seq[:8], controls[:8]
    )
    assert ahead.logdensityof(obs_seq[8])[0] == pytest.approx(gain)
    assert ahead.mean[0] == pytest.approx(ahead.states[0] @ [1, -2] * controls[8])
    assert ahead.cdf(ahead.quantile(0.3))[0] == pytest.approx(0.3)
    hsmm = hk.HSMM([1, 0], [[0, 1], [1, 0]], TRUTH.dists, [hk.Binomial(2, 1), hk.Poisson(0)])
    assert hk.forecast(hsmm, [0.0, 0.0], horizon=3).mean.tolist() == [0, 3, 0]
    assert hk.dwell_times(hsmm).tolist() == [3, 1]


def test_a_forecast_never_sees_edits_to_a_model_that_was_once_equal():
    def build():
        return hk.HMM([1], [[1]], [hk.MixtureModel([hk.Normal(0.25, 1)])])

    for make in (build, lambda: hk.HMM([1], [[1]], [hk.Normal(0.25, 1)])):
        edited, obs_seq = make(), np.zeros(3)
        for _ in range(3):
            hk.forecast(edited, obs_seq)
        getattr(edited.dists[0], "components", edited.dists)[0].mu = 9.0
        assert hk.forecast(make(), obs_seq).mean == pytest.approx([0.25])
        assert hk.forecast(edited, obs_seq).mean == pytest.approx([9.0])


def test_a_forecast_is_of_the_model_as_it_was(route):
    hmm = hk.HMM([1], [[1]], [hk.DiagNormal(np.array([1.0, 2.0]), [1, 1])])
    ahead = hk.forecast(hmm, np.zeros((3, 2)))
    hmm.dists[0].mu[0], hmm.dists[0].var = 9.0, np.array([4.0, 4.0])
    np.testing.assert_allclose(hk.to_numpy(ahead.mean), [[1, 2]])
    np.testing.assert_allclose(hk.to_numpy(ahead.cdf([2, 2])), [stats.norm.cdf([1, 0])])
