import numpy as np
import pytest
from scipy import stats

import hmmkit as hk
from hmmkit.analysis import choosing

TRANS = [[0.9, 0.1], [0.1, 0.9]]


def sample(dists, n_steps=200):
    return hk.rand(0, hk.HMM([0.5, 0.5], TRANS, dists), n_steps)


def scores(*arguments, **options):
    return [row.held_out for row in hk.compare_states(*arguments, n_starts=3, **options).rows]


STATES, LEVELS = sample([hk.Normal(0), hk.Normal(4)])
SYMBOLS = sample([hk.Categorical([0.9, 0.1]), hk.Categorical([0.1, 0.9])]).obs_seq


@pytest.mark.parametrize(
    ("obs_seq", "family", "rare"),
    [
        (np.exp(LEVELS), hk.ZeroInflated(hk.LogNormal(), 0.1), 0),
        (SYMBOLS, hk.Categorical, 2),
        (SYMBOLS * 10, hk.DiscreteNonParametric, 5),
        (np.c_[LEVELS, np.zeros(200)], hk.Product([hk.Normal(), hk.Poisson()]), 1),
    ],
)
def test_a_value_that_no_fit_can_produce_counts_as_missing(obs_seq, family, rare):
    with_rare, with_gap = 1.0 * obs_seq, 1.0 * obs_seq
    with_rare[187], with_gap[187] = rare, np.nan
    with pytest.warns(hk.FitWarning, match=r"cannot produce obs_seq\[187\]\."):
        one, two = scores(with_rare, [1, 2], family)
    assert [one, two] == pytest.approx(scores(with_gap, [1, 2], family), abs=1e-3)
    assert two > one + 3


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_an_unseen_symbol_on_each_backend(backend):
    symbols = np.append(SYMBOLS[:199], 2)
    with hk.use_backend(backend), pytest.warns(hk.FitWarning, match=r"obs_seq\[199\]"):
        (found,) = scores(symbols, [1], hk.Categorical)
    assert found == pytest.approx(
        stats.bernoulli.logpmf(symbols[160:199], symbols[:160].mean()).sum()
    )


def test_a_move_that_was_never_seen():
    states = np.repeat([0, 1, 0], [80, 90, 30])
    obs_seq = np.random.default_rng(0).normal(30 * states)
    one, two = scores(obs_seq, [1, 2])
    first, second = (stats.norm(*stats.norm.fit(part)) for part in np.split(obs_seq[:160], 2))
    densities = second.logpdf(obs_seq[160:170]).sum() + first.logpdf(obs_seq[170:]).sum()
    back = 1 / (2 * 81 + 1)
    moves = 10 * np.log1p(-back) + np.log(back) + 29 * np.log(79 / 80)
    assert two == pytest.approx(densities + moves) and two > one


def test_a_first_state_that_was_never_seen():
    first = np.random.default_rng(0).normal(np.repeat([0, 30], 50))
    obs_seq, options = np.append(first, [np.nan, 30]), {"fixed": {"trans[0, 1]": 1e-30}}
    (alone,) = scores(first, [2], **options)
    (found,) = scores(obs_seq, [2], seq_ends=[100, 102], **options)
    assert -5 < found - alone < -1


@pytest.mark.parametrize("family", [hk.Poisson, hk.Binomial(1000)])
def test_a_count_in_a_state_that_had_only_zeros(family):
    counts = STATES * np.random.default_rng(0).binomial(1000, 0.9, 200)
    step = 160 + np.flatnonzero(STATES[160:] == 0)[3]
    (before,) = scores(counts, [2], family)
    counts[step] = 1
    (after,) = scores(counts, [2], family)
    assert after - before == pytest.approx(-np.log((STATES[:160] == 0).sum()), abs=1)


def test_a_small_rate_beside_a_large_one_is_scored_as_fitted():
    counts = sample([hk.Poisson(0.5), hk.Poisson(5000)]).obs_seq
    hmm = hk.fit_hmm(counts[:160], 2, hk.Poisson, n_starts=3).hmm
    expected = hk.logdensityof(hmm, counts) - hk.logdensityof(hmm, counts[:160])
    assert scores(counts, [2], hk.Poisson) == pytest.approx([expected], abs=1e-3)


class Coin:
    p = 0.5

    def logdensityof(self, obs_seq):
        return stats.bernoulli.logpmf(obs_seq, self.p)

    def fit_(self, obs_seq, weights):
        self.p = float(np.clip(np.average(obs_seq, weights=weights), 0, 1))


def test_fixed_zeros_hold_and_the_steps_that_they_rule_out_are_named():
    tosses = np.repeat([0, 1, 0, 1], [20, 24, 2, 4])
    options = {"fixed": {"trans[1]": [0, 1]}, "state_seq": np.arange(50) >= 20}
    with pytest.warns(hk.FitWarning, match=r"produce obs_seq\[44\], obs_seq\[45\]\."):
        assert scores(tosses, [2], Coin(), **options) == pytest.approx([0])


def test_known_states_are_used_only_before_the_held_out_steps():
    obs_seq, states = LEVELS - 3 * STATES, STATES[:160]
    dists = [stats.norm(*stats.norm.fit(obs_seq[:160][states == k])) for k in (0, 1)]
    moves = np.bincount(2 * states[:-1] + states[1:]).reshape(2, 2)
    alpha = np.eye(2)[states[-1]]
    for value in obs_seq[160:]:
        alpha = alpha @ (moves / moves.sum(axis=1)[:, None]) * [d.pdf(value) for d in dists]
    assert scores(obs_seq, [2], state_seq=STATES) == pytest.approx([np.log(alpha.sum())], abs=1e-3)


def test_the_fit_to_the_rest_sees_nothing_that_is_held_out(monkeypatch):
    fits, fit_rest = [], choosing._fit_rest
    monkeypatch.setattr(choosing, "_fit_rest", lambda *a: fits.append(fit_rest(*a)) or fits[-1])
    for obs_seq in (LEVELS, np.append(LEVELS[:160], LEVELS[:159:-1])):
        scores(obs_seq, [2], hk.Autoregression, control_seq=hk.lagged(obs_seq))
    np.testing.assert_array_equal(*(fit.loglikelihood_evolution for fit in fits))


def test_a_column_that_begins_in_the_held_out_steps_is_not_scored():
    table = np.c_[LEVELS, np.where(np.arange(200) >= 170, LEVELS[::-1], np.nan)]
    with pytest.warns(hk.FitWarning, match="Column 1 .* before the held-out steps"):
        found = scores(table, [1], hk.DiagNormal)
    assert found == pytest.approx(
        [stats.norm.logpdf(LEVELS[160:], *stats.norm.fit(LEVELS[:160])).sum()]
    )


def test_padding_is_no_part_of_the_share_that_is_held_out():
    padded = np.insert(LEVELS, [50] * 100 + [200] * 150, np.nan)
    expected = scores(LEVELS, [1, 2], seq_ends=[50, 200])
    assert scores(padded, [1, 2], seq_ends=[150, 300, 450]) == pytest.approx(expected, abs=1e-3)
