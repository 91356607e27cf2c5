import itertools

import jax
import numpy as np
import pytest
import torch
from scipy import sparse, stats

import hmmkit as hk
from hmmkit.selection import default_backend
from hmmkit_conformance.check import Comparison
from hmmkit_conformance.generated import compare_sampling, draw_example

TRANS = np.array([[0.6, 0.3, 0.1, 0], [0.05, 0.05, 0.5, 0.4], [0.2, 0, 0.7, 0.1], [0.5, 0.5, 0, 0]])


def test_sequences_fit_their_matrix():
    states, moves = hk.markov_sequence(0, TRANS, 200_000), np.zeros((4, 4))
    np.add.at(moves, (states[:-1], states[1:]), 1)
    expected = moves.sum(axis=1, keepdims=True) * TRANS
    assert not moves[TRANS == 0].any()
    assert (hk.markov_sequence(0, sparse.csr_array(TRANS), 99) == states[:99]).all()
    assert stats.chisquare(moves[TRANS > 0], expected[TRANS > 0], ddof=3).pvalue > 0.01


def test_a_batch_starts_from_each_stationary_distribution():
    batch = np.broadcast_to([TRANS, TRANS[::-1, ::-1]], (2000, 2, 4, 4))
    firsts = hk.markov_sequence(0, batch, 2)[..., 0]
    expected = 2000 * np.linalg.matrix_power(TRANS, 500)[0]
    assert stats.chisquare(np.bincount(firsts[:, 0]), expected).pvalue > 0.01
    assert stats.chisquare(np.bincount(firsts[:, 1]), expected[::-1]).pvalue > 0.01


def test_traced_sequences_are_the_same():
    def draw(trans):
        return hk.markov_sequence(0, trans, 50)

    expected = draw(TRANS)
    with hk.use_backend("jax"):
        np.testing.assert_array_equal(jax.jit(draw)(TRANS), expected)
    np.testing.assert_array_equal(torch.func.vmap(draw)(torch.tensor(TRANS[None]))[0], expected)


@pytest.mark.parametrize("kernels", [True, False])
def test_stationary_distributions_of_every_pattern_of_zeros(kernels):
    patterns = np.array([*itertools.product([0, 1], repeat=9)]).reshape(-1, 3, 3)
    rates = patterns * np.random.default_rng(0).uniform(0.1, 0.3, patterns.shape)
    trans = rates + np.eye(3) * (1 - rates.sum(axis=2, keepdims=True))
    limits = np.linalg.matrix_power(trans, 4096)
    unique = np.ptp(limits, axis=1).max(axis=1) < 1e-9
    with np.errstate(invalid="ignore"):
        found = default_backend(kernels=kernels).stationary(trans)
    np.testing.assert_allclose(found[unique], limits[unique, 0], atol=1e-10)
    assert np.isnan(found[~unique]).all()


@pytest.mark.parametrize("rare", [1e-12, 1e-200])
def test_nearly_decoupled_chains_keep_their_digits(rare):
    trans = np.kron(np.eye(2), np.full((2, 2), 0.5))
    trans[1, 2], trans[2, 1] = rare, 3 * rare
    expected = [3 / 8, 3 / 8, 1 / 8, 1 / 8]
    np.testing.assert_allclose(hk.stationary_distribution(trans), expected, rtol=1e-14)
    with hk.use_backend("jax"):
        np.testing.assert_allclose(jax.jit(hk.stationary_distribution)(trans), expected, rtol=1e-14)


def test_the_slope_out_of_an_absorbing_state():
    trans = torch.tensor([[0.5, 0.25, 0.25], [0, 0.9, 0.1], [0, 0, 1]], dtype=torch.float64)
    slopes = torch.func.grad(lambda t: hk.stationary_distribution(t)[1])(trans)
    np.testing.assert_allclose(slopes[2], [5, 10, 0], atol=1e-12)  # the expected steps in state 1


def test_several_stationary_distributions_are_an_error():
    with pytest.raises(ValueError, match=r"trans\[1\] is not unique.* 0 and 1"):
        hk.stationary_distribution([np.full((2, 2), 0.5), np.eye(2)])
    with pytest.raises(ValueError, match="not unique"):
        hk.markov_sequence(0, np.eye(2), 5)


def test_sampled_paths_follow_the_enumerated_posterior():
    hmm = hk.HMM([0.3, 0.7], [[0.7, 0.3], [0.4, 0.6]], [hk.Normal(0, 1), hk.Normal(1, 1)])
    obs_seq, n = [0.2, np.nan, 1.1, -0.3], 20_000
    paths = [*itertools.product([0, 1], repeat=4)]
    chances = np.exp([hk.joint_logdensityof(hmm, obs_seq, path) for path in paths])
    drawn = hk.sample_states(0, hmm, obs_seq * n, seq_ends=np.arange(1, n + 1) * 4)
    counts = np.bincount(drawn.reshape(n, 4) @ [8, 4, 2, 1])
    assert stats.chisquare(counts, n * chances / chances.sum()).pvalue > 0.01
    assert hk.sample_states(0, hmm, obs_seq, n_samples=3).shape == (3, 4)


@pytest.mark.parametrize(
    ("kind", "n_states", "separation"),
    [("left-to-right", 9, 30), ("periodic", 9, 0.5), ("tiny", 40, 30), ("dense", 40, 0.5)],
)
def test_sampled_paths_across_seams(kind, n_states, separation):
    compare = Comparison("float64")
    compare_sampling(draw_example(0, kind, n_states, (2, 480_000 // n_states), separation), compare)
    assert not compare.failures


def test_a_long_path_scores_the_sum_of_its_steps():
    trans, mu = hk.rand_trans_mat(0, 6), np.arange(6.0)
    hmm = hk.HMM(trans[0], trans, [*map(hk.Normal, mu)])
    states, obs_seq = hk.rand(0, hmm, 300_000)
    moves = np.log(trans[np.append(0, states[:-1]), states])
    expected = (moves + stats.norm.logpdf(obs_seq, mu[states])).sum()
    assert hk.joint_logdensityof(hmm, obs_seq, states) == pytest.approx(expected, rel=1e-12)
