"""Published fits. The data belong to their authors and are not in the repository."""

import itertools
import json
import string
from pathlib import Path

import numpy as np
import pytest
from scipy import special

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


def assert_close(found, name, key, rtol=1e-3, atol=0):
    case = published(name)
    expected = (case["reproduced"] | case["published"])[key]
    np.testing.assert_allclose(found, expected, rtol, atol)


def errors(summary, pattern):
    return [summary[pattern.format(i)].se for i in range(2)]


def test_speed_rt_pacc():
    speed = columns("speed.csv")
    before = np.roll(standardized(speed["pacc"]), 1)  # a row's covariate drives the move out of it
    guess = softmax_guess([hk.Normal(5.5, 0.3), hk.Normal(6.4, 0.3)])
    fit = hk.baum_welch(guess, speed["log_rt"], before, atol=1e-8)
    assert_reproduced(fit, "speed_rt_pacc")
    assert fit.hmm.trans.weights[0, 0, 1] == pytest.approx(1.3922, abs=1e-3)


def speed_data():
    speed = columns("speed.csv")
    return np.c_[speed["log_rt"], speed["correct"]], np.roll(speed["pacc"], 1)


SERIES = [168, 302, 439]
RESPONSES = [hk.Product([hk.Normal(mu, 0.3), hk.Bernoulli(0.7)]) for mu in (5.5, 6.4)]


def test_speed_joint():
    fit = hk.baum_welch(softmax_guess(RESPONSES), *speed_data(), seq_ends=SERIES, atol=1e-8)
    assert_reproduced(fit, "speed_joint")


def test_speed_constrained():
    fixed = {"init": [0, 1], "dists[0].components[1].p": 0.5}
    towards_slow = ["trans.weights[0, 0, 1]", "-trans.weights[0, 1, 0]"]
    fit = hk.baum_welch(
        softmax_guess(RESPONSES), *speed_data(), seq_ends=SERIES, fixed=fixed, tied=[towards_slow]
    )
    assert_reproduced(fit, "speed_constrained")
    assert_close(fit.hmm.trans.weights[0, 0, 1], "speed_constrained", "slope")


def test_speed_fixed_parameters():
    given = published("speed_fixed_parameters")["published"]
    states = zip(given["mean"], given["sd"], given["p_correct"])
    dists = [hk.Product([hk.Normal(mu, sd), hk.Bernoulli(p)]) for mu, sd, p in states]
    total = hk.logdensityof(
        hk.HMM(given["initial"], given["transition"], dists), speed_data()[0], seq_ends=SERIES
    )
    assert total == pytest.approx(given["loglik"], abs=1e-6)


def elk_data(as_printed=False):
    elk = columns("elk.csv")
    animals = np.loadtxt(DATA / "elk.csv", str, delimiter=",", skiprows=1, usecols=0)
    rows, water = np.arange(len(elk)), standardized(elk["dist_water_m"])
    if as_printed:
        elk["angle"][729:731] = 2.976443976, -2.999695599
        rows = np.sort([*rows, *np.flatnonzero(animals[1:] != animals[:-1]) + 1])
    ends = [*np.flatnonzero(animals[rows][1:] != animals[rows][:-1]) + 1, len(rows)]
    return (np.c_[elk["step_km"], elk["angle"]][rows], water[rows]), ends


def elk_guess():
    movements = ((0.1, np.pi), (1, 0))
    return softmax_guess(
        [
            hk.Product([hk.ZeroInflated(hk.Gamma(1, step), 0.05), hk.VonMises(turn, 1)])
            for step, turn in movements
        ]
    )


@pytest.mark.parametrize("fit", [hk.baum_welch, hk.fit_gradient])
def test_elk(fit):
    data, ends = elk_data()
    assert_reproduced(fit(elk_guess(), *data, seq_ends=ends, max_iterations=1000), "elk_2")


def test_elk_as_printed():
    (data, ends), name = elk_data(as_printed=True), "elk_2_as_printed"
    fit = hk.fit_gradient(elk_guess(), *data, seq_ends=ends)
    summary, intervals = hk.summary(fit, *data, seq_ends=ends), published(name)["published"]["ci95"]
    assert_reproduced(fit, name)
    assert_close(summary.aic, name, "aic", 0, 1e-3)
    assert summary["dists[1].components[0].p"].note == "boundary"
    for key, power in (("step_mean", 1), ("step_sd", 0.5)):

        def of_steps(hmm, power=power):
            return [
                d.components[0].dist.alpha ** power * d.components[0].dist.theta for d in hmm.dists
            ]

        rows = summary.derive(of_steps, "log")
        np.testing.assert_allclose(np.transpose([row[3:5] for row in rows]), intervals[key], 5e-4)
    names = [["bias[0, 1]", "bias[1, 0]"], ["weights[0, 0, 1]", "weights[0, 1, 0]"]]
    found = [[summary[f"trans.{name}"][3:5] for name in row] for row in names]
    np.testing.assert_allclose(np.moveaxis(found, 2, 0), intervals["beta"], atol=1e-3)
    data, ends = elk_data()
    assert_close(hk.viterbi(fit.hmm, *data, seq_ends=ends).path[:25], "elk_2", "viterbi_first_25")
    gamma = hk.forward_backward(fit.hmm, *data, seq_ends=ends).gamma
    assert_close(gamma[:6, 0], "elk_2", "smoothed_state0_first_6", 0, 1e-3)


