"""Kernels and portable recursions against the oracles, on seeded random models."""

import itertools

import numpy as np
import pytest
from scipy import sparse, stats

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance import oracles
from hmmkit_conformance.check import Comparison
from hmmkit_conformance.generated import (
    CHAINS,
    FORMS,
    Example,
    compare_decoding,
    compare_likelihood,
    compare_sampling,
    draw_example,
)
from hmmkit_conformance.probes import e_step
from hmmkit_numpy import seams, windows
from hmmkit_numpy.track import Track


def assert_matches(example):
    comparison = Comparison("float64")
    compare_likelihood(example, comparison)
    compare_decoding(example, comparison)
    assert not comparison.failures


def assert_update_matches(example):
    """The streamed statistics, against one update worked out from the true marginals."""
    hmm, obs_seq, seq_ends, truth, *_ = example
    seen = ~np.isnan(obs_seq)
    weights = truth.gamma[seen]
    if weights.sum(axis=0).min() < 5:
        return
    fit = hk.baum_welch(hmm, obs_seq, seq_ends=seq_ends, max_iterations=1)
    for dist, column in zip(fit.hmm.dists, weights.T):
        mean = np.average(obs_seq[seen], weights=column)
        variance = np.average((obs_seq[seen] - mean) ** 2, weights=column)
        assert (dist.mu, dist.sigma**2) == pytest.approx((mean, variance), rel=1e-9, abs=1e-9)


@pytest.fixture
def small_windows(monkeypatch):
    """Seams every 128 steps, and probes too short to be right."""
    monkeypatch.setattr(windows, "MIN_STEPS", 128)
    monkeypatch.setattr(windows, "MAX_STEPS", 128)
    monkeypatch.setattr(seams, "PROBE_STEPS", 24)


@pytest.fixture
def tracks_on_short_sequences(monkeypatch):
    monkeypatch.setattr(seams, "MIN_TRACKED_STEPS", 0)


def test_the_two_oracles_agree():
    rng = np.random.default_rng(0)
    problem = hk.rand_prob_vec(rng, 3), hk.rand_trans_mat(rng, 3), rng.normal(size=(9, 3)), [3, 9]
    for listed, stepped in zip(oracles.sum_over_paths(*problem), oracles.step_by_step(*problem)):
        np.testing.assert_allclose(listed, stepped, rtol=1e-12)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("kind", CHAINS)
def test_short_sequences_match_the_sum_over_all_paths(kind, kernels):
    rng = np.random.default_rng(1)
    with hk.use_backend("numpy", kernels=kernels):
        for seed in range(20 if kernels else 6):
            lengths = rng.integers(1, 7, rng.integers(1, 12))
            separation = rng.choice([0.5, 3, 45])
            assert_matches(draw_example(seed, kind, rng.integers(1, 5), lengths, separation))


@pytest.mark.parametrize("kernels", [True, False])
def test_lengths_around_the_lane_counts(kernels):
    with hk.use_backend("numpy", kernels=kernels):
        for length in (1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 47, 48, 49, 255, 256, 257):
            assert_matches(draw_example(length, "zeros", 3, [length], 2.0))


@pytest.mark.parametrize("n_states", [1, 2, 5, 7, 8, 9, 16, 17, 32, 33, 41])
@pytest.mark.parametrize("kind", ["dense", "left-to-right"])
def test_state_counts_around_the_vector_widths(kind, n_states, small_windows):
    assert_matches(draw_example(n_states, kind, n_states, [330, 1, 40], 1.0))


@pytest.mark.parametrize("kind", ["dense", "periodic"])
def test_portable_recursions_with_many_states_on_a_long_sequence(kind):
    with hk.use_backend("numpy", kernels=False):
        assert_matches(draw_example(0, kind, 18, [1300], 1.0))


@pytest.mark.parametrize(("kind", "separation"), list(itertools.product(CHAINS, [0.1, 2, 30])))
def test_lengths_around_the_window_size(kind, separation, small_windows):
    layouts = [[160], [161], [255], [257], [900], [127, 1, 128, 129], [5] * 70 + [500] + [1] * 40]
    for seed, lengths in enumerate(layouts):
        example = draw_example(seed, kind, 3, lengths, separation)
        assert_matches(example)
        assert_update_matches(example)


