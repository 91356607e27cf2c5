"""Semi-Markov calls on data that rule out few starts of a stay."""

import _thread
import itertools
import threading

import numpy as np
import pytest

import hmmkit as hk
from hmmkit_conformance.probes import e_step
from hmmkit_conformance.semi_markov import TRANS
from hmmkit_numpy import convolution, long_stays, threads
from hmmkit_numpy.kernels import stay_passes

SWAP, NORMALS = [[0, 1], [1, 0]], [hk.Normal(0, 1), hk.Normal(3, 1)]
MIXED = hk.MixtureModel([hk.Geometric(0.01), hk.NegativeBinomial(3, 0.001)], [0.9, 0.1])
SPIKES = hk.DiscreteNonParametric([3, 300, 301, 700], [0.4, 0.2, 0.2, 0.2])


def all_results(hsmm, obs_seq, *controls, **options):
    calls = (hk.forward, hk.forward_backward)
    found = [x for call in calls for x in call(hsmm, obs_seq, *controls, **options)]
    path, best = hk.viterbi(hsmm, obs_seq, *controls, **options)
    gradient = hk.logdensity_and_gradient(hsmm, obs_seq, *controls, **options).gradient
    return [
        *found,
        best,
        hk.joint_logdensityof(hsmm, obs_seq, path, *controls, **options),
        hk.sample_states(0, hsmm, obs_seq, *controls, **options),
        *hk.tree.flatten(gradient)[0],
    ]


def compare_with_lists(monkeypatch, results):
    """Lists are checked against segmentations. Here convolutions take over early."""
    monkeypatch.setattr(long_stays, "MIN_COST", np.inf)
    expected = results()
    monkeypatch.setattr(long_stays, "MIN_COST", 10)
    monkeypatch.setattr(convolution.Tiling, "cost", lambda *_: 0)
    monkeypatch.setattr(long_stays, "PIECE", 50_000)
    for found, same in zip(results(), expected, strict=True):
        np.testing.assert_allclose(found, same, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("dur_dists", "longest"),
    [
        ([hk.Geometric(0.002), hk.NegativeBinomial(4, 0.01), hk.Poisson(2)], 800),
        ([hk.Poisson(400), MIXED, SPIKES], None),
    ],
)
def test_convolutions_give_what_lists_do(monkeypatch, dur_dists, longest):
    dists = [hk.Normal(0, 1), hk.Normal(0.2, 1), hk.Uniform(-3, 3)]
    hsmm = hk.HSMM([0.5, 0, 0.5], TRANS, dists, dur_dists, max_duration=longest)
    obs_seq = np.random.default_rng(0).normal(size=3900)
    obs_seq[300:1900], obs_seq[2000:2003] = np.nan, 40
    ends = [5, 2700, 2700 + 1024, 3900]
    compare_with_lists(
        monkeypatch,
        lambda: [
            *all_results(hsmm, obs_seq, seq_ends=ends),
            e_step(hsmm, obs_seq, ends).duration_counts[:2000],
        ],
    )


class Shifts(hk.AbstractHSMM):
    def __init__(self):
        self.p = np.array([0.002, 0.01])

    def initialization(self):
        return [0.5, 0.5]

    def transition_matrix(self, control_seq):
        return SWAP

    def obs_distributions(self, control_seq):
        return [hk.Normal(0, 1), hk.Normal(0.1, 1)]

    def duration_distributions(self, control_seq):
        return [hk.NegativeBinomial(r, self.p[control_seq]) for r in (0.5, 2)]


def test_convolutions_follow_the_control_of_each_start(monkeypatch):
    obs_seq, controls = np.random.default_rng(0).normal(size=1500), np.arange(1500) // 70 % 2
    compare_with_lists(monkeypatch, lambda: all_results(Shifts(), obs_seq, controls))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 1e-4)])
def test_geometric_stays_across_a_gap_are_an_ordinary_chain(dtype, tolerance):
    hsmm = hk.HSMM([0.5, 0.5], SWAP, NORMALS, [hk.Geometric(0.001), hk.Geometric(0.0004)])
    hmm = hk.HMM([0.5, 0.5], [[0.999, 0.001], [0.0004, 0.9996]], NORMALS)
    obs_seq = np.r_[np.zeros(9), np.full(12_000, np.nan), np.full(9, 3.0)]
    for call in (hk.forward, hk.forward_backward, hk.viterbi):
        with hk.use_backend("numpy", dtype=dtype):
            results = call(hsmm, obs_seq)
        for found, expected in zip(results, call(hmm, obs_seq)):
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("call", [hk.forward_backward, hk.viterbi])
@pytest.mark.parametrize(
    "dist", [hk.Geometric(1e-4), hk.NegativeBinomial(2, 1e-3), hk.Poisson(300), MIXED]
)
def test_the_terms_summed_over_a_gap_grow_about_linearly(monkeypatch, dist, call):
    run, convolve, terms = stay_passes.run, convolution.Convolution._convolve, []

    def counted_run(*arguments):
        progress = arguments[-3]
        before = progress.work.sum() * (progress.position[1] > 0)
        run(*arguments)
        terms[-1] += progress.work.sum() - before

    def counted_convolve(self, is_smooth, tiles, weights):
        terms[-1] += weights.size * (convolution.FFT_COST if is_smooth else weights.shape[1])
        return convolve(self, is_smooth, tiles, weights)

    monkeypatch.setattr(stay_passes, "run", counted_run)
    monkeypatch.setattr(convolution.Convolution, "_convolve", counted_convolve)
    for gap in (4000, 16_000):
        terms.append(0)
        call(hk.HSMM([0.5, 0.5], SWAP, NORMALS, [dist] * 2), np.r_[0, np.full(gap, np.nan), 3])
    assert 2 * terms[0] < terms[1] < 8 * terms[0]  # a square would give 16


@pytest.mark.parametrize("n_threads", [1, 2])
def test_ctrl_c_stops_every_thread_at_its_next_piece(monkeypatch, n_threads):
    run, pieces, left = stay_passes.run, itertools.count(), threading.Event()

    def interrupting(*arguments):
        if threading.current_thread() is not threading.main_thread():
            left.wait(30)
        elif next(pieces) == 2:
            left.set()
            _thread.interrupt_main()
        run(*arguments)
        reached.append(arguments[-3].position.copy())

    reached = []
    monkeypatch.setattr(stay_passes, "run", interrupting)
    monkeypatch.setattr(threads, "N_THREADS", n_threads)
    hsmm = hk.HSMM([0.5, 0.5], SWAP, NORMALS, [hk.Geometric(0.001)] * 2)
    with pytest.raises(KeyboardInterrupt):
        hk.forward_backward(hsmm, np.full(100_000, np.nan), seq_ends=[50_000, 100_000])
    assert reached and not any(sequence for sequence, _ in reached)
