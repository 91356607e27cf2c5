import tracemalloc

import jax
import numpy as np
import pytest
from scipy import sparse

import hmmkit as hk

DENSE = np.array([[0.8, 0.2, 0, 0], [0, 0.7, 0.2, 0.1], [0, 0, 0.6, 0.4], [0.3, 0, 0, 0.7]])
DISTS = [hk.Normal(2 * k, 1) for k in range(4)]
INIT = [0.5, 0.5, 0, 0]
OBS_SEQ = hk.rand(0, hk.HMM(INIT, DENSE, DISTS), 300).obs_seq


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "dia_array", "lil_array"])
def test_every_format_is_the_dense_model(kind):
    models = [hk.HMM(INIT, trans, DISTS) for trans in (getattr(sparse, kind)(DENSE), DENSE)]
    assert hk.valid_hmm(models[0])
    for call in (lambda hmm: hk.rand(1, hmm, 200)[0], lambda hmm: hk.viterbi(hmm, OBS_SEQ)[0]):
        np.testing.assert_array_equal(*map(call, models))


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("fit", [hk.baum_welch, hk.fit_gradient])
@pytest.mark.parametrize(("init", "prior"), [(INIT, None), ("stationary", hk.DirichletPrior(2))])
def test_fitting_keeps_the_pattern(init, prior, fit, backend):
    expected = fit(hk.HMM(init, DENSE, DISTS, trans_prior=prior), OBS_SEQ)
    with hk.use_backend(backend):
        found = fit(hk.HMM(init, sparse.csr_array(DENSE), DISTS, trans_prior=prior), OBS_SEQ)
    assert sparse.issparse(found.hmm.trans) and found.hmm.trans.nnz == 9
    np.testing.assert_allclose(found.hmm.trans.toarray(), expected.hmm.trans, atol=1e-6)


def test_an_entry_that_reaches_zero_stays_stored():
    dists = [*map(hk.Categorical, np.eye(4))]
    with pytest.warns(hk.FitWarning):
        fit = hk.baum_welch(hk.HMM(INIT, sparse.csr_array(DENSE), dists), [0, 0, 1, 3, 0])
    assert fit.hmm.trans.nnz == 9
    assert fit.hmm.trans.toarray()[1:3].tolist() == [[0, 0, 0, 1], [0, 0, 0.6, 0.4]]


def test_gradients_are_those_of_the_stored_entries(route):
    expected = hk.logdensity_and_gradient(hk.HMM(INIT, DENSE, DISTS), OBS_SEQ)[1].trans
    found = hk.logdensity_and_gradient(hk.HMM(INIT, sparse.coo_array(DENSE), DISTS), OBS_SEQ)[1]
    np.testing.assert_allclose(found.trans.toarray(), hk.to_numpy(expected) * (DENSE > 0), 1e-8)


def test_a_sparse_model_is_an_argument_of_jit():
    hmm = hk.HMM(INIT, sparse.csr_array(DENSE), DISTS)
    with hk.use_backend("jax"):
        found = jax.jit(jax.grad(hk.logdensityof))(hmm, OBS_SEQ).trans.toarray()
    np.testing.assert_allclose(found, hk.logdensity_and_gradient(hmm, OBS_SEQ)[1].trans.toarray())


def test_a_semi_markov_model_keeps_its_pattern():
    trans = np.roll(np.eye(4), 1, axis=1) / 2 + np.roll(np.eye(4), 2, axis=1) / 2
    models = [
        hk.HSMM(INIT, t, DISTS, [hk.Poisson(2)] * 4) for t in (sparse.csr_array(trans), trans)
    ]
    for fit in (hk.baum_welch, hk.fit_gradient):
        found, expected = (fit(hsmm, OBS_SEQ, max_iterations=5).hmm.trans for hsmm in models)
        np.testing.assert_allclose(found.toarray(), expected, atol=1e-6)


def test_memory_follows_the_entries():
    n = 8000
    trans = (sparse.eye_array(n) + sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n)) / 2
    tracemalloc.start()
    hmm = hk.HMM(np.eye(1, n)[0], trans, [hk.Poisson(1 + k % 5) for k in range(n)])
    states, counts = hk.rand(0, hmm, 40)
    assert hk.viterbi(hmm, counts).logL >= hk.joint_logdensityof(hmm, counts, states) - 1e-9
    assert hk.logdensity_and_gradient(hmm, counts).gradient.trans.nnz == 2 * n
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n * n / 10


@pytest.mark.parametrize(
    ("trans", "message"),
    [
        ([[1, 0], [0, 0]], "Row 1 of trans sums to 0"),
        ([[1, 0], [2, -1]], r"trans\[1, 1\] is -1"),
        ([[1, 0]], "shape"),
    ],
)
def test_errors(trans, message):
    with pytest.raises(ValueError, match=message):
        hk.HMM([1, 0], sparse.csr_array(trans), DISTS[:2])
