"""Users' own distributions and models, sampling, and the small helpers."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

import hmmkit as hk

TRANS = [[0.9, 0.1], [0.2, 0.8]]
BUILT_IN = hk.HMM([0.6, 0.4], TRANS, [hk.Normal(0, 1), hk.Normal(3, 2)])


@dataclasses.dataclass(slots=True)
class OwnNormal:
    mu: float
    sigma: float

    def logdensityof(self, obs_seq):
        xp = hk.namespace(obs_seq)
        assert not xp.any(xp.isnan(obs_seq))
        z = (obs_seq - self.mu) / self.sigma
        return -z * z / 2 - xp.log(self.sigma * (2 * np.pi) ** 0.5)

    def rand(self, rng, n):
        return self.mu + self.sigma * rng.standard_normal(n)

    def fit_(self, obs_seq, weights):
        xp = hk.namespace(obs_seq)
        self.mu = xp.sum(weights * obs_seq) / xp.sum(weights)
        self.sigma = xp.sqrt(xp.sum(weights * (obs_seq - self.mu) ** 2) / xp.sum(weights))


def sample(n_steps):
    with hk.use_backend("numpy"):
        obs_seq = hk.rand(0, BUILT_IN, n_steps).obs_seq
    obs_seq[::7] = np.nan
    return obs_seq


def assert_same_fit(guess, obs_seq):
    ours, theirs = (hk.baum_welch(hmm, obs_seq, max_iterations=3) for hmm in (BUILT_IN, guess))
    np.testing.assert_allclose(hk.to_numpy(theirs[1]), hk.to_numpy(ours[1]), rtol=1e-12)
    assert float(theirs.hmm.dists[1].sigma) == pytest.approx(float(ours.hmm.dists[1].sigma))


@pytest.mark.parametrize("first", [OwnNormal, hk.Normal])
def test_an_own_distribution_fits_like_the_built_in(first, route):
    assert_same_fit(hk.HMM([0.6, 0.4], TRANS, [first(0.0, 1.0), OwnNormal(3.0, 2.0)]), sample(200))


def test_an_own_distribution_on_many_windows():
    guess = hk.HMM([0.6, 0.4], TRANS, [OwnNormal(0, 1), OwnNormal(3, 2)])
    assert_same_fit(guess, sample(300_000))
    np.testing.assert_array_equal(hk.rand(5, guess, 99).obs_seq, hk.rand(5, BUILT_IN, 99).obs_seq)


def test_own_code_gets_its_steps_in_time_order():
    class Ordered:
        def logdensityof(self, obs_seq):
            assert (np.diff(obs_seq) > 0).all()
            return np.zeros(len(obs_seq))

    hmm = hk.HMM([0.6, 0.4], TRANS, [Ordered(), Ordered()])
    assert hk.logdensityof(hmm, np.arange(300_000)) == pytest.approx(0, abs=1e-9)


def test_a_distribution_may_hold_one_of_scipy_s(route):
    class Frozen:
        def __init__(self, mu, sigma):
            self.frozen = stats.norm(mu, sigma)

        def logdensityof(self, obs_seq):
            return self.frozen.logpdf(hk.to_numpy(obs_seq))

    hmm, obs_seq = hk.HMM([0.6, 0.4], TRANS, [Frozen(0.0, 1.0), Frozen(3.0, 2.0)]), sample(30)
    with pytest.warns(hk.FitWarning, match="Frozen has no fit_"):
        history = hk.baum_welch(hmm, obs_seq, max_iterations=1).loglikelihood_evolution
    assert float(history[0]) == pytest.approx(float(hk.logdensityof(BUILT_IN, obs_seq)))


def test_a_subclass_may_replace_one_method():
    class FixedSpread(hk.Normal):
        def fit_(self, obs_seq, weights):
            sigma = self.sigma
            super().fit_(obs_seq, weights)
            self.sigma = sigma

    class Tempered(hk.Normal):
        def logdensityof(self, obs_seq):
            return super().logdensityof(obs_seq) - 1

    obs_seq = sample(70)
    fit = hk.baum_welch(hk.HMM([0.6, 0.4], TRANS, [FixedSpread(1, 5), hk.Normal(3, 2)]), obs_seq)
    assert fit.hmm.dists[0].sigma == 5
    assert fit.hmm.dists[0].mu != 1
    tempered = hk.HMM([0.6, 0.4], TRANS, [Tempered(0, 1), Tempered(3, 2)])
    expected = hk.logdensityof(BUILT_IN, obs_seq) - 60
    assert hk.logdensityof(tempered, obs_seq) == pytest.approx(expected)


class Regression(hk.AbstractHMM):
    """Each state has its own slope on the control."""

    def __init__(self, slopes):
        self.trans, self.slopes = np.array(TRANS), np.array(slopes, dtype=float)

    def initialization(self):
        return [0.6, 0.4]

    def transition_matrix(self, control_seq):
        return self.trans

    def obs_distributions(self, control_seq):
        return [hk.Normal(slope * control_seq, 1.0) for slope in self.slopes]

    def fit_(self, fb, obs_seq, control_seq, seq_ends):
        self.slopes[:] = (control_seq * obs_seq) @ fb.gamma / (control_seq**2 @ fb.gamma)
        self.trans[:] = fb.transition_counts / fb.transition_counts.sum(axis=1, keepdims=True)
        if len(obs_seq) < 1000:  # read after the edits, yet it describes the model before them
            np.testing.assert_allclose(fb.xi.sum(axis=0), fb.transition_counts)


@pytest.mark.parametrize(("n_steps", "tolerance"), [(400, 0.3), (200_000, 0.02)])
def test_an_own_model_with_controls(n_steps, tolerance):
    controls = np.random.default_rng(0).normal(size=n_steps)
    _, obs_seq = hk.rand(0, Regression([-2, 3]), controls)
    guess = Regression([-1, 1])
    fit = hk.baum_welch(guess, obs_seq, controls, max_iterations=15)
    np.testing.assert_allclose(fit.hmm.slopes, [-2, 3], atol=tolerance)
    np.testing.assert_array_equal(guess.slopes, [-1, 1])


def test_a_seed_gives_the_same_sample_everywhere(route):
    states, obs_seq = map(hk.to_numpy, hk.rand(3, BUILT_IN, 500))
    with hk.use_backend("numpy"):
        expected = hk.rand(np.random.default_rng(3), BUILT_IN, 500)
    np.testing.assert_array_equal(states, expected.state_seq)
    np.testing.assert_array_equal(obs_seq, expected.obs_seq)


@pytest.mark.parametrize("n_states", [1, 3, 7])
def test_sampled_moves_follow_the_matrix(n_states):
    trans = hk.rand_trans_mat(0, n_states) * (1 - np.eye(n_states, k=1) - np.eye(n_states, k=-2))
    trans /= trans.sum(axis=1, keepdims=True)
    init = np.eye(n_states)[-1]
    states, obs_seq = hk.rand(
        1, hk.HMM(init, trans, [*map(hk.Categorical, np.eye(n_states))]), 30_000
    )
    np.testing.assert_array_equal(states, obs_seq)
    moves = np.zeros_like(trans)
    np.add.at(moves, (states[:-1], states[1:]), 1)
    expected = moves.sum(axis=1, keepdims=True) * trans
    assert states[0] == n_states - 1
    assert not moves[trans == 0].any()
    assert not stats.chisquare(moves[trans > 0], expected[trans > 0], n_states - 1).pvalue < 0.01


def test_the_small_helpers():
    assert hk.initialization(BUILT_IN).tolist() == [0.6, 0.4]
    assert hk.transition_matrix(BUILT_IN).tolist() == TRANS
    assert hk.obs_distributions(BUILT_IN) == BUILT_IN.dists
    assert [hk.seq_limits([3, 7], k) for k in (0, 1)] == [(0, 3), (3, 7)]
    assert (len(BUILT_IN), hk.logdensityof(BUILT_IN)) == (2, 0)
    hmm = hk.HMM(hk.rand_prob_vec(0, 2), hk.rand_trans_mat(0, 2), [hk.Normal(), hk.Normal()])
    assert hk.valid_hmm(hmm)
    hmm.dists[0].sigma = -1
    assert not hk.valid_hmm(hmm)


def test_reprs_read_like_the_call():
    assert repr(hk.Poisson(2.5)) == "Poisson(lam=2.5)"
    assert repr(hk.Normal(1e9 + 1, 1 / 3)) == "Normal(mu=1000000001, sigma=0.33333)"
    rebuilt = eval(repr(BUILT_IN), vars(hk).copy())
    assert hk.logdensityof(rebuilt, [0.5, 2]) == hk.logdensityof(BUILT_IN, [0.5, 2])
    large = hk.HMM(np.full(200, 0.005), np.eye(200), [hk.Normal(k, 1) for k in range(200)])
    assert len(repr(large).splitlines()) < 25
