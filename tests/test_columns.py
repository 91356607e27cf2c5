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
