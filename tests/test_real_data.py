"""Published fits. The data belong to their authors and are not in the repository."""

import json
import string
from pathlib import Path

import numpy as np
import pytest

import hmmkit as hk

DATA = Path(__file__).parents[2] / "shared" / "real-data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/real-data is absent")


def published(name):
    return json.loads((DATA / "expected.json").read_text())["cases"][name]


def test_earthquakes():
    counts = np.loadtxt(DATA / "earthquakes.csv", delimiter=",", skiprows=1)[:, 1]
    guess = hk.HMM([1 / 3] * 3, 0.1 + 0.7 * np.eye(3), [hk.Poisson(lam) for lam in (10, 20, 25)])
    fit = hk.baum_welch(guess, counts)
    assert fit.converged
    assert fit.loglikelihood == pytest.approx(-328.5275, abs=5e-5)
    assert [dist.lam for dist in fit.hmm.dists] == pytest.approx([13.134, 19.713, 29.71], abs=2e-3)


def test_letters():
    letters = (DATA / "letters.csv").read_text().split()[1:]
    symbols = [(string.ascii_lowercase + "_").index(letter) for letter in letters]
    case = published("letters")
    start = case["start"]
    dists = [hk.Categorical(np.divide(row, sum(row))) for row in start["emission"]]
    fit = hk.baum_welch(hk.HMM(start["initial"], start["transition"], dists), symbols)
    assert fit.loglikelihood_evolution[99] == pytest.approx(-137305.28, abs=5e-3)
    emissions = [dist.p for dist in fit.hmm.dists]
    np.testing.assert_allclose(emissions, case["published"]["emission"], atol=1e-4)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("fit", [hk.baum_welch, hk.fit_gradient])
def test_stationary_starts(fit, backend):
    counts = np.loadtxt(DATA / "earthquakes.csv", delimiter=",", skiprows=1)[:, 1]
    returns = np.loadtxt(DATA / "sp500.csv", delimiter=",", skiprows=1, usecols=1)
    quakes = hk.HMM("stationary", 0.1 + 0.7 * np.eye(3), [*map(hk.Poisson, (10, 20, 25))])
    market = hk.HMM("stationary", 0.1 + 0.8 * np.eye(2), [hk.Normal(0, 0.5), hk.Normal(0, 2)])
    cases = [("earthquakes_3_stationary", quakes, counts), ("sp500", market, returns)]
    for name, guess, obs_seq in cases:
        with hk.use_backend(backend):
            result = fit(guess, obs_seq)
            init = hk.to_numpy(hk.initialization(result.hmm))
        expected = published(name)["reproduced"]
        assert result.converged
        assert float(result.loglikelihood) == pytest.approx(expected["loglik"], abs=3e-5)
        np.testing.assert_allclose(init, expected["initial"], atol=2e-3)


def columns(name):
    return np.genfromtxt(DATA / name, delimiter=",", names=True, dtype=float)


def standardized(values):
    return (values - values.mean()) / values.std(ddof=1)


def softmax_guess(dists):
    return hk.HMM([0.5, 0.5], hk.SoftmaxTransitions([[0, -2], [-2, 0]], np.zeros((2, 2))), dists)


def assert_reproduced(fit, name):
    assert fit.converged
    assert fit.loglikelihood == pytest.approx(published(name)["reproduced"]["loglik"], abs=1e-4)


def test_speed_rt_pacc():
    speed = columns("speed.csv")
    before = np.roll(standardized(speed["pacc"]), 1)  # a row's covariate drives the move out of it
    guess = softmax_guess([hk.Normal(5.5, 0.3), hk.Normal(6.4, 0.3)])
    fit = hk.baum_welch(guess, speed["log_rt"], before, atol=1e-8)
    assert_reproduced(fit, "speed_rt_pacc")
    assert fit.hmm.trans.weights[0, 0, 1] == pytest.approx(1.3922, abs=1e-3)


def test_speed_joint():
    speed = columns("speed.csv")
    dists = [hk.Product([hk.Normal(mu, 0.3), hk.Bernoulli(0.7)]) for mu in (5.5, 6.4)]
    obs_seq, before = np.c_[speed["log_rt"], speed["correct"]], np.roll(speed["pacc"], 1)
    fit = hk.baum_welch(softmax_guess(dists), obs_seq, before, seq_ends=[168, 302, 439], atol=1e-8)
    assert_reproduced(fit, "speed_joint")


@pytest.mark.parametrize("fit", [hk.baum_welch, hk.fit_gradient])
def test_elk(fit):
    elk = columns("elk.csv")
    animals = np.loadtxt(DATA / "elk.csv", str, delimiter=",", skiprows=1, usecols=0)
    ends = [*np.flatnonzero(animals[1:] != animals[:-1]) + 1, len(elk)]
    dists = [
        hk.Product([hk.ZeroInflated(hk.Gamma(1, step), 0.05), hk.VonMises(turn, 1)])
        for step, turn in ((0.1, np.pi), (1, 0))
    ]
    obs_seq, water = np.c_[elk["step_km"], elk["angle"]], standardized(elk["dist_water_m"])
    assert_reproduced(
        fit(softmax_guess(dists), obs_seq, water, seq_ends=ends, max_iterations=1000), "elk_2"
    )
