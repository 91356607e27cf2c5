import numpy as np
import pytest
from scipy import stats

import hmmkit as hk

TRANS = [[0.95, 0.05], [0.1, 0.9]]
STATES = hk.rand(0, hk.HMM([0.5, 0.5], TRANS, [hk.Normal()] * 2), 400).state_seq
ENDS = [150, 150, 400]


def prices():
    """Two series at far apart levels, with gaps."""
    changes = np.random.default_rng(0).normal(0, np.where(STATES, 0.03, 0.008))
    price = np.cumsum(changes) + np.where(np.arange(400) < 150, 7, 9)
    price[[20, 21, 200, 380]] = np.nan
    return price


@pytest.mark.parametrize("order", [1, 3])
def test_steps_with_no_lag_play_no_part(order):
    price = prices()
    lags = hk.lagged(price, order, seq_ends=ENDS)
    options = {"control_seq": lags, "seq_ends": ENDS, "n_starts": 1}
    table = hk.compare_states(price, [1, 2], hk.Autoregression, **options)
    fit = table.best("held_out")
    assert sorted(dist.sigma for dist in fit.hmm.dists) == pytest.approx([0.008, 0.03], rel=0.2)

    whole = ~np.isnan(price + lags.sum(axis=1))
    scored = hk.fit_hmm(np.where(whole, price, np.nan), 2, hk.Autoregression, **options)
    np.testing.assert_array_equal(fit.loglikelihood_evolution, scored.loglikelihood_evolution)
    assert [dist.sigma for dist in fit.hmm.dists] == [dist.sigma for dist in scored.hmm.dists]

    def by_least_squares(fitted, steps):
        design = np.c_[np.ones(400), lags]
        residuals = price - design @ np.linalg.lstsq(design[fitted], price[fitted])[0]
        return stats.norm.logpdf(residuals[steps], 0, residuals[fitted].std()).sum()

    early = np.r_[np.arange(150) < 120, np.arange(250) < 200]
    bic = (order + 2) * np.log(whole.sum()) - 2 * by_least_squares(whole, whole)
    assert table.rows[0].bic == pytest.approx(bic)
    assert table.rows[0].held_out == pytest.approx(by_least_squares(whole & early, whole & ~early))


def test_with_no_lag_anywhere_there_is_nothing_to_fit():
    with pytest.raises(ValueError, match="lower order"):
        hk.fit_hmm([1.0, 2, 3], 2, hk.Autoregression, control_seq=hk.lagged([1, 2, 3], 3))


def test_padding_does_not_change_the_starts():
    obs_seq = np.random.default_rng(0).normal(4 * STATES)
    padded = np.append(obs_seq, np.full(400, np.nan))
    short, long = (hk.fit_hmm(each, 2, n_starts=1).guess for each in (obs_seq, padded))
    np.testing.assert_allclose(short.trans, long.trans)
    assert short.dists[0].mu == pytest.approx(long.dists[0].mu)


def test_a_component_starts_on_the_values_that_it_can_produce():
    rng = np.random.default_rng(0)
    obs_seq = np.where(rng.random(400) < 0.3, rng.normal(-3, 1, 400), rng.gamma(9, 1 + 9 * STATES))
    truth = [hk.MixtureModel([hk.Normal(-3), hk.Gamma(9, scale)], [0.3, 0.7]) for scale in (1, 10)]
    best = hk.baum_welch(hk.HMM([0.5, 0.5], TRANS, truth), obs_seq).loglikelihood
    family = hk.MixtureModel([hk.Normal(), hk.Gamma()])
    assert hk.fit_hmm(obs_seq, 2, family, n_starts=6).loglikelihood > best - 1e-3


@pytest.mark.parametrize("shapes", [[(0.7, 3), (3, 0.7)], [(4, 40), (30, 20), (20, 30), (40, 4)]])
def test_masses_and_densities_start_on_their_own_values(shapes):
    def mixture(shapes, p):
        betas = [hk.Beta(*shape) for shape in shapes]
        return hk.MixtureModel([*betas, hk.DiscreteNonParametric([0, 1], p)])

    size = len(shapes) // 2
    dists = [mixture(shapes[:size], [0.9, 0.1]), mixture(shapes[size:], [0.1, 0.9])]
    truth = hk.HMM([0.5, 0.5], TRANS, dists)
    shares = hk.rand(0, truth, 400).obs_seq
    fit = hk.fit_hmm(shares, 2, mixture([(1, 1)] * size, [0.5, 0.5]), n_starts=6)
    assert fit.loglikelihood > hk.baum_welch(truth, shares).loglikelihood - 1e-3
