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
