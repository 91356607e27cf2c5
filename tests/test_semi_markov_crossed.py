"""Semi-Markov models with gaps, ragged sequences, zeros and limits, against all segmentations."""

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import logsumexp

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance.semi_markov import INIT, TRANS, segmentations

MU, ENDS = np.array([0.0, 1.5, 3]), np.array([1, 6, 8, 12])
OBS = np.array([0.8, np.nan, np.nan, 2.0, 1.1, 3.5, np.nan, 1.4, 2.9, -0.4, np.nan, 0.2])
CHANCES = np.array([0.5, 0, 0.3, 0.2])
SUPPORT = [0, 1, 2, 5000]


def model(trans=TRANS, longest=None):
    durations = [hk.Poisson(1.5), hk.Geometric(0.3), hk.DiscreteNonParametric(SUPPORT, CHANCES)]
    return hk.HSMM(INIT, trans, [*map(hk.Normal, MU)], durations, max_duration=longest)


def listed(longest, init=INIT, trans=TRANS, mu=MU, lam=1.5, p=0.3):
    laws = [stats.poisson(lam), stats.nbinom(1, p), stats.rv_discrete(values=(SUPPORT, CHANCES))]
    tables = np.split(np.nan_to_num(stats.norm.logpdf(OBS[:, None], mu)), ENDS[:-1])
    return [segmentations(init, [trans] * 5, [laws] * 5, t, longest or np.inf) for t in tables]


def slope(longest, name, value, direction=1.0):
    """One-sided, so that it holds at zero, and of the second order."""
    at = (listed(longest, **{name: value + k * 1e-5 * direction}) for k in range(3))
    totals = [sum(logsumexp(one.scores) for one in found) for found in at]
    return np.dot([-1.5, 2, -0.5], totals) / 1e-5


@pytest.mark.parametrize("longest", [None, 3])
def test_every_call(longest):
    truth, hsmm = listed(longest), model(longest=longest)
    gamma = np.concatenate([np.tensordot(one.chances, one.visits, 1) for one in truth])
    slopes = [
        slope(longest, "init", INIT, np.eye(3)[1]),
        slope(longest, "trans", TRANS, np.outer(np.eye(3)[2], np.eye(3)[1])),
        slope(longest, "mu", MU, np.eye(3)[0]),
        slope(longest, "lam", 1.5),
        slope(longest, "p", 0.3),
    ]
    seen = ~np.isnan(OBS)
    for backend in ("numpy", "torch"):
        for dtype, kernels in (("float64", True), ("float32", True), ("float32", False)):

            def close(found, expected, least=1e-10, dtype=dtype):
                tolerance = least if dtype == "float64" else 1e-4
                np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)

            with hk.use_backend(backend, dtype=dtype, kernels=kernels):
                smoothed = hk.forward_backward(hsmm, OBS, seq_ends=ENDS)
                path, best = map(hk.to_numpy, hk.viterbi(hsmm, OBS, seq_ends=ENDS))
                by = hk.logdensity_and_gradient(hsmm, OBS, seq_ends=ENDS).gradient
                fitted = hk.baum_welch(hsmm, OBS, seq_ends=ENDS, max_iterations=1).hmm
            by, fitted = (tree.map_leaves(hk.to_numpy, found) for found in (by, fitted))
            close(hk.to_numpy(smoothed[0]), gamma)
            close(hk.to_numpy(smoothed[1]), [logsumexp(one.scores) for one in truth])
            close(best, [one.scores.max() for one in truth])
            own = zip(truth, np.split(path, ENDS[:-1]))
            close([one.scores[(one.paths == part).all(axis=1)][0] for one, part in own], best)
            lam, p = by.dur_dists[0].lam, by.dur_dists[1].p
            close([by.init[1], by.trans[2, 1], by.dists[0].mu, lam, p], slopes, 1e-6)
            close([d.mu for d in fitted.dists], OBS[seen] @ gamma[seen] / gamma[seen].sum(axis=0))
            close(fitted.init, gamma[np.r_[0, ENDS[:-1]]].mean(axis=0))
            assert not fitted.trans[TRANS == 0].any() and fitted.dur_dists[2].p[1] == 0


@pytest.mark.parametrize("seed", range(6))
def test_gradients_at_moves_that_are_impossible_or_nearly(seed):
    """The portable recursions drop no stay. The data defy the model, so gradients are huge."""
    rng = np.random.default_rng(seed)
    trans = np.roll(np.eye(4), 1, axis=1) + rng.choice([0, 1e-200], (4, 4)) * (1 - np.eye(4))
    durations = [hk.Binomial(6, 0.5), hk.Poisson(20), hk.Poisson(3), hk.Geometric(0.1)]
    mu = [5, 12, 25][seed % 3] * np.arange(4)
    hsmm = hk.HSMM([1, 0, 0, 0], trans, [*map(hk.Normal, mu)], rng.permutation(durations).tolist())
    obs_seq = rng.normal(rng.choice(mu, 8).repeat(20))
    found = hk.logdensity_and_gradient(hsmm, obs_seq).gradient
    with hk.use_backend("numpy", kernels=False):
        expected = hk.logdensity_and_gradient(hsmm, obs_seq).gradient
    np.testing.assert_allclose(found.trans, expected.trans, rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(found.init, expected.init, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.asarray, sparse.csr_array])
@pytest.mark.parametrize("diagonal", [np.float64(1e-17), np.float64(-2e-16), np.float32(6e-8)])
def test_a_diagonal_of_rounding_is_stored_as_zero(form, diagonal):
    given = form(TRANS.astype(diagonal.dtype) + diagonal * np.eye(3, dtype=diagonal.dtype))
    if isinstance(given, list):
        given = (TRANS + 1e-17 * np.eye(3)).tolist()
    hsmm = model(given)
    assert hk.valid_hmm(hsmm) and not hsmm.trans.diagonal().any()
    assert sparse.csr_array(given).diagonal().all()


class ByStep(hk.AbstractHSMM):
    def __init__(self, diagonal):
        self.trans = (np.array([[0, 1], [1, 0]]) + diagonal * np.eye(2)).tolist()

    def initialization(self):
        return [1, 0]

    def transition_matrix(self, control_seq):
        trans = hk.namespace(control_seq).asarray(self.trans, dtype=control_seq.dtype)
        return trans + 0 * control_seq[:, None, None]

    def obs_distributions(self, control_seq):
        return [hk.Normal(0, 1), hk.Normal(20, 1)]

    def duration_distributions(self, control_seq):
        return [hk.Binomial(0, 0.5)] * 2


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(("dtype", "diagonal"), [("float64", 1e-17), ("float32", 6e-8)])
def test_a_diagonal_of_rounding_opens_no_path(kernels, dtype, diagonal):
    """Only the diagonal would let the chain remain in the state that the data call for."""
    obs_seq, controls = np.zeros(4, dtype), np.arange(4, dtype=dtype)
    with hk.use_backend("numpy", dtype=dtype, kernels=kernels):
        total = hk.logdensityof(ByStep(diagonal), obs_seq, controls)
        paths = hk.sample_states(0, ByStep(diagonal), obs_seq, controls)
        with pytest.raises(ValueError, match="diagonal must be zero"):
            hk.logdensityof(ByStep(diagonal * 200 + 1e-11), obs_seq, controls)
    assert total == pytest.approx(stats.norm.logpdf([0, 20, 0, 20]).sum())
    assert paths.tolist() == [0, 1, 0, 1]
