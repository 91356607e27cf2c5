import itertools
import tracemalloc

import jax
import numpy as np
import pytest
import torch
from scipy import sparse, stats

import hmmkit as hk
from hmmkit import stick_breaking as sb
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


class Drifting(hk.AbstractHMM):
    def initialization(self):
        return [0.3, 0.7]

    def transition_matrix(self, control_seq):
        xp = hk.namespace(control_seq)
        rows = xp.stack([control_seq, 1 - control_seq], axis=-1)
        return xp.stack([rows, xp.flip(rows, axis=-1)], axis=-2)

    def obs_distributions(self, control_seq):
        return DISTS


DISTS = [hk.Normal(0, 1), hk.Normal(1, 1)]
SWAP, LAZY = [[0.0, 1.0], [1.0, 0.0]], [[0.9, 0.1], [0.0, 1.0]]
MODELS = {
    "dense": (hk.HMM([0.3, 0.7], LAZY, DISTS), None),
    "sparse": (hk.HMM([0.3, 0.7], sparse.csr_array(LAZY), DISTS), None),
    "periodic": (hk.PeriodicHMM([0.3, 0.7], [SWAP, LAZY], [DISTS, DISTS]), np.arange(7)),
    "controlled": (Drifting(), np.linspace(0.1, 0.9, 7)),
    "semi-Markov": (hk.HSMM([0.5, 0.5], SWAP, DISTS, [hk.Poisson(1.0), hk.Poisson(2.0)]), None),
}


@pytest.mark.parametrize(
    ("name", "backend", "kernels"),
    [*itertools.product(MODELS, ["numpy"], [True, False]), ("controlled", "torch", True)],
)
def test_many_paths_are_those_drawn_one_at_a_time(name, backend, kernels, monkeypatch):
    monkeypatch.setattr("hmmkit.posterior_paths.BATCH_STEPS", 30)
    (hmm, controls), obs_seq = MODELS[name], [0.2, np.nan, 1.1, -0.3, 0.5, 0.4, 0.9]

    def draw(rng, n=None):
        return hk.sample_states(rng, hmm, obs_seq, controls, seq_ends=[3, 7], n_samples=n)

    rng = np.random.default_rng(0)
    with hk.use_backend(backend, kernels=kernels):
        expected = np.stack([draw(rng) for _ in range(9)])
        np.testing.assert_array_equal(draw(0, 9), expected)
    assert len(np.unique(expected, axis=0)) > 1


def test_many_paths_name_an_impossible_step():
    hmm = hk.HMM([1, 0], np.eye(2), [hk.Categorical([1, 0]), hk.Categorical([0, 1])])
    with pytest.raises(ValueError, match=r"obs_seq\[2\]"):
        hk.sample_states(0, hmm, [0, 0, 1], seq_ends=[1, 3], n_samples=5)


WIDE = hk.HMM([1.0], [[1.0]], [hk.Product([hk.Normal(0, 1)] * 20)])
REQUESTS = {
    "paths": lambda: hk.sample_states(0, MODELS["dense"][0], np.zeros(4), n_samples=500_000),
    "chain": lambda: hk.markov_sequence(0, TRANS, 10**6),
    "chains": lambda: hk.markov_sequence(0, np.stack([TRANS] * 10), 10**5),
    "vectors": lambda: hk.rand(0, WIDE, 50_000),
    "numbers": lambda: hk.rand(0, MODELS["dense"][0], 10**6),
    "matrix": lambda: hk.rand_trans_mat(0, 1000),
    "sticks": lambda: sb.transition_matrix(0, 700, 5.0, stickiness=1.0, remainder="normalize"),
    "grid": lambda: sb.fit_concentration(
        np.stack([TRANS[1:2]] * 100), method="grid", grid=np.geomspace(0.01, 100, 5000)
    ),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_requests_count_what_they_hold(name, monkeypatch):
    REQUESTS[name]()  # which loads the kernels
    tracemalloc.start()
    REQUESTS[name]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr("hmmkit.memory.CAPACITY", 2 * peak)
    REQUESTS[name]()
    monkeypatch.setattr("hmmkit.memory.CAPACITY", 0.9 * peak - 4e6)  # less a pass's own scratch
    with pytest.raises(MemoryError, match="memory is"):
        REQUESTS[name]()


def test_absurd_requests_are_refused():
    many = np.broadcast_to(TRANS, (10**12, 4, 4))
    for request in (
        lambda: hk.stationary_distribution(many),
        lambda: hk.markov_sequence(0, sparse.eye_array(2 * 10**6, format="csr"), 5),
        lambda: sb.transition_matrix(0, 10**7, 1.0),
        lambda: sb.fit_concentration(TRANS[1:2], method="grid", grid=range(1, 10**12)),
        lambda: sb.add_diagonal(many[: 10**5], np.ones((10**6, 1, 1))),
        lambda: sb.logpdf(np.full((10**5, 1, 2), 0.5), np.ones((10**6, 1))),
        lambda: sb.fit_concentration(np.full((10**6, 1, 2), 0.5), method="adam", n_steps=10**6),
    ):
        with pytest.raises(MemoryError, match="would take"):
            request()
    with pytest.raises(ValueError, match="at most 1,000,000"):
        sb.fit_concentration(TRANS[1:2], method="adam", n_steps=10**8)
