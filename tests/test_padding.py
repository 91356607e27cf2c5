"""Empty sequences, and missing steps at the end of a sequence, change nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import sparse

import hmmkit as hk

# State 1 is slow to leave, so padding that was decoded with the rest would draw paths there.
TRANS, DISTS = np.array([[0.5, 0.5], [0.01, 0.99]]), [hk.Normal(0, 1), hk.Normal(1, 1)]
MODELS = {
    "plain": hk.HMM([0.9, 0.1], TRANS, DISTS),
    "sparse": hk.HMM([0.9, 0.1], sparse.csr_array(TRANS), DISTS),
    "mixture": hk.HMM([0.9, 0.1], TRANS, [hk.MixtureModel([dist]) for dist in DISTS]),
    "semi-Markov": hk.HSMM(
        [0.9, 0.1], 1 - np.eye(2), DISTS, [hk.Geometric(p) for p in (0.5, 0.01)]
    ),
}
OBS = np.array([-1.0, np.nan, -1.0, 0.3])
PADDED = np.r_[OBS, np.full(4, np.nan)]
PATH = [0, 0, 0, 0, 1, 1, 1, 1]
SCORE = np.log(0.9 * 0.5**3) - (1 + 1 + 0.09 + 3 * np.log(2 * np.pi)) / 2


@pytest.mark.parametrize("name", MODELS)
def test_padding_changes_no_path_and_no_score(name, route):
    obs_seq = np.r_[PADDED, np.nan, np.nan, OBS]
    path, scores = hk.viterbi(MODELS[name], obs_seq, seq_ends=[8, 8, 10, 14])
    assert hk.to_numpy(path)[[*range(8), *range(10, 14)]].tolist() == PATH + PATH[:4]
    np.testing.assert_allclose(hk.to_numpy(scores), [SCORE, 0, 0, SCORE])


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", ["plain", "mixture", "semi-Markov"])
def test_a_padded_batch(name, kernels):
    batch = np.stack([PADDED, np.zeros(8), np.full(8, np.nan)])
    expected = hk.viterbi(MODELS[name], np.zeros(8))
    for backend, mapped in (("jax", lambda f: jax.jit(jax.vmap(f))), ("torch", torch.func.vmap)):
        with hk.use_backend(backend, kernels=kernels):
            paths, scores = mapped(lambda row: hk.viterbi(MODELS[name], row))(
                hk.namespace().asarray(batch)
            )
        assert paths[:2].tolist() == [PATH, expected.path.tolist()]
        np.testing.assert_allclose(scores[:, 0], [SCORE, expected.logL[0], 0])


def test_padded_controls():
    trans = hk.SoftmaxTransitions(np.log(TRANS), [[0, 1], [0, 0]])
    controls = np.r_[np.zeros(4), np.full(4, np.nan)]
    path, scores = hk.viterbi(hk.HMM([0.9, 0.1], trans, DISTS), PADDED, controls)
    assert path.tolist() == PATH and scores[0] == pytest.approx(SCORE)

    def total(ends):
        return hk.logdensityof(hk.HMM([0.9, 0.1], trans, DISTS), PADDED, controls, seq_ends=ends)

    with hk.use_backend("jax"):
        found = jax.jit(total)(jnp.array([4, 8]))
    assert found == pytest.approx(hk.logdensityof(MODELS["plain"], OBS))


class Embedded(hk.AbstractHMM):
    """Its controls are indices, and its matrices are in half precision."""

    def initialization(self):
        return [0.9, 0.1]

    def transition_matrix(self, control_seq):
        rows = torch.nn.functional.embedding(
            control_seq.long(), torch.tensor([[0.5, 0.5, 0.25, 0.75]])
        )
        return rows.reshape(-1, 2, 2).bfloat16()

    def obs_distributions(self, control_seq):
        return DISTS


def test_padded_controls_of_your_own_transitions():
    obs_seq = torch.tensor(PADDED)
    expected = hk.logdensityof(hk.HMM([0.9, 0.1], [[0.5, 0.5], [0.25, 0.75]], DISTS), OBS)
    controls = torch.tensor([np.nan, 0, 0, 0, *[np.nan] * 4])
    assert float(hk.logdensityof(Embedded(), obs_seq, controls)) == pytest.approx(expected)


@pytest.mark.parametrize("name", MODELS)
def test_empty_sequences_add_nothing(name, route):
    hmm, obs_seq = MODELS[name], np.array([-1, 0.5, 2, -0.3, 1.2, 0.1])
    with hk.use_backend("numpy"):
        gamma, scores = hk.forward_backward(hmm, obs_seq, seq_ends=[3, 6])
        history = hk.baum_welch(hmm, obs_seq, seq_ends=[3, 6], max_iterations=2)[1]
    ends = [0, 3, 3, 6, 6]
    found = hk.forward_backward(hmm, obs_seq, seq_ends=ends)
    np.testing.assert_allclose(hk.to_numpy(found.gamma), gamma)
    np.testing.assert_allclose(hk.to_numpy(found.logL), [0, scores[0], 0, scores[1], 0])
    if "portable" not in route:
        found = hk.baum_welch(hmm, obs_seq, seq_ends=ends, max_iterations=2)[1]
        np.testing.assert_allclose(hk.to_numpy(found), history)


def test_an_empty_sequence_scores_as_in_julia():
    hmm = hk.HMM([0.6, 0.4], [[0.7, 0.3], [0.2, 0.8]], [hk.Normal(-1, 1), hk.Normal(1, 1)])
    total = hk.logdensityof(hmm, [-1, 0.5, 2, -0.3, 1.2, 0.1], seq_ends=[3, 3, 6])
    assert total == pytest.approx(-9.251449791145975)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", ["plain", "mixture"])
def test_traced_empty_sequences(name, kernels):
    hmm, obs_seq = MODELS[name], np.array([-1, 0.5, 2, -0.3, 1.2, 0.1])
    total, gradient = hk.logdensity_and_gradient(hmm, obs_seq, seq_ends=[3, 6])

    def results(hmm, ends):
        both = jax.value_and_grad(lambda h: hk.logdensityof(h, obs_seq, seq_ends=ends))(hmm)
        return both, hk.forward(hmm, obs_seq, seq_ends=ends).logL

    with hk.use_backend("jax", kernels=kernels):
        (value, found), scores = jax.jit(results)(hmm, jnp.array([0, 3, 3, 6]))
    np.testing.assert_allclose([value, np.sum(np.asarray(scores))], total)
    np.testing.assert_allclose(found.init, gradient.init)
    assert np.asarray(scores)[[0, 2]].tolist() == [0, 0]


def test_errors_count_empty_sequences():
    hmm = hk.HMM([1], [[1]], [hk.Bernoulli(0)])
    with pytest.raises(hk.ImpossibleDataError, match="step 1 of sequence 2"):
        hk.viterbi(hmm, [0, 0, 1], seq_ends=[0, 1, 3])