@pytest.mark.parametrize(
    ("name", "file", "column", "options"),
    [
        ("earthquakes_3_free", "earthquakes.csv", "count", {}),
        ("earthquakes_3_stationary", "earthquakes.csv", "count", {"init": "stationary"}),
        ("speed_rt", "speed.csv", "log_rt", {}),
    ],
)
def test_from_data_alone(name, file, column, options):
    obs_seq, model = columns(file)[column], (3, hk.Poisson) if column == "count" else (2,)
    for seed in range(1 if options else 10):
        assert_reproduced(fit := hk.fit_hmm(obs_seq, *model, rng=seed, **options), name)
    summary = hk.summary(fit, obs_seq)
    for key in ("aic", "bic"):
        assert getattr(summary, key) == pytest.approx(published(name)["reproduced"][key], abs=1e-3)
    assert_close(fit.hmm.trans, name, "transition", 0, 1e-3)
    assert column != "count" or summary["trans[2, 0]"].note == "boundary"


def test_letters_from_data_alone():
    symbols = np.unique((DATA / "letters.csv").read_text().split()[1:], return_inverse=True)[1]
    fit = hk.fit_hmm(symbols, 2, hk.Categorical, n_starts=6)
    assert fit.loglikelihood > published("letters")["reproduced"]["loglik_converged"] - 0.01


def test_sp500_standard_errors():
    returns = columns("sp500.csv")["log_return_pct"]
    guess = hk.HMM("stationary", 0.1 + 0.8 * np.eye(2), [hk.Normal(0, 0.5), hk.Normal(0, 2)])
    summary = hk.summary(hk.fit_gradient(guess, returns), returns)
    for key, pattern in (
        ("mean", "dists[{}].mu"),
        ("sd", "dists[{}].sigma"),
        ("stay", "trans[{0}, {0}]"),
    ):
        assert_close(errors(summary, pattern), "sp500", f"se_{key}")


@pytest.mark.parametrize(
    ("name", "first", "size"),
    [("fedfunds_mean", 0, 1), ("fedfunds_ar1", 1, 2), ("fedfunds_taylor_2", 4, 4)],
)
def test_fedfunds(name, first, size):
    table = columns("fedfunds.csv")
    rate = table["fedfunds"]
    design = np.c_[np.ones(len(rate)), hk.lagged(rate), table["output_gap"], table["inflation"]]
    data = rate[first:], design[first:, :size]
    fit = hk.fit_hmm(
        data[0], 2, hk.LinearRegression, control_seq=data[1], init="stationary", tied="sigma"
    )
    assert_reproduced(fit, name)
    summary, order = (
        hk.summary(fit, *data),
        slice(
            None,
            None,
            1
            if abs(fit.hmm.trans[0, 0] - published(name)["published"]["transition"][0][0]) < 1e-3
            else -1,
        ),
    )
    assert_close([dist.coeffs for dist in fit.hmm.dists][order], name, "coef", 0, 1e-4)
    assert_close(errors(summary, "trans[{0}, {0}]")[order], name, "se_stay")
    by_coefficient = [errors(summary, f"dists[{{}}].coeffs[{k}]")[order] for k in range(size)]
    assert_close(np.transpose(by_coefficient), name, "se_coef")
    if name == "fedfunds_mean":
        expected = columns("fedfunds_probabilities.csv")["smoothed_state0"]
        np.testing.assert_allclose(
            hk.forward_backward(fit.hmm, *data).gamma[:, 0], expected, atol=1e-5
        )


class Filardo(hk.AbstractHMM):
    """A state is the regimes of this month and the four before. Controls: a covariate, lags."""

    regimes = np.array([*itertools.product([0, 1], repeat=5)])
    follows = (regimes[:, None, :-1] == regimes[None, :, 1:]).all(axis=2)

    def __init__(self, params, early):
        self.params, self.early = params, early

    def moves(self, covariate):
        to_expansion = special.expit(self.params["logit"] @ [np.ones(len(covariate)), covariate]).T
        return np.stack([to_expansion, 1 - to_expansion], axis=-1)

    def initialization(self):
        first, *later = self.moves(self.early)
        chances = hk.stationary_distribution(first)[self.regimes[:, 4]]
        for k, matrix in enumerate(later):
            chances = chances * matrix[self.regimes[:, 4 - k], self.regimes[:, 3 - k]]
        return chances

    def transition_matrix(self, control_seq):
        now = self.regimes[:, 0]
        return self.moves(control_seq[:, 0])[:, now[:, None], now] * self.follows

    def obs_distributions(self, control_seq):
        ar, levels = self.params["ar"], self.params["mean"][self.regimes]
        expected = control_seq[:, 1:] @ ar
        return [hk.Normal(expected + level, self.params["sd"]) for level in levels @ [1, *-ar]]


def test_filardo():
    table = columns("filardo.csv")
    growth, leading = table["ip_growth"], table["leading_growth"]
    data = growth[5:], np.c_[leading[4:-1], hk.lagged(growth, 4)[5:]]
    start = {"logit": [[4, 2], [-2, 1]], "mean": [0.5, -1], "ar": [0.1] * 4, "sd": 0.7}
    fit = hk.fit_parameters(lambda params: Filardo(params, leading[:5]), start, *data)
    assert_reproduced(fit, "filardo")
    for key in start:
        assert_close(fit.params[key], "filardo", key)
    expansion = hk.forward_backward(fit.hmm, *data).gamma[:, :16].sum(axis=1)
    np.testing.assert_allclose(
        expansion, columns("filardo_probabilities.csv")["smoothed_state0"], atol=1e-4
    )
