"""Standard errors and counts of parameters where the natural coordinates are awkward."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats

import hmmkit as hk


@pytest.mark.parametrize("level", [0, 300, 1e4, 1e6])
def test_an_autoregression_on_levels_has_the_errors_of_least_squares(level):
    truth = hk.ControlledEmissionHMM([1], [[1]], [hk.Autoregression([0.6, 0.2])])
    obs_seq = level + hk.rand(0, truth, 400).obs_seq
    lags = hk.lagged(obs_seq, 2)
    summary = hk.summary(hk.baum_welch(truth, obs_seq, lags), obs_seq, lags)
    errors = [summary[f"dists[0].{name}"].se for name in ("intercept", "coeffs[0]", "coeffs[1]")]
    expected = sm.OLS(obs_seq, sm.add_constant(lags), missing="drop").fit().bse
    np.testing.assert_allclose(errors, expected * (395 / 398) ** 0.5, rtol=1e-3)


def test_a_narrow_gamma():
    obs_seq = np.random.default_rng(0).normal(1013, 5, 500)
    row = hk.summary(hk.fit_hmm(obs_seq, 1, hk.Gamma), obs_seq)["dists[0].alpha"]
    information = 500 * (special.polygamma(1, row.estimate) - 1 / row.estimate)
    assert row.se == pytest.approx(information**-0.5, rel=1e-2)


def test_the_origin_of_a_covariate_of_transitions_does_not_matter():
    def model(weights):
        trans = hk.SoftmaxTransitions([[0, -2], [-2, 0]], weights)
        return hk.HMM([0.5, 0.5], trans, [hk.Normal(0, 1), hk.Normal(5, 1)])

    x = np.random.default_rng(0).normal(0, 5, 800)
    obs_seq = hk.rand(0, model([[0, 0.2], [-0.1, 0]]), x).obs_seq
    centred, raw = (
        hk.summary(hk.baum_welch(model(np.zeros((2, 2))), obs_seq, u), obs_seq, u)
        for u in (x, x + 2013)
    )
    for name in ("trans.weights[0, 0, 1]", "trans.weights[0, 1, 0]"):
        assert raw[name].se == pytest.approx(centred[name].se, rel=1e-2)


def test_a_product_of_parameters_stays_unidentified():
    def build(params):
        return hk.HMM([1], [[1]], [hk.Normal(params["a"] * params["b"], params["sigma"])])

    obs_seq = np.random.default_rng(0).normal(3, 1, 200)
    fit = hk.fit_parameters(build, {"a": 1, "b": 2, "sigma": 1}, obs_seq)
    assert [row.note for row in hk.summary(fit, obs_seq, build=build).rows] == [
        *["unidentified"] * 2,
        "",
    ]


@pytest.mark.parametrize("n_states", [2, 3])
def test_softmax_transitions_with_no_stays(n_states):
    bias, x = np.where(np.eye(n_states), -np.inf, 0), np.random.default_rng(0).normal(size=500)
    trans = hk.SoftmaxTransitions(bias, np.eye(n_states, k=1))
    dists, stays = [hk.Normal(5 * k, 1) for k in range(n_states)], [hk.Poisson(3)] * n_states
    truth = hk.HSMM(np.ones(n_states) / n_states, trans, dists, stays)
    obs_seq = hk.rand(0, truth, x).obs_seq
    summary = hk.summary(hk.baum_welch(truth, obs_seq, x), obs_seq, x)
    n_coefficients = 2 * n_states * (n_states - 2)
    assert summary.n_parameters == 4 * n_states - 1 + n_coefficients
    assert sum(row.se > 0 for row in summary.rows if "trans" in row.name) == n_coefficients


def test_an_adapter_s_parameters_go_by_their_own_names():
    guess = hk.HMM([1], [[1]], [hk.from_scipy(stats.gamma(2.0, scale=1.0))])
    obs_seq = np.random.default_rng(0).gamma(2, 3, 100)
    summary = hk.summary(hk.baum_welch(guess, obs_seq, fixed=["dists[0].a"]), obs_seq)
    assert summary["dists[0].a"].note == "fixed"
    assert summary["dists[0].scale"].estimate == pytest.approx(obs_seq.mean() / 2, rel=1e-4)


def test_data_that_do_not_suit_the_fit_name_their_step():
    hmm = hk.ControlledEmissionHMM([1], [[1]], [hk.Autoregression([0.5])])
    obs_seq = hk.rand(0, hmm, 40).obs_seq
    with pytest.raises(ValueError, match=r"control_seq\[20\]"):
        hk.summary(hmm, obs_seq, hk.lagged(obs_seq, seq_ends=[20, 40]))