@pytest.mark.parametrize(
    ("kind", "form", "tracked"),
    [
        ("left-to-right", "dense", True),
        ("left-to-right", "sparse", True),
        ("periodic", "dense", True),
        ("periodic", "sparse", True),
        ("zeros", "dense", False),
    ],
)
@pytest.mark.parametrize("n_states", [6, 37])
@pytest.mark.usefixtures("tracks_on_short_sequences")
def test_tracks_where_nothing_is_forgotten(
    kind, form, tracked, n_states, small_windows, monkeypatch
):
    sent = []
    monkeypatch.setattr(seams, "Track", lambda *given: sent.append(given) or Track(*given))
    for seed, lengths in enumerate([[3], [70], [2, 700, 1, 1, 300], [129] * 3]):
        example = draw_example(seed + 4, kind, n_states, lengths, (0.2, 50.0)[seed % 2], form)
        assert_matches(example)
        compare_sampling(example, comparison := Comparison("float64"))
        assert not comparison.failures
    assert bool(sent) == tracked


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("n_states", "offsets"), [(45, [-1, 0, 1]), (130, [-17, 0, 1, 40])])
def test_chains_with_far_apart_or_many_states(n_states, offsets, form, small_windows):
    rng, ends = np.random.default_rng(0), np.array([300, 301, 400])
    trans = sum(np.eye(n_states, k=k) * rng.uniform(0.1, 1, n_states) for k in offsets)
    trans, init = trans / trans.sum(axis=1, keepdims=True), hk.rand_prob_vec(rng, n_states)
    hmm = hk.HMM(init, form(trans), [hk.Normal(k, 1) for k in range(n_states)])
    obs_seq = hk.rand(rng, hmm, 400).obs_seq
    table = stats.norm.logpdf(obs_seq[:, None], np.arange(n_states))
    truth = oracles.step_by_step(init, trans, table, ends)
    assert_matches(Example(hmm, obs_seq, ends, truth, None, (init, trans, table)))


def test_tracks_pass_an_impossible_sequence_and_a_wild_reading(tracks_on_short_sequences):
    trans = [[0.99, 0.01], [0, 1]]
    hmm = hk.HMM([1, 0], trans, [hk.Exponential(1), hk.Exponential(3)])
    good = np.random.default_rng(0).exponential(2, 400)
    good[150] = 1e17
    bad = np.where(np.arange(400) == 77, -1, good)
    alpha, logL = hk.forward(hmm, np.r_[bad, good], seq_ends=[400, 800], error_if_not_finite=False)
    with hk.use_backend("numpy", kernels=False):
        expected = hk.forward(hmm, good)
    assert logL == pytest.approx([-np.inf, expected.logL[0]], rel=1e-12)
    assert not alpha[77:400].any()
    assert alpha[400:] == pytest.approx(expected.alpha, abs=1e-10)


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("kind", ["left-to-right", "periodic", "unreachable"])
def test_gradients_on_a_track_match_the_portable_ones(kind, form, small_windows):
    for seed, (n_states, separation) in enumerate([(1, 1), (4, 0.3), (7, 2), (9, 45)]):
        hmm, obs_seq, ends, *_ = draw_example(seed, kind, n_states, [1, 400, 30], separation, form)
        found = hk.logdensity_and_gradient(hmm, obs_seq, seq_ends=ends)
        with hk.use_backend("numpy", kernels=False):
            expected = hk.logdensity_and_gradient(hmm, obs_seq, seq_ends=ends)
        for pair in zip(tree.flatten(found)[0], tree.flatten(expected)[0], strict=True):
            np.testing.assert_allclose(*np.minimum(pair, 1e299), rtol=1e-8, atol=1e-8)


def test_a_track_counts_one_move_a_step_between_wild_readings_that_disagree():
    hmm = hk.HMM([1, 0], [[0.99, 0.01], [0, 1]], [hk.Normal(0, 1), hk.Normal(1e10, 1)])
    obs_seq = np.zeros(200)
    obs_seq[[40, 41, 150]], obs_seq[170:] = 1e10, 1e10
    fb = e_step(hmm, obs_seq, [200], None)
    assert fb.gamma[:, 1] == pytest.approx(1.0 * (np.arange(200) >= 170), abs=1e-12)
    assert fb.transition_counts == pytest.approx(np.array([[169, 1], [0, 29]]), abs=1e-10)


def test_a_table_that_is_still_held_is_never_recycled():
    x = np.random.default_rng(0).normal(size=50_000)
    held = [hk.logdensityof(hk.Normal(mu, 1), x)[5:] for mu in range(12)]
    for mu, values in enumerate(held):
        np.testing.assert_allclose(values, -((x[5:] - mu) ** 2 + np.log(2 * np.pi)) / 2)


