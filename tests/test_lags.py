"""A step with no lag is not scored, and other missing controls are errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hmmkit as hk
from hmmkit_conformance.oracles import step_by_step

INIT, TRANS, ENDS = np.array([0.3, 0.7]), np.array([[0.9, 0.1], [0.2, 0.8]]), [1, 25, 25, 27, 60]
COEFFS, SIGMAS = np.array([[0.9, 0.1], [0.5, 0.5]]), [0.1, 0.4]
LEVELS = 700 + np.random.default_rng(0).normal(0, 0.2, 60).cumsum()
LEVELS[[10, 11, 26, 40, 59]] = np.nan
LAGS = hk.lagged(LEVELS, 2, seq_ends=ENDS)
TABLE = np.nan_to_num(stats.norm.logpdf(LEVELS[:, None], LAGS @ COEFFS.T, SIGMAS))
USABLE = np.where(np.isnan(LAGS).any(axis=1), np.nan, LEVELS)
TRUTH = step_by_step(INIT, TRANS, TABLE, np.unique(ENDS))


class Own:
    def __init__(self, coeffs, sigma):
        self.coeffs, self.sigma = coeffs, sigma

    def logdensityof(self, obs_seq, control_seq):
        z = (obs_seq - control_seq @ self.coeffs) / self.sigma
        return -z * z / 2 - hk.namespace(obs_seq).log(self.sigma * (2 * np.pi) ** 0.5)


class Switching(hk.AbstractHMM):
    def __init__(self):
        self.coeffs = COEFFS

    def initialization(self):
        return INIT

    def transition_matrix(self, control_seq):
        return TRANS

    def obs_distributions(self, control_seq):
        return [hk.Normal(control_seq @ self.coeffs[i, :], SIGMAS[i]) for i in range(2)]


def autoregression(coeffs, sigma):
    return hk.Autoregression(coeffs, 0.0, sigma)


def model(*kinds, trans=TRANS):
    dists = [kind(coeffs, sigma) for kind, coeffs, sigma in zip(kinds, COEFFS, SIGMAS)]
    return hk.ControlledEmissionHMM(INIT, trans, dists)


MODELS = {
    "autoregression": model(autoregression, autoregression),
    "regression": model(hk.LinearRegression, hk.LinearRegression),
    "mixed": model(hk.LinearRegression, autoregression),
    "own distribution": model(Own, Own),
    "own model": Switching(),
}


def test_lagged_is_nan_before_each_sequence_unless_filled():
    expected = [[np.nan, np.nan], [1, np.nan], [2, 1], [np.nan, np.nan]]
    np.testing.assert_array_equal(hk.lagged([1, 2, 3, 4], 2, seq_ends=[3, 3, 4]), expected)
    assert hk.lagged([1, 2], fill=0).tolist() == [[0], [1]]


@pytest.mark.parametrize("name", MODELS)
def test_steps_with_no_lag_are_left_out(name, route):
    gamma, scores = hk.forward_backward(MODELS[name], LEVELS, LAGS, seq_ends=ENDS)
    np.testing.assert_allclose(hk.to_numpy(gamma), TRUTH.gamma, atol=1e-9)
    expected = np.insert(TRUTH.loglikelihoods, 2, 0)
    np.testing.assert_allclose(hk.to_numpy(scores), expected, atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_fits_and_gradients_are_those_of_the_usable_steps(name):
    def results(*data):
        fit = hk.baum_welch(MODELS[name], *data, seq_ends=ENDS, max_iterations=1)
        gradient = hk.logdensity_and_gradient(MODELS[name], *data, seq_ends=ENDS).gradient
        return fit.loglikelihood, *getattr(gradient, "dists", [gradient])[0].coeffs.ravel()

    np.testing.assert_allclose(results(LEVELS, LAGS), results(USABLE, np.nan_to_num(LAGS)))


@pytest.mark.parametrize("name", ["autoregression", "own distribution"])
def test_traced_lags(name):
    def total(hmm, obs_seq):
        lags = hk.lagged(obs_seq, 2, seq_ends=ENDS)
        return hk.logdensityof(hmm, obs_seq, lags, seq_ends=ENDS)

    with hk.use_backend("jax"):
        value, gradient = jax.jit(jax.value_and_grad(total))(MODELS[name], jnp.array(LEVELS))
    residuals = np.nan_to_num(LEVELS - LAGS @ COEFFS[0])
    expected = (TRUTH.gamma[:, 0] * residuals) @ np.nan_to_num(LAGS) / SIGMAS[0] ** 2
    assert value == pytest.approx(TRUTH.loglikelihoods.sum())
    np.testing.assert_allclose(gradient.dists[0].coeffs, expected)


@pytest.mark.parametrize("kind", [autoregression, Own])
def test_one_distribution_leaves_them_out_too(kind):
    dist = kind(COEFFS[0], SIGMAS[0])
    np.testing.assert_allclose(hk.logdensityof(dist, LEVELS, LAGS), TABLE[:, 0])
    dist, rows = hk.LinearRegression([0, 0]), ~np.isnan(USABLE)
    hk.fit_(dist, LEVELS, LAGS)
    np.testing.assert_allclose(dist.coeffs, np.linalg.lstsq(LAGS[rows], LEVELS[rows])[0], 1e-6)


def test_a_seasonal_lag_from_pandas():
    series = pd.Series(LEVELS)
    hmm = hk.ControlledEmissionHMM([1], [[1]], [hk.Autoregression([1.0])])
    expected = np.nansum(stats.norm.logpdf(series.diff(7)))
    assert hk.logdensityof(hmm, series, series.shift(7)) == pytest.approx(expected)
    with hk.use_backend("jax"):
        traced = jax.jit(hk.logdensityof)(hmm, LEVELS, series.shift(7).to_numpy())
    assert traced == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"control_seq\[44\]"):
        hk.logdensityof(hmm, series, series.shift(7).mask(series.index == 44))


@pytest.mark.parametrize("name", MODELS)
def test_a_missing_covariate_is_still_an_error(name):
    controls = LAGS.copy()
    controls[50, 1] = np.nan
    with pytest.raises(ValueError, match=r"control_seq\[50\]"):
        hk.logdensityof(MODELS[name], LEVELS, controls, seq_ends=ENDS)


@pytest.mark.parametrize("trans", [TRANS, hk.SoftmaxTransitions(np.eye(2), np.ones((2, 2, 2)))])
def test_a_covariate_that_begins_late_is_no_lag(trans):
    controls = np.random.default_rng(0).normal(size=(60, 2))
    controls[:9, 1] = np.nan
    with pytest.raises(ValueError, match=r"control_seq\[2\]"):
        hk.logdensityof(model(Own, Own, trans=trans), LEVELS, controls)


def test_a_covariate_that_is_never_known_is_an_error():
    with pytest.raises(ValueError, match="cannot be missing"):
        hk.logdensityof(MODELS["regression"], np.ones(9), np.full((9, 2), [1, np.nan]))


def test_emissions_that_do_not_read_a_missing_control_are_scored():
    class First(Own):
        def logdensityof(self, obs_seq, control_seq):
            return super().logdensityof(obs_seq, control_seq[:, :2])

    controls = np.c_[np.ones((5, 2)), [np.nan, 1, 1, 1, 1]]
    expected = hk.logdensityof(model(Own, Own), np.ones(5), controls[:, :2])
    assert hk.logdensityof(model(First, First), np.ones(5), controls) == pytest.approx(expected)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_a_lag_that_is_cast_to_an_index(backend):
    class NextSymbol:
        def __init__(self):
            self.p = np.array([[0.1, 0.9], [0.7, 0.3]])

        def logdensityof(self, obs_seq, control_seq):
            xp = hk.namespace(obs_seq)
            lags, symbols = (xp.astype(a, xp.int64) for a in (control_seq[:, 0], obs_seq))
            return xp.log(self.p[lags, symbols])

    hmm, symbols = hk.ControlledEmissionHMM([1], [[1]], [NextSymbol()]), [0, 1, 1, 0]
    with hk.use_backend(backend):
        assert hk.logdensityof(hmm, symbols, hk.lagged(symbols)) == pytest.approx(np.log(0.189))


def test_lags_under_traced_ends():
    with hk.use_backend("jax"):
        lags = jax.jit(lambda ends: hk.lagged(LEVELS, 2, seq_ends=ends))(jnp.array(ENDS))
    np.testing.assert_array_equal(lags, LAGS)


def test_a_move_takes_the_last_known_lag(route):
    weights = np.array([[[0, 0.5], [-1, 0]], [[0, -0.5], [1, 0]]])
    hmm = model(autoregression, autoregression, trans=hk.SoftmaxTransitions(np.eye(2), weights))
    by_sequence = pd.DataFrame(LAGS).groupby(np.searchsorted(ENDS, np.arange(60), side="right"))
    carried = by_sequence.transform(lambda column: column.ffill().bfill()).fillna(0).to_numpy()
    odds = np.exp(np.eye(2) + np.tensordot(carried, weights, 1))
    truth = step_by_step(INIT, odds / odds.sum(axis=2, keepdims=True), TABLE, np.unique(ENDS))
    found = hk.logdensityof(hmm, LEVELS, LAGS, seq_ends=ENDS)
    assert float(found) == pytest.approx(truth.loglikelihoods.sum())
    if route == "kernels":
        by_control = hk.data_gradients(hmm, LEVELS, LAGS, seq_ends=ENDS).control_seq
        assert by_control.any() and not by_control[np.isnan(LAGS)].any()


def test_a_draw_with_no_lag_is_missing():
    drawn = hk.rand(0, MODELS["autoregression"], LAGS).obs_seq
    assert (np.isnan(drawn) == np.isnan(LAGS).any(axis=1)).all()


def test_the_moments_of_a_regression():
    dist = hk.Autoregression([2.0], 1.0, 3.0)
    assert dist.mean([1, 2]).tolist() == [3, 5] and dist.std() == 3
    assert dist.var([1, 2]).tolist() == [9, 9]
