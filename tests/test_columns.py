import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hmmkit as hk

TRUTH = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [hk.Normal(0), hk.Normal(9)])
STATES, DEPTH = hk.rand(0, TRUTH, 100)
FLAGS = (np.random.default_rng(0).random((100, 12)) < 0.1 + 0.8 * STATES[:, None]).astype(int)
FROM_DATA = {
    "fit_hmm": lambda obs_seq, family: hk.fit_hmm(obs_seq, 2, family, n_starts=3),
    "compare_states": lambda obs_seq, family: hk.compare_states(obs_seq, [1, 2], family),
    "fit_hdp_hmm": lambda obs_seq, family: hk.fit_hdp_hmm(obs_seq, 2, family),
}


@pytest.mark.parametrize("fit", FROM_DATA)
@pytest.mark.parametrize("family", [hk.Normal, hk.Poisson, hk.Categorical])
def test_columns_under_a_family_of_numbers_point_to_product(fit, family):
    hint = re.escape(f"hk.Product([hk.{family.__name__}(...)] * 12)")
    with pytest.raises(ValueError, match=f"{hint}.*hk.sequences"):
        FROM_DATA[fit](FLAGS, family)


def test_both_remedies_work():
    hmm = FROM_DATA["fit_hmm"](FLAGS, hk.Product([hk.Bernoulli(0.5)] * 12)).hmm
    found = [one.p for one in hmm.dists[1].components]
    np.testing.assert_allclose(found, FLAGS[STATES == 1].mean(axis=0), atol=0.02)
    obs_seq, seq_ends = hk.sequences(list(FLAGS))
    assert obs_seq.shape == (1200,) and len(seq_ends) == 100


@pytest.mark.parametrize(
    ("fit", "family"),
    [
        *[(fit, hk.MvNormal) for fit in FROM_DATA],
        ("fit_hmm", hk.DiagNormal),
        ("fit_hmm", hk.IsoNormal),
        ("fit_hmm", hk.Product([hk.Normal(), hk.Gamma()])),
    ],
)
def test_with_no_guess_an_empty_column_is_refused(fit, family):
    columns = {"depth": DEPTH, "heat": np.full(100, np.nan)}
    for frame in (pd.DataFrame(columns), pl.DataFrame(columns)):
        with pytest.raises(ValueError, match="Column 'heat' of obs_seq is missing at every step"):
            FROM_DATA[fit](frame, family)
    with pytest.raises(ValueError, match="Column 1 of obs_seq is missing at every step"):
        FROM_DATA[fit](frame.to_numpy(), family)


GUESSES = {
    "full": lambda mu: hk.MvNormal([mu, 0], np.eye(2)),
    "diagonal": lambda mu: hk.DiagNormal([mu, 0], [1, 1]),
    "isotropic": lambda mu: hk.IsoNormal([mu, 0], 1),
    "product": lambda mu: hk.Product([hk.Normal(mu), hk.Normal()]),
}


def guess_of(kind):
    return hk.HMM(TRUTH.init, TRUTH.trans, [GUESSES[kind](mu) for mu in (0, 9)])


def told(fit, *arguments, **options):
    with pytest.warns(hk.FitWarning) as caught:
        fit(*arguments, **options)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("kind", GUESSES)
@pytest.mark.parametrize(
    ("n_seen", "words"), [(0, "missing at every"), (1, "observed at only one")]
)
def test_with_a_guess_a_column_of_no_spread_is_named(kind, n_seen, words):
    frame = pd.DataFrame({"depth": DEPTH, "heat": np.where(np.arange(100) < n_seen, 1, np.nan)})
    expected = f"Column 'heat' of obs_seq is {words} step"
    assert expected in told(hk.fit_, GUESSES[kind](0), frame)
    for fit in (hk.baum_welch, hk.fit_gradient):
        assert expected in told(fit, guess_of(kind), frame, max_iterations=3)


HALF_SEEN = np.c_[DEPTH, np.where(STATES, np.nan, np.random.default_rng(1).normal(size=100))]
IN_STATE_1 = "Column 1 of obs_seq is observed at most once in state 1"


@pytest.mark.parametrize("kind", GUESSES)
def test_a_column_that_one_state_never_shows_is_named(kind):
    guess, parts = guess_of(kind), hk.Partitions(np.split(HALF_SEEN, 2))
    assert IN_STATE_1 in told(hk.baum_welch, guess, HALF_SEEN, max_iterations=2)
    assert IN_STATE_1 in told(hk.baum_welch, guess, parts, max_iterations=2)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_gradient_fits_name_it_on_each_backend(backend):
    def build(mu):
        return hk.HMM(TRUTH.init, TRUTH.trans, [hk.IsoNormal(row, 1) for row in mu])

    with hk.use_backend(backend):
        assert IN_STATE_1 in told(hk.fit_parameters, build, [[0, 0], [9, 0]], HALF_SEEN)


def test_a_search_names_it_and_scattered_gaps_pass():
    assert IN_STATE_1 in told(hk.fit_hmm, HALF_SEEN, 2, hk.MvNormal, n_starts=2)
    scattered = np.c_[DEPTH, np.where(np.arange(100) % 3, np.nan, DEPTH[::-1])]
    assert hk.baum_welch(guess_of("diagonal"), scattered).converged


def test_a_model_of_numbers_points_to_product():
    with pytest.raises(ValueError, match=r"hk\.Product"):
        hk.logdensityof(TRUTH, FLAGS)
