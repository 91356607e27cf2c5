import jax
import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance.probes import e_step
from hmmkit_conformance.semi_markov import INIT, TRANS, example, segmentations

SWAP = [[0, 1], [1, 0]]


def normals(separation, n=3):
    return [hk.Normal(separation * k, 1) for k in range(n)]


@pytest.mark.parametrize("separation", [0.3, 40])
def test_geometric_stays_are_an_ordinary_chain(separation):
    leave = np.array([0.2, 0.001, 0.05])
    hsmm = hk.HSMM(INIT, TRANS, normals(separation), [*map(hk.Geometric, leave)])
    hmm = hk.HMM(INIT, np.diag(1 - leave) + leave[:, None] * TRANS, normals(separation))
    ends = np.array([1, 9000, *range(9010, 20_001, 10)])
    obs_seq = hk.rand(0, hmm, 20_000).obs_seq
    for call in (hk.forward, hk.forward_backward, hk.viterbi):
        for found, expected in zip(*(call(m, obs_seq, seq_ends=ends) for m in (hsmm, hmm))):
            np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-10)


class Zipf:
    """A tail too heavy to be summed."""

    def logdensityof(self, obs_seq):
        return -hk.namespace(obs_seq).log((obs_seq + 1.0) * (obs_seq + 2.0))