@pytest.mark.parametrize("kernels", [True, False])
def test_exact_zeros_in_emissions_and_moves_together(kernels, small_windows):
    for seed in range(40 if kernels else 6):
        rng = np.random.default_rng(seed)
        n_states = int(rng.choice([2, 3, 6, 35]))
        trans = rng.random((n_states, n_states)) ** 8 * (rng.random((n_states, n_states)) < 0.3)
        trans += np.roll(np.eye(n_states), seed % 2, axis=1)
        p = (
            rng.random((n_states, 5)) ** 20 * (rng.random((n_states, 5)) < 0.5)
            + np.eye(5)[rng.integers(5, size=n_states)]
        )
        trans, p = (rows / rows.sum(axis=1, keepdims=True) for rows in (trans, p))
        hmm = hk.HMM(np.eye(n_states)[0], trans, [*map(hk.Categorical, p)])
        lengths = rng.integers(1, 500, 3)
        symbols = np.concatenate([hk.rand(rng, hmm, length).obs_seq for length in lengths])
        with np.errstate(divide="ignore"):
            truth = oracles.step_by_step(hmm.init, trans, np.log(p.T[symbols]), lengths.cumsum())
        with hk.use_backend("numpy", kernels=kernels):
            assert_matches(Example(hmm, symbols, lengths.cumsum(), truth, None, None))


def test_real_window_sizes():
    for seed, lengths in enumerate([[81_920], [81_921], [70_000, 3, 70_001]]):
        example = draw_example(seed, "dense", 2, lengths, 1.0)
        assert_matches(example)
        assert_update_matches(example)


def test_windows_cover_each_step_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        seq_ends = np.cumsum(np.ceil(10 ** rng.uniform(0, 5, rng.integers(1, 60))).astype(int))
        step = 0
        for window in windows.plan_windows(seq_ends, int(rng.integers(128, 2**16)), 16):
            touched = seq_ends.searchsorted([window.start, window.stop - 1], side="right")
            assert window.start == step
            assert window.sequences == slice(touched[0], touched[1] + 1)
            assert window.seam_after == (window.stop not in seq_ends)
            step = window.stop - window.seam_after
        assert step == seq_ends[-1]


@pytest.mark.parametrize("kind", ["dense", "sticky", "periodic"])
def test_repeated_runs_give_the_same_bits(kind, small_windows):
    hmm, obs_seq, seq_ends, *_ = draw_example(0, kind, 3, [3000, 2000], 0.3)
    runs = {hk.forward_backward(hmm, obs_seq, seq_ends=seq_ends).gamma.tobytes() for _ in range(8)}
    assert len(runs) == 1


@pytest.mark.parametrize("step", [0, 1, 126, 127, 128, 500, 999])
def test_an_impossible_step_is_found_anywhere(step, small_windows):
    hmm = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [hk.Poisson(1), hk.Poisson(4)])
    obs_seq = np.ones(1100)
    obs_seq[step] = -1
    alpha, scores = hk.forward(hmm, obs_seq, seq_ends=[1000, 1100], error_if_not_finite=False)
    assert scores[0] == -np.inf
    assert scores[1] == pytest.approx(hk.logdensityof(hmm, obs_seq[1000:]))
    np.testing.assert_allclose(alpha.sum(axis=1), (np.arange(1100) - step) % 1100 >= 1000 - step)
    for call in (hk.forward, hk.forward_backward, hk.viterbi, hk.baum_welch):
        with pytest.raises(hk.ImpossibleDataError, match=rf"obs_seq\[{step}\]"):
            call(hmm, obs_seq, seq_ends=[1000, 1100])


def test_vector_exp_and_log_match_numpy():
    from hmmkit_numpy import NumpyBackend

    backend, zero = NumpyBackend(), [np.zeros(1)]
    x = np.concatenate([np.linspace(-707, 700, 5001), np.linspace(-1, 1, 5001)])
    found = backend.tabulate(lambda xp, x, shift: xp.exp(x + shift), [x], zero)[0]
    assert (abs(found / np.exp(x) - 1) < 1e-15 * (1 + abs(x) / 4)).all()
    x = np.concatenate([np.exp(x), 1 + np.linspace(-1e-6, 1e-6, 101), [5e-324, 1e-310, 0, np.inf]])
    found = backend.tabulate(lambda xp, x, shift: xp.log(x + shift), [x], zero)[0]
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(found, np.log(x), rtol=1e-15)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("kind", CHAINS)
def test_other_forms_of_transitions_across_seams(kind, form, small_windows):
    rng, comparison = np.random.default_rng(2), Comparison("float64")
    for seed, (n_states, separation) in enumerate([(1, 1), (3, 45), (9, 0.5), (18, 5)]):
        lengths = rng.permutation([1, 2, rng.integers(300, 700), 37, 1])
        example = draw_example(seed, kind, n_states, lengths, separation, form)
        for compare in (compare_likelihood, compare_decoding, compare_sampling):
            compare(example, comparison)
    assert not comparison.failures