@pytest.mark.parametrize("separation", [0.5, 6])
@pytest.mark.parametrize(
    "dur_dists",
    [
        [hk.Poisson(60), hk.Poisson(0.5), hk.NegativeBinomial(0.3, 0.01)],
        [hk.DiscreteNonParametric([9, 10, 80], [0.5, 0.3, 0.2]), Zipf(), hk.Binomial(30, 0.2)],
    ],
)
def test_dropping_outweighed_stays_changes_nothing(dur_dists, separation):
    """The portable recursions drop none. State 2 is never entered, and the data defy the model."""
    hsmm = hk.HSMM(
        [0, 0.5, 0.5], [[0, 1, 0], [1, 0, 0], [0.5, 0.5, 0]], normals(separation), dur_dists
    )
    rng = np.random.default_rng(0)
    obs_seq = separation * rng.integers(3, size=8).repeat(50) + rng.normal(size=400)

    def results():
        fb, calls = e_step(hsmm, obs_seq, None), (hk.forward, hk.viterbi)
        paths = hk.sample_states(0, hsmm, obs_seq, n_samples=2)
        return fb.gamma, fb.duration_counts, paths, *(x for c in calls for x in c(hsmm, obs_seq))

    with hk.use_backend("numpy", kernels=False):
        expected = results()
    for found, same in zip(results(), expected):
        np.testing.assert_allclose(found, same, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("lengths", [[40, 7, 23], [30, 3, 4]])
def test_slopes_at_zero_take_in_stays_that_begin_where_no_real_one_ends(lengths):
    """The likelihood is linear in `init`, so each slope is a ratio of likelihoods."""
    dur_dists = [hk.DiscreteNonParametric(n + np.arange(20), [0.05] * 20) for n in lengths]
    models = [hk.HSMM(init, TRANS, normals(0.1), dur_dists) for init in np.eye(3)]
    obs_seq = np.random.default_rng(0).normal(size=300)
    scores = np.array([hk.logdensityof(hsmm, obs_seq) for hsmm in models])
    slopes = hk.logdensity_and_gradient(models[0], obs_seq)[1].init
    np.testing.assert_allclose(slopes, np.exp(scores - scores[0]), rtol=1e-10)


@pytest.mark.parametrize(
    ("dist", "log_survival"),
    [
        (hk.Poisson(2), lambda n: logsumexp(stats.poisson.logpmf(np.arange(n - 1, 2 * n), 2))),
        (hk.Poisson(1e5), lambda n: 0),
        (hk.Geometric(1e-4), lambda n: (n - 1) * np.log1p(-1e-4)),
        (hk.Geometric(0.01), lambda n: (n - 1) * np.log1p(-0.01)),
        (Zipf(), lambda n: -np.log(n)),
    ],
)
@pytest.mark.parametrize("n", [30, 700])
def test_the_last_stay_is_censored_however_far_in_the_tail(dist, log_survival, n):
    hsmm = hk.HSMM([1, 0], SWAP, [hk.Bernoulli(0), hk.Bernoulli(1)], [dist, dist])
    assert hk.logdensityof(hsmm, np.zeros(n)) == pytest.approx(log_survival(n), rel=1e-9, abs=1e-12)


def test_sampled_paths_follow_the_segmentations():
    (hsmm, obs_seq, *_), truth = example(1.5, None)
    whole, n = truth[1][3], 20_000
    drawn = hk.sample_states(0, hsmm, np.tile(obs_seq[1:5], n), seq_ends=4 * np.arange(1, n + 1))
    counts, common = (
        np.bincount(drawn.reshape(n, 4) @ [27, 9, 3, 1], minlength=81),
        whole.chances > 5 / n,
    )
    assert not counts[whole.chances == 0].any()
    assert stats.chisquare(counts[common], n * whole.chances[common], sum_check=False).pvalue > 0.01


def test_simulated_stays_have_their_lengths():
    hsmm = hk.HSMM([1, 0], SWAP, normals(3, 2), [hk.Poisson(4), hk.Binomial(2, 1.0)])
    states, _, durations = hk.rand(0, hsmm, 20_001)
    firsts = np.flatnonzero(np.diff(states, prepend=-1))
    assert (np.diff(firsts) == durations[firsts[:-1]]).all() and firsts[-1] + durations[
        -1
    ] >= 20_001
    assert (durations[states == 1] == 3).all()
    assert durations[firsts[::2]].mean() == pytest.approx(5, abs=0.1)


def test_baum_welch_reaches_the_maximum_under_heavy_censoring():
    dur_dists = [hk.Poisson(8), hk.Geometric(0.1), hk.NegativeBinomial(3, 0.4)]
    hsmm = hk.HSMM(np.ones(3) / 3, TRANS, normals(3), dur_dists)
    obs_seq = np.concatenate([hk.rand(k, hsmm, 12).obs_seq for k in range(150)])
    ends = 12 * np.arange(1, 151)
    fit = hk.baum_welch(hsmm, obs_seq, seq_ends=ends, atol=1e-9, max_iterations=2000)
    assert np.diff(fit.loglikelihood_evolution).min() > -1e-9
    by_gradient = hk.fit_gradient(hsmm, obs_seq, seq_ends=ends)
    assert fit.loglikelihood == pytest.approx(by_gradient.loglikelihood, abs=1e-5)
    assert not by_gradient.hmm.trans.diagonal().any()


class Driven(hk.AbstractHSMM):
    def __init__(self, rates):
        self.rates = rates

    def initialization(self):
        return INIT

    def transition_matrix(self, control_seq):
        xp, share = hk.namespace(control_seq), control_seq[:, None, None]
        return share * xp.asarray(TRANS) + (1 - share) * xp.asarray(0.5 - np.eye(3) / 2)

    def obs_distributions(self, control_seq):
        return [hk.Normal(k + control_seq, 1) for k in range(3)]

    def duration_distributions(self, control_seq):
        return [hk.Poisson(self.rates[k] * control_seq) for k in range(3)]


def test_controls_drive_moves_emissions_and_stays(route):
    rng, hsmm = np.random.default_rng(0), Driven(np.array([1.0, 2, 4]))
    obs_seq, controls = rng.normal(1, 1, 6), rng.choice([0.2, 0.9], 6)
    table = stats.norm.logpdf((obs_seq - controls)[:, None], range(3))
    laws = [[stats.poisson(rate * u) for rate in hsmm.rates] for u in controls]
    truth = segmentations(INIT, hsmm.transition_matrix(controls), laws, table)
    gamma, total = map(hk.to_numpy, hk.forward_backward(hsmm, obs_seq, controls))
    np.testing.assert_allclose(gamma, np.tensordot(truth.chances, truth.visits, 1), atol=1e-12)
    assert total[0] == pytest.approx(logsumexp(truth.scores), rel=1e-12)
    assert float(hk.joint_logdensityof(hsmm, obs_seq, truth.paths[17], controls)) == pytest.approx(
        truth.scores[17]
    )


def test_a_model_of_ones_own_is_simulated_and_fitted():
    controls = np.random.default_rng(0).choice([0.2, 0.9], 1500)
    states, obs_seq, durations = hk.rand(0, Driven(np.array([4.0, 8, 16])), controls)
    firsts = np.flatnonzero((np.diff(states, prepend=-1) != 0) & (states == 2) & (controls > 0.5))
    assert durations[firsts].mean() == pytest.approx(15.4, abs=1.5)
    fit = hk.baum_welch(Driven(np.full(3, 6.0)), obs_seq, controls, max_duration=60)
    assert fit.converged and fit.hmm.rates == pytest.approx([4, 8, 16], rel=0.3)


def test_transformations():
    hsmm, obs_seq = (
        hk.HSMM([0.5, 0.5], SWAP, normals(1, 2), [hk.Poisson(2), hk.Geometric(0.3)]),
        np.arange(9.0) % 2,
    )
    expected = tree.flatten(hk.logdensity_and_gradient(hsmm, obs_seq).gradient)[0]
    with hk.use_backend("jax"):
        by_jax = jax.jit(jax.grad(hk.logdensityof))(hsmm, obs_seq)
    tensors = tree.map_leaves(lambda x: torch.tensor(np.array(x)), hsmm)
    for gradient in (by_jax, torch.func.grad(hk.logdensityof)(tensors, torch.tensor(obs_seq))):
        for found, leaf in zip(tree.flatten(gradient)[0], expected, strict=True):
            np.testing.assert_allclose(found, leaf, rtol=1e-6)


def test_errors():
    dists, stays = [hk.Bernoulli(0), hk.Bernoulli(1)], [hk.Poisson(2)] * 2
    with pytest.raises(ValueError, match=r"trans\[1, 1\] is 0.5.*diagonal"):
        hk.HSMM([1, 0], [[0, 1], [0.5, 0.5]], dists, stays)
    with pytest.raises(TypeError, match="whole numbers"):
        hk.HSMM([1, 0], SWAP, dists, [hk.Gamma(2, 1)] * 2)
    with pytest.raises(hk.ImpossibleDataError, match=r"obs_seq\[4\].*max_duration"):
        hk.viterbi(hk.HSMM([1, 0], SWAP, dists, stays), [0, 1, 1, 1, 1, 0], max_duration=3)
    with pytest.raises(TypeError, match="semi-Markov"):
        hk.logdensityof(hk.HMM([1, 0], SWAP, dists), [0], max_duration=3)


def test_a_path_that_max_duration_leaves_out_is_impossible():
    hsmm = hk.HSMM([0.5, 0.5], SWAP, normals(1, 2), [hk.Poisson(2)] * 2, max_duration=2)
    obs_seq, paths = [0.1, 0.5, 2.0, -1.0], [*np.ndindex(2, 2, 2, 2)]
    for limit in (None, 1, 3):
        scores = [hk.joint_logdensityof(hsmm, obs_seq, path, max_duration=limit) for path in paths]
        assert logsumexp(scores) == pytest.approx(
            hk.logdensityof(hsmm, obs_seq, max_duration=limit)
        )
    hsmm.max_duration = 0
    with pytest.raises(ValueError, match="max_duration must be"):
        hk.logdensityof(hsmm, obs_seq)


def test_models_that_differ_only_in_the_name_of_an_attribute_are_told_apart():
    parts = [1, 0], [[0, 1], [1, 0]], [hk.Normal(), hk.Normal(9, 1)], [hk.Poisson(5)] * 2
    limited, labelled = hk.HSMM(*parts, max_duration=2), hk.HSMM(*parts)
    labelled.label, obs_seq = 2, np.zeros(6)
    scores = [hk.logdensityof(hmm, obs_seq) for hmm in (limited, limited, labelled)]
    assert scores[2] == pytest.approx(hk.logdensityof(labelled, obs_seq, max_duration=6))
    assert scores[0] == scores[1] < scores[2] - 30


@pytest.mark.parametrize(
    "durations",
    [
        hk.DiscreteNonParametric([-1, 2], [0.5, 0.5]),
        hk.MixtureModel([hk.Poisson(), hk.DiscreteNonParametric([0.5], [1])]),
        hk.from_scipy(stats.skellam(3, 1)),
        hk.from_scipy(stats.poisson(1, loc=0.5)),
    ],
)
def test_durations_must_be_counts(durations):
    with pytest.raises(TypeError, match="whole numbers from 0 up"):
        hk.HSMM([1, 0], [[0, 1], [1, 0]], [hk.Normal()] * 2, [durations] * 2)
